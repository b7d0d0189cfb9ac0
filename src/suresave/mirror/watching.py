"""Decides when the files of a checkpoint are all there, and all of one save.

A trainer may write `G_200.pth` and then `D_200.pth`, or overwrite `model.pt` and then
`optimizer.pt`. Each is whole by itself, so only what its earlier saves did can tell.
"""

import math
import os
import posixpath
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from suresave.errors import CheckpointError
from suresave.formats.names import read_name
from suresave.mirror import scanning
from suresave.mirror.record import Entry
from suresave.mirror.reports import Reports
from suresave.mirror.scanning import Listing, Local, Stamp
from suresave.storage import temporary_files
from suresave.storage.reading import open_reader

# "cut" is any end, or a failed save, that may have come between two files.
Phase = Literal["running", "cut", "finished"]

_GAP_SECONDS = 2  # by when the next file of a save has been begun
_PATIENCE_SECONDS = 30  # the same, where earlier saves had another file
_SMALL_FILES_SECONDS = 10  # for which those still count as the checkpoint's
_SAME_SAVE_NS = 60 * 10**9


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
    parts: frozenset[str] = frozenset()  # what a save writes
    last_part: str = ""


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
        self._known = {entry.name for entry in mirrored}
        self._was: dict[str, Local] = {}  # when each was last ready
        self._waiting: dict[str, _Waiting] = {}
        self._habits: dict[str, _Habit] = {}
        self._small = SmallFiles(0, {}, {})
        self._changed_at = -math.inf
        self._failures = reports.news.failures
        for entry in sorted(mirrored, key=lambda entry: entry.order):
            stamps = {file.name: Stamp(file.nbytes, file.mtime_ns) for file in entry.files}
            late = [n for n, s in stamps.items() if entry.mtime_ns - s.mtime_ns < _SAME_SAVE_NS]
            self._learn(Local(entry.name, stamps, False, entry.is_fixed_group), late)

    @property
    def is_expecting(self) -> bool:
        is_recent = time.monotonic() - self._changed_at < _SMALL_FILES_SECONDS
        return is_recent or any(not each.is_cut for each in list(self._waiting.values()))

    def incomplete(self) -> list[Local]:
        return [each.local for each in self._waiting.values()]

    def look(self, phase: Phase = "running") -> list[Ready]:
        """Returns those that have become ready."""
        news, folder = self._reports.news, self._reports.folder
        if news.failures != self._failures:
            self._failures, phase = news.failures, "cut"
        saving = self._reports.saving()
        self.listing = scanning.scan(folder, self._known | news.with_weights)
        saving += self._reports.saving()
        small = self._read_small_files()
        found = {each.name: each for each in self.listing.checkpoints}
        self._forget_what_is_gone(found)
        changed = [c for c in found.values() if c.name not in self.ready]
        if any(c.name not in self._waiting or self._waiting[c.name].local != c for c in changed):
            self._changed_at = time.monotonic()
        new = []
        for at, local in enumerate(changed):
            series = local.series
            successor = next((each for each in changed[at + 1 :] if each.series == series), None)
            if self._is_ready(local, successor, saving, phase):
                del self._waiting[local.name]
                self.ready[local.name], self._was[local.name] = Ready(local, small), local
                new.append(self.ready[local.name])
        newest = self.ready.get(next(reversed(found), ""))
        is_recent = time.monotonic() - self._changed_at < _SMALL_FILES_SECONDS
        if newest is not None and (is_recent or phase == "finished"):
            newest.small_files = small
        return new

    def _forget_what_is_gone(self, found: Mapping[str, Local]) -> None:
        self._waiting = {name: each for name, each in self._waiting.items() if name in found}
        self.ready = {name: r for name, r in self.ready.items() if found.get(name) == r.local}
        for gone in [self._was.pop(name) for name in self._was.keys() - found.keys()]:
            for other in self.ready.values():
                is_earlier = other.local.mtime_ns < gone.mtime_ns
                other.is_kept |= is_earlier and other.local.series == gone.series

    def _is_ready(
        self, local: Local, successor: Local | None, saving: list[str], phase: Phase
    ) -> bool:
        waiting = self._waiting.setdefault(local.name, _Waiting(local, time.monotonic(), {}))
        if waiting.local != local:
            waiting.local, waiting.since, waiting.is_cut = local, time.monotonic(), False
        if waiting.is_cut:
            return False
        habit = self._habits.get(local.series) or self._habit_around(local)
        fresh = {n: s for n, s in local.files.items() if habit.before.get(n) != s[:2]}
        try:
            is_whole = scanning.looks_whole(self._reports.folder, local)
        except OSError:
            is_whole = False
        was = self._was.get(local.name)
        if was is not None and local.files.items() < was.files.items():  # it may be on its way out
            return is_whole and time.monotonic() - waiting.since > _PATIENCE_SECONDS
        if is_whole and self._is_over(waiting, habit, fresh, successor, saving, phase):
            self._learn(local, list(fresh))
            return True
        if phase != "running":
            waiting.is_cut, waiting.seen = True, {}
            habit.before |= {name: stamp[:2] for name, stamp in fresh.items()}
        return False

    def _is_over(
        self,
        waiting: _Waiting,
        habit: _Habit,
        fresh: dict[str, Stamp],
        successor: Local | None,
        saving: list[str],
        phase: Phase,
    ) -> bool:
        local, parts = waiting.local, frozenset(map(_part, fresh))
        is_rewritten = len(local.files) > 1 and not habit.before.keys().isdisjoint(local.files)
        if not fresh or phase == "finished" or (scanning.marks_its_end(local) and not is_rewritten):
            return True
        if successor is not None:
            return parts >= frozenset(map(_part, successor.files)) or parts >= habit.parts != set()
        quiet = time.monotonic() - waiting.since
        # A trainer that comes to the same file again has been through all of them.
        is_round = any(waiting.seen.setdefault(name, s) != s for name, s in fresh.items())
        is_round |= not habit.parts and any(_part(path) in parts for path in saving if path)
        if not (is_round or parts >= habit.parts != set()):
            if not habit.parts:
                return not saving and (phase == "cut" or quiet > _GAP_SECONDS)
            return not saving and phase != "cut" and quiet > _PATIENCE_SECONDS
        if not (is_rewritten or is_round) or _last_part(fresh) == habit.last_part:
            return True
        if phase == "cut":
            return len(fresh) == 1
        # Files of two saves lie further apart than the rest after a whole one lasts.
        times = [stamp.mtime_ns / 1e9 for stamp in fresh.values()]
        return quiet >= max(times) - min(times) or (not saving and quiet > _GAP_SECONDS)

    def _habit_around(self, local: Local) -> _Habit:
        """`D_200.pth` alone is named unlike the series to which it belongs."""
        parts, home = frozenset(map(_part, local.files)), posixpath.dirname(local.series)
        for series, habit in self._habits.items():
            if parts < habit.parts and posixpath.dirname(series) == home:
                return _Habit({}, habit.parts)
        return _Habit()

    def _learn(self, local: Local, written: list[str]) -> None:
        habit = self._habits.setdefault(local.series, _Habit())
        if written:
            habit.before = {name: stamp[:2] for name, stamp in local.files.items()}
            habit.parts = frozenset(map(_part, written))
            habit.last_part = _last_part({name: local.files[name] for name in written})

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


def _part(path: str) -> str:
    """What a file is to its checkpoint, whatever the step."""
    return read_name(os.path.basename(path)).series


def _last_part(files: Mapping[str, Stamp]) -> str:
    return _part(max(files, key=lambda name: files[name].mtime_ns))
