"""Deletes what `--keep` lets go, after a look at the disk for reasons not to."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from suresave import phrasing
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.protection.keep.step_series import Match
from suresave.protection.keep.tracking import SavedFile
from suresave.storage import folder_transaction, folders, targets

_NOTES = (".json", ".txt", ".md", ".jinja", ".model", ".py", ".yaml")
_POINTER = re.compile(r"latest|last_checkpoint|.*best.*", re.IGNORECASE)
_LONGEST_POINTER_BYTES = 4096


class Wanted:
    """What the trainer still has a use for: all that a link or a pointer leads to."""

    def __init__(self, checkpoints: Iterable[Match]) -> None:
        self._linked: set[str] = set()
        self._best_inodes: set[int] = set()
        self._words: set[str] = set()
        self.entries_searched = 0
        homes = {os.path.dirname(each.path) for each in checkpoints}
        for folder in homes | set(map(os.path.dirname, homes)):
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    self.entries_searched += 1
                    if entry.is_symlink():
                        self._linked.add(targets.real_path(entry.path))
                    elif _POINTER.fullmatch(entry.name):
                        self._read_pointer(entry)

    def __call__(self, checkpoint: Match) -> bool:
        if self._linked & checkpoint.paths:
            return True
        if os.path.basename(checkpoint.path) in self._words:
            return True
        with suppress(OSError):
            status = os.stat(checkpoint.path)
            return status.st_nlink > 1 and status.st_ino in self._best_inodes
        return False

    def _read_pointer(self, entry: os.DirEntry[str]) -> None:
        with suppress(OSError):
            if entry.is_file():
                self._best_inodes.add(entry.inode())  # a hard link, as timm makes
                if entry.stat().st_size <= _LONGEST_POINTER_BYTES:
                    with open(entry.path, encoding="utf-8", errors="replace") as file:
                        self._words.update(re.split(r"""[\s"',/\\]+""", file.read()))


def why_not_whole(
    checkpoint: Match,
    is_matched: Callable[[str], bool],
    is_unchanged: Callable[[SavedFile], bool],
) -> str | None:
    """Why a folder cannot go as a whole."""
    own = {file.path for file in checkpoint.files if is_unchanged(file)}
    if foreign := set(folders.files_in(checkpoint.path)) - own:
        return f"suresave did not write {_listed(foreign, checkpoint)} in it"
    # A scheduler's state or a tokenizer goes with the weights, but not the other way round.
    matched = [file.nbytes for file in checkpoint.files if is_matched(file.path)]
    small = min(max(matched, default=0), CHECKPOINT_FROM_BYTES)
    large = (f.path for f in checkpoint.files if f.nbytes >= small and not f.path.endswith(_NOTES))
    if unmatched := [path for path in large if not is_matched(path)]:
        return f"no glob matches {_listed(unmatched, checkpoint)} in it"
    return None


def delete(checkpoint: Match) -> int:
    """Returns the bytes that this frees."""
    nbytes = folders.tree_bytes(checkpoint.path)
    (folder_transaction.delete if checkpoint.is_folder else os.unlink)(checkpoint.path)
    return nbytes


def _listed(paths: Iterable[str], checkpoint: Match) -> str:
    return phrasing.listing(sorted(os.path.relpath(path, checkpoint.path) for path in paths))
