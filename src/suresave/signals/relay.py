"""The program's own signal handlers, while one of our saves is on the main thread.

A handler raises into whatever code is running. There its TimeoutError would pass for a fault of the
disk and be retried, and any other Exception for a value that cannot be pickled.
"""

import _signal  # type: ignore[import-not-found]  # as `signal`, but without its slow enums
import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from suresave.signals import handlers

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NUMBERS = sorted(map(int, signal.valid_signals()))
_is_relaying = False
_got_sigterm = False


class _HandlerRaised(BaseException):
    """Carries a handler's Exception past every `except Exception` and `except OSError` of ours."""


def got_sigterm() -> bool:
    """Whether one has come during a save, and the program's handler has let it go on."""
    return _got_sigterm


def transparent(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """What a handler raises during the call reaches the caller as it is."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        global _is_relaying
        if _is_relaying or threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        relays: dict[int, functools.partial[None]] = {}
        try:
            for number in handlers.with_a_function(_NUMBERS):
                handler = _signal.getsignal(number)
                if callable(handler) and handler is not signal.default_int_handler:
                    relays[number] = functools.partial(_relay, handler)
                    _signal.signal(number, relays[number])
            try:
                _is_relaying = True
                return function(*args, **kwargs)
            finally:
                _is_relaying = False
        except _HandlerRaised as carrier:
            [error] = carrier.args
        finally:
            for number, relay in relays.items():
                if _signal.getsignal(number) is relay:  # else a handler has installed another
                    _signal.signal(number, *relay.args)
        raise error

    return call


def _relay(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    global _got_sigterm
    _got_sigterm |= number == signal.SIGTERM
    try:
        handler(number, frame)
    except Exception as error:
        if not _is_relaying:
            raise
        raise _HandlerRaised(error) from None
