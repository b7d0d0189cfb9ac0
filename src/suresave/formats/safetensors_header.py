"""The safetensors header: an 8-byte length, then JSON that places each tensor in the data."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from suresave import phrasing
from suresave.errors import BadFileError, TruncatedFileError
from suresave.formats import dtypes, limits
from suresave.formats.identify import HEADER_SIZE
from suresave.formats.pickle_nodes import is_count
from suresave.storage.reading import Reader

# By torch's names, in the order in which the safetensors library lays tensors out. The widest come
# first, which aligns every tensor without padding.
DTYPES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
_DTYPE_ORDER = {dtype: place for place, dtype in enumerate(DTYPES)}
_TORCH_NAMES = {spelt: dtype for dtype, spelt in DTYPES.items()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_FILE_NAMES = {dtype: spelt for spelt, dtype in _TORCH_NAMES.items()}
_METADATA_KEY = "__metadata__"


class Entry(NamedTuple):
    name: str
    dtype: str  # torch's name, or the file's where torch has no such type
    shape: Sequence[int]
    nbytes: int


def lay_out(
    entries: Sequence[Entry], metadata: Mapping[str, str] | None
) -> tuple[bytes, list[Entry]]:
    """The header, and the entries in the order in which their data must follow it."""
    last = len(_DTYPE_ORDER)
    ordered = sorted(entries, key=lambda entry: (_DTYPE_ORDER.get(entry.dtype, last), entry.name))
    fields: dict[str, object] = {} if metadata is None else {_METADATA_KEY: metadata}
    position = 0
    for name, dtype, shape, nbytes in ordered:
        fields[name] = {
            "dtype": _FILE_NAMES.get(dtype, dtype),
            "shape": list(shape),
            "data_offsets": [position, position + nbytes],
        }
        position += nbytes
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return HEADER_SIZE.pack(len(text)) + text, ordered


class Header(NamedTuple):
    entries: list[Entry]  # in the order of their data, which has no gaps
    data_offset: int
    metadata: dict[str, str] | None


def is_torch_dtype(dtype: str) -> bool:
    return dtype in _FILE_NAMES


def read_header(reader: Reader) -> Header:
    """Refuses what the safetensors library refuses, except that the data may be cut short."""
    (nbytes,) = HEADER_SIZE.unpack(reader.read(0, HEADER_SIZE.size))
    data_offset = HEADER_SIZE.size + nbytes
    if data_offset > reader.nbytes:
        raise TruncatedFileError(
            "truncated-file", "It ends inside the header that describes its tensors."
        )
    if nbytes > limits.JSON_BYTES:
        raise limits.exceeded(limits.JSON_BYTES, "bytes in its header")
    try:
        fields = json.loads(reader.read(HEADER_SIZE.size, nbytes).decode())
        json.dumps(fields, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    except (ValueError, RecursionError):
        raise _damaged_header("is not valid JSON") from None
    metadata = fields.pop(_METADATA_KEY, None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())
    ):
        raise _damaged_header("has metadata other than text")
    placed = sorted(_placed_entry(name, spec) for name, spec in fields.items())
    position = 0
    for start, stop, entry in placed:
        if start != position:
            raise _damaged_header(f"leaves a gap or an overlap before {_shown(entry.name)}")
        position = stop
    return Header([entry for _, _, entry in placed], data_offset, metadata)


def _placed_entry(name: str, spec: Any) -> tuple[int, int, Entry]:
    match spec:
        case {"dtype": str(spelt), "shape": list(shape), "data_offsets": [start, stop]} if (
            len(shape) <= limits.DIMENSIONS
            and all(map(is_count, (start, stop, *shape)))
            and is_count(math.prod(filter(None, shape)))
        ):
            dtype = _TORCH_NAMES.get(spelt, spelt)
            is_known = spelt in _TORCH_NAMES or spelt in dtypes.PACKED_BITS
            if is_known and stop - start == dtypes.nbytes(dtype, math.prod(shape)):
                return start, stop, Entry(name, dtype, tuple(shape), stop - start)
    raise _damaged_header(f"has an impossible entry for {_shown(name)}")


def _shown(name: str) -> str:
    return phrasing.printable(name[:200])


def _damaged_header(problem: str) -> BadFileError:
    return BadFileError("corrupt-file", f"The header that describes its tensors {problem}.")
