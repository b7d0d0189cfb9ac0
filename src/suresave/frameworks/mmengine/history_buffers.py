"""Loads one of mmengine's checkpoints under torch's `weights_only`, which refuses its log.

That log is in `HistoryBuffer`s, whose pickle calls `getattr` and numpy's constructors. Allowing
those would let a file run code. So their names lead to stand-ins, which make only numbers.
"""

import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy
import torch

from suresave.errors import SUMMARIES, BadFileError

_STATISTICS = ("min", "max", "current", "mean")


class _Type:
    """In place of `numpy.dtype`."""

    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biufcU]\d+", code):
            raise pickle.UnpicklingError(f"Unsupported global: numpy's type {code!r}")
        self._code, self._order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._order = ">" if state[1] == ">" else "<"

    def values_in(self, data: bytes) -> Any:
        return numpy.frombuffer(data, self._order + self._code)


class _Array:
    """In place of `numpy.ndarray`, until the load is over."""

    def __init__(self, *arguments: object) -> None:
        self.values: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, data = state
        order = "F" if is_fortran else "C"
        self.values = _Type.values_in(kind, data).reshape(shape, order=order).copy(order)


def load(path: str, stock: Callable[[], Any], history_buffer: type) -> Any:
    try:
        return stock()
    except pickle.UnpicklingError as error:
        if "Unsupported global" not in str(error):
            raise
    allowed = torch.serialization.get_safe_globals()
    try:
        torch.serialization.clear_safe_globals()
        # numpy's own would not work with the stand-ins.
        others = [each for each in allowed if not re.match("numpy", _module_of(each))]
        torch.serialization.add_safe_globals([*others, *_stand_ins(history_buffer)])
        return _with_arrays(stock(), history_buffer, set())
    except pickle.UnpicklingError as error:
        if not (refused := re.search(r"Unsupported global: (GLOBAL (\S+)|.*)", str(error))):
            raise
        raise BadFileError(
            "weights-only",
            f"Cannot resume from {path}: {SUMMARIES['weights-only']}.\n"
            f"It holds {refused[2] or refused[1]}. Nothing was changed.\n"
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 loads it. That lets a file run any code, so set it "
            "only where you trust every file that the run loads.",
        ) from None
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)


def names_allowed(history_buffer: type) -> set[str]:
    own = f"{history_buffer.__module__}.{history_buffer.__name__}"
    return {own, "__builtin__.getattr", *(name for _, name in _stand_ins(history_buffer)[1:])}


def _module_of(allowed: Any) -> str:
    return str(allowed[1] if isinstance(allowed, tuple) else allowed.__module__)


def _stand_ins(history_buffer: type) -> list[Any]:
    def statistic(owner: object, name: str) -> Any:
        if owner is not history_buffer or name not in _STATISTICS:
            raise pickle.UnpicklingError(f"Unsupported global: the attribute {name!r}")
        return getattr(history_buffer, name)

    def scalar(kind: _Type, data: bytes) -> Any:
        return _Type.values_in(kind, data)[0]

    names: dict[str, object] = {"builtins.getattr": statistic, "builtins.bytes": lambda: b""}
    names |= {"numpy.dtype": _Type, "numpy.ndarray": _Array}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        names |= {f"{module}._reconstruct": _Array, f"{module}.scalar": scalar}
    return [history_buffer, *((stand_in, name) for name, stand_in in names.items())]


def _with_arrays(value: Any, history_buffer: type, seen: set[int]) -> Any:
    if type(value) is _Array:
        return value.values
    if type(value) is _Type:
        return value.values_in(b"").dtype
    if type(value) is tuple:
        return tuple(_with_arrays(each, history_buffer, seen) for each in value)
    parts: Any = vars(value) if type(value) is history_buffer else value
    if isinstance(parts, (dict, list)) and id(parts) not in seen:
        seen.add(id(parts))
        pairs: Any = parts.items() if isinstance(parts, dict) else enumerate(parts)
        for key, part in list(pairs):
            parts[key] = _with_arrays(part, history_buffer, seen)
    return value
