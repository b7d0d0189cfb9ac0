"""Which files and folders are a run's checkpoints, and in which order they were saved.

Clocks lie after a copy, and `last.ckpt` has no number. So the counters inside decide, then the
numbers in the names, and only then the time.
"""

import functools
import heapq
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from suresave import phrasing
from suresave.errors import BadFileError
from suresave.formats import labels, layouts, recognition, weight_files
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.names import Name, read_name
from suresave.formats.pickle_nodes import by_name, is_count
from suresave.repair import shard_scan
from suresave.repair.damage import refusing
from suresave.repair.file_scan import open_scan
from suresave.repair.tensor_roles import role_of
from suresave.repair.verification import natural_order
from suresave.storage import failed_saves, folders, temporary_files

_DEEPEST = 4  # lightning_logs/version_0/checkpoints, or a logger's project/id/checkpoints
_SAME_TIME_SECONDS = 2
_SAME_SAVE_SECONDS = 600
_LARGEST_STEP = 1e12  # more is a date

_COUNTERS = {
    "epoch": ("epoch", "current_epoch", "cur_epoch"),
    "step": (
        "global_step", "global_steps", "iter", "iter_num", "iteration", "num_updates", "step",
        "current_iter",
    ),
}  # fmt: skip
_COUNTER_HOMES = ("meta", "extra_state", "state", "trainer_state")
_NAMED_COUNTERS = {
    "epoch": re.compile(r"epoch[-_=]?(\d+)"),
    "step": re.compile(r"(?:step|iter|iteration)[-_=]?(\d+)"),
}
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
_NUMBERED_FOLDER = re.compile(r"^checkpoint[-_]\d+$")
_VERSION_FOLDER = re.compile(r"version_(\d+)")
_BEST = re.compile(r"(?<![a-z])best|best(?![a-z])")
_LAST = re.compile(r"(?<![a-z])(last|latest|final)(?![a-z])")
_SIDE_FILE = re.compile(
    r"(?<![a-z])(d|disc|discriminator|do|dur|ema|opt|optim\w*|sched\w*|scaler|rng|random|args)"
    r"(?![a-z])"
)
_NOTE = re.compile(
    r"\.(jsonl?|txt|log|md|ya?ml|toml|csv|html|png|jpe?g|gif|wav|mp[34]|lock|py|sha\d*|md5)$"
    r"|^events\.out\."
)
_NEEDED_NOTE = re.compile(r"(state|meta|config|info|index)\w*\.json$")
_RESCUED = re.compile(r".*\.rescued-\d{8}-\d{6}-")


@dataclass(eq=False)
class _Found:
    path: str
    is_folder: bool
    time: float
    beside: tuple[str, ...] = ()
    is_saved_with_others: bool = False
    parts: frozenset[Hashable] = frozenset()
    lacking: list[str] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    has_optimizer: bool = False

    @functools.cached_property
    def name(self) -> Name:
        return _name_of(self.path)

    @functools.cached_property
    def version(self) -> int | None:
        """Lightning makes a folder with the next number at each start."""
        matches = map(_VERSION_FOLDER.fullmatch, reversed(self.path.split(os.sep)))
        return next((int(match[1]) for match in matches if match), None)

    @property
    def step(self) -> int:
        named = int(self.name.step[-1]) if (0,) < self.name.step < (_LARGEST_STEP,) else 0
        return self.counters.get("step", self.counters.get("epoch", named))


def candidates_in(folder: str) -> list[Checkpoint]:
    """Those in a trainer's output folder, the oldest first. It reads no tensor."""
    return candidates_among(paths_in(os.fspath(folder)))


def paths_in(folder: str, depth: int = _DEEPEST) -> list[str]:
    with refusing("read", folder):
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except FileNotFoundError:
            return []
        inner = [entry.path for entry in entries if entry.is_dir()]
    found = list(filter(is_one_checkpoint, inner))
    if any(map(_is_trainers, found)):  # what lies beside them is the finished model
        return found
    has_numbered = any(_is_called(_NUMBERED_FOLDER, path) for path in found)
    if not has_numbered and (_is_trainers(folder) or shard_scan.is_sharded(folder)):
        return [folder]
    for path in sorted(set(inner) - set(found)) if depth else ():
        # A link may lead to a data set, and lost+found is closed to all.
        is_home = re.search("checkpoint|ckpt|version_|lightning_logs", os.path.basename(path))
        if is_home or (not os.path.islink(path) and os.access(path, os.R_OK | os.X_OK)):
            found += paths_in(path, depth - 1)
    files = [
        e.path for e in entries if recognition.is_named_as_checkpoint(e.path) and not e.is_dir()
    ]
    # The files of save_pretrained are of no use one by one.
    if any(weight_files.holds_weights(os.path.basename(file)) for file in files):
        own = [f for f in files if f.endswith(_TORCH_SUFFIXES) and not _is_called(_SIDE_FILE, f)]
        return [*found, *own] or [folder]
    return [*found, *files]


def is_note(path: str) -> bool:
    """A log, a picture or settings, which may be named like the checkpoint beside it."""
    return _is_called(_NOTE, path)


def is_named_best(path: str) -> bool:
    return _is_called(_BEST, path)


def is_side_file(path: str) -> bool:
    """Such as an optimizer's, or a discriminator's."""
    return _is_called(_SIDE_FILE, path)


def _is_called(word: re.Pattern[str], path: str) -> bool:
    return word.search(os.path.basename(path).lower()) is not None


def _is_trainers(path: str) -> bool:
    return layouts.TRAINER.recognises(layouts.Folder(path, frozenset(folders.names_in(path))))


def is_one_checkpoint(folder: str) -> bool:
    name = os.path.basename(folder)
    # The second is Lightning's, under DeepSpeed or FSDP.
    if _NUMBERED_FOLDER.match(name) or name.endswith(".ckpt") or shard_scan.is_sharded(folder):
        return True
    if not (read_name(name).step or _LAST.search(name) or _BEST.search(name)):
        return False
    # A run's folder may have a number or a date too, but its files have steps of their own.
    paths = (os.path.join(folder, each) for each in folders.names_in(folder))
    files = list(filter(os.path.isfile, filter(recognition.is_named_as_checkpoint, paths)))
    names = [read_name(os.path.basename(f)) for f in files if not _is_called(_SIDE_FILE, f)]
    has_series = len({each.series for each in names}) < len(names)
    has_steps = any(each.labelled for each in names) or any(_is_called(_LAST, f) for f in files)
    return bool(files) and not (has_series or has_steps)


def _is_ours(path: str) -> bool:
    """Of what is in a save that has not finished, or that has failed."""
    parts = os.path.abspath(path).split(os.sep)
    for at, part in enumerate(parts):
        if part.startswith(temporary_files.PREFIX):
            return True
        if part.startswith(failed_saves.NAME):
            home = os.sep.join([*parts[:at], ""])
            if os.path.join(home, part) in failed_saves.found_in(home):
                return True
    return False


def candidates_among(paths: Iterable[str]) -> list[Checkpoint]:
    """These files and folders, the oldest first. The files of one step become one checkpoint."""
    by_target: dict[str, str] = {}
    spelt = (os.path.normpath(path) for path in paths)
    for path in sorted(spelt, key=lambda path: (os.path.islink(path), natural_order(path))):
        if not _is_ours(path):
            by_target.setdefault(os.path.realpath(path), path)
    unique = list(by_target.values())
    # One that was never given its name is better than none, if it is whole.
    unique = [path for path in unique if not _is_stray(path)] or [
        path for path in unique if recognition.is_whole(path)
    ]
    if labelled := _of_a_checkpointer(unique):
        return labelled
    series: dict[Hashable, list[_Found]] = defaultdict(list)
    for each in _grouped(unique):
        series[each.name.series, _home_of(each.path)].append(each)
    for members in series.values():
        _sort(members)
        _find_lacking(members)
    merged = heapq.merge(*series.values(), key=functools.cmp_to_key(_compare), reverse=True)
    return [_as_checkpoint(each, order) for order, each in enumerate(reversed(list(merged)))]


def _of_a_checkpointer(paths: list[str]) -> list[Checkpoint]:
    """Their labels tell the order, and whether they are finite."""
    if len(homes := set(map(os.path.dirname, paths))) != 1:
        return []
    with suppress(OSError):
        listed = labels.list_checkpoints(homes.pop() or os.curdir)
        found = [each for each in listed if os.path.normpath(each.path) in paths]
        if len(found) == len(paths) and any(each.label for each in found):
            return labels.resume_order(found)[::-1]
    return []


def _is_stray(path: str) -> bool:
    return recognition.is_temporary(path) or _is_called(_RESCUED, path)


def _has_step_in_folder(path: str) -> bool:
    folder, name = os.path.split(path)
    around = os.path.basename(folder)  # which may as well have a date, or a run's number
    is_steps = around.isdigit() or bool(read_name(around).labelled)
    return is_steps and not (read_name(name).step or _is_called(_LAST, name))


def _name_of(path: str) -> Name:
    folder, name = os.path.split(path)
    return read_name(f"{os.path.basename(folder)}/{name}" if _has_step_in_folder(path) else name)


def _home_of(path: str) -> str:
    folder = os.path.dirname(path)
    return os.path.dirname(folder) if _has_step_in_folder(path) else folder


def _time_of(path: str) -> float:
    with suppress(OSError):
        return os.path.getmtime(path)
    return 0


def _may_be_a_part(path: str) -> bool:
    """Each of Lightning's files stands by itself, and so does a copy of the best."""
    is_alone = path.endswith(".ckpt") or _is_called(_BEST, path) or _is_stray(path)
    return not is_alone and os.path.basename(path)[0] != "." and bool(_name_of(path).step)


def _grouped(paths: list[str]) -> Iterator[_Found]:
    @functools.cache
    def by_step(folder: str) -> dict[tuple[float, ...], list[str]]:
        found = defaultdict(list)
        for path in (os.path.join(folder, name) for name in folders.names_in(folder or os.curdir)):
            if (
                recognition.is_named_as_checkpoint(path)
                and _may_be_a_part(path)
                and os.path.isfile(path)
            ):
                found[_name_of(path).step].append(path)
        return found

    taken: set[str] = set()
    for path in sorted(paths, key=functools.partial(_is_called, _SIDE_FILE)):
        if path in taken:
            continue
        each = _Found(path, os.path.isdir(path), _time_of(path))
        files: Iterable[str] = ()
        if each.is_folder and not (_is_trainers(path) or shard_scan.is_sharded(path)):
            files = [
                file
                for file in folders.files_in(path)
                if recognition.is_named_as_checkpoint(file) or _is_called(_NEEDED_NOTE, file)
                if not _is_stray(file)
            ]
        elif not each.is_folder and _may_be_a_part(path):
            same_step = by_step(os.path.dirname(path)).get(each.name.step, ())
            files = [other for other in same_step if _name_of(other).family != each.name.family]
            near = [f for f in files if abs(_time_of(f) - each.time) < _SAME_SAVE_SECONDS]
            each.beside, each.is_saved_with_others = tuple(files), bool(near)
            taken.update(near)
        each.parts = frozenset(read_name(os.path.basename(file)).series for file in files)
        yield each


def _sort(series: list[_Found]) -> None:
    """The newest first. Names may go round, as ckpt_0 to ckpt_2 do, which only the insides show."""
    series.sort(key=lambda each: (each.name.step, each.time), reverse=True)
    # Opening hundreds would take minutes. If these agree with their names, so will the rest.
    sample = {*series[:2], series[-1], max(series, key=lambda each: each.time)}
    for each in series:
        _count(each, may_open=each in sample)
    opened = [each for each in series if each in sample]
    if not series[0].name.step or any(_compare(*pair) < 0 for pair in itertools.pairwise(opened)):
        for each in set(series) - sample:
            _count(each, may_open=True)
        series.sort(key=functools.cmp_to_key(_compare), reverse=True)


def _find_lacking(newest_first: list[_Found]) -> None:
    """A step is cut short if it has only some of the files that both steps before it have."""
    if not any(each.is_folder or each.is_saved_with_others for each in newest_first):
        for each in newest_first:  # the files with the same numbers are another run's
            each.beside, each.parts = (), frozenset()
    for at, each in enumerate(newest_first[:-1]):
        usual = frozenset.intersection(*(old.parts for old in newest_first[at + 1 : at + 3]))
        if each.parts < usual and not (each.is_folder and _is_trainers(each.path)):
            each.lacking = sorted(map(str, usual - each.parts))


def _count(each: _Found, *, may_open: bool) -> None:
    """One that cannot be read is placed by its name, and judged when its turn comes."""
    name = os.path.basename(each.path).lower()
    for counter, pattern in _NAMED_COUNTERS.items():
        if match := pattern.search(name):
            each.counters[counter] = int(match[1])
    if each.is_folder:
        state = layouts.Folder(each.path, frozenset()).read_json("trainer_state.json") or {}
        if is_count(state.get("global_step")):
            each.counters["step"] = state["global_step"]
        elif match := re.fullmatch(r"checkpoint-(\d+)", name):
            each.counters["step"] = int(match[1])
    elif may_open:
        try:
            _count_inside(each)
        except OSError:
            each.time = math.inf  # it may be the newest


def _count_inside(each: _Found) -> None:
    with open_scan(each.path, direct=False) as scan:
        top = by_name(scan.pickle.root) if scan.pickle else {}
        homes = [top, *(by_name(top.get(home)) for home in _COUNTER_HOMES)]
        for counter, keys in _COUNTERS.items():
            values = (home.get(key) for home, key in itertools.product(homes, keys))
            if (value := next(filter(is_count, values), None)) is not None:
                each.counters[counter] = value
        each.has_optimizer = any(role_of(e.steps) == "optimizer state" for e in scan.entries)


def _compare(one: _Found, other: _Found) -> int:
    shared = [name for name in _COUNTERS if name in one.counters and name in other.counters]
    have_versions = one.version is not None and other.version is not None
    are_alike = one.name.series == other.name.series

    def rank(each: _Found) -> tuple[object, ...]:
        return (
            each.version if have_versions else 0,
            [each.counters[name] for name in shared],
            each.name.step if are_alike else (),
            not _is_called(_SIDE_FILE, each.path),
            each.has_optimizer and bool(shared),
            not _is_called(_BEST, each.path),
            each.time + _SAME_TIME_SECONDS * (_is_called(_LAST, each.path) and not shared),
            natural_order(os.path.splitext(each.path)[0]),
        )

    return (rank(one) > rank(other)) - (rank(one) < rank(other))


def _as_checkpoint(each: _Found, order: int) -> Checkpoint:
    problem = labels.dangling(each.path)
    if each.lacking and problem is None:
        names = phrasing.listing([phrasing.printable(name) for name in each.lacking])
        why = f"Its step lacks {names}, which the steps before it have."
        problem = BadFileError("incomplete-directory", why)
    return Checkpoint(
        each.path,
        each.step,
        order,
        each.parts,
        metrics={"epoch": each.counters["epoch"]} if "epoch" in each.counters else {},
        is_whole=problem is None,
        is_best=_is_called(_BEST, each.path),
        beside=each.beside,
        problem=problem,
    )
