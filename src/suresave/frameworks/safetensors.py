"""safetensors' `save_file`, which `save_model` and Hugging Face's trainers call too."""

import functools
import sys
from types import ModuleType
from typing import Any

from suresave.frameworks import Adapter, Hook
from suresave.protection import hooking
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
        return file_saves.redirect(run, Save(filename, tensors, prepare, save_to, error, renames))

    hooking.rebind(stock, save_file)
    return []


ADAPTER = Adapter({"safetensors.torch": _patch})
