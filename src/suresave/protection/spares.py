"""Replaces a set of files that only make sense together, in a folder that stays where it is.

The new set is written into a spare folder inside it. The file through which the trainer finds the
set, such as an index, then names the spare's files while the old ones give way. So at any moment
it leads to a whole set, also for a reader that knows nothing of this. That needs no exchange of
folders, which network file systems lack, and no view of the other ranks' files.
"""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from suresave import events
from suresave.errors import Cause
from suresave.storage import failed_saves, folders, temporary_files
from suresave.storage.atomic_file import inherit, writable_status
from suresave.storage.os import system

_PREFIX = f"{temporary_files.PREFIX}next-"
_NAME = re.compile(re.escape(_PREFIX) + r"([1-9]\d{0,8})")
_MARK = f"{temporary_files.PREFIX}whole"

# What rules out a spare, and not an overwrite.
WHY_IN_PLACE: dict[Cause, str] = {
    "disk-full": "the disk has no room for a second copy",
    "quota-exceeded": "the quota has no room for a second copy",
    "permission-denied": "that folder is read-only",
}


@dataclass(frozen=True)
class Spare:
    folder: str
    number: int  # higher than that of any spare which an interrupted save has left

    @property
    def name(self) -> str:
        return f"{_PREFIX}{self.number}"

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.name)

    def files(self) -> list[str]:
        return sorted(name for name in folders.names_in(self.path) if not name.startswith("."))

    def mark_whole(self) -> None:
        os.makedirs(os.path.join(self.path, _MARK), exist_ok=True)
        system.flush_folder(self.path)

    def is_marked_whole(self) -> bool:
        return os.path.exists(os.path.join(self.path, _MARK))

    def is_moved_in(self) -> bool:
        return set(self.files()) <= set(folders.names_in(self.folder))

    def inherit_modes(self, names: Iterable[str]) -> None:
        """Raises for an old file that an overwrite could not have opened."""
        for name in names:
            old = os.path.join(self.folder, name)
            if writable_status(old) is not None:
                inherit(old, os.path.join(self.path, name))

    def remove_old(self, names: Iterable[str]) -> None:
        """All go before the first new one comes: a set with a gap is refused, a mixed one not."""
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self.folder, name))
        system.flush_folder(self.folder)

    def move_in(self, names: Iterable[str]) -> None:
        """The spare stays whole: its files are linked, or copied where there are no links."""
        for name in names:
            source, target = os.path.join(self.path, name), os.path.join(self.folder, name)
            try:
                os.link(source, target)
            except OSError:
                _copy(source, target)
        system.flush_folder(self.folder)

    def remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(os.path.join(self.path, name))

    def keep_as_failed(self, *, was_killed: bool = False) -> None:
        """Several ranks may call this at once."""
        if (own := folders.claim(self.path)) and (
            kept := failed_saves.keep(own, self.folder, was_killed=was_killed)
        ):
            events.error("left-over", failed_saves.describe(kept))

    def discard(self) -> None:
        folders.discard(self.path)


def found_in(folder: str) -> list[Spare]:
    """The newest comes last."""
    matches = filter(None, map(_NAME.fullmatch, folders.names_in(folder)))
    return [Spare(folder, number) for number in sorted(int(match[1]) for match in matches)]


def next_number(folder: str) -> int:
    return max((spare.number for spare in found_in(folder)), default=0) + 1


def final_path(path: str) -> str:
    """Where a spare's file will be. Any other path is returned as it is."""
    folder, name = os.path.split(path)
    parent, folder_name = os.path.split(folder)
    return os.path.join(parent, name) if _NAME.fullmatch(folder_name) else path


def _copy(source: str, target: str) -> None:
    temporary = temporary_files.new_path(os.path.dirname(os.path.abspath(target)))
    try:
        shutil.copyfile(source, temporary)
        folders.flush_file(temporary)
        system.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
