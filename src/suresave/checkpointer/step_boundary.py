"""Notes the state at the end of each step, to tell later whether the next step had begun.

A `with` block left in mid-step, by `break`, `return` or `sys.exit(0)`, looks no different.
This runs in every step, so it reads only a few values, and never waits for a device.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, Protocol

import torch

from suresave.checkpointer.entries import (
    DictEntry,
    Entry,
    GeneratorEntry,
    LoaderEntry,
    ModuleEntry,
    OptimizerEntry,
)
from suresave.tensors import private, random_state, sampling

_PROBED_VALUES = 64
_COUNTED_TENSORS = 8
_MOST_FIELDS, _MOST_INNER_FIELDS = 32, 3
_MOST_PROBED_FIELDS = 2


class _Watch(Protocol):
    def mark(self) -> None: ...

    def has_moved(self) -> bool: ...


class Boundary:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._generators = [e.value for e in entries if isinstance(e, GeneratorEntry)]
        self._entries = entries
        self._watches: list[tuple[str, _Watch]] | None = None

    def mark(self) -> None:
        if self._watches is None:  # only by now do lazy modules have their parameters
            self._watches = list(_watches(self._entries))
        for _, watch in self._watches:
            watch.mark()
        self._random = self._random_now()

    def what_moved(self) -> str | None:
        """The name of an entry that has gone on since the mark."""
        return next((name for name, watch in self._watches or () if watch.has_moved()), None)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """With the generators as they were at the mark: a validation since may have drawn."""
        now = self._random_now()
        self._set_random(*self._random)
        try:
            yield
        finally:
            self._set_random(*now)

    def _random_now(self) -> tuple[dict[str, Any], list[torch.Tensor]]:
        return random_state.peek(), [generator.get_state() for generator in self._generators]

    def _set_random(self, shared: dict[str, Any], own: list[torch.Tensor]) -> None:
        random_state.restore(shared)
        for generator, state in zip(self._generators, own, strict=True):
            generator.set_state(state)


def _watches(entries: Sequence[Entry]) -> Iterator[tuple[str, _Watch]]:
    followers = torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler  # of the weights
    has_optimizer = any(isinstance(entry, OptimizerEntry) for entry in entries)
    for entry in entries:
        name, value = entry.name, entry.value
        if isinstance(entry, OptimizerEntry):
            yield name, _Weights(entry.parameters)
        elif isinstance(entry, ModuleEntry):
            if not has_optimizer:
                yield name, _Weights(list(value.parameters()))
            # A norm's count of batches, which a forward pass moves and DDP's broadcast does not.
            if counts := [buffer for buffer in value.buffers() if not buffer.dim()]:
                yield name, _Weights(counts[:1])
        elif isinstance(entry, LoaderEntry):
            yield name, _Position(value)
        elif isinstance(entry, DictEntry):
            yield name, _Counters(value)
        elif hasattr(value, "__dict__") and not isinstance(value, followers):
            yield name, _Counters(vars(value))


class _Probe:
    """Some values of one tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._address, self._view = -1, torch.empty(0)

    def read(self) -> torch.Tensor:
        local = private.local_tensor(self.tensor)
        try:  # `.data` may have been replaced, or freed
            address = local.data_ptr() if local.untyped_storage().nbytes() else 0
        except (RuntimeError, ValueError):
            address = 0
        if address != self._address:
            values = sampling.plain(local)
            self._view = (
                torch.empty(0) if values is None else sampling.spread(values, _PROBED_VALUES)
            )
            self._address = address
        return self._view.clone()


class _Weights:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        trained = [tensor for tensor in tensors if tensor.requires_grad] or tensors
        self._probes = [_Probe(trained[at]) for at in {0, len(trained) - 1}] if trained else []
        self._others = trained[1 : -1 : max(1, len(trained) // _COUNTED_TENSORS)]

    def mark(self) -> None:
        self._values, self._counts = [probe.read() for probe in self._probes], self._count()

    def has_moved(self) -> bool:
        if not all(map(_is_same, self._values, (probe.read() for probe in self._probes))):
            return True
        # An update may pass the probes by, as in a mixture of experts. If they were written and
        # are the same, as when an average is swapped in and out, the others will be too.
        probed, others = self._count()
        return probed == self._counts[0] and others != self._counts[1]

    def _count(self) -> tuple[int, int]:
        count = private.change_count
        return sum(count(probe.tensor) for probe in self._probes), sum(map(count, self._others))


class _Position:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def mark(self) -> None:
        self._marked = private.loader_position(self._loader)

    def has_moved(self) -> bool:
        return private.loader_position(self._loader) != self._marked


class _Counters:
    """The fields that move with each step. Others, such as the epoch, may change after the last."""

    def __init__(self, fields: Mapping[Any, Any]) -> None:
        self._fields = fields
        self._probes: dict[Any, _Probe] = {}
        self._before: dict[Any, Any] = {}
        self._marked: dict[Any, Any] = {}

    def mark(self) -> None:
        self._before, self._marked = self._marked, self._read()

    def has_moved(self) -> bool:
        now = self._read()
        for key in self._marked.keys() & now.keys():
            way = _direction(self._marked[key], now[key])
            if way and (
                key not in self._before or way == _direction(self._before[key], self._marked[key])
            ):
                return True
        return False

    def _read(self) -> dict[Any, Any]:
        seen: dict[Any, Any] = {}
        fields = list(islice(self._fields.items(), _MOST_FIELDS))
        for key, value in fields:  # which grows by the first few of those inside
            if isinstance(value, (list, dict)) and len(fields) < 2 * _MOST_FIELDS:
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                fields += [((key, name), each) for name, each in islice(inner, _MOST_INNER_FIELDS)]
            if isinstance(value, (int, float)):
                seen[key] = value
            elif isinstance(value, (list, dict)):
                seen[key] = len(value)
            elif isinstance(value, torch.Tensor) and (
                key in self._probes or len(self._probes) < _MOST_PROBED_FIELDS
            ):
                if key not in self._probes or self._probes[key].tensor is not value:
                    self._probes[key] = _Probe(value)
                seen[key] = self._probes[key].read()
        return seen


def _direction(old: Any, new: Any) -> int:
    """0 for no change. A count that rose and now falls is being reset, as at an epoch's end."""
    if isinstance(old, int) and isinstance(new, int):
        return (new > old) - (new < old)
    return not _is_same(old, new)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):  # bit for bit, for NaN
        return torch.equal(one.cpu().view(torch.uint8), other.cpu().view(torch.uint8))
    return type(one) is type(other) and (one is other or bool(one == other))
