"""The events of one run, shared by all of its processes through a temporary folder.

An event is on file before its save returns, so the launcher's summary needs no exit hook in the
trainer. Where the folder is out of reach, as on another node, a process keeps its own record.
Unlike the journal it is complete, as `--keep` counts on it, and it goes when the run ends.
"""

import errno
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from suresave.events import Event
from suresave.protection import journal, liveness
from suresave.signals.handlers import NUMBERS
from suresave.storage.os import system

if sys.platform == "win32":
    _EXCLUSIVE = _SHARED = _NONE = 0
else:
    import fcntl

    _EXCLUSIVE, _SHARED, _NONE = fcntl.LOCK_EX, fcntl.LOCK_SH | fcntl.LOCK_NB, fcntl.LOCK_UN

Entry = dict[str, Any]

_EVENTS = "events"
_TALLY = "tally"
_STOP = "stop"  # a signal's number for each request, and a mark for a second signal
_SECOND = b"!"
_TRAINERS = "trainers"
# A process locks the byte at its id in one part of this file for each thing that is true of it,
# so what it has said ends with it.
_LOCKS, _PART_BYTES = "locks", 1 << 32
_IN_A_LOOP, _WAITS, _ASKS = 0, 100, 200  # the parts: the last two plus a signal's number
# The files in startup/ leave these, with the path of a Python in each.
_TORCH_MARKER, _UNPROTECTED_MARKER, _BASIC_MARKER = "torch", "python-", "basic-"
# The temporary folder is often on the very disk that fills up.
_RESERVED_BYTES = 256 << 10


def create_folder() -> str | None:
    try:
        folder = tempfile.mkdtemp(prefix="suresave-run-")
    except OSError:
        return None
    for name in (_EVENTS, _TALLY, _STOP, _TRAINERS, _LOCKS):
        with suppress(OSError), open(os.path.join(folder, name), "wb") as file:
            nbytes = _RESERVED_BYTES if name in (_EVENTS, _TALLY) else 1
            system.preallocate(file.fileno(), 0, nbytes, extend=False)
    return folder


class RunLog:
    def __init__(self, folder: str | None) -> None:
        self.start_in(folder)
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def start_in(self, folder: str | None) -> None:
        """Forgets what it has, and from now on is the log in that folder."""
        self._folder = folder
        self._events: list[Entry] = []
        self._read_bytes = 0
        self._own_tally = 0
        self._locks_fd: int | None = None  # never closed, which would drop the locks

    def _new_lock(self) -> None:
        self.lock = threading.RLock()

    def record(self, event: Event) -> None:
        if not self._append(_EVENTS, journal.line_of(event.as_data())):
            with self.lock:
                self.entries().append(event.as_data())

    def entries(self) -> list[Entry]:
        """All events so far, in the order in which they happened."""
        with self.lock:
            lines, ending, _ = self._read(_EVENTS, self._read_bytes).rpartition(b"\n")
            self._read_bytes += len(lines) + len(ending)
            for line in filter(None, lines.split(b"\n")):
                with suppress(ValueError):
                    self._events.append(json.loads(line))
            return self._events

    def of_kind(self, kind: str) -> list[Entry]:
        return [event for event in self.entries() if event["kind"] == kind]

    def tally(self) -> None:
        """Count one of those saves that come in thousands, at a byte each."""
        if not self._append(_TALLY, b"."):
            self._own_tally += 1

    def tallied(self) -> int:
        return len(self._read(_TALLY)) + self._own_tally

    def note_stop(self, number: int) -> None:
        self._append(_STOP, bytes([number]))

    def stop_signal(self) -> int:
        """That of a request to the whole run, or to a parent of this process. Else 0."""
        if first := self._read(_STOP)[:1]:
            return signal.SIGTERM if first == b"." else first[0]  # an earlier launcher's mark
        for number in NUMBERS if self._is_any_locked(_ASKS * _PART_BYTES, 0) else ():
            if self._is_locked(_ASKS + number):
                with suppress(psutil.Error):
                    parents = psutil.Process().parents()
                    if any(self._is_locked(_ASKS + number, each.pid) for each in parents):
                        return number
        return 0

    def was_told_to_stop(self) -> bool:
        return bool(self.stop_signal())

    @contextmanager
    def asking_children_to_stop(self, number: int) -> Iterator[None]:
        """Only them: the run may be a sweep, which ends one trial and goes on with others."""
        self._set_own_lock(_ASKS + number, is_true=True)
        try:
            yield
        finally:
            self._set_own_lock(_ASKS + number, is_true=False)

    def note_second_signal(self) -> None:
        self._append(_STOP, bytes([signal.SIGTERM]) + _SECOND)

    def had_a_second_signal(self) -> bool:
        return _SECOND in self._read(_STOP)

    def note_trainer(self) -> None:
        self._append(_TRAINERS, journal.line_of({"pid": os.getpid(), **liveness.identity()}))

    def trainers(self) -> set[int]:
        """The ids of the run's living processes that have imported torch."""
        found = set()
        for line in self._read(_TRAINERS).splitlines():
            with suppress(ValueError):
                if all(liveness.judge(trainer := json.loads(line), 0)):
                    found.add(trainer["pid"])
        return found

    def note_waiting(self, numbers: list[int]) -> None:
        """These signals would now wait in this process, for a save or a step."""
        for number in NUMBERS:
            self._set_own_lock(_WAITS + number, is_true=number in numbers)

    def would_wait(self, number: int, pid: int | None = None) -> bool:
        """In that process, or in any other."""
        return self._is_locked(_WAITS + number, pid)

    def note_loop(self, *, is_open: bool) -> None:
        self._set_own_lock(_IN_A_LOOP, is_true=is_open)

    def is_in_a_loop(self, pid: int) -> bool:
        return self._is_locked(_IN_A_LOOP, pid)

    def is_first(self, topic: str) -> bool:
        """True once in the whole run for each topic."""
        if self._folder is not None:
            name = f"said-{zlib.crc32(topic.encode(errors='replace')):08x}"
            try:
                os.close(os.open(os.path.join(self._folder, name), os.O_CREAT | os.O_EXCL))
            except OSError as error:
                return not isinstance(error, FileExistsError)
        return True

    def saw_torch(self) -> bool:
        return bool(self._pythons(_TORCH_MARKER))

    def unprotected_pythons(self) -> list[str]:
        return self._pythons(_UNPROTECTED_MARKER)

    def basic_pythons(self) -> list[str]:
        return self._pythons(_BASIC_MARKER)

    def _pythons(self, marker: str) -> list[str]:
        try:
            names = os.listdir(self._folder) if self._folder else []
        except OSError:
            return []
        return [os.fsdecode(self._read(name)) for name in sorted(names) if name.startswith(marker)]

    def remove(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _set_own_lock(self, part: int, *, is_true: bool) -> None:
        with suppress(OSError):
            self._lock_bytes(_EXCLUSIVE if is_true else _NONE, part * _PART_BYTES + os.getpid(), 1)

    def _is_locked(self, part: int, pid: int | None = None) -> bool:
        start, nbytes = part * _PART_BYTES + (pid or 0), _PART_BYTES if pid is None else 1
        return self._is_any_locked(start, nbytes)

    def _is_any_locked(self, start: int, nbytes: int) -> bool:
        """With no `nbytes`, from `start` on."""
        try:
            self._lock_bytes(_SHARED, start, nbytes)
            self._lock_bytes(_NONE, start, nbytes)
        except OSError as error:
            return self._locks_fd is not None and error.errno in (errno.EAGAIN, errno.EACCES)
        return False

    def _lock_bytes(self, how: int, start: int, nbytes: int) -> None:
        if sys.platform != "win32" and self._folder is not None:
            if self._locks_fd is None:
                self._locks_fd = os.open(os.path.join(self._folder, _LOCKS), os.O_RDWR)
            fcntl.lockf(self._locks_fd, how, nbytes, start)

    def _append(self, name: str, data: bytes) -> bool:
        return self._folder is not None and bool(
            journal.append(os.path.join(self._folder, name), data)
        )

    def _read(self, name: str, offset: int = 0) -> bytes:
        if self._folder is not None:
            path = self._folder + os.sep + name
            with suppress(OSError):
                if os.stat(path).st_size > offset:  # each save asks, and mostly there is nothing
                    with open(path, "rb") as file:
                        file.seek(offset)
                        return file.read()
        return b""
