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
from suresave.errors import BadFileError
from suresave.formats.archive_reader import Archive, DamagedRecord
from suresave.formats.dcp_metadata import FILE_NAME
from suresave.repair.checksums import check_records
from suresave.storage import fault_messages
from suresave.storage.reading import Extent, Reader, Window

_METADATA_MODULES = ("torch.distributed.checkpoint.metadata",)


class ShardReader:
    def __init__(self, folder: str, metadata_crc: int) -> None:
        self._folder = folder
        with self._opened(FILE_NAME) as file:
            data = file.read()
        if crc32(data) != metadata_crc:
            raise BadFileError("corrupt-file", f"Its {FILE_NAME} fails its checksum.")
        self._metadata: Metadata = _MetadataUnpickler(io.BytesIO(data)).load()

    def verify(self, share: int, shares: int) -> None:
        """Check every checksum in one of so many shares of the files."""
        places = self._metadata.storage_data
        names = set(sorted({place.relative_path for place in places.values()})[share::shares])
        for index, place in places.items():
            if place.relative_path in names:
                with self._item(index) as item:
                    archive = Archive(Reader(item))
                    check_records(archive, archive.records.values())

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
            reader = Reader(file)
            if reader.nbytes < place.offset + place.length:
                raise BadFileError("truncated-file", f"{where} is cut off.")
            try:
                yield Window(Extent(reader, place.offset, place.length))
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
            raise fault_messages.read_error(error, path, "read") from error


class _MetadataUnpickler(pickle.Unpickler):
    """DCP reads its metadata with plain pickle. A resume is as safe as weights_only=True.

    `formats.dcp_metadata` reads the same file without torch, and bounds what a hostile one can
    cost. That takes four times as long and caps the shards near a million, which is too much to
    ask of each rank of a large job.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := internals.metadata_stand_in(module, name)) is not None:
            return stand_in
        if "." not in name and module in (*_METADATA_MODULES, "torch"):
            found = super().find_class(module, name)
            is_plain_class = isinstance(found, type) and found.__module__ in _METADATA_MODULES
            if is_plain_class or found is torch.Size or isinstance(found, torch.dtype):
                return found
        raise BadFileError("weights-only", f"Its {FILE_NAME} asks for {module}.{name}.")
