"""Whether a file's weights are finite, judged from its bytes and its keys alone.

Healthy checkpoints hold NaN and infinity too: in masks, observers, metrics and best scores. So
only what training changes is looked at, and infinity counts only where no design puts it.
"""

import re
from collections.abc import Iterator, Sequence

from suresave.formats import zipspec
from suresave.formats.archive_reader import STORAGE_PREFIX, blocks_of
from suresave.formats.pickled_tensors import Entry, View
from suresave.repair.damage import Scan
from suresave.repair.tensor_roles import role_of

# Each dtype's bytes a number, and the bits of its exponent in the two highest of them.
_FLOATS = {
    "float16": (2, 0x7C, 0x00),
    "bfloat16": (2, 0x7F, 0x80),
    "float32": (4, 0x7F, 0x80),
    "float64": (8, 0x7F, 0xF0),
    "complex64": (4, 0x7F, 0x80),
    "complex128": (8, 0x7F, 0xF0),
}
_SIGN = 0x80
_MASKS = {mask for _, high, low in _FLOATS.values() for mask in (high, _SIGN | high, low)}
_HAS_ALL = {mask: bytes(byte & mask == mask for byte in range(256)) for mask in _MASKS}
_HAS_OTHERS = {mask: bytes(bool(byte & ~mask) for byte in range(256)) for mask in _MASKS}
_BLOCK_BYTES = 1 << 20

_NEVER_INFINITE = re.compile(r"\.(weight(_[gv]|_orig|_\w\w_l\d\w*)?|running_(mean|var))$")
_TRAINED = re.compile(
    r"[._](weights?|bias|kernel|gamma|beta|embed|embeddings?|token|proj|w|b)\d*$", re.IGNORECASE
)
_A_RECORD = re.compile(r"loss|metric|acc|score|best|mask|m(in|ax)(?![a-z])", re.IGNORECASE)
_OF_A_LOSS = re.compile(r"loss|criterion|metric", re.IGNORECASE)


def non_finite_keys(scan: Scan, *, is_model: bool) -> Iterator[str]:
    """Of the tensors that show that the run had diverged.

    In a model's file that has none of the usual names, any tensor may be a weight.
    """
    seen: set[tuple[str, int, int]] = set()
    for entry in _watched(scan.entries, is_model):
        view = entry.tensor.views[0]
        if (place := (view.storage.key, view.start_byte, view.stop_byte)) not in seen:
            seen.add(place)
            if not _is_sound(scan, view, entry.key):
                yield entry.key


def is_shard_finite(key: str, scan: Scan) -> bool:
    """Of one piece of the tensor that a sharded folder calls `key`."""
    role = role_of(tuple(f".{step}" for step in key.split(".")))
    if role == "other state" or not (role == "optimizer state" or _is_trained(key)):
        return True
    views = (view for entry in scan.entries if entry.tensor.shape for view in entry.tensor.views)
    return all(_is_sound(scan, view, key) for view in views)


def _is_trained(key: str) -> bool:
    """By its name. Any other tensor of a model may hold NaN for "not yet set"."""
    return bool(_TRAINED.search(f".{key}") or _NEVER_INFINITE.search(f".{key}"))


def _watched(entries: Sequence[Entry], is_model: bool) -> Iterator[Entry]:
    floats = [
        (entry, role_of(entry.steps))
        for entry in entries
        if entry.tensor.shape and len(entry.tensor.views) == 1 and entry.tensor.dtype in _FLOATS
    ]
    takes_any = is_model and not any(_is_trained(entry.key) for entry, _ in floats)
    # bitsandbytes may keep its packed integers in a tensor of floats.
    packed = {e.key.removesuffix(".absmax") for e in entries if e.key.endswith(".absmax")}
    for entry, role in floats:
        is_of_model = role != "other state" and entry.key not in packed
        if role == "optimizer state" or (
            is_of_model
            and (_is_trained(entry.key) or (takes_any and not _A_RECORD.search(entry.key)))
        ):
            yield entry


def _is_sound(scan: Scan, view: View, key: str) -> bool:
    if view.dtype not in _FLOATS or scan.byteorder != b"little":
        return True
    # A bias may be a mask, and the weight of a class that never occurs may be 1 / 0.
    may_be_infinite = not _NEVER_INFINITE.search(f".{key}") or _OF_A_LOSS.search(key)
    width, high_mask, low_mask = _FLOATS[view.dtype]
    for data in _blocks(scan, view, width):
        # Slices and tables do in C what a loop over the numbers would take minutes for.
        high = data[width - 1 :: width]
        if 1 not in (large := high.translate(_HAS_ALL[high_mask])):
            continue
        low = data[width - 2 :: width]
        unusual = _bits(large) & _bits(low.translate(_HAS_ALL[low_mask]))
        if unusual and not may_be_infinite:
            return False
        fractions = (
            high.translate(_HAS_OTHERS[_SIGN | high_mask]),
            low.translate(_HAS_OTHERS[low_mask]),
            *(data[at::width].translate(_HAS_OTHERS[0]) for at in range(width - 2)),
        )
        if any(unusual & _bits(fraction) for fraction in fractions):  # NaN has one
            return False
    return True


def _bits(flags: bytes) -> int:
    return int.from_bytes(flags, "little")


def _blocks(scan: Scan, view: View, width: int) -> Iterator[bytes]:
    if (span := scan.spans.get(STORAGE_PREFIX + view.storage.key)) is None:
        return
    base = view.storage.window_bytes[0]
    start, stop = base + view.start_byte, base + view.stop_byte
    if span.record.method == zipspec.STORED:
        for at in range(start, stop, _BLOCK_BYTES):
            yield scan.reader.read(span.offset + at, min(_BLOCK_BYTES, stop - at))
        return
    at, rest = 0, b""
    for block in blocks_of(scan.reader, span):
        data = rest + block[max(start - at, 0) : max(stop - at, 0)]
        at, whole = at + len(block), len(data) // width * width
        rest = data[whole:]
        yield data[:whole]
