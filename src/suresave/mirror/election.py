"""Of the launchers that share a disk, one uploads. Another takes its place when it ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

from suresave.storage import faults


class Election:
    def __init__(self, state: str) -> None:
        self.is_won = False
        self._door, self._seat = (
            filelock.FileLock(os.path.join(state, name), thread_local=False, fallback_to_soft=False)
            for name in ("door.lock", "writer.lock")
        )

    @contextmanager
    def alone(self) -> Iterator[None]:
        """So that no trainer starts during a restore, and no launcher leaves its saves to one that
        has had its last look."""
        _take(self._door, timeout=-1)
        try:
            yield
        finally:
            with suppress(OSError):
                self._door.release()

    def stand(self) -> bool:
        self.is_won = self.is_won or _take(self._seat, timeout=0)
        return self.is_won

    def resign(self) -> None:
        self.is_won = False
        with suppress(OSError):
            self._seat.release(force=True)


def _take(lock: filelock.BaseFileLock, timeout: float) -> bool:
    try:
        lock.acquire(timeout=timeout)
    except filelock.Timeout:
        return False
    except OSError as error:  # without locks each takes over from the last, and that one stops
        if error.errno not in faults.NO_LOCKS:
            raise
    return True
