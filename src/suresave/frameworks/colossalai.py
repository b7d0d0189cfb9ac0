"""ColossalAI. Each of its files takes the write path by way of torch or safetensors.

What is left is to keep a folder of shards whole, to keep freed parameters out of it, and to follow
the updates of what its `Booster` has boosted.
"""

import glob
import json
import os
import weakref
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from suresave import events
from suresave.formats import keypaths
from suresave.frameworks import Adapter, Hook
from suresave.policy import rehearsal
from suresave.policy.skipped_updates import SkipWatch
from suresave.protection import hooking, small_files, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.storage import (
    failed_saves,
    folder_transaction,
    room,
    targets,
)
from suresave.storage.folder_transaction import PointerTransaction
from suresave.tensors import planning, walking
from suresave.tensors.storages import BadTensor, Collector
from suresave.tensors.tracing import Unsaveable

_INDEX_GLOB = "*.index.*json"
# In these, rank 0 writes every file. Pipeline stages and experts each write their own.
_WITH_ONE_WRITER = (
    "GeneralCheckpointIO",
    "TorchDDPCheckpointIO",
    "LowLevelZeroCheckpointIO",
    "GeminiCheckpointIO",
    "TorchFSDPCheckpointIO",
    "HybridParallelCheckpointIO",
)
# Under the others, only a collective yields the state, and a rehearsal must make none.
_REHEARSED_PLUGINS = ("NoneType", "TorchDDPPlugin", "TorchFSDPPlugin")


def _patch_saves(module: ModuleType, run: Run) -> list[Hook]:
    utils = import_module(f"{module.__name__}.utils")
    saves = [
        hooking.find(module.CheckpointIO, name, "self", "checkpoint", "shard")
        for name in ("save_model", "save_optimizer")
    ]
    index = hooking.find(
        module.CheckpointIndexFile, "write_index_file", "self", "save_index_file", exact=True
    )
    file = hooking.find(utils, "save_state_dict", "state_dict", "checkpoint_file_path")
    return [
        *((save, _save) for save in saves),
        (index, _write_index_file),
        (file, partial(_unless_freed, "checkpoint_file_path")),
    ]


def _patch_async(module: ModuleType, run: Run) -> list[Hook]:
    """Its background writer reads through raw pointers."""
    saves = [hooking.find(module, name, "path", "state_dict") for name in ("save", "move_and_save")]
    return [(save, partial(_unless_freed, "path")) for save in saves]


def _unless_freed(parameter: str, run: Run, call: Call) -> Any:
    """ColossalAI first copies each tensor to the host, which a freed one does not survive."""
    if problem := _first_freed(call["state_dict"]):
        # Raised outside any handler of ours, it shows the error that the trainer is saving for.
        shown = PointerTransaction.final_name(str(call[parameter]))
        run.failed(error := planning.unsaveable_error(problem, shown))
        raise error
    return call.proceed()


def _first_freed(state: object) -> Unsaveable | None:
    for keys, tensor in walking.tensors_in(state):
        try:
            Collector().reducer_override(tensor)
        except BadTensor as bad:
            return Unsaveable(bad.cause, keypaths.spell(keys), bad.problem, bad.advice)
    return None


def _save(run: Run, call: Call) -> Any:
    if call.get("use_async"):
        events.warning(
            "at-risk",
            "With use_async, ColossalAI writes its files in its own way: they are not protected.",
            once="colossalai async",
        )
        return call.proceed()
    folder = os.fspath(call["checkpoint"]) if targets.is_path(call["checkpoint"]) else ""
    is_local = folder and not targets.is_url(folder) and not os.path.isfile(folder)
    if not (call["shard"] and is_local):
        return call.proceed()
    with run.saving_a_folder() as files:
        files.watch(folder, is_counted=_is_rank_0())
        return _save_shards(run, call, folder) if _is_rank_0() else call.proceed()


def _save_shards(run: Run, call: Call, folder: str) -> Any:
    small_files.make_folder(run, folder)
    folder_transaction.recover(folder, is_pointed_to=_is_pointed_to)
    if not (old := _indexes(folder)):
        return call.proceed()  # nothing leads to these shards until their index, which comes last
    if reason := _why_in_place(call["self"], folder, old):
        run.warn_of_replacing(folder, reason)
        run.make_rescue_copy(
            folder, {*old, *(name for index in old.values() for name in _files_in(index))}
        )
        return call.proceed()
    transaction = PointerTransaction.numbered(folder, PointerTransaction.next_number(folder))
    try:
        small_files.make_folder(run, transaction.path)
        result = call.proceed(checkpoint=transaction.path)
        with small_files.naming_the_cause(transaction.target):
            _commit(run, transaction, old)
    except BaseException:
        if not _is_pointed_to(transaction):
            transaction.abort()
        raise
    for left in PointerTransaction.found_in(folder):
        if not _is_pointed_to(left):
            left.discard()
    failed_saves.note_commit(folder)
    return result


def _why_in_place(checkpoint_io: Any, folder: str, old: dict[str, Any]) -> str | None:
    kind = type(checkpoint_io)
    is_known = kind.__module__.startswith("colossalai.") and kind.__name__ in _WITH_ONE_WRITER
    if not is_known or getattr(checkpoint_io, "pp_size", 1) > 1:
        return f"{kind.__name__} may write them from several ranks"
    nbytes = 0
    for name in {name for index in old.values() for name in _files_in(index)}:
        with suppress(OSError):
            nbytes += os.path.getsize(os.path.join(folder, name))
    refusal = room.refusal_of(room.anywhere_in(folder), nbytes + nbytes // 100)
    return None if refusal is None else room.WHY_IN_PLACE.get(refusal.cause)


def _commit(run: Run, transaction: PointerTransaction, old: dict[str, Any]) -> None:
    folder, indexes = transaction.target, _indexes(transaction.path)
    names = [name for name in transaction.files() if name not in indexes]

    def point_into(hidden: str) -> None:
        for name, index in indexes.items():
            leading = _leading_into(hidden, index) if hidden else index
            _write_index(run, os.path.join(folder, name), leading)

    transaction.prepare(names)
    transaction.commit(names, point_into)
    # ColossalAI too deletes the shards that a smaller set leaves over.
    earlier = {os.path.basename(f) for name in indexes if name in old for f in _files_in(old[name])}
    folder_transaction.remove_files(folder, earlier.difference(names))


def _leading_into(hidden: str, index: dict[str, Any]) -> dict[str, Any]:
    metadata = dict(index["metadata"])
    if "param_groups" in metadata:
        metadata["param_groups"] = f"{hidden}/{metadata['param_groups']}"
    files = {key: f"{hidden}/{file}" for key, file in index["weight_map"].items()}
    return {"metadata": metadata, "weight_map": files}


def _is_pointed_to(transaction: PointerTransaction) -> bool:
    files = (f for index in _indexes(transaction.target).values() for f in _files_in(index))
    return transaction.name in map(os.path.dirname, files)


def _indexes(folder: str) -> dict[str, Any]:
    """By name. One that a stock save has left cut short leads nowhere."""
    indexes = {}
    for name in glob.glob(_INDEX_GLOB, root_dir=folder):
        with suppress(ValueError), open(os.path.join(folder, name), encoding="utf-8") as file:
            if isinstance(index := json.load(file), dict) and "weight_map" in index:
                indexes[name] = index
    return indexes


def _files_in(index: dict[str, Any]) -> set[str]:
    groups = index.get("metadata", {}).get("param_groups")
    return set(filter(None, [*index["weight_map"].values(), groups]))


def _write_index_file(run: Run, call: Call) -> None:
    index = call["self"]
    path = os.path.join(index.root_path, call["save_index_file"])
    _write_index(run, path, {"metadata": index.metadata, "weight_map": index.weight_map})


def _write_index(run: Run, path: str, index: dict[str, Any]) -> None:
    small_files.write_text(run, path, json.dumps(index, indent=2) + "\n", "utf-8")


def _is_rank_0() -> bool:
    distributed: Any = torch.distributed
    return not distributed.is_initialized() or distributed.get_rank() == 0


def _patch_booster(module: ModuleType, run: Run) -> list[Hook]:
    # Its ZeRO, Gemini and hybrid plugins scale the loss with this, and not with a GradScaler.
    scaler = import_module("colossalai.amp.naive_amp.mixed_precision_mixin").FP16MixedPrecisionMixin
    should_skip = hooking.find(scaler, "should_skip_step", "self")
    boost = hooking.find(module.Booster, "boost", "self")
    watches: weakref.WeakKeyDictionary[Any, SkipWatch] = weakref.WeakKeyDictionary()

    def watch_skips(run: Run, call: Call) -> Any:
        is_skipped = call.proceed()
        watch = watches.setdefault(call["self"], SkipWatch())
        watch.after_update([is_skipped], lambda: call["self"].loss_scale)
        return is_skipped

    return [(should_skip, watch_skips), (boost, _boost)]


def _boost(run: Run, call: Call) -> Any:
    boosted = call.proceed()
    model, wrapper, *_, scheduler = boosted
    optimizer = getattr(wrapper, "optim", wrapper)
    if not isinstance(optimizer, torch.optim.Optimizer):
        return boosted
    plugin = type(call["self"].plugin).__name__
    if plugin not in _REHEARSED_PLUGINS:
        events.info(
            "rehearsed",
            f"The save is not rehearsed, as {plugin} gathers it from all ranks.",
            once="no rehearsal",
        )
        return boosted
    pending = [(model, scheduler)]

    def after_step(stepped: torch.optim.Optimizer, *_: object) -> None:
        if pending:  # a hook cannot remove itself while torch goes through them
            hooking.untraced(_rehearse)(run, stepped, *pending.pop())

    optimizer.register_step_post_hook(after_step)
    return boosted


def _rehearse(run: Run, optimizer: Any, model: Any, scheduler: Any) -> None:
    def collect() -> rehearsal.Files:
        unwrapped = model.unwrap() if hasattr(model, "unwrap") else model
        return rehearsal.files_of([unwrapped], [optimizer], scheduler and scheduler.state_dict())

    trainer_rehearsal.rehearse(run, collect)


ADAPTER = Adapter(
    {
        "colossalai.checkpoint_io": _patch_saves,
        "colossalai.utils.safetensors": _patch_async,
        "colossalai.booster.booster": _patch_booster,
    },
    versions=((0, 4), (1, 0)),
)
