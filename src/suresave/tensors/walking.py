"""Walks a live state without pickling it: finds its tensors, and copies or changes it by path."""

import copy
import functools
import sys
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from typing import Any

import torch

from suresave.tensors import private

# Code refers to tensors, but a pickle of it would not hold them.
_LEAVES = (
    str, bytes, int, float, type, types.ModuleType, types.FunctionType, types.MethodType,
    types.BuiltinFunctionType,
)  # fmt: skip
Path = tuple[Any, ...]
PLAIN_MAPPINGS = (dict, OrderedDict, Counter)


def tensors_in(root: object) -> Iterator[tuple[list[object], Any]]:
    """Each tensor or storage that `root` leads to."""
    return ((_path(entry), value) for entry, value in values_in(root) if is_tensor_data(value))


def values_in(root: object) -> Iterator[tuple[Any, Any]]:
    """Each tensor, container and object, once and the nearest first, after a link to its holder."""
    seen = set()
    # Each entry links to its parent's, so that a path is built only for a tensor.
    queue: deque[tuple[object, object, Any]] = deque([(root, None, None)])
    while queue:
        entry = queue.popleft()
        value = entry[0]
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        seen.add(id(value))
        yield entry, value
        if not is_tensor_data(value):
            queue.extend((child, key, entry) for key, child in parts_of(value))


def tensor_bytes(state: object) -> int:
    """Roughly the size of a save that cannot be measured."""
    total = 0
    for _, tensor in tensors_in(state):
        with suppress(AttributeError, RuntimeError, ValueError):
            total += tensor.numel() * tensor.element_size()
    return total


def is_tensor_data(value: object) -> bool:
    return issubclass(type(value), (torch.Tensor, *private.STORAGE_TYPES))


def data_identity(value: Any) -> int:
    """Equal for tensors on one storage, such as a parameter and its entry in a state dict."""
    with suppress(RuntimeError, AttributeError), private.without_torch_function():
        return private.storage_identity(value.untyped_storage())
    return id(value)


def parts_of(value: Any) -> list[tuple[object, object]]:
    """The items and attributes of a value. None of its own code runs."""
    kind = type(value)
    parts: list[tuple[object, object]] = []
    if issubclass(kind, dict):
        parts += dict.items(value)
        parts += (("<key>", key) for key in dict.keys(value) if is_tensor_data(key))
    for container in (list, tuple, set, frozenset, deque):
        if issubclass(kind, container):
            parts += enumerate(container.__iter__(value))
    if issubclass(kind, functools.partial):
        parts += [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if kind is types.MappingProxyType:
        parts += value.items()
    if kind not in (dict, list, tuple):
        parts += _attributes(value)
    return parts


def _attributes(value: object) -> Iterable[tuple[object, object]]:
    with suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    with suppress(AttributeError):
                        yield name, slot.__get__(value)


def _path(entry: Any) -> list[object]:
    keys = []
    while entry[2] is not None:
        keys.append(entry[1])
        entry = entry[2]
    return keys[::-1]


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def rebuilt(
    value: Any,
    change: Callable[[Path, Any], Any],
    is_leaf: Callable[[Any], bool] = lambda value: False,
    path: Path = (),
) -> Any:
    """A copy of the mappings, lists and tuples, with what `change` makes of each other value.

    Unlike `values_in` it enters no object, and visits a value that occurs twice at both places.
    """
    kind = type(value)
    if not (kind is list or kind is tuple or isinstance(value, MutableMapping)) or is_leaf(value):
        return change(path, value)
    if kind is list or kind is tuple:
        return kind(rebuilt(item, change, is_leaf, (*path, at)) for at, item in enumerate(value))
    twin = kind() if kind in PLAIN_MAPPINGS else copy.copy(value) if isinstance(value, dict) else {}
    for key, item in list(value.items()):
        twin[key] = rebuilt(item, change, is_leaf, (*path, key))
    if kind in PLAIN_MAPPINGS and hasattr(value, "_metadata"):  # a module's versions
        twin._metadata = value._metadata  # type: ignore[union-attr]
    return twin


def replace_at(value: Any, path: Path, change: Callable[[Any], Any]) -> Any:
    if not path:
        return change(value)
    changed = replace_at(value[path[0]], path[1:], change)
    if isinstance(value, tuple):
        return (*value[: path[0]], changed, *value[path[0] + 1 :])
    value[path[0]] = changed
    return value


def look_up(value: Any, path: Path, default: Any = None) -> Any:
    for key in path:
        if isinstance(value, dict) and key not in value:  # a defaultdict would grow
            return default
        try:
            value = value[key]
        except (LookupError, TypeError):
            return default
    return value
