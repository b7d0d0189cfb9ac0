"""Switches protection on in this process.

`protection/startup/sitecustomize.py` imports `activate` from here, and may be of another release.
"""

import atexit
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from importlib import util
from typing import Literal

from suresave import frameworks
from suresave.distributed.guard import DEFAULT_GRACE_SECONDS
from suresave.protection import background_saves, run_log, settings, stopping, trainer_logs
from suresave.protection.protected_run import Run
from suresave.protection.settings import DEFAULT_WAIT_SECONDS, Settings
from suresave.protection.startup import sitecustomize
from suresave.protection.summary import closing_words

# A save would be the first to import these.
_NEEDED_LATER = ("filelock", "rich", "zlib_ng")

_run: Run | None = None
_owner_pid = 0  # of the process that made the run's log


def install(
    *,
    keep: Mapping[str, int] | Iterable[str] | str = (),
    wait_for_space: float = DEFAULT_WAIT_SECONDS,
    rescue_dir: str | os.PathLike[str] | None = None,
    unpicklable: Literal["raise", "drop"] = "drop",
    grace: float = DEFAULT_GRACE_SECONDS,
    strict: bool = False,
    resume: bool = False,
    every: str | timedelta | None = None,
    notify: Iterable[str] | str | None = None,
    background: bool = False,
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
        resume: Have a known trainer go on from the newest whole checkpoint in its output folder.
        every: Have a known trainer also save by the clock, as "10m" or a timedelta.
        notify: Apprise URLs, which are sent what needs a person.
        background: Have a save return once its bytes are copied into memory.
    """
    from suresave.reporting import notifications  # of no use to a process under a launcher

    global _owner_pid
    if not isinstance(keep, Mapping):
        keep = dict(map(settings.parse_keep, [keep] if isinstance(keep, str) else keep))
    rescue = None if rescue_dir is None else os.fspath(rescue_dir)
    chosen = Settings(
        dict(keep), wait_for_space, rescue, unpicklable, os.getcwd(), grace=grace, strict=strict
    )
    chosen = replace(chosen, resume=resume, every=_seconds(every), background=background)
    notifier = notifications.Notifier([notify] if isinstance(notify, str) else notify or ())
    if (outer := settings.from_environment()) is not None:
        chosen = replace(
            chosen, ledger=outer.ledger, journal=outer.journal, launched=outer.launched
        )
        if outer.launched:  # its restarts must not begin from zero
            chosen = replace(
                chosen,
                resume=outer.resume or (resume and outer.resume_from is None),
                resume_from=outer.resume_from,
                resume_with=outer.resume_with,
                every=chosen.every or outer.every,
                attempt=outer.attempt,
                mirrors=outer.mirrors,
            )
    else:
        chosen = replace(chosen, ledger=run_log.create_folder())
        atexit.register(_finish, _owner_pid := os.getpid())
    os.environ.update(chosen.environment(os.environ))
    activate(chosen)
    assert _run is not None
    notifications.follow_this_program(notifier, _run.log, owns_log=_owner_pid == os.getpid())


def _seconds(every: str | timedelta | None) -> float | None:
    if isinstance(every, timedelta):
        return every.total_seconds()
    return None if every is None else settings.parse_duration(str(every))


def activate(chosen: Settings | None = None) -> None:
    """Install the patches. Without settings, it takes those that the process inherited."""
    global _run
    if _run is None and (missing := next((n for n in _NEEDED_LATER if not _is_there(n)), None)):
        raise ModuleNotFoundError(f"No module named {missing!r}", name=missing)
    given = chosen or settings.from_environment()
    chosen = given or Settings(folder=os.getcwd())
    if _run is None:
        _run = Run(chosen)
        _run.announcer.is_on_its_own = given is None
        _run.listen()
        if _torch_version().startswith(("0.", "1.")):
            sitecustomize.start()  # which gives it basic protection
        else:
            frameworks.install_all(_run)
            if given is not None:
                stopping.begin(_run)
    elif given is not None:
        if _run.announcer.is_on_its_own:  # `install()` takes over from `enable`
            _run.announcer.is_on_its_own = False
            _run.log.start_in(chosen.ledger)
        _run.configure(chosen)
        if "torch" in sys.modules:
            background_saves.begin(_run)
        stopping.begin(_run)


def _is_there(name: str) -> bool:
    return sys.modules.get(name) is not None or util.find_spec(name) is not None


def _torch_version() -> str:
    """Without importing it, which is left to the program."""
    if "torch" in sys.modules:
        return str(getattr(sys.modules["torch"], "__version__", ""))
    from importlib import metadata  # slow to import

    with suppress(metadata.PackageNotFoundError):
        return metadata.version("torch") or ""
    return ""


def _finish(owner_pid: int) -> None:
    if _run is not None and os.getpid() == owner_pid:
        _run.announcer.note_log_files()
        _run.warn_that_every_is_idle()
        trainer_logs.announce_after_the_end(closing_words(_run.log, _run.housekeeper), _run.log)
        _run.log.remove()
