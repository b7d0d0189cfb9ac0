"""A request to stop waits for the save in flight, in any trainer.

A checkpoint can be more than one call: G_200.pth and D_200.pth, or a temporary file and its rename.
So where more may follow, the program gets a moment to begin it.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from suresave.formats import recognition
from suresave.formats.names import is_folder_of_a_step, read_name, series_key
from suresave.signals import stop_requests, wakeup
from suresave.signals.stop_requests import Hold

_GAP_SECONDS = 2
_IDLE_SECONDS = 7  # for an open file. By then a whole one has been put in place
_LONGEST_OPEN_SECONDS = 120  # after the request, as records may be added for good
_MOST_SAVES = 16  # more are a data set being written

# Whether a parent of this process has got the signal, and waits for its save.
is_awaited: Callable[[], bool] = lambda: False  # noqa: E731
has_answered = False  # that parent: it is not to wait for later saves
# Each is told the path when this process begins to save, or "", and None when it has ended.
watchers: list[Callable[[str | None], None]] = []

_open: set["SaveHold"] = set()
_gaps: list[Hold] = []
_saved: list[tuple[str, ...] | None] = []  # the series of each save since the request


class SaveHold:
    """With `progress`, it ends by itself once what that gives has stopped changing."""

    def __init__(self, path: str | None, progress: Callable[[], object] | None = None) -> None:
        if _gaps and not _open and path and (series := _series(path)) and series in _saved:
            _finish()  # this one is of the next checkpoint
        self.path, self._progress = path, progress
        self._seen: object = None
        self._moved_at = self._unasked_at = time.monotonic()
        self._hold = Hold()
        _open.add(self)
        for watcher in watchers if len(_open) == 1 else ():
            watcher(path or "")

    def is_open(self) -> bool:
        return self in _open

    def release(self, *, has_failed: bool = False, later: bool = False) -> None:
        """The signal may take effect here. `later` is for a finalizer, which loses an exit."""
        if self not in _open:
            return
        _open.discard(self)
        with self._hold:
            for watcher in () if _open else watchers:
                watcher(None)
            if not _open and _is_asked():
                _after_a_save(None if has_failed else self.path, later=later)

    def _end_if_idle(self) -> None:
        if self._progress is None:
            return
        now = time.monotonic()
        with suppress(OSError):
            if (seen := self._progress()) != self._seen:
                self._seen, self._moved_at = seen, now
        if not _is_asked():
            self._unasked_at = now
        if now - self._moved_at > _IDLE_SECONDS or now - self._unasked_at > _LONGEST_OPEN_SECONDS:
            self.release(has_failed=True)


@contextmanager
def holding(path: str | None = None) -> Iterator[None]:
    hold = SaveHold(path)
    try:
        yield
    except BaseException:
        hold.release(has_failed=True)
        raise
    hold.release()


def renamed(source: str, target: str) -> None:
    if _gaps and not _open and recognition.is_temporary(source):
        _after_a_save(target)


def tick() -> None:
    for hold in list(_open):
        hold._end_if_idle()


def _is_asked() -> bool:
    return bool(stop_requests.is_held()) or is_awaited()


def _after_a_save(path: str | None, *, later: bool = False) -> None:
    from suresave.distributed.guard import exits  # of no use to the launcher

    series = _series(path) if path else None
    is_repeated = series is not None and series in _saved  # a folder's name is known only now
    _saved.append(series)
    if (
        not path
        or is_repeated
        or len(_saved) >= _MOST_SAVES
        or not (later or _may_be_followed(path))
    ):
        return _finish()
    _gaps.append(gap := Hold())
    exits.listen(_finish)
    try:
        wakeup.start_thread(partial(_end_soon, gap))
    except (RuntimeError, MemoryError):
        _finish()


def _series(path: str) -> tuple[str, ...] | None:
    return None if recognition.is_temporary(path) else series_key(os.path.abspath(path))


def _may_be_followed(path: str) -> bool:
    folder, name = os.path.split(os.path.abspath(path))
    parent = os.path.basename(folder)
    if read_name(name).step or is_folder_of_a_step(parent):
        return True
    if recognition.is_temporary(name) or (recognition.is_temporary(parent) and parent != "tmp"):
        return True
    with suppress(OSError), os.scandir(folder) as entries:
        return any(e.name != name and recognition.is_named_as_checkpoint(e.path) for e in entries)
    return False


def _end_soon(gap: Hold) -> None:
    time.sleep(_GAP_SECONDS)
    if _gaps[-1:] == [gap] and not _open:
        _finish()


def _finish(_: object = None) -> None:
    global has_answered
    has_answered |= is_awaited()
    _saved.clear()
    gaps, _gaps[:] = _gaps[:], []
    for gap in gaps:
        gap.release()


def _forget_in_child() -> None:
    for each in (_open, _gaps, _saved):
        each.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
