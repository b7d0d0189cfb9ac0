"""The ranks that write into one checkpoint folder, and when they are all done.

Scripts make such a save on all ranks, on rank 0 alone, or with another path on each. A collective
would hang on the second, so rank 0 announces each save in the store, and the others join it. A rank
that is merely late is waited for. One that has gone on to a later collective, or has ended in good
order, is not coming: a thread says so for it.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from suresave import events, phrasing
from suresave.distributed import internals
from suresave.distributed.guard import exits
from suresave.distributed.team import ranks_named
from suresave.errors import Cause, CheckpointError
from suresave.storage import faults
from suresave.tensors.private import SHARE_OF_GROUP_TIMEOUT, process_group_timeout_seconds

_CLOSED = 1 << 30  # added to the count of those who joined, so that a later one sees it is late
_ROLL_CALL_SECONDS, _SECONDS_A_RANK = 0.1, 0.001  # at most 1,000 questions a second in all
_STRANGER_PATIENCE_SECONDS = 10  # for a rank that does not seem to run with suresave
_NEWCOMER_PATIENCE_SECONDS = 60  # for one that need not write, and never has
_REMINDER_SECONDS = 30
_FOLLOWER_PATIENCE_SECONDS = 300  # they would wait for rank 0 in their next collective anyway
_MOST_SAVES_BEHIND = 4
_LONGEST_WRITE_SECONDS = 4 * 3600
_LAST_WORD_SECONDS = 600
_LAST_WRITERS_SECONDS = 3


class Party:
    """A process on its own."""

    is_leader = True
    is_member = True  # of the save that it has last tried to join
    size = 1

    def join(self, path: str, create_staging: Callable[[], str | None]) -> str | None:
        """The staging folder that all write to. With None, this rank writes to `path` itself."""
        return create_staging()

    def finish(self, *, all_write: bool) -> list[int]:
        """On rank 0, returns when all who take part have written, with those who take none.

        Raises if one has failed, or if one that must write has not come.
        """
        return []

    def fail(self, error: BaseException) -> bool:
        """Tell the others. True if none of them is still writing."""
        return True

    def commit(self, by_leader: Callable[[], None], by_others: Callable[[], None]) -> None:
        """First rank 0, then the others, whose disk may be another. Returns when all are done."""
        by_leader()


class _StoreParty(Party):
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = store
        self._rank = rank
        self.is_leader = rank == 0
        self.size = size
        self._save = 0  # the number of the save that this rank is in
        self._seen = 0  # of the latest that it has answered
        self._matched = 0  # and of the latest that had this rank's path
        self._has_finished = False
        self._excused: set[int] = set()
        self._pid = os.getpid()
        self._left = threading.Event()
        self._has_store = True
        self._hosts_the_store = internals.hosts_the_store()
        self._answering = threading.Thread(target=self._answer, name="suresave-party", daemon=True)
        if not self.is_leader:
            store.set(f"enrolled/{rank}", "")
            store.add("answering", 1)
            self._answering.start()

    def join(self, path: str, create_staging: Callable[[], str | None]) -> str | None:
        self._has_finished, self.is_member = False, self.is_leader
        if not self.is_leader:
            with _naming_a_lost_store():
                return self._follow(path)
        with _naming_a_lost_store():  # first, as the others must sit out a pause on a full disk
            self._save += 1
            self._count("joined", 1)
            self._store.set(self._key("path"), json.dumps(path))
            self._store.set(self._key("collectives"), json.dumps(internals.collectives_begun()))
            self._store.add("saves", 1)
        try:
            staging = create_staging()
        except BaseException as error:
            self.fail(error)
            raise
        with _naming_a_lost_store():
            self._store.set(self._key("staging"), json.dumps(staging))
        return staging

    def finish(self, *, all_write: bool) -> list[int]:
        with _naming_a_lost_store():
            self._note_finished()
            if not self.is_leader:
                return []
            self._wait_for_the_late(all_write)
            joined = self._count("joined", _CLOSED) % _CLOSED
            self._count("members", joined)
            self._await(lambda: self._count("finished") >= joined)
            others = range(1, self.size if joined < self.size else 0)
            return [rank for rank in others if not self._has(self._key(f"joined/{rank}"))]

    def fail(self, error: BaseException) -> bool:
        if isinstance(error, CheckpointError):
            cause, words = error.cause, str(error)
        else:
            cause = faults.cause_of(error) if isinstance(error, OSError) else "unclassified"
            words = repr(error)
        with suppress(RuntimeError):
            if not self._has(self._key("failure")):
                self._store.set(self._key("failure"), json.dumps([self._rank, cause, words]))
            self._note_finished()
            joined = self._count("joined", _CLOSED) % _CLOSED
            return _poll(lambda: self._count("finished") >= joined, _LAST_WRITERS_SECONDS)
        return False

    def leave(self, *, has_failed: bool) -> None:
        if os.getpid() != self._pid or self._left.is_set():
            return
        self._left.set()
        with suppress(RuntimeError):
            if self._hosts_the_store:  # torch prints a stack trace for each question to a dead one
                self._store.add("saves", _CLOSED)
                _poll(lambda: not self._store.add("answering", 0), _LAST_WRITERS_SECONDS)
            elif not self.is_leader:
                # A thread that returns from torch into a finalizing Python aborts the process.
                self._answering.join(_LAST_WRITERS_SECONDS)
                if self._has_store:
                    self._store.set(f"{'failed' if has_failed else 'left'}/{self._rank}", "")

    def commit(self, by_leader: Callable[[], None], by_others: Callable[[], None]) -> None:
        if self.is_leader:
            by_leader()
            self._count("committed", 1)
        else:
            with _naming_a_lost_store():
                self._await(lambda: self._count("committed") > 0)
            try:
                by_others()
            except BaseException:
                self._count("settled", 1)  # rank 0 has committed, and must not wait for this one
                raise
        with suppress(RuntimeError):  # rank 0 may host the store, and end once all have settled
            self._count("settled", 1)
            members = self._count("members")
            _poll(lambda: self._count("settled") >= members, _LAST_WORD_SECONDS)

    def _follow(self, path: str) -> str | None:
        answer: list[str | None] = []

        def is_answered() -> bool:
            latest = int(self._store.add("saves", 0)) % _CLOSED
            # This rank may be a few saves behind. Those before them were rank 0's alone.
            recent = range(latest, max(self._matched, latest - _MOST_SAVES_BEHIND), -1)
            same = next((save for save in recent if self._path_of(save) == path), None)
            if same is None and latest <= self._seen:
                return False
            self._save = same or latest
            is_new, self._seen = self._save > self._seen, max(self._save, self._seen)
            self._matched = same or self._matched
            if same:
                self._store.set(f"writer/{self._rank}", "")
            if is_new and self._enter():
                if same:
                    self.is_member = True
                    answer.append(self._staging())
                else:
                    self._count("finished", 1)
                    self._count("settled", 1)
                return True
            if same and self._staging():  # its files go into the folder once that is in place
                self._await(lambda: self._count("committed") > 0)
            return same is not None

        _poll(is_answered, _FOLLOWER_PATIENCE_SECONDS)
        return answer[0] if answer else None

    def _path_of(self, save: int) -> str:
        return str(json.loads(self._store.get(f"{save}/path")))

    def _staging(self) -> str | None:
        self._await(lambda: bool(self._store.check([self._key("staging")])))
        staging: str | None = json.loads(self._store.get(self._key("staging")))
        return staging

    def _enter(self) -> bool:
        has_entered = self._count("joined") < _CLOSED and self._count("joined", 1) < _CLOSED
        if has_entered:
            self._store.set(self._key(f"joined/{self._rank}"), "")
        return has_entered

    def _note_finished(self) -> None:
        if not self._has_finished:
            self._has_finished = True
            self._count("finished", 1)

    def _answer(self) -> None:
        answered = latest = 0
        with suppress(RuntimeError):  # the store's host has been killed
            while not self._left.wait(_ROLL_CALL_SECONDS + self.size * _SECONDS_A_RANK):
                if (latest := int(self._store.add("saves", 0))) >= _CLOSED:
                    break
                if latest > max(answered, self._seen):
                    theirs = json.loads(self._store.get(f"{latest}/collectives"))
                    own = internals.collectives_begun()
                    if any(own[group] > theirs[group] for group in own.keys() & theirs.keys()):
                        self._store.set(f"{latest}/passed/{self._rank}", "")
                        answered = latest
            self._store.add("answering", -1)
            if latest < _CLOSED:
                return
        self._has_store = False

    def _wait_for_the_late(self, all_write: bool) -> None:
        began, late = time.monotonic(), set(range(1, self.size))
        reminders = [_REMINDER_SECONDS]

        def none_is_late() -> bool:
            if self._count("joined") >= self.size:  # also once a failure has closed it
                return True
            waited = time.monotonic() - began
            late.difference_update([r for r in late if not self._may_come(r, waited, all_write)])
            if late and reminders and waited > reminders[0]:
                reminders.clear()
                events.warning(
                    "waiting-for-ranks", f"Still waiting for {ranks_named(sorted(late))} to save."
                )
            return not late

        self._await(none_is_late)

    def _may_come(self, rank: int, waited: float, all_write: bool) -> bool:
        if self._has(self._key(f"joined/{rank}"), self._key(f"passed/{rank}"), f"left/{rank}"):
            return False
        if self._has(f"failed/{rank}"):
            raise _never_came("unclassified", rank, "it has ended with an error")
        is_enrolled = self._has(f"enrolled/{rank}")
        if is_enrolled and (all_write or self._has(f"writer/{rank}")):
            if waited > (process_group_timeout_seconds() or 0) * SHARE_OF_GROUP_TIMEOUT:
                raise _never_came(
                    "rank-hang", rank, f"rank 0 has waited {phrasing.duration(waited)}"
                )
            return True
        if waited > (_NEWCOMER_PATIENCE_SECONDS if is_enrolled else _STRANGER_PATIENCE_SECONDS):
            self._excused.add(rank)
        return rank not in self._excused

    def _has(self, *keys: str) -> bool:
        """Whether any of them is set."""
        return any(self._store.check([key]) for key in keys)

    def _await(self, is_over: Callable[[], bool]) -> None:
        def is_over_or_failed() -> bool:
            over = is_over()  # first, as a rank that fails also counts as finished
            if self._store.check([self._key("failure")]):
                rank, cause, words = json.loads(self._store.get(self._key("failure")))
                raise CheckpointError(cause, f"The save failed on rank {rank}: {words}")
            return over

        if not _poll(is_over_or_failed, _LONGEST_WRITE_SECONDS):
            raise CheckpointError("rank-hang", "Another rank never finished its part of the save.")

    def _count(self, name: str, more: int = 0) -> int:
        return int(self._store.add(self._key(name), more))

    def _key(self, name: str) -> str:
        return f"{self._save}/{name}"


_party: _StoreParty | None = None
_is_listening = False


def current_party() -> Party:
    """Ask for it early on each rank, so that it can answer for a save that it is not in."""
    global _party, _is_listening
    distributed: Any = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return Party()
    if distributed.get_world_size() == 1 or not internals.has_real_store():
        return Party()
    if not _is_listening:
        _is_listening = True
        exits.listen(lambda failure: _leave(failure is not None))
        internals.on_default_group_change(
            lambda _: _leave(isinstance(sys.exc_info()[1], Exception))
        )
    if _party is None:
        store = distributed.PrefixStore(
            f"{internals.attempt_prefix()}folders", internals.own_connection()
        )
        _party = _StoreParty(store, distributed.get_rank(), distributed.get_world_size())
    return _party


def _leave(has_failed: bool) -> None:
    global _party
    party, _party = _party, None
    if party is not None:
        party.leave(has_failed=has_failed)


def _never_came(cause: Cause, rank: int, why: str) -> CheckpointError:
    return CheckpointError(
        cause,
        f"Cannot save the checkpoint: rank {rank} did not make the call, and {why}.\n"
        "The folder would lack its files, so the previous checkpoint stays the newest.",
    )


def _poll(is_over: Callable[[], bool], most_seconds: float) -> bool:
    began = time.monotonic()
    while not is_over():
        waited = time.monotonic() - began
        if waited > most_seconds:
            return False
        time.sleep(min(max(waited / 10, 0.001), 0.5))
    return True


@contextmanager
def _naming_a_lost_store() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except RuntimeError as error:
        message = f"Cannot save: the job's store is gone, so its host has ended ({error})."
        raise CheckpointError("rank-hang", message) from error
