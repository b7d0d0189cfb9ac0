"""Says why a trainer died, and why its `torch.load` failed."""

import functools
import os
import sys
import traceback
from contextlib import suppress
from types import ModuleType, TracebackType
from typing import Any

from suresave import diagnosis, events, phrasing, signals
from suresave.errors import CheckpointError
from suresave.protection.hooking import rebind
from suresave.protection.protected_run import Run


def watch(torch: ModuleType, run: Run) -> None:
    earlier_hook, stock = sys.excepthook, torch.load

    def excepthook(
        kind: type[BaseException], error: BaseException, where: TracebackType | None
    ) -> None:
        earlier_hook(kind, error, where)
        rescuing = sys.modules.get("suresave.protection.state_rescue")  # only once there was a save
        if rescuing is not None and not (sys.flags.inspect or hasattr(sys, "ps1")):
            rescuing.take(error)
        if isinstance(error, Exception) and not isinstance(error, CheckpointError):  # ours says it
            with suppress(Exception):
                why = diagnosis.explain_text(
                    "".join(traceback.format_exception(kind, error, where))
                )
                if why:
                    events.error("crashed", why)

    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except Exception as error:
            # Some trainers swallow this, and start again from the first epoch. Many expect a
            # refusal by weights_only, which is not worth reading the whole file for.
            if "Unsupported global" not in str(error):
                _warn_if_damaged(run, args[0] if args else kwargs.get("f"))
            raise

    sys.excepthook = excepthook
    rebind(stock, load)


@signals.transparent
def _warn_if_damaged(run: Run, f: Any) -> None:
    with suppress(Exception):
        _examine(run, f)


def _examine(run: Run, f: Any) -> None:
    from suresave.repair.verdicts import verify_file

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
