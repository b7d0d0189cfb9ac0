"""Any other scheme, through the user's fsspec and its package for that scheme."""

import errno
import os
import posixpath
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any

import fsspec
from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem
from zlib_ng.zlib_ng import crc32

from suresave.errors import CheckpointError, StorageError
from suresave.storage import faults, temporary_files
from suresave.storage.buffers import CHUNK_BYTES
from suresave.storage.pipeline import Contents, OrderedSink, gather, is_from_contents, stream
from suresave.storage.retries import Backoff, Result, retry
from suresave.storage.stores.redaction import split_query, without_secrets, words_of
from suresave.storage.stores.store import Store, Stored, chain_of, failure, open_object, too_late
from suresave.storage.workers import in_time

# These have buckets and no folders, and show a file only when all of it has arrived.
_OBJECT_STORES = {"abfs", "az", "gcs", "gs", "s3", "oss"}
_PACKAGES = {
    "adlfs": "abfs abfss az adl", "gcsfs": "gcs gs", "s3fs": "s3 s3a", "paramiko": "sftp ssh",
    "aiohttp": "http https", "huggingface_hub": "hf", "smbprotocol": "smb",
}  # fmt: skip
_VERSION_FIELDS = "etag", "ETag", "mtime", "LastModified", "last_modified", "modify", "created"
_LOGIN = re.compile(r"credential|authenticat|^error_perm\('530", re.IGNORECASE)
_UNUSABLE = (
    FileNotFoundError, IsADirectoryError, NotADirectoryError, FileExistsError,
    NotImplementedError, ValueError, TypeError,
)  # fmt: skip
_MOST_BLOCKS = 50_000  # Azure's limit
_READ_BYTES = 4 << 20
_ANSWER_SECONDS = 25.0  # clients retry for minutes by themselves
_TIDY_SECONDS = 3
_LONGEST_COPY_SECONDS = 600
_PAUSES_SECONDS = (0.1, 0.5, 2.0)


class FsspecStore(Store):
    def __init__(self, url: str) -> None:
        self.shown, self._url = without_secrets(url), url
        self._opened: tuple[int, Any, str] | None = None
        self._locks: dict[int, threading.RLock] = {}  # by process
        self._is_thread_safe = True  # FTP's one connection, for one, is not
        for scheme in re.findall(r"(?:^|::)([\w+.-]+)(?=::|://)", self.shown):
            try:
                self._is_thread_safe &= fsspec.get_filesystem_class(scheme).async_impl
            except ValueError:
                words = f"fsspec knows no scheme {scheme}, as in {self.shown}.\nCorrect the URL."
                raise failure(errno.EINVAL, words) from None
            except ImportError as error:
                missing = getattr(error.__cause__, "name", None) or scheme
                package = next((p for p, s in _PACKAGES.items() if scheme in s.split()), missing)
                words = f"{self.shown} needs {package}, which is not installed or does not load."
                raise failure(errno.EINVAL, f"{words}\nRun: pip install {package}") from None

    def stat(self, key: str) -> Stored | None:
        return self._try(self._checked(key), lambda: self._stat(key))

    def list(self, folder: str = "") -> Iterator[Stored]:
        def find() -> dict[str, Any]:
            in_time(self._require_bucket, _ANSWER_SECONDS)
            found = self._fs.find(self._path(folder), detail=True)
            root = self._open()[1].strip("/")
            pairs = found.items() if isinstance(found, dict) else ()  # a list, if that is a file
            return {path.lstrip("/").removeprefix(root).lstrip("/"): info for path, info in pairs}

        folder = folder and self._checked(folder.rstrip("/"))
        for key, info in sorted(self._try(folder, find).items()):
            is_inside = key.startswith(folder and f"{folder}/") and not key.endswith("/")
            if key and is_inside and not temporary_files.is_of_kind(key, "tmp"):
                yield _stored(key, info)

    def read_into(self, stored: Stored, offset: int, *views: memoryview) -> None:
        def read() -> None:
            data, position = memoryview(b""), offset
            stop = offset + sum(map(len, views))
            for view in views:
                while view:
                    if not data:
                        end = min(position + _READ_BYTES, stop)
                        data = memoryview(self._fs.cat_file(path, start=position, end=end))
                        if len(data) != end - position:
                            raise OSError(errno.EIO, "it does not give that range")
                        position = end
                    count = min(len(view), len(data))
                    view[:count] = data[:count]
                    view, data = view[count:], data[count:]

        def read_that_version() -> None:
            try:
                read()
            finally:  # fsspec cannot ask for one
                if (now := self._stat(stored.key)) != stored:
                    raise self._changed(stored.key) if now else self._missing(stored.key)

        path = self._try(self._checked(stored.key), lambda: self._path(stored.key))
        self._try(stored.key, read_that_version)

    def put(self, key: str, contents: Contents, *, exclusive: bool = False) -> None:
        crc: int | None = None  # of what was sent

        def look() -> None:
            with _unless_denied():  # it also finds out, in time, that the store does not answer
                if self._stat(key) and exclusive:
                    raise FileExistsError

        def write(path: str, mode: str = "wb") -> None:
            def take(chunk: memoryview) -> None:
                nonlocal crc
                crc = crc32(chunk, crc or 0)
                file.write(chunk)

            nonlocal crc
            crc, block_bytes = 0, max(CHUNK_BYTES, -(-contents.nbytes // _MOST_BLOCKS))
            file = self._fs.open(path, mode, block_size=block_bytes)
            try:
                stream(contents, OrderedSink(take))
                file.close()
            except BaseException:
                with suppress(Exception):
                    _abandon(file)
                raise
            if exclusive and mode == "wb":
                look()

        def publish() -> None:
            nonlocal crc
            try:
                look()
                if self._is_object_store and contents.nbytes <= CHUNK_BYTES:
                    crc = crc32(data := gather(contents))
                    mode = {"mode": "create"} if exclusive else {}
                    self._fs.pipe_file(self._path(key), data, **mode)
                elif self._is_object_store and exclusive:
                    write(self._path(key), "xb")
                else:
                    self._aside(key, write, contents.nbytes)
            except FileExistsError as error:  # perhaps against itself, after a lost reply
                if not exclusive or is_from_contents(error):
                    raise
                if crc is None or not self._holds(key, contents.nbytes, crc):
                    raise self._taken(key) from None

        self._try(self._checked(key), publish, contents.hold)

    def _holds(self, key: str, nbytes: int, crc: int) -> bool:
        if (stored := self._stat(key)) is None or stored.nbytes != nbytes:
            return False
        reader, found = open_object(self, stored), 0
        for offset in range(0, nbytes, CHUNK_BYTES):
            found = crc32(reader.read(offset, CHUNK_BYTES), found)
        return found == crc

    def copy(self, source: str, target: str) -> None:
        if (stored := self.stat(source)) is None:
            raise self._missing(source)
        self._checked(target)
        if self._try(target, lambda: self._is_object_store):
            self._try(target, lambda: self._copy(self._path(source), self._path(target)))
        else:  # most of which have no way to copy
            self._copy_through_here(stored, target)

    def move(self, source: str, target: str) -> None:
        def rename() -> None:
            self._fs.makedirs(posixpath.dirname(path := self._path(target)), exist_ok=True)
            self._fs.mv(self._path(source), path)

        if source == target or not (self.stat(source) and self._can_rename):
            return super().move(source, target)
        return self._try(self._checked(target), rename)

    def delete(self, key: str) -> None:
        if self.stat(key):
            self._try(key, lambda: self._remove(self._path(key)))

    def sweep(self, key: str) -> None:
        def sweep() -> None:
            in_time(self._require_bucket, _ANSWER_SECONDS)
            with suppress(FileNotFoundError):
                for path in self._fs.ls(posixpath.dirname(self._path(key)), detail=False):
                    if path.endswith(_ending_for(key)) and temporary_files.is_of_kind(path, "tmp"):
                        self._remove(path)

        self._try(self._checked(key), sweep)

    def _aside(self, key: str, write: Callable[[str], None], nbytes: int) -> None:
        """A file object publishes what it has, also after an error. So it never gets the key."""
        fs, path = self._fs, self._path(key)
        folder = posixpath.dirname(path)
        name = os.path.basename(temporary_files.new_path(""))
        aside = posixpath.join(folder, f"{name.rpartition('-')[0]}{_ending_for(key)}")
        try:
            if not self._is_object_store:
                fs.makedirs(folder, exist_ok=True)
            write(aside)
            if (arrived := self._fs.size(aside)) != nbytes:
                raise OSError(errno.EIO, f"only {arrived:,} of {nbytes:,} bytes arrived")
            (fs.mv if self._can_rename else self._copy)(aside, path)
        finally:
            with suppress(Exception):
                in_time(lambda: self._remove(aside), _TIDY_SECONDS)

    def _copy(self, source: str, target: str) -> None:
        self._fs.cp_file(source, target)
        # Azure may go on in the background, and would give up if the source were deleted.
        backoff = Backoff([1.0] * _LONGEST_COPY_SECONDS)
        while not self._fs.size(target) and self._fs.size(source):
            if not backoff.pause():
                raise TimeoutError("the store does not finish the copy")

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(path)

    def _stat(self, key: str) -> Stored | None:
        def stat() -> Stored | None:
            try:
                if (info := self._fs.info(self._path(key)))["type"] == "file":
                    return _stored(key, info)
            except (FileNotFoundError, NotADirectoryError) as error:
                if _code_of(chain_of(error, None)) != errno.EINVAL:  # some say so of any failure
                    raise
            self._require_bucket()
            return None

        return in_time(stat, _ANSWER_SECONDS)

    def _require_bucket(self) -> None:
        if self._is_object_store:
            bucket = self._open()[1].partition("/")[0]
            try:
                with _unless_denied():
                    self._fs.info(bucket)
            except FileNotFoundError:
                words = f"The bucket of {self.shown} does not exist.\nCreate it, or correct the URL"
                raise failure(errno.EINVAL, f"{words}.") from None

    @property
    def _fs(self) -> Any:
        fs = self._open()[0]
        fs.invalidate_cache()  # not every one heeds use_listings_cache
        return fs

    @property
    def _is_object_store(self) -> bool:
        schemes = self._open()[0].protocol
        return not _OBJECT_STORES.isdisjoint([schemes] if isinstance(schemes, str) else schemes)

    @property
    def _can_rename(self) -> bool:
        """The general `mv` is a copy, and takes [ and * for patterns."""
        return not self._is_object_store and type(self._fs).mv is not fsspec.AbstractFileSystem.mv

    def _open(self) -> tuple[Any, str]:
        opened = self._opened
        if opened is None or opened[0] != os.getpid():  # a fork has lost its event loop
            url = self._url if "::" in self._url else split_query(self._url)[0]
            fs, root = url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
            while isinstance(fs, CachingFileSystem):  # which would serve an old version
                fs = fs.fs
            opened = self._opened = os.getpid(), fs, split_query(root)[0]
        return opened[1:]

    def _path(self, key: str) -> str:
        fs, root = self._open()
        path = posixpath.join(root, key) if key else root
        if not fs._strip_protocol(path).endswith(key):  # some cut a name short at # or ?
            raise ValueError("this file system would take it for another name")
        return path + (split_query(self._url)[1] if root.startswith(("http:", "https:")) else "")

    def _name(self, key: str) -> str:
        return re.sub(
            r"(?<=://).*?(?=::\w|$)", lambda at: posixpath.join(at[0], key), self.shown, count=1
        )

    def _try(
        self, key: str, action: Callable[[], Result], can_repeat: Callable[[], bool] = lambda: True
    ) -> Result:
        def attempt() -> Result:
            try:
                with turn:
                    return action()
            except Exception as error:
                if is_from_contents(error):
                    raise
                if isinstance(error, CheckpointError):
                    error.__context__ = outer
                    raise
                ours = self._explained(chain_of(error, outer), key)
            if ours.cause == "storage-lost":
                self._opened = None  # few reconnect by themselves
            raise ours  # out here, so that the client's error is not chained to it

        def after_error(error: Exception) -> bool:
            may_pass = isinstance(error, StorageError) and error.errno == errno.EIO
            return may_pass and not is_from_contents(error) and can_repeat() and backoff.pause()

        backoff, outer = Backoff(_PAUSES_SECONDS), sys.exc_info()[1]
        lock = self._locks.setdefault(os.getpid(), threading.RLock())
        turn = nullcontext() if self._is_thread_safe else lock
        return retry(attempt, after_error)

    def _explained(self, chain: Sequence[BaseException], key: str) -> StorageError:
        name, code = self._name(key), _code_of(chain)
        error = next((each for each in chain if type(each) is not FileNotFoundError), chain[0])
        said = f"{type(error).__name__}: {words_of(error, self._url)}".rstrip(": ")
        if code == errno.EACCES:
            words = (
                f"Access to {name} is denied ({said}).\nCheck the credentials, and their rights."
            )
        elif code in (errno.ENOSPC, errno.EDQUOT):
            words = f"There is no room for {name} ({said}).\nDelete files, or get more room."
        elif code == errno.EINVAL:
            words = f"{name} cannot be used that way ({said}).\nCheck the URL."
        elif code == errno.ESHUTDOWN:
            return too_late(name)
        else:
            words = f"{name} fails or cannot be reached ({said}).\nCheck the network and the URL."
        return failure(code, words)


def _code_of(chain: Sequence[BaseException]) -> int:
    """Each client has errors of its own, and wraps them in others."""
    for each in chain:
        statuses = (getattr(each, name, None) for name in ("status_code", "status", "code"))
        status = next((status for status in statuses if isinstance(status, int)), 0)
        is_unusable = isinstance(each, _UNUSABLE) or status in (400, 404)
        if isinstance(each, RuntimeError) and re.search("fork-safe|shutdown", str(each)):
            return errno.ESHUTDOWN
        if isinstance(each, OSError) and faults.cause_of(each) in faults.NO_ROOM:
            return each.errno or errno.ENOSPC
        if isinstance(each, PermissionError) or status in (401, 403):
            return errno.EACCES
        if isinstance(each, TimeoutError):
            return errno.ETIMEDOUT
        if status >= 408 or (isinstance(each, OSError) and each.errno and not is_unusable):
            return errno.EIO
        if not isinstance(each, OSError) and not status and _LOGIN.search(repr(each)):
            return errno.EACCES
    return errno.EINVAL if is_unusable or isinstance(chain[0], _UNUSABLE) else errno.EIO


@contextmanager
def _unless_denied() -> Iterator[None]:
    """For a look that credentials for just a few objects may not allow."""
    outer = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        if _code_of(chain_of(error, outer)) != errno.EACCES:
            raise


def _abandon(file: Any) -> None:
    if isinstance(file, fsspec.spec.AbstractBufferedFile):
        file.closed = True  # or it uploads the rest when it is dropped
        file.discard()
    else:
        file.close()


def _ending_for(key: str) -> str:
    """Of a temporary file's name, so that a sweep can tell whose it is."""
    return f"-{crc32(key.encode(errors='replace')):08x}.tmp"


def _stored(key: str, info: dict[str, Any]) -> Stored:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
    version = version.timestamp() if isinstance(version, datetime) else version  # as in a listing
    return Stored(key, info["size"], f"{info['size']}-{version}".replace('"', ""))
