"""What a local folder holds: its checkpoints, and the small files around them."""

import json
import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from suresave.errors import CheckpointError
from suresave.formats import labels, layouts, recognition, weight_files
from suresave.formats.names import is_folder_of_a_step, read_name
from suresave.formats.pickle_nodes import by_name
from suresave.mirror.record import Entry, File, is_plain, series_of
from suresave.repair import candidates, resume_choice, shard_scan
from suresave.storage import failed_saves, folders, temporary_files

SMALL_BYTES = 4 << 20
POINTER_BYTES = 4096  # of a file such as `latest`

_DEEPEST = 8
_MOST_SMALL_FILES, _MOST_SMALL_BYTES = 200, 32 << 20
# No resume reads these.
_BYPRODUCT = re.compile(
    r"\.(log|out|err|html|png|jpe?g|gif|webp|pdf|wav|flac|mp[34]|lock|pyc|ipynb|sh)$|^events\.out\."
)
_SECRET = re.compile(r"\.(pem|key|env)$|credential|secret|account|password|token(?!iz|s)")
_OTHERS_FOLDERS = ("__pycache__", "site-packages", "node_modules")
# Beside these, the folders without weights are parts of the model too.
_INDEXES = ("model_index.json", "modules.json")
_LIBRARY_FILE = re.compile(
    r"(random_states|custom_checkpoint)_\d+\.pkl|(optimizer|scheduler|sampler)(_\d+)?\.bin"
    r"|trainer_state\.json|.*\.distcp|\.metadata"
)
# Hugging Face's libraries keep the last few of these and the best, and no others.
_BY_COUNT = re.compile(r"(.*/)?checkpoint[-_]\d+/(trainer_state\.json|random_states_0\.pkl)")


class Stamp(NamedTuple):
    nbytes: int
    mtime_ns: int
    inode: int = 0

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass(frozen=True)
class Local:
    """The files that seem to be one checkpoint. They may not all be there yet."""

    name: str
    files: dict[str, Stamp]
    is_folder: bool = False
    is_fixed_group: bool = False
    is_a_librarys: bool = False  # all that its folder holds, as `save_pretrained` writes it

    @property
    def series(self) -> str:
        return series_of(self.name, self.is_fixed_group)

    @property
    def mtime_ns(self) -> int:
        return max(stamp.mtime_ns for stamp in self.files.values())

    @property
    def nbytes(self) -> int:
        return sum(stamp.nbytes for stamp in self.files.values())


@dataclass
class Listing:
    checkpoints: list[Local] = field(default_factory=list)
    small_files: dict[str, Stamp] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)  # large files, with their sizes


def path_of(folder: str, name: str) -> str:
    return os.path.join(folder, *name.split("/"))


def scan(folder: str, known: Container[str], ignored: Container[tuple[str, Stamp]] = ()) -> Listing:
    """`known` are files that are checkpoints whatever their names. It reads next to nothing."""
    scanner = _Scanner(folder, known, ignored)
    scanner.visit("")
    listing, total, small = scanner.listing, 0, scanner.listing.small_files
    # Pointers are the smallest.
    for count, name in enumerate(sorted(small, key=lambda name: small[name].nbytes)):
        total += small[name].nbytes
        if count >= _MOST_SMALL_FILES or total > _MOST_SMALL_BYTES:
            del small[name]
    listing.checkpoints.sort(key=lambda each: (each.mtime_ns, read_name(each.name).step))
    return listing


class _Scanner:
    def __init__(
        self, folder: str, known: Container[str], ignored: Container[tuple[str, Stamp]]
    ) -> None:
        self.listing = Listing()
        self._folder = folder
        self._known = known
        self._ignored = ignored

    def visit(self, home: str, *, is_of_a_model: bool = False) -> None:
        listing, found_before = self.listing, len(self.listing.checkpoints)
        files, inner, links = self._list(home)
        has_index = any(posixpath.basename(name) in _INDEXES for name in files)
        for name in inner if home.count("/") < _DEEPEST else ():
            path, base = path_of(self._folder, name), posixpath.basename(name)
            if base[0] == "." or base in _OTHERS_FOLDERS or self._is_failed_save(path):
                continue
            # A bare number may as well be a seed, or a job's.
            if (is_folder_of_a_step(base) and not base.isdigit()) or candidates.is_one_checkpoint(
                path
            ):
                inside = dict(self._all_in(name))
                if any(self._is_checkpoint(file) or _is_a_librarys(file) for file in inside):
                    listing.checkpoints.append(Local(name, inside, is_folder=True))
                    continue
            self.visit(name, is_of_a_model=has_index)
        rest = self._group(files)
        listing.left_out |= {n: s.nbytes for n, s in rest.items() if s.nbytes > SMALL_BYTES}
        if is_of_a_model or len(listing.checkpoints) > found_before:
            listing.links |= links
            for name, stamp in rest.items():
                is_private = name.endswith(".py") or _SECRET.search(
                    posixpath.basename(name).lower()
                )
                if stamp.nbytes <= SMALL_BYTES and not is_private:
                    listing.small_files[name] = stamp

    def _group(self, files: dict[str, Stamp]) -> dict[str, Stamp]:
        """Adds the checkpoints among one folder's files, and returns the other files."""
        is_a_librarys = any(map(_is_a_librarys, files))
        groups: dict[object, dict[str, Stamp]] = defaultdict(dict)
        rest = {}
        for name, stamp in files.items():
            base = posixpath.basename(name)
            is_hidden = base[0] == "." and base != ".metadata"
            is_passing = recognition.is_temporary(base) and name not in self._known
            if is_hidden or is_passing or (name, stamp) in self._ignored:
                continue
            is_torchs = recognition.has_own_suffix(base) and not weight_files.holds_weights(base)
            # Its small files go as any others do, as one may be a log that never rests.
            is_large = stamp.nbytes > SMALL_BYTES and not base.endswith((".txt", ".jsonl", ".csv"))
            if is_a_librarys and not is_torchs and (is_large or _is_a_librarys(name)):
                groups[()][name] = stamp
            elif self._is_checkpoint(name) and ("." in base or stamp.nbytes > POINTER_BYTES):
                read = read_name(base)
                is_alone = base.endswith(".ckpt") or candidates.is_named_best(base)
                is_alone |= labels.is_named_so(base) or read.has_id
                is_alone |= read.has_metric and not read.step
                groups[name if is_alone else read.step][name] = stamp
            else:
                rest[name] = stamp
        for name in list(rest) if groups else ():  # such as ckpt_100.json
            if (step := read_name(posixpath.basename(name)).step) and step in groups:
                groups[step][name] = rest.pop(name)
        for key, members in groups.items():
            main = min(members, key=self._lesser)
            is_fixed = key == ()
            local = Local(main, members, False, is_fixed, is_fixed and is_a_librarys)
            self.listing.checkpoints.append(local)
        return rest

    def _lesser(self, name: str) -> tuple[bool, bool, bool, str]:
        is_weights = weight_files.holds_weights(posixpath.basename(name))
        return not self._is_checkpoint(name), not is_weights, candidates.is_side_file(name), name

    def _is_checkpoint(self, name: str) -> bool:
        return name in self._known or recognition.is_named_as_checkpoint(
            path_of(self._folder, name)
        )

    def _is_failed_save(self, path: str) -> bool:
        home, base = os.path.split(path)
        return base.startswith(failed_saves.NAME) and path in failed_saves.found_in(home)

    def _all_in(self, home: str) -> Iterator[tuple[str, Stamp]]:
        files, inner, links = self._list(home)
        yield from files.items()
        for name, target in links.items():  # a checkpoint must not depend on another
            with suppress(OSError):
                if stat.S_ISREG((status := os.stat(path_of(self._folder, target))).st_mode):
                    yield name, Stamp.of(status)
        for name in inner:
            yield from self._all_in(name)

    def _list(self, home: str) -> tuple[dict[str, Stamp], list[str], dict[str, str]]:
        """Its files, its folders, and the links that stay inside the mirrored folder."""
        files, inner, links, top = {}, [], {}, os.path.join(self._folder, "")
        with suppress(OSError), os.scandir(path_of(self._folder, home)) as entries:
            for entry in entries:
                name = posixpath.join(home, entry.name)
                is_ours = entry.name.startswith(temporary_files.PREFIX)
                is_aside = folders.is_moved(entry.name)
                is_byproduct = _BYPRODUCT.search(entry.name.lower()) and not entry.is_dir()
                if is_ours or is_aside or is_byproduct or not is_plain(name):
                    continue
                with suppress(OSError):
                    if entry.is_symlink() and (real := os.path.realpath(entry)).startswith(top):
                        links[name] = real[len(top) :].replace(os.sep, "/")
                    elif entry.is_dir(follow_symlinks=False):
                        inner.append(name)
                    elif entry.is_file():  # on Windows, only a `stat` of its own has the inode
                        files[name] = Stamp.of(os.stat(entry.path))
        return files, sorted(inner), links


def _is_a_librarys(name: str) -> bool:
    base = posixpath.basename(name)
    return weight_files.holds_weights(base) or _LIBRARY_FILE.fullmatch(base) is not None


def marks_its_end(local: Local) -> bool:
    """Whether `looks_whole` is enough to tell that no file is still to come."""
    base = posixpath.basename(local.name)
    if labels.is_named_so(base):
        return True
    if local.is_folder:
        return f"{local.name}/trainer_state.json" in local.files
    return base.endswith(".ckpt") or candidates.is_named_best(base)


def looks_whole(folder: str, local: Local) -> bool:
    """By its layout, and the ends of its files."""
    path = path_of(folder, local.name)
    if _label_of(path) is not None and not local.is_folder:
        return True
    if local.is_folder or local.is_a_librarys:
        home = path if local.is_folder else os.path.dirname(path)
        names = layouts.Folder(home, frozenset(os.listdir(home)))
        if not all(each.is_whole(home) for each in layouts.RULES if each.recognises(names)):
            return False
        for each in {
            os.path.dirname(path_of(folder, n)) for n in local.files if n.endswith(".distcp")
        }:
            with shard_scan.open_folder(each) as sharded:
                if sharded.problems or sharded.unreadable:
                    return False
    return not cut_files(folder, local)


def cut_files(folder: str, local: Local) -> list[str]:
    """One without a suffix may be an empty marker."""
    return [
        name
        for name in local.files
        if "." in posixpath.basename(name)
        and recognition.is_named_as_checkpoint(path := path_of(folder, name))
        and recognition.is_whole(path) is False
    ]


def describe(folder: str, local: Local) -> Entry:
    """What its insides tell. The files have no checksums yet."""
    path, step, best = path_of(folder, local.name), 0, list[object]()
    files = [File(name, stamp.nbytes, stamp.mtime_ns) for name, stamp in local.files.items()]
    if (label := _label_of(path)) is not None:
        return Entry(local.name, files, step=label.step, label=label.encode().decode())
    with suppress(OSError, CheckpointError, ValueError, AttributeError):
        step = max((each.step for each in candidates.candidates_among([path])), default=0)
        if path.endswith(".ckpt"):
            savers = by_name(resume_choice.lightning_contents(path).get("callbacks")).values()
            best = [by_name(saver).get("best_model_path") for saver in savers]
        elif local.is_folder:
            state = layouts.Folder(path, frozenset()).read("trainer_state.json")
            best = [json.loads(state or b"{}").get("best_model_checkpoint")]
    names = [re.split(r"[/\\]", each)[-1] for each in best if each and isinstance(each, str)]
    is_counted = any(map(_BY_COUNT.fullmatch, local.files))
    return Entry(local.name, files, local.is_fixed_group, step, names, is_counted=is_counted)


def _label_of(path: str) -> labels.Label | None:
    with suppress(OSError, CheckpointError):
        if labels.is_named_so(os.path.basename(path)):
            return labels.read_label(path)
    return None
