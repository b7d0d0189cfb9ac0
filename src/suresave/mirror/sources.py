"""The local files of one upload, kept readable although the trainer may replace or delete them."""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress

from suresave.mirror.remote import Superseded
from suresave.mirror.reports import Reports
from suresave.mirror.scanning import Local, Stamp, path_of
from suresave.storage import temporary_files, volumes
from suresave.storage.buffers import Buffer
from suresave.storage.pipeline import Payload, stream
from suresave.storage.reading import Extent, Reader, open_reader

_MOST_HELD = 128  # a process may have only so many open
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_live: "weakref.WeakSet[Sources]" = weakref.WeakSet()


class Sources:
    def __init__(self, reports: Reports, local: Local) -> None:
        self.local = local
        self.sent_bytes = 0
        self._folder, self._state = reports.folder, reports.state
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._held: dict[str, Reader] = {}
        self._links: dict[str, str] = {}
        self._is_closed = False
        _live.add(self)

    def hold(self) -> None:
        files = self.local.files
        for name in sorted(files, key=lambda name: -files[name].nbytes)[:_MOST_HELD]:
            with self._lock:
                if not _holds_by_links(self._folder):
                    self._held[name] = self._open(name, self._stack)
                elif not self._is_closed:
                    with suppress(OSError):  # it is then read under its own name
                        link = temporary_files.new_path(self._state)
                        os.link(path_of(self._folder, name), link)
                        self._links[name] = link

    def close(self) -> None:
        """From any thread. Whoever reads next gets `Superseded`."""
        with self._lock:
            self._is_closed, self._held = True, {}
            self._stack.close()
            while self._links:
                temporary_files.discard(self._links.popitem()[1])

    def is_in_place(self) -> bool:
        with suppress(OSError):
            names = self.local.files
            return all(self._is_as_seen(n, os.stat(path_of(self._folder, n))) for n in names)
        return False

    def deleted_bytes(self) -> int:
        """The room that only this upload still takes."""
        with self._lock, suppress(OSError):
            statuses = [os.fstat(reader.file.fileno()) for reader in self._held.values()]
            linked = [os.stat(link) for link in self._links.values()]
            deleted = [s for s in statuses if not s.st_nlink] + [
                s for s in linked if s.st_nlink < 2
            ]
            return sum(status.st_size for status in deleted)
        return 0

    def read_into(self, name: str, offset: int, view: memoryview) -> None:
        with self._lock, ExitStack() as stack:
            reader = self._held.get(name) or self._open(name, stack)
            try:
                reader.read_into(offset, view)
            finally:  # it may be overwritten in place
                if not self._is_as_seen(name, os.fstat(reader.file.fileno())):
                    raise Superseded

    def extent(self, name: str) -> Extent:
        return Extent(_SourceReader(self, name), 0, self.local.files[name].nbytes)

    def _open(self, name: str, stack: ExitStack) -> Reader:
        if self._is_closed:
            raise Superseded
        try:
            path = self._links.get(name) or path_of(self._folder, name)
            reader = stack.enter_context(open_reader(path, direct=False))
        except (FileNotFoundError, NotADirectoryError):
            raise Superseded from None
        if not self._is_as_seen(name, os.fstat(reader.file.fileno())):
            raise Superseded
        return reader

    def _is_as_seen(self, name: str, status: os.stat_result) -> bool:
        """By its size and its time."""
        return Stamp.of(status)[:2] == self.local.files[name][:2]


def _holds_by_links(folder: str) -> bool:
    """There an open file keeps the trainer from replacing it, or from deleting its folder."""
    return os.name == "nt" or volumes.kind_of(folder).startswith(("nfs", "cifs", "smb"))


class _SourceReader(Reader):
    def __init__(self, sources: Sources, name: str) -> None:
        self._sources, self._name = sources, name
        self.nbytes = sources.local.files[name].nbytes

    def read_into(self, offset: int, view: memoryview) -> None:
        self._sources.read_into(self._name, offset, view)


class Hashed(Payload[Extent]):
    """A file's bytes, with the SHA-256 of the latest pass over them. It is its own `Framer`."""

    def __init__(self, extent: Extent, on_progress: Callable[[int], object]) -> None:
        super().__init__(extent.nbytes, [extent], [0], [extent.nbytes], self._begin)
        self._on_progress = on_progress
        self._told_bytes = 0
        self._lock = threading.Lock()
        self._begin()

    def fill(self, buffer: Buffer, start: int, stop: int) -> None:
        self.sources[0].reader.read_into(start, buffer.view[: stop - start])
        with self._lock:  # S3 reads ahead for the checksums, and again for the wire
            self._filled_bytes[start < self._sealed_bytes] += stop - start
            before = self._told_bytes
            self._told_bytes = self._filled_bytes[True] or self._filled_bytes[False]
            self._on_progress(self._told_bytes - before)

    def _begin(self) -> "Hashed":
        self.hash = hashlib.sha256()
        self._sealed_bytes, self._filled_bytes = 0, [0, 0]
        return self

    def prepare(self, start: int, chunk: memoryview) -> None:
        pass

    def seal(self, start: int, chunk: memoryview, prepared: None) -> None:
        self.hash.update(chunk)
        self._sealed_bytes += len(chunk)


class _Nowhere:
    in_order, on_calling_thread = False, False

    def write(self, offset: int, data: memoryview) -> None:
        pass


def sha256_of(extent: Extent) -> str:
    stream(contents := Hashed(extent, lambda nbytes: None), _Nowhere())
    return contents.hash.hexdigest()


def sample_of(extent: Extent) -> str:
    """The last block is among them, where an archive has the checksums of its records."""
    last = max(extent.nbytes - _SAMPLE_BYTES, 0)
    offsets = sorted({last * n // (_SAMPLES - 1) for n in range(_SAMPLES)})
    blocks = b"".join(extent.reader.read(offset, _SAMPLE_BYTES) for offset in offsets)
    return hashlib.sha256(blocks).hexdigest()[:16]


def _close_in_child() -> None:
    """A DataLoader's worker would keep a deleted checkpoint's room for as long as it runs."""
    for sources in list(_live):
        sources._lock, sources._links = threading.Lock(), {}
        sources.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
