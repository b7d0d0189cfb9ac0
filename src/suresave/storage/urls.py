"""One object at a URL: as the target of a save, and as a `Reader`."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from suresave.errors import SUMMARIES, BadFileError, CheckpointError, StorageError, in_context
from suresave.storage import stores, targets
from suresave.storage.reading import Extent, Reader, ReopeningReader
from suresave.storage.retries import Result
from suresave.storage.stores.folder_store import FolderStore
from suresave.storage.stores.store import Store, Stored, failure
from suresave.storage.targets import UrlTarget
from suresave.storage.workers import for_each_index

CONNECTIONS = 24
_COPYING_CONNECTIONS = 8  # fsspec holds each reply in memory
RANGE_BYTES = 8 << 20  # at 85 MB/s a connection, it takes three times a request's latency
_MOST_TRIES = 3
_DAMAGE = ("corrupt-file", "truncated-file", "not-a-checkpoint")
_LEAST_WINDOW_BYTES = 64 << 10
_LEAST_SHARE_BYTES = 1 << 20  # of one read that is spread over the connections
_MOST_WINDOWS = 8


def is_remote(f: Any) -> bool:
    return targets.is_path(f) and targets.is_url(os.fsdecode(f))


def as_path(f: Any) -> Any:
    """A file:// URL as its path, which gets all that a path does. Anything else as it is."""
    if is_remote(f) and os.fsdecode(f).lower().startswith("file://"):
        return cast(FolderStore, stores.open_store(os.fsdecode(f))).path
    return f


def resolve(f: Any, verb: str) -> UrlTarget:
    url = os.fsdecode(f)
    shown = stores.without_secrets(url)
    with naming(verb, shown):
        store, key = stores.locate(url)
    return UrlTarget(shown, stores.S3_URL.sub("s3://", shown), store, key)


@contextmanager
def naming(verb: str, shown: str) -> Iterator[None]:
    """Puts the usual first line before a store's error."""
    try:
        yield
    except StorageError as error:
        headline = f"Cannot {verb} {shown}: {SUMMARIES[error.cause]}."
        raise in_context(error, headline) from error.__cause__


def confirmed(
    look: Callable[[], Result], faults_of: Callable[[Result], object] = lambda result: None
) -> Result:
    """Believes in damage only when it shows twice, as no checksum covers an archive's directory
    on its way here. It also starts again if an object is replaced meanwhile."""
    seen: list[object] = []
    for _ in range(_MOST_TRIES - 1):
        try:
            if not (found := faults_of(result := look())) or found in seen:
                return result
            seen.append(found)
        except CheckpointError as error:
            is_damage = isinstance(error, BadFileError) and error.cause in _DAMAGE
            if not (is_damage and str(error) not in seen) and error.cause != "file-locked":
                raise
            seen.append(str(error))
    return look()


def open_url(target: UrlTarget) -> "UrlReader":
    if (stored := target.store.stat(target.key)) is None:
        raise not_found()
    return UrlReader(target.store, stored)


def not_found() -> StorageError:
    return failure(errno.ENOENT, "The store has no object of that name.")


class UrlReader(ReopeningReader):
    """One version of an object. Small reads share a request, and a large one has several."""

    is_remote = True
    start = 0

    def __init__(self, store: Store, stored: Stored) -> None:
        self.nbytes = stored.nbytes
        self.file = Extent(self, 0, self.nbytes).open()
        self.connections, self.range_bytes = _COPYING_CONNECTIONS, RANGE_BYTES
        if stores.S3_URL.match(store.shown):
            self.connections = CONNECTIONS
            if self.nbytes >= 4 * CONNECTIONS * RANGE_BYTES:  # still two for each connection
                self.range_bytes *= 2
        self.read_range = partial(store.read_into, stored)
        self._windows: tuple[tuple[int, memoryview], ...] = ()  # by offset, the latest last

    @contextmanager
    def held(self, *, direct: bool = False) -> Iterator[Reader]:
        try:
            yield self
        finally:
            self._windows = ()

    def require_unchanged(self) -> None:
        """Each request asks for this version."""

    def read_into(self, offset: int, view: memoryview) -> None:
        Reader.read_into(self, offset, view)

    def read_blocks(self, offset: int, view: memoryview) -> None:
        self.read_range(offset, view[: self.nbytes - offset])

    def fetch(self, offset: int, views: list[memoryview]) -> None:
        """Fill the views, one after another, over all connections."""
        share = min(max(sum(map(len, views)) // self.connections, _LEAST_SHARE_BYTES), RANGE_BYTES)
        ranges = self.ranges(offset, views, share)
        requests = [partial(self.read_range, start, *pieces) for start, pieces in ranges]
        for_each_index(len(requests), lambda index: requests[index](), self.connections)

    def ranges(
        self, offset: int, views: Iterable[memoryview], about_bytes: int
    ) -> Iterator[tuple[int, list[memoryview]]]:
        """Of equal size, and together they fill the views. `read_range` each, in any order."""
        waiting = [view for view in views if view][::-1]
        left = sum(map(len, waiting))
        for count in range(max(1, round(left / about_bytes)) if left else 0, 0, -1):
            nbytes = room = left // count
            pieces = []
            while room:
                if len(view := waiting.pop()) > room:
                    waiting.append(view[room:])
                pieces.append(view[:room])
                room -= len(pieces[-1])
            yield offset, pieces
            offset, left = offset + nbytes, left - nbytes

    def _read_some(self, offset: int, view: memoryview) -> int:
        wanted = _LEAST_WINDOW_BYTES
        for start, window in self._windows:
            if start <= offset < start + len(window):
                data = window[offset - start :][: len(view)]
                view[: len(data)] = data
                return len(data)
            if offset == start + len(window):  # it is being read in order
                wanted = min(2 * len(window), RANGE_BYTES)
        if len(view) >= RANGE_BYTES:
            self.fetch(offset, [view])
            return len(view)
        window = memoryview(bytearray(max(0, min(max(wanted, len(view)), self.nbytes - offset))))
        self.fetch(offset, [window])
        kept = self._windows[1 - _MOST_WINDOWS :]
        while sum(len(each) for _, each in kept) > RANGE_BYTES:
            kept = kept[1:]
        self._windows = (*kept, (offset, window))
        view[: len(window)] = window[: len(view)]
        return min(len(view), len(window))
