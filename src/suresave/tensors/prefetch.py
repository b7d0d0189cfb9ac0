"""Reads an archive's storages ahead of the unpickler, and checks each before handing it over.

It sums the bytes in the tensors' own memory. `repair.checksums` would read them a second time.
"""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, cast

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from suresave.formats.archive_reader import (
    STORAGE_PREFIX,
    Archive,
    DamagedRecord,
    Record,
    check_crc,
)
from suresave.formats.archive_writer import PAGE_ALIGNED_FROM_BYTES, TORCH_ALIGNMENT
from suresave.storage import memory
from suresave.storage.arena import Arena, mapped
from suresave.storage.buffers import CHUNK_BYTES, address_of, copy_memory
from suresave.storage.reading import BLOCK_BYTES, whole_blocks
from suresave.storage.threads import Condition
from suresave.storage.workers import Workers

if TYPE_CHECKING:
    from suresave.storage.urls import UrlReader

_THREADS = 8  # they mostly wait for the disk, which wants several requests at once
# Bounds the host memory of a load to a GPU, to which torch moves each storage as it gets it.
_AHEAD_BYTES = 256 << 20
_BATCH_BYTES = 2 << 20
_WRITABLE = 0x200

# Unlike a ctypes array, it needs no new class for each size.
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


@dataclass
class _Unit:
    """One large record, read in several parts, or neighbouring small ones, read in one."""

    records: list[Record]
    scheduled: bool = False
    parts_left: int = 1
    part_crcs: list[tuple[int, int]] = field(default_factory=list)
    data_at: int = 0  # in the memory of a large record, if that starts with its header


class Fetcher:
    """Use it as a context manager, from one thread. All records must be stored, not deflated.

    `beside_torch` leaves the small records to torch's reader, and takes memory from its allocator.
    That costs what it costs torch. The arena is mostly quicker, but several times slower than
    memory that was just freed.
    """

    def __init__(self, archive: Archive, *, verify: bool, beside_torch: bool = False) -> None:
        self._archive = archive
        self._verify = verify
        self._beside_torch = beside_torch
        records = [r for r in archive.records.values() if is_large(r) or not beside_torch]
        units = sorted(self._units(records), key=_place_in_pickle)
        self._unit_of = {record.name: unit for unit in units for record in unit.records}
        self._upcoming = deque(units)
        self._most_ahead_bytes = _AHEAD_BYTES
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._arena = Arena(sum(_blocks_around([r])[1] for r in records if is_large(r)))
        self._ahead_bytes = 0
        self._tasks: deque[tuple[_Unit, Callable[[], None]]] = deque()
        self._counting = threading.Lock()
        self._changed = Condition()
        self._stopped = False
        self._scratch = threading.local()
        alone = archive.reader.nbytes < CHUNK_BYTES or memory.lacks_address_space()
        self._workers = Workers(self._work, self._stop, 0 if alone else self._thread_count())

    def __enter__(self) -> "Fetcher":
        self._workers.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()
        try:
            self._workers.finish()
        finally:  # only a collection frees this object, which is in a cycle
            self._storages.clear()

    def take(self, record: Record) -> torch.UntypedStorage:
        """The record's storage. Like torch's own it cannot grow, so no tensor can reach past it."""
        if not record.nbytes:  # with an address, torch would give all tensors on it one dtype
            return _allocated(0)
        unit = self._unit_of[record.name]
        if unit.scheduled and not unit.parts_left and record.name not in self._storages:
            unit = _Unit([record])  # asked for twice, which torch does for a meta storage
        self._await(unit)
        if unit.part_crcs and self._verify:
            total = 0
            for crc, nbytes in unit.part_crcs:
                total = crc32_combine(total, crc, nbytes)
            check_crc(record, total)
        self._ahead_bytes -= record.nbytes
        storage = self._storages.pop(record.name)
        return _aligned_part(storage, unit.data_at, record.nbytes) if unit.data_at else storage

    def _thread_count(self) -> int:
        if self._archive.reader.is_cached:  # all is work for a core, and the caller takes part
            return min(_THREADS, memory.usable_cpu_count() - 1)
        return min(_THREADS, memory.usable_cpu_count()) if self._beside_torch else _THREADS

    def _units(self, records: list[Record]) -> Iterator[_Unit]:
        batch: list[Record] = []
        for record in records:
            if not (record.nbytes and record.name.startswith(STORAGE_PREFIX)):
                continue
            if batch and (
                is_large(record) or record.header_offset - batch[0].header_offset > _BATCH_BYTES
            ):
                yield _Unit(batch)
                batch = []
            if is_large(record):
                yield _Unit([record])
            else:
                batch.append(record)
        if batch:
            yield _Unit(batch)

    def _await(self, unit: _Unit) -> None:
        self._schedule(unit)
        while self._upcoming and self._ahead_bytes < self._most_ahead_bytes:
            self._schedule(self._upcoming.popleft())
        if unit.parts_left:
            self._work(until=unit)
        if unit.parts_left:
            self._workers.finish()  # raises what stopped them

    def _schedule(self, unit: _Unit) -> None:
        if unit.scheduled:
            return
        unit.scheduled = True
        self._ahead_bytes += sum(record.nbytes for record in unit.records)
        tasks = self._tasks_of(unit)
        unit.parts_left = len(tasks)
        self._tasks += [(unit, task) for task in tasks]
        self._changed.notify_all()

    def _tasks_of(self, unit: _Unit) -> list[Callable[[], None]]:
        if not is_large(unit.records[0]):
            return [partial(self._read_batch, unit.records)]
        return self._parts_of_data(unit) if self._beside_torch else self._parts_in_blocks(unit)

    def _parts_in_blocks(self, unit: _Unit) -> list[Callable[[], None]]:
        """Whole blocks of the file fall straight into the storage's memory, the header with them.

        To read that first would be to wait behind all that the disk has been asked for.
        """
        [record] = unit.records
        base, span = _blocks_around(unit.records)
        view = self._arena.allocate(span)
        storage = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()

        def read_part(start: int, stop: int) -> memoryview:
            self._arena.populate(view[start:stop])
            self._archive.reader.read_blocks(base + start, view[start:stop])
            header = None if start else view[record.header_offset - base :]
            at = unit.data_at = unit.data_at or self._archive.data_offset(record, header) - base
            return view[max(start, at) : min(stop, at + record.nbytes)]

        return self._parts(unit, storage, read_part)

    def _parts_of_data(self, unit: _Unit) -> list[Callable[[], None]]:
        [record] = unit.records
        view = bytes_of(storage := _allocated(record.nbytes))

        def read_part(start: int, stop: int) -> memoryview:
            offset = self._archive.data_offset(record)
            self._archive.reader.read_into(offset + start, view[start:stop])
            return view[start:stop]

        return self._parts(unit, storage, read_part)

    def _parts(
        self, unit: _Unit, storage: torch.UntypedStorage, read: Callable[[int, int], memoryview]
    ) -> list[Callable[[], None]]:
        """`read` fills that range of the storage, and returns the record's data in it."""
        self._storages[unit.records[0].name] = storage
        nbytes = storage.nbytes()
        step = whole_blocks(-(-nbytes // max(1, round(nbytes / CHUNK_BYTES))))
        starts = range(0, nbytes, step)
        unit.part_crcs = [(0, 0)] * len(starts)

        def read_and_sum(index: int, _kept_alive: object) -> None:
            data = read(starts[index], starts[index] + step)
            unit.part_crcs[index] = (crc32(data) if self._verify else 0, len(data))

        return [partial(read_and_sum, index, storage) for index in range(len(starts))]

    def _read_batch(self, records: list[Record]) -> None:
        start, span = _blocks_around(records)
        if len(getattr(self._scratch, "view", b"")) < span:
            self._scratch.view = memoryview(mapped(span))
        view = self._scratch.view[:span]
        address = address_of(view)
        self._archive.reader.read_blocks(start, view)
        for record in records:
            at = self._archive.data_offset(record, view[record.header_offset - start :]) - start
            if self._verify:
                check_crc(record, crc32(view[at : at + record.nbytes]))
            storage = self._storages[record.name] = _allocated(record.nbytes)
            copy_memory(storage.data_ptr(), address + at, record.nbytes)

    def _work(self, until: _Unit | None = None) -> None:
        def is_over() -> bool:
            return self._stopped or (until is not None and not until.parts_left)

        while self._changed.wait_for(lambda: self._tasks or is_over()) and not is_over():
            try:
                unit, task = self._tasks.popleft()
            except IndexError:  # another thread was quicker
                continue
            task()
            del task  # it holds the memory of a storage that may be on its way to a GPU
            with self._counting:
                unit.parts_left -= 1
            if not unit.parts_left:
                self._changed.notify_all()

    def _stop(self) -> None:
        self._stopped = True
        self._tasks.clear()
        self._changed.notify_all()


class Downloader(Fetcher):
    """For a URL, where requests are dear. Neighbours share one, and bring their own headers."""

    def __init__(self, archive: Archive, *, verify: bool) -> None:
        self._reader = cast("UrlReader", archive.reader)
        super().__init__(archive, verify=verify)
        self._latest: Callable[[], memoryview | None] = lambda: None  # of the large records
        # The memory of each record, and where its header is in that.
        self._framed: dict[str, tuple[memoryview, int]] = {}

    def __exit__(self, *error: object) -> None:
        try:
            super().__exit__()
        finally:
            self._framed.clear()

    def take(self, record: Record) -> torch.UntypedStorage:
        if not record.nbytes:
            return _allocated(0)
        with suppress(DamagedRecord):  # a bit may have flipped on the way
            return self._take(record)
        return self._take(record)

    def _take(self, record: Record) -> torch.UntypedStorage:
        # Tensors that stay on the host need their memory anyway, and no connection should idle.
        self._most_ahead_bytes = _AHEAD_BYTES * (1 if self._latest() is None else 4)
        unit = self._unit_of[record.name]
        self._await(_Unit([record]) if unit.scheduled and record.name not in self._framed else unit)
        self._ahead_bytes -= record.nbytes
        view, at = self._framed.pop(record.name)
        at += self._archive.data_offset(record, view[at:]) - record.header_offset
        data = view[at : at + record.nbytes]
        if self._verify:
            check_crc(record, crc32(data))
        if is_large(record) and at % TORCH_ALIGNMENT == 0:
            self._latest = weakref.ref(view)
            tensor = torch.frombuffer(view, dtype=torch.uint8, count=record.nbytes, offset=at)
            return tensor.untyped_storage()
        storage = _allocated(record.nbytes)
        bytes_of(storage)[:] = data
        return storage

    def _thread_count(self) -> int:
        return self._reader.connections

    def _units(self, records: list[Record]) -> Iterator[_Unit]:
        run: list[Record] = []
        for record in (each for each in records if each.name.startswith(STORAGE_PREFIX)):
            if run and (
                record.header_offset != _furthest_end(run[-1])
                or record.header_offset - run[0].header_offset >= self._reader.range_bytes
            ):
                yield _Unit(run)
                run = []
            run.append(record)
        if run:
            yield _Unit(run)

    def _tasks_of(self, unit: _Unit) -> list[Callable[[], None]]:
        views = []
        for large, group in groupby(unit.records, is_large):
            for records in ([each] for each in group) if large else [list(group)]:
                start, stop = records[0].header_offset, _furthest_end(records[-1])
                lead = start % TORCH_ALIGNMENT  # so the data is aligned as it is in the file
                nbytes = lead + stop - start
                view = self._arena.allocate(nbytes) if large else memoryview(bytearray(nbytes))
                views.append(view[lead:])
                for each in records:
                    if each.nbytes:
                        self._framed[each.name] = view, lead + each.header_offset - start
        offset = unit.records[0].header_offset
        ranges = self._reader.ranges(offset, views, self._reader.range_bytes)
        return [partial(self._download, *each) for each in ranges]

    def _download(self, offset: int, views: list[memoryview]) -> None:
        for view in views:
            self._arena.populate(view)
        self._reader.read_range(offset, *views)


def bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """Of a storage on the CPU, which the view does not keep alive."""
    view: memoryview = _view_of(storage.data_ptr(), storage.nbytes(), _WRITABLE)
    return view


def _allocated(nbytes: int) -> torch.UntypedStorage:
    try:
        return torch.UntypedStorage(nbytes, device="cpu")[:nbytes]  # type: ignore[no-any-return]
    except RuntimeError as error:  # torch has no class for it
        raise MemoryError(f"cannot allocate {nbytes} bytes") from error


def _aligned_part(storage: torch.UntypedStorage, at: int, nbytes: int) -> torch.UntypedStorage:
    if excess := at % TORCH_ALIGNMENT:  # in a file that was zipped again
        at -= excess
        ctypes.memmove(storage.data_ptr() + at, storage.data_ptr() + at + excess, nbytes)
    return storage[at : at + nbytes]  # type: ignore[no-any-return]


def is_large(record: Record) -> bool:
    return record.nbytes >= PAGE_ALIGNED_FROM_BYTES


def _furthest_end(record: Record) -> int:
    """Where the data ends at the latest. A header's name and extra field have 16-bit lengths."""
    return min(record.end_offset, record.header_offset + (1 << 18) + record.nbytes)


def _blocks_around(records: list[Record]) -> tuple[int, int]:
    """The offset and size of the whole blocks that hold these neighbours, headers and all."""
    start = records[0].header_offset // BLOCK_BYTES * BLOCK_BYTES
    return start, whole_blocks(_furthest_end(records[-1]) - start)


def _place_in_pickle(unit: _Unit) -> tuple[int, str]:
    """Keys count up through the pickle, but torch 2.0 wrote their records sorted as text."""
    return min((len(record.name), record.name) for record in unit.records)
