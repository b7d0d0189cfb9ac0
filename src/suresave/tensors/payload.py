"""Fills a file's chunks from storages, wherever they live."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from suresave.errors import CheckpointError
from suresave.storage.buffers import RELEASE_GIL_FROM_BYTES, Buffer, BufferPool, copy_memory
from suresave.storage.pipeline import Framer, Payload
from suresave.tensors import devices, pinning
from suresave.tensors.large_values import SplicedPickle

# Bytes, or a storage with its device and the offset in it at which the data starts.
Source = memoryview | SplicedPickle | tuple[torch.UntypedStorage, torch.device, int]

_plain_pool = BufferPool(Buffer)


class TensorPayload(Payload[Source]):
    """Make it on the caller's thread: it reads what that thread has computed up to then."""

    def __init__(
        self,
        nbytes: int,
        sources: Sequence[Source],
        offsets: Sequence[int],
        sizes: Sequence[int],
        new_framer: Callable[[], Framer | None] = lambda: None,
    ) -> None:
        super().__init__(nbytes, sources, offsets, sizes, new_framer)
        used = {s[1] for s, size in zip(sources, sizes, strict=True) if size and type(s) is tuple}
        self._lanes = {device: lane for device in used if (lane := devices.lane_for(device))}
        on_cuda = (d for d, lane in self._lanes.items() if isinstance(lane, devices.CudaLane))
        self._cuda_device = next(on_cuda, None)
        if self._cuda_device is not None:
            pinning.pinned.prepare_scratch(self._cuda_device, nbytes)
        self._waits = True
        # Any other lane would fetch a whole storage for each slice.
        self.refills_cheaply = all(
            isinstance(lane, devices.CudaLane) for lane in self._lanes.values()
        )

    @property
    def pool(self) -> BufferPool:
        """Where a background save of this payload gets its buffers."""
        return _plain_pool if self._cuda_device is None else pinning.pinned.pool(self._cuda_device)

    def new_buffer(self, nbytes: int) -> Buffer:
        return Buffer(nbytes) if self._cuda_device is None else pinning.pinned.scratch(nbytes)

    def fill(self, buffer: Buffer, start: int, stop: int) -> None:
        lanes, on_devices = self._lanes, dict[torch.device, list[devices.Piece]]()
        for index, skipped, at, nbytes in self.pieces(start, stop):
            source = self.sources[index]
            if isinstance(source, memoryview):
                _copy_view(buffer, at, source[skipped : skipped + nbytes], nbytes)
                continue
            if isinstance(source, SplicedPickle):
                source.read_into(skipped, buffer.view[at : at + nbytes])
                continue
            storage, device, base = source
            offset = base + skipped
            # Checked again, as another thread may have freed it since the plan.
            if offset + nbytes > storage.nbytes():
                raise CheckpointError(
                    "hollow-tensor",
                    "A tensor's storage was freed while it was being saved. Nothing may resize or "
                    "reshard the state during a save.",
                )
            if lanes and device in lanes:
                on_devices.setdefault(device, []).append(devices.Piece(storage, offset, at, nbytes))
            else:
                copy_memory(buffer.address + at, storage.data_ptr() + offset, nbytes)
        for device, pieces in on_devices.items():
            lanes[device].copy(buffer, pieces, wait=self._waits)

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Within this, a fill only queues its device copies. They are done when it ends."""
        self._waits = False
        try:
            yield
        finally:
            self._waits = True
            for lane in self._lanes.values():
                lane.drain()

    def let_go(self) -> None:
        """Stop keeping the storages alive. No fill can follow."""
        self.sources = ()


def _copy_view(buffer: Buffer, at: int, view: memoryview, nbytes: int) -> None:
    if nbytes < RELEASE_GIL_FROM_BYTES or view.nbytes != nbytes or not view.c_contiguous:
        buffer.view[at : at + nbytes] = view
        return
    # ctypes itself gives no address of read-only memory.
    described = (ctypes.c_void_p * 16)()  # a Py_buffer, which starts with the address
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), described, 0)
    try:
        ctypes.memmove(buffer.address + at, described[0] or 0, nbytes)
    finally:
        ctypes.pythonapi.PyBuffer_Release(described)
