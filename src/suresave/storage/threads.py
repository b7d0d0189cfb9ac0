"""Waiting for threads, in a way that Ctrl+C may break into at any moment.

The Condition and Event of `threading` take and release their lock in Python code. An exception from
a signal handler in there leaves it held, and the other threads then wait for good.
"""

import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# On Windows, Ctrl+C cannot break into a wait.
_LONGEST_WAIT_SECONDS = 0.2 if os.name == "nt" else 3600.0


class Condition:
    """It has no lock. Change the state and then notify, and wait without holding one."""

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def notify_all(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        if predicate():
            return True
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._waiters.add(waiter)
            while not predicate():
                if (seconds := deadline - time.monotonic()) <= 0:
                    return False
                with suppress(queue.Empty):
                    waiter.get(timeout=min(seconds, _LONGEST_WAIT_SECONDS))
            return True
        finally:
            self._waiters.discard(waiter)


class Event:
    def __init__(self) -> None:
        self._is_set = False
        self._changed = Condition()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._changed.notify_all()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        return self._changed.wait_for(self.is_set, timeout)


def try_to_start(thread: threading.Thread) -> bool:
    """False if the system allows no more threads, or the interpreter is shutting down."""
    handled = sys.exc_info()[1]
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        # `start` waits on an Event, which can fail to release its lock after Ctrl+C.
        if error.__context__ is not None and error.__context__ is not handled:
            raise error.__context__ from None
        return False
    return True
