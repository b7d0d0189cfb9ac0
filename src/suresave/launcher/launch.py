"""Runs a trainer as a child process, with protection switched on through its environment.

A child, because someone has to outlive the trainer: for the summary after `os._exit` or a kill.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from suresave import diagnosis, events
from suresave.protection import journal, run_log, trainer_logs
from suresave.protection.protected_run import Run
from suresave.protection.settings import Settings
from suresave.protection.summary import closing_words
from suresave.storage.os import system
from suresave.version import __version__

if sys.platform == "win32":
    from suresave.launcher.windows_job import Supervisor
else:
    from suresave.launcher.signal_relay import Supervisor

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as in a shell


def launch(command: Sequence[str], settings: Settings, restarts: int = 0) -> NoReturn:
    """Run `command`, and end as it did."""
    began, folder = time.monotonic(), os.getcwd()
    settings = replace(settings, ledger=run_log.create_folder(), journal=journal.create())
    run = Run(replace(settings, folder=folder, launched=True))
    run.listen()
    shown = journal.without_secrets(command)
    events.record("started", command=shown, folder=folder, release=__version__)
    try:
        oom_kills_before = system.oom_kill_count()
        try:
            status = _run(command, {**os.environ, **run.settings.environment(os.environ)}, run.log)
        except OSError as error:
            status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
            events.error("ended", f"Cannot run {command[0]}: {error.strerror}.", status=status)
            sys.exit(status)
        words = closing_words(run.log, run.housekeeper)
        if run.settings.ledger is None:
            words = "There is no summary, as the folder for temporary files cannot be written."
        events.record("ended", status=status, seconds=time.monotonic() - began)
        if why := _explain_end(status, oom_kills_before):
            trainer_logs.announce_after_the_end(why, run.log)
        trainer_logs.announce_after_the_end(words, run.log)
    finally:
        run.log.remove()
    _end_like(status)


def _run(command: Sequence[str], environment: dict[str, str], log: run_log.RunLog) -> int:
    def start() -> "subprocess.Popen[bytes]":
        return subprocess.Popen(command, env=environment, close_fds=False)

    if sys.platform == "win32":
        command = [shutil.which(command[0]) or command[0], *command[1:]]  # also finds a .bat file
    return Supervisor(log).run(start)


def _explain_end(status: int, oom_kills_before: int | None) -> str | None:
    if not status:
        return None
    after = system.oom_kill_count()
    oom_kills = None if after is None or oom_kills_before is None else after - oom_kills_before
    return diagnosis.explain_exit(status, oom_kills=oom_kills)


def _end_like(status: int) -> NoReturn:
    if sys.platform != "win32" and status < 0:
        import resource

        # A shell stops its loop only if the command itself died of the signal.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core to keep is the trainer's
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        status = 128 - status  # process 1 of a container is immune to its own signals
    sys.exit(status - (1 << 32) if status >= 1 << 31 else status)  # Windows' codes are unsigned
