"""Reads the directory and the records of a ZIP archive, trusting no length in it.

The standard library's zipfile does not tell where a record's data starts, and cannot tell a cut
file from a damaged one.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from suresave import phrasing
from suresave.errors import BadFileError, TruncatedFileError
from suresave.formats import limits, manifest, zipspec
from suresave.formats.zipspec import MAX_U16, MAX_U32
from suresave.storage.reading import Reader

PICKLE_NAME = "data.pkl"
STORAGE_PREFIX = "data/"
_BLOCK_BYTES = 8 << 20
_FOLDER_ATTRIBUTE = 0x10
_ENCRYPTED_OR_PATCHED = 0x2061  # the flags of a record that torch refuses to read


class Record(NamedTuple):
    name: str  # without the archive's top folder
    header_offset: int
    end_offset: int  # where the next header, or the directory, starts
    stored_bytes: int
    nbytes: int
    crc: int | None  # None where the writer left the checksum out
    method: int


class DamagedRecord(Exception):
    """One record is not what the directory says. Who catches this finds out what it held."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name = name
        self.problem = problem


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
        signature, *_, name_bytes, extra_bytes = zipspec.LOCAL.unpack_from(header)
        offset: int = record.header_offset + zipspec.LOCAL.size + name_bytes + extra_bytes
        if signature != zipspec.LOCAL_SIGNATURE or offset + record.stored_bytes > record.end_offset:
            raise DamagedRecord(record.name, "has a damaged header")
        return offset

    def read(self, record: Record, *, verify: bool = True) -> bytes:
        data = b"".join(self.blocks(record))
        if verify:
            check_crc(record, zlib_ng.crc32(data))
        return data

    def blocks(self, record: Record) -> Iterator[bytes]:
        """The record's data, inflated where needed, a bounded block at a time."""
        return blocks_at(self.reader, record, self.data_offset(record))


def blocks_at(reader: Reader, record: Record, data_offset: int) -> Iterator[bytes]:
    stop = data_offset + record.stored_bytes
    stored = (
        reader.read(offset, min(_BLOCK_BYTES, stop - offset))
        for offset in range(data_offset, stop, _BLOCK_BYTES)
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
            nbytes, stored_bytes, offset = widen(extra, (nbytes, stored_bytes, offset))
        at += extra_bytes + comment_bytes
        # torch skips a record that is marked as a folder, and returns uninitialised memory for it.
        if at > len(directory) or (attributes & _FOLDER_ATTRIBUTE and nbytes):
            raise _damaged_directory("is damaged")
        yield offset, name, stored_bytes, nbytes, crc, method


def widen(extra: bytes, fields: tuple[int, ...]) -> tuple[int, ...]:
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
