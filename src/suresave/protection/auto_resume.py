"""Finds the checkpoint that a run goes on from, says so, and gives all ranks the one answer."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from suresave import events, phrasing
from suresave.errors import SUMMARIES, CheckpointError
from suresave.formats.checkpoint import Checkpoint
from suresave.repair import model_fit, resume_choice
from suresave.repair.resume_choice import Choice
from suresave.storage import folder_transaction

if TYPE_CHECKING:
    from suresave.protection.protected_run import Run

Shapes = Mapping[str, Sequence[int]]

# The absolute paths of those that this process has passed over. They stay on the disk, so a
# trainer's rotation must not take them for its newest.
passed_over: set[str] = set()


def choose(
    run: "Run",
    folder: str,
    *,
    candidates: Callable[[], Sequence[Checkpoint]] | None = None,
    shapes: Callable[[], Shapes | None] = lambda: None,
    lacks: Callable[[str], str | None] | None = None,
) -> str | None:
    """Call it on every rank. None if there is no checkpoint, so that the run starts.

    Rank 0 alone calls `candidates` (the oldest first) and `lacks`. All call `shapes`, if there is
    a checkpoint, so it may be a collective. It names tied weights as the trainer saves them.
    """
    from suresave.distributed import coordinator, internals  # which need torch
    from suresave.distributed.lockstep import Lockstep
    from suresave.protection import fresh_start

    fresh_start.trust_the_trainer()
    folder = os.fspath(folder)
    choice = Choice(None, [])

    def examine(_: object) -> tuple[str | None, list[str]]:
        nonlocal choice
        folder_transaction.recover(os.path.abspath(folder))
        found = candidates() if candidates else resume_choice.candidates_in(folder)
        choice = decide(found, folder, lacks)
        rejected = [os.path.abspath(each.path) for each in choice.passed_over]
        return choice.taken.path if choice.taken else None, rejected

    def accept(running: Shapes | None) -> None:
        assert choice.taken is not None
        if misfits := model_fit.misfits(choice.shapes, running or {}):
            raise _of_another_model(choice.taken.path, misfits)
        announce(choice.taken)

    has_store = coordinator.world_size() > 1 and internals.has_real_store()
    ranks = Lockstep(coordinator.current() if has_store else None)
    try:
        path, rejected = ranks.all_decide("resume", lambda: None, examine)
        passed_over.update(rejected)
        if path is not None:
            running = shapes()
            ranks.all_decide("resume", lambda: None, lambda _: accept(running))
    finally:
        ranks.leave(linger=isinstance(sys.exc_info()[1], CheckpointError))
    return path


def decide(
    candidates: Sequence[Checkpoint], place: str, lacks: Callable[[str], str | None] | None = None
) -> Choice:
    """In this process alone. Raises where the run must not start."""
    choice = resume_choice.choose(candidates, lacks=lacks)
    if refusal := choice.refusal(place):
        raise refusal
    for each in choice.passed_over:
        words = f"Passing over {phrasing.printable(each.path)}: {each.problems[0]}"
        events.warning("passed-over", words, path=os.path.abspath(each.path), cause=each.cause)
    return choice


def announce(taken: Checkpoint, **details: object) -> None:
    unit = "epoch" if taken.metrics.get("epoch") == taken.step else "step"
    at = f" ({unit} {taken.step:,})" if taken.step else ""
    words = f"Resuming from {phrasing.printable(taken.path)}{at}."
    events.info(
        "resumed", words, once="", path=os.path.abspath(taken.path), step=taken.step, **details
    )


def _of_another_model(path: str, misfits: list[str]) -> CheckpointError:
    return CheckpointError(
        "key-mismatch",
        f"Cannot resume from {phrasing.printable(path)}: {SUMMARIES['key-mismatch']}.\n"
        + "\n".join(misfits)
        + "\nNothing was changed. To go on with that run, use its model's settings. To start a "
        "new one, give it another output folder.",
    )
