"""Stops a trainer that should resume, and is about to save without having read a checkpoint.

Every process notes in the run's log which checkpoints it reads. Before a save, those are compared
with what is there from before this attempt. In doubt the save goes ahead, with a warning.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from traceback import walk_stack
from types import ModuleType
from typing import Any, NoReturn

from suresave import events, phrasing
from suresave.distributed.guard import exits
from suresave.formats import recognition
from suresave.formats.names import read_name, series_key
from suresave.protection import deletions, hooking, pending, stopping
from suresave.protection.hooking import Call, Seam
from suresave.protection.protected_run import Run
from suresave.protection.run_log import Entry
from suresave.storage import folders, targets, temporary_files

# The words of a name
_LATEST = {"last", "latest", "resume"}
_PROGRESS = _LATEST | {"checkpoint", "checkpoints", "ckpt", "ckpts", "snapshot", "best"}
_PROGRESS |= {"epoch", "step", "steps", "iter", "iteration", "distcp"}
_MODEL = {"model", "weights", "state", "net", "policy", "agent", "keras", "safetensors"}
_FILLER = {"pt", "pth", "bin", "tar", "gz", "zip", "pkl", "npy", "npz", "final", "pytorch", "dict"}
_START = re.compile(r"pretrain\w*|base|init\w*|backbone|teacher|hub|caches?")
_DOWNLOAD = re.compile(r"download|urlretrieve|^_?fetch")  # of a function
# The keys in a state, or in the head of its file
_OF_A_MODEL = re.compile(rb"\.weight|param_groups|state_dict")
_OF_A_RUN = re.compile(rb"step|epoch|(?<!wr)iter|optim")
_OF_EITHER = re.compile(rb"weight|bias|model|" + _OF_A_RUN.pattern)
_TENSOR = re.compile(rb"_rebuild_|_reconstruct|data_offsets|/data\.pkl.*__torch__", re.DOTALL)
_HEAD_BYTES, _MOST_KEYS, _MOST_SERIES = 1 << 16, 256, 1000

watch: "Watch | None" = None  # None where nothing is to be checked, or not any more


def begin(run: Run) -> None:
    global watch
    if run.settings.goes_on:
        watch = Watch(run)


def before_save(target: Any, state: object = None, *, is_folder: bool = False) -> None:
    """`target` is a path or an open file. `state` is None where only the name is known."""
    if watch is not None:
        path: Any = target if targets.is_path(target) else getattr(target, "name", None)
        path = target.path if isinstance(target, targets.PathTarget) else path
        if targets.is_path(path):
            watch.before_save(os.fsdecode(path), state, is_folder)


def before_move(source: str, target: str) -> None:
    """A rename, a link or a copy. It is a save if this attempt has written `source`."""
    if watch is not None:
        watch.before_move(source, target)


def watch_saves(saving: ModuleType, run: Run) -> list[tuple[Seam, Callable[[Run, Call], Any]]]:
    """For a program that calls `suresave.save` itself."""

    def save(parameter: str, run: Run, call: Call) -> Any:
        before_save(call[parameter], call["obj"])
        return call.proceed()

    names = {"save": "f", "save_async": "path"} if run.settings.goes_on else {}
    return [(hooking.find(saving, name), partial(save, each)) for name, each in names.items()]


def trust_the_trainer() -> None:
    """A known trainer's adapter has looked into the folder: what it left there is no checkpoint."""
    if watch is not None:
        watch.looks_at_the_disk = False


class Watch:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.looks_at_the_disk = True
        attempt = run.settings.start_id
        self._is_restart = attempt != "0.0"
        if events.is_first(f"attempt {attempt}"):
            events.record("began", attempt=attempt)
        starts = (each["time"] for each in run.log.of_kind("began") if each["attempt"] == attempt)
        self._began = next(starts, time.time())
        # Now, as the trainer may move them aside before it saves.
        self._logged = _still_there(e for e in run.log.entries() if e["time"] < self._began)
        self._logged_series = set(map(series_key, self._logged))
        self._moved: dict[str, os.stat_result] = {}  # old ones that got another name
        self._copies: set[str] = set()  # of those
        self._cleared: set[tuple[str, ...]] = set()
        self._last_noted: object = None  # DCP loads each item of a file by itself

    def note_read(self, path: str, *, has_failed: bool | None) -> None:
        """With None it was only opened. A later word on a file overrules an earlier one."""
        with pending.own_calls(), suppress(OSError, ValueError):
            real = targets.real_path(path)
            if (real, has_failed) == self._last_noted or temporary_files.PREFIX in real:
                return
            if _is_among(real, self._logged) or _holds_a_checkpoint(path):
                self._last_noted = real, has_failed
                status = os.stat(real)
                events.record(
                    "read",
                    path=real,
                    has_failed=_is_cut(real) if has_failed is None else has_failed,
                    nbytes=status.st_size,
                    changed=max(status.st_mtime, status.st_ctime),
                )

    def before_move(self, source: str, target: str) -> None:
        with pending.own_calls(), suppress(OSError, ValueError):
            real, is_folder = targets.real_path(source), os.path.isdir(source)
            if os.stat(real).st_mtime < self._began or real in self._copies:
                if found := _with_status([real]):
                    self._moved |= found
                    self._copies.add(targets.real_path(target))
            elif not is_folder or _with_status([real]):
                self.before_save(target, None, is_folder, source)

    def before_save(self, shown: str, state: object, is_folder: bool, source: str = "") -> None:
        global watch
        if temporary_files.PREFIX in shown or not self._run.settings.goes_on:
            return
        with pending.own_calls(), suppress(OSError, ValueError):
            path = targets.real_path(shown)
            if (key := series_key(path)) in self._cleared:
                return
            if not self._is_checkpoint(path, state, is_folder, source) or _is_downloading():
                return
            now = [each for each in self._run.log.entries() if each["time"] >= self._began]
            if any(each["kind"] == "resumed" for each in now):
                watch = None
            elif earlier := self._logged or self._on_the_disk(path, now):
                self._judge(shown, is_folder, earlier, now)
                watch = None
            elif len(self._cleared) < _MOST_SERIES:
                self._cleared.add(key)
            else:
                watch = None

    def _is_checkpoint(self, path: str, state: object, is_folder: bool, source: str) -> bool:
        if is_folder:
            return not _is_a_start(path, b"")
        if _tells_of_a_checkpoint(path, _head_of(source) if source else _keys_of(state)):
            return True
        return _holds_a_checkpoint(path) or series_key(path) in self._logged_series

    def _on_the_disk(self, path: str, now: list[Entry]) -> dict[str, os.stat_result]:
        """The checkpoints from before this attempt that a save would replace, or continue."""
        if not self.looks_at_the_disk:
            return {}
        folder, name = os.path.split(path)
        homes = [folder]
        if read_name(os.path.basename(folder)).step and _words(folder) & _PROGRESS:
            homes = _series_of(folder)  # step_100/model.pt
        series = read_name(name).series
        found = [each for home in homes for each in _series_of(os.path.join(home, name))]
        own = {each["path"] for each in now if each["kind"] in ("saved", "renamed")}
        old = _with_status(each for each in found if not _is_among(each, own))
        old |= {
            each: status
            for each, status in self._moved.items()
            if (os.path.dirname(each), read_name(os.path.basename(each)).series) == (folder, series)
        }
        return {each: status for each, status in old.items() if status.st_mtime < self._began}

    def _judge(
        self, shown: str, is_folder: bool, earlier: dict[str, os.stat_result], now: list[Entry]
    ) -> None:
        last_words = {(e["pid"], e["path"]): e for e in now if e["kind"] == "read"}.values()
        reads = [each for each in last_words if not each["has_failed"]]
        verdicts = {each["path"]: self._is_resume(each, earlier) for each in reads}
        if any(verdicts.values()):
            return
        newest = max(earlier, key=lambda path: earlier[path].st_mtime)
        doubtful = [path for path, verdict in verdicts.items() if verdict is None]
        if self.looks_at_the_disk and stopping.current():  # the script has named one itself
            doubtful += [
                p for p in verdicts if (_words(p) | _words(os.path.dirname(p))) & _PROGRESS
            ]
        if doubtful:
            doubt = f"it has read only {phrasing.listing(sorted(set(doubtful)))}"
        elif _may_read_elsewhere() and not (is_folder or _is_a_ranks_own(shown)):
            doubt = "no checkpoint was read on this machine"
        else:
            failed = [e["path"] for e in last_words if e["has_failed"]]
            self._stop(shown, newest, [path for path in failed if _is_among(path, earlier)])
        events.warning(
            "remark",
            f"The trainer saves {shown}, and may have begun from zero: {newest} is from before, "
            f"but {doubt}.",
            once=f"from zero {self._began}",
        )

    def _is_resume(self, read: Entry, earlier: dict[str, os.stat_result]) -> bool | None:
        """None if it cannot be told."""
        path = read["path"]
        if _is_among(path, earlier) or series_key(path) in map(series_key, earlier):
            return True
        folder = os.path.dirname(path)
        homes = {os.path.dirname(each) for each in earlier}
        words = _words(path) | (set() if folder in homes else _words(folder))
        if any(map(_START.fullmatch, words)) and not words & _PROGRESS:
            return False
        if any(
            read["nbytes"] == each.st_size and read["changed"] >= each.st_mtime
            for each in earlier.values()
        ):
            return True  # a copy, a link or a new name
        is_near = folder in homes or os.path.dirname(folder) in homes
        if is_near and words & _PROGRESS:
            return True
        stem = os.path.splitext(path)[0]
        if is_near and (_OF_A_RUN.search(_head_of(path)) or any(stem in e for e in earlier)):
            return None
        # The log knows all that an earlier attempt saved. The disk shows only this one folder.
        return None if words & (_LATEST if self._logged else _PROGRESS) else False

    def _stop(self, shown: str, newest: str, failed: list[str]) -> NoReturn:
        settings = self._run.settings
        flags = "--resume-from GLOB --resume-with ARGS, such as --resume-with '--resume {}'"
        if failed:
            advice = (
                f"Its load of {failed[0]} failed, and it went on. `suresave verify` tells whether "
                "that file is damaged."
            )
        elif not self.looks_at_the_disk:
            advice = "It looked in another folder. Give it the same output folder at each start."
        elif settings.resume_from is None and stopping.current():
            advice = "The script's own settings have kept --resume from choosing a checkpoint."
        elif settings.resume_from is None:
            advice = f"--resume does not know this trainer. Name its own flags with {flags}."
        elif any(each["kind"] == "resumed" for each in self._run.log.entries()):
            advice = "See that --resume-with holds the flags with which this trainer resumes."
        else:
            advice = f"See that --resume-from {settings.resume_from!r} matches its checkpoints."
        events.error(
            "from-zero",
            f"The {'restarted ' * self._is_restart}trainer is about to save {shown} without having "
            f"read a checkpoint, although {newest} is there. So it has begun from zero, and is "
            f"stopped before it overwrites anything.\n{advice}\n"
            "To start anew, choose another folder or move the checkpoints away.",
            once=f"from zero {self._began}",
            path=newest,
        )
        deletions.note_failure(None)
        if not settings.launched:  # it may be a notebook, whose process has other work
            raise SystemExit(1)
        exits.flush_output()
        os._exit(1)  # trainers swallow any exception, and save again in `finally`


def _still_there(log: Iterable[Entry]) -> dict[str, os.stat_result]:
    """What earlier attempts have saved or resumed from, and what this one was handed."""
    paths = [e["path"] for e in log if e["kind"] in ("saved", "renamed", "resumed") and e["path"]]
    return _with_status(map(targets.real_path, list(dict.fromkeys(paths[::-1]))[:_MOST_SERIES]))


def _with_status(paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Those that are checkpoints. A folder has the status of its weights."""
    found = {}
    for path in paths:
        with suppress(OSError):
            inside = [os.path.join(path, name) for name in folders.names_in(path)[:_MOST_KEYS]]
            files = list(filter(_holds_a_checkpoint, inside or [path]))
            if files and not (inside and _is_a_start(path, b"")):
                found[path] = max(map(os.stat, files), key=lambda status: status.st_size)
    return found


def _series_of(path: str) -> list[str]:
    folder, name = os.path.split(path)
    series = read_name(name).series
    start = re.split(r"[*\[]", series)[0]  # spares reading the names of a large folder
    names = (each for each in folders.names_in(folder) if each.startswith(start))
    return [os.path.join(folder, each) for each in names if read_name(each).series == series]


def _is_among(path: str, checkpoints: Iterable[str]) -> bool:
    return any(targets.lies_in(path, each) for each in checkpoints)


def _holds_a_checkpoint(path: str) -> bool:
    is_there = os.path.isfile(path) and os.path.getsize(path) > 0
    return is_there and _tells_of_a_checkpoint(path, _head_of(path))


def _tells_of_a_checkpoint(path: str, keys: bytes) -> bool:
    """Stricter than what is protected: no cache, and no settings, that come before the resume."""
    if _is_a_start(path, keys):
        return False
    if is_surely_named(path):
        return True
    is_named = recognition.is_named_as_checkpoint(path)
    return bool(_OF_A_MODEL.search(keys) or (is_named and _OF_EITHER.search(keys)))


def is_surely_named(path: str) -> bool:
    words = _words(path)
    return bool(words & (_PROGRESS | _MODEL)) and words <= _PROGRESS | _MODEL | _FILLER


def _is_a_start(path: str, keys: bytes) -> bool:
    """Weights that each attempt writes anew, such as initial_weights.pt for the other ranks."""
    words = _words(path)
    has_progress = words & _PROGRESS or b"param_groups" in keys
    return any(map(_START.fullmatch, words)) and not has_progress


def _words(path: str) -> set[str]:
    return set(re.findall("[a-z]+", os.path.basename(path).lower()))


def _head_of(path: str) -> bytes:
    """Where each format has its keys. Empty if it has no tensors."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        if _TENSOR.search(head := file.read(_HEAD_BYTES)):
            return re.sub(rb"[\w.-]{1,255}/(?=data|byteorder|version|\.)", b"", head)  # its name
    return b""


def _keys_of(state: object) -> bytes:
    """Empty if it has no tensors."""
    from suresave.tensors import walking  # which needs all of torch

    with suppress(Exception):  # of the program's own objects, which the save will meet too
        paths = [path for path, _ in islice(walking.tensors_in(state), _MOST_KEYS)]
        top = islice(state, _MOST_KEYS) if paths and isinstance(state, dict) else ()
        keys = [*(".".join(map(str, path)) for path in paths), *map(str, top)]
        return " ".join(keys).encode(errors="replace")
    return b""


def _is_cut(path: str) -> bool:
    """Then a load by pickle or zipfile fails, which no hook sees."""
    return not path.endswith(".distcp") and recognition.is_whole(path) is False


def _is_downloading() -> bool:
    """The trainer may be getting the very checkpoint that it is about to read."""
    return any(_DOWNLOAD.search(frame.f_code.co_name) for frame, _ in walk_stack(sys._getframe(1)))


def _may_read_elsewhere() -> bool:
    """Rank 0 may have read it on its own machine, and sent it to the others."""
    return os.environ.get("RANK", "0") not in ("0", os.environ.get("LOCAL_RANK"))


def _is_a_ranks_own(path: str) -> bool:
    return re.search(r"\d", read_name(os.path.basename(path)).family) is not None
