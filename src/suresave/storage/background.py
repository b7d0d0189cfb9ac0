"""Saves in the background: a snapshot of the data, and a job that writes it in its turn."""

import copy
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, Generic, TypeVar

from suresave import events
from suresave.storage import memory
from suresave.storage.buffers import CHUNK_BYTES, Buffer, BufferPool
from suresave.storage.pipeline import Contents, Framer
from suresave.storage.threads import Event, try_to_start
from suresave.storage.workers import for_each_index

Result = TypeVar("Result")

_latest: dict[str, "Job[Any]"] = {}
if hasattr(os, "register_at_fork"):  # a child has none of the threads
    os.register_at_fork(after_in_child=_latest.clear)
_BRIEF_TURN_SECONDS = 5e-5
_MOST_COPY_THREADS = 16  # memory bandwidth is used up well before


class Job(Generic[Result]):
    """Starts `work` on a thread of its own, after every earlier job for the same path."""

    _result: Result

    def __init__(self, path: str, work: Callable[[], Result], *, log_failure: bool = True) -> None:
        self._path, self._key = path, os.path.normcase(path)
        self._log_failure = log_failure
        self._pid = os.getpid()
        self._error: BaseException | None = None
        self._finished = Event()
        self._starting = threading.Lock()
        self._is_queued = False
        self._earlier = _latest.get(self._key)
        self._work: Callable[[], Result] | None = work

    def start(self, *, here: bool = False) -> None:
        """The work is done here and now also where no thread can start, or none is waited for."""
        for path, job in list(_latest.items()):
            if job.done() and _latest.get(path) is job:
                _latest.pop(path, None)
        if not here and threading.main_thread().is_alive():
            # No daemon: the interpreter finishes it before it exits.
            thread = threading.Thread(target=self._run_queued, name="suresave-save", daemon=False)
            with self._starting:
                if try_to_start(thread):
                    _latest[self._key], self._is_queued = self, True
                    return
        self._run()
        if not isinstance(self._error, Exception | None):
            raise self._error

    def done(self) -> bool:
        return self._finished.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        if self._pid != os.getpid() and not self.done():
            raise RuntimeError("Only the process that began a background save can wait for it.")
        return self._finished.wait(timeout)

    def result(self, timeout: float | None = None) -> Result:
        if not self.wait(timeout):
            raise TimeoutError(f"The save of {self._path} is still going on.")
        if self._error is not None:
            raise self._error
        return self._result

    def _run_queued(self) -> None:
        with self._starting:
            if not self._is_queued:  # Ctrl+C came first, and no later save would wait for this one
                return
        self._run()

    def _run(self) -> None:
        try:
            if self._earlier is not None:
                self._earlier.wait()
            assert self._work is not None
            self._result = self._work()
        except BaseException as error:
            self._error = error
            # Said now, as nobody may ever ask for the result.
            if self._log_failure and not isinstance(error, KeyboardInterrupt):
                events.error("not-saved", f"The background save of {self._path} failed.\n{error}")
        finally:
            self._work = self._earlier = None
            self._finished.set()


@functools.cache
def finish_before_executors() -> None:
    """At exit they stop before other threads are joined, and a store on asyncio needs them."""
    with suppress(RuntimeError):  # the exit has begun
        import_module("concurrent.futures.thread")  # the hook that is set last runs first
        threading._register_atexit(lambda: [*map(wait_for_jobs, list(_latest))])  # type: ignore[attr-defined]


def wait_for_jobs(path: str | None) -> bool:
    """Wait for the background saves to `path`. Returns whether one was going on."""
    job = None if path is None else _latest.get(os.path.normcase(path))
    return job is not None and not job.done() and job.wait()


class Snapshot:
    """Holds as much of the file's end as the pool has room for (a `pipeline.Contents`).

    What does not fit, the file's start, is read from the live data while the caller waits.
    """

    def __init__(self, live: Contents, pool: BufferPool) -> None:
        self.nbytes = live.nbytes
        self.new_buffer = live.new_buffer
        self.live = live
        self._pool = pool
        chunk_count = -(-live.nbytes // CHUNK_BYTES)
        self._buffers = pool.take(chunk_count)
        self._live_count = self._unread_count = chunk_count - len(self._buffers)
        self._lock = threading.Lock()
        self._held = False
        self._cancelled = False
        self.detached = Event()  # set once the live data may change
        if not self._live_count:
            self.detached.set()

    @property
    def is_partial(self) -> bool:
        return self._live_count > 0

    def cancel(self) -> None:
        """The caller cannot wait, so what is not yet read of the live data is no longer good."""
        with self._lock:
            self._cancelled = not self.detached.is_set()

    def take(self, meanwhile: Callable[[], None]) -> None:
        """Copy the live data into the pool's buffers. This thread does `meanwhile` first, as the
        others alone use most of the memory's bandwidth.
        """
        caller, undone = threading.get_ident(), [meanwhile]

        def copy_chunk(index: int) -> None:
            if undone and threading.get_ident() == caller:
                with _sharing_the_gil():
                    undone.pop()()
            self._copy(index)

        threads = min(memory.usable_cpu_count(), _MOST_COPY_THREADS)
        if len(self._buffers) > 1 and memory.is_starved():
            threads = 1
        for_each_index(len(self._buffers), copy_chunk, threads)
        if undone:
            meanwhile()

    def release(self) -> None:
        buffers, self._buffers = self._buffers, []
        self._pool.give_back(buffers)
        self.detached.set()

    def keep(self) -> "Snapshot | None":
        """A twin that has the buffers for as long as it lives. None if they are not all of it."""
        if self.is_partial:
            return None
        twin, self._buffers = copy.copy(self), []
        weakref.finalize(twin, self._pool.give_back, twin._buffers).atexit = False
        return twin

    def new_framer(self) -> Framer | None:
        return self.live.new_framer()

    def chunk(self, start: int, stop: int, scratch: Callable[[], Buffer]) -> memoryview:
        index = start // CHUNK_BYTES - self._live_count
        if index >= 0:
            return self._buffers[index].view[: stop - start]
        chunk = self.live.chunk(start, stop, scratch)
        with self._lock:
            if self._cancelled:
                raise CancelledError("the call that began it was interrupted")
            self._unread_count -= 1
            if not self._unread_count and not self._held:
                self.detached.set()
        return chunk

    def hold(self) -> bool:
        with self._lock:
            self._held = True
            return not (self._cancelled or (self.is_partial and self.detached.is_set()))

    def _copy(self, index: int) -> None:
        start = (self._live_count + index) * CHUNK_BYTES
        self.live.chunk(start, min(start + CHUNK_BYTES, self.nbytes), lambda: self._buffers[index])


@contextmanager
def _sharing_the_gil() -> Iterator[None]:
    """The threads that copy need it after each tensor, and would wait 5 ms for it each time."""
    usual = sys.getswitchinterval()
    is_lowering = usual > 2 * _BRIEF_TURN_SECONDS  # else another save has, and will put it back
    try:
        if is_lowering:
            sys.setswitchinterval(_BRIEF_TURN_SECONDS)
        yield
    finally:
        if is_lowering:
            sys.setswitchinterval(usual + 5e-7)  # which is cut to whole microseconds
