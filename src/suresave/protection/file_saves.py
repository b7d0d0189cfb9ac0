"""One file that a trainer saves. It goes down the write path, or if only its own library can write
it, that writes a sibling, so that a failure costs nothing.
"""

import io
import os
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from suresave import events, phrasing, saving, signals
from suresave.errors import CheckpointError, Unsaved, also
from suresave.protection import small_files, state_rescue
from suresave.protection.keep.examination import Examination
from suresave.protection.keep.traits import Traits
from suresave.protection.protected_run import Run
from suresave.protection.settings import CHECKPOINT_FROM_BYTES
from suresave.storage import (
    after_commit,
    faults,
    folders,
    in_place,
    room,
    targets,
    writer,
)
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.os import system
from suresave.storage.targets import DeviceTarget, OpenFileTarget, PathTarget
from suresave.tensors import planning, walking
from suresave.tensors.planning import Prepared

# Told of each file and its size, before its room is reserved.
before_file: ContextVar[Callable[[PathTarget, int], None]] = ContextVar("before_file")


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


def redirect(run: Run, save: Save) -> Any:
    """Returns only when the file is at its target: callers link, upload and rotate it at once."""
    try:
        return _to_a_file(run, save)
    except Unprotectable as why:
        reason = str(why)
    f = save.target
    start = f.tell() if type(f) is io.BytesIO else None
    result = save.stock(f)
    if start is not None:
        _note_buffer(run, save.state, f.tell() - start)
    elif not (targets.is_path(f) and os.fspath(f) == os.devnull):
        run.passed_through(walking.tensor_bytes(save.state), reason)
    return result


def save_state(run: Run, state: object, path: Any, stock: Callable[[Any], object]) -> None:
    """In place of a framework's function that makes the folder and calls `torch.save`."""
    prepare = partial(planning.prepare, state, run.settings.unpicklable)
    redirect(run, Save(path, state, prepare, stock, makes_folder=True))


@signals.transparent
def _to_a_file(run: Run, save: Save) -> Any:
    try:
        target = _protectable(save)
        if run.staged is not None and run.staged.holds(target.path):
            target = replace(target, shown=run.staged.final_name(target.shown))
        try:
            return _write(run, save, target)
        except Unprotectable as why:
            if not isinstance(target, PathTarget):
                raise
            reason = str(why)
        return _write_by_stock(run, save, target, reason)
    except Unprotectable:
        raise
    except CheckpointError as error:
        run.failed(error)
        _offer_a_rescue(run, save, error)
        if isinstance(error, save.stock_error) or not isinstance(error, OSError):
            raise
        raise also(error, save.stock_error) from error.__cause__
    except Exception as error:
        _offer_a_rescue(run, save, error)
        raise


def _write(run: Run, save: Save, target: PathTarget | OpenFileTarget) -> None:
    began = time.perf_counter()
    try:
        if save.makes_folder:
            small_files.make_folder(run, os.path.dirname(target.path or ""))
        with saving.naming_memory_errors(target.shown):
            prepared = save.prepare(target.shown)
            if prepared.alteration is None:
                nbytes = prepared.plan.nbytes
                in_burst = _before_writing(run, target, nbytes)
                examination = None if in_burst else _examine(run, save.state, nbytes, prepared)
                options = saving.Options(run.policy(flush=not in_burst), is_counted=False)
                outcome = saving.run_save(prepared, target, options).outcome
    except (CheckpointError, Unprotectable):
        raise
    except Exception as error:
        if not _is_ours(error):
            raise
        raise Unprotectable(f"suresave met a fault of its own ({error!r})") from None
    if prepared.alteration is not None:
        # The program may have its own way out, such as to save the state dict instead.
        why = planning.explain_alteration(prepared.alteration, target.shown)
        events.error("failed", why, cause="unpicklable", path=target.shown)
        try:
            raise prepared.alteration.stock_error
        finally:
            del prepared  # a cycle through this frame would keep the state alive
    if prepared.plan.dropped or nbytes >= CHECKPOINT_FROM_BYTES:
        for message in prepared.plan.warnings:
            events.warning("state", f"Saving {target.shown}: {message}", once=message)
    small_files.warn_of(outcome)
    _report(run, target, nbytes, began, outcome.flaw, in_burst, examination)


def _write_by_stock(run: Run, save: Save, target: PathTarget, reason: str) -> Any:
    began, estimate = time.perf_counter(), walking.tensor_bytes(save.state)
    in_burst = _before_writing(run, target, estimate)
    if estimate >= CHECKPOINT_FROM_BYTES:
        events.info(
            "remark",
            f"{target.shown} is written by its own library, as {reason}. So a full disk is an "
            "error and no pause.",
            once=f"by stock {reason}",
        )
    result, flaw = _write_beside(run, save, target, estimate, flush=not in_burst)
    with suppress(OSError):
        nbytes = os.path.getsize(target.path)
        examination = None if in_burst else _examine(run, save.state, nbytes, None)
        _report(run, target, nbytes, began, flaw, in_burst, examination)
    return result


def _write_beside(
    run: Run, save: Save, target: PathTarget, nbytes: int, *, flush: bool
) -> tuple[Any, str]:
    """Returns what the library did, and why that was not atomic or durable."""
    previous_bytes = os.path.getsize(target.path) if os.path.isfile(target.path) else 0
    is_refused = os.path.exists(target.path) and not (
        os.path.isfile(target.path) and os.access(target.path, os.W_OK)
    )
    if target.stock_renames or is_refused:  # the library's own error is the one to show
        return save.stock(target.path), _flush(target.path) if flush else ""
    if not (reason := _why_in_place(target, max(nbytes, previous_bytes))):
        with AtomicFile(target) as file:
            try:
                path = file.path_to_write(under_its_name=True)
            except OSError:
                reason = "nothing can be made beside it"
            else:
                result = save.stock(path)
                try:
                    return result, "" if file.commit(flush=flush) or not flush else writer.NO_FLUSH
                except (faults.RenameRefused, faults.FileHeld) as error:
                    if not (reason := room.Refusal(error, target, nbytes, True).why_overwrite()):
                        raise
    with run.removing_rescue_copies():
        if previous_bytes:
            if save.stock_opens_first:
                save.stock(os.devnull)
            run.warn_of_overwrite(target.shown, reason)
            run.make_rescue_copy(target.path)
        result = save.stock(target.path if isinstance(save.target, PathTarget) else save.target)
        _flush(target.path)
    return result, writer.not_atomic(reason)


def _why_in_place(target: PathTarget, nbytes: int) -> str | None:
    if in_place.is_held(target):
        return writer.HELD
    refusal = room.refusal_of(target, nbytes, renamed=True)
    return None if refusal is None else refusal.why_overwrite()


def _flush(path: str) -> str:
    with suppress(PermissionError):  # a file that may be written, but not read
        if folders.flush_file(path):
            system.flush_folder(os.path.dirname(path))
            return ""
    return writer.NO_FLUSH


def _before_writing(run: Run, target: PathTarget | OpenFileTarget, nbytes: int) -> bool:
    """Returns whether the file is part of a burst."""
    in_burst = run.is_part_of_burst(nbytes, target.path)
    if not in_burst:
        run.housekeeper.before_save(target.path, nbytes)
    if (pending := after_commit.current.get()) and isinstance(target, PathTarget):
        pending.spare(target.shown)
        run.make_room(pending, target, nbytes)
    if (tell := before_file.get(None)) and isinstance(target, PathTarget):
        tell(target, nbytes)
    return in_burst


def _examine(run: Run, state: object, nbytes: int, prepared: Prepared | None) -> Examination | None:
    if state is None or not (nbytes >= CHECKPOINT_FROM_BYTES or run.settings.keep):
        return None
    try:
        examination = Examination(state)
        if prepared is not None:
            examination.scan_as_written(prepared)
        elif run.settings.keep:
            examination.scan_now()
    except Exception:  # the save does not depend on it
        return None
    return examination


@signals.transparent
def _note_buffer(run: Run, state: object, nbytes: int) -> None:
    examination = _examine(run, state, nbytes, None)
    _warn_if_not_finite(run, "A checkpoint", examination)
    run.buffered(nbytes, examination.traits() if examination else Traits())


def _report(
    run: Run,
    target: PathTarget | OpenFileTarget,
    nbytes: int,
    began: float,
    flaw: str,
    in_burst: bool,
    examination: Examination | None,
) -> None:
    try:
        if in_burst and target.path is not None:
            return run.saved_in_burst(target.path)
        _warn_if_not_finite(run, target.shown, examination)
        traits = examination.traits() if examination else run.buffered_traits.get(nbytes, Traits())
        run.saved(target.shown, target.path, nbytes, time.perf_counter() - began, flaw, traits)
    except Exception as error:  # the save itself is done
        events.warning(
            "internal-error",
            f"Could not keep track of {target.shown}: {error!r}.",
            once="bookkeeping",
        )
    return None


def _warn_if_not_finite(run: Run, shown: str, examination: Examination | None) -> None:
    if examination is not None and examination.non_finite:
        kept = " --keep spares the last checkpoint from before that." if run.settings.keep else ""
        names = phrasing.listing(examination.non_finite)
        events.warning(
            "non-finite", f"{shown} has NaN or infinite values in {names}.{kept}", once="non-finite"
        )


def _offer_a_rescue(run: Run, save: Save, error: Exception) -> None:
    f = save.target
    name = (
        f.shown if isinstance(f, PathTarget) else f if targets.is_path(f) else getattr(f, "name", 0)
    )
    if isinstance(name, (str, os.PathLike)):
        shown = run.final_name(os.fsdecode(name))
        Unsaved(shown, save.state, save.prepare).attach_to(error)
        state_rescue.arm(lambda: run.settings)


def _protectable(save: Save) -> PathTarget | OpenFileTarget:
    f = save.target
    if isinstance(f, PathTarget):
        return f
    if targets.is_path(f):
        if targets.is_url(str(f)):
            raise Unprotectable("its target is a URL")
        if targets.names_a_stream(os.fsdecode(f)):
            raise Unprotectable(
                "with a ':' in its name it is a hidden stream of another file, which looks empty"
            )
        if "\0" in os.fsdecode(f):  # each library has its own error for that
            raise Unprotectable("its name holds a NUL character")
        target = targets.resolve(f)
    else:
        try:
            target = targets.resolve(f)
        except (TypeError, ValueError, OSError):
            raise Unprotectable("its target is no open file") from None
    if isinstance(target, PathTarget) and save.stock_renames:
        return replace(targets.in_place_of_link(target.shown), stock_renames=True)
    if isinstance(target, (PathTarget, OpenFileTarget)):
        return target
    kind = "device or pipe" if isinstance(target, DeviceTarget) else type(f).__name__
    raise Unprotectable(f"its target is a {kind}, not a regular file")


def _is_ours(error: Exception) -> bool:
    """False for what the trainer's own code raises, such as a `__getstate__`."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    module = traceback.tb_frame.f_globals.get("__name__", "") if traceback else ""
    return module.partition(".")[0] in ("suresave", "torch", "psutil", "zlib_ng", "ctypes")
