"""Looks at the weights as they stream to the disk: are they finite, and have they changed?

The bytes are in a host buffer by then, so this costs the training thread and the device nothing.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from suresave.formats import keypaths
from suresave.storage.pipeline import Framer
from suresave.tensors import private, storages
from suresave.tensors.payload import TensorPayload

MOST_NAMED = 3
LONGEST_NAME_CHARS = 100

# Each dtype's bytes a number, and the bits of its infinity. Any larger magnitude is NaN.
_FLOATS = {
    torch.float16: (2, 0x7C00),
    torch.bfloat16: (2, 0x7F80),
    torch.float32: (4, 0x7F800000),
    torch.float64: (8, 0x7FF << 52),
    torch.complex64: (4, 0x7F800000),
    torch.complex128: (8, 0x7FF << 52),
}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Watched(NamedTuple):
    """A tensor whose values tell whether the run is healthy."""

    keys: tuple[object, ...]
    tensor: torch.Tensor
    may_be_infinite: bool
    is_weight: bool


class _Span(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    keys: tuple[object, ...]
    may_be_infinite: bool
    is_weight: bool


@dataclass
class Health:
    non_finite: list[str] = field(default_factory=list)
    weights_crc: int | None = None
    unusual: set[int] = field(default_factory=set)  # the offsets of those with NaN or infinity


class Scan:
    """Attaches itself to a payload. `health` is that of the latest whole pass."""

    def __init__(self, payload: TensorPayload, watched: Sequence[Watched]) -> None:
        self.spans = sorted({span.start: span for span in _spans(payload, watched)}.values())
        self.starts = [span.start for span in self.spans]
        self.health = Health()
        self._last_record: tuple[int, int, Callable[[Health], bytes]] | None = None
        self._offsets, self._sizes = payload.offsets, payload.sizes
        make_inner = payload.make_framer
        payload.make_framer = lambda: _ScanningFramer(self, make_inner())

    def end_with(self, encode: Callable[[Health], bytes]) -> None:
        """Fill the payload's last record, padded with spaces, once all else has been seen."""
        self._last_record = (self._offsets[-1], self._sizes[-1], encode)


class _NoFramer:
    def prepare(self, start: int, chunk: memoryview) -> None:
        pass

    def seal(self, start: int, chunk: memoryview, prepared: None) -> None:
        pass


class _ScanningFramer:
    def __init__(self, scan: Scan, inner: Framer | None) -> None:
        self._scan = scan
        self._inner = inner or _NoFramer()
        self._health = scan.health = Health()

    def prepare(
        self, start: int, chunk: memoryview
    ) -> tuple[Any, list[tuple[_Span, int, int, int]]]:
        scan, stop, seen = self._scan, start + len(chunk), []
        for span in scan.spans[
            max(0, bisect_right(scan.starts, start) - 1) : bisect_right(scan.starts, stop)
        ]:
            if data := chunk[max(span.start - start, 0) : max(span.stop - start, 0)]:
                crc = crc32(data) if span.is_weight else 0
                seen.append((span, _past_infinity(data, span.dtype), crc, len(data)))
        return None if self._is_late(stop) else self._inner.prepare(start, chunk), seen

    def seal(self, start: int, chunk: memoryview, prepared: Any) -> None:
        framed, seen = prepared
        health = self._health
        for span, excess, crc, nbytes in seen:
            is_sound = excess < 0 or (excess == 0 and span.may_be_infinite)
            if excess >= 0:
                health.unusual.add(span.start)
            if span.is_weight:
                health.weights_crc = crc32_combine(health.weights_crc or 0, crc, nbytes)
            if not is_sound and len(health.non_finite) < MOST_NAMED:
                name = keypaths.spell(span.keys)[-LONGEST_NAME_CHARS:]
                health.non_finite[:] = dict.fromkeys([*health.non_finite, name])
        if self._scan._last_record and self._is_late(start + len(chunk)):
            offset, nbytes, encode = self._scan._last_record
            text = encode(health).ljust(nbytes)
            begin, end = max(offset, start), min(offset + nbytes, start + len(chunk))
            if begin < end:
                chunk[begin - start : end - start] = text[begin - offset : end - offset]
            framed = self._inner.prepare(start, chunk)
        self._inner.seal(start, chunk, framed)

    def _is_late(self, stop: int) -> bool:
        return self._scan._last_record is not None and stop > self._scan._last_record[0]


def _spans(payload: TensorPayload, watched: Sequence[Watched]) -> Iterator[_Span]:
    places = {
        (source[1], source[0].data_ptr() + source[2]): (offset, size)
        for source, offset, size in zip(
            payload.sources, payload.offsets, payload.sizes, strict=True
        )
        if isinstance(source, tuple)
    }
    for keys, tensor, may_be_infinite, is_weight in watched:
        tensor = private.local_tensor(tensor)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            continue
        if tensor.is_meta or tensor.is_nested or not (count := tensor.numel()):
            continue
        item_bytes, skipped = tensor.element_size(), int(tensor.storage_offset())
        nbytes = (storages.reach(tensor, count) - skipped) * item_bytes
        # The file holds either the tensor's whole storage, or just the part in view.
        for lead in (skipped * item_bytes, 0):
            offset, size = places.get((tensor.device, tensor.data_ptr() - lead), (0, 0))
            if lead + nbytes <= size:
                start = offset + lead
                yield _Span(start, start + nbytes, tensor.dtype, keys, may_be_infinite, is_weight)
                break


def _past_infinity(data: memoryview, dtype: torch.dtype) -> int:
    """Below 0 if all numbers are finite, 0 if the worst is infinite, and above for NaN."""
    if dtype not in _FLOATS:
        return -1
    item_bytes, infinity = _FLOATS[dtype]
    return _largest_magnitude(data, item_bytes) - infinity


def _largest_magnitude(data: memoryview, item_bytes: int) -> int:
    """The largest of the numbers' bits without the sign."""
    sign = 1 << (8 * item_bytes - 1)
    if (numpy := sys.modules.get("numpy")) is None:
        # Second choice, as torch would spread this over the cores that train.
        bits = torch.frombuffer(data, dtype=_INTEGERS[item_bytes])
        return max(int((part & (sign - 1)).max()) for part in bits.split(1 << 15))
    # Read as signed integers the positive numbers come out on top, and as unsigned the negative.
    positive = int(numpy.frombuffer(data, f"i{item_bytes}").max())
    negative = int(numpy.frombuffer(data, f"u{item_bytes}").max()) - sign
    return max(positive, negative)
