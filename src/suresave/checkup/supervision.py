"""The parent's side of a trial. A mount, a driver or an import can hang or crash a process for
good, so the parent touches none of them, and only listens to a child until a deadline.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any

import psutil

import suresave
from suresave import phrasing
from suresave.checkup import trial_process
from suresave.checkup.findings import Finding, Status
from suresave.diagnosis import exit_status
from suresave.protection import settings
from suresave.storage.stores.redaction import words_of

# Without the working directory, whose files may be anyone's, and with this very suresave.
PREAMBLE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    f"sys.path.append({os.path.dirname(os.path.dirname(suresave.__file__))!a})\n"
)

_HUNG_SECONDS = 8  # of silence, from which a check that must answer is not merely slow
_POLL_SECONDS = 0.05
_DYING_SECONDS = 0.3


@dataclass(frozen=True)
class Order:
    function: str  # "module:name", which takes a `Trial` and the argument
    argument: Any
    first_check: str
    if_slow: str  # advice
    if_crashed: Status = "failed"


class Supervisor:
    def __init__(self, order: Order, is_stopped: Callable[[], bool]) -> None:
        self.findings: dict[str, Finding] = {}
        self.scratch: list[str] = []  # the folders that are not known to be removed
        self._order = order
        self._is_stopped = is_stopped
        self._expected = {order.first_check: ""}
        self._current: str | None = None
        self._heard, self._must_answer = 0.0, False
        self._last_line = ""

    def run(self, deadline: float) -> None:
        """Afterwards each check that was expected has a finding, and no child is left."""
        count = -1
        while self._waiting() and count < (count := len(self.findings)):
            self._current, self._must_answer = self._waiting()[0], False
            self._heard, self._last_line = time.monotonic(), ""
            try:
                code = self._follow(_start(self._order, list(self.findings), deadline), deadline)
            except (OSError, RuntimeError) as error:
                self._give_up(f"No process could be started for it ({words_of(error)}).")
                return
            if code is None:
                self._time_out()
                return
            if code:
                self._note(self._current or (*self._waiting(), "process")[0], self._crash(code))
        self._give_up("Its process ended before it.")

    def tidy(self, deadline: float) -> None:
        """In a child too, and also after Ctrl+C."""
        if self.scratch:
            order = Order(f"{trial_process.__name__}:tidy", self.scratch, "", "")
            tidier = Supervisor(order, lambda: False)
            tidier.scratch = self.scratch
            with suppress(OSError, RuntimeError):
                tidier._follow(_start(order, [], deadline), deadline)

    def _waiting(self) -> list[str]:
        return [name for name in self._expected if name not in self.findings]

    def _follow(self, child: "subprocess.Popen[bytes]", deadline: float) -> int | None:
        """Returns its exit status, or None if it had to be ended."""
        assert child.stdout is not None
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        reader = threading.Thread(target=_read, args=(child.stdout, lines), daemon=True)
        try:
            reader.start()
            while (code := child.poll()) is None:
                if time.monotonic() >= deadline or self._is_stopped():
                    break
                with suppress(queue.Empty):
                    self._take(lines.get(timeout=_POLL_SECONDS))
        finally:
            _end(child)
        reader.join(_DYING_SECONDS)
        while not lines.empty():
            self._take(lines.get())
        return code

    def _take(self, line: bytes) -> None:
        text = line.decode(errors="replace").strip()
        if not text.startswith(trial_process.MARK):
            self._last_line = text or self._last_line
            return
        kind, value = json.loads(text.removeprefix(trial_process.MARK))
        self._heard, self._last_line = time.monotonic(), ""
        if kind == "expect":
            self._expected |= value
        elif kind == "begin":
            self._current, self._must_answer = value
        elif kind == "found":
            self.findings.setdefault(value[0], Finding(**value[1]))
            self._current = None
        elif kind == "scratch":
            self.scratch.append(value)
        elif kind == "removed":
            self.scratch.remove(value)

    def _crash(self, code: int) -> Finding:
        how = exit_status.signal_name(code) or f"exit code {code}"
        said = f" It last said: {words_of(self._last_line)}." if self._last_line else ""
        advice = exit_status.explain(code, None) or ""
        return Finding(self._order.if_crashed, f"It ended the process ({how}).{said}", advice)

    def _time_out(self) -> None:
        if self._current is not None:
            silence = time.monotonic() - self._heard
            finding = Finding("timed-out", "It was not finished when the time was up.")
            if self._must_answer and silence >= _HUNG_SECONDS:
                finding = Finding("failed", f"No answer in {phrasing.duration(silence)}.")
            self._note(self._current, replace(finding, advice=self._order.if_slow))
        self._give_up("No time was left for it.", "timed-out")

    def _give_up(self, why: str, status: Status = "not-tried") -> None:
        for name in self._waiting():
            self._note(name, Finding(status, why))

    def _note(self, name: str, finding: Finding) -> None:
        summary = f"{finding.summary} {self._expected.get(name, '')}".strip()
        self.findings.setdefault(name, replace(finding, summary=summary))


def _start(order: Order, done: list[str], deadline: float) -> "subprocess.Popen[bytes]":
    program = f"{PREAMBLE}from {trial_process.__name__} import main; main()"
    request = json.dumps([order.function, order.argument, done, deadline - time.monotonic()])
    return subprocess.Popen(
        [sys.executable, "-c", program, request],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=settings.outside_a_run(os.environ),
        # Ctrl+C reaches the parent alone, which then knows why the child has ended.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _read(output: IO[bytes], lines: "queue.SimpleQueue[bytes]") -> None:
    with output:
        for line in output:
            lines.put(line)


def _end(child: "subprocess.Popen[bytes]") -> None:
    """With all that it has started. One that is stuck in the kernel dies when it comes out."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
    elif child.poll() is None:
        for process in _family(child.pid):
            with suppress(psutil.Error):
                process.kill()
        child.kill()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_DYING_SECONDS)


def _family(pid: int) -> Iterator[psutil.Process]:
    with suppress(psutil.Error, OSError):
        yield from psutil.Process(pid).children(recursive=True)
