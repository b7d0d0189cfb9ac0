"""Switches protection on in this process.

`protection/startup/sitecustomize.py` imports `activate` from here, and may be of another release.
"""

import atexit
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

from suresave import frameworks
from suresave.distributed.guard import DEFAULT_GRACE_SECONDS
from suresave.protection import run_log, settings, trainer_logs
from suresave.protection.keep import renames
from suresave.protection.protected_run import Run
from suresave.protection.settings import DEFAULT_WAIT_SECONDS, Settings
from suresave.protection.summary import closing_words

_run: Run | None = None


def install(
    *,
    keep: Mapping[str, int] | Iterable[str] | str = (),
    wait_for_space: float = DEFAULT_WAIT_SECONDS,
    rescue_dir: str | os.PathLike[str] | None = None,
    unpicklable: Literal["raise", "drop"] = "drop",
    grace: float = DEFAULT_GRACE_SECONDS,
    strict: bool = False,
) -> None:
    """Do for this process, and for those it starts from now on, what `suresave run` does.

    Calling it again replaces the options.

    Args:
        keep: How many files to keep for each glob, as `{"G_*.pth": 3}` or `["G_*.pth=3"]`.
        wait_for_space: How many seconds to wait for room, in each spell of a full disk.
        rescue_dir: A folder on another disk, which gets a copy if a target cannot be written.
        unpicklable: "raise" fails a save that holds a value which cannot be pickled.
        grace: The hang guard's grace time in seconds, as for `guard`. With 0 it only reports.
        strict: Fail instead of saving unprotected or in place, or loading a damaged file.
    """
    if not isinstance(keep, Mapping):
        keep = dict(map(settings.parse_keep, [keep] if isinstance(keep, str) else keep))
    rescue = None if rescue_dir is None else os.fspath(rescue_dir)
    chosen = Settings(
        dict(keep), wait_for_space, rescue, unpicklable, os.getcwd(), grace=grace, strict=strict
    )
    if (outer := settings.from_environment()) is not None:
        chosen = replace(
            chosen, ledger=outer.ledger, journal=outer.journal, launched=outer.launched
        )
    else:
        chosen = replace(chosen, ledger=run_log.create_folder())
        atexit.register(_finish, os.getpid())
    os.environ.update(chosen.environment(os.environ))
    activate(chosen)


def activate(chosen: Settings | None = None) -> None:
    """Install the patches. Without settings, it takes those that the process inherited."""
    global _run
    chosen = chosen or settings.from_environment() or Settings(folder=os.getcwd())
    if _run is None:
        _run = Run(chosen)
        _run.listen()
        frameworks.install_all(_run)
    else:
        _run.configure(chosen)
    if chosen.keep:
        renames.watch(_run)


def _finish(owner_pid: int) -> None:
    if _run is not None and os.getpid() == owner_pid:
        _run.announcer.note_log_files()
        trainer_logs.announce_after_the_end(closing_words(_run.log, _run.housekeeper), _run.log)
        _run.log.remove()
