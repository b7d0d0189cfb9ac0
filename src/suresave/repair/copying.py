"""Writes a new file whose data is copied, a chunk at a time, from other files."""

import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from suresave.errors import CheckpointError
from suresave.formats import zipspec
from suresave.formats.archive_reader import blocks_at
from suresave.formats.archive_writer import ArchiveLayout
from suresave.repair.survey import Span
from suresave.storage.pipeline import (
    CopiedPayload,
    Piece,
    _one_after_another,
    _size,
)
from suresave.storage.reading import Extent, Reader

ARCHIVE_VERSION = b"3\n"


class WrongRequest(Exception):
    """The arguments do not go together."""


def archive_of(records: Mapping[str, Sequence[Piece]]) -> CopiedPayload:
    layout = ArchiveLayout(list(records), [sum(map(_size, pieces)) for pieces in records.values()])
    placed = []
    for offset, pieces in zip(layout.data_offsets, records.values(), strict=True):
        placed += _one_after_another(offset, pieces)
    return CopiedPayload(layout.nbytes, placed, layout.framer)


class Inflater:
    """Gives a record's data as an extent. Compressed data is first unpacked beside the output."""

    def __init__(self, folder: str | None, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._unpacked: Reader | None = None

    def extent(self, reader: Reader, span: Span) -> Extent:
        if span.record.method == zipspec.STORED:
            return Extent(reader, span.offset, span.record.nbytes)
        if self._unpacked is None:
            file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._unpacked = Reader(file)
        offset = self._unpacked.file.seek(0, io.SEEK_END)
        self._unpacked.file.writelines(blocks_at(reader, span.record, span.offset))
        self._unpacked.file.flush()
        self._unpacked.nbytes += span.record.nbytes
        return Extent(self._unpacked, offset, span.record.nbytes)


def require_unchanged(reader: Reader, nbytes: int, modified_ns: int) -> None:
    status = os.fstat(reader.file.fileno())
    if (status.st_size, status.st_mtime_ns) != (nbytes, modified_ns):
        raise CheckpointError(
            "file-locked",
            "The input changed while it was being read. Stop the program that is writing it.",
        )


def is_same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False
