"""A run's folder: its checkpoints, and the one that a resume would take."""

import os
from dataclasses import dataclass
from typing import Literal

from suresave import phrasing
from suresave.errors import BadFileError
from suresave.formats import labels
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.labels import NewerRelease
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.folders import find_checkpoints
from suresave.repair.inspection import refusal
from suresave.repair.shard_reports import size_of, verify_shards
from suresave.repair.survey import Problem
from suresave.repair.surveying import problem_of
from suresave.repair.verdicts import Verdict, verify_file

Health = Literal["finite", "non-finite", "damaged", "unreadable"]

_LARGEST_NUMBER = 1e308
_FOREIGN = "not-a-checkpoint"


@dataclass(frozen=True)
class Saved:
    path: str
    step: int
    time: float | None
    nbytes: int
    metrics: dict[str, float | str | None]
    health: Health
    interrupted: bool
    problems: list[str]


@dataclass(frozen=True)
class Run:
    checkpoints: list[Saved]  # the oldest first
    resume: Saved | None


def inspect_run(folder: str, stages: Stages = no_progress, *, verb: str = "inspect") -> Run:
    """Reads the labels, and verifies only what a resume would: up to the first that is usable."""
    try:
        checkpoints = labels.list_checkpoints(folder)
    except OSError as error:
        raise refusal(verb, folder, [problem_of(error)]) from error
    if not checkpoints:
        raise _not_a_run(folder, verb)
    failures = {found.path: _failure(found) for found in checkpoints}
    chosen = None
    for checkpoint in labels.resume_order(checkpoints):
        path = checkpoint.path
        if checkpoint.is_finite:
            verdict = (verify_shards if checkpoint.is_sharded else verify_file)(path, stages)
            if verdict.is_sound:
                chosen = path
                break
            failures[path] = verdict
        failure = failures[path]
        # A resume passes over only what is gone, or is the checkpoint's own fault.
        is_outside_fault = failure and failure.status != "damaged" and failure.cause != _FOREIGN
        if (is_outside_fault and os.path.exists(path)) or isinstance(
            checkpoint.problem, NewerRelease
        ):
            break
    described = {found.path: _describe(found, failures[found.path]) for found in checkpoints}
    return Run(list(described.values()), described[chosen] if chosen else None)


def _not_a_run(folder: str, verb: str) -> BadFileError:
    paths = [found for found in find_checkpoints(folder) if isinstance(found, str)]
    names = phrasing.listing([phrasing.printable(os.path.relpath(path, folder)) for path in paths])
    advice = (
        f"Name a checkpoint in it: {names}." if paths else "It holds no other checkpoint either."
    )
    return BadFileError(
        "not-a-checkpoint",
        f"Cannot {verb} {phrasing.printable(folder)}: no Checkpointer has saved in this folder.\n"
        + advice,
    )


def _failure(checkpoint: Checkpoint) -> Verdict | None:
    error = checkpoint.problem
    if error is None:
        return None
    problem = (
        Problem(error.cause, str(error)) if isinstance(error, BadFileError) else problem_of(error)
    )
    return Verdict.failing(checkpoint.path, None, [problem])


def _describe(checkpoint: Checkpoint, failure: Verdict | None) -> Saved:
    label = checkpoint.label
    health: Health = "finite"
    problems = []
    if failure:
        health = "damaged" if failure.status == "damaged" else "unreadable"
        problems = failure.problems
    elif label and label.non_finite:
        health = "non-finite"
        names = [phrasing.printable(name) for name in label.non_finite if isinstance(name, str)]
        problems = [f"It has NaN or infinite values in {phrasing.listing(names)}."]
    return Saved(
        path=checkpoint.path,
        step=checkpoint.step,
        time=_finite(label.time) if label else None,
        nbytes=size_of(checkpoint.path),
        metrics={
            name: value if isinstance(value, str) else _finite(value)
            for name, value in (label.metrics if label else {}).items()
        },
        health=health,
        interrupted=checkpoint.interrupted,
        problems=problems,
    )


def _finite(value: object) -> float | None:
    return value if isinstance(value, (int, float)) and abs(value) < _LARGEST_NUMBER else None
