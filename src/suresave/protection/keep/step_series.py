"""Which of the files that a glob matches are steps of one training. It does no I/O."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from suresave.formats.checkpoint import Checkpoint
from suresave.formats.names import Name, Pattern, read_name
from suresave.policy import retention
from suresave.protection.keep.tracking import SavedFile
from suresave.protection.keep.traits import Traits, kinship

_MOST_COMPARED = 16  # of the latest, among which a checkpoint looks for its series or its mates


class Rule(NamedTuple):
    pattern: Pattern
    count: int  # type: ignore[assignment]


@dataclass(eq=False)
class Match:
    """One file, or a step's folder with all that the run has saved in it."""

    path: str
    home: str  # the folder in which the glob's first wildcard applies
    name: Name
    writer: str
    files: list[SavedFile] = field(default_factory=list)

    @property
    def is_folder(self) -> bool:
        return self.files[0].path != self.path

    @property
    def paths(self) -> set[str]:
        return {self.path, *(file.path for file in self.files)}

    @cached_property
    def order(self) -> int:
        return min(file.order for file in self.files)

    @property
    def traits(self) -> Traits:
        return max(self.files, key=lambda file: (bool(file.traits.model), file.nbytes)).traits

    @property
    def non_finite(self) -> int:
        return sum(file.traits.non_finite for file in self.files)

    @property
    def parts(self) -> frozenset[str]:
        inside = (file.path[len(self.path) :] for file in self.files)
        return frozenset(read_name(name).family for name in inside)


class Series(NamedTuple):
    rule: Rule
    checkpoints: list[Match]  # the oldest first

    def best(self) -> list[Match]:
        """By the trainer's last word in this series: in a sweep it goes on to another run's."""
        files = sorted((f for each in self.checkpoints for f in each.files), key=lambda f: f.order)
        marks = set[object]().union(*{file.writer: file.best for file in files}.values())
        return [each for each in self.checkpoints if marks & {*each.paths, *each.name.step}]


def series_of(files: Sequence[SavedFile], rules: Sequence[Rule]) -> list[Series]:
    """The checkpoints that each rule matches, as runs of steps. What follows no other is alone."""
    found = []
    for rule in rules:
        alike: dict[tuple[str, str, str], list[Series]] = defaultdict(list)
        for new in sorted(_checkpoints(files, rule.pattern), key=lambda each: each.order):
            others = alike[new.home, new.name.series, new.writer]
            recent = reversed(range(len(others))[-_MOST_COMPARED:])
            at = next((i for i in recent if _follows(others[i].checkpoints[-1], new, rule)), None)
            others.append(Series(rule, []) if at is None else others.pop(at))
            others[-1].checkpoints.append(new)
        found += [series for others in alike.values() for series in others]
    return found


def surplus(
    all_series: Sequence[Series], is_wanted: Callable[[Match], bool] = lambda _: False
) -> list[Match]:
    """What the retention rules let go, where all matches of one step are one checkpoint.

    So `G_200.pth` stays until `D_400.pth` has joined `G_400.pth`, and a name without a step, such
    as `best.pth`, stays for good.
    """
    place = {each: at for at, series in enumerate(all_series) for each in series.checkpoints}
    best = {each for series in all_series for each in series.best()}
    steps = {
        Checkpoint(
            step[0].path,
            order=min(each.order for each in step),
            parts=frozenset((place[each], part) for each in step for part in each.parts),
            non_finite=sum(each.non_finite for each in step),
            is_best=not best.isdisjoint(step),
        ): step
        for step in _steps(list(place))
    }
    counts = {c: max(all_series[place[each]].rule.count for each in steps[c]) for c in steps}
    gone = {
        checkpoint
        for count in set(counts.values())
        for checkpoint in retention.surplus(steps, [retention.Last(count)])
        if counts[checkpoint] == count and not any(map(is_wanted, steps[checkpoint]))
    }
    kept = [each for checkpoint, step in steps.items() if checkpoint not in gone for each in step]
    old = [each for checkpoint in sorted(gone, key=lambda c: c.order) for each in steps[checkpoint]]
    needed = {file.path for each in kept for file in each.files}  # another rule may want it
    doomed = (each for each in old if needed.isdisjoint(file.path for file in each.files))
    return list({each.path: each for each in doomed}.values())


def _steps(checkpoints: list[Match]) -> list[list[Match]]:
    """Those that make sense only together, such as `G_200.pth` and `D_200.pth`, or ranks' files."""
    step_of = {each: [each] for each in checkpoints}
    by_number: dict[tuple[str, float], list[Match]] = defaultdict(list)
    for each in checkpoints:
        for number in set(each.name.step):
            others = by_number[each.home, number]
            for other in others[-_MOST_COMPARED:]:
                if step_of[other] is not step_of[each] and _are_mates(each, other):
                    joined, joining = step_of[other], step_of[each]
                    joined += joining
                    step_of.update(dict.fromkeys(joining, joined))
            others.append(each)
    return list({id(step): step for step in step_of.values()}.values())


def _checkpoints(files: Sequence[SavedFile], pattern: Pattern) -> list[Match]:
    found: dict[str, Match] = {}
    for file in files:
        if (split := pattern.split(file.path)) is not None:
            home, names = split[0], split[1].split("/")
            in_a_set = file.writer == names[-1]  # whose files are numbered, but not by step
            depth, path = _depth_of_step(names, pattern.spelt, in_a_set), file.path
            for _ in names[depth:]:
                path = os.path.dirname(path)
            name = read_name("/".join(names[:depth]), pattern.spelt)
            writer = file.writer if path == file.path else ""
            found.setdefault(path, Match(path, home, name, writer))
    # All in step_5/ is a part of that step. A bare number or a time names a run, if it holds steps.
    holders = {folder for path in found for folder in _with_its_folders(path)[1:]}
    found = {path: c for path, c in found.items() if c.name.labelled or path not in holders}
    for file in files:
        if owners := [found[path] for path in _with_its_folders(file.path) if path in found]:
            owners[-1].files.append(file)
    return [each for each in found.values() if each.files]


def _with_its_folders(path: str) -> list[str]:
    parent = os.path.dirname(path)
    return [] if parent == path else [path, *_with_its_folders(parent)]


def _depth_of_step(names: list[str], spelt: str, in_a_set: bool) -> int:
    """How many of the names lead to the checkpoint: all, unless they pass a step's folder."""
    for depth in range(1, len(names)):
        outer = read_name(names[depth - 1], spelt)
        inner = read_name("/".join(names[depth : len(names) - in_a_set]))
        has_own_step = inner.labelled if outer.labelled else inner.step
        is_step = outer.step and read_name("/".join(names), spelt).step  # not in 1/final.pt
        if is_step and (not has_own_step or outer.shares_step_with(inner)):
            return depth
    return len(names)


def _follows(old: Match, new: Match, rule: Rule) -> bool:
    """Whether it is a later step of the same run. The less the names say, the more else must."""
    before, after, name = old.traits, new.traits, new.name
    pairs = list(zip(old.name.step, name.step, strict=False))
    if not (name.has_id or any(a < b for a, b in pairs)):
        return False
    is_labelled = any(pairs[at][0] < pairs[at][1] for at in name.labelled if at < len(pairs))
    if not is_labelled and old.name.step > name.step:
        return False
    if before.has_same_tensors(after):
        return True
    if before.model and after.model and before.model != after.model:
        return False
    if is_labelled:
        return True
    if any(a > b for a, b in pairs) and not name.is_short:
        return False
    is_restart = old.files[0].attempt != new.files[0].attempt
    if before.is_live and after.is_live and not (name.is_short or is_restart):
        return False  # two models, each in training
    if after.has_optimizer and not after.model:  # whose momentum has no memory to speak of
        return True
    is_spelt_out = rule.pattern.spells_out(name)
    if kinship(before, after) == "unrelated":
        return is_spelt_out and not (after.model and len(after.samples) > 1)
    return is_spelt_out or bool(after.model) or before.layout == after.layout


def _are_mates(one: Match, other: Match) -> bool:
    is_other_run = (one.name.family, one.writer) == (other.name.family, other.writer)
    return not is_other_run and one.name.shares_step_with(other.name)
