"""What a Hugging Face Trainer's checkpoint will hold, and what it will refuse to save."""

import dataclasses
import inspect
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from suresave import signals
from suresave.formats import keypaths
from suresave.integrations.patches import hf_folders
from suresave.protection import trainer_rehearsal
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Files, Schedule, WillFail
from suresave.tensors import private, walking


def on_event(run: Run, event: str, handler: Any, args: Any, state: Any) -> None:
    if event == "on_train_begin":
        trainer_rehearsal.dismiss(
            handler.optimizer
        )  # which Accelerate would rehearse, knowing less
        trainer_rehearsal.announce(partial(_schedule, handler, args, state))
    elif event == "on_step_end" and trainer_rehearsal.is_due(handler, lambda: [handler.optimizer]):
        has_own_engine = _has_deepspeed(handler)
        if not has_own_engine and args.device.type != "xla":
            trainer_rehearsal.rehearse(run, lambda: _files(handler, args))
        _check_json(run, args, lambda: _saved_state(handler, state))
    elif event == "on_log":  # a metric may come for the first time at any step
        _check_json(run, args, lambda: {"log_history": state.log_history[-1:]})


def _saved_state(handler: Any, state: Any) -> dict[str, Any]:
    exportable = sys.modules["transformers.trainer_callback"].__dict__.get("ExportableState", ())
    callbacks = [each for each in handler.callbacks if isinstance(each, exportable)]
    return {**vars(state), **{type(each).__name__: each.state() for each in callbacks}}


@signals.transparent
def _check_json(run: Run, args: Any, collect: Callable[[], dict[str, Any]]) -> None:
    """trainer_state.json is the last file of a save, and the one that makes it count."""
    with suppress(Exception):  # of a callback's own, which the Trainer will show
        if args.save_strategy != "no" and (found := _not_json(collect(), [])):
            keys, value = found
            kind = f"{type(value).__module__}.{type(value).__qualname__}"
            trainer_rehearsal.warn_of_failure(
                run,
                f"trainer_state.json cannot hold {keypaths.spell(keys)} ({kind}), which is not "
                "JSON.\nMake it a plain value, as with float().",
            )


def _not_json(value: Any, keys: list[object]) -> tuple[list[object], object] | None:
    try:
        json.dumps(value, sort_keys=True, default=dataclasses.asdict)
    except (TypeError, ValueError):
        is_container = isinstance(value, (dict, list, tuple))
        parts = walking.parts_of(value) if is_container else []
        # An entry's place in the history would make each log another fault.
        inner = (_not_json(part, keys + [key] * isinstance(key, str)) for key, part in parts)
        return next(filter(None, inner), (keys, value))
    return None


def _files(handler: Any, args: Any) -> Files:
    model = private.unwrapped(handler.model)
    rest = {"args": args, "scheduler": handler.lr_scheduler and handler.lr_scheduler.state_dict()}
    optimizers = [] if args.save_only_model else [handler.optimizer]
    files = trainer_rehearsal.files_of([model], optimizers, rest)
    if trainer_rehearsal.is_sharded(model):
        return files
    weights, *others = files.once
    assert isinstance(weights, dict)
    if getattr(model, "peft_config", None):
        weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    elif isinstance(model, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        _check_as_save_pretrained_does(model, weights)
    elif getattr(args, "save_safetensors", True):
        _refuse_shared(weights)
    return Files([weights, *others], files.on_each_rank)


def _check_as_save_pretrained_does(model: Any, weights: dict[str, Any]) -> None:
    validate = getattr(getattr(model, "generation_config", None), "validate", None)
    untie = vars(sys.modules["transformers.modeling_utils"]).get(
        "remove_tied_weights_from_state_dict"
    )
    try:
        if validate and model.can_generate() and "strict" in inspect.signature(validate).parameters:
            validate(strict=True)
        if untie and _shared(weights):
            untie(dict(weights), model)
    except (ValueError, RuntimeError) as error:
        raise WillFail(f"save_pretrained will refuse the model: {error}") from error


def _refuse_shared(weights: dict[str, Any]) -> None:
    if names := _shared(weights):
        raise WillFail(
            f"safetensors refuses tensors that share memory, as {' and '.join(names[:2])} do.\n"
            "Make the model a PreTrainedModel that declares the tie, or leave one of them out of "
            "its state_dict()."
        )


def _shared(weights: dict[str, Any]) -> list[str]:
    """The first names that are found for one tensor."""
    names = defaultdict(list)
    for name, tensor in weights.items():
        if hasattr(tensor, "data_ptr") and tensor.numel() and not tensor.is_meta:
            names[tensor.device, tensor.data_ptr()].append(name)
    return next((each for each in names.values() if len(each) > 1), [])


def _schedule(handler: Any, args: Any, state: Any) -> Schedule:
    schedule = replace(_saves_to_come(args, state), setting="save_total_limit of TrainingArguments")
    if not _has_deepspeed(handler):
        return schedule
    own_bytes = _bytes_beside_deepspeeds(handler.model, args.deepspeed_plugin)
    return replace(schedule, own_bytes=own_bytes, saves_engine=not args.save_only_model)


def _has_deepspeed(handler: Any) -> bool:
    return "DeepSpeed" in type(handler.optimizer).__name__


def _bytes_beside_deepspeeds(model: Any, plugin: Any) -> int:
    """Trainer writes the weights once more, unless ZeRO-3 may not gather them."""
    zero = getattr(plugin, "deepspeed_config", {}).get("zero_optimization", {})
    is_gathered = zero.get("stage") == 3  # the other stages write a tied weight under each name
    if is_gathered and not zero.get("stage3_gather_16bit_weights_on_model_save"):
        return 0
    is_adapter = getattr(model, "peft_config", None)
    named = model.named_parameters(remove_duplicate=is_gathered)
    saved = [p for _, p in named if p.requires_grad or not is_adapter]
    return sum(getattr(p, "ds_numel", p.numel()) * p.element_size() for p in saved)


def _saves_to_come(args: Any, state: Any) -> Schedule:
    folder, strategy = os.fspath(args.output_dir), args.save_strategy
    saves = None
    if strategy == "steps" and state.save_steps and state.max_steps > 0:
        done = max(state.global_step - 1, 0) // state.save_steps
        saves = int(math.ceil(state.max_steps / state.save_steps) - done)
    elif strategy == "epoch":
        saves = math.ceil(state.num_train_epochs) - int(state.epoch or 0)
    if strategy == "no" or not args.save_total_limit or args.save_total_limit < 0:
        return Schedule(folder, saves=saves)
    kept = max(args.save_total_limit, 2 if args.load_best_model_at_end else 1)
    present = len(hf_folders.checkpoints_in(folder)) if os.path.isdir(folder) else 0
    return Schedule(folder, kept, saves, present)
