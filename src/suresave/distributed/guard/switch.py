"""Gives each default process group of this process a watcher, once the guard is on."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from suresave import events
from suresave.distributed import internals

if TYPE_CHECKING:
    from suresave.distributed.guard.exits import Exit
    from suresave.distributed.guard.watcher import Watcher

_grace: Callable[[], float] | None = None
_watcher: "Watcher | None" = None
_inherited: "list[Watcher]" = []


def turn_on(grace: Callable[[], float], *, overrule: bool) -> None:
    global _grace
    distributed = import_module("torch.distributed")  # under `run`, this turns the guard on too
    if not distributed.is_available():
        return
    was_off = _grace is None
    if was_off or overrule:
        _grace = grace
    if was_off:
        internals.on_default_group_change(_group_changed)
        if distributed.is_initialized():
            _group_changed(True)


def _group_changed(exists: bool) -> None:
    global _watcher
    try:
        if _watcher is not None and not exists:
            _watcher.group_destroyed()
        elif exists:
            if _watcher is not None:
                _watcher.leave()
            _watcher = _start_watcher()
    except Exception as error:  # the program's own call must go through
        events.warning("guard-off", f"The hang guard is off on this rank, as it failed: {error!r}.")


def _start_watcher() -> "Watcher | None":
    distributed = sys.modules["torch.distributed"]
    if distributed.get_world_size() == 1 or not internals.has_real_store():
        return None
    from suresave.distributed.guard import exits
    from suresave.distributed.guard.watcher import Watcher

    exits.listen(_process_ends)
    watcher = Watcher(distributed.get_rank(), distributed.get_world_size(), _current_grace)
    watcher.start()
    return watcher


def _current_grace() -> float:
    return 0 if _grace is None else _grace()


def _process_ends(failure: "Exit | None") -> None:
    if _watcher is not None:
        _watcher.process_ends(failure)


def _disown() -> None:
    global _watcher
    if _watcher is not None:
        _inherited.append(_watcher)  # its connection is the parent's, and not ours to close
        _watcher = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
