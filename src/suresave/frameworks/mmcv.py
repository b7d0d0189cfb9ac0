"""mmcv 1.x: its writer, which buffers in memory, the `latest.pth` link, and the best checkpoint."""

import os
import platform
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from suresave.frameworks import Adapter, Hook, mmengine
from suresave.policy import rehearsal
from suresave.policy.rehearsal import Files
from suresave.protection import file_saves, hooking, small_files, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.protection.trainer_rehearsal import Schedule

_POINTER = "latest.pth"

_is_fetching: ContextVar[bool] = ContextVar("is_fetching", default=False)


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
    writer.torch = _FetchingTorch()
    return [
        (save, _save),
        *((seam, partial(_save_and_link, counter)) for counter, seam in linking_saves.items()),
        (save_best, mmengine.save_then_delete),
        (deletion, partial(mmengine.delete_later, "filepath")),
        (step, _after_step),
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


ADAPTER = Adapter({"mmcv.runner": _patch}, versions=((1, 4), (2, 0)))
