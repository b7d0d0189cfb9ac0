"""Runs one function on a few threads at once.

Not an executor: those refuse work at interpreter exit, and fail where no thread can start.
"""

import threading
from collections.abc import Callable

from suresave.storage.retries import Result
from suresave.storage.threads import Condition, Event, try_to_start


class Workers:
    """Up to `count` threads that run `work`. On a first error, `stop` must make them all return."""

    def __init__(self, work: Callable[[], None], stop: Callable[[], None], count: int) -> None:
        self._work = work
        self._stop = stop
        self._count = count
        self._errors: list[BaseException] = []
        self._lock = threading.Lock()
        self._changed = Condition()
        self._active = 0
        self._closed = False

    def start(self) -> None:
        """Start as many of the threads as the system allows."""
        for _ in range(self._count):
            thread = threading.Thread(target=self._take_part, name="suresave", daemon=True)
            if not try_to_start(thread):
                return

    def run(self) -> None:
        """Work on the calling thread too, until all is done. Raises the first error."""
        try:
            self.start()
            self._work()
            self._join()  # also in `finish`, but Ctrl+C may come as that is called
        except BaseException as error:
            self._fail(error)
        self.finish()

    def finish(self) -> None:
        """Wait until no thread can touch a buffer or a descriptor any more, even after Ctrl+C."""
        while True:
            try:
                self._join()
                break
            except BaseException as error:
                self._fail(error)
        if self._errors:
            errors, self._errors = self._errors, []
            try:
                raise next((e for e in errors if not isinstance(e, Exception)), errors[0])
            finally:
                del errors  # a cycle through this frame would keep the buffers alive

    def _join(self) -> None:
        with self._lock:
            self._closed = True
        self._changed.wait_for(lambda: not self._active)

    def _take_part(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._active += 1
        try:
            self._work()
        except BaseException as error:
            self._fail(error)
        finally:
            with self._lock:
                self._active -= 1
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._stop()


def for_each_index(count: int, action: Callable[[int], None], threads: int) -> None:
    """Call `action` with each of 0 to `count - 1`, on the calling thread and `threads - 1` more."""
    remaining = list(range(count - 1, -1, -1))

    def work() -> None:
        while True:
            try:
                index = remaining.pop()
            except IndexError:
                return
            action(index)

    Workers(work, remaining.clear, min(threads, count) - 1).run()


def in_time(call: Callable[[], Result], seconds: float) -> Result:
    """Raises `TimeoutError` and leaves the call behind, so it may use no buffer of the caller's."""
    results, errors, done = list[Result](), list[BaseException](), Event()

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)
        done.set()

    if not try_to_start(threading.Thread(target=run, name="suresave", daemon=True)):
        return call()
    if not done.wait(seconds):
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    if errors:
        raise errors.pop()
    return results[0]
