"""Tells a `Fit` how far the Trainer has come, and keeps Lightning's SIGTERM out of its way."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from suresave.frameworks.lightning import outputs
from suresave.frameworks.lightning.fit import Fit
from suresave.protection import hooking
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run

if TYPE_CHECKING:
    from suresave.frameworks import Hook

_COUNTS_VERSIONS = "_suresave_counts_versions"  # on a logger, with which it is pickled

_fit: Fit | None = None


def patch(module: ModuleType, run: Run) -> list["Hook"]:
    package = sys.modules[module.__name__.rpartition(".")[0]]
    part = partial(hooking.part_of, package)
    trainer, saver = module.Trainer, part("callbacks.model_checkpoint.ModelCheckpoint")
    if hooking.version_of(package).startswith("1."):
        fit_loop = part("loops.fit_loop.FitLoop")
        epoch_loop = part("loops.epoch.training_epoch_loop.TrainingEpochLoop")
        validation = part("loops.dataloader.evaluation_loop.EvaluationLoop")
        batches = part("loops.epoch.evaluation_epoch_loop.EvaluationEpochLoop")
        checkpoints = part("trainer.connectors.checkpoint_connector.CheckpointConnector")
        signals = part("trainer.connectors.signal_connector.SignalConnector")
        restorer = trainer
    else:
        fit_loop = part("loops.fit_loop._FitLoop")
        epoch_loop = part("loops.training_epoch_loop._TrainingEpochLoop")
        validation = batches = part("loops.evaluation_loop._EvaluationLoop")
        restorer = checkpoints = part(
            "trainer.connectors.checkpoint_connector._CheckpointConnector"
        )
        signals = part("trainer.connectors.signal_connector._SignalConnector")

    def of_fit(owner: Any, name: str, wrapper: Callable[[Fit, Call], Any], *more: str) -> "Hook":
        return hooking.find(owner, name, "self", *more), partial(_if_of_fit, wrapper)

    hooks = [
        (hooking.find(trainer, "_fit_impl", "self", "ckpt_path"), _fit_impl),
        (hooking.find(saver, "_save_checkpoint", "self", "trainer"), _saver_saves),
        of_fit(restorer, "_restore_modules_and_callbacks", _restore, "checkpoint_path"),
        of_fit(checkpoints, "restore", _tuner_restores),
        of_fit(checkpoints, "dump_checkpoint", _dump),
        of_fit(signals, "register_signal_handlers", _begin),
        of_fit(trainer, "_run_stage", _run_stage),
        of_fit(fit_loop, "on_advance_start", _epoch_starts),
        of_fit(epoch_loop, "advance", _batch),
        of_fit(epoch_loop, "on_advance_end", _batch_ends),
        of_fit(validation, "on_run_start", _validation_starts),
        of_fit(batches, "_evaluation_step", _validation_batch),
    ]
    for name in ("loggers.csv_logs.CSVLogger", "loggers.tensorboard.TensorBoardLogger"):
        hooks.append((hooking.find(part(name), "_get_next_version", "self"), _next_version))
    # 2.0 and 2.1 brought these.
    fabric = "lightning.fabric" if "." in package.__name__ else "lightning_fabric"
    launcher = sys.modules.get(f"{fabric}.strategies.launchers.subprocess_script")
    observer = getattr(launcher, "_ChildProcessObserver", None)
    for owner, name, wrapper in (
        (signals, "_sigterm_notifier_fn", _sigterm),
        (observer, "_terminate_all", _kill_ranks),
        (saver, "_should_remove_checkpoint", _may_rotate),
    ):
        if hasattr(owner, name):
            hooks.append((hooking.find(owner, name, "self"), wrapper))
    return hooks


def _if_of_fit(wrapper: Callable[[Fit, Call], Any], run: Run, call: Call) -> Any:
    trainer = getattr(call["self"], "trainer", call["self"])
    if _fit is not None and _fit.trainer is trainer and trainer.state.fn == "fit":
        return wrapper(_fit, call)
    return call.proceed()


def _fit_impl(run: Run, call: Call) -> Any:
    global _fit
    if _fit is not None:  # a callback fits a model of its own
        return call.proceed()
    trainer = call["self"]
    _fit = Fit(run, trainer, call["ckpt_path"], _has_new_version(trainer))
    try:
        with _fit.block:
            return call.proceed()
    finally:
        _fit = None


def _next_version(run: Run, call: Call) -> Any:
    setattr(call["self"], _COUNTS_VERSIONS, True)
    return call.proceed()


def _has_new_version(trainer: Any) -> bool:
    """Whether the logger takes a new folder at each start, as it does unless it is given one."""
    fields = vars(trainer.loggers[0]) if trainer.loggers else {}
    given = {fields[name] is not None for name in ("_version", "_id", "_run_id") if name in fields}
    return _COUNTS_VERSIONS in fields or given == {False}


def _restore(fit: Fit, call: Call) -> None:
    path = fit.checkpoint_to_load(call["checkpoint_path"])
    if fit.chosen and call["self"] is fit.trainer:  # 1.9
        fit.trainer._ckpt_path = path
    call.proceed(checkpoint_path=path)
    fit.loaded(path, fit.trainer._checkpoint_connector._loaded_checkpoint)


def _tuner_restores(fit: Fit, call: Call) -> None:
    """A finder among the callbacks would make Lightning forget the rest of the resume."""
    connector = call["self"]
    loaded = connector._loaded_checkpoint
    call.proceed()
    if fit.chosen:
        connector._loaded_checkpoint, connector._ckpt_path = loaded, fit.chosen


def _dump(fit: Fit, call: Call) -> Any:
    checkpoint = call.proceed()
    if (entry := fit.entry()) is not None:
        checkpoint[outputs.KEY] = entry
    return checkpoint


def _saver_saves(run: Run, call: Call) -> None:
    call.proceed()
    if _fit is not None and _fit.trainer is call["trainer"] and not call["self"].save_weights_only:
        _fit.restart_clock()


def _may_rotate(run: Run, call: Call) -> Any:
    """Lightning spares the file that a script resumes from, which would leave one a restart."""
    if _fit is None or not _fit.chosen:
        return call.proceed()
    connector = _fit.trainer._checkpoint_connector
    path, connector._ckpt_path = connector._ckpt_path, None
    try:
        return call.proceed()
    finally:
        connector._ckpt_path = path


def _begin(fit: Fit, call: Call) -> None:
    call.proceed()
    fit.begin()


def _run_stage(fit: Fit, call: Call) -> Any:
    with fit.block:  # closed before Lightning puts the earlier handlers back
        result = call.proceed()
        fit.finish()
    return result


def _epoch_starts(fit: Fit, call: Call) -> None:
    fit.before_epoch()
    call.proceed()
    fit.after_epoch_start()


def _batch(fit: Fit, call: Call) -> None:
    fit.before_batch()
    step = fit.trainer.global_step
    call.proceed()
    fit.after_batch(has_stepped=fit.trainer.global_step > step)


def _batch_ends(fit: Fit, call: Call) -> None:
    call.proceed()
    fit.keep_epoch_open()


def _validation_starts(fit: Fit, call: Call) -> None:
    fit.before_validation()
    call.proceed()


def _validation_batch(fit: Fit, call: Call) -> Any:
    result = call.proceed()
    fit.after_validation_batch()
    return result


def _sigterm(run: Run, call: Call) -> None:
    """Lightning's handler broadcasts in the middle of any other collective, and exits with 0."""
    if _fit is None or _fit.loop is None or not _fit.loop.can_stop:
        call.proceed()


def _kill_ranks(run: Run, call: Call) -> None:
    """Lightning takes a rank that has stopped for one that has failed, and kills the others."""
    if not run.log.of_kind("stopped"):
        call.proceed()
