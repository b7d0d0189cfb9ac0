"""Copies from a device into host buffers, and allocates nothing on the device.

No call to CUDA may outlast the trainer's call to us. From any thread, even a wait for an event
breaks a CUDA graph that the trainer has gone on to capture.
"""

import ctypes
import functools
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from suresave import events
from suresave.storage import activity
from suresave.storage.buffers import Buffer
from suresave.tensors import pinning

_MOST_STORAGES_ON_HOST = 4  # those of which only some chunks are copied so far
_TRUSTED_FROM_BYTES = 64 << 20  # a first save of a few numbers proves little
_COMPARED_BYTES = 1 << 20  # at a time
_POLL_SECONDS = 0.01

_confirmed_bytes: Counter[torch.device] = Counter()
_distrusted: dict[torch.device, str] = {}


class Piece(NamedTuple):
    storage: torch.UntypedStorage
    storage_offset: int
    buffer_offset: int
    nbytes: int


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
        if is_cuda(device):  # not for the whole device, on which a collective may be stuck
            with torch.cuda.device(device), activity.doing("waiting for the device"):
                torch.cuda.current_stream(device).synchronize()
        elif synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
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

    def drain(self) -> None:
        """Wait for the copies that were only queued."""


class CudaLane(Lane):
    """Copies on a side stream, which starts behind all that the caller has queued so far.

    In a device's first save, each chunk is compared with torch's own copy before it is handed on.
    After a mismatch or an error, that chunk and all later ones take the plain way.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_trusted = _confirmed_bytes[device] >= _TRUSTED_FROM_BYTES
        self._queued: list[tuple[Buffer, Sequence[Piece]]] = []
        self._plain: Lane | None = None
        self._callers = torch.cuda.current_stream(device)
        self._side = _side_stream(device)
        self._side.wait_event(self._callers.record_event())

    def copy(self, buffer: Buffer, pieces: Sequence[Piece], *, wait: bool) -> None:
        if self.device in _distrusted:
            problem = _distrusted[self.device]
        elif not (problem := self._try_to_copy(buffer, pieces, wait or not self._is_trusted)):
            return
        self._copy_plainly([(buffer, pieces)], problem)

    def drain(self) -> None:
        if not self._queued:
            return
        try:
            with self._on(self._side):
                self._wait()
        except Exception as error:
            self._copy_plainly(self._queued, _brief(error))
        self._queued = []

    def _try_to_copy(self, buffer: Buffer, pieces: Sequence[Piece], wait: bool) -> str:
        """Returns what went wrong, if anything."""
        try:
            with self._on(self._side):
                try:
                    if not wait:
                        self._queued.append((buffer, pieces))
                    _copy_pieces(buffer, pieces)
                except BaseException:
                    wait = True
                    raise
                finally:  # the buffer may not be reused while copies into it are queued
                    if wait:
                        self._wait()
            if not self._is_trusted:
                with self._on(self._callers):
                    if not all(_equals_torchs_copy(buffer, piece) for piece in pieces):
                        return "its bytes differ from torch's own copy"
                with self._one_at_a_time:
                    _confirmed_bytes[self.device] += sum(piece.nbytes for piece in pieces)
        except Exception as error:
            return _brief(error)
        return ""

    def _copy_plainly(self, copies: Sequence[tuple[Buffer, Sequence[Piece]]], why: str) -> None:
        with self._one_at_a_time, self._on(self._callers):
            self._plain = self._plain or Lane(self.device)
            for buffer, pieces in copies:
                self._plain.copy(buffer, pieces, wait=True)
        _distrust(self.device, why)  # only now: if that fails too, the device is at fault

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        # A new thread is on device 0, and must not make a context there.
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(stream),
            activity.doing("waiting for the device"),
        ):
            yield

    def _wait(self) -> None:
        self._side.record_event(torch.cuda.Event(blocking=True)).synchronize()  # sleeps, not spins


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def lane_for(device: torch.device) -> Lane | None:
    """None for memory that the host reads directly."""
    if not is_cuda(device):
        return None if device.type == "cpu" else Lane(device)
    if device in _distrusted:
        pinning.pinned.drop_pool(device)
        return Lane(device)
    try:
        return CudaLane(device)
    except Exception as error:
        lane = Lane(device)
        _distrust(device, _brief(error))
        return lane


def distrusted() -> dict[torch.device, str]:
    """The devices whose fast path has failed its check and is no longer used, each with why."""
    return dict(_distrusted)


def backends() -> dict[str, Any]:
    """By type, torch's module for each kind of numbered device that the program has started."""
    modules = {kind: getattr(torch, kind, None) for kind in ("cuda", "xpu")}
    return {kind: module for kind, module in modules.items() if module and module.is_initialized()}


def in_use(backend: Any) -> list[int]:
    """The devices that hold tensors: the current one, and then the fullest. It makes no context."""
    current = backend.current_device()
    with suppress(AttributeError, RuntimeError):  # not every allocator keeps count
        held = {index: backend.memory_allocated(index) for index in range(backend.device_count())}
        return sorted(filter(held.get, held), key=lambda index: (index != current, -held[index]))
    return [current]


def finish_within(seconds: float) -> bool:
    """Whether the devices get through what this thread has queued. A wait could not be given up."""
    streams = [each.current_stream(index) for each in backends().values() for index in in_use(each)]
    deadline = time.monotonic() + seconds
    while not all(stream.query() for stream in streams):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _distrust(device: torch.device, why: str) -> None:
    with Lane._one_at_a_time:
        if device in _distrusted:
            return
        _distrusted[device] = why
    events.warning(
        "internal-error",
        f"The fast copy from {device} has failed: {why}.\n"
        "This save and all later ones of this process copy as torch.save does. That is slower, and "
        "holds a few whole tensors in host memory. Please report it, with the output of "
        "`suresave doctor`.",
    )


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")


@functools.cache
def _side_stream(device: torch.device) -> Any:
    # One is enough, as copies to the host take turns on the bus anyway.
    return torch.cuda.Stream(device)


def _to_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage.cpu()  # type: ignore[no-any-return]


def _equals_torchs_copy(buffer: Buffer, piece: Piece) -> bool:
    storage, storage_offset, buffer_offset, nbytes = piece
    crc, stop = 0, storage_offset + nbytes
    for start in range(storage_offset, stop, _COMPARED_BYTES):
        part = _to_host(storage[start : min(start + _COMPARED_BYTES, stop)])
        crc = crc32((ctypes.c_ubyte * part.nbytes()).from_address(part.data_ptr()), crc)
    return crc == crc32(buffer.view[buffer_offset : buffer_offset + nbytes])


def _copy_pieces(buffer: Buffer, pieces: Sequence[Piece]) -> None:
    host = torch.frombuffer(buffer.view, dtype=torch.uint8)
    non_blocking = pinning.pinned.holds(buffer)
    for storage, storage_offset, buffer_offset, nbytes in pieces:
        source = torch.empty(0, dtype=torch.uint8, device=storage.device)
        source.set_(storage, storage_offset, (nbytes,), (1,))
        _transfer(host[buffer_offset : buffer_offset + nbytes], source, non_blocking)


def _transfer(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    destination.copy_(source, non_blocking=non_blocking)
