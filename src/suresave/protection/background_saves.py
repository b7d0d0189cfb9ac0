"""`--background`: a save returns once it has a snapshot, and the program sees no difference.

The saves of a process, and whatever is put off behind them, reach the disk one by one in the
program's order. Whoever would see that early waits for their `claims`. After a failure the rest of
the queue is dropped, as an exception would have skipped it, and the program gets the error at the
next occasion. By then it cannot save those states again, so they are rescued at once.
"""

import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from suresave import events
from suresave.distributed.guard import exits
from suresave.errors import Cause, CheckpointError, Unsaved
from suresave.formats.names import series_key
from suresave.protection import claims, pending, save_holds
from suresave.protection.claims import Claim, Use
from suresave.signals import stop_requests
from suresave.storage import background, room, targets, volumes
from suresave.storage.background import Job, Snapshot
from suresave.storage.targets import PathTarget

if TYPE_CHECKING:
    from suresave.protection.protected_run import Run
    from suresave.tensors.planning import Prepared

# A smaller file is on the disk sooner than anything could be gained, unless it has to queue.
FROM_BYTES = events.CHECKPOINT_FROM_BYTES

_TURN = "--background"  # what all jobs queue for
_MOST_QUEUED = 64
_LATE = "_suresave_is_late"


@dataclass
class _State:
    """That of one process."""

    files: dict[Claim, tuple[tuple[str, ...], int]] = field(default_factory=dict)  # series, size
    unsaved: dict[Claim, Unsaved] = field(default_factory=dict)
    failure: BaseException | None = None  # until the program has got it
    saver: int = 0  # the thread that has saved last
    gives_up: bool = False


_state = _State()
_run: "Run | None" = None
_when_on: list[Callable[[], None]] = []
_is_queued = contextvars.ContextVar("is_queued", default=False)


def begin(run: "Run") -> None:
    """In each process that has imported torch, as any of them may read what another saves."""
    global _run
    if _run is None and run.settings.background and run.settings.ledger:
        with suppress(OSError):  # then saves simply block
            claims.begin(run.settings.ledger)
            _run, pending.gate = run, _before_use
            pending.hook()
            while _when_on:
                _when_on.pop()()


def when_on(action: Callable[[], None]) -> None:
    """For a hook that no other run needs. `install` may ask for the background only later."""
    action() if _run is not None else _when_on.append(action)


def is_on() -> bool:
    """Whether this thread has to mind the queue."""
    return _run is not None and not _is_queued.get()


def is_possible() -> bool:
    """Whether this thread may leave a save behind."""
    return (
        _run is not None
        and _run.settings.background
        and not _is_queued.get()
        and pending.can_put_off()
        and not (stop_requests.requested() or save_holds.is_awaited())
    )


def is_busy() -> bool:
    """Whether what this thread does now would come before something that is in the queue."""
    return not _is_queued.get() and bool(claims.own())


def is_saving(path: str) -> bool:
    with pending.own_calls():
        real = targets.real_path(path)
    return any(claim.record.paths[0] == real for claim in list(_state.files))


def wait() -> None:
    """For all that is in the queue."""
    if not _is_queued.get():
        claims.wait_for_own(bool)


def finish() -> None:
    """Wait for the queue, and raise if it has failed."""
    if is_on():
        wait()
        _raise_failure()


def before_save(path: str | None, *, may_queue: bool) -> None:
    """The files of one checkpoint queue up. Those of the next wait, so that a kill costs one."""
    if not (path and may_queue and is_possible() and len(claims.own()) < _MOST_QUEUED):
        wait()
    elif files := dict(_state.files):
        with pending.own_calls():
            series = series_key(targets.real_path(path.replace("\0", "")), loosely=True)
        claims.wait_for_own(lambda each: each in files and files[each][0] == series)
    pending.before("save", path)
    _raise_failure()


def is_late(error: BaseException) -> bool:
    """Whether it comes from the queue, and so is not the fault of the call that raises it."""
    return _LATE in vars(error)


def drop(unsaved: Unsaved) -> None:
    """For a save that gives way to an earlier failure. Stock would have made it."""
    from suresave.protection import state_rescue  # which builds on this file

    assert _run is not None
    words = f"{unsaved.shown} is not saved either, as it came after."
    events.error("not-saved", words, path=unsaved.shown)
    with pending.own_calls():
        state_rescue.rescue(unsaved, _run.settings)


def claim_file(
    kind: claims.Kind, target: PathTarget, nbytes: int, *, also: Sequence[str], is_hidden: bool
) -> Claim | None:
    """None if the save has to block."""
    if not (is_possible() and (is_hidden or nbytes >= FROM_BYTES or is_busy())):
        return None
    if os.path.isdir(target.path) or not (is_hidden or claims.can_reach_all(target.path)):
        return None
    background.wait_for_jobs(target.path)  # the program's own `save_async`
    return claim(kind, [target.path, *also], is_shared=not is_hidden)


def claim(kind: claims.Kind, paths: Sequence[str], *, is_shared: bool = True) -> Claim | None:
    """None if nothing may be left behind just now."""
    with pending.own_calls(), suppress(OSError, RuntimeError, ValueError):
        if is_possible():
            real = [targets.in_place_of_link(path).path for path in paths]
            return Claim(kind, real, is_shared=is_shared)
    return None


def try_to_save(
    claim: Claim,
    target: PathTarget,
    prepared: "Prepared",
    examine: Callable[[], None],
    write: Callable[[Snapshot], None],
) -> bool:
    """Returns once the state may change. `write` gets its snapshot, in its turn.

    False if a trial has failed. Then the save must block, so that the call itself meets the fault.
    """
    from suresave.saving import in_background  # which needs all of torch

    fails_in_the_call = False

    def during_the_copy() -> None:
        if not _passes_a_trial(target, nbytes):
            raise _MustBlock
        _state.files[claim] = series_key(target.path, loosely=True), nbytes
        examine()

    def write_or_keep(snapshot: Snapshot) -> None:
        nonlocal fails_in_the_call
        try:
            _raise_if_dropped()
            with pending.saving():
                write(snapshot)
        except Exception:
            if (kept := snapshot.keep()) is None:
                fails_in_the_call = not snapshot.detached.is_set()
            else:
                whole = replace(prepared, payload=cast(Any, kept))
                _state.unsaved[claim] = Unsaved(shown, None, lambda _: whole)
            raise

    assert _run is not None
    shown, nbytes = _run.final_name(target.shown), prepared.plan.nbytes
    with ExitStack() as stack:
        stack.callback(_end, claim)
        context = _context_for(target.path)
        stack.enter_context(save_holds.holding(target.shown))
        try:
            job = in_background(
                prepared,
                lambda snapshot: context.run(write_or_keep, snapshot),
                shown=shown,
                turn=_TURN,
                log_failure=False,
                meanwhile=during_the_copy,
            )
        except _MustBlock:
            return False
        if fails_in_the_call:  # so the program still has the state, as after a blocking save
            finish()
            job.result()
        rest = stack.pop_all()
    _queue(claim, job.result, rest, context)
    return True


class _MustBlock(Exception):
    pass


def _passes_a_trial(target: PathTarget, nbytes: int) -> bool:
    if queued_bytes := sum(size for _, size in list(_state.files.values())):
        if volumes.shows_less_than(target.folder, queued_bytes + nbytes):
            return False
        nbytes = 1  # a reservation could take the room of those before it, if only for a moment
    with room.trial(target, nbytes, renamed=True, makes_room=False) as refusal:
        return refusal is None


def put_off(action: Callable[[], object], *paths: str, kind: claims.Kind = "action") -> None:
    """Runs once all earlier saves are on the disk, and never if one fails. It changes `paths`."""
    if is_busy() and (claimed := claim(kind, paths)):
        after(claimed, ExitStack(), action)
    else:
        finish()
        action()


def after(claim: Claim, unfinished: ExitStack, action: Callable[[], object]) -> None:
    """Leaves `unfinished` in its turn, with the queue's error if it has one. `action` follows."""

    def work() -> None:
        with unfinished:
            _raise_if_dropped()

    rest = ExitStack()
    rest.callback(_end, claim)
    rest.enter_context(stop_requests.Hold())
    _queue(claim, work, rest, _context_for(claim.record.paths[0]), action)


def is_giving_up() -> bool:
    """Whether a pause for room is to end, as the program is ending with an error or by Ctrl+C."""
    return _is_queued.get() and (_state.gives_up or exits.failure_in_shutdown() is not None)


def _context_for(path: str) -> contextvars.Context:
    """A job's own, with what only the calling frames can tell."""
    assert _run is not None
    context = contextvars.Context()
    context.run(_is_queued.set, True)
    with _run.keeping_track(path), pending.own_calls():
        context.run(_run.housekeeper.note_caller, path)
    return context


def _queue(
    claim: Claim,
    save: Callable[[], object],
    rest: ExitStack,
    context: contextvars.Context,
    action: Callable[[], object] = lambda: None,
) -> None:
    def job() -> None:
        with suppress(BaseException), rest:
            is_saved = False
            try:
                save()
                is_saved = True
                action()
            except BaseException as error:
                _note_failure(claim, error, is_saved=is_saved)
                raise

    _state.saver = threading.get_ident()
    exits.listen(_at_exit)
    queued = Job(_TURN, partial(context.copy().run, job))
    try:
        claim.begin()
        queued.start()
    except BaseException:  # Ctrl+C. If the job has started after all, the interpreter waits for it
        claim.release()
        raise


def _end(claim: Claim) -> None:
    _state.files.pop(claim, None)
    _state.unsaved.pop(claim, None)
    if not claim.record.failure:
        with pending.own_calls():
            claim.release()


def _raise_if_dropped() -> None:
    if _state.failure is not None:
        raise _state.failure


def _note_failure(claim: Claim, error: BaseException, *, is_saved: bool) -> None:
    from suresave.protection import deletions, state_rescue  # which build on this file

    assert _run is not None
    run = _run
    path, unsaved = run.final_name(claim.record.paths[0]), _state.unsaved.pop(claim, None)
    if is_saved:
        words = (
            f"What the program does after saving {path} has failed in the background: {error!r}\n"
            "That save is whole. The program gets this error at its next save, or at its exit."
        )
        events.warning("remark", words, path=path)
    elif _state.failure is None:
        if not isinstance(error, CheckpointError):
            cause, error = error, CheckpointError("unclassified", f"{path}: {error!r}")
            error.__cause__ = cause
        run.failed(error)
        words = (
            f"The program had gone on while {path} was being saved. It gets this error at its next "
            "save, or at its exit. Nothing older is deleted for that file."
        )
        events.error("not-saved", words, path=path)
        if unsaved is not None and not getattr(error, "_is_rescued", False):
            with pending.own_calls():
                state_rescue.rescue(unsaved, run.settings)
    elif unsaved is not None:
        drop(unsaved)
    with pending.own_calls():
        deletions.note_failure(path if claim in _state.files else None)
        _state.failure = _state.failure or error
        vars(_state.failure)[_LATE] = True
        claim.fail(getattr(error, "cause", "unclassified"), str(error))


def _take_failure() -> BaseException | None:
    if _state.failure is None:
        return None
    wait()  # the rest of the queue has to see it
    error, _state.failure = _state.failure, None
    with pending.own_calls():
        claims.release_failed()
    return error


def _raise_failure() -> None:
    if (error := _take_failure()) is not None:
        try:
            raise error
        finally:
            del error  # a cycle through this frame would keep the snapshots alive


def _before_use(use: Use, path: str) -> None:
    if _is_queued.get() or (failed := claims.wait(use, path)) is None:
        return
    # `exists` and `glob` would swallow the error, and a logger's thread would die of it.
    trainers = threading.main_thread().ident, _state.saver
    if use in ("look", "list", "save", "any") or threading.get_ident() not in trainers:
        return
    _raise_failure()
    cause, message = failed.failure
    words = f"Cannot go on with {path}: another process of this job has failed in the background."
    raise CheckpointError(cast(Cause, cause), f"{words}\n{message}")


def _at_exit(failure: exits.Exit | None) -> None:
    # The interpreter has waited for the jobs by now, unless Ctrl+C broke into that.
    _state.gives_up = failure is not None or not threading.main_thread().is_alive()
    wait()
    if (error := _take_failure()) is not None and failure is None:
        exits.end_with_an_error()
        sys.excepthook(type(error), error, error.__traceback__)


@contextmanager
def on_all_ranks() -> Iterator[None]:
    """Surrounds a save that the ranks make together."""
    finish()
    with claims.ignoring_others():
        yield


def _begin_anew_in_child() -> None:
    global _state
    _state = _State()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_anew_in_child)
