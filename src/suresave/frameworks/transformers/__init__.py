"""Hugging Face's Trainer: `checkpoint-N` appears whole, and only then is an older one deleted.
And a model's `save_pretrained`. Stopping and resuming are in `train_call.py`.
"""

import copy
import dataclasses
import inspect
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from suresave import events, signals
from suresave.distributed.coordinator import ranks_named
from suresave.formats import keypaths
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.layouts import TRAINER, TRAINER_MARK
from suresave.frameworks import Adapter, Hook
from suresave.frameworks.transformers import train_call
from suresave.policy import rehearsal, retention
from suresave.policy.rehearsal import Files
from suresave.protection import (
    auto_resume,
    background_saves,
    folder_saves,
    hooking,
    pretrained_saves,
    small_files,
    trainer_rehearsal,
)
from suresave.protection.hooking import Call
from suresave.protection.pretrained_saves import Contents, replaced
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Schedule, WillFail
from suresave.storage import folder_transaction, folders
from suresave.storage.after_commit import Action, AfterCommit, put_off
from suresave.tensors import private, walking

_written: list[str] = []  # the checkpoints of this process, in that order
_latest: list[tuple[Any, str]] = []  # the state and the folder of the Trainer that saved last
_was_partial = False
# During a save's rotation, which may come steps later: its best, and what else it had to spare.
_needed: ContextVar[tuple[str | None, list[str]]] = ContextVar("needed")


def _patch(module: ModuleType, run: Run) -> list[Hook]:
    trainer = module.Trainer
    hooking.find(trainer, "_get_output_dir", "trial")
    hooking.find(trainer, "_push_from_checkpoint", "checkpoint_folder")
    hooks: list[Hook] = [
        (hooking.find(trainer, "_save_checkpoint", "self", "trial"), _save),
        (hooking.find(trainer, "_save", "self", "output_dir"), _save_model),
        (hooking.find(trainer, "_load_best_model", "self"), _load_best),
        (hooking.find(module.TrainerState, "save_to_json", "json_path"), _save_state),
        (hooking.find(module.CallbackHandler, "call_event", "event"), _on_event),
    ]
    if hasattr(trainer, "get_batch_samples"):  # from 4.46
        hooks.append(_training_hook(trainer))
    if hasattr(trainer, "_rotate_checkpoints"):  # 4.x
        return [*hooks, (hooking.find(trainer, "_sorted_checkpoints", "self"), _sort)]
    rotation = hooking.find(module, "rotate_checkpoints", "output_dir", "best_model_checkpoint")
    return [*hooks, (rotation, _rotate)]


def _training_hook(trainer: Any) -> Hook:
    train = hooking.find(
        trainer, "train", "resume_from_checkpoint", "trial", "ignore_keys_for_eval"
    )
    hooking.find(trainer, "get_batch_samples", "epoch_iterator")
    hooking.find(trainer, "_save_rng_state", "output_dir")
    hooking.find(trainer, "_load_rng_state", "checkpoint")
    hooking.find(trainer, "_evaluate", "skip_scheduler")
    after_step = hooking.find(trainer, "_maybe_log_save_evaluate", "model", "trial")
    _, *names = after_step.signature.parameters
    return train, partial(train_call.train, after_step_names=names)


def _patch_utilities(module: ModuleType, run: Run) -> list[Hook]:
    hooks: list[Hook] = [(hooking.find(module, "get_last_checkpoint", "folder", exact=True), _last)]
    if hasattr(module, "sort_checkpoints"):  # 5.x
        hooks.append((hooking.find(module, "sort_checkpoints", "best_model_checkpoint"), _sort))
    return hooks


def _patch_models(module: ModuleType, run: Run) -> list[Hook]:
    save = hooking.find(module.PreTrainedModel, "save_pretrained", "self", "save_directory")
    card = hooking.find(module, "create_and_tag_model_card")
    pretrained_saves.finish_commits_before(module.PreTrainedModel, "from_pretrained")
    return [(save, _save_pretrained), (card, pretrained_saves.before_the_hub)]


def _patch_configuration(module: ModuleType, run: Run) -> list[Hook]:
    """The Auto classes read the configuration before they call a model's class."""
    config = getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig
    pretrained_saves.finish_commits_before(config, "get_config_dict")
    return []


def _save_pretrained(run: Run, call: Call) -> Any:
    if call.get("distributed_checkpoint"):  # all ranks write it together, through DCP
        return call.proceed()
    model = call["self"]
    should_save = getattr(model, "should_save_on_this_rank", lambda is_main_process: True)
    is_adapter = bool(getattr(model, "_hf_peft_config_loaded", False))
    writes = should_save(call.get("is_main_process"))
    return pretrained_saves.save(run, call, Contents([model], is_adapter=is_adapter, writes=writes))


def _save(run: Run, call: Call) -> Any:
    trainer = call["self"]
    ranks, home = trainer.args.world_size, os.fspath(trainer._get_output_dir(trial=call["trial"]))
    target = os.path.join(home, f"checkpoint-{trainer.state.global_step}")
    why = folder_saves.why_not(ranks, trainer.args.device, [trainer.model_wrapped])
    pending, pushes = AfterCommit(), list[Action]()

    @contextmanager
    def staged() -> Iterator[folder_saves.Folder]:
        best = trainer.state.best_model_checkpoint
        options: dict[str, Any] = {"replaced": folders.names_in(target), "why_unstaged": why}
        try:
            with folder_saves.staged(run, target, [home], ranks, all_write=True, **options) as new:
                yield new
        except BaseException:
            trainer.state.best_model_checkpoint = best
            raise

    def after_commit(new: folder_saves.Folder) -> None:
        _written.append(os.path.abspath(target))
        if not _may_rotate(target, new.absent_ranks):
            pending.spare_all()
        token = _needed.set(needed)
        try:
            pending.run()
        finally:
            _needed.reset(token)

    with background_saves.on_all_ranks():
        _find_earlier_best(trainer.state, home)
        _latest[:] = [(trainer.state, home)]
        is_rotating = run.settings.background and trainer.args.save_total_limit
        rotated = list(TRAINER.steps_in(home)) if is_rotating else []
        with folder_saves.finishing_in_background(run, staged(), after_commit, rotated) as new:
            if trainer.is_deepspeed_enabled and run.staged:  # whose own commit needs its files
                run.staged.may_queue = False
            with (
                pending.collecting(),
                replaced(trainer, "_get_output_dir", lambda trial=None: os.path.dirname(new.path)),
                _put_off(run, trainer, "_push_from_checkpoint", pushes.append),
                _put_off(run, trainer, "_rotate_checkpoints", partial(put_off, deletes=True)),
            ):
                result = call.proceed()
            _name_the_best(run, trainer.state)
            needed = trainer.state.best_model_checkpoint, train_call.spared()
    for push in pushes:
        background_saves.put_off(push, target, kind="reader")
    return result


def _may_rotate(target: str, absent_ranks: list[int]) -> bool:
    """One save by rank 0 alone does not push out a whole one. If the script goes on so, it must."""
    global _was_partial
    was_partial, _was_partial = _was_partial, bool(absent_ranks)
    if absent_ranks and not was_partial:
        events.warning(
            "retention",
            f"{target} lacks the files of {ranks_named(absent_ranks)}, which took no part in that "
            "save. No older checkpoint is deleted for it.",
            once="partial",
        )
    return was_partial or not absent_ranks


def _best() -> Iterator[object]:
    for state, home in _latest:
        yield state.best_model_checkpoint
        if step := getattr(state, "best_global_step", None):
            yield os.path.join(home, f"checkpoint-{step}")


def _find_earlier_best(state: Any, home: str) -> None:
    """The Trainer will look for it in the hidden folder, where only the new checkpoint is."""
    if step := getattr(state, "best_global_step", None):
        best = os.path.join(home, f"checkpoint-{step}")
        if os.path.exists(best):
            state.best_model_checkpoint = best


def _name_the_best(run: Run, state: Any) -> None:
    state.best_model_checkpoint = _final(run, state.best_model_checkpoint)


def _final(run: Run, value: Any) -> Any:
    return run.final_name(value) if isinstance(value, str) else value


class _AsSaved(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A Trainer with the state that it has now, for what runs once it has trained on."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._self_state = copy.copy(trainer.state)

    @property
    def state(self) -> Any:
        return self._self_state


@contextmanager
def _put_off(run: Run, trainer: Any, name: str, defer: Callable[[Action], None]) -> Iterator[None]:
    if (method := getattr(trainer, name, None)) is None:
        yield
        return

    def remember(*args: Any, **kwargs: Any) -> None:
        named = {key: _final(run, value) for key, value in kwargs.items()}
        later = method
        if run.settings.background and inspect.ismethod(method):
            _name_the_best(run, trainer.state)
            later = partial(method.__func__, _AsSaved(trainer))
        defer(partial(later, *(_final(run, value) for value in args), **named))

    with replaced(trainer, name, remember):
        yield


def _rotate(run: Run, call: Call) -> None:
    paths = {name: _final(run, call[name]) for name in ("output_dir", "best_model_checkpoint")}
    put_off(partial(call.proceed, **paths), deletes=True)


def _sort(run: Run, call: Call) -> list[str]:
    """The Trainer goes by clocks or by step numbers, and either can put the newest first."""
    background_saves.finish()  # training ends with this call, and must not end well without it
    found, trainer = list(call.proceed()), call.get("self")
    best, kept = _needed.get(None) or (
        trainer and trainer.state.best_model_checkpoint,
        train_call.spared(),
    )
    best = best if trainer else call["best_model_checkpoint"]
    spared = {*kept, *auto_resume.passed_over.difference(_written)}
    found = [path for path in found if os.path.abspath(path) not in spared]
    own = {path: len(found) + at for at, path in enumerate(_written)}
    if own.keys().isdisjoint(map(os.path.abspath, found)):
        return found
    checkpoints = [
        Checkpoint(
            path,
            order=own.get(absolute := os.path.abspath(path), at),
            is_whole=absolute in own or TRAINER.is_whole(path),
            is_best=best is not None and os.path.abspath(best) == absolute,
        )
        for at, path in enumerate(found)
    ]
    return [each.path for each in retention.least_needed_first(checkpoints)]


def _load_best(run: Run, call: Call) -> Any:
    """It would only warn of a folder that a failed save has not made."""
    background_saves.finish()
    return call.proceed()


def _last(run: Run, call: Call) -> Any:
    folder_transaction.recover(folder := os.fspath(call["folder"]))
    if (newest := call.proceed()) is None:
        return None
    if whole := ADAPTER.resume_from(folder):
        return whole
    # Scripts that have no Trainer call this too, and their folders never hold its state.
    return None if os.listdir(newest) == [TRAINER_MARK] else newest


def _save_model(run: Run, call: Call) -> Any:
    trainer = call["self"]
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        return call.proceed()  # a collective, which one rank cannot repeat
    folder = os.fspath(call["output_dir"] or trainer.args.output_dir)
    return small_files.patiently(run, folder, call.proceed)


def _save_state(run: Run, call: Call) -> Any:
    _name_the_best(run, call["self"])
    train_call.add_note(call["self"])
    return small_files.patiently(run, os.fspath(call["json_path"]), call.proceed)


def _on_event(run: Run, call: Call) -> Any:
    _rehearse_on(run, call["event"], call["self"], call["args"], call["state"])
    return train_call.on_event(run, call)


def _rehearse_on(run: Run, event: str, handler: Any, args: Any, state: Any) -> None:
    if event == "on_train_begin":
        rehearsal.dismiss(handler.optimizer)  # which Accelerate would rehearse, knowing less
        trainer_rehearsal.announce(partial(_schedule, run, handler, args, state))
    elif event == "on_step_end" and rehearsal.is_due(handler, lambda: [handler.optimizer]):
        has_own_engine = _has_deepspeed(handler)
        if not has_own_engine and args.device.type != "xla":
            trainer_rehearsal.rehearse(run, lambda: _files(handler, args))
        _check_json(args, lambda: _saved_state(handler, state))
    elif event == "on_log":  # a metric may come for the first time at any step
        _check_json(args, lambda: {"log_history": state.log_history[-1:]})


def _saved_state(handler: Any, state: Any) -> dict[str, Any]:
    exportable = sys.modules["transformers.trainer_callback"].__dict__.get("ExportableState", ())
    callbacks = [each for each in handler.callbacks if isinstance(each, exportable)]
    return {**vars(state), **{type(each).__name__: each.state() for each in callbacks}}


@signals.transparent
def _check_json(args: Any, collect: Callable[[], dict[str, Any]]) -> None:
    """trainer_state.json is the last file of a save, and the one that makes it count."""
    with suppress(Exception):  # of a callback's own, which the Trainer will show
        if args.save_strategy != "no" and (found := _not_json(collect(), [])):
            keys, value = found
            kind = f"{type(value).__module__}.{type(value).__qualname__}"
            problem = f"trainer_state.json cannot hold {keypaths.spell(keys)} ({kind})"
            why = f"{problem}, which is not JSON.\nMake it a plain value, as with float()."
            trainer_rehearsal.warn_of_failure(why, problem)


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
    files = rehearsal.files_of([model], optimizers, rest)
    if rehearsal.is_sharded(model):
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


def _schedule(run: Run, handler: Any, args: Any, state: Any) -> Schedule:
    schedule = replace(_saves_to_come(args, state), setting="save_total_limit of TrainingArguments")
    if run.settings.every:
        schedule = replace(schedule, saves=None)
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
    present = len(TRAINER.steps_in(folder))
    return Schedule(folder, kept, saves, present)


ADAPTER = Adapter(
    {
        "transformers.configuration_utils": _patch_configuration,
        "transformers.modeling_utils": _patch_models,
        "transformers.trainer": _patch,
        "transformers.trainer_utils": _patch_utilities,
    },
    versions=((4, 40), (6, 0)),
    best=_best,
    layout=TRAINER,
)
