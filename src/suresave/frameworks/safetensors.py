"""safetensors' `save_file`, which `save_model` and HF's trainers call too, and its loads."""

import functools
import sys
from types import ModuleType
from typing import Any

import wrapt

from suresave.frameworks import Adapter, Hook
from suresave.protection import background_saves, hooking, loads, pending
from suresave.protection.protected_run import Run

_RENAMES_FROM = (0, 8)


def _patch(module: ModuleType, run: Run) -> list[Hook]:
    stock = module.save_file

    @functools.wraps(stock)
    def save_file(
        tensors: Any, filename: Any, metadata: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        from suresave.protection import file_saves
        from suresave.protection.file_saves import Save, Unprotectable
        from suresave.storage import targets
        from suresave.tensors.planning import Prepared, prepare_safetensors

        def prepare(shown: str) -> Prepared:
            prepared = None if args or kwargs else prepare_safetensors(tensors, metadata, shown)
            if prepared is None:
                raise Unprotectable("safetensors has its own way with these arguments")
            return prepared

        def save_to(path: Any) -> Any:
            return stock(tensors, path, metadata, *args, **kwargs)

        if not targets.is_path(filename):  # which it refuses
            return save_to(filename)
        error = getattr(sys.modules["safetensors"], "SafetensorError", OSError)
        renames = hooking.release_of(module) >= _RENAMES_FROM
        save = Save(filename, tensors, prepare, save_to, error, renames, claim="file")
        return file_saves.redirect(run, save)

    hooking.rebind(stock, save_file)
    return []


def _patch_reader(package: ModuleType, run: Run) -> list[Hook]:
    """Every load goes through this class, which opens the file in Rust, in its `__new__`."""

    def opened(self: Any, filename: Any = None, *args: Any, **kwargs: Any) -> None:
        loads.note_read(filename, sys._getframe().f_back)

    if run.settings.goes_on:
        package.safe_open.__init__ = opened
    background_saves.when_on(lambda: hooking.rebind(stock := package.safe_open, _waiting(stock)))
    return []


def _waiting(stock: type) -> Any:
    """It still passes for the class, which cannot be derived from."""
    return wrapt.FunctionWrapper(stock, lambda _, __, a, k: pending.read_natively(stock, *a, **k))


ADAPTER = Adapter({"safetensors": _patch_reader, "safetensors.torch": _patch})
