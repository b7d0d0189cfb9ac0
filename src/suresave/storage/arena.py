"""Host memory for loaded tensors."""

import mmap
import weakref

from suresave.storage.os import system

_SLAB_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20


class Arena:
    """Memory for loaded tensors, laid side by side so that nearly all of it is on huge pages.

    Filling fresh memory a small page at a time takes longer than the disk takes to deliver it.
    """

    def __init__(self, expected_bytes: int) -> None:
        self._expected_bytes = expected_bytes
        self._slab: mmap.mmap | None = None
        self._used_bytes = 0

    def allocate(self, nbytes: int) -> memoryview:
        """Page-aligned. It goes back to the system with this very object, not with its slices."""
        claimed = nbytes + -nbytes % mmap.PAGESIZE
        wanted = max(claimed, min(self._expected_bytes, _SLAB_BYTES))
        self._expected_bytes -= nbytes
        if not system.has_huge_pages or claimed >= _SLAB_BYTES:
            return memoryview(_mapped(nbytes))
        if self._slab is None or self._used_bytes + claimed > len(self._slab):
            # Linux puts a mapping of whole huge pages on a boundary of one.
            self._slab, self._used_bytes = _mapped(wanted + -wanted % _HUGE_PAGE_BYTES), 0
        start, self._used_bytes = self._used_bytes, self._used_bytes + claimed
        view = memoryview(self._slab)[start : start + nbytes]
        weakref.finalize(view, system.discard, self._slab, start, claimed).atexit = False
        return view


def _mapped(nbytes: int) -> mmap.mmap:
    try:
        return system.map_memory(nbytes, scratch=False)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes} bytes") from error
