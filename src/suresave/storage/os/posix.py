"""What Linux, macOS and the BSDs have in common."""

import errno
import fcntl
import mmap
import os
import stat
from contextlib import suppress

from suresave.storage.os.portable import UNSUPPORTED, Portable


class Posix(Portable):
    has_positional_io = hasattr(os, "preadv")

    def flush_folder(self, folder: str) -> None:
        try:
            fd = os.open(folder, os.O_RDONLY)
        except PermissionError:  # a drop box: writable, but not readable
            return
        try:
            self.flush_file(fd)
        except OSError as error:
            if error.errno not in {*UNSUPPORTED, errno.EBADF, errno.EACCES}:
                raise
        finally:
            os.close(fd)

    def copy_permissions(self, path: str, status: os.stat_result, fd: int) -> None:
        # Only root may give a file away, but a member may keep its group. FAT has neither.
        with suppress(OSError):
            os.fchown(fd, -1, status.st_gid)
            os.fchown(fd, status.st_uid, -1)
        with suppress(OSError):
            os.fchmod(fd, stat.S_IMODE(status.st_mode))

    def mark_live(self, fd: int) -> None:
        with suppress(OSError):  # without locks, the process id in the file's name must do
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_marked_live(self, path: str) -> bool:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            os.close(fd)
        return False

    def is_open_here(self, status: os.stat_result) -> bool:
        with suppress(OSError):
            for name in os.listdir("/dev/fd"):
                with suppress(OSError):
                    if os.path.samestat(os.fstat(int(name)), status):
                        return True
        return False

    def map_memory(self, nbytes: int, *, scratch: bool) -> mmap.mmap:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
