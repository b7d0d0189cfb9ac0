"""An earlier name, for callers that have yet to move to `lockstep`."""

from suresave.distributed import coordinator
from suresave.distributed.team import Team


def current_team() -> Team:
    return Team(coordinator.current())
