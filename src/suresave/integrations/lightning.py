"""`SureSaveIO`, for those who would rather pass Lightning a plugin than use `suresave run`."""

import os
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import wrapt

from suresave import saving, signals
from suresave.frameworks import lightning
from suresave.frameworks.lightning import outputs
from suresave.protection.settings import DEFAULT_WAIT_SECONDS
from suresave.storage import targets

__all__ = ["SureSaveIO"]

_PLUGIN_MODULES = ("lightning.fabric.plugins", "lightning_fabric.plugins")


def _stock_plugin() -> Any:
    """That of the package which the script has imported, or else of the one that is installed."""
    imported = [name for name in _PLUGIN_MODULES if name in sys.modules]
    installed = [name for name in _PLUGIN_MODULES if find_spec(name.partition(".")[0])]
    if not (imported or installed):
        raise ModuleNotFoundError(
            "SureSaveIO is a plugin for Lightning: install lightning or pytorch-lightning.",
            name="lightning",
        )
    return import_module((imported or installed)[0]).TorchCheckpointIO


_TorchCheckpointIO = _stock_plugin()


class SureSaveIO(_TorchCheckpointIO):  # type: ignore[misc, valid-type]
    """Saves as `suresave.save` does: `Trainer(plugins=[SureSaveIO()])`, or the same for Fabric.

    Loading, deleting and remote URLs stay Lightning's own.

    Args:
        unpicklable: "raise" fails a save that holds a value which cannot be pickled.
        wait_for_space: How many seconds to wait for room, in each spell of a full disk.
        rescue_dir: A folder on another disk, which gets a copy if the target cannot be written.
    """

    def __init__(
        self,
        *,
        unpicklable: Literal["raise", "drop"] = "drop",
        wait_for_space: float = DEFAULT_WAIT_SECONDS,
        rescue_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        # Wrong arguments show now, and not at the first save.
        saving.plan(None, unpicklable=unpicklable)
        saving.make_policy(wait_for_space, rescue_dir)
        self._unpicklable = unpicklable
        self._wait_for_space = wait_for_space
        self._rescue_dir = rescue_dir

    @signals.transparent
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Blocks until the file is on the disk. Lightning calls it on rank 0."""
        local = outputs.local_path(path)
        if local is None or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        os.makedirs(lightning.folder_of(local), exist_ok=True)
        target = lightning.target(local)
        resolved = targets.resolve_path(target) if isinstance(target, str) else target
        policy = saving.make_policy(self._wait_for_space, self._rescue_dir)
        saved = saving.run_save(checkpoint, resolved, saving.Options(policy, self._unpicklable))
        for message in saved.report.warnings:
            warnings.warn(f"In the checkpoint: {message}", stacklevel=1)


# Each package takes only instances of its own base class, and a script may have both.
for _name in _PLUGIN_MODULES:
    wrapt.register_post_import_hook(lambda module: module.CheckpointIO.register(SureSaveIO), _name)
