"""Signals that end a run, and telling whether an ending came in the middle of an update."""

import _thread
import functools
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

import torch

from suresave.storage import threads
from suresave.tensors import private

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_CTRL_C_RETRY_SECONDS = 0.01
_CTRL_C_RETRIES = 300
_PARENTS_REACTION_SECONDS = 0.05

_listening = 0
_was_stopped = False  # outlasts the `with` block, as a worker can be slow to die
# Shared with forked workers: 1 from a stop signal until the `with` block is left.
_stopping = mmap.mmap(-1, 1)


class Signals:
    """While installed, SIGTERM and SIGUSR1 only set `stop_signal`, for the next step to act on."""

    def __init__(self) -> None:
        self.stop_signal = 0
        self.earlier_handlers_error: BaseException | None = None
        self._earlier: dict[int, Any] = {}
        self._pid = os.getpid()
        self._ctrl_c_delays = 0
        self._ctrl_c_timer: threading.Timer | None = None

    def install(self) -> None:
        global _listening, _stopping, _was_stopped
        if threading.current_thread() is not threading.main_thread() or self._earlier:
            return
        self.stop_signal, self.earlier_handlers_error = 0, None
        _stopping = mmap.mmap(-1, 1)  # not the one of a process that this one was forked from
        _was_stopped = False
        _ignore_stopped_workers()
        for number in _STOP_SIGNALS:
            self._replace(number, self._on_stop)
        if callable(signal.getsignal(signal.SIGINT)):
            self._replace(signal.SIGINT, self._on_ctrl_c)
        _listening += 1

    def uninstall(self) -> None:
        global _listening
        if self._ctrl_c_timer is not None:
            self._ctrl_c_timer.cancel()
        _listening -= bool(self._earlier)
        _stopping[0] = 0
        while self._earlier:
            number, earlier = self._earlier.popitem()
            if signal.getsignal(number) in (self._on_stop, self._on_ctrl_c):
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def after_step(self) -> None:
        """Deliver a Ctrl+C that has been held back."""
        if self._ctrl_c_delays:
            self._on_ctrl_c(signal.SIGINT, None)

    def _replace(self, number: int, handler: Any) -> None:
        self._earlier[number] = signal.signal(number, handler)

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        global _was_stopped
        earlier = self._earlier.get(number)
        if os.getpid() != self._pid:  # a forked child has no next step to wait for
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
            signal.raise_signal(number)
            return
        self.stop_signal, _stopping[0] = self.stop_signal or number, 1
        _was_stopped = True
        if callable(earlier):
            try:
                earlier(number, frame)
            except BaseException as error:  # such as sys.exit(), which can wait for the save
                self.earlier_handlers_error = error

    def _on_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        if self._ctrl_c_timer is not None:
            self._ctrl_c_timer.cancel()
        earlier = self._earlier.get(number, signal.default_int_handler)
        # Held back while an update is half done, for some seconds at most, so that it can be saved.
        may_wait = earlier is signal.default_int_handler and self._ctrl_c_delays < _CTRL_C_RETRIES
        if may_wait and os.getpid() == self._pid and is_inside_update(frame):
            self._ctrl_c_delays += 1
            self._ctrl_c_timer = threading.Timer(_CTRL_C_RETRY_SECONDS, _thread.interrupt_main)
            self._ctrl_c_timer.daemon = True
            self._ctrl_c_timer.start()
            return
        self._ctrl_c_delays = 0
        earlier(number, frame)


@functools.cache
def _ignore_stopped_workers() -> None:
    """If a stop signal has killed a DataLoader's workers, torch's handler would raise in mid-step.

    This is set up ahead of the signal: that handler can interrupt ours, even before its first line.
    """

    def has_stop_signal() -> bool:
        if _listening and not _was_stopped:
            time.sleep(_PARENTS_REACTION_SECONDS)  # the worker may have got it first
        return _was_stopped or any(map(_is_stop_handler, _callers(sys._getframe())))

    private.ignore_dead_workers_if(has_stop_signal)


def is_inside_update(frame: FrameType | None) -> bool:
    return any(map(_is_update, _callers(frame)))


def came_from_update(error: BaseException) -> bool:
    """Also if that error was caught, and this one raised in its place."""
    return any(_is_update(frame) for each in _chain(error) for frame in _frames(each.__traceback__))


def came_from_loader(error: BaseException) -> bool:
    return any(map(_is_loader, _frames(error.__traceback__)))


def came_from(error: BaseException, module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame in _frames(error.__traceback__))


def _is_update(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("step", "wrapper") and isinstance(
        frame.f_locals.get("self"), torch.optim.Optimizer
    )


def _is_stop_handler(frame: FrameType) -> bool:
    """Ours, or the relay in `suresave.signals`, which calls ours during a save."""
    return (
        frame.f_code.co_name in ("_on_stop", "_relay")
        and frame.f_locals.get("number") in _STOP_SIGNALS
    )


def _is_loader(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in (
        "torch.utils.data.dataloader",
        "torchdata.stateful_dataloader.stateful_dataloader",
    )


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _frames(traceback: TracebackType | None) -> Iterator[FrameType]:
    while traceback is not None:
        yield traceback.tb_frame
        traceback = traceback.tb_next


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _shield_loader_worker() -> None:
    """Lets a forked DataLoader worker outlive a signal to the whole job, to finish the step.

    Its parent's own SIGTERM still ends it. It also ends by itself once its parent is gone.
    """
    if (
        sys.platform != "linux"
        or not _listening
        or not any(map(_is_loader, _callers(sys._getframe())))
    ):
        return
    parent = os.getppid()

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != parent:
            pass
        time.sleep(_PARENTS_REACTION_SECONDS)  # it may have signalled its own group
        while _stopping[0]:
            time.sleep(_PARENTS_REACTION_SECONDS)
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    thread = threading.Thread(target=obey_only_the_parent, name="suresave-signals", daemon=True)
    if not threads.try_to_start(thread):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shield_loader_worker)
