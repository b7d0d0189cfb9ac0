"""The ranks on this machine, each an empty file that it removes when it leaves in good order.

A file without its process is the proof of a death. Silence is none: the rank may be suspended.
Every fault of the folder leaves a death unproven, and so errs on the side of not killing.
"""

import os
import re
import shutil
import socket
import tempfile
import time
import zlib
from contextlib import suppress

import psutil

from suresave.distributed.guard.verdict import Status

_ENTRY = re.compile(r"(rank|writing)-(\d+)-(\d+)")
_STALE_SECONDS = 60


class LocalRanks:
    def __init__(self, rank: int) -> None:
        self._own = f"{rank}-{os.getpid()}"
        self._is_writing = False
        self.folder: str | None = None
        self._pids: set[int] = set()

    def join(self, job: str) -> None:
        with suppress(OSError):
            start = os.path.join(tempfile.gettempdir(), f"suresave-ranks-{_machine()}-")
            os.makedirs(start + job, mode=0o700, exist_ok=True)
            self.folder = start + job
            self._create(f"rank-{self._own}")
            _sweep(start)

    def leave(self) -> None:
        self.note_writing(False)
        self._remove(f"rank-{self._own}")
        if self.folder is not None and not _living(self.folder, "rank"):
            shutil.rmtree(self.folder, ignore_errors=True)

    def wait_until_empty(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while _living(self.folder, "rank") and time.monotonic() < deadline:
            time.sleep(0.005)

    def pids(self) -> set[int]:
        """Of all ranks that were ever seen here."""
        return self._pids | _living(self.folder, "rank")

    def killed(self) -> list[Status]:
        found = []
        for rank, pid in _entries(self.folder, "rank"):
            self._pids.add(pid)
            # In this order, as a rank that leaves removes its file before it exits.
            if not is_alive(pid) and (rank, pid) in _entries(self.folder, "rank"):
                how = f"died without an error message, as of a signal (process {pid})"
                found.append(Status(rank, "killed", how))
        return found

    def note_writing(self, is_writing: bool) -> None:
        if is_writing != self._is_writing and self.folder is not None:
            self._is_writing = is_writing
            (self._create if is_writing else self._remove)(f"writing-{self._own}")

    def others_are_writing(self) -> bool:
        return bool(_living(self.folder, "writing") - {os.getpid()})

    def claim(self, name: str) -> bool:
        """True for one rank on this machine, or for each if they share no folder."""
        return self._create(f"claim-{name}")

    def _create(self, name: str) -> bool:
        if self.folder is not None:
            try:
                open(os.path.join(self.folder, name), "xb").close()
            except OSError as error:
                return not isinstance(error, FileExistsError)
        return True

    def _remove(self, name: str) -> None:
        if self.folder is not None:
            with suppress(OSError):
                os.remove(os.path.join(self.folder, name))


def _machine() -> str:
    """Equal only where process ids mean the same, even if the temp folder is shared."""
    parts = [socket.gethostname()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return f"{zlib.crc32(repr(parts).encode()):08x}"


def _entries(folder: str | None, kind: str) -> list[tuple[int, int]]:
    try:
        matches = map(_ENTRY.fullmatch, os.listdir(folder) if folder else ())
    except OSError:
        return []
    return [(int(match[2]), int(match[3])) for match in matches if match and match[1] == kind]


def _living(folder: str | None, kind: str) -> set[int]:
    return {pid for _, pid in _entries(folder, kind) if is_alive(pid)}


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError):
        return True


def _sweep(start: str) -> None:
    """Remove the folders of jobs whose ranks were all killed."""
    for entry in list(os.scandir(os.path.dirname(start))):
        if entry.path.startswith(start):
            is_old = time.time() - entry.stat(follow_symlinks=False).st_mtime > _STALE_SECONDS
            if is_old and not _living(entry.path, "rank"):
                shutil.rmtree(entry.path, ignore_errors=True)


class FolderStore:
    """A store in the ranks' folder, for after the job's own store has gone.

    torch's FileStore would abort the process if the last rank to leave had removed the folder.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def add(self, key: str, amount: int) -> int:
        with open(self._path(key), "ab", buffering=0) as counter:
            counter.write(b"." * amount)
            return counter.tell()

    def append(self, key: str, value: bytes) -> None:
        with open(self._path(key), "ab", buffering=0) as file:
            file.write(value)

    def set(self, key: str, value: bytes) -> None:
        self.append(f"{key}.{os.getpid()}", value)
        os.replace(self._path(f"{key}.{os.getpid()}"), self._path(key))

    def check(self, keys: list[str]) -> bool:
        return all(os.path.exists(self._path(key)) for key in keys)

    def get(self, key: str) -> bytes:
        with open(self._path(key), "rb") as file:
            return file.read()

    def delete_key(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(self._path(key))

    def _path(self, key: str) -> str:
        return os.path.join(self._folder, "key-" + key.replace("/", "-"))
