"""Folders of files: listing, measuring, flushing, renaming and deleting them."""

import errno
import os
import re
from contextlib import suppress

from suresave.storage import faults, temporary_files
from suresave.storage.os import system

_able_to_rename: set[str] = set()


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def files_in(top: str) -> list[str]:
    """Their paths, at any depth."""
    return [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]


def tree_bytes(path: str) -> int:
    """The room that deleting a file or a folder gives back."""
    total = 0
    for file in files_in(path) if os.path.isdir(path) else [path]:
        with suppress(OSError):
            status = os.lstat(file)
            if status.st_nlink <= 1:
                total += max(status.st_size, getattr(status, "st_blocks", 0) * 512)
    return total


def create(folder: str) -> None:
    """With its parents. A power cut does not take away the new ones."""
    new, path = [], os.path.abspath(folder)
    while not os.path.exists(path) and path != os.path.dirname(path):
        new.append(path)
        path = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    for made in new:
        system.flush_folder(os.path.dirname(made))


def flush_tree(top: str) -> None:
    """For the files that a trainer wrote in its own way, such as its JSON."""
    for folder, _, names in os.walk(top, topdown=False):
        for name in names:
            path = os.path.join(folder, name)
            if not (name.startswith(temporary_files.PREFIX) or os.path.islink(path)):
                # Another rank's passing file, or on Windows a read-only one.
                with suppress(FileNotFoundError, PermissionError):
                    flush_file(path)
        system.flush_folder(folder)


def flush_file(path: str) -> bool:
    """For a file that has not come down the write path. False if there is no way to."""
    # Windows flushes only a writable handle, and some cloud drives open no file twice for writing.
    fd = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        return system.try_to_flush(fd)
    finally:
        os.close(fd)


def rename(source: str, target: str) -> bool:
    """False if it cannot be done, or if `target` exists."""
    if os.path.lexists(target):
        return False
    try:
        os.rename(source, target)
    except OSError:
        return False
    return True


def moved_name(name: str) -> str:
    """For what is in the way, and is not ours to delete."""
    return f"{name}.moved-{os.urandom(3).hex()}"


def is_moved(name: str) -> bool:
    return re.search(r"\.moved-[0-9a-f]{6}$", name) is not None


def require_renames(home: str) -> None:
    """Some mounts rename only empty folders, and one FAT driver loses a renamed folder's files."""
    if home in _able_to_rename:
        return
    before, after = temporary_files.new_path(home), temporary_files.new_path(home)
    os.mkdir(before)
    try:
        with open(os.path.join(before, "file"), "wb") as file:
            file.write(b"\0")  # a cloud drive creates an empty file only later
        os.rename(before, after)
        if not os.listdir(after):
            raise faults.RenameRefused(errno.EIO, "a folder loses its files when it is renamed")
    finally:
        temporary_files.discard(before)
        temporary_files.discard(after)
    _able_to_rename.add(home)
