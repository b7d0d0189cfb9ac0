"""Follows this rank's main thread from another thread, and sums it up as a status."""

import sys
import threading
import time
import traceback
import zlib
from dataclasses import dataclass

from suresave.distributed import internals
from suresave.distributed.guard import places
from suresave.distributed.guard.pulse import Effort, Pulse
from suresave.distributed.guard.status import Place, Status
from suresave.storage import activity

_SUSPENDED_FROM_SECONDS = 2.0
_CLASSIFY_FROM_SECONDS = 0.4
# A handler whose collectives keep completing is where the run lives, and no reaction to an error.
_SETTLED_AFTER_LOOKS = 8
_MOST_ERROR_CHARACTERS = 8000


def format_error(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    if len(text) <= _MOST_ERROR_CHARACTERS:
        return text
    half = _MOST_ERROR_CHARACTERS // 2
    return f"{text[:half]}\n  [...]\n{text[-half:]}"


def handled_error() -> BaseException | None:
    """The exception that the main thread is handling, in `except`, `finally` or `__exit__`."""
    handled: object = places.glance(sys._current_exceptions).get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


@dataclass
class _Handler:
    since: float
    looks_with_progress: int = 0
    text: str = ""


class Observer:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pulse, self._effort = Pulse(), Effort()
        self._last_look = time.monotonic()
        self._counts: dict[str, int] = {}
        self._native_threads: object = None
        self._still_seconds = 0.0
        # By id, as an exception would keep its frames' tensors alive.
        self._handlers: dict[int, _Handler] = {}
        if (error := handled_error()) is not None:
            self._handlers[id(error)] = _Handler(time.time(), _SETTLED_AFTER_LOOKS)
        self.clock = 0.0  # in seconds, not counting those spent suspended
        self._device_waits: dict[object, float] = {}  # each with the clock when it was first seen
        self.native_seconds = 0.0  # since the main thread last ran Python
        self.last_python = (self._last_look, self._last_look)  # between these two looks

    def look(self) -> Status:
        now = time.monotonic()
        previous_look, self._last_look = self._last_look, now
        elapsed = now - previous_look
        was_suspended = elapsed > _SUSPENDED_FROM_SECONDS
        elapsed = 0 if was_suspended else elapsed
        self.clock += elapsed

        waits = self._device_waits
        self._device_waits = {w: waits.get(w, self.clock) for w in activity.device_waits()}
        stack, native_threads = _stacks()
        counts, save, on_accelerator = internals.collectives_begun(), activity.current(), _has_gpu()
        progressed = counts != self._counts
        ran_python = self._pulse.ran_python()
        # A wait for a GPU spins, so there the processor's time says nothing.
        computed = self._effort.computed(main_thread_only=save is not None) and not on_accelerator
        moved = ran_python or computed or progressed or native_threads != self._native_threads
        self._counts, self._native_threads = counts, native_threads
        self.native_seconds = 0 if ran_python else self.native_seconds + elapsed
        if ran_python:
            self.last_python = (previous_look, now)
        if moved or was_suspended or save == "waiting for room":
            self._still_seconds = 0
        else:
            self._still_seconds += elapsed

        place: Place = "saving" if places.is_saving(stack) else "working"
        if self.native_seconds >= _CLASSIFY_FROM_SECONDS:
            place = places.classify(stack, on_accelerator)
        handler = self._handler(progressed, is_waiting=place in ("collective", "device sync"))
        return Status(
            self._rank,
            place,
            places.describe(stack),
            self._still_seconds,
            f"{zlib.crc32(repr(list(counts.values())).encode()):x}",
            save,
            handler.text if handler else "",
            handler.since if handler else 0,
        )

    @property
    def device_wait_seconds(self) -> float:
        """For how long a save has been waiting for one and the same copy from a device."""
        return self.clock - min(self._device_waits.values(), default=self.clock)

    def _handler(self, progressed: bool, is_waiting: bool) -> _Handler | None:
        if (error := handled_error()) is None:
            self._handlers.clear()
            return None
        if len(self._handlers) > 1000:  # nested handlers come and go inside the first
            self._handlers = dict([next(iter(self._handlers.items()))])
        handler = self._handlers.setdefault(id(error), _Handler(time.time()))
        handler.looks_with_progress += progressed
        if handler.looks_with_progress >= _SETTLED_AFTER_LOOKS:
            return None
        if not is_waiting:
            handler.text = ""
        elif not handler.text:
            handler.text = format_error(error)
        return handler


def _stacks() -> tuple[list[places.Call], object]:
    """The main thread's stack, and where autograd's threads are in their hooks."""
    stacks = {i: places.stack_of(top) for i, top in places.glance(sys._current_frames).items()}
    main = stacks.pop(threading.main_thread().ident or 0, [])
    return main, {i: s[0] for i, s in stacks.items() if s and s[-1].module != "threading"}


def _has_gpu() -> bool:
    modules = (sys.modules.get(name) for name in ("torch.cuda", "torch.xpu"))
    return any(module is not None and module.is_initialized() for module in modules)
