"""Any `GradScaler`. It keeps no count of the updates that it skips, so they are counted here."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from suresave import events, signals
from suresave.policy.skipped_updates import SkipWatch
from suresave.protection.hooking import outside_compilation
from suresave.protection.protected_run import Run

_watches: WeakKeyDictionary[Any, SkipWatch] = WeakKeyDictionary()


def patch(module: ModuleType, run: Run) -> None:
    for name in ("GradScaler", "ShardedGradScaler"):
        kind = vars(module).get(name)
        if kind is not None and kind.__module__ == module.__name__ and "update" in vars(kind):
            kind.update = _watched(run, kind.update)


def _watched(run: Run, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        outside_compilation(_count, run, self)
        return stock(self, *args, **kwargs)

    return update


@signals.transparent
def _count(run: Run, scaler: Any) -> None:
    try:
        if not scaler.is_enabled():
            return
        from suresave.tensors import private

        overflows = private.scaler_overflows(scaler)
        if overflows and not _is_recording_a_graph(overflows[0]):
            if scaler not in _watches:
                _watches[scaler] = SkipWatch(run)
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
