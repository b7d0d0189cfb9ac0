"""Lightning's Trainer: the `last` link, and the rehearsal. It writes its files through Fabric."""

import math
import os
from functools import partial
from types import ModuleType
from typing import Any

from suresave.integrations import lightning_paths
from suresave.integrations.patches import lightning_fabric
from suresave.protection import hooking, small_files, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Files, Schedule

_SETTING = "save_top_k of ModelCheckpoint"
_CAVEAT = "That leaves out what on_save_checkpoint changes."


def patch(package: ModuleType, run: Run) -> None:
    lightning_fabric.require_known_version(package)
    if hooking.version_of(package).startswith("1."):
        loop = hooking.part_of(package, "loops.epoch.training_epoch_loop.TrainingEpochLoop")
    else:
        loop = hooking.part_of(package, "loops.training_epoch_loop._TrainingEpochLoop")
    callback = hooking.part_of(package, "callbacks.model_checkpoint.ModelCheckpoint")
    advance = hooking.find(loop, "advance", "self")
    if hasattr(callback, "_link_checkpoint"):  # 2.1
        parameters = "trainer", "filepath", "linkpath"
        hooking.find(callback, "_link_checkpoint", *parameters, exact=True).wrap(
            partial(_link, run)
        )
    advance.wrap(partial(_advance, run))


def _link(run: Run, call: Call) -> None:
    trainer = call["trainer"]
    source, pointer = (lightning_paths.local_path(call[name]) for name in ("filepath", "linkpath"))
    if (
        trainer.is_global_zero
        and source
        and pointer
        and os.path.abspath(source) != os.path.abspath(pointer)
        and os.path.isfile(source)
        and not os.path.isdir(pointer)
    ):
        small_files.link(run, source, pointer)
        trainer.strategy.barrier()  # which the other ranks have entered
    else:
        call.proceed()


def _advance(run: Run, call: Call) -> Any:
    trainer = call["self"].trainer
    if run.settings.keep:
        run.housekeeper.best_sources["lightning"] = partial(_best, _savers(trainer))
    # The learning rate finder fits the same Trainer first, without its callbacks.
    owner = next(iter(_savers(trainer)), trainer)
    if not lightning_fabric.can_rehearse(trainer.strategy):
        if trainer_rehearsal.is_due(owner, list):
            trainer_rehearsal.announce(lambda: _schedule(trainer))
        return call.proceed()
    updates = trainer.global_step
    result = call.proceed()
    if trainer.global_step > updates and trainer_rehearsal.is_due(
        owner, lambda: trainer.optimizers
    ):
        trainer_rehearsal.rehearse(run, lambda: _files(trainer), lambda: _schedule(trainer))
    return result


def _savers(trainer: Any) -> list[Any]:
    return [c for c in trainer.checkpoint_callbacks if hasattr(c, "save_top_k")]


def _best(savers: list[Any]) -> list[str]:
    """With `save_top_k=-1` it lists every checkpoint among the best."""
    top = [path for saver in savers if saver.save_top_k > 0 for path in saver.best_k_models]
    paths = [*top, *(saver.best_model_path for saver in savers)]
    return [lightning_paths.local_path(path) or "" for path in paths]


def _files(trainer: Any) -> Files:
    """Not through `dump_checkpoint`: the script's hooks may write files, or be collectives."""
    model, savers = trainer.lightning_module, _savers(trainer)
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
    return trainer_rehearsal.one_file(model, optimizers, keys, rest, _CAVEAT if is_edited else "")


def _schedule(trainer: Any) -> Schedule:
    savers = [s for s in _savers(trainer) if s.save_top_k or s.save_last]
    if not savers:
        return Schedule()
    folder = lightning_paths.local_path(savers[0].dirpath) or str(savers[0].dirpath)
    counts = [
        _saves_to_come(trainer, saver) if saver.save_top_k < 0 else saver.save_top_k
        for saver in savers
    ]
    if None in counts:
        return Schedule(folder, setting=_SETTING)
    count = sum(filter(None, counts)) + sum(saver.save_last is True for saver in savers)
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
