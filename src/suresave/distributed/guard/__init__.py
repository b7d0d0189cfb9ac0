"""The hang guard: ends a job whose ranks cannot go on, and says why.

On each rank a `watchdog` thread samples the `main_thread`, and a `status_exchange` thread talks to
the store. A rank with cause for concern asks all ranks for their status, and `verdict` judges them.
"""

import math
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from suresave import events
from suresave.distributed import internals

if TYPE_CHECKING:
    from suresave.distributed.guard.exits import Exit
    from suresave.distributed.guard.watchdog import Watchdog

DEFAULT_GRACE_SECONDS = 20

_grace: Callable[[], float] | None = None
_watchdog: "Watchdog | None" = None
_inherited: "list[Watchdog]" = []


def guard(grace: float = DEFAULT_GRACE_SECONDS) -> None:
    """End a distributed job when a rank has died, or has deadlocked it from an exception handler.

    Call it on every rank, before or after `init_process_group`. Calling it again replaces the
    grace time. It also lets Ctrl+C end ranks that are stuck in native code.

    Args:
        grace: How many seconds the ranks must have stood still, or have left after a rank's death.
            With 0 the guard only reports, and ends a job on nothing but Ctrl+C.
    """
    check_grace(grace)
    turn_on(lambda: grace, overrule=True)


def ensure_guard() -> None:
    """Switch the guard on with the default grace time, unless it is on already."""
    turn_on(lambda: DEFAULT_GRACE_SECONDS, overrule=False)


def check_grace(grace: float) -> None:
    if not (math.isfinite(grace) and grace >= 0):
        raise ValueError(f"The grace time must be a number of seconds from 0 up, not {grace}.")


def turn_on(grace: Callable[[], float], *, overrule: bool) -> None:
    """Gives each default process group of this process a watchdog, from now on."""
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
    global _watchdog
    try:
        if _watchdog is not None and not exists:
            _watchdog.group_destroyed()
        elif exists:
            if _watchdog is not None:
                _watchdog.leave()
            _watchdog = _start_watchdog()
    except Exception as error:  # the program's own call must go through
        events.warning("guard-off", f"The hang guard is off on this rank, as it failed: {error!r}.")


def _start_watchdog() -> "Watchdog | None":
    distributed = sys.modules["torch.distributed"]
    if distributed.get_world_size() == 1 or not internals.has_real_store():
        return None
    from suresave.distributed.guard import exits
    from suresave.distributed.guard.watchdog import Watchdog

    exits.listen(_process_ends)
    watchdog = Watchdog(distributed.get_rank(), distributed.get_world_size(), _current_grace)
    watchdog.start()
    return watchdog


def _current_grace() -> float:
    return 0 if _grace is None else _grace()


def _process_ends(failure: "Exit | None") -> None:
    if _watchdog is not None:
        _watchdog.process_ends(failure)


def _disown() -> None:
    global _watchdog
    if _watchdog is not None:
        _inherited.append(_watchdog)  # its connection is the parent's, and not ours to close
        _watchdog = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
