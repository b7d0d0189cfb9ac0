"""A file that only its own library can write. That gets a sibling, the pause and the real cause."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from suresave.errors import CheckpointError
from suresave.protection.protected_run import Run
from suresave.storage import (
    activity,
    fault_messages,
    faults,
    folders,
    in_place,
    room,
    temporary_files,
    volumes,
    writer,
)
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.os import system
from suresave.storage.retries import Result
from suresave.storage.targets import OpenFileTarget, PathTarget

if TYPE_CHECKING:
    from suresave.protection.file_saves import Save

_PROOF_BYTES = 1 << 20


class _LibraryError(Exception):
    """Carries an OSError of the program's own past the code that explains those of the disk."""


def to_a_path(
    run: Run, save: "Save", target: PathTarget, nbytes: int, *, flush: bool
) -> tuple[Any, str]:
    """Returns what the library did, and why that was not atomic or durable."""
    is_refused = (
        target.inherits
        and os.path.exists(target.path)
        and not (os.path.isfile(target.path) and os.access(target.path, os.W_OK))
    )
    if is_refused or not os.path.isdir(target.folder):  # the library's error is the one to show
        return save.stock(_as_given(save, target)), _flush(target.path) if flush else ""

    def attempt() -> tuple[Any, str]:
        nonlocal nbytes
        if not (reason := _why_in_place(target, nbytes)):
            if save.stock_renames:
                return _call(save, target.path), _flush(target.path) if flush else ""
            with AtomicFile(target) as file:
                path = file.path_to_write(under_its_name=True)
                try:
                    result = _call(save, path)
                finally:
                    nbytes = max(nbytes, folders.tree_bytes(path) + _PROOF_BYTES)
                try:
                    return result, "" if file.commit(flush=flush) or not flush else writer.NO_FLUSH
                except (faults.RenameRefused, faults.FileHeld) as error:
                    if not (reason := room.Refusal(error, target, nbytes, True).why_overwrite()):
                        raise
        return _overwrite(run, save, target, reason), writer.not_atomic(reason)

    fate = fault_messages.nothing_overwritten(target.path)
    return _patiently(run, target.shown, target.path, attempt, lambda: nbytes, fate)


def to_an_open_file(run: Run, save: "Save", target: OpenFileTarget, nbytes: int) -> tuple[Any, str]:
    file = target.file
    if target.path is not None:

        def reserve() -> None:
            volumes.reserve(file.fileno(), file.tell(), nbytes, None, extend=False)

        _patiently(run, target.shown, target.path, reserve, lambda: nbytes, "")
    result = save.stock(save.target)
    file.flush()
    is_flushed = system.try_to_flush(file.fileno())
    return result, writer.not_atomic(writer.ALREADY_OPEN) if is_flushed else writer.NO_FLUSH


def _patiently(
    run: Run,
    shown: str,
    path: str,
    action: Callable[[], Result],
    needs: Callable[[], int],
    fate: str,
) -> Result:
    try:
        with fault_messages.naming_the_cause(shown, path, needs(), fate=fate):
            return room.patiently(action, shown, path, run.policy(), needs, fate)
    except _LibraryError as carrier:
        [error] = carrier.args
    raise error


def _call(save: "Save", path: str) -> Any:
    """torch's C++ does not say why a write failed, so the disk is asked, while it is still full."""
    try:
        with activity.doing("writing"):
            return save.stock(path)
    except CheckpointError:
        raise
    except Exception as error:
        if faults.as_no_room(error):
            raise
        was_writing = any(words in str(error) for words in ("unexpected pos", "failed", "write"))
        beside = PathTarget(path, temporary_files.new_path(os.path.dirname(path)))
        with room.trial(beside, _PROOF_BYTES, makes_room=False) as refusal:
            if was_writing and refusal is not None and refusal.cause in faults.NO_ROOM:
                raise refusal.error from error
        raise _LibraryError(error) if isinstance(error, OSError) else error  # noqa: B904


def _why_in_place(target: PathTarget, nbytes: int) -> str | None:
    """Raises where no way would work."""
    if in_place.is_held(target):
        return writer.HELD
    if (refusal := room.refusal_of(target, nbytes, renamed=True)) is None:
        return None
    if (reason := refusal.why_overwrite()) is None and not target.stock_renames:
        raise refusal.error
    if refusal.cause in faults.NO_ROOM and reason is None:
        raise refusal.error
    return reason


def _overwrite(run: Run, save: "Save", target: PathTarget, reason: str) -> Any:
    with run.removing_rescue_copies():
        if save.stock_opens_first and os.path.isfile(target.path):
            _call(save, os.devnull)
        run.before_overwrite(target, reason)
        try:
            result = _call(save, _as_given(save, target))
        except OSError as error:
            fate = f"It was being overwritten in place, as {reason}, and is now cut short."
            with fault_messages.naming_the_cause(target.shown, target.path, save.size(), fate=fate):
                raise error from None
        _flush(target.path)
    return result


def _as_given(save: "Save", target: PathTarget) -> Any:
    return target.path if isinstance(save.target, PathTarget) else save.target


def _flush(path: str) -> str:
    with suppress(PermissionError):  # a file that may be written, but not read
        if folders.flush_file(path):
            system.flush_folder(os.path.dirname(path))
            return ""
    return writer.NO_FLUSH
