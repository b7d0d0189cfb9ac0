"""The ranks of a machine map a checkpoint, and so share one copy of it in the page cache.

Nothing may stay mapped afterwards. Retention will delete the file, which would then keep its room
on the disk, fail on Windows, or end the run with a bus error on NFS.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from suresave import loading
from suresave.checkpointer.entries import Entry
from suresave.errors import CheckpointError
from suresave.tensors import walking
from suresave.tensors.walking import Path


def load(path: str, *, verify: bool) -> Any:
    try:
        return loading.load(path, "cpu", mmap=True, verify=verify)
    except CheckpointError:
        raise
    except RuntimeError:  # the file system maps no files, or the address space is limited
        return loading.load(path, "cpu")


@contextmanager
def for_restoring(
    entry: Entry, saved: Any, *, converted: Iterable[Path] = (), unmapped: Iterable[Any] = ()
) -> Iterator[Any]:
    """`saved`, with copies of the tensors that the entry may keep, or that become other objects.

    `unmapped` are values in it that do not come from the file.
    """
    mapped = {id(t): t for t in entry.only_copied(saved) if type(t) is torch.Tensor}
    for path in converted:
        mapped.pop(id(walking.look_up(saved, path)), None)
    yield copy.deepcopy(saved, mapped | {id(value): value for value in unmapped})
    if storages := set(map(walking.data_identity, mapped.values())):
        for _, tensor in walking.tensors_in(entry.capture()):
            if walking.data_identity(tensor) in storages:
                tensor.data = tensor.data.clone()
