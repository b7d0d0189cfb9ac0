"""The ranks that write into one checkpoint folder, and when they are all done.

Scripts make such a save on all ranks, on rank 0 alone, or with another path on each. A lockstep
would fail on the second, so rank 0 announces each save, and the others join it. A rank that is
absent, or has ended in good order, is not waited for.
"""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from suresave import phrasing
from suresave.distributed import coordinator, internals
from suresave.distributed.coordinator import Call, Coordinator, naming_a_lost_store
from suresave.distributed.job_store import poll
from suresave.errors import Cause, CheckpointError

_CLOSED = 1 << 30  # added to the count of those who joined, so that a later one sees it is late
_UNENROLLED_PATIENCE_SECONDS = 10  # for a rank that does not seem to run with suresave
_NEW_WRITER_PATIENCE_SECONDS = 60  # for one that need not write, and never has
_FOLLOWER_PATIENCE_SECONDS = 300  # they would wait for rank 0 in their next collective anyway
_MOST_SAVES_BEHIND = 4
_SETTLE_SECONDS = 600
_LAST_WRITERS_SECONDS = 3
_TOPIC = "save"


class JoinableSaves:
    """This rank's part in one save after another. Without an argument, it saves on its own."""

    def __init__(self, ranks: Coordinator | None = None) -> None:
        self._channel = (ranks or Coordinator()).open("saves")
        self.size = self._channel.size
        self.is_leader = self._channel.rank == 0
        self.is_member = True  # in the save that it has last tried to join
        self._call = Call(self._channel, "0", _TOPIC)
        self._seen = 0  # the number of the latest save that this rank has answered
        self._matched = 0  # and of the latest that had this rank's path
        self._has_finished = False
        self._excused: set[int] = set()

    def join(self, path: str, create_staging: Callable[[], str | None]) -> str | None:
        """The staging folder that all write to. With None, this rank writes to `path` itself."""
        if self.size == 1:
            return create_staging()
        self._has_finished, self.is_member = False, self.is_leader
        with naming_a_lost_store(_TOPIC):
            if not self.is_leader:
                return self._follow(path)
            self._announce(path)  # first, as the others must sit out a pause on a full disk
        try:
            staging = create_staging()
        except BaseException as error:
            self.fail(error)
            raise
        with naming_a_lost_store(_TOPIC):
            self._call.send("staging", staging)
        return staging

    def wait_for_the_late(self, *, all_write: bool) -> None:
        """After this, `finish` depends on no rank that has yet to make the call."""
        if self.size > 1 and self.is_leader:
            with naming_a_lost_store(_TOPIC):
                self._wait_for_the_late(all_write)

    def finish(self, *, all_write: bool) -> list[int]:
        """On rank 0, returns when all participants have written, with the ranks that are none.

        Raises if one has failed, or if one that must write has not come.
        """
        if self.size == 1:
            return []
        store = self._call.store
        with naming_a_lost_store(_TOPIC):
            self._note_finished()
            if not self.is_leader:
                return []
            self._wait_for_the_late(all_write)
            joined = self._close()
            store.add("unsettled", joined)
            self._await(lambda: store.count("finished") >= joined)
            return sorted(set(range(1, self.size)) - self._call.contributors("participants"))

    def fail(self, error: BaseException) -> bool:
        """Tell the others. True if none of them is still writing."""
        if self.size == 1:
            return True
        call = self._call
        with suppress(RuntimeError):
            if not call.store.has("failure"):
                call.send("failure", coordinator.for_other_ranks(error, [call.rank]))
            self._note_finished()
            joined = self._close()
            return poll(lambda: call.store.count("finished") >= joined, _LAST_WRITERS_SECONDS)
        return False

    def commit(self, by_leader: Callable[[], None], by_others: Callable[[], None]) -> None:
        """First rank 0, then the others, whose disk may be another. Returns when all are done."""
        if self.size == 1:
            return by_leader()
        store = self._call.store
        if self.is_leader:
            by_leader()
            self._call.send("committed", None)
        else:
            with naming_a_lost_store(_TOPIC):
                self._await(lambda: store.has("committed"))
            try:
                by_others()
            except BaseException:
                store.add("unsettled", -1)  # rank 0 has committed, and must not wait for this one
                raise
        with suppress(RuntimeError):  # rank 0 may host the store, and end once all have settled
            store.add("unsettled", -1)
            poll(lambda: store.count("unsettled") <= 0, _SETTLE_SECONDS)
        return None

    def _announce(self, path: str) -> None:
        self._seen += 1
        call = self._call = Call(self._channel, str(self._seen), _TOPIC)
        call.store.add("joined")
        call.send("path", path)
        call.ask_for_absences(self._channel.progress(all_groups=True))
        self._channel.store.add("announced")

    def _follow(self, path: str) -> str | None:
        poll(lambda: self._answer_a_save(path), _FOLLOWER_PATIENCE_SECONDS)
        return self._staging() if self.is_member else None

    def _answer_a_save(self, path: str) -> bool:
        """False while rank 0 has yet to announce the one that this call belongs to."""
        channel = self._channel
        latest = channel.store.count("announced")
        # This rank may be a few saves behind. Those before them were rank 0's alone.
        recent = range(latest, max(self._matched, latest - _MOST_SAVES_BEHIND), -1)
        same = next((save for save in recent if channel.receive(f"{save}/path") == path), None)
        if same is None and latest <= self._seen:
            return False
        number = same or latest
        call = self._call = Call(channel, str(number), _TOPIC)
        if same and not self._matched:
            channel.contribute("writers")
        is_new, self._seen = number > self._seen, max(number, self._seen)
        self._matched = same or self._matched
        if is_new and self._enter():
            self.is_member = same is not None
            if not self.is_member:
                call.store.add("finished")
                call.store.add("unsettled", -1)
            return True
        if same and self._staging():  # its files go into the folder once that is in place
            self._await(lambda: call.store.has("committed"))
        return same is not None

    def _staging(self) -> str | None:
        self._await(lambda: self._call.store.has("staging"))
        staging: str | None = self._call.receive("staging")
        return staging

    def _enter(self) -> bool:
        store = self._call.store
        has_entered = store.count("joined") < _CLOSED and store.add("joined") < _CLOSED
        if has_entered:
            self._call.contribute("participants")
        return has_entered

    def _close(self) -> int:
        """No rank can join from now on. Returns how many have."""
        return self._call.store.add("joined", _CLOSED) % _CLOSED

    def _note_finished(self) -> None:
        if not self._has_finished:
            self._has_finished = True
            self._call.store.add("finished")

    def _wait_for_the_late(self, all_write: bool) -> None:
        began, late = time.monotonic(), set(range(1, self.size))

        def none_is_late() -> bool:
            if self._call.store.count("joined") >= self.size:  # also once a failure has closed it
                return True
            waited = time.monotonic() - began
            late.intersection_update(self._may_come(late, waited, all_write))
            self._call.remind(waited, lambda: late)
            return not late

        self._await(none_is_late)

    def _may_come(self, late: set[int], waited: float, all_write: bool) -> set[int]:
        call, channel = self._call, self._channel
        has_failed = channel.contributions("left")  # first: a rank may answer and then leave
        late = late - call.contributors("participants") - call.contributors("absent")
        if failed := [rank for rank in late if has_failed.get(rank)]:
            raise _never_came("unclassified", min(failed), "it has ended with an error")
        late -= has_failed.keys()
        enrolled = channel.contributors("enrolled")
        needed = late & (enrolled if all_write else channel.contributors("writers"))
        if needed and waited > coordinator.patience_seconds():
            why = f"rank 0 has waited {phrasing.duration(waited)}"
            raise _never_came("rank-hang", min(needed), why)
        if waited > _UNENROLLED_PATIENCE_SECONDS:
            self._excused |= late - needed - enrolled
        if waited > _NEW_WRITER_PATIENCE_SECONDS:
            self._excused |= (late - needed) & enrolled
        return needed | (late - self._excused)

    def _await(self, is_over: Callable[[], bool]) -> None:
        def is_over_or_failed() -> bool:
            over = is_over()  # first, as a rank that fails also counts as finished
            if self._call.store.has("failure"):
                raise self._call.receive("failure")
            return over

        if not poll(is_over_or_failed, coordinator.LONGEST_WRITE_SECONDS):
            raise CheckpointError("rank-hang", "Another rank never finished its part of the save.")


_enrolled: "weakref.WeakKeyDictionary[Coordinator, JoinableSaves]" = weakref.WeakKeyDictionary()


def enrol() -> JoinableSaves:
    """Call it early on each rank, so that it can report its absence from a save."""
    if coordinator.world_size() == 1 or not internals.has_real_store():
        return JoinableSaves()
    ranks = coordinator.current()
    if ranks not in _enrolled:
        _enrolled[ranks] = JoinableSaves(ranks)
    return _enrolled[ranks]


def _never_came(cause: Cause, rank: int, why: str) -> CheckpointError:
    return CheckpointError(
        cause,
        f"Cannot save the checkpoint: rank {rank} did not make the call, and {why}.\n"
        "The folder would lack its files, so the previous checkpoint stays the newest.",
    )
