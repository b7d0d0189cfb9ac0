"""Which rank writes what of a sharded state.

DCP's planners say what the items are, and how to cut them for another number of ranks. Who writes
an item follows from the placements alone, so no rank waits for another before its snapshot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from suresave.distributed import dcp_items, dcp_writer
from suresave.errors import CheckpointError


@dataclass(frozen=True)
class Written:
    """What one rank tells the rank that commits."""

    plan: SavePlan
    places: dict[str, dcp_items.Place]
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
        own = {name: v for name, v in self.items.items() if _is_written_by(v, rank, name)}
        self.prepared, places = dcp_items.lay_out(own.items(), shown)
        self._places = dict(zip(own, places, strict=True))

    def written(self) -> Written:
        """Reads no tensor's values, so it can wait until the training has gone on."""
        plan = self._planner.create_local_plan()
        plan = replace(plan, items=[item for item in plan.items if item.index.fqn in self._places])
        if not self._planner.is_coordinator:
            plan = replace(plan, planner_data={})
        return Written(plan, self._places, self.prepared.plan.nbytes)


def joined(ranks: Sequence[Written]) -> tuple[Metadata, list[list[WriteResult]]]:
    """What a storage writer finishes with."""
    try:
        plans, metadata = DefaultSavePlanner().create_global_plan([each.plan for each in ranks])
    except ValueError as error:
        raise CheckpointError(
            "key-mismatch", f"The ranks' shards do not fit together: {error}"
        ) from error
    return metadata, [
        [
            dcp_writer.result(item, dcp_writer.file_name(rank), *each.places[item.index.fqn])
            for item in plan.items
        ]
        for rank, (plan, each) in enumerate(zip(plans, ranks, strict=True))
    ]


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
