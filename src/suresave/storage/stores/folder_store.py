"""A folder as a store: a second disk, a network share, or a mounted cloud drive."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from suresave.errors import CheckpointError
from suresave.storage import atomic_file, fault_messages, faults, folders, targets, volumes
from suresave.storage import temporary_files as temporaries
from suresave.storage.os import system
from suresave.storage.pipeline import Contents, contents_of, is_from_contents
from suresave.storage.reading import open_reader
from suresave.storage.retries import Backoff, Result, retry
from suresave.storage.stores.store import Store, Stored, failure

_PAUSES_SECONDS = (0.0, 0.1, 0.5, 2.0)
_COARSEST_CLOCK_NS = 2 * 10**9  # FAT's


class FolderStore(Store):
    def __init__(self, path: str) -> None:
        self.shown = path
        self.path = targets.real_path(os.path.expanduser(targets.local_path(path, "use")))

    def stat(self, key: str) -> Stored | None:
        return self._try("read", key, lambda: _stored(key, self._path_of(key)))

    def list(self, folder: str = "") -> Iterator[Stored]:
        def below(folder: str) -> Iterator[Stored]:
            names, path = [], self._path_of(folder) if folder else self.path
            with suppress(FileNotFoundError):
                names = sorted(os.listdir(path)) if _is_folder(path) else []
            for name in names:
                key = f"{folder}/{name}".lstrip("/")
                path = system.native_path(os.path.join(self.path, *key.split("/")))
                if os.path.islink(path) or temporaries.is_of_kind(name, "tmp"):
                    continue
                if stored := _stored(key, path):
                    yield stored
                else:
                    yield from below(key)

        return iter(self._try("list", folder, lambda: [*below(folder.rstrip("/"))]))

    def read_into(self, stored: Stored, offset: int, *views: memoryview) -> None:
        def read() -> None:
            with open_reader(self._existing(stored.key), direct=False) as reader:
                if _version(os.fstat(reader.file.fileno())) == stored.version:
                    position = offset
                    for view in views:
                        reader.read_into(position, view)
                        position += len(view)
                if _version(os.fstat(reader.file.fileno())) != stored.version:
                    raise self._changed(stored.key)

        self._try("read", stored.key, read)

    def put(self, key: str, contents: Contents, *, exclusive: bool = False) -> None:
        def write(path: str) -> None:
            if exclusive and os.path.lexists(path):
                raise self._taken(key)
            target = targets.PathTarget(self._name(key), path, stock_renames=True)
            file = atomic_file.AtomicFile(target, trust_free_space=False, exclusive=exclusive)
            try:
                with volumes.size_limit_enforced(target.folder, contents.nbytes), file:
                    file.reserve(contents.nbytes)
                    file.write(contents)
            except OSError as error:
                if exclusive and error.errno == errno.EEXIST and error.filename == path:
                    raise self._taken(key) from None
                if not (exclusive and file.replaced):  # another attempt would find this one's file
                    raise

        self._try("write", key, lambda: self._replace(key, write), contents)

    def copy(self, source: str, target: str) -> None:
        def copy() -> None:
            with contents_of(self._existing(source)) as contents:
                self.put(target, contents)

        self._try("read", source, copy)

    def move(self, source: str, target: str) -> None:
        def rename(path: str) -> None:
            atomic_file.replace_patiently(self._existing(source), path)
            system.flush_folder(os.path.dirname(path))

        self._try("write", target, lambda: self._replace(target, rename))
        self._prune(self._path_of(source))

    def delete(self, key: str) -> None:
        def unlink() -> None:
            if _stored(key, path := self._path_of(key)):
                with suppress(FileNotFoundError):
                    os.unlink(path)
            self._prune(path)

        self._try("delete", key, unlink)

    def sweep(self, key: str) -> None:
        """Their names do not tell the key, so a live writer's on this machine are left."""
        path = self._try("write", key, lambda: self._path_of(key))
        for temporary in temporaries.found_in(os.path.dirname(path), "tmp"):
            if temporaries.is_abandoned(temporary, patient=False):
                temporaries.discard(temporary)
        self._prune(path)

    def _replace(self, key: str, publish: Callable[[str], None]) -> None:
        if os.path.isdir(path := self._path_of(key)):  # Windows would call that a denial
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        try:
            old = os.stat(path) if os.path.isfile(path) else None
            folders.create(os.path.dirname(path))
            publish(path)
        except BaseException:
            self._prune(path)
            raise
        with suppress(OSError):
            new = os.stat(path)  # whose version must differ, also within one tick of the clock
            if old and new.st_size == old.st_size and new.st_mtime_ns <= old.st_mtime_ns:
                os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns + _COARSEST_CLOCK_NS))

    def _prune(self, path: str) -> None:
        """Remove the empty folders above `path`."""
        while len(path := os.path.dirname(path)) > len(_plain(self.path, like=path)):
            with suppress(OSError):
                if not os.listdir(path):  # some mounts would remove a full one
                    os.rmdir(path)

    def _path_of(self, key: str) -> str:
        path = system.native_path(os.path.join(self.path, *self._checked(key).split("/")))
        problem = os.name == "nt" and system.name_problem(f".\\{key}")
        real = targets.real_path(path)
        inside = os.path.join(_plain(self.path, like=real), "")
        if problem or not os.path.normcase(real).startswith(os.path.normcase(inside)):
            words = f"{key!r} names no file inside {self.shown}."
            raise failure(errno.EINVAL, f"{words} {problem or 'It leads out of that folder.'}")
        return path

    def _existing(self, key: str) -> str:
        if _stored(key, path := self._path_of(key)) is None:
            self._require_present()
            raise self._missing(key)
        return path

    def _require_present(self) -> None:
        parent = os.path.dirname(self.path)
        volumes.require_mounted(parent)
        volumes.require_mounted(self.path)
        if not os.path.isdir(self.path) and (os.path.isfile(self.path) or not _is_folder(parent)):
            wrong = self.path if os.path.isfile(self.path) else parent
            advice = "Mount its drive or create it, or correct the path."
            raise failure(errno.EINVAL, f"There is no folder {wrong}.\n{advice}")

    def _try(
        self, verb: str, key: str, action: Callable[[], Result], contents: Contents | None = None
    ) -> Result:
        def attempt() -> Result:
            self._require_present()
            result = action()
            self._require_present()  # or what was not found says nothing
            return result

        def after_error(error: Exception) -> bool:
            if isinstance(error, CheckpointError) or not isinstance(error, OSError):
                return False
            if is_from_contents(error):
                return False
            # Another's delete may prune a folder just as it is needed.
            may_pass = faults.may_pass(error) or error.errno in (errno.ENOENT, errno.EEXIST)
            if may_pass and (contents is None or contents.hold()) and backoff.pause():
                return True
            path, nbytes = os.path.join(self.path, key), contents.nbytes if contents else 0
            why = fault_messages.explain(error, self._name(key), path, nbytes, verb)
            if verb != "write" and faults.cause_of(error) == "permission-denied":
                why = fault_messages.Explanation(why.headline, "", "Change the permissions.")
            raise faults.as_checkpoint_error(error, why.message(), path) from error

        backoff = Backoff(_PAUSES_SECONDS)
        return retry(attempt, after_error)


def _plain(path: str, *, like: str) -> str:
    """On Windows only a long path has a prefix. This gives `path` one if `like` has."""
    if like.startswith("\\\\?\\") and not path.startswith("\\\\?\\"):
        return "\\\\?\\" + (f"UNC{path[1:]}" if path.startswith("\\\\") else path)
    return path


def _is_folder(path: str) -> bool:
    """Unlike `isdir`, it raises if the disk does not answer or may not be asked."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _stored(key: str, path: str) -> Stored | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stored(key, status.st_size, _version(status)) if stat.S_ISREG(status.st_mode) else None


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"
