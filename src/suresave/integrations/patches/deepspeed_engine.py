"""DeepSpeed's engine: its save, its load, and its optimizer step."""

import os
import re
import weakref
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any

from suresave import events, phrasing
from suresave.errors import CheckpointError
from suresave.integrations.patches import deepspeed_saving
from suresave.integrations.patches.deepspeed_elastic import layout_that_resumes
from suresave.policy.skipped_updates import SkipWatch
from suresave.protection import hooking, small_files, trainer_rehearsal
from suresave.protection.hooking import Call
from suresave.protection.keep.deleting import CHECKPOINT_FROM_BYTES
from suresave.protection.protected_run import Run
from suresave.storage import targets
from suresave.tensors import walking

_KNOWN_FROM, _KNOWN_BELOW = (0, 12), (1, 0)


@dataclass
class _Watched:
    skips: SkipWatch
    is_rehearsed: bool = False


def patch(module: ModuleType, run: Run) -> None:
    # The package names its version only at the end of its import, which may be under way.
    if not _KNOWN_FROM <= tuple(map(int, re.findall(r"\d+", module.version))) < _KNOWN_BELOW:
        raise hooking.UnknownVersion(f"{module.version} is not from 0.12 and before 1.0")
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

    def take_step(call: Call) -> Any:
        if call["self"] not in watched:
            watched[call["self"]] = _Watched(SkipWatch(run))
        return _step(run, call, watched[call["self"]])

    save.wrap(lambda call: _save(run, call, files))
    load.wrap(lambda call: _load(run, call))
    scripts.wrap(lambda call: _copy_scripts(run, call))
    step.wrap(take_step)


def _torch_checkpoint_engine() -> Any:
    name = "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine"
    return import_module(name).TorchCheckpointEngine


def _save(run: Run, call: Call, known_kind: type) -> Any:
    engine, folder = call["self"], _local(call["save_dir"])
    if folder is None:
        return call.proceed()
    stock = engine.checkpoint_engine
    with layout_that_resumes(run, engine.optimizer):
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
    save = deepspeed_saving.Save(run, engine, folder, lambda: _own_bytes(call))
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
    spare = deepspeed_saving.interrupted_spare(os.path.join(folder, str(tag)))
    if spare is None:
        return call.proceed()
    events.warning(
        "remark",
        f"A crash came while {spare.folder} was being replaced. Loading the new checkpoint, which "
        f"is whole, from {spare.path}.",
        once=f"spare {spare.path}",
    )
    return call.proceed(tag=deepspeed_saving.tag_of(str(tag), spare))


def _copy_scripts(run: Run, call: Call) -> None:
    """Rank 0 copies these in mid-save, where an error would leave the others waiting."""
    save, folder = call["self"].checkpoint_engine, call["save_path"]
    if not isinstance(save, deepspeed_saving.Save):
        call.proceed()
    elif not save.has_failed:
        try:
            small_files.patiently(
                run, os.path.join(folder, "zero_to_fp32.py"), folder, call.proceed
            )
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
        trainer_rehearsal.rehearse(run, lambda: _rehearsed_files(run, engine))
    return result


def _loss_scale(engine: Any) -> float | None:
    scale = getattr(engine.optimizer, "loss_scale", None) if engine.fp16_enabled() else None
    return None if scale is None else float(scale)


def _rehearsed_files(run: Run, engine: Any) -> trainer_rehearsal.Files:
    # Hugging Face's Trainer saves a PEFT model without them.
    without_frozen = bool(getattr(engine.module, "peft_config", None))
    with layout_that_resumes(run, engine.optimizer):
        return replace(_files(engine, without_frozen), caveat=_caveat(engine, without_frozen))


def _files(engine: Any, without_frozen: bool) -> trainer_rehearsal.Files:
    """What `save_checkpoint` gathers, without its collectives and its copies of frozen weights."""
    module, scheduler, frozen = engine.module, engine.lr_scheduler, _frozen(engine)
    model = {"lr_scheduler": scheduler and scheduler.state_dict(), "ds_config": engine.config}
    shard = {"optimizer_state_dict": engine.optimizer.state_dict() if engine.optimizer else None}
    if engine.zero_optimization_partition_weights():  # the weights are placeholders
        model["module"] = dict(module.named_buffers())
        model["frozen_param_fragments"] = None if without_frozen else frozen
        return trainer_rehearsal.Files([], [model, shard])
    left_out = frozen if without_frozen else {}
    model["module"] = {k: v for k, v in module.state_dict().items() if k not in left_out}
    if engine.save_zero_checkpoint:
        return trainer_rehearsal.Files([model], [shard])
    return trainer_rehearsal.Files([model, shard])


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
