"""One thin file for each library whose saves are redirected, applied when it is imported."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

from suresave import events
from suresave.protection import hooking
from suresave.protection.protected_run import Run

# The module to wait for, and the file here whose `patch(module, run)` it is then passed to.
# "file:function" names another function than `patch`.
_PATCHES = {
    "torch": "torch_save",
    "torch.distributed.distributed_c10d": "process_group",
    "torch.amp.grad_scaler": "grad_scaler",
    "torch.cuda.amp.grad_scaler": "grad_scaler",
    "torch.distributed.fsdp.sharded_grad_scaler": "grad_scaler",
    "safetensors.torch": "safetensors_save",
    "lightning.fabric": "lightning_fabric",
    "lightning_fabric": "lightning_fabric",
    "lightning.pytorch": "lightning_trainer",
    "pytorch_lightning": "lightning_trainer",
    "mmengine.runner.checkpoint": "mmengine_runner",
    "mmengine.hooks.checkpoint_hook": "mmengine_runner:patch_hook",
    "mmcv.runner": "mmcv_runner",
    "transformers.trainer": "hf_trainer",
    "transformers.trainer_utils": "hf_folders",
    "accelerate.accelerator": "accelerate_state",
    "deepspeed.runtime.engine": "deepspeed_engine",
    "colossalai.checkpoint_io": "colossalai_saving",
    "colossalai.utils.safetensors": "colossalai_saving:patch_async",
    "colossalai.booster.booster": "colossalai_booster",
}
_PARTS_OF = {"lightning_fabric": "pytorch_lightning"}  # two packages, one release, one line


def install_all(run: Run) -> None:
    for watched, entry in _PATCHES.items():
        apply = partial(_apply, run, entry)
        spec = getattr(sys.modules.get(watched), "__spec__", None)
        if watched != "torch" and getattr(spec, "_initializing", False):
            _after_its_import(spec, apply)
        else:
            wrapt.register_post_import_hook(apply, watched)


def warn_of_unknown_version(run: Run, module: ModuleType, error: Exception) -> None:
    package = module.__name__.partition(".")[0]
    named = f"{package} {hooking.version_of(module)}".strip()
    why = str(error) if isinstance(error, hooking.UnknownVersion) else repr(error)
    events.warning(
        "unknown-version",
        f"This version of {named} is not known ({why}), so it saves in its own way.",
        once=f"unpatched {_PARTS_OF.get(package, package)}",
    )


def _apply(run: Run, entry: str, module: ModuleType) -> None:
    file, _, function = entry.partition(":")
    try:
        getattr(import_module(f"{__name__}.{file}"), function or "patch")(module, run)
    except Exception as error:  # the user's import must go through
        warn_of_unknown_version(run, module, error)


def _after_its_import(spec: Any, apply: Callable[[ModuleType], None]) -> None:
    """For the library whose import is bringing in torch, and with it suresave.

    wrapt would take the half-made module for a whole one. The import system's only sign of the
    end is a flag on the spec.
    """
    plain: Any = type(spec)

    def set_and_notice(self: Any, name: str, value: object) -> None:
        plain.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            plain.__setattr__(self, "__class__", plain)
            wrapt.register_post_import_hook(apply, self.name)  # at once, unless the import failed

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_and_notice})
