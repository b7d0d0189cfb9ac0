"""Lets a step or a save finish when a stop signal has also gone to a DataLoader's workers."""

import functools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

from suresave.signals import handlers, stop_requests, wakeup
from suresave.signals.handlers import NUMBERS

MODULE = "torch.utils.data._utils.signal_handling"

_PARENTS_REACTION_SECONDS = 0.05

# By its id, for a parent that shares no memory with its workers.
is_in_a_loop: Callable[[int], bool] = lambda pid: False  # noqa: E731


@functools.cache
def protect() -> None:
    """Once torch is imported, and ahead of the signal. It does without a name that torch lacks."""
    module: Any = sys.modules.get(MODULE)
    if check := getattr(module, "_error_if_any_worker_fails", None):
        module._error_if_any_worker_fails = functools.partial(_check_workers, check)
    if os.name == "posix" and (setup := getattr(module, "_set_worker_signal_handlers", None)):
        module._set_worker_signal_handlers = functools.partial(_Shield, setup)


def _check_workers(stock: Callable[[], None]) -> None:
    """In torch's SIGCHLD handler. A loader still reports a dead worker whose batch it waits for."""
    try:
        stock()
    except RuntimeError:
        if stop_requests.is_listening() and not stop_requests.was_told():
            time.sleep(_PARENTS_REACTION_SECONDS)  # the worker may have got it first
        # This handler can interrupt ours, even before its first line.
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        is_coming = stop_requests.is_listening() and any(map(_handles_a_stop, frames))
        if not (stop_requests.was_told() or is_coming):
            raise


def _handles_a_stop(frame: FrameType) -> bool:
    is_ours = frame.f_code.co_name in ("_on_stop", "_on_signal", "_relay")
    return is_ours and frame.f_locals.get("number") in NUMBERS


class _Shield:
    """In a worker. While its parent is in a loop, a stop signal waits for the end of that loop.

    At any other time the worker has torch's own handlers, which also end one that is stuck.
    """

    def __init__(self, set_torchs_handlers: Callable[[], None]) -> None:
        self._set_torchs_handlers = set_torchs_handlers
        self._pid, self._parent = os.getpid(), multiprocessing.parent_process()
        self._parents_pid = os.getppid()
        self._is_signalled = False
        self._lowered: dict[int, int | None] = {}  # the actions to put back
        set_torchs_handlers()
        if self._parent is not None and wakeup.is_main_thread():
            for number in NUMBERS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._take(number)
            self._hear(b"")
            wakeup.listen(self._hear)

    def _take(self, number: int) -> None:
        """A SIGUSR1 handler that the worker has inherited stays, but for a Checkpointer's."""
        owner = getattr(handler := handlers.of_the_program(number), "__self__", None)
        if number == signal.SIGTERM or not handler or type(owner) is stop_requests.StopRequest:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            handlers.die_of(number)

    def _hear(self, numbers: bytes) -> None:
        assert self._parent is not None
        ours = [number for number in NUMBERS if signal.getsignal(number) == self._on_signal]
        self._is_signalled |= any(number in ours for number in numbers)
        if os.getppid() == self._parents_pid and (
            stop_requests.parent_is_in_a_loop() or is_in_a_loop(self._parent.pid or 0)
        ):
            while self._lowered:
                if (lowered := self._lowered.popitem())[0] in ours:
                    handlers.swap_action(*lowered)
        elif self._is_signalled:
            os._exit(0)
        elif not self._lowered:
            self._lowered = {number: handlers.swap_action(number) for number in ours}
            if signal.SIGTERM in ours:
                self._set_torchs_handlers()
