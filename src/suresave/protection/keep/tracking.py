"""Where the files that a run wrote are now. Trainers rename them, link them and delete them."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice

from suresave.protection.keep.traits import Traits
from suresave.protection.run_log import Entry
from suresave.storage import volumes

_MOST_ENTRIES_SEARCHED = 20_000  # beyond the file's own folder


@dataclass(frozen=True)
class SavedFile:
    path: str
    origin: str  # where the save put it
    order: int  # of the saves: neither clocks nor names can be trusted with that
    nbytes: int
    time: float
    writer: str = ""  # the rank, or its name within a checkpoint that is a folder
    traits: Traits = field(default=Traits(), compare=False)
    best: frozenset[str | int] = field(default=frozenset(), compare=False)  # the trainer's, by then
    attempt: str = ""  # which start of the trainer wrote it


def fingerprint(path: str) -> dict[str, int]:
    """What an event must hold for its file to be known again."""
    status = os.stat(path)
    return {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "inode": status.st_ino}


class Tracker:
    def __init__(self, is_final_name: Callable[[str], bool] = lambda path: False) -> None:
        """A file that leaves a final name is followed only on proof, never by resemblance."""
        self._is_final_name = is_final_name
        self._names: dict[int, dict[str, Entry]] = {}  # each with the fingerprint that it had there
        self._links_sought: dict[int, int] = {}
        self._deleted: set[int] = set()
        self._listings: dict[str, dict[int, list[str]]] = {}
        self.entries_searched = 0  # by the latest `locate`

    def locate(
        self, saves: Sequence[Entry] | Mapping[int, Entry], orders: Iterable[int]
    ) -> list[SavedFile]:
        """Every name that the files of these saves have now. A changed file is ours no longer."""
        files, self.entries_searched = {}, 0
        for order in orders:
            save = saves[order]
            for path in self._locate(order, save):
                files[path] = SavedFile(
                    path,
                    save["path"],
                    order,
                    save["size"],
                    save["time"],
                    save["writer"],
                    save["traits"],
                    save["best"],
                    save["attempt"],
                )
        self._listings.clear()
        return list(files.values())

    def is_unchanged(self, file: SavedFile) -> bool:
        """Whether a file that was located is still the one that its save wrote."""
        seen = self._names[file.order].get(file.path)
        return seen is not None and _status_if_unchanged(file.path, seen) is not None

    def note_deletion(self, order: int) -> None:
        """From now on, a file that only resembles this one is a copy, and not its new name."""
        self._deleted.add(order)

    def _locate(self, order: int, save: Entry) -> list[str]:
        known = self._names.get(order, {save["path"]: save})
        statuses = {path: _status_if_unchanged(path, seen) for path, seen in known.items()}
        found = {path: known[path] for path, status in statuses.items() if status}
        links = max((status.st_nlink for status in statuses.values() if status), default=0)
        if len(found) < len(known) or links > self._links_sought.get(order, 1):
            self._links_sought[order] = max(links, 1)
            path, seen = next(iter(known.items()))
            was_only_name = order in self._deleted and len(known) == 1  # so no need to search
            if not (was_only_name or (found and len(found) >= links)):
                for other in self._paths_by_inode(os.path.dirname(path)).get(seen["inode"], ()):
                    if _status_if_unchanged(other, seen):
                        found[other] = seen
            if not (found or order in self._deleted or self._is_final_name(path)):
                found = _renamed_on_fuse(path, seen)
        if known and not found and volumes.lost_mount(next(iter(known))):
            return []  # it is looked for again when the mount is back
        self._names[order] = found
        return list(found)

    def _paths_by_inode(self, folder: str) -> dict[int, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            for entry in _entries_near(folder):
                self.entries_searched += 1
                with suppress(OSError):
                    listing.setdefault(entry.inode(), []).append(entry.path)
        return self._listings[folder]


def has_moved(save: Entry) -> bool:
    """Whether its file has left its place, or has got another name."""
    status = _status_if_unchanged(save["path"], save)
    return status is None or status.st_nlink > 1


def _status_if_unchanged(path: str, seen: Entry) -> os.stat_result | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    # Some mounts make up inode numbers, so at its own path the size and the time must do.
    is_same = (
        stat.S_ISREG(status.st_mode)
        and (status.st_size, status.st_mtime_ns) == (seen["size"], seen["mtime_ns"])
        and (status.st_ino == seen["inode"] or path == seen["path"])
    )
    return status if is_same else None


def _renamed_on_fuse(path: str, seen: Entry) -> dict[str, Entry]:
    """FUSE servers list no inode numbers, and a rename may change a file's number."""
    folder, name = os.path.split(path)
    kind = volumes.kind_of(folder) or volumes.kind_of(os.path.dirname(folder))
    if not kind.startswith("fuse"):
        return {}
    # A copy may have the same time too, so the time counts only if the file has left its place.
    time_tells = seen["mtime_ns"] % 1_000_000_000 != 0 and not os.path.lexists(path)
    matches = {}
    for entry in _entries_near(folder):
        # Each look may be a request over the network. Either the file or its folder has moved.
        if entry.name == name or os.path.dirname(entry.path) == folder:
            with suppress(OSError):
                now = fingerprint(entry.path)
                same = {key for key in now if now[key] == seen[key]}
                if entry.is_file(follow_symlinks=False) and (
                    same == now.keys() or (same == {"size", "mtime_ns"} and time_tells)
                ):
                    matches[entry.path] = {"path": entry.path, **now}
    return matches if len(matches) == 1 else {}  # of two, one is a copy


def _entries_near(folder: str) -> Iterator[os.DirEntry[str]]:
    """In the folder, in those below it, and in its parent and siblings: it may be renamed too."""
    own = list(_entries(folder))

    def further() -> Iterator[os.DirEntry[str]]:
        yield from _below(own)
        beside = [entry for entry in _entries(os.path.dirname(folder)) if entry.path != folder]
        yield from beside
        yield from _below(beside)

    return chain(own, islice(further(), _MOST_ENTRIES_SEARCHED))


def _below(entries: list[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(entry.path)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from entries
    except OSError:
        return
