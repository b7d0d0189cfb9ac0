"""When Ctrl+C was pressed, also while the main thread is in native code."""

import os
import signal
import time

from suresave.signals import wakeup

_SAME_PRESS_SECONDS = 0.3  # the terminal and a launcher may both deliver one press

_presses: list[float] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_presses.clear)


def listen() -> None:
    wakeup.listen(_hear)


def presses() -> list[float]:
    """When Ctrl+C was last pressed, and the time before that, by `time.monotonic`."""
    return _presses[-2:]


def program_has_a_handler() -> bool:
    return signal.getsignal(signal.SIGINT) is not signal.default_int_handler


def _hear(numbers: bytes) -> None:
    # torchrun answers a second Ctrl+C by sending SIGTERM.
    again = _presses and "TORCHELASTIC_RUN_ID" in os.environ
    if signal.SIGINT in numbers or (again and signal.SIGTERM in numbers):
        now = time.monotonic()
        if not _presses or now - _presses[-1] > _SAME_PRESS_SECONDS:
            _presses.append(now)
