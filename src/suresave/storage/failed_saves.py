"""What a folder's save had written when it failed. Stock code leaves that too, and it may be the
only copy of the weights. It gets a name that no resume takes, and only the newest stays.
"""

import json
import os
import re
import time
from contextlib import suppress

from suresave import events, phrasing
from suresave.storage import folders, temporary_files, volumes
from suresave.storage.os import system

# Without the checkpoint's own name or number, for which a script's resume may search.
NAME = "failed-save"
# An empty file in it, which shows that we made the folder, and when.
_FAILED, _KILLED = f"{temporary_files.PREFIX}failed", f"{temporary_files.PREFIX}killed"
_NOTES = re.compile(r".*\.(json|txt|md|jinja)")
_CLOCK_TICK_SECONDS, _MOST_TICKS = 0.005, 10


def keep(hidden: str, relative: str, *, was_killed: bool) -> str | None:
    """Bring the whole files of a hidden folder into view. Returns where they are, if any.

    `relative` leads from it to the checkpoint's own folder.
    """
    home, source = os.path.dirname(hidden), os.path.normpath(os.path.join(hidden, relative))
    if was_killed or not os.path.isdir(source) or _has_files_beside(source, hidden):
        source = hidden
        while len(names := folders.names_in(source)) == 1:
            if not os.path.isdir(inner := os.path.join(source, names[0])):
                break
            source = inner
    with suppress(OSError):
        _remove_cut_files(source)
        files, earlier = folders.files_in(source), found_in(home)
        kept = None
        # A config alone does not take the place of weights.
        if files and not (earlier and all(map(_NOTES.fullmatch, files))):
            with suppress(OSError):  # without the mark it merely stays for good
                open(os.path.join(source, _KILLED if was_killed else _FAILED), "wb").close()
            with suppress(OSError):
                folders.flush_tree(source)
            kept = _publish(source, home, earlier)
        temporary_files.discard(hidden)
        if kept is not None:
            return kept
    return source if folders.files_in(source) else None


def describe(kept: str) -> str:
    return (
        f"What that save had written is in {kept} ({phrasing.size(folders.tree_bytes(kept))}). "
        "No resume takes it. To keep it, rename it: else it goes when its room is needed."
    )


def note_commit(home: str) -> None:
    """A run that is killed again and again must not leave something behind each time."""
    for folder in found_in(home):
        if os.path.exists(os.path.join(folder, _KILLED)):
            _delete(folder)


def found_in(home: str) -> list[str]:
    paths = (os.path.join(home, name) for name in folders.names_in(home) if name.startswith(NAME))
    return [path for path in paths if _mark_of(path) and not os.path.islink(path)]


def give_way(folder: str, nbytes: int) -> bool:
    """Delete those near `folder` if that makes room for `nbytes` there. True if any went."""
    outside, is_hidden, _ = folder.partition(os.sep + temporary_files.PREFIX)
    homes = [outside] if is_hidden else {folder, os.path.dirname(folder)}
    try:
        device = os.stat(folder).st_dev
        found = [
            path for home in homes for path in found_in(home) if os.stat(path).st_dev == device
        ]
    except OSError:
        return False
    freed = sum(map(folders.tree_bytes, found))
    if not found or volumes.shows_less_than(folder, nbytes - freed):
        return False
    for path in found:
        _delete(path)
        events.warning(
            "left-over",
            f"Deleted what a failed save had left in {path}, as its room is needed.",
            path=path,
        )
    return not any(map(_mark_of, found))


def _publish(source: str, home: str, earlier: list[str]) -> str:
    others = [e.path for e in os.scandir(home) if e.is_dir() and not e.name.startswith((".", NAME))]
    for folder in earlier:
        _delete(folder)
    path = os.path.join(home, NAME)
    if os.path.lexists(path):
        path += f"-{os.urandom(3).hex()}"
    os.rename(source, path)
    with suppress(OSError):
        system.flush_folder(home)
        _step_behind(path, max(others, key=os.path.getctime, default=None))
    return path


def _step_behind(path: str, newest: str | None) -> None:
    """Accelerate's examples resume from the folder that changed last, whatever its name."""
    if newest is not None:
        status = os.stat(newest)
        os.utime(path, (status.st_mtime - 1,) * 2)
        for _ in range(_MOST_TICKS):
            time.sleep(_CLOCK_TICK_SECONDS)
            os.utime(newest, ns=(status.st_atime_ns, status.st_mtime_ns))  # moves its ctime alone
            if os.path.getctime(newest) > os.path.getctime(path):
                break


def _mark_of(folder: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, m) for m in (_FAILED, _KILLED))), None)


def _delete(folder: str) -> None:
    """What someone has added or changed since stays, and the folder is then theirs."""
    with suppress(OSError):
        if mark := _mark_of(folder):
            made = _changed_ns(mark)
            for path in folders.files_in(folder):
                if path != mark and _changed_ns(path) <= made:
                    os.unlink(path)
            os.unlink(mark)
            for each, _, _ in os.walk(folder, topdown=False):
                with suppress(OSError):
                    os.rmdir(each)


def _changed_ns(path: str) -> int:
    status = os.lstat(path)
    return max(status.st_mtime_ns, status.st_ctime_ns)


def _has_files_beside(source: str, hidden: str) -> bool:
    return len(folders.files_in(hidden)) > len(folders.files_in(source))


def _remove_cut_files(top: str) -> None:
    for path in folders.files_in(top):
        if temporary_files.PREFIX in os.path.relpath(path, top) or _is_cut(path):
            os.unlink(path)


def _is_cut(path: str) -> bool:
    """Those that took the write path are whole or absent. A trainer writes its JSON itself."""
    if path.endswith(".json"):
        try:
            with open(path, encoding="latin-1") as file:  # takes any bytes
                json.load(file)
        except ValueError as error:
            # Only if the parser ran out of input. Any other dialect or encoding may be whole.
            return isinstance(error, json.JSONDecodeError) and (
                error.pos == len(error.doc) or error.msg.startswith("Unterminated string")
            )
    return not os.lstat(path).st_size
