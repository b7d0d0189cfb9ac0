"""Streams a file: cuts it into chunks, which a few threads fill, frame and write.

`Contents` gives the chunks, a `Framer` adds a format's own bytes, and a `Sink` takes them.
"""

import errno
import io
import os
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

from suresave.errors import CheckpointError
from suresave.storage import memory
from suresave.storage.buffers import CHUNK_BYTES, Buffer
from suresave.storage.os import system
from suresave.storage.reading import BLOCK_BYTES, Extent, open_reader
from suresave.storage.threads import Condition
from suresave.storage.workers import Workers

THREADS = 4
# Direct I/O leaves the page cache to the training data. A small file is quicker through the cache.
_DIRECT_FROM_BYTES = 32 << 20
_FROM_CONTENTS = "_is_from_contents"

Source = TypeVar("Source")
Piece = bytes | Extent


class Framer(Protocol):
    """Adds a format's own bytes, such as headers and checksums, to chunks that hold their data."""

    def prepare(self, start: int, chunk: memoryview) -> Any:
        """The part that needs no other chunk. Called in any order, on several threads at once."""

    def seal(self, start: int, chunk: memoryview, prepared: Any) -> None:
        """The rest. Called for one chunk at a time, in the file's order."""


class Contents(Protocol):
    """The bytes of a file, a chunk at a time."""

    @property
    def nbytes(self) -> int: ...

    def new_framer(self) -> Framer | None: ...

    def new_buffer(self, nbytes: int) -> Buffer: ...

    def chunk(self, start: int, stop: int, scratch: Callable[[], Buffer]) -> memoryview:
        """The data of one chunk: where it lies already, or copied into `scratch()`."""

    def hold(self) -> bool:
        """Keep all data available for further passes. False if some of it is gone already."""


class Sink(Protocol):
    in_order: bool
    on_calling_thread: bool

    def write(self, offset: int, data: memoryview) -> None: ...


def stream(contents: Contents, sink: Sink) -> None:
    """Write all of `contents`. When this returns or raises, nothing is writing any more."""
    chunk_count = -(-contents.nbytes // CHUNK_BYTES)
    alone = chunk_count <= 1 or sink.on_calling_thread or memory.is_starved()
    one_pass = _Pass(contents, sink)
    Workers(one_pass.work, one_pass.stop, 0 if alone else min(THREADS, chunk_count) - 1).run()


def gather(contents: Contents) -> bytes:
    """All of it at once, which is for small contents."""
    sink = OrderedSink((file := io.BytesIO()).write)
    stream(contents, sink)
    return file.getvalue()


class OrderedSink:
    in_order = on_calling_thread = True

    def __init__(self, write: Callable[[memoryview], object]) -> None:
        self._write = write

    def write(self, offset: int, data: memoryview) -> None:
        self._write(data)


def is_from_contents(error: Exception) -> bool:
    """Whether `stream` got it from the data's side, so that the sink is not to blame."""
    return _FROM_CONTENTS in vars(error)


class _Pass:
    def __init__(self, contents: Contents, sink: Sink) -> None:
        self._contents = contents
        self._sink = sink
        self._framer = contents.new_framer()
        self._claiming = threading.Lock()
        self._changed = Condition()
        self._unclaimed = 0  # the offset of the next chunk to fill
        self._turn = 0  # the offset of the next chunk to seal
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._changed.notify_all()

    def work(self) -> None:
        contents, sink, framer = self._contents, self._sink, self._framer
        buffer = None

        def scratch() -> Buffer:
            nonlocal buffer
            buffer = buffer or contents.new_buffer(min(CHUNK_BYTES, contents.nbytes))
            return buffer

        while (start := self._claim()) is not None:
            stop = min(start + CHUNK_BYTES, contents.nbytes)
            try:
                chunk = contents.chunk(start, stop, scratch)
                prepared = framer.prepare(start, chunk) if framer else None
                if not self._await_turn(start):
                    return
                if framer:
                    framer.seal(start, chunk, prepared)
            except Exception as error:
                vars(error)[_FROM_CONTENTS] = True
                raise
            if sink.in_order:
                sink.write(start, chunk)
            self._pass_turn(stop)
            if not sink.in_order:
                sink.write(start, chunk)

    def _claim(self) -> int | None:
        with self._claiming:
            if self._stopped or self._unclaimed >= self._contents.nbytes:
                return None
            self._unclaimed += CHUNK_BYTES
            return self._unclaimed - CHUNK_BYTES

    def _await_turn(self, start: int) -> bool:
        self._changed.wait_for(lambda: self._stopped or self._turn == start)
        return not self._stopped

    def _pass_turn(self, start: int) -> None:
        self._turn = start
        self._changed.notify_all()


class Payload(ABC, Generic[Source]):
    """Sources in the file's order (a `Contents`). A subclass knows how to copy from them."""

    refills_cheaply = True  # any small range, in any order, a second time

    def __init__(
        self,
        nbytes: int,
        sources: Sequence[Source],
        offsets: Sequence[int],
        sizes: Sequence[int],
        new_framer: Callable[[], Framer | None] = lambda: None,
    ) -> None:
        self.nbytes = nbytes
        self.sources = sources
        self.offsets = offsets
        self.sizes = sizes
        self.make_framer = new_framer

    @abstractmethod
    def fill(self, buffer: Buffer, start: int, stop: int) -> None:
        """Copy each of `pieces(start, stop)` into the buffer."""

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """For each source in the range: its index, offsets in it and in the chunk, and length."""
        offsets, sizes = self.offsets, self.sizes
        for index in range(max(0, bisect_right(offsets, start) - 1), bisect_right(offsets, stop)):
            begin = offset = offsets[index]
            end = offset + sizes[index]
            if begin < start:
                begin = start
            if end > stop:
                end = stop
            if begin < end:
                yield index, begin - offset, begin - start, end - begin

    def new_framer(self) -> Framer | None:
        return self.make_framer()

    def new_buffer(self, nbytes: int) -> Buffer:
        return Buffer(nbytes)

    def chunk(self, start: int, stop: int, scratch: Callable[[], Buffer]) -> memoryview:
        buffer = scratch()
        self.fill(buffer, start, stop)
        return buffer.view[: stop - start]

    def hold(self) -> bool:
        return True


class FileSink:
    """Takes `nbytes` from offset `start` on (a `Sink`).

    In order, it writes at the descriptor's own position, and a kill leaves a clean prefix.
    """

    on_calling_thread = False

    def __init__(self, fd: int, nbytes: int, *, start: int = 0, in_order: bool) -> None:
        self.in_order = in_order or not system.has_positional_io
        self._fd = fd
        self._start = start
        self._nbytes = nbytes
        self._direct = (
            not self.in_order and nbytes >= _DIRECT_FROM_BYTES and system.set_direct(fd, True)
        )
        self._tail = b""
        self._written: list[int] = []

    @property
    def missing_bytes(self) -> int:
        return self._nbytes - sum(self._written)

    def write(self, offset: int, data: memoryview) -> None:
        if self._direct and (odd := len(data) % BLOCK_BYTES):
            data, self._tail = data[:-odd], bytes(data[-odd:])
        self._write_all(self._start + offset, data)
        if not self._direct and self._nbytes >= _DIRECT_FROM_BYTES:
            system.start_write_back(self._fd, self._start + offset, len(data))

    def finish(self) -> None:
        """Write what direct I/O could not, and check the length."""
        stop = self._start + self._nbytes
        if self._tail:
            system.set_direct(self._fd, False)
            self._write_all(stop - len(self._tail), memoryview(self._tail))
        arrived = min(sum(self._written), os.fstat(self._fd).st_size - self._start)
        if arrived != self._nbytes:
            raise OSError(errno.EIO, f"only {arrived:,} of {self._nbytes:,} bytes arrived")

    def _write_all(self, offset: int, data: memoryview) -> None:
        # A failed write is never repeated here. Its error may belong to an earlier, buffered one,
        # and only a new pass over the whole file makes up for that.
        while data:
            was_direct = self._direct
            try:
                count = (
                    os.write(self._fd, data) if self.in_order else os.pwrite(self._fd, data, offset)
                )
            except OSError as error:
                if not was_direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                system.set_direct(self._fd, False)  # it took the flag, but not this memory or size
                self._direct = False
                continue
            if not count:
                raise OSError(errno.EIO, "the file system accepted no bytes")
            self._written.append(count)
            offset, data = offset + count, data[count:]


class CopiedPayload(Payload[Piece]):
    """Bytes that are made already, or that lie in other files."""

    def __init__(
        self,
        nbytes: int,
        runs: Iterable[tuple[int, Sequence[Piece]]],
        new_framer: Callable[[], Framer | None] = lambda: None,
    ) -> None:
        """Each of `runs` is an offset, and the pieces that follow each other from there."""
        sources, offsets, sizes = list[Piece](), list[int](), list[int]()
        for offset, pieces in runs:
            for piece in pieces:
                sources.append(piece)
                offsets.append(offset)
                sizes.append(size := size_of([piece]))
                offset += size
        super().__init__(nbytes, sources, offsets, sizes, new_framer)
        self.after_chunk: Callable[[int], object] = lambda nbytes: None

    def fill(self, buffer: Buffer, start: int, stop: int) -> None:
        for index, offset, at, nbytes in self.pieces(start, stop):
            source, view = self.sources[index], buffer.view[at : at + nbytes]
            if isinstance(source, bytes):
                view[:] = memoryview(source)[offset : offset + nbytes]
                continue
            try:
                source.reader.read_into(source.offset + offset, view)
            except OSError as error:  # not to be taken for a fault of the disk that is written to
                message = f"The input cannot be read any more ({error.strerror})."
                raise CheckpointError("storage-lost", message) from error
        self.after_chunk(stop - start)


def plain_file_of(pieces: Sequence[Piece]) -> CopiedPayload:
    return CopiedPayload(size_of(pieces), [(0, pieces)])


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


@contextmanager
def contents_of(path: str) -> Iterator[CopiedPayload]:
    with open_reader(path, direct=False) as reader:
        yield plain_file_of([Extent(reader, 0, reader.nbytes)])
