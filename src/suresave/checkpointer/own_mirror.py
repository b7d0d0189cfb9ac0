"""The mirror of a `Checkpointer`, which rank 0 keeps on threads of its own."""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from suresave import events
from suresave.distributed.guard import exits
from suresave.errors import CheckpointError
from suresave.storage import background

if TYPE_CHECKING:
    from suresave.mirror.mirroring import Mirror

_open: dict[str, "OwnMirror"] = {}  # by local folder


class OwnMirror:
    def __init__(self, folder: str, url: str | os.PathLike[str]) -> None:
        self._folder, self._url = folder, url
        self._mirror: Mirror | None = None

    def start(self) -> None:
        from suresave.mirror.mirroring import Mirror  # most loops have none

        if (earlier := _open.get(self._folder)) is not None:  # a notebook's cell is run again
            earlier._let_go().close(wait=True)
        mirror = Mirror(self._folder, self._url)
        mirror.start(_pause)
        self._mirror, _open[self._folder] = mirror, self
        events.listeners.append(mirror.reports.tell)
        exits.listen(_finish_at_exit)

    def finish(self, *, is_normal: bool) -> None:
        """Raises if the newest is not mirrored, unless the block ends with an error of its own."""
        if self._mirror is not None:
            background.wait_for_jobs(self._folder)
            error = self._let_go().finish("finished", _pause, is_hurried=not is_normal)
            if error is not None and is_normal:
                raise error

    def _let_go(self) -> "Mirror":
        mirror, self._mirror = self._mirror, None
        assert mirror is not None
        del _open[self._folder]
        events.listeners[:] = [each for each in events.listeners if each != mirror.reports.tell]
        return mirror


def _finish_at_exit(failure: exits.Exit | None) -> None:
    """For a loop without a `with` block."""
    for each in list(_open.values()):
        try:
            each.finish(is_normal=failure is None)
        except CheckpointError:  # which has been said
            sys._suresave_exit = _FailedExit()  # type: ignore[attr-defined]


class _FailedExit:
    """An exit handler cannot set the exit code. `sys` goes last, after the program's files."""

    def __del__(self, end: Callable[[int], object] = exits.stock_exit) -> None:
        end(1)


def _forget_in_child() -> None:
    for each in list(_open.values()):
        each._let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def _pause(seconds: float) -> bool:
    time.sleep(seconds)
    return True
