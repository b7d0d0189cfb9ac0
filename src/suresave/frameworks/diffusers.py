"""diffusers' models and pipelines. A pipeline is one save, with all its components.

Its LoRA savers write one file, which the hooks on safetensors and torch protect.
"""

from types import ModuleType
from typing import Any

import torch

from suresave.frameworks import Adapter, Hook
from suresave.protection import hooking, pretrained_saves
from suresave.protection.hooking import Call
from suresave.protection.pretrained_saves import Contents
from suresave.protection.protected_run import Run


def _patch_models(module: ModuleType, run: Run) -> list[Hook]:
    save = hooking.find(module.ModelMixin, "save_pretrained", "self", "save_directory")
    card = hooking.find(module, "load_or_create_model_card")
    return [(save, _save_model), (card, pretrained_saves.before_the_hub)]


def _patch_pipelines(module: ModuleType, run: Run) -> list[Hook]:
    save = hooking.find(module.DiffusionPipeline, "save_pretrained", "self", "save_directory")
    return [(save, _save_pipeline)]


def _patch_configuration(module: ModuleType, run: Run) -> list[Hook]:
    pretrained_saves.finish_commits_before(module.ConfigMixin, "load_config")
    return []


def _save_model(run: Run, call: Call) -> Any:
    return pretrained_saves.save(run, call, Contents([call["self"]]))


def _save_pipeline(run: Run, call: Call) -> Any:
    pipeline = call["self"]
    parts = {name: getattr(pipeline, name, None) for name in pipeline.config if name[:1] != "_"}
    models = [part for part in parts.values() if isinstance(part, torch.nn.Module)]
    has_adapters = any(getattr(model, "_hf_peft_config_loaded", False) for model in models)
    return pretrained_saves.save(run, call, Contents(models, list(parts), has_adapters))


ADAPTER = Adapter(
    {
        "diffusers.configuration_utils": _patch_configuration,
        "diffusers.models.modeling_utils": _patch_models,
        "diffusers.pipelines.pipeline_utils": _patch_pipelines,
    },
    versions=((0, 27), (2, 0)),
)
