"""What a trainer's processes tell the uploader, which may be on another host of the same disk.

A look at the folder cannot show that a save is under way, or whether it was retention or the user
that deleted a checkpoint. Nothing here raises into a trainer.
"""

import functools
import hashlib
import json
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field

from suresave import events, phrasing
from suresave.storage import folders

_REPORTS, _DISK, _SAVING = "reports", "disk", "saving-"
_KINDS = ("saved", "renamed", "rotated", "deleted", "failed")
_NOTEWORTHY_BYTES = 1_000_000


def state_folder(folder: str, url: str) -> str:
    """Where it can be, beside `folder`: trainers refuse an output folder that is not empty."""
    parent, name = os.path.split(folder)
    tag = hashlib.sha256(os.fsencode(f"{name}\0{url}")).hexdigest()[:12]
    beside, inside = (os.path.join(home, f".suresave.mirror-{tag}") for home in (parent, folder))
    if os.path.isdir(beside) or not os.path.isdir(folder):
        return beside
    is_fixed = os.path.ismount(folder) or not os.access(parent, os.W_OK)
    return inside if is_fixed or folders.names_in(folder) else beside


@dataclass
class News:
    """By name in the mirrored folder."""

    rotated: dict[str, float] = field(default_factory=dict)  # and when
    by_count: set[str] = field(default_factory=set)  # those of them that `--keep` has deleted
    with_weights: set[str] = field(default_factory=set)
    best: list[str | int] = field(default_factory=list)  # or by step
    failures: int = 0


class Reports:
    def __init__(self, folder: str, state: str) -> None:
        """`folder` is a real path."""
        self.folder = folder
        self.state = state
        self.news = News()
        self._read_bytes = 0

    def name_of(self, path: str) -> str | None:
        """None for what lies outside the folder."""
        home, name = os.path.split(path)
        path, top = os.path.join(os.path.realpath(home), name), os.path.join(self.folder, "")
        path = path.removeprefix("\\\\?\\")
        is_inside = os.path.normcase(path).startswith(os.path.normcase(top))
        return path[len(top) :].replace(os.sep, "/") if is_inside else None

    def tell(self, event: events.Event) -> None:
        if event.kind not in _KINDS:
            return
        details = event.details
        name = self.name_of(details.get("source") or details.get("path") or os.sep)
        if name is not None or event.kind == "failed":
            best = [self.name_of(b) if isinstance(b, str) else b for b in details.get("best", ())]
            line = [event.kind, event.time, name, bool(details.get("has_weights")), best]
            with suppress(OSError), open(os.path.join(self.state, _REPORTS), "ab") as file:
                file.write(f"\n{json.dumps(line)}\n".encode())

    def tell_saving(self, path: str | None) -> None:
        """None when this process has no save under way, and "" for one whose path is unknown."""
        marker = os.path.join(self.state, f"{_own_markers()}{os.getpid()}")
        with suppress(OSError):
            if path is None:
                os.unlink(marker)
            else:
                with open(marker, "wb") as file:
                    file.write(os.fsencode(path))

    def saving(self) -> list[str]:
        """The paths of the saves that are under way, or whose processes have died in them."""
        found = []
        for name in folders.names_in(self.state):
            if name.startswith(_SAVING):
                with suppress(OSError), open(os.path.join(self.state, name), "rb") as file:
                    found.append(os.fsdecode(file.read()))
        return found

    def forget_saving(self, *, on_all_hosts: bool = False) -> None:
        for name in folders.names_in(self.state):
            if name.startswith(_SAVING if on_all_hosts else _own_markers()):
                with suppress(OSError):
                    os.unlink(os.path.join(self.state, name))

    def has_news(self) -> bool:
        with suppress(OSError):
            return os.path.getsize(os.path.join(self.state, _REPORTS)) > self._read_bytes + 1
        return False

    def catch_up(self) -> bool:
        """Whether there is news."""
        data, news = b"", self.news
        with suppress(OSError), open(os.path.join(self.state, _REPORTS), "rb") as file:
            if os.fstat(file.fileno()).st_size < self._read_bytes:
                self._read_bytes = 0
            file.seek(self._read_bytes)
            data = file.read().rpartition(b"\n")[0]
        self._read_bytes += len(data)
        for line in filter(None, data.split(b"\n")):
            with suppress(ValueError):  # a full disk has cut it short
                kind, time, name, has_weights, best = json.loads(line)
                if kind == "failed":
                    news.failures += 1
                elif kind == "saved":
                    news.best = list(filter(None, best)) or news.best
                    news.with_weights.update([name] if has_weights else ())
                else:
                    news.rotated[name] = time
                    news.by_count.update([name] if kind == "deleted" else ())
        return bool(data)

    def disk(self) -> str:
        """Equal for those who see the same folder. Call it first under the lock of the start."""
        path = os.path.join(self.state, _DISK)
        with suppress(FileNotFoundError), open(path) as file:
            if known := file.read():
                return known
        with open(path, "w") as file:
            file.write(new := os.urandom(8).hex())
        return new


def warn_if_outside(mirrored: list[Reports], event: events.Event) -> None:
    path, nbytes = event.details.get("path", ""), event.details.get("nbytes", 0)
    is_checkpoint = event.kind == "saved" and nbytes >= _NOTEWORTHY_BYTES and os.path.isabs(path)
    if is_checkpoint and not any(each.name_of(os.path.join(path, "x")) for each in mirrored):
        covered = phrasing.listing(sorted({each.folder for each in mirrored}))
        words = f"{path} is not mirrored, as it lies outside {covered}."
        events.warning("mirror-remark", words, once="outside the mirror")


@functools.cache
def _own_markers() -> str:
    return f"{_SAVING}{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
