"""Keeps a mirror up with its folder: one thread calls `look`, and another `work`."""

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
from suresave.mirror.remote import Remote
from suresave.mirror.reports import Reports
from suresave.mirror.sources import Sources, Superseded
from suresave.mirror.uploading import Uploader
from suresave.mirror.watching import Phase, Ready, SmallFiles, Watcher
from suresave.storage import volumes

_SMALL_CHANGE_SECONDS = 2  # between commits that bring no checkpoint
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
        self._current: Ready | None = None
        self._small = SmallFiles(0, {}, {})
        self._committed_at = 0.0
        self._behind = -1
        reports.catch_up()
        self.watcher = Watcher(reports, remote.record.checkpoints)
        self.watcher.look("cut")  # as it is not known how the last run ended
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
                self._tell_lag()
                self.changes += 1
            if self.sources is not None and self._should_give_way(self.sources, bool(new)):
                self.sources.close()

    def queue(self) -> Queue:
        with self._lock:
            ready = list(self.watcher.ready.values())
            queue = self._backlog.queue(ready, self._unsent(ready), self._remote.record)
        return queue._replace(unrotated=[], others=[]) if self.is_hurried else queue

    def incomplete(self) -> list[str]:
        with self._lock:
            files = {file.name: file for file in self._remote.record.files()}
            return [e.name for e in self.watcher.incomplete() if not self._uploader.holds(e, files)]

    def work(self) -> float | None:
        """Makes one change. Returns in how many seconds there may be more, if ever."""
        with self._lock:
            ready = self._backlog.take(self.queue(), takes_turns=not self.is_ending)
        if ready is not None:
            self._upload(ready)
            return 0
        record = self._remote.record
        if record.unsettled or self._wanted(record.checkpoints) != record:
            early = self._committed_at + _SMALL_CHANGE_SECONDS - time.monotonic()
            if early > 0 and not self.is_ending:
                return early
            self._uploader.begin()
            self._commit(self._remote.record.checkpoints, None)
            return 0
        if self.is_ending:
            self._remote.tidy()
        return None

    def _upload(self, ready: Ready) -> None:
        began, local, folder = time.monotonic(), ready.local, self._reports.folder
        sources = Sources(folder, local)
        self._current, self.sources = ready, sources
        try:
            sources.hold()
            entry = ready.described or scanning.describe(folder, local)
            if not (ready.described or sources.is_in_place()):  # it may have read a later save
                if not os.path.exists(scanning.path_of(folder, local.name)):
                    raise Superseded
                entry = replace(entry, step=0)
            self._uploader.begin()
            files = self._uploader.send(sources)
        finally:
            self.sources = None
            sources.close()
        with self._lock:
            best = [*entry.best, *self._backlog.held_best(list(self.watcher.ready.values()))]
            entry = replace(entry, files=files, best=best)
            entries = self._uploader.with_checkpoint(entry, local, self._reports.news)
        self._commit(entries, ready)
        path = scanning.path_of(folder, local.name)
        details: dict[str, Any] = {"path": path, "nbytes": local.nbytes, "step": entry.step or None}
        details |= {"seconds": time.monotonic() - began}
        words = f"Mirrored {phrasing.printable(path)} to {self._remote.store.shown}."
        is_first = events.is_first(f"mirrored {self._about}")
        events.info("mirrored", words if is_first else "", **details, **self._about)
        with self._lock:
            self._backlog.note_mirrored(ready)
            self._tell_lag()

    def _commit(self, entries: list[Entry], ready: Ready | None) -> None:
        with self._lock:
            wanted, small = self._wanted(entries, ready), self._small
        self._uploader.commit(wanted, small, ready.local if ready else None)
        self._committed_at = time.monotonic()

    def _wanted(self, entries: list[Entry], new: Ready | None = None) -> Record:
        with self._lock:
            ready, here = list(self.watcher.ready.values()), self.watcher.listing.checkpoints
            mirrored = [*(set(ready) - set(self._unsent(ready))), *filter(None, [new])]
            snapshots = [self._small, *(each.small_files for each in mirrored)]
            self._small = max(snapshots, key=lambda each: each.time)
            kept = {each.local.name for each in ready if each.is_kept}
            record = replace(
                self._remote.record,
                checkpoints=[replace(e, is_kept=True) if e.name in kept else e for e in entries],
                small_files=self._uploader.small_files(self._small, entries, here),
            )
            return following.after_retention(record, here, self._reports.news)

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
        is_outrun = self.is_ending and self._current not in queue.newest
        return bool(queue.newest) and (is_outrun or self._backlog.is_spare_work)

    def _tell_lag(self) -> None:
        waiting = {local.series for local in self.watcher.incomplete()}
        lag = self._backlog.lag(self._unsent(list(self.watcher.ready.values())), waiting)
        if lag["behind"] != self._behind:
            self._behind = lag["behind"]
            events.record("mirror-lag", **lag, **self._about)
