"""Signals that end a run, and telling whether an ending came in the middle of an update."""

import _thread
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

import torch

from suresave.signals import loader_workers, wakeup
from suresave.signals.stop_requests import StopRequest

_CTRL_C_RETRY_SECONDS = 0.01
_CTRL_C_RETRIES = 300


class Signals:
    """While installed, SIGTERM and SIGUSR1 only set `stop_signal`, for the next step to act on."""

    def __init__(self) -> None:
        self.request = StopRequest(is_shown=True)
        self._earlier_ctrl_c: Any = None
        self._pid = os.getpid()
        self._ctrl_c_delays = 0
        self._ctrl_c_timer: threading.Timer | None = None

    @property
    def stop_signal(self) -> int:
        return self.request.number

    def install(self) -> None:
        if not wakeup.is_main_thread():
            return
        loader_workers.protect()
        self.request.listen()
        if self._earlier_ctrl_c is None and callable(signal.getsignal(signal.SIGINT)):
            self._earlier_ctrl_c = signal.signal(signal.SIGINT, self._on_ctrl_c)

    def uninstall(self) -> None:
        if self._ctrl_c_timer is not None:
            self._ctrl_c_timer.cancel()
        self.request.close()
        earlier, self._earlier_ctrl_c = self._earlier_ctrl_c, None
        if earlier is not None and signal.getsignal(signal.SIGINT) == self._on_ctrl_c:
            signal.signal(signal.SIGINT, earlier)

    def after_step(self) -> None:
        """Deliver a Ctrl+C that has been held back."""
        if self._ctrl_c_delays:
            self._on_ctrl_c(signal.SIGINT, None)

    def _on_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        if self._ctrl_c_timer is not None:
            self._ctrl_c_timer.cancel()
        earlier = self._earlier_ctrl_c or signal.default_int_handler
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
