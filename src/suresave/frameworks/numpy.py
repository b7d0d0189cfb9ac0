"""numpy writes an array from C, past the handle that would pause on a full disk."""

import functools
from types import ModuleType
from typing import Any

from suresave.frameworks import Adapter, Hook
from suresave.protection import hooking, opening
from suresave.protection.protected_run import Run


def _patch(module: ModuleType, run: Run) -> list[Hook]:
    stock = module.write_array

    @functools.wraps(stock)
    def write_array(fp: Any, array: Any, *args: Any, **kwargs: Any) -> Any:
        if (handle := opening.handle_under(fp, depth=0)) is not None:
            handle.reserve(array.nbytes)
            fp = opening.WithoutDescriptor(fp)
        return stock(fp, array, *args, **kwargs)

    hooking.rebind(stock, write_array)
    return []


ADAPTER = Adapter({"numpy.lib.format": _patch})
