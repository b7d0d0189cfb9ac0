"""Takes DeepSpeed's ranks through a save together, so that one's failure is raised on all.

A rank that left the save alone would have its next collective answer the others' barrier.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from suresave.distributed import internals
from suresave.errors import CheckpointError

_ROLL = "suresave/deepspeed/protected"

_distributed: Any = torch.distributed


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._failure: Exception | None = None
        self._rank: int = _distributed.get_rank()
        self._size: int = _distributed.get_world_size()
        self._has_roll = self._size > 1 and internals.has_real_store()
        # A rank without suresave would come to no collective of ours.
        self.are_all_protected = True
        if self._has_roll and internals.default_store().add(f"{_ROLL}/{self._rank}", 1) == 1:
            internals.default_store().add(_ROLL, 1)

    def call_the_roll(self) -> None:
        """Needs a barrier since each rank made this object, and then gives all the same answer."""
        if self._has_roll:
            self.are_all_protected = internals.default_store().add(_ROLL, 0) >= self._size
        if self._failure is not None and not self.are_all_protected:
            raise self._failure

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """What fails inside is raised by the next `meet`."""
        try:
            yield
        except Exception as error:
            if not self.are_all_protected:
                raise
            self._failure = self._failure or error

    @contextmanager
    def together(self) -> Iterator[None]:
        """No rank goes on until all have done what is inside."""
        with self.deferring():
            yield
        self.meet()

    def meet(self) -> None:
        if not self.are_all_protected:
            return
        own = self._rank if self.has_failed else self._size
        (first_failed,) = self._reduce((own,), _distributed.ReduceOp.MIN)
        if first_failed < self._size:
            news: list[Any] = [self._failure and _for_the_others(self._failure, self._rank)]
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


def _for_the_others(error: Exception, rank: int) -> Exception:
    if not isinstance(error, CheckpointError):  # which may not even pickle
        return RuntimeError(f"The save failed on rank {rank}: {type(error).__name__}: {error}")
    kind, (cause, message), state = error.__reduce__()
    copy: Exception = kind(cause, f"On rank {rank}: {message}")
    copy.__setstate__(state)
    return copy
