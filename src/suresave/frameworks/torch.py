"""torch itself: its saves, its crashes and failed loads, its loss scalers and its process groups.

This file is imported at the end of `import torch`. What needs all of torch is imported on use:
that keeps it quick, and it may be the write path itself that is importing torch just now.
"""

import functools
import inspect
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from suresave import events, signals
from suresave.formats.identify import HEAD_BYTES, is_torch_archive
from suresave.frameworks import Adapter, Hook
from suresave.protection import (
    background_hooks,
    background_saves,
    bursts,
    crashes,
    dcp_saves,
    deletions,
    fresh_start,
    hooking,
    loads,
    opening,
    rank_parents,
    renames,
    torch_writers,
)
from suresave.protection.hooking import outside_compilation, rebind, untraced
from suresave.protection.protected_run import Run
from suresave.storage import targets

_LOCAL_PATHS = (str, pathlib.PosixPath, pathlib.WindowsPath)

_watches: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _patch_saves(torch: ModuleType, run: Run) -> list[Hook]:
    stock = torch.save
    signature = inspect.signature(stock)

    is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False)

    def bind_and_save(args: tuple[Any, ...], kwargs: dict[str, Any], module: str) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:
            return stock(*args, **kwargs)
        return _save(run, stock, call, module)

    def route(args: tuple[Any, ...], kwargs: dict[str, Any], module: str, at: int) -> Any:
        if len(args) != 2 or kwargs or type(args[1]) not in _LOCAL_PATHS:
            return bind_and_save(args, kwargs, module)
        ordinary = functools.partial(bind_and_save, args, kwargs, module)
        return bursts.save(run, (module, at), stock, args[0], os.fspath(args[1]), ordinary)

    untraced_save: Callable[..., Any] = route

    @functools.wraps(stock)
    def save(*args: Any, **kwargs: Any) -> Any:
        nonlocal untraced_save
        caller = None if is_compiling() else sys._getframe().f_back
        module = str(caller.f_globals.get("__name__")) if caller else ""
        # How a tensor is pickled, which is very frequent, and our own use: no checkpoints.
        if module == "torch.storage" or hooking.is_ours(caller):
            return stock(*args, **kwargs)
        if caller is None:
            return untraced(bind_and_save)(args, kwargs, module)
        if untraced_save is route:  # wrapping it costs as much as a small save
            untraced_save = untraced(route)
        return untraced_save(args, kwargs, module, caller.f_lasti)

    rebind(stock, save)
    _alias_builtin(stock, save)
    _patch_write_bytes(run)
    _patch_builtins(run)
    loads.patch(torch, run)
    crashes.watch(run)
    background_saves.when_on(background_hooks.hook)
    background_saves.begin(run)
    return []


def _alias_builtin(stock: Callable[..., Any], alias: Callable[..., Any]) -> None:
    """TorchScript knows `torch.save` by identity. Not in `private`, which needs all of torch."""
    builtins: Any = sys.modules.get("torch.jit._builtins")
    with suppress(AttributeError):
        if operator := builtins._find_builtin(stock):
            builtins._register_builtin(alias, operator)


def _save(run: Run, stock: Callable[..., Any], call: inspect.BoundArguments, caller: str) -> Any:
    from suresave.protection import file_saves
    from suresave.protection.file_saves import Save, Unprotectable
    from suresave.tensors import planning, private

    (_, state), (f_name, f), *options = call.arguments.items()
    if caller.startswith("torch.distributed.checkpoint") and not targets.is_path(f):  # one item
        return stock(*call.args, **call.kwargs)

    def prepare(shown: str) -> planning.Prepared:
        for name, value in options:
            if value != call.signature.parameters[name].default:
                raise Unprotectable(f"it was called with its own {name}")
        if private.is_skipping_data():
            raise Unprotectable("skip_data is in force")
        return planning.prepare(state, run.settings.unpicklable, shown)

    def save_to(target: Any) -> Any:
        call.arguments[f_name] = target
        return stock(*call.args, **call.kwargs)

    least = 0 if private.is_skipping_data() else None  # it leaves holes
    save = Save(f, state, prepare, save_to, stock_opens_first=True, least_bytes=least, claim="file")
    return file_saves.redirect(run, save)


def _patch_builtins(run: Run) -> None:
    """Only a program that has imported torch is taken for a trainer."""
    hooks: dict[Any, Any] = {io.open: opening.hook_for(run, io.open)}
    hooks |= {f: functools.partial(deletions.remove, f) for f in (os.remove, os.unlink)}
    movers = (os.rename, os.replace, os.link)
    hooks |= {f: functools.partial(renames.rename, run, f) for f in movers}
    hooks[shutil.rmtree] = functools.partial(deletions.remove_tree, run, shutil.rmtree)
    hooking.replace_builtins(hooks)
    deletions.begin()


def _patch_write_bytes(run: Run) -> None:
    stock = pathlib.Path.write_bytes

    @functools.wraps(stock)
    def write_bytes(self: pathlib.Path, data: Any) -> int:
        view = memoryview(data)
        is_local = type(self) in (pathlib.PosixPath, pathlib.WindowsPath)
        if is_local and view.c_contiguous and view.nbytes:
            view = view.cast("B")
            if is_torch_archive(bytes(view[:HEAD_BYTES])):
                from suresave.protection import file_saves
                from suresave.protection.file_saves import Save
                from suresave.tensors.planning import prepare_bytes

                def save_to(path: Any) -> int:
                    return stock(pathlib.Path(path), data)

                save = Save(self, None, lambda _: prepare_bytes(view), save_to, claim="file")
                file_saves.redirect(run, save)
                return view.nbytes
        return stock(self, data)

    pathlib.Path.write_bytes = write_bytes  # type: ignore[method-assign]


def _patch_grad_scaler(module: ModuleType, run: Run) -> list[Hook]:
    """It keeps no count of the updates that it skips, so they are counted here."""
    for name in ("GradScaler", "ShardedGradScaler"):
        kind = vars(module).get(name)
        if kind is not None and kind.__module__ == module.__name__ and "update" in vars(kind):
            kind.update = _watched(kind.update)
    return []


def _watched(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        outside_compilation(_count, self)
        return stock(self, *args, **kwargs)

    return update


@signals.transparent
def _count(scaler: Any) -> None:
    try:
        if not scaler.is_enabled():
            return
        from suresave.policy.skipped_updates import SkipWatch
        from suresave.tensors import private

        overflows = private.scaler_overflows(scaler)
        if overflows and not _is_recording_a_graph(overflows[0]):
            if scaler not in _watches:
                _watches[scaler] = SkipWatch()
            _watches[scaler].after_update(overflows, lambda: private.scaler_scale(scaler))
    except Exception as error:
        events.warning(
            "internal-error",
            f"Skipped updates cannot be counted ({error!r}).",
            once="no skip watch",
        )


def _is_recording_a_graph(flag: Any) -> bool:
    """Reading a flag would then raise, or on XLA cut the graph in two."""
    if flag.is_cuda:
        return bool(sys.modules["torch"].cuda.is_current_stream_capturing())
    return bool(flag.device.type == "xla")


def _patch_process_groups(module: ModuleType, run: Run) -> list[Hook]:
    """Switches the hang guard on for each. Until there is one, nothing runs."""
    from suresave.distributed import guard, internals

    guard.turn_on(lambda: run.settings.grace, overrule=False)
    if run.settings.mirrors:
        from suresave.protection import shared_disk

        internals.on_default_group_change(lambda made: shared_disk.require(run) if made else None)
    return []


def _patch_agent(module: ModuleType, run: Run) -> list[Hook]:
    """torchrun's, which would restart its workers with the checkpoint of their first start."""
    if run.settings.resume_from is None:
        return []
    from suresave.protection.resume_arguments import start_workers

    start = hooking.find(module.LocalElasticAgent, "_start_workers", "worker_group")
    return [(start, start_workers)]


ADAPTER = Adapter(
    {
        "torch": _patch_saves,
        "suresave.loading": loads.watch_load,
        "suresave.saving": fresh_start.watch_saves,
        "torch.jit": torch_writers.patch_jit,
        "torch.export": torch_writers.patch_export,
        "torch.distributed.distributed_c10d": _patch_process_groups,
        "torch.distributed.elastic.agent.server.api": rank_parents.patch_agent,
        "torch.multiprocessing.spawn": rank_parents.patch_spawn,
        "torch.distributed.checkpoint": dcp_saves.patch,
        "torch.distributed.elastic.agent.server.local_elastic_agent": _patch_agent,
        "torch.amp.grad_scaler": _patch_grad_scaler,
        "torch.cuda.amp.grad_scaler": _patch_grad_scaler,
        "torch.distributed.fsdp.sharded_grad_scaler": _patch_grad_scaler,
    }
)
