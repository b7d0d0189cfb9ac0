"""Passes the launcher's signals on to the trainer, each exactly once (POSIX).

The trainer shares the launcher's process group, so that the terminal works as it would without
us. Ctrl+C and a kill of the group therefore reach it directly, and a second copy would look like
an impatient user. A signal does not say whom else it went to, so a third process in the group
bears witness: what it gets too is not passed on.
"""

import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from suresave.protection.run_log import RunLog
from suresave.signals.handlers import NUMBERS
from suresave.signals.stop_requests import SAME_REQUEST_SECONDS

assert sys.platform != "win32"

_RELAYED = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU,
)  # fmt: skip
# After one of these no trainer is started again. The others may be a script's own.
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_SAME_SIGNAL_SECONDS = 1.0
_POLL_SECONDS = 0.05
_OBEYING_SECONDS = 2  # after a second signal. What is left by then cannot run any Python

# It reports its signals on stdout, and echoes each question after them. If its stdin ends without
# a goodbye, the launcher was killed outright, and so is the trainer.
_WITNESS = """
import os, signal, sys
numbers = [int(number) for number in sys.argv[1:]]
for number in numbers:
    signal.signal(number, lambda *_: None)
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
trainer = 0
for line in sys.stdin:
    if line == "?\\n":
        os.write(1, b"\\0")
    else:
        trainer = int(line)
if trainer:
    os.kill(trainer, signal.SIGKILL)
"""


class Supervisor:
    """From its start on, the launcher's signals are noted and passed on, and do not end it."""

    def __init__(self, log: RunLog) -> None:
        self.stop_signal = 0  # the first that asked the run to end
        self._log = log
        self._last = self._second = 0  # of the signals that ask a trainer to stop
        self._is_last_witnessed, self._last_at = False, 0.0
        self._asked_at = -math.inf
        self._waiting_since = self._kill_at = math.inf
        # What is ignored, as under nohup, stays so for the trainer too.
        self._numbers = [n for n in _RELAYED if signal.getsignal(n) is not signal.SIG_IGN]
        self._own, own_writer = os.pipe()
        os.set_blocking(self._own, False)
        os.set_blocking(own_writer, False)
        signal.set_wakeup_fd(own_writer)
        for number in (*self._numbers, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def run(self, start: Callable[[], "subprocess.Popen[bytes]"]) -> int:
        """Start the trainer, relay signals until it ends, and return its status."""
        inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        with _Witness(self._numbers) as witness:
            signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)
            trainer = start()
            witness.tell(str(trainer.pid))
            witness.forget()  # the trainer missed those from before its start
            while trainer.poll() is None:
                # The timeout covers a SIGCHLD that our own parent has blocked.
                self._relay(witness, [trainer.pid], 1)
            witness.tell("0")
            self._relay(witness, [], 0)
            while (number := self._log.stop_signal()) and self._log.would_wait(number):
                self._relay(witness, [], _POLL_SECONDS)
            if self._last and trainer.returncode in (-self._last, 128 + self._last):
                self._stop_the_orphans(witness)
            return -self._second if self._second else trainer.returncode

    def _relay(self, witness: "_Witness", pids: list[int], timeout: float) -> None:
        select.select([self._own, *witness.channel], [], [], timeout)
        for received, is_witnessed in witness.compare(self._receive):
            _send(received, pids, is_witnessed)
            if received in NUMBERS:  # after it, as the trainer's own reaction comes first
                self._last, self._is_last_witnessed = received, is_witnessed
                self._last_at = time.monotonic()
                self._note_request(received)
        if time.monotonic() > self._kill_at and self._log.would_wait(self._second):
            _send(signal.SIGKILL, self._log.trainers())

    def _note_request(self, number: int) -> None:
        """In the run's log, where ranks behind a shell or another launcher find it."""
        now, waits = time.monotonic(), self._log.would_wait(number)
        if waits or number == signal.SIGTERM:  # else it may be the script's own
            self.stop_signal = self.stop_signal or number
            self._log.note_stop(number)
        if waits and now - self._waiting_since > SAME_REQUEST_SECONDS:
            self._second, self._kill_at = number, min(self._kill_at, now + _OBEYING_SECONDS)
            self._log.note_second_signal()
        elif waits:
            self._waiting_since = min(self._waiting_since, now)

    def _stop_the_orphans(self, witness: "_Witness") -> None:
        """What stood between has died of the signal, as bash does, and has not passed it on."""
        number, is_witnessed = self._last, self._is_last_witnessed
        self.stop_signal = self.stop_signal or number
        told: set[int] = set()
        again_from = time.monotonic() + SAME_REQUEST_SECONDS  # a second signal ends this wait
        while self._last_at < again_from and (orphans := self._orphans()):
            _send(number, [pid for pid in orphans if pid not in told], is_witnessed)
            told.update(orphans)
            self._relay(witness, orphans, _POLL_SECONDS)

    def _orphans(self) -> list[int]:
        """Those trainers that have no other above them to answer for them."""
        trainers, found = self._log.trainers(), []
        for pid in trainers:
            with suppress(psutil.Error):
                if trainers.isdisjoint(parent.pid for parent in psutil.Process(pid).parents()):
                    found.append(pid)
        return found

    def pause(self, seconds: float) -> None:
        """While no trainer runs. A request to stop ends it early."""
        until = time.monotonic() + seconds
        while True:
            if signal.SIGUSR1 in self._receive():
                self.stop_signal = self.stop_signal or signal.SIGUSR1
            if self.stop_signal or (left := until - time.monotonic()) <= 0:
                return
            select.select([self._own], [], [], left)

    def is_asked_anew(self, seconds: float) -> bool:
        """Like `pause`. True for a request to stop that is no echo of the one before."""
        select.select([self._own], [], [], seconds)
        before = self._asked_at
        if signal.SIGUSR1 in (received := self._receive()):
            self.stop_signal = self.stop_signal or signal.SIGUSR1
        return bool(received) and self._asked_at - before > SAME_REQUEST_SECONDS

    def _receive(self) -> list[int]:
        try:
            received = [n for n in os.read(self._own, 256) if n in self._numbers]
        except BlockingIOError:
            return []
        self.stop_signal = self.stop_signal or next((n for n in received if n in _ENDING), 0)
        if any(n in _ENDING or n in NUMBERS for n in received):
            self._asked_at = time.monotonic()
        return received


def _send(number: int, pids: Iterable[int], is_witnessed: bool = False) -> None:
    for pid in pids:
        with suppress(OSError):
            if not (is_witnessed and os.getpgid(pid) == os.getpgrp()):
                os.kill(pid, number)


class _Witness:
    def __init__(self, numbers: list[signal.Signals]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS, *(str(int(number)) for number in numbers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        assert self._process.stdout is not None
        self.channel = [self._process.stdout.fileno()]
        self._seen: dict[int, float] = {}  # when it last reported each signal
        self._ask()

    def __enter__(self) -> "_Witness":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()

    def tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def forget(self) -> None:
        self._seen.clear()

    def compare(self, receive: Callable[[], list[int]]) -> list[tuple[int, bool]]:
        """The signals that we have got by now, each with whether the witness got it too.

        They are matched by kind and not counted, as two become one in a process that is late.
        """
        oldest = time.monotonic() - _SAME_SIGNAL_SECONDS
        self._seen = {number: when for number, when in self._seen.items() if when > oldest}
        self._listen()
        if not (received := receive()):
            return []
        # Whoever signals a job's processes one by one may not have come to the witness yet.
        for patience in (0, 0.05):
            self._listen(patience)
            self._ask()
            while more := receive():
                received += more
                self._ask()
            if self._seen.keys() >= set(received):
                break
        witnessed = {number for number in set(received) if self._seen.pop(number, None)}
        return [(number, number in witnessed) for number in received]

    def _listen(self, timeout: float = 0) -> bytes:
        if not self.channel or not select.select(self.channel, [], [], timeout)[0]:
            return b""
        if not (heard := os.read(self.channel[0], 256)):
            self.channel = []  # it is dead, so from now on every signal is passed on
        self._seen |= {number: time.monotonic() for number in heard if number}
        return heard

    def _ask(self) -> None:
        """Returns once the witness has reported all that it got before now."""
        self.tell("?")
        while (heard := self._listen(timeout=5)) and 0 not in heard:
            pass
