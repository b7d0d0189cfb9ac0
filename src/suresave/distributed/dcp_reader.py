"""Checks and reads a folder of shards, for any number of ranks."""

import io
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from zlib_ng.zlib_ng import crc32

from suresave import loading
from suresave.distributed import internals
from suresave.distributed.dcp_writer import METADATA_FILE
from suresave.errors import BadFileError
from suresave.formats.archive_reader import Archive, DamagedRecord
from suresave.storage import faults
from suresave.storage.reading import Reader

_METADATA_MODULES = ("torch.distributed.checkpoint.metadata",)


class ShardReader:
    def __init__(self, folder: str, metadata_crc: int) -> None:
        self._folder = folder
        with self._opened(METADATA_FILE) as file:
            data = file.read()
        if crc32(data) != metadata_crc:
            raise BadFileError("corrupt-file", f"Its {METADATA_FILE} fails its checksum.")
        self._metadata: Metadata = _MetadataUnpickler(io.BytesIO(data)).load()

    def verify(self, share: int, shares: int) -> None:
        """Check every checksum in one of so many shares of the files."""
        places = self._metadata.storage_data
        names = set(sorted({place.relative_path for place in places.values()})[share::shares])
        for index, place in places.items():
            if place.relative_path in names:
                with self._item(index) as item:
                    archive = Archive(Reader(item))
                    loading.check_crcs(archive, archive.records.values())

    def shape_and_dtype(self, name: str) -> tuple[torch.Size, torch.dtype]:
        described: Any = self._metadata.state_dict_metadata[name]
        return described.size, described.properties.dtype

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Fill each tensor or DTensor, with one saved shard at a time in host memory."""
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(dict(targets), self._metadata)
        for request in planner.create_local_plan().items:
            with self._item(request.storage_index) as item:
                saved = loading.load(item, "cpu")
            cut = zip(request.storage_offsets, request.lengths, strict=True)
            with torch.no_grad():
                planner.resolve_tensor(request).copy_(
                    saved[tuple(slice(at, at + n) for at, n in cut)]
                )

    @contextmanager
    def _item(self, index: MetadataIndex) -> Iterator[Any]:
        place = self._metadata.storage_data[index]
        where = f"The shard of {index.fqn} in {place.relative_path}"
        with self._opened(place.relative_path) as file:
            if os.fstat(file.fileno()).st_size < place.offset + place.length:
                raise BadFileError("truncated-file", f"{where} is cut off.")
            try:
                yield _Window(file, place.offset, place.length)
            except (DamagedRecord, BadFileError) as error:
                raise BadFileError("corrupt-file", f"{where} is damaged.") from error

    @contextmanager
    def _opened(self, name: str) -> Iterator[io.FileIO]:
        path = os.path.join(self._folder, os.path.basename(name))
        try:
            with io.FileIO(path) as file:
                yield file
        except FileNotFoundError:
            raise BadFileError("incomplete-directory", f"It has no {name}.") from None
        except OSError as error:
            message = f"Cannot read {path}: {error.strerror}."
            raise faults.as_checkpoint_error(error, message, path) from error


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: io.FileIO, offset: int, nbytes: int) -> None:
        self._file = file
        self._offset = offset
        self._nbytes = nbytes
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._nbytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        count = (
            self._file.readinto(memoryview(buffer)[: max(0, self._nbytes - self._position)]) or 0
        )
        self._position += count
        return count


class _MetadataUnpickler(pickle.Unpickler):
    """DCP reads its metadata with plain pickle. A resume is as safe as weights_only=True."""

    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := internals.metadata_stand_in(module, name)) is not None:
            return stand_in
        if "." not in name and module in (*_METADATA_MODULES, "torch"):
            found = super().find_class(module, name)
            is_plain_class = isinstance(found, type) and found.__module__ in _METADATA_MODULES
            if is_plain_class or found is torch.Size or isinstance(found, torch.dtype):
                return found
        raise BadFileError("weights-only", f"Its {METADATA_FILE} asks for {module}.{name}.")
