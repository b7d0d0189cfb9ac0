"""Checks records against their CRCs, at the disk's speed and in flat memory."""

import errno
import itertools
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

from zlib_ng.zlib_ng import crc32, crc32_combine

from suresave.errors import CheckpointError
from suresave.formats import zipspec
from suresave.formats.archive_reader import (
    STORAGE_PREFIX,
    Archive,
    DamagedRecord,
    Record,
    Span,
    blocks_of,
    check_crc,
)
from suresave.storage.buffers import CHUNK_BYTES, Buffer
from suresave.storage.reading import BLOCK_BYTES, Reader, whole_blocks
from suresave.storage.workers import for_each_index

Progress = Callable[[int], None]  # is told each further number of bytes, from any thread
# Is told what begins and how many bytes that has, and returns what to tell of the progress.
Stages = Callable[[str, int], Progress]
Fault = DamagedRecord | OSError  # the second is an I/O error of the disk

_THREADS = 4
_REMOTE_THREADS = 8  # each has a buffer
_BULK_FROM_BYTES = 1 << 20  # for less, threads and buffers cost more than they save
_ALL_ONES = 0xFFFFFFFF


def no_progress(label: str, nbytes: int) -> Progress:
    return lambda done: None


def check_records(archive: Archive, records: Iterable[Record]) -> None:
    """Raises the first fault."""
    records = [record for record in records if record.crc is not None]
    headers = fetch_headers(archive, records)
    spans = [Span(each, archive.data_offset(each, headers.get(each.name))) for each in records]
    for fault in faults_in(archive.reader, spans).values():
        raise fault


def fetch_headers(archive: Archive, records: Iterable[Record]) -> dict[str, bytes]:
    """Of the storages at a URL, where one request after another would outlast the data."""
    if not archive.reader.is_remote:
        return {}
    from suresave.storage import urls  # which the load of a local file does without

    storages = (record for record in records if record.name.startswith(STORAGE_PREFIX))
    nearby = itertools.groupby(storages, lambda record: record.header_offset // _BULK_FROM_BYTES)
    groups, headers = [list(group) for _, group in nearby], {}

    def fetch(index: int) -> None:
        start, last = groups[index][0].header_offset, groups[index][-1].header_offset
        view = memoryview(bytearray(last + zipspec.LOCAL.size - start))
        archive.reader.read_blocks(start, view)
        for record in groups[index]:
            headers[record.name] = bytes(view[record.header_offset - start :][: zipspec.LOCAL.size])

    for_each_index(len(groups), fetch, urls.CONNECTIONS)
    return headers


def faults_in(
    reader: Reader, spans: Sequence[Span], progress: Progress | None = None
) -> dict[str, Fault]:
    """By record name. A stored record without a checksum is not read."""
    faults = _faults_in(reader, spans, progress)
    if reader.is_remote:  # a bit may have flipped on the way
        return _faults_in(reader, [span for span in spans if span.record.name in faults], None)
    return faults


def _faults_in(
    reader: Reader, spans: Sequence[Span], progress: Progress | None
) -> dict[str, Fault]:
    faults: dict[str, Fault] = {}
    for span, crc in crcs_of(reader, list(filter(_can_fail, spans)), progress):
        if not isinstance(crc, int):
            faults[span.record.name] = crc
            continue
        try:
            check_crc(span.record, crc)
        except DamagedRecord as damage:
            faults[span.record.name] = damage
    return faults


def is_intact(reader: Reader, span: Span) -> bool:
    """For a record that describes the others. An I/O error in it is the whole file's."""
    try:
        if _can_fail(span):
            check_crc(span.record, crc_of(reader, span))
    except DamagedRecord:
        return False
    return True


def crc_of(reader: Reader, span: Span) -> int:
    crc = 0
    for block in blocks_of(reader, span):
        crc = crc32(block, crc)
    return crc


def crc_of_zeros(nbytes: int) -> int:
    return crc32_combine(_ALL_ONES, 0, nbytes) ^ _ALL_ONES


def crcs_of(
    reader: Reader, spans: Sequence[Span], progress: Progress | None = None
) -> list[tuple[Span, int | Fault]]:
    """Each span with its CRC, or with why it has none. Spans do not overlap."""
    spans = sorted(spans, key=lambda span: span.offset)
    if sum(BLOCK_BYTES + span.record.nbytes for span in spans) < _BULK_FROM_BYTES:
        return _by_record(reader, spans, progress, threads=1)
    stored = [span for span in spans if span.record.method == zipspec.STORED]
    deflated = [span for span in spans if span.record.method != zipspec.STORED]
    return _by_chunk(reader, stored, progress) + _by_record(reader, deflated, progress, _THREADS)


def _can_fail(span: Span) -> bool:
    return span.record.crc is not None or span.record.method != zipspec.STORED


def _by_record(
    reader: Reader, spans: Sequence[Span], progress: Progress | None, threads: int
) -> list[tuple[Span, int | Fault]]:
    crcs: list[int | Fault] = [0] * len(spans)

    def check_record(index: int) -> None:
        try:
            crcs[index] = crc_of(reader, spans[index])
        except DamagedRecord as damage:
            crcs[index] = DamagedRecord(*damage.args)  # without the frames, which hold its data
        except OSError as error:
            crcs[index] = _bad_sector(error)
        if progress:
            progress(spans[index].record.stored_bytes)

    for_each_index(len(spans), check_record, threads)
    return list(zip(spans, crcs, strict=True))


def _by_chunk(
    reader: Reader, spans: Sequence[Span], progress: Progress | None
) -> list[tuple[Span, int | Fault]]:
    """Reads the file in chunks, so that small records share a read and a huge one has many."""
    starts = [span.offset for span in spans]
    stops = [span.offset + span.record.nbytes for span in spans]
    chunks = sorted(
        {
            chunk
            for start, stop in zip(starts, stops, strict=True)
            for chunk in range(start // CHUNK_BYTES, (stop - 1) // CHUNK_BYTES + 1)
        }
    )
    pieces: list[list[tuple[int, int | OSError, int]]] = [[] for _ in chunks]
    own = threading.local()

    def check_chunk(index: int) -> None:
        base = chunks[index] * CHUNK_BYTES
        inside = range(bisect_right(stops, base), bisect_right(starts, base + CHUNK_BYTES - 1))
        if not inside:
            return
        if not hasattr(own, "buffer"):
            own.buffer = Buffer(min(CHUNK_BYTES, whole_blocks(reader.nbytes)))
        view: memoryview = own.buffer.view
        first = max(starts[inside[0]] - base, 0) // BLOCK_BYTES * BLOCK_BYTES
        last = min(whole_blocks(stops[inside[-1]] - base), len(view))
        chunk_error = _try_to_read(reader.read_blocks, base + first, view[first:last])
        for at in inside:
            start = max(starts[at] - base, 0)
            data = view[start : stops[at] - base]
            # One bad sector must not cost the other records in its chunk.
            error = chunk_error and _try_to_read(reader.read_into, base + start, data)
            pieces[index].append((at, error or crc32(data), len(data)))
        if progress:
            progress(last - first)

    for_each_index(len(chunks), check_chunk, _REMOTE_THREADS if reader.is_remote else _THREADS)
    crcs: list[int | Fault] = [0] * len(spans)
    for chunk_pieces in pieces:
        for at, crc, nbytes in chunk_pieces:
            if not isinstance(crc, int):
                crcs[at] = crc
            elif isinstance(before := crcs[at], int):
                crcs[at] = crc32_combine(before, crc, nbytes) if before else crc
    return list(zip(spans, crcs, strict=True))


def _try_to_read(
    read: Callable[[int, memoryview], None], offset: int, view: memoryview
) -> OSError | None:
    try:
        read(offset, view)
    except OSError as error:
        return _bad_sector(error)
    return None


def _bad_sector(error: OSError) -> OSError:
    """Any other error is raised, as it says nothing about one record."""
    if error.errno != errno.EIO or isinstance(error, CheckpointError):
        raise error
    return error.with_traceback(None)
