"""PyTorch checkpoint saves that succeed, or fail early with nothing lost and the cause named.

The names in `__all__` are the public interface. Everything else in the package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from suresave.errors import CheckpointError
from suresave.version import __version__

if TYPE_CHECKING:
    from suresave.checkpointer.checkpointer import Checkpointer
    from suresave.distributed.guard import guard
    from suresave.integrations.installation import install
    from suresave.loading import load
    from suresave.policy.retention import Best, Every, Last
    from suresave.saving import PendingSave, SaveReport, plan, save, save_async
    from suresave.tensors.planning import Plan

__all__ = [
    "Best",
    "CheckpointError",
    "Checkpointer",
    "Every",
    "Last",
    "PendingSave",
    "Plan",
    "SaveReport",
    "__version__",
    "guard",
    "install",
    "load",
    "plan",
    "save",
    "save_async",
]

# Imported on first use, so that the commands start quickly and work without torch.
_HOMES = {
    "Best": "suresave.policy.retention",
    "Checkpointer": "suresave.checkpointer.checkpointer",
    "Every": "suresave.policy.retention",
    "Last": "suresave.policy.retention",
    "PendingSave": "suresave.saving",
    "Plan": "suresave.tensors.planning",
    "SaveReport": "suresave.saving",
    "guard": "suresave.distributed.guard",
    "install": "suresave.integrations.installation",
    "load": "suresave.loading",
    "plan": "suresave.saving",
    "save": "suresave.saving",
    "save_async": "suresave.saving",
}


def _import_public_name(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'suresave' has no attribute {name!r}")
    try:
        value = getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"suresave.{name} needs torch 2.0 or later, and this Python has none.", name="torch"
        ) from None
    globals()[name] = value
    return value


if not TYPE_CHECKING:  # a visible __getattr__ would hide misspelt names from type checkers
    __getattr__ = _import_public_name


def __dir__() -> list[str]:
    return sorted(__all__)
