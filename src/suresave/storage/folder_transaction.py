"""A checkpoint that is a folder: stage it under a hidden name, publish it in one step, and only
then run what had to wait, such as the deletion of its predecessor.

- `RenameTransaction` is for a new folder whose files we name.
- `TrainerTransaction` is for one that a trainer names itself, and that may exist already.
- `PointerTransaction` is for one that must stay where it is, as each rank sees only its own files.

All abort alike, and `recover` deals with what any of them leaves at a kill.
"""

import errno
import filecmp
import math
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from suresave import events
from suresave.storage import (
    atomic_file,
    failed_saves,
    faults,
    folder_swap,
    folders,
    temporary_files,
)
from suresave.storage.os import system

Self = TypeVar("Self", bound="FolderTransaction")

_WHOLE = f"{temporary_files.PREFIX}whole"
_ASIDE = f"{temporary_files.PREFIX}old"  # in a staged folder: the files that its own will replace
# They describe a checkpoint, and nothing loads from them alone.
NOTES = (".json", ".txt", ".md", ".jinja")
_SMALL_BYTES = 16 << 20
_STALLED_SECONDS = 60  # of a writer on another machine, between two renames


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
        try:
            _settle(self.hidden)
        except OSError:  # it holds files of the previous checkpoint, for the next recovery
            return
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
            require_one_mount(begun.hidden, target)
            folders.require_renames(home)
            os.makedirs(begun.path, exist_ok=True)
            if os.path.isdir(target):
                if not os.access(target, os.W_OK):  # its files can still be overwritten
                    raise OSError(errno.EACCES, "it is read-only")
                atomic_file.inherit(target, begun.path)  # new files get its group and default ACL
        except OSError:
            begun.discard()
            raise
        return begun

    @property
    def path(self) -> str:
        return os.path.normpath(os.path.join(self.hidden, os.path.relpath(self.target, self.home)))

    def marked_live(self) -> AbstractContextManager[None]:
        return folder_swap.marked_live(self.hidden)

    def commit(
        self,
        before_merging: Callable[[], None] = lambda: None,
        stale: Collection[str] = (),
        by_pointer: Callable[[str], None] | None = None,
    ) -> None:
        """A folder that is there keeps the files that have no successor, but for the `stale` ones.

        `before_merging` is called where an earlier checkpoint has to give way file by file. If the
        format has a pointer, `by_pointer` is called instead, and takes over the folder of new
        files. After an error the commit may be repeated.
        """
        hidden, home = self.hidden, self.home
        folders.flush_tree(hidden)
        with folder_swap.turn_at(self.target) as may_swap:
            if not _is_decided(hidden):
                os.stat(hidden)  # a cleaner may have taken it
                for new in folders.files_in(hidden):
                    if not os.path.islink(new):
                        atomic_file.inherit(os.path.join(home, os.path.relpath(new, hidden)), new)
                if os.path.isdir(self.path) and not self._publish_in_one_step(stale, may_swap):
                    if by_pointer is None:
                        self._decide(before_merging, stale)
                    else:
                        by_pointer(self.path)
                elif folders.files_in(hidden):  # which the trainer has put beside its folder
                    _mark_decided(hidden)
            ready = _ready_name(hidden) if os.path.isdir(_ready_name(hidden)) else hidden
            system.flush_folder(home)
            if folders.files_in(ready) or ready != hidden:
                _merge(ready, home, is_late=False)  # with nothing left to move, for its flushes
            system.flush_folder(os.path.dirname(self.target))
        temporary_files.discard(ready)
        failed_saves.note_commit(home)

    def _publish_in_one_step(self, stale: Collection[str], may_swap: bool) -> bool:
        source, target, is_home = self.path, self.target, self.path == self.hidden

        def update(new: str, old: str) -> None:
            # Deleting a large file takes a while, and the folder should soon be back.
            _move(_giving_way(new, old, stale), old, new + _ASIDE)
            _merge(new, old, is_late=False)

        if not is_home and folders.rename(source, target):
            return True
        if stale or not _changes_one_file(source, target, _SMALL_BYTES):
            if (
                may_swap
                and not is_home
                and folder_swap.swap(source, target, self.home, stale, update)
            ):
                return True
            if stale or not _changes_one_file(source, target, math.inf):
                return False
        _merge(source, target, is_late=False)
        return True

    def _decide(self, before_merging: Callable[[], None], stale: Collection[str]) -> None:
        """The old weights all go first: a set with a gap is refused, and a mixed one is not."""
        names = _giving_way(self.path, self.target, stale)
        if not all(name.endswith(NOTES) for name in names):
            before_merging()
        aside = os.path.join(self.hidden, _ASIDE, os.path.relpath(self.target, self.home))
        try:
            _move(names, self.target, os.path.normpath(aside))
            _mark_decided(self.hidden)
        except BaseException:
            if not _is_decided(self.hidden):
                _settle(self.hidden)
            raise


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
    temporary_files.sweep(home)  # first: a twin shares its files, and would change their ctime
    with suppress(OSError):
        staged = filter(temporary_files.is_abandoned, temporary_files.found_in(home, "staged"))
        for hidden in sorted(filter(_is_trusted, staged), key=os.path.getmtime):
            FolderTransaction(hidden, "").abort(was_killed=True)
    for each in PointerTransaction.found_in(home):
        if not is_pointed_to(each):
            each.abort(was_killed=True)
    for hidden in temporary_files.found_in(home, "shards") if shard_files else ():
        FolderTransaction(hidden, "").discard(shard_files)


def finish_commits(home: str) -> None:
    """Complete what a writer had begun to move in, file by file. It may be dead or alive.

    If it died while it was still moving the old files out, they come back instead.
    """
    for hidden in filter(_is_trusted, temporary_files.found_in(home, "staged")):
        aside = os.path.join(hidden, _ASIDE)
        try:
            times = [os.path.getmtime(folder) for folder, _, _ in os.walk(aside)]
        except FileNotFoundError:  # its writer has just moved on
            continue
        is_stalled = times and time.time() - max(times) > _STALLED_SECONDS
        if is_stalled or temporary_files.is_abandoned(hidden):
            _settle(hidden)
    for ready in filter(_is_trusted, temporary_files.found_in(home, "ready")):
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


def require_one_mount(hidden: str, target: str) -> None:
    """Makes no name beside `target`, where a trainer may take any for a checkpoint."""
    destination = target if os.path.isdir(target) else os.path.dirname(target)
    is_apart = os.stat(hidden).st_dev != os.stat(destination).st_dev
    try:  # Linux tells bind mounts apart before it looks for the source
        os.rename(temporary_files.new_path(hidden), temporary_files.new_path(destination))
    except OSError as error:
        is_apart |= error.errno == errno.EXDEV
    if is_apart:
        raise OSError(errno.EXDEV, "it is a mount of its own")


def _is_trusted(hidden: str) -> bool:
    """In a folder like /tmp anyone can make one, whose files would then replace ours."""
    with suppress(OSError):
        is_public = os.stat(os.path.dirname(hidden)).st_mode & stat.S_ISVTX
        return not is_public or os.lstat(hidden).st_uid == os.geteuid()
    return False


def _ready_name(hidden: str) -> str:
    return hidden.removesuffix("staged") + "ready"


def _mark_decided(hidden: str) -> None:
    """From here on a kill leaves a folder that `recover` moves the rest of."""
    if not folders.rename(hidden, _ready_name(hidden)):  # Windows, while a file in it is open
        os.mkdir(os.path.join(hidden, _WHOLE))
        system.flush_folder(hidden)


def _is_decided(hidden: str) -> bool:
    return os.path.isdir(_ready_name(hidden)) or os.path.isdir(os.path.join(hidden, _WHOLE))


def _settle(hidden: str) -> None:
    """Takes a staged folder that stopped in mid-commit forward, or else back."""
    home, aside = os.path.dirname(hidden), os.path.join(hidden, _ASIDE)
    if not temporary_files.is_of_kind(hidden, "staged"):
        return
    if os.path.isdir(os.path.join(hidden, _WHOLE)):
        _merge(hidden, home, is_late=True)
    else:
        names = (n for n in _names_below(aside) if not os.path.lexists(os.path.join(home, n)))
        _move(list(names), aside, home)
    temporary_files.discard(aside)


def _names_below(top: str) -> list[str]:
    return sorted(os.path.relpath(path, top) for path in folders.files_in(top))


def _giving_way(source: str, target: str, stale: Collection[str]) -> list[str]:
    """The files of `target` that must be gone before the first of `source` comes."""
    replaced = (name for name in _names_below(source) if not name.endswith(NOTES))
    names = sorted({*replaced, *stale}, key=lambda name: (name.endswith(NOTES), name))
    return [name for name in names if os.path.isfile(os.path.join(target, name))]


def _changes_one_file(source: str, target: str, most_compared_bytes: float) -> bool:
    """Then its rename is the commit. So it is in most saves of one run: only the weights differ."""

    def differs(name: str) -> bool:
        new, old = os.path.join(source, name), os.path.join(target, name)
        with suppress(OSError):
            is_large = os.path.getsize(new) > most_compared_bytes
            return is_large or not filecmp.cmp(new, old, shallow=False)
        return True

    changed = filter(differs, (name for name in _names_below(source) if name != "README.md"))
    return next(changed, None) is None or next(changed, None) is None


def _move(names: Sequence[str], source: str, target: str) -> None:
    for name in names:
        path, place = os.path.join(source, name), os.path.join(target, name)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        try:
            atomic_file.replace_patiently(path, system.native_path(place))
        except OSError:
            if os.path.lexists(path):  # else another process has moved it
                raise
    for folder in {
        os.path.dirname(os.path.join(top, n)) for n in names for top in (source, target)
    }:
        system.flush_folder(folder)


def _merge(source: str, target: str, *, is_late: bool) -> None:
    """Several processes may do this at once. A late one spares files that are newer by now."""
    for are_notes in (True, False):  # no new weights are ever seen with an old configuration
        _merge_some(source, target, are_notes, is_late)


def _merge_some(source: str, target: str, are_notes: bool, is_late: bool) -> None:
    os.makedirs(target, exist_ok=True)
    try:
        names = sorted({*os.listdir(source)} - {_ASIDE, _WHOLE})
    except FileNotFoundError:
        return
    for name in names:
        new, old = os.path.join(source, name), os.path.join(target, name)
        try:
            if os.path.isdir(new) and not os.path.islink(new):
                if not folders.rename(new, old):
                    _merge_some(new, old, are_notes, is_late)
            elif name.endswith(NOTES) == are_notes and not (is_late and _is_newer(old, new)):
                _replace(new, old)
        except OSError:
            if os.path.lexists(new) or not os.path.lexists(old):
                raise
    if not are_notes:
        system.flush_folder(target)


def _replace(new: str, old: str) -> None:
    try:
        atomic_file.replace_patiently(new, old)
    except (faults.FileHeld, faults.RenameRefused):
        if not new.endswith(NOTES):
            raise
        # It is open in another program on Windows, or mounted. A stock overwrite gets past that.
        if not (os.path.isfile(old) and filecmp.cmp(new, old, shallow=False)):
            shutil.copyfile(new, old)
            folders.flush_file(old)
        os.unlink(new)


def _is_newer(one: str, other: str) -> bool:
    return os.path.lexists(one) and os.lstat(one).st_mtime_ns > os.lstat(other).st_mtime_ns
