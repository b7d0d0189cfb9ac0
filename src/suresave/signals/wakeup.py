"""Hears signals while the main thread is in native code, where no Python handler can run.

Python has one wakeup descriptor. Ours stays in place, and all that arrives on it is passed on to
the program's, also if that is set later.
"""

import _thread
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

TICK_SECONDS = 0.2

_stock = signal.set_wakeup_fd


class _Listener:
    def __init__(self) -> None:
        self.hearers: list[Callable[[bytes], None]] = []
        self._reader, self._writer = socket.socketpair()
        self._reader.settimeout(TICK_SECONDS)
        self._writer.setblocking(False)
        self._lock = threading.RLock()
        start_thread(self._listen)
        self._programs_fd = self._take_over()

    def set_programs_fd(self, fd: int, options: dict[str, Any]) -> int:
        with self._lock:
            _stock(fd, **options)  # for its checks
            self._take_over()
            previous, self._programs_fd = self._programs_fd, fd
        return previous

    def hand_back(self) -> None:
        try:
            _stock(self._programs_fd)
        except (OSError, ValueError):
            _stock(-1)
        self._reader.close()
        self._writer.close()

    def _take_over(self) -> int:
        return _stock(self._writer.fileno(), warn_on_full_buffer=False)

    def _listen(self) -> None:
        with suppress(OSError):
            while True:
                numbers = b""
                with suppress(TimeoutError, MemoryError):
                    if not (numbers := self._reader.recv(256)):
                        return
                    with self._lock, suppress(OSError):
                        _write(self._programs_fd, numbers)
                for hear in self.hearers:
                    with suppress(MemoryError):
                        hear(numbers)


_listener: _Listener | None = None


def listen(hear: Callable[[bytes], None]) -> None:
    """`hear` gets the signals as they come, and none at each tick. It must not block.

    Only the main thread can begin the listening, and a forked child begins anew.
    """
    global _listener
    if _listener is None and is_main_thread():
        with suppress(OSError, RuntimeError, MemoryError):  # no more descriptors or threads
            _listener = _Listener()
        if signal.set_wakeup_fd is _stock:
            signal.set_wakeup_fd = _set_wakeup_fd
    if _listener is not None and hear not in _listener.hearers:
        _listener.hearers.append(hear)


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def start_thread(function: Callable[[], object]) -> None:
    """One that a program does not find when it joins its threads, and that takes no signal."""
    if sys.platform == "win32":
        _thread.start_new_thread(function, ())
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(function, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@functools.wraps(_stock)
def _set_wakeup_fd(fd: int, /, **options: Any) -> int:
    return _stock(fd, **options) if _listener is None else _listener.set_programs_fd(fd, options)


def _write(fd: int, numbers: bytes) -> None:
    if fd == -1:
        return
    if sys.platform == "win32":
        with suppress(OSError):  # there a socket is no file
            borrowed = socket.socket(fileno=fd)
            try:
                borrowed.send(numbers)
            finally:
                borrowed.detach()
            return
    os.write(fd, numbers)


def _stop_in_child() -> None:
    global _listener
    if _listener is not None:
        _listener.hand_back()
        _listener = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
