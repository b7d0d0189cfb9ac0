"""The short way for a data pipeline's `torch.save`, whose files cost less than planning them does.

It is taken by a call that has just saved a file of a burst into the same folder. torch itself then
makes the archive, in a buffer that holds only a small one. At anything unusual nothing is left, and
the write path makes the save, and says what is wrong with it.
"""

import mmap
import os
from collections.abc import Callable
from typing import Any

from suresave import signals
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.protection import background_saves, fresh_start, pending
from suresave.protection.protected_run import Run
from suresave.storage import after_commit, atomic_file, background, targets

_MOST_PLACES = 1000

_real_folders: dict[tuple[object, str, str], str] = {}  # by caller, working folder and folder
_idle_buffers: list[mmap.mmap] = []


def save(
    run: Run,
    caller: object,
    stock: Callable[[object, Any], object],
    state: object,
    path: str,
    ordinary: Callable[[], object],
) -> None:
    """`ordinary` saves `state` to `path` down the write path."""
    head, separator, name = path.rpartition(os.sep)
    try:
        place = caller, "" if path.startswith(os.sep) else os.getcwd(), head + separator
    except OSError:  # the working folder is gone
        place = caller, "", ""
    if folder := _real_folders.get(place):
        if _try_to_save(run, stock, state, path, folder, f"{folder}{os.sep}{name}"):
            return
        _real_folders.pop(place, None)
    count = run.burst_count
    ordinary()
    if run.burst_count > count:
        if len(_real_folders) >= _MOST_PLACES:
            _real_folders.clear()
        _real_folders[place] = targets.real_path(place[2] or os.curdir)


@signals.transparent
def _try_to_save(
    run: Run,
    stock: Callable[[object, Any], object],
    state: object,
    path: str,
    folder: str,
    real: str,
) -> bool:
    from suresave.tensors import private  # which needs all of torch

    is_entangled = pending.changes or run.staged or after_commit.current.get()
    if is_entangled or background_saves.is_busy() or private.is_skipping_data():
        return False
    if (run.settings.keep and run.housekeeper.is_ruled(real)) or not run.keeps_a_bursts_pace():
        return False
    fresh_start.before_save(path, state)
    background.wait_for_jobs(real)
    try:
        buffer = _idle_buffers.pop()
    except IndexError:
        buffer = mmap.mmap(-1, CHECKPOINT_FROM_BYTES - 1, access=mmap.ACCESS_COPY)

    def archive() -> bytes:
        buffer.seek(0)
        stock(state, buffer)
        return buffer[: buffer.tell()]

    try:
        is_saved = atomic_file.try_to_create(path, folder, archive)
    except Exception:  # it is too large, or cannot be pickled
        return False
    finally:
        _idle_buffers.append(buffer)
    if is_saved:
        run.saved_in_burst(real)
    return is_saved
