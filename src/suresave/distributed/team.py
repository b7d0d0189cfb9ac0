"""What ranks need to agree on. A single process is a team of one, and needs no store."""

from collections.abc import Callable
from typing import Any, TypeVar

from suresave import phrasing
from suresave.errors import CheckpointError

Value = TypeVar("Value")


class Meeting:
    """All ranks arrive, each may report later, and rank 0 tells them the conclusion.

    A `CheckpointError` that a rank brings in place of a value is raised on all of them.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._brought: dict[str, Any] = {}

    def bring(self, phase: str, value: object) -> None:
        """Does not block. The first phase is "arrival", and comes from the caller's thread."""
        self._brought[phase] = value

    def announce(self, value: object) -> None:
        """Only for rank 0, once it has arrived. Does not block."""
        self._brought["announcement"] = value

    def hear(self) -> Any:
        """Wait for what rank 0 announces."""
        return self._brought["announcement"]

    def gather(self, phase: str) -> list[Any]:
        """What each rank brought. Only for rank 0."""
        if isinstance(value := self._brought[phase], CheckpointError):
            raise value
        return [value]

    def conclude(self, decide: Callable[[], Value]) -> Value:
        """Run `decide` on rank 0, and return or raise its outcome on every rank."""
        return decide()


class Team:
    rank = 0
    size = 1

    def agree(self, proposal: int) -> int:
        """Once a step: the same answer on all ranks, at once. A higher one wins now or soon."""
        return proposal

    def meeting(self, topic: str) -> Meeting:
        return Meeting(topic)

    def all_decide(
        self, topic: str, own: Callable[[], Any], decide: Callable[[list[Any]], Value]
    ) -> Value:
        """Run `own` on every rank, and then `decide` on rank 0 with their results."""
        meeting = self.meeting(topic)
        meeting.bring("arrival", outcome_of(own))
        return meeting.conclude(lambda: decide(meeting.gather("arrival")))

    def is_first(self, topic: str) -> bool:
        """True on one of the ranks that ask."""
        return True

    def give_up(self, after_seconds: float) -> None:
        """Make every wait for other ranks fail soon. They may be gone."""

    def leave(self, *, linger: bool) -> None:
        pass


def outcome_of(action: Callable[[], Value]) -> Value | CheckpointError:
    try:
        return action()
    except CheckpointError as error:
        return error


def ranks_named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {phrasing.listing(list(map(str, ranks)), 8)}"
