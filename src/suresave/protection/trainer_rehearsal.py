"""Goes through a trainer's save after its first update, and says what that found.

Each rank rehearses alone: one that gave up would leave the others waiting in a collective. And it
only reports, as the trainer may never make that save, or the user may free the disk in time.
"""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from suresave import events, phrasing, saving, signals
from suresave.errors import SUMMARIES, CheckpointError
from suresave.policy import rehearsal
from suresave.policy.forecast import Forecast, forecast
from suresave.policy.rehearsal import (
    Files,
)
from suresave.policy.retention import Every, Last
from suresave.protection.protected_run import Run
from suresave.storage import failed_saves, folders, targets, volumes
from suresave.tensors import planning, random_state

_SHOWN = "the checkpoint"


@dataclass(frozen=True)
class Schedule:
    """What the trainer's settings say about the saves to come."""

    folder: str | None = None  # None where only the script knows
    kept: int | None = None  # None: it deletes none, as far as is known
    saves: int | None = None  # in the rest of the run
    present: int = 0  # checkpoints in the folder that its rotation will replace
    # For a trainer whose engine rehearses.
    own_bytes: int = 0  # what the trainer writes itself
    saves_engine: bool = True
    deletes_first: bool = False  # the oldest, where the new one fits only in its room
    setting: str = ""  # with which the trainer limits how many it keeps


class WillFail(Exception):
    """For `collect` to raise where the trainer's own checks will refuse the save."""


_announced: Callable[[], Schedule] = Schedule


def announce(schedule: Callable[[], Schedule]) -> None:
    """For a trainer whose engine will rehearse, and does not know the trainer's settings."""
    global _announced
    _announced = schedule


@signals.transparent
def rehearse(
    run: Run, collect: Callable[[], Files], schedule: Callable[[], Schedule] | None = None
) -> None:
    """Never raises an Exception. `collect` must not communicate, nor change the training."""
    try:
        randomness = random_state.capture()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the real save will give them
                _rehearse(run, collect(), (schedule or _announced)())
        finally:
            random_state.restore(randomness)
    except (CheckpointError, WillFail) as error:
        warn_of_failure(str(error), getattr(error, "cause", str(error)))
    except Exception as error:
        events.warning(
            "internal-error", f"The save could not be rehearsed ({error!r}).", once="no rehearsal"
        )


def warn_of_failure(why: str, topic: str) -> None:
    events.warning(
        "will-fail",
        f"A rehearsal shows that the save will not work.\n{why}\nThe run goes on for now.",
        once=f"rehearsal {topic}",
        cause=topic if topic in SUMMARIES else None,
    )


def _rehearse(run: Run, files: Files, schedule: Schedule) -> None:
    distributed: Any = torch.distributed
    is_job = distributed.is_available() and distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if is_job else (0, 1)
    files = files if schedule.saves_engine else Files()
    own = [_plan(run, state) for state in files.on_each_rank]
    if rank:
        return
    once = [*(_plan(run, state) for state in files.once), schedule.own_bytes]
    nbytes = sum(once) + sum(own) * ranks
    if schedule.folder is None or targets.is_url(schedule.folder):  # on a disk that is not known
        outlook = Forecast(True, f"A checkpoint takes {phrasing.size(nbytes)}.")
    else:
        outlook = _try_the_disk(run, schedule, schedule.folder, nbytes)
    place = "" if schedule.folder is None else f" to {schedule.folder}"
    message = f"Rehearsed the save{place}. {outlook.text} {files.caveat}".strip()
    rehearsal.report(outlook, message, nbytes, once=f"rehearsed{place}")


def _try_the_disk(run: Run, schedule: Schedule, shown: str, nbytes: int) -> Forecast:
    nearest = volumes.nearest_folder(folder := targets.real_path(shown))
    if schedule.setting:
        run.housekeeper.note_own_setting(folder, schedule.setting)
    spare_bytes = sum(map(folders.tree_bytes, failed_saves.found_in(folder)))
    free, rules = volumes.free_bytes(nearest), run.housekeeper.rules_in(folder)
    is_kept_by_us = bool(rules) and (schedule.kept is None or max(rules.values()) < schedule.kept)
    limited = replace(schedule, kept=max(rules.values()), present=0) if is_kept_by_us else schedule
    outlook = _forecast(nbytes, limited, None if free is None else free + spare_bytes)
    if is_kept_by_us:
        flags = " ".join(f"--keep {glob}={count}" for glob, count in rules.items())
        outlook = outlook._replace(text=f"{outlook.text} That counts on {flags} to match them.")
    elif not outlook.fits and schedule.setting:
        outlook = outlook._replace(text=f"{outlook.text} To keep fewer, set {schedule.setting}.")
    if schedule.kept is not None or (schedule.saves and outlook.fits and not rules):
        run.housekeeper.expect_rotation(folder)
    target = targets.PathTarget(f"to {shown}", os.path.join(nearest, ".rehearsal"))
    if schedule.deletes_first and schedule.present >= (schedule.kept or math.inf):
        spare_bytes += nbytes
    try:
        rehearsal.try_the_disk(target, max(nbytes - spare_bytes, 0), renames_file=True)
    except CheckpointError as error:
        if error.cause != "rename-refused":
            raise
        why = "Its file system refuses renames, so the saves will not be atomic."
        return outlook._replace(fits=False, text=f"{outlook.text} {why}")
    return outlook


def _plan(run: Run, state: object) -> int:
    with saving.naming_memory_errors(_SHOWN):
        prepared = planning.prepare(state, run.settings.unpicklable, _SHOWN)
    if prepared.alteration is not None:
        raise WillFail(planning.explain_alteration(prepared.alteration, _SHOWN))
    for message in prepared.plan.warnings:
        events.warning("state", f"In {_SHOWN}: {message}", once=message)
    return prepared.plan.nbytes


def _forecast(nbytes: int, schedule: Schedule, free: int | None) -> Forecast:
    if schedule.kept is not None:
        room = None if free is None else free + min(schedule.present, schedule.kept) * nbytes
        saves = schedule.saves and schedule.saves + schedule.present
        return forecast(nbytes, [Last(schedule.kept)], 1, saves or None, room)
    return forecast(nbytes, [Every(1)] if schedule.saves else [], 1, schedule.saves, free)
