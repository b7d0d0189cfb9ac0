"""One file that a trainer saves. It goes down the write path, or if only its own library can write
it, that writes a sibling, so that a failure costs nothing.
"""

import io
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import psutil

from suresave import events, phrasing, saving, signals
from suresave.errors import CheckpointError, Unsaved, also
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.formats import recognition
from suresave.protection import (
    background_saves,
    claims,
    deletions,
    fresh_start,
    opening,
    pending,
    renames,
    resume_warnings,
    save_holds,
    small_files,
    state_rescue,
    stock_saves,
)
from suresave.protection.claims import Claim
from suresave.protection.keep.examination import Examination
from suresave.protection.keep.traits import Traits
from suresave.protection.protected_run import Run
from suresave.protection.renames import Written
from suresave.storage import after_commit, in_place, targets, writer
from suresave.storage.background import Snapshot
from suresave.storage.targets import DeviceTarget, OpenFileTarget, PathTarget
from suresave.tensors import planning, walking
from suresave.tensors.large_values import ValueChanged
from suresave.tensors.planning import Prepared

if TYPE_CHECKING:
    from suresave.protection.handles import Handle

# Told of each file and its size, before its room is reserved.
before_file: ContextVar[Callable[[PathTarget, int], None]] = ContextVar("before_file")
# The run's twin, while this thread saves a folder that is no part of `Run.staged`.
own_run: ContextVar[Run] = ContextVar("own_run")
_OWN_FAULT = "suresave met a fault of its own"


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
    least_bytes: int | None = None  # where the tensors of `state` do not tell
    claim: claims.Kind | None = None  # with which it may return early, under `--background`

    def size(self) -> int:
        """Roughly, for a save that only its own library can make."""
        return walking.tensor_bytes(self.state) if self.least_bytes is None else self.least_bytes


def redirect(run: Run, save: Save) -> Any:
    """Callers link, upload and rotate the file at once. So it is at its target when this returns,
    or a claim makes them wait.
    """
    run, f = own_run.get(run), save.target
    if type(f) is io.BytesIO:
        return _to_a_buffer(run, save)
    if background_saves.is_on():  # not under this save's hold, or a request to stop could starve
        if pending.is_own_call():  # a signal handler has broken into our code, and no hook applies
            save = replace(save, claim=None)
        with _failing(run, save):
            background_saves.before_save(_name_of(f), may_queue=_may_queue(run, save))
    with save_holds.holding(_name_of(f)):
        return _to_its_target(run, save)


def _to_its_target(run: Run, save: Save) -> Any:
    f = save.target
    fresh_start.before_save(f, save.state)
    if targets.is_path(f) and not deletions.is_deleted(pending.at(f)):
        pending.settle(f)  # the program has it open for writing too
    try:
        return _to_a_file(run, save)
    except Unprotectable as why:
        reason = str(why)
    if not (targets.is_path(f) and os.fspath(f) == os.devnull):
        with _failing(run, save):
            run.passed_through(walking.tensor_bytes(save.state), reason)
    return save.stock(f)


def save_state(
    run: Run,
    state: object,
    path: Any,
    stock: Callable[[Any], object],
    claim: claims.Kind | None = None,
) -> None:
    """In place of a framework's function that makes the folder and calls `torch.save`."""
    prepare = partial(planning.prepare, state, run.settings.unpicklable)
    redirect(run, Save(path, state, prepare, stock, makes_folder=True, claim=claim))


@signals.transparent
def _to_a_file(run: Run, save: Save) -> Any:
    with pending.saving(), _failing(run, save):
        if (handle := opening.handle_under(save.target)) is not None:
            return _to_a_handle(run, save, handle)
        target = _protectable(save)
        if run.staged is not None and run.staged.holds(target.path):
            target = replace(target, shown=run.staged.final_name(target.shown))
        try:
            try:
                return _write(run, save, target)
            except Unprotectable as why:
                reason = str(why)
            return _write_by_stock(run, save, target, reason)
        except BaseException:
            deletions.note_failure(target.path if isinstance(target, PathTarget) else None)
            raise


@contextmanager
def _failing(run: Run, save: Save) -> Iterator[None]:
    try:
        yield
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


def _to_a_handle(run: Run, save: Save, handle: "Handle") -> Any:
    """The file is flushed, put in place and reported when the program closes it."""
    is_direct = targets.unwrapped(save.target) is handle.file()
    with handle.saving(is_direct=is_direct):
        if is_direct:
            with suppress(Unprotectable):
                return _write(run, save, handle)
            handle.reserve(save.size())
        result = save.stock(opening.WithoutDescriptor(save.target) if is_direct else save.target)
    if is_direct or handle.traits is None:
        examination = _examine(run, save.state, save.size(), None)
        _warn_if_not_finite(run, handle.target.shown, examination)
        handle.traits = examination.traits() if examination else None
    return result


def _write(run: Run, save: Save, to: "PathTarget | OpenFileTarget | Handle") -> None:
    began = time.perf_counter()
    target, handle = (to, None) if isinstance(to, (PathTarget, OpenFileTarget)) else (to.target, to)
    try:
        if save.makes_folder:
            small_files.make_folder(run, os.path.dirname(target.path or ""))
        with saving.naming_memory_errors(target.shown):
            prepared = save.prepare(target.shown)
            if prepared.alteration is None:
                nbytes = prepared.plan.nbytes
                if isinstance(to, PathTarget) and _try_background(run, save, prepared, to, began):
                    return None
                if handle is None and _before_writing(run, target, nbytes):
                    return _write_in_burst(run, prepared, target)
                examination = _examine(run, save.state, nbytes, prepared)
                options = _options_for(run, target, flush=handle is None)
                place = target if handle is None else handle.as_target(nbytes)
                outcome = saving.run_save(prepared, place, options).outcome
    except ValueChanged:
        return _write(run, save, to)
    except (CheckpointError, Unprotectable):
        raise
    except Exception as error:
        if background_saves.is_late(error) or not _is_ours(error):
            raise
        raise Unprotectable(f"{_OWN_FAULT} ({error!r})") from None
    if prepared.alteration is not None:
        # The program may have its own way out, such as to save the state dict instead.
        why = planning.explain_alteration(prepared.alteration, target.shown)
        events.error("failed", why, cause="unpicklable", path=target.shown)
        try:
            raise prepared.alteration.stock_error
        finally:
            del prepared  # a cycle through this frame would keep the state alive
    _warn_of_the_state(target.shown, prepared.plan)
    resume_warnings.warn_if_unusable(run, target.shown, save.state, prepared)
    small_files.warn_of(outcome)
    if handle is None:
        _report(run, target, nbytes, began, outcome.flaw, examination)
    else:
        _warn_if_not_finite(run, target.shown, examination)
        handle.traits = examination.traits() if examination else None
    return None


def _may_queue(run: Run, save: Save) -> bool:
    """Not where an adapter is about to commit it, or to rotate."""
    if run.staged is not None:
        return save.claim is not None and run.staged.may_queue
    return save.claim is not None and after_commit.current.get() is None


def _claim(run: Run, save: Save, target: PathTarget, nbytes: int) -> Claim | None:
    if not (background_saves.is_on() and save.claim and _may_queue(run, save)):
        return None
    is_hidden = run.staged is not None
    if run.staged is not None and not run.staged.holds(target.path):
        return None
    if recognition.is_temporary(target.shown) or in_place.is_held(target):  # it is wanted at once
        return None
    kind, doomed = "checkpoint" if is_hidden else save.claim, deletions.doomed()
    return background_saves.claim_file(kind, target, nbytes, also=doomed, is_hidden=is_hidden)


def _try_background(
    run: Run, save: Save, prepared: Prepared, target: PathTarget, began: float
) -> bool:
    """False if the save has to block. `write` must neither look at the state nor keep it alive."""
    nbytes, buffered = prepared.plan.nbytes, run.buffered_traits
    if (claim := _claim(run, save, target, nbytes)) is None:
        return False
    examination: Examination | None = None

    def examine() -> None:
        nonlocal examination
        if examination := _examine(run, save.state, nbytes, prepared):
            examination.let_go()
        _warn_of_the_state(target.shown, prepared.plan)
        resume_warnings.warn_if_unusable(run, target.shown, save.state, prepared)

    def write(snapshot: Snapshot) -> None:
        run.housekeeper.before_save(target.path, nbytes)
        options = _options_for(run, target, flush=True)
        outcome = saving.run_save(prepared, target, options, snapshot=snapshot).outcome
        small_files.warn_of(outcome)
        _report(run, target, nbytes, began, outcome.flaw, examination, buffered)

    return background_saves.try_to_save(claim, target, prepared, examine, write)


def _write_in_burst(run: Run, prepared: Prepared, target: PathTarget | OpenFileTarget) -> None:
    """It is neither flushed nor examined, and only counted."""
    options = _options_for(run, target, flush=False)
    small_files.warn_of(saving.run_save(prepared, target, options).outcome)
    _warn_of_the_state(target.shown, prepared.plan)
    run.saved_in_burst(cast(str, target.path))


def _options_for(run: Run, target: PathTarget | OpenFileTarget, *, flush: bool) -> saving.Options:
    policy = run.policy(flush=flush)
    if policy.is_strict and recognition.is_temporary(target.shown):
        policy = replace(policy, is_strict=bool(_size_of(target.path)))
    return saving.Options(policy, is_counted=False)


def _warn_of_the_state(shown: str, plan: planning.Plan) -> None:
    if plan.dropped or plan.nbytes >= CHECKPOINT_FROM_BYTES:
        for message in plan.warnings:
            events.warning("state", f"Saving {shown}: {message}", once=message)


def _write_by_stock(run: Run, save: Save, target: PathTarget | OpenFileTarget, reason: str) -> Any:
    began, estimate = time.perf_counter(), save.size()
    in_burst = _before_writing(run, target, estimate)
    if reason.startswith(_OWN_FAULT):
        words = f"{target.shown} is written by its own library, as {reason}."
        events.info("remark", words, once=f"by stock {reason}")
    if isinstance(target, PathTarget):
        result, flaw = stock_saves.to_a_path(run, save, target, estimate, flush=not in_burst)
        resume_warnings.warn_if_unusable(run, target.shown, save.state, None, target.path)
    else:
        result, flaw = stock_saves.to_an_open_file(run, save, target, estimate)
    if in_burst:
        run.saved_in_burst(cast(str, target.path))
        return result
    with suppress(OSError):
        nbytes = os.stat(
            target.path if isinstance(target, PathTarget) else target.file.fileno()
        ).st_size
        _report(run, target, nbytes, began, flaw, _examine(run, save.state, nbytes, None))
    return result


def _size_of(path: str | None) -> int:
    return os.path.getsize(path) if path and os.path.isfile(path) else 0


def _before_writing(run: Run, target: PathTarget | OpenFileTarget, nbytes: int) -> bool:
    """Returns whether the file is part of a burst."""
    background_saves.finish()
    in_burst = run.is_part_of_burst(nbytes, target.path)
    if not in_burst:
        run.housekeeper.before_save(target.path, nbytes)
    if isinstance(target, OpenFileTarget) and not recognition.is_temporary(target.path or "tmp"):
        run.refuse_if_strict(f"{target.shown} would be written in place, as {writer.ALREADY_OPEN}.")
    if (waiting := after_commit.current.get()) and isinstance(target, PathTarget):
        waiting.spare(target.shown)
        run.make_room(waiting, target, nbytes)
    place = target.path or cast(OpenFileTarget, target).file.fileno()
    deletions.make_room(run, target.shown, place, nbytes)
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


def _to_a_buffer(run: Run, save: Save) -> Any:
    start = save.target.tell()
    result = save.stock(save.target)
    # Else it is a part of a file that is being saved just now.
    if not (pending.is_own_call() or any(change.stand_in() for change in pending.changes[:])):
        _note_buffer(run, save.state, save.target.tell() - start)
        resume_warnings.warn_if_unusable(run, "a checkpoint", save.state, None, save.target, start)
    return result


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
    examination: Examination | None,
    buffered: Mapping[int, Traits] | None = None,
) -> None:
    """`buffered` is `Run.buffered_traits` as it was at the call, if that is over."""
    buffered = run.buffered_traits if buffered is None else buffered
    with run.keeping_track(target.shown):
        _warn_if_not_finite(run, target.shown, examination)
        traits = examination.traits() if examination else buffered.get(nbytes, Traits())
        seconds = time.perf_counter() - began
        status = os.fstat(target.file.fileno()) if isinstance(target, OpenFileTarget) else None
        renames.report(
            run, Written(target.shown, target.path, nbytes, seconds, flaw, traits), status
        )


def _warn_if_not_finite(run: Run, shown: str, examination: Examination | None) -> None:
    if examination is not None and examination.non_finite:
        kept = " --keep spares the last checkpoint from before that." if run.settings.keep else ""
        names = phrasing.listing(examination.non_finite)
        words = f"{shown} has NaN or infinite values in {names}.{kept}"
        events.warning("non-finite", words, once="non-finite", path=run.final_name(shown))


def _name_of(f: Any) -> str | None:
    name = (
        f.shown if isinstance(f, PathTarget) else f if targets.is_path(f) else getattr(f, "name", 0)
    )
    return os.fsdecode(name) if isinstance(name, (str, os.PathLike)) else None


def _offer_a_rescue(run: Run, save: Save, error: Exception) -> None:
    if (name := _name_of(save.target)) is not None:
        unsaved = Unsaved(run.final_name(name), save.state, save.prepare)
        if background_saves.is_late(error):
            background_saves.drop(unsaved)
        else:
            unsaved.attach_to(error)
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
    if isinstance(target, PathTarget):
        return deletions.as_the_program_sees(target)
    if isinstance(target, OpenFileTarget):
        return target if target.path else _with_its_path(target)
    kind = "device or pipe" if isinstance(target, DeviceTarget) else type(f).__name__
    raise Unprotectable(f"its target is a {kind}, not a regular file")


def _with_its_path(target: OpenFileTarget) -> OpenFileTarget:
    """A file from `mkstemp` or `os.open` has only a number for a name."""
    with suppress(psutil.Error, OSError):
        for each in psutil.Process().open_files() if os.name == "posix" else ():
            if each.fd == target.file.fileno():
                return replace(target, shown=each.path, path=each.path)
    return target


def _is_ours(error: Exception) -> bool:
    """False for what the trainer's own code raises, such as a `__getstate__`."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    module = traceback.tb_frame.f_globals.get("__name__", "") if traceback else ""
    return module.partition(".")[0] in ("suresave", "torch", "psutil", "zlib_ng", "ctypes")
