"""Copies on another disk: their names, and those made before a save that cannot be atomic."""

import os
import shutil
import time
from collections.abc import Iterable

from suresave.storage import atomic_file, folders, targets, temporary_files, volumes
from suresave.storage.folder_transaction import RenameTransaction


def new_path(folder: str, original: str) -> str:
    """A name that no other copy has, and that no one takes for the save itself."""
    volumes.require_mounted(targets.real_path(folder))
    os.makedirs(folder, exist_ok=True)
    stem, suffix = os.path.splitext(os.path.basename(original))
    unique = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    return os.path.join(folder, f"{stem[:150]}.rescued-{unique}{suffix}")


def copy(original: str, folder: str, names: Iterable[str] | None = None) -> str:
    """Copy a file or a folder, or only these names in it, durably. Returns where the copy is."""
    path = new_path(folder, original)
    if not os.path.isdir(original):
        atomic_file.copy(original, path)
        return path
    temporary_files.sweep(folder)
    wanted = set(os.listdir(original) if names is None else names)
    transaction = RenameTransaction(temporary_files.new_path(folder), path)
    try:
        shutil.copytree(
            original,
            transaction.path,
            symlinks=True,
            ignore=lambda at, found: set(found) - wanted if at == original else (),
            copy_function=shutil.copyfile,
        )
        folders.flush_tree(transaction.path)
        transaction.commit()
    finally:
        transaction.discard()
    return path
