"""What is left of an attempt: ranks and workers that would hold its devices, port and files."""

import json
import os
import threading
import time
from contextlib import suppress

import psutil

from suresave.distributed.guard import exits
from suresave.protection import liveness, settings

_LOOK_SECONDS = 5
_DYING_SECONDS = 60  # a driver can take that long to let go of a device


class ProcessTree:
    """An orphan is known by the run's variable. As a process title can overwrite that, the tree is
    also noted from time to time.
    """

    def __init__(self, run_folder: str | None) -> None:
        self._run_folder = run_folder
        self._launcher = psutil.Process()
        self._seen: set[psutil.Process] = set()  # each of which knows when its id is reused
        self._lock = threading.Lock()
        liveness.start_daemon("suresave-tree", self._watch)

    def clear(self) -> list[int]:
        """Returns the ids of those that would not end."""
        until = time.monotonic() + _DYING_SECONDS
        with self._lock:
            while (left := self._members()) and time.monotonic() < until:
                for process in left:
                    with suppress(psutil.Error):
                        process.kill()
                time.sleep(0.02)
        return sorted(process.pid for process in left)

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            with self._lock, suppress(psutil.Error, OSError):
                children = self._launcher.children(recursive=True)
                self._seen = set(filter(_is_alive, self._seen)) | set(children)

    def _members(self) -> set[psutil.Process]:
        self._seen = set(
            filter(_is_alive, {*self._seen, *filter(self._is_marked, psutil.process_iter())})
        )
        for process in list(self._seen):
            with suppress(psutil.Error):
                self._seen.update(process.children(recursive=True))
        return {process for process in self._seen if _is_to_go(process)}

    def _is_marked(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError, ValueError, KeyError, TypeError):
            is_younger = process.create_time() >= self._launcher.create_time()
            if self._run_folder and is_younger and process.pid != os.getpid():
                given = json.loads(process.environ()[settings.VARIABLE])
                return bool(given["ledger"] == self._run_folder)
        return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_to_go(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        is_ours = os.name == "nt" or os.geteuid() in (0, process.uids().real)
        return is_ours and _is_alive(process) and not exits.is_tracker(process)
    return False
