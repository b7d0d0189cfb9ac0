"""Writes a new file whose data is copied, a chunk at a time, from other files."""

import io
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from suresave.formats import zipspec
from suresave.formats.archive_reader import Span, blocks_of
from suresave.formats.archive_writer import ArchiveLayout
from suresave.repair.checksums import Stages
from suresave.storage import targets, writer
from suresave.storage.pipeline import CopiedPayload, Piece, size_of
from suresave.storage.reading import Extent, Reader

ARCHIVE_VERSION = b"3\n"


def archive_of(
    records: Mapping[str, Sequence[Piece]], known_crcs: Sequence[int | None] = ()
) -> CopiedPayload:
    """With `known_crcs` of the first records, damaged data fails and gets no new checksums."""
    layout = ArchiveLayout(list(records), list(map(size_of, records.values())))
    runs = zip(layout.data_offsets, records.values(), strict=True)
    return CopiedPayload(layout.nbytes, runs, lambda: layout.framer(known_crcs))


def write_copy(
    payload: CopiedPayload,
    target: targets.Target,
    stages: Stages,
    require_unchanged: Callable[[], None],
) -> list[str]:
    """Returns the warnings. `require_unchanged` checks the inputs after each chunk."""
    progress = stages("Writing", payload.nbytes)

    def after_chunk(nbytes: int) -> None:
        require_unchanged()
        progress(nbytes)

    payload.after_chunk = after_chunk
    return list(writer.write_file(payload, target, writer.Policy()).warnings.values())


class Inflater:
    """Gives a record's data as an extent. Compressed data is first unpacked beside the output."""

    def __init__(self, target: targets.Target, stack: ExitStack) -> None:
        self._folder = target.folder if isinstance(target, targets.PathTarget) else None
        self._stack = stack
        self._unpacked: Reader | None = None

    def extent(self, reader: Reader, span: Span) -> Extent:
        if span.record.method == zipspec.STORED:
            return Extent(reader, span.offset, span.record.nbytes)
        if self._unpacked is None:
            file = self._stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._unpacked = Reader(file)
        offset = self._unpacked.file.seek(0, io.SEEK_END)
        self._unpacked.file.writelines(blocks_of(reader, span))
        self._unpacked.file.flush()
        self._unpacked.nbytes += span.record.nbytes
        return Extent(self._unpacked, offset, span.record.nbytes)


def is_same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False
