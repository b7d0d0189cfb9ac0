"""Changes many files of a folder in one step, whatever else it holds. Only Linux can.

A twin of hard links, which has the new files, swaps names with the folder. The folder is brought
up to date out of sight, and swaps back. So it stays the same folder for a shell that is in it, a
watcher or a container, and its name leads to a whole set of files at every moment.
"""

import errno
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from suresave.storage import atomic_file, folders, temporary_files
from suresave.storage.os import system

_MOST_ENTRIES = 20_000  # linking them takes about a second
# Of a failed save. Their ctime, which a link would move, tells what its owner has added since.
_MARKS = (f"{temporary_files.PREFIX}failed", f"{temporary_files.PREFIX}killed")
_TURN_SECONDS, _POLL_SECONDS = 30, 0.02


@contextmanager
def turn_at(target: str) -> Iterator[bool]:
    """Yields whether this process may swap: ranks that all save into one folder take turns."""
    with ExitStack() as stack:
        has_turn = False
        if sys.platform == "linux":
            import fcntl

            deadline = time.monotonic() + _TURN_SECONDS
            with suppress(OSError):
                fd = os.open(os.path.dirname(target), os.O_RDONLY)
                stack.callback(os.close, fd)
                while not has_turn and time.monotonic() < deadline:
                    try:
                        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        has_turn = True
                    except BlockingIOError:
                        time.sleep(_POLL_SECONDS)
        yield has_turn


@contextmanager
def marked_live(hidden: str) -> Iterator[None]:
    """Keeps off the sweep of a process in another container, which cannot see this one."""
    try:
        fd = os.open(hidden, os.O_RDONLY)
    except OSError:  # Windows opens no folders
        yield
        return
    try:
        system.mark_live(fd)
        yield
    finally:
        os.close(fd)


def swap(
    source: str, target: str, home: str, stale: Collection[str], update: Callable[[str, str], None]
) -> bool:
    """Gives `target` the files of `source`, without its `stale` ones. False if nothing was done.

    `update(new, old)` moves the files of one folder into another, which is out of sight.
    """
    work = temporary_files.new_path(home)
    twin, new = os.path.join(work, "twin"), os.path.join(work, "new")
    inodes: dict[str, int] = {}  # of all that the twin was made with, by relative path
    with ExitStack() as stack:
        try:
            # After a kill, the shell that started the run would be left in a hidden folder.
            if os.path.islink(target) or Path.cwd().is_relative_to(os.path.realpath(target)):
                return False
            os.mkdir(work)
            stack.callback(temporary_files.discard, work)
            stack.enter_context(marked_live(work))
            os.mkdir(twin)
            os.mkdir(new)
            if not system.exchange(twin, new):
                return False
            _link_tree(source, twin, "", inodes, ())
            _link_tree(target, twin, "", inodes, set(map(os.path.normpath, stale)))
            if not system.exchange(twin, target):
                return False
        except OSError:
            return False
        folder = twin  # the two have changed places
        try:
            system.flush_folder(os.path.dirname(target))
            os.rename(source, new)
        except BaseException:  # the caller still has its files, and may try again
            if system.exchange(folder, target):
                _catch_up(twin, target, inodes)
            raise
        with suppress(OSError):  # the save is made: at worst, the twin stays for good
            update(new, folder)
            if system.exchange(folder, target):
                _catch_up(twin, target, inodes)
        system.flush_folder(os.path.dirname(target))
    return True


def _link_tree(
    top: str, twin: str, relative: str, inodes: dict[str, int], left_out: Collection[str]
) -> None:
    """A file that the twin has already stays. Raises for what a link cannot stand for."""
    folder, copy = os.path.join(top, relative), os.path.join(twin, relative)
    status = os.stat(folder)
    if status.st_dev != os.stat(copy).st_dev:
        raise OSError(errno.EXDEV, "it holds a mount")
    for entry in list(os.scandir(folder)):
        name, place = os.path.join(relative, entry.name), os.path.join(copy, entry.name)
        is_folder = entry.is_dir(follow_symlinks=False)
        if len(inodes) > _MOST_ENTRIES:
            raise OSError(errno.EMLINK, "it holds too many files")
        if name in inodes and is_folder != os.path.isdir(place):
            raise OSError(errno.EEXIST, "a folder and a file or a link have one name")
        if entry.name in _MARKS:
            continue
        with suppress(FileNotFoundError):  # someone's passing file
            if name not in inodes and name not in left_out:
                if is_folder:
                    os.mkdir(place)
                else:
                    os.link(entry.path, place, follow_symlinks=False)
                inodes[name] = os.lstat(place).st_ino
            if is_folder:
                _link_tree(top, twin, name, inodes, left_out)
    atomic_file.inherit(folder, copy)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))  # a rotation may go by it
    system.flush_folder(copy)


def _catch_up(twin: str, target: str, inodes: dict[str, int]) -> None:
    """What others made, replaced or deleted while the twin had the name."""
    seen = set()
    for folder, subfolders, files in os.walk(twin):
        for name in (*subfolders, *files):
            path = os.path.join(folder, name)
            seen.add(relative := path.removeprefix(twin + os.sep))
            place = os.path.join(target, relative)
            with suppress(OSError):
                is_new = os.lstat(path).st_ino != inodes.get(relative)
                if is_new and not folders.rename(path, place):
                    os.replace(path, place)  # a folder that is in both is walked instead
    for relative in sorted(inodes.keys() - seen, reverse=True):
        with suppress(OSError):
            if os.lstat(place := os.path.join(target, relative)).st_ino == inodes[relative]:
                os.unlink(place)
            else:
                os.rmdir(place)  # if it is a folder, and empty by now
