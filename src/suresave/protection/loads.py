"""A trainer's `torch.load`."""

import functools
import os
from contextlib import suppress
from types import ModuleType
from typing import Any

from suresave import events, phrasing, signals
from suresave.protection.hooking import rebind
from suresave.protection.protected_run import Run


def patch(torch: ModuleType, run: Run) -> None:
    stock = torch.load

    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except Exception as error:
            # Some trainers swallow this, and start again from the first epoch. Many expect a
            # refusal by weights_only, which is not worth reading the whole file for.
            if "Unsupported global" not in str(error):
                _warn_if_damaged(args[0] if args else kwargs.get("f"))
            raise

    rebind(stock, load)


@signals.transparent
def _warn_if_damaged(f: Any) -> None:
    with suppress(Exception):
        _examine(f)


def _examine(f: Any) -> None:
    from suresave.repair.verification import verify_file

    path = os.fspath(f if isinstance(f, (str, os.PathLike)) else f.name)
    if not os.path.isfile(path):
        return
    verdict = verify_file(path)
    if verdict.status == "damaged" or verdict.cause == "not-a-checkpoint":
        advice = "`suresave salvage` finds nothing in it to recover."
        if verdict.can_salvage:
            advice = f"`suresave salvage {path} -o OUT` recovers what is left of it."
        problems = phrasing.printable(" ".join(verdict.problems[:2]))
        events.warning(
            "damaged", f"torch.load failed on {path}. {problems}\n{advice}", once=f"damaged {path}"
        )
