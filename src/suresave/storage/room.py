"""Room on a volume: measuring it, claiming it, and waiting for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from suresave.storage.volumes import free_bytes, mount_point

_POLL_SECONDS = 0.25
# Free space is only a hint: quotas and some mounts do not show in it. So try now and then anyway.
_BLIND_ATTEMPT_SECONDS = 10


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
