"""Plans a save: pickles the structure, checks the storages and places every record. No I/O."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from suresave import phrasing
from suresave.errors import SUMMARIES, CheckpointError, UnpicklableError, also
from suresave.formats import keypaths, manifest
from suresave.formats.archive_writer import TORCH_ALIGNMENT, ArchiveLayout
from suresave.formats.manifest import Dropped
from suresave.tensors import private, walking
from suresave.tensors.payload import Source, TensorPayload
from suresave.tensors.pickling import Alteration, pickle_state
from suresave.tensors.storages import Collector
from suresave.tensors.tracing import Unsaveable

Unpicklable = Literal["raise", "drop"]

_LARGEST_ALIGNMENT = 1 << 15  # the padding has to fit a 16-bit field
_FATES = {
    "none": "None is saved in its place",
    "state_dict": "its state_dict() is saved in its place",
    "contents": "its contents are saved without their class",
}
_DRAGGED_FROM_BYTES = 1 << 19
_DRAGGED_BELOW_SHARE = 0.25


@dataclass(frozen=True)
class Plan:
    """What a save of a state would write."""

    nbytes: int
    """Exactly the size of the file."""
    dropped: list[str]
    """The key paths of the values that cannot be pickled, and would be replaced."""
    warnings: list[str]


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    payload: TensorPayload
    alteration: Alteration | None = None


def prepare(
    state: object,
    unpicklable: Unpicklable,
    shown: str,
    *,
    already_dropped: Sequence[Dropped] = (),
    last_record: tuple[str, int] | None = None,
) -> Prepared:
    """`shown` is what an error calls the target.

    `last_record` is the name and size of a record whose bytes the caller adds while streaming.
    """
    if unpicklable not in ("raise", "drop"):
        raise ValueError(f"unpicklable must be 'raise' or 'drop', not {unpicklable!r}.")
    handled = sys.exc_info()[1]  # a trainer that saves in a handler must still show its error
    try:
        pickled = pickle_state(state, drop=unpicklable == "drop")
    except Unsaveable as problem:
        raise unsaveable_error(problem, shown) from problem.__cause__ or handled
    collector, dropped = pickled.collector, [*already_dropped, *pickled.dropped]
    # The pickle is first, so that what is left of a cut file can be salvaged. There is no
    # .format_version, which would make torch compute the offsets that its own layout has.
    small_records = {
        "data.pkl": pickled.data,
        "byteorder": memoryview(sys.byteorder.encode()),
        "version": memoryview(b"3\n"),
        manifest.RECORD_NAME: memoryview(manifest.encode(dropped)),
    }
    names = [*small_records, *(f"data/{key}" for key in range(len(collector.storages)))]
    sizes = [*map(len, small_records.values()), *collector.sizes]
    sources: list[Source] = [*small_records.values()]
    sources += (
        (s, device, 0) for s, device in zip(collector.storages, collector.devices, strict=True)
    )
    if last_record is not None:
        names.append(last_record[0])
        sizes.append(last_record[1])
        sources.append(memoryview(bytes(last_record[1])))
    alignment = min(max(private.storage_alignment(), TORCH_ALIGNMENT), _LARGEST_ALIGNMENT)
    layout = ArchiveLayout(names, sizes, alignment)
    warnings = [*map(_warning, dropped), *warnings_about(state, collector)]
    return Prepared(
        Plan(layout.nbytes, [value.key for value in dropped], warnings),
        TensorPayload(layout.nbytes, sources, layout.data_offsets, sizes, layout.framer),
        pickled.alteration,
    )


def unsaveable_error(problem: Unsaveable, shown: str) -> CheckpointError:
    kind = UnpicklableError if problem.cause == "unpicklable" else CheckpointError
    message = f"Cannot save {shown}: {SUMMARIES[problem.cause]}.\n{problem}\nNothing was written."
    return also(kind(problem.cause, message), problem.stock_kind)


def explain_alteration(alteration: Alteration, shown: str) -> str:
    value = alteration.dropped
    return (
        f"Cannot save {shown}: {SUMMARIES['unpicklable']}.\n"
        f"{value.key} ({value.type}) is refused: {phrasing.printable(value.reason)}\n"
        "Leaving it out would change a model or the saved object itself, so nothing was written.\n"
        "Save a state_dict() in its place, or define it at the top level of a module."
    )


def _warning(value: Dropped) -> str:
    reason = phrasing.printable(value.reason)
    return f"{value.key} ({value.type}) cannot be pickled, so {_FATES[value.saved_as]}: {reason}"


def warnings_about(state: object, collector: Collector) -> list[str]:
    dragged = _dragged_storages(collector)
    if not (dragged or collector.has_empty_vectors):
        return []
    placeholders, views = [], []
    for keys, tensor in walking.tensors_in(state):
        if isinstance(tensor, torch.Tensor):
            if _is_placeholder(keys, tensor):
                placeholders.append(keypaths.spell(keys))
            elif walking.data_identity(tensor) in dragged:
                views.append(keypaths.spell(keys))
    warnings = []
    if placeholders:
        warnings.append(
            f"{phrasing.listing(placeholders)}: the shape is [0]. ZeRO-3 leaves such placeholders "
            "for weights that it has sharded, so this file may hold no weights. Gather them first, "
            "or save through DeepSpeed."
        )
    if dragged:
        viewed, held = (phrasing.size(sum(part)) for part in zip(*dragged.values(), strict=True))
        warnings.append(
            f"{phrasing.listing(views) or 'Some tensors'}: a view of {viewed} drags {held} of "
            "storage into the file. Save a .clone() to leave the rest out."
        )
    return warnings


def _dragged_storages(collector: Collector) -> dict[int, tuple[int, int]]:
    """By identity, the bytes in view and in all of each storage that is mostly out of view."""
    dragged = {}
    for storage in collector.storages:
        if (nbytes := storage.nbytes()) >= _DRAGGED_FROM_BYTES:
            identity = private.storage_identity(storage)
            viewed = collector.viewed_bytes.get(identity, nbytes)
            if viewed < nbytes * _DRAGGED_BELOW_SHARE:
                dragged[identity] = viewed, nbytes
    return dragged


def _is_placeholder(keys: list[object], tensor: torch.Tensor) -> bool:
    with private.without_torch_function():
        if tensor.is_nested or tuple(tensor.size()) != (0,):
            return False
    # A state dict's tensors have lost DeepSpeed's attributes, and an empty buffer is common.
    name = keys[-1] if keys and isinstance(keys[-1], str) else ""
    return "ds_shape" in vars(tensor) or name.endswith(("weight", "bias"))
