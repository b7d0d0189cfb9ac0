import mmap
import re
from pathlib import Path

import pytest

from suresave.storage.arena import Arena, PageChoice, mapped
from suresave.storage.buffers import address_of
from suresave.storage.os import system
from tests.rigs import linux_only

MIB = 1 << 20
QUICK, SMALL, SLOW = 0.0001, 0.001, 0.008  # seconds for an extent


def seconds_taken(choice, count, *, small, huge):
    total = 0
    for _ in range(count):
        is_huge = choice.wants_huge()
        choice.note(is_huge, seconds := huge if is_huge else small)
        total += seconds
    return total


def status_at(view):
    """The kernel's lines about the mapping in which the view starts."""
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, stop = (int(end, 16) for end in entry.split()[0].split("-"))
        if start <= address_of(view) < stop:
            return entry
    raise LookupError


def resident_bytes(view):
    with open("/proc/self/pagemap", "rb") as pages:
        pages.seek(address_of(view) // mmap.PAGESIZE * 8)
        entries = memoryview(pages.read(len(view) // mmap.PAGESIZE * 8)).cast("Q")
    return sum(entry >> 63 for entry in entries) * mmap.PAGESIZE


@pytest.mark.parametrize(
    ("small", "huge"), [(SMALL, QUICK), (SMALL, SLOW), (SLOW, SMALL), (QUICK, SMALL), (0, 0)]
)
def test_pages_cost_little_more_than_those_of_the_quicker_size(small, huge):
    taken = seconds_taken(PageChoice(), 1000, small=small, huge=huge)
    assert taken <= 1.1 * 1000 * min(small, huge)


def test_the_choice_follows_as_huge_pages_become_slow_and_quick_again():
    choice = PageChoice()
    seconds_taken(choice, 500, small=SMALL, huge=QUICK)
    assert seconds_taken(choice, 500, small=SMALL, huge=SLOW) < 1.1 * 500 * SMALL
    seconds_taken(choice, 200, small=SMALL, huge=QUICK)
    assert seconds_taken(choice, 500, small=SMALL, huge=QUICK) < 1.1 * 500 * QUICK


def test_threads_that_start_together_make_one_trial():
    choice = PageChoice()
    assert sum(choice.wants_huge() for _ in range(8)) == 1


def test_populating_keeps_what_a_neighbour_has_written():
    arena = Arena(3 * MIB)
    first, second = arena.allocate(MIB), arena.allocate(2 * MIB)
    first[:] = b"x" * MIB
    for view in (second, first, second[:0], memoryview(bytearray(9))):
        arena.populate(view)
    assert (first == b"x" * MIB, second == bytes(2 * MIB)) == (True, True)


@linux_only
def test_only_the_pages_around_the_part_are_populated():
    if not system.populate(address_of(page := memoryview(mapped(1))), len(page), huge=False):
        pytest.skip("needs Linux 5.14")
    view = (arena := Arena(0)).allocate(80 * MIB + 1)
    arena.populate(part := view[9 * MIB : 20 * MIB])
    assert resident_bytes(part) == len(part)
    assert resident_bytes(view) <= len(part) + 4 * MIB


@linux_only
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs THP")
@pytest.mark.parametrize("is_chosen", [False, True])
@pytest.mark.parametrize("is_old_kernel", [False, True])
def test_huge_pages_are_asked_for_if_chosen_or_if_there_is_no_telling(
    is_chosen, is_old_kernel, monkeypatch
):
    if is_old_kernel:  # which refuses advice that it does not know
        monkeypatch.setattr("suresave.storage.os.linux._MADV_POPULATE_WRITE", 999)
    can_time = system.populate(address_of(page := memoryview(mapped(1))), len(page), huge=False)
    monkeypatch.setattr(PageChoice, "wants_huge", lambda self: is_chosen)
    view = (arena := Arena(8 * MIB)).allocate(8 * MIB)
    arena.populate(view)
    flags = status_at(view[4 * MIB :]).partition("VmFlags:")[2].split()
    assert ("hg" in flags) == (is_chosen or not can_time)
