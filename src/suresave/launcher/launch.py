"""Runs a trainer as a child process, with protection switched on through its environment.

A child, because someone has to outlive the trainer: for the summary after `os._exit` or a kill.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from suresave import events
from suresave.launcher.attempts import Attempts
from suresave.protection import journal, liveness, run_log, trainer_logs
from suresave.protection.protected_run import Run
from suresave.protection.settings import Settings
from suresave.protection.summary import closing_words
from suresave.reporting.notifications import Notifier, name_of
from suresave.version import __version__

if TYPE_CHECKING:
    from suresave.launcher.mirrors import Mirrors


def launch(
    command: Sequence[str],
    settings: Settings,
    restarts: int,
    notifier: Notifier,
    mirrors: "Mirrors | None" = None,
) -> NoReturn:
    """Run `command`, and end as it did."""
    began, folder = time.monotonic(), os.getcwd()
    settings = replace(settings, ledger=run_log.create_folder(), journal=journal.create())
    run = Run(replace(settings, folder=folder, launched=True))
    run.listen()
    shown, identity = journal.without_secrets(command), liveness.identity()
    events.record("started", command=shown, folder=folder, release=__version__, **identity)
    if settings.journal is not None:
        liveness.start_heartbeat(settings.journal)
    notifier.start(run.log, name_of(shown, settings.journal))
    try:
        attempts = Attempts(command, run, restarts, mirrors)
        ending = attempts.make()
        if attempts.has_started:
            run.warn_that_every_is_idle()
        words = closing_words(run.log, run.housekeeper)
        if run.settings.ledger is None:
            words = "There is no summary, as the folder for temporary files cannot be written."
        ending = attempts.finish_mirrors(ending)  # after the last deletions of --keep
        seconds = time.monotonic() - began
        events.record("ended", seconds=seconds, **ending.details())
        if attempts.has_started:
            trainer_logs.announce_after_the_end(words, run.log)
    finally:
        notifier.finish()
        run.log.remove()
    _end_like(ending.status)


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
