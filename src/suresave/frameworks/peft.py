"""PEFT's `save_pretrained`: all its adapters are one save, and its model card is updated."""

from types import ModuleType
from typing import Any

from suresave.frameworks import Adapter, Hook
from suresave.protection import hooking, pretrained_saves
from suresave.protection.hooking import Call
from suresave.protection.pretrained_saves import Contents
from suresave.protection.protected_run import Run


def _patch(module: ModuleType, run: Run) -> list[Hook]:
    save = hooking.find(module.PeftModel, "save_pretrained", "save_directory", "is_main_process")
    return [(save, _save)]


def _patch_configuration(module: ModuleType, run: Run) -> list[Hook]:
    pretrained_saves.finish_commits_before(module.PeftConfigMixin, "from_pretrained")
    return []


def _save(run: Run, call: Call) -> Any:
    model = call["self"]
    contents = Contents(
        [model],
        subfolders=[name for name in model.peft_config if name != "default"],
        is_adapter=True,
        writes=bool(call["is_main_process"]),
        updated=["README.md"],
    )
    return pretrained_saves.save(run, call, contents)


ADAPTER = Adapter(
    {"peft.config": _patch_configuration, "peft.peft_model": _patch}, versions=((0, 7), (2, 0))
)
