"""mmcv 1.x: its writer, which buffers in memory, `latest.pth`, the best checkpoint, its runners."""

import os
import platform
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from suresave.frameworks import Adapter, Hook, mmengine
from suresave.frameworks.mmengine import runner_loop
from suresave.policy import rehearsal
from suresave.policy.rehearsal import Files
from suresave.protection import file_saves, hooking, small_files, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Schedule

_POINTER = "latest.pth"

_is_fetching: ContextVar[bool] = ContextVar("is_fetching", default=False)
_resumed_from: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by runner


def _patch(runner: ModuleType, run: Run) -> list[Hook]:
    writer = hooking.part_of(runner, "checkpoint")
    disk = import_module("mmcv.fileio.file_client").HardDiskBackend
    save = hooking.find(writer, "save_checkpoint", "filename", "file_client_args")
    parameters = "self", "out_dir", "filename_tmpl", "create_symlink"
    linking_saves = {
        "epoch": hooking.find(runner.EpochBasedRunner, "save_checkpoint", *parameters),
        "iter": hooking.find(runner.IterBasedRunner, "save_checkpoint", *parameters),
    }
    save_best = hooking.find(runner.EvalHook, "_save_ckpt")
    deletion = hooking.find(disk, "remove", "filepath")
    step = hooking.find(runner.CheckpointHook, "after_train_iter", "self", "runner")
    regular = hooking.find(runner.CheckpointHook, "_save_checkpoint", "self", "runner")
    kinds = runner.EpochBasedRunner, runner.IterBasedRunner
    runs = [hooking.find(kind, "run", "self", "data_loaders", "workflow") for kind in kinds]
    resumes = [
        hooking.find(kind, "resume", "self", "checkpoint", "map_location")
        for kind in (runner.BaseRunner, runner.IterBasedRunner)
    ]
    iteration = hooking.find(runner.IterBasedRunner, "train", "self", "data_loader")
    call_hook = hooking.find(runner.BaseRunner, "call_hook", "self", "fn_name")
    writer.torch = _FetchingTorch()
    return [
        (save, _save),
        *((seam, partial(_save_and_link, counter)) for counter, seam in linking_saves.items()),
        (save_best, mmengine.save_then_delete),
        (deletion, partial(mmengine.delete_later, "filepath")),
        (step, _after_step),
        (regular, partial(runner_loop.noting_the_save, lambda _, call: call.proceed())),
        *((seam, _run) for seam in runs),
        *((seam, _resume) for seam in resumes),
        (iteration, _take_up_the_loader),
        (call_hook, _call_hook),
    ]


class _Fetched(Exception):
    """Its argument is the state."""


class _FetchingTorch:
    """One function both builds the state and buffers it. This gets the state out in between."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def save(self, state: object, *args: Any, **kwargs: Any) -> None:
        if _is_fetching.get():
            raise _Fetched(state)
        torch.save(state, *args, **kwargs)


def _save(run: Run, call: Call) -> None:
    path = call["filename"]
    if not mmengine.is_local(path, call["file_client_args"]):
        call.proceed()
        return
    token = _is_fetching.set(True)
    try:
        call.proceed()
        return  # a fork of mmcv that has written the file in another way
    except _Fetched as fetched:
        (state,) = fetched.args
    finally:
        _is_fetching.reset(token)
    file_saves.save_state(run, state, path, lambda to: call.proceed(filename=to))


def _save_and_link(counter: str, run: Run, call: Call) -> None:
    folder = call["out_dir"]
    if not (call["create_symlink"] and mmengine.is_local(folder)):
        call.proceed()
        return
    call.proceed(create_symlink=False)
    name = call["filename_tmpl"].format(getattr(call["self"], counter) + 1)
    if name != _POINTER:
        point = (
            small_files.copy if platform.system() == "Windows" else small_files.link
        )  # as mmcv does
        point(run, os.path.join(folder, name), os.path.join(folder, _POINTER))


def _after_step(run: Run, call: Call) -> Any:
    hook, runner = call["self"], call["runner"]
    if rehearsal.is_due(hook, lambda: _optimizers(runner)):
        trainer_rehearsal.rehearse(
            run, lambda: _files(hook, runner), lambda: _schedule(hook, runner)
        )
    return call.proceed()


def _optimizers(runner: Any) -> list[Any]:
    optimizer = runner.optimizer
    return list(optimizer.values() if isinstance(optimizer, dict) else filter(None, [optimizer]))


def _files(hook: Any, runner: Any) -> Files:
    optimizers = _optimizers(runner) if hook.save_optimizer else []
    keys = "state_dict", "optimizer"
    return rehearsal.one_file(runner.model, optimizers, keys, {"meta": runner.meta}, "")


def _schedule(hook: Any, runner: Any) -> Schedule:
    epochs, steps = (runner.epoch, runner.max_epochs), (runner.iter, runner.max_iters)
    return mmengine.schedule_of(hook, epochs, steps)


class _Training(runner_loop.Training):
    def __init__(self, run: Run, runner: Any, hook: Any, loader: Any) -> None:
        self.by_epoch = isinstance(runner, import_module("mmcv.runner").EpochBasedRunner)
        template = hook.args.get(
            "filename_tmpl", f"{'epoch' if self.by_epoch else 'iter'}_{{}}.pth"
        )
        super().__init__(run, runner, hook, template, counts_epochs=self.by_epoch)
        self._loader = loader
        self.chosen: str | None = None
        self.to_skip = 0  # batches

    def epoch_length(self) -> int:
        return len(self._loader)

    def accumulation(self) -> list[int]:
        return [getattr(each, "cumulative_iters", 1) for each in self.runner.hooks]

    def averages(self) -> list[Any]:
        """The EMA hooks of mmcv and mmdet."""
        return [each for each in self.runner.hooks if hasattr(each, "_swap_ema_parameters")]

    def write(self, name: str, meta: dict[str, Any]) -> None:
        runner, given = self.runner, self.hook.args
        options = {**given, "filename_tmpl": name, "meta": {**meta, **(given.get("meta") or {})}}
        # Each epoch begins by swapping the weights with their average, also after a resume.
        averages = self.averages() if self.by_epoch else []
        for each in averages:
            each._swap_ema_parameters()
        # It would count this epoch as finished, and this iteration not.
        runner._epoch, runner._iter = runner.epoch - 1, runner.iter + 1
        try:
            runner.save_checkpoint(self.hook.out_dir, **options)
        finally:
            runner._epoch, runner._iter = runner.epoch + 1, runner.iter - 1
            for each in averages:
                each._swap_ema_parameters()

    def take_up(self) -> None:
        """Once the hooks have begun, as that of the EMA may be the one that resumes."""
        runner, path = self.runner, _resumed_from.get(self.runner)
        self.asked_for = None if self.chosen else path
        if self.by_epoch:
            self.to_skip = self.batches_done(path)
            self.skip(runner, self.to_skip)
        elif path and (count := self.iterations_in(path)) and count - runner.iter in (0, 1):
            runner._iter = self.to_skip = count  # its own checkpoints are one short
        self.began_at = runner.iter


def _run(run: Run, call: Call) -> Any:
    runner = call["self"]
    hook = runner_loop.saving_hook(runner, import_module("mmcv.runner").CheckpointHook)
    flows = zip(call["workflow"], call["data_loaders"], strict=False)
    loaders = [loader for flow, loader in flows if flow[0] == "train"]
    if hook is None or not loaders or not (hook.out_dir or runner.work_dir):
        return runner_loop.without_a_hook(run, call)
    training = _Training(run, runner, hook, loaders[0])
    with training.going_on():
        is_scripts = runner in _resumed_from or any(h.checkpoint for h in training.averages())
        training.chosen = None if is_scripts or runner.iter else training.choose()
        if training.chosen:
            runner.resume(training.chosen)
            for each in training.averages():  # it loads the file again, once its buffers exist
                each.checkpoint = training.chosen
        return call.proceed()


def _resume(run: Run, call: Call) -> Any:
    runner, path = call["self"], os.fspath(call["checkpoint"])
    training = runner_loop.current(runner)
    is_ours = isinstance(training, _Training) and training.chosen == path
    result = call.proceed(map_location="cpu") if is_ours else call.proceed()  # there may be no GPU
    _resumed_from[runner] = path
    (runner.meta or {}).pop(runner_loop.MARK_KEY, None)
    return result


def _call_hook(run: Run, call: Call) -> None:
    runner, name = call["self"], call["fn_name"]
    if not isinstance(training := runner_loop.current(runner), _Training):
        call.proceed()
    elif not (training.by_epoch and training.to_skip and name.endswith("_train_iter")):
        call.proceed()
        if name == "before_run":
            training.take_up()
        elif name == "after_train_iter":
            training.after_iteration()
    elif name == "after_train_iter":
        training.to_skip -= 1
        runner._iter -= 1  # the runner is about to count it


def _take_up_the_loader(run: Run, call: Call) -> Any:
    """An IterBasedRunner would begin its data anew."""
    training, batches = runner_loop.current(call["self"]), call["data_loader"]
    if isinstance(training, _Training) and training.to_skip:
        count, training.to_skip = training.to_skip, 0
        with suppress(TypeError, NotImplementedError):  # its data has no end
            epoch, count = divmod(count, len(batches))
            getattr(batches._dataloader.sampler, "set_epoch", int)(epoch)
            batches._epoch, batches.iter_loader = epoch, iter(batches._dataloader)
            for _ in range(count):
                next(batches)
    return call.proceed()


ADAPTER = Adapter({"mmcv.runner": _patch}, versions=((1, 4), (2, 0)))
