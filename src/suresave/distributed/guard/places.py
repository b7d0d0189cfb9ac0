"""Tells from a thread's stack what it is blocked in. What is not known to be a wait is work."""

import ast
import functools
import gc
import itertools
import linecache
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

from suresave.distributed.guard.status import Place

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


class Call(NamedTuple):
    """A frame without its variables: a kept frame would keep its tensors alive."""

    module: str
    code: CodeType
    offset: int
    line: int


def glance(at: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Calls `sys._current_frames` or its like, in which a collection deadlocks older Pythons."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return at()
    # Made by C code, so that no other thread runs between the three calls.
    results = list(map(operator.methodcaller("__call__"), (gc.disable, at, gc.enable)))
    return cast("dict[int, Any]", results.pop(1))  # a variable would put this frame in a cycle


def main_stack() -> list[Call]:
    return stack_of(glance(sys._current_frames).get(threading.main_thread().ident or 0))


def stack_of(frame: FrameType | None) -> list[Call]:
    """The innermost call comes first."""
    stack = []
    while frame is not None:
        module = str(frame.f_globals.get("__name__", ""))
        stack.append(Call(module, frame.f_code, frame.f_lasti, frame.f_lineno or 0))
        frame = frame.f_back
    return stack


def classify(stack: Sequence[Call], on_accelerator: bool) -> Place:
    """For a thread that is inside a native call."""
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


def is_saving(stack: Sequence[Call]) -> bool:
    return any((call.module, call.code.co_name) in _SAVERS for call in stack)


def describe(stack: Sequence[Call]) -> str:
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
