"""The events of one run, shared by all of its processes through a temporary folder.

An event is on file before its save returns, so the launcher's summary needs no exit hook in the
trainer. Where the folder is out of reach, as on another node, a process keeps its own record.
Unlike the journal it is complete, as `--keep` counts on it, and it goes when the run ends.
"""

import json
import os
import shutil
import tempfile
import threading
import zlib
from contextlib import suppress
from typing import Any

from suresave.events import Event
from suresave.protection import journal
from suresave.storage.os import system

Entry = dict[str, Any]

_EVENTS = "events"
_TALLY = "tally"
_STOP = "stop"
# The files in startup/ leave these, with the path of a Python in each.
_TORCH_MARKER, _UNPROTECTED_MARKER, _BASIC_MARKER = "torch", "python-", "basic-"
# The temporary folder is often on the very disk that fills up.
_RESERVED_BYTES = 256 << 10


def create_folder() -> str | None:
    try:
        folder = tempfile.mkdtemp(prefix="suresave-run-")
    except OSError:
        return None
    for name in (_EVENTS, _TALLY, _STOP):
        with suppress(OSError), open(os.path.join(folder, name), "wb") as file:
            system.preallocate(
                file.fileno(), 0, 1 if name == _STOP else _RESERVED_BYTES, extend=False
            )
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

    def note_stop(self) -> None:
        self._append(_STOP, b".")

    def was_told_to_stop(self) -> bool:
        return bool(self._read(_STOP))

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

    def _append(self, name: str, data: bytes) -> bool:
        return self._folder is not None and bool(
            journal.append(os.path.join(self._folder, name), data)
        )

    def _read(self, name: str, offset: int = 0) -> bytes:
        if self._folder is not None:
            with suppress(OSError), open(os.path.join(self._folder, name), "rb") as file:
                file.seek(offset)
                return file.read()
        return b""
