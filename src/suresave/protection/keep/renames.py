"""The trainer's own renames and links, so that `--keep` counts a file when it gets its name."""

import os
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import wrapt

from suresave import signals
from suresave.protection.protected_run import Run
from suresave.storage import targets, temporary_files

_inside = threading.local()


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[misc,unused-ignore,type-arg]
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:  # for a pool of processes
        return pkgutil.resolve_name, (f"os:{self.__name__}",)


def watch(run: Run) -> None:
    """Only a run with `--keep` needs it."""

    def call(stock: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if len(args) == 2 and not kwargs and not vars(_inside).get("is_busy"):
            _note(run, *map(os.fsdecode, args))
        return result

    for name in ("rename", "replace", "link"):
        if not isinstance(stock := getattr(os, name), _Wrapper):
            setattr(os, name, _Wrapper(stock, call))


@signals.transparent
def _note(run: Run, source: str, target: str) -> None:
    if temporary_files.PREFIX not in source + target:
        _inside.is_busy = True
        try:
            with suppress(OSError):
                run.renamed(*(targets.in_place_of_link(path).path for path in (source, target)))
        finally:
            _inside.is_busy = False
