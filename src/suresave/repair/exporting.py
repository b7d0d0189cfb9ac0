"""`export`: makes one file from a sharded folder, or from a part of any checkpoint."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice

from suresave import phrasing
from suresave.errors import BadFileError, CheckpointError
from suresave.formats import (
    dcp_metadata,
    dtypes,
    keypaths,
    labels,
    limits,
    manifest,
    pickle_nodes,
    safetensors_header,
    strided_reader,
)
from suresave.formats.archive_reader import PICKLE_NAME, STORAGE_PREFIX
from suresave.formats.pickle_nodes import HOLDERS, Dict, Node, Storage, is_count
from suresave.formats.pickle_writer import PickleWriter
from suresave.formats.pickled_tensors import Entry, children, outline
from suresave.formats.strided_reader import Block
from suresave.repair import copying, shard_scan
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.copying import Inflater
from suresave.repair.damage import WrongRequest, problem_of, refusal
from suresave.repair.export_sources import FileSource, ShardedSource, Source, Unusable
from suresave.repair.inspection import inspect_labelled_run
from suresave.storage import pipeline, targets
from suresave.storage.pipeline import CopiedPayload, Piece
from suresave.storage.reading import Extent

_MOST_SUGGESTED = 10
_MOST_CONSIDERED = 100_000


@dataclass(frozen=True)
class Export:
    """Every key is as the new file has it."""

    source: str  # the checkpoint that was read
    nbytes: int
    tensors: list[str]
    tied: list[list[str]]
    ties_are_kept: bool  # else each of the tied keys has its own copy
    left_out: list[str]  # what is no tensor has no place in safetensors
    is_checked: bool
    warnings: list[str]


def export(path: str, output: str, key: str | None = None, stages: Stages = no_progress) -> Export:
    """Raises a CheckpointError, and writes nothing, unless all that is asked for is whole."""
    targets.refuse_url(path, "export")
    target = targets.resolve_path(output)
    _require_other_file(path, output)
    path, warnings = _checkpoint_in(path, stages)
    is_sharded = os.path.isdir(path)
    # torch.load hands a path with this suffix to safetensors, whatever the file holds.
    is_flat = output.endswith(".safetensors")
    with ExitStack() as stack:
        inflater = Inflater(target, stack)
        try:
            source: Source = (
                ShardedSource(path, stack) if is_sharded else FileSource(path, stack, inflater)
            )
            part = source.root if key is None else _select(source.root, key)
            source.check(part, stages)
            lay_out = _as_safetensors if is_flat else _as_archive
            payload, tensors, left_out = lay_out(source, part, key)
            names = {id(entry): name for name, entry in tensors}
            tied = source.tied([entry for _, entry in tensors])
        except Unusable as error:
            raise refusal("export", path, error.problems) from None
        except (BadFileError, OSError) as error:
            raise refusal("export", path, [problem_of(error)]) from error
        warnings += copying.write_copy(payload, target, stages, source.require_unchanged)
    if source.problems:
        shown = phrasing.printable(path)
        warnings.append(
            f"What was exported is whole, but {shown} is not. {source.problems[0].text}"
        )
    return Export(
        source=path,
        nbytes=payload.nbytes,
        tensors=[name for name, _ in tensors],
        tied=[[names[id(entry)] for entry in group] for group in tied],
        ties_are_kept=not (is_flat or is_sharded),
        left_out=left_out,
        is_checked=source.is_checked,
        warnings=warnings,
    )


def _require_other_file(path: str, output: str) -> None:
    inputs = [path]
    with suppress(OSError):  # a file, or a folder whose refusal is yet to come
        inputs += [checkpoint.path for checkpoint in labels.list_checkpoints(path)]
    folder, name = os.path.split(targets.real_path(output))
    is_part = shard_scan.is_part(name) or name.endswith(dcp_metadata.FILE_NAME)
    if any(
        copying.is_same_file(each, output) or (is_part and copying.is_same_file(each, folder))
        for each in inputs
    ):
        raise WrongRequest(
            f"The output would replace the input {phrasing.printable(path)}, or a part of it. "
            "Give it another name."
        )


def _checkpoint_in(path: str, stages: Stages) -> tuple[str, list[str]]:
    """For a run's folder the checkpoint that a resume would take, and why not a newer one."""
    if not os.path.isdir(path) or shard_scan.is_sharded(path):
        return path, []
    run = inspect_labelled_run(path, stages, "export")
    newer = run.checkpoints[run.checkpoints.index(run.resume) + 1 if run.resume else 0 :]
    reasons = [
        f"{os.path.basename(saved.path)}: "
        + (saved.problems[0] if saved.problems else "It was saved in mid-step.")
        for saved in reversed(newer)
        if saved.problems or saved.interrupted
    ]
    if run.resume is None:
        headline = f"Cannot export {phrasing.printable(path)}: a resume would find nothing to use."
        raise CheckpointError("not-a-checkpoint", "\n".join([headline, *reasons[:5]]))
    return run.resume.path, [f"Passing over {reason}" for reason in reasons]


_Layout = tuple[CopiedPayload, list[tuple[str, Entry]], list[str]]


def _as_safetensors(source: Source, part: Node, key: str | None) -> _Layout:
    if source.byteorder != b"little":
        raise WrongRequest("It is big-endian, which safetensors cannot be. Export to a .pt file.")
    tensors, left_out = _flattened(part, key or "tensor")
    # transformers refuses a file that does not name its framework.
    metadata = {"format": "pt"} | (source.metadata or {})
    return _flat_file(tensors, source.extent, metadata), [*tensors.items()], left_out


def _as_archive(source: Source, part: Node, key: str | None) -> _Layout:
    entries = outline(part)
    for entry in entries:
        if entry.tensor.dtype in dtypes.PACKED_BITS:
            raise WrongRequest(
                f"torch has no dtype {entry.tensor.dtype}. Export to a .safetensors file."
            )
    numbers: dict[object, str] = {}
    data: dict[str, list[Piece]] = {}

    def persistent_id(storage: Storage) -> Node:
        elements = storage.window[1] if storage.window else storage.elements
        number = numbers.setdefault((storage.key, storage.window), str(len(numbers)))
        data[STORAGE_PREFIX + number] = [source.extent(storage)]
        return "storage", storage.kind, number, "cpu", elements

    records: dict[str, list[Piece]] = {
        PICKLE_NAME: PickleWriter({}, persistent_id).write(part, source.protocol),
        "byteorder": [source.byteorder],
        "version": [copying.ARCHIVE_VERSION],
        manifest.RECORD_NAME: [manifest.encode(_dropped_under(source.dropped, key))],
    }
    if source.label and key is None:
        records[labels.LABEL_RECORD] = [source.label]
    return copying.archive_of(records | data), [(entry.key, entry) for entry in entries], []


def _dropped_under(dropped: list[manifest.Dropped], key: str | None) -> list[manifest.Dropped]:
    if key is None:
        return dropped
    return [
        replace(value, key=value.key[len(key) :].removeprefix("."))
        for value in dropped
        if value.key.startswith((key + ".", key + "["))
    ]


_INDEX = re.compile(r"\[(\d+)\]$")
_RESERVED_NAME = "__metadata__"
_ADVICE = "Export to a .pt file, or choose a part with --key."


def _flattened(root: Node, name_of_root: str) -> tuple[dict[str, Entry], list[str]]:
    """The tensors by their dotted names, and the key paths of all other values."""
    tensors: dict[str, Entry] = {}
    others = []
    budget = limits.Budget(limits.METADATA_BYTES, "characters in its keys")
    for keys, node in _leaves(root):
        names = [key if isinstance(key, str) else _spelt(key) for key in keys]
        entries = outline(node) if type(node) in HOLDERS else []
        budget.spend(sum(map(len, names)) * (1 + len(entries)))
        if not entries:
            others.append(keypaths.spell(key if _is_plain(key) else "?" for key in keys))
        for entry in entries:
            inside = [_INDEX.sub(r"\1", step).removeprefix(".") for step in entry.steps]
            name = ".".join(names + inside) or name_of_root
            if name in tensors or name == _RESERVED_NAME or re.search("[\ud800-\udfff]", name):
                raise WrongRequest(
                    f"The name {phrasing.printable(name[:200])} is taken, or is none that "
                    f"safetensors allows. {_ADVICE}"
                )
            tensors[name] = entry
        if len(tensors) > limits.RECORDS:
            raise limits.exceeded(limits.RECORDS, "tensors")
    return tensors, others


def _is_plain(key: Node) -> bool:
    return key is None or is_count(key) or isinstance(key, (str, bool, float))


def _spelt(key: Node) -> str:
    return str(key) if _is_plain(key) or (type(key) is int and is_count(-key)) else "?"


def _leaves(root: Node) -> Iterator[tuple[tuple[Node, ...], Node]]:
    """Each value that is neither a dict nor a list of anything but scalars, with its keys."""
    budget = limits.Budget(limits.PICKLE_OPCODES, "values")
    waiting: list[tuple[tuple[Node, ...], Node]] = [((), root)]
    while waiting:
        keys, node = waiting.pop()
        inside = pickle_nodes.pairs(node)
        if type(node) in (list, tuple):
            budget.spend(len(node))
            inside = list(enumerate(node)) if HOLDERS.intersection(map(type, node)) else None
        if not inside:
            if type(node) in HOLDERS and type(node) not in (list, tuple):
                budget.spend(sum(1 for _ in pickle_nodes.reachable(node)))
            yield keys, node
            continue
        if len(keys) > limits.NESTING:
            raise limits.exceeded(limits.NESTING, "levels of nesting")
        budget.spend(len(inside) * (1 + len(keys)))
        waiting += [((*keys, key), value) for key, value in reversed(inside)]


def _flat_file(
    tensors: dict[str, Entry], extent_of: Callable[[Storage], Extent], metadata: dict[str, str]
) -> CopiedPayload:
    """Each name gets data of its own, as the format has no way to share any."""
    if not tensors:
        raise WrongRequest("There is no tensor in it, and safetensors holds nothing else.")
    extents = {name: _values(name, entry, extent_of) for name, entry in tensors.items()}
    entries = [
        safetensors_header.Entry(name, entry.tensor.dtype, entry.tensor.shape, extents[name].nbytes)
        for name, entry in tensors.items()
    ]
    header, ordered = safetensors_header.lay_out(entries, metadata)
    if len(header) > limits.JSON_BYTES:
        raise WrongRequest(f"It has more tensors than safetensors can list. {_ADVICE}")
    return pipeline.plain_file_of([header, *(extents[entry.name] for entry in ordered)])


def _values(name: str, entry: Entry, extent_of: Callable[[Storage], Extent]) -> Extent:
    tensor, shown = entry.tensor, phrasing.printable(name[:200])
    if len(tensor.views) != 1 or (strides := tensor.views[0].strides) is None:
        raise WrongRequest(
            f"safetensors cannot hold {shown}, which is no plain dense tensor: it may be sparse, "
            f"quantized, conjugated, a meta tensor or one rank's DTensor. {_ADVICE}"
        )
    if not (safetensors_header.is_torch_dtype(tensor.dtype) or tensor.dtype in dtypes.PACKED_BITS):
        raise WrongRequest(f"safetensors cannot hold {shown}, which is {tensor.dtype}. {_ADVICE}")
    view = tensor.views[0]
    extent = extent_of(view.storage).part(view.start_byte, view.stop_byte - view.start_byte)
    if view.is_plain:
        return extent
    block = Block((0,) * len(view.shape), view.shape, strides, extent)
    return strided_reader.gathered(view.shape, dtypes.nbytes(view.dtype, 1), [block])


def _select(root: Node, key: str) -> Node:
    """The part that a key path names, spelt as `inspect` shows it.

    A key may also end between the dots of a state dict's names, and so take off a prefix.
    """
    wanted = key if key.startswith("[") else "." + key
    budget = limits.Budget(limits.PICKLE_OPCODES, "values")
    visited = [(root, wanted)]
    seen: set[tuple[int, int]] = set()
    for node, rest in visited:  # which grows
        for step, child in _steps(node):
            budget.spend(1)
            if step == rest:
                return child
            leads_there = rest.startswith(step) and rest[len(step)] in ".["
            place = id(child), len(rest) - len(step)
            if leads_there and type(child) in HOLDERS and place not in seen:
                seen.add(place)
                visited.append((child, rest[len(step) :]))
    nearest_first = sorted(visited, key=lambda pair: len(pair[1]))
    for node, rest in nearest_first:
        prefix = rest.removeprefix(".") + "."
        pairs = pickle_nodes.by_name(node).items() if pickle_nodes.pairs(node) else ()
        under = [(name[len(prefix) :], value) for name, value in pairs if name.startswith(prefix)]
        if under:
            return Dict([part for pair in under for part in pair])
    shortest = len(nearest_first[0][1])
    holders = [node for node, rest in nearest_first if len(rest) == shortest]
    raise _no_such_key(key, wanted[: len(wanted) - shortest].removeprefix("."), holders)


def _steps(node: Node) -> Iterator[tuple[str, Node]]:
    if type(node) in (list, tuple):
        return ((keypaths.step(index), item) for index, item in enumerate(node))
    return children(node)


def _no_such_key(key: str, reached: str, holders: list[Node]) -> WrongRequest:
    steps = (step for node in holders for step, _ in islice(_steps(node), _MOST_CONSIDERED))
    names = dict.fromkeys(step.removeprefix(".").partition(".")[0] for step in steps if step)
    names.pop("_metadata", None)
    there = phrasing.listing(list(names), _MOST_SUGGESTED) or "no keys"
    where = f"Under {phrasing.printable(reached)}" if reached else "At the top"
    return WrongRequest(f"The checkpoint has no key {key!r}. {where} it has {there}.")
