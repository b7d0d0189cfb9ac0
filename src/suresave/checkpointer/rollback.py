"""The live state, copied to the host, so that a resume which fails halfway can be taken back.

What all ranks hold alike, as they do a model under DDP, only rank 0 copies. If the resume fails,
it hands that to the others in a temporary file.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from suresave import saving
from suresave.checkpointer import digests, mapped_files
from suresave.checkpointer.entries import Entry, placement_for
from suresave.distributed.lockstep import Lockstep
from suresave.errors import CheckpointError
from suresave.storage import memory, targets, temporary_files
from suresave.storage.writer import Policy
from suresave.tensors import private, random_state, sampling, walking
from suresave.tensors.walking import Path, is_dtensor

_SHARED_FROM_BYTES = 16 << 20  # of an entry

Digests = dict[tuple[str, Path], int]


def _digests_of(entries: Sequence[Entry]) -> Digests:
    """Of each whole tensor in the large entries, by the entry's name and the path in it."""
    found: Digests = {}
    for entry in entries:
        with suppress(Exception):  # then each rank copies its own
            parts = {} if entry.is_data else digests.leaves(entry.capture())
            whole = {path: part for path, part in parts.items() if _is_whole_tensor(part)}
            if walking.tensor_bytes(whole) >= _SHARED_FROM_BYTES:
                sums = digests.digests(whole, of_all_values=True)
                found |= {(entry.name, path): digest for path, digest in sums.items()}
    return found


def _alike_on_all(ranks: Sequence[Digests]) -> list[tuple[str, Path]]:
    return [key for key, digest in ranks[0].items() if all(r.get(key) == digest for r in ranks)]


class Backup:
    def __init__(self, entries: Sequence[Entry], lockstep: Lockstep, folder: str) -> None:
        self._entries = entries
        self._lockstep = lockstep
        self._folder = folder
        self._random = random_state.peek()
        self._alike: Collection[tuple[str, Path]] = ()
        self._taken: list[tuple[Entry, Any, list[Path]]] = []  # and the paths left to rank 0
        self._shards: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._missed: list[str] = []

    def share(self) -> None:
        """Call it on every rank, before anything is changed."""
        if self._lockstep.size > 1:
            own = partial(_digests_of, self._entries)
            self._alike = set(self._lockstep.all_decide("resume", own, _alike_on_all))

    def take(self, entry: Entry) -> None:
        """Call it just before the entry is changed."""
        left = [path for name, path in self._alike if name == entry.name and self._lockstep.rank]
        is_left = set(left).__contains__
        try:
            state = walking.rebuilt(entry.capture(), lambda at, part: None if is_left(at) else part)
            local = [private.local_tensor(tensor) for _, tensor in walking.tensors_in(state)]
            if walking.tensor_bytes(local) > memory.free_bytes() // (2 * memory.local_rank_count()):
                raise MemoryError
            self._taken.append((entry, walking.rebuilt(state, self._on_the_host), left))
        except Exception:  # no reason to refuse the resume
            self._missed.append(entry.name)

    def put_back(self) -> Sequence[str]:
        """Call it on every rank. Returns the names of the entries that could not be put back."""
        with torch.no_grad():
            for live, values in self._shards:
                live.copy_(values)
        if self._lockstep.rank == 0 or not self._alike:
            self._undo({})
        if self._alike:
            self._undo_on_the_other_ranks()
        random_state.restore(self._random)
        return self._missed

    def _undo(self, of_rank_0: dict[tuple[str, Path], torch.Tensor]) -> None:
        placement = placement_for(self._entries)
        for entry, state, left in self._taken:
            try:
                own: dict[Path, Any] = {}
                walking.rebuilt(state, own.__setitem__)
                for path in left:
                    part = of_rank_0[entry.name, path]
                    state = walking.replace_at(state, path, lambda _, new=part: new)  # type: ignore[misc]
                lent = mapped_files.for_restoring(entry, state, unmapped=own.values())
                with lent if left else nullcontext(state) as earlier:
                    entry.undo(earlier, placement)
            except Exception:
                self._missed.append(entry.name)
        self._taken.clear()

    def _undo_on_the_other_ranks(self) -> None:
        own_path = temporary_files.new_path(self._folder)

        def write(_: object) -> str | None:
            with suppress(Exception):
                states = {e.name: e.capture() for e in self._entries if not e.is_data}
                tensors = {
                    (name, path): walking.look_up(states[name], path).detach()
                    for name, path in self._alike
                    if name not in self._missed
                }
                options = saving.Options(Policy(), is_counted=False)
                saving.run_save(tensors, targets.resolve_path(own_path), options)
                return own_path
            return None

        def read(path: str | None) -> None:
            with suppress(Exception):
                if path and self._taken:
                    self._undo(mapped_files.load(path, verify=False))

        try:
            with suppress(CheckpointError):  # a rank is gone
                path = self._lockstep.all_decide("take back the resume", lambda: None, write)
                self._lockstep.all_decide("take back the resume", partial(read, path), len)
        finally:
            temporary_files.discard(own_path)
        self._undo({})  # whatever can be done without rank 0

    def _on_the_host(self, path: object, value: Any) -> Any:
        if (values := sampling.plain(value)) is None:
            return value
        on_host = values.to("cpu", copy=True)
        if not is_dtensor(value):
            return on_host
        self._shards.append((values, on_host))
        return value


def _is_whole_tensor(value: object) -> bool:
    return not is_dtensor(value) and sampling.plain(value) is not None
