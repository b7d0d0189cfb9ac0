"""Whether the launcher of a run that has no ending on record is still there.

Its process tells, where that can be seen. From another host or container it cannot, so the
launcher also touches its journal now and then.
"""

import functools
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

_HEARTBEAT_SECONDS = 60
SILENT_SECONDS = 300  # enough for a network file system's cache, and for clocks that differ
_SAME_START_SECONDS = 0.1
_SLOWEST_START_SECONDS = 60


class Life(NamedTuple):
    is_alive: bool
    is_certain: bool  # else only the journal's age speaks for it


def identity() -> dict[str, Any]:
    """The fields of "started" that tell this process from every other with its id."""
    fields: dict[str, Any] = {"host": socket.gethostname(), "pid_space": _pid_space()}
    with suppress(psutil.Error, OSError):
        fields["pid_start"] = _start_of(psutil.Process())
    return fields


def start_heartbeat(journal: str) -> None:
    def beat() -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with suppress(OSError):
                os.utime(journal)

    with suppress(RuntimeError):  # no thread can be had
        start_daemon("suresave-heartbeat", beat)


def start_daemon(name: str, work: Callable[[], None]) -> threading.Thread:
    """A thread that leaves all signals to the others."""

    def run() -> None:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def judge(started: Mapping[str, Any], touched_at: float) -> Life:
    if (
        started and "host" not in started
    ):  # of a release without a heartbeat, which may have run anywhere
        return Life(is_alive := _is_running(started), is_alive)
    if started and not is_elsewhere(started):
        if started.get("pid_space") == _pid_space():
            return Life(_is_running(started), True)
        if touched_at < psutil.boot_time():
            return Life(False, True)
    return Life(time.time() - touched_at < SILENT_SECONDS, False)


def is_elsewhere(started: Mapping[str, Any]) -> bool:
    return "host" in started and bool(started["host"] != socket.gethostname())


def _is_running(started: Mapping[str, Any]) -> bool:
    try:
        process = psutil.Process(started["pid"])
        if "pid_start" in started:
            is_same = abs(_start_of(process) - started["pid_start"]) < _SAME_START_SECONDS
        else:
            is_same = -2 < started["time"] - process.create_time() < _SLOWEST_START_SECONDS
        return bool(is_same) and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, KeyError, ValueError, OverflowError, OSError):
        return False


def _start_of(process: psutil.Process) -> float:
    """On Linux since the boot, whose date moves whenever the clock is set."""
    boot = psutil.boot_time() if sys.platform == "linux" else 0
    return round(process.create_time() - boot, 2)


@functools.cache
def _pid_space() -> str:
    """What a process id counts in: this boot, and this container. Empty but on Linux."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        return f"{boot.read(8)}-{os.stat('/proc/self/ns/pid').st_ino}"
    return ""
