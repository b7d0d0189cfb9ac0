"""Lightning: Fabric, which writes all files, and the Trainer with its `last` link."""

import math
import os
import sys
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakSet

from suresave.errors import CheckpointError, UnpicklableError
from suresave.frameworks import Adapter, Hook
from suresave.frameworks.lightning import fit_hooks, outputs
from suresave.frameworks.lightning.outputs import local_path
from suresave.policy import rehearsal
from suresave.policy.rehearsal import Files
from suresave.protection import (
    background_saves,
    file_saves,
    folder_saves,
    hooking,
    small_files,
    trainer_rehearsal,
)
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Schedule
from suresave.storage import folders, targets
from suresave.storage.targets import PathTarget

# The others rehearse through their own engine, as DeepSpeed does, or hold no ordinary tensors.
_REHEARSED_STRATEGIES = {
    "SingleDeviceStrategy",
    "DataParallelStrategy",
    "DDPStrategy",
    "DDPSpawnStrategy",
    "FSDPStrategy",
    "DDPFullyShardedNativeStrategy",
    "ModelParallelStrategy",
}
_FABRIC_CAVEAT = "That counts each model and optimizer that Fabric has set up."

_models: WeakSet[Any] = WeakSet()
_optimizers: WeakSet[Any] = WeakSet()
_latest_savers: list[Any] = []  # the ModelCheckpoint callbacks of the Trainer that ran last
_SETTING = "save_top_k of ModelCheckpoint"
_CAVEAT = "That leaves out what on_save_checkpoint changes."


def _patch_fabric(fabric: ModuleType, run: Run) -> list[Hook]:
    cloud_io = hooking.part_of(fabric, "utilities.cloud_io")
    model = hooking.part_of(fabric, "wrappers._FabricModule")
    optimizer = hooking.part_of(fabric, "wrappers._FabricOptimizer")
    save = hooking.find(cloud_io, "_atomic_save", "checkpoint", "filepath", exact=True)
    new_model = hooking.find(model, "__init__", "self")
    new_optimizer = hooking.find(optimizer, "__init__", "self", "optimizer")
    step = hooking.find(optimizer, "step", "self")
    return [
        (save, _save),
        (new_model, partial(_enlist, _models, "self")),
        (new_optimizer, partial(_enlist, _optimizers, "optimizer")),
        (step, _step),
        *_sharded_saves(fabric, "path"),
    ]


def _sharded_saves(package: ModuleType, parameter: str) -> list[Hook]:
    """The strategies that write a folder: DCP's files, and then a meta.pt that a load needs."""
    hooks: list[Hook] = []
    for module, name in (("fsdp", "FSDPStrategy"), ("model_parallel", "ModelParallelStrategy")):
        strategy = getattr(sys.modules.get(f"{package.__name__}.strategies.{module}"), name, None)
        if strategy is not None and "save_checkpoint" in vars(strategy):
            seam = hooking.find(strategy, "save_checkpoint", "self", parameter)
            hooks.append((seam, partial(_save_shards, parameter)))
    return hooks


def _save_shards(parameter: str, run: Run, call: Call) -> Any:
    strategy, path = call["self"], call[parameter]
    is_sharded = getattr(strategy, "_state_dict_type", "") == "sharded" or getattr(
        strategy, "_save_distributed_checkpoint", False
    )
    if not (is_sharded and targets.is_path(path) and str(path)) or targets.is_url(str(path)):
        return call.proceed()
    folder, homes = folder_saves.homes_of(os.fspath(path))
    why = folder_saves.why_not(strategy.world_size, strategy.root_device, [])
    options: dict[str, Any] = {"replaced": folders.names_in(folder), "why_unstaged": why}
    with folder_saves.staged(run, folder, homes, strategy.world_size, **options) as new:
        result = call.proceed(**{parameter: new.path})  # it hands rank 0's to the others
        if strategy.global_rank == 0 and os.path.isfile(folder):  # which it would delete first
            run.warn_of_risk(
                "no folder can take the place of a file in one step",
                f"{folder} is deleted just before its successor appears",
                "leaves no checkpoint under that name",
                has_rescue_copy=False,
            )
            os.unlink(folder)
        return result


def _can_rehearse(strategy: object) -> bool:
    packages = ("lightning", "lightning_fabric", "pytorch_lightning")
    own = (kind for kind in type(strategy).__mro__ if kind.__module__.split(".")[0] in packages)
    return next(own, object).__name__ in _REHEARSED_STRATEGIES


def _save(run: Run, call: Call) -> None:
    path = local_path(call["filepath"])
    if path is None:
        return call.proceed()  # type: ignore[no-any-return]
    try:
        file_saves.save_state(
            run,
            call["checkpoint"],
            target(path),
            lambda to: call.proceed(filepath=to),
            claim="checkpoint",
        )
    except UnpicklableError as error:
        # At an AttributeError, which this also is, 1.9 would save without any hyperparameter.
        raise CheckpointError(error.cause, str(error)) from error.__cause__
    return None


def _enlist(known: WeakSet[Any], parameter: str, run: Run, call: Call) -> None:
    call.proceed()
    if type(call[parameter]).__hash__ is not None:
        known.add(call[parameter])


def _step(run: Run, call: Call) -> Any:
    result = call.proceed()
    hooking.outside_compilation(_rehearse_if_due, run, getattr(call["self"], "_strategy", None))
    return result


def _rehearse_if_due(run: Run, strategy: object) -> None:
    if rehearsal.is_due(strategy, lambda: _optimizers) and _can_rehearse(strategy):
        trainer_rehearsal.rehearse(run, _fabric_files, trainer_rehearsal.Schedule)


def _fabric_files() -> rehearsal.Files:
    files = rehearsal.files_of(_models, _optimizers)
    return rehearsal.Files(files.once, files.on_each_rank, files.caveat or _FABRIC_CAVEAT)


def _patch_trainer(package: ModuleType, run: Run) -> list[Hook]:
    if hooking.version_of(package).startswith("1."):
        loop = hooking.part_of(package, "loops.epoch.training_epoch_loop.TrainingEpochLoop")
    else:
        loop = hooking.part_of(package, "loops.training_epoch_loop._TrainingEpochLoop")
    callback = hooking.part_of(package, "callbacks.model_checkpoint.ModelCheckpoint")
    hooks: list[Hook] = [(hooking.find(loop, "advance", "self"), _advance)]
    hooks += _sharded_saves(package, "filepath")
    if hasattr(callback, "_link_checkpoint"):  # 2.1
        parameters = "trainer", "filepath", "linkpath"
        hooks.append((hooking.find(callback, "_link_checkpoint", *parameters, exact=True), _link))
    return hooks


def _link(run: Run, call: Call) -> None:
    trainer = call["trainer"]
    source, pointer = (local_path(call[name]) for name in ("filepath", "linkpath"))
    if (
        trainer.is_global_zero
        and source
        and pointer
        and os.path.abspath(source) != os.path.abspath(pointer)
        and (background_saves.is_saving(source) or os.path.isfile(source))
        and not os.path.isdir(pointer)
    ):
        background_saves.put_off(partial(small_files.link, run, source, pointer), pointer)
        trainer.strategy.barrier()  # which the other ranks have entered
    else:
        call.proceed()


def _advance(run: Run, call: Call) -> Any:
    trainer = call["self"].trainer
    if run.settings.keep:
        _latest_savers[:] = outputs.savers(trainer)
    # The learning rate finder fits the same Trainer first, without its callbacks.
    owner = next(iter(outputs.savers(trainer)), trainer)
    if not _can_rehearse(trainer.strategy):
        if rehearsal.is_due(owner, list):
            trainer_rehearsal.announce(lambda: _schedule(run, trainer))
        return call.proceed()
    updates = trainer.global_step
    result = call.proceed()
    if trainer.global_step > updates and rehearsal.is_due(owner, lambda: trainer.optimizers):
        trainer_rehearsal.rehearse(run, lambda: _files(trainer), lambda: _schedule(run, trainer))
    return result


def _best() -> list[str]:
    """With `save_top_k=-1` it lists every checkpoint among the best."""
    savers = _latest_savers
    top = [path for saver in savers if saver.save_top_k > 0 for path in saver.best_k_models]
    paths = [*top, *(saver.best_model_path for saver in savers)]
    return [local_path(path) or "" for path in paths]


def _files(trainer: Any) -> Files:
    """Not through `dump_checkpoint`: the script's hooks may write files, or be collectives."""
    model, savers = trainer.lightning_module, outputs.savers(trainer)
    rest: dict[str, Any] = {"loops": {"fit_loop": trainer.fit_loop.state_dict()}}
    for part in (model, trainer.datamodule):
        if part is not None and part.hparams:
            rest[part.CHECKPOINT_HYPER_PARAMS_KEY] = dict(part.hparams)
    optimizers = []
    if not (savers and all(saver.save_weights_only for saver in savers)):
        optimizers = trainer.optimizers
        rest["callbacks"] = {c.state_key: c.state_dict() for c in trainer.callbacks}
        rest["lr_schedulers"] = [c.scheduler.state_dict() for c in trainer.lr_scheduler_configs]
    hooks = [part.on_save_checkpoint for part in (model, *trainer.callbacks)]
    is_edited = any(
        not getattr(hook, "__qualname__", "").startswith(("Callback.", "CheckpointHooks."))
        for hook in hooks
    )
    keys = "state_dict", "optimizer_states"
    return rehearsal.one_file(model, optimizers, keys, rest, _CAVEAT if is_edited else "")


def _schedule(run: Run, trainer: Any) -> Schedule:
    savers = outputs.active_savers(trainer)
    if not savers:
        return Schedule()
    folder = local_path(savers[0].dirpath) or str(savers[0].dirpath)
    counts = [
        _saves_to_come(trainer, saver) if saver.save_top_k < 0 else saver.save_top_k
        for saver in savers
    ]
    if None in counts:
        return Schedule(folder, setting=_SETTING)
    count = sum(filter(None, counts)) + sum(saver.save_last is True for saver in savers)
    count += bool(run.settings.resume or run.settings.every)  # the one that suresave asks for
    if any(saver.save_top_k < 0 for saver in savers):
        return Schedule(folder, saves=count, setting=_SETTING)
    return Schedule(folder, kept=max(count, 1), setting=_SETTING)


def _saves_to_come(trainer: Any, saver: Any) -> int | None:
    steps = trainer.estimated_stepping_batches
    if not 0 < steps < math.inf:
        return None
    if every := saver._every_n_train_steps:
        return int(steps // every - (trainer.global_step - 1) // every)
    if not saver.every_n_epochs or not 0 < trainer.num_training_batches < math.inf:
        return None
    steps_an_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    epochs = math.ceil(steps / steps_an_epoch) - trainer.current_epoch
    checks_an_epoch = 1
    if trainer.enable_validation and not saver._save_on_train_epoch_end:
        checks_an_epoch = max(1, trainer.num_training_batches // trainer.val_check_batch)
    return int(epochs // saver.every_n_epochs * checks_an_epoch)


def folder_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


def target(path: str) -> PathTarget | str:
    """A `last` link of an earlier run leads to another checkpoint, which must not be replaced."""
    if os.path.islink(path):
        led_to = os.path.dirname(targets.real_path(path))
        if led_to == targets.real_path(folder_of(path)):
            return targets.in_place_of_link(path)
    return path


ADAPTER = Adapter(
    {
        "lightning.fabric": _patch_fabric,
        "lightning_fabric": _patch_fabric,
        "lightning.pytorch": _patch_trainer,
        "pytorch_lightning": _patch_trainer,
        "lightning.pytorch.trainer": fit_hooks.patch,
        "pytorch_lightning.trainer": fit_hooks.patch,
    },
    versions=((1, 9), (3, 0)),
    best=_best,
)
