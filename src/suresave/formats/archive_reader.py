"""Reads the records of a ZIP archive, trusting no length in it.

`Archive` goes by the directory, and `Walk` by the local headers where there is no usable one. The
standard library's zipfile does not tell where a record's data starts, and cannot tell a cut file
from a damaged one.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from zlib_ng import zlib_ng

from suresave import phrasing
from suresave.errors import BadFileError, TruncatedFileError
from suresave.formats import limits, manifest, zipspec
from suresave.formats.zipspec import MAX_U16, MAX_U32
from suresave.storage.reading import Reader

PICKLE_NAME = "data.pkl"
STORAGE_PREFIX = "data/"
_BLOCK_BYTES = 2 << 20
_FOLDER_ATTRIBUTE = 0x10
_ENCRYPTED_OR_PATCHED = 0x2061  # the flags of a record that torch refuses to read
_HAS_DESCRIPTOR = 0x08
_FIRST_WINDOW_BYTES = 4096
_LARGEST_WINDOW_BYTES = 8 << 20
_LOCAL_LENGTHS = struct.Struct("<4s22xHH")  # of zipspec.LOCAL, what locates the data


class Record(NamedTuple):
    name: str  # without the archive's top folder
    header_offset: int
    end_offset: int  # where the next header, or the directory, starts
    stored_bytes: int
    nbytes: int
    crc: int | None  # None where the writer left the checksum out
    method: int


class Span(NamedTuple):
    """A record, and where its data starts."""

    record: Record
    offset: int

    @classmethod
    def unchecked(cls, name: str, offset: int, nbytes: int) -> "Span":
        """Data in a format that has neither records nor checksums."""
        record = Record(name, offset, offset + nbytes, nbytes, nbytes, None, zipspec.STORED)
        return cls(record, offset)


class DamagedRecord(Exception):
    """One record is not what the directory says. Who catches this finds out what it held."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name = name
        self.problem = problem

    @classmethod
    def of_size(cls, record: Record, expected_bytes: int) -> "DamagedRecord":
        return cls(record.name, f"holds {record.nbytes:,} bytes in place of {expected_bytes:,}")


class Archive:
    """`outsiders` are the records outside the top folder, any one of which makes torch fail."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        *directory, self.nbytes = _find_directory(reader)  # the file may go on after it
        self.records, self.outsiders = _read_directory(reader, *directory)

    @property
    def is_torchscript(self) -> bool:
        return "constants.pkl" in self.records or "model.json" in self.records

    def data_offset(self, record: Record, header: bytes | memoryview | None = None) -> int:
        """Where the record's data starts. Pass the bytes at its header if they are at hand."""
        if header is None:
            header = self.reader.read(record.header_offset, zipspec.LOCAL.size)
        signature, name_bytes, extra_bytes = _LOCAL_LENGTHS.unpack_from(header)
        offset: int = record.header_offset + zipspec.LOCAL.size + name_bytes + extra_bytes
        if signature != zipspec.LOCAL_SIGNATURE or offset + record.stored_bytes > record.end_offset:
            raise DamagedRecord(record.name, "has a damaged header")
        return offset

    def span(self, record: Record) -> Span:
        return Span(record, self.data_offset(record))

    def read(self, record: Record, *, verify: bool = True) -> bytes:
        data = b"".join(blocks_of(self.reader, self.span(record)))
        if verify:
            check_crc(record, zlib_ng.crc32(data))
        return data


def blocks_of(reader: Reader, span: Span) -> Iterator[bytes]:
    """The record's data, inflated where needed, a bounded block at a time."""
    record, stop = span.record, span.offset + span.record.stored_bytes
    stored = (
        reader.read(offset, min(_BLOCK_BYTES, stop - offset))
        for offset in range(span.offset, stop, _BLOCK_BYTES)
    )
    return stored if record.method == zipspec.STORED else _inflate(record, stored)


def check_crc(record: Record, crc: int) -> None:
    if record.crc is not None and crc != record.crc:
        raise DamagedRecord(record.name, "fails its checksum")


def _inflate(record: Record, stored: Iterator[bytes]) -> Iterator[bytes]:
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    produced = 0
    try:
        for pending in stored:
            while produced <= record.nbytes and (
                block := inflater.decompress(pending, _BLOCK_BYTES)
            ):
                produced += len(block)
                pending = inflater.unconsumed_tail
                yield block
            if inflater.eof or produced > record.nbytes:  # else it would hoard what follows
                break
    except zlib_ng.error as error:  # type: ignore[misc]  # its stubs call it an instance
        raise DamagedRecord(record.name, "cannot be decompressed") from error
    if produced != record.nbytes:
        raise DamagedRecord(record.name, "decompresses to the wrong size")


def _damaged_directory(problem: str) -> BadFileError:
    return BadFileError("corrupt-file", f"Its directory of records {problem}.")


def _find_directory(reader: Reader) -> tuple[int, int, int, int]:
    """The central directory's offset, size and number of records, and where its end record ends."""
    tail_offset = max(0, reader.nbytes - zipspec.END.size - MAX_U16 - zipspec.LOCATOR.size)
    tail = reader.read(tail_offset, reader.nbytes - tail_offset)
    at = max(0, len(tail) - zipspec.END.size + len(zipspec.END_SIGNATURE))
    # Tensor data may hold the signature, or a whole archive. A real end follows its directory.
    while (at := tail.rfind(zipspec.END_SIGNATURE, 0, at)) >= 0:
        _, *disks, count_here, count, nbytes, offset, _ = zipspec.END.unpack_from(tail, at)
        sound = True
        end = tail_offset + at
        locator = at - zipspec.LOCATOR.size
        if locator >= 0 and tail.startswith(zipspec.LOCATOR_SIGNATURE, locator):
            end -= zipspec.LOCATOR.size + zipspec.END64.size
            if end < 0:
                continue
            signature, rest_bytes, _, _, *disks, count_here, count, nbytes, offset = (
                zipspec.END64.unpack(reader.read(end, zipspec.END64.size))
            )
            _, _, pointer, disk_count = zipspec.LOCATOR.unpack_from(tail, locator)
            sound = (signature, pointer, disk_count) == (zipspec.END64_SIGNATURE, end, 1)
            sound = sound and rest_bytes >= zipspec.END64.size - 12
        if offset + nbytes == end:
            if not sound or count_here != count or disks not in ([0, 0], [1, 1]):
                raise _damaged_directory("is closed by a damaged record")
            return offset, nbytes, count, tail_offset + at + zipspec.END.size
    if tail[-zipspec.END.size :].startswith(zipspec.END_SIGNATURE) or tail[
        -zipspec.END.size - zipspec.LOCATOR.size :
    ].startswith(zipspec.LOCATOR_SIGNATURE):
        raise _damaged_directory("cannot be found, because the record that points to it is damaged")
    raise TruncatedFileError(
        "truncated-file",
        f"It ends after {phrasing.size(reader.nbytes)}, without the directory that closes every "
        "archive: the save or the copy that made it did not finish.",
    )


def _read_directory(
    reader: Reader, directory_offset: int, directory_bytes: int, count: int
) -> tuple[dict[str, Record], list[str]]:
    if count * zipspec.CENTRAL.size > directory_bytes:
        raise _damaged_directory(f"is too small for the {count:,} records that it claims")
    if count > limits.RECORDS:
        raise limits.exceeded(limits.RECORDS, "records")
    if directory_bytes > limits.METADATA_BYTES:
        raise limits.exceeded(limits.METADATA_BYTES, "bytes in its directory of records")
    try:
        entries = sorted(_entries(reader.read(directory_offset, directory_bytes)))
    except struct.error:
        raise _damaged_directory("is damaged") from None
    if len(entries) != count:
        raise _damaged_directory(f"lists {len(entries):,} records in place of {count:,}")
    folder = entries[0][1].partition("/")[0] + "/" if entries else ""
    # torch writes 0 when told to skip checksums. suresave never skips them.
    always_checked = any(entry[1] == folder + manifest.RECORD_NAME for entry in entries)
    ends = [entry[0] for entry in entries[1:]] + [directory_offset]
    records = {}
    for (offset, name, stored_bytes, nbytes, crc, method), end in zip(entries, ends, strict=False):
        if offset + zipspec.LOCAL.size + stored_bytes > end or not (
            method == zipspec.DEFLATED or (method == zipspec.STORED and stored_bytes == nbytes)
        ):
            raise _damaged_directory(f"has an impossible entry for {phrasing.printable(name)}")
        name = name.removeprefix(folder)
        checksum = crc if crc or always_checked else None
        records[name] = Record(name, offset, end, stored_bytes, nbytes, checksum, method)
    if len(records) != count:
        raise _damaged_directory("names a record twice")
    return records, [entry[1] for entry in entries if not entry[1].startswith(folder)]


def _entries(directory: bytes) -> Iterator[tuple[int, str, int, int, int, int]]:
    """Each record's header offset, name, stored size, size, CRC and method."""
    at = 0
    while at < len(directory):
        (
            signature, _, _, flags, method, _, _, crc, stored_bytes, nbytes,
            name_bytes, extra_bytes, comment_bytes, disk, _, attributes, offset,
        ) = zipspec.CENTRAL.unpack_from(directory, at)  # fmt: skip
        if signature != zipspec.CENTRAL_SIGNATURE or flags & _ENCRYPTED_OR_PATCHED or disk > 1:
            raise _damaged_directory("is damaged")
        at += zipspec.CENTRAL.size + name_bytes
        name = directory[at - name_bytes : at].decode(errors="replace")
        if extra_bytes:
            extra = directory[at : at + extra_bytes]
            nbytes, stored_bytes, offset = _widen(extra, (nbytes, stored_bytes, offset))
        at += extra_bytes + comment_bytes
        # torch skips a record that is marked as a folder, and returns uninitialised memory for it.
        if at > len(directory) or (attributes & _FOLDER_ATTRIBUTE and nbytes):
            raise _damaged_directory("is damaged")
        yield offset, name, stored_bytes, nbytes, crc, method


def _widen(extra: bytes, fields: tuple[int, ...]) -> tuple[int, ...]:
    """Replace each field that overflowed by its value in the zip64 extra field."""
    at = 0
    while at + zipspec.EXTRA.size <= len(extra):
        field_id, field_bytes = zipspec.EXTRA.unpack_from(extra, at)
        at += zipspec.EXTRA.size
        if field_id == zipspec.ZIP64_EXTRA_ID:
            wide = iter(struct.unpack_from(f"<{fields.count(MAX_U32)}Q", extra, at))
            return tuple(next(wide) if field == MAX_U32 else field for field in fields)
        at += field_bytes
    return fields


class Found(NamedTuple):
    record: Record
    data_offset: int
    # False where the file ends first. The record then has all the bytes up to there.
    complete: bool = True


class _Header(NamedTuple):
    name: str
    offset: int
    data_offset: int
    method: int
    crc: int
    stored_bytes: int
    nbytes: int
    has_descriptor: bool
    is_wide: bool


class Walk:
    """Finds the records from one header to the next.

    torch leaves the sizes in a local header at 0. A record ends at the descriptor that states its
    own distance from the start of the data, which tensor data does not do by chance.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._folder: str | None = None
        self._searched = limits.Budget(4 * reader.nbytes + (1 << 26), "bytes to search")
        self._false_starts = limits.Budget(limits.FALSE_STARTS, "stray ZIP signatures")
        self._records = limits.Budget(limits.RECORDS, "records")

    def first(self, name: str) -> Found | None:
        """The first record of that name, if every one before it can be passed."""
        return next((found for found in self._chain(0, {}) if found.record.name == name), None)

    def all(self, sizes: Mapping[str, int]) -> dict[str, Found]:
        """Every record that can be told, past any damage. `sizes` are those expected, by name."""
        records: dict[str, Found] = {}
        ambiguous = set()
        start: int | None = 0
        while start is not None:
            chain = list(self._chain(start, sizes))
            end = chain[-1].record.end_offset if chain else start + 1
            if start == 0 or not self._is_embedded(chain, end):
                for found in chain:
                    if records.setdefault(found.record.name, found) is not found:
                        ambiguous.add(found.record.name)
            self._false_starts.spend(1)
            start = next(self._search(zipspec.LOCAL_SIGNATURE, end, self._reader.nbytes), None)
        return {name: found for name, found in records.items() if name not in ambiguous}

    def _chain(self, offset: int, sizes: Mapping[str, int]) -> Iterator[Found]:
        """The records that follow each other without a break."""
        while True:
            header = self._header(offset)
            if not header or not (found := self._record(header, sizes.get(header.name))):
                return
            self._records.spend(1)
            yield found
            offset = found.record.end_offset

    def _is_embedded(self, chain: list[Found], end: int) -> bool:
        """Whether records found past damage are those of a checkpoint that a tensor holds."""
        if any(found.record.name == PICKLE_NAME for found in chain):
            return True
        if not chain or self._reader.read(end, 4) != zipspec.CENTRAL_SIGNATURE:
            return False
        for at in self._search(
            zipspec.END_SIGNATURE, end, self._reader.nbytes - zipspec.END.size + 4
        ):
            directory_offset = zipspec.END.unpack(self._reader.read(at, zipspec.END.size))[-2]
            return directory_offset not in (end, MAX_U32)
        return False

    def _header(self, offset: int) -> _Header | None:
        fixed = self._reader.read(offset, zipspec.LOCAL.size)
        if len(fixed) < zipspec.LOCAL.size or not fixed.startswith(zipspec.LOCAL_SIGNATURE):
            return None
        _, _, flags, method, _, _, crc, stored_bytes, nbytes, name_bytes, extra_bytes = (
            zipspec.LOCAL.unpack(fixed)
        )
        data_offset = offset + zipspec.LOCAL.size + name_bytes + extra_bytes
        if method not in (zipspec.STORED, zipspec.DEFLATED) or data_offset > self._reader.nbytes:
            return None
        # Of the extra field only the zip64 part matters, which comes before the padding.
        rest = self._reader.read(offset + zipspec.LOCAL.size, name_bytes + min(extra_bytes, 256))
        name, extra = rest[:name_bytes].decode(errors="replace"), rest[name_bytes:]
        if self._folder is None:
            self._folder = name.partition("/")[0] + "/"
        if not name.startswith(self._folder):
            return None
        try:
            nbytes, stored_bytes = _widen(extra, (nbytes, stored_bytes))
        except struct.error:
            return None
        is_wide = int.from_bytes(extra[:2], "little") == zipspec.ZIP64_EXTRA_ID
        return _Header(
            name.removeprefix(self._folder), offset, data_offset, method, crc, stored_bytes,
            nbytes, bool(flags & _HAS_DESCRIPTOR), is_wide,
        )  # fmt: skip

    def _record(self, header: _Header, expected_bytes: int | None) -> Found | None:
        start, file_bytes = header.data_offset, self._reader.nbytes
        if not header.has_descriptor:
            if header.method == zipspec.STORED and header.stored_bytes != header.nbytes:
                return None
            end = start + header.stored_bytes
            if end > file_bytes:
                return self._cut(header)
            return _found(header, end, header.stored_bytes, header.nbytes, header.crc)
        hint = header.stored_bytes or (expected_bytes if header.method == zipspec.STORED else None)
        if hint is not None and (found := self._closed_at(header, start + hint)):
            return found
        # It may be shorter than expected, as the record of a freed storage is.
        stop = file_bytes if hint is None else min(start + hint, file_bytes)
        for at in self._search(zipspec.DESCRIPTOR_SIGNATURE, start, stop):
            if found := self._closed_at(header, at):
                return found
            self._false_starts.spend(1)
        if hint is None:  # only a pickle tells its own end, and so is of use without a descriptor
            return self._cut(header) if header.name == PICKLE_NAME else None
        if start + hint > file_bytes:
            return self._cut(header)
        after = self._reader.read(start + hint, zipspec.DESCRIPTOR64.size)
        if len(after) >= _descriptor(header, hint).size or header.method != zipspec.STORED:
            return None
        # The file ends in the descriptor. What is left of that still counts.
        if not zipspec.DESCRIPTOR_SIGNATURE.startswith(after[:4]):
            return None
        crc = int.from_bytes(after[4:8], "little") if len(after) >= 8 else 0
        return _found(header, file_bytes, hint, hint, crc)

    def _closed_at(self, header: _Header, at: int) -> Found | None:
        distance = at - header.data_offset
        shape = _descriptor(header, distance)
        if at + shape.size > self._reader.nbytes:
            return None
        signature, crc, stored_bytes, nbytes = shape.unpack(self._reader.read(at, shape.size))
        if signature != zipspec.DESCRIPTOR_SIGNATURE or stored_bytes != distance:
            return None
        if header.method == zipspec.STORED and nbytes != stored_bytes:
            return None
        return _found(header, at + shape.size, stored_bytes, nbytes, crc)

    def _cut(self, header: _Header) -> Found:
        nbytes = self._reader.nbytes - header.data_offset
        return _found(header, self._reader.nbytes, nbytes, nbytes, 0)._replace(complete=False)

    def _search(self, signature: bytes, start: int, stop: int) -> Iterator[int]:
        """Each offset at which `signature` lies within the range."""
        window_bytes = _FIRST_WINDOW_BYTES
        while stop - start >= len(signature):
            window = self._reader.read(start, min(window_bytes, stop - start))
            at = 0
            while (hit := window.find(signature, at)) >= 0:
                self._searched.spend(hit - at)
                yield start + hit
                at = hit + 1
            self._searched.spend(len(window) - at)
            start += len(window) - len(signature) + 1
            window_bytes = min(4 * window_bytes, _LARGEST_WINDOW_BYTES)


def _descriptor(header: _Header, stored_bytes: int) -> struct.Struct:
    is_wide = header.is_wide or stored_bytes >= MAX_U32 or header.offset >= MAX_U32
    return zipspec.DESCRIPTOR64 if is_wide else zipspec.DESCRIPTOR


def _found(header: _Header, end: int, stored_bytes: int, nbytes: int, crc: int) -> Found:
    record = Record(
        header.name, header.offset, end, stored_bytes, nbytes, crc or None, header.method
    )
    return Found(record, header.data_offset)
