"""What a trainer's processes tell the uploader, which may be on another host of the same disk.

A look at the folder cannot show that a save is under way, or whether it was retention or the user
that deleted a checkpoint. Nothing here raises into a trainer.
"""

import functools
import hashlib
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from suresave import events, phrasing
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.storage import folders, targets

_REPORTS, _DISK, _SAVING = "reports", "disk", "saving-"
_KINDS = ("saved", "renamed", "rotated", "deleted", "failed")


def state_folder(folder: str, url: str) -> str:
    """Where it can be, beside `folder`: trainers clear their folder, or refuse one with files."""
    parent, name = os.path.split(folder)
    tag = hashlib.sha256(os.fsencode(f"{name}\0{url}")).hexdigest()[:12]
    beside, inside = (os.path.join(home, f".suresave.mirror-{tag}") for home in (parent, folder))
    if found := next(filter(os.path.isdir, (beside, inside)), None):
        return found
    is_fixed = os.path.ismount(folder) or not os.access(parent, os.W_OK) or folder == os.getcwd()
    return inside if is_fixed and os.path.isdir(folder) else beside


@dataclass
class News:
    """By name in the mirrored folder."""

    rotated: dict[str, float] = field(default_factory=dict)  # and when
    counted: set[str] = field(default_factory=set)  # saved under a rule of `--keep`
    checkpoints: set[str] = field(default_factory=set)  # by what was saved, whatever the name
    large: set[str] = field(default_factory=set)
    best: list[str | int] = field(default_factory=list)  # or by step
    failures: int = 0


class Reports:
    def __init__(
        self, folder: str, state: str, is_ruled: Callable[[str], bool] = lambda path: False
    ) -> None:
        """`folder` is a real path, and `is_ruled` says whether `--keep` matches one."""
        self._is_ruled = is_ruled
        self.folder = folder
        self.state = state
        self.news = News()
        self._read_bytes = 0

    def name_of(self, path: str) -> str | None:
        """None for what lies outside the folder."""
        home, name = os.path.split(path)
        path, top = os.path.join(os.path.realpath(home), name), os.path.join(self.folder, "")
        path = targets.without_long_prefix(path)
        is_inside = os.path.normcase(path).startswith(os.path.normcase(top))
        return path[len(top) :].replace(os.sep, "/") if is_inside else None

    def tell(self, event: events.Event) -> None:
        if event.kind not in _KINDS:
            return
        details = event.details
        name = self.name_of(details.get("source") or details.get("path") or os.sep)
        if name is None and event.kind != "failed":
            return
        line: dict[str, object] = {"kind": event.kind, "time": event.time, "name": name}
        if event.kind == "saved":
            best = [self.name_of(b) if isinstance(b, str) else b for b in details.get("best", ())]
            line |= {"best": best, "is_large": details["nbytes"] >= CHECKPOINT_FROM_BYTES}
            line |= {"is_checkpoint": _is_checkpoint(details)}
        if event.kind in ("saved", "renamed"):
            paths = [details["path"], *(file["path"] for file in details.get("files", ()))]
            line |= {"counted": self.name_of(paths[0]) if any(map(self._is_ruled, paths)) else None}
        with suppress(OSError), open(os.path.join(self.state, _REPORTS), "ab") as file:
            file.write(f"\n{json.dumps(line)}\n".encode())

    def tell_saving(self, path: str | None) -> None:
        """None when this process has no save under way, and "" for one whose path is unknown."""
        marker = os.path.join(self.state, f"{_own_markers()}{os.getpid()}")
        with suppress(OSError, ValueError):
            if path is None:
                os.unlink(marker)
            elif (name := path and self.name_of(os.path.abspath(path))) is not None:
                with open(marker, "wb") as file:
                    file.write(os.fsencode(name))

    def saving(self) -> list[str]:
        """The names of the saves that are under way, or whose processes have died in them."""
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
                told = json.loads(line)
                news.counted.update(filter(None, [told.get("counted")]))
                if told["kind"] == "failed":
                    news.failures += 1
                elif told["kind"] == "saved":
                    news.best = list(filter(None, told["best"])) or news.best
                    news.checkpoints.update([told["name"]] if told["is_checkpoint"] else ())
                    news.large.update([told["name"]] if told["is_large"] else ())
                else:
                    news.rotated[told["name"]] = told["time"]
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


def _is_checkpoint(save: dict[str, Any]) -> bool:
    """A ZIP or a pickle is reported only if it was taken for one."""
    has_state = any(file["traits"]["has_optimizer"] for file in save.get("files", ()))
    return bool(save.get("has_weights") or has_state or save["path"].endswith((".zip", ".pkl")))


def warn_if_outside(mirrored: list[Reports], event: events.Event) -> None:
    path, nbytes = event.details.get("path", ""), event.details.get("nbytes", 0)
    is_checkpoint = (
        event.kind == "saved" and nbytes >= CHECKPOINT_FROM_BYTES and os.path.isabs(path)
    )
    if is_checkpoint and not any(each.name_of(os.path.join(path, "x")) for each in mirrored):
        covered = phrasing.listing(sorted({each.folder for each in mirrored}))
        words = f"{path} is not mirrored, as it lies outside {covered}."
        events.warning("mirror-remark", words, once="outside the mirror")


@functools.cache
def _own_markers() -> str:
    return f"{_SAVING}{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
