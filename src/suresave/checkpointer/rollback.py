"""The live state, copied to the host, so that a resume which fails halfway can be taken back."""

from collections.abc import Sequence
from typing import Any

import torch

from suresave.checkpointer.entries import Entry
from suresave.storage import memory
from suresave.tensors import private, random_state, sampling, walking
from suresave.tensors.walking import is_dtensor


class Backup:
    def __init__(self) -> None:
        self._random = random_state.peek()
        self._taken: list[tuple[Entry, Any]] = []
        self._shards: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._missed: list[str] = []

    def take(self, entry: Entry) -> None:
        """Call it just before the entry is changed."""
        try:
            state = entry.capture()
            local = [private.local_tensor(tensor) for _, tensor in walking.tensors_in(state)]
            if walking.tensor_bytes(local) > memory.free_bytes() // (2 * memory.local_rank_count()):
                raise MemoryError
            self._taken.append((entry, walking.rebuilt(state, self._on_the_host)))
        except Exception:  # no reason to refuse the resume
            self._missed.append(entry.name)

    def put_back(self) -> Sequence[str]:
        """Returns the names of the entries for which that could not be done."""
        with torch.no_grad():
            for live, values in self._shards:
                live.copy_(values)
        for entry, state in self._taken:
            try:
                entry.undo(state)
            except Exception:
                self._missed.append(entry.name)
        random_state.restore(self._random)
        return self._missed

    def _on_the_host(self, path: object, value: Any) -> Any:
        if (values := sampling.plain(value)) is None:
            return value
        on_host = values.to("cpu", copy=True)
        if not is_dtensor(value):
            return on_host
        self._shards.append((values, on_host))
        return value
