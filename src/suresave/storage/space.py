"""Room on a volume: measuring it, claiming it, and waiting for it."""

import errno
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

from suresave.storage import faults
from suresave.storage.system import system
from suresave.storage.volumes import mount_point

_POLL_SECONDS = 0.25
# Free space is only a hint: quotas and some mounts do not show in it. So try now and then anyway.
_BLIND_ATTEMPT_SECONDS = 10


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


@dataclass
class Spell:
    """A stretch of time in which a volume is full. Its saves share one budget for waiting."""

    needed_bytes: int
    waited_seconds: float = 0

    def pause(
        self, folder: str, nbytes: int, at_least: float, at_most: float, is_over: Callable[[], bool]
    ) -> None:
        """Sleep until there may be room for `nbytes`."""
        began = time.monotonic()
        free_before = free_bytes(folder) or 0
        at_most = min(at_most, max(at_least, _BLIND_ATTEMPT_SECONDS))
        try:
            while (waited := time.monotonic() - began) < at_most and not is_over():
                time.sleep(min(_POLL_SECONDS, at_most - waited))
                free = free_bytes(folder) or 0
                if waited >= at_least and (free >= nbytes or free > free_before):
                    return
        finally:
            self.waited_seconds += time.monotonic() - began


_spells: dict[str, Spell] = {}


def spell(folder: str, nbytes: int) -> Spell:
    """The volume's current spell, which starts now if it has none."""
    return _spells.setdefault(mount_point(folder), Spell(nbytes))


def note_success(folder: str, nbytes: int) -> None:
    """End the volume's spell, unless this was only a small file that slipped in."""
    if _spells and (current := _spells.get(volume := mount_point(folder))):
        needed = current.needed_bytes
        if nbytes >= needed * 0.9 or (free_bytes(folder) or 0) >= needed:
            _spells.pop(volume, None)
