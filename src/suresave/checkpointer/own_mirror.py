"""The mirror of a `Checkpointer`, which rank 0 keeps on threads of its own."""

import atexit
import os
import sys
import time
from typing import TYPE_CHECKING

from suresave import events
from suresave.storage import background

if TYPE_CHECKING:
    from suresave.mirror.mirroring import Mirror

_open: dict[str, "OwnMirror"] = {}  # by local folder


class OwnMirror:
    def __init__(self, folder: str, url: str | os.PathLike[str]) -> None:
        self._folder, self._url = folder, url
        self._mirror: Mirror | None = None
        self._pid = os.getpid()

    def start(self) -> None:
        from suresave.mirror.mirroring import Mirror  # most loops have none

        if (earlier := _open.get(self._folder)) is not None:  # a notebook's cell is run again
            earlier._let_go().close(wait=True)
        mirror = Mirror(self._folder, self._url)
        mirror.start(_pause)
        self._mirror, self._pid, _open[self._folder] = mirror, os.getpid(), self
        events.listeners.append(mirror.reports.tell)
        atexit.register(self._finish_at_exit)

    def finish(self, *, is_normal: bool) -> None:
        """Raises if the newest is not mirrored, unless the block ends with an error of its own."""
        if self._mirror is not None:
            background.wait_for_jobs(self._folder)
            error = self._let_go().finish("finished", _pause, is_hurried=not is_normal)
            if error is not None and is_normal:
                raise error

    def _finish_at_exit(self) -> None:
        """For a loop without a `with` block. An exit handler has no other way to fail."""
        if self._mirror is not None and os.getpid() == self._pid:
            has_failed = hasattr(sys, "last_value")
            if self._let_go().finish("finished", _pause, is_hurried=has_failed):
                sys.stdout.flush()
                os._exit(1)

    def _let_go(self) -> "Mirror":
        mirror, self._mirror = self._mirror, None
        assert mirror is not None
        del _open[self._folder]
        atexit.unregister(self._finish_at_exit)
        events.listeners[:] = [each for each in events.listeners if each != mirror.reports.tell]
        return mirror


def _pause(seconds: float) -> bool:
    time.sleep(seconds)
    return True
