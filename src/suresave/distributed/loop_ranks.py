"""The ranks of a trainer's loop, which stop or save at one step.

Nobody has promised that all of them run under suresave, or that they have a store. Nothing is
proposed that some would not hear of, and no call waits for such a rank.
"""

import os
import socket
import threading
from contextlib import suppress
from typing import Any

import torch

from suresave.distributed import coordinator, internals
from suresave.distributed.coordinator import ranks_named
from suresave.distributed.guard.local_ranks import is_alive
from suresave.distributed.job_store import poll
from suresave.distributed.lockstep import Lockstep
from suresave.storage import threads

_ARRIVAL_SECONDS = 15  # for a rank that is late to the loop
_STORE_GONE = "the job's store is gone"
_NOT_ALL = "not all ranks run under suresave"

_distributed: Any = torch.distributed
_naming: threading.Thread | None = None


class LoopRanks:
    def __init__(self, run_folder: str | None, *, is_alone: bool) -> None:
        """Ranks with the same `run_folder` are processes on one machine."""
        self._size = 1 if is_alone else coordinator.world_size()
        self._home = socket.gethostname(), run_folder
        self._neighbors: dict[int, int] | None = None  # their ids, once all ranks have come
        self._lockstep, self._trouble = Lockstep(), ""
        self.is_first = self._size == 1 or _distributed.get_rank() == 0
        if self._size > 1 and not internals.has_real_store():
            self._trouble = "its ranks share no torch.distributed store"
        elif self._size > 1:
            self._enrol()

    def _enrol(self) -> None:
        self._trouble = _NOT_ALL
        with suppress(RuntimeError):
            if _is_named():
                self._lockstep = Lockstep(coordinator.current(), "loop")
                self._lockstep.channel.contribute("in the loop", (self._home, os.getpid()))
                self._trouble = ""

    def agree(self, proposal: int) -> int:
        """As `Lockstep.agree`. Propose nothing while there is an obstacle."""
        try:
            return 0 if self._trouble == _STORE_GONE else self._lockstep.agree(proposal)
        except RuntimeError:  # the trainer's next collective has more to say
            self._trouble = _STORE_GONE
            return 0

    def obstacle(self) -> str | None:
        """Why the ranks cannot save together."""
        if self._size > 1 and self._neighbors is None and not self._trouble:
            channel = self._lockstep.channel
            try:
                if poll(lambda: channel.store.count("in the loop") >= self._size, _ARRIVAL_SECONDS):
                    ranks = channel.contributions("in the loop").items()
                    self._neighbors = {r: pid for r, (home, pid) in ranks if home == self._home}
                else:
                    self._trouble = _NOT_ALL
            except RuntimeError:
                self._trouble = _STORE_GONE
        return self.dead_ranks()

    def dead_ranks(self) -> str | None:
        dead = [rank for rank, pid in (self._neighbors or {}).items() if not is_alive(pid)]
        return f"{ranks_named(sorted(dead))} ended first" if dead else self._trouble or None

    def tell_of_request(self, number: int) -> None:
        """For ranks that leave the loop before another step ends."""
        with suppress(RuntimeError):
            if self._lockstep.size > 1:
                self._lockstep.channel.send("request", number)

    def request_of_another(self) -> int:
        channel = self._lockstep.channel
        with suppress(RuntimeError):
            if self._lockstep.size > 1 and not self._trouble and channel.store.has("request"):
                return int(channel.receive("request"))
        return 0

    def meet(self, path: str | None, *, was_told: bool) -> tuple[str | None, bool]:
        """Waits for all ranks, and raises if one does not come.

        Returns the first of their paths, and whether one on this machine was told to stop.
        """

        def merge(ranks: list[Any]) -> tuple[str | None, set[object]]:
            return next((each for each, _ in ranks if each), None), {home for _, home in ranks}

        if self._size > 1 and self._neighbors is None:
            self.obstacle()
        if self._trouble:
            return path, was_told
        own = path, was_told and self._home
        path, homes = self._lockstep.all_decide("stop", lambda: own, merge)
        return path, self._home in homes

    def leave(self, *, linger: bool) -> None:
        if self._lockstep.channel.is_open and self._trouble != _STORE_GONE:
            self._lockstep.leave(linger=linger and not self.dead_ranks())


def _is_named() -> bool:
    """On several machines the ranks' keys are named by rank 0, if that has suresave."""
    global _naming
    if _naming is not None and _naming.is_alive():
        return False
    named = threads.Event()

    def name() -> None:
        with suppress(Exception):
            internals.attempt_prefix()
            named.set()

    _naming = threading.Thread(target=name, name="suresave-naming", daemon=True)
    if threads.try_to_start(_naming):
        _naming.join(_ARRIVAL_SECONDS)
    return named.is_set()
