"""Fabric, through which Lightning's Trainer writes its files too."""

from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakSet

from suresave.errors import CheckpointError, UnpicklableError
from suresave.integrations import lightning_paths
from suresave.protection import file_saves, hooking, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run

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
_CAVEAT = "That counts each model and optimizer that Fabric has set up."

_models: WeakSet[Any] = WeakSet()
_optimizers: WeakSet[Any] = WeakSet()


def patch(fabric: ModuleType, run: Run) -> None:
    require_known_version(fabric)
    cloud_io = hooking.part_of(fabric, "utilities.cloud_io")
    model = hooking.part_of(fabric, "wrappers._FabricModule")
    optimizer = hooking.part_of(fabric, "wrappers._FabricOptimizer")
    save = hooking.find(cloud_io, "_atomic_save", "checkpoint", "filepath", exact=True)
    new_model = hooking.find(model, "__init__", "self")
    new_optimizer = hooking.find(optimizer, "__init__", "self", "optimizer")
    step = hooking.find(optimizer, "step", "self")
    save.wrap(partial(_save, run))
    new_model.wrap(partial(_enlist, _models, "self"))
    new_optimizer.wrap(partial(_enlist, _optimizers, "optimizer"))
    step.wrap(partial(_step, run))


def require_known_version(module: ModuleType) -> None:
    hooking.require_version(module, (1, 9), below=(3, 0))


def can_rehearse(strategy: object) -> bool:
    packages = ("lightning", "lightning_fabric", "pytorch_lightning")
    own = (kind for kind in type(strategy).__mro__ if kind.__module__.split(".")[0] in packages)
    return next(own, object).__name__ in _REHEARSED_STRATEGIES


def _save(run: Run, call: Call) -> None:
    path = lightning_paths.local_path(call["filepath"])
    if path is None:
        return call.proceed()  # type: ignore[no-any-return]
    try:
        file_saves.save_state(
            run,
            call["checkpoint"],
            lightning_paths.target(path),
            lambda to: call.proceed(filepath=to),
        )
    except UnpicklableError as error:
        # At an AttributeError, which this also is, 1.9 would save without any hyperparameter.
        raise CheckpointError(error.cause, str(error)) from error.__cause__
    return None


def _enlist(known: WeakSet[Any], parameter: str, call: Call) -> None:
    call.proceed()
    if type(call[parameter]).__hash__ is not None:
        known.add(call[parameter])


def _step(run: Run, call: Call) -> Any:
    result = call.proceed()
    hooking.outside_compilation(_rehearse_if_due, run, getattr(call["self"], "_strategy", None))
    return result


def _rehearse_if_due(run: Run, strategy: object) -> None:
    if trainer_rehearsal.is_due(strategy, lambda: _optimizers) and can_rehearse(strategy):
        trainer_rehearsal.rehearse(run, _files, trainer_rehearsal.Schedule)


def _files() -> trainer_rehearsal.Files:
    files = trainer_rehearsal.files_of(_models, _optimizers)
    return trainer_rehearsal.Files(files.once, files.on_each_rank, files.caveat or _CAVEAT)
