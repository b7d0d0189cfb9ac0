"""The mirrors of `run --mirror`, around all of a run's attempts."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

from suresave import events
from suresave.errors import CheckpointError
from suresave.launcher.restarts import Ending
from suresave.mirror import following, scanning
from suresave.mirror.mirroring import Mirror, overlap
from suresave.mirror.watching import Phase
from suresave.protection.protected_run import Run

if TYPE_CHECKING:
    from suresave.launcher.attempts import Supervisor

_BEFORE_A_URL = re.compile(r"=(?=\s*[a-z][a-z0-9+.-]+(://|::))", re.IGNORECASE)
_BEFORE_A_PATH = re.compile(r"=(?=[/\\~]|\.\.?[/\\]|[a-z]:[/\\])", re.IGNORECASE)


class Mirrors:
    def __init__(self, options: Sequence[str]) -> None:
        """Raises ValueError for one that cannot work."""
        try:
            self._mirrors = [Mirror(*_split(option)) for option in options]
        except CheckpointError as error:
            raise ValueError(str(error)) from None
        for one, other in combinations(self._mirrors, 2):
            if overlap(one.shown, other.shown):
                raise ValueError(f"{one.shown} and {other.shown} overlap. Give each its own URL.")

    def start(self, run: Run, supervisor: "Supervisor") -> None:
        def pause(seconds: float) -> bool:
            supervisor.pause(seconds)
            return not supervisor.stop_signal

        for mirror in self._mirrors:
            if not mirror.start(pause):
                return
            self._hand_to_keep(mirror, run)
        known = [[m.reports.folder, m.reports.state, m.shown, m.disk] for m in self._mirrors]
        run.configure(replace(run.settings, mirrors=known))
        run.report_to_mirrors()

    def after_attempt(self, ending: Ending) -> None:
        for mirror in self._mirrors:
            mirror.after_attempt(_phase(ending))

    def finish(self, ending: Ending, supervisor: "Supervisor") -> Ending:
        """A request to stop that has come already hurries it, and another ends it."""
        hurry, is_waiting = bool(ending.stop_signal or supervisor.stop_signal), True

        def pause(seconds: float) -> bool:
            nonlocal hurry, is_waiting
            if is_waiting and supervisor.is_asked_anew(seconds):
                hurry, is_waiting = True, not hurry
                if is_waiting:
                    words = "The newest upload is finished first. Another signal gives it up."
                    events.info("mirror-progress", words)
                    for mirror in self._mirrors:
                        mirror.hurry()
            return is_waiting

        errors = [each.finish(_phase(ending), pause, is_hurried=hurry) for each in self._mirrors]
        error = next(filter(None, errors), None)
        return ending if error is None or ending.status else Ending.of_cause(error.cause)

    def _hand_to_keep(self, mirror: Mirror, run: Run) -> None:
        """Else `--keep` would leave those of each lost machine for good."""
        folder, best = mirror.reports.folder, following.best_of(mirror.restored)
        for entry in sorted(mirror.restored, key=lambda entry: entry.order):
            paths = [scanning.path_of(folder, file.name) for file in entry.files]
            top = scanning.path_of(folder, entry.name)
            run.restored(paths, top, [scanning.path_of(folder, name) for name in best])


def _phase(ending: Ending) -> Phase:
    return "cut" if ending.status or ending.stop_signal else "finished"


def _split(option: str) -> tuple[str, str]:
    """A folder's name may have an = too, as in lr=0.1."""
    found = _BEFORE_A_URL.search(option) or _BEFORE_A_PATH.search(option)
    at = found.start() if found else option.find("=") if option.count("=") == 1 else -1
    folder, url = option[:at].strip(), option[at + 1 :].strip()
    if at < 0 or not (folder and url) or "://" in folder:  # not shown, as it may hold a secret
        raise ValueError(
            "--mirror takes the trainer's output folder, =, and a URL or another folder's full "
            "path, as in: --mirror out=s3://bucket/run7"
        )
    return os.path.expanduser(folder), url
