"""A run that is told to stop, and a known trainer's loop, which saves then and by the clock.

An adapter surrounds that loop with `training`. Anywhere else, a request only waits for a save.
"""

import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, NoReturn

import wrapt

from suresave import events, phrasing
from suresave.errors import CheckpointError
from suresave.protection import background_saves, save_holds
from suresave.protection.protected_run import Run
from suresave.signals import handlers, loader_workers, stop_requests, wakeup
from suresave.signals.stop_requests import StopRequest

_SAVE, _STOP = 1, 2  # the latter plus the signal
_STEP_SECONDS = 600  # for which a request waits for the end of a step
_UNWINDING_SECONDS = 10  # for which it waits for an error in the loop to end the process
_HANDLER_SECONDS = 2  # for which it waits for the main thread to call the program's handler

_loops: list["Loop"] = []
_watch: "_Watch | None" = None


def begin(run: Run) -> None:
    """Under `run` and `install()`. With `enable` alone, signals stay as they are."""
    global _watch
    if os.name == "posix" and _watch is None:
        _watch = _Watch(run)
        run.log.note_trainer()
        save_holds.is_awaited = lambda: not save_holds.has_answered and run.log.was_told_to_stop()
        loader_workers.is_in_a_loop = run.log.is_in_a_loop
        stop_requests.enable(_watch)
        wrapt.register_post_import_hook(lambda _: loader_workers.protect(), loader_workers.MODULE)


def current() -> "Loop | None":
    return _loops[-1] if _loops else None


@contextmanager
def training(run: Run, *, can_save: bool) -> Iterator["Loop"]:
    """On every rank, once the process group exists, and with the same `can_save`."""
    loop = Loop(run, can_save)
    _loops.append(loop)
    try:
        loop._open()
        yield loop
    except BaseException as error:
        loop._close(error)
        raise
    else:
        loop._close(None)
    finally:
        _loops.remove(loop)


class Loop:
    def __init__(self, run: Run, can_save: bool) -> None:
        from suresave.distributed.loop_ranks import LoopRanks  # which needs all of torch

        self.can_stop = can_save and _watch is not None
        self._run = run
        self._every = run.settings.every if can_save else None
        self._ranks = LoopRanks(run.settings.ledger, is_alone=not (self.can_stop or self._every))
        self._request = StopRequest(is_shown=False)
        self._agreed_signal = 0
        self._gives_up_at = math.inf
        self._was_told = self._is_watched = self._has_stopped = self._is_closed = False
        self.saved()
        if can_save:
            events.is_first("every")  # so nobody says that it has no effect
        else:
            run.warn_that_every_is_idle("the trainer is not set up to save checkpoints")

    @property
    def is_told_to_stop(self) -> bool:
        """As far as this rank knows."""
        return bool(self._request.number)

    def after_step(self) -> Literal["stop", "save"] | None:
        """All ranks call it equally often, and get the same answer."""
        if not self._agreed_signal:
            agreed = self._ranks.agree(self._proposal())
            if agreed < _STOP:
                return "save" if agreed else None
            self._agree_to_stop(agreed - _STOP)
        return "stop"

    def saved(self) -> None:
        """After any checkpoint of the trainer's."""
        self._saved_at = time.monotonic()

    def stop(self, step: int | None, path: str | os.PathLike[str] | None) -> NoReturn:
        """On every rank, after the save for "stop". Without a path on any, nothing was saved."""
        self._agree_to_stop(number := self._agreed_signal or self._request.number)
        background_saves.finish()
        name, path = signal.Signals(number).name, None if path is None else os.fspath(path)
        try:
            saved, was_told_here = self._ranks.meet(path, was_told=self._was_told)
        except CheckpointError:
            words = f"{name}: not all ranks came to the stop, so its checkpoint may be incomplete."
            events.error("not-saved", words, once=f"no stop {self._run.settings.start_id}")
        else:
            what = "the checkpoint" if step is None else f"step {step:,}"
            done = f"{what} is saved as {saved}" if saved else "nothing more was saved"
            known = {"step": step, "path": saved}
            events.warning(
                "stopped",
                f"{name}: {done}, and the run ends here.",
                once=f"stopped {self._run.settings.start_id} {step}",
                signal=number,
                was_told_here=was_told_here,
                **{key: value for key, value in known.items() if value is not None},
            )
        self._has_stopped = True
        self._ranks.leave(linger=True)
        if not wakeup.is_main_thread():  # where an exit would end only that thread
            handlers.die_of(number)
        self._request.exit(number)

    def _open(self) -> None:
        if self.can_stop:
            self._request.listen()
            self._run.log.note_loop(is_open=True)

    def _close(self, error: BaseException | None) -> None:
        """After a request it listens on, so that parents wait and a second signal still counts."""
        is_normal = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            if self.can_stop and is_normal and not self._has_stopped:
                self._heed_the_log()
                if number := self._request.number or self._ranks.request_of_another():
                    self._agree_to_stop(number)
                    self.stop(None, None)
            elif is_normal and self._has_stopped:  # the trainer has caught the exit
                self._request.exit(self._request.number)
        finally:
            self._is_closed = True
            self._ranks.leave(linger=False)
            self._request.leave_the_loop()
            if self.can_stop and not any(each.can_stop for each in _loops if each is not self):
                self._run.log.note_loop(is_open=False)
            if not self._request.number:
                self._request.close()
                if self._request.number:  # it came just now
                    handlers.die_of(self._request.number)
            elif not self._has_stopped:
                self._end_after_the_error()

    def _end_after_the_error(self) -> None:
        """The script may catch it. It must not go on for long, nor end as if it had finished."""
        from suresave.distributed.guard import exits

        def at_exit(failure: object) -> None:
            if failure is None:
                sys.stdout.flush()
                handlers.die_of(self._request.number)

        self._watch_the_request()
        self._gives_up_at = time.monotonic() + _UNWINDING_SECONDS
        exits.listen(at_exit)

    def _agree_to_stop(self, number: int) -> None:
        """From now on the request is this rank's too, which also ends a pause for room."""
        if not self._agreed_signal:
            self._call_the_handler()
            self._agreed_signal, self._was_told = number, bool(self._request.number)
            self._request.note(number)

    def _proposal(self) -> int:
        if number := self._request.number:
            self._call_the_handler()
            self._watch_the_request()
            return 0 if self._obstacle_or_announcement() else _STOP + number
        if not (self._every and self._ranks.is_first):
            return 0
        if time.monotonic() - self._saved_at < self._every:
            return 0
        if obstacle := self._ranks.obstacle():
            self._every = None
            events.warning(
                "remark", f"--every cannot save by the clock, as {obstacle}.", once="every idle"
            )
        return 0 if obstacle else _SAVE

    def _call_the_handler(self) -> None:
        """For a request that came through the run's log, and not as a signal."""
        request = self._request
        if request.number and not request.is_signalled and wakeup.is_main_thread():
            request.handle(request.number, sys._getframe(), handlers.of_the_program(request.number))

    def _heed_the_log(self) -> None:
        if (number := self._run.log.stop_signal()) in stop_requests.waiting():
            self._request.note(number)

    def _watch_the_request(self) -> None:
        if not self._is_watched:
            self._is_watched, self._gives_up_at = True, time.monotonic() + _STEP_SECONDS
            with suppress(RuntimeError, MemoryError):
                wakeup.start_thread(self._see_it_through)

    def _see_it_through(self) -> None:
        """On a thread of its own. It ends the process if no save can come of the request."""
        number, began = self._request.number, time.monotonic()
        if not (obstacle := self._obstacle_or_announcement()):
            self._ranks.tell_of_request(number)
        while not (obstacle or self._has_stopped):
            time.sleep(wakeup.TICK_SECONDS)
            obstacle = self._obstacle()
        if self._has_stopped or (self._agreed_signal and self._run.log.of_kind("stopped")):
            return  # the other ranks may have left
        words = f"{signal.Signals(number).name}: nothing more is saved, as {obstacle}."
        events.warning("not-saved", words, once=f"no stop {self._run.settings.start_id}")
        request, has_handler = self._request, handlers.of_the_program(number) is not None
        while stop_requests.is_saving() or (
            has_handler and not request.is_signalled and time.monotonic() < began + _HANDLER_SECONDS
        ):
            time.sleep(wakeup.TICK_SECONDS)
        handlers.die_of(number)

    def _obstacle_or_announcement(self) -> str | None:
        if not (obstacle := self._ranks.obstacle()) and not self._is_closed:
            what = "the run saves at the end of this step, and then ends"
            _announce(self._run, self._request.number, what)
        return obstacle

    def _obstacle(self) -> str | None:
        if self._is_closed:
            is_over = time.monotonic() > self._gives_up_at and current() is None
            return "training has ended with an error" if is_over else None
        if time.monotonic() > self._gives_up_at and not self._agreed_signal:
            return f"no step has ended in {phrasing.duration(_STEP_SECONDS)}"
        return self._ranks.dead_ranks()


class _Watch:
    """Joins this process's signals to the rest of the run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._announced = 0

    def changed(self, numbers: list[int]) -> None:
        is_awaited = bool(_loops) or not save_holds.has_answered
        self._run.log.note_waiting(numbers if is_awaited else [])

    def tick(self) -> None:
        save_holds.tick()
        if not stop_requests.waiting():
            self._announced = 0
            return
        if self._run.log.had_a_second_signal():
            handlers.die_of(self._run.log.stop_signal())
        loop = next((each for each in _loops[::-1] if each.can_stop), None)
        if loop is not None and not loop._has_stopped:
            loop._heed_the_log()
            if loop._request.number:
                loop._watch_the_request()
        elif not (self._announced or loop) and (number := self._waits_for_a_save()):
            self._announced = number
            what = "the save in flight is finished first"
            with suppress(RuntimeError):
                wakeup.start_thread(partial(_announce, self._run, number, what))

    def _waits_for_a_save(self) -> int:
        is_awaited = stop_requests.is_saving() and save_holds.is_awaited()
        return stop_requests.is_held() or (self._run.log.stop_signal() if is_awaited else 0)


def _announce(run: Run, number: int, what: str) -> None:
    words = f"{signal.Signals(number).name}: {what}. A second signal ends it at once."
    events.warning("stopping", words, once=f"stopping {run.settings.start_id}", signal=int(number))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loops.clear)
