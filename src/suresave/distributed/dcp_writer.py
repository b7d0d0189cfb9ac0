"""The storage back end for DCP: each rank's shards in one file, which stock `dcp.load` reads.

As in DCP's own files, each item is a small torch archive. DCP's planners say what the items are,
and how to cut them for another number of ranks. Which rank writes what follows from the
placements alone, so no rank waits for another before it takes its snapshot.
"""

import pickle
import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.tensor import DTensor

from suresave.distributed.internals import shard_location
from suresave.errors import CheckpointError
from suresave.formats import keypaths
from suresave.formats.archive_writer import TORCH_ALIGNMENT, ArchiveLayout
from suresave.tensors import private
from suresave.tensors.payload import Source, TensorPayload
from suresave.tensors.pickling import pickle_state
from suresave.tensors.planning import Plan, Prepared, unsaveable_error
from suresave.tensors.tracing import Unsaveable

METADATA_FILE = ".metadata"
_HOUSEKEEPING = {"byteorder": memoryview(sys.byteorder.encode()), "version": memoryview(b"3\n")}


def file_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


@dataclass(frozen=True)
class Written:
    """What one rank tells the rank that commits."""

    plan: SavePlan
    places: dict[str, tuple[int, int]]  # each item's offset and size
    nbytes: int


class RankShards:
    """This rank's part of a state. Making it does no I/O, and asks no other rank."""

    def __init__(self, state: dict[str, Any], rank: int, shown: str) -> None:
        self._planner = DefaultSavePlanner()
        try:
            self._planner.set_up_planner(state, is_coordinator=rank == 0)
        except ValueError as error:
            raise CheckpointError("key-mismatch", f"Cannot save {shown}: {error}.") from error
        self.items: dict[str, Any] = self._planner.state_dict
        self._places: dict[str, tuple[int, int]] = {}
        layouts, sources, offsets, sizes = [], list[Source](), list[int](), list[int]()
        position = 0
        for name, value in self.items.items():
            if _is_written_by(value, rank, name):
                layout, parts = _item(name, value, shown)
                gap = -layout.nbytes % TORCH_ALIGNMENT  # no number may straddle two chunks
                sources += [*parts, memoryview(bytes(gap))]
                offsets += [position + at for at in (*layout.data_offsets, layout.nbytes)]
                sizes += [*layout.sizes, gap]
                layouts.append((position, layout))
                self._places[name] = position, layout.nbytes
                position += layout.nbytes + gap
        self.prepared = Prepared(
            Plan(position, [], []),
            TensorPayload(position, sources, offsets, sizes, lambda: _ItemsFramer(layouts)),
        )

    def written(self) -> Written:
        """Reads no tensor's values, so it can wait until the training has gone on."""
        plan = self._planner.create_local_plan()
        plan = replace(plan, items=[item for item in plan.items if item.index.fqn in self._places])
        if not self._planner.is_coordinator:
            plan = replace(plan, planner_data={})
        return Written(plan, self._places, self.prepared.plan.nbytes)


def metadata_of(ranks: Sequence[Written]) -> bytes:
    try:
        plans, metadata = DefaultSavePlanner().create_global_plan([each.plan for each in ranks])
    except ValueError as error:
        raise CheckpointError(
            "key-mismatch", f"The ranks' shards do not fit together: {error}"
        ) from error
    metadata.storage_data = {
        item.index: shard_location(file_name(rank), *ranks[rank].places[item.index.fqn])
        for rank, plan in enumerate(plans)
        for item in plan.items
    }
    return pickle.dumps(metadata)


def _is_written_by(value: object, rank: int, name: str) -> bool:
    if not isinstance(value, DTensor):
        return rank == 0
    if any(placement.is_partial() for placement in value.placements):
        raise CheckpointError(
            "hollow-tensor", f"{name} holds only partial sums on each rank. Redistribute it first."
        )
    coordinate = value.device_mesh.get_coordinate()
    return coordinate is not None and not any(
        place and placement.is_replicate()
        for place, placement in zip(coordinate, value.placements, strict=True)
    )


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
            bisect_right(self._starts, start) - 1,
            bisect_right(self._starts, start + len(chunk)),
        )
        for offset, nbytes, framer in self._items[first:last]:
            if part := chunk[max(offset - start, 0) : max(offset + nbytes - start, 0)]:
                yield framer, max(start - offset, 0), part
