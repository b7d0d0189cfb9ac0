"""What is saved in place of a value that cannot be pickled. A tensor is never lost by it."""

import argparse
import dataclasses
import functools
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from suresave.formats.manifest import SavedAs
from suresave.tensors import private, walking

_RECORDS = (Mapping, list, tuple, argparse.Namespace, types.SimpleNamespace)


def is_incidental(value: object, saved_as: SavedAs, holders: Sequence[object]) -> bool:
    """Whether the saved object, the first of `holders`, and its modules are the same without it."""
    if holders and not (isinstance(holders[0], _RECORDS) or dataclasses.is_dataclass(holders[0])):
        return False
    lost = [each for _, each in walking.values_in(value)] if saved_as == "state_dict" else [value]
    return not any(issubclass(type(each), torch.nn.Module) for each in (*holders, *lost))


class StandIns:
    def __init__(self, root: object) -> None:
        self._root = root
        # By id, with the value itself to keep that id in use. A value that is met again, also
        # inside its own stand-in, gets the same one.
        self._chosen: dict[int, tuple[object, list[tuple[SavedAs, object]]]] = {}
        self._left_out: set[int] = set()

    def candidates(self, value: object) -> list[tuple[SavedAs, object]]:
        """The best first. Empty if the value cannot be replaced."""
        if id(value) not in self._chosen:
            self._chosen[id(value)] = value, list(self._candidates(value))
        return self._chosen[id(value)][1]

    def _candidates(self, value: Any) -> Iterator[tuple[SavedAs, object]]:
        if walking.is_tensor_data(value):
            if _is_plain_subclass(value):
                with private.without_torch_function():
                    plain = torch.Tensor.as_subclass(value, torch.Tensor).detach()
                yield "contents", plain
            return
        if (state := _state_dict(value)) is not None:
            self._left_out.add(id(value))
            yield "state_dict", state
        if self._is_sole_holder_of_tensors(value):
            parts = walking.parts_of(value)
            is_sequence = isinstance(value, (list, set, frozenset, deque))
            yield "contents", [part for _, part in parts] if is_sequence else dict(parts)
        else:
            self._left_out.add(id(value))
            yield "none", None

    def _is_sole_holder_of_tensors(self, value: object) -> bool:
        """A logger or a hook may point at the model, whose tensors are saved anyway."""
        held = {walking.data_identity(tensor) for _, tensor in walking.tensors_in(value)}
        return not all(self._is_saved_without(value, identity) for identity in held)

    def _is_saved_without(self, value: object, identity: int) -> bool:
        """Looks from the tensor up to the root, which is far shorter than the way down."""
        waiting, seen = [("data", identity)], set[tuple[str, int]]()
        while waiting:
            kind, number = node = waiting.pop()
            is_left_out = kind == "object" and (number == id(value) or number in self._left_out)
            if not (node in seen or is_left_out):
                if node == ("object", id(self._root)):
                    return True
                seen.add(node)
                waiting += self._holders[node]
        return False

    @functools.cached_property
    def _holders(self) -> dict[tuple[str, int], list[tuple[str, int]]]:
        holders = defaultdict(list)
        for _, value in walking.values_in(self._root):
            if walking.is_tensor_data(value):
                holders["data", walking.data_identity(value)].append(("object", id(value)))
            else:
                for _, part in walking.parts_of(value):
                    holders["object", id(part)].append(("object", id(value)))
        return holders


def _is_plain_subclass(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) is not torch.Tensor
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _state_dict(value: Any) -> object | None:
    if not callable(getattr(type(value), "state_dict", None)):
        return None
    try:
        with torch.random.fork_rng(devices=[]):  # a StatefulDataLoader draws a seed for it
            state: object = value.state_dict()
    except MemoryError:
        raise
    except Exception:
        return None
    return state
