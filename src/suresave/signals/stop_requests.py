"""SIGTERM and SIGUSR1 ask a trainer to stop. Here they are made to wait.

A `StopRequest` takes note of them for a loop, which stops after its step. Outside such a loop a
`Hold` puts off their whole effect until a save is over, but only once a run has called `enable`.
"""

import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, Protocol

from suresave.signals import handlers, wakeup
from suresave.signals.handlers import NUMBERS, Handler

# One request can arrive twice: with the whole job's, and from a parent that passes its own on.
SAME_REQUEST_SECONDS = 1.0


class Observer(Protocol):
    def changed(self, numbers: list[int]) -> None:
        """These signals would now be a request to stop, and wait."""

    def tick(self) -> None:
        """On another thread: at each signal, and several times a second. It must not block."""


class _State:
    """That of one process."""

    def __init__(self) -> None:
        self.requests: list[StopRequest] = []
        self.holds: set[Hold] = set()
        self.held: list[int] = []
        self.released: set[int] = set()  # on their way to the main thread
        self.first: Callable[[int], bool] | None = None
        self.waiting: list[int] = []
        self.heard_at: float | None = None
        self.handled_at = -SAME_REQUEST_SECONDS
        self.was_told = False  # outlasts the loop, as a loader's worker can be slow to die
        self.in_loop = mmap.mmap(-1, 1)  # which forked workers read


_state = _State()
_parents_loop: mmap.mmap | None = None
_observer: Observer | None = None


def enable(observer: Observer) -> None:
    global _observer
    if os.name == "posix":
        _observer = observer
        _update()
        wakeup.listen(_hear)


class StopRequest:
    """From `listen` on, a stop signal only sets `number`, and calls the program's handler.

    One that `is_shown` is itself the program's handler: it takes SIGUSR1 also from an earlier one,
    gives way to a later one, and sits out a second signal. Any other needs `enable`.
    """

    def __init__(self, *, is_shown: bool) -> None:
        self.is_shown = is_shown
        self.number = 0
        self.is_signalled = False  # and the main thread has seen it
        self.handlers_error: BaseException | None = None
        self._earlier: dict[int, Any] = {}
        self._is_in_loop = False

    def listen(self) -> None:
        if self in _state.requests or (self.is_shown and not wakeup.is_main_thread()):
            return
        self.number, self.is_signalled, self.handlers_error = requested(), False, None
        _state.was_told, _state.in_loop[0], self._is_in_loop = bool(self.number), 1, True
        _state.requests.append(self)
        for number in NUMBERS if self.is_shown else ():
            self._earlier[number] = signal.signal(number, self._on_stop)
        _update()

    def leave_the_loop(self) -> None:
        """Its loader's workers are no longer needed."""
        self._is_in_loop = False
        _state.in_loop[0] = any(each._is_in_loop for each in _state.requests)

    def close(self) -> None:
        if self in _state.requests:
            self.leave_the_loop()
            _state.requests.remove(self)
        while self._earlier:
            number, earlier = self._earlier.popitem()
            if signal.getsignal(number) == self._on_stop:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        _update()

    def note(self, number: int) -> None:
        self.number, _state.was_told = self.number or number, True

    def handle(self, number: int, frame: FrameType | None, handler: Handler | None) -> None:
        """On the main thread."""
        self.note(number)
        self.is_signalled = True
        if handler is not None:
            try:
                handler(number, frame)
            except BaseException as error:  # such as sys.exit(), which can wait for the save
                self.handlers_error = error

    def exit(self, number: int) -> NoReturn:
        error = self.handlers_error
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            raise error
        raise SystemExit(128 + number)

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier.get(number)
        if self in _state.requests:
            self.handle(number, frame, earlier if callable(earlier) else None)
        else:  # a forked child has no next step to wait for
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
            signal.raise_signal(number)


class Hold:
    """From its making to its release. Both may be on any thread."""

    def __init__(self) -> None:
        if _observer is not None:
            _state.holds.add(self)
            if len(_state.holds) == 1 or not _state.waiting:
                _update()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        """After the last one, the process may die here, or the program's handler raise."""
        if self not in _state.holds:
            return
        with handlers.lock:
            _state.holds.discard(self)
            if _state.holds:
                return
            held, _state.held = _state.held, []
        try:
            _let_through(held)
        finally:
            _update()


@contextmanager
def doing_first(action: Callable[[int], bool]) -> Iterator[None]:
    """In the block a stop signal takes effect only after `action`, and if that returns true."""
    outer, _state.first = _state.first, action
    try:
        _update()
        yield
    finally:
        _state.first = outer
        _update()


def requested() -> int:
    """The signal of a request to stop that is waiting, or 0. A Checkpointer's does not count."""
    asked = (each.number for each in _state.requests if not each.is_shown)
    return next(filter(None, asked), 0) or is_held()


def is_held() -> int:
    """The signal of a request to stop that waits for a save, or 0."""
    return next(filter(_is_a_stop, _state.held), 0)


def waiting() -> list[int]:
    """The signals that would now be a request to stop, and wait."""
    return _state.waiting


def is_saving() -> bool:
    return bool(_state.holds)


def is_listening() -> bool:
    return bool(_state.requests or _state.holds)


def was_told() -> bool:
    return _state.was_told


def parent_is_in_a_loop() -> bool:
    """In a forked child."""
    return _parents_loop is not None and bool(_parents_loop[0])


def let_the_programs_own_through() -> None:
    """For a save that pauses. A SIGUSR1 with a handler does not end that, and must not wait."""
    with handlers.lock:
        own = [number for number in _state.held if not _is_a_stop(number)]
        _state.held = [number for number in _state.held if number not in own]
    _let_through(own)


def _is_a_stop(number: int) -> bool:
    return number == signal.SIGTERM or handlers.of_the_program(number) is None


def _loop() -> StopRequest | None:
    return _state.requests[-1] if _state.requests else None


def _update() -> None:
    if _observer is None:
        return
    if wakeup.is_main_thread():
        handlers.take_over(_on_signal, _note_what_waits)
        if is_listening():  # in a forked child, as most of those never need a thread
            wakeup.listen(_hear)
    with handlers.lock:
        handlers.catch(is_listening() or _state.first is not None)
        _note_what_waits()


def _note_what_waits() -> None:
    loop = _loop()
    is_ours = is_listening() and not (loop and loop.is_shown)
    numbers = [n for n in NUMBERS if is_ours and _is_a_stop(n) and handlers.is_caught(n)]
    if not numbers:
        _state.heard_at = None
    if numbers != _state.waiting and _observer is not None:
        _state.waiting = numbers
        _observer.changed(numbers)


def _on_signal(number: int, frame: FrameType | None) -> None:
    if number in _state.released:
        _state.released.discard(number)
        _take_effect(number, frame)
    elif (loop := _loop()) is not None and number in _state.waiting:
        if not loop.is_signalled:
            loop.handle(number, frame, handlers.of_the_program(number))
    elif (loop is not None and loop.is_shown) or not _hold_back(number):
        _take_effect(number, frame)


def _hold_back(number: int) -> bool:
    with handlers.lock:
        if _state.holds and number not in _state.held:
            _state.held.append(number)
            _state.was_told |= _is_a_stop(number)
        return bool(_state.holds)


def _let_through(numbers: list[int]) -> None:
    for number in numbers:
        if (loop := _loop()) is not None and number in _state.waiting:
            loop.note(number)
        elif wakeup.is_main_thread():
            _take_effect(number, sys._getframe())
        elif handlers.of_the_program(number) is None:
            handlers.die_of(number)
        elif sys.platform != "win32":
            _state.released.add(number)
            _state.heard_at = None
            signal.pthread_kill(threading.main_thread().ident or 0, number)


def _take_effect(number: int, frame: FrameType | None) -> None:
    if _state.first is not None and not _state.first(number):
        return
    if (handler := handlers.of_the_program(number)) is None:
        handlers.die_of(number)
    _state.handled_at = time.monotonic()
    handler(number, frame)


def _hear(numbers: bytes) -> None:
    """Stands in for `_on_signal`, which cannot run while the main thread is in native code."""
    now = time.monotonic()
    for number in (each for each in numbers if each in NUMBERS):
        if waits := number in _state.waiting:
            first = _state.heard_at = _state.heard_at or now
            if now - first > SAME_REQUEST_SECONDS:
                handlers.die_of(number)
        # A handler that has just had this very signal may have made way for the default.
        if now - _state.handled_at < SAME_REQUEST_SECONDS:
            continue
        if waits and (loop := _loop()) is not None:
            loop.note(number)
        elif not (handlers.of_the_program(number) or _state.first or _hold_back(number)):
            handlers.die_of(number)
    if _observer is not None:
        _observer.tick()


def _begin_anew_in_child() -> None:
    global _state, _parents_loop
    _parents_loop, _state = _state.in_loop, _State()
    handlers.catch(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_anew_in_child)
