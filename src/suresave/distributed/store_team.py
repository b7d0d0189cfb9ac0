"""Agreement among ranks, through the store and never through the training's collectives."""

import io
import itertools
import pickle
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from suresave import events, phrasing
from suresave.distributed import internals
from suresave.distributed.team import Meeting, Team, Value, outcome_of, ranks_named
from suresave.errors import CheckpointError
from suresave.tensors import private as torch_private

_FIRST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 1.0
_ROLL_CALL_SECONDS = 2.0
_REMINDER_SECONDS = 30
_LONGEST_WRITE_SECONDS = 4 * 3600
_LINGER_SECONDS = 30
_KEPT_ROUNDS = 1000
_PIECE_BYTES = 1 << 20  # torch's store closes the connection at a value over 8 MiB

_team_numbers = itertools.count()


def current_team() -> Team:
    distributed: Any = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return Team()
    if distributed.get_world_size() == 1:
        return Team()
    prefix = f"{internals.attempt_prefix()}checkpointer-{next(_team_numbers)}"
    return StoreTeam(
        distributed.PrefixStore(prefix, internals.default_store()),
        distributed.get_rank(),
        distributed.get_world_size(),
        torch_private.process_group_timeout_seconds() or 600,
    )


class StoreTeam(Team):
    def __init__(self, store: Any, rank: int, size: int, timeout_seconds: float) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.patience_seconds = timeout_seconds * torch_private.SHARE_OF_GROUP_TIMEOUT
        self.given_up_at = float("inf")
        self.round = 0
        self._attended: deque[str] = deque(maxlen=100)
        self.stale_keys: list[str] = []
        self._topics: Counter[str] = Counter()
        self._reserved_until = 0
        self._left = threading.Event()
        threading.Thread(target=self._answer_roll_calls, name="suresave-team", daemon=True).start()

    def agree(self, proposal: int) -> int:
        # Whoever reaches a round first decides it, and the same operation tells all the others.
        self.round += 1
        self._topics.clear()
        decided = self._propose(self.round, proposal)
        if decided < proposal and self._reserved_until <= self.round:
            ahead = itertools.count(self.round + 1)
            self._reserved_until = next(r for r in ahead if self._propose(r, proposal) >= proposal)
        if self.rank == 0 and self.round > _KEPT_ROUNDS:
            self.store.delete_key(f"round/{self.round - _KEPT_ROUNDS}")
        return decided

    def _propose(self, round_number: int, proposal: int) -> int:
        return int(self.store.compare_set(f"round/{round_number}", "", str(proposal)))

    def meeting(self, topic: str) -> Meeting:
        # Named so that a call which only some ranks make leaves the later ones in step.
        self._topics[topic] += 1
        name = f"{self.round}/{topic}/{self._topics[topic]}"
        self._attended.append(name)
        return _StoreMeeting(self, name, topic)

    def is_first(self, topic: str) -> bool:
        try:
            return bool(self.store.add(f"first/{topic}", 1) == 1)
        except RuntimeError:  # the store's host is gone
            return False

    def give_up(self, after_seconds: float) -> None:
        self.given_up_at = time.monotonic() + after_seconds

    def leave(self, *, linger: bool) -> None:
        self._left.set()
        with suppress(RuntimeError):
            self.store.add("left", 1)
            # Rank 0 may host the store, from which the others still have to read the outcome.
            deadline = time.monotonic() + _LINGER_SECONDS * (linger and self.rank == 0)
            while time.monotonic() < deadline and self.store.add("left", 0) < self.size:
                time.sleep(0.02)

    def progress(self) -> tuple[int, int]:
        return self.round, torch_private.collective_count() or 0

    def _answer_roll_calls(self) -> None:
        """A rank that is late may be evaluating. One that has gone past the meeting is absent."""
        with suppress(RuntimeError):
            while not self._left.wait(_ROLL_CALL_SECONDS):
                if self.store.check(["roll-call"]):
                    name, round_number, collectives = pickle.loads(self.store.get("roll-call"))
                    own_round, own_collectives = self.progress()
                    is_past = own_round > round_number or own_collectives > collectives
                    if is_past and name not in list(self._attended):
                        self._attended.append(name)
                        self.store.set(f"{name}/absent", "1")


class _StoreMeeting(Meeting):
    def __init__(self, team: StoreTeam, name: str, topic: str) -> None:
        self._team = team
        self._store = team.store
        self.name = name
        self._topic = topic
        self._began = time.monotonic()
        self._progress = team.progress()
        self._phases: list[str] = []
        self._published: list[str] = []
        self._all_arrived = False
        self._next_check = self._began + _ROLL_CALL_SECONDS
        self._has_reminded = False

    def bring(self, phase: str, value: object) -> None:
        # All in one key, so that rank 0 reads and deletes it in one operation each.
        self._phases.append(phase)
        with self._naming_a_lost_store():
            packed = self._pack(f"{self.name}/{phase}/{self._team.rank}", value)
            self._store.append(f"{self.name}/{phase}", pickle.dumps((self._team.rank, packed)))
            self._store.add(f"{self.name}/{phase}-count", 1)

    def announce(self, value: object) -> None:
        with self._naming_a_lost_store():
            self._publish(f"{self.name}/announcement", value)

    def hear(self) -> Any:
        with self._naming_a_lost_store():
            return self._read(f"{self.name}/announcement")

    def gather(self, phase: str) -> list[Any]:
        with self._naming_a_lost_store():
            key = f"{self.name}/{phase}-count"
            self._wait(phase, lambda: self._store.add(key, 0) >= self._team.size)
            brought = self._brought_by_rank(phase)
            values = [self._unpack(brought[rank], last=True) for rank in range(self._team.size)]
        failed = [rank for rank, value in enumerate(values) if isinstance(value, CheckpointError)]
        if failed:
            error = values[failed[0]]
            others = f" (and {ranks_named(failed[1:])})" if failed[1:] else ""
            error.args = (f"On rank {failed[0]}{others}: {error}",)
            raise error
        return values

    def conclude(self, decide: Callable[[], Value]) -> Value:
        key, team = f"{self.name}/conclusion", self._team
        outcome: Any = outcome_of(decide) if team.rank == 0 else None
        with self._naming_a_lost_store():
            if team.rank == 0:
                self._publish(key, outcome)
                self._tidy_up()
            else:
                outcome = self._read(key)
        if isinstance(outcome, CheckpointError):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def _publish(self, key: str, value: object) -> None:
        packed = self._pack(key, value)
        self._published += [key, *(packed if isinstance(packed, list) else ())]
        self._store.set(key, pickle.dumps(packed))

    def _read(self, key: str) -> Any:
        self._wait("arrival", lambda: self._store.check([key]))
        return self._unpack(pickle.loads(self._store.get(key)), last=False)

    def _pack(self, prefix: str, value: object) -> bytes | list[str]:
        """The value, or if that is large the keys of its pieces."""
        data = pickle.dumps(value)
        if len(data) <= _PIECE_BYTES:
            return zlib.compress(data, 1)
        starts = range(0, len(data), _PIECE_BYTES)
        for start in starts:
            self._store.set(f"{prefix}/{start}", data[start : start + _PIECE_BYTES])
        return [f"{prefix}/{start}" for start in starts]

    def _unpack(self, packed: bytes | list[str], *, last: bool) -> Any:
        """With `last`, no other rank will read it."""
        if isinstance(packed, bytes):
            return pickle.loads(zlib.decompress(packed))
        data = b"".join(map(self._store.get, packed))
        for key in packed if last else ():
            self._store.delete_key(key)
        return pickle.loads(data)

    def _tidy_up(self) -> None:
        """Whoever has arrived here has read the conclusions before, so those can go."""
        team = self._team
        if self._store.add(f"{self.name}/arrival-count", 0) >= team.size:
            stale, team.stale_keys = team.stale_keys, []
            for key in stale:
                self._store.delete_key(key)
        for phase in self._phases:
            team.stale_keys += [f"{self.name}/{phase}", f"{self.name}/{phase}-count"]
        team.stale_keys += self._published

    def _brought_by_rank(self, phase: str) -> dict[int, Any]:
        data = self._store.get(f"{self.name}/{phase}")
        stream = io.BytesIO(data)
        brought = {}
        while stream.tell() < len(data):
            rank, packed = pickle.load(stream)
            brought[rank] = packed
        return brought

    def _wait(self, phase: str, is_over: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not is_over():
            now = time.monotonic()
            if now >= self._team.given_up_at:
                raise self._missing(
                    "arrival" if not self._all_arrived else phase, "this rank is ending"
                )
            if now >= self._next_check:
                self._next_check = now + _ROLL_CALL_SECONDS
                self._check_attendance(phase, now - self._began)
            # A tenth of the wait so far: that much late at most, for some dozens of operations.
            time.sleep(min(max((now - began) / 10, _FIRST_POLL_SECONDS), _LONGEST_POLL_SECONDS))

    def _check_attendance(self, phase: str, waited: float) -> None:
        store, team = self._store, self._team
        if not self._all_arrived:
            # Read first: a rank that leaves after all have arrived is not missing.
            gone_on = store.check([f"{self.name}/absent"]) or store.add("left", 0)
            self._all_arrived = store.add(f"{self.name}/arrival-count", 0) >= team.size
        if self._all_arrived:
            if waited > _LONGEST_WRITE_SECONDS:
                raise self._missing(phase, f"it has waited {phrasing.duration(waited)}")
        elif gone_on:
            raise self._missing("arrival", "the job went on without it")
        elif waited > team.patience_seconds:
            raise self._missing("arrival", f"it has waited {phrasing.duration(waited)}")
        else:
            store.set("roll-call", pickle.dumps((self.name, *self._progress)))
            if waited > _REMINDER_SECONDS and not self._has_reminded:
                self._has_reminded = True
                present = self._brought_by_rank("arrival")
                if team.rank == min(present):
                    events.warning(
                        "waiting-for-ranks",
                        f"Still waiting for {self._absentees(present)} to {self._topic}.",
                    )

    def _absentees(self, present: dict[int, Any]) -> str:
        return ranks_named([rank for rank in range(self._team.size) if rank not in present] or [0])

    def _missing(self, phase: str, why: str) -> CheckpointError:
        absentees = self._absentees(self._brought_by_rank(phase))
        did_not = "make the call" if phase == "arrival" and not self._all_arrived else "finish"
        return CheckpointError(
            "rank-hang",
            f"Cannot {self._topic}: {absentees} did not {did_not}, and {why}.\n"
            "Every rank must make the same calls to the Checkpointer, in the same order.",
        )

    @contextmanager
    def _naming_a_lost_store(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except RuntimeError as error:
            raise CheckpointError(
                "rank-hang",
                f"Cannot {self._topic}: the job's store is gone, so its host has ended ({error}).",
            ) from error
