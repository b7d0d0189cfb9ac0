"""Holds back what a trainer deletes before a save, until that save is on the disk."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from suresave.errors import Cause, CheckpointError
from suresave.protection.protected_run import Run
from suresave.storage import (
    failed_saves,
    faults,
    folders,
    targets,
    temporary_files,
    volumes,
    writer,
)
from suresave.storage.targets import PathTarget, Target

# A quota does not say what is left, and a checkpoint's logs and counters grow a little each time.
_SAME_SIZE = 0.99


Doomed = dict[str, Callable[[], object]]  # each path, and what deletes it

_doomed: ContextVar[Doomed | None] = ContextVar("doomed", default=None)


@contextmanager
def after_the_save() -> Iterator[None]:
    """What is retired in the block is deleted at its end, and not at all if it raises."""
    doomed: Doomed = {}
    token = _doomed.set(doomed)
    try:
        yield
    finally:
        _doomed.reset(token)
    delete(doomed)


def retire(path: str | os.PathLike[str], deletion: Callable[[], object]) -> None:
    """Outside `after_the_save` it deletes at once."""
    if (doomed := _doomed.get()) is None:
        deletion()
        return
    own = _own_path(os.fspath(path))
    before = _fingerprint(own)
    # A trainer that reuses the name may write there in a way that `before_writing` never sees.
    doomed[own] = lambda: _fingerprint(own) == before and deletion()


def before_writing(run: Run, target: Target, nbytes: int) -> None:
    if (doomed := _doomed.get()) and isinstance(target, PathTarget):
        new = Path(_own_path(target.shown))
        for reused in (new, *new.parents):  # that will be the new checkpoint
            doomed.pop(str(reused), None)
        make_room(run, doomed, target, nbytes)


def make_room(run: Run, doomed: Doomed, target: PathTarget, nbytes: int) -> None:
    """Lets the trainer have its own order where the new checkpoint fits in no other way."""
    freed = sum(folders.tree_bytes(p) for p in doomed if _share_a_disk(p, target.folder))
    if not freed:
        return
    cause = why_no_room(target.folder, nbytes)
    if cause == "disk-full":
        would_fit = (volumes.free_bytes(target.folder) or 0) + freed >= nbytes
    else:
        would_fit = cause == "quota-exceeded" and freed >= nbytes * _SAME_SIZE
    if would_fit:
        old, reason = os.path.basename(next(iter(doomed))), "there is no room for both"
        run.warn_of_risk(reason, f"{old} is deleted first, before {target.shown}", "loses both")
        run.pending_flaw = writer.not_atomic(reason)
        for path in doomed:
            if os.path.exists(path):
                run.bridge(path)
        delete(doomed)


def why_no_room(folder: str, nbytes: int) -> Cause | None:
    try:
        writer.rehearse(nbytes, PathTarget(folder, temporary_files.new_path(folder)))
    except CheckpointError as error:
        if error.cause in faults.NO_ROOM:
            return (
                why_no_room(folder, nbytes)
                if failed_saves.give_way(folder, nbytes)
                else error.cause
            )
    return None


def delete(doomed: Doomed) -> None:
    for path in list(doomed):
        with suppress(FileNotFoundError):
            doomed.pop(path)()


def _own_path(path: str) -> str:
    """One spelling for each name. A link stands for itself, as it does when it is deleted."""
    return targets.in_place_of_link(path).path


def _fingerprint(path: str) -> list[tuple[str, int, int]]:
    statuses = {file: os.lstat(file) for file in folders.files_in(path) or [path]}
    return sorted((file, status.st_size, status.st_mtime_ns) for file, status in statuses.items())


def _share_a_disk(one: str, other: str) -> bool:
    try:
        return os.lstat(one).st_dev == os.stat(other).st_dev
    except OSError:
        return False
