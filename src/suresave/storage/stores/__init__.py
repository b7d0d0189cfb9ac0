"""Places that hold files by name: a folder, S3, and whatever fsspec reaches."""

import errno
import os
import re
from urllib.parse import unquote

from suresave.storage import targets
from suresave.storage.stores.folder_store import FolderStore
from suresave.storage.stores.redaction import split_query, without_secrets
from suresave.storage.stores.store import KeyTaken, Store, Stored, failure, open_object, too_late

__all__ = ["KeyTaken", "Store", "Stored", "locate", "open_object", "open_store", "without_secrets"]

_FILE_URL = re.compile(r"file://(localhost(?=/))?(/(?=[a-z]:))?", re.IGNORECASE)
S3_URL = re.compile(r"^s3a?://", re.IGNORECASE)


def open_store(url: str | os.PathLike[str]) -> Store:
    """Keys are relative to that prefix or folder. Nothing is asked of the store yet."""
    url = os.fspath(url)
    if (path := _as_path(url)) is not None:
        return FolderStore(path)
    try:
        if S3_URL.match(url):
            from suresave.storage.stores.s3_store import S3Store

            return S3Store(url)
        from suresave.storage.stores.fsspec_store import FsspecStore

        return FsspecStore(url)
    except ModuleNotFoundError as error:
        wanted = '"suresave[s3]"' if S3_URL.match(url) else "fsspec"
        words = f"{without_secrets(url)} needs {error.name}, which is not installed."
        raise failure(errno.EINVAL, f"{words}\nRun: pip install {wanted}") from None
    except RuntimeError as error:
        if "shutdown" not in str(error):  # as importing concurrent.futures says by then
            raise
        raise too_late(without_secrets(url)) from None


def locate(url: str) -> tuple[Store, str]:
    """The store around one object, and its key."""
    if (path := _as_path(url)) is not None:
        folder, key = os.path.split(targets.real_path(path) if os.path.basename(path) else path)
    else:
        # Of a chain such as cache::zip://a.pt::gs://b/c.zip, the first URL has the object's name.
        scheme, _, rest = url.partition("://")
        first, *chain = re.split(r"(?=::(?:[a-z0-9]+::)*[a-z0-9]+://)", rest, maxsplit=1)
        address, query = split_query(f"{scheme}://{first}")
        inside, _, key = address.partition("://")[2].rpartition("/")
        folder = f"{scheme}://{inside}{query}{''.join(chain)}"
        is_bucket = not (inside or chain or scheme == "memory")
        if is_bucket or not without_secrets(address).endswith(key):  # a password may hold "/"
            key = ""
    if not key:
        raise failure(errno.EINVAL, f"{without_secrets(url)} names no file.\nAdd a file name.")
    return open_store(folder), key


def _as_path(url: str) -> str | None:
    if prefix := _FILE_URL.match(url):
        return unquote(url[prefix.end() :])
    return None if targets.is_url(url) else url
