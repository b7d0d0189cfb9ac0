"""A mirror from a run's start to its end, on threads that the trainer never waits for."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from suresave import events, phrasing
from suresave.errors import SUMMARIES, CheckpointError, StorageError, in_context
from suresave.mirror import reports
from suresave.mirror.election import Election
from suresave.mirror.record import Entry
from suresave.mirror.remote import Remote, Superseded, Taken
from suresave.mirror.restoring import Restorer
from suresave.mirror.syncing import Sync
from suresave.mirror.watching import Phase
from suresave.storage import fault_messages, folders, stores, targets, temporary_files, volumes
from suresave.storage.stores.folder_store import FolderStore
from suresave.storage.threads import Condition

# Waits for that many seconds at most. False if the caller is not to wait any longer.
Pause = Callable[[float], bool]

_REACH_SECONDS = 50
_GIVE_UP_SECONDS = 45  # at the end, for which uploads may fail
_STALL_SECONDS = 900  # at the end, for which one may show no progress
_LONGEST_PAUSE_SECONDS = 30  # between attempts
_PROGRESS_SECONDS = 10
_POLL_SECONDS, _IDLE_LOOK_SECONDS = 0.1, 2
_CUT = "Not all of that save seems to be there."
_LOOKS_SHARE = 0.05  # of the time, in a large folder


class Mirror:
    def __init__(self, folder: str, url: str | os.PathLike[str]) -> None:
        """It asks nothing of the store yet."""
        self._store = store = stores.open_store(url)
        if isinstance(store, FolderStore):  # `status` is asked from other folders
            store.shown = targets.without_long_prefix(store.path)
        self.shown, folder = store.shown, targets.without_long_prefix(os.path.realpath(folder))
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise StorageError("bad-path", f"Cannot mirror {folder}: it is not a folder.")
        if overlap(self.shown, folder):
            words = f"Cannot mirror {folder} to {store.shown}: one lies inside the other."
            raise StorageError("bad-path", f"{words}\nChoose a folder on another disk.")
        self.reports = reports.Reports(folder, reports.state_folder(folder, self.shown))
        self.restored: list[Entry] = []
        self.disk = ""
        self._about = {"mirror": store.shown, "folder": folder}
        self._election = Election(self.reports.state)
        self._changed = Condition()
        self._sync: Sync | None = None
        self._restorer: Restorer | None = None
        self._asked_at = math.inf  # when the store was first asked, until it has answered
        self._ending: Phase | None = None
        self._is_hurried = self._is_closed = self._is_done = False
        self._error: CheckpointError | None = None  # of the latest attempt

    def start(self, pause: Pause) -> bool:
        """Become the mirror's writer, and restore from it. False if `pause` has called it off."""
        opened: Future[None] = Future()

        def run() -> None:
            try:
                self._open()
            except BaseException as error:
                opened.set_exception(error)
            else:
                opened.set_result(None)
                self._keep_uploading()
            finally:
                self._election.resign()
                self._is_done = True
                self._changed.notify_all()

        _start_thread(run)
        progress = _Progress()
        try:
            while not opened.done():
                if time.monotonic() - self._asked_at > _REACH_SECONDS:
                    raise StorageError("storage-lost", "It does not answer.")
                if not pause(_POLL_SECONDS / 10):
                    self.close()
                    return False
                if (restorer := self._restorer) is not None:
                    done, total = restorer.fetched_bytes, restorer.wanted_bytes
                    progress.tell(f"Restoring from {self.shown}", done, total)
                elif self._asked_at == math.inf and not self._election.is_won:
                    progress.tell(f"Waiting for another launcher to restore from {self.shown}")
            opened.result()
        except BaseException as error:
            self.close()
            if isinstance(error, CheckpointError):
                headline = f"Cannot use the mirror {self.shown}, so nothing was started."
                raise in_context(error, headline) from None
            raise
        return True

    def after_attempt(self, phase: Phase) -> None:
        """The trainer has ended."""
        if self._sync is not None:
            self._look(self._sync, phase)
        self.reports.forget_saving()

    def finish(self, phase: Phase, pause: Pause, *, is_hurried: bool) -> CheckpointError | None:
        """Wait for the uploads, in a hurry only for the newest and what is known to be kept.

        Returns what it has said, if one could not be finished.
        """
        if is_hurried:
            self.hurry()
        self.after_attempt(phase)
        if self._sync is not None:
            self._sync.is_ending = True
        self._ending = phase
        self._changed.notify_all()
        try:
            why = self._wait_for_the_end(pause)
        except KeyboardInterrupt:
            self._conclude(CheckpointError("unclassified", "The wait for it was interrupted."))
            raise
        return self._conclude(why)

    def hurry(self) -> None:
        self._is_hurried = True
        if self._sync is not None:
            self._sync.is_hurried = True

    def close(self, *, wait: bool = False) -> None:
        """Its threads end by themselves."""
        self._is_closed = True
        if self._restorer is not None:
            self._restorer.is_called_off = True
        if self._sync is not None and (sources := self._sync.sources) is not None:
            sources.close()
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._is_done or not wait)

    def _open(self) -> None:
        state = self.reports.state
        with fault_messages.naming_the_cause(state, state, verb="write in"):
            folders.create(state)
            with self._election.alone():
                self.disk = self.reports.disk()
                if self._election.stand():
                    self._asked_at = time.monotonic()
                    self.reports.forget_saving(on_all_hosts=True)
                    temporary_files.sweep(state)
                    self._take_over(is_first=True)

    def _take_over(self, *, is_first: bool) -> None:
        remote = Remote(self._store, self.disk)
        remote.take_over(only_from_own_disk=not is_first)
        remote.try_access()
        self._asked_at = math.inf
        if is_first and not remote.heeds_conditions():
            self._remark(
                f"{self.shown} ignores conditional writes, so it cannot keep a second writer out. "
                "Make sure that the old machine is off before you start the run on another."
            )
        if is_first and isinstance(self._store, FolderStore):
            homes = map(volumes.nearest_folder, (self._store.path, self.reports.folder))
            if len({os.stat(home).st_dev for home in homes}) == 1:
                self._remark(
                    f"{self.shown} is on the same disk as {self.reports.folder}, and goes with it. "
                    "If it should be on another drive, that is not mounted."
                )
        broken, foreign = remote.take_stock()
        for name in broken:
            self._remark(f"Passing over {name} in {self.shown}: not all of its files are there.")
        if foreign and not (remote.record.checkpoints or broken):
            self._remark(
                f"{self.shown} holds files that no mirror has written, such as {foreign[0]}. "
                "They are neither restored nor deleted."
            )
        if is_first:
            self._restorer = restorer = Restorer(remote, self.reports, self._about)
            restorer.run(had_checkpoints=bool(broken))
            self.restored, self._restorer = restorer.restored, None
        self._sync = sync = Sync(remote, self.reports, self._about, self._remark)
        _start_thread(lambda: self._keep_looking(sync))

    def _keep_looking(self, sync: Sync) -> None:
        looked_at = rest = 0.0
        while not self._changed.wait_for(lambda: self._is_closed, max(_POLL_SECONDS, rest)):
            began = time.monotonic()
            is_busy = sync.watcher.is_expecting or sync.sources or self.reports.has_news()
            if is_busy or began - looked_at > _IDLE_LOOK_SECONDS:
                cpu_before = time.thread_time()
                self._look(sync, "running")
                looked_at, rest = began, (time.thread_time() - cpu_before) / _LOOKS_SHARE
                rest = min(rest, _LONGEST_PAUSE_SECONDS)

    def _look(self, sync: Sync, phase: Phase) -> None:
        try:
            sync.look(phase)
        except Exception as error:
            self._remark(f"Could not look at {self.reports.folder}: {error!r}.", "look")
        self._changed.notify_all()

    def _keep_uploading(self) -> None:
        failures = 0
        while not self._is_closed:
            seen = self._state()
            try:
                if (more_in := self._work()) is None and seen[0] and self._has_left():
                    return
            except Superseded:
                more_in = _POLL_SECONDS
            except Taken as error:
                self._error = error
                words = f"{error} This one uploads no more: its checkpoints are now only here."
                events.error("mirror-taken", words, host=error.host, **self._about)
                return
            except Exception as error:
                self._note_failure(error)
                failures += 1
                longest = _LONGEST_PAUSE_SECONDS if self._ending is None else 2
                seconds = min(2 ** min(failures - 2, 8), longest)
                self._changed.wait_for(lambda: self._state()[:2] != seen[:2], seconds)  # noqa: B023
                continue
            else:
                if self._error is not None and more_in == 0:
                    events.info("mirror-remark", f"{self.shown} works again.", **self._about)
                if not more_in:  # else it has only put something off
                    failures, self._error = 0, None
            self._changed.wait_for(lambda: self._state() != seen, more_in)  # noqa: B023

    def _state(self) -> tuple[Phase | None, bool, int]:
        return self._ending, self._is_closed, -1 if self._sync is None else self._sync.changes

    def _work(self) -> float | None:
        if self._sync is None:
            with self._election.alone():
                if not self._election.stand():
                    return None if self._ending else 1
            self._take_over(is_first=False)
        assert self._sync is not None
        if self._ending is not None and not self._sync.is_ending:
            self._sync.is_ending, self._sync.is_hurried = True, self._is_hurried
        return self._sync.work()

    def _has_left(self) -> bool:
        """Unless another launcher's trainer has saved meanwhile."""
        if self._sync is None:
            return True
        with self._election.alone():
            self._sync.look(self._ending or "cut")
            if any(self._sync.queue()):
                return False
            self._election.resign()
        return True

    def _note_failure(self, error: Exception) -> None:
        if not isinstance(error, CheckpointError):
            error = CheckpointError("unclassified", f"{SUMMARIES['unclassified']}: {error!r}.")
        if self._error is None and not self._is_closed:
            then = (
                "It is tried again" if self._ending else "Training goes on, and it is tried again"
            )
            words = f"An upload to {self.shown} has failed. {then}.\n{error}"
            events.warning("mirror-outage", words, cause=error.cause, **self._about)
        self._error = error

    def _wait_for_the_end(self, pause: Pause) -> CheckpointError | None:
        progress, seen = _Progress(first_after_seconds=1), None
        moved_at = worked_at = time.monotonic()
        while not self._is_done:
            now, sources = time.monotonic(), self._sync and self._sync.sources
            if sources:
                what = f"Uploading {sources.local.name} to {self.shown}"
                progress.tell(what, sources.sent_bytes, sources.local.nbytes)
                if (sources.local.name, sources.sent_bytes) != seen:
                    seen, moved_at = (sources.local.name, sources.sent_bytes), now
            # A new attempt that is getting on may take as long as it needs.
            worked_at = now if self._error is None else worked_at
            is_getting_on = (
                bool(sources and sources.sent_bytes) and now - moved_at < _GIVE_UP_SECONDS
            )
            is_failing = now - worked_at > _GIVE_UP_SECONDS and not is_getting_on
            if is_failing or now - moved_at > _STALL_SECONDS:
                return self._error or StorageError("storage-lost", "It does not answer.")
            if not pause(_POLL_SECONDS / 10):
                return self._error or CheckpointError("unclassified", "A signal ended the wait.")
        return self._error

    def _conclude(self, why: CheckpointError | None) -> CheckpointError | None:
        self.close()
        if (sync := self._sync) is None and why is None:
            return None  # another launcher uploads
        folder, names = self.reports.folder, [self.reports.folder]
        if sync is not None:
            sync.is_hurried = False
            names, cut = (
                [each.local.name for part in sync.queue() for each in part],
                sync.incomplete(),
            )
            if cut and why is None and self._ending == "finished" and not self._is_hurried:
                why, names, cut = CheckpointError("incomplete-directory", _CUT), cut, []
            for left, reason in (
                (names if why is None else [], "After a stop, older ones are left out."),
                (cut, _CUT),
                (list(sync.watcher.listing.left_out), "Only checkpoints and small files are."),
            ):
                if left:
                    self._remark(f"Not mirrored: {phrasing.listing(left)}. {reason}")
        if sync is not None and (why is None or not names):
            if why is None:
                events.info("mirror-progress", f"{self.shown} holds {sync.summary()}.")
            elif not isinstance(why, Taken):
                self._remark(f"The checkpoints are in {self.shown}, but it is not tidied.\n{why}")
            return None
        assert why is not None
        message = (
            f"NOT mirrored to {self.shown}: {phrasing.printable(phrasing.listing(names))}.\n{why}\n"
            f"Copy {folder} away before this machine goes."
        )
        events.error("not-mirrored", message, cause=why.cause, **self._about)
        return CheckpointError(why.cause, message)

    def _remark(self, words: str, once: str = "") -> None:
        text = "\n".join(map(phrasing.printable, words.split("\n")))
        events.warning("mirror-remark", text, once=once and f"{once} {self.shown}", **self._about)


def overlap(one: str, other: str) -> bool:
    """Whether one folder or prefix lies in the other."""
    one, other = (targets.without_long_prefix(os.path.normcase(each)) for each in (one, other))
    one, other = (each.rstrip(os.sep) + os.sep for each in (one, other))
    return one.startswith(other) or other.startswith(one)


class _Progress:
    def __init__(self, first_after_seconds: float = _PROGRESS_SECONDS) -> None:
        self._due = time.monotonic() + first_after_seconds

    def tell(self, what: str, done_bytes: int = 0, total_bytes: int = 0) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            sizes = f"{phrasing.size(min(done_bytes, total_bytes))} of {phrasing.size(total_bytes)}"
            words = f"{what}: {sizes}." if total_bytes else f"{what}."
            events.info("mirror-progress", phrasing.printable(words))


def _start_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="suresave-mirror", daemon=True).start()
