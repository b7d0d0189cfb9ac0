"""Files and folders as `verify` and `inspect` see them: on a disk, or listed under a URL.

A URL is listed once. Its paths hold no secret, and the functions here answer for them as `os` does
for others, so that the rules for folders need not know the difference.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from suresave.errors import StorageError
from suresave.storage import folders, stores, targets, urls
from suresave.storage.reading import ReopeningReader
from suresave.storage.stores.store import Store, Stored

_files: dict[str, tuple[Store, Stored]] = {}
_folders: dict[str, set[str]] = {}


@contextmanager
def listed(path: str) -> Iterator[str]:
    """Yields the path to go by. Raises if there is nothing at a URL."""
    if not targets.is_url(path := urls.as_path(path)):
        yield path
        return
    try:
        yield _list(path)
    finally:
        _files.clear()
        _folders.clear()


def _list(url: str) -> str:
    top = stores.without_secrets(url).rstrip("/")
    key = ""
    with suppress(StorageError):  # it names a bucket, or ends in a slash
        store, key = stores.locate(url)
    if key and (found := store.stat(key)):  # which needs no permission to list
        _files[top] = store, found
        return top
    store = stores.open_store(url)
    for stored in store.list():
        path, names = top, stored.key.split("/")
        if all(names):  # no folder on a disk could hold a//b
            for name in names:
                _folders.setdefault(path, set()).add(name)
                path = f"{path}/{name}"
            _files[path] = store, stored
    if top not in _folders:
        raise urls.not_found()
    return top


def _spelt(path: str) -> str:
    return path.replace(os.sep, "/")


def is_listed(path: str) -> bool:
    return _spelt(path) in _files or _spelt(path) in _folders


def isfile(path: str) -> bool:
    return _spelt(path) in _files or os.path.isfile(path)


def isdir(path: str) -> bool:
    return _spelt(path) in _folders or os.path.isdir(path)


def exists(path: str) -> bool:
    return is_listed(path) or os.path.exists(path)


def listdir(path: str) -> list[str]:
    return list(_folders[_spelt(path)]) if _spelt(path) in _folders else os.listdir(path)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if is_listed(folder) else os.path.join(folder, name)


def split(path: str) -> tuple[str, str]:
    """Its parent and its name, however it is spelt."""
    return os.path.split(path if is_listed(path) else os.path.abspath(path))


def size_of(path: str) -> int:
    """Of a file, or of all files under a folder."""
    if is_listed(path):
        inside = f"{_spelt(path)}/"
        return sum(s.nbytes for at, (_, s) in _files.items() if f"{at}/".startswith(inside))
    nbytes = 0
    for file in folders.files_in(path) if os.path.isdir(path) else [path]:
        with suppress(OSError):  # a live run deletes its old checkpoints
            nbytes += os.path.getsize(file)
    return nbytes


def reader(path: str, *, must_not_change: bool = True) -> ReopeningReader:
    if _spelt(path) in _files:
        return urls.UrlReader(*_files[_spelt(path)])
    if _folders and targets.is_url(path):
        raise urls.not_found()
    return ReopeningReader(path, must_not_change=must_not_change)


def read(path: str, most_bytes: int) -> bytes:
    return reader(path, must_not_change=False).read(0, most_bytes)
