"""Saves the state elsewhere when a failed save is about to end the program.

The chance to do so travels with the exception. So it keeps nothing alive once that is handled.
"""

import multiprocessing.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from suresave import notices, phrasing
from suresave.distributed.guard import exits
from suresave.integrations.runs.deleting import CHECKPOINT_FROM_BYTES
from suresave.integrations.settings import Settings
from suresave.storage import delivery, rescue, space, targets, temporaries
from suresave.tensors import planning, walking
from suresave.tensors.planning import Prepared

_ATTRIBUTE = "_suresave_offer"
_SPARE_BYTES = 16 << 20

_listening_in: set[int] = set()


@dataclass
class _Offer:
    settings: Settings
    shown: str
    state: object
    prepare: Callable[[str], Prepared] | None  # as the save itself did

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # an exception may be sent to another process


def offer(
    error: Exception,
    settings: Settings,
    shown: str,
    state: object,
    prepare: Callable[[str], Prepared] | None = None,
) -> None:
    if getattr(error, "_is_rescued", False):
        return
    with suppress(AttributeError):
        setattr(error, _ATTRIBUTE, _Offer(settings, shown, state, prepare))
    if os.getpid() not in _listening_in:
        _listening_in.add(os.getpid())
        exits.listen(_at_exit)
        # A multiprocessing child prints its error itself, and runs this while it is unwinding.
        multiprocessing.util.Finalize(None, lambda: take(sys.exc_info()[1]), exitpriority=100)


def take(error: BaseException | None) -> None:
    """Call it with the error that ends the program."""
    if isinstance(error, SystemExit) and not error.code:
        return
    rescued = set()
    for each in _chain(error):
        if (found := vars(each).pop(_ATTRIBUTE, None)) and found.shown not in rescued:
            rescued.add(found.shown)
            with suppress(Exception):  # the program's own error is the one that counts
                _rescue(found)


def _at_exit(failure: exits.Exit | None) -> None:
    if failure is not None:
        take(failure.exception)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += [each.__context__, each.__cause__]


def _rescue(offered: _Offer) -> None:
    prepared, name = _prepare(offered)
    nbytes = prepared.plan.nbytes
    has_several = len(list(islice(walking.tensors_in(offered.state), 2))) > 1
    if nbytes < CHECKPOINT_FROM_BYTES and not has_several:
        return
    for folder in _folders(offered, nbytes):
        with suppress(OSError):
            path = rescue.new_path(folder, name)
            delivery.deliver(prepared.payload, targets.resolve_path(path), delivery.Policy())
            said = f"The state of {offered.shown} is rescued: it is in {path}."
            notices.error("\n".join([said, *prepared.plan.warnings[:3]]))
            return
    notices.error(
        f"The state of {offered.shown} ({phrasing.size(nbytes)}) could not be rescued: no folder "
        "has ample room. --rescue-dir names one."
    )


def _prepare(offered: _Offer) -> tuple[Prepared, str]:
    # The name may be the very reason why the save failed.
    name = "".join(
        c if c.isalnum() or c in "._-=" else "-" for c in os.path.basename(offered.shown)
    )
    name = name.lstrip(".")[-100:] or "checkpoint.pt"
    if offered.prepare is not None:
        with suppress(Exception):
            return offered.prepare(offered.shown), name
    name = name.removesuffix(".safetensors") + ".pt" if name.endswith(".safetensors") else name
    return planning.prepare(offered.state, "drop", offered.shown), name


def _folders(offered: _Offer, nbytes: int) -> Iterator[str]:
    settings = offered.settings
    if settings.rescue_dir is not None:
        yield settings.rescue_dir
    beside = os.path.dirname(os.path.abspath(offered.shown))
    for folder in (settings.folder, beside, os.path.expanduser("~"), tempfile.gettempdir()):
        # Nobody has asked for this file, so it may not be what fills a disk.
        is_ample = (space.free_bytes(folder) or 0) >= 2 * nbytes + _SPARE_BYTES
        if is_ample and temporaries.PREFIX not in folder:
            yield folder
