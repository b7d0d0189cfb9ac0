"""Windows: its rules for names, held files, its reservation, and a written-through rename."""

import ctypes
import errno
import os
import sys
from contextlib import suppress

import psutil

from suresave.storage.os.portable import Portable
from suresave.storage.retries import Backoff, retry

assert sys.platform == "win32"

import msvcrt  # noqa: E402
from ctypes import wintypes  # noqa: E402

_GENERIC_READ = 0x80000000
_FILE_SHARE_READ_WRITE = 3
_OPEN_EXISTING = 3
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_SHARING_VIOLATION = 32
_HELD_SECONDS = 7  # a virus scanner or an indexer lets go of a file by then
_HELD_POLL_SECONDS = 0.05
_FILE_ALLOCATION_INFO = 5
_MOVEFILE_REPLACE_EXISTING = 1
_MOVEFILE_WRITE_THROUGH = 8
_NO_ROOM = {39, 112, 223, 1295}  # the disk is full (twice), the file too large, the quota used up
_NO_FLUSH = {1, 50, 120}  # an invalid function, not supported, not implemented
_FORBIDDEN = '<>:"|?*'
_LONG_PREFIX, _DEVICE_PREFIX = "\\\\?\\", "\\\\.\\"
_LONGEST_NAME_CHARS = 255
_LONG_FROM_CHARS = 200  # leaves room below MAX_PATH for a temporary name in the same folder

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.SetFileInformationByHandle.argtypes = [
    wintypes.HANDLE, ctypes.c_int, wintypes.LPVOID, wintypes.DWORD,
]  # fmt: skip
_kernel32.CreateFileW.argtypes = [
    wintypes.LPCWSTR, wintypes.DWORD, wintypes.DWORD, wintypes.LPVOID,
    wintypes.DWORD, wintypes.DWORD, wintypes.HANDLE,
]  # fmt: skip
_kernel32.CreateFileW.restype = wintypes.HANDLE
_kernel32.FlushFileBuffers.argtypes = [wintypes.HANDLE]
_kernel32.MoveFileExW.argtypes = [wintypes.LPCWSTR, wintypes.LPCWSTR, wintypes.DWORD]


class Windows(Portable):
    def native_path(self, path: str) -> str:
        if path.startswith((_LONG_PREFIX, _DEVICE_PREFIX)):
            return path
        absolute = os.path.abspath(path)  # behind the prefix, "/" and ".." are not understood
        if len(absolute) < _LONG_FROM_CHARS:
            return path
        return _LONG_PREFIX + (f"UNC{absolute[1:]}" if absolute.startswith("\\\\") else absolute)

    def name_problem(self, path: str) -> str | None:
        below_drive = os.path.splitdrive(path)[1]
        for char in below_drive:
            if char in _FORBIDDEN or char < " ":
                return f"Windows does not allow {char!r} in a name."
        for name in below_drive.replace("/", "\\").split("\\"):
            if len(name) > _LONGEST_NAME_CHARS:
                return f"Windows allows at most {_LONGEST_NAME_CHARS} characters in a name."
        # Which names are reserved, such as aux.pt, depends on the release, so Windows is asked.
        device = os.path.abspath(path)
        if device.startswith(_DEVICE_PREFIX) and not os.path.splitdrive(device)[1]:
            name = device.removeprefix(_DEVICE_PREFIX).upper()
            return f"Windows reserves the name {name} for a device."
        return None

    def open_to_read(self, path: str, flags: int) -> int:
        backoff = Backoff([_HELD_POLL_SECONDS] * int(_HELD_SECONDS / _HELD_POLL_SECONDS))
        return retry(
            lambda: _open(path, flags),
            lambda error: getattr(error, "winerror", 0) == _SHARING_VIOLATION and backoff.pause(),
        )

    def preallocate(self, fd: int, offset: int, nbytes: int, *, extend: bool) -> bool:
        # An allocation below the file's length would truncate it.
        allocation = ctypes.c_int64(max(offset + nbytes, os.fstat(fd).st_size))
        if _kernel32.SetFileInformationByHandle(
            msvcrt.get_osfhandle(fd),
            _FILE_ALLOCATION_INFO,
            ctypes.byref(allocation),
            ctypes.sizeof(allocation),
        ):
            return True
        if (code := ctypes.get_last_error()) in _NO_ROOM:
            raise ctypes.WinError(code)
        return False

    def flush_file(self, fd: int) -> None:
        # Not os.fsync: the C runtime reports every failure of this call as EBADF.
        if _kernel32.FlushFileBuffers(msvcrt.get_osfhandle(fd)):
            return
        error = ctypes.WinError(code := ctypes.get_last_error())
        if code in _NO_FLUSH:
            error.errno = errno.ENOTSUP
        elif error.errno == errno.EINVAL:  # Python's word for an unknown code; ours for no flush
            error.errno = errno.EIO
        raise error

    def replace(self, source: str, target: str) -> None:
        # A folder cannot be flushed here, so the rename itself has to reach the disk.
        flags = _MOVEFILE_REPLACE_EXISTING | _MOVEFILE_WRITE_THROUGH
        if not _kernel32.MoveFileExW(source, target, flags):
            raise ctypes.WinError(ctypes.get_last_error())

    def is_mapped(self, status: os.stat_result) -> bool:
        with suppress(OSError, psutil.Error):
            for mapping in psutil.Process().memory_maps():
                with suppress(OSError):
                    if os.path.samestat(os.stat(self.native_path(mapping.path)), status):
                        return True
        return False


def _open(path: str, flags: int) -> int:
    try:
        return os.open(path, flags)
    except PermissionError:  # which is how the C runtime reports a held file, too
        handle = _kernel32.CreateFileW(
            path, _GENERIC_READ, _FILE_SHARE_READ_WRITE, None, _OPEN_EXISTING, 0, None
        )
        if handle != _INVALID_HANDLE:
            return msvcrt.open_osfhandle(handle, flags)
        if (code := ctypes.get_last_error()) != _SHARING_VIOLATION:
            raise
        raise OSError(None, ctypes.FormatError(code).rstrip("."), path, code) from None
