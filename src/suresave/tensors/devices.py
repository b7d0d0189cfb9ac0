"""Copies from a device into host buffers, and allocates nothing on the device."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from suresave.storage import activity
from suresave.storage.buffers import Buffer

_MOST_STORAGES_ON_HOST = 4  # those of which only some chunks are copied so far

_distrusted: dict[torch.device, str] = {}


class Piece(NamedTuple):
    storage: torch.UntypedStorage
    storage_offset: int
    buffer_offset: int
    nbytes: int


class PinnedBuffer(Buffer):
    """Memory that a GPU copies into by itself, at the speed of its bus."""

    def __init__(self, nbytes: int) -> None:
        self.tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.address = self.tensor.data_ptr()
        self.view = memoryview((ctypes.c_ubyte * nbytes).from_address(self.address)).cast("B")

    def rest(self) -> bool:
        return False


class Lane:
    """The way out of any device, as torch.save takes it. Make it on the caller's thread.

    It copies a whole storage at a time, as not every back end heeds the offsets of a copy: MPS
    before torch 2.1.1 ignores the destination's (pytorch#109557).
    """

    _one_at_a_time = threading.RLock()  # not every back end is thread-safe

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_host: dict[int, torch.UntypedStorage] = {}
        self._bytes_left: dict[int, int] = {}
        # Other threads have other streams, which would not wait for the caller's work.
        if synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
            synchronize(*(() if device.type == "mps" else (device,)))

    def copy(self, buffer: Buffer, pieces: Sequence[Piece], *, wait: bool) -> None:
        with self._one_at_a_time, activity.doing("waiting for the device"):
            for storage, storage_offset, buffer_offset, nbytes in pieces:
                key = id(storage)
                if key not in self._on_host:
                    while len(self._on_host) >= _MOST_STORAGES_ON_HOST:
                        del self._on_host[next(iter(self._on_host))]
                    self._on_host[key], self._bytes_left[key] = _to_host(storage), storage.nbytes()
                source = self._on_host[key].data_ptr() + storage_offset
                ctypes.memmove(buffer.address + buffer_offset, source, nbytes)
                self._bytes_left[key] -= nbytes
                if self._bytes_left[key] <= 0:
                    del self._on_host[key]

    def fence(self) -> None:
        """Make the caller's further work on the device wait for the copies that are queued."""

    def drain(self) -> None:
        """Wait for the copies that were queued before `fence`."""


class CudaLane(Lane):
    """Copies on a side stream, which starts behind all that the caller has queued so far."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _side_stream(device)
        self._fenced: Any = None
        self._caller_done = torch.cuda.current_stream(device).record_event()

    def copy(self, buffer: Buffer, pieces: Sequence[Piece], *, wait: bool) -> None:
        # A new thread is on device 0, and must not make a context there.
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(self._stream),
            activity.doing("waiting for the device"),
        ):
            self._stream.wait_event(self._caller_done)
            try:
                _copy_pieces(buffer, pieces, non_blocking=isinstance(buffer, PinnedBuffer))
            finally:  # the buffer may not be reused while copies into it are queued
                if wait:
                    self._mark().synchronize()

    def fence(self) -> None:
        self._fenced = self._mark()
        torch.cuda.current_stream(self.device).wait_event(self._fenced)

    def drain(self) -> None:
        if self._fenced is not None:
            with torch.cuda.device(self.device), activity.doing("waiting for the device"):
                self._fenced.synchronize()

    def _mark(self) -> Any:
        return self._stream.record_event(torch.cuda.Event(blocking=True))  # sleeps, not spins


def lane_for(device: torch.device) -> Lane | None:
    """None for memory that the host reads directly."""
    if device.type == "cpu":
        return None
    return CudaLane(device) if device.type == "cuda" else Lane(device)


def distrusted() -> dict[torch.device, str]:
    """The devices whose fast path has failed its check and is no longer used, each with why."""
    return dict(_distrusted)


def pinned_buffer(nbytes: int) -> Buffer:
    """For the current device. Ordinary memory, which is slower, if none can be pinned."""
    try:
        return PinnedBuffer(nbytes)
    except RuntimeError:
        return Buffer(nbytes)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    # One is enough, as copies to the host take turns on the bus anyway.
    return torch.cuda.Stream(device)


def _to_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage.cpu()  # type: ignore[no-any-return]


def _copy_pieces(buffer: Buffer, pieces: Sequence[Piece], *, non_blocking: bool) -> None:
    # Only in inference mode may a buffer be written whichever mode it was made in.
    with torch.inference_mode():
        if isinstance(buffer, PinnedBuffer):
            host = buffer.tensor
        else:
            host = torch.frombuffer(buffer.view, dtype=torch.uint8)
        for storage, storage_offset, buffer_offset, nbytes in pieces:
            source = torch.empty(0, dtype=torch.uint8, device=storage.device)
            source.set_(storage, storage_offset, (nbytes,), (1,))
            _transfer(host[buffer_offset : buffer_offset + nbytes], source, non_blocking)


def _transfer(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    destination.copy_(source, non_blocking=non_blocking)
