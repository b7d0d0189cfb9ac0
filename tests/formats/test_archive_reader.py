import io
import struct
import sys
import zipfile

import pytest
import torch

from suresave.errors import BadFileError
from suresave.formats import limits, zipspec
from suresave.formats.archive_reader import Archive, DamagedRecord, Walk, blocks_of
from suresave.formats.archive_writer import ArchiveLayout
from suresave.storage.reading import Reader, open_reader
from tests.repair.samples import repacked, saved, training_state


def reader_of(data):
    return Reader(io.BytesIO(data))


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_directory_and_walk_find_what_zipfile_finds(compression):
    data = saved(training_state())
    data = data if compression is None else repacked(data, compression=compression)
    theirs, archive = zipfile.ZipFile(io.BytesIO(data)), Archive(reader_of(data))
    assert {
        f"archive/{name}": archive.read(record) for name, record in archive.records.items()
    } == {name: theirs.read(name) for name in theirs.namelist()}
    walked = Walk(reader_of(data)).all({})
    assert {name: found.record for name, found in walked.items()} == archive.records


@pytest.mark.skipif(sys.platform == "win32", reason="needs a sparse file")
def test_the_walk_passes_a_record_larger_than_4_gib(tmp_path):
    layout = ArchiveLayout(["data.pkl", "data/0", "data/1"], [1, 5 << 30, 3])
    with open(tmp_path / "sparse", "wb") as file:
        for index, size in enumerate(layout.sizes):
            file.write(layout.header(index))
            file.seek(size, io.SEEK_CUR)
            file.write(layout.descriptor(index, 7))
    with open_reader(str(tmp_path / "sparse"), direct=False) as reader:
        walked = Walk(reader).all({})
    assert [found.data_offset for found in walked.values()] == layout.data_offsets
    assert [found.record.nbytes for found in walked.values()] == layout.sizes


def test_a_record_that_inflates_past_its_stated_size_is_stopped():
    data = bytearray(repacked(saved(torch.zeros(8 << 20)), compression=zipfile.ZIP_DEFLATED))
    entry = data.rindex(b"archive/data/0") - zipspec.CENTRAL.size
    struct.pack_into("<I", data, entry + 24, 100)
    archive = Archive(reader_of(bytes(data)))
    produced = []
    with pytest.raises(DamagedRecord):
        produced.extend(
            map(len, blocks_of(archive.reader, archive.span(archive.records["data/0"])))
        )
    assert sum(produced) <= 8 << 20


def test_a_file_of_nothing_but_signatures_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "FALSE_STARTS", 100)
    with pytest.raises(BadFileError, match="more than 100 stray ZIP signatures"):
        Walk(reader_of(zipspec.LOCAL_SIGNATURE * 100_000)).all({})


def test_records_past_the_limit_are_refused(monkeypatch):
    data = saved([torch.ones(1) for _ in range(20)])
    monkeypatch.setattr(limits, "RECORDS", 10)
    for read in (Archive, lambda reader: Walk(reader).all({})):
        with pytest.raises(BadFileError, match="more than 10 "):
            read(reader_of(data))
