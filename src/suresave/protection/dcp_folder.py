"""The storage writers that stand in for a program's own during one save through DCP.

The ranks agree through the two rounds that DCP makes anyway, so it may be on any thread and in any
group, and some ranks may run without suresave:

1. Each rank marks its plan. If all have, the coordinator stages the folder, and answers with that.
2. Each rank writes its files there. The coordinator adds the metadata, and commits.

Where folders cannot be swapped, the metadata is the pointer of a `PointerTransaction`.

An error in either is raised on all ranks, in DCP's `CheckpointException`.
"""

import copy
import os
import pickle
import posixpath
import re
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from suresave import events, signals
from suresave.distributed import dcp_items, dcp_writer
from suresave.distributed.dcp_writer import ShardWriter
from suresave.errors import StorageError
from suresave.protection import dcp_saves, folder_saves, small_files
from suresave.protection.keep.traits import Traits
from suresave.protection.protected_run import Run, Staged
from suresave.storage import (
    faults,
    folder_transaction,
    folders,
    room,
    targets,
    temporary_files,
    writer,
)
from suresave.storage.folder_transaction import PointerTransaction
from suresave.storage.os import system
from suresave.tensors import planning

_OWN_FILES = re.compile(r"__\d+_\d+\.distcp|(__\d+)?\.metadata")
_MOST_BYTES_AN_ITEM = 6000  # its archive's records and padding, and its entry in the metadata
_SOME_RANKS = "only some ranks run with suresave"
_APART = "the ranks do not all write to one folder"


class Relay:
    """The program's planner. It shows a writer the messages that a planner's cache would drop."""

    def __init__(self, planner: Any, to: "FolderWriter | ForeignWriter") -> None:
        self.planner = planner
        self._to = to

    def __getattr__(self, name: str) -> Any:
        return getattr(self.planner, name)

    def create_global_plan(self, plans: list[SavePlan]) -> Any:
        marks = [plan.storage_data for plan in plans]
        planned = self.planner.create_global_plan(plans)
        self._to.planned(marks, planned[1])
        return planned

    def finish_plan(self, plan: SavePlan) -> Any:
        self._to.answer = plan.storage_data
        return self.planner.finish_plan(plan)


class ForeignWriter:
    """One that suresave cannot stand in for. That is said once the size is known."""

    answer: Any = None

    def __init__(self, run: Run, theirs: Any, reason: str) -> None:
        self._run = run
        self._theirs = theirs
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def planned(self, marks: list[Any], metadata: Metadata) -> None:
        self._run.passed_through(_tensor_bytes(metadata), self._reason)

    def write_data(self, plan: SavePlan, relay: Relay) -> Any:
        return self._theirs.write_data(plan, relay.planner)


class FolderWriter(ShardWriter):
    """In place of a `FileSystemWriter`. `staging` must be left with the save's error, if any."""

    answer: Any = None  # the coordinator's, to this rank's plan

    def __init__(self, run: Run, theirs: Any, rank: int, staging: ExitStack) -> None:
        folder = os.fspath(theirs.path)
        super().__init__(
            folder,
            run.policy(rescues=False),  # one rank's shard is of no use by itself
            shown=run.final_name(folder),
            files_a_rank=max(theirs.thread_count, 1) if theirs.single_file_per_rank else None,
        )
        self.checkpoint_id = getattr(theirs, "checkpoint_id", None)  # for DCP's log
        self._theirs = theirs
        self._rank = rank
        self._staging = staging
        self._target, self._homes = folder_saves.homes_of(folder)
        self._is_nested = dcp_saves.is_nested(run, folder)
        self._run = run if self._is_nested else folder_saves.with_its_own_folder(run)
        self._files: Staged | None = None  # on the coordinator
        self._staged = folder_saves.Folder(folder)
        # Its answer: "is_stock", or the "hidden" folder and its "home", or empty for "directly".
        self._order: dict[str, Any] = {}

    def storage_meta(self) -> Any:
        meta = self._theirs.storage_meta()
        return replace(meta, checkpoint_id=type(self._theirs.path)(self.shown))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._theirs.set_up_storage_writer(is_coordinator, *args, **kwargs)
        if kwargs.get("use_collectives") is False:
            self.metadata_name = f"__{self._rank}{self.metadata_name}"

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # For its answer to overwrite=False. It would also make a folder, which a kill leaves empty.
        if os.path.lexists(self.folder):
            self._theirs.prepare_local_plan(plan)
        return _with_note(plan, self._rank, has_suresave=True)

    @signals.transparent
    def planned(self, marks: list[Any], metadata: Metadata) -> None:
        """On the coordinator, before any rank writes."""
        if not all(hasattr(mark, "has_suresave") for mark in marks):
            self._order = {"is_stock": True}
            if not self._is_nested:
                self._run.passed_through(_tensor_bytes(metadata), _SOME_RANKS)
        elif not self._is_nested:
            self._stage(metadata)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans = self._theirs.prepare_global_plan(plans)
        return [_with_note(plan, rank, order=self._order) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, relay: Any) -> Future[list[WriteResult]]:
        order = getattr(self.answer, "order", None)
        if order is None or order.get("is_stock"):
            if order is None and not self._is_nested:
                # No error under --strict: the others would overwrite their files all the same.
                words = f"The save of {self.shown} is not protected: {_SOME_RANKS}."
                events.warning("at-risk", words, once=f"flaw {_SOME_RANKS}")
            os.makedirs(self.folder, exist_ok=True)
            return self._theirs.write_data(plan, relay.planner)  # type: ignore[no-any-return]
        flaw, is_apart = "", False
        if "hidden" in order:
            hidden = os.path.join(self._homes[order["home"]], order["hidden"])
            staged = os.path.join(hidden, os.path.relpath(self._target, os.path.dirname(hidden)))
            is_apart = self._files is None and not os.path.isdir(staged)
            if not is_apart:
                self.folder = os.path.normpath(staged)
            elif self._has_earlier_files(plan):
                flaw = writer.not_atomic(_APART)
                self._run.warn_of_replacing(self.shown, _APART)
        else:  # the coordinator has said what there is to say
            self.policy = replace(self.policy, before_overwrite=lambda shown, reason: None)
        results = super().write_data(plan, relay.planner).value()
        small_files.warn_of(self.outcome)
        report = {"flaw": flaw or self.outcome.flaw, "is_apart": is_apart}
        return dcp_writer.finished([*results, WriteResult(MetadataIndex(""), 0, report)])

    @signals.transparent
    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._order.get("is_stock"):
            return self._theirs.finish(metadata, results)  # type: ignore[no-any-return]
        reports, results = [each[-1].storage_data for each in results], [r[:-1] for r in results]
        if hasattr(self._theirs, "storage_meta"):
            metadata.storage_meta = self.storage_meta()
        if version := vars(sys.modules[type(self._theirs).__module__]).get("CURRENT_DCP_VERSION"):
            metadata.version = version
        elsewhere_bytes = 0
        for rank, (report, own) in enumerate(zip(reports, results, strict=True)):
            if report["is_apart"]:
                elsewhere_bytes += sum(each.size_in_bytes for each in own)
            elif "hidden" in self._order:
                self._require_files(rank, {each.storage_data.relative_path for each in own})
        super().finish(metadata, results)
        if (files := self._files or self._run.staged) is not None:
            flaws = (files.flaw, *(report["flaw"] for report in reports), self.outcome.flaw)
            files.flaw = next(filter(None, flaws), "")
            files.elsewhere_bytes += elsewhere_bytes
            # A trainer's books would miss them in a subfolder that was there before.
            names = {place.relative_path for place in metadata.storage_data.values()}
            folder = targets.real_path(self.shown)
            for name in (*names, self.metadata_name):
                files.traits[os.path.join(folder, name)] = Traits()
        if not any(report["is_apart"] for report in reports):
            self._staged.by_pointer = partial(self._commit_by_pointer, metadata)
        self._staging.close()
        self._discard_what_is_not_pointed_to()
        return None

    def _commit_by_pointer(self, metadata: Metadata, staged: str) -> None:
        target, places = self._target, metadata.storage_data
        transaction = PointerTransaction.numbered(target, PointerTransaction.next_number(target))

        def point_into(hidden: str) -> None:
            moved = {
                index: replace(place, relative_path=posixpath.join(hidden, place.relative_path))
                for index, place in places.items()
            }
            (pointer := copy.copy(metadata)).storage_data = moved
            data = memoryview(pickle.dumps(pointer))
            self.write_file(self.metadata_name, planning.prepare_bytes(data))

        self.folder = target
        with small_files.naming_the_cause(self.shown):  # which also keeps it from being repeated
            os.rename(staged, transaction.hidden)
            system.flush_folder(target)
            transaction.commit(transaction.files(), point_into)
        transaction.discard()

    def _discard_what_is_not_pointed_to(self) -> None:
        """What a kill in `_commit_by_pointer` has left."""
        for left in PointerTransaction.found_in(self._target):
            with suppress(OSError):
                pointer = Path(self._target, self.metadata_name).read_bytes()
                is_ours = all(map(_OWN_FILES.fullmatch, folders.names_in(left.hidden)))
                if is_ours and f"{left.name}/".encode() not in pointer:
                    left.discard()

    def _stage(self, metadata: Metadata) -> None:
        run, target = self._run, self._target
        small_files.make_folder(run, self._homes[0])
        self._files = self._staging.enter_context(run.saving_a_folder())
        self._files.watch(target, is_counted=True)
        self._discard_what_is_not_pointed_to()
        old = list(filter(_OWN_FILES.fullmatch, folders.names_in(target)))
        run.housekeeper.before_save(os.path.abspath(target), _tensor_bytes(metadata))
        why = self._why_in_place(metadata, old) if old else None
        staged = folder_saves.staged(
            run, target, self._homes, 1, replaced=old if why else (), why_unstaged=why
        )
        self._staged = self._staging.enter_context(staged)
        if hidden := self._files.folder:
            home = self._homes.index(self._files.home)
            self._order = {"hidden": os.path.basename(hidden), "home": home}

    def _why_in_place(self, metadata: Metadata, old: list[str]) -> str | None:
        """Only if that would work, as it does for stock. Else the save pauses, or fails."""
        old_bytes = sum(folders.tree_bytes(os.path.join(self._target, name)) for name in old)
        least = _tensor_bytes(metadata)
        most = max(old_bytes, least + _MOST_BYTES_AN_ITEM * _item_count(metadata))
        # What a killed save has left gives way only once it is recovered.
        folder_transaction.recover(os.path.abspath(self._homes[0]))
        refusal = room.refusal_of(room.anywhere_in(self._target), most)
        if refusal is None or refusal.cause not in faults.NO_ROOM:
            return None
        fits_once = replace(refusal, nbytes=least).ends_by_freeing(old_bytes)
        return "there is no room for a second copy" if fits_once else None

    def _has_earlier_files(self, plan: SavePlan) -> bool:
        return any(n.startswith(plan.storage_data.prefix) for n in folders.names_in(self.folder))

    def _require_files(self, rank: int, names: set[str]) -> None:
        if not all(os.path.isfile(os.path.join(self.folder, name)) for name in names):
            raise StorageError(
                "incomplete-directory",
                f"Cannot save {self.shown}: what rank {rank} wrote is not in {self.folder} any "
                f"more.\nNothing was overwritten. Keep a cleaner or a sync client away from "
                f"{temporary_files.PREFIX}* folders there.",
            )


def _with_note(plan: SavePlan, rank: int, **note: object) -> SavePlan:
    """As plain data, in which DCP's own writer still finds the prefix for its files' names."""
    prefix = getattr(plan.storage_data, "prefix", f"__{rank}_")
    return replace(plan, storage_data=SimpleNamespace(prefix=prefix, **note))


def _item_count(metadata: Metadata) -> int:
    return sum(len(getattr(each, "chunks", [0])) for each in metadata.state_dict_metadata.values())


def _tensor_bytes(metadata: Metadata) -> int:
    """Of all ranks, with what they share counted once."""
    return sum(
        dcp_items.values_bytes(chunk.sizes, each.properties.dtype)
        for each in metadata.state_dict_metadata.values()
        if isinstance(each, TensorStorageMetadata)
        for chunk in each.chunks
    )
