"""The names of all that is hidden and unfinished, and whether its writer is still alive.

    .suresave-HOST-PID-START-RANDOM.tmp       a file, or a folder, that is of no use to anyone else
    .suresave-HOST-PID-START-RANDOM.staged    a trainer's folder, which may hold whole files
    .suresave-HOST-PID-START-RANDOM.ready     the same when it is whole, and is being moved in
    .suresave-shards-TAG                      a Checkpointer's shards, coming or going
    .suresave-next-NUMBER                     the new files of the folder that holds it

The last two name no writer, as each rank has to work them out for itself. The target's name is no
part of the others: it may be as long as a name can be, and a trainer that looks for its
checkpoints by prefix must not find them.
"""

import functools
import hashlib
import os
import re
import shutil
import socket
import time
from contextlib import suppress
from typing import Literal

import psutil

from suresave.storage.os import system

Kind = Literal["tmp", "staged", "ready", "shards", "next"]

PREFIX = ".suresave-"
_WRITER = r"(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-(?P<started>\d{1,12})-[0-9a-f]{8}"
_NAMES: dict[Kind, re.Pattern[str]] = {
    "tmp": re.compile(rf"\.suresave-{_WRITER}\.tmp"),
    "staged": re.compile(rf"\.suresave-{_WRITER}\.staged"),
    "ready": re.compile(rf"\.suresave-{_WRITER}\.ready"),
    "shards": re.compile(r"\.suresave-shards-.*"),
    "next": re.compile(r"\.suresave-next-[1-9]\d{0,8}"),
}
_CLOCK_SLACK_SECONDS = 2
# Another machine's processes cannot be seen, and on some mounts neither can its locks.
_FOREIGN_AGE_SECONDS = 24 * 3600
_CROWDED_ENTRIES = 200
_CROWDED_INTERVAL_SECONDS = 60

_crowded_until: dict[str, float] = {}


def new_path(folder: str, kind: Kind = "tmp") -> str:
    pid = os.getpid()
    name = f"{PREFIX}{_host_tag()}-{pid}-{_own_start_time(pid)}-{os.urandom(4).hex()}.{kind}"
    return system.native_path(os.path.join(folder, name))


def agreed_path(folder: str, kind: Kind, tag: object) -> str:
    return os.path.join(folder, f"{PREFIX}{kind}-{tag}")


def is_of_kind(path: str, kind: Kind) -> bool:
    return _NAMES[kind].fullmatch(os.path.basename(path)) is not None


def found_in(folder: str, kind: Kind) -> list[str]:
    try:
        return [os.path.join(folder, n) for n in os.listdir(folder) if _NAMES[kind].fullmatch(n)]
    except OSError:
        return []


def sweep(folder: str) -> None:
    """Delete the `.tmp` of dead writers. Nothing depends on it, so it never raises."""
    # Listing a folder of a data pipeline's files for each new one would take quadratic time.
    if time.monotonic() < _crowded_until.get(folder, 0):
        return
    try:
        names = os.listdir(folder)
    except OSError:
        return
    if len(names) > _CROWDED_ENTRIES:
        _crowded_until[folder] = time.monotonic() + _CROWDED_INTERVAL_SECONDS
    ours = filter(_NAMES["tmp"].fullmatch, names)
    for path in filter(is_abandoned, (system.native_path(os.path.join(folder, n)) for n in ours)):
        discard(path)


def discard(path: str) -> None:
    """Remove a file or a folder that is ours and of no more use. It never raises."""
    with suppress(OSError):  # which escapes even rmtree on FUSE, when two ranks delete one folder
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


def is_abandoned(path: str, *, patient: bool = True) -> bool:
    """Of one that names its writer: whether that is dead for certain.

    Unless `patient`, a writer on another machine counts as dead at once.
    """
    writer = re.search(_WRITER, os.path.basename(path))
    assert writer is not None
    try:
        if writer["host"] == _host_tag():
            if _is_running(int(writer["pid"]), int(writer["started"])):
                return False
        elif patient and time.time() - os.lstat(path).st_mtime < _FOREIGN_AGE_SECONDS:
            return False
        # A writer in another container has the same host name, and an id that we cannot see.
        return os.path.islink(path) or not system.is_marked_live(path)
    except OSError:
        return False


def _is_running(pid: int, started: int) -> bool:
    try:
        process = psutil.Process(pid)
        same = not started or abs(process.create_time() - started) <= _CLOCK_SLACK_SECONDS
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return True


@functools.cache
def _host_tag() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


@functools.cache
def _own_start_time(pid: int) -> int:
    try:
        return round(psutil.Process(pid).create_time())
    except (psutil.Error, OSError):
        return 0
