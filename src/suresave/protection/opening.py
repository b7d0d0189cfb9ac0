"""`open`, which gives a checkpoint a handle on a sibling and leaves all else alone."""

import io
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING, Any

from suresave import signals
from suresave.errors import CheckpointError
from suresave.formats import recognition
from suresave.protection import background_saves, deletions, fresh_start, loads, pending, renames
from suresave.protection.protected_run import Run
from suresave.storage import targets, temporary_files
from suresave.storage.targets import PathTarget

if TYPE_CHECKING:
    from suresave.protection.handles import Handle

_TRUNCATING = frozenset({"wb", "bw", "w+b", "wb+", "bw+", "b+w", "+wb", "+bw"})
_READING = frozenset({"rb", "br", "r+b", "rb+"})
_NEAREST_CALLERS = 8
# They say for themselves what they do not protect.
_LEFT_ALONE = ("suresave.", "torch.distributed.checkpoint")
_COPIERS = {("shutil", "copyfile"), ("tarfile", "makefile"), ("zipfile", "_extract_member")}
_DEEPEST_WRAPPING = 4
_USED_BY_WRITERS = ("write", "flush", "seek", "tell", "writable", "seekable")


class FileIO(io.FileIO):
    """The raw file below a real `BufferedWriter`."""

    handle: "Handle | None" = None

    def write(self, data: Any, /) -> int:
        if self.handle is None or self.closed:
            return super().write(data)
        return self.handle.write(super().write, data)

    def _dealloc_warn(self, source: object) -> None:
        """How the buffered file above says that it is closed for want of a reference."""
        self._finalizing = True
        super()._dealloc_warn(source)  # type: ignore[misc]

    def close(self) -> None:
        try:
            if self.handle is not None and not self.closed:
                self.handle.close(is_dropped=self._finalizing)
        finally:
            super().close()


FileIO.__module__ = io.FileIO.__module__


class WithoutDescriptor(io.RawIOBase):
    """For C code, which would write to the descriptor itself, and so not pause."""

    def __init__(self, file: Any) -> None:
        vars(self).update({name: getattr(file, name) for name in _USED_BY_WRITERS})

    def close(self) -> None:
        """The file is the program's."""


def hook_for(run: Run, stock: Callable[..., Any]) -> Callable[..., Any]:
    changes = pending.changes

    def open(*args: Any, **kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode")
        if pending.gate is not None:
            is_writing = type(mode) is str and not {"w", "x", "+"}.isdisjoint(mode)
            pending.before("write" if is_writing else "read", *args[:1], kwargs.get("file"))
        is_truncating = type(mode) is str and mode in _TRUNCATING
        if is_truncating and (file := _open_checkpoint(run, sys._getframe(), args, kwargs)):
            return file
        if fresh_start.watch is not None and type(mode) is str and mode in _READING:
            loads.note_opening(args[0] if args else kwargs.get("file"), sys._getframe().f_back)
        if not changes:
            return stock(*args, **kwargs)
        if len(args) < 8 and pending.at(args[0] if args else kwargs.get("file")):
            kwargs["opener"] = kwargs.get("opener") or pending.open_as_shown
        deletions.give_way_to(run, file := stock(*args, **kwargs))
        return file

    return open


def handle_under(file: object, depth: int = _DEEPEST_WRAPPING) -> "Handle | None":
    """Ours, if `file` is it or writes into it, as a member of a ZIP does. None of its code runs."""
    raw = file.raw if type(file) in (io.BufferedWriter, io.BufferedRandom) else file  # type: ignore[attr-defined]
    if type(raw) is FileIO:
        return (
            raw.handle if raw.handle and raw.handle.pid == os.getpid() and not raw.closed else None
        )
    with suppress(AttributeError):
        fields = object.__getattribute__(raw, "__dict__").values() if depth else ()
        writers = (each for each in list(fields) if hasattr(type(each), "write"))
        return next(filter(None, (handle_under(each, depth - 1) for each in writers)), None)
    return None


def _arguments(
    file: Any,
    mode: str,
    buffering: Any = -1,
    encoding: Any = None,
    errors: Any = None,
    newline: Any = None,
    closefd: Any = True,
    opener: Any = None,
) -> tuple[Any, str, int]:
    is_plain = (encoding, errors, newline, closefd, opener) == (None, None, None, True, None)
    if not is_plain or type(buffering) is not int or buffering == 1:
        raise TypeError
    return os.fspath(file), mode, buffering


def _open_checkpoint(
    run: Run, hook: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """None if it is none, or if stock has its own error for this call."""
    try:
        name, mode, buffering = _arguments(*args, **kwargs)
    except TypeError:
        return None
    shown = os.fsdecode(name)
    if pending.is_own_call() or temporary_files.PREFIX in shown or sys.is_finalizing():
        return None
    if (caller := hook.f_back) is None:  # C code, such as an exit handler, which keeps no handle
        return None
    callers = (frame.f_code.co_name for frame, _ in islice(walk_stack(caller), _NEAREST_CALLERS))
    if not (
        recognition.is_named_as_checkpoint(shown, callers) or recognition.holds_a_checkpoint(shown)
    ):
        return None
    modules = [str(frame.f_globals.get("__name__")) for frame in (caller, caller.f_back) if frame]
    if modules[0].startswith(_LEFT_ALONE) or modules[-1].startswith(_LEFT_ALONE[1]):
        return None
    background_saves.finish()
    with pending.saving():
        return _open(run, caller, name, mode, buffering)


@signals.transparent
def _open(run: Run, caller: FrameType, name: Any, mode: str, buffering: int) -> Any:
    from suresave.protection.handles import Handle

    if (target := _protectable(run, name)) is None:
        return None
    is_copy = (caller.f_globals.get("__name__"), caller.f_code.co_name) in _COPIERS
    source = caller.f_locals.get("fsrc") if is_copy else None
    if source is not None:
        fresh_start.before_move(os.fsdecode(source.name), target.shown)
    elif not is_copy:
        fresh_start.before_save(target)
    # A move from another disk is the last step of that file's save.
    moved = renames.take_report(source.name) if source else None
    handle = Handle(run, target, mode, is_copy=is_copy and moved is None)
    try:
        raw = FileIO(name, mode, opener=handle.open)
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        return None
    raw.handle, handle.traits = handle, moved.traits if moved else None
    size = buffering if buffering > 1 else max(raw._blksize, io.DEFAULT_BUFFER_SIZE)  # type: ignore[attr-defined]
    buffered = io.BufferedRandom if "+" in mode else io.BufferedWriter
    file = buffered(raw, size) if buffering else raw
    handle.file = weakref.ref(file)
    pending.add(handle)
    if source is not None:  # shutil has the kernel copy, past `write`
        try:
            handle.reserve(os.fstat(source.fileno()).st_size)
        except BaseException:
            file.close()
            raise
    return file


def _protectable(run: Run, name: Any) -> PathTarget | None:
    try:
        target = targets.resolve_path(name)
    except CheckpointError:
        return None
    if not isinstance(target, PathTarget) or temporary_files.PREFIX in target.path:
        return None
    for earlier in pending.changes[:]:  # as of `f = open(...)` in a loop, which never closes it
        if earlier.path == target.path:
            earlier.give_way()
    run.housekeeper.before_save(target.path, 0)
    return deletions.as_the_program_sees(target)
