"""One save, whoever asks for it: plan, take a snapshot if need be, write, and report."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from suresave import events, phrasing, signals
from suresave.errors import SUMMARIES, CheckpointError, HostMemoryError, Unsaved
from suresave.storage import background, memory, targets, urls, volumes
from suresave.storage.background import Snapshot
from suresave.storage.targets import DeviceTarget, StreamTarget, Target, UrlTarget
from suresave.storage.writer import Outcome, Policy, write_file
from suresave.tensors import large_values, private
from suresave.tensors.large_values import ValueChanged
from suresave.tensors.planning import Plan, Prepared, Unpicklable, prepare

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class SaveReport:
    """What a finished save did."""

    path: Path | str | None
    """As it was asked for. A URL is a str, without secrets. None for a nameless file object."""
    nbytes: int
    seconds: float
    """From the call until the file was on the disk."""
    dropped: list[str]
    """The key paths of the values that could not be pickled, and were replaced."""
    warnings: list[str]


@dataclass(frozen=True)
class Options:
    policy: Policy
    unpicklable: Unpicklable = "raise"
    # False where the caller sends the events, as the file is only a part of its save.
    is_counted: bool = True


class Saved(NamedTuple):
    report: SaveReport
    outcome: Outcome


class PendingSave:
    """A save that goes on in the background. `save_async` makes it."""

    def __init__(self, job: background.Job[SaveReport]) -> None:
        self._job = job

    def done(self) -> bool:
        """Whether the save is over, with or without success. Does not block."""
        return self._job.done()

    def result(self, timeout: float | None = None) -> SaveReport:
        """Block until the file is on the disk. Raises what the save raised, or TimeoutError."""
        return self._job.result(timeout)


@signals.transparent
def plan(obj: object, *, unpicklable: Unpicklable = "raise") -> Plan:
    """What saving `obj` would write. Raises what a save would raise about it, and does no I/O."""
    with naming_memory_errors("the state"):
        return prepare(obj, unpicklable, "the state").plan


@signals.transparent
def save(
    obj: object,
    f: PathLike | IO[bytes],
    *,
    unpicklable: Unpicklable = "raise",
    wait_for_space: float = 0,
    rescue_dir: PathLike | None = None,
) -> SaveReport:
    """Save `obj` in place of `torch.save`. Blocks until the file is on the disk.

    A path or a URL holds its whole previous file or the whole new one, whatever happens meanwhile.

    Args:
        obj: Whatever `torch.save` takes.
        f: A path, a URL, or a binary file that is open for writing.
        unpicklable: "drop" saves the rest of `obj` without a value that cannot be pickled.
        wait_for_space: How many seconds to wait for room, in each spell of a full local disk.
        rescue_dir: A folder on another disk, which gets a copy if `f` cannot be written.

    Raises:
        CheckpointError: The save failed. Its `cause` says why.
    """
    f = urls.as_path(f)
    target = urls.resolve(f, "save") if urls.is_remote(f) else targets.resolve(f)
    options = Options(make_policy(wait_for_space, rescue_dir), unpicklable)
    report = run_save(obj, target, options).report
    _warn(target, report.warnings)
    return report


@signals.transparent
def save_async(
    obj: object,
    path: PathLike,
    *,
    unpicklable: Unpicklable = "raise",
    wait_for_space: float = 0,
    rescue_dir: PathLike | None = None,
) -> PendingSave:
    """Like `save`, but blocks only until `obj` may be changed again.

    That takes one copy of its tensors, or longer where free memory does not hold them all. Trouble
    with `obj` raises here. Trouble with the disk is logged, and raised by `result()`.
    """
    began = time.perf_counter()
    if not targets.is_path(path):
        raise TypeError("save_async takes a path or a URL. An open file needs the blocking save.")
    path = urls.as_path(path)
    target = urls.resolve(path, "save") if urls.is_remote(path) else targets.resolve_path(path)
    options = Options(make_policy(wait_for_space, rescue_dir), unpicklable)

    def finish(snapshot: Snapshot | None) -> SaveReport:
        return run_save(prepared, target, options, snapshot=snapshot, began=began).report

    with _reporting_failure(target, options):
        prepared = _prepare_for(target, obj, unpicklable)
    if isinstance(target, UrlTarget):
        background.finish_before_executors()
    with naming_memory_errors(target.shown):
        try:
            job = in_background(prepared, finish, shown=target.shown, turn=target.path)
        except ValueChanged:
            prepared = _prepare_for(target, obj, unpicklable)
            job = in_background(prepared, finish, shown=target.shown, turn=target.path)
    _warn(target, prepared.plan.warnings)
    return PendingSave(job)


def run_save(
    state: object,
    target: Target,
    options: Options,
    *,
    snapshot: Snapshot | None = None,
    began: float | None = None,
) -> Saved:
    """Every save comes through here, and blocks until the file is on the disk.

    `state` may be `Prepared` already, and `snapshot` what `in_background` has taken of that.
    """
    began = began or time.perf_counter()
    is_prepared = type(state) is Prepared
    with _reporting_failure(target, options, None if is_prepared else state):
        prepared: Any = state if is_prepared else _prepare_for(target, state, options.unpicklable)
        if snapshot is None:
            background.wait_for_jobs(target.path)
        try:
            outcome = write_file(snapshot or prepared.payload, target, options.policy)
        except ValueChanged:
            if is_prepared:
                raise  # it is for the caller to plan again
            prepared = _prepare_for(target, state, options.unpicklable)
            outcome = write_file(prepared.payload, target, options.policy)
    the_plan, seconds = prepared.plan, time.perf_counter() - began
    path: Path | str | None = None if target.path is None else Path(target.shown)
    if isinstance(target, UrlTarget):
        path = target.shown
        events.record_saved(path, the_plan.nbytes, outcome.flaw, seconds=seconds)
    elif options.is_counted and not isinstance(target, (StreamTarget, DeviceTarget)):
        full = os.path.abspath(target.shown)
        free = volumes.free_bytes(os.path.dirname(full))
        events.record_saved(full, the_plan.nbytes, outcome.flaw, seconds=seconds, free_bytes=free)
    said = [*the_plan.warnings, *outcome.warnings.values()]
    return Saved(SaveReport(path, the_plan.nbytes, seconds, the_plan.dropped, said), outcome)


def make_policy(wait_for_space: float, rescue_dir: PathLike | None) -> Policy:
    if math.isnan(wait_for_space) or wait_for_space < 0:
        raise ValueError(f"wait_for_space is a number of seconds from 0 up, not {wait_for_space}.")
    if wait_for_space and (timeout := private.process_group_timeout_seconds()) is not None:
        wait_for_space = min(wait_for_space, timeout * private.SHARE_OF_GROUP_TIMEOUT)
    folder = None if rescue_dir is None else targets.local_path(rescue_dir, "save to")
    return Policy(wait_for_space, rescue_dir=folder and os.path.abspath(folder))


def in_background(
    prepared: Prepared,
    finish: Callable[[Snapshot], background.Result],
    *,
    shown: str,
    turn: str,
    log_failure: bool = True,
    meanwhile: Callable[[], None] = lambda: None,
) -> background.Job[background.Result]:
    """Take a snapshot, and have `finish` write it on another thread.

    Jobs of one `turn`, such as a path, run in order. `meanwhile` is done during the copy, and
    if it raises, no job begins.
    """
    payload = prepared.payload
    snapshot = Snapshot(payload, payload.pool)
    if snapshot.is_partial:
        snapshot.release()
        background.wait_for_jobs(turn)  # it would have to wait for them anyway
        snapshot = Snapshot(payload, payload.pool)

    changes: list[ValueChanged] = []

    def work() -> background.Result:
        try:
            with naming_memory_errors(shown):
                if not snapshot.is_partial:
                    payload.let_go()
                return finish(snapshot)
        except ValueChanged as error:  # in the live part, so the caller is still waiting
            changes.append(error)
            return cast(background.Result, None)
        finally:
            payload.let_go()
            snapshot.release()

    try:
        with payload.queued():
            snapshot.take(meanwhile)
    except BaseException:
        snapshot.release()
        raise
    job = background.Job(turn, work, log_failure=log_failure)
    try:
        job.start()
        snapshot.detached.wait()
    except BaseException:
        snapshot.cancel()
        raise
    if changes:
        raise changes.pop()
    return job


@contextmanager
def naming_memory_errors(shown: str) -> Iterator[None]:
    try:
        yield
    except HostMemoryError:
        raise
    except MemoryError as error:
        raise HostMemoryError(
            "host-memory",
            f"Cannot save {shown}: {SUMMARIES['host-memory']}.\n"
            f"{phrasing.size(memory.free_bytes())} is free. Tensors and large numpy arrays need "
            "little, but lists, strings and small arrays are pickled in memory, at several times "
            "their size.\nJoin many small values into one tensor or array, or free some memory.",
        ) from error


def _prepare_for(target: Target, obj: object, unpicklable: Unpicklable) -> Prepared:
    with large_values.copying(isinstance(target, (StreamTarget, DeviceTarget))):
        prepared = prepare(obj, unpicklable, target.shown)
    if target.shown.endswith(".safetensors"):
        prepared.plan.warnings.append(
            "This is a torch archive, but torch.load takes a file with this name for safetensors."
        )
    return prepared


@contextmanager
def _reporting_failure(target: Target, options: Options, state: object = None) -> Iterator[None]:
    try:
        with naming_memory_errors(target.shown):
            yield
    except ValueChanged:
        raise  # the save begins again
    except CheckpointError as error:
        if target.path is not None and state is not None:
            Unsaved(target.shown, state).attach_to(error)
        if options.is_counted:
            events.record("failed", cause=error.cause, path=target.path or "")
        raise


def _warn(target: Target, messages: list[str]) -> None:
    # Only once the save is safe: a filter may turn a warning into an error.
    for message in messages:
        warnings.warn(f"Saving {target.shown}: {message}", stacklevel=3)
