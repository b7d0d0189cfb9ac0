"""A pickler that knows where in the state it is, so that it can name a value or leave it out.

What stands in for such a value never loses a tensor.
"""

import argparse
import dataclasses
import functools
import io
import pickle
import re
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from suresave.errors import Cause
from suresave.formats import keypaths
from suresave.formats.manifest import Dropped, SavedAs
from suresave.tensors import private, walking
from suresave.tensors.storages import BadTensor, Collector

PROTOCOL = 2  # the only one that weights_only=True reads
_NO_KEY = object()
_FRAMES_PER_LEVEL = 5  # against one or two for the C pickler
_recursion_lock = threading.RLock()
_RECORDS = (Mapping, list, tuple, argparse.Namespace, types.SimpleNamespace)


class Unsaveable(Exception):
    stock_kind: type[Exception] = RuntimeError  # of the error that torch.save raises

    def __init__(self, cause: Cause, key: str, problem: str, advice: str) -> None:
        super().__init__(f"{key} {problem}.\n{advice}")
        self.cause = cause
        self.key = key


class Drop(NamedTuple):
    dropped: Dropped
    alters: bool  # the saved object, or a module in it


class _Refusal(Exception):
    """A value would not be pickled. It travels up to the nearest place that can do without it."""

    def __init__(self, key: str, value: object, error: Exception) -> None:
        self.key = key
        self.type_name = type(value).__qualname__
        self.reason = re.sub(r" at 0x[0-9a-fA-F]+", "", str(error)) or type(error).__name__
        self.error = error
        error.__traceback__ = error.__context__ = None  # their frames hold the state

    def unsaveable(self, advice: str) -> Unsaveable:
        problem = f"({self.type_name}) is refused: {self.reason}"
        error = Unsaveable("unpicklable", self.key, problem, advice)
        error.__cause__ = self.error
        return error


def trace(state: object, output: io.BytesIO, collector: Collector, *, drop: bool) -> list[Drop]:
    tracer = _Tracer(state, output, collector, drop)
    try:
        with _deeper_recursion():
            output.write(pickle.PROTO + bytes([PROTOCOL]))
            tracer.save_droppable(_NO_KEY, state)
            output.write(pickle.STOP)
        return tracer.dropped
    except _Refusal as refusal:
        failure = refusal.unsaveable(
            "Remove it or define it at the top level of a module. With unpicklable='drop' the "
            "rest is saved without it."
        )
    except RecursionError:
        failure = Unsaveable(
            "unpicklable",
            keypaths.spell(tracer.keys()[:6]),
            "is nested too deeply, or pickling it recurses without end",
            "Flatten it, or look for a __getattr__ or __reduce__ that calls itself.",
        )
    raise failure


@contextmanager
def _deeper_recursion() -> Iterator[None]:
    with _recursion_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, min(limit, 1000) * _FRAMES_PER_LEVEL))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


class _Tracer(pickle._Pickler):
    memo: dict[int, Any]

    def __init__(self, root: object, output: io.BytesIO, collector: Collector, drop: bool) -> None:
        super().__init__(output, protocol=PROTOCOL)
        self.persistent_id = collector.persistent_id  # type: ignore[method-assign,assignment]
        self.reducer_override = collector.reducer_override  # type: ignore[method-assign]
        self.dropped: list[Drop] = []
        # By id, with the value to keep that in use. A second try doubles the work at each level.
        self._refused: dict[int, tuple[object, _Refusal]] = {}
        self._output = output
        self._collector = collector
        self._stand_ins = StandIns(root) if drop else None
        self._trail: list[tuple[object, Any]] = []  # the keys and values from the top down to here

    def keys(self) -> list[object]:
        keys: list[object] = []
        holder = self._trail[0][1] if self._trail else None
        for key, value in self._trail[1:]:
            # Pickling puts tuples of its own between an object and its parts. They have no key.
            if key is _NO_KEY and isinstance(holder, tuple):
                names = getattr(holder, "_fields", range(len(holder)))
                key = next(
                    (n for n, item in zip(names, holder, strict=False) if item is value), key
                )
            if key is not _NO_KEY:
                keys.append(key)
                holder = value
        return keys

    def save(self, obj: Any, save_persistent_id: bool = True, key: object = _NO_KEY) -> None:
        self._trail.append((key, obj))
        try:
            super().save(obj, save_persistent_id)  # type: ignore[misc]
        except (_Refusal, Unsaveable, MemoryError, RecursionError):
            raise
        except BadTensor as bad:
            raise Unsaveable(
                bad.cause, keypaths.spell(self.keys()), bad.problem, bad.advice
            ) from None
        except Exception as error:
            raise _Refusal(keypaths.spell(self.keys()), obj, error) from None
        self._trail.pop()

    def save_droppable(self, key: object, value: Any) -> None:
        """Save a dict's value, a list's item or an attribute: places where None does no harm."""
        if self._stand_ins is None:
            return self.save(value, key=key)
        is_top = not self._trail
        by_item = isinstance(value, tuple) and (is_top or any(walking.tensors_in(value)))
        if by_item and type(value) is tuple and id(value) not in self.memo:
            return self._save_item_by_item(key, value)
        if (refusal := self._attempt(key, value)) is None:
            return None
        if by_item:
            return self._save_item_by_item(key, value)
        self._trail.append((key, value))
        keys = self.keys()
        self._trail.pop()
        if type(value) is defaultdict and self._attempt(key, defaultdict(None, value)) is None:
            keys, factory = [*keys, "default_factory"], value.default_factory
            return self._note(keys, factory, refusal.reason, "none")
        for saved_as, stand_in in self._stand_ins.candidates(value):
            if not (is_top and stand_in is None) and self._attempt(key, stand_in) is None:
                return self._note(keys, value, refusal.reason, saved_as)
        raise refusal.unsaveable(
            "Nothing would be left of the state without it."
            if is_top and not any(walking.tensors_in(value))
            else f"It cannot be left out, as a tensor would be lost with {keypaths.spell(keys)}."
        )

    def _attempt(self, key: object, value: object) -> _Refusal | None:
        """Save the value, or leave no trace of having tried."""
        if id(value) in self._refused:
            return self._refused[id(value)][1]
        position, memo_count, depth = self._output.tell(), len(self.memo), len(self._trail)
        storage_count, dropped_count = len(self._collector.storages), len(self.dropped)
        try:
            self.save(value, key=key)
        except _Refusal as refusal:
            self._output.seek(position)
            self._output.truncate()
            while len(self.memo) > memo_count:
                self.memo.popitem()
            self._collector.forget_after(storage_count)
            del self._trail[depth:], self.dropped[dropped_count:]
            self._refused[id(value)] = value, refusal.with_traceback(None)
            return refusal
        return None

    def _save_item_by_item(self, key: object, value: tuple[Any, ...]) -> None:
        self._trail.append((key, value))
        fields = getattr(value, "_fields", None)
        keeps_class = fields is not None and self._attempt(_NO_KEY, type(value)) is None
        if type(value) is not tuple and not keeps_class:
            self._note(self.keys(), value, "its class cannot be pickled", "contents")
        self._output.write(pickle.MARK)
        for name, item in zip(fields or range(len(value)), value, strict=False):
            self.save_droppable(name, item)
        self._output.write(pickle.TUPLE + pickle.NEWOBJ if keeps_class else pickle.TUPLE)
        if id(value) in self.memo:  # it holds itself, and has been built meanwhile
            self._output.write(pickle.POP + self.get(self.memo[id(value)][0]))  # type: ignore[attr-defined]
        elif value:
            self.memoize(value)  # type: ignore[attr-defined]
        self._trail.pop()

    def _note(self, keys: list[object], value: object, reason: str, saved_as: SavedAs) -> None:
        dropped = Dropped(keypaths.spell(keys), type(value).__qualname__, reason, saved_as)
        holders = [holder for _, holder in self._trail]
        alters = not (keys and is_incidental(value, saved_as, holders))
        self.dropped.append(Drop(dropped, alters))

    def _batch_setitems(self, items: Iterable[tuple[Any, Any]], *_: object) -> None:
        for key, value in items:
            self.save(key)
            self.save_droppable(key, value)
            self._output.write(pickle.SETITEM)

    def _batch_appends(self, items: Iterable[Any], *_: object) -> None:
        # A set is pickled as set([...]), where None in place of a member would be a new member.
        in_set = len(self._trail) > 2 and isinstance(self._trail[-3][1], (set, frozenset))
        for index, item in enumerate(items):
            if in_set and self._trail[-1][0] is _NO_KEY:
                self.save(item)
            else:
                self.save_droppable(index, item)
            self._output.write(pickle.APPEND)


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
