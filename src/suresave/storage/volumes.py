"""The volume that a folder lies on: its mount, its kind, its free space and its largest file."""

import errno
import functools
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from suresave import phrasing
from suresave.storage import faults, targets
from suresave.storage.os import system

# Where this process has saved. A mount that drops leaves its mount point behind, an empty folder
# that would take the next save onto another disk.
_used_mounts: set[str] = set()
_FAT_LARGEST_BYTES = (1 << 32) - 1
_FAT_KINDS = {"vfat", "msdos", "fuse.fusefat", "msdosfs", "fat", "fat32"}
# Google Drive's drive letter calls itself FAT32 and has no such limit. The real one refuses the
# reservation, as a full disk, and then the name tells the two causes apart.
_NAME_IS_PROOF = sys.platform != "win32"


def mount_point(folder: str) -> str:
    while not _is_mounted(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return folder


def kind_of(folder: str) -> str:
    """The system's name for the file system, in lower case: "ext4", "fuse.rclone". Or ""."""
    with suppress(OSError):
        if sys.platform == "linux":
            return _kind_of_device(os.stat(folder).st_dev)
        point = _comparable(mount_point(folder))
        for partition in reversed(psutil.disk_partitions(all=True)):
            if _comparable(partition.mountpoint) == point:
                return partition.fstype.lower()
    return ""


def require_mounted(folder: str) -> None:
    """Note the mount that holds `folder`, a real path. Raises if one that held it has gone."""
    device = None
    with suppress(OSError):
        device = os.stat(os.path.join(folder, os.curdir)).st_dev  # which wakes an automounter
    if lost := lost_mount(folder):
        raise faults.MountLost(errno.ENOTCONN, f"{lost} is unmounted or does not answer", lost)
    if device is not None and (point := _known_mount_point(folder, device)) != "/":
        _used_mounts.add(point)


def lost_mount(folder: str) -> str | None:
    """The mount that held `folder` earlier in this process, if it is gone or does not answer."""
    for point in _used_mounts.copy():
        if targets.lies_in(folder, point) and not _is_mounted(point):
            return point
    return None


def forget(point: str) -> None:
    _used_mounts.discard(point)
    _known_mount_point.cache_clear()


@functools.lru_cache(maxsize=64)
def _known_mount_point(folder: str, device: int) -> str:
    return mount_point(folder)


def _is_mounted(folder: str) -> bool:
    try:
        # On Windows, any drive letter counts as a mount point, even one that is gone.
        return os.path.isdir(folder) and os.path.ismount(folder)
    except OSError:  # and some drives cannot say
        return folder == os.path.dirname(folder)


def _kind_of_device(device: int) -> str:
    # Not psutil's list, which before 6.0 asks every mount, and so hangs on any dead one.
    assert sys.platform == "linux"
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    with open("/proc/self/mountinfo", "rb") as mounts:
        for fields in map(bytes.split, mounts):
            if fields[2] == number:
                return os.fsdecode(fields[fields.index(b"-") + 1]).lower()
    return ""


def _comparable(point: str) -> str:
    return os.path.normcase(targets.without_long_prefix(point)).rstrip(os.sep)


@contextmanager
def size_limit_enforced(folder: str | None, nbytes: int) -> Iterator[None]:
    """Surrounds the writing of a file that will be `nbytes` long."""
    if (limit := _process_limit_bytes()) is not None and nbytes > limit:
        raise _too_large(
            f"`ulimit -f` allows this process {phrasing.size(limit)}",
            "Raise that limit in the shell or the job's script.",
        )
    if _NAME_IS_PROOF:
        _require_fit_on_fat(folder, nbytes)
    try:
        yield
    except OSError as error:
        if faults.cause_of(error) == "disk-full":
            _require_fit_on_fat(folder, nbytes)
        raise


def _require_fit_on_fat(folder: str | None, nbytes: int) -> None:
    if nbytes > _FAT_LARGEST_BYTES and folder and kind_of(folder) in _FAT_KINDS:
        raise _too_large(
            f"{mount_point(folder)} is FAT32, where a file ends at 4 GiB (4.29 GB)",
            "Save to another disk: exFAT, NTFS and ext4 have no such limit.",
        )


def _process_limit_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return None if limit == resource.RLIM_INFINITY else limit


def _too_large(limit: str, advice: str) -> faults.TooLarge:
    error = faults.TooLarge(errno.EFBIG, os.strerror(errno.EFBIG))
    error.limit, error.advice = limit, advice
    return error


def free_bytes(folder: str) -> int | None:
    """None where the file system does not say."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None


def lacks_inodes(error: OSError, folder: str) -> bool:
    """Whether that is why the disk is full. The count alone is no proof: rclone's is always 0."""
    is_about_a_name = error.filename is not None
    if not (is_about_a_name and faults.cause_of(error) == "disk-full" and hasattr(os, "statvfs")):
        return False
    try:
        status = os.statvfs(folder)
    except OSError:
        return False
    return status.f_files > 0 and status.f_favail == 0 and free_bytes(folder) != 0


def shows_less_than(folder: str, nbytes: int) -> bool:
    free = free_bytes(folder)
    return free is not None and free < nbytes


def reserve(fd: int, offset: int, nbytes: int, folder: str | None, *, extend: bool) -> bool:
    """Claim the room, or else check the free space of `folder`. True if it is claimed."""
    if nbytes and system.preallocate(fd, offset, nbytes, extend=extend):
        return True
    if folder is not None and shows_less_than(folder, offset + nbytes - os.fstat(fd).st_size):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return False


def holds_one_copy_only(path: str, nbytes: int) -> bool:
    """Whether the new file fits in place of the previous one, but not beside it."""
    free = free_bytes(os.path.dirname(path))
    try:
        return free is not None and free < nbytes <= free + os.stat(path).st_size
    except OSError:
        return False


def nearest_folder(path: str) -> str:
    """The folder of that real path, or else the one in which it would be made."""
    while not os.path.isdir(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path
