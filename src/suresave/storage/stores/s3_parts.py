"""Sends a file's parts on many connections at once, without holding them in memory.

The pipeline goes ahead, and seals and checksums each chunk. Only the format's own bytes are kept of
it. A connection then takes the data from its source, a slice at a time, as often as it has to. So
neither the size of a part nor their number costs memory.
"""

import base64
import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from suresave.errors import CheckpointError
from suresave.storage import memory
from suresave.storage.background import Snapshot
from suresave.storage.buffers import CHUNK_BYTES, Buffer
from suresave.storage.pipeline import Contents, Payload, stream
from suresave.storage.stores.s3_client import CONNECTIONS, is_silence
from suresave.storage.stores.store import chain_of
from suresave.storage.threads import Condition, try_to_start

MOST_PARTS = 10_000
_SLICE_BYTES = 512 << 10
_SLOW_PIECE_BYTES = 64 << 10
_QUICK_SECONDS = 0.25
_LARGER_PARTS_FROM_BYTES = 1 << 30  # fewer requests, and still two for each connection
_KEPT_BYTES = 48 << 20
_MOST_GAPS = 1000  # a chunk of more and smaller tensors is kept whole


def part_bytes_for(nbytes: int) -> int:
    """Equal parts, as R2 demands, of whole chunks."""
    return max(1, -(-nbytes // (MOST_PARTS * CHUNK_BYTES))) * CHUNK_BYTES


class SourceChanged(CheckpointError):
    pass


class _Chunk(NamedTuple):
    start: int
    stop: int
    kept: list[tuple[int, memoryview]]  # by offset: all of it, or what its source does not have
    source: Payload[Any] | None


class Body:
    """Bytes as botocore takes them: a file that can start again."""

    def __init__(self, nbytes: int, crc: int, slices: Callable[[], Iterator[memoryview]]) -> None:
        self._nbytes, self._crc, self._slices = nbytes, crc, slices
        self._md5 = b""
        self._pieces = iter(list[memoryview]())

    def require_unchanged(self, also: Callable[[memoryview], object] = len) -> None:
        crc = 0
        for view in self._slices():
            crc = crc32(view, crc)
            also(view)
        if crc != self._crc:
            words = "The data changed while it was sent.\nLet nothing change it during a save."
            raise SourceChanged("file-locked", words)

    @property
    def md5(self) -> bytes:
        if not self._md5:
            self.require_unchanged((digest := hashlib.md5(usedforsecurity=False)).update)
            self._md5 = digest.digest()
        return self._md5

    def checksum(self, with_crc: bool) -> dict[str, str]:
        if with_crc:
            return {"ChecksumCRC32": base64.b64encode(self._crc.to_bytes(4, "big")).decode()}
        return {"ContentMD5": base64.b64encode(self.md5).decode()}

    def __len__(self) -> int:
        return self._nbytes

    def seek(self, offset: int) -> "Body":
        self._pieces = _pieces_of(self._slices())
        return self

    def read(self, nbytes: int = -1) -> memoryview | bytes:
        return next(self._pieces, b"")


def _pieces_of(slices: Iterator[memoryview]) -> Iterator[memoryview]:
    """A timeout is for one piece, so on a slow link they are small."""
    step = _SLOW_PIECE_BYTES
    for view in slices:
        for at in range(0, len(view), _SLICE_BYTES):
            began, stop = time.monotonic(), min(at + _SLICE_BYTES, len(view))
            yield from (view[start : start + step] for start in range(at, stop, step))
            step = _SLICE_BYTES if time.monotonic() - began < _QUICK_SECONDS else _SLOW_PIECE_BYTES


class Parts:
    """One pass over `contents`, to which it is the `pipeline.Sink`.

    Without `refill`, or a source that allows it, chunks are copied, and fewer are sent at once.
    """

    in_order = on_calling_thread = True

    def __init__(self, contents: Contents, *, refill: bool) -> None:
        self.nbytes, self.hold = contents.nbytes, contents.hold
        self.new_framer, self.new_buffer = contents.new_framer, contents.new_buffer
        self._contents = source = contents
        self._part_bytes = part_bytes_for(contents.nbytes)
        if is_large := self._part_bytes > _KEPT_BYTES:
            refill = True
        if isinstance(contents, Snapshot) and is_large and contents.hold():
            source = contents.live
        self._source = None
        if isinstance(source, Payload) and refill and (source.refills_cheaply or is_large):
            self._source = source
            if self.nbytes >= _LARGER_PARTS_FROM_BYTES:
                self._part_bytes = max(self._part_bytes, 2 * CHUNK_BYTES)
        self._chunks, self._crc = list[_Chunk](), 0
        self._kept_bytes: dict[int, int] = {}  # by the number of each unfinished part
        self._buffers: list[Buffer] = []
        self._errors: list[BaseException] = []
        self._filling, self._sending = set[int](), set[int]()  # threads
        self._connections = CONNECTIONS
        self._has_threads = not memory.is_starved()
        self._lock = threading.Lock()
        self._changed = Condition()

    def run(self, send: Callable[[int, Body], None]) -> None:
        """`send` gets each part's number and body, on a thread of its own.

        Afterwards nothing reads the source any more, but a request that hangs is not waited for.
        """
        self._send = send
        try:
            stream(self, self)
            self._await(lambda: not self._kept_bytes)
        finally:
            self._errors = [CancelledError()]
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._filling)
            self._buffers.clear()
            del self._send  # or a cycle would keep the source alive

    def chunk(self, start: int, stop: int, scratch: Callable[[], Buffer]) -> memoryview:
        def noted_scratch() -> Buffer:
            self._stays = False
            return scratch()

        self._stays = True
        return self._contents.chunk(start, stop, noted_scratch)

    def write(self, offset: int, data: memoryview) -> None:
        number, stop = offset // self._part_bytes + 1, offset + len(data)
        gaps = _gaps(self._source, offset, stop) if self._source else [(0, len(data))]
        if len(gaps) > _MOST_GAPS:
            gaps = [(0, len(data))]
        nbytes = 0 if self._stays else sum(end - begin for begin, end in gaps)

        def has_room() -> bool:
            kept = self._kept_bytes.copy()
            fits = sum(kept.values()) + nbytes <= _KEPT_BYTES and len(kept) <= CONNECTIONS
            return fits or kept.keys() <= {number}

        self._await(has_room)
        self._kept_bytes[number] = self._kept_bytes.get(number, 0) + nbytes
        if self._stays or nbytes == len(data):
            whole = data if self._stays else memoryview(bytes(data))
            self._chunks.append(_Chunk(offset, stop, [(offset, whole)], None))
        else:
            kept = [(offset + begin, memoryview(bytes(data[begin:end]))) for begin, end in gaps]
            self._chunks.append(_Chunk(offset, stop, kept, self._source))
        self._crc = crc32(data, self._crc)
        if stop in (number * self._part_bytes, self.nbytes):
            chunks, crc, self._chunks, self._crc = self._chunks, self._crc, [], 0
            body = Body(stop - chunks[0].start, crc, partial(self._slices, chunks))
            work = partial(self._send_part, number, body, chunks)
            thread = threading.Thread(target=work, name="suresave", daemon=True)
            if not (self._has_threads and try_to_start(thread)):
                work()

    @contextmanager
    def connection(self) -> Iterator[None]:
        """Surrounds one request. On a link so slow that some starve, fewer share it."""

        def enter() -> bool:
            with self._lock:
                if is_free := len(self._sending) < self._connections:
                    self._sending.add(threading.get_ident())
                return is_free

        try:
            self._await(lambda: threading.get_ident() in self._sending or enter())
            yield
            self._connections = min(self._connections + 1, CONNECTIONS)
        except Exception as error:
            if is_silence(chain_of(error, None)):
                self._connections = max(self._connections // 2, 1)
            raise
        finally:
            self._sending.discard(threading.get_ident())
            self._changed.notify_all()

    def _await(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._errors or condition())
        if errors := self._errors:
            raise errors[0]

    def _send_part(self, number: int, body: Body, chunks: list[_Chunk]) -> None:
        try:
            self._send(number, body)
            chunks.clear()  # now, whatever still refers to the body
            del self._kept_bytes[number]
        except BaseException as error:
            self._errors.append(error)
        self._changed.notify_all()

    def _slices(self, chunks: list[_Chunk]) -> Iterator[memoryview]:
        buffer = None
        try:
            for chunk in chunks:
                for start in range(chunk.start, chunk.stop, _SLICE_BYTES):
                    stop = min(start + _SLICE_BYTES, chunk.stop)
                    self._await(lambda: True)
                    if chunk.source is None:
                        view = chunk.kept[0][1][start - chunk.start : stop - chunk.start]
                    else:
                        with self._lock:
                            buffer = buffer or (self._buffers.pop() if self._buffers else None)
                        buffer = buffer or chunk.source.new_buffer(_SLICE_BYTES)
                        view = self._refill(chunk.source, chunk.kept, buffer, start, stop)
                    yield view
        except Exception as error:  # botocore would take it for a fault of the connection
            self._errors.append(error)
            raise
        finally:
            if buffer is not None:
                self._buffers.append(buffer)

    def _refill(
        self,
        source: Payload[Any],
        kept: list[tuple[int, memoryview]],
        buffer: Buffer,
        start: int,
        stop: int,
    ) -> memoryview:
        self._filling.add(threading.get_ident())
        try:
            self._await(lambda: True)
            source.fill(buffer, start, stop)
        finally:
            self._filling.discard(threading.get_ident())
            if self._errors:
                self._changed.notify_all()
        for at, data in kept:
            if (begin := max(at, start)) < (end := min(at + len(data), stop)):
                buffer.view[begin - start : end - start] = data[begin - at : end - at]
        return buffer.view[: stop - start]


def _gaps(source: Payload[Any], start: int, stop: int) -> list[tuple[int, int]]:
    """The ranges of a chunk that are left to its framer."""
    edges = [edge for _, _, at, nbytes in source.pieces(start, stop) for edge in (at, at + nbytes)]
    edges = [0, *edges, stop - start]
    return [gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]]
