"""Goes through a save at the start of a run, so that what would fail hours later shows now.

Here are when to do that, what the checkpoint will hold, and the trial of the disk. A `Checkpointer`
raises what they find, on all ranks. For a trainer it is only reported, and by each rank alone.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from suresave import events
from suresave.policy.forecast import Forecast
from suresave.storage import atomic_file, fault_messages, folders, room
from suresave.storage.targets import PathTarget
from suresave.tensors import private

# Accumulation, a loss scale's warm-up and a GAN's turns each put off an optimizer's first update.
_MOST_STEPS = 50
_DONE = -1
_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class Files:
    """What one checkpoint holds: a state for each file."""

    once: Sequence[object] = ()
    on_each_rank: Sequence[object] = ()
    caveat: str = ""  # a sentence on what the size leaves out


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


def try_the_disk(
    target: PathTarget, nbytes: int, *, renames_file: bool, renames_folder: bool = False
) -> None:
    """Raises what a save would for want of room or of renames, and leaves nothing behind."""
    with fault_messages.naming_the_cause(target.shown, target.path, nbytes):
        with room.trial(target, nbytes, makes_room=False) as refusal:
            if refusal is not None:
                raise refusal.error
        if renames_file:
            atomic_file.try_a_rename(target.folder)
        if renames_folder:
            folders.require_renames(target.folder)


def report(outlook: Forecast, words: str, nbytes: int, once: str = "") -> None:
    say = events.info if outlook.fits else events.warning
    room = {"needed_bytes": outlook.needed_bytes, "free_bytes": outlook.room_bytes}
    say("rehearsed", words, once=once, nbytes=nbytes, fits=outlook.fits, **room)
