"""What a pickle would build, as plain data that does nothing, and how to look into it.

Scalars, lists and tuples stand for themselves. Dicts and sets do not: hashing a value from a file
can take exponential time, or overflow the C stack.
"""

import pickle
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from suresave.formats import dtypes
from suresave.storage.reading import Extent

Node = Any

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class Python2String(str):
    """Bytes of unknown encoding, held as Latin-1 so that they can be written back as they were."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class LongValue:
    """A long string, such as the data of a NumPy array. It stays in the file."""

    opcode: bytes
    extent: Extent


@dataclass(eq=False, slots=True)
class Global:
    """A class or a function, by name."""

    module: str
    name: str
    full_name: str = field(init=False)

    def __post_init__(self) -> None:
        self.full_name = f"{_PYTHON_2_MODULES.get(self.module, self.module)}.{self.name}"


@dataclass(eq=False, slots=True)
class Dict:
    items: list[Node]  # a key, its value, the next key


@dataclass(eq=False, slots=True)
class Set:
    items: list[Node]
    frozen: bool = False


@dataclass(eq=False, slots=True)
class Instance:
    """What calling `maker` would give."""

    maker: Node
    arguments: tuple[Node, ...]
    opcode: bytes = pickle.REDUCE  # or NEWOBJ, NEWOBJ_EX or OBJ
    keywords: Node = None
    # What is done to it next, in order: APPENDS, SETITEMS, ADDITEMS or BUILD with their operands,
    # or POP with a call that sets its state.
    changes: list[tuple[bytes, list[Node]]] | None = None

    @property
    def maker_name(self) -> str:
        return self.maker.full_name if type(self.maker) is Global else ""


@dataclass(eq=False, slots=True)
class Storage:
    """A reference to tensor data, which lies outside the pickle."""

    kind: Global
    key: str
    location: str
    dtype: str
    elements: int
    # The oldest legacy files refer to a part of a storage: its first element, and their number.
    window: tuple[int, int] | None = None

    @property
    def nbytes(self) -> int:
        return dtypes.storage_nbytes(self.dtype, self.elements)

    @property
    def window_bytes(self) -> tuple[int, int]:
        """The offset and the size of the bytes that are referred to."""
        first, elements = self.window or (0, self.elements)
        return dtypes.storage_nbytes(self.dtype, first), dtypes.storage_nbytes(self.dtype, elements)


HOLDERS = frozenset({list, tuple, Dict, Set, Instance, Storage})


def is_count(value: Node) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def parts(node: Node) -> list[Node] | tuple[Node, ...]:
    """Everything that a node refers to directly."""
    if type(node) is Instance:
        changed = [operand for _, operands in node.changes or () for operand in operands]
        return [node.maker, *node.arguments, node.keywords, *changed]
    if type(node) in (Dict, Set):
        items: list[Node] = node.items
        return items
    return node if type(node) in (list, tuple) else ()


_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")

Slot = tuple[list[Node], int]  # where a value stands, so that it can be replaced


def slots(node: Node) -> list[tuple[Node, Slot]] | None:
    """A mapping's keys, each with the place of its value. None for anything else."""
    if type(node) is Dict:
        runs = [node.items]
    elif type(node) is Instance and node.maker_name in _MAPPINGS:
        runs = [argument.items for argument in node.arguments if type(argument) is Dict]
        for argument in node.arguments:
            if type(argument) is list:  # as Python 2 passed the items
                runs += [list(p) for p in argument if type(p) in (list, tuple) and len(p) == 2]
        runs += [operands for opcode, operands in node.changes or () if opcode == pickle.SETITEMS]
    else:
        return None
    return [(run[at - 1], (run, at)) for run in runs for at in range(1, len(run), 2)]


def pairs(node: Node) -> list[tuple[Node, Node]] | None:
    """A mapping's keys and values. None for anything else."""
    found = slots(node)
    return None if found is None else [(key, run[at]) for key, (run, at) in found]


def by_name(node: Node) -> dict[str, Node]:
    """What a mapping holds under strings, or else an object's attributes."""
    found = pairs(node)
    if found is None and type(node) is Instance and node.changes:
        found = pairs(state_of(node))
    return {key: value for key, value in found or () if isinstance(key, str)}


def state_of(node: Node) -> Node:
    """What an object's __setstate__ would get."""
    changes = node.changes or () if type(node) is Instance else ()
    return next((operands[0] for opcode, operands in changes if opcode == pickle.BUILD), None)


def identity(key: Node) -> Hashable:
    """Equal for equal keys of one pickle, without hashing anything nested."""
    return (key,) if key is None or isinstance(key, (str, bytes, int, float)) else id(key)


def reachable(root: Node) -> Iterator[Node]:
    """Each container, object and storage that a pickle of `root` would hold, once."""
    seen: set[int] = set()
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if type(node) in HOLDERS and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting.extend(parts(node))
