"""Makes one file from a sharded folder, or from a part of any checkpoint."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from suresave import phrasing
from suresave.errors import BadFileError, CheckpointError
from suresave.formats import dcp_metadata, dtypes, labels, manifest
from suresave.formats.archive_reader import PICKLE_NAME, STORAGE_PREFIX
from suresave.formats.pickle_nodes import Node, Storage
from suresave.formats.pickle_writer import PickleWriter
from suresave.formats.pickled_tensors import Entry, outline
from suresave.repair import copying, flattening, shard_folders
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.copying import Inflater, WrongRequest
from suresave.repair.export_sources import FileSource, ShardedSource, Source, Unusable
from suresave.repair.inspection import refusal
from suresave.repair.runs import inspect_run
from suresave.repair.selecting import select
from suresave.repair.survey import Problem
from suresave.repair.surveying import problem_of
from suresave.storage import targets, writer
from suresave.storage.pipeline import CopiedPayload, Piece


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
    target = targets.resolve_path(output)
    _require_other_file(path, output)
    path, warnings = _checkpoint_in(path, stages)
    is_sharded = os.path.isdir(path)
    # torch.load hands a path with this suffix to safetensors, whatever the file holds.
    is_flat = output.endswith(".safetensors")
    with ExitStack() as stack:
        inflater = Inflater(
            target.folder if isinstance(target, targets.PathTarget) else None, stack
        )
        try:
            source: Source = (
                ShardedSource(path, stack) if is_sharded else FileSource(path, stack, inflater)
            )
            part = source.root if key is None else select(source.root, key)
            source.check(part, stages)
            lay_out = _as_safetensors if is_flat else _as_archive
            payload, tensors, left_out = lay_out(source, part, key)
            names = {id(entry): name for name, entry in tensors}
            tied = source.tied([entry for _, entry in tensors])
        except Unusable as error:
            raise refusal("export", path, error.problems) from None
        except BadFileError as error:
            raise refusal("export", path, [Problem(error.cause, str(error))]) from error
        except OSError as error:
            raise refusal("export", path, [problem_of(error)]) from error
        progress = stages("Writing", payload.nbytes)

        def after_chunk(nbytes: int) -> None:
            source.require_unchanged()
            progress(nbytes)

        payload.after_chunk = after_chunk
        warnings += writer.write_file(payload, target, writer.Policy()).warnings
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
    is_part = shard_folders.is_part(name) or name.endswith(dcp_metadata.FILE_NAME)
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
    if not os.path.isdir(path) or shard_folders.is_sharded(path):
        return path, []
    run = inspect_run(path, stages, verb="export")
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
    tensors, left_out = flattening.flattened(part, key or "tensor")
    # transformers refuses a file that does not name its framework.
    metadata = {"format": "pt"} | (source.metadata or {})
    return flattening.as_safetensors(tensors, source.extent, metadata), [*tensors.items()], left_out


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
