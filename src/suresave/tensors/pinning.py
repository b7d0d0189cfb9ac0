"""Pinned host memory, which a GPU copies into by itself at the speed of its bus.

It is our own, registered with CUDA, as torch's allocator would keep each block that is freed.
Pinning or unpinning breaks a CUDA graph capture on any other thread. So both happen only within
the trainer's call, and a buffer that a writer drops stays mapped and pinned until the next one.
"""

import copy
import ctypes
import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from suresave.storage import activity, memory, pipeline
from suresave.storage.buffers import CHUNK_BYTES, Buffer, BufferPool
from suresave.storage.workers import in_time

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class _Registration(NamedTuple):
    # CUDA would take whatever is next mapped at a registered address for the old pages.
    mapping: mmap.mmap
    buffer: "weakref.ref[Buffer]"
    device: torch.device


class PinnedMemory:
    """All that this process has pinned, in buffers of `CHUNK_BYTES`."""

    def __init__(self) -> None:
        self._start_empty()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _start_empty(self) -> None:
        self._lock = threading.RLock()
        self._registered: dict[int, _Registration] = {}
        self._most_count = math.inf  # until CUDA refuses one
        self._pools: dict[torch.device, BufferPool] = {}
        self._scratch: list[Buffer] = []
        self._scratch_count = 0

    def _disown(self) -> None:
        # A child lacks these mappings, and must never unmap what it has put in their place.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._registered))
        self._start_empty()

    def holds(self, buffer: Buffer) -> bool:
        return buffer.address in self._registered

    def pool(self, device: torch.device) -> BufferPool:
        """Its `take` pins. Its `warm` and `give_back` make no call to CUDA."""
        if device not in self._pools:
            self._pools[device] = _PinningPool(self, device)
        return self._pools[device]

    def drop_pool(self, device: torch.device) -> None:
        if pool := self._pools.pop(device, None):
            pool.clear()
            self.unpin_dropped()

    def prepare_scratch(self, device: torch.device, nbytes: int) -> None:
        """Pin a buffer for each thread that will write a file of this size. They are kept."""
        with self._lock:
            while self._scratch_count < min(pipeline.THREADS, -(-nbytes // CHUNK_BYTES)):
                try:
                    buffer = Buffer(CHUNK_BYTES)
                except MemoryError:
                    return
                self.pin(device, [buffer])
                if not self.holds(buffer):
                    return
                self._scratch.append(buffer)
                self._scratch_count += 1

    def scratch(self, nbytes: int) -> Buffer:
        """For any thread. It is ordinary memory if all the pinned ones are in use."""
        try:
            buffer = self._scratch.pop()
        except IndexError:
            return Buffer(nbytes)
        lent = copy.copy(buffer)
        weakref.finalize(lent, self._scratch.append, buffer)
        return lent

    def pin(self, device: torch.device, buffers: Sequence[Buffer]) -> None:
        """As many as the limit allows. The others work too, but more slowly."""
        with self._lock:
            allowed = min(self._most_count, memory.pinnable_bytes() // CHUNK_BYTES)
            for buffer in buffers:
                has_room = len(self._registered) < allowed
                if has_room and not self.holds(buffer) and not self._register(device, buffer):
                    # The system's limit is lower. Leave half of it to the DataLoader, for good.
                    self._most_count = len(self._registered) // 2
                    for each in filter(self.holds, reversed(buffers)):
                        if len(self._registered) > self._most_count:
                            self._unregister(each.address)
                    return

    def unpin_dropped(self) -> None:
        with self._lock:
            for address, registration in list(self._registered.items()):
                if registration.buffer() is None:
                    self._unregister(address)

    def _register(self, device: torch.device, buffer: Buffer) -> bool:
        address = buffer.address
        self._registered[address] = _Registration(buffer.mapping, weakref.ref(buffer), device)
        # After a fork, an old kernel would move us to new pages and leave the GPU on the old ones.
        _advise(buffer.mapping, "MADV_DONTFORK")
        if not (is_pinned := _call(device, "cudaHostRegister", address, CHUNK_BYTES, _PORTABLE)):
            self._forget(address)
        return is_pinned

    def _unregister(self, address: int) -> None:
        if _call(self._registered[address].device, "cudaHostUnregister", address):
            self._forget(address)

    def _forget(self, address: int) -> None:
        _advise(self._registered[address].mapping, "MADV_DOFORK")
        del self._registered[address]


class _PoolBuffer(Buffer):
    def rest(self) -> bool:
        return False  # the system cannot take pinned pages


class _PinningPool(BufferPool):
    def __init__(self, pinned: PinnedMemory, device: torch.device) -> None:
        super().__init__(_PoolBuffer)
        self._pinned = pinned
        self._device = device

    def take(self, wanted: int) -> list[Buffer]:
        self._pinned.unpin_dropped()  # first, so that they count as free
        buffers = super().take(wanted)
        try:
            self._pinned.unpin_dropped()
            self._pinned.pin(self._device, buffers)
        except BaseException:
            self.give_back(buffers)
            raise
        return buffers


def _call(device: torch.device, function: str, *arguments: int) -> bool:
    """Whether it succeeded.

    CUDA keeps a failure as the thread's last error, which torch would raise at the trainer's next
    kernel and has no call to clear. So the caller waits while a thread of its own makes the call.
    """

    def succeeds() -> bool:
        try:
            with torch.cuda.device(device):  # or it would make a context on device 0
                return not int(getattr(torch.cuda.cudart(), function)(*arguments))
        except Exception:
            return False

    with activity.doing("waiting for the device"):
        return in_time(succeeds, math.inf)


def _advise(mapping: mmap.mmap, name: str) -> None:
    with suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, name))


pinned = PinnedMemory()
