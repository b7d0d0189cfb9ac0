"""Where every byte of a torch archive goes, and the ZIP framing around the records' data.

Each CRC follows its data in a descriptor, as in torch's own files. So no byte is written twice,
and a pipe gets the same bytes as a disk. Unlike torch's, the local headers carry the true sizes:
a file that is cut short can be walked without its pickle.
"""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from suresave.errors import BadFileError
from suresave.formats import zipspec
from suresave.formats.zipspec import MAX_U16, MAX_U32

FOLDER = "archive/"
TORCH_ALIGNMENT = 64
PAGE_BYTES = 4096
# From this size on a record starts on a page, so that direct I/O can read it into place.
PAGE_ALIGNED_FROM_BYTES = 1 << 20

_FLAGS = 0x0808  # a descriptor follows the data; names are UTF-8
_VERSION = 45  # zip64
_DATE = 0x21  # 1980-01-01: equal states give equal files
_PADDING_ID = 0x4246  # "FB", as in torch's files
_LOCAL_ZIP64 = struct.Struct("<2H2Q")
_CENTRAL_ZIP64 = struct.Struct("<2H3Q")
_END_BYTES = zipspec.END64.size + zipspec.LOCATOR.size + zipspec.END.size


class ArchiveLayout:
    """The offsets of all records, from their names and sizes alone."""

    def __init__(
        self, names: Sequence[str], sizes: Sequence[int], alignment: int = TORCH_ALIGNMENT
    ) -> None:
        self.names = [(FOLDER + name).encode() for name in names]
        self.sizes = sizes
        self.header_offsets: list[int] = []
        self.data_offsets: list[int] = []
        large_alignment = max(alignment, PAGE_BYTES)
        fixed_bytes = zipspec.LOCAL.size + zipspec.EXTRA.size
        position = directory_bytes = 0
        for name, size in zip(self.names, sizes, strict=True):
            wide = _is_wide(position, size)
            data = position + fixed_bytes + len(name) + wide * _LOCAL_ZIP64.size
            data += -data % (large_alignment if size >= PAGE_ALIGNED_FROM_BYTES else alignment)
            self.header_offsets.append(position)
            self.data_offsets.append(data)
            position = data + size + (zipspec.DESCRIPTOR64 if wide else zipspec.DESCRIPTOR).size
            directory_bytes += zipspec.CENTRAL.size + len(name) + wide * _CENTRAL_ZIP64.size
        self.directory_offset = position
        self.nbytes = position + directory_bytes + _END_BYTES

    def framer(self, known_crcs: Sequence[int | None] = ()) -> "ArchiveFramer":
        """It fails before the archive is closed unless the first records have `known_crcs`."""
        return ArchiveFramer(self, known_crcs)

    def header(self, index: int) -> bytes:
        name, size, offset = self.names[index], self.sizes[index], self.header_offsets[index]
        extra_bytes = self.data_offsets[index] - offset - zipspec.LOCAL.size - len(name)
        zip64 = b""
        if _is_wide(offset, size):
            zip64 = _LOCAL_ZIP64.pack(zipspec.ZIP64_EXTRA_ID, _LOCAL_ZIP64.size - 4, size, size)
            size = MAX_U32
        padding = extra_bytes - len(zip64) - zipspec.EXTRA.size
        fixed = zipspec.LOCAL.pack(
            zipspec.LOCAL_SIGNATURE, _VERSION, _FLAGS, zipspec.STORED, 0, _DATE, 0,
            size, size, len(name), extra_bytes,
        )  # fmt: skip
        return fixed + name + zip64 + zipspec.EXTRA.pack(_PADDING_ID, padding) + b"Z" * padding

    def descriptor(self, index: int, crc: int) -> bytes:
        size = self.sizes[index]
        wide = _is_wide(self.header_offsets[index], size)
        shape = zipspec.DESCRIPTOR64 if wide else zipspec.DESCRIPTOR
        return shape.pack(zipspec.DESCRIPTOR_SIGNATURE, crc, size, size)

    def directory(self, crcs: Sequence[int]) -> bytes:
        """The central directory and the end records."""
        entries = bytearray()
        for name, size, offset, crc in zip(
            self.names, self.sizes, self.header_offsets, crcs, strict=True
        ):
            zip64 = b""
            if _is_wide(offset, size):
                zip64 = _CENTRAL_ZIP64.pack(
                    zipspec.ZIP64_EXTRA_ID, _CENTRAL_ZIP64.size - 4, size, size, offset
                )
                size = offset = MAX_U32
            entries += zipspec.CENTRAL.pack(
                zipspec.CENTRAL_SIGNATURE, _VERSION, _VERSION, _FLAGS, zipspec.STORED, 0, _DATE,
                crc, size, size, len(name), len(zip64), 0, 0, 0, 0, offset,
            )  # fmt: skip
            entries += name + zip64
        count, nbytes, start = len(self.names), len(entries), self.directory_offset
        entries += zipspec.END64.pack(
            zipspec.END64_SIGNATURE, zipspec.END64.size - 12, _VERSION, _VERSION, 0, 0,
            count, count, nbytes, start,
        )  # fmt: skip
        entries += zipspec.LOCATOR.pack(zipspec.LOCATOR_SIGNATURE, 0, start + nbytes, 1)
        count = min(count, MAX_U16)
        entries += zipspec.END.pack(
            zipspec.END_SIGNATURE, 0, 0, count, count, min(nbytes, MAX_U32), min(start, MAX_U32), 0
        )
        return bytes(entries)


class _Piece(NamedTuple):
    """The part of a record's data that lies in one chunk."""

    record: int
    crc: int
    nbytes: int


class ArchiveFramer:
    """Frames the chunks of one pass over a layout (a `storage.pipeline.Framer`)."""

    def __init__(self, layout: ArchiveLayout, known_crcs: Sequence[int | None]) -> None:
        self._layout = layout
        self._known_crcs = list(known_crcs)
        self.crcs = [0] * len(layout.names)
        self._directory: bytes | None = None

    def prepare(self, start: int, chunk: memoryview) -> list[_Piece]:
        layout = self._layout
        stop = start + len(chunk)
        first = bisect_right(layout.header_offsets, start) - 1
        last = bisect_right(layout.header_offsets, stop - 1) - 1
        shared_with_neighbours = []
        for index in range(first, last + 1):
            header = layout.header_offsets[index] - start
            begin = layout.data_offsets[index] - start
            end = begin + layout.sizes[index]
            if first < index < last:
                chunk[header:begin] = layout.header(index)
                crc = self.crcs[index] = crc32(chunk[begin:end])
                descriptor = layout.descriptor(index, crc)
                chunk[end : end + len(descriptor)] = descriptor
            else:
                _put(chunk, header, layout.header(index))
                data = chunk[max(begin, 0) : max(end, 0)]
                shared_with_neighbours.append(_Piece(index, crc32(data), len(data)))
        return shared_with_neighbours

    def seal(self, start: int, chunk: memoryview, prepared: list[_Piece]) -> None:
        layout = self._layout
        for index, crc, nbytes in prepared:
            if nbytes:
                self.crcs[index] = crc32_combine(self.crcs[index], crc, nbytes)
            # While the record's data goes on, its descriptor lies beyond this chunk.
            end = layout.data_offsets[index] + layout.sizes[index]
            _put(chunk, end - start, layout.descriptor(index, self.crcs[index]))
        if start + len(chunk) > layout.directory_offset:
            if self._directory is None:
                if self.crcs[: len(self._known_crcs)] != self._known_crcs:
                    raise BadFileError(
                        "corrupt-file", "The checkpoint no longer matches its checksums."
                    )
                self._directory = layout.directory(self.crcs)
            _put(chunk, layout.directory_offset - start, self._directory)


def _is_wide(header_offset: int, size: int) -> bool:
    return size >= MAX_U32 or header_offset >= MAX_U32


def _put(chunk: memoryview, offset: int, data: bytes) -> None:
    """Copy the part of `data` that falls inside `chunk`. `offset` may lie outside it."""
    begin, end = max(offset, 0), min(offset + len(data), len(chunk))
    if begin < end:
        chunk[begin:end] = memoryview(data)[begin - offset : end - offset]
