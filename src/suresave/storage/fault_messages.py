"""Turns an OSError into our error, with words: the cause, the numbers, and what to do next."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from suresave import phrasing
from suresave.errors import SUMMARIES, Cause, CheckpointError, StorageError
from suresave.storage import faults, temporary_files, volumes
from suresave.storage.os import system

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_SLACK_BYTES = 1_000_000  # a file takes whole blocks, and some more to list them

_ADVICE: dict[Cause, str] = {
    "quota-exceeded": "Delete files of yours on this volume, or ask for a larger quota.",
    "file-too-large": "Check `ulimit -f`, or save to another disk: FAT32 ends at 4 GiB a file.",
    "permission-denied": "Change the permissions, or save to another folder.",
    "bad-path": "Correct the path.",
    "file-locked": "Close the viewer, sync client or scanner that holds it, or use another name.",
    "rename-refused": "Save elsewhere. In a container, mount the folder and not the file.",
    "storage-lost": "Check the mount, the cable and the system's log, or save to another disk.",
    "host-memory": "Free some memory.",
    "unclassified": "Go by the system's words: suresave knows no more about this error.",
}


@dataclass(frozen=True)
class Explanation:
    headline: str
    facts: str
    advice: str

    def message(self, *fate: str | None, ending: str = "") -> str:
        """`fate` says what has become of the previous file, and of the new one."""
        return "\n".join(filter(None, (self.headline, self.facts, *fate, self.advice + ending)))


@contextmanager
def naming_the_cause(
    shown: str, path: str, nbytes: int = 0, verb: str = "save", fate: str = ""
) -> Iterator[None]:
    """Raises an OSError from the block as our error."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        message = explain(error, shown, path, nbytes, verb).message(fate)
        raise faults.as_checkpoint_error(error, message, shown) from error


def nothing_overwritten(path: str) -> str:
    ending = ": the previous file is unchanged." if os.path.isfile(path) else "."
    return f"Nothing was overwritten{ending}"


def explain(
    error: OSError, shown: str, path: str | None, nbytes: int, verb: str = "save"
) -> Explanation:
    """Why `nbytes` could not be saved at `path`, which the caller calls `shown`."""
    cause = faults.cause_of(error)
    headline = f"Cannot {verb} {shown}: {SUMMARIES[cause]} ({error.strerror or error})."
    size = phrasing.size(nbytes)
    if error.errno == errno.EPIPE:
        return Explanation(headline, "The pipe's reader has gone.", "Find out why it ended.")
    if isinstance(error, faults.TooLarge):
        return Explanation(headline, f"It needs {size}, and {error.limit}.", error.advice)
    if isinstance(error, faults.MountLost):
        facts = "It held this folder earlier in the run. Its bare mount point is on another disk."
        return Explanation(headline, facts, "Mount it again, or save to another folder.")
    if path is None:
        return Explanation(headline, f"It needs {size}.", _ADVICE.get(cause, "Make room for it."))
    folder = os.path.dirname(path)
    if cause == "disk-full":
        return Explanation(headline, *_full_disk(error, path, nbytes))
    if cause == "bad-path" and error.errno == errno.ENOENT and not os.path.isdir(folder):
        return Explanation(headline, f"The folder {folder} does not exist.", "Create it first.")
    if isinstance(error, faults.TryAgain) and error.errno == errno.ENOENT:
        return Explanation(
            headline,
            f"The new file vanished from {folder} before it got its name.",
            f"Keep a cleaner or a sync client away from {temporary_files.PREFIX}* files there.",
        )
    if isinstance(error, faults.FileHeld) and _is_mapped_here(path):
        return Explanation(
            headline,
            "This very process has it mapped, as after a load with mmap=True or by safetensors.",
            "Load it without mapping, or save under another name.",
        )
    facts = ""
    if cause == "quota-exceeded":
        needed = size if nbytes else "room"
        facts = f"It needs {needed} on {volumes.mount_point(folder)}.{_earlier_checkpoints(path)}"
    elif cause == "file-too-large":
        facts = f"It needs {size} in one file on {volumes.mount_point(folder)}."
    elif error.errno in (errno.EIO, errno.ESPIPE) and volumes.kind_of(folder).startswith("fuse."):
        facts = "A cloud drive gives the same error when it is full, whatever free space it shows."
    elif error.errno == errno.ENOTCONN:
        facts = f"{volumes.lost_mount(folder) or _dead_mount(folder)} does not answer."
    elif error.errno == errno.EROFS:
        facts = f"{volumes.mount_point(folder)} is mounted read-only."
    elif cause == "permission-denied" and os.path.exists(path) and not os.access(path, os.W_OK):
        facts = "The file that is there is read-only."
    elif cause == "permission-denied":
        facts = f"A safe save creates a new file in {folder}, which this user may not do."
    return Explanation(headline, facts, _ADVICE[cause])


def _dead_mount(folder: str) -> str:
    """One whose server has gone no longer looks like a mount point, but is the first to fail."""
    for path in map(str, (*reversed(Path(folder).parents), folder)):
        try:
            shutil.disk_usage(path)  # which no cache answers
        except OSError as error:
            if error.errno == errno.ENOTCONN:
                return path
            break
    return volumes.mount_point(folder)


def _is_mapped_here(path: str) -> bool:
    try:
        return system.is_mapped(os.stat(path))
    except OSError:
        return False


def _full_disk(error: OSError, path: str, nbytes: int) -> tuple[str, str]:
    folder = os.path.dirname(path)
    volume, free = volumes.mount_point(folder), volumes.free_bytes(folder)
    if volumes.lacks_inodes(error, volume):  # the folder may be what could not be made
        return f"{volume} has no inodes left for a new file.", "Delete some files, of any size."
    if not nbytes:
        return f"{volume} has no room for a new name.", "Free some space."
    size = phrasing.size(nbytes)
    if free is None or free >= nbytes + _SLACK_BYTES:
        shown_free = "does not say what is" if free is None else f"shows {phrasing.size(free)}"
        return (
            f"It needs {size}. {volume} {shown_free} free, and refused it: a quota, a full storage "
            f"server or a cloud drive's bin may be the limit.{_earlier_checkpoints(path)}",
            f"Free {size}.",
        )
    facts = f"It needs {size} and {volume} has {phrasing.size(free)} free."
    if free >= nbytes:
        facts += " That leaves too little for the file system's own records."
    elif volumes.holds_one_copy_only(path, nbytes):
        facts += (
            " The disk has room for one copy but not two, and the previous file stays until the"
            " new one is whole."
        )
    missing = phrasing.size(max(nbytes - free, _SLACK_BYTES))
    return facts + _earlier_checkpoints(path), f"Free {missing}."


def _earlier_checkpoints(path: str) -> str:
    folder, name = os.path.split(path)
    if temporary_files.PREFIX in folder:  # the files beside it are parts of the same checkpoint
        return ""
    suffixes = (*_CHECKPOINT_SUFFIXES, os.path.splitext(name)[1] or name)
    try:
        with os.scandir(folder) as entries:
            found = [
                (entry.stat().st_mtime, entry.name, entry.stat().st_size)
                for entry in entries
                if entry.name.endswith(suffixes) and entry.is_file(follow_symlinks=False)
            ]
    except OSError:
        return ""
    found = [entry for entry in found if entry[2]]
    if all(other == name for _, other, _ in found):
        return ""
    total = phrasing.size(sum(nbytes for _, _, nbytes in found))
    return (
        f" {phrasing.count(len(found), 'earlier checkpoint')} in {folder} "
        f"{'takes' if len(found) == 1 else 'take'} {total}; the newest is {max(found)[1]}."
    )


def read_error(error: OSError, shown: str, verb: str = "load") -> StorageError:
    summary = SUMMARIES[faults.cause_of(error)]
    if error.errno == errno.ENOENT:
        summary = "there is no such file"
    message = f"Cannot {verb} {shown}: {summary} ({error.strerror})."
    return faults.as_checkpoint_error(error, message, shown)
