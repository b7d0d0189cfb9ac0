"""The inert unpickler: it reads any pickle into `pickle_nodes`, and imports and calls nothing.

The standard library's unpicklers allocate what a length in the file asks for, hash its values, and
hold every long string in memory.
"""

import codecs
import io
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from suresave.errors import BadFileError, CheckpointError, TruncatedFileError
from suresave.formats import dtypes, limits
from suresave.formats.pickle_nodes import (
    Dict,
    Global,
    Instance,
    LongValue,
    Node,
    Python2String,
    Set,
    Storage,
    is_count,
)
from suresave.storage.reading import Extent

_LONG_FROM_BYTES = 1 << 16
_LONGEST_NUMBER_CHARS = 4300  # parsing a decimal number takes quadratic time
_LONGEST_NAME_CHARS = 2000
_OPCODES_PER_ROUND = 1024
_DOUBLE = struct.Struct(">d")


@dataclass(frozen=True)
class Pickle:
    root: Node
    nbytes: int
    protocol: int
    storages: dict[str, Storage]  # by key, in order of first appearance
    globals: list[str]
    opcodes: frozenset[bytes]


def read_pickle(extent: Extent, *, most_opcodes: int | None = None) -> Pickle:
    """The pickle at the start of `extent`, which may go on past its end."""
    with extent.open() as file:
        try:
            return _Machine(extent, file).run(most_opcodes or limits.PICKLE_OPCODES)
        except CheckpointError:
            raise
        except EOFError:
            raise TruncatedFileError(
                "truncated-file", "It ends inside the pickle that describes its contents."
            ) from None
        except (ValueError, LookupError, struct.error):
            raise BadFileError(
                "corrupt-file",
                "The pickle that describes its contents makes no sense at byte "
                f"{file.tell():,} of it.",
            ) from None


class _Stop(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _python_2_string(data: bytes) -> str:
    return Python2String(data, "latin-1")


class _Machine:
    def __init__(self, extent: Extent, file: io.BufferedReader) -> None:
        self._extent = extent
        self._file = file
        self._read = file.read
        self._stack: list[Node] = []
        self._below_marks: list[list[Node]] = []
        self._memo: dict[int, Node] = {}
        self._protocol = 0
        self._skipped_bytes = 0
        self._storages: dict[str, Storage] = {}
        self._globals: dict[tuple[str, str], Global] = {}

    def run(self, most_opcodes: int) -> Pickle:
        read, handlers = self._read, self._handlers()
        used: set[bytes] = set()
        try:
            for _ in range(0, most_opcodes, _OPCODES_PER_ROUND):
                for _ in range(_OPCODES_PER_ROUND):
                    opcode = read(1)
                    used.add(opcode)
                    handlers[opcode]()
                if self._file.tell() - self._skipped_bytes > limits.METADATA_BYTES:
                    raise limits.exceeded(limits.METADATA_BYTES, "bytes of pickled structure")
        except _Stop:
            names = list(dict.fromkeys(found.full_name for found in self._globals.values()))
            root, nbytes = self._stack.pop(), self._file.tell()
            return Pickle(root, nbytes, self._protocol, self._storages, names, frozenset(used))
        raise limits.exceeded(most_opcodes, "instructions in its pickle")

    def _handlers(self) -> dict[bytes, Callable[[], object]]:
        push, number, sized = self._push, self._number, self._sized
        long = partial(int.from_bytes, byteorder="little", signed=True)
        return {
            b"": partial(self._exactly, 1),
            pickle.PROTO: self._set_protocol,
            pickle.FRAME: partial(self._exactly, 8),
            pickle.STOP: self._stop,
            pickle.MARK: self._mark,
            pickle.POP: self._pop,
            pickle.POP_MARK: self._pop_marked,
            pickle.DUP: lambda: push(self._stack[-1]),
            # Scalars
            pickle.NONE: partial(push, None),
            pickle.NEWTRUE: partial(push, True),
            pickle.NEWFALSE: partial(push, False),
            pickle.BININT1: lambda: self._stack.append(number(1)),
            pickle.BININT2: lambda: push(number(2)),
            pickle.BININT: lambda: push(long(self._exactly(4))),
            pickle.LONG1: partial(sized, 1, pickle.LONG4, long),
            pickle.LONG4: partial(sized, 4, pickle.LONG4, long),
            pickle.INT: self._decimal,
            pickle.LONG: self._decimal,
            pickle.BINFLOAT: lambda: push(_DOUBLE.unpack(self._exactly(8))[0]),
            pickle.FLOAT: lambda: push(float(self._line(_LONGEST_NUMBER_CHARS))),
            pickle.SHORT_BINUNICODE: partial(sized, 1, pickle.BINUNICODE, _text),
            pickle.BINUNICODE: partial(sized, 4, pickle.BINUNICODE, _text),
            pickle.BINUNICODE8: partial(sized, 8, pickle.BINUNICODE8, _text),
            pickle.UNICODE: lambda: push(self._line(1 << 20).decode("raw-unicode-escape")),
            pickle.SHORT_BINBYTES: partial(sized, 1, pickle.BINBYTES, bytes),
            pickle.BINBYTES: partial(sized, 4, pickle.BINBYTES, bytes),
            pickle.BINBYTES8: partial(sized, 8, pickle.BINBYTES8, bytes),
            pickle.BYTEARRAY8: partial(sized, 8, pickle.BYTEARRAY8, bytearray),
            pickle.SHORT_BINSTRING: partial(sized, 1, pickle.BINSTRING, _python_2_string),
            pickle.BINSTRING: partial(sized, 4, pickle.BINSTRING, _python_2_string),
            pickle.STRING: self._quoted_string,
            # Containers
            pickle.EMPTY_TUPLE: partial(push, ()),
            pickle.TUPLE1: lambda: push(self._pop_some(1)),
            pickle.TUPLE2: lambda: push(self._pop_some(2)),
            pickle.TUPLE3: lambda: push(self._pop_some(3)),
            pickle.TUPLE: lambda: push(tuple(self._pop_marked())),
            pickle.EMPTY_LIST: lambda: push([]),
            pickle.LIST: lambda: push(self._pop_marked()),
            pickle.EMPTY_DICT: lambda: push(Dict([])),
            pickle.DICT: lambda: push(Dict(self._pop_pairs())),
            pickle.EMPTY_SET: lambda: push(Set([])),
            pickle.FROZENSET: lambda: push(Set(self._pop_marked(), frozen=True)),
            pickle.APPEND: lambda: self._change(pickle.APPENDS, [self._stack.pop()]),
            pickle.APPENDS: lambda: self._change(pickle.APPENDS, self._pop_marked()),
            pickle.SETITEM: lambda: self._change(pickle.SETITEMS, list(self._pop_some(2))),
            pickle.SETITEMS: lambda: self._change(pickle.SETITEMS, self._pop_pairs()),
            pickle.ADDITEMS: lambda: self._change(pickle.ADDITEMS, self._pop_marked()),
            # The memo
            pickle.BINPUT: partial(self._put, 1),
            pickle.LONG_BINPUT: partial(self._put, 4),
            pickle.PUT: lambda: self._memo.update({self._decimal_index(): self._stack[-1]}),
            pickle.MEMOIZE: lambda: self._memo.update({len(self._memo): self._stack[-1]}),
            pickle.BINGET: lambda: self._stack.append(self._memo[number(1)]),
            pickle.LONG_BINGET: lambda: self._stack.append(self._memo[number(4)]),
            pickle.GET: lambda: push(self._memo[self._decimal_index()]),
            # Objects
            pickle.GLOBAL: lambda: push(self._named_global()),
            pickle.STACK_GLOBAL: lambda: push(self._global(*self._pop_some(2))),
            pickle.REDUCE: partial(self._call, pickle.REDUCE),
            pickle.NEWOBJ: partial(self._call, pickle.NEWOBJ),
            pickle.NEWOBJ_EX: lambda: self._call(pickle.NEWOBJ_EX, self._stack.pop()),
            pickle.OBJ: lambda: self._old_style_call(self._pop_marked()),
            pickle.INST: lambda: self._old_style_call([self._named_global(), *self._pop_marked()]),
            pickle.BUILD: lambda: self._change(pickle.BUILD, [self._stack.pop()]),
            pickle.BINPERSID: self._persistent,
        }

    def _exactly(self, nbytes: int) -> bytes:
        data = self._read(nbytes)
        if len(data) < nbytes:
            raise EOFError
        return data

    def _number(self, nbytes: int) -> int:
        data = self._read(nbytes)
        if len(data) < nbytes:
            raise EOFError
        return int.from_bytes(data, "little")

    def _line(self, most: int) -> bytes:
        line = self._file.readline(most)
        if not line.endswith(b"\n"):
            raise EOFError if len(line) < most else ValueError
        return line[:-1]

    def _decimal(self) -> None:
        line = self._line(_LONGEST_NUMBER_CHARS)
        self._push(line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L")))

    def _decimal_index(self) -> int:
        return int(self._line(12))

    def _quoted_string(self) -> None:
        data = codecs.escape_decode(self._line(1 << 20)[1:-1])[0]
        self._push(_python_2_string(data))

    def _sized(self, width: int, long_opcode: bytes, decode: Callable[[bytes], Node]) -> None:
        nbytes = self._number(width)
        if nbytes < _LONG_FROM_BYTES:
            self._stack.append(decode(self._exactly(nbytes)))
            return
        offset = self._file.tell()
        if offset + nbytes > self._extent.nbytes:
            raise EOFError
        self._file.seek(offset + nbytes)
        self._skipped_bytes += nbytes
        self._push(LongValue(long_opcode, self._extent.part(offset, nbytes)))

    def _set_protocol(self) -> None:
        self._protocol = self._number(1)
        _require(self._protocol <= pickle.HIGHEST_PROTOCOL)

    def _stop(self) -> None:
        _require(self._stack)
        raise _Stop

    def _push(self, node: Node) -> None:
        self._stack.append(node)

    def _put(self, width: int) -> None:
        self._memo[self._number(width)] = self._stack[-1]

    def _mark(self) -> None:
        if len(self._below_marks) > 2 * limits.NESTING:
            raise limits.exceeded(limits.NESTING, "levels of nesting")
        self._below_marks.append(self._stack)
        self._stack = []

    def _pop_marked(self) -> list[Node]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _pop_pairs(self) -> list[Node]:
        _require(len(self._stack) % 2 == 0)
        return self._pop_marked()

    def _pop_some(self, count: int) -> tuple[Node, ...]:
        stack = self._stack
        if len(stack) < count:
            raise IndexError
        items = tuple(stack[-count:])
        del stack[-count:]
        return items

    def _pop(self) -> None:
        if not self._stack:
            self._pop_marked()
            return
        call = self._stack.pop()
        owner = self._stack[-1] if self._stack else None
        # __reduce__ may name a function that sets the state. Its result is thrown away.
        if type(call) is type(owner) is Instance and call.arguments and call.arguments[0] is owner:
            self._change(pickle.POP, [call])

    def _change(self, opcode: bytes, operands: list[Node]) -> None:
        target = self._stack[-1]
        kind = type(target)
        if kind is Instance:
            if target.changes is None:
                target.changes = []
            target.changes.append((opcode, operands))
        elif kind is list and opcode == pickle.APPENDS:
            target.extend(operands)
        else:
            _require((kind, opcode) in ((Dict, pickle.SETITEMS), (Set, pickle.ADDITEMS)))
            _require(kind is Dict or not target.frozen)
            target.items.extend(operands)

    def _named_global(self) -> Global:
        module, name = self._line(_LONGEST_NAME_CHARS), self._line(_LONGEST_NAME_CHARS)
        return self._global(module.decode(), name.decode())

    def _global(self, module: Node, name: Node) -> Global:
        _require(isinstance(module, str) and isinstance(name, str))
        if (module, name) not in self._globals:
            _require(max(len(module), len(name)) < _LONGEST_NAME_CHARS)
            self._globals[module, name] = Global(module, name)
        return self._globals[module, name]

    def _call(self, opcode: bytes, keywords: Node = None) -> None:
        stack = self._stack
        arguments = stack.pop()
        if type(arguments) is not tuple:
            raise ValueError
        stack[-1] = Instance(stack[-1], arguments, opcode, keywords)

    def _old_style_call(self, operands: list[Node]) -> None:
        self._push(Instance(operands[0], tuple(operands[1:]), pickle.OBJ))

    def _persistent(self) -> None:
        match self._stack.pop():
            case ("storage", Global() as kind, str(key), str(location), elements):
                self._push(self._storage(kind, key, location, elements, None))
            case ("storage", Global() as kind, str(key), str(location), elements, view):
                self._push(self._storage(kind, key, location, elements, view))
            case ("module", kind, _, _):  # legacy files hold the source code of each Module class
                self._push(kind)
            case _:
                raise ValueError

    def _storage(
        self, kind: Global, key: str, location: str, elements: Node, view: Node
    ) -> Storage:
        _require(is_count(elements))
        untyped = kind.name in dtypes.UNTYPED_STORAGE_CLASSES
        dtype = "uint8" if untyped else dtypes.OF_STORAGE_CLASS[kind.name]
        storage = Storage(kind, key, location, dtype, elements)
        if view is not None:
            _require(type(view) is tuple and len(view) == 3 and all(map(is_count, view[1:])))
            _require(view[1] + view[2] <= elements)
            storage.window = view[1:]
        first = self._storages.setdefault(key, storage)
        if first is not storage:
            _require(first.nbytes == storage.nbytes)
        elif len(self._storages) > limits.RECORDS:
            raise limits.exceeded(limits.RECORDS, "storages")
        return storage
