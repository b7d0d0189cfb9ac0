"""`--background`: a save returns once it has a snapshot, and the program sees no difference.

The saves of a process, and whatever is put off behind them, reach the disk one by one in the
program's order. Whoever would see that early waits for their `claims`. After a failure the rest of
the queue is dropped, as an exception would have skipped it, and the program gets the error at the
next occasion.
"""

import contextvars
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, cast

from suresave import events
from suresave.distributed.guard import exits
from suresave.errors import Cause, CheckpointError, Unsaved
from suresave.formats.names import series_key
from suresave.protection import claims, hooking, pending, save_holds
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
_STARTS_A_PROGRAM = ("system", "posix_spawn", "posix_spawnp", "spawnv", "spawnve", "startfile")
_CHANGES_NEW_FILES = ("chdir", "chroot", "umask", "setuid", "seteuid", "setgid", "setegid")
_ENDS_A_PROCESS = ("abort", "kill", "killpg")


@dataclass
class _State:
    """That of one process."""

    files: dict[Claim, tuple[tuple[str, ...], int]] = field(default_factory=dict)  # series, size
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
            _hook()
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
    if _state.failure is not None and path:
        _say_that_it_is_dropped(path)
    _raise_failure()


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

    def during_the_copy() -> None:
        if not _passes_a_trial(target, nbytes):
            raise _MustBlock
        _state.files[claim] = series_key(target.path, loosely=True), nbytes
        examine()

    def write_or_keep(snapshot: Snapshot) -> None:
        try:
            _raise_if_dropped()
            with pending.saving():
                write(snapshot)
        except Exception as error:
            if (kept := snapshot.keep()) is not None:
                whole = replace(prepared, payload=cast(Any, kept))
                Unsaved(shown, None, lambda _: whole).attach_to(error)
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
        rest = stack.pop_all()
    _queue(claim, job.result, rest, context)
    _raise_failure()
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
        action()

    rest = ExitStack()
    rest.callback(_end, claim)
    rest.enter_context(stop_requests.Hold())
    _queue(claim, work, rest, _context_for(claim.record.paths[0]))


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
    claim: Claim, work: Callable[[], object], rest: ExitStack, context: contextvars.Context
) -> None:
    def job() -> None:
        with suppress(BaseException), rest:
            try:
                work()
            except BaseException as error:
                _note_failure(claim, error)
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
    if not claim.record.failure:
        with pending.own_calls():
            claim.release()


def _raise_if_dropped() -> None:
    if _state.failure is not None:
        raise _state.failure


def _note_failure(claim: Claim, error: BaseException) -> None:
    from suresave.protection import deletions, state_rescue  # which build on this file

    assert _run is not None
    run = _run
    path = run.final_name(claim.record.paths[0])
    if _state.failure is None:
        if not isinstance(error, CheckpointError):
            cause, error = error, CheckpointError("unclassified", f"{path}: {error!r}")
            error.__cause__ = cause
        run.failed(error)
        words = (
            f"The program had gone on while {path} was being saved. It gets this error at its next "
            "save, or at its exit. Nothing older is deleted for that file."
        )
        events.error("not-saved", words, path=path)
    elif claim in _state.files:
        _say_that_it_is_dropped(path)
    with pending.own_calls():
        deletions.note_failure(path if claim in _state.files else None)
        state_rescue.arm(lambda: run.settings)
        _state.failure = _state.failure or error
        claim.fail(getattr(error, "cause", "unclassified"), str(error))


def _say_that_it_is_dropped(path: str) -> None:
    events.error("not-saved", f"{path} is not saved either, as it came after.", path=path)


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
    words = f"Cannot go on with {path}: another process of this job has failed to save."
    raise CheckpointError(cast(Cause, cause), f"{words}\n{message}")


def _at_exit(failure: exits.Exit | None) -> None:
    # The interpreter has waited for the jobs by now, unless Ctrl+C broke into that.
    _state.gives_up = failure is not None or not threading.main_thread().is_alive()
    wait()
    if (error := _take_failure()) is not None:
        from suresave.protection import state_rescue

        if failure is None:
            exits.end_with_an_error()
            sys.excepthook(type(error), error, error.__traceback__)
        state_rescue.take(error)


def _hook() -> None:
    def named(*names: str) -> list[Any]:
        return [getattr(os, name) for name in names if hasattr(os, name)]

    groups = (
        getattr(sys.modules.get("torch.distributed"), f"{verb}_process_group", None)
        for verb in ("init", "destroy")
    )
    hooks: dict[Any, Any] = dict.fromkeys(named(*_STARTS_A_PROGRAM), _after_all)
    hooks |= dict.fromkeys(filter(None, groups), _after_all)
    hooks |= dict.fromkeys(named(*_CHANGES_NEW_FILES), _after_own)
    hooks |= dict.fromkeys([*named(*_ENDS_A_PROCESS), signal.raise_signal], _signal)
    hooks |= dict.fromkeys((os.execv, os.execve), _exec)
    hooks[os.readlink] = _readlink
    hooking.replace_builtins({stock: partial(hook, stock) for stock, hook in hooks.items()})
    with suppress(hooking.UnknownVersion):
        hooking.find(subprocess.Popen, "__init__").wrap(lambda call: _after_all(call.proceed))
        hooking.find(BaseProcess, "start", "self").wrap(_start)


def _after_all(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    pending.before("any", "")
    return stock(*args, **kwargs)


def _after_own(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_on() and not pending.is_own_call():
        claims.wait_for_own(lambda each: each.record.kind != "reader")
    return stock(*args, **kwargs)


def _exec(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    finish()
    return _after_all(stock, *args, **kwargs)


def _readlink(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    pending.before("look", *args[:1])
    return stock(*args, **kwargs)


def _signal(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A program that ends itself counts on what it has saved. A second signal of ours does not."""
    is_for_another = stock.__name__ == "kill" and args and 0 < args[0] != os.getpid()
    if is_for_another or args[1:] == (0,) or hooking.is_ours(sys._getframe().f_back):
        return stock(*args, **kwargs)
    return _after_own(stock, *args, **kwargs)


def _start(call: hooking.Call) -> Any:
    """A DataLoader starts its workers just after an epoch's save. They heed claims themselves."""
    worker = getattr(getattr(call["self"], "_target", None), "__name__", "")
    return call.proceed() if worker == "_worker_loop" else _after_all(call.proceed)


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
