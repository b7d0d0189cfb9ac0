"""macOS: its own preallocation, and a flush that reaches past the drive's cache. See fcntl(2)."""

import ctypes
import errno
import fcntl
import os
import struct
from contextlib import suppress

from suresave.storage.os.portable import UNSUPPORTED
from suresave.storage.os.posix import Posix

_F_PREALLOCATE = 42
_F_FULLFSYNC = 51
_F_ALLOCATEALL = 4
_F_PEOFPOSMODE = 3
_COPYFILE_ACL_AND_XATTR = 1 | 4
_STAT_BLOCK_BYTES = 512
_FSTORE = struct.Struct("Iiqqq")  # flags, position mode, offset, length, bytes allocated


class MacOS(Posix):
    def preallocate(self, fd: int, offset: int, nbytes: int, *, extend: bool) -> bool:
        # The request counts from the physical end, which an earlier one may have moved.
        status = os.fstat(fd)
        missing = offset + nbytes - max(status.st_size, status.st_blocks * _STAT_BLOCK_BYTES)
        if missing <= 0:
            return True
        try:
            fcntl.fcntl(
                fd, _F_PREALLOCATE, _FSTORE.pack(_F_ALLOCATEALL, _F_PEOFPOSMODE, 0, missing, 0)
            )
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            return False
        return True

    def copy_permissions(self, path: str, status: os.stat_result, fd: int) -> None:
        super().copy_permissions(path, status, fd)
        with suppress(OSError, AttributeError), open(path, "rb") as old:
            ctypes.CDLL(None).fcopyfile(old.fileno(), fd, None, _COPYFILE_ACL_AND_XATTR)

    def flush_file(self, fd: int) -> None:
        try:
            fcntl.fcntl(fd, _F_FULLFSYNC)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            os.fsync(fd)  # only APFS, HFS, FAT and UDF have more than this
