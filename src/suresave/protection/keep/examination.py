"""Takes the traits of a state that a trainer saves."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from suresave.protection.keep.traits import Traits, pack
from suresave.storage import in_place, targets
from suresave.tensors import planning, private, sampling, walking
from suresave.tensors.health import Scan, Watched
from suresave.tensors.planning import Prepared

_SAMPLED_TENSORS, _SAMPLED_VALUES = 6, 48
_MOST_SCANNED_TENSORS = 4000  # the largest. A run that diverges does so in those too
_INITIALISING_CHANGES = 2

# A name for each storage that is alive. The weak reference keeps its address from being reused.
_live: dict[int, tuple[StorageWeakRef, str]] = {}


class Examination:
    """Make it before the save, and ask for `traits` after it."""

    def __init__(self, state: object) -> None:
        found = [(tuple(keys), sampling.plain(t)) for keys, t in walking.tensors_in(state)]
        self._tensors = [(keys, t) for keys, t in found if t is not None and t.dim()]
        self._weights = [(keys, t) for keys, t in self._tensors if _is_weight(keys)]
        self._has_optimizer = any("state" in keys[-3:-2] for keys, _ in found)
        self._scan: Scan | None = None
        self._traits: Traits | None = None

    @property
    def non_finite(self) -> list[str]:
        return self._scan.health.non_finite if self._scan else []

    def scan_as_written(self, prepared: Prepared) -> None:
        largest = sorted(self._tensors, key=lambda each: -each[1].numel())[:_MOST_SCANNED_TENSORS]
        watched = [Watched(keys, t, not _is_weight(keys), False) for keys, t in largest]
        self._scan = Scan(prepared.payload, watched)

    def scan_now(self) -> None:
        """For a save that does not come down the write path."""
        with suppress(Exception):  # stock has judged whether it can be saved
            prepared = planning.prepare([tensor for _, tensor in self._tensors], "raise", "")
            self.scan_as_written(prepared)
            in_place.write_device(prepared.payload, targets.DeviceTarget("", os.devnull))

    def let_go(self) -> None:
        """Take now what needs the tensors, as they will change before the save is over."""
        self._traits, self._tensors, self._weights = self._of_the_tensors(), [], []

    def traits(self) -> Traits:
        return replace(
            self._traits or self._of_the_tensors(),
            non_finite=len(self._scan.health.unusual) if self._scan else 0,
            has_diverged=bool(self.non_finite),
        )

    def _of_the_tensors(self) -> Traits:
        traits = Traits(
            _digest([(keys, t.shape, t.dtype) for keys, t in self._tensors]),
            _digest([(keys, t.shape) for keys, t in self._weights]) if self._weights else "",
            has_optimizer=self._has_optimizer,
        )
        large = [t for _, t in self._weights or self._tensors if t.numel() >= _SAMPLED_VALUES]
        chosen = large[:: -(-len(large) // _SAMPLED_TENSORS)] if large else []
        with suppress(RuntimeError, TypeError):  # a dtype or a device that cannot do this
            traits = replace(
                traits,
                live="".join(map(_name_of_storage, chosen)),
                is_live=any(private.change_count(t) > _INITIALISING_CHANGES for t in chosen),
                samples=tuple(map(_sample, chosen)),
            )
        return traits


def _is_weight(keys: Sequence[object]) -> bool:
    return bool(keys) and isinstance(keys[-1], str) and keys[-1].endswith(("weight", "bias"))


def _digest(described: list[Any]) -> str:
    plain = [
        ([key if isinstance(key, (str, int)) else "" for key in keys], *rest)
        for keys, *rest in described
    ]
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]


def _sample(tensor: torch.Tensor) -> str:
    values = sampling.middle(tensor, _SAMPLED_VALUES).tolist()
    return pack([value.real for value in values])


def _name_of_storage(tensor: torch.Tensor) -> str:
    for key in [key for key, (reference, _) in list(_live.items()) if reference.expired()]:
        _live.pop(key, None)
    storage = tensor.untyped_storage()
    if (key := private.storage_identity(storage)) not in _live:
        if len(_live) > 100 * _SAMPLED_TENSORS:  # a data set that stays in memory
            _live.clear()
        _live[key] = StorageWeakRef(storage), os.urandom(3).hex()
    return _live[key][1]
