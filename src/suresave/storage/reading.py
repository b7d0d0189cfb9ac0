"""Reads at offsets, from several threads: a path, an open file, or a part of either."""

import errno
import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple, cast

from suresave.errors import CheckpointError, TruncatedFileError
from suresave.storage.os import system

BLOCK_BYTES = 4096  # direct I/O moves whole blocks, between memory and offsets aligned to them
_DIRECT_FROM_BYTES = 16 << 20
_BUFFER_BYTES = 1 << 16


class Reader:
    """A seekable file, from its current position on."""

    direct_fd: int | None = None  # takes `read_blocks` past the page cache
    is_cached = False  # known to be in the page cache, so that a read waits for no disk
    is_remote = False  # each read may cost a request, and a bit may flip on its way

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.start = file.tell()
        file.seek(0, os.SEEK_END)
        self.nbytes = file.tell() - self.start
        self._lock = threading.Lock()

    def read(self, offset: int, nbytes: int) -> bytes:
        """At most `nbytes`: fewer only at the end of the file."""
        data = bytearray(max(0, min(nbytes, self.nbytes - offset)))
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def read_into(self, offset: int, view: memoryview) -> None:
        while view:
            count = self._read_some(offset, view)
            if not count:
                raise TruncatedFileError(
                    "truncated-file", "It shrank while it was read: something is overwriting it."
                )
            offset, view = offset + count, view[count:]

    def read_blocks(self, offset: int, view: memoryview) -> None:
        """Bulk data, where `offset` and `view` are block-aligned. The last block may be partial."""
        self.read_into(offset, view[: self.nbytes - offset])

    def _read_some(self, offset: int, view: memoryview) -> int:
        with self._lock:
            self.file.seek(self.start + offset)
            if readinto := getattr(self.file, "readinto", None):
                return int(readinto(view))
            data = self.file.read(len(view))
        view[: len(data)] = data
        return len(data)


class PositionalReader(Reader):
    """Needs no lock, and takes bulk data past the page cache if given a direct descriptor."""

    def read_blocks(self, offset: int, view: memoryview) -> None:
        count = 0
        if (fd := self.direct_fd) is not None:
            try:
                count = os.preadv(fd, [view], offset)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self.direct_fd = None
        self.read_into(offset + count, view[count : self.nbytes - offset])

    def _read_some(self, offset: int, view: memoryview) -> int:
        return os.preadv(self.file.fileno(), [view], offset)


@contextmanager
def open_reader(source: str | IO[bytes], *, direct: bool = True) -> Iterator[Reader]:
    """Pass `direct=False` if the data will be read again, and so should stay in the page cache."""
    with ExitStack() as stack:
        if isinstance(source, str):
            path = system.native_path(source)
            file: IO[bytes] = stack.enter_context(open(path, "rb", opener=system.open_to_read))
        else:
            file = source
        if not getattr(file, "seekable", lambda: True)():
            yield Reader(io.BytesIO(file.read()))  # an archive's directory is at its end
        elif not (isinstance(source, str) and system.has_positional_io):
            yield Reader(file)
        else:
            reader = PositionalReader(file)
            large = reader.nbytes >= _DIRECT_FROM_BYTES
            reader.is_cached = direct and large and system.is_cached(file.fileno(), reader.nbytes)
            if direct and large and not reader.is_cached:
                fd = stack.enter_context(open(source, "rb", buffering=0)).fileno()
                if os.path.sameopenfile(fd, file.fileno()) and system.set_direct(fd, True):
                    reader.direct_fd = fd
            yield reader


class ReopeningReader(Reader):
    """Opens the file for each read, except while it is held.

    A folder may have more files than a process can have open, and Windows would not rename over
    one that is open.
    """

    def __init__(self, path: str, *, must_not_change: bool = True) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe could wait for ever
            raise OSError(errno.EINVAL, "It is not a regular file", path)
        self.nbytes = status.st_size
        self._path = path
        self._must_not_change = must_not_change
        self._modified_ns = status.st_mtime_ns
        self._held: Reader | None = None

    @contextmanager
    def held(self, *, direct: bool = False) -> Iterator[Reader]:
        with ExitStack() as stack:
            if self._held is None:
                self._held = stack.enter_context(open_reader(self._path, direct=direct))
                stack.callback(setattr, self, "_held", None)
            yield self._held

    def read_into(self, offset: int, view: memoryview) -> None:
        if self._held is not None:
            self._held.read_into(offset, view)
            return
        with open_reader(self._path, direct=False) as reader:
            reader.read_into(offset, view)
            if self._must_not_change:
                require_unchanged(reader, self.nbytes, self._modified_ns)

    def require_unchanged(self) -> None:
        if self._held is not None:
            require_unchanged(self._held, self.nbytes, self._modified_ns)


def require_unchanged(reader: Reader, nbytes: int, modified_ns: int) -> None:
    status = os.fstat(reader.file.fileno())
    if (status.st_size, status.st_mtime_ns) != (nbytes, modified_ns):
        raise CheckpointError(
            "file-locked",
            "The input changed while it was being read. Stop the program that is writing it.",
        )


def whole_blocks(nbytes: int) -> int:
    return nbytes + -nbytes % BLOCK_BYTES


class Extent(NamedTuple):
    reader: Reader
    offset: int
    nbytes: int

    @classmethod
    def of(cls, data: bytes) -> "Extent":
        return cls(Reader(io.BytesIO(data)), 0, len(data))

    def part(self, offset: int, nbytes: int) -> "Extent":
        return Extent(self.reader, self.offset + offset, nbytes)

    def as_reader(self) -> Reader:
        return Reader(cast(IO[bytes], Window(self)))

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(Window(self), _BUFFER_BYTES)


class Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._extent.nbytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._extent.nbytes - self._position)]
        self._extent.reader.read_into(self._extent.offset + self._position, view)
        self._position += len(view)
        return len(view)
