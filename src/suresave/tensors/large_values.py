"""Keeps large numpy arrays, bytes and bytearrays out of the pickler, and streams them later.

Protocol 2 holds bytes as text: `_codecs.encode(text, "latin1")`, with the text in UTF-8. That is
the only form that `weights_only=True` reads, and a pickler makes five copies on the way to it. So
the pickler gets a short marker for the text, and each block is encoded as the file is written.
"""

import codecs
import copyreg
import math
import os
import pickle
import re
import struct
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from suresave.errors import CheckpointError

LARGE_FROM_BYTES = 32 << 10
_BLOCK_BYTES = 128 << 10
_HIGH_BITS = int.from_bytes(b"\x80" * _BLOCK_BYTES, "little")
_LONGEST_TEXT_BYTES = 0xFFFFFFFF
_TEXT_HEADER = struct.Struct("<cI")

_MARKER = os.urandom(16).hex()
_END_MARKER = int(_MARKER, 16)
# A marker and its number; or the end of a persistent id, which is all that is cut of that.
_MARKED = re.compile(
    re.escape(_TEXT_HEADER.pack(pickle.BINUNICODE, len(_MARKER) + 8) + _MARKER.encode())
    + rb"(.{8})|"
    + re.escape(pickle.dumps(_END_MARKER, 2)[2:-1] + pickle.TUPLE2)
    + rb"(?:q.|r.{4})Q",
    re.DOTALL,
)

# This much of each state is copied, and so may change during the save, as it may in torch.save.
_most_copied_bytes: float = 16 << 20
_copies_all = ContextVar("copies_all", default=False)


class ValueChanged(CheckpointError):
    """A new plan of the same state will not raise this: it copies all of its values."""


@contextmanager
def copying(is_on: bool = True) -> Iterator[None]:
    """Surrounds the plan of a save that could not begin again after a `ValueChanged`."""
    token = _copies_all.set(is_on)
    try:
        yield
    finally:
        _copies_all.reset(token)


class _Block(NamedTuple):
    read: Callable[[], bytes]
    nbytes: int  # as text, in which each byte from 128 up takes two
    digest: int | None  # of data that can change

    @classmethod
    def measure(cls, read: Callable[[], bytes], *, can_change: bool) -> "_Block":
        # Nothing here lets go of the GIL: a busy thread would keep it for 5 ms each time.
        data = read()
        high_bits = 0 if data.isascii() else int.from_bytes(data, "little") & _HIGH_BITS
        return cls(read, len(data) + high_bits.bit_count(), hash(data) if can_change else None)

    def encode(self) -> bytes:
        global _most_copied_bytes
        data = self.read()
        # An equal length is not enough: two chunks may share this block, and one of its characters.
        if self.digest is not None and hash(data) != self.digest:
            _most_copied_bytes = math.inf
            raise ValueChanged(
                "unclassified",
                "A numpy array or a bytearray changed while it was being saved, so this save is "
                "given up.\nSave again: from now on this process copies such values first.",
            )
        return str(data, "latin1").encode()


class SplicedPickle:
    """A pickle whose large values still lie where the program has them."""

    def __init__(self, parts: Sequence[bytes | _Block]) -> None:
        self._parts = parts
        sizes = (len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
        self._offsets = list(accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self._offsets[-1]

    def __bytes__(self) -> bytes:
        return b"".join(map(_encoded, self._parts))

    def read_into(self, offset: int, view: memoryview) -> None:
        index = bisect_right(self._offsets, offset) - 1
        skipped = offset - self._offsets[index]
        while view:
            data = memoryview(_encoded(self._parts[index]))[skipped : skipped + len(view)]
            view[: len(data)] = data
            index, skipped, view = index + 1, 0, view[len(data) :]


class _Call:
    """Is pickled as this call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class LargeValues:
    """Those of one pass over a state. With `shorten`, only the first item of each is pickled."""

    def __init__(self, *, shorten: bool = False) -> None:
        self.nbytes = 0
        self._shorten = shorten
        self._texts: list[list[_Block]] = []
        self._stand_ins: dict[int, tuple[object, _Call]] = {}  # the value keeps its id in use

    def persistent_id(self, value: bytes | bytearray) -> tuple[object, ...] | None:
        """No other hook of a pickler sees these types. `splice` leaves only the id's first item."""
        if len(value) < LARGE_FROM_BYTES:
            return None
        if id(value) not in self._stand_ins:
            self.nbytes += len(value)
            data = value[:1] if self._shorten else value
            stand_in = self._mark(bytes(data) if self._is_copied else data)
            is_bytes = isinstance(value, bytes)
            self._stand_ins[id(value)] = value, stand_in if is_bytes else _Call(bytearray, stand_in)
        return self._stand_ins[id(value)][1], _END_MARKER

    def reducer_override(self, value: Any) -> Any:
        """Any other array is left to numpy, and the bytes that it makes come to `persistent_id`."""
        kind = type(value)
        if (
            kind is not getattr(sys.modules.get("numpy"), "ndarray", None)
            or value.nbytes < LARGE_FROM_BYTES
            or not value.ndim
            or kind in copyreg.dispatch_table
        ):
            return NotImplemented
        reduced = value[(slice(1),) * value.ndim].__reduce_ex__(2)
        match reduced:
            case function, arguments, (1 as version, _, dtype, _, bytes()):
                self.nbytes += value.nbytes
            case _:  # its items are objects
                return NotImplemented
        if self._shorten:
            return reduced
        ordered = value.T if (is_fortran := value.flags.fnc) else value
        if dtype.names:  # numpy copies fields one by one, and leaves their padding to chance
            ordered = ordered.view(f"V{dtype.itemsize}")
        stand_in = self._mark(ordered.tobytes() if self._is_copied else ordered)
        return function, arguments, (version, value.shape, dtype, is_fortran, stand_in)

    def splice(self, marked: bytes) -> tuple[bytes, memoryview | SplicedPickle]:
        """Of what the pickler wrote: the pickle with its large values empty, and the whole one."""
        if not self._texts:
            return marked, memoryview(marked)
        first, *rest = _MARKED.split(marked)
        outline, parts = [first], [first]
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            if number is not None:
                blocks = self._texts[int(number, 16)]
                nbytes = sum(block.nbytes for block in blocks)
                parts += _TEXT_HEADER.pack(pickle.BINUNICODE, nbytes), *blocks
                outline.append(_TEXT_HEADER.pack(pickle.BINUNICODE, 0))
            parts.append(following)
            outline.append(following)
        return b"".join(outline), SplicedPickle(parts)

    @property
    def _is_copied(self) -> bool:
        return self.nbytes <= _most_copied_bytes or _copies_all.get()

    def _mark(self, data: Any) -> _Call:
        can_change = not isinstance(data, bytes)
        blocks = [_Block.measure(read, can_change=can_change) for read in _block_readers(data)]
        if sum(block.nbytes for block in blocks) > _LONGEST_TEXT_BYTES:
            raise OverflowError("cannot serialize a string larger than 4GiB")  # as pickle does
        self._texts.append(blocks)
        return _Call(codecs.encode, f"{_MARKER}{len(self._texts) - 1:08x}", "latin1")


def _encoded(part: bytes | _Block) -> bytes:
    return part if isinstance(part, bytes) else part.encode()


def _block_readers(data: Any) -> Iterator[Callable[[], bytes]]:
    """For an array, in C order."""
    if isinstance(data, (bytes, bytearray)):
        # Not through a memoryview, which would keep another thread from appending.
        nbytes = len(data)
        for start in range(0, nbytes, _BLOCK_BYTES):
            yield partial(_copy_of, data, start, min(start + _BLOCK_BYTES, nbytes))
    elif data.flags.c_contiguous and (data.ndim > 1 or data.itemsize > 1):
        yield from _block_readers(data.reshape(-1).view("uint8"))
    elif rows := _BLOCK_BYTES // (data.nbytes // len(data)):
        yield from (data[start : start + rows].tobytes for start in range(0, len(data), rows))
    else:
        for index in range(len(data)):
            yield from _block_readers(data[index] if data.ndim > 1 else data[index : index + 1])


def _copy_of(data: bytes | bytearray, start: int, stop: int) -> bytes:
    return bytes(data[start:stop])
