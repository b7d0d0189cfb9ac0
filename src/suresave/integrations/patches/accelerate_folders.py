"""The folders that Accelerate names by itself: `checkpoints/checkpoint_N`."""

import os
import re
import zipfile

from suresave.storage import folders

_NAME = re.compile(r"checkpoint_(\d+)")
_RANDOM_STATE = re.compile(r"random_states_\d+\.pkl")
_CUSTOM_STATE = re.compile(r"custom_checkpoint_\d+\.pkl")
_PARTS = (
    "model", "pytorch_model", "optimizer", "scheduler", "scaler", "sampler", "dl_state_dict",
    "random_states", "custom_checkpoint",
)  # fmt: skip


def numbered_in(folder: str) -> list[str]:
    """The lowest number comes first."""
    matches = filter(None, map(_NAME.fullmatch, folders.names_in(folder)))
    return [os.path.join(folder, m[0]) for m in sorted(matches, key=lambda m: int(m[1]))]


def number_of(checkpoint: str) -> int:
    return int(checkpoint.rpartition("_")[2])


def is_complete(checkpoint: str, custom_count: int) -> bool:
    """Each rank writes its random state after the large files, and then rank 0 the custom ones."""
    names = folders.names_in(checkpoint)
    random, custom = ([*filter(kind.fullmatch, names)] for kind in (_RANDOM_STATE, _CUSTOM_STATE))
    if not random or ("random_states_0.pkl" in random and len(custom) < custom_count):
        return False
    return all(zipfile.is_zipfile(os.path.join(checkpoint, name)) for name in (*random, *custom))


def saved_in(folder: str) -> list[str]:
    """The names of the state in a folder that may hold much else."""
    return [name for name in folders.names_in(folder) if name.startswith(_PARTS)]
