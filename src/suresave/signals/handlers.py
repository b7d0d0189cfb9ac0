"""Puts one handler of ours beneath the program's for SIGTERM and SIGUSR1 (POSIX).

The program sets and sees only its own: Lightning, for one, leaves SIGUSR1 alone if that has any.
Where it has none, ours is in Python's table, but the kernel's action stays the default until
`catch` says otherwise. So a stuck process still dies of the signal, and any thread can switch.
"""

import _signal  # type: ignore[import-not-found]  # which `signal` looks into at each call
import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any, NoReturn

Handler = Callable[[int, FrameType | None], Any]

NUMBERS = [int(getattr(signal, name)) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]

lock = threading.RLock()  # a handler may run while its own thread holds it

_stock_set, _stock_get = _signal.signal, _signal.getsignal
_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_DEFAULT = None  # as ctypes gives SIG_DFL

_programs: dict[int, Any] = {}  # for the signals that have ours in Python's table
_pythons_action: int | None = None
_is_catching = False


def take_over(ours: Handler, changed: Callable[[], None]) -> None:
    """On the main thread. `changed` is called whenever the program has set a handler."""
    if _signal.signal is not _stock_set:
        return

    @functools.wraps(_stock_get)
    def get(number: int, /) -> Any:
        found = _stock_get(number)
        return _programs[number] if found is ours else found

    @functools.wraps(_stock_set)
    def set_(number: int, handler: Any, /) -> Any:
        global _pythons_action
        if number not in NUMBERS:
            return _stock_set(number, handler)
        previous, goes_beneath = get(number), callable(handler) or handler == signal.SIG_DFL
        with lock:
            _programs.setdefault(number, previous)
            _stock_set(number, ours if goes_beneath else handler)
            _programs[number] = handler
            if goes_beneath:
                _pythons_action = _get_action(number)
            catch(_is_catching)
            changed()
        return previous

    _signal.signal, _signal.getsignal = set_, get
    for number in NUMBERS:
        # Unless native code has a handler of which Python does not know, as faulthandler's.
        if callable(found := get(number)) or _get_action(number) == _DEFAULT:
            set_(number, _signal.SIG_DFL if found is None else found)


def of_the_program(number: int) -> Handler | None:
    handler = _signal.getsignal(number)
    return handler if callable(handler) else None


def with_a_function(numbers: list[int]) -> list[int]:
    """Those that have one in Python's table, ours included. Quick, as each save asks for all."""
    return list(compress(numbers, map(callable, map(_stock_get, numbers))))


def catch(is_on: bool) -> None:
    """Whether those signals reach our handler for which the program has none."""
    global _is_catching
    with lock:
        _is_catching = is_on
        old, new = (_DEFAULT, _pythons_action) if is_on else (_pythons_action, _DEFAULT)
        for number, handler in list(_programs.items()):
            if handler == signal.SIG_DFL and _get_action(number) == old:
                _set_action(number, new)


def is_caught(number: int) -> bool:
    return _pythons_action is not None and _get_action(number) == _pythons_action


def swap_action(number: int, action: int | None = _DEFAULT) -> int | None:
    """The kernel's, on any thread. Returns the one before."""
    before: int | None = _set_action(number, action)
    return before


def die_of(number: int) -> NoReturn:
    with lock:
        swap_action(number)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
    os._exit(128 + number)  # process 1 of a container is immune to its own signals


def _forget_the_lock() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_lock)
