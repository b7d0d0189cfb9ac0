"""The lock that gives a run's folder one live writer."""

import errno
import os
import re
import weakref
from contextlib import suppress

import filelock

from suresave import notices
from suresave.errors import StorageError
from suresave.storage import targets

LOCK_NAME = ".suresave.lock"

_NO_LOCKS = {errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}  # the last is Lustre's
# filelock makes and deletes such a file, which rclone then brings back.
_PROBE = re.compile(r"\.filelock-probe-[0-9a-f]+")


class FolderLock:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._release: weakref.finalize[[filelock.BaseFileLock], FolderLock] | None = None
        self._device: int | None = None

    @property
    def is_held(self) -> bool:
        return self._release is not None and self._release.alive

    def acquire(self) -> None:
        if self.is_held:
            return
        path = os.path.join(targets.real_path(self._folder), LOCK_NAME)
        # One lock for the whole process, so that a notebook's cell can be run again.
        # A soft lock would outlive its process, and refuse every restart on another node.
        self._lock = filelock.FileLock(
            path, thread_local=False, is_singleton=True, fallback_to_soft=False
        )
        if self._take():
            self._release = weakref.finalize(self, _let_go, self._lock)
            self._release.atexit = False  # a background save may still be running then

    def renew(self) -> None:
        """Take it again if it locks nothing any more: after a remount, or a cleaner's visit."""
        if not self.is_held:
            return
        with suppress(FileNotFoundError):
            os.stat(self._lock.lock_file)
            if os.stat(self._folder).st_dev == self._device:
                return
        self._device = None
        _let_go(self._lock, force=True)
        self._take()

    def release(self) -> None:
        if self._release is None or not self.is_held:
            return
        with suppress(OSError):
            for name in filter(_PROBE.fullmatch, os.listdir(self._folder)):
                os.unlink(os.path.join(self._folder, name))
        self._release()

    def _take(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise StorageError(
                "file-locked",
                f"Cannot keep checkpoints in {self._folder}: another live process is using it.\n"
                "Each would delete the other's checkpoints. End it, or choose another folder.",
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            notices.warning(
                f"The file system of {self._folder} has no locks ({error.strerror}), so nothing "
                "keeps a second run out of this folder."
            )
            return False
        self._device = os.stat(self._folder).st_dev
        return True


def _let_go(lock: filelock.BaseFileLock, *, force: bool = False) -> None:
    with suppress(OSError):  # the mount has gone, and the lock with it
        lock.release(force=force)
