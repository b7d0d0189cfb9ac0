"""Accelerate's `save_state`, which deletes first and writes in place, and its `load_state`."""

import math
import os
import shutil
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, ref

from suresave import events
from suresave.distributed import joinable_save
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.layouts import ACCELERATE
from suresave.frameworks import Adapter, Hook
from suresave.policy import rehearsal, retention
from suresave.policy.rehearsal import Files
from suresave.protection import folder_saves, hooking, small_files, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Schedule
from suresave.storage import folder_transaction, folders, room, targets
from suresave.storage.after_commit import AfterCommit
from suresave.tensors import walking

_SETTING = "total_limit of ProjectConfiguration"
_PARTS = (
    "model", "pytorch_model", "optimizer", "scheduler", "scaler", "sampler", "dl_state_dict",
    "random_states", "custom_checkpoint",
)  # fmt: skip

_accelerators: "WeakKeyDictionary[Any, ref[Any]]" = WeakKeyDictionary()  # of each optimizer


def _patch(module: ModuleType, run: Run) -> list[Hook]:
    accelerator = module.Accelerator
    optimizer = import_module("accelerate.optimizer").AcceleratedOptimizer
    return [
        (hooking.find(accelerator, "save_state", "self", "output_dir"), _save),
        (hooking.find(accelerator, "load_state", "self", "input_dir"), _load),
        (hooking.find(accelerator, "__init__", "self"), _enrol),
        (hooking.find(accelerator, "prepare", "self"), _prepare),
        (hooking.find(optimizer, "step", "self"), _step),
    ]


def _save(run: Run, call: Call) -> Any:
    accelerator = call["self"]
    is_numbered = accelerator.project_configuration.automatic_checkpoint_naming
    folder = accelerator.project_dir if is_numbered else call["output_dir"]
    if not targets.is_path(folder) or not str(folder) or targets.is_url(str(folder)):
        return call.proceed()
    if is_numbered:
        with run.removing_rescue_copies():
            return _save_and_rotate(run, call)
    result = _write(run, call, *folder_saves.homes_of(os.fspath(folder)))
    return result and Path(folder)


def _save_and_rotate(run: Run, call: Call) -> Any:
    accelerator = call["self"]
    settings, parent = accelerator.project_configuration, _parent(accelerator)
    target = os.path.join(parent, f"checkpoint_{accelerator.save_iteration}")
    earlier = ACCELERATE.checkpoints_in(parent, len(accelerator._custom_objects))
    kept = len(earlier) if settings.total_limit is None else max(0, settings.total_limit - 1)
    if any(each.path == target and each.is_whole for each in earlier[::-1][:kept]):
        raise ValueError(
            f"Checkpoint directory {target} already exists. After a resume, set "
            f"project_configuration.iteration to {earlier[-1].step + 1}."
        )
    new = Checkpoint(target, accelerator.save_iteration, order=math.inf)
    *others, _ = retention.least_needed_first([*(c for c in earlier if c.path != target), new])
    surplus, rotation = max(0, len(others) - kept), AfterCommit()
    if accelerator.is_main_process:
        for old in others[:surplus]:
            rotation.add_deletion(old.path, partial(shutil.rmtree, old.path))
        small_files.make_folder(run, parent)
        if surplus:
            nbytes = max(folders.tree_bytes(others[-1].path), _tensor_bytes(accelerator))
            place = targets.PathTarget(target, targets.real_path(target))
            run.make_room(rotation, place, nbytes + room.SMALL_FILES_BYTES)
        _warn_if_shadowed(new, others[surplus:])
    accelerator.wait_for_everyone()
    real_parent, (home, _) = folder_saves.homes_of(parent)
    settings.automatic_checkpoint_naming = False
    try:
        # Accelerate takes any name beside its checkpoints for one of them.
        path = os.path.join(real_parent, os.path.basename(target))
        result = _write(run, call, path, [home])
    finally:
        settings.automatic_checkpoint_naming = True
    rotation.run()
    return result and Path(target)


def _write(run: Run, call: Call, target: str, homes: list[str]) -> Any:
    accelerator = call["self"]
    ranks = accelerator.num_processes
    why = folder_saves.why_not(ranks, accelerator.device, accelerator._models)
    replaced = [name for name in folders.names_in(target) if name.startswith(_PARTS)]
    options: dict[str, Any] = {"replaced": replaced, "why_unstaged": why}
    settings = accelerator.project_configuration
    iteration = settings.iteration
    try:
        with folder_saves.staged(run, target, homes, ranks, **options) as folder:
            # Its hooks get the folder, and may count on the type that the script passed.
            return call.proceed(output_dir=Path(folder.path) if _is_path(call) else folder.path)
    except BaseException:
        settings.iteration = iteration
        raise


def _is_path(call: Call) -> bool:
    return isinstance(call["output_dir"], Path)


def _tensor_bytes(accelerator: Any) -> int:
    weights = [list(model.parameters()) for model in accelerator._models]
    states = [getattr(each.optimizer, "state", {}) for each in accelerator._optimizers]
    moments = [list(state.values()) for state in states if isinstance(state, dict)]
    return walking.tensor_bytes([weights, moments])


def _warn_if_shadowed(new: Checkpoint, kept: list[Checkpoint]) -> None:
    if (highest := max((each.step for each in kept), default=-1)) > new.step:
        events.warning(
            "remark",
            f"{new.path} has a lower number than checkpoint_{highest} of an earlier run, which "
            "load_state() will take in its place. After a resume, set "
            f"project_configuration.iteration to {highest + 1}.",
            once="shadowed",
        )


def _load(run: Run, call: Call) -> Any:
    accelerator, given = call["self"], call["input_dir"]
    if targets.is_path(given):
        for home in folder_saves.homes_of(os.path.expanduser(given))[1]:
            folder_transaction.finish_commits(home)
    elif given is None and accelerator.project_configuration.automatic_checkpoint_naming:
        parent = _parent(accelerator)
        folder_transaction.finish_commits(folder_saves.homes_of(parent)[1][0])
        whole = ADAPTER.resume_from(parent, len(accelerator._custom_objects))
        if whole not in (None, *list(ACCELERATE.steps_in(parent))[-1:]):  # else it is its choice
            return call.proceed(input_dir=whole)
    return call.proceed()


def _enrol(run: Run, call: Call) -> None:
    call.proceed()
    with suppress(RuntimeError, TimeoutError):  # rank 0 then takes it for one without suresave
        joinable_save.enrol()


def _prepare(run: Run, call: Call) -> Any:
    result, accelerator = call.proceed(), call["self"]
    for optimizer in accelerator._optimizers:
        if type(optimizer).__hash__ is not None:
            _accelerators[optimizer] = ref(accelerator)
    if accelerator.project_configuration.automatic_checkpoint_naming:
        trainer_rehearsal.announce(partial(_schedule, accelerator.project_configuration))
    # Accelerate's own examples resume from the newest folder, whatever its name.
    for folder in filter(None, (os.curdir, accelerator.project_dir)):
        folder_transaction.recover(os.path.abspath(folder))
    return result


def _step(run: Run, call: Call) -> Any:
    result = call.proceed()
    hooking.outside_compilation(_rehearse_if_due, run, call["self"])
    return result


def _rehearse_if_due(run: Run, optimizer: Any) -> None:
    if type(optimizer).__hash__ is None or not optimizer.gradient_state.sync_gradients:
        return
    accelerator = _accelerators.get(optimizer, lambda: None)()
    if accelerator is None or not rehearsal.is_due(optimizer, lambda: accelerator._optimizers):
        return
    if accelerator.device.type != "xla":
        schedule = partial(_schedule, accelerator.project_configuration)
        trainer_rehearsal.rehearse(run, lambda: _files(accelerator), schedule)


def _files(accelerator: Any) -> Files:
    rest = {
        "schedulers": [each.state_dict() for each in accelerator._schedulers],
        "custom": [each.state_dict() for each in accelerator._custom_objects]
        if accelerator.num_processes == 1  # their state_dict() may wait for the other ranks
        else [],
    }
    optimizers = [each.optimizer for each in accelerator._optimizers]
    return rehearsal.files_of(accelerator._models, optimizers, rest)


def _schedule(settings: Any) -> Schedule:
    if not settings.automatic_checkpoint_naming:
        return Schedule()
    parent = _parent(settings)
    present = len(ACCELERATE.steps_in(parent))
    return Schedule(
        parent, settings.total_limit or None, None, present, deletes_first=True, setting=_SETTING
    )


def _parent(project: Any) -> str:
    return os.path.join(project.project_dir, "checkpoints")


ADAPTER = Adapter({"accelerate.accelerator": _patch}, versions=((0, 27), (2, 0)), layout=ACCELERATE)
