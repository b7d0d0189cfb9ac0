"""What has yet to go up, in which order, and how far the mirror is behind."""

import posixpath
import time
from collections import defaultdict
from typing import Any, NamedTuple

from suresave.formats import labels
from suresave.formats.names import read_name
from suresave.mirror import following, scanning
from suresave.mirror.record import Record
from suresave.mirror.reports import Reports
from suresave.mirror.watching import Ready


class Queue(NamedTuple):
    newest: list[Ready]  # of each series
    lasting: list[Ready]  # what retention is known to keep, and the best
    unrotated: list[Ready]  # of a series from which it has deleted nothing yet
    others: list[Ready]


class Backlog:
    def __init__(self, reports: Reports) -> None:
        self.is_spare_work = False  # what was taken last will be rotated away
        self._reports = reports
        self._saved: dict[str, list[tuple[int, float]]] = defaultdict(list)  # unsent, by series
        self._tried: dict[str, float] = {}
        self._was_newest = False

    def queue(
        self, ready: list[Ready], unsent: list[Ready], record: Record, rotating: set[str]
    ) -> Queue:
        """Each part has the most urgent first."""
        by_series = defaultdict(list)
        for each in ready:
            by_series[each.local.series].append(each)
        # A new metric rewrites an old checkpoint, and names may go round: so by time and by step.
        heads = {max(series, key=_time) for series in by_series.values()}
        heads |= {max(series, key=_step) for series in by_series.values()}
        for each in unsent:
            if each.described is None and labels.is_named_so(posixpath.basename(each.local.name)):
                each.described = scanning.describe(self._reports.folder, each.local)
        entries = {entry.name: entry for entry in record.checkpoints}
        entries |= {each.local.name: each.described for each in unsent if each.described}
        best = following.best_of(list(entries.values()), with_milestones=True)
        named = following.named_best(record.checkpoints) | set(self.held_best(ready))
        queue = Queue([], [], [], [])
        for each in sorted(unsent, key=_time, reverse=True):
            name = each.local.name
            if each in heads:
                queue.newest.append(each)
            elif each.is_kept or name in best or posixpath.basename(name) in named:
                queue.lasting.append(each)
            elif each.local.series not in rotating:
                queue.unrotated.append(each)
            else:
                queue.others.append(each)
        queue.newest.sort(key=lambda each: self._tried.get(each.local.series, 0))
        return queue

    def held_best(self, ready: list[Ready]) -> list[str]:
        """The base names of those that `--keep` holds back as the trainer's best."""
        marks = set(self._reports.news.best)
        return [
            posixpath.basename(local.name)
            for local in (each.local for each in ready)
            if marks and marks & {local.name, *local.files, *read_name(local.name).step}
        ]

    def take(self, queue: Queue, *, takes_turns: bool) -> list[Ready]:
        """With turns, a link that is always busy still comes to those that are kept for good."""
        kept = [*queue.lasting, *queue.unrotated]
        first = kept if takes_turns and self._was_newest else []
        taken = next(iter([*first, *queue.newest, *kept, *queue.others]), None)
        self._was_newest, self.is_spare_work = taken in queue.newest, taken in queue.others
        batch = [] if taken is None else [taken]
        if taken in queue.newest and not scanning.marks_its_end(batch[0].local):
            batch = [each for each in queue.newest if not scanning.marks_its_end(each.local)]
        self._tried |= {each.local.series: time.monotonic() for each in batch}
        return batch

    def note_saved(self, ready: Ready) -> None:
        self._saved[ready.local.series].append((ready.local.mtime_ns, ready.time))

    def note_mirrored(self, ready: Ready) -> None:
        saves = self._saved[ready.local.series]
        saves[:] = [save for save in saves if save[0] > ready.local.mtime_ns]

    def lag(self, unsent: list[Ready], waiting: set[str]) -> dict[str, Any]:
        """For an event. `waiting` are the series of which a save is under way."""
        for series in self._saved.keys() - waiting - {each.local.series for each in unsent}:
            del self._saved[series]
        saves = [each for each in self._saved.values() if each]
        lag: dict[str, Any] = {"behind": max(map(len, saves), default=0)}
        lag["nbytes"] = sum(each.local.nbytes for each in unsent)
        return lag | ({"since": min(each[0][1] for each in saves)} if saves else {})


def _time(ready: Ready) -> int:
    return ready.local.mtime_ns


def _step(ready: Ready) -> tuple[tuple[float, ...], int]:
    return read_name(posixpath.basename(ready.local.name)).step, ready.local.mtime_ns
