"""`torch.save`, and `Path.write_bytes` of what it has made in memory.

The write path is imported at the first save. That keeps `import torch` quick, and it may be the
write path itself that is importing torch just now.
"""

import functools
import inspect
import io
import pathlib
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from suresave.formats.identify import HEAD_BYTES, is_torch_archive
from suresave.integrations.patches import crashes
from suresave.protection.hooking import rebind, untraced
from suresave.protection.protected_run import Run


def patch(torch: ModuleType, run: Run) -> None:
    stock = torch.save
    signature = inspect.signature(torch.save)

    is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False)

    @functools.wraps(torch.save)
    def save(*args: Any, **kwargs: Any) -> Any:
        caller = None if is_compiling() else sys._getframe().f_back
        module = str(caller.f_globals.get("__name__")) if caller else ""
        # How a tensor is pickled, which is very frequent, and our own use: no checkpoints.
        if module == "torch.storage" or module.startswith("suresave."):
            return stock(*args, **kwargs)
        return untraced(bind_and_save)(args, kwargs, module)

    def bind_and_save(args: tuple[Any, ...], kwargs: dict[str, Any], module: str) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:
            return stock(*args, **kwargs)
        return _save(run, stock, call, module)

    rebind(torch.save, save)
    _alias_builtin(stock, save)
    _patch_write_bytes(run)
    crashes.watch(torch, run)


def _alias_builtin(stock: Callable[..., Any], alias: Callable[..., Any]) -> None:
    """TorchScript knows `torch.save` by identity. Not in `private`, which needs all of torch."""
    builtins: Any = sys.modules.get("torch.jit._builtins")
    with suppress(AttributeError):
        if operator := builtins._find_builtin(stock):
            builtins._register_builtin(alias, operator)


def _save(run: Run, stock: Callable[..., Any], call: inspect.BoundArguments, caller: str) -> Any:
    from suresave.protection import file_saves
    from suresave.protection.file_saves import Save, Unprotectable
    from suresave.tensors import planning, private, walking

    (_, state), (f_name, f), *options = call.arguments.items()
    if caller.startswith("torch.distributed.checkpoint"):
        result = stock(*call.args, **call.kwargs)
        if type(f) is not io.BytesIO:
            reason = "torch.distributed.checkpoint writes its own files"
            run.passed_through(walking.tensor_bytes(state), reason)
        return result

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

    return file_saves.redirect(run, Save(f, state, prepare, save_to, stock_opens_first=True))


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
                from suresave.tensors.flat_files import prepare_bytes

                def save_to(path: Any) -> int:
                    return stock(pathlib.Path(path), data)

                file_saves.redirect(run, Save(self, None, lambda _: prepare_bytes(view), save_to))
                return view.nbytes
        return stock(self, data)

    pathlib.Path.write_bytes = write_bytes  # type: ignore[method-assign]
