"""A checkpoint that a program opens for writing. It gets a sibling, which replaces the path when
the handle is closed.
"""

import copy
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from suresave import events, signals
from suresave.errors import CheckpointError, Unsaved
from suresave.formats import recognition
from suresave.protection import deletions, pending, renames, save_holds, small_files
from suresave.protection.keep.traits import Traits
from suresave.protection.protected_run import Run
from suresave.protection.renames import Written
from suresave.protection.write_failures import Failures
from suresave.storage import (
    fault_messages,
    faults,
    in_place,
    room,
    temporary_files,
    volumes,
    writer,
)
from suresave.storage.os import system
from suresave.storage.pipeline import contents_of
from suresave.storage.retries import Result
from suresave.storage.sibling import Refused, Sibling
from suresave.storage.targets import OpenFileTarget, PathTarget

# After this, a whole file is put in place although its handle is still open.
_IDLE_SECONDS = 5
_USED_OPEN = "the program used its path while it was still writing it"


class _Version(NamedTuple):
    """Differs when the contents do."""

    nbytes: int
    modified_ns: int
    more: int  # the inode of a path; a handle's count of writes, as a clock is coarse


class Handle(pending.Change):
    """What lies behind the program's file object."""

    def __init__(self, run: Run, target: PathTarget, mode: str, *, is_copy: bool) -> None:
        super().__init__()
        self._run, self.target, self.path, self._is_copy = run, target, target.path, is_copy
        self._access = os.O_RDWR if "+" in mode else os.O_WRONLY
        self.pid, self._began = os.getpid(), time.perf_counter()
        self._lock = threading.RLock()  # against `tick`
        self._failures = Failures()
        self._previous = self._version_at_path()
        self._sibling: Sibling | None = None  # None once the descriptor leads to the path
        self._fd, self._writes = -1, 0
        self._is_over = self._has_crashed = False
        self._flaw = ""  # of what is written in place
        self._rescue_copy: str | None = None
        self._error: CheckpointError | None = None  # a copy, as a traceback keeps the file open
        self._ticked: _Version | None = None
        self._examined: _Version | None = None
        self._reported: _Version | None = None
        self.file: Callable[[], Any] = lambda: None
        self.traits: Traits | None = None
        self._hold: save_holds.SaveHold | None = None

    def open(self, name: Any, flags: int) -> int:
        """The `opener` of the file object."""
        with save_holds.holding(self.target.path):
            self._open(name, flags)
            self._hold_signals()
        return self._fd

    def _open(self, name: Any, flags: int) -> None:
        try:
            if in_place.is_held(self.target):
                raise Refused(writer.HELD)
            self._sibling = self._patiently(partial(Sibling, self.target, self._access), 0)
            self._fd = self._sibling.fd
        except Refused as why:
            self._warn_of_overwrite(str(why))
            self._fd, self.path, self.is_timed = os.open(name, flags, 0o666), "", False

    def _hold_signals(self) -> None:
        if not (self._hold and self._hold.is_open()):
            self._hold = save_holds.SaveHold(self.target.path, self._version)

    # Writing

    def write(self, stock: Callable[[Any], int], data: Any) -> int:
        """All of it or nothing, so that a retry finds the file as it was."""
        view, done = memoryview(data), 0
        if not (view.c_contiguous and view.nbytes) or self.pid != os.getpid():
            return stock(data)

        def attempt() -> None:
            nonlocal done
            while done < view.nbytes:
                done += stock(view.cast("B")[done:] if done else view)

        with self._lock:
            self._begin_writing()
            try:
                attempt()
            except OSError as error:
                if error.errno is None:  # a signal handler's
                    raise
                start = self._position() - done
                try:
                    self._after_error(error, attempt, start + view.nbytes)
                except BaseException:
                    self._rewind(start, view.nbytes, cuts=start + done == self._size())
                    raise
            if self._failures.open is not None:
                self._failures.note_write(self._position() - done, done)
            if self._failures.is_unwinding():  # a ZIP's ending, on a handle that is closed later
                self._failures.note()
        return done

    @contextmanager
    def saving(self, *, is_direct: bool) -> Iterator[None]:
        """Surrounds a library's save into this file, or into a stream above it."""
        with self._lock:
            self._begin_writing()
            self._error, start = None, self.file().tell() if is_direct else -1
            try:
                yield
            except BaseException as error:
                if is_direct:
                    with suppress(OSError, ValueError):
                        self.file().seek(start)  # also in its buffer
                self._rewind(start, 0, cuts=is_direct)
                if self._error and type(error) is RuntimeError:  # torch's "unexpected pos"
                    raise copy.copy(self._error) from None
                raise
            if is_direct:
                self._failures.note_write(start, self.file().tell() - start)

    @signals.transparent
    def reserve(self, nbytes: int) -> None:
        """For a writer whose size is known beforehand."""
        self._flush_buffer()
        start = self._position()

        def claim() -> None:
            self._find_room(start + nbytes, is_whole_size=not start)
            with volumes.size_limit_enforced(self.target.folder, start + nbytes):
                volumes.reserve(
                    self._fd, start, nbytes, os.path.dirname(self._place()), extend=False
                )

        try:
            with self._lock, pending.saving(), self._naming_the_cause(start + nbytes):
                self._begin_writing()
                self._patiently(claim, nbytes)
        except BaseException:
            self._failures.note(start)
            raise

    def as_target(self, nbytes: int) -> OpenFileTarget:
        """For the write path, which is to put `nbytes` at the file's position."""
        with self._naming_the_cause(nbytes):
            self._find_room((start := self.file().tell()) + nbytes, is_whole_size=not start)
        return OpenFileTarget(self.target.shown, self._place(), self.file(), bool(self._sibling))

    def _place(self) -> str:
        return self._sibling.place if self._sibling else self.target.path

    def _begin_writing(self) -> None:
        self._writes += 1
        self._hold_signals()
        if self._is_over and self._error is not None:
            raise copy.copy(self._error)

    @signals.transparent
    def _after_error(self, error: OSError, attempt: Callable[[], None], end: int) -> None:
        def again() -> None:
            self._find_room(end, is_whole_size=False)
            attempt()

        with pending.saving(), self._naming_the_cause(end):
            if not faults.as_no_room(error):
                raise error
            # How long the file gets is unknown. The previous one is the best guess.
            likely = max(end, self._previous.nbytes if self._previous else 0)
            self._patiently(again, likely - self._size())

    def _rewind(self, start: int, nbytes: int, *, cuts: bool) -> None:
        self._failures.note(start, nbytes)
        with suppress(OSError):
            if cuts:
                os.ftruncate(self._fd, start)
            os.lseek(self._fd, start, os.SEEK_SET)

    def _find_room(self, end: int, *, is_whole_size: bool) -> None:
        """Where the new file fits only in place of the old, a stock save works, and so must this.

        If it is not known how long the file gets, it goes to another disk first. The old one must
        not make way for a file that does not fit after all.
        """
        needed, sibling = max(end - self._size(), 1), self._sibling
        if sibling is None or sibling.is_spilled or (refusal := sibling.claim(needed)) is None:
            return
        freed = sum(map(os.path.getsize, filter(os.path.isfile, {self.path, *deletions.doomed()})))
        is_quota = refusal.cause == "quota-exceeded"
        if not (freed and (is_quota or refusal.ends_by_freeing(freed))):
            return
        most = end + freed + (0 if is_quota else volumes.free_bytes(self.target.folder) or 0)
        if is_whole_size or not sibling.spill(most, self._run.settings.rescue_dir):
            deletions.make_room(self._run, self.target.shown, self.path, needed)
            if (refusal := sibling.claim(needed)) and (reason := refusal.why_overwrite()):
                self._publish_now(sibling, reason)

    # What the program does with the path meanwhile

    def stand_in(self) -> str | None:
        return self._sibling.path if self._sibling else self.target.path

    def settle(self) -> None:
        with self._lock, self._naming_the_cause():
            if self._sibling is not None:
                self._publish_now(self._sibling, None if self._is_whole() else _USED_OPEN)

    def give_way(self) -> None:
        if self.thread == threading.get_ident():
            self._flush_buffer()
            with self._lock, self._naming_the_cause():
                if self._sibling is not None and self._is_whole():
                    self.forsake()
                    self._commit(self._sibling)

    def forsake(self) -> None:
        self._is_over = True
        pending.drop(self)

    def share(self) -> None:
        """A copy, so that the handle may go on, and still replaces the path in one step."""
        with self._lock, suppress(OSError):
            if self._sibling is None or self._is_over or self._version() == self._examined:
                return
            self._examined = self._version()
            if self._is_whole():
                with contents_of(self._sibling.path) as contents:
                    flaw = writer.write_file(contents, self.target, writer.Policy()).flaw
                self._previous = self._version_at_path()
                self._report(self._examined, flaw)

    def tick(self) -> None:
        with self._lock:
            if not self._is_over and self._version() != self._ticked:
                self._ticked = self._version()
                pending.note_writing()
        if pending.quiet_seconds(self) > _IDLE_SECONDS:
            self.share()

    def end(self, *, has_failed: bool) -> None:
        """Exit handlers may still write to it, so it stays open."""
        self._flush_buffer()
        with self._lock, self._naming_the_cause():
            self._has_crashed = has_failed
            if self._sibling is None:
                self._finish_in_place()
            elif self._is_sound(is_doubtful=has_failed):
                self._publish_now(self._sibling, None)

    # Closing

    @signals.transparent
    def close(self, *, is_dropped: bool) -> None:
        """Before the descriptor is closed. `is_dropped` if that is for want of a reference."""
        if self.pid != os.getpid():
            return
        hold = save_holds.SaveHold(self.target.path)  # which no long flush makes look idle
        if self._hold is not None:
            self._hold.release()
        try:
            self._close(is_dropped)
        finally:
            hold.release(has_failed=self._error is not None, later=is_dropped)

    def _close(self, is_dropped: bool) -> None:
        with self._lock, pending.saving():
            try:
                with self._naming_the_cause():
                    if self._sibling is not None and not self._is_over:
                        self._commit_or_abort(self._sibling, is_dropped)
                    elif not self._is_over:
                        self._finish_in_place()
            finally:
                self.forsake()
                if self._sibling is not None:
                    self._sibling.let_go()
                    self._sibling.discard()

    def _commit_or_abort(self, sibling: Sibling, is_dropped: bool) -> None:
        error, folder = self._failures.exception(), self.target.folder
        is_doubtful = self._has_crashed or (error is not None and not is_dropped)
        is_checked = is_dropped or is_doubtful or self._failures.were_any
        if self._failures.is_unwinding():
            why = f"{type(error).__name__} was raised while it was being written"
        elif self._failures.leave_a_gap(self._size()):
            why = "a write to it failed"
        elif is_checked and not self._is_sound(is_doubtful=is_doubtful):
            why = "it was closed before it was whole"
        elif not os.path.isdir(folder) and not volumes.lost_mount(folder):
            why = "its folder is gone"
        else:
            return self._commit(sibling)
        deletions.note_failure(self.path)
        if self._error is None and (self._previous or self._size()):
            fate = " The previous file is unchanged." if os.path.isfile(self.path) else ""
            words = f"{self.target.shown} is not saved, as {why}.{fate}"
            events.error("failed", words, cause="unclassified", path=self.path)
        if error is not None and self._is_whole():
            sibling.let_go()
            self._offer_a_rescue(sibling, error)
        return None

    def _is_whole(self) -> bool | None:
        has_gap = self._failures.leave_a_gap(self._size())
        return not has_gap and recognition.is_whole(self.stand_in() or "")

    def _is_sound(self, *, is_doubtful: bool) -> bool:
        """In doubt, a file of an unknown format does not take the place of another."""
        if (is_whole := self._is_whole()) is None:
            return not (is_doubtful and self._previous)
        is_touch = not (self._size() or self._previous or self._failures.were_any)
        return is_whole or (is_touch and not is_doubtful)

    def _commit(self, sibling: Sibling) -> None:
        version = self._version()
        # A library or a child may have written the path, while the handle only stood by.
        stood_by = not version.nbytes and self._version_at_path() not in (None, self._previous)
        is_due = version != self._reported and not stood_by
        in_burst = is_due and not self._flaw and self._run.is_part_of_burst(self._size(), self.path)
        if not is_due:
            sibling.let_go()
        elif (is_flushed := sibling.commit(flush=not in_burst)) is None:
            flaw = self._copy_into_place(sibling)
        else:
            flaw = "" if is_flushed else writer.NO_FLUSH
        self._sibling = None
        sibling.discard()
        if in_burst:
            self._run.saved_in_burst(self.path)
        elif is_due and not self._flaw:
            self._report(version, flaw)

    def _copy_into_place(self, sibling: Sibling) -> str:
        try:
            with contents_of(sibling.path) as contents:
                deletions.make_room(self._run, self.target.shown, self.path, contents.nbytes)
                outcome = writer.write_file(contents, self.target, self._run.policy())
        except CheckpointError as error:
            self._offer_a_rescue(sibling, error)
            raise
        small_files.warn_of(outcome)
        return outcome.flaw

    def _publish_now(self, sibling: Sibling, reason: str | None) -> None:
        """From now on the handle writes to the path. `reason` is why, if it is not finished."""
        position = self._position()
        if reason is not None:
            self._warn_of_overwrite(reason)
        try:
            self._commit(sibling)
            sibling.go_on_in_place(position)
        except BaseException:
            self.forsake()
            raise
        self._reported = None if self._flaw else self._version()
        self._flaw = self._flaw or writer.not_atomic(_USED_OPEN)
        self.path, self.is_timed = "", False  # there is nothing left to hide

    def _finish_in_place(self) -> None:
        if self._version() != self._reported and not self._failures.leave_a_gap(self._size()):
            system.try_to_flush(self._fd)
            if not self._failures.is_unwinding():
                self._report(self._version(), self._flaw)
                if self._rescue_copy is not None:
                    temporary_files.discard(self._rescue_copy)

    # Telling

    def _warn_of_overwrite(self, reason: str) -> None:
        self._rescue_copy = self._run.before_overwrite(self.target, reason)
        self._flaw = writer.not_atomic(reason)

    def _offer_a_rescue(self, sibling: Sibling, error: BaseException) -> None:
        """Stock would have left the new file. It is kept for as long as the error is."""
        from suresave.protection import state_rescue
        from suresave.tensors.planning import Prepared, prepare_bytes

        def prepare(shown: str) -> Prepared:
            with open(sibling.path, "rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            return prepare_bytes(memoryview(data))

        self._sibling = None
        weakref.finalize(prepare, sibling.discard)
        Unsaved(self.target.shown, None, prepare).attach_to(error)
        state_rescue.arm(lambda: self._run.settings)

    def _report(self, version: _Version, flaw: str) -> None:
        self._reported, target, nbytes = version, self.target, version.nbytes
        traits = self.traits or self._run.buffered_traits.get(nbytes, Traits())
        seconds = time.perf_counter() - self._began
        with self._run.keeping_track(target.shown):
            if self._is_copy and not flaw:  # no save, and nothing for `--keep` to delete
                deletions.note_saved(target.path)
            else:
                written = Written(target.shown, target.path, nbytes, seconds, flaw, traits)
                renames.report(self._run, written)

    def _patiently(self, action: Callable[[], Result], nbytes: int) -> Result:
        shown, path, policy = self.target.shown, self.target.path, self._run.policy()
        return room.patiently(action, shown, path, policy, lambda: nbytes, self._fate())

    @contextmanager
    def _naming_the_cause(self, nbytes: int = 0) -> Iterator[None]:
        shown, path = self.target.shown, self.target.path
        try:
            with fault_messages.naming_the_cause(shown, path, nbytes, fate=self._fate()):
                yield
        except CheckpointError as error:
            self._run.failed(error)
            self._error = copy.copy(error)
            Unsaved.take_from(self._error)
            deletions.note_failure(path)
            raise

    def _fate(self) -> str:
        if self._flaw:
            return "It is being written in place, and so is not whole."
        return fault_messages.nothing_overwritten(self.target.path)

    def _flush_buffer(self) -> None:
        """Not under the lock, which a thread that holds the buffer's own may be waiting for."""
        if (file := self.file()) is not None and self._failures.open is None:
            try:
                file.flush()
            except (ValueError, RuntimeError) as error:  # it is being closed, or in mid-write
                if isinstance(error, CheckpointError):
                    raise

    def _position(self) -> int:
        return os.lseek(self._fd, 0, os.SEEK_CUR)

    def _size(self) -> int:
        return os.fstat(self._fd).st_size

    def _version(self) -> _Version:
        status = os.fstat(self._fd)
        return _Version(status.st_size, status.st_mtime_ns, self._writes)

    def _version_at_path(self) -> _Version | None:
        with suppress(OSError):
            status = os.stat(self.target.path)
            return _Version(status.st_size, status.st_mtime_ns, status.st_ino)
        return None
