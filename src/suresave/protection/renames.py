"""A program's own renames and links. A save to a temporary name counts under its final one."""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from suresave import events, signals
from suresave.formats import recognition
from suresave.protection import deletions, fresh_start, pending, save_holds
from suresave.protection.keep.traits import Traits
from suresave.protection.protected_run import Run
from suresave.storage import folders, targets, temporary_files, writer
from suresave.storage.os import system

_LONGEST_WAIT_SECONDS = 10
_MOST_HELD = 16


@dataclass(frozen=True)
class Written:
    shown: str
    path: str | None
    nbytes: int
    seconds: float
    flaw: str = ""
    traits: Traits = field(default_factory=Traits)


class _Held(pending.Change):
    """The report of a save, while the program may yet give the file its name."""

    def __init__(self, run: Run, written: Written, status: os.stat_result) -> None:
        super().__init__()
        self._run, self.written, self.status = run, written, status

    def is_of(self, path: str, status: os.stat_result) -> bool:
        return path == self.written.path or self.is_unchanged(status)

    def is_unchanged(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, self.status) and all(
            getattr(status, name) == getattr(self.status, name)
            for name in ("st_size", "st_mtime_ns")
        )

    def settle(self) -> None:
        if pending.drop(self):
            _count(self._run, self.written)

    def tick(self) -> None:
        if time.monotonic() - self.since > _LONGEST_WAIT_SECONDS:
            self.settle()


def report(run: Run, written: Written, status: os.stat_result | None = None) -> None:
    """Every file that a trainer has saved. `status` tells one apart that has no path."""
    is_staged = run.staged is not None and run.staged.holds(written.path)
    if not is_staged and (written.path is None or recognition.is_temporary(written.path)):
        with suppress(OSError):
            held = _Held(run, written, status or os.stat(written.path or ""))
            for earlier in _held():
                if earlier.is_of(written.path or "", held.status) or len(_held()) >= _MOST_HELD:
                    earlier.settle()
            return pending.add(held)
    return _count(run, written)


def take_report(path: str) -> Written | None:
    """Of a temporary file that gets its name now."""
    with suppress(OSError):
        for held in _held():
            if held.is_of(targets.real_path(path), os.stat(path)) and pending.drop(held):
                return held.written
    return None


def rename(run: Run, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of `os.rename`, `os.replace` and `os.link`."""
    if pending.is_own_call() or len(args) != 2:
        return stock(*args, **kwargs)
    has_folder = (kwargs.get("src_dir_fd"), kwargs.get("dst_dir_fd")) != (None, None)
    if has_folder or not all(isinstance(each, (str, bytes, os.PathLike)) for each in args):
        return stock(*args, **kwargs)
    source, target = map(os.fsdecode, args)
    if temporary_files.PREFIX in source + target:
        return stock(*args, **kwargs)
    pending.before("read" if stock.__name__ == "link" else "remove", source)
    pending.before("write", target)
    if deletions.is_deleted(pending.at(source, follow=False)):
        os.lstat(source)  # which raises as for any file that is gone
    pending.settle(source)
    fresh_start.before_move(source, target)
    if stock.__name__ != "link" and deletions.is_deleted(pending.at(target, follow=False)):
        stock = os.replace  # in one step, also on Windows
    elif pending.at(target, follow=False) or os.path.isdir(source):
        pending.settle(target)
    is_final = recognition.is_temporary(source) and recognition.is_named_as_checkpoint(target)
    with pending.own_calls():
        written = _flushed(run, source, target) if is_final else None
        result = stock(*args, **kwargs)
        name = os.path.basename(source.rstrip("/" + os.sep))
        if (
            written
            or _held()
            or run.settings.keep
            or any(name in p for p in list(deletions.recent))
        ):
            _note(run, source, target, written, is_link=stock.__name__ == "link")
    save_holds.renamed(source, target)
    return result


@signals.transparent
def _flushed(run: Run, source: str, target: str) -> Written | None:
    """A checkpoint that was written unseen: after a power cut, its name could lead to nothing."""
    began = time.perf_counter()
    try:
        status = os.lstat(source)
        if not stat.S_ISREG(status.st_mode) or any(h.is_unchanged(status) for h in _held()):
            return None
        if run.is_part_of_burst(status.st_size, targets.real_path(target)):
            return None
        flaw = "" if folders.flush_file(source) else writer.NO_FLUSH
    except (FileNotFoundError, PermissionError, ValueError):  # the rename has the last word
        return None
    return Written(target, None, status.st_size, time.perf_counter() - began, flaw)


@signals.transparent
def _note(run: Run, source: str, shown: str, written: Written | None, *, is_link: bool) -> None:
    with run.keeping_track(shown), suppress(OSError):
        source, path = (targets.in_place_of_link(each).path for each in (source, shown))
        for held in _held():
            if held.is_of(source, os.lstat(path)) and pending.drop(held):
                written = held.written
        if written is not None:
            system.flush_folder(os.path.dirname(path))
            # How the temporary file was written no longer matters, if it is on the disk.
            flaw = written.flaw if written.flaw == writer.NO_FLUSH else ""
            nbytes = os.path.getsize(path)
            report(run, replace(written, shown=shown, path=path, nbytes=nbytes, flaw=flaw))
            return
        if not is_link and any(source in (p, os.path.dirname(p)) for p in list(deletions.recent)):
            system.flush_folder(os.path.dirname(path))
            events.record("renamed", path=path, source=source)
        if run.settings.keep:
            run.renamed(source, path)


def _held() -> list[_Held]:
    return [each for each in pending.changes[:] if isinstance(each, _Held)]


def _count(run: Run, written: Written) -> None:
    run.saved(
        written.shown, written.path, written.nbytes, written.seconds, written.flaw, written.traits
    )
