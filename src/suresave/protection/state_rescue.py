"""Saves the state elsewhere when a failed save is about to end the program.

The chance to do so travels with the exception. So it keeps nothing alive once that is handled.
"""

import multiprocessing.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from suresave import events, phrasing
from suresave.distributed.guard import exits
from suresave.errors import Unsaved
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.protection.settings import Settings
from suresave.storage import targets, temporary_files, volumes, writer
from suresave.storage.rescue import new_path
from suresave.tensors import planning, walking
from suresave.tensors.planning import Prepared

_SPARE_BYTES = 16 << 20

_settings: Callable[[], Settings] = Settings
_armed_in: set[int] = set()


def arm(settings: Callable[[], Settings]) -> None:
    """Call it once a save has failed, with an error to which its `Unsaved` is attached."""
    global _settings
    _settings = settings
    if os.getpid() not in _armed_in:
        _armed_in.add(os.getpid())
        exits.listen(_at_exit)
        # A multiprocessing child prints its error itself, and runs this while it is unwinding.
        multiprocessing.util.Finalize(None, lambda: take(sys.exc_info()[1]), exitpriority=100)


def take(error: BaseException | None) -> None:
    """Call it with the error that ends the program."""
    if isinstance(error, SystemExit) and not error.code:
        return
    rescued = set()
    for each in _chain(error):
        if (found := Unsaved.take_from(each)) and found.shown not in rescued:
            rescued.add(found.shown)
            rescue(found, _settings(), even_if_small=False)


def rescue(unsaved: Unsaved, settings: Settings, *, even_if_small: bool = True) -> None:
    with suppress(Exception):  # the program's own error is the one that counts
        prepared, name = _prepare(unsaved)
        has_several = len(list(islice(walking.tensors_in(unsaved.state), 2))) > 1
        if even_if_small or has_several or prepared.plan.nbytes >= CHECKPOINT_FROM_BYTES:
            _write(unsaved, prepared, name, settings)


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


def _write(unsaved: Unsaved, prepared: Prepared, name: str, settings: Settings) -> None:
    nbytes = prepared.plan.nbytes
    for folder in _folders(unsaved, nbytes, settings):
        with suppress(OSError):
            path = new_path(folder, name)
            writer.write_file(prepared.payload, targets.resolve_path(path), writer.Policy())
            said = f"The state of {unsaved.shown} is rescued: it is in {path}."
            events.error("rescued", "\n".join([said, *prepared.plan.warnings[:3]]))
            return
    events.error(
        "not-rescued",
        f"The state of {unsaved.shown} ({phrasing.size(nbytes)}) could not be rescued: no folder "
        "has ample room. --rescue-dir names one.",
    )


def _prepare(unsaved: Unsaved) -> tuple[Prepared, str]:
    # The name may be the very reason why the save failed.
    name = "".join(
        c if c.isalnum() or c in "._-=" else "-" for c in os.path.basename(unsaved.shown)
    )
    name = name.lstrip(".")[-100:] or "checkpoint.pt"
    if unsaved.prepare is not None:
        with suppress(Exception):
            return unsaved.prepare(unsaved.shown), name
    name = name.removesuffix(".safetensors") + ".pt" if name.endswith(".safetensors") else name
    return planning.prepare(unsaved.state, "drop", unsaved.shown), name


def _folders(unsaved: Unsaved, nbytes: int, settings: Settings) -> Iterator[str]:
    if settings.rescue_dir is not None:
        yield settings.rescue_dir
    beside = os.path.dirname(os.path.abspath(unsaved.shown))
    for folder in (settings.folder, beside, os.path.expanduser("~"), tempfile.gettempdir()):
        # Nobody has asked for this file, so it may not be what fills a disk.
        is_ample = (volumes.free_bytes(folder) or 0) >= 2 * nbytes + _SPARE_BYTES
        if is_ample and temporary_files.PREFIX not in folder:
            yield folder
