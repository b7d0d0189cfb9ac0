"""mmengine: its writer, which buffers in memory, its hook, which deletes first, and its Runner."""

import builtins
import itertools
import os
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from suresave.frameworks import Adapter, Hook
from suresave.frameworks.mmengine import history_buffers, runner_loop
from suresave.policy import rehearsal
from suresave.policy.rehearsal import Files
from suresave.protection import (
    file_saves,
    hooking,
    resume_warnings,
    small_files,
    trainer_rehearsal,
)
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Schedule
from suresave.storage import targets
from suresave.storage.after_commit import AfterCommit, put_off_deletion

_POINTER = "last_checkpoint"
_SETTING = "max_keep_ckpts of CheckpointHook"
_CAVEAT = "That leaves out what other hooks add, such as an EMA."
_DISK: tuple[object, ...] = (None, {}, {"backend": "disk"}, {"backend": "local"})
_OWN_ENGINES = ("DeepSpeedStrategy", "ColossalAIStrategy")

_resumed_from: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by runner
_is_resuming: ContextVar[bool] = ContextVar("is_resuming", default=False)


def _patch_writer(module: ModuleType, run: Run) -> list[Hook]:
    parameters = "checkpoint", "filename", "file_client_args", "backend_args"
    return [(hooking.find(module, "save_checkpoint", *parameters, exact=True), _save)]


def _patch_hook(module: ModuleType, run: Run) -> list[Hook]:
    hook, disk = module.CheckpointHook, import_module("mmengine.fileio").LocalBackend
    noting_the_save = partial(runner_loop.noting_the_save, save_then_delete)
    hooks: list[Hook] = [
        (hooking.find(hook, "_save_checkpoint", "self", "runner"), noting_the_save),
        (hooking.find(hook, "_save_best_checkpoint"), save_then_delete),
        (hooking.find(disk, "remove", "filepath"), partial(delete_later, "filepath")),
        (hooking.find(disk, "rmtree", "dir_path"), partial(delete_later, "dir_path")),
        (hooking.find(hook, "after_train_iter", "self", "runner"), _after_step),
    ]
    vars(module)["open"] = partial(_open, run)
    return hooks


def _patch_runner(module: ModuleType, run: Run) -> list[Hook]:
    runner = module.Runner
    return [
        (hooking.find(runner, "train", "self"), _train),
        (hooking.find(runner, "load_or_resume", "self"), _load_or_resume),
        (hooking.find(runner, "resume", "self", "filename"), _resume),
        (hooking.find(runner, "call_hook", "self", "fn_name"), _call_hook),
        (hooking.find(module, "_load_checkpoint", "filename"), _load),
    ]


def save_then_delete(run: Run, call: Call) -> Any:
    with run.removing_rescue_copies(), AfterCommit():
        return call.proceed()


def delete_later(parameter: str, run: Run, call: Call) -> None:
    put_off_deletion(call[parameter], call.proceed)


def is_local(path: object, *backend_arguments: dict[str, Any] | None) -> bool:
    is_path = targets.is_path(path) and "://" not in str(path)
    return is_path and all(arguments in _DISK for arguments in backend_arguments)


def schedule_of(
    hook: Any, epochs: tuple[int, int | None], steps: tuple[int, int | None]
) -> Schedule:
    """For mmcv's hook too. `epochs` and `steps` are each how many are done, and of how many."""
    folder = str(hook.out_dir)
    best = len(getattr(hook, "key_indicators", ())) if getattr(hook, "save_best", None) else 0
    if hook.max_keep_ckpts > 0:
        return Schedule(folder, kept=hook.max_keep_ckpts + best, setting=_SETTING)
    done, total = epochs if hook.by_epoch else steps
    if total is None:
        return Schedule(folder, setting=_SETTING)
    regular = total // hook.interval - done // hook.interval if hook.interval > 0 else 0
    has_extra_last = hook.save_last and (hook.interval <= 0 or total % hook.interval != 0)
    return Schedule(folder, saves=regular + has_extra_last + best, setting=_SETTING)


def _save(run: Run, call: Call) -> None:
    path = call["filename"]
    arguments = call["file_client_args"], call["backend_args"]
    if not is_local(path, *arguments) or None not in arguments:
        call.proceed()
        return
    file_saves.save_state(run, call["checkpoint"], path, lambda to: call.proceed(filename=to))


def _open(run: Run, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if mode == "w" and not (args or kwargs) and os.path.basename(str(path)) == _POINTER:
        return small_files.open_text(run, path)
    return builtins.open(path, mode, *args, **kwargs)


def _after_step(run: Run, call: Call) -> Any:
    hook, runner = call["self"], call["runner"]

    def schedule() -> Schedule:
        return schedule_of(hook, (runner.epoch, runner.max_epochs), (runner.iter, runner.max_iters))

    if type(getattr(runner, "strategy", None)).__name__ in _OWN_ENGINES:
        if rehearsal.is_due(hook, list):
            trainer_rehearsal.announce(schedule)
    elif rehearsal.is_due(hook, lambda: _optimizers(runner)):
        trainer_rehearsal.rehearse(run, lambda: _files(hook, runner), schedule)
    return call.proceed()


def _optimizers(runner: Any) -> list[Any]:
    return [each.optimizer for each in _wrappers(runner)]


def _wrappers(runner: Any) -> list[Any]:
    wrapper = runner.optim_wrapper
    return list(wrapper.values()) if hasattr(wrapper, "values") else [wrapper]


def _files(hook: Any, runner: Any) -> Files:
    dataset = runner.train_dataloader.dataset
    rest = {
        "meta": {"dataset_meta": getattr(dataset, "metainfo", None)},
        "message_hub": runner.message_hub.state_dict(),
    }
    if hook.save_param_scheduler and isinstance(runner.param_schedulers, list):
        rest["param_schedulers"] = [each.state_dict() for each in runner.param_schedulers]
    editors = {other.before_save_checkpoint.__qualname__.split(".")[0] for other in runner.hooks}
    caveat = _CAVEAT if editors - {"Hook", "RuntimeInfoHook"} else ""
    optimizers = _optimizers(runner) if hook.save_optimizer else []
    return rehearsal.one_file(runner.model, optimizers, ("state_dict", "optimizer"), rest, caveat)


class _Training(runner_loop.Training):
    def epoch_length(self) -> int:
        return len(self.runner.train_dataloader)

    def accumulation(self) -> list[int]:
        return [getattr(each, "_accumulative_counts", 1) for each in _wrappers(self.runner)]

    def lacks(self, path: str) -> str | None:
        is_best = os.path.basename(path).startswith("best_")
        return "It holds only the weights." if is_best else None

    def write(self, name: str, meta: dict[str, Any]) -> None:
        runner, hook = self.runner, self.hook
        runner.save_checkpoint(
            hook.out_dir,
            name,
            hook.file_client_args,
            save_param_scheduler=runner.param_schedulers is not None,
            meta={**meta, "epoch": runner.epoch, "iter": runner.iter + 1},
            by_epoch=False,
            backend_args=hook.backend_args,
            **hook.args,
        )
        path = hook.file_backend.join_path(hook.out_dir, name)
        small_files.write_text(self.run, os.path.join(runner.work_dir, _POINTER), str(path))


def _train(run: Run, call: Call) -> Any:
    runner = call["self"]
    hook = runner_loop.saving_hook(runner, import_module("mmengine.hooks").CheckpointHook)
    if hook is None:
        return runner_loop.without_a_hook(run, call)
    if run.settings.resume:
        resume_warnings.allowed_at_resume |= history_buffers.names_allowed(_history_buffer())
    with _Training(run, runner, hook, hook.filename_tmpl, counts_epochs=hook.by_epoch).going_on():
        return call.proceed()


def _load_or_resume(run: Run, call: Call) -> None:
    runner = call["self"]
    if (training := runner_loop.current(runner)) is None:  # a validation, or a test
        call.proceed()
        return
    has_pointer = os.path.exists(os.path.join(runner.work_dir, _POINTER))
    is_scripts = runner in _resumed_from or (runner._resume and (runner._load_from or has_pointer))
    by_pointer = runner not in _resumed_from and not runner._load_from
    if not (is_scripts or runner.iter) and (path := training.choose()):
        was_asked, runner._resume = runner._resume, True  # else the EMA hook swaps its two models
        runner.resume(path)
        runner._resume = was_asked
    else:
        call.proceed()
        training.asked_for = None if by_pointer else _resumed_from.get(runner)
    loop, training.began_at = runner.train_loop, runner.iter
    if hasattr(loop, "run_epoch"):
        training.skip(loop, training.batches_done(_resumed_from.get(runner)))
    elif run.settings.resume and runner.iter >= runner.max_iters:
        loop.dataloader_iterator = itertools.repeat(None)  # it would load each batch once more


def _resume(run: Run, call: Call) -> Any:
    token = _is_resuming.set(run.settings.resume)
    try:
        result = call.proceed()
    finally:
        _is_resuming.reset(token)
    _resumed_from[call["self"]] = os.fspath(call["filename"])
    return result


def _load(run: Run, call: Call) -> Any:
    if not _is_resuming.get():
        return call.proceed()
    return history_buffers.load(call["filename"], call.proceed, _history_buffer())


def _history_buffer() -> Any:
    return import_module("mmengine.logging").HistoryBuffer


def _call_hook(run: Run, call: Call) -> None:
    call.proceed()
    if call["fn_name"] == "after_train_iter" and (training := runner_loop.current(call["self"])):
        training.after_iteration()


ADAPTER = Adapter(
    {
        "mmengine.runner.checkpoint": _patch_writer,
        "mmengine.hooks.checkpoint_hook": _patch_hook,
        "mmengine.runner.runner": _patch_runner,
    },
    versions=((0, 7), (1, 0)),
)
