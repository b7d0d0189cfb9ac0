"""A checkpoint that a program opens for writing. It gets a sibling, which replaces the path when
the handle is closed.
"""

import dis
import mmap
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from suresave import events, signals
from suresave.errors import CheckpointError, Unsaved, also
from suresave.protection import deletions, pending, recognition, renames, small_files
from suresave.protection.keep.traits import Traits
from suresave.protection.protected_run import Run
from suresave.protection.renames import Written
from suresave.protection.settings import CHECKPOINT_FROM_BYTES
from suresave.storage import (
    atomic_file,
    fault_messages,
    faults,
    in_place,
    memory,
    room,
    temporary_files,
    volumes,
    writer,
)
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.os import system
from suresave.storage.pipeline import FileSink, contents_of, stream
from suresave.storage.retries import Result
from suresave.storage.targets import OpenFileTarget, PathTarget

# After this, a whole file is put in place although its handle is still open.
_IDLE_SECONDS = 5
_NO_FAILURES = (StopIteration, StopAsyncIteration, GeneratorExit, EOFError)
# When these are closed they write an ending, also onto half of the contents.
_CONTAINERS = {"zipfile", "tarfile", "gzip", "bz2", "lzma", "joblib"}
_USED_OPEN = "the program used its path while it was still writing it"


class Handle(pending.Change):
    """What lies behind the file object. That object's descriptor is moved to where the bytes go:
    the sibling, a file on another disk while there is no room for one, or in the end the path.
    """

    def __init__(self, run: Run, target: PathTarget, mode: str, *, is_copy: bool) -> None:
        super().__init__()
        self._run, self.target, self.path, self._is_copy = run, target, target.path, is_copy
        self._flags = os.O_RDWR if "+" in mode else os.O_WRONLY
        self._pid, self._began = os.getpid(), time.perf_counter()
        self._lock = threading.RLock()
        self._handled = sys.exc_info()[1]  # a save in an exception's handler is no failed one
        self._previous = _state_of(target.path)
        self._files = ExitStack()
        self._new: AtomicFile | None = None  # None once the descriptor leads to the path
        self._is_spilled = self._is_over = False
        self._flaw = ""
        self._seen: tuple[int, ...] | None = None  # the contents at the last tick
        self._examined: tuple[int, ...] | None = None
        self._reported: tuple[int, ...] | None = None
        self._has_failed = self._has_crashed = False
        self._rescue_copy: str | None = None
        self._failed_write: tuple[int, int] | None = None  # its offset and length, until redone
        self._rewritten_bytes = 0
        self.file: Callable[[], Any] = lambda: None
        self.fd = -1
        self.error: CheckpointError | None = None
        self.traits: Traits | None = None

    def open(self, name: Any, flags: int) -> int:
        """The `opener` of the file object."""
        if not (reason := writer.HELD if in_place.is_held(self.target) else self._open_sibling()):
            return self.fd
        self._warn_of_overwrite(reason)
        self.fd, self.path, self.is_timed = os.open(name, flags, 0o666), "", False
        return self.fd

    def _open_sibling(self) -> str | None:
        """Returns why there can be none."""

        def create() -> str | None:
            with ExitStack() as attempt:
                file = attempt.enter_context(AtomicFile(self.target, access=self._flags))
                try:
                    atomic_file.require_renames(self.target.folder)
                    file.reserve(0)
                except OSError as error:
                    reason = room.Refusal(error, self.target, 0, file.created).why_overwrite()
                    if reason is None:
                        raise
                    return reason
                self._new, self.fd, self._files = file, os.dup(file.fd), attempt.pop_all()
            return None

        return self._patiently(create, 0)

    def write(self, stock: Callable[[Any], int], data: Any) -> int:
        """All of it or nothing, so that a retry finds the file as it was."""
        view, done = memoryview(data), 0
        if not (view.c_contiguous and view.nbytes) or self._pid != os.getpid():
            return stock(data)

        def attempt() -> None:
            nonlocal done
            while done < view.nbytes:
                done += stock(view.cast("B")[done:] if done else view)

        with self._lock:
            if self._is_over and self.error is not None:
                raise self.error
            try:
                attempt()
            except OSError as error:
                if error.errno is None:  # a signal handler's
                    raise
                start = os.lseek(self.fd, 0, os.SEEK_CUR) - done
                with self._rewinding(start, view.nbytes):
                    self._after_error(error, attempt, start + view.nbytes)
            if self._failed_write is not None:
                self._wrote(os.lseek(self.fd, 0, os.SEEK_CUR) - done, done)
            if sys.exc_info()[1] is not self._handled and self._exception_in_block():
                self._fail()  # such as a ZIP's ending, while the handle is closed only later
        return done

    @signals.transparent
    def _after_error(self, error: OSError, attempt: Callable[[], None], end: int) -> None:
        def again() -> None:
            self._find_room(end, is_whole_size=False)
            attempt()

        with pending.saving(), self._naming_the_cause(end):
            if not faults.as_no_room(error):
                raise error
            # How long the file gets is unknown. The previous one is the best guess.
            likely = max(end, self._previous[0] if self._previous else 0)
            self._patiently(again, likely - os.fstat(self.fd).st_size)

    @contextmanager
    def saving(self, *, is_direct: bool) -> Iterator[None]:
        """Surrounds a library's save into this file, or into a stream above it."""
        with self._lock:
            self.error, start = None, self.file().tell() if is_direct else -1
            try:
                with self._rewinding(start, 0):
                    yield
            except Exception as error:
                if self.error is None or error is self.error:
                    raise
                raise also(self.error, type(error)) from None  # torch has only "unexpected pos"
            if is_direct:
                self._wrote(start, self.file().tell() - start)

    @contextmanager
    def _rewinding(self, start: int, nbytes: int) -> Iterator[None]:
        """`nbytes` is 0 for a whole save, which may have gone through the buffer."""
        try:
            yield
        except BaseException:
            with suppress(OSError, ValueError):
                if start >= 0 and not nbytes:
                    self.file().seek(start)
                if start >= 0 and os.lseek(self.fd, 0, os.SEEK_CUR if nbytes else os.SEEK_END) == (
                    os.fstat(self.fd).st_size
                ):
                    os.ftruncate(self.fd, start)
                os.lseek(self.fd, start, os.SEEK_SET)
            self._fail(start, nbytes)
            raise

    def _fail(self, start: int = -1, nbytes: int = 0) -> None:
        """Unless it is written again, the file is not put in place."""
        self._has_failed, self._failed_write, self._rewritten_bytes = True, (start, nbytes), 0

    def _wrote(self, start: int, nbytes: int) -> None:
        if self._failed_write in ((start, nbytes), (start, 0)):
            self._failed_write = None
        elif start == self._rewritten_bytes:
            self._rewritten_bytes += nbytes

    @signals.transparent
    def reserve(self, nbytes: int) -> None:
        """For a writer that is about to use the descriptor itself, past `write`."""
        end = self.file().tell() + nbytes

        def claim() -> None:
            self._find_room(end, is_whole_size=end == nbytes)
            with volumes.size_limit_enforced(self.target.folder, end):
                volumes.reserve(self.fd, 0, end, None, extend=False)

        try:
            with pending.saving(), self._naming_the_cause(end):
                self._patiently(claim, nbytes)
        except BaseException:
            self._fail(end - nbytes)
            raise

    def as_target(self, nbytes: int) -> OpenFileTarget:
        """For the write path, which is to put `nbytes` at the file's position."""
        with self._naming_the_cause(nbytes):
            self._find_room((start := self.file().tell()) + nbytes, is_whole_size=not start)
        path = (self._new or self).target.path
        return OpenFileTarget(self.target.shown, path, self.file(), self._new is not None)

    def _find_room(self, end: int, *, is_whole_size: bool) -> None:
        """Where the new file fits only in place of the old, a stock save works, and so must this.

        If it is not known how long the file gets, it goes to another disk first. The old one must
        not make way for a file that does not fit after all.
        """
        if self._new is None or self._is_spilled:
            return
        folder, written = self.target.folder, os.fstat(self.fd).st_size
        needed = max(end - written, 1)
        try:
            if system.preallocate(self.fd, written, needed, extend=False):
                return
        except OSError:
            os.ftruncate(self.fd, written)  # frees what it did claim
        if (refusal := room.refusal_of(self.target, needed)) is None:
            return
        old = {self.path, *deletions.doomed()}
        freed = sum(map(os.path.getsize, filter(os.path.isfile, old)))
        could_fit = refusal.cause == "quota-exceeded" or refusal.ends_by_freeing(freed)
        if not (freed and could_fit):
            return
        most = end + freed + (volumes.free_bytes(folder) or 0) * (refusal.cause == "disk-full")
        if not is_whole_size and self._spill(most):
            return
        deletions.make_room(self._run, self.target.shown, self.target.path, needed)
        refusal = room.refusal_of(self.target, needed)
        if reason := refusal and refusal.why_overwrite():
            self._publish_now(reason)

    def _spill(self, most_bytes: int) -> bool:
        assert self._new is not None
        for folder in filter(None, (self._run.settings.rescue_dir, *_spare_folders())):
            with suppress(OSError), ExitStack() as attempt:
                is_memory = volumes.kind_of(folder) == "tmpfs"
                if os.stat(folder).st_dev == os.fstat(self.fd).st_dev or (
                    is_memory and memory.free_bytes() < 2 * most_bytes
                ):
                    continue
                file = attempt.enter_context(
                    AtomicFile(room.anywhere_in(folder), access=self._flags)
                )
                file.reserve(0)
                os.chmod(file.path_to_read(), 0o600)
                volumes.reserve(file.fd, 0, most_bytes, folder, extend=False)
                with contents_of(self._new.path_to_read()) as contents:
                    stream(contents, sink := FileSink(file.fd, contents.nbytes, in_order=True))
                    sink.finish()
                with self._lock:
                    self._move_descriptor(file.fd, os.lseek(self.fd, 0, os.SEEK_CUR))
                    self._files.close()
                    self._new, self._files, self._is_spilled = file, attempt.pop_all(), True
                return True
        return False

    def _move_descriptor(self, fd: int, position: int) -> None:
        os.dup2(fd, self.fd, inheritable=os.get_inheritable(self.fd))
        if position:
            os.lseek(self.fd, position, os.SEEK_SET)

    def _let_go(self) -> None:
        """Windows neither renames nor deletes an open file."""
        with open(os.devnull, "r+b", buffering=0) as nothing:
            self._move_descriptor(nothing.fileno(), 0)

    def is_whole(self) -> bool | None:
        if self._new is None:
            return recognition.is_whole(self.target.path)
        return not self._lacks_a_write() and recognition.is_whole(self._new.path_to_read())

    def _lacks_a_write(self) -> bool:
        is_redone = 0 < os.fstat(self.fd).st_size <= self._rewritten_bytes
        return self._failed_write is not None and not is_redone

    def _exception_in_block(self) -> BaseException | None:
        """One that has come up since the file was opened, and that ends a `with` block or the
        writing of a container. A handler that closes the file itself may well have finished it.
        """
        error, frame = sys.exc_info()[1], sys._getframe().f_back
        if error is self._handled or isinstance(error, _NO_FAILURES):
            return None
        while error is not None and frame is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in _CONTAINERS and frame.f_code.co_name == "close":
                return error
            if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "WITH_EXCEPT_START":
                return None if isinstance(error, SystemExit) and not error.code else error
            frame = frame.f_back
        return None

    # What the program sees meanwhile

    def stand_in(self) -> str | None:
        return self.path if self._new is None else self._new.path_to_read()

    def settle(self) -> None:
        if self._new is not None:
            with self._naming_the_cause():
                self._publish_now(None if self.is_whole() else _USED_OPEN)

    def give_way(self) -> None:
        with self._lock, self._naming_the_cause():
            self._flush_buffer()
            if self._new is not None and self.is_whole():
                self._is_over = pending.drop(self)
                if self._is_due():
                    self._commit()

    def forsake(self) -> None:
        self._is_over = True
        pending.drop(self)

    def share(self) -> None:
        """A copy, so that the handle may go on, and still replaces the path in one step."""
        with self._lock:
            state = None if self._new is None or self._is_over else _state_of(self.fd)
            if self._new is None or state in (None, self._examined):
                return
            self._examined = state
            if not self.is_whole():
                return
            with suppress(OSError), contents_of(self._new.path_to_read()) as contents:
                flaw = writer.write_file(contents, self.target, writer.Policy()).flaw
                self._previous = _state_of(self.path)
                self._report(state, flaw)

    def tick(self) -> None:
        with self._lock:
            if self._is_over:
                return
            if (state := _state_of(self.fd)) != self._seen:
                self._seen, self.since = state, time.monotonic()
                pending.note_writing()
        if pending.quiet_seconds(self) > _IDLE_SECONDS:
            self.share()

    def end(self, *, has_failed: bool) -> None:
        """Exit handlers may still write to it, so it stays open."""
        with self._lock, self._naming_the_cause():
            self._flush_buffer()
            self._has_crashed = has_failed
            if self._new is None:
                self._finish_in_place()
            elif self._is_sound(is_doubtful=has_failed):
                self._publish_now(None)

    def _flush_buffer(self) -> None:
        if (file := self.file()) is not None and not self._has_failed:
            with suppress(ValueError, RuntimeError):  # it is being closed, or in mid-write
                file.flush()

    # Its end

    @signals.transparent
    def close(self, *, is_dropped: bool) -> None:
        """Before the descriptor is closed. `is_dropped` if that is for want of a reference."""
        if self._pid != os.getpid():
            return
        try:
            with self._lock, pending.saving(), self._naming_the_cause():
                if not self._is_over:
                    self._close(is_dropped)
        finally:
            self.forsake()
            self._handled = None
            if self._new is not None:
                self._let_go()
                with pending.own_calls():
                    self._files.close()

    def _close(self, is_dropped: bool) -> None:
        error = sys.exc_info()[1]
        is_doubtful = error is not None and error is not self._handled
        is_doubtful &= not isinstance(error, _NO_FAILURES)
        if self._new is None:
            self._finish_in_place()
        elif self._exception_in_block() is not None:
            self._abort(f"{type(error).__name__} was raised while it was being written", error)
        elif self._lacks_a_write():
            self._abort("a write to it failed", error)
        elif (is_dropped or is_doubtful or self._has_failed) and not self._is_sound(
            is_doubtful=self._has_crashed or (is_doubtful and not is_dropped)
        ):
            self._abort("it was closed before it was whole", error)
        elif not os.path.isdir(self.target.folder) and not volumes.lost_mount(self.target.folder):
            self._abort("its folder is gone", None)
        elif self._is_due():
            self._commit()

    def _is_sound(self, *, is_doubtful: bool) -> bool:
        """In doubt, a file of an unknown format does not take the place of another."""
        if (is_whole := self.is_whole()) is None:
            return not (is_doubtful and self._previous)
        is_touch = not (os.fstat(self.fd).st_size or self._previous or self._has_failed)
        return is_whole or (is_touch and not is_doubtful)

    def _is_due(self) -> bool:
        """Not if a library or a child has written the path, while the handle only stood by."""
        stood_by = not os.fstat(self.fd).st_size
        is_written = _state_of(self.target.path) not in (None, self._previous)
        return _state_of(self.fd) != self._reported and not (stood_by and is_written)

    def _commit(self) -> None:
        assert self._new is not None
        state, nbytes = _state_of(self.fd), os.fstat(self.fd).st_size
        in_burst = not self._flaw and self._run.is_part_of_burst(nbytes, self.path)
        with suppress(OSError):
            if getattr(os.fstat(self.fd), "st_blocks", 0) * 512 > nbytes + CHECKPOINT_FROM_BYTES:
                os.ftruncate(self.fd, nbytes)  # frees what was reserved and not needed
        self._let_go()
        try:
            if self._is_spilled:
                raise faults.TryAgain
            is_flushed = self._new.commit(flush=not in_burst) or in_burst
            flaw = "" if is_flushed else writer.NO_FLUSH
        except (faults.TryAgain, faults.RenameRefused, faults.FileHeld):
            deletions.make_room(self._run, self.target.shown, self.target.path, nbytes)
            with contents_of(self._new.path_to_read()) as contents:
                outcome = writer.write_file(contents, self.target, self._run.policy())
            small_files.warn_of(outcome)
            flaw = outcome.flaw
        self._new = None
        self._files.close()
        if in_burst:
            self._run.saved_in_burst(self.path)
        elif not self._flaw:
            self._report(state, flaw)

    def _publish_now(self, reason: str | None) -> None:
        """From now on the handle writes to the path. `reason` is why, if it is not finished."""
        with self._lock:
            position = os.lseek(self.fd, 0, os.SEEK_CUR)
            if reason is not None:
                self._warn_of_overwrite(reason)
            try:
                if self._is_due():
                    self._commit()
                self._let_go()
                self._new = None
                self._files.close()
                fd = os.open(self.path, self._flags | getattr(os, "O_BINARY", 0))
            except BaseException:
                self.forsake()
                raise
            self._move_descriptor(fd, position)
            os.close(fd)
            self._reported = None if self._flaw else _state_of(self.fd)
            self._flaw = self._flaw or writer.not_atomic(_USED_OPEN)
            self.path, self.is_timed = "", False  # there is nothing left to hide

    def _finish_in_place(self) -> None:
        if (state := _state_of(self.fd)) != self._reported and not self._lacks_a_write():
            system.try_to_flush(self.fd)
            if self._exception_in_block() is None:
                self._report(state, self._flaw)
                if self._rescue_copy is not None:
                    temporary_files.discard(self._rescue_copy)

    def _warn_of_overwrite(self, reason: str) -> None:
        self._rescue_copy = self._run.before_overwrite(self.target, reason)
        self._flaw = writer.not_atomic(reason)

    def _abort(self, why: str, error: BaseException | None) -> None:
        assert self._new is not None
        deletions.note_failure(self.path)
        if self.error is None and (self._previous or os.fstat(self.fd).st_size):
            fate = " The previous file is unchanged." if os.path.isfile(self.path) else ""
            words = f"{self.target.shown} is not saved, as {why}.{fate}"
            events.error("failed", words, cause="unclassified", path=self.path)
        if error is not None and self.is_whole():
            self._offer_a_rescue(self._new, error)

    def _offer_a_rescue(self, new: AtomicFile, error: BaseException) -> None:
        """Stock would have left the new file. It is kept for as long as the error is."""
        from suresave.protection import state_rescue
        from suresave.tensors.planning import Prepared, prepare_bytes

        def prepare(shown: str) -> Prepared:
            with open(new.path_to_read(), "rb") as file:
                return prepare_bytes(
                    memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
                )

        weakref.finalize(prepare, self._files.pop_all().close)
        Unsaved(self.target.shown, None, prepare).attach_to(error)
        state_rescue.arm(lambda: self._run.settings)

    def _patiently(self, action: Callable[[], Result], nbytes: int) -> Result:
        target, policy = self.target, self._run.policy()
        return room.patiently(
            action, target.shown, target.path, policy, lambda: nbytes, self._fate()
        )

    @contextmanager
    def _naming_the_cause(self, nbytes: int = 0) -> Iterator[None]:
        shown, path = self.target.shown, self.target.path
        try:
            with fault_messages.naming_the_cause(shown, path, nbytes, fate=self._fate()):
                yield
        except CheckpointError as error:
            self.error = error
            deletions.note_failure(path)
            self._run.failed(error)
            raise

    def _fate(self) -> str:
        if self._flaw:
            return "It is being written in place, and so is not whole."
        return fault_messages.nothing_overwritten(self.target.path)

    def _report(self, state: tuple[int, ...] | None, flaw: str) -> None:
        assert state is not None
        self._reported, path, nbytes = state, self.target.path, state[0]
        if self._is_copy and not flaw:
            return deletions.note_saved(path)
        traits = self.traits or self._run.buffered_traits.get(nbytes, Traits())
        seconds = time.perf_counter() - self._began
        written = Written(self.target.shown, path, nbytes, seconds, flaw, traits)
        with self._run.keeping_track(self.target.shown):
            renames.report(self._run, written)
        return None


def _state_of(file: str | int) -> tuple[int, ...] | None:
    """Its size first, and whatever else changes with its contents."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


def _spare_folders() -> Iterator[str]:
    with suppress(OSError):
        yield tempfile.gettempdir()
    yield "/dev/shm"
