"""Host memory for saves: the buffers for chunks, and their pool."""

import ctypes
import os
import threading
from collections.abc import Callable

from suresave.storage import memory
from suresave.storage.os import system

CHUNK_BYTES = 8 << 20
_AMPLE_TIMES = 3  # free memory, as a multiple of the pool
_HEADROOM_BYTES = 128 << 20  # never pooled: the writers' own buffers, and the trainer's next step
# For a small copy, handing the GIL to another thread and back costs more than the copy.
RELEASE_GIL_FROM_BYTES = 32 << 10

_memmove_with_gil = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
)(ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0)


class Buffer:
    """Page-aligned host memory."""

    def __init__(self, nbytes: int) -> None:
        try:
            self.mapping = system.map_memory(nbytes, scratch=True)
        except OSError as error:  # not to be taken for a fault of the disk
            raise MemoryError(f"cannot map {nbytes} bytes") from error
        self.view = memoryview(self.mapping)
        self.address = address_of(self.view)

    def rest(self) -> bool:
        """Say that the contents are not needed. True if the memory now counts as free."""
        return system.lend_back(self.mapping)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def copy_memory(destination: int, source: int, nbytes: int) -> None:
    move = _memmove_with_gil if nbytes < RELEASE_GIL_FROM_BYTES else ctypes.memmove
    move(destination, source, nbytes)


class BufferPool:
    """Chunk buffers for background saves. It holds at most half of what would else be free.

    Filling fresh memory is many times slower than filling it again, so buffers are kept.
    """

    def __init__(self, new_buffer: Callable[[int], Buffer]) -> None:
        self._new_buffer = new_buffer
        self._start_empty()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        self._lock = threading.RLock()
        self._idle: list[Buffer] = []
        self._idle_counts_as_free = False
        self._busy_count = 0

    def take(self, wanted: int) -> list[Buffer]:
        """Up to `wanted` buffers: fewer, or none, when memory is short.

        Call it on the trainer's thread, as a GPU's pool pins them.
        """
        return self._take(wanted)

    def _take(self, wanted: int) -> list[Buffer]:
        with self._lock:
            held = self._busy_count + (0 if self._idle_counts_as_free else len(self._idle))
            allowed = max(0, (_own_free_bytes() // CHUNK_BYTES + held) // 2 - self._busy_count)
            del self._idle[allowed:]
            taken, self._idle = self._idle[:wanted], self._idle[wanted:]
            try:
                while len(taken) < min(wanted, allowed):
                    taken.append(self._new_buffer(CHUNK_BYTES))
            except MemoryError:  # the system knows better: leave it some slack
                del taken[len(taken) // 2 :]
            self._busy_count += len(taken)
            return taken

    def warm(self, nbytes: int) -> None:
        """Have buffers ready for a first save of this size. Any thread may call it."""
        buffers = self._take(-(-nbytes // CHUNK_BYTES))
        try:
            for buffer in buffers:
                ctypes.memset(buffer.address, 0, CHUNK_BYTES)
        finally:
            self.give_back(buffers)

    def clear(self) -> None:
        with self._lock:
            self._idle = []

    def give_back(self, buffers: list[Buffer]) -> None:
        if not buffers:
            return
        with self._lock:
            self._busy_count -= len(buffers)
            self._idle += buffers
            # Lent memory is the first that the system takes, also just to cache the training data.
            # So it is lent only where the trainer may come to need it.
            is_tight = _own_free_bytes() < _AMPLE_TIMES * len(self._idle) * CHUNK_BYTES
            rested = [buffer.rest() for buffer in self._idle] if is_tight else [False]
            self._idle_counts_as_free = all(rested)


def _own_free_bytes() -> int:
    return max(0, memory.free_bytes() - _HEADROOM_BYTES) // memory.local_rank_count()
