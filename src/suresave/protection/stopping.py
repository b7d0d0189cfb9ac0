"""A known trainer's loop: it saves and exits when told to stop, and saves by the clock."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NoReturn

from suresave import events
from suresave.protection.protected_run import Run

_SAVE, _STOP = 1, 2  # the latter plus the signal

_current: "Loop | None" = None


class Loop:
    def __init__(self, run: Run, can_save: bool) -> None:
        from suresave.checkpointer.stop_signals import Signals
        from suresave.distributed import coordinator
        from suresave.distributed.lockstep import Lockstep

        self.signals = Signals()
        self.stop_signal = 0
        self._ranks = Lockstep(coordinator.current() if can_save else None)
        self._every = getattr(run.settings, "every", None) if can_save else None
        self.saved()

    def after_step(self) -> Literal["stop", "save"] | None:
        """On every rank, after each optimizer step. All get the same answer."""
        is_due = self._every and time.monotonic() - self._saved_at >= self._every
        asked = self.signals.stop_signal
        agreed = self._ranks.agree(_STOP + asked if asked else _SAVE if is_due else 0)
        if agreed >= _STOP:
            self.stop_signal = agreed - _STOP
            return "stop"
        return "save" if agreed else None

    def saved(self) -> None:
        """After any checkpoint of the trainer's."""
        self._saved_at = time.monotonic()

    def stop(self, step: int | None, path: str | None) -> NoReturn:
        """On every rank, after the save for "stop"."""
        self._ranks.all_decide("stop", lambda: None, lambda _: None)
        name = signal.Signals(self.stop_signal).name
        words = f"Stopped by {name}, after saving step {step} to {path}."
        events.info("stopped", words, once="stopped", signal=name, step=step, path=path)
        raise SystemExit(128 + self.stop_signal)


@contextmanager
def training(run: Run, *, can_save: bool) -> Iterator[Loop]:
    global _current
    outer, _current = _current, (loop := Loop(run, can_save))
    if can_save:
        loop.signals.install()
    try:
        yield loop
    finally:
        _current = outer
        loop.signals.uninstall()
    if loop.signals.stop_signal:
        raise SystemExit(128 + loop.signals.stop_signal)


def current() -> Loop | None:
    return _current
