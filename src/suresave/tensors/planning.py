"""Plans a file: a torch archive, safetensors, or bytes that are made already. It does no I/O.

It pickles the structure, checks the storages, places every record, and warns of a state that is
probably not what its owner thinks.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch

from suresave import phrasing
from suresave.errors import SUMMARIES, CheckpointError, UnpicklableError, also
from suresave.formats import keypaths, manifest, safetensors_header
from suresave.formats.archive_writer import TORCH_ALIGNMENT, ArchiveLayout
from suresave.formats.manifest import Dropped
from suresave.tensors import private, storages, walking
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
    pickled: bytes | None = None  # of an archive, with its large values empty
    tensor_bytes: int = -1  # and those of large values, unless its bytes were made already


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
        pickled.outline,
        sum(collector.sizes) + collector.large_values.nbytes,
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


def prepare_bytes(data: memoryview) -> Prepared:
    return _prepared([data], [len(data)])


def prepare_safetensors(tensors: Any, metadata: Any, shown: str) -> Prepared | None:
    """None for input that the library refuses or treats specially: it is the better judge."""
    if not (
        sys.byteorder == "little"
        and isinstance(tensors, dict)
        and all(_is_plain(name, tensor) for name, tensor in tensors.items())
        and (metadata is None or _is_text_table(metadata))
    ):
        return None
    for name, tensor in tensors.items():
        needed = storages.reach(tensor, tensor.numel()) * tensor.element_size()
        if tensor.numel() and needed > (held := tensor.untyped_storage().nbytes()):
            bad = storages.hollow(tensor, needed, held)
            problem = Unsaveable(bad.cause, keypaths.spell([name]), bad.problem, bad.advice)
            raise unsaveable_error(problem, shown)
    if _any_overlap(tensors):
        return None
    entries = [
        safetensors_header.Entry(
            name, _dtype_name(t), tuple(t.size()), t.numel() * t.element_size()
        )
        for name, t in tensors.items()
    ]
    header, ordered = safetensors_header.lay_out(entries, metadata)
    sources: list[Source] = [memoryview(header)]
    for tensor in (tensors[entry.name] for entry in ordered):
        start = tensor.storage_offset() * tensor.element_size()
        sources.append((tensor.untyped_storage(), tensor.device, start))
    sizes = [entry.nbytes for entry in ordered]
    return replace(_prepared(sources, [len(header), *sizes]), tensor_bytes=sum(sizes))


def _prepared(sources: list[Source], sizes: list[int]) -> Prepared:
    *offsets, nbytes = accumulate(sizes, initial=0)
    return Prepared(Plan(nbytes, [], []), TensorPayload(nbytes, sources, offsets, sizes))


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_plain(name: object, tensor: Any) -> bool:
    return (
        isinstance(name, str)
        and name != "__metadata__"
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and _dtype_name(tensor) in safetensors_header.DTYPES
    )


def _is_text_table(metadata: object) -> bool:
    return isinstance(metadata, dict) and all(
        isinstance(key, str) and isinstance(value, str) for key, value in metadata.items()
    )


def _any_overlap(tensors: Mapping[str, torch.Tensor]) -> bool:
    spans = sorted(
        (private.storage_identity(t.untyped_storage()), t.data_ptr(), t.numel() * t.element_size())
        for t in tensors.values()
        if t.numel()
    )
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in pairwise(spans))
