"""One `save_checkpoint`: `latest` moves only once every rank's files are on the disk.

A new tag's files are written where DeepSpeed puts them. Those of a tag that exists already go
through a spare folder, which `latest` names while the ranks replace the old ones.
"""

import itertools
import locale
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from suresave import events
from suresave.distributed.deepspeed_ranks import Ranks
from suresave.protection import small_files, spares
from suresave.protection.protected_run import Run
from suresave.protection.spares import Spare
from suresave.storage import failed_saves, faults, folders, targets, temporary_files, volumes
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.os import system

_LATEST = "latest"
_OFFLOADED = "offloaded_tensors"  # DeepSpeed copies these itself
_BESIDE_THE_TENSORS_BYTES = 256 << 10


class Save:
    """Stands in for the engine's checkpoint engine, whose calls reach it on every rank."""

    def __init__(self, run: Run, engine: Any, folder: str, own_bytes: Callable[[], int]) -> None:
        self._run = run
        self._stock = engine.checkpoint_engine
        self._folder = folder
        self._own_bytes = own_bytes
        is_per_node = engine.use_node_local_storage()
        self._writes_latest = (engine.local_rank if is_per_node else engine.global_rank) == 0
        self._ranks = Ranks(engine.device)
        self._tag = ""
        self._written: list[str] = []
        self._spare: Spare | None = None
        self._spared: list[str] = []  # the names of this rank's files in it

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not self._ranks.has_failed:
            with self._ranks.deferring():
                small_files.make_folder(self._run, os.fspath(path))

    def create(self, info: Any) -> None:
        """Comes after a barrier, and before the first file."""
        self._tag = str(getattr(info, "tag", info))
        self._stock.create(info)
        assert self._run.staged is not None
        self._run.staged.watch(self._tag_folder, is_counted=self._writes_latest)
        self._ranks.call_the_roll()
        if self._ranks.are_all_protected:
            self._spare = self._agree_on_a_spare()
        else:
            self._run.staged.flaw = "only some ranks run with suresave"
            events.warning(
                "at-risk",
                "Only some ranks run with suresave, so DeepSpeed's checkpoints are not protected "
                "as a whole. Start `suresave run` on each node, or call install() on each rank.",
                once=f"flaw {self._run.staged.flaw}",
            )

    def save(self, state_dict: Any, path: str) -> None:
        if self._ranks.has_failed:
            return
        folder, name = os.path.split(path)
        if self._spare and os.path.normpath(folder) == os.path.normpath(self._tag_folder):
            path = os.path.join(self._spare.path, name)
            self._spared.append(name)
        with self._ranks.deferring():
            self._stock.save(state_dict, path)
            self._written.append(path)

    def commit(self, info: Any) -> Any:
        """Comes after the last file."""
        with self._ranks.together(), self._naming_the_cause():
            if not self._ranks.has_failed:
                self._flush()
                if self._spare:
                    self._spare.inherit_modes(self._spared)
        return self._stock.commit(info)

    def abandon(self) -> None:
        """For a save that did not get as far as `publish`."""
        if self._spare:
            self._spare.keep_as_failed()

    def publish(self, as_latest: bool) -> None:
        """Comes after DeepSpeed's last barrier."""
        ranks, spare = self._ranks, self._spare
        moves_latest = self._writes_latest and (as_latest or self._latest_names_this_tag())
        if spare:
            with ranks.together():
                small_files.patiently(self._run, spare.path, spare.folder, spare.mark_whole)
                if moves_latest:
                    self._point_at(tag_of(self._tag, spare))
            with ranks.together(), self._naming_the_cause():
                spare.remove_old(self._spared)
            with ranks.together(), self._naming_the_cause():
                spare.move_in(self._spared)
        with ranks.together():
            if moves_latest:
                self._point_at(self._tag)
        if spare:
            with ranks.together():
                spare.remove_files(self._spared)
        if ranks.are_all_protected:
            with ranks.together():
                for left in spares.found_in(self._tag_folder):
                    left.discard()
                failed_saves.note_commit(self._tag_folder)

    @property
    def has_failed(self) -> bool:
        return self._ranks.has_failed

    @property
    def _tag_folder(self) -> str:
        return os.path.join(self._folder, self._tag)

    def _naming_the_cause(self) -> AbstractContextManager[None]:
        return small_files.naming_the_cause(self._tag_folder, self._folder)

    def _agree_on_a_spare(self) -> Spare | None:
        folder, ranks = self._tag_folder, self._ranks
        for left in spares.found_in(folder):
            if not left.is_marked_whole():
                left.keep_as_failed(was_killed=True)
        old_bytes, number = ranks.highest(_bytes_of_states(folder), spares.next_number(folder))
        if not old_bytes and number == 1:
            return None
        if reason := self._why_no_spare(old_bytes):
            self._run.warn_of_replacing(folder, reason)
            with ranks.together():
                if self._writes_latest:
                    self._run.bridge(folder)
            return None
        spare = Spare(folder, number)
        self.makedirs(spare.path)
        return spare

    def _why_no_spare(self, old_bytes: int) -> str | None:
        """Why a second copy is impossible, where DeepSpeed's overwrite may well work."""
        folder, own_bytes = targets.real_path(self._tag_folder), self._own_bytes()
        (nbytes,) = self._ranks.total(own_bytes)
        needed = max(nbytes, old_bytes) + _BESIDE_THE_TENSORS_BYTES
        with self._ranks.together():
            if self._writes_latest and volumes.shows_less_than(folder, needed):
                failed_saves.give_way(folder, needed)
        free = volumes.free_bytes(folder)
        # If it does not fit in place either, the old one had better stay whole during the pause.
        is_hopeless = free is not None and nbytes > free + old_bytes
        cause = None
        if free is not None and free < needed:
            cause = "disk-full"
        # A quota shows only in a reservation, and the ranks' add up while they are all held.
        with AtomicFile(targets.PathTarget(folder, temporary_files.new_path(folder))) as probe:
            try:
                probe.reserve(own_bytes + _BESIDE_THE_TENSORS_BYTES)
            except OSError as error:
                cause = faults.cause_of(error)
            met = (cause == each for each in spares.WHY_IN_PLACE)
            is_hopeless_for_any, *met_by_any = self._ranks.highest(is_hopeless, *met)
        reasons = itertools.compress(spares.WHY_IN_PLACE.values(), met_by_any)
        return None if is_hopeless_for_any else next(reasons, None)

    def _flush(self) -> None:
        """The legacy format, and NVMe offload's files, do not take the write path."""
        files = [*self._written, *folders.files_in(os.path.join(self._tag_folder, _OFFLOADED))]
        for path in files:
            folders.flush_file(path)
        for folder in {os.path.dirname(path) for path in files}:
            system.flush_folder(folder)

    def _latest_names_this_tag(self) -> bool:
        tags = [self._tag, *(tag_of(self._tag, left) for left in spares.found_in(self._tag_folder))]
        with suppress(OSError, ValueError), open(os.path.join(self._folder, _LATEST)) as file:
            return file.read().strip() in tags
        return False

    def _point_at(self, tag: str) -> None:
        path = os.path.join(self._folder, _LATEST)
        small_files.write_text(self._run, path, tag, locale.getpreferredencoding(False))


def tag_of(tag: str, spare: Spare) -> str:
    """The tag under which DeepSpeed loads the spare's files."""
    return f"{tag}/{spare.name}"


def interrupted_spare(tag_folder: str) -> Spare | None:
    """The whole checkpoint, if a crash has left the tag's own files with gaps."""
    whole = [spare for spare in spares.found_in(tag_folder) if spare.is_marked_whole()]
    return whole[-1] if whole and not whole[-1].is_moved_in() else None


def _bytes_of_states(folder: str) -> int:
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        total += sum(entry.stat().st_size for entry in entries if entry.name.endswith(".pt"))
    return total
