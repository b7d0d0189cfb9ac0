"""The files of a sharded folder. There may be more of them than a process can have open."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from suresave.repair.copying import require_unchanged
from suresave.storage.reading import Extent, Reader, open_reader


class ShardFile(Reader):
    """Opens the file for each read, except while it is held."""

    def __init__(self, path: str) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe could wait for ever
            raise OSError(errno.EINVAL, "It is not a regular file", path)
        self.nbytes = status.st_size
        self._path = path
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
            require_unchanged(reader, self.nbytes, self._modified_ns)

    def require_unchanged(self) -> None:
        if self._held is not None:
            require_unchanged(self._held, self.nbytes, self._modified_ns)


class Window(Reader):
    """A part of a file, as a file."""

    def __init__(self, extent: Extent) -> None:
        self.nbytes = extent.nbytes
        self._extent = extent

    def read_into(self, offset: int, view: memoryview) -> None:
        self._extent.reader.read_into(self._extent.offset + offset, view)
