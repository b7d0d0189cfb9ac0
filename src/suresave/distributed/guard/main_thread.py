"""Samples this rank's main thread from another: whether it has moved, and what it is blocked in."""

import ast
import ctypes
import functools
import gc
import itertools
import linecache
import operator
import os
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

from suresave.distributed import internals
from suresave.distributed.guard.verdict import Place, Status
from suresave.storage import activity

_SUSPENDED_FROM_SECONDS = 2.0
_CLASSIFY_FROM_SECONDS = 0.4
# A handler whose collectives keep completing is where the run lives, and no reaction to an error.
_SETTLED_AFTER_SAMPLES = 8
_MOST_ERROR_CHARACTERS = 8000
_MAIN_THREAD_BUSY_SHARE = 0.02
_PROCESS_BUSY_SHARE = 0.25
_COLLECTIVE_MODULES = (
    "torch.distributed.distributed_c10d",
    "torch.distributed._functional_collectives",
    "torch.distributed.utils",
    "torch.nn.parallel.distributed",
    "torch.futures",
)
_NOT_COLLECTIVES = ("init_process_group", "_object_to_tensor", "_tensor_to_object")
_BACKWARD_FUNCTIONS = ("_engine_run_backward", "backward", "grad")
_DEVICE_MODULES = ("torch.cuda", "torch.xpu", "torch.accelerator", "torch._tensor", "torch.storage")
_DEVICE_SYNCS = frozenset(
    {"item", "tolist", "cpu", "cuda", "to", "copy_", "nonzero", "synchronize"}
    | {"float", "int", "bool"}
)
_QUICK_CALLS = frozenset({"print", "append", "detach", "sum", "mean", "numpy"})
_SAVERS = (
    ("torch.serialization", "save"),
    ("safetensors.torch", "save_file"),
    ("suresave.storage.writer", "write_file"),
)
_PLUMBING = ("torch.", "suresave.")
_SHOWN_CALLERS = 2


class Frame(NamedTuple):
    """A frame without its variables: a kept frame would keep its tensors alive."""

    module: str
    code: CodeType
    offset: int
    line: int


def format_error(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    if len(text) <= _MOST_ERROR_CHARACTERS:
        return text
    half = _MOST_ERROR_CHARACTERS // 2
    return f"{text[:half]}\n  [...]\n{text[-half:]}"


def handled_error() -> BaseException | None:
    """The exception that the main thread is handling, in `except`, `finally` or `__exit__`."""
    handled: object = _without_gc(sys._current_exceptions).get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


@dataclass
class _Handler:
    since: float
    samples_with_progress: int = 0
    text: str = ""


class Sampler:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._python, self._cpu = _PythonProbe(), _CpuProbe()
        self._last_sample = time.monotonic()
        self._counts: dict[str, int] = {}
        self._native_threads: object = None
        self._still_seconds = 0.0
        # By id, as an exception would keep its frames' tensors alive.
        self._handlers: dict[int, _Handler] = {}
        if (error := handled_error()) is not None:
            self._handlers[id(error)] = _Handler(time.time(), _SETTLED_AFTER_SAMPLES)
        self.clock = 0.0  # in seconds, not counting those spent suspended
        self._device_waits: dict[object, float] = {}  # each with the clock when it was first seen
        self.native_seconds = 0.0  # since the main thread last ran Python
        self.last_python = (self._last_sample, self._last_sample)  # between these two samples

    def sample(self) -> Status:
        now = time.monotonic()
        previous_sample, self._last_sample = self._last_sample, now
        elapsed = now - previous_sample
        was_suspended = elapsed > _SUSPENDED_FROM_SECONDS
        elapsed = 0 if was_suspended else elapsed
        self.clock += elapsed

        waits = self._device_waits
        self._device_waits = {w: waits.get(w, self.clock) for w in activity.device_waits()}
        stack, native_threads = _stacks()
        counts, save, on_accelerator = internals.collectives_begun(), activity.current(), _has_gpu()
        progressed = counts != self._counts
        ran_python = self._python.ran_python()
        # A wait for a GPU spins, so there the processor's time says nothing.
        computed = self._cpu.computed(main_thread_only=save is not None) and not on_accelerator
        moved = ran_python or computed or progressed or native_threads != self._native_threads
        self._counts, self._native_threads = counts, native_threads
        self.native_seconds = 0 if ran_python else self.native_seconds + elapsed
        if ran_python:
            self.last_python = (previous_sample, now)
        if moved or was_suspended or save == "waiting for room":
            self._still_seconds = 0
        else:
            self._still_seconds += elapsed

        place: Place = "saving" if is_saving(stack) else "working"
        if self.native_seconds >= _CLASSIFY_FROM_SECONDS:
            place = classify(stack, on_accelerator)
        handler = self._handler(progressed, is_waiting=place in ("collective", "device sync"))
        return Status(
            self._rank,
            place,
            describe(stack),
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
        handler.samples_with_progress += progressed
        if handler.samples_with_progress >= _SETTLED_AFTER_SAMPLES:
            return None
        if not is_waiting:
            handler.text = ""
        elif not handler.text:
            handler.text = format_error(error)
        return handler


def _stacks() -> tuple[list[Frame], object]:
    """The main thread's stack, and where autograd's threads are in their hooks."""
    stacks = {i: stack_of(top) for i, top in _without_gc(sys._current_frames).items()}
    main = stacks.pop(threading.main_thread().ident or 0, [])
    return main, {i: s[0] for i, s in stacks.items() if s and s[-1].module != "threading"}


def _has_gpu() -> bool:
    modules = (sys.modules.get(name) for name in ("torch.cuda", "torch.xpu"))
    return any(module is not None and module.is_initialized() for module in modules)


class _PythonProbe:
    """Asks the interpreter to reverse a list when the main thread next runs Python.

    Stacks cannot tell that: a healthy loop that spends its time in one call looks the same in each.
    The pending call is a C function, so no Python code of ours runs inside the program's.
    """

    def __init__(self) -> None:
        self._marks = [False, True]
        self._expected: bool | None = None
        api = ctypes.pythonapi
        self._schedule = api["Py_AddPendingCall"]  # a copy, whose types are ours to set
        self._schedule.argtypes = (ctypes.c_void_p, ctypes.py_object)
        self._reverse = ctypes.cast(api.PyList_Reverse, ctypes.c_void_p)
        api["Py_IncRef"](ctypes.py_object(self._marks))  # a call may be pending to the very end

    def ran_python(self) -> bool:
        """Since the last time that this was asked."""
        if self._expected is not None and self._marks[0] != self._expected:
            return False
        expected = self._marks[1]
        self._expected = expected if self._schedule(self._reverse, self._marks) == 0 else None
        return True


class _CpuProbe:
    """Tells a long computation, or a large transfer, from a wait."""

    def __init__(self) -> None:
        self._main_clock: int | None = None
        with suppress(AttributeError, OSError):  # only Linux has a clock for another thread
            self._main_clock = getattr(time, "pthread_getcpuclockid")(  # noqa: B009
                threading.main_thread().ident
            )
        self._last = (time.monotonic(), 0.0, 0.0)

    def computed(self, *, main_thread_only: bool) -> bool:
        """Since the last time that this was asked, always by the same thread."""
        now = (time.monotonic(), self._main_seconds(), time.process_time() - time.thread_time())
        elapsed, main, process = (new - old for new, old in zip(now, self._last, strict=True))
        self._last = now
        if main > _MAIN_THREAD_BUSY_SHARE * elapsed:
            return True
        return not main_thread_only and process > _PROCESS_BUSY_SHARE * elapsed

    def _main_seconds(self) -> float:
        if self._main_clock is not None:
            with suppress(OSError):
                return float(getattr(time, "clock_gettime")(self._main_clock))  # noqa: B009
        return 0.0


def _without_gc(at: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Calls `sys._current_frames` or its like, in which a collection deadlocks older Pythons."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return at()
    # Made by C code, so that no other thread runs between the three calls.
    results = list(map(operator.methodcaller("__call__"), (gc.disable, at, gc.enable)))
    return cast("dict[int, Any]", results.pop(1))  # a variable would put this frame in a cycle


def main_stack() -> list[Frame]:
    return stack_of(_without_gc(sys._current_frames).get(threading.main_thread().ident or 0))


def stack_of(frame: FrameType | None) -> list[Frame]:
    """The innermost call comes first."""
    stack = []
    while frame is not None:
        module = str(frame.f_globals.get("__name__", ""))
        stack.append(Frame(module, frame.f_code, frame.f_lasti, frame.f_lineno or 0))
        frame = frame.f_back
    return stack


def classify(stack: Sequence[Frame], on_accelerator: bool) -> Place:
    """For a thread that is inside a native call. What is not known to be a wait is work."""
    if not stack:
        return "working"
    top = stack[0]
    if top.module in _COLLECTIVE_MODULES and top.code.co_name not in _NOT_COLLECTIVES:
        return "collective"
    # DTensor and FSDP2 wait through an operator.
    if top.module == "torch._ops" and any(c.module in _COLLECTIVE_MODULES for c in stack[1:2]):
        return "collective"
    if top.module.startswith("torch.autograd") and top.code.co_name in _BACKWARD_FUNCTIONS:
        return "backward"
    callees: frozenset[str] = frozenset()
    if on_accelerator or "wait" in top.code.co_names:  # spares parsing the file
        callees = _callees(top.code, top.offset, top.line) - _QUICK_CALLS
    if callees == {"wait()"}:  # a store's wait takes keys, and Python's own waits have frames
        return "collective"
    if on_accelerator and (top.module.startswith(_DEVICE_MODULES) or _are_syncs(callees)):
        return "device sync"
    return "saving" if is_saving(stack) else "working"


def is_saving(stack: Sequence[Frame]) -> bool:
    return any((call.module, call.code.co_name) in _SAVERS for call in stack)


def describe(stack: Sequence[Frame]) -> str:
    """The innermost call, and the nearest callers outside torch."""
    callers = [call for call in stack[1:] if not call.module.startswith(_PLUMBING)]
    return ", from ".join(
        f"{call.code.co_name} ({os.path.basename(call.code.co_filename)}:{call.line})"
        for call in [*stack[:1], *callers[:_SHOWN_CALLERS]]
    )


def _are_syncs(callees: frozenset[str]) -> bool:
    return bool(callees) and callees <= _DEVICE_SYNCS


@functools.lru_cache(maxsize=256)
def _callees(code: CodeType, offset: int, line: int) -> frozenset[str]:
    """The name of the function being called. Before Python 3.11, those of all on the line."""
    calls = _calls_in(code.co_filename)
    if hasattr(code, "co_positions"):
        _, last, _, end = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
        return frozenset(name for name, _, ending in calls if ending == (last, end))
    return frozenset(name for name, first, (last, _) in calls if first <= line <= (last or 0))


@functools.lru_cache(maxsize=32)
def _calls_in(filename: str) -> list[tuple[str, int, tuple[int | None, int | None]]]:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError, RecursionError, SystemError):
        return []
    return [
        (_name_of(node), node.lineno, (node.end_lineno, node.end_col_offset))
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    ]


def _name_of(call: ast.Call) -> str:
    if not isinstance(call.func, ast.Attribute):
        return str(getattr(call.func, "id", ""))
    waits_for_work = call.func.attr == "wait" and getattr(call.func.value, "id", "") != "os"
    return "wait()" if waits_for_work and not (call.args or call.keywords) else call.func.attr
