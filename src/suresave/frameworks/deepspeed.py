"""DeepSpeed's engine: its save, its load, and its optimizer step.

`latest` moves only once every rank's files are on the disk. A new tag's files are written where
DeepSpeed puts them. Those of a tag that exists already go through a `PointerTransaction`.
"""

import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from suresave import events, phrasing
from suresave.distributed.lockstep import CollectiveLockstep
from suresave.errors import CheckpointError
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.frameworks import Adapter, Hook
from suresave.policy import rehearsal
from suresave.policy.skipped_updates import SkipWatch
from suresave.protection import hooking, small_files, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.storage import (
    failed_saves,
    folder_transaction,
    folders,
    room,
    targets,
    volumes,
)
from suresave.storage.folder_transaction import PointerTransaction
from suresave.storage.os import system
from suresave.tensors import walking

_LATEST = "latest"
_OFFLOADED = "offloaded_tensors"  # DeepSpeed copies these itself


@dataclass
class _Watched:
    skips: SkipWatch
    is_rehearsed: bool = False


def _patch(module: ModuleType, run: Run) -> list[Hook]:
    engine, files = module.DeepSpeedEngine, _torch_checkpoint_engine()
    save = hooking.find(engine, "save_checkpoint", "self", "save_dir", "tag", "save_latest")
    load = hooking.find(engine, "load_checkpoint", "self", "load_dir", "tag")
    scripts = hooking.find(engine, "_copy_recovery_script", "self", "save_path")
    step = hooking.find(engine, "_take_model_step", "self")
    hooking.find(engine, "use_node_local_storage", "self", exact=True)
    hooking.find(files, "save", "self", "state_dict", "path", exact=True)
    hooking.find(files, "create")
    hooking.find(files, "commit")
    watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()

    def take_step(run: Run, call: Call) -> Any:
        if call["self"] not in watched:
            watched[call["self"]] = _Watched(SkipWatch())
        return _step(run, call, watched[call["self"]])

    return [
        (save, partial(_save, files)),
        (load, _load),
        (scripts, _copy_scripts),
        (step, take_step),
    ]


def _torch_checkpoint_engine() -> Any:
    name = "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine"
    return import_module(name).TorchCheckpointEngine


def _save(known_kind: type, run: Run, call: Call) -> Any:
    engine, folder = call["self"], _local(call["save_dir"])
    if folder is None:
        return call.proceed()
    stock = engine.checkpoint_engine
    with _layout_that_resumes(engine.optimizer):
        if type(stock) is not known_kind:
            events.warning(
                "at-risk",
                f"DeepSpeed saves through {type(stock).__name__}, which writes its files and "
                "`latest` in its own way: they are not protected.",
                once="deepspeed engine",
            )
            return call.proceed()
        with run.saving_a_folder():
            return _save_and_publish(run, call, folder)


def _save_and_publish(run: Run, call: Call, folder: str) -> Any:
    engine = call["self"]
    save = _Save(run, engine, folder, lambda: _own_bytes(call))
    stock, engine.checkpoint_engine = engine.checkpoint_engine, save
    try:
        result = call.proceed(save_latest=False)
    except BaseException:
        save.abandon()
        raise
    finally:
        engine.checkpoint_engine = stock
    save.publish(as_latest=call["save_latest"])
    return result


def _load(run: Run, call: Call) -> Any:
    """`latest` leads to a whole checkpoint by itself. A tag that is asked for by name may not."""
    folder, tag = _local(call["load_dir"]), call["tag"]
    if folder is None or tag is None:
        return call.proceed()
    found = PointerTransaction.found_in(os.path.join(folder, str(tag)))
    newest = next((each for each in reversed(found) if each.is_whole()), None)
    if newest is None or newest.is_moved_in():
        return call.proceed()
    events.warning(
        "remark",
        f"A crash came while {newest.target} was being replaced. Loading the new checkpoint, which "
        f"is whole, from {newest.path}.",
        once=f"interrupted {newest.path}",
    )
    return call.proceed(tag=f"{tag}/{newest.name}")


def _copy_scripts(run: Run, call: Call) -> None:
    """Rank 0 copies these in mid-save, where an error would leave the others waiting."""
    save, folder = call["self"].checkpoint_engine, call["save_path"]
    if not isinstance(save, _Save):
        call.proceed()
    elif not save.has_failed:
        try:
            script = os.path.join(folder, "zero_to_fp32.py")
            with small_files.reporting(run), small_files.naming_the_cause(script):
                small_files.patiently(run, script, call.proceed)
        except CheckpointError:
            events.warning(
                "not-saved",
                "The save goes on, as a resume needs no script.",
                once="deepspeed scripts",
            )


def _step(run: Run, call: Call, watched: _Watched) -> Any:
    engine = call["self"]
    skipped_before = engine.skipped_steps
    result = call.proceed()
    was_skipped = engine.skipped_steps > skipped_before
    watched.skips.after_update([was_skipped], lambda: _loss_scale(engine), engine.global_steps)
    if not (was_skipped or watched.is_rehearsed):  # until an update, the optimizer has no state
        watched.is_rehearsed = True
        trainer_rehearsal.rehearse(run, lambda: _rehearsed_files(engine))
    return result


def _loss_scale(engine: Any) -> float | None:
    scale = getattr(engine.optimizer, "loss_scale", None) if engine.fp16_enabled() else None
    return None if scale is None else float(scale)


def _rehearsed_files(engine: Any) -> rehearsal.Files:
    # Hugging Face's Trainer saves a PEFT model without them.
    without_frozen = bool(getattr(engine.module, "peft_config", None))
    with _layout_that_resumes(engine.optimizer):
        return replace(_files(engine, without_frozen), caveat=_caveat(engine, without_frozen))


def _files(engine: Any, without_frozen: bool) -> rehearsal.Files:
    """What `save_checkpoint` gathers, without its collectives and its copies of frozen weights."""
    module, scheduler, frozen = engine.module, engine.lr_scheduler, _frozen(engine)
    model = {"lr_scheduler": scheduler and scheduler.state_dict(), "ds_config": engine.config}
    shard = {"optimizer_state_dict": engine.optimizer.state_dict() if engine.optimizer else None}
    if engine.zero_optimization_partition_weights():  # the weights are placeholders
        model["module"] = dict(module.named_buffers())
        model["frozen_param_fragments"] = None if without_frozen else frozen
        return rehearsal.Files([], [model, shard])
    left_out = frozen if without_frozen else {}
    model["module"] = {k: v for k, v in module.state_dict().items() if k not in left_out}
    if engine.save_zero_checkpoint:
        return rehearsal.Files([model], [shard])
    return rehearsal.Files([model, shard])


def _frozen(engine: Any) -> dict[str, Any]:
    """This rank's share of them."""
    return {
        name: getattr(parameter, "ds_tensor", parameter).detach()
        for name, parameter in engine.module.named_parameters()
        if not parameter.requires_grad
    }


def _caveat(engine: Any, without_frozen: bool) -> str:
    if engine.mp_world_size > 1 or engine.pipeline_parallelism or engine.has_moe_layers:
        return "That leaves out the weights which only other ranks have."
    shares = engine.seq_dp_world_size if engine.zero_optimization_partition_weights() else 1
    if (nbytes := walking.tensor_bytes(_frozen(engine)) * shares) < CHECKPOINT_FROM_BYTES:
        return ""
    frozen = f"{phrasing.size(nbytes)} of frozen weights"
    if without_frozen:
        return f"That leaves out {frozen}, as exclude_frozen_parameters does."
    return f"That includes {frozen}, which exclude_frozen_parameters leaves out."


def _own_bytes(call: Call) -> int:
    """About what this rank will write."""
    engine = call["self"]
    try:
        files = _files(engine, bool(call.get("exclude_frozen_parameters")))
    except Exception:  # the other ranks wait for an answer, and the old files' size will do
        return 0
    once = [files.once, call.get("client_state")] if engine.save_non_zero_checkpoint else []
    return walking.tensor_bytes([once, files.on_each_rank])


def _local(folder: Any) -> str | None:
    """None for a URL, and for what DeepSpeed will refuse."""
    path = os.fspath(folder) if targets.is_path(folder) else None
    return path if isinstance(path, str) and path and not targets.is_url(path) else None


class _Save:
    """Stands in for the engine's checkpoint engine, whose calls reach it on every rank."""

    def __init__(self, run: Run, engine: Any, folder: str, own_bytes: Callable[[], int]) -> None:
        self._run = run
        self._stock = engine.checkpoint_engine
        self._folder = folder
        self._own_bytes = own_bytes
        is_per_node = engine.use_node_local_storage()
        self._writes_latest = (engine.local_rank if is_per_node else engine.global_rank) == 0
        self._ranks = CollectiveLockstep(engine.device)
        self._tag = ""
        self._written: list[str] = []
        self._transaction: PointerTransaction | None = None
        self._staged: list[str] = []  # the names of this rank's files in it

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
        self._ranks.count_protected()
        if self._ranks.are_all_protected:
            self._transaction = self._agree_on_a_transaction()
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
        if self._transaction and os.path.normpath(folder) == os.path.normpath(self._tag_folder):
            path = os.path.join(self._transaction.path, name)
            self._staged.append(name)
        with self._ranks.deferring():
            self._stock.save(state_dict, path)
            self._written.append(path)

    def commit(self, info: Any) -> Any:
        """Comes after the last file."""
        with self._in_step():
            if not self._ranks.has_failed:
                self._flush()
                if self._transaction:
                    self._transaction.prepare(self._staged)
        return self._stock.commit(info)

    def abandon(self) -> None:
        """For a save that did not get as far as `publish`."""
        if self._transaction:
            self._transaction.abort()

    def publish(self, as_latest: bool) -> None:
        """Comes after DeepSpeed's last barrier."""
        moves_latest = self._writes_latest and (as_latest or self._latest_names_this_tag())

        def point_into(hidden: str) -> None:
            if hidden and (transaction := self._transaction):
                small_files.patiently(self._run, transaction.path, transaction.mark_whole)
            if moves_latest:
                tag = f"{self._tag}/{hidden}" if hidden else self._tag
                small_files.write_text(self._run, os.path.join(self._folder, _LATEST), tag)

        if self._transaction:
            self._transaction.commit(self._staged, point_into, self._in_step)
        else:
            with self._in_step():
                point_into("")
        if self._ranks.are_all_protected:
            with self._in_step():
                for left in PointerTransaction.found_in(self._tag_folder):
                    left.discard()
                failed_saves.note_commit(self._tag_folder)

    @property
    def has_failed(self) -> bool:
        return self._ranks.has_failed

    @property
    def _tag_folder(self) -> str:
        return os.path.join(self._folder, self._tag)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        with self._ranks.together(), small_files.naming_the_cause(self._tag_folder):
            yield

    def _agree_on_a_transaction(self) -> PointerTransaction | None:
        folder, ranks = self._tag_folder, self._ranks
        folder_transaction.recover(folder, is_pointed_to=PointerTransaction.is_whole)
        number = PointerTransaction.next_number(folder)
        old_bytes, number = ranks.highest(_bytes_of_states(folder), number)
        if not old_bytes and number == 1:
            return None
        if reason := self._why_in_place(old_bytes):
            self._run.warn_of_replacing(folder, reason)
            with ranks.together():
                if self._writes_latest:
                    self._run.make_rescue_copy(folder)
            return None
        transaction = PointerTransaction.numbered(folder, number)
        self.makedirs(transaction.path)
        return transaction

    def _why_in_place(self, old_bytes: int) -> str | None:
        """Why a second copy is impossible, where DeepSpeed's overwrite may well work."""
        folder, own_bytes = targets.real_path(self._tag_folder), self._own_bytes()
        (nbytes,) = self._ranks.total(own_bytes)
        needed = max(nbytes, old_bytes) + room.SMALL_FILES_BYTES
        with self._ranks.together():
            if self._writes_latest and volumes.shows_less_than(folder, needed):
                failed_saves.give_way(folder, needed)
        # If it does not fit in place either, the old one had better stay whole during the pause.
        is_hopeless = volumes.shows_less_than(folder, nbytes - old_bytes)
        cause = "disk-full" if volumes.shows_less_than(folder, needed) else None
        # The ranks' reservations add up while they are all held.
        own_bytes += room.SMALL_FILES_BYTES
        with room.trial(room.anywhere_in(folder), own_bytes, makes_room=False) as refusal:
            met = ((refusal.cause if refusal else cause) == each for each in room.WHY_IN_PLACE)
            is_hopeless_for_any, *met_by_any = self._ranks.highest(is_hopeless, *met)
        reasons = itertools.compress(room.WHY_IN_PLACE.values(), met_by_any)
        return None if is_hopeless_for_any else next(reasons, None)

    def _flush(self) -> None:
        """The legacy format, and NVMe offload's files, do not take the write path."""
        files = [*self._written, *folders.files_in(os.path.join(self._tag_folder, _OFFLOADED))]
        for path in files:
            folders.flush_file(path)
        for folder in {os.path.dirname(path) for path in files}:
            system.flush_folder(folder)

    def _latest_names_this_tag(self) -> bool:
        hidden = PointerTransaction.found_in(self._tag_folder)
        tags = [self._tag, *(f"{self._tag}/{each.name}" for each in hidden)]
        with suppress(OSError, ValueError), open(os.path.join(self._folder, _LATEST)) as file:
            return file.read().strip() in tags
        return False


def _bytes_of_states(folder: str) -> int:
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        total += sum(entry.stat().st_size for entry in entries if entry.name.endswith(".pt"))
    return total


@contextmanager
def _layout_that_resumes(zero: Any) -> Iterator[None]:
    """ZeRO's plain layout, where the elastic one cannot hold the optimizer's state.

    DeepSpeed tells the two apart when it loads, so the checkpoint resumes under the same config.
    `zero` is the engine's optimizer, whose `state_dict()` is taken inside.
    """
    is_elastic = getattr(zero, "elastic_checkpoint", False) is True
    if not (is_elastic and (misfit := _misfit(zero.optimizer))):
        yield
        return
    events.warning(
        "state",
        f"DeepSpeed's elastic_checkpoint layout cannot hold the state of "
        f"{type(zero.optimizer).__name__} ({misfit}), so the plain layout is saved.\n"
        "It resumes exactly under this config, with or without suresave, but only on the same "
        "number of ranks. For another number, load the weights alone (load_module_only=True), or "
        "convert it with DeepSpeed's ds_to_universal.py.",
        once="elastic layout",
    )
    zero.elastic_checkpoint = False
    try:
        yield
    finally:
        zero.elastic_checkpoint = True


def _misfit(optimizer: Any) -> str | None:
    """The layout cuts and joins each tensor as it does the weights, and has one step for all."""
    for group in optimizer.param_groups:
        for weights in group["params"]:
            for key, value in optimizer.state.get(weights, {}).items():
                if isinstance(value, torch.Tensor) and value.shape != weights.shape:
                    return f"its {key!r} is a tensor of the shape {list(value.shape)}"
    if "step" not in optimizer.param_groups[0]:
        return "its parameter groups have no 'step', without which DeepSpeed cannot load it"
    return None


ADAPTER = Adapter({"deepspeed.runtime.engine": _patch}, versions=((0, 12), (1, 0)))
