"""A program that deletes its checkpoint and then saves the next: the old one stays until then.

Only the last of a series is kept so. Any other has a successor on the disk already.
"""

import io
import os
import stat
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from suresave import events
from suresave.events import Event
from suresave.formats import recognition
from suresave.formats.names import series_key
from suresave.protection import background_saves, pending
from suresave.protection.keep import tracking
from suresave.protection.protected_run import Run
from suresave.storage import faults, targets
from suresave.storage.targets import PathTarget

# If no save begins in this time, the program has simply deleted a file.
_LONGEST_WAIT_SECONDS = 10
_MOST_KEPT, _MOST_SERIES = 16, 10_000

_began = 0.0
_latest: dict[tuple[str, ...], str] = {}  # by series, what this process has saved
recent: deque[str] = deque(maxlen=_MOST_KEPT)
_failed: set[str] = set()  # where stock would have left a broken file
_names: set[str] = set()  # of the files in those, so that any other is judged by its name alone


class _Deletion(pending.Change):
    def __init__(self, path: str, shown: str) -> None:
        super().__init__()
        self.path, self.shown = path, shown
        self._seen = tracking.fingerprint(path)
        self.has_successor = False

    def is_current(self) -> bool:
        with suppress(OSError):
            if tracking.fingerprint(self.path) == self._seen:
                return True
        pending.drop(self)
        return False

    def settle(self) -> None:
        try:
            if self.is_current():
                os.unlink(self.path)
                events.record("rotated", path=self.path)
        except OSError as error:
            _warn_that_it_stays(self.shown, self.path, error)
        pending.drop(self)

    def share(self) -> None:
        if self.is_timed and not background_saves.is_busy():  # whose claim makes others wait
            self.settle()

    def tick(self) -> None:
        if pending.quiet_seconds(self) > _LONGEST_WAIT_SECONDS:
            self.share()

    def end(self, *, has_failed: bool) -> None:
        background_saves.wait()
        if self.is_timed and not has_failed:
            self.settle()
        elif self.is_current():
            pending.drop(self)
            words = f"{self.shown} stays, although the program deleted it: no later save succeeded."
            events.warning("retention", words, path=self.path)


def remove(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of `os.remove` and `os.unlink`."""
    frame = sys._getframe().f_back  # none for an exit handler
    caller = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
    is_plain = len(args) == 1 and not kwargs and isinstance(args[0], (str, bytes, os.PathLike))
    if not is_plain or caller == "suresave" or pending.is_own_call():
        return stock(*args, **kwargs)
    shown = os.fsdecode(args[0])
    if caller != "shutil" and background_saves.is_busy() and _can_wait(shown):
        return background_saves.put_off(partial(_remove_later, stock, shown), shown)
    pending.before("remove", shown)
    return _remove(stock, args[0], caller)


def _can_wait(shown: str) -> bool:
    """Whether this is an old checkpoint, whose deletion will go through."""
    with suppress(OSError, ValueError):
        is_file = _may_be_checkpoint(shown) and stat.S_ISREG(os.lstat(shown).st_mode)
        return is_file and os.access(os.path.dirname(os.path.abspath(shown)), os.W_OK)
    return False


def _remove_later(stock: Callable[..., Any], shown: str) -> None:
    try:
        _remove(stock, shown, "")
    except FileNotFoundError:  # `--keep` was quicker
        pass
    except OSError as error:
        _warn_that_it_stays(shown, os.path.abspath(shown), error)


def _warn_that_it_stays(shown: str, path: str, error: OSError) -> None:
    words = f"The program has deleted {shown}, but it stays: {error.strerror}."
    events.warning("retention", words, path=path)


def _remove(stock: Callable[..., Any], given: Any, caller: str) -> Any:
    shown = os.fsdecode(given)
    change = pending.at(shown, follow=False)
    if isinstance(change, _Deletion):
        os.stat(given)  # which raises as for any file that is gone
    elif change is not None:  # which the program is still writing
        change.forsake()
        if sys.exc_info()[1] is not None:
            note_failure(change.path)
        if not os.path.lexists(shown):
            return None
    if caller != "shutil":  # that moves a file, or removes its whole folder
        with pending.own_calls(), suppress(OSError, ValueError):
            if _put_off(shown):
                return None
    result = stock(given)
    if caller != "shutil" and _latest and _may_be_checkpoint(shown):
        _note_rotation(shown)
    return result


def remove_tree(run: Run, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of `shutil.rmtree`. A folder goes at once, so the next save is not protected."""
    pending.before("remove", *args[:1], kwargs.get("path"))
    was_there = False
    if recent and args and targets.is_path(args[0]) and not pending.is_own_call():
        with pending.own_calls(), suppress(OSError, ValueError):
            was_there = os.path.isdir(args[0])
            inside = os.path.join(targets.real_path(os.fsdecode(args[0])), "")
            for path in list(recent):
                is_there = os.path.exists(path) and path not in doomed()
                is_last = _latest.get(series_key(path)) == path and is_there
                if is_last and os.path.join(path, "").startswith(inside):
                    run.deleted_last[series_key(path)] = time.monotonic()
    result = stock(*args, **kwargs)
    if was_there and not os.path.lexists(args[0]):
        _note_rotation(os.fsdecode(args[0]))
    return result


def _note_rotation(shown: str) -> None:
    """The program has deleted this. It goes on record if it is of a series that is being saved."""
    with pending.own_calls(), suppress(OSError, ValueError):
        path = targets.in_place_of_link(os.path.normpath(shown)).path
        inside = (os.path.join(path, os.path.basename(each)) for each in list(recent))
        if any(series_key(each) in _latest for each in (path, *set(inside))):
            events.record("rotated", path=path)


def begin() -> None:
    global _began
    _began = time.time()
    events.listeners.append(_note)  # as saves come through many doors


def _note(event: Event) -> None:
    if event.kind in ("saved", "renamed"):
        note_saved(event.details["path"])


def note_saved(path: str) -> None:
    if len(_latest) > _MOST_SERIES:
        _latest.clear()
        _names.clear()
    _names.add(os.path.basename(path))
    _latest[series_key(path)] = path
    recent.append(path)
    _failed.discard(path)
    if waiting := _waiting():
        family = series_key(path, loosely=True)
        with pending.own_calls():
            for each in waiting:
                each.has_successor |= series_key(each.path, loosely=True) == family
                each.is_timed |= os.path.dirname(each.path) == os.path.dirname(path)
            # `G_100.pth` is of use only with `D_100.pth`.
            if all(each.has_successor for each in waiting if each.is_timed):
                for each in filter(lambda each: each.has_successor, waiting):
                    each.settle()


def note_failure(path: str | None) -> None:
    """What waits for a save now stays until one succeeds, as does the file at `path`."""
    for each in _waiting():
        each.is_timed = each.has_successor
    if path is not None and os.path.isdir(os.path.dirname(path)):
        _failed.add(path)
        _names.add(os.path.basename(path))


def is_deleted(change: pending.Change | None) -> bool:
    return isinstance(change, _Deletion)


def as_the_program_sees(target: PathTarget) -> PathTarget:
    """A file that it has deleted is only ever renamed over, and passes nothing on."""
    if any(each.path == target.path for each in _waiting() if each.is_current()):
        return replace(target, stock_renames=True, inherits=False)
    return target


def doomed() -> list[str]:
    return [each.path for each in _waiting() if each.is_current()]


def make_room(run: Run, shown: str, file: str | int, nbytes: int) -> None:
    """Deletes them first after all, if `nbytes` fit in no other way at a path or a descriptor."""

    def delete() -> None:
        for each in _waiting():
            each.settle()

    paths = doomed()
    if isinstance(file, int):
        near = (path for path in paths if os.stat(path).st_dev == os.fstat(file).st_dev)
        file = next(near, "")
    if paths and file:
        run.delete_first_if_need_be(paths, delete, PathTarget(shown, file), nbytes)


def give_way_to(run: Run, file: Any) -> None:
    """A file that was opened after a deletion may count on that room."""
    raw = getattr(file, "buffer", file)
    raw = getattr(raw, "raw", raw)
    is_plain = type(raw) is io.FileIO and raw.writable() and not pending.is_own_call()
    if not (is_plain and any(each.is_timed for each in _waiting())):
        return
    fd, shown, reference = raw.fileno(), str(raw.name), weakref.ref(raw)

    def attempt(data: Any) -> int:
        alive = reference()  # a strong one would keep the file open. Not in a cycle's collection
        return os.write(fd, data) if alive is None else io.FileIO.write(alive, data)

    def write(data: Any) -> int:
        try:
            return attempt(data)
        except OSError as error:
            if not (faults.as_no_room(error) and any(each.is_timed for each in _waiting())):
                raise
        with pending.saving():
            make_room(run, shown, fd, memoryview(data).nbytes)
        return attempt(data)

    raw.write = write


def _waiting() -> list[_Deletion]:
    return [each for each in pending.changes[:] if isinstance(each, _Deletion)]


def _may_be_checkpoint(shown: str) -> bool:
    return os.path.basename(shown) in _names or recognition.is_named_as_checkpoint(shown)


def _put_off(shown: str) -> bool:
    if not _may_be_checkpoint(shown):
        return False
    path = targets.in_place_of_link(shown).path
    is_cleanup = path in _failed  # of a broken file, which here is the whole previous one
    _failed.discard(path)
    if is_cleanup and not os.path.lexists(path):
        return True
    status = os.lstat(path)
    if not (
        stat.S_ISREG(status.st_mode)
        and status.st_size
        and status.st_nlink <= 1
        and not recognition.is_temporary(path)
        and (is_cleanup or _is_last(path, status))
        and len(_waiting()) < _MOST_KEPT
        and os.access(os.path.dirname(path), os.W_OK)
        and pending.can_put_off()
    ):
        return False
    deletion = _Deletion(path, shown)
    deletion.is_timed = not is_cleanup
    pending.add(deletion)
    return True


def _is_last(path: str, status: os.stat_result) -> bool:
    if (latest := _latest.get(series_key(path))) is not None:
        return latest == path
    # Processes also pass files to each other, and ranks clear away an old run's before they look.
    ranks = sys.modules.get("torch.distributed")
    has_group = ranks is not None and ranks.is_available() and ranks.is_initialized()
    is_alone = not (ranks and has_group and ranks.get_world_size() > 1)
    if not (is_alone and status.st_mtime < _began and recognition.is_named_as_checkpoint(path)):
        return False
    # Not model.h5: C code that opens the name anew would find the old file, and append to it.
    return recognition.has_own_suffix(path) or recognition.holds_a_checkpoint(path)
