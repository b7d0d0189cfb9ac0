"""The atomic file: open a sibling of the target, reserve, write, flush, rename, flush the folder.

The bytes come from our pipeline, or from other code that is given a path or a descriptor.
"""

import errno
import functools
import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress

from suresave.storage import faults, folders, targets, temporary_files, volumes
from suresave.storage.os import system
from suresave.storage.pipeline import Contents, FileSink, contents_of, stream
from suresave.storage.retries import Backoff, retry
from suresave.storage.targets import PathTarget

# A virus scanner or an indexer lets go of a file within a few seconds.
_LOCKED_PAUSES_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 2.0, 2.0)
# How some FUSE servers report a full disk, too.
_ANY_FAILED_WRITE = (errno.EIO, errno.EPERM, errno.ESPIPE)

# Folders in which a nameless file could not be named, or a write had to come in order.
_awkward_folders: set[str] = set()
# Temporary files whose mount was away when they were to go. No sweep takes a live writer's.
_undeleted: set[str] = set()
_renames: dict[str, OSError | None] = {}  # by folder, why it has none at all
# Descriptors that a forked child closes. A DataLoader worker would otherwise hold a checkpoint's
# disk space, and the lock that marks its writer as live, for as long as the worker runs.
_open: set[int] = set()
_lock = threading.RLock()

WRITE_FLAGS = os.O_WRONLY | getattr(os, "O_BINARY", 0)


class AtomicFile:
    """One attempt. Leaving the `with` block before the commit leaves nothing behind.

    Either `reserve` and then `write`, which commits; or `commit` what other code has written, to
    `fd` after `reserve`, or to `path_to_write`.
    """

    def __init__(
        self,
        target: PathTarget,
        *,
        trust_free_space: bool = True,
        access: int = os.O_WRONLY,
        exclusive: bool = False,
    ) -> None:
        """With `exclusive`, the commit raises `FileExistsError` instead of replacing a file."""
        self.target = target
        self._exclusive = exclusive
        self._trust_free_space = trust_free_space
        self._access = access
        self._fd: int | None = None
        self._temporary: str | None = None
        self._hidden_folder: str | None = None
        self._preallocated = self._looked_full = False
        self.created = False
        self.replaced = False

    def __enter__(self) -> "AtomicFile":
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # whatever brought us here is the error to report
            # rclone creates an empty file only some time after its close, even if it is deleted.
            if self._fd is not None and self._temporary and not os.fstat(self._fd).st_size:
                os.write(self._fd, b"\0")
        with suppress(OSError):
            self._close()
        if self._hidden_folder is not None:
            temporary_files.discard(self._hidden_folder)
        elif self._temporary is not None:
            _delete(self._temporary)

    def reserve(self, nbytes: int) -> None:
        folder = self.target.folder
        previous = _replaceable_status(self.target)
        temporary_files.sweep(folder)
        for path in _undeleted.copy():
            # Also in the folders beside it, as each save of shards has its own.
            if os.path.dirname(os.path.dirname(path)) == os.path.dirname(folder):
                _delete(path)
        fd = self._create(0o666 if previous is None else stat.S_IMODE(previous.st_mode) | 0o600)
        self.created = True
        system.mark_live(fd)
        if previous is not None:
            system.copy_permissions(self.target.path, previous, fd)
        checked_folder = folder if self._trust_free_space else None
        self._preallocated = volumes.reserve(fd, 0, nbytes, checked_folder, extend=True)
        if not (self._preallocated or self._trust_free_space):
            self._looked_full = volumes.shows_less_than(folder, nbytes)

    def write(self, contents: Contents, *, flush: bool = True) -> bool:
        """Stream and commit. Returns whether the file is known to be on the disk."""
        folder = self.target.folder
        # Without preallocation a write out of order leaves a gap, which FAT fills with zeros
        # and a cloud drive refuses.
        in_order = not self._preallocated or folder in _awkward_folders
        sink = FileSink(self.fd, contents.nbytes, in_order=in_order)
        try:
            stream(contents, sink)
            sink.finish()
            flushed = self._finish(flush)
        except faults.TryAgain:
            raise
        except OSError as error:
            if error.errno == errno.ESPIPE:
                _awkward_folders.add(folder)
            # Asked now, before the temporary file's room is freed.
            missing = 0 if self._preallocated else sink.missing_bytes
            if error.errno in _ANY_FAILED_WRITE and (
                self._looked_full or volumes.shows_less_than(folder, missing)
            ):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        self._rename_into_place(flush)
        return flushed

    @property
    def fd(self) -> int:
        assert self._fd is not None, "reserve comes first"
        return self._fd

    def path_to_read(self) -> str:
        """Until the commit. Only Linux has files without a name."""
        return self._temporary or f"/proc/self/fd/{self.fd}"

    def path_to_write(self, *, under_its_name: bool = False) -> str:
        """Where other code may make the new file, or a link. Nothing is there yet.

        `under_its_name` is for code that writes the file's name into the file, as torch does.
        """
        self._temporary = temporary_files.new_path(self.target.folder)
        if under_its_name:
            os.mkdir(self._temporary)
            self._hidden_folder = self._temporary
            self._temporary = os.path.join(self._temporary, os.path.basename(self.target.shown))
        return self._temporary

    def commit(self, *, flush: bool = True) -> bool:
        """For what other code has written and closed. Returns whether it is on the disk."""
        flushed = flush
        if self._fd is not None:
            flushed = self._finish(flush)
        elif not os.path.islink(path := self.path_to_read()):
            if self.target.inherits:
                inherit(self.target.path, path)
            flushed = flush and folders.flush_file(path)
        self._rename_into_place(flush)
        return flushed

    def _finish(self, flush: bool) -> bool:
        flushed = flush and system.try_to_flush(self.fd)
        self._temporary = self._temporary or self._name(self.fd)
        self._close()  # network mounts report errors here, and Windows renames no open file
        return flushed

    def _rename_into_place(self, flush: bool) -> None:
        assert self._temporary is not None
        rename = _rename_unless_taken if self._exclusive else replace_patiently
        rename(self._temporary, self.target.path)
        self._temporary, self.replaced = None, True
        if flush:
            system.flush_folder(self.target.folder)

    def _create(self, mode: int) -> int:
        folder = self.target.folder
        if folder not in _awkward_folders:
            self._fd = _opened(lambda: system.open_nameless(folder, mode))
        if self._fd is None:
            self._temporary = temporary_files.new_path(folder)
            self._fd = open_for_writing(
                self._temporary, os.O_CREAT | os.O_EXCL | self._access, mode
            )
        return self._fd

    def _name(self, fd: int) -> str:
        self._temporary = temporary_files.new_path(self.target.folder)
        try:
            system.name_file(fd, self._temporary)
        except OSError as error:
            if faults.cause_of(error) in faults.NO_ROOM:
                raise
            _awkward_folders.add(self.target.folder)
            raise faults.TryAgain(error.errno, error.strerror) from error
        return self._temporary

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            close(fd)


def try_to_create(path: str, folder: str, make_data: Callable[[], bytes]) -> bool:
    """The short way for a small file whose name is free: write it nameless, then name it.

    It is not flushed. False at anything unusual, and then nothing is left: an `AtomicFile` can
    replace a file, does without nameless ones, and lets its caller tell what is wrong.
    """
    if folder in _awkward_folders or (fd := system.open_nameless(folder, 0o666)) is None:
        return False
    try:
        data = make_data()
        os.write(fd, data)
        os.close(os.dup(fd))  # some mounts report errors only at a close
        status = os.fstat(fd)
        if status.st_size != len(data):
            return False
        _check_once(folder, status.st_dev)
        system.name_file(fd, path)  # which never replaces
    except OSError:
        return False
    finally:
        with suppress(OSError):
            os.close(fd)
    return True


@functools.lru_cache(maxsize=4096)
def _check_once(folder: str, device: int) -> None:
    """A mount that has gone shows as another device."""
    volumes.require_mounted(folder)
    temporary_files.sweep(folder)


def copy(source: str, target: str) -> None:
    """`target` appears whole and on the disk, or not at all. A link of that name is replaced."""
    place = targets.in_place_of_link(target)
    with contents_of(source) as contents, AtomicFile(place, trust_free_space=False) as file:
        file.reserve(contents.nbytes)
        file.write(contents)


def _replaceable_status(target: PathTarget) -> os.stat_result | None:
    if not target.inherits:
        return None
    if not target.stock_renames:
        return writable_status(target.path)
    with suppress(FileNotFoundError):
        if stat.S_ISREG((status := os.lstat(target.path)).st_mode):
            return status
    return None


def inherit(old: str, new: str) -> None:
    """Give a file or a folder the permissions and attributes that an overwrite would have kept."""
    with suppress(OSError):  # there is no old one, or this is Windows and a folder
        status, fd = os.stat(old), os.open(new, os.O_RDONLY)
        try:
            system.copy_permissions(old, status, fd)
        finally:
            os.close(fd)


def try_a_rename(folder: str) -> None:
    """Raises `RenameRefused` where no file can be renamed, as on Mountpoint for S3."""
    before, after = temporary_files.new_path(folder), temporary_files.new_path(folder)
    try:
        with open(before, "xb") as file:
            file.write(b"\0")  # a cloud drive creates an empty file only later
        replace_patiently(before, after)
    except faults.RenameRefused:
        raise
    except OSError:  # a save will meet it too, and has the words for it
        pass
    finally:
        _delete(before if os.path.lexists(before) else after)


def require_renames(folder: str) -> None:
    """Asked before a large file is written: such a mount would upload it, and may not delete it."""
    if folder not in _renames and os.path.isdir(folder):
        _renames[folder] = None
        try:
            if volumes.kind_of(folder) == "fuse":  # a driver that does not give its name
                try_a_rename(folder)
        except faults.RenameRefused as refusal:
            _renames[folder] = refusal.with_traceback(None)
    if known := _renames.get(folder):
        raise faults.RenameRefused(known.errno, known.strerror)


def writable_status(path: str) -> os.stat_result | None:
    """The status of the file at `path`, if any. Raises what opening it for writing would."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    # A rename would get past a read-only mode, with which its owner means to protect the file.
    if not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        os.close(os.open(path, WRITE_FLAGS))
    return status


def _delete(temporary: str) -> None:
    try:
        os.unlink(temporary)
    except OSError as error:
        is_away = faults.may_pass(error) or volumes.lost_mount(os.path.dirname(temporary))
        if is_away or os.path.lexists(temporary):
            _undeleted.add(temporary)
            return
    _undeleted.discard(temporary)


def replace_patiently(temporary: str, path: str) -> None:
    def replace() -> None:
        try:
            system.replace(temporary, path)
        except OSError as error:
            raise faults.of_rename(error) from error

    backoff = Backoff(_LOCKED_PAUSES_SECONDS)
    retry(replace, lambda error: isinstance(error, faults.FileHeld) and backoff.pause())


def _rename_unless_taken(temporary: str, path: str) -> None:
    """In one step where there are hard links, and on Windows. Elsewhere two racers may both win."""
    with suppress(OSError):
        if os.name == "nt":
            return os.rename(temporary, path)  # which never replaces there
        os.link(temporary, path)
    if not os.path.lexists(path):
        return replace_patiently(temporary, path)
    # The link's own answer is not enough: NFS may lose it, and then refuse the repeated request.
    if os.name == "nt" or not os.path.samestat(os.lstat(temporary), os.lstat(path)):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
    return _delete(temporary)


def _opened(open_one: Callable[[], int | None]) -> int | None:
    with _lock:
        fd = open_one()
        if fd is not None:
            _open.add(fd)
        return fd


def open_for_writing(path: str, flags: int, mode: int = 0o666) -> int:
    flags |= WRITE_FLAGS & ~os.O_WRONLY if flags & os.O_RDWR else WRITE_FLAGS
    fd = _opened(lambda: os.open(path, flags, mode))
    assert fd is not None
    return fd


def close(fd: int) -> None:
    with _lock:
        if fd not in _open:  # this is the child, in which the number may mean another file by now
            return
        _open.remove(fd)
    os.close(fd)


def _close_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _open:
        os.close(_open.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_close_in_child,
    )
