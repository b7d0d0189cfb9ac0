"""What happened in a run, as JSON lines in the user's state folder. It outlasts the run.

Every process appends its own events, so a kill of any or all of them loses none. It holds no
secrets: no message, as one may quote an exception, and of the rest only the fields named here.
Nothing here raises for a journal that cannot be written.
"""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import pairwise
from typing import Any

from suresave.events import Event
from suresave.storage import targets
from suresave.storage.os import system
from suresave.storage.targets import PathTarget

# With their types, for a reader. A size, a count or a time is a `float`, and never below 0.
FIELDS: dict[str, type] = {
    **dict.fromkeys(("kind", "path", "source", "folder", "cause", "error", "flaw"), str),
    **dict.fromkeys(("verdict", "release", "host", "pid_space", "mirror"), str),
    **dict.fromkeys(("time", "seconds", "pid_start", "nbytes", "free_bytes"), float),
    **dict.fromkeys(("needed_bytes", "skipped", "window", "since"), float),
    **dict.fromkeys(("version", "pid", "step", "signal", "status", "attempt", "behind"), int),
    **dict.fromkeys(("fits", "has_weights", "non_finite", "interrupted"), bool),
    "command": list,
}
# Only the run's own processes have a use for these.
_BOOKKEEPING = frozenset(
    {"log", "written", "buffered", "staging", "matched", "began", "read", "mirror-progress"}
)
ID = r"\d{8}-\d{6}-[0-9a-f]{6}"
_NAME = re.compile(rf"{ID}(\.older)?\.jsonl(\.lock)?")
_OPTION = re.compile(r"--[a-z][a-z0-9_.-]*(?==|$)|-[a-zA-Z]$")
_HIDDEN = "..."
_APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
_FILE_BYTES = 1 << 20  # a run has two files at most: its newest events, and those before
_FOLDER_BYTES = 64 << 20
_OLDEST_SECONDS = 90 * 86400
# Claimed ahead, as the full disk that is worth recording is often this one.
_RESERVED_BYTES = 64 << 10


def state_folder(name: str, *, creates: bool = True) -> str | None:
    """One of ours in the user's state folder."""
    import platformdirs  # few processes need it

    try:
        folder = os.path.join(platformdirs.user_state_dir("suresave", appauthor=False), name)
        if not os.path.isabs(folder):  # a user without a home, as in some containers
            return None
        if creates:
            os.makedirs(folder, 0o700, exist_ok=True)
    except Exception:  # which one, for such a user, depends on the release of platformdirs
        return None
    return folder


def create() -> str | None:
    """The path of a new run's journal, for which the oldest ones make way."""
    if (folder := state_folder("runs")) is None:
        return None
    with suppress(OSError):
        _prune(folder)
    return os.path.join(folder, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.jsonl")


def record(path: str, event: Event) -> None:
    if event.kind in _BOOKKEEPING:
        return
    line = line_of(public_fields(event.as_data()))
    end = append(path, line, create=True)
    # Appends do not overlap, so just one of all the writers sees its own cross the limit.
    if end and _crosses(end, len(line), _FILE_BYTES):
        _start_anew(path)


def public_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    data = {name: value for name, value in entry.items() if name in FIELDS}
    for name in ("path", "source"):
        if targets.is_url(str(data.get(name))):  # which may hold a password or a signature
            data[name] = _HIDDEN
    return data


def id_of(path: str) -> str:
    return os.path.basename(path).removesuffix(".jsonl")


def older_part(path: str) -> str:
    return path.removesuffix(".jsonl") + ".older.jsonl"


def without_secrets(command: Sequence[str]) -> list[str]:
    """The program, its module, the files that it names and the names of its options."""
    words = [os.path.basename(command[0])]
    for before, word in pairwise(command):
        if option := _OPTION.match(word):
            words.append(word if option[0] == word else f"{option[0]}={_HIDDEN}")
        else:
            is_module = before == "-m" and len(words) == 2
            words.append(word if is_module or os.path.exists(word) else _HIDDEN)
    return words


def line_of(data: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(data, default=str)}\n".encode()


def append(path: str, data: bytes, *, create: bool = False) -> int | None:
    """In one piece, also if other processes append. Returns where it ends, or None if it failed."""
    with suppress(OSError), _one_appender(path):
        fd = os.open(path, _APPEND_FLAGS | os.O_CREAT * create, 0o600)
        try:
            count, end = os.write(fd, data), os.lseek(fd, 0, os.SEEK_CUR)
            if count < len(data):
                _blank(path, fd, end - count, count)
                return None
            if end == count or _crosses(end, count, _RESERVED_BYTES // 4):
                with suppress(OSError):
                    system.preallocate(fd, end, _RESERVED_BYTES, extend=False)
            return end
        finally:
            os.close(fd)
    return None


def _blank(path: str, appender: int, start: int, nbytes: int) -> None:
    """Half a line would spoil the next. It is not cut off, as that one may be there by now."""
    with open(path, "r+b") as file:
        if os.path.sameopenfile(file.fileno(), appender):
            file.seek(start)
            file.write(b" " * nbytes)


def _crosses(end: int, nbytes: int, multiple_of: int) -> bool:
    return end // multiple_of > (end - nbytes) // multiple_of


def _one_appender(path: str) -> AbstractContextManager[object]:
    if os.name != "nt":
        return nullcontext()
    import filelock  # Windows appends by seeking and then writing

    return filelock.FileLock(path + ".lock", timeout=5)


def _start_anew(path: str) -> None:
    """`path` exists throughout, and always begins with the run's start."""
    # Not at the top, as `status` must start quickly.
    from suresave.storage import temporary_files
    from suresave.storage.atomic_file import AtomicFile
    from suresave.storage.pipeline import plain_file_of

    older = older_part(path)
    with suppress(OSError), _one_appender(path), AtomicFile(PathTarget(path, path)) as new:
        with open(path, "rb") as file:
            start = plain_file_of([file.readline()])
        if os.path.getsize(path) >= _FILE_BYTES:  # else a later writer was quicker
            temporary_files.discard(older)
            with suppress(OSError):  # without links, the events so far go
                os.link(path, older)
            new.reserve(start.nbytes)
            new.write(start, flush=False)


def _prune(folder: str) -> None:
    journals = []
    for name in filter(_NAME.fullmatch, os.listdir(folder)):
        with suppress(OSError):  # another launcher is pruning too
            journals.append((os.stat(path := os.path.join(folder, name)), path))
    total = 0
    for status, path in sorted(journals, key=lambda each: -each[0].st_mtime):
        total += status.st_size + _RESERVED_BYTES
        if total > _FOLDER_BYTES or time.time() - status.st_mtime > _OLDEST_SECONDS:
            with suppress(OSError):
                os.unlink(path)
