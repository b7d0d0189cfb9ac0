"""ColossalAI's saves. Each file takes the write path by way of torch or safetensors.

What is left is to keep a folder of shards whole, and freed parameters out of it.
"""

import glob
import json
import os
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from suresave import events
from suresave.errors import CheckpointError
from suresave.formats import keypaths
from suresave.protection import hooking, small_files, spares
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.protection.spares import Spare
from suresave.storage import failed_saves, faults, folders, targets, temporary_files, writer
from suresave.storage.os import system
from suresave.tensors import planning, walking
from suresave.tensors.storages import BadTensor, Collector
from suresave.tensors.tracing import Unsaveable

KNOWN_FROM, KNOWN_BELOW = (0, 4), (1, 0)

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


def patch(module: ModuleType, run: Run) -> None:
    hooking.require_version(module, KNOWN_FROM, below=KNOWN_BELOW)
    utils = import_module(f"{module.__name__}.utils")
    saves = [
        hooking.find(module.CheckpointIO, name, "self", "checkpoint", "shard")
        for name in ("save_model", "save_optimizer")
    ]
    index = hooking.find(
        module.CheckpointIndexFile, "write_index_file", "self", "save_index_file", exact=True
    )
    file = hooking.find(utils, "save_state_dict", "state_dict", "checkpoint_file_path")

    for save in saves:
        save.wrap(lambda call: _save(run, call))
    index.wrap(lambda call: _write_index_file(run, call))
    file.wrap(lambda call: _unless_freed(run, call, call["checkpoint_file_path"]))


def patch_async(module: ModuleType, run: Run) -> None:
    """Its background writer reads through raw pointers."""
    hooking.require_version(module, KNOWN_FROM, below=KNOWN_BELOW)
    saves = [hooking.find(module, name, "path", "state_dict") for name in ("save", "move_and_save")]
    for save in saves:
        save.wrap(lambda call: _unless_freed(run, call, call["path"]))


def _unless_freed(run: Run, call: Call, path: Any) -> Any:
    """ColossalAI first copies each tensor to the host, which a freed one does not survive."""
    if problem := _first_freed(call["state_dict"]):
        # Raised outside any handler of ours, it shows the error that the trainer is saving for.
        run.failed(error := planning.unsaveable_error(problem, spares.final_path(str(path))))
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
    for left in _idle_spares(folder):
        left.keep_as_failed(was_killed=True)
    if not (old := _indexes(folder)):
        return call.proceed()  # nothing leads to these shards until their index, which comes last
    if reason := _why_no_spare(call["self"], folder, old):
        run.warn_of_replacing(folder, reason)
        run.bridge(folder, {*old, *(name for index in old.values() for name in _files_in(index))})
        return call.proceed()
    spare = Spare(folder, spares.next_number(folder))
    try:
        small_files.make_folder(run, spare.path)
        result = call.proceed(checkpoint=spare.path)
        with small_files.naming_the_cause(folder, folder):
            _publish(run, spare, old)
    except BaseException:
        if spare in _idle_spares(folder):
            spare.keep_as_failed()
        raise
    for left in _idle_spares(folder):
        left.discard()
    failed_saves.note_commit(folder)
    return result


def _why_no_spare(checkpoint_io: Any, folder: str, old: dict[str, Any]) -> str | None:
    kind = type(checkpoint_io)
    is_known = kind.__module__.startswith("colossalai.") and kind.__name__ in _WITH_ONE_WRITER
    if not is_known or getattr(checkpoint_io, "pp_size", 1) > 1:
        return f"{kind.__name__} may write them from several ranks"
    nbytes = 0
    for name in {name for index in old.values() for name in _files_in(index)}:
        with suppress(OSError):
            nbytes += os.path.getsize(os.path.join(folder, name))
    try:
        probe = temporary_files.new_path(targets.real_path(folder))
        writer.rehearse(nbytes + nbytes // 100, targets.PathTarget(folder, probe))
    except CheckpointError as error:
        if error.cause in faults.NO_ROOM and failed_saves.give_way(folder, nbytes):
            return _why_no_spare(checkpoint_io, folder, old)
        return spares.WHY_IN_PLACE.get(error.cause)
    return None


def _publish(run: Run, spare: Spare, old: dict[str, Any]) -> None:
    indexes = _indexes(spare.path)
    names = [name for name in spare.files() if name not in indexes]
    for name in names:  # a model's config has not come down the write path
        folders.flush_file(os.path.join(spare.path, name))
    system.flush_folder(spare.path)
    spare.inherit_modes(names)
    for name, index in indexes.items():
        _write_index(run, os.path.join(spare.folder, name), _leading_into(spare, index))
    spare.remove_old(names)
    spare.move_in(names)
    for name, index in indexes.items():
        _write_index(run, os.path.join(spare.folder, name), index)
        if name in old:  # ColossalAI too deletes the shards that a smaller set leaves over
            spare.remove_old(set(map(os.path.basename, _files_in(old[name]))).difference(names))


def _leading_into(spare: Spare, index: dict[str, Any]) -> dict[str, Any]:
    metadata = dict(index["metadata"])
    if "param_groups" in metadata:
        metadata["param_groups"] = f"{spare.name}/{metadata['param_groups']}"
    files = {key: f"{spare.name}/{file}" for key, file in index["weight_map"].items()}
    return {"metadata": metadata, "weight_map": files}


def _idle_spares(folder: str) -> list[Spare]:
    """Those into which no index leads."""
    needed = {os.path.dirname(f) for index in _indexes(folder).values() for f in _files_in(index)}
    return [spare for spare in spares.found_in(folder) if spare.name not in needed]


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
