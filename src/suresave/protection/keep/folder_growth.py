"""Notices a folder that only grows, and finds the globs that would bound it. It does no I/O."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from suresave.formats.names import Pattern, read_name
from suresave.policy import forecast
from suresave.protection.keep import step_series
from suresave.protection.keep.step_series import Match
from suresave.protection.keep.tracking import SavedFile
from suresave.protection.keep.traits import kinship
from suresave.storage import targets

_CHECKPOINTS_TO_TELL = 3
_SUGGESTED_COUNT = 3


@dataclass(frozen=True)
class Growth:
    folder: str
    series: list[list[SavedFile]]  # by their names alone
    files: list[SavedFile]
    checkpoint_bytes: int  # all files of one step
    interval_seconds: float

    def describe(self, shown_folder: str, free_bytes: int | None) -> str:
        return forecast.by_the_clock(
            shown_folder, self.checkpoint_bytes, self.interval_seconds, free_bytes
        )

    def count_to_keep(self, free_bytes: int | None) -> int:
        """As many as fit beside the one that is being written, up to a few."""
        if free_bytes is None:
            return _SUGGESTED_COUNT
        room = free_bytes + sum(file.nbytes for file in self.files)
        return max(1, min(_SUGGESTED_COUNT, room // self.checkpoint_bytes - 1))


def find_growth(files: Sequence[SavedFile]) -> Growth | None:
    """The growth that the newest of these files is part of, from its third checkpoint on."""
    if not files:
        return None
    newest = max(files, key=lambda file: file.order)
    all_series = defaultdict(list)
    for file in sorted(files, key=lambda file: file.order):
        all_series[_series_of(file.path), file.writer].append(file)
    growing = [series for series in all_series.values() if len({f.order for f in series}) >= 2]
    for series in growing:
        # The newest may still have the temporary name that the others had at first.
        joins = _series_of(newest.origin) == _series_of(series[-1].origin)
        members = {file.order: file for file in ([*series, newest] if joins else [])}
        if len(members) >= _CHECKPOINTS_TO_TELL:
            interval = (newest.time - series[0].time) / (len(members) - 1)
            folder = _folder_of(series)
            beside = [other for other in growing if _folder_of(other) == folder]
            return Growth(
                folder,
                beside,
                list({f.order: f for other in [*beside, [newest]] for f in other}.values()),
                sum(other[-1].nbytes for other in beside),
                interval,
            )
    return None


def proven_series(growth: Growth, files: Sequence[SavedFile]) -> dict[str, list[Match]]:
    """By glob, those that are steps of one training beyond doubt, with their optimizer's files."""
    candidates = {}
    for series in growth.series:
        names = os.path.relpath(series[-1].path, growth.folder).split(os.sep)
        relative = read_name(names[0]).series
        pattern = Pattern(full_glob(growth.folder, relative), growth.folder)
        found = step_series.series_of(files, [step_series.Rule(pattern, 1)])
        if len(found) == 1 and len(found[0].checkpoints) > 1:
            candidates[relative] = found[0].checkpoints
    if not any(map(_shows_training, candidates.values())):
        return {}
    return {
        relative: checkpoints
        for relative, checkpoints in sorted(candidates.items())
        if _shows_training(checkpoints) or checkpoints[0].traits.has_optimizer
    }


def _shows_training(checkpoints: list[Match]) -> bool:
    if any(each.name.has_metric or not each.name.step for each in checkpoints):
        return False  # with a metric in their names, someone means to pick the best
    # The newest may be a folder that is still being written.
    whole = [each for each in checkpoints if each.parts >= checkpoints[0].parts]
    pairs = [(old.traits, new.traits) for old, new in pairwise(whole)]
    is_named = bool(checkpoints[0].name.labelled and checkpoints[0].traits.model)
    return bool(pairs) and all(
        old.layout == new.layout
        and kinship(old, new) == "trained"
        and (old.has_same_tensors(new) or (is_named and not new.is_live))
        for old, new in pairs
    )


def _series_of(path: str) -> str:
    """The folders' names count too, as in `checkpoint-500/model.pt`."""
    return os.sep.join(read_name(name).family for name in path.split(os.sep))


def _folder_of(series: list[SavedFile]) -> str:
    return os.path.commonpath([os.path.dirname(file.path) for file in series])


def full_glob(shown_folder: str, relative: str) -> str:
    folder = glob.escape(targets.without_long_prefix(shown_folder)).replace(os.sep, "/")
    return relative if folder == "." else f"{folder.rstrip('/')}/{relative}"
