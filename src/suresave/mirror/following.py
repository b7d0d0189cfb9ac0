"""Which of a mirror's checkpoints matter most, and which may go. It does no I/O."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from suresave.formats.checkpoint import Checkpoint
from suresave.mirror.record import Entry, File, Record, series_of
from suresave.mirror.reports import News
from suresave.mirror.scanning import Local
from suresave.policy import retention
from suresave.policy.retention import Best, Every

_SLACK_SECONDS = 2


def by_series(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The oldest first."""
    found = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.order):
        found[entry.series].append(entry)
    return found


def named_best(entries: Sequence[Entry]) -> set[str]:
    """The base names of those that the newest ones call the best."""
    return {name for series in by_series(entries).values() for name in series[-1].best}


def best_of(entries: Sequence[Entry], *, with_milestones: bool = False) -> set[str]:
    named = named_best(entries)
    best = {entry.name for entry in entries if posixpath.basename(entry.name) in named}
    for labelled, rules in _with_rules(entries):
        kinds = (Best, Every) if with_milestones else Best
        lasting = [rule for rule in rules if isinstance(rule, kinds)]
        best |= {each.path for each in retention.selected(labelled, lasting)}
    return best


def is_rotated(file: File, news: News) -> bool:
    """Whether retention has deleted it, or a folder around it, since it was written."""
    names = _with_folders(file.name)
    # The time tells a name that was used again. A file server's clock may be a little ahead.
    return any(news.rotated.get(name, 0) + _SLACK_SECONDS > file.mtime_ns / 1e9 for name in names)


def _series_among(rotated: Iterable[str]) -> set[str]:
    """A trainer may delete a checkpoint's folder file by file."""
    return {series_of(each) for name in rotated for each in _with_folders(name)}


def _with_folders(name: str) -> list[str]:
    return list(accumulate(name.split("/"), posixpath.join))


class Follower:
    """Follows local retention, and never a deletion of the user's."""

    def __init__(self, news: News) -> None:
        self.rotating: set[str] = set()  # the series from which it has deleted
        self._news = news
        self._here: set[str] = set()
        self._seen: set[str] = set()
        self._counts = Counter[str]()  # by series: how many retention keeps
        self._rotations: dict[str, float] = {}

    def note(self, here: Sequence[Local]) -> None:
        self._here = {name for local in here for name in local.files}
        self._seen |= self._here
        counts, rotated = Counter(local.series for local in here), self._news.rotated
        for series in _series_among(name for name, _ in rotated.items() - self._rotations.items()):
            self._counts.pop(series, None)
            self.rotating.add(series)
        self._counts, self._rotations = self._counts | counts, dict(rotated)

    def after_retention(self, record: Record) -> Record:
        """Without what it has let go, as far as the successors are in the mirror."""
        entries, pointers = record.checkpoints, record.small_files
        best = best_of(entries) | {file.points_to for file in pointers}
        unwanted = {c.path for each in _with_rules(entries) for c in retention.surplus(*each)}
        # mmengine and fvcore keep the last few of the series that this file names.
        named = {f.points_to for f in pointers if posixpath.basename(f.name) == "last_checkpoint"}
        kept: dict[str, Entry] = {}
        for series, members in by_series(entries).items():
            doomed, staying = list[Entry](), dict[str, Entry]()
            is_counted = any(entry.name in named for entry in members)
            for entry in members:
                gone = [file for file in entry.files if file.name not in self._here]
                rotated = [file for file in gone if is_rotated(file, self._news)]
                # Retention cannot see what an earlier machine saved. Known rules stand in for it.
                is_unseen = self._seen.isdisjoint(file.name for file in entry.files)
                has_rule = (entry.is_counted or is_counted) and not (entry.is_kept or entry.label)
                if gone == entry.files and entry.name in unwanted:
                    continue
                if entry is members[-1] or entry.name in best:
                    staying[entry.name] = entry
                elif rotated == entry.files or (is_unseen and has_rule and series in self.rotating):
                    doomed.append(entry)
                else:
                    staying[entry.name] = _without(entry, rotated)
            # On a slow link they stand in for those that are here, and have yet to go up.
            lacking = self._counts[series] - sum(
                entry.files[0].name in self._here for entry in staying.values()
            )
            kept |= staying | {e.name: e for e in doomed[max(len(doomed) - lacking, 0) :]}
        return replace(record, checkpoints=[kept[e.name] for e in entries if e.name in kept])


def _without(entry: Entry, gone: list[File]) -> Entry:
    files = [file for file in entry.files if file not in gone]
    is_named_after_one = any(file.name == entry.name for file in gone)
    return replace(entry, name=files[0].name if is_named_after_one else entry.name, files=files)


def _with_rules(
    entries: Iterable[Entry],
) -> Iterable[tuple[list[Checkpoint], list[retention.Rule]]]:
    """For each Checkpointer's folder, with the rules of its newest label."""
    homes = defaultdict(list)
    for entry in entries:
        if (label := entry.decoded_label()) is not None:
            homes[posixpath.dirname(entry.name)].append(Checkpoint.labelled(entry.name, label))
    for labelled in homes.values():
        newest = max(labelled, key=lambda each: each.order).label
        if newest is not None and (rules := retention.from_data(newest.keep)):
            yield labelled, rules
