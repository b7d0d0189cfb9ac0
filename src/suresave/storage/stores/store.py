"""What suresave needs of a place that holds files by name: a bucket, or a folder that acts as one.

A key is a relative path with `/` between its parts. Every call blocks, may come from any thread,
and repeats what may pass for up to about half a minute. It then raises a `StorageError` that names
the cause and holds no secret: a `PathNotFoundError` for a missing key, but not a missing bucket.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from suresave.errors import StorageError
from suresave.storage.pipeline import Contents


class Stored(NamedTuple):
    key: str
    nbytes: int
    version: str  # changes when the key gets other contents


class KeyTaken(StorageError, FileExistsError):
    """An exclusive `put` has found another's object there."""


class Store(ABC):
    shown: str  # its URL without any secret, for messages

    @abstractmethod
    def stat(self, key: str) -> Stored | None: ...

    @abstractmethod
    def list(self, folder: str = "") -> Iterator[Stored]:
        """All objects below `folder`, at any depth. Raises if the store itself is not there."""

    @abstractmethod
    def read_into(self, stored: Stored, offset: int, view: memoryview) -> None:
        """Fill `view` from that version. If the key has another by now, the cause is file-locked."""

    @abstractmethod
    def put(self, key: str, contents: Contents, *, exclusive: bool = False) -> None:
        """The key holds its old object or the whole new one, whatever happens.

        What `contents` raises is passed on as it is. A lost reply to the commit is no failure.
        With `exclusive` it raises `KeyTaken` instead of replacing, if the store heeds that.
        """

    @abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Within the store, at any size. `target` is old or new, as after `put`."""

    def move(self, source: str, target: str) -> None:
        self.copy(source, target)
        self.delete(source)

    @abstractmethod
    def delete(self, key: str) -> None:
        """One that is not there is no error."""

    @abstractmethod
    def sweep(self, key: str) -> None:
        """Discard the unfinished uploads to that key, whoever began them."""
