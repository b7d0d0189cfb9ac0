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
from suresave.storage import memory, urls
from suresave.storage.arena import Arena
from suresave.storage.buffers import CHUNK_BYTES, Buffer
from suresave.storage.reading import BLOCK_BYTES, whole_blocks
from suresave.storage.threads import Condition
from suresave.storage.workers import Workers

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


class Fetcher:
    """Use it as a context manager, from one thread. All records must be stored, not deflated.

    `beside_torch` leaves the small records to torch's reader, and takes memory from its allocator.
    That costs what it costs torch. Huge pages are mostly quicker, but several times slower than
    memory that was just freed, and on a virtual machine whose host has taken them back.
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
        self._arena = Arena(sum(r.nbytes for r in archive.records.values() if is_large(r)))
        self._ahead_bytes = 0
        self._tasks: deque[tuple[_Unit, Callable[[], None]]] = deque()
        self._counting = threading.Lock()
        self._changed = Condition()
        self._stopped = False
        self._scratch = threading.local()
        alone = archive.reader.nbytes < CHUNK_BYTES or memory.is_starved()
        threads = min(_THREADS, memory.usable_cpu_count()) if beside_torch else _THREADS
        if isinstance(archive.reader, urls.UrlReader):
            threads = archive.reader.connections
        self._workers = Workers(self._work, self._stop, 0 if alone else threads)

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
        return self._storages.pop(record.name)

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
        if is_large(unit.records[0]):
            return list(self._parts_of_large(unit))
        return [partial(self._read_batch, unit.records)]

    def _parts_of_large(self, unit: _Unit) -> Iterator[Callable[[], None]]:
        """Maps the storage's memory so that whole blocks of the file fall straight into it."""
        [record] = unit.records
        reader, offset = self._archive.reader, self._archive.data_offset(record)
        # At another offset, the tensor would be misaligned.
        in_blocks = offset % TORCH_ALIGNMENT == 0 and not self._beside_torch
        lead = offset % BLOCK_BYTES if in_blocks else 0
        end = lead + record.nbytes
        if self._beside_torch:
            storage = _allocated(record.nbytes)
            view = bytes_of(storage)
        else:
            view = self._arena.allocate(whole_blocks(end) if in_blocks else end)
            tensor = torch.frombuffer(view, dtype=torch.uint8, count=record.nbytes, offset=lead)
            storage = tensor.untyped_storage()
        self._storages[record.name] = storage
        read = reader.read_blocks if in_blocks else reader.read_into

        def read_part(index: int, start: int, _kept_alive: object) -> None:
            read(offset - lead + start, view[start : start + CHUNK_BYTES])
            data = view[max(start, lead) : min(start + CHUNK_BYTES, end)]
            unit.part_crcs[index] = (crc32(data) if self._verify else 0, len(data))

        for index, start in enumerate(range(0, end, CHUNK_BYTES)):
            unit.part_crcs.append((0, 0))
            yield partial(read_part, index, start, storage)

    def _read_batch(self, records: list[Record]) -> None:
        start = records[0].header_offset // BLOCK_BYTES * BLOCK_BYTES
        span = whole_blocks(_furthest_end(records[-1]) - start)
        buffer: Buffer | None = getattr(self._scratch, "buffer", None)
        if buffer is None or len(buffer.view) < span:
            buffer = self._scratch.buffer = Buffer(span)
        view = buffer.view[:span]
        self._archive.reader.read_blocks(start, view)
        for record in records:
            at = self._archive.data_offset(record, view[record.header_offset - start :]) - start
            if self._verify:
                check_crc(record, crc32(view[at : at + record.nbytes]))
            storage = self._storages[record.name] = _allocated(record.nbytes)
            ctypes.memmove(storage.data_ptr(), buffer.address + at, record.nbytes)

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
        assert isinstance(archive.reader, urls.UrlReader)
        self._reader = archive.reader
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
        return list(self._reader.requests(offset, views, self._reader.range_bytes))


def bytes_of(storage: torch.UntypedStorage) -> memoryview:
    """Of a storage on the CPU, which the view does not keep alive."""
    view: memoryview = _view_of(storage.data_ptr(), storage.nbytes(), _WRITABLE)
    return view


def _allocated(nbytes: int) -> torch.UntypedStorage:
    try:
        return torch.UntypedStorage(nbytes, device="cpu")[:nbytes]  # type: ignore[no-any-return]
    except RuntimeError as error:  # torch has no class for it
        raise MemoryError(f"cannot allocate {nbytes} bytes") from error


def is_large(record: Record) -> bool:
    return record.nbytes >= PAGE_ALIGNED_FROM_BYTES


def _furthest_end(record: Record) -> int:
    """Where the data ends at the latest. A header's name and extra field have 16-bit lengths."""
    return min(record.end_offset, record.header_offset + (1 << 18) + record.nbytes)


def _place_in_pickle(unit: _Unit) -> tuple[int, str]:
    """Keys count up through the pickle, but torch 2.0 wrote their records sorted as text."""
    return min((len(record.name), record.name) for record in unit.records)
