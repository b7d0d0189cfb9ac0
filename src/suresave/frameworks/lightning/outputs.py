"""Where a Trainer's checkpoints lie, and which of them are those of one call of `fit`."""

import glob
import itertools
import multiprocessing
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from suresave import events
from suresave.formats.pickle_nodes import Node, by_name
from suresave.repair.resume_choice import lightning_contents
from suresave.storage import folders, targets

KEY = "suresave"  # of our entry in a checkpoint
# `fit(ckpt_path="last")` takes the newest file whose name begins with "last".
OWN_NAME = "last-suresave-step={}"
_OWN_NAME = re.compile(OWN_NAME.format(r"(\d+)(-v\d+)?\."))
_NUMBERED = re.compile(r"version_(\d+)")


def local_path(path: object) -> str | None:
    """What a path means to Lightning, which reads it as fsspec does. None for a remote one."""
    text = str(path)
    if text.startswith(("file:", "local:", "~")):
        return str(import_module("fsspec.core").strip_protocol(text))
    return None if path is None or targets.is_url(text) or "::" in text else text


def savers(trainer: Any) -> list[Any]:
    """Its ModelCheckpoint callbacks."""
    return [c for c in trainer.checkpoint_callbacks if hasattr(c, "save_top_k")]


def active_savers(trainer: Any) -> list[Any]:
    return [saver for saver in savers(trainer) if saver.save_top_k or saver.save_last]


def step_of_own(path: str) -> int | None:
    """None if it is not a checkpoint that suresave asked for."""
    match = _OWN_NAME.match(os.path.basename(path))
    return int(match[1]) if match else None


@dataclass(frozen=True)
class Found:
    paths: list[str]  # this fit's
    version: str | None = None  # the logger's folder in which they lie
    of_later_fit: str | None = None
    of_other_run: str | None = None


class Output:
    """A fit is known by its folder, its `filename`, and how many such fits came before it."""

    def __init__(self, trainer: Any, *, has_new_version: bool) -> None:
        """After the callbacks' setup, at which Lightning settles on the folder."""
        self._savers = active_savers(trainer)
        self.saver = self._savers[0]
        self._version = None
        if has_new_version:
            version = trainer.loggers[0].version
            self._version = version if isinstance(version, str) else f"version_{version}"
        self.filename = str(self.saver.filename or "")
        self.number = self._count_fit() if trainer.is_global_zero else 0

    def _count_fit(self) -> int:
        """Run-wide, as `ddp_spawn` starts new processes for each fit."""
        script = multiprocessing.parent_process() or multiprocessing.current_process()
        place = _NUMBERED.sub("", self._moved(self.saver, "")) if self._version else self.folder
        topic = f"of {script.pid} in {place} as {self.filename}"
        return next(n for n in itertools.count() if events.is_first(f"fit {n} {topic}"))

    @property
    def folder(self) -> str:
        return str(self.saver.dirpath)

    def find(self) -> Found:
        """The newest attempt's checkpoints. Each start has a logger's folder of its own."""
        of_other_run = None
        for version in self._versions():
            fits = self._fits_in(version)
            if own := [path for path, fit in fits.items() if fit == self.number]:
                return Found(own, version)
            one_of = {fit: path for path, fit in fits.items()}
            of_other_run = one_of.pop(None, None) or of_other_run
            latest = max(filter(None, one_of), default=0)
            if latest > self.number and version is None:
                return Found([], of_later_fit=one_of[latest])
            if one_of and latest < self.number:  # what is older is another experiment's
                break
        return Found([], of_other_run=of_other_run)

    def own_files(self) -> list[str]:
        """Those in its folder that suresave asked for."""
        paths = (p for p in _files_of(self.saver, self.folder) if step_of_own(p) is not None)
        return [path for path in paths if self.is_of_this_fit(path)]

    def is_of_this_fit(self, path: str) -> bool:
        return self._fit_of(lightning_contents(path)) == self.number

    def folders_in(self, version: str | None) -> list[str]:
        return [self._moved(saver, version) for saver in self._savers]

    def move_to(self, homes: list[str]) -> None:
        """ModelCheckpoint forgets its best and its rotation if its folder has changed."""
        for saver, home in zip(self._savers, homes, strict=True):
            saver.dirpath = home

    def _fits_in(self, version: str | None) -> dict[str, int | None]:
        paths = sorted({p for s in self._savers for p in _files_of(s, self._moved(s, version))})
        fits = {path: self._fit_of(top) for path in paths if (top := lightning_contents(path))}
        latest = max(filter(None, fits.values()), default=0)
        return dict.fromkeys(paths, latest) | fits  # a damaged file is taken for the latest fit's

    def _fit_of(self, top: dict[str, Node]) -> int | None:
        """None for another run's, as when each fold is a process with a `filename` of its own."""
        entry = by_name(top.get(KEY))
        number = entry.get("fit", 0)
        is_ours = entry.get("filename", self.filename) == self.filename
        return number if is_ours and isinstance(number, int) else None

    def _versions(self) -> list[str | None]:
        home, version, _ = self._split(self.saver)
        if not version:
            return [None]
        home = (local_path(home) or os.curdir) + os.sep
        names = [name for name in folders.names_in(home) if os.path.isdir(home + name)]
        if _NUMBERED.fullmatch(self._version or ""):
            numbers = {name: int(m[1]) for name in names if (m := _NUMBERED.fullmatch(name))}
            return [*sorted(numbers, key=numbers.__getitem__, reverse=True)]
        return [*sorted(names, key=lambda name: os.path.getmtime(home + name), reverse=True)]

    def _split(self, saver: Any) -> tuple[str, str, str]:
        """Its folder before, at and after the name of this start's version, if it has that."""
        folder = str(saver.dirpath)
        name = rf"(?<![^/\\]){re.escape(self._version or '')}(?![^/\\])"
        match = re.fullmatch(f"(.*)({name})(.*)", folder) if self._version else None
        return (match[1], match[2], match[3]) if match else (folder, "", "")

    def _moved(self, saver: Any, version: str | None) -> str:
        before, own, after = self._split(saver)
        return before + (version if own and version is not None else own) + after


def _files_of(saver: Any, folder: str) -> Iterator[str]:
    local = local_path(folder)
    # A slash in the name of a metric makes a folder.
    for depth in range(str(saver.filename).count("/") + 1 if local else 0):
        pattern = os.path.join(glob.escape(str(local)), *"*" * depth, f"*{saver.FILE_EXTENSION}")
        for path in filter(os.path.exists, glob.glob(pattern)):
            yield targets.real_path(path)
