"""An earlier place, for callers that have yet to import from the package itself."""

from suresave.distributed.guard import turn_on

__all__ = ["turn_on"]
