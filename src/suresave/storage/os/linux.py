"""Linux: nameless files, fallocate, direct I/O, huge pages and cgroups."""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import resource
from contextlib import suppress
from pathlib import Path

from suresave.storage.os import cgroups
from suresave.storage.os.portable import UNSUPPORTED
from suresave.storage.os.posix import Posix

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_FALLOC_FL_KEEP_SIZE = 1
_MADV_FREE = 8
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_CACHE_SAMPLES = 16
_WRITE_BACK_LAG_BYTES = 128 << 20

_libc = ctypes.CDLL(None, use_errno=True)
# Not posix_fallocate: where the kernel says no, glibc emulates it by writing to every block.
_fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Linux(Posix):
    has_huge_pages = True

    def open_nameless(self, folder: str, mode: int) -> int | None:
        if not hasattr(os, "O_TMPFILE") or not _has_proc():
            return None
        try:
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
        except OSError:  # if the folder is the trouble, opening a named file will say so
            return None

    def exchange(self, one: str, other: str) -> bool:
        rename = getattr(_libc, "renameat2", None)  # glibc 2.28
        names = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
        return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0

    def name_file(self, fd: int, path: str) -> None:
        # Only linkat follows the link, and Python calls it if given a dir_fd (which goes unused).
        os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd, follow_symlinks=True)

    def preallocate(self, fd: int, offset: int, nbytes: int, *, extend: bool) -> bool:
        if _fallocate(fd, 0 if extend else _FALLOC_FL_KEEP_SIZE, offset, nbytes) == 0:
            return True
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
        # Mounts refuse with all kinds of codes, and tmpfs gives up at any signal. A real fault
        # shows again in the writes.
        return False

    def set_direct(self, fd: int, direct: bool) -> bool:
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if direct else flags & ~os.O_DIRECT)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            return False
        return True

    def is_cached(self, fd: int, nbytes: int) -> bool:
        cached = 0
        state = ctypes.c_ubyte()
        for sample in range(_CACHE_SAMPLES):
            offset = nbytes * sample // _CACHE_SAMPLES // mmap.PAGESIZE * mmap.PAGESIZE
            try:
                with mmap.mmap(fd, 1, offset=offset, access=mmap.ACCESS_COPY) as page:
                    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
                    if _libc.mincore(address, 1, ctypes.byref(state)) == 0:
                        cached += state.value & 1
            except (OSError, ValueError):
                return False
        return cached > _CACHE_SAMPLES // 2

    def start_write_back(self, fd: int, offset: int, nbytes: int) -> None:
        # This advice starts the write-back of dirty pages and drops the clean ones. Unlike a
        # waiting sync_file_range, it cannot consume an error that the final fsync must see.
        with suppress(OSError):
            os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_DONTNEED)
            if offset >= _WRITE_BACK_LAG_BYTES:
                os.posix_fadvise(fd, offset - _WRITE_BACK_LAG_BYTES, nbytes, os.POSIX_FADV_DONTNEED)

    def copy_permissions(self, path: str, status: os.stat_result, fd: int) -> None:
        super().copy_permissions(path, status, fd)
        with suppress(OSError):
            for name in os.listxattr(path):  # the ACL is one of them
                # A write drops a file's capabilities, and the others there vouch for its contents.
                if not name.startswith(("security.capability", "security.ima", "security.evm")):
                    with suppress(OSError):
                        os.setxattr(fd, name, os.getxattr(path, name))

    def is_mapped(self, status: os.stat_result) -> bool:
        try:
            lines = Path("/proc/self/maps").read_bytes().splitlines()
        except OSError:
            return False
        return any(_maps_file(line, status) for line in lines)

    def map_memory(self, nbytes: int, *, scratch: bool) -> mmap.mmap:
        memory = super().map_memory(nbytes, scratch=scratch)
        if scratch:
            _advise(memory, _MADV_HUGEPAGE)
            # Else a forked DataLoader worker makes every later refill copy its pages first.
            # MADV_DONTFORK would leave the child an object that unmaps someone else's memory.
            _advise(memory, _MADV_WIPEONFORK)
        return memory

    def populate(self, address: int, nbytes: int, *, huge: bool) -> bool:
        if huge:  # mmap's own madvise would hold the GIL
            _libc.madvise(address, nbytes, _MADV_HUGEPAGE)
        return not _libc.madvise(address, nbytes, _MADV_POPULATE_WRITE)

    def lend_back(self, memory: mmap.mmap) -> bool:
        return _advise(memory, _MADV_FREE)

    def discard(self, memory: mmap.mmap, start: int, nbytes: int) -> None:
        with suppress(OSError):  # locked pages go with the mapping
            memory.madvise(mmap.MADV_DONTNEED, start, nbytes)

    def container_free_bytes(self) -> int | None:
        return cgroups.free_bytes(Path("/proc/self"))

    def oom_kill_count(self) -> int | None:
        return cgroups.oom_kill_count(Path("/proc/self"))

    def spare_address_space_bytes(self) -> int | None:
        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit == resource.RLIM_INFINITY:
            return None
        try:
            mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
        except OSError:
            return None
        return limit - mapped_pages * mmap.PAGESIZE


def _maps_file(line: bytes, status: os.stat_result) -> bool:
    """For a line of /proc/self/maps. The inode alone is no proof: each tmpfs counts from 2."""
    _, _, _, device, inode, *name = line.split(maxsplit=5)
    if not name or int(inode) != status.st_ino:
        return False
    if os.makedev(*(int(part, 16) for part in device.split(b":"))) == status.st_dev:
        return True
    try:  # btrfs and overlays show one device there, and another in `stat`
        return os.path.samestat(os.stat(name[0].replace(b"\\012", b"\n")), status)
    except OSError:
        return False


def _advise(memory: mmap.mmap, advice: int) -> bool:
    try:
        memory.madvise(advice)
    except OSError:  # an older kernel
        return False
    return True


@functools.cache
def _has_proc() -> bool:
    return os.path.isdir("/proc/self/fd")
