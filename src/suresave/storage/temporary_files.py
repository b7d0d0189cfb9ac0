"""Names temporary files after their writer, and sweeps up those whose writer is dead."""

import functools
import hashlib
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from suresave.storage.os import system

PREFIX = ".suresave-"  # of everything hidden that is not finished
# The target's name is no part of it: it may be as long as a name can be, and a trainer that looks
# for its checkpoints by prefix must not find this file.
_NAME = re.compile(
    r"\.suresave-([0-9a-f]{8})-(\d{1,9})-(\d{1,12})-[0-9a-f]{8}(\.tmp|\.staged|\.ready)"
)
STAGED_SUFFIX = ".staged"  # of a folder that a trainer writes into. It may hold whole files
READY_SUFFIX = ".ready"  # of a staging folder that is whole, and is being moved into place
_CLOCK_SLACK_SECONDS = 2
# Another machine's processes cannot be seen, and on some mounts neither can its locks.
_FOREIGN_AGE_SECONDS = 24 * 3600
_CROWDED_ENTRIES = 200
_CROWDED_INTERVAL_SECONDS = 60

_crowded_until: dict[str, float] = {}


def new_path(folder: str, suffix: str = ".tmp") -> str:
    pid = os.getpid()
    name = f"{PREFIX}{_host_tag()}-{pid}-{_own_start_time(pid)}-{os.urandom(4).hex()}{suffix}"
    return system.native_path(os.path.join(folder, name))


def sweep(folder: str) -> None:
    """Delete what dead writers left. Nothing depends on it, so it never raises."""
    # Listing a folder of a data pipeline's files for each new one would take quadratic time.
    if time.monotonic() < _crowded_until.get(folder, 0):
        return
    try:
        names = os.listdir(folder)
    except OSError:
        return
    if len(names) > _CROWDED_ENTRIES:
        _crowded_until[folder] = time.monotonic() + _CROWDED_INTERVAL_SECONDS
    for path in _abandoned(folder, names, ".tmp"):
        with suppress(OSError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)


def ready_folders(folder: str, names: list[str]) -> list[str]:
    matches = filter(None, map(_NAME.fullmatch, names))
    return [os.path.join(folder, match[0]) for match in matches if match[4] == READY_SUFFIX]


def abandoned_stagings(folder: str) -> list[str]:
    """The oldest comes first."""
    try:
        return sorted(_abandoned(folder, os.listdir(folder), STAGED_SUFFIX), key=os.path.getmtime)
    except OSError:
        return []


def _abandoned(folder: str, names: list[str], suffix: str) -> Iterator[str]:
    for match in filter(None, map(_NAME.fullmatch, names)):
        path = system.native_path(os.path.join(folder, match[0]))
        with suppress(OSError):
            if match[4] == suffix and _is_abandoned(path, match[1], int(match[2]), int(match[3])):
                yield path


def _is_abandoned(path: str, host: str, pid: int, started: int) -> bool:
    if host == _host_tag():
        if _is_running(pid, started):
            return False
    elif time.time() - os.lstat(path).st_mtime < _FOREIGN_AGE_SECONDS:
        return False
    # A writer in another container has the same host name, and a process id that we cannot see.
    return os.path.islink(path) or not system.is_marked_live(path)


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
