"""Turns a state into one that `weights_only=True` reads, and back again exactly.

numpy values get into schedulers and optimizers unnoticed. They are saved as Python numbers and
tensors, with a note from which a resume rebuilds them.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from suresave.formats import keypaths
from suresave.formats.manifest import Dropped
from suresave.tensors import trial_load, walking
from suresave.tensors.tracing import Unsaveable
from suresave.tensors.walking import Path, look_up, replace_at

# The path in the entry, "scalar", "array" or "dropped", and numpy's dtype and shape.
Note = tuple[Path, str, str, tuple[int, ...]]

_PLAIN = frozenset(
    {type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter, torch.dtype, torch.Size}
)
_LONGEST_INT_BITS = 2000  # weights_only reads none of more than 255 bytes


@dataclass
class Converter:
    """For one entry. It copies every container, so the result's structure is a snapshot."""

    name: str
    drop: bool
    notes: list[Note] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)

    def convert(self, value: Any, path: Path = ()) -> Any:
        return walking.rebuilt(value, self._convert_leaf, _is_unusual_mapping, path)

    def _convert_leaf(self, path: Path, value: Any) -> Any:
        if _is_plain(value):
            return value
        kind = type(value)
        numpy = sys.modules.get("numpy")
        if numpy and kind is numpy.ndarray and value.dtype.kind in "biufcSUMm":
            self.notes.append((path, "array", value.dtype.str, value.shape))
            return _tensor_of(value)
        if numpy and isinstance(value, numpy.generic) and type(item := value.item()) in _PLAIN:
            self.notes.append((path, "scalar", value.dtype.str, ()))
            return item
        return value if (why := _refusal(value)) is None else self._replace(value, path, why)

    def _replace(self, value: Any, path: Path, why: str) -> Any:
        key, type_name = keypaths.spell((self.name, *path)), type(value).__qualname__
        holds_tensors = any(walking.tensors_in(value))
        if self.drop and type(value) in _PLAIN and getattr(value, "__dict__", None):
            self.dropped.append(Dropped(key, type_name, why, "contents"))  # without its attributes
            return self.convert(value.detach(), path)
        if not self.drop or (holds_tensors and walking.is_tensor_data(value)):
            raise Unsaveable(
                "weights-only" if "weights_only" in why else "unpicklable",
                key,
                f"({type_name}) is refused: {why}",
                "Take it out of the state or turn it into plain values. A class that you trust can "
                "be allowed with torch.serialization.add_safe_globals.",
            )
        self.dropped.append(Dropped(key, type_name, why, "contents" if holds_tensors else "none"))
        self.notes.append((path, "dropped", "", ()))
        if not holds_tensors:
            return None
        tensors = {keypaths.spell(keys): tensor for keys, tensor in walking.tensors_in(value)}
        return Converter(self.name, True).convert(tensors)


def rebuild(value: Any, notes: Sequence[Note], live: Callable[[], Any]) -> Any:
    """Undo a conversion. What was dropped keeps the value that it has in `live()`, if any."""
    for path, kind, dtype, shape in notes:

        def original(saved: Any, note: Note = (path, kind, dtype, shape)) -> Any:
            return _original(saved, note, live)

        value = replace_at(value, path, original)
    return value


def _original(saved: Any, note: Note, live: Callable[[], Any]) -> Any:
    path, kind, dtype, shape = note
    if kind == "dropped":
        return look_up(live(), path, saved)
    import numpy

    if kind == "scalar":
        return numpy.array(saved, dtype=dtype)[()]
    array = saved.numpy()
    return array if array.dtype == dtype else array.reshape(-1).view(dtype).reshape(shape)


def _tensor_of(array: Any) -> torch.Tensor:
    """On the array's own memory, unless that has gaps."""
    import numpy

    if not (array.flags.forc and min(array.strides, default=0) >= 0):
        array = array.copy()
    elif not array.flags.writeable:  # of which torch would warn. Nothing writes to the tensor
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError):  # a dtype or byte order that torch lacks
        return torch.from_numpy(array.reshape(-1).view("uint8"))


def _is_unusual_mapping(value: Any) -> bool:
    if type(value) in walking.PLAIN_MAPPINGS:
        return not all(map(_is_plain, value))
    return isinstance(value, Mapping)


def _is_plain(value: Any) -> bool:
    """Whether a resume reads it for certain."""
    if (kind := type(value)) is torch.Tensor or kind is torch.nn.Parameter:
        return not (vars(value) or value.is_quantized or value.is_nested) and (
            value.layout is torch.strided
        )
    return kind in _PLAIN and (kind is not int or value.bit_length() <= _LONGEST_INT_BITS)


def _refusal(value: Any) -> str | None:
    """Why a resume could not read this value, found by trying."""
    if type(value).__name__ == "DTensor":
        return None
    try:
        trial_load.load(value)
    except MemoryError:
        raise
    except Unsaveable as problem:  # the plan will name a freed tensor
        if problem.cause == "unpicklable":
            return str(problem.__cause__ or problem).partition(" at 0x")[0]
    except Exception:
        return "a resume, which loads with weights_only=True, would not accept it"
    return None
