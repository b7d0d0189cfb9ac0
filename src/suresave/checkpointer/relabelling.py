"""Gives a saved checkpoint a new label. No file is ever changed in place, so it is copied."""

import os

from suresave.formats.archive_reader import Archive
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.labels import LABEL_FILE, LABEL_RECORD, Label
from suresave.repair.copying import archive_of
from suresave.storage import targets
from suresave.storage.pipeline import CopiedPayload, Piece, plain_file_of
from suresave.storage.reading import Extent, ReopeningReader
from suresave.storage.writer import Policy, write_file


def relabel(checkpoint: Checkpoint, label: Label) -> None:
    path = checkpoint.path
    if checkpoint.is_sharded:
        write_bytes(os.path.join(path, LABEL_FILE), label.encode(), Policy())
    else:
        write_file(_with_label(path, label), targets.resolve_path(path), Policy())


def write_bytes(path: str, data: bytes, policy: Policy) -> None:
    write_file(plain_file_of([data]), targets.resolve_path(path), policy)


def _with_label(path: str, label: Label) -> CopiedPayload:
    # The checksums tell a change. Its time does not: a cloud drive may set that after the upload.
    file = ReopeningReader(path, must_not_change=False)
    with file.held():
        archive = Archive(file)
        kept = [record for record in archive.records.values() if record.name != LABEL_RECORD]
        records: dict[str, list[Piece]] = {
            record.name: [Extent(file, archive.data_offset(record), record.nbytes)]
            for record in kept
        }
    records[LABEL_RECORD] = [label.encode()]
    return archive_of(records, known_crcs=[record.crc for record in kept])
