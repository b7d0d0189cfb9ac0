"""A sharded checkpoint's folder, which comes and goes by one rename."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from suresave import events
from suresave.checkpointer import relabelling
from suresave.errors import StorageError
from suresave.formats import dcp_metadata
from suresave.formats.labels import FRAME_FILE, LABEL_FILE
from suresave.storage import failed_saves, faults, temporary_files
from suresave.storage.os import system
from suresave.storage.writer import Policy

# Folders of shards that are not yet committed, or are on their way out.
UNFINISHED_PREFIX = temporary_files.PREFIX + "shards-"
_SHARD_FILES = re.compile(rf"__\d+_0\.distcp|\.metadata|{LABEL_FILE}|{FRAME_FILE}")


def commit(
    staging: str, path: str, sizes: dict[str, int], files: dict[str, bytes], policy: Policy
) -> None:
    for rank, (name, nbytes) in enumerate(sizes.items()):
        shard = os.path.join(staging, name)
        if not os.path.isfile(shard) or os.path.getsize(shard) != nbytes:
            raise StorageError(
                "incomplete-directory",
                f"Cannot save {path}: rank 0 does not see the shard that rank {rank} wrote.\n"
                "The folder must be on a file system that all ranks share, and out of a "
                "cleaner's reach.",
            )
    for name, data in files.items():
        relabelling.write_bytes(os.path.join(staging, name), data, replace(policy, rescue_dir=None))
    if os.path.isdir(path):  # one that a resume has passed over
        discard(path)
    _rename_with_contents(staging, path)
    system.flush_folder(os.path.dirname(path))
    with suppress(OSError):  # such as one whose mount was away when it was to go
        remove_unfinished(os.path.dirname(path))


@contextmanager
def staged(staging: str, path: str) -> Iterator[None]:
    """Surrounds the writing of one rank's shard into the hidden folder."""
    os.makedirs(staging, exist_ok=True)
    try:
        yield
    except StorageError as error:
        if error.cause != "bad-path" or os.path.isdir(staging):
            raise
        raise StorageError(
            "storage-lost",
            f"Cannot save {path}: its unfinished folder {staging} has vanished.\n"
            f"Keep a cleaner or a sync client away from {temporary_files.PREFIX}* folders there.",
        ) from error


def rehearse_rename(folder: str, token: str) -> None:
    """Raises if this file system cannot commit a folder."""
    before, after = (os.path.join(folder, f"{UNFINISHED_PREFIX}{token}-{n}") for n in "ab")
    try:
        os.mkdir(before)
        relabelling.write_bytes(os.path.join(before, LABEL_FILE), b"{}", Policy(flush=False))
        _rename_with_contents(before, after)
    finally:
        remove(before)
        remove(after)


def _rename_with_contents(source: str, target: str) -> None:
    names = set(filter(_SHARD_FILES.fullmatch, os.listdir(source)))
    os.rename(source, target)
    if not names.issubset(os.listdir(target)):  # fusefat does that, and reports success
        with suppress(OSError):
            os.rmdir(target)
        raise faults.RenameRefused(errno.EIO, "a folder loses its files when it is renamed")


def discard(path: str) -> None:
    """Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name."""
    parent, name = os.path.split(path)
    hidden = os.path.join(parent, f"{UNFINISHED_PREFIX}{name}-{os.urandom(4).hex()}")
    os.rename(path, hidden)
    remove(hidden)


def abandon(staging: str) -> None:
    """Shards can be read only through their metadata. With that they are a whole checkpoint."""
    if os.path.exists(os.path.join(staging, dcp_metadata.FILE_NAME)) and (
        kept := failed_saves.keep(staging, os.path.dirname(staging))
    ):
        events.warning("left-over", failed_saves.describe(kept))
    else:
        remove(staging)


def remove_unfinished(folder: str) -> None:
    """Only while no rank is writing."""
    for name in os.listdir(folder):
        if name.startswith(UNFINISHED_PREFIX):
            remove(os.path.join(folder, name))


def remove(path: str) -> None:
    """Remove our files from a hidden folder of shards. If others are left, it comes into view."""
    with suppress(OSError):
        temporary_files.sweep(path)
        for name in filter(_SHARD_FILES.fullmatch, os.listdir(path)):
            os.unlink(os.path.join(path, name))
        left = os.listdir(path)
        if not left:
            os.rmdir(path)
        elif not all(name.startswith(temporary_files.PREFIX) for name in left):
            os.rename(path, path.replace(UNFINISHED_PREFIX, "left-in-"))
