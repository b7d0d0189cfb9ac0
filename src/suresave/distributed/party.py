"""Earlier names, for callers that have yet to move to `joinable_save`."""

from suresave.distributed.joinable_save import JoinableSaves as Party
from suresave.distributed.joinable_save import enrol as current_party

__all__ = ["Party", "current_party"]
