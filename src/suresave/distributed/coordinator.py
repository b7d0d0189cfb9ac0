"""Ranks agree through the job's store on who takes part in a call, and on one outcome.

The `Coordinator` of the default process group has one connection and one thread. Each of its users
has a `Channel`, on which the ranks make one `Call` after another. In a `lockstep` all ranks make
each call, and in a `joinable_save` any of them may.

A rank that waits for others publishes how far it had come. One that is merely late may be
evaluating, and is waited for. One that has begun a later collective or round will never come, and
the thread reports it as absent.
"""

import copy
import os
import pickle
import sys
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from suresave import errors, events, phrasing
from suresave.distributed import internals
from suresave.distributed.guard import exits
from suresave.distributed.job_store import JobStore, poll
from suresave.errors import CheckpointError
from suresave.storage import faults, threads
from suresave.tensors.private import SHARE_OF_GROUP_TIMEOUT, process_group_timeout_seconds

LONGEST_WRITE_SECONDS = 4 * 3600
_REMINDER_SECONDS = 30
_ANSWER_SECONDS, _SECONDS_A_RANK = 0.1, 0.001  # for a channel, at most 1,000 polls a second in all
_LEAVE_SECONDS = 3
_PIECE_BYTES = 1 << 20  # torch's store closes the connection at a value over 8 MiB

_distributed: Any = torch.distributed


class Coordinator:
    """Without arguments, that of a single process, which needs no store."""

    def __init__(
        self, store: JobStore | None = None, rank: int = 0, size: int = 1, hosted: object = None
    ) -> None:
        """`hosted` is the store whose server runs in this process, for as long as it is held."""
        self.rank = rank
        self.size = size
        self.store = store or JobStore(None)
        self.hosted = hosted
        self._channels: list[Channel] = []
        self._opened: Counter[str] = Counter()
        self._pid = os.getpid()
        self._left = threads.Event()
        self._thread = threading.Thread(
            target=self._report_absences, name="suresave-coordinator", daemon=True
        )
        if size > 1:
            self._thread.start()

    def open(
        self, kind: str, poll_seconds: float = 0, *, outlives_group: bool = False
    ) -> "Channel":
        """The ranks must open those of one kind in the same order.

        Unless it outlives the group, a channel is left with it, and knows who is "enrolled".
        """
        self._opened[kind] += 1
        store = self.store.within(f"{kind}-{self._opened[kind]}")
        channel = Channel(store, self.rank, self.size, poll_seconds, outlives_group)
        if self.size > 1 and not outlives_group:
            channel.contribute("enrolled")
        self._channels = [*(each for each in self._channels if each.is_open), channel]
        return channel

    def leave(self, *, has_failed: bool = False) -> None:
        """As the process group or the process ends."""
        if self.size == 1 or os.getpid() != self._pid:
            return
        self._left.set()
        # A thread that returns from torch into a finalizing Python aborts the process.
        self._thread.join(_LEAVE_SECONDS)
        for channel in self._channels:
            if channel.is_open and not channel.outlives_group:
                if self.hosted is None:
                    channel.leave(has_failed=has_failed)
                else:
                    channel.close_for_all()

    def _report_absences(self) -> None:
        try:
            while not self._left.wait(_ANSWER_SECONDS + self.size * _SECONDS_A_RANK):
                for channel in self._channels:
                    channel.report_absence()
        except RuntimeError:  # the store's host has been killed
            self._channels = []


_current: Coordinator | None = None
_is_listening = False


def current() -> Coordinator:
    """That of the default process group. It leaves by itself when the group or the process ends."""
    global _current, _is_listening
    if world_size() == 1:
        return Coordinator()
    if not _is_listening:
        _is_listening = True
        exits.listen(_process_ends)
        internals.on_default_group_change(_group_changed)
    if _current is None:
        store = JobStore(internals.own_connection(), internals.attempt_prefix())
        hosted = internals.default_store() if internals.hosts_the_store() else None
        _current = Coordinator(store, _distributed.get_rank(), world_size(), hosted)
    return _current


def _process_ends(failure: exits.Exit | None) -> None:
    if _current is not None:  # it stays current, or a later exit handler would reuse its keys
        _current.leave(has_failed=failure is not None)


def _group_changed(exists: bool) -> None:
    global _current
    leaving, _current = _current, None
    if leaving is not None:
        leaving.leave(has_failed=isinstance(sys.exc_info()[1], Exception))


def world_size() -> int:
    has_group = _distributed.is_available() and _distributed.is_initialized()
    return int(_distributed.get_world_size()) if has_group else 1


def patience_seconds() -> float:
    """How long a late rank is waited for: the others' next collective must not time out first."""
    return (process_group_timeout_seconds() or 600) * SHARE_OF_GROUP_TIMEOUT


def for_other_ranks(error: BaseException, failed: Sequence[int]) -> CheckpointError:
    """What they raise for the error of the first of the `failed` ranks."""
    who = ranks_named(failed[:1]) + (f" (and {ranks_named(failed[1:])})" if failed[1:] else "")
    if isinstance(error, CheckpointError):
        return errors.on_rank(copy.copy(error), who)
    # Any other may not even pickle.
    cause = faults.cause_of(error) if isinstance(error, OSError) else "unclassified"
    return CheckpointError(cause, f"The save failed on {who}: {error!r}")


def ranks_named(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {phrasing.listing(list(map(str, ranks)), 8)}"


class Messages:
    """Python values of any size under one key prefix: from one rank, or from each."""

    def __init__(self, store: JobStore, rank: int, size: int) -> None:
        self.store = store
        self.rank = rank
        self.size = size

    def send(self, key: str, value: object) -> list[str]:
        """Returns the keys that it has used."""
        packed = self._pack(key, value)
        self.store.put(key, pickle.dumps(packed))
        return [key, *(packed if isinstance(packed, list) else ())]

    def receive(self, key: str) -> Any:
        """Only for what has been sent."""
        return self._unpack(pickle.loads(self.store.get(key)), delete=False)

    def contribute(self, key: str, value: object = None) -> None:
        self.store.append(key, pickle.dumps((self.rank, self._pack(f"{key}/{self.rank}", value))))

    def contributors(self, key: str) -> set[int]:
        return {pickle.loads(entry)[0] for entry in self.store.entries(key)}

    def contributions(self, key: str) -> dict[int, Any]:
        """By rank. A large one can be read only once."""
        entries = map(pickle.loads, self.store.entries(key))
        return {rank: self._unpack(packed, delete=True) for rank, packed in entries}

    def _pack(self, key: str, value: object) -> bytes | list[str]:
        """The value, or if that is large the keys of its pieces."""
        data = pickle.dumps(value)
        if len(data) <= _PIECE_BYTES:
            return zlib.compress(data, 1)
        starts = range(0, len(data), _PIECE_BYTES)
        for start in starts:
            self.store.put(f"{key}/{start}", data[start : start + _PIECE_BYTES])
        return [f"{key}/{start}" for start in starts]

    def _unpack(self, packed: bytes | list[str], *, delete: bool) -> Any:
        if isinstance(packed, bytes):
            return pickle.loads(zlib.decompress(packed))
        data = b"".join(map(self.store.get, packed))
        for key in packed if delete else ():
            self.store.delete(key)
        return pickle.loads(data)


class Channel(Messages):
    """One user's keys, and what this rank answers there."""

    def __init__(
        self, store: JobStore, rank: int, size: int, poll_seconds: float, outlives_group: bool
    ) -> None:
        super().__init__(store, rank, size)
        self.round = 0
        self.is_open = True
        self.outlives_group = outlives_group
        self.answered: deque[str] = deque(maxlen=100)  # calls that it has made, or is absent from
        self._poll_seconds = poll_seconds
        self._polled_at = time.monotonic()
        self._was_asked = False

    def progress(self, *, all_groups: bool) -> dict[str, int]:
        return {"round": self.round, **internals.collectives_begun(all_groups=all_groups)}

    def report_absence(self) -> None:
        """On the coordinator's thread, for the call in which a rank has last waited."""
        if not self.is_open or time.monotonic() < self._polled_at + self._poll_seconds:
            return
        self._polled_at = time.monotonic()
        self._was_asked = self._was_asked or self.store.has("waiting")
        if not self._was_asked:
            return
        if (waiting := self.receive("waiting")) is None:
            self.leave()
            return
        (name, theirs), own = waiting, self.progress(all_groups=True)
        is_past = any(own[key] > theirs[key] for key in own.keys() & theirs.keys())
        if is_past and name not in list(self.answered):
            Call(self, name, "").contribute("absent")

    def leave(self, *, has_failed: bool = False, linger_seconds: float = 0, until: int = 0) -> None:
        """Waits up to `linger_seconds` `until` so many ranks have left."""
        self.is_open = False
        with suppress(RuntimeError):
            self.contribute("left", has_failed)
            poll(lambda: not until or self.store.count("left") >= until, linger_seconds)

    def close_for_all(self) -> None:
        """For the store's host, as torch prints a stack trace for each question to a dead one."""
        with suppress(RuntimeError):
            self.send("waiting", None)
            self.leave(linger_seconds=_LEAVE_SECONDS, until=self.store.count("enrolled"))


class Call(Messages):
    """This rank's part in one call. `topic` completes "Cannot ..."."""

    def __init__(self, channel: Channel, name: str, topic: str) -> None:
        super().__init__(channel.store.within(name), channel.rank, channel.size)
        self.name = name
        self.topic = topic
        self.channel = channel
        self._has_reminded = False
        channel.answered.append(name)

    def ask_for_absences(self, progress: dict[str, int]) -> None:
        """Each rank that is past `progress` without this call will contribute to "absent"."""
        self.channel.send("waiting", (self.name, progress))

    def remind(self, waited: float, late: Callable[[], Iterable[int]]) -> None:
        """Once in a long wait, names the `late` ranks, if any."""
        if waited > _REMINDER_SECONDS and not self._has_reminded:
            self._has_reminded = True
            if ranks := sorted(late()):
                words = f"Still waiting for {ranks_named(ranks)} to {self.topic}."
                events.warning("waiting-for-ranks", words)


@contextmanager
def naming_a_lost_store(topic: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except RuntimeError as error:
        message = f"Cannot {topic}: the job's store is gone, so its host has ended ({error})."
        raise CheckpointError("rank-hang", message) from error
