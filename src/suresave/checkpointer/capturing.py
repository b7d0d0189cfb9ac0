"""What goes into a checkpoint: the user's entries by their names, and ours beside them.

    {"model": ..., "optimizer": ...,
     "suresave": {"notes": {name: [...]},                  how to rebuild what was converted
                  "ranks": [{"random": ..., "entries": {name: ...}, "notes": {...}}, ...]}}

A rank's "entries" are those in which it differs from the top level, which holds rank 0's. Of a
large one it has only the parts that differ, as "patches": {name: [(path, value), ...]}. Beside
"ranks", "optimizers" names each optimizer's kind.
"""

import hashlib
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from suresave.checkpointer import conversion, digests
from suresave.checkpointer.conversion import Converter, Note
from suresave.checkpointer.entries import Entry, ModuleEntry, OptimizerEntry
from suresave.errors import SUMMARIES, CheckpointError
from suresave.formats import keypaths
from suresave.formats.labels import OWN_KEY
from suresave.formats.manifest import Dropped
from suresave.tensors import random_state, trial_load, walking
from suresave.tensors.health import Watched
from suresave.tensors.planning import unsaveable_error
from suresave.tensors.tracing import Unsaveable
from suresave.tensors.walking import Path, is_dtensor

# A rank sends a smaller entry whole. Of a larger one it sends what differs from rank 0's.
_MOST_PERSONAL_BYTES = 1 << 18

Digests = dict[str, dict[Path, int]]  # of each larger entry's parts


class Personal(NamedTuple):
    """What one rank sends to the rank that writes."""

    entries: dict[str, bytes]  # and under OWN_KEY its random state
    patches: dict[str, bytes]


class Capture:
    """The state at this moment. The tensors in it are still the live ones."""

    def __init__(self, entries: Sequence[Entry], shown: str, *, drop: bool) -> None:
        self._entries = entries
        self.state: dict[str, Any] = {}
        self.notes: dict[str, list[Note]] = {}
        self.dropped: list[Dropped] = []
        generators = random_state.capture()
        try:
            for entry in entries:
                self.state[entry.name] = self._convert(entry.name, _ask(entry, shown), drop)
        except Unsaveable as problem:
            raise unsaveable_error(problem, shown) from None
        finally:
            random_state.restore_host(generators)  # in case a state_dict() has drawn from them
        self._random = self._convert(OWN_KEY, generators, drop)

    def _convert(self, name: str, value: Any, drop: bool) -> Any:
        converter = Converter(name, drop)
        converted = converter.convert(value)
        self.notes[name] = converter.notes
        self.dropped += converter.dropped
        return converted

    @property
    def is_sharded(self) -> bool:
        return any(is_dtensor(tensor) for _, tensor in walking.tensors_in(self.state))

    def watched(self) -> list[Watched]:
        found = [each for e in self._entries for each in e.watched(self.state[e.name])]
        if any(each.is_weight for each in found):
            return found
        # No module: the weights are somewhere in the rest, and an optimizer may know which.
        trained = {
            walking.data_identity(parameter)
            for entry in self._entries
            if isinstance(entry, OptimizerEntry)
            for parameter in entry.parameters
        }
        others = {e.name: self.state[e.name] for e in self._entries if not e.is_replicated}
        for keys, tensor in walking.tensors_in(others):
            is_trained = walking.data_identity(tensor) in trained
            if isinstance(tensor, torch.Tensor) and (is_trained or (not trained and tensor.dim())):
                found.append(Watched(tuple(keys), tensor, not is_trained, True))
        return found

    def digests(self) -> Digests:
        # Weights that differ at all do so everywhere. A replay buffer may differ in one row.
        return {
            e.name: digests.digests(self._parts(e), of_all_values=not e.is_replicated)
            for e in self._entries
            if not self._is_personal(e)
        }

    def personal(self, own: Digests, of_rank_0: Digests) -> Personal:
        whole, patches = {OWN_KEY: self._random}, {}
        for entry in self._entries:
            name = entry.name
            mine, theirs = own.get(name), of_rank_0.get(name)
            if mine is None or theirs is None or mine.keys() != theirs.keys():
                if any(is_dtensor(t) for _, t in walking.tensors_in(self.state[name])):
                    raise CheckpointError(
                        "key-mismatch",
                        f"Cannot save {name!r}: it is sharded, and has other parts than rank 0's.",
                    )
                whole[name] = self.state[name]
            elif mine != theirs:
                parts = self._parts(entry).items()
                patches[name] = [(path, part) for path, part in parts if mine[path] != theirs[path]]
        return Personal(
            *({n: _packed(v, self.notes[n]) for n, v in each.items()} for each in (whole, patches))
        )

    def _parts(self, entry: Entry) -> dict[Path, Any]:
        synced = entry.synced_keys()
        found = digests.leaves(self.state[entry.name])
        return {path: part for path, part in found.items() if not (path and path[0] in synced)}

    def rehearse_resume(self, shown: str) -> None:
        """Each value has been looked at. This goes through all of it, as a resume will."""
        for name, value in (*self.state.items(), (OWN_KEY, self._random)):
            try:
                conversion.rebuild(trial_load.load(value), self.notes[name], dict)
            except (MemoryError, Unsaveable):
                raise
            except Exception as error:
                raise CheckpointError(
                    "weights-only",
                    f"Cannot save {shown}: a resume could not load the entry {name!r}.\n"
                    f"{type(error).__name__}: {error}\nTurn what it holds into plain values.",
                ) from error

    def shape_digest(self) -> str:
        """Of the models, which must be alike on all ranks."""
        shapes = [
            (keys, tuple(getattr(tensor, "shape", ())))
            for entry in self._entries
            if isinstance(entry, ModuleEntry)
            for keys, tensor in walking.tensors_in({entry.name: self.state[entry.name]})
        ]
        return hashlib.sha256(repr(shapes).encode()).hexdigest()

    def _is_personal(self, entry: Entry) -> bool:
        if entry.is_data or entry.is_replicated:
            return entry.is_data
        found = walking.tensors_in(self.state[entry.name])
        tensors = [tensor for _, tensor in found if isinstance(tensor, torch.Tensor)]
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        nbytes += _bytes_in(self.state[entry.name])
        return nbytes <= _MOST_PERSONAL_BYTES and not any(map(is_dtensor, tensors))

    def own_part(self, ranks: Sequence[Personal] = ()) -> dict[str, Any]:
        """What stands under OWN_KEY. `ranks` may be left out in a single process."""
        notes = {name: notes for name, notes in self.notes.items() if notes}
        each_rank: list[dict[str, Any]] = [{"random": self._random, "entries": {}, "notes": {}}]
        for personal in ranks[1:]:
            differing = {
                name: _unpacked(part)
                for name, part in personal.entries.items()
                if name == OWN_KEY or part != ranks[0].entries.get(name)
            }
            patches = {name: _unpacked(part) for name, part in personal.patches.items()}
            own = {
                "random": differing[OWN_KEY][0],
                "entries": {name: both[0] for name, both in differing.items() if name != OWN_KEY},
                "notes": {name: both[1] for name, both in (differing | patches).items()},
            }
            if patches:
                own["patches"] = {name: both[0] for name, both in patches.items()}
            each_rank.append(own)
        kinds = {e.name: e.kind for e in self._entries if isinstance(e, OptimizerEntry) and e.kind}
        return {"notes": notes, "ranks": each_rank, **({"optimizers": kinds} if kinds else {})}


def differing_weights(entries: Sequence[Entry], ranks: Sequence[Personal]) -> list[str]:
    """The models and optimizers of which a rank has sent more than a few buffers."""
    return [
        entry.name
        for entry in entries
        for each in ranks[1:]
        if entry.is_replicated
        and len((each.entries | each.patches).get(entry.name, b"")) > 4 * _MOST_PERSONAL_BYTES
    ]


def require_alike(shape_digests: Sequence[str]) -> None:
    for rank, digest in enumerate(shape_digests):
        if digest != shape_digests[0]:
            raise CheckpointError(
                "key-mismatch",
                f"Rank {rank}'s model has other tensors than rank 0's, so one copy cannot stand "
                "for both. Checkpointer needs a state that is replicated or made of DTensors.",
            )


def _bytes_in(value: object) -> int:
    leaves: list[object] = []
    walking.rebuilt(value, lambda _, leaf: leaves.append(leaf))
    return sum(len(leaf) for leaf in leaves if isinstance(leaf, (bytes, bytearray)))


def _packed(value: object, notes: list[Note]) -> bytes:
    torch.save((value, notes), buffer := io.BytesIO())
    return buffer.getvalue()


def _unpacked(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _ask(entry: Entry, shown: str) -> Any:
    try:
        return entry.capture()
    except MemoryError:
        raise
    except Exception as error:
        cause: Any = "optimizer-state" if isinstance(entry, OptimizerEntry) else "unpicklable"
        headline = f"the entry {entry.name!r} does not give its state"
        if isinstance(error, torch.cuda.OutOfMemoryError):
            cause, headline = "device-memory", SUMMARIES["device-memory"]
        raise CheckpointError(
            cause,
            f"Cannot save {shown}: {headline}.\n"
            f"{entry.name}.state_dict() raised {type(error).__name__}: {error}",
        ) from error


class Frame:
    """A sharded state without its tensors. DCP flattens a state, and cannot rebuild it."""

    def __init__(self, state: dict[str, Any], items: Mapping[str, Any]) -> None:
        """`items` is the state as DCP has flattened it."""
        self._items = items
        self._tensors: list[tuple[Path, str]] = []
        self._state = walking.rebuilt(state, self._without_item)

    def with_(self, own_part: dict[str, Any], metadata_crc: int) -> dict[str, Any]:
        """The frame's file. For each tensor it lists its path and its item's name."""
        own = {**own_part, "tensors": self._tensors, "metadata_crc": metadata_crc}
        return {**self._state, OWN_KEY: own}

    def _without_item(self, path: Path, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if self._items.get(name := ".".join(map(str, path))) is value:
            self._tensors.append((path, name))
            return None
        if is_dtensor(value):
            raise CheckpointError(
                "unpicklable", f"{keypaths.spell(path)} is a DTensor in a tuple. Use a list."
            )
        return value.detach().to("cpu", copy=True)  # in a tuple, it is no item of its own
