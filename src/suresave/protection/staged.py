"""The files of a checkpoint that is a folder, while that is not finished."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field

from suresave.protection import spares
from suresave.protection.keep import tracking
from suresave.protection.keep.traits import Traits
from suresave.storage import folders, targets, temporary_files


@dataclass
class Staged:
    target: str = ""  # the checkpoint's folder, as the trainer spells it
    is_counted: bool = False  # by this rank, for all
    folder: str = ""  # the hidden one, if there is one
    home: str = ""  # the folder that it mirrors, as the trainer spells it
    flaw: str = ""
    traits: dict[str, Traits] = field(default_factory=dict)  # of this rank's files, by real path
    began: float = field(default_factory=time.perf_counter)
    _before: dict[str, dict[str, int]] = field(default_factory=dict)

    def watch(self, target: str, *, is_counted: bool) -> None:
        """Call it before any rank writes. A save inside another's is a part of that."""
        if not self.target:
            self.target, self.is_counted = target, is_counted
            self._before = _listing(targets.real_path(target)) if is_counted else {}

    def holds(self, path: str | None) -> bool:
        if path is None or not self.target:
            return False
        inside = path.startswith(os.path.join(targets.real_path(self.target), ""))
        return inside or (bool(self.folder) and os.path.basename(self.folder) in path)

    def final_name(self, path: str) -> str:
        """Where something in a hidden folder will be. Any other path is returned as it is."""
        if not self.folder or os.path.basename(self.folder) not in path:
            return spares.final_path(path)
        rest = path.partition(os.path.basename(self.folder))[2].lstrip("/" + os.sep)
        return os.path.join(self.home, rest) if rest else self.home

    def written(self) -> list[str]:
        """The checkpoint's files, also those that the trainer and the other ranks wrote."""
        found = set(self.traits)
        for path, now in (
            _listing(targets.real_path(self.target)).items() if self.is_counted else ()
        ):
            if path not in self._before and os.path.isdir(path):
                found.update(folders.files_in(path))
            elif now != self._before.get(path) and os.path.isfile(path):
                found.add(path)
        return sorted(found)


def _listing(folder: str) -> dict[str, dict[str, int]]:
    """Not of the folders in it, which may hold a data set."""
    listing = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not (entry.name.startswith(temporary_files.PREFIX) or entry.is_symlink()):
                with suppress(OSError):
                    listing[entry.path] = tracking.fingerprint(entry.path)
    return listing
