"""Goes through a trainer's save after its first update, and says what that found.

Each rank rehearses alone: one that gave up would leave the others waiting in a collective. And it
only reports, as the trainer may never make that save, or the user may free the disk in time.
"""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from suresave import events, phrasing, saving, signals
from suresave.errors import CheckpointError
from suresave.policy.forecast import Forecast, forecast
from suresave.policy.retention import Every, Last
from suresave.protection.protected_run import Run
from suresave.storage import atomic_file, failed_saves, folders, targets, volumes, writer
from suresave.tensors import planning, private, random_state

_SHOWN = "the checkpoint"
# Accumulation, a loss scale's warm-up and a GAN's turns each put off an optimizer's first update.
_MOST_STEPS = 50
_DONE = -1

_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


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


@dataclass(frozen=True)
class Files:
    """What one checkpoint holds: a state for each file."""

    once: Sequence[object] = ()
    on_each_rank: Sequence[object] = ()
    caveat: str = ""  # a sentence on what the size leaves out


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
        warn_of_failure(run, str(error))
    except Exception as error:
        events.warning(
            "internal-error", f"The save could not be rehearsed ({error!r}).", once="no rehearsal"
        )


def warn_of_failure(run: Run, why: str) -> None:
    events.warning(
        "will-fail",
        f"A rehearsal shows that the save will not work.\n{why}\nThe run goes on for now.",
        once=f"rehearsal {why}".splitlines()[0],
    )


def one_file(
    model: Any, optimizers: Iterable[Any], keys: tuple[str, str], rest: dict[str, Any], caveat: str
) -> Files:
    """A dict with the model's state and the optimizers' under these two keys."""
    files = files_of([model], optimizers, rest)
    if is_sharded(model):
        return files
    weights, *states, _ = files.once
    return Files([{keys[0]: weights, keys[1]: states, **rest}], files.on_each_rank, caveat)


def files_of(models: Iterable[Any], optimizers: Iterable[Any], rest: object = None) -> Files:
    """For models and optimizers whose `state_dict()` may be a collective, as under FSDP."""
    models, optimizers = list(models), list(optimizers)
    if not any(map(is_sharded, models)):
        whole = [*models, *(o for o in optimizers if local_optimizer(o) is o)]
        parts = [local_optimizer(o) for o in optimizers if local_optimizer(o) is not o]
        return Files(
            [*(each.state_dict() for each in whole), rest], [p.state_dict() for p in parts]
        )
    tensors = [parameter for model in models for parameter in model.parameters()]
    for optimizer in optimizers:
        tensors += [value for state in optimizer.state.values() for value in state.values()]
    shards = [private.local_tensor(t).detach() for t in tensors if isinstance(t, torch.Tensor)]
    return Files([rest], [shards], "That is an estimate from this rank's shards.")


def local_optimizer(optimizer: Any) -> Any:
    """The one inside a ZeroRedundancyOptimizer, whose own state_dict() needs all ranks."""
    return optimizer.optim if hasattr(optimizer, "consolidate_state_dict") else optimizer


def is_sharded(model: torch.nn.Module) -> bool:
    return any("FullyShardedDataParallel" in type(m).__name__ for m in model.modules()) or any(
        private.local_tensor(parameter) is not parameter for parameter in model.parameters()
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
    say = events.info if outlook.fits else events.warning
    say("rehearsed", message, once=f"rehearsed{place}", nbytes=nbytes, fits=outlook.fits)


def _try_the_disk(run: Run, schedule: Schedule, shown: str, nbytes: int) -> Forecast:
    folder, nearest = targets.real_path(shown), _nearest_folder(shown)
    if schedule.setting:
        run.housekeeper.note_own_setting(folder, schedule.setting)
    spare_bytes = sum(map(folders.tree_bytes, failed_saves.found_in(folder)))
    free, rules = volumes.free_bytes(nearest), run.housekeeper.rules_in(folder)
    is_kept_by_us = bool(rules) and (schedule.kept is None or max(rules.values()) < schedule.kept)
    limited = replace(schedule, kept=max(rules.values()), present=0) if is_kept_by_us else schedule
    outlook = _forecast(nbytes, limited, None if free is None else free + spare_bytes)
    if is_kept_by_us:
        flags = " ".join(f"--keep {glob}={count}" for glob, count in rules.items())
        outlook = Forecast(outlook.fits, f"{outlook.text} That counts on {flags} to match them.")
    elif not outlook.fits and schedule.setting:
        outlook = Forecast(False, f"{outlook.text} To keep fewer, set {schedule.setting}.")
    if schedule.kept is not None or (schedule.saves and outlook.fits and not rules):
        run.housekeeper.expect_rotation(folder)
    target = targets.PathTarget(f"to {shown}", os.path.join(nearest, ".rehearsal"))
    if schedule.deletes_first and schedule.present >= (schedule.kept or math.inf):
        spare_bytes += nbytes
    writer.rehearse(max(nbytes - spare_bytes, 0), target)
    try:
        atomic_file.try_a_rename(nearest)
    except OSError:
        why = "Its file system refuses renames, so the saves will not be atomic."
        return Forecast(False, f"{outlook.text} {why}")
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
    if schedule.saves:
        return forecast(nbytes, [Every(1)], 1, schedule.saves, free)
    text = f"A checkpoint takes {phrasing.size(nbytes)}"
    if free is None:
        return Forecast(True, f"{text}; the disk does not say how much is free.")
    return Forecast(
        free >= nbytes,
        f"{text}, and the disk ({phrasing.size(free)} free) has room for {free // nbytes:,}.",
    )


def _nearest_folder(path: str) -> str:
    """The folder, or while the trainer has not made it yet, the one in which it will."""
    path = targets.real_path(path)
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def is_due(owner: object, optimizers: Callable[[], Iterable[Any]]) -> bool:
    """Call it after each step. It is true once for each `owner`, and never raises."""
    try:
        if (steps := _steps.get(owner, 0)) == _DONE:
            return False
        _steps[owner] = _DONE
    except TypeError:  # one that cannot be hashed
        return False
    try:
        is_early = steps + 1 < _MOST_STEPS and any(map(_awaits_state, optimizers()))
    except Exception:  # the rehearsal will meet it too, and say so
        return True
    if is_early:
        _steps[owner] = steps + 1
    return not is_early


def dismiss(owner: object) -> None:
    """For an owner whose trainer rehearses in its place."""
    with suppress(TypeError):
        _steps[owner] = _DONE


def _awaits_state(optimizer: Any) -> bool:
    optimizer = local_optimizer(optimizer)
    return not optimizer.state and any(
        group.get("momentum") or "betas" in group or "eps" in group
        for group in optimizer.param_groups
    )
