"""Host memory for loaded tensors."""

import math
import mmap
import threading
import time
import weakref

from suresave.storage.buffers import address_of
from suresave.storage.os import system

_SLAB_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20
_TRIAL_SHARE = 1 / 16  # of the time, which goes to trying the page size that was slower
_USUAL_SMALL_SECONDS = 0.0005  # for an extent, until one has been timed
_HUGE_GAIN = 1.25  # less than this is noise, as where the system gives one size whatever is asked


class PageChoice:
    """Whether to ask for huge pages, by what each size has just cost.

    They mostly come several times as quickly as small ones. But they are several times slower
    where the kernel must first compact its memory, and in a virtual machine that has reported them
    to its host as free. Both change from moment to moment, and only the clock tells.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # What the latest extent of each size took. These make the first a trial of huge pages.
        self._seconds = {False: _USUAL_SMALL_SECONDS, True: _USUAL_SMALL_SECONDS}
        self._since_trial_seconds = math.inf

    def wants_huge(self) -> bool:
        with self._lock:
            huge = self._seconds[True] * _HUGE_GAIN < self._seconds[False]
            if self._since_trial_seconds * _TRIAL_SHARE < self._seconds[not huge]:
                return huge
            self._since_trial_seconds = 0.0
            return not huge

    def note(self, huge: bool, seconds: float) -> None:
        with self._lock:
            self._seconds[huge] = seconds
            self._since_trial_seconds += seconds


class _Slab:
    """A mapping, in extents: the parts of it that could each be one huge page."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.start = address_of(memoryview(memory))
        self.stop = self.start + len(memory)
        self.unpopulated = {at: threading.Lock() for at in _extents(self.start, self.stop)}


class Arena:
    """Memory for loaded tensors, laid side by side so that nearly all of it can be on huge pages.

    Getting fresh pages takes longer than reading and checking what goes into them.
    """

    def __init__(self, expected_bytes: int) -> None:
        self._expected_bytes = expected_bytes
        self._memory: mmap.mmap | None = None
        self._used_bytes = 0
        self._slabs: weakref.WeakKeyDictionary[object, _Slab] = weakref.WeakKeyDictionary()
        self._choice = PageChoice()

    def allocate(self, nbytes: int) -> memoryview:
        """Page-aligned. It goes back to the system with this very object, not with its slices."""
        claimed = nbytes + -nbytes % mmap.PAGESIZE
        wanted = max(claimed, min(self._expected_bytes, _SLAB_BYTES))
        self._expected_bytes -= nbytes
        if not system.has_huge_pages or claimed >= _SLAB_BYTES:
            return memoryview(self._map(nbytes))
        if self._memory is None or self._used_bytes + claimed > len(self._memory):
            # Linux puts a mapping of whole huge pages on a boundary of one.
            self._memory, self._used_bytes = self._map(wanted + -wanted % _HUGE_PAGE_BYTES), 0
        start, self._used_bytes = self._used_bytes, self._used_bytes + claimed
        view = memoryview(self._memory)[start : start + nbytes]
        weakref.finalize(view, system.discard, self._memory, start, claimed).atexit = False
        return view

    def populate(self, view: memoryview) -> None:
        """Get the pages under a part of an allocation, just before it is filled.

        Any thread may call it. Other memory than the arena's is left alone.
        """
        if not (view and view.obj in self._slabs):
            return
        slab = self._slabs[view.obj]
        address = address_of(view)
        for at in _extents(address, address + len(view)):
            if (lock := slab.unpopulated.get(at)) is not None:
                with lock:  # a neighbour that wrote into it meanwhile would get it small pages
                    if at in slab.unpopulated:
                        self._populate(max(at, slab.start), min(at + _HUGE_PAGE_BYTES, slab.stop))
                        del slab.unpopulated[at]

    def _populate(self, start: int, stop: int) -> None:
        if stop - start < _HUGE_PAGE_BYTES:
            system.populate(start, stop - start, huge=False)
            return
        huge = self._choice.wants_huge()
        began = time.thread_time()  # which leaves out the turns of other threads
        if system.populate(start, stop - start, huge=huge):
            self._choice.note(huge, time.thread_time() - began)
        elif not huge:  # the faults come later and cannot be timed, so take what is mostly quicker
            system.populate(start, stop - start, huge=True)

    def _map(self, nbytes: int) -> mmap.mmap:
        memory = mapped(nbytes)
        if system.has_huge_pages:
            self._slabs[memory] = _Slab(memory)
        return memory


def mapped(nbytes: int) -> mmap.mmap:
    try:
        return system.map_memory(nbytes, scratch=False)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes} bytes") from error


def _extents(start: int, stop: int) -> range:
    return range(start - start % _HUGE_PAGE_BYTES, stop, _HUGE_PAGE_BYTES)
