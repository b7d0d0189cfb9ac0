"""A checkpoint that is a folder: stage it under a hidden name, publish it in one step, and only
then run what had to wait, such as the deletion of its predecessor.

- `RenameTransaction` is for a new folder whose files we name.
- `TrainerTransaction` is for one that a trainer names itself, and that may exist already.
- `PointerTransaction` is for one that must stay where it is, as each rank sees only its own files.

All abort alike, and `recover` deals with what any of them leaves at a kill.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from suresave import events
from suresave.storage import atomic_file, failed_saves, folders, temporary_files
from suresave.storage.os import system

Self = TypeVar("Self", bound="FolderTransaction")

_WHOLE = f"{temporary_files.PREFIX}whole"


@dataclass(frozen=True)
class FolderTransaction:
    hidden: str
    target: str

    @property
    def path(self) -> str:
        """The folder to write into."""
        return self.hidden

    @property
    def home(self) -> str:
        return os.path.dirname(self.hidden)

    def claim(self: Self) -> Self | None:
        """Take it over, under a new name. None if it is gone, or another process has taken it."""
        own = temporary_files.new_path(self.home, "staged")
        return replace(self, hidden=own) if folders.rename(self.hidden, own) else None

    def abort(self, *, was_killed: bool = False) -> None:
        """Keep its whole files as a failed save, and say so. Several ranks may call it at once."""
        relative = os.path.relpath(self.path, self.hidden)
        own = self.claim() or self  # where it cannot be renamed, it stays hidden
        if not (kept := failed_saves.keep(own.hidden, relative, was_killed=was_killed)):
            return
        if was_killed:
            words = f"An earlier save did not finish. What it had written is in {kept} until the "
            events.warning("left-over", words + "next checkpoint is whole.", path=kept)
        else:
            events.error("left-over", failed_saves.describe(kept), path=kept)

    def discard(self, only: re.Pattern[str] | None = None) -> None:
        """With `only`, files of other names are someone else's, and come into view."""
        if only is None:
            return temporary_files.discard(self.hidden)
        with suppress(OSError):
            temporary_files.sweep(self.hidden)
            for name in filter(only.fullmatch, os.listdir(self.hidden)):
                os.unlink(os.path.join(self.hidden, name))
            if not (left := os.listdir(self.hidden)):
                os.rmdir(self.hidden)
            elif not all(name.startswith(temporary_files.PREFIX) for name in left):
                tag = self.hidden.removeprefix(temporary_files.agreed_path(self.home, "shards", ""))
                os.rename(self.hidden, os.path.join(self.home, f"left-in-{tag}"))
        return None


class RenameTransaction(FolderTransaction):
    def commit(self) -> None:
        """Its files must be on the disk."""
        os.rename(self.hidden, self.target)
        system.flush_folder(self.home)


class TrainerTransaction(FolderTransaction):
    """The hidden folder stands for its home: `hidden/a/b` will be `home/a/b`."""

    @classmethod
    def begin(cls, home: str, target: str) -> "TrainerTransaction":
        """Raises OSError where no folder can be staged in `home` and then moved to `target`."""
        target = os.path.abspath(target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        begun = cls(temporary_files.new_path(home, "staged"), target)
        os.mkdir(begun.hidden)
        try:
            _require_one_mount(begun.hidden, target)
            folders.require_renames(home)
            os.makedirs(begun.path, exist_ok=True)
        except OSError:
            begun.discard()
            raise
        return begun

    @property
    def path(self) -> str:
        return os.path.normpath(os.path.join(self.hidden, os.path.relpath(self.target, self.home)))

    @contextmanager
    def marked_live(self) -> Iterator[None]:
        """Keeps off the sweep of a process in another container, which cannot see this one."""
        try:
            fd = os.open(self.hidden, os.O_RDONLY)
        except OSError:  # Windows opens no folders
            yield
            return
        try:
            system.mark_live(fd)
            yield
        finally:
            os.close(fd)

    def commit(self, before_merging: Callable[[], None] = lambda: None) -> None:
        """A folder that is there keeps the files that have no successor, as under a stock save.

        `before_merging` is called where the files have to be moved in one by one. After an error
        the commit may be repeated.
        """
        hidden, home, is_home = self.hidden, self.home, self.path == self.hidden
        folders.flush_tree(hidden)
        ready = hidden.removesuffix("staged") + "ready"
        if not os.path.isdir(ready):
            os.stat(hidden)  # a cleaner may have taken it
            for new in folders.files_in(hidden):
                if not os.path.islink(new):
                    atomic_file.inherit(os.path.join(home, os.path.relpath(new, hidden)), new)
            if not is_home:
                _move_whole(self.path, self.target, home)
            if not folders.files_in(hidden):
                self.discard()
                failed_saves.note_commit(home)
                return
            if os.path.isdir(self.path):
                before_merging()
            # From here on a kill leaves a folder that `recover` moves the rest of.
            if not folders.rename(hidden, ready):
                ready = hidden
        system.flush_folder(home)
        _merge(ready, home, is_late=False)  # also with nothing left to move, for its flushes
        temporary_files.discard(ready)
        failed_saves.note_commit(home)


class PointerTransaction(FolderTransaction):
    """The hidden folder is inside the target, and holds successors for some of its files.

    The file through which the trainer finds them, such as an index, names the hidden ones while
    the old ones give way. So it always leads to a whole set, also for a reader without suresave.
    That needs no swap of folders, which network file systems lack.
    """

    @classmethod
    def numbered(cls, target: str, number: int) -> "PointerTransaction":
        return cls(temporary_files.agreed_path(target, "next", number), target)

    @classmethod
    def found_in(cls, target: str) -> "list[PointerTransaction]":
        """The newest comes last."""
        found = (cls(hidden, target) for hidden in temporary_files.found_in(target, "next"))
        return sorted(found, key=lambda each: each.number)

    @classmethod
    def next_number(cls, target: str) -> int:
        return max((each.number for each in cls.found_in(target)), default=0) + 1

    @staticmethod
    def final_name(path: str) -> str:
        """Where a hidden file will be. Any other path is returned as it is."""
        folder, name = os.path.split(path)
        is_hidden = temporary_files.is_of_kind(folder, "next")
        return os.path.join(os.path.dirname(folder), name) if is_hidden else path

    @property
    def name(self) -> str:
        return os.path.basename(self.hidden)

    @property
    def number(self) -> int:
        return int(self.name.rpartition("-")[2])

    def files(self) -> list[str]:
        return sorted(name for name in folders.names_in(self.hidden) if not name.startswith("."))

    def is_whole(self) -> bool:
        return os.path.exists(os.path.join(self.hidden, _WHOLE))

    def is_moved_in(self) -> bool:
        return set(self.files()) <= set(folders.names_in(self.target))

    def prepare(self, names: Iterable[str]) -> None:
        """Flush this rank's files. Raises for an old one that an overwrite could not open."""
        for name in names:
            old, new = os.path.join(self.target, name), os.path.join(self.hidden, name)
            folders.flush_file(new)
            if atomic_file.writable_status(old) is not None:
                atomic_file.inherit(old, new)
        system.flush_folder(self.hidden)

    def mark_whole(self) -> None:
        """Once all ranks have prepared their files."""
        os.makedirs(os.path.join(self.hidden, _WHOLE), exist_ok=True)
        system.flush_folder(self.hidden)

    def commit(
        self,
        names: Sequence[str],
        point_into: Callable[[str], None],
        in_step: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`point_into` gets the hidden folder's name, and in the end "".

        Several ranks each pass their own files, and an `in_step` whose blocks end at a barrier.
        """
        with in_step():
            point_into(self.name)
        with in_step():  # all go first: a set with a gap is refused, and a mixed one is not
            remove_files(self.target, names)
        with in_step():
            for name in names:
                new, place = os.path.join(self.hidden, name), os.path.join(self.target, name)
                try:
                    os.link(new, place)
                except OSError:
                    atomic_file.copy(new, place)
            system.flush_folder(self.target)
        with in_step():
            point_into("")
        with in_step():  # on a disk of its own, no other rank would remove them
            for name in names:
                temporary_files.discard(os.path.join(self.hidden, name))


def recover(
    home: str,
    *,
    is_pointed_to: Callable[[PointerTransaction], bool] = lambda _: True,
    shard_files: re.Pattern[str] | None = None,
) -> None:
    """Deal with what dead writers left in `home`: finish their commits, and keep their files.

    Two kinds name no writer, so only their owner can tell that they are abandoned. It passes
    `is_pointed_to`, or while no rank is writing shards, the names of `shard_files`.
    """
    with suppress(OSError):
        finish_commits(home)
    with suppress(OSError):
        staged = filter(temporary_files.is_abandoned, temporary_files.found_in(home, "staged"))
        for hidden in sorted(staged, key=os.path.getmtime):
            FolderTransaction(hidden, "").abort(was_killed=True)
    for each in PointerTransaction.found_in(home):
        if not is_pointed_to(each):
            each.abort(was_killed=True)
    for hidden in temporary_files.found_in(home, "shards") if shard_files else ():
        FolderTransaction(hidden, "").discard(shard_files)
    temporary_files.sweep(home)


def finish_commits(home: str) -> None:
    """Complete what a writer had begun to move in, file by file. It may be dead or alive."""
    for ready in temporary_files.found_in(home, "ready"):
        _merge(ready, home, is_late=True)
        temporary_files.discard(ready)


def delete(path: str, shard_files: re.Pattern[str] | None = None) -> None:
    """Out of sight first, so that a kill leaves no half of a checkpoint under its name."""
    home, name = os.path.split(path)
    if shard_files is not None:  # someone may have put other files beside them
        hidden = temporary_files.agreed_path(home, "shards", f"{name}-{os.urandom(4).hex()}")
        os.rename(path, hidden)
        return FolderTransaction(hidden, path).discard(shard_files)
    with suppress(OSError):
        folders.require_renames(home)
        os.rename(path, hidden := temporary_files.new_path(home))
        path = hidden
    return shutil.rmtree(path)


def remove_files(folder: str, names: Iterable[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
    system.flush_folder(folder)


def _require_one_mount(hidden: str, target: str) -> None:
    """Makes no name beside `target`, where a trainer may take any for a checkpoint."""
    destination = target if os.path.isdir(target) else os.path.dirname(target)
    is_apart = os.stat(hidden).st_dev != os.stat(destination).st_dev
    try:  # Linux tells bind mounts apart before it looks for the source
        os.rename(os.path.join(hidden, "absent"), temporary_files.new_path(destination))
    except OSError as error:
        is_apart |= error.errno == errno.EXDEV
    if is_apart:
        raise OSError(errno.EXDEV, "it is a mount of its own")


def _move_whole(source: str, target: str, home: str) -> None:
    """Leaves the folder where it is if that cannot be done in one step."""
    is_exchanged = (
        os.path.isdir(source) and not folders.rename(source, target) and _exchange(source, target)
    )
    try:
        system.flush_folder(os.path.dirname(target))
    except OSError:
        if is_exchanged:  # or another attempt would take the old files for the new
            system.exchange(source, target)
        raise
    if is_exchanged:
        # Out of the hidden folder first: what cannot be deleted would be merged back in.
        replaced = temporary_files.new_path(home)
        temporary_files.discard(replaced if folders.rename(source, replaced) else source)


def _exchange(source: str, target: str) -> bool:
    """The files that stay are linked into the new folder first, so open ones go on working."""
    try:
        if os.path.islink(target) or os.path.samefile(target, os.curdir):
            return False
        for name in _without_successor(target, source):
            # This fails for a folder, which is then left where it is by a merge.
            os.link(os.path.join(target, name), os.path.join(source, name), follow_symlinks=False)
        atomic_file.inherit(target, source)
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
                if not folders.rename(new, old):
                    _merge(new, old, is_late=is_late)
            elif not (is_late and _is_newer(old, new)):
                atomic_file.replace_patiently(new, old)
        except OSError:
            if os.path.lexists(new) or not os.path.lexists(old):
                raise
    system.flush_folder(target)


def _is_newer(one: str, other: str) -> bool:
    return os.path.lexists(one) and os.lstat(one).st_mtime_ns > os.lstat(other).st_mtime_ns
