"""The updates of what ColossalAI's `Booster` has boosted: the first one, and the skipped ones."""

import weakref
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from suresave import events
from suresave.integrations.patches.colossalai_saving import KNOWN_BELOW, KNOWN_FROM
from suresave.policy.skipped_updates import SkipWatch
from suresave.protection import hooking, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run

# Under the others, only a collective yields the state, and a rehearsal must make none.
_REHEARSED_PLUGINS = ("NoneType", "TorchDDPPlugin", "TorchFSDPPlugin")


def patch(module: ModuleType, run: Run) -> None:
    hooking.require_version(module, KNOWN_FROM, below=KNOWN_BELOW)
    # Its ZeRO, Gemini and hybrid plugins scale the loss with this, and not with a GradScaler.
    scaler = import_module("colossalai.amp.naive_amp.mixed_precision_mixin").FP16MixedPrecisionMixin
    should_skip = hooking.find(scaler, "should_skip_step", "self")
    boost = hooking.find(module.Booster, "boost", "self")
    watches: weakref.WeakKeyDictionary[Any, SkipWatch] = weakref.WeakKeyDictionary()

    def watch_skips(call: Call) -> Any:
        is_skipped = call.proceed()
        watch = watches.setdefault(call["self"], SkipWatch(run))
        watch.after_update([is_skipped], lambda: call["self"].loss_scale)
        return is_skipped

    should_skip.wrap(watch_skips)
    boost.wrap(lambda call: _boost(run, call))


def _boost(run: Run, call: Call) -> Any:
    boosted = call.proceed()
    model, wrapper, *_, scheduler = boosted
    optimizer = getattr(wrapper, "optim", wrapper)
    if not isinstance(optimizer, torch.optim.Optimizer):
        return boosted
    plugin = type(call["self"].plugin).__name__
    if plugin not in _REHEARSED_PLUGINS:
        events.info(
            "rehearsed",
            f"The save is not rehearsed, as {plugin} gathers it from all ranks.",
            once="no rehearsal",
        )
        return boosted
    pending = [(model, scheduler)]

    def after_step(stepped: torch.optim.Optimizer, *_: object) -> None:
        if pending:  # a hook cannot remove itself while torch goes through them
            hooking.untraced(_rehearse)(run, stepped, *pending.pop())

    optimizer.register_step_post_hook(after_step)
    return boosted


def _rehearse(run: Run, optimizer: Any, model: Any, scheduler: Any) -> None:
    def collect() -> trainer_rehearsal.Files:
        unwrapped = model.unwrap() if hasattr(model, "unwrap") else model
        return trainer_rehearsal.files_of(
            [unwrapped], [optimizer], scheduler and scheduler.state_dict()
        )

    trainer_rehearsal.rehearse(run, collect)
