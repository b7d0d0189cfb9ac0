"""Saves that cannot be atomic: over the previous file, into an open file, or down a stream.

All of them write in order. A kill then leaves a file that plainly lacks its end, and never one
that loads with a mix of old and new values.
"""

import errno
import io
import os
import select
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import psutil

from suresave.storage import atomic_file, volumes
from suresave.storage.buffers import CHUNK_BYTES
from suresave.storage.os import system
from suresave.storage.os.portable import UNSUPPORTED
from suresave.storage.pipeline import Contents, FileSink, stream
from suresave.storage.targets import DeviceTarget, OpenFileTarget, PathTarget

_NEAREST_PARENTS = 2  # there may be a shell in between
_PROOF_BYTES = 32 << 10  # more than the slack in a last block


def is_held(target: PathTarget) -> bool:
    """Whether the program has the file open, and so expects the new contents behind its handle."""
    try:
        status = os.stat(target.path)
    except OSError:
        return False
    if target.stock_renames or os.name == "nt" or not stat.S_ISREG(status.st_mode):
        return False  # Windows refuses the rename, which tells the same
    if system.is_open_here(status):
        return not system.is_mapped(status)  # the tensors being saved may lie in that very file
    if not status.st_size:  # a temporary file, which a parent may have made for its child to fill
        with suppress(psutil.Error, OSError):
            for parent in psutil.Process().parents()[:_NEAREST_PARENTS]:
                if any(file.path == target.path for file in parent.open_files()):
                    return True
    return False


class Overwrite:
    """One attempt to write over the target itself, which is left alone unless the new file fits.

    `before_emptying` is called when it is known to fit, while the previous file is still whole.
    """

    def __init__(
        self, target: PathTarget, before_emptying: Callable[[], None], *, under_quota: bool = False
    ) -> None:
        self._target = target
        self._before_emptying = before_emptying
        self._under_quota = under_quota
        self.began = False

    def write(self, contents: Contents) -> bool:
        """Returns whether the file is known to be on the disk."""
        try:
            fd = self._open_reserved(contents.nbytes)
        except OSError as error:
            if self.began or error.errno not in {errno.EPERM, *UNSUPPORTED}:
                raise
            fd = self._open_emptied(contents.nbytes)
        try:
            flushed = _write_and_flush(contents, fd, 0)
        finally:
            atomic_file.close(fd)
        system.flush_folder(self._target.folder)
        return flushed

    def _open_reserved(self, nbytes: int) -> int:
        fd = atomic_file.open_for_writing(self._target.path, os.O_CREAT)
        try:
            self._reserve_and_empty(fd, nbytes)
        except BaseException:
            atomic_file.close(fd)
            raise
        return fd

    def _open_emptied(self, nbytes: int) -> int:
        """Mountpoint for S3 opens an existing file for writing only with O_TRUNC."""
        if volumes.shows_less_than(
            self._target.folder, nbytes - os.path.getsize(self._target.path)
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._before_emptying()
        fd = atomic_file.open_for_writing(self._target.path, os.O_CREAT | os.O_TRUNC)
        self.began = True
        return fd

    def _reserve_and_empty(self, fd: int, nbytes: int) -> None:
        previous_bytes = os.fstat(fd).st_size
        try:
            volumes.reserve(fd, 0, nbytes, self._target.folder, extend=False)
            if self._under_quota:
                _prove_room(fd, previous_bytes, max(0, nbytes - previous_bytes))
            self._before_emptying()
        except BaseException:
            with suppress(OSError):
                os.ftruncate(fd, previous_bytes)  # frees what the reservation did claim
            raise
        self.began = True
        if previous_bytes or self._under_quota:
            self._empty(fd, previous_bytes)
            system.preallocate(fd, 0, nbytes, extend=False)

    def _empty(self, fd: int, previous_bytes: int) -> None:
        try:
            os.ftruncate(fd, 0)
        except OSError:  # as on Windows, if another program has the file mapped
            self.began = os.fstat(fd).st_size != previous_bytes
            raise


def _prove_room(fd: int, length: int, growth: int) -> None:
    """Grow the file. Free space does not show a quota, and a user may be so far over it that the
    previous file's room would not come back.
    """
    left = growth + _PROOF_BYTES
    if system.preallocate(fd, length, left, extend=False):
        return
    os.lseek(fd, length, os.SEEK_SET)
    while left and (count := os.write(fd, bytes(min(left, CHUNK_BYTES)))):
        left -= count
    system.try_to_flush(fd)  # a network mount checks its quota only now
    os.lseek(fd, 0, os.SEEK_SET)


def write_open_file(contents: Contents, target: OpenFileTarget, *, flush: bool = True) -> bool:
    """Write at the file's position, and rewind on failure. Returns whether it is on the disk."""
    file, fd = target.file, target.file.fileno()
    folder = None if target.path is None else os.path.dirname(target.path)
    file.flush()
    length_before = os.fstat(fd).st_size
    start = length_before if "a" in file.mode else file.tell()
    try:
        with volumes.size_limit_enforced(folder, start + contents.nbytes):
            volumes.reserve(fd, start, contents.nbytes, folder, extend=False)
            os.lseek(fd, start, os.SEEK_SET)
            flushed = _write_and_flush(contents, fd, start, flush)
        if flush and folder is not None:
            system.flush_folder(folder)
    except BaseException:
        with suppress(OSError):
            os.ftruncate(fd, length_before)
        with suppress(OSError):
            _move_to(file, start)
        raise
    _move_to(file, start + contents.nbytes)
    return flushed


def _move_to(file: IO[bytes], position: int) -> None:
    file.seek(0, os.SEEK_END)  # makes a buffered file forget the position that it has cached
    file.seek(position)


def _write_and_flush(contents: Contents, fd: int, start: int, flush: bool = True) -> bool:
    sink = FileSink(fd, contents.nbytes, start=start, in_order=True)
    stream(contents, sink)
    sink.finish()
    return flush and system.try_to_flush(fd)


def write_device(contents: Contents, target: DeviceTarget) -> None:
    with open(target.path, "wb", buffering=0) as device:
        write_stream(contents, device)


def write_stream(contents: Contents, file: IO[bytes]) -> None:
    try:
        stream(contents, _StreamSink(file))
        if flush := getattr(file, "flush", None):
            flush()
    except OSError as error:
        if error.errno == errno.EINVAL and _is_windows_pipe(file):  # its word for a closed one
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error
        raise


def _is_windows_pipe(file: IO[bytes]) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return os.name == "nt" and stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
    return False


class _StreamSink:
    in_order = True
    # The object may not be thread-safe, and Ctrl+C must reach a write that a pipe blocks.
    on_calling_thread = True

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, offset: int, data: memoryview) -> None:
        if not isinstance(self._file, io.RawIOBase):
            self._file.write(bytes(data))  # an object may keep what it gets, and `data` is reused
            return
        while data:
            count = self._file.write(data)
            if count is None:  # a non-blocking pipe is full
                select.select([], [self._file], [])
            elif count == 0:
                raise OSError(errno.EIO, "the file accepted no bytes")
            else:
                data = data[count:]
