"""A checkpoint that is a folder: written under a hidden name, and moved into place when whole.

A staging folder mirrors its home, the folder that holds it: what is written to `staging/a/b`
ends up at `home/a/b`.
"""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from suresave.storage import temporary_files
from suresave.storage.atomic_file import inherit, replace_patiently
from suresave.storage.os import system
from suresave.storage.os.portable import UNSUPPORTED

_able_to_move: set[str] = set()


def create_staging(home: str, relative: str) -> str:
    """Raises OSError where a folder cannot be staged and then moved to `relative`."""
    target = os.path.normpath(os.path.join(home, relative))
    os.makedirs(os.path.dirname(target), exist_ok=True)
    staging = temporary_files.new_path(home, temporary_files.STAGED_SUFFIX)
    os.mkdir(staging)
    try:
        _require_one_mount(staging, target if os.path.isdir(target) else os.path.dirname(target))
        _try_a_move(home)
        os.makedirs(os.path.join(staging, relative), exist_ok=True)
    except OSError:
        discard(staging)
        raise
    return staging


@contextmanager
def marked_live(staging: str) -> Iterator[None]:
    """Keeps off the sweep of a process in another container, which cannot see this one."""
    try:
        fd = os.open(staging, os.O_RDONLY)
    except OSError:  # Windows opens no folders
        yield
        return
    try:
        system.mark_live(fd)
        yield
    finally:
        os.close(fd)


def flush_tree(staging: str) -> None:
    """For the files that a trainer wrote in its own way, such as its JSON."""
    for folder, _, names in os.walk(staging, topdown=False):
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
        system.flush_file(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    finally:
        os.close(fd)
    return True


def commit(staging: str, relative: str, before_merging: Callable[[], None] = lambda: None) -> None:
    """Move a flushed staging folder's contents into place, and make that durable.

    The folder at `relative` appears in one step. One that is there already keeps the files that
    have no successor, as when a trainer writes into it. After an error it may be called again.
    `before_merging` is called where its files have to be moved in one by one instead.
    """
    home = os.path.dirname(staging)
    ready = staging.removesuffix(temporary_files.STAGED_SUFFIX) + temporary_files.READY_SUFFIX
    if not os.path.isdir(ready):
        os.stat(staging)  # a cleaner may have taken it
        _inherit_all(staging, home)
        if relative != os.curdir:
            _move_whole(staging, home, relative)
        if not files_in(staging):
            return discard(staging)
        if relative == os.curdir or os.path.isdir(os.path.join(staging, relative)):
            before_merging()
        # From here on a kill leaves a folder that `finish_commits` moves the rest of.
        if not _rename(staging, ready):
            ready = staging
    system.flush_folder(home)
    _merge(ready, home, is_late=False)
    return discard(ready)


def claim(staging: str) -> str | None:
    """Take a staging folder over, under a new name. None if it is gone or another took it."""
    claimed = temporary_files.new_path(os.path.dirname(staging), temporary_files.STAGED_SUFFIX)
    return claimed if _rename(staging, claimed) else None


def finish_commits(home: str) -> None:
    """Complete what a writer had begun to move in, file by file. It may be dead or alive."""
    for ready in temporary_files.ready_folders(home, names_in(home)):
        _merge(ready, home, is_late=True)
        discard(ready)


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def files_in(top: str) -> list[str]:
    """Their paths, at any depth."""
    return [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]


def discard(staging: str) -> None:
    with suppress(OSError):  # which even so escapes on FUSE, when two ranks delete one folder
        shutil.rmtree(staging, ignore_errors=True)


def delete(path: str) -> None:
    """Out of sight first, so that a kill leaves no half of a checkpoint under its name."""
    hidden = temporary_files.new_path(home := os.path.dirname(path))
    with suppress(OSError):
        _try_a_move(home)
        os.rename(path, hidden)
        path = hidden
    shutil.rmtree(path)


def tree_bytes(path: str) -> int:
    """The room that deleting a file or a folder gives back."""
    total = 0
    for file in files_in(path) if os.path.isdir(path) else [path]:
        with suppress(OSError):
            status = os.lstat(file)
            if status.st_nlink <= 1:
                total += max(status.st_size, getattr(status, "st_blocks", 0) * 512)
    return total


def _require_one_mount(staging: str, destination: str) -> None:
    """Makes no name in `destination`, where a trainer may take any for a checkpoint."""
    is_apart = os.stat(staging).st_dev != os.stat(destination).st_dev
    try:  # Linux tells bind mounts apart before it looks for the source
        os.rename(os.path.join(staging, "absent"), temporary_files.new_path(destination))
    except OSError as error:
        is_apart |= error.errno == errno.EXDEV
    if is_apart:
        raise OSError(errno.EXDEV, "it is a mount of its own")


def _try_a_move(home: str) -> None:
    """Some mounts rename only empty folders, and one FAT driver loses a renamed folder's files."""
    if home in _able_to_move:
        return
    before, after = temporary_files.new_path(home), temporary_files.new_path(home)
    os.mkdir(before)
    try:
        with open(os.path.join(before, "file"), "wb") as file:
            file.write(b"\0")  # a cloud drive creates an empty file only later
        os.rename(before, after)
        if not os.listdir(after):
            raise OSError(errno.EIO, "its file system loses the files of a renamed folder")
    finally:
        discard(before)
        discard(after)
    _able_to_move.add(home)


def _inherit_all(staging: str, home: str) -> None:
    for new in files_in(staging):
        if not os.path.islink(new):
            inherit(os.path.join(home, os.path.relpath(new, staging)), new)


def _move_whole(staging: str, home: str, relative: str) -> None:
    """Leaves the folder where it is if that cannot be done in one step."""
    source, target = os.path.join(staging, relative), os.path.join(home, relative)
    is_exchanged = (
        os.path.isdir(source) and not _rename(source, target) and _exchange(source, target)
    )
    try:
        system.flush_folder(os.path.dirname(target))
    except OSError:
        if is_exchanged:  # or another attempt would take the old files for the new
            system.exchange(source, target)
        raise
    if is_exchanged:
        # Out of the staging folder first: what cannot be deleted would be merged back in.
        replaced = temporary_files.new_path(home)
        discard(replaced if _rename(source, replaced) else source)


def _rename(source: str, target: str) -> bool:
    if os.path.lexists(target):
        return False
    try:
        os.rename(source, target)
    except OSError:
        return False
    return True


def _exchange(source: str, target: str) -> bool:
    """The files that stay are linked into the new folder first, so open ones go on working."""
    try:
        if os.path.islink(target) or os.path.samefile(target, os.curdir):
            return False
        for name in _without_successor(target, source):
            # This fails for a folder, which is then left where it is by a merge.
            os.link(os.path.join(target, name), os.path.join(source, name), follow_symlinks=False)
        inherit(target, source)
        system.flush_folder(source)
        if _would_lose_files(target, source) or not system.exchange(source, target):
            return False
    except (OSError, NotImplementedError):
        return False
    for name in _without_successor(source, target):  # written by someone else just now
        os.rename(os.path.join(source, name), os.path.join(target, name))
    return True


def _without_successor(old: str, new: str) -> set[str]:
    return set(os.listdir(old)) - set(os.listdir(new))


def _would_lose_files(old: str, new: str) -> bool:
    return any(
        not os.path.lexists(os.path.join(new, os.path.relpath(folder, old), name))
        for folder, folders, names in os.walk(old)
        for name in (*folders, *names)
    )


def _merge(source: str, target: str, *, is_late: bool) -> None:
    """Several processes may do this at once. A late one spares files that are newer by now."""
    os.makedirs(target, exist_ok=True)
    try:
        names = sorted(os.listdir(source))
    except FileNotFoundError:
        return
    for name in names:
        new, old = os.path.join(source, name), os.path.join(target, name)
        try:
            if os.path.isdir(new) and not os.path.islink(new):
                if not _rename(new, old):
                    _merge(new, old, is_late=is_late)
            elif not (is_late and _is_newer(old, new)):
                replace_patiently(new, old)
        except OSError:
            if os.path.lexists(new) or not os.path.lexists(old):
                raise
    system.flush_folder(target)


def _is_newer(one: str, other: str) -> bool:
    return os.path.lexists(one) and os.lstat(one).st_mtime_ns > os.lstat(other).st_mtime_ns
