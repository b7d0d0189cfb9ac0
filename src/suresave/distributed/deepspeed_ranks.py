"""Earlier names, for callers that have yet to move to `lockstep`."""

from suresave.distributed.lockstep import CollectiveLockstep


class Ranks(CollectiveLockstep):
    call_the_roll = CollectiveLockstep.count_protected
