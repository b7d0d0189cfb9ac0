"""Earlier names, for callers that have yet to move to `lockstep`."""

from suresave.distributed.coordinator import ranks_named
from suresave.distributed.lockstep import Barrier as Meeting
from suresave.distributed.lockstep import Lockstep, outcome_of

__all__ = ["Meeting", "Team", "outcome_of", "ranks_named"]


class Team(Lockstep):
    meeting = Lockstep.barrier
