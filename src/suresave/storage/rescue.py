"""Copies on another disk: their names, and those that bridge a save which cannot be atomic."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress

from suresave.storage import folders, targets, temporary_files, volumes
from suresave.storage.os import system


def new_path(folder: str, original: str) -> str:
    """A name that no other copy has, and that no one takes for the save itself."""
    volumes.require_mounted(targets.real_path(folder))
    os.makedirs(folder, exist_ok=True)
    stem, suffix = os.path.splitext(os.path.basename(original))
    unique = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    return os.path.join(folder, f"{stem[:150]}.rescued-{unique}{suffix}")


def copy(original: str, folder: str, names: Iterable[str] | None = None) -> str:
    """Copy a file or a folder, or only these names in it, durably. Returns where the copy is."""
    path, hidden = new_path(folder, original), temporary_files.new_path(folder)
    temporary_files.sweep(folder)
    try:
        if os.path.isdir(original):
            wanted = set(os.listdir(original) if names is None else names)
            shutil.copytree(
                original,
                hidden,
                symlinks=True,
                ignore=lambda at, found: set(found) - wanted if at == original else (),
                copy_function=shutil.copyfile,
            )
            folders.flush_tree(hidden)
        else:
            shutil.copyfile(original, hidden)
            folders.flush_file(hidden)
        system.replace(hidden, path)
    except BaseException:
        remove(hidden)
        raise
    system.flush_folder(folder)
    return path


def remove(path: str) -> None:
    if os.path.isdir(path):
        folders.discard(path)
    else:
        with suppress(OSError):
            os.unlink(path)
