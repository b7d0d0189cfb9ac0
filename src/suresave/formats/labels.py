"""A `Checkpointer`'s folder. It has no index: each checkpoint carries its own label."""

import json
import math
import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import accumulate
from typing import Any

from suresave.errors import BadFileError
from suresave.formats.archive_reader import Archive, DamagedRecord
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.identify import HEAD_BYTES, identify
from suresave.storage.reading import open_reader

LABEL_RECORD = "suresave/checkpoint.json"  # in a single file
LABEL_FILE = "suresave.json"  # in a folder of shards
FRAME_FILE = "suresave.pt"  # beside it: the state without its tensors, and each rank's own
OWN_KEY = "suresave"  # the one top-level name in a checkpoint that is not the user's
VERSION = 1

_NAME = re.compile(r"(step|interrupted)-(\d{8,})(\.rescued-[\w-]+)?(\.pt)?")
_MOST_LABEL_BYTES = 16 << 20
_TYPES: dict[str, type | tuple[type, ...]] = {
    "sequence": int,
    "step": int,
    "time": (int, float),
    "folder": str,
    "metrics": dict,
    "non_finite": list,
    "weights_crc": (int, type(None)),
    "interrupted": (str, type(None)),
    "world_size": int,
    "keep": list,
}


@dataclass(frozen=True)
class Label:
    sequence: int  # counts a run's saves; names and clocks can both go backwards
    step: int
    time: float  # seconds since 1970
    folder: str  # the run's, which tells apart the copies in a shared rescue folder
    metrics: dict[str, float | str | None] = field(default_factory=dict)  # None for NaN or inf
    non_finite: list[str] = field(default_factory=list)  # the first few such weights
    weights_crc: int | None = None  # equal for equal weights
    interrupted: str | None = None  # the exception that ended the run in mid-step
    world_size: int = 1
    keep: list[Any] = field(default_factory=list)  # the run's rules, by which a mirror goes

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}).encode()


def name_of(step: int, *, interrupted: bool = False, sharded: bool = False) -> str:
    return f"{'interrupted' if interrupted else 'step'}-{step:08}{'' if sharded else '.pt'}"


def is_named_so(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def list_checkpoints(folder: str, *, rescued: bool = False) -> list[Checkpoint]:
    """Those that bear a checkpoint's name, the oldest first. It reads only their labels."""
    found = []
    for name in os.listdir(folder):
        match = _NAME.fullmatch(name)
        if match and bool(match[3]) == rescued:
            path = os.path.join(folder, name)
            if match[4] or not os.path.isfile(path):
                found.append(_examine(path, int(match[2]), match[1] == "interrupted"))
    return oldest_first(found)


def oldest_first(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """By sequence number. One without a label is placed by its step."""

    labelled = sorted((c.step, c.label.sequence) for c in checkpoints if c.label)
    highest = list(accumulate((sequence for _, sequence in labelled), max, initial=0))

    def place(checkpoint: Checkpoint) -> tuple[int, int, int]:
        if checkpoint.label is not None:
            return checkpoint.label.sequence, 0, 0
        return highest[bisect_right(labelled, (checkpoint.step, math.inf))], 1, checkpoint.step

    return sorted(checkpoints, key=place)


def resume_order(
    checkpoints: Sequence[Checkpoint], *, interrupted: bool = False
) -> list[Checkpoint]:
    """The order in which a resume tries them. It takes the first that is finite and verifies."""
    newest_first = oldest_first(checkpoints)[::-1]
    return newest_first if interrupted else sorted(newest_first, key=lambda c: c.interrupted)


def read_label(path: str) -> Label:
    if os.path.isdir(path):
        try:
            with open(os.path.join(path, LABEL_FILE), "rb") as file:
                return decode_label(file.read(_MOST_LABEL_BYTES))
        except FileNotFoundError:
            raise BadFileError("incomplete-directory", f"It has no {LABEL_FILE}.") from None
    with open_reader(path, direct=False) as reader:
        is_zip = identify(reader.read(0, HEAD_BYTES), reader.nbytes) == "zip"
        archive = Archive(reader) if is_zip else None
        record = archive.records.get(LABEL_RECORD) if archive else None
        if archive is None or record is None or record.nbytes > _MOST_LABEL_BYTES:
            raise BadFileError("not-a-checkpoint", "No Checkpointer wrote it.")
        try:
            return decode_label(archive.read(record))
        except DamagedRecord as damage:
            raise BadFileError("corrupt-file", f"Its label {damage.problem}.") from None


def decode_label(data: bytes) -> Label:
    """Fields that it does not know are ignored. A new version is one that must not be."""
    try:
        given: dict[str, Any] = json.loads(data)
        version = given["version"]
        if version > VERSION:
            raise NewerRelease(
                "not-a-checkpoint",
                f"A later release of suresave wrote it (format {version}). Upgrade suresave.",
            )
        known = {each.name: given[each.name] for each in fields(Label) if each.name in given}
        if not all(isinstance(value, _TYPES[name]) for name, value in known.items()):
            raise TypeError
        return Label(**known)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BadFileError("corrupt-file", "Its label cannot be read.") from None


class NewerRelease(BadFileError):
    """Not damage, so a resume must not fall back past it."""


def _examine(path: str, step: int, interrupted: bool) -> Checkpoint:
    """Its name has the last word on its step and its kind, as a user may rename it."""
    try:
        found = Checkpoint.labelled(path, read_label(path))
    except (BadFileError, OSError) as error:
        found = Checkpoint(path, is_whole=False, problem=dangling(path) or error)
    return replace(found, step=step, interrupted=interrupted)


def dangling(path: str) -> BadFileError | None:
    try:
        os.stat(path)
    except FileNotFoundError:
        with suppress(OSError):  # it is no link, and has just been deleted
            why = f"It is a link to {os.readlink(path)}, which does not exist."
            return BadFileError("not-a-checkpoint", why)
    except OSError:  # which says nothing about a link
        pass
    return None
