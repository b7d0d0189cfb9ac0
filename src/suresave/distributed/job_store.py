"""Counters, values and lists in the job's key-value store, on any torch from 2.0.

It needs no torch itself. Each call raises `RuntimeError` once the store's host has gone.
"""

import math
import time
from collections.abc import Callable
from typing import Any

_FIRST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 1.0
_LENGTH_BYTES = 4


class JobStore:
    def __init__(self, store: Any, prefix: str = "") -> None:
        self._store = store
        self._prefix = prefix
        # torch 2.0 has neither, so there a counter stands in for each.
        self._is_complete = hasattr(store, "append") and hasattr(store, "check")

    def within(self, name: str) -> "JobStore":
        """The keys below `name`, over the same connection."""
        return JobStore(self._store, f"{self._prefix}{name}/")

    def add(self, key: str, amount: int = 1) -> int:
        return int(self._store.add(self._counter(key), amount))

    def count(self, key: str) -> int:
        """A counter's value, or a list's length."""
        return self.add(key, 0)

    def claim(self, key: str) -> bool:
        """True for one caller only."""
        return self.add(f"claim/{key}") == 1

    def put(self, key: str, value: bytes) -> None:
        self._store.set(self._prefix + key, value)
        if not self._is_complete:
            self.add(key)

    def put_if_absent(self, key: str, value: str) -> bytes:
        """Returns the value that came first, in one operation."""
        if self._is_complete:
            return bytes(self._store.compare_set(self._prefix + key, "", value))
        if self.add(key) == 1:  # that operation can crash torch 2.0
            self._store.set(self._prefix + key, value)
        return self.get(key)

    def has(self, key: str) -> bool:
        """For a value or a list. It is the call to poll with, as a FileStore grows at a count."""
        return bool(
            self._store.check([self._prefix + key]) if self._is_complete else self.count(key)
        )

    def get(self, key: str) -> bytes:
        """Blocks the whole connection until there is a value."""
        return bytes(self._store.get(self._prefix + key))

    def delete(self, key: str) -> None:
        self._store.delete_key(self._prefix + key)
        if not self._is_complete:
            self._store.delete_key(self._counter(key))

    def append(self, key: str, entry: bytes) -> None:
        """All entries share one key, so that reading them costs the same for any number."""
        if self._is_complete:
            length = len(entry).to_bytes(_LENGTH_BYTES, "big")
            self._store.append(self._prefix + key, length + entry)
        else:
            self._store.set(f"{self._prefix}{key}/{self.add(f'{key}/places')}", entry)
        self.add(key)

    def entries(self, key: str) -> list[bytes]:
        if not self._is_complete:
            return [self.get(each) for each in self._keys_of_list(key)]
        data = self.get(key) if self.has(key) else b""
        entries, end = [], 0
        while end < len(data):
            start = end + _LENGTH_BYTES
            end = start + int.from_bytes(data[end:start], "big")
            entries.append(data[start:end])
        return entries

    def delete_list(self, key: str) -> None:
        for each in self._keys_of_list(key):
            self.delete(each)
        self._store.delete_key(self._counter(key))

    def _keys_of_list(self, key: str) -> list[str]:
        if self._is_complete:
            return [key]
        return [f"{key}/{place}" for place in range(1, self.count(key) + 1)]

    def _counter(self, key: str) -> str:
        return f"{self._prefix}count/{key}"


def poll(is_over: Callable[[], bool], timeout_seconds: float = math.inf) -> bool:
    """False at the timeout. The store's own wait would hold up every user of the connection."""
    began = time.monotonic()
    while not is_over():
        waited = time.monotonic() - began
        if waited >= timeout_seconds:
            return False
        # A tenth of the wait so far: that much late at most, for some dozens of operations.
        time.sleep(min(max(waited / 10, _FIRST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
    return True
