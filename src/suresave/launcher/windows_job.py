"""Runs the trainer so that it shares the launcher's fate (Windows).

A web UI stops its trainer with `terminate()`, which ends the launcher without a chance to pass it
on. So the trainer is put in a job that Windows kills when the launcher's handle to it is closed.
"""

import ctypes
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from suresave.protection.run_log import RunLog

assert sys.platform == "win32"

from ctypes import wintypes  # noqa: E402

_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_SILENT_BREAKAWAY_OK = 0x1000  # what the trainer starts may outlive it, as it would without us
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x0101


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows, the only one that torch runs on."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("other_limits", ctypes.c_int64 * 15),
    )


class Supervisor:
    """From its start on, Ctrl+C is noted, and does not end the launcher."""

    def __init__(self, log: RunLog) -> None:
        self.stop_signal = 0  # the first that asked the run to end
        self._requests = 0
        # The console sends these to the trainer itself. Ignoring them would be inherited.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, self._note)

    def run(self, start: Callable[[], "subprocess.Popen[bytes]"]) -> int:
        """Start the trainer, wait until it ends, and return its status."""
        trainer = start()
        _tie_to_this_process(trainer.pid)
        return trainer.wait()

    def pause(self, seconds: float) -> None:
        """While no trainer runs. A request to stop ends it early."""
        until = time.monotonic() + seconds
        while not self.stop_signal and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def is_asked_anew(self, seconds: float) -> bool:
        before = self._requests
        time.sleep(seconds)
        return self._requests > before

    def _note(self, number: int, frame: object) -> None:
        self._requests += 1
        self.stop_signal = self.stop_signal or number


def _tie_to_this_process(pid: int) -> None:
    """Where a sandbox refuses a step, the later ones fail too, and the trainer runs untied."""
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.CreateJobObjectW.restype = kernel32.OpenProcess.restype = wintypes.HANDLE
    job = wintypes.HANDLE(kernel32.CreateJobObjectW(None, None))
    process = wintypes.HANDLE(kernel32.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid))
    limits = _Limits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
    if kernel32.SetInformationJobObject(
        job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
    ):
        kernel32.AssignProcessToJobObject(job, process)
    kernel32.CloseHandle(process)
