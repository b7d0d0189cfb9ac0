"""Writes `pickle_nodes` back as a pickle, with some of them replaced.

It keeps to the opcodes that torch's weights_only unpickler knows, wherever a value allows that.
"""

import pickle
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence

from suresave.formats import limits
from suresave.formats.pickle_nodes import (
    Dict,
    Global,
    Instance,
    LongValue,
    Node,
    Python2String,
    Set,
    Storage,
)
from suresave.storage.reading import Extent

_BATCH = 1000  # an even number, so that no key is parted from its value
_EIGHT_BYTE_LENGTH = (pickle.BINUNICODE8, pickle.BINBYTES8, pickle.BYTEARRAY8)
_SHORT_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


class PickleWriter:
    """`replacements` goes by a node's id. `persistent_id` gives None for a storage that is lost."""

    def __init__(
        self, replacements: Mapping[int, Node], persistent_id: Callable[[Storage], Node]
    ) -> None:
        self._replacements = replacements
        self._persistent_id = persistent_id
        self._pieces: list[bytes | Extent] = []
        self._out = bytearray()
        # Holds each node as well as its index, so that no id is used twice.
        self._memo: dict[int, tuple[int, Node]] = {}
        self._budget = limits.Budget(2 * limits.PICKLE_OPCODES, "values")

    def write(self, root: Node, protocol: int) -> list[bytes | Extent]:
        """The pickle, in pieces: long values stay in the files that they came from."""
        self._out += pickle.PROTO + bytes([max(protocol, 2)])
        # In place of recursion, a generator writes a node's own opcodes and yields its parts.
        writing: list[Iterator[Node]] = [iter([root])]
        while writing:
            for node in writing[-1]:
                if (parts := self._begin(self._replacements.get(id(node), node))) is not None:
                    writing.append(parts)
                    break
            else:
                writing.pop()
        return [*self._pieces, bytes(self._out + pickle.STOP)]

    def wrote(self, node: Node) -> bool:
        return id(node) in self._memo

    def _begin(self, node: Node) -> Iterator[Node] | None:
        self._budget.spend(1)
        kind = type(node)
        if kind is int and -(1 << 31) <= node < 1 << 31:
            small = 0 <= node < 256
            self._out += pickle.BININT1 if small else pickle.BININT
            self._out += struct.pack("B" if small else "<i", node)
        elif node is None or kind is bool:
            self._out += _CONSTANTS[node]
        elif kind is float:
            self._out += pickle.BINFLOAT + struct.pack(">d", node)
        elif id(node) in self._memo:
            self._get(node)
        elif kind in (tuple, Instance, Storage) or (kind is Set and node.frozen):
            return self._made_from_parts(node)
        elif kind in (list, Dict, Set):
            return self._filled_afterwards(node)
        elif kind is Global and "\n" in node.module + node.name:
            return self._stack_global(node)
        else:
            self._leaf(node)
            self._put(node)
        return None

    def _leaf(self, node: Node) -> None:
        kind = type(node)
        if kind is Global:
            name = f"{node.module}\n{node.name}\n"
            self._out += pickle.GLOBAL + name.encode("utf-8", "surrogatepass")
        elif kind is LongValue:
            self._length(node.opcode, node.extent.nbytes)
            self._pieces += [bytes(self._out), node.extent]
            self._out.clear()
        elif kind is int:
            data = node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True)
            self._sized(data, pickle.LONG4, pickle.LONG1)
        elif kind is Python2String:
            self._sized(node.encode("latin-1"), pickle.BINSTRING, pickle.SHORT_BINSTRING)
        elif kind is str:
            self._sized(node.encode("utf-8", "surrogatepass"), pickle.BINUNICODE)
        else:
            self._sized(node, pickle.BINBYTES if kind is bytes else pickle.BYTEARRAY8)

    def _sized(self, data: bytes, opcode: bytes, short_opcode: bytes | None = None) -> None:
        if short_opcode and len(data) < 256:
            self._out += short_opcode + bytes([len(data)])
        else:
            self._length(opcode, len(data))
        self._out += data

    def _length(self, opcode: bytes, nbytes: int) -> None:
        self._out += opcode + nbytes.to_bytes(8 if opcode in _EIGHT_BYTE_LENGTH else 4, "little")

    def _stack_global(self, node: Global) -> Iterator[Node]:
        yield from (node.module, node.name)
        self._out += pickle.STACK_GLOBAL
        self._put(node)

    def _made_from_parts(self, node: Node) -> Iterator[Node]:
        if type(node) is Storage:
            identity = self._persistent_id(node)
            yield identity
            if identity is None:
                return
            self._out += pickle.BINPERSID
        elif type(node) is Set:
            yield from self._marked(node.items, pickle.FROZENSET)
        elif type(node) is tuple and len(node) < len(_SHORT_TUPLES):
            yield from node
            self._out += _SHORT_TUPLES[len(node)]
        elif type(node) is tuple:
            yield from self._marked(node, pickle.TUPLE)
        elif node.opcode == pickle.OBJ:
            yield from self._marked((node.maker, *node.arguments), pickle.OBJ)
        else:
            yield from (node.maker, node.arguments)
            if node.opcode == pickle.NEWOBJ_EX:
                yield node.keywords
            self._out += node.opcode
        if id(node) in self._memo:  # one of its own parts refers to it, and has made it already
            self._out += pickle.POP
            self._get(node)
            return
        self._put(node)
        if type(node) is Instance:
            for opcode, operands in node.changes or ():
                yield from self._change(opcode, operands)

    def _filled_afterwards(self, node: Node) -> Iterator[Node]:
        empty, opcode = {
            list: (pickle.EMPTY_LIST, pickle.APPENDS),
            Dict: (pickle.EMPTY_DICT, pickle.SETITEMS),
            Set: (pickle.EMPTY_SET, pickle.ADDITEMS),
        }[type(node)]
        self._out += empty
        self._put(node)
        yield from self._change(opcode, node if type(node) is list else node.items)

    def _change(self, opcode: bytes, operands: list[Node]) -> Iterator[Node]:
        if opcode in (pickle.BUILD, pickle.POP):
            yield from operands
            self._out += opcode
            return
        for start in range(0, len(operands), _BATCH):
            batch = operands[start : start + _BATCH]
            if opcode == pickle.SETITEMS:
                batch[::2] = map(self._distinct_key, batch[::2])
            yield from self._marked(batch, opcode)

    def _distinct_key(self, key: Node) -> Node:
        """None in place of several keys would merge their entries."""
        if id(key) in self._replacements and self._replacements[id(key)] is None:
            return f"<lost tensor {id(key):x}>"
        return key

    def _marked(self, nodes: Sequence[Node], opcode: bytes) -> Iterator[Node]:
        self._out += pickle.MARK
        yield from nodes
        self._out += opcode

    def _put(self, node: Node) -> None:
        index = len(self._memo)
        self._memo[id(node)] = index, node
        self._index(index, pickle.BINPUT, pickle.LONG_BINPUT)

    def _get(self, node: Node) -> None:
        self._index(self._memo[id(node)][0], pickle.BINGET, pickle.LONG_BINGET)

    def _index(self, index: int, short_opcode: bytes, opcode: bytes) -> None:
        if index < 256:
            self._out += short_opcode + bytes([index])
        else:
            self._length(opcode, index)
