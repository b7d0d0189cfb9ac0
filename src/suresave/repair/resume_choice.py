"""Which checkpoint a run goes on from: the newest that is whole, undamaged and finite.

It changes nothing on the disk, and runs no code from a file.
"""

import glob
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from suresave import phrasing
from suresave.errors import BadFileError, Cause, CheckpointError
from suresave.formats import layouts, recognition
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.dcp_metadata import Shard
from suresave.formats.labels import NewerRelease
from suresave.formats.pickle_nodes import Node, by_name
from suresave.repair import finite_values
from suresave.repair.candidates import candidates_among, candidates_in, is_note
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.damage import OWN_FAULTS, Problem, Scan, problem_of
from suresave.repair.file_scan import open_scan
from suresave.repair.tensor_roles import role_of
from suresave.repair.verification import (
    Verdict,
    find_checkpoints,
    verify_file,
    verify_scan,
    verify_shards,
)
from suresave.storage import folders, temporary_files

__all__ = [
    "Choice",
    "Rejection",
    "candidates_among",
    "candidates_in",
    "choose",
    "lacks_for_lightning",
    "lightning_contents",
]

Shapes = dict[str, tuple[int, ...]]

# What a save writes into its folder before any weights.
_PRELUDE = re.compile(
    rf"\w*config\.json|README\.md|{layouts.TRAINER_MARK}|{re.escape(temporary_files.PREFIX)}.*\.tmp"
)
# Of Lightning's sharded checkpoints: FSDP's, and DeepSpeed's.
_MAIN_FILES = "meta.pt", "checkpoint/*mp_rank_00_model_states.pt"
_MOST_NAMED = 3
_MOST_REASONS = 5


@dataclass(frozen=True)
class Rejection:
    checkpoint: Checkpoint
    cause: Cause
    problems: list[str]  # whole sentences
    is_sound: bool = False  # but its trainer cannot resume from it

    @property
    def path(self) -> str:
        return self.checkpoint.path


@dataclass(frozen=True)
class Choice:
    taken: Checkpoint | None
    passed_over: list[Rejection]  # the newest first
    # One that may well be sound, but cannot be read now. Nothing older is taken in its place.
    obstacle: Rejection | None = None
    shapes: Shapes = field(default_factory=dict)  # of the weights in the one taken, where known

    @property
    def rejections(self) -> list[Rejection]:
        return [*self.passed_over, *filter(None, [self.obstacle])]

    def refusal(self, place: str) -> CheckpointError | None:
        """Why the run must not start. None if it has a checkpoint, or nothing to lose."""
        if self.obstacle is not None:
            return CheckpointError(
                self.obstacle.cause,
                f"Cannot resume from {phrasing.printable(self.obstacle.path)}: it cannot be read.\n"
                f"{self.obstacle.problems[0]}\n"
                "It may well be whole, so no older one was taken. Put that right and start again, "
                "or move it away to go on without it.",
            )
        if self.taken is not None or all(_is_empty(each.path) for each in self.passed_over):
            return None
        count = len(self.passed_over)
        found = (
            f"none of its {count:,} checkpoints is" if count > 1 else "its only checkpoint is not"
        )
        lines = [
            f"Cannot resume from {phrasing.printable(place)}: {found} usable.",
            *(
                f"{phrasing.printable(each.path)}: {each.problems[0]}"
                for each in self.passed_over[:_MOST_REASONS]
            ),
        ]
        if any(each.cause in ("truncated-file", "corrupt-file") for each in self.passed_over):
            lines.append("`suresave salvage` recovers what is left of a damaged file.")
        them = "them" if count > 1 else "it"
        lines.append(f"Nothing was changed. To start from step 0, move {them} to another folder.")
        return CheckpointError(self.passed_over[0].cause, "\n".join(lines))


def choose(
    candidates: Sequence[Checkpoint],
    stages: Stages = no_progress,
    *,
    lacks: Callable[[str], str | None] | None = None,
) -> Choice:
    """Verifies from the last of `candidates` on, up to the first that is usable.

    `lacks` says, in a sentence, why the trainer cannot resume from one that is sound.
    """
    passed_over: list[Rejection] = []
    for candidate in reversed(candidates):
        shapes: Shapes = {}
        rejection = rejection_on_record(candidate) or _examine(candidate, shapes, stages)
        if rejection is None and lacks is not None and (reason := lacks(candidate.path)):
            rejection = Rejection(candidate, "incomplete-directory", [reason], is_sound=True)
        if rejection is None:
            return Choice(candidate, passed_over, shapes=shapes)
        is_outside_fault = rejection.cause not in OWN_FAULTS and not _is_gone(candidate.path)
        if is_outside_fault or isinstance(candidate.problem, NewerRelease):
            return Choice(None, passed_over, rejection)
        passed_over.append(rejection)
    return Choice(None, passed_over)


def lacks_for_lightning(path: str) -> str | None:
    """It refuses to resume from what it has saved with `save_weights_only`."""
    top = lightning_contents(path)
    if "pytorch-lightning_version" in top and "lr_schedulers" not in top:
        return "It holds only the weights, and no optimizer state."
    return None


def lightning_contents(path: str) -> dict[str, Node]:
    """The top level of such a checkpoint, without running any of it. Empty if unreadable."""
    inner = (file for name in _MAIN_FILES for file in glob.glob(f"{glob.escape(path)}/{name}"))
    with suppress(OSError), open_scan(next(inner, path), direct=False) as scan:
        return by_name(scan.pickle.root) if scan.pickle else {}
    return {}


def rejection_on_record(checkpoint: Checkpoint) -> Rejection | None:
    """By what its listing has shown."""
    if checkpoint.problem is not None:
        cause, text = problem_of(checkpoint.problem)
        return Rejection(checkpoint, cause, [text])
    if checkpoint.label is not None and checkpoint.label.non_finite:
        names = [name for name in checkpoint.label.non_finite if isinstance(name, str)]
        return Rejection(checkpoint, "non-finite", [_not_finite(names).text])
    return None


def _examine(checkpoint: Checkpoint, shapes: Shapes, stages: Stages) -> Rejection | None:
    path = checkpoint.path
    if checkpoint.label is not None:  # which tells whether it is finite
        verdict = (verify_shards if checkpoint.is_sharded else verify_file)(path, stages)
        return Rejection(checkpoint, verdict.cause, verdict.problems) if verdict.cause else None
    for found in [*_contents(path), *checkpoint.beside]:
        verdict = found if isinstance(found, Verdict) else _verify(found, path, shapes, stages)
        if verdict.cause is not None:
            home = path if os.path.isdir(path) else os.path.dirname(os.path.abspath(path))
            part = phrasing.printable(os.path.relpath(verdict.path, home))
            where = "" if verdict.path == path else f"{part}: "
            return Rejection(checkpoint, verdict.cause, [where + text for text in verdict.problems])
    if not checkpoint.is_whole:
        return Rejection(checkpoint, "incomplete-directory", ["Its save did not finish."])
    return None


def _contents(path: str) -> list[str | Verdict]:
    """What is known without reading comes first."""
    if _is_empty(path):
        why = "Its save ended before any weights were written."
        return [Verdict.failing(path, None, [Problem("incomplete-directory", why)])]
    found = find_checkpoints(path)
    if all(isinstance(each, Verdict) and each.cause == "not-a-checkpoint" for each in found):
        return [file for file in folders.files_in(path) if not is_note(file)] or found
    return sorted(found, key=lambda each: isinstance(each, str))


def _verify(path: str, checkpoint: str, shapes: Shapes, stages: Stages) -> Verdict:
    """Adds to `shapes` those of the model itself, and not of a second one beside it."""
    non_finite: list[str] = []
    folder, name = os.path.split(path)
    is_model = path == checkpoint or (folder == checkpoint and "model" in name)

    def look_at(shard: Shard, scan: Scan) -> None:
        if len(non_finite) < _MOST_NAMED and not finite_values.is_shard_finite(shard.name, scan):
            non_finite.append(shard.name)

    try:
        if os.path.isdir(path):
            verdict = verify_shards(path, stages, look_at)
        else:
            # Through the page cache, where the trainer's load then finds it.
            with open_scan(path, direct=False) as scan:
                verdict = verify_scan(path, scan, stages)
                if verdict.is_sound:
                    keys = finite_values.non_finite_keys(scan, is_model=is_model)
                    non_finite += islice(keys, _MOST_NAMED)
                    for entry in scan.entries if is_model else ():
                        if role_of(entry.steps) == "weights":
                            shapes.setdefault(entry.key, entry.tensor.shape)
    except (BadFileError, OSError) as error:
        return Verdict.failing(path, None, [problem_of(error)])
    if verdict.cause == "not-a-checkpoint" and not os.path.isdir(path):
        return _of_another_format(verdict)
    return Verdict.failing(path, None, [_not_finite(non_finite)]) if non_finite else verdict


def _of_another_format(verdict: Verdict) -> Verdict:
    """A trainer may save with pickle, numpy or zipfile. Only the end of those can be checked."""
    path = verdict.path
    is_whole = recognition.is_whole(path)
    if is_whole is False:
        return Verdict.failing(path, None, [Problem("truncated-file", "It is cut short.")])
    if path.endswith(".safetensors") or (not is_whole and path.endswith((".pt", ".pth", ".ckpt"))):
        return verdict
    return Verdict(path, None, "unverified", None, [])


def _not_finite(names: list[str]) -> Problem:
    listed = phrasing.listing([phrasing.printable(name) for name in dict.fromkeys(names)])
    return Problem("non-finite", f"It has NaN or infinite values in {listed}.")


def _is_empty(path: str) -> bool:
    """Of a folder that a save had only just made."""
    try:
        return all(map(_PRELUDE.fullmatch, os.listdir(path)))
    except OSError:
        return False


def _is_gone(path: str) -> bool:
    """Deleted since it was listed, and not out of reach with its whole folder."""
    folder, name = os.path.split(os.path.abspath(path))
    names = folders.names_in(folder)
    return bool(names) and name not in names
