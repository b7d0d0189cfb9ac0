"""What storage asks of an operating system, with answers that are right on any of them.

Each system's own file overrides what it can do better.
"""

import errno
import mmap
import os

# How a file system says "I do not do that", as opposed to "that failed".
UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY})


class Portable:
    has_positional_io = False
    has_huge_pages = False

    def native_path(self, path: str) -> str:
        """The path as system calls need it spelt. On Windows, a long one has a prefix."""
        return path

    def name_problem(self, path: str) -> str | None:
        """Why this path cannot name a file, where the system would not say so clearly."""
        return None

    def open_to_read(self, path: str, flags: int) -> int:
        """An `opener` for `open`, which outwaits another program's brief hold on the file."""
        return os.open(path, flags)

    def open_nameless(self, folder: str, mode: int) -> int | None:
        """A new file in `folder` that vanishes with the process, where there are such files."""
        return None

    def name_file(self, fd: int, path: str) -> None:
        """Give a file from `open_nameless` a name."""
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    def preallocate(self, fd: int, offset: int, nbytes: int, *, extend: bool) -> bool:
        """Claim disk blocks. False if the file system cannot; OSError if it has no room.

        With `extend` the file's length may grow to cover them.
        """
        return False

    def set_direct(self, fd: int, direct: bool) -> bool:
        """Switch direct I/O on or off. False if the file system does not take it."""
        return False

    def is_cached(self, fd: int, nbytes: int) -> bool:
        """Whether most of the file is in the page cache."""
        return False

    def start_write_back(self, fd: int, offset: int, nbytes: int) -> None:
        """Have written bytes sent to the disk now, so that dirty pages do not pile up."""

    def flush_file(self, fd: int) -> None:
        os.fsync(fd)

    def try_to_flush(self, fd: int) -> bool:
        """Make the bytes durable. False if the file system has no way to."""
        try:
            self.flush_file(fd)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            return False
        return True

    def flush_folder(self, folder: str) -> None:
        """Make the folder's renames durable."""

    def replace(self, source: str, target: str) -> None:
        os.replace(source, target)

    def exchange(self, one: str, other: str) -> bool:
        """Let two folders swap names in one step. False where that cannot be done."""
        return False

    def copy_permissions(self, path: str, status: os.stat_result, fd: int) -> None:
        """Give the open file the mode, owner and extended attributes of the one at `path`."""

    def mark_live(self, fd: int) -> None:
        """Show other processes that this file has a live writer, for as long as it is open."""

    def is_marked_live(self, path: str) -> bool:
        return False

    def is_open_here(self, status: os.stat_result) -> bool:
        """Whether this process has a handle on the file that a rename would leave behind."""
        return False

    def is_mapped(self, status: os.stat_result) -> bool:
        """Whether this process has the file mapped, so that truncating it would be fatal."""
        return False

    def map_memory(self, nbytes: int, *, scratch: bool) -> mmap.mmap:
        """Page-aligned private memory. A forked child does not get the contents of `scratch`."""
        return mmap.mmap(-1, nbytes)

    def populate(self, address: int, nbytes: int, *, huge: bool) -> bool:
        """Get a mapping's pages in one call, and not by a fault for each. The contents stay.

        False if the system has no way to. It then heeds `huge` when the faults come.
        """
        return False

    def lend_back(self, memory: mmap.mmap) -> bool:
        """Let the system take these pages if it runs short. False if it has no way to."""
        return False

    def discard(self, memory: mmap.mmap, start: int, nbytes: int) -> None:
        """Free these whole pages of a mapping at once."""

    def container_free_bytes(self) -> int | None:
        """What the process's container may still allocate, if it has a limit."""
        return None

    def oom_kill_count(self) -> int | None:
        """How many processes have been killed for want of memory so far, if that is counted."""
        return None

    def spare_address_space_bytes(self) -> int | None:
        """What the process may still map, if it has a limit."""
        return None
