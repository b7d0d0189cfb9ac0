"""What suresave needs of a place that holds files by name: a bucket, or a folder that acts as one.

A key is a relative path with `/` between its parts. Every call blocks, may come from any thread,
and repeats what may pass for up to about half a minute. It then raises a `StorageError` that names
the cause and holds no secret: a `PathNotFoundError` for a missing key, but not a missing bucket.
"""

import errno
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, cast

from suresave.errors import StorageError
from suresave.storage import faults
from suresave.storage.pipeline import Contents, plain_file_of
from suresave.storage.reading import Extent, Reader, Window

_READ_AHEAD_BYTES = 1 << 18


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
    def read_into(self, stored: Stored, offset: int, *views: memoryview) -> None:
        """Fill the views in turn. If the key has another version by now, it is file-locked."""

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
        if source != target:
            self.delete(source)

    @abstractmethod
    def delete(self, key: str) -> None:
        """One that is not there is no error."""

    @abstractmethod
    def sweep(self, key: str) -> None:
        """Discard the unfinished uploads to that key, whoever began them."""

    def _copy_through_here(self, stored: Stored, target: str) -> None:
        contents = plain_file_of([Extent(open_object(self, stored), 0, stored.nbytes)])
        contents.refills_cheaply = False
        self.put(target, contents)

    def _name(self, key: str) -> str:
        return f"{self.shown.rstrip('/')}/{key}" if key else self.shown

    def _checked(self, key: str) -> str:
        if "\0" in key or {"", ".", ".."} & set(key.split("/")):
            raise failure(errno.EINVAL, f"{key!r} names no file inside {self.shown}.")
        return key

    def _missing(self, key: str) -> StorageError:
        return failure(errno.ENOENT, f"There is no {self._name(key)}.")

    def _changed(self, key: str) -> StorageError:
        words = f"{self._name(key)} was replaced while it was being read.\nRead it again."
        return failure(errno.EBUSY, words)

    def _taken(self, key: str) -> KeyTaken:
        error = KeyTaken("bad-path", f"{self._name(key)} exists already.")
        error.errno = errno.EEXIST
        return error


def failure(code: int, message: str) -> StorageError:
    """With the cause and the class that a disk's error of this code has. EINVAL is bad-path."""
    return faults.as_checkpoint_error(OSError(code, message.partition("\n")[0], ""), message, None)


def chain_of(error: BaseException, outer: BaseException | None) -> list[BaseException]:
    """It and what led to it, short of `outer`, which the caller was handling beforehand."""
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) not in (None, outer, *chain):
        chain.append(cast(BaseException, inner))
    return chain


def too_late(name: str) -> StorageError:
    words = f"The client for {name} does not work after a fork, or once the main thread has ended."
    return failure(errno.EIO, f"{words}\nWait for the save before that, or use s3:// or a folder.")


def open_object(store: Store, stored: Stored) -> Reader:
    return _ObjectReader(store, stored)


class _ObjectReader(Reader):
    def __init__(self, store: Store, stored: Stored) -> None:
        self._store, self._stored = store, stored
        self.start, self.nbytes = 0, stored.nbytes
        self.file = io.BufferedReader(Window(Extent(self, 0, self.nbytes)), _READ_AHEAD_BYTES)

    def _read_some(self, offset: int, view: memoryview) -> int:
        view = view[: max(0, self.nbytes - offset)]
        self._store.read_into(self._stored, offset, view)
        return len(view)
