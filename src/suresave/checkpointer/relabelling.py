"""Gives a saved checkpoint a new label. No file is ever changed in place, so it is copied."""

import os
from collections.abc import Sequence
from typing import Any

from suresave.errors import BadFileError
from suresave.formats.archive_reader import Archive
from suresave.formats.archive_writer import ArchiveLayout
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.labels import LABEL_FILE, LABEL_RECORD, Label
from suresave.storage import targets
from suresave.storage.buffers import Buffer
from suresave.storage.pipeline import Payload
from suresave.storage.reading import open_reader
from suresave.storage.writer import Policy, write_file
from suresave.tensors.flat_files import prepare_bytes


def relabel(checkpoint: Checkpoint, label: Label) -> None:
    if checkpoint.is_sharded:
        write_bytes(os.path.join(checkpoint.path, LABEL_FILE), label.encode(), Policy())
    else:
        write_file(
            _Copy(checkpoint.path, label.encode()), targets.resolve_path(checkpoint.path), Policy()
        )


def write_bytes(path: str, data: bytes, policy: Policy) -> None:
    write_file(prepare_bytes(memoryview(data)).payload, targets.resolve_path(path), policy)


class _Copy(Payload[int | bytes]):
    """Each source is an offset in the old file, or the new label."""

    def __init__(self, path: str, label: bytes) -> None:
        with open_reader(path, direct=False) as reader:
            archive = Archive(reader)
            records = [record for record in archive.records.values() if record.name != LABEL_RECORD]
            offsets = [archive.data_offset(record) for record in records]
        sizes = [*(record.nbytes for record in records), len(label)]
        layout = ArchiveLayout([*(record.name for record in records), LABEL_RECORD], sizes)
        crcs = [record.crc for record in records]
        super().__init__(
            layout.nbytes,
            [*offsets, label],
            layout.data_offsets,
            sizes,
            lambda: _Checked(layout, crcs),
        )
        self._path = path

    def fill(self, buffer: Buffer, start: int, stop: int) -> None:
        # Opened anew each time, as Windows would not rename over a file that is open.
        with open_reader(self._path, direct=False) as reader:
            for index, skipped, at, nbytes in self.pieces(start, stop):
                source, view = self.sources[index], buffer.view[at : at + nbytes]
                if isinstance(source, bytes):
                    view[:] = source[skipped : skipped + nbytes]
                else:
                    reader.read_into(source + skipped, view)


class _Checked:
    """A framer that will not put new checksums on damaged data."""

    def __init__(self, layout: ArchiveLayout, crcs: Sequence[int | None]) -> None:
        self._inner = layout.framer()
        self._nbytes = layout.nbytes
        self._crcs = crcs
        self.prepare = self._inner.prepare

    def seal(self, start: int, chunk: memoryview, prepared: Any) -> None:
        self._inner.seal(start, chunk, prepared)
        if start + len(chunk) == self._nbytes and self._inner.crcs[:-1] != self._crcs:
            raise BadFileError("corrupt-file", "The checkpoint no longer matches its checksums.")
