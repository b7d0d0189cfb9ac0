"""Keeps a mirror up with its folder: one thread calls `look`, and another `work`."""

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from suresave import events, phrasing
from suresave.mirror import following, scanning
from suresave.mirror.backlog import Backlog, Queue
from suresave.mirror.record import Entry, Record
from suresave.mirror.remote import Remote, Superseded
from suresave.mirror.reports import Reports
from suresave.mirror.scanning import Local
from suresave.mirror.sources import Sources
from suresave.mirror.uploading import Uploader, with_checkpoint
from suresave.mirror.watching import Phase, Ready, SmallFiles, Watcher
from suresave.storage import volumes

_SMALL_CHANGE_SECONDS = 2  # between commits that bring no checkpoint
_POLL_SECONDS = 0.05
_REST_SECONDS, _BUSY_REST_SECONDS = 120, 2  # at most, for the other series of a save
_OVERDUE_SECONDS = 120
_SPARE_SAVES = 2  # for which the disk must have room while a deleted checkpoint is held


class Sync:
    def __init__(
        self,
        remote: Remote,
        reports: Reports,
        about: dict[str, str],
        remark: Callable[[str, str], None],
    ) -> None:
        self.is_ending = self.is_hurried = False
        self.changes = 0  # counts what `work` should look at
        self.sources: Sources | None = None  # of the upload that is under way
        self._remote = remote
        self._reports = reports
        self._about = about
        self._lock = threading.RLock()
        self._uploader = Uploader(remote, remark)
        self._backlog = Backlog(reports)
        self._follower = following.Follower(reports.news)
        self._remark = remark
        self._current: list[Ready] = []
        self._held_back_at = math.inf
        self._small = SmallFiles(0, {}, {})
        self._committed_at = 0.0
        self._behind = -1
        reports.catch_up()
        self.watcher = Watcher(reports, remote.record.checkpoints)
        self.watcher.look("cut")  # as it is not known how the last run ended
        self._follower.note(self.watcher.listing.checkpoints)
        self._found_at_first = self.watcher.incomplete()
        for each in self.queue().newest:
            self._backlog.note_saved(each)
        self._tell_lag()

    def look(self, phase: Phase = "running") -> None:
        with self._lock:
            before, has_news = self.watcher.listing, self._reports.catch_up()
            new = self.watcher.look(phase)
            if new or has_news or self.watcher.listing != before or phase != "running":
                for each in self._unsent(new):
                    self._backlog.note_saved(each)
                self._follower.note(self.watcher.listing.checkpoints)
                self._tell_lag()
                self.changes += 1
            self._warn_of_omissions()
            if self.sources is not None and self._should_give_way(self.sources, bool(new)):
                self.sources.close()

    def queue(self) -> Queue:
        with self._lock:
            ready = list(self.watcher.ready.values())
            queue = self._backlog.queue(
                ready, self._unsent(ready), self._remote.record, self._follower.rotating
            )
        return queue._replace(unrotated=[], others=[]) if self.is_hurried else queue

    def incomplete(self, for_seconds: float = 0) -> list[str]:
        """Those that this run has begun to save, and that no later one has made good."""
        with self._lock:
            waiting = [
                e for e in self.watcher.incomplete(for_seconds) if e not in self._found_at_first
            ]
            files = {file.name: file for file in self._remote.record.files()} if waiting else {}
            ready = [each.local for each in self.watcher.ready.values()]
            return [
                local.name
                for local in waiting
                if not self._uploader.holds(local, files)
                if not any(e.series == local.series and e.mtime_ns > local.mtime_ns for e in ready)
            ]

    def summary(self) -> str:
        entries = self._remote.record.checkpoints
        size = phrasing.size(sum(entry.nbytes for entry in entries))
        return (
            f"{phrasing.count(len(entries), 'checkpoint')} ({size})" if entries else "no checkpoint"
        )

    def work(self) -> float | None:
        """Returns 0 after one change, the seconds until one is due, or None if none is."""
        with self._lock:
            queue = self.queue()
            if self._must_wait(queue.newest):
                return _POLL_SECONDS
            batch = self._backlog.take(queue, takes_turns=not self.is_ending)
        if batch:
            self._upload(batch)
            return 0
        record = self._remote.record
        if record.unsettled or self._wanted(record.checkpoints, []) != record:
            early = self._committed_at + _SMALL_CHANGE_SECONDS - time.monotonic()
            if early > 0 and not self.is_ending:
                return early
            self._uploader.begin()
            self._commit(self._remote.record.checkpoints, [])
            return 0
        if self.is_ending:
            self._remote.tidy()
        return None

    def _must_wait(self, newest: list[Ready]) -> bool:
        """One save may go to several folders, such as one a rank. They go up as one."""
        loose = [each for each in newest if not scanning.marks_its_end(each.local)]
        self._held_back_at = min(self._held_back_at, time.monotonic())
        most = _BUSY_REST_SECONDS if self._behind > 1 else _REST_SECONDS
        is_waiting = bool(loose) and not (self.is_ending or self.watcher.is_at_rest)
        if not (is_waiting and time.monotonic() - self._held_back_at < most):
            self._held_back_at = math.inf
        return self._held_back_at < math.inf

    def _upload(self, batch: list[Ready]) -> None:
        began, folder, news = time.monotonic(), self._reports.folder, self._reports.news
        stamps = {name: stamp for each in batch for name, stamp in each.local.files.items()}
        sources = Sources(self._reports, Local(batch[0].local.name, stamps))
        self._current, self.sources = batch, sources
        try:
            sources.hold()
            described = [each.described or scanning.describe(folder, each.local) for each in batch]
            if not (batch[0].described or sources.is_in_place()):  # it may have read a later save
                if not all(os.path.exists(scanning.path_of(folder, e.name)) for e in described):
                    raise Superseded
                described = [replace(entry, step=0) for entry in described]
            self._uploader.begin()
            files = self._uploader.send(sources)
        finally:
            self.sources = None
            sources.close()
        with self._lock:
            entries = self._remote.record.checkpoints
            best = self._backlog.held_best(list(self.watcher.ready.values()))
            for entry, local in zip(described, (each.local for each in batch), strict=True):
                entry = replace(
                    entry,
                    files=[file for file in files if file.name in local.files],
                    best=[*entry.best, *best],
                    is_counted=entry.is_counted
                    or not news.counted.isdisjoint([entry.name, *local.files]),
                )
                entries = with_checkpoint(entries, entry, local, news)
        self._commit(entries, batch)
        for entry in described:
            path = scanning.path_of(folder, entry.name)
            details: dict[str, Any] = {"path": path, "nbytes": entry.nbytes}
            details |= {"step": entry.step or None, "seconds": time.monotonic() - began}
            words = f"Mirrored {phrasing.printable(path)} to {self._about['mirror']}."
            is_first = events.is_first(f"mirrored {self._about}")
            events.info("mirrored", words if is_first else "", **details, **self._about)
        with self._lock:
            for ready in batch:
                self._backlog.note_mirrored(ready)
            self._tell_lag()

    def _commit(self, entries: list[Entry], batch: list[Ready]) -> None:
        with self._lock:
            wanted, small = self._wanted(entries, batch), self._small
        stamps = {name: stamp for each in batch for name, stamp in each.local.files.items()}
        self._uploader.commit(wanted, small, stamps)
        self._committed_at = time.monotonic()

    def _wanted(self, entries: list[Entry], batch: list[Ready]) -> Record:
        with self._lock:
            ready, here = list(self.watcher.ready.values()), self.watcher.listing.checkpoints
            mirrored = [*(set(ready) - set(self._unsent(ready))), *batch]
            snapshots = [self._small, *(each.small_files for each in mirrored)]
            self._small = max(snapshots, key=lambda each: each.time)
            kept = {each.local.name for each in ready if each.is_kept}
            record = replace(
                self._remote.record,
                checkpoints=[replace(e, is_kept=True) if e.name in kept else e for e in entries],
                small_files=self._uploader.small_files(self._small, entries, here),
            )
            return self._follower.after_retention(record)

    def _warn_of_omissions(self) -> None:
        """Now, as a machine that is lost never comes to the run's end."""
        for name in self.incomplete(_OVERDUE_SECONDS)[:1]:
            self._remark(
                f"{name} is not mirrored, as not all of its save seems to be there.", "cut"
            )
        for name in sorted(self.watcher.listing.left_out.keys() & self._reports.news.large)[:1]:
            self._remark(f"{name} is not mirrored, as it does not seem to be a checkpoint.", "data")

    def _unsent(self, ready: list[Ready]) -> list[Ready]:
        files = {file.name: file for file in self._remote.record.files()}
        return [each for each in ready if not self._uploader.holds(each.local, files)]

    def _should_give_way(self, sources: Sources, has_new: bool) -> bool:
        room = _SPARE_SAVES * sources.local.nbytes
        if sources.deleted_bytes() and volumes.shows_less_than(self._reports.folder, room):
            return True
        if not (has_new or self.is_ending) or 2 * sources.sent_bytes > sources.local.nbytes:
            return False
        # Else a link that is slower than the saves would never finish one.
        queue = self.queue()
        is_outrun = self.is_ending and self._current[0] not in queue.newest
        return bool(queue.newest) and (is_outrun or self._backlog.is_spare_work)

    def _tell_lag(self) -> None:
        waiting = {local.series for local in self.watcher.incomplete()}
        lag = self._backlog.lag(self._unsent(list(self.watcher.ready.values())), waiting)
        if lag["behind"] != self._behind:
            self._behind = lag["behind"]
            events.record("mirror-lag", **lag, **self._about)
