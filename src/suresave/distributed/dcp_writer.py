"""A storage writer for DCP on our write path. Stock `dcp.load` reads its folder.

Each file is reserved, streamed in flat memory and flushed. Whoever makes the writer sees to it that
the folder as a whole is old or new, by giving it that of a folder transaction.
"""

import io
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future
from zlib_ng.zlib_ng import crc32

from suresave import saving, signals
from suresave.distributed import dcp_items, internals
from suresave.formats import dcp_metadata
from suresave.storage import fault_messages, folders, room, targets, writer
from suresave.storage.background import Snapshot
from suresave.storage.os import system
from suresave.storage.targets import OpenFileTarget
from suresave.storage.writer import Outcome, Policy
from suresave.tensors import planning
from suresave.tensors.planning import Prepared

# Of the copies that a planner makes, or that a scattered view needs, so many are held at a time.
_HELD_BYTES = 8 << 20
_RESOLVING = ("resolve_data", "lookup_object", "transform_object")

Batch = list[tuple[WriteItem, Any]]


def file_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def result(item: WriteItem, name: str, offset: int, nbytes: int) -> WriteResult:
    return WriteResult(item.index, nbytes, internals.shard_location(name, offset, nbytes))


def item_bytes(item: WriteItem) -> int:
    """0 for what is no tensor, as that is pickled only when it is written."""
    data = item.tensor_data
    return 0 if data is None else dcp_items.values_bytes(data.chunk.sizes, data.properties.dtype)


class ShardWriter(StorageWriter):
    def __init__(
        self, folder: str, policy: Policy, *, shown: str = "", files_a_rank: int | None = 1
    ) -> None:
        """`shown` is the folder's name in messages. With `files_a_rank=None` each item has one."""
        self.folder = folder
        self.shown = shown or folder
        self.policy = policy
        self.metadata_name = dcp_metadata.FILE_NAME
        self.metadata_crc = 0
        self.outcome = Outcome()  # of all files so far
        self._files_a_rank = files_a_rank

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return not targets.is_url(os.fspath(checkpoint_id))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.outcome = Outcome()
        if checkpoint_id:
            self.folder = self.shown = os.fspath(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [
            replace(plan, storage_data=SimpleNamespace(prefix=f"__{rank}_"))
            for rank, plan in enumerate(plans)
        ]

    @signals.transparent
    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        with fault_messages.naming_the_cause(self.shown, self.folder):
            room.patiently(
                partial(folders.create, self.folder), self.shown, self.folder, self.policy
            )
        results = []
        for number, items in enumerate(self._split(plan.items)):
            name = f"{plan.storage_data.prefix}{number}.distcp"
            with saving.naming_memory_errors(self.shown):
                results += self._write_items(name, items, planner)
        return finished(results)

    @signals.transparent
    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {each.index: each.storage_data for each in chain(*results)}
        data = pickle.dumps(metadata)
        self.metadata_crc = crc32(data)
        self.write_file(self.metadata_name, planning.prepare_bytes(memoryview(data)))

    def write_file(self, name: str, prepared: Prepared, snapshot: Snapshot | None = None) -> None:
        """For a caller that lays out a file itself, so as to take a snapshot of it."""
        target = targets.resolve_path(os.path.join(self.folder, name))
        target = replace(target, shown=os.path.join(self.shown, name))
        options = saving.Options(self.policy, is_counted=False)
        outcome = saving.run_save(prepared, target, options, snapshot=snapshot).outcome
        self.outcome.warnings.update(outcome.warnings)
        self.outcome.flaw = self.outcome.flaw or outcome.flaw

    def _split(self, items: Sequence[WriteItem]) -> list[Sequence[WriteItem]]:
        if self._files_a_rank is None:
            return [[item] for item in items]
        if (count := self._files_a_rank) > 1:
            items = sorted(items, key=item_bytes, reverse=True)
        return [items[number::count] for number in range(count)]

    def _write_items(
        self, name: str, items: Sequence[WriteItem], planner: SavePlanner
    ) -> list[WriteResult]:
        batches = _batches(items, planner)
        batch = next(batches)
        if len(batch) < len(items):
            return self._write_in_batches(name, batch, batches)
        prepared, results = self._lay_out(name, batch, 0)
        self.write_file(name, prepared)
        return results

    def _write_in_batches(
        self, name: str, batch: Batch, later: Iterator[Batch]
    ) -> list[WriteResult]:
        """The size is known, and reserved, for one batch at a time.

        Asking the planner twice is no way out: it may round at random, or let go of the original.
        """
        path, shown = os.path.join(self.folder, name), os.path.join(self.shown, name)
        results, policy = [], replace(self.policy, flush=False)
        with fault_messages.naming_the_cause(shown, path):
            file = room.patiently(partial(io.FileIO, path, "w"), shown, path, policy)
            try:
                with file:
                    for each in chain([batch], later):
                        prepared, places = self._lay_out(name, each, file.tell())
                        target = OpenFileTarget(shown, path, file)
                        writer.write_file(prepared.payload, target, policy)
                        prepared.payload.let_go()
                        each.clear()
                        results += places
                    if not system.try_to_flush(file.fileno()):
                        self.outcome.flaw = self.outcome.flaw or writer.NO_FLUSH
            except BaseException:
                with suppress(OSError):
                    os.unlink(path)
                raise
        return results

    def _lay_out(self, name: str, batch: Batch, start: int) -> tuple[Prepared, list[WriteResult]]:
        named = ((item.index.fqn, value) for item, value in batch)
        prepared, places = dcp_items.lay_out(named, self.shown)
        pairs = zip(batch, places, strict=True)
        return prepared, [result(item, name, start + at, size) for (item, _), (at, size) in pairs]


def finished(results: list[WriteResult]) -> Future[list[WriteResult]]:
    future: Future[list[WriteResult]] = Future()
    future.set_result(results)
    return future


def _batches(items: Sequence[WriteItem], planner: SavePlanner) -> Iterator[Batch]:
    """Only one, unless the values are copies. It resolves each item once."""
    gives_views = all(
        getattr(getattr(planner, name, None), "__func__", None) is getattr(DefaultSavePlanner, name)
        for name in _RESOLVING
    )
    batch: Batch = []
    held = 0
    for item in items:
        if held > _HELD_BYTES:
            yield batch
            batch, held = [], 0
        value, held_bytes = _resolve(item, planner, gives_views)
        batch.append((item, value))
        held += held_bytes
        del value  # or it would outlive its batch
    yield batch


def _resolve(item: WriteItem, planner: SavePlanner, gives_views: bool) -> tuple[Any, int]:
    """The value to lay out, and the memory that holding it may cost."""
    value = planner.resolve_data(item)
    if isinstance(value, io.BytesIO):
        return memoryview(data := value.getvalue()), len(data)
    tensor, nbytes = value.detach(), item_bytes(item)
    if not _can_be_streamed(tensor):
        tensor = tensor.cpu()
        return tensor.clone() if tensor.untyped_storage().nbytes() != nbytes else tensor, nbytes
    if gives_views:
        return tensor, 0
    # The planner may use its buffer again. A large one is written before it is asked for more.
    return tensor if nbytes > _HELD_BYTES else tensor.to("cpu", copy=True), nbytes


def _can_be_streamed(tensor: torch.Tensor) -> bool:
    """False for what would drag other values into the file, or is best left to its own code."""
    if type(tensor) is not torch.Tensor or not (tensor.is_cpu or tensor.is_cuda):
        return False
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    nbytes = tensor.numel() * tensor.element_size()
    is_dense = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return is_dense or tensor.untyped_storage().nbytes() <= nbytes
