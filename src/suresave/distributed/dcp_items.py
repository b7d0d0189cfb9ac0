"""Lays out a file of DCP's items. As in DCP's own files, each is a small torch archive."""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from suresave.formats import keypaths
from suresave.formats.archive_writer import TORCH_ALIGNMENT, ArchiveLayout
from suresave.tensors import private
from suresave.tensors.payload import Source, TensorPayload
from suresave.tensors.pickling import pickle_state
from suresave.tensors.planning import Plan, Prepared, unsaveable_error
from suresave.tensors.tracing import Unsaveable

Place = tuple[int, int]  # an item's offset and size

_HOUSEKEEPING = {"byteorder": memoryview(sys.byteorder.encode()), "version": memoryview(b"3\n")}


def values_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    item_bytes = getattr(dtype, "itemsize", 0) or torch.empty(0, dtype=dtype).element_size()
    return math.prod(shape) * item_bytes


def lay_out(items: Iterable[tuple[str, Any]], shown: str) -> tuple[Prepared, list[Place]]:
    """Each item is a name and a value. A memoryview stands for bytes that are made already."""
    layouts, sources, offsets, sizes = [], list[Source](), list[int](), list[int]()
    position, places = 0, []
    for name, value in items:
        if isinstance(value, memoryview):
            nbytes = value.nbytes
            sources.append(value)
            offsets.append(position)
            sizes.append(nbytes)
        else:
            layout, parts = _item(name, value, shown)
            nbytes = layout.nbytes
            sources += parts
            offsets += [position + at for at in layout.data_offsets]
            sizes += layout.sizes
            layouts.append((position, layout))
        gap = -nbytes % TORCH_ALIGNMENT  # no number may straddle two chunks
        sources.append(memoryview(bytes(gap)))
        offsets.append(position + nbytes)
        sizes.append(gap)
        places.append((position, nbytes))
        position += nbytes + gap
    payload = TensorPayload(position, sources, offsets, sizes, lambda: _ItemsFramer(layouts))
    return Prepared(Plan(position, [], []), payload), places


def _item(name: str, value: Any, shown: str) -> tuple[ArchiveLayout, list[Source]]:
    try:
        pickled = pickle_state(
            _compact(value) if isinstance(value, torch.Tensor) else value, drop=False
        )
    except Unsaveable as problem:
        problem.args = (str(problem).replace(keypaths.TOP_LEVEL, name, 1),)
        raise unsaveable_error(problem, shown) from None
    collector, small = pickled.collector, {"data.pkl": pickled.data, **_HOUSEKEEPING}
    names = [*small, *(f"data/{key}" for key in range(len(collector.storages)))]
    layout = ArchiveLayout(names, [*map(len, small.values()), *collector.sizes])
    pairs = zip(collector.storages, collector.devices, strict=True)
    return layout, [*small.values(), *((storage, device, 0) for storage, device in pairs)]


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """The local values on a storage of just their size, without a copy: shards are often views."""
    local = private.local_tensor(tensor).detach()
    if (
        type(local) is not torch.Tensor
        or local.layout != torch.strided
        or not local.is_contiguous()
    ):
        return local
    storage, item_bytes = local.untyped_storage(), local.element_size()
    start = int(local.storage_offset()) * item_bytes
    stop = start + local.numel() * item_bytes
    if not local.numel():
        return local.new_empty(local.shape)
    if (
        stop - start == storage.nbytes()
        or stop > storage.nbytes()
        or local.is_conj()
        or local.is_neg()
    ):
        return local
    return local.new_empty(0).set_(storage[start:stop], 0, local.shape, local.stride())


class _ItemsFramer:
    def __init__(self, layouts: Sequence[tuple[int, ArchiveLayout]]) -> None:
        self._starts = [start for start, _ in layouts]
        self._items = [(start, layout.nbytes, layout.framer()) for start, layout in layouts]

    def prepare(self, start: int, chunk: memoryview) -> list[Any]:
        return [framer.prepare(at, part) for framer, at, part in self._parts(start, chunk)]

    def seal(self, start: int, chunk: memoryview, prepared: list[Any]) -> None:
        for (framer, at, part), each in zip(self._parts(start, chunk), prepared, strict=True):
            framer.seal(at, part, each)

    def _parts(self, start: int, chunk: memoryview) -> Iterator[tuple[Any, int, memoryview]]:
        first, last = (
            max(bisect_right(self._starts, start) - 1, 0),
            bisect_right(self._starts, start + len(chunk)),
        )
        for offset, nbytes, framer in self._items[first:last]:
            if part := chunk[max(offset - start, 0) : max(offset + nbytes - start, 0)]:
                yield framer, max(start - offset, 0), part
