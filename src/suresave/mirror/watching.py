"""Decides when the files of a checkpoint are all there, and all of one save.

A trainer may write `G_200.pth` and then `D_200.pth`, or overwrite `model.pt` and then
`optimizer.pt`. Each is whole by itself, so only what its earlier saves did can tell.
"""

import math
import os
import posixpath
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from suresave.errors import CheckpointError
from suresave.formats import recognition
from suresave.formats.names import read_name
from suresave.mirror import scanning
from suresave.mirror.record import Entry, series_of
from suresave.mirror.reports import Reports
from suresave.mirror.scanning import Listing, Local, Stamp
from suresave.storage import temporary_files
from suresave.storage.reading import open_reader

# "cut" is any end, or a failed save, that may have come between two files.
Phase = Literal["running", "cut", "finished"]

_GAP_SECONDS = 2  # by when the next file of a save has been begun
_REST_SECONDS = 0.2  # the same, for the files of another series
_DELETION_SECONDS = 30  # by when one that is being deleted has gone
_SMALL_FILES_SECONDS = 10  # for which those still count as the checkpoint's
_SAME_SAVE_NS = 60 * 10**9
_Part = tuple[str, int]  # what a file is to its checkpoint, whatever the step


class SmallFiles(NamedTuple):
    time: float
    contents: dict[str, tuple[Stamp, bytes]]
    links: dict[str, str]


@dataclass(eq=False)
class Ready:
    local: Local
    small_files: SmallFiles  # as they were while it was the newest
    time: float = field(default_factory=time.time)
    is_kept: bool = False  # it has outlived a later one
    described: Entry | None = None


@dataclass
class _Habit:
    """How a series is saved."""

    before: dict[str, tuple[int, int]] = field(default_factory=dict)  # by file: size and time
    parts: frozenset[_Part] = frozenset()  # what a save writes
    optional: frozenset[_Part] = frozenset()  # what only some do
    last_name: str = ""  # of the file that it writes last

    def is_met_by(self, parts: frozenset[_Part]) -> bool:
        return bool(self.parts) and parts >= self.parts - self.optional


@dataclass
class _Waiting:
    local: Local
    since: float
    seen: dict[str, Stamp]  # each new file as it was first seen whole
    is_cut: bool = False


class Watcher:
    def __init__(self, reports: Reports, mirrored: list[Entry]) -> None:
        self.ready: dict[str, Ready] = {}  # those that are there now
        self.listing = Listing()
        self._reports = reports
        self._known = {name for entry in mirrored for name in known_names(entry)}
        self._was: dict[str, Local] = {}  # when each was last ready
        self._waiting: dict[str, _Waiting] = {}
        self._habits: dict[str, _Habit] = {}
        self._of_cut_saves: set[tuple[str, Stamp]] = set()
        self._ignored: set[tuple[str, Stamp]] = set()  # broken, and no part of a series
        self._saving: list[str] = []
        self._small = SmallFiles(0, {}, {})
        self._changed_at = -math.inf
        self._failures = reports.news.failures
        for entry in sorted(mirrored, key=lambda entry: entry.order):
            stamps = {file.name: Stamp(file.nbytes, file.mtime_ns) for file in entry.files}
            is_folder = entry.name not in stamps
            local = Local(entry.name, stamps, is_folder, entry.is_fixed_group)
            late = [n for n in stamps if entry.mtime_ns - stamps[n].mtime_ns < _SAME_SAVE_NS]
            self._learn(local, {name: stamps[name] for name in late})

    @property
    def is_expecting(self) -> bool:
        is_recent = time.monotonic() - self._changed_at < _SMALL_FILES_SECONDS
        return is_recent or any(not each.is_cut for each in list(self._waiting.values()))

    @property
    def is_at_rest(self) -> bool:
        """Whether no save seems to be going on, of any series."""
        now = time.monotonic()
        begun = (w for w in self._waiting.values() if now - w.since < 2 * _GAP_SECONDS)
        is_quiet = now - self._changed_at >= _REST_SECONDS
        return is_quiet and not self._saving and all(each.is_cut for each in begun)

    def incomplete(self, for_seconds: float = 0) -> list[Local]:
        waiting = self._waiting.values()
        return [each.local for each in waiting if time.monotonic() - each.since >= for_seconds]

    def look(self, phase: Phase = "running") -> list[Ready]:
        """Returns those that have become ready."""
        news, folder = self._reports.news, self._reports.folder
        if news.failures != self._failures:
            self._failures, phase = news.failures, "cut"
        self._saving = self._reports.saving()
        self.listing = scanning.scan(folder, self._known | news.checkpoints, self._ignored)
        self._saving += self._reports.saving()
        small = self._read_small_files()
        found = {each.name: each for each in self.listing.checkpoints}
        self._forget_what_is_gone(found)
        changed = [c for c in found.values() if c.name not in self.ready]
        if any(c.name not in self._waiting or self._waiting[c.name].local != c for c in changed):
            self._changed_at = time.monotonic()
        new, ignored_before = [], len(self._ignored)
        for at, local in enumerate(changed):
            later = (each for each in changed[at + 1 :] if _follows(each, local))
            if self._is_ready(local, next(later, None), phase):
                del self._waiting[local.name]
                self.ready[local.name], self._was[local.name] = Ready(local, small), local
                new.append(self.ready[local.name])
        newest = self.ready.get(next(reversed(found), ""))
        is_recent = time.monotonic() - self._changed_at < _SMALL_FILES_SECONDS
        if newest is not None and (is_recent or phase == "finished"):
            newest.small_files = small
        return new + self.look(phase) if len(self._ignored) > ignored_before else new

    def _forget_what_is_gone(self, found: Mapping[str, Local]) -> None:
        self._waiting = {name: each for name, each in self._waiting.items() if name in found}
        self.ready = {name: r for name, r in self.ready.items() if found.get(name) == r.local}
        for gone in [self._was.pop(name) for name in self._was.keys() - found.keys()]:
            for other in self.ready.values():
                is_earlier = other.local.mtime_ns < gone.mtime_ns
                other.is_kept |= is_earlier and other.local.series == gone.series

    def _is_ready(self, local: Local, successor: Local | None, phase: Phase) -> bool:
        waiting = self._waiting.setdefault(local.name, _Waiting(local, time.monotonic(), {}))
        if waiting.local != local:
            waiting.local, waiting.since, waiting.is_cut = local, time.monotonic(), False
        if waiting.is_cut:
            return False
        habit, folder = self._habit_of(local), self._reports.folder
        fresh = {n: stamp for n, stamp in local.files.items() if habit.before.get(n) != stamp[:2]}
        try:
            is_whole = scanning.looks_whole(folder, local)
        except OSError:
            is_whole = False
        was = self._was.get(local.name)
        if was is not None and local.files.items() < was.files.items():  # it may be on its way out
            is_settled = time.monotonic() - waiting.since > _DELETION_SECONDS
            return is_whole and (is_settled or phase == "finished")
        if not fresh:
            return is_whole and self._of_cut_saves.isdisjoint(local.files.items())
        if is_whole and self._is_over(waiting, habit, fresh, successor, phase):
            self._learn(local, fresh)
            return True
        is_idle = not self._saving and time.monotonic() - waiting.since > _GAP_SECONDS
        if local.is_fixed_group and not is_whole and (is_idle or phase != "running"):
            cut = [(name, local.files[name]) for name in scanning.cut_files(folder, local)]
            # What an earlier crash has left must not hold up the files beside it.
            if strays := [
                (name, stamp)
                for name, stamp in cut
                if stamp.mtime_ns < local.mtime_ns and not habit.parts & _parts(local, [name])
            ]:
                self._ignored.update(strays)
                return False
        if phase == "running":
            return False
        waiting.is_cut, waiting.seen = True, {}
        habit.before |= {name: stamp[:2] for name, stamp in fresh.items()}
        self._of_cut_saves.update(fresh.items())
        return False

    def _is_over(
        self,
        waiting: _Waiting,
        habit: _Habit,
        fresh: dict[str, Stamp],
        successor: Local | None,
        phase: Phase,
    ) -> bool:
        local, parts = waiting.local, _parts(waiting.local, fresh)
        is_rewritten = len(local.files) > 1 and not habit.before.keys().isdisjoint(fresh)
        if phase == "finished" or (scanning.marks_its_end(local) and not is_rewritten):
            return True
        if any(_is_still_to_come(name, local) for name in self._saving):
            return False
        if successor is not None:
            is_like_it = parts >= _parts(successor, successor.files) or habit.is_met_by(parts)
            return is_like_it or phase == "running"
        quiet = time.monotonic() - waiting.since
        is_idle = not self._saving and quiet > _GAP_SECONDS
        # A trainer that comes to the same file again has been through all of them.
        is_round = any(waiting.seen.setdefault(name, s) != s for name, s in fresh.items())
        if not habit.parts or _adds_to(habit, local, fresh):
            is_round |= any(_parts(local, [name]) <= parts for name in self._saving if name)
            if not is_round:
                return is_idle or (phase == "cut" and not self._saving)
        elif not (is_round or habit.is_met_by(parts)):
            return False
        if len(fresh) == 1 or not (is_rewritten or is_round):
            return True
        if parts == habit.parts and _last_of(fresh) == habit.last_name:
            return True
        # The files of one save lie closer together than two saves do.
        times = [stamp.mtime_ns / 1e9 for stamp in fresh.values()]
        before = max((mtime_ns / 1e9 for _, mtime_ns in habit.before.values()), default=math.inf)
        spread = max(times) - min(times)
        return 4 * spread < min(times) - before or (phase != "cut" and (quiet >= spread or is_idle))

    def _habit_of(self, local: Local) -> _Habit:
        """`D_200.pth` alone is named unlike the series to which it belongs."""
        series = local.series
        if not (local.is_folder or local.is_fixed_group or scanning.marks_its_end(local)):
            parts, home = _parts(local, local.files), posixpath.dirname(series)
            for other, habit in self._habits.items():
                if posixpath.dirname(other) == home and parts & (habit.parts | habit.optional):
                    return habit
        return self._habits.setdefault(series, _Habit())

    def _learn(self, local: Local, fresh: dict[str, Stamp]) -> None:
        habit, parts = self._habit_of(local), _parts(local, fresh)
        if fresh:
            if _adds_to(habit, local, fresh):
                habit.parts |= parts
            else:
                habit.parts, habit.optional = parts, habit.optional | (habit.parts - parts)
            habit.before = {name: stamp[:2] for name, stamp in local.files.items()}
            habit.last_name = _last_of(fresh)

    def _read_small_files(self) -> SmallFiles:
        contents, folder = {}, self._reports.folder
        for name, stamp in self.listing.small_files.items():
            path, known = scanning.path_of(folder, name), self._small.contents.get(name)
            if known is None or known[0] != stamp:
                with suppress(OSError, CheckpointError), open_reader(path, direct=False) as reader:
                    data = reader.read(0, scanning.SMALL_BYTES)
                    # It is being written in place, or names a folder that is not finished.
                    is_passing = not data or data.startswith(temporary_files.PREFIX.encode())
                    if not is_passing and Stamp.of(os.stat(path)) == stamp:
                        known = stamp, data
            if known is not None:
                contents[name] = known
        self._small = SmallFiles(time.monotonic(), contents, self.listing.links)
        return self._small


def known_names(entry: Entry) -> list[str]:
    """Those of its files that count as a checkpoint's wherever they are found again."""
    others = (file.name for file in entry.files if recognition.is_named_as_checkpoint(file.name))
    return [entry.name, *others]


def _parts(local: Local, names: Iterable[str]) -> frozenset[_Part]:
    """Counted, as the files of ranks may differ only by a number."""
    top = f"{local.name if local.is_folder else posixpath.dirname(local.name)}/"
    counts = Counter(series_of(name.removeprefix(top)) for name in names)
    return frozenset((series, n) for series, count in counts.items() for n in range(count))


def _adds_to(habit: _Habit, local: Local, fresh: Mapping[str, Stamp]) -> bool:
    """Whether the save that was taken for whole has only gone on."""
    return habit.last_name in local.files and habit.before.keys().isdisjoint(fresh)


def _follows(later: Local, local: Local) -> bool:
    if later.is_folder or local.is_folder or later.is_fixed_group or local.is_fixed_group:
        return later.series == local.series
    is_beside = posixpath.dirname(later.name) == posixpath.dirname(local.name)
    return is_beside and bool(_parts(later, later.files) & _parts(local, local.files))


def _is_still_to_come(name: str, local: Local) -> bool:
    """Of a file that is being saved."""
    if not name or name in local.files:
        return False
    if local.is_folder:
        return name.startswith(f"{local.name}/")
    (home, base), (own_home, own_base) = map(posixpath.split, (name, local.name))
    step = read_name(base).step
    return home == own_home and bool(step) and step == read_name(own_base).step


def _last_of(files: Mapping[str, Stamp]) -> str:
    return max(files, key=lambda name: files[name].mtime_ns)
