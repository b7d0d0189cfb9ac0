"""A save that only its own library can make. It writes a sibling, so its failure costs nothing."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from suresave.integrations.run import Run
from suresave.storage import delivery, faults, folders, in_place, replacement, temporaries
from suresave.storage.system import system
from suresave.storage.targets import PathTarget
from suresave.tensors.planning import Prepared


class Unprotectable(Exception):
    """This save cannot take the write path. The message says why."""


@dataclass(frozen=True)
class Save:
    """One call of a library's function that saves."""

    target: Any
    state: object  # None if only its bytes are known
    prepare: Callable[[str], Prepared]  # may raise `Unprotectable`
    stock: Callable[[Any], Any]  # the library's own way, to the target that it is given
    stock_error: type[Exception] = OSError  # what that raises for a fault of the disk
    stock_renames: bool = False
    stock_opens_first: bool = False  # before it knows whether the state can be saved
    makes_folder: bool = False


def write(run: Run, save: Save, target: PathTarget, nbytes: int, *, flush: bool) -> tuple[Any, str]:
    """Returns what the library did, and why that was not atomic or durable."""
    previous_bytes = os.path.getsize(target.path) if os.path.isfile(target.path) else 0
    is_refused = os.path.exists(target.path) and not (
        os.path.isfile(target.path) and os.access(target.path, os.W_OK)
    )
    if target.stock_renames or is_refused:  # the library's own error is the one to show
        return save.stock(target.path), _flush(target.path) if flush else ""
    if not (reason := _why_in_place(target, max(nbytes, previous_bytes))):
        hidden = temporaries.new_path(target.folder)
        try:
            os.mkdir(hidden)
        except OSError:
            reason = "nothing can be made beside it"
        else:
            try:
                return _write_beside(save, target, hidden, flush)
            except (faults.RenameRefused, faults.FileHeld) as error:
                if not (reason := delivery.why_overwrite(error, target, nbytes, True)):
                    raise
            finally:
                folders.discard(hidden)
    with run.bridging():
        if previous_bytes:
            if save.stock_opens_first:
                save.stock(os.devnull)
            run.warn_of_overwrite(target.shown, reason)
            run.bridge(target.path)
        result = save.stock(target.path if isinstance(save.target, PathTarget) else save.target)
        _flush(target.path)
    return result, delivery.not_atomic(reason)


def _why_in_place(target: PathTarget, nbytes: int) -> str | None:
    if in_place.is_held(target):
        return delivery.HELD
    probe = replacement.Replacement(target, trust_free_space=True)
    try:
        replacement.require_renames(target.folder)
        with probe:
            probe.reserve(nbytes)
    except OSError as error:
        return delivery.why_overwrite(error, target, nbytes, probe.created)
    return None


def _write_beside(save: Save, target: PathTarget, hidden: str, flush: bool) -> tuple[Any, str]:
    # Under its own name, which torch writes into the archive.
    path = os.path.join(hidden, os.path.basename(target.shown))
    result = save.stock(path)
    replacement.inherit(target.path, path)
    is_flushed = not flush or folders.flush_file(path)
    replacement.replace_patiently(path, target.path)
    if flush:
        system.flush_folder(target.folder)
    return result, "" if is_flushed else delivery.NO_FLUSH


def _flush(path: str) -> str:
    with suppress(PermissionError):  # a file that may be written, but not read
        if folders.flush_file(path):
            system.flush_folder(os.path.dirname(path))
            return ""
    return delivery.NO_FLUSH
