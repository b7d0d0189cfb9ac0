"""Calls that all ranks make in the same order, each with one outcome for all."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from suresave import phrasing
from suresave.distributed import coordinator, internals
from suresave.distributed.coordinator import (
    LONGEST_WRITE_SECONDS,
    Call,
    Coordinator,
    for_other_ranks,
    naming_a_lost_store,
    ranks_named,
)
from suresave.distributed.job_store import JobStore, poll
from suresave.errors import CheckpointError

Value = TypeVar("Value")

_ABSENCE_CHECK_SECONDS = 2.0
_LINGER_SECONDS = 30
_KEPT_ROUNDS = 1000

_distributed: Any = torch.distributed


def outcome_of(action: Callable[[], Value]) -> Value | CheckpointError:
    try:
        return action()
    except CheckpointError as error:
        return error


class Lockstep:
    """Through the store, so a background thread may wait in it, and a missing rank is named."""

    def __init__(self, ranks: Coordinator | None = None, kind: str = "lockstep") -> None:
        """Without an argument, this rank is on its own."""
        ranks = ranks or Coordinator()
        self.rank = ranks.rank
        self.size = ranks.size
        self.channel = ranks.open(kind, _ABSENCE_CHECK_SECONDS, outlives_group=True)
        self.patience_seconds = coordinator.patience_seconds()
        self.given_up_at = math.inf
        self.stale: list[Callable[[], None]] = []  # deletions of earlier barriers' keys
        self._hosted = ranks.hosted  # the last save may come after destroy_process_group
        self._topics: Counter[str] = Counter()
        self._reserved_until = 0

    def agree(self, proposal: int) -> int:
        """Once a step: the same answer on all ranks, at once. A higher one wins now or soon."""
        if self.size == 1:
            return proposal
        # Whoever reaches a round first decides it, and the same operation tells all the others.
        now = self.channel.round = self.channel.round + 1
        self._topics.clear()
        decided = self._propose(now, proposal)
        if decided < proposal and self._reserved_until <= now:
            ahead = itertools.count(now + 1)
            self._reserved_until = next(r for r in ahead if self._propose(r, proposal) >= proposal)
        if self.rank == 0 and now > _KEPT_ROUNDS:
            self.channel.store.delete(f"round/{now - _KEPT_ROUNDS}")
        return decided

    def _propose(self, round_number: int, proposal: int) -> int:
        return int(self.channel.store.put_if_absent(f"round/{round_number}", str(proposal)))

    def barrier(self, topic: str) -> "Barrier":
        if self.size == 1:
            return Barrier(self, topic, topic)
        # Named so that a call which only some ranks make leaves the later ones in step.
        self._topics[topic] += 1
        return Barrier(self, f"{self.channel.round}/{topic}/{self._topics[topic]}", topic)

    def all_decide(
        self, topic: str, own: Callable[[], Any], decide: Callable[[list[Any]], Value]
    ) -> Value:
        """Run `own` on every rank, and then `decide` on rank 0 with their results."""
        barrier = self.barrier(topic)
        barrier.bring("arrival", outcome_of(own))
        return barrier.conclude(lambda: decide(barrier.gather("arrival")))

    def is_first(self, topic: str) -> bool:
        """True on one of the ranks that ask."""
        with suppress(RuntimeError):  # the store's host is gone
            return self.size == 1 or self.channel.store.claim(topic)
        return False

    def give_up(self, after_seconds: float) -> None:
        """Make every wait for other ranks fail soon. They may be gone."""
        self.given_up_at = time.monotonic() + after_seconds

    def leave(self, *, linger: bool) -> None:
        if self.size > 1:
            # Rank 0 may host the store, from which the others still have to read the outcome.
            until = self.size if linger and self.rank == 0 else 0
            self.channel.leave(linger_seconds=_LINGER_SECONDS, until=until)


class Barrier(Call):
    """All ranks arrive, each may bring more later, and rank 0 tells them the outcome.

    A `CheckpointError` that a rank brings in place of a value is raised on all of them.
    """

    def __init__(self, lockstep: Lockstep, name: str, topic: str) -> None:
        super().__init__(lockstep.channel, name, topic)
        self._lockstep = lockstep
        self._began = time.monotonic()
        # Another thread may use another group, which must not make a late rank look absent.
        self._progress = self.channel.progress(all_groups=False) if self.size > 1 else {}
        self._alone: dict[str, Any] = {}  # what a single process has brought
        self._deletions: list[Callable[[], None]] = []
        self._all_arrived = False
        self._next_check = self._began + _ABSENCE_CHECK_SECONDS

    def bring(self, phase: str, value: object) -> None:
        """Does not block. The first phase is "arrival", and comes from the caller's thread."""
        if self.size == 1:
            self._alone[phase] = value
            return
        self._deletions.append(partial(self.store.delete_list, phase))
        with naming_a_lost_store(self.topic):
            self.contribute(phase, value)

    def gather(self, phase: str) -> list[Any]:
        """What each rank brought. Only for rank 0."""
        if self.size == 1:
            brought = {0: self._alone[phase]}
        else:
            with naming_a_lost_store(self.topic):
                self._wait(phase, lambda: self.store.count(phase) >= self.size)
                brought = self.contributions(phase)
        values = [brought[rank] for rank in range(self.size)]
        failed = [rank for rank, value in enumerate(values) if isinstance(value, CheckpointError)]
        if failed:
            raise values[0] if self.size == 1 else for_other_ranks(values[failed[0]], failed)
        return values

    def announce(self, value: object) -> None:
        """Only for rank 0, once it has arrived. Does not block."""
        if self.size > 1:
            self._publish("announcement", value)

    def hear(self) -> Any:
        """Only for the others: wait for what rank 0 announces."""
        return self._await("announcement")

    def conclude(self, decide: Callable[[], Value]) -> Value:
        """Run `decide` on rank 0, and return or raise its outcome on every rank."""
        if self.size == 1:
            return decide()
        if self.rank == 0:
            self._publish("outcome", outcome := outcome_of(decide))
            self._delete_earlier_keys()
        else:
            outcome = self._await("outcome")
        if isinstance(outcome, CheckpointError):
            raise outcome
        return outcome

    def _publish(self, key: str, value: object) -> None:
        with naming_a_lost_store(self.topic):
            self._deletions += [partial(self.store.delete, each) for each in self.send(key, value)]

    def _await(self, key: str) -> Any:
        with naming_a_lost_store(self.topic):
            self._wait("arrival", lambda: self.store.has(key))
            return self.receive(key)

    def _delete_earlier_keys(self) -> None:
        """Whoever has arrived here has read the outcomes before."""
        lockstep = self._lockstep
        with naming_a_lost_store(self.topic):
            if self.store.count("arrival") >= self.size:
                stale, lockstep.stale = lockstep.stale, []
                for delete in stale:
                    delete()
        lockstep.stale += self._deletions

    def _wait(self, phase: str, is_over: Callable[[], bool]) -> None:
        def is_over_or_hopeless() -> bool:
            if is_over():
                return True
            now = time.monotonic()
            if now >= self._lockstep.given_up_at:
                raise self._missing(phase, "this rank is ending")
            if now >= self._next_check:
                self._next_check = now + _ABSENCE_CHECK_SECONDS
                self._check_for_absences(phase, now - self._began)
            return False

        poll(is_over_or_hopeless)

    def _check_for_absences(self, phase: str, waited: float) -> None:
        if not self._all_arrived:
            # Read first: a rank that leaves after all have arrived is not missing.
            gone_on = self.store.has("absent") or self.channel.store.has("left")
            self._all_arrived = self.store.count("arrival") >= self.size
        if not self._all_arrived and gone_on:
            raise self._missing(phase, "the job went on without it")
        limit = LONGEST_WRITE_SECONDS if self._all_arrived else self._lockstep.patience_seconds
        if waited > limit:
            raise self._missing(phase, f"it has waited {phrasing.duration(waited)}")
        if not self._all_arrived:
            self.ask_for_absences(self._progress)
            self.remind(waited, self._late_if_lowest)

    def _late_if_lowest(self) -> set[int]:
        """Only one of the ranks that wait names the others."""
        present = self.contributors("arrival")
        return set(range(self.size)) - present if self.rank == min(present) else set()

    def _missing(self, phase: str, why: str) -> CheckpointError:
        present = self.contributors(phase if self._all_arrived else "arrival")
        missing = ranks_named([rank for rank in range(self.size) if rank not in present] or [0])
        did_not = "finish" if self._all_arrived else "make the call"
        return CheckpointError(
            "rank-hang",
            f"Cannot {self.topic}: {missing} did not {did_not}, and {why}.\n"
            "Every rank must make the same calls to the Checkpointer, in the same order.",
        )


class CollectiveLockstep:
    """For a framework whose save has barriers of its own, as DeepSpeed's has. A rank that left
    such a save alone would have its next collective answer the others' barrier.

    It uses collectives, as the coordinator cannot serve here. Under MPI there is no store, and
    across nodes the coordinator waits for rank 0, which may be running without suresave.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._failure: Exception | None = None
        self._rank: int = _distributed.get_rank()
        self._size: int = _distributed.get_world_size()
        # A rank without suresave would come to no collective of ours.
        self.are_all_protected = True
        self._store = None
        if self._size > 1 and internals.has_real_store():
            self._store = JobStore(internals.default_store(), "suresave/collectives/")
            if self._store.claim(f"protected/{self._rank}"):
                self._store.add("protected")

    def count_protected(self) -> None:
        """Needs a barrier since each rank made this object, and then gives all the same answer."""
        if self._store is not None:
            self.are_all_protected = self._store.count("protected") >= self._size
        if self._failure is not None and not self.are_all_protected:
            raise self._failure

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """What fails inside is raised by the next `together`."""
        try:
            yield
        except Exception as error:
            if not self.are_all_protected:
                raise
            self._failure = self._failure or error

    @contextmanager
    def together(self) -> Iterator[None]:
        """No rank goes on until all have done what is inside. One's failure is raised on all."""
        with self.deferring():
            yield
        self._barrier()

    def _barrier(self) -> None:
        if not self.are_all_protected:
            return
        own = self._rank if self.has_failed else self._size
        (first_failed,) = self._reduce((own,), _distributed.ReduceOp.MIN)
        if first_failed < self._size:
            news: list[Any] = [self._failure and for_other_ranks(self._failure, [self._rank])]
            _distributed.broadcast_object_list(news, first_failed, device=self._device)
            raise self._failure or news[0]

    def highest(self, *numbers: int) -> list[int]:
        return self._reduce(numbers, _distributed.ReduceOp.MAX)

    def total(self, *numbers: int) -> list[int]:
        return self._reduce(numbers, _distributed.ReduceOp.SUM)

    def _reduce(self, numbers: tuple[int, ...], operation: Any) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        _distributed.all_reduce(tensor, operation)
        return tensor.tolist()
