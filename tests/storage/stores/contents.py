"""What the tests put into stores, and how they get it back."""

import random

from suresave.storage.buffers import CHUNK_BYTES
from suresave.storage.pipeline import CopiedPayload, plain_file_of

SMALL = b"the new contents"
# Of a prime length, so that no two chunks or slices are alike.
LARGE = (random.Random(0).randbytes(100_003) * 90)[: CHUNK_BYTES + 1000]


def put(store, key, data, **options):
    store.put(key, plain_file_of([data]), **options)


def read(store, key):
    data = bytearray((stored := store.stat(key)).nbytes)
    store.read_into(stored, 0, memoryview(data))
    return bytes(data)


def keys(store, folder=""):
    return sorted(stored.key for stored in store.list(folder))


class Watcher:
    def __init__(self, seal):
        self.seal = lambda start, chunk, prepared: seal(start, chunk)

    def prepare(self, start, chunk):
        pass


def watched(data, seal):
    """Calls `seal(start, chunk)` for each chunk."""
    return CopiedPayload(len(data), [(0, [data])], lambda: Watcher(seal))


def failing(data, error):
    """Raises at its last chunk."""

    def seal(start, chunk):
        if start + len(chunk) == len(data):
            raise error

    return watched(data, seal)
