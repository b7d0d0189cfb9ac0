"""Finds the newest checkpoint that is whole and finite on every rank, and restores it."""

import copy
import functools
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from suresave import events, loading, phrasing
from suresave.checkpointer import conversion, mapped_files
from suresave.checkpointer.directory import Folder
from suresave.checkpointer.entries import Entry, placement_for
from suresave.checkpointer.rollback import Backup
from suresave.distributed.lockstep import Lockstep
from suresave.errors import SUMMARIES, BadFileError, Cause, CheckpointError, in_context
from suresave.formats import keypaths
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.labels import FRAME_FILE, OWN_KEY, Label, NewerRelease, resume_order
from suresave.repair.damage import OWN_FAULTS
from suresave.storage import fault_messages
from suresave.tensors import random_state, walking


def resume(
    entries: Sequence[Entry], folder: Folder, lockstep: Lockstep, *, interrupted: bool
) -> Label | None:
    """Call it on every rank. None if the folder holds no checkpoints."""

    def list_candidates(hosts: list[str]) -> tuple[list[Checkpoint], dict[str, int]]:
        folder.refresh()
        firsts = {host: hosts.index(host) for host, count in Counter(hosts).items() if count > 1}
        return resume_order(folder.checkpoints, interrupted=interrupted), firsts

    candidates, firsts = lockstep.all_decide("resume", socket.gethostname, list_candidates)
    # On a machine with several ranks, the first verifies the file for those that then map it too.
    first = firsts.get(socket.gethostname())
    failures: list[tuple[Checkpoint, CheckpointError]] = []
    for candidate in candidates:
        reading = _Reading(candidate, entries, lockstep, first)
        try:
            lockstep.all_decide("resume", reading.read, lambda _: None)
            if firsts and not candidate.is_sharded:
                lockstep.all_decide("resume", reading.follow, lambda _: None)
        except CheckpointError as error:
            reading.close()
            if error.cause not in OWN_FAULTS or isinstance(error, NewerRelease):
                raise
            failures.append((candidate, error))
            if error.cause != "non-finite":
                folder.passed_over.add(candidate.path)
            if lockstep.rank == 0:
                words = f"Passing over {candidate.path}: {error._brief}"
                events.warning("passed-over", words, path=candidate.path, cause=error.cause)
            continue
        backup = Backup(entries, lockstep, folder.path)
        backup.share()
        try:
            lockstep.all_decide(
                "resume", functools.partial(reading.restore, backup), lambda _: None
            )
        except CheckpointError as error:
            changed = phrasing.listing(backup.put_back())
            fate = f"{changed} may be partly restored." if changed else "Nothing was restored."
            error.args = (f"{error}\n{fate}",)
            raise
        finally:
            reading.close()
        if lockstep.rank == 0:
            _announce(candidate, candidates, reading.remarks)
        return candidate.label
    if failures:
        reasons = [f"{os.path.basename(c.path)}: {error._brief}" for c, error in failures[:5]]
        raise CheckpointError(
            failures[0][1].cause,
            f"Cannot resume from {folder.path}: it holds checkpoints, but none is usable.\n"
            + "\n".join(reasons)
            + "\n`suresave salvage` recovers what is left of a damaged file. To start from step "
            "0, choose another folder or move these away.",
        )
    return None


def _announce(taken: Checkpoint, candidates: Sequence[Checkpoint], remarks: Sequence[str]) -> None:
    assert taken.label is not None
    words = f"Resumed from {taken.path} at step {taken.label.step:,}."
    events.info("resumed", words, path=taken.path, step=taken.label.step)
    for remark in remarks:
        events.warning("remark", remark)
    if taken.interrupted:
        events.warning(
            "remark",
            f"It was saved when {taken.label.interrupted} ended the run, maybe in mid-step, so a "
            "batch may be skipped or repeated.",
        )
    for other in candidates:
        if other.interrupted and other.label and other.label.sequence > taken.label.sequence:
            events.warning(
                "remark",
                f"{other.path} is newer, but was saved when {other.label.interrupted} ended the "
                "run. resume(interrupted=True) takes it.",
            )


class _Reading:
    """One rank's attempt at one checkpoint. Only `restore` changes anything."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        entries: Sequence[Entry],
        lockstep: Lockstep,
        first: int | None,
    ) -> None:
        """`first` is the lowest rank on this machine, if there are several."""
        self._is_mapped = first is not None and not checkpoint.is_sharded
        self._follows = self._is_mapped and first != lockstep.rank
        self._checkpoint = checkpoint
        self._entries = entries
        self._lockstep = lockstep
        self._state: dict[str, Any] = {}
        self._shards: Any = None
        self.remarks: list[str] = []

    def read(self) -> None:
        path, label, problem = (
            self._checkpoint.path,
            self._checkpoint.label,
            self._checkpoint.problem,
        )
        if isinstance(problem, NewerRelease):
            raise in_context(copy.copy(problem), f"Cannot resume from {path}.")
        if isinstance(problem, CheckpointError):
            raise in_context(copy.copy(problem), f"Cannot load {path}: {SUMMARIES[problem.cause]}.")
        if problem is not None:
            raise fault_messages.read_error(problem, path)
        assert label is not None
        if label.non_finite:
            names = phrasing.listing(label.non_finite)
            raise CheckpointError(
                "non-finite", f"{names} had NaN or infinite values when it was saved."
            )
        if self._checkpoint.is_sharded:
            self._read_frame(path)
        elif self._follows:
            return
        elif self._is_mapped:
            self._state = mapped_files.load(path, verify=True)
        else:
            self._state = loading.load(path, "cpu")
        self._check_fit()

    def follow(self) -> None:
        """Once all ranks have been through `read`."""
        if self._follows:
            self._state = mapped_files.load(self._checkpoint.path, verify=False)
            self._check_fit()

    def close(self) -> None:
        self._state = {}

    def _read_frame(self, path: str) -> None:
        from suresave.distributed.dcp_reader import ShardReader

        if not os.path.exists(frame := os.path.join(path, FRAME_FILE)):
            raise BadFileError("incomplete-directory", f"It has no {FRAME_FILE}.")
        self._state = loading.load(frame, "cpu")
        self._shards = ShardReader(path, self._state[OWN_KEY]["metadata_crc"])
        self._shards.verify(self._lockstep.rank, self._lockstep.size)
        for keys, name in self._state[OWN_KEY]["tensors"]:
            shape, dtype = self._shards.shape_and_dtype(name)
            stand_in = torch.empty(shape, dtype=dtype, device="meta")
            walking.replace_at(self._state, keys, lambda _, new=stand_in: new)  # type: ignore[misc]

    def _check_fit(self) -> None:
        names = [entry.name for entry in self._entries]
        misfits = [
            f"the checkpoint has no entry {name!r}" for name in names if name not in self._state
        ]
        state = self._state | self._mine()["entries"]
        kinds = self._state[OWN_KEY].get("optimizers", {})
        for entry in self._entries:
            if entry.name in state:
                misfits += entry.misfits(state[entry.name], kinds.get(entry.name))
        if misfits:
            raise self._mismatch("\n".join(misfits) + "\nNothing was restored.")
        if unused := [name for name in self._state if name not in (*names, OWN_KEY)]:
            self.remarks.append(
                f"It also holds {phrasing.listing(unused)}, which the state does not name."
            )

    def _mine(self) -> dict[str, Any]:
        """What this rank had of its own. With another number of ranks, that means nothing."""
        ranks = self._state[OWN_KEY]["ranks"]
        mine = ranks[self._lockstep.rank] if len(ranks) == self._lockstep.size else {}
        return {"entries": {}, "patches": {}, "notes": {}, **mine}

    def restore(self, backup: Backup) -> None:
        mine, own, lockstep = self._mine(), self._state.pop(OWN_KEY), self._lockstep
        ranks = own["ranks"]
        has_same_ranks = len(ranks) == lockstep.size
        notes = {**own["notes"], **mine["notes"]}
        placement = placement_for(self._entries)
        # Loaders come last: starting one forks workers, which should see the restored state.
        for entry in sorted(self._entries, key=lambda entry: entry.is_data):
            if entry.is_data and not has_same_ranks:
                continue
            backup.take(entry)
            live = functools.cache(entry.capture)
            try:
                saved = self._state.pop(entry.name)
                if entry.name in mine["entries"]:
                    saved = mine["entries"][entry.name]
                elif self._shards is not None:
                    saved = self._with_tensors(entry, saved, own["tensors"], live)
                for path, part in mine["patches"].get(entry.name, ()):
                    saved = walking.replace_at(saved, path, lambda _, new=part: new)  # type: ignore[misc]
                noted = notes.get(entry.name, ())
                with ExitStack() as stack:
                    if self._is_mapped:
                        paths = [note[0] for note in noted]
                        lent = mapped_files.for_restoring(entry, saved, converted=paths)
                        saved = stack.enter_context(lent)
                    saved = conversion.rebuild(saved, noted, live)
                    self.remarks += entry.remarks(saved)
                    entry.restore(saved, placement)
            except CheckpointError:
                raise
            except Exception as error:
                if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
                    cause: Cause = (
                        "host-memory" if isinstance(error, MemoryError) else "device-memory"
                    )
                    raise CheckpointError(cause, f"Cannot restore {entry.name}: {error}") from error
                why = f"{entry.name}.load_state_dict() raised {type(error).__name__}: {error}"
                raise self._mismatch(why) from error
        left_out = [
            keypaths.spell([name, *path])
            for name, found in notes.items()
            for path, kind, *_ in found
            if kind == "dropped"
        ]
        if left_out:
            self.remarks.append(
                f"{phrasing.listing(left_out)} could not be saved, and keeps its present value."
            )
        if lockstep.rank < len(ranks):
            theirs = ranks[lockstep.rank]
            random_notes = {**own["notes"], **theirs["notes"]}.get(OWN_KEY, ())
            generators = copy.deepcopy(theirs["random"])  # torch may keep one until CUDA starts
            random_state.restore(conversion.rebuild(generators, random_notes, dict))
        if not has_same_ranks:
            self.remarks.append(
                f"It holds the data positions of {phrasing.count(len(ranks), 'rank')}, and there "
                f"are {lockstep.size} now. All else is restored, but the data starts afresh."
            )
            differing = {
                name for each in ranks for name in (*each["entries"], *each.get("patches", ()))
            }
            if names := [e.name for e in self._entries if e.name in differing and not e.is_data]:
                self.remarks.append(
                    f"The ranks differed in {phrasing.listing(names)}. All get rank 0's now."
                )

    def _with_tensors(self, entry: Entry, saved: Any, tensors: Any, live: Callable[[], Any]) -> Any:
        targets = {}
        for (name, *keys), item in tensors:
            if name == entry.name:
                shape, dtype = self._shards.shape_and_dtype(item)
                target = entry.shard_target(tuple(keys), shape, dtype, live())
                if target is None:
                    target = torch.empty(shape, dtype=dtype, device="cpu")
                targets[item] = target
                saved = walking.replace_at(saved, tuple(keys), lambda _, new=target: new)  # type: ignore[misc]
        self._shards.read_into(targets)
        return saved

    def _mismatch(self, why: str) -> CheckpointError:
        path = self._checkpoint.path
        return CheckpointError(
            "key-mismatch", f"Cannot resume from {path}: {SUMMARIES['key-mismatch']}.\n{why}"
        )
