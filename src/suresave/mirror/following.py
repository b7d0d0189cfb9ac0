"""Which of a mirror's checkpoints matter most, and which may go. It does no I/O."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from suresave.formats.checkpoint import Checkpoint
from suresave.mirror.record import Entry, File, Record, series_of
from suresave.mirror.reports import News
from suresave.mirror.scanning import Local
from suresave.policy import retention
from suresave.policy.retention import Best, Every

# Hugging Face's libraries keep the last few of these and the best, and no others.
_BY_COUNT = re.compile(r"(.*/)?checkpoint[-_]\d+/(trainer_state\.json|random_states_0\.pkl)")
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
    names = [file.name]
    while "/" in names[-1]:
        names.append(posixpath.dirname(names[-1]))
    # The time tells a name that was used again. A file server's clock may be a little ahead.
    return any(news.rotated.get(name, 0) + _SLACK_SECONDS > file.mtime_ns / 1e9 for name in names)


def has_rotated(news: News) -> set[str]:
    return {series_of(name) for name in news.rotated}


def after_retention(record: Record, here: Sequence[Local], news: News) -> Record:
    """Without what local retention has let go, as far as its successors are in the mirror."""
    names = {name for local in here for name in local.files}
    counts = Counter(local.series for local in here)
    best = best_of(record.checkpoints) | {file.points_to for file in record.small_files}
    # Retention cannot see those that an earlier machine saved, so only known rules stand in for it.
    unwanted = {
        c.path for each in _with_rules(record.checkpoints) for c in retention.surplus(*each)
    }
    by_count, rotating = set(map(series_of, news.by_count)), has_rotated(news)
    kept: dict[str, Entry] = {}
    for series, entries in by_series(record.checkpoints).items():
        doomed, staying = list[Entry](), dict[str, Entry]()
        for entry in entries:
            gone = [file for file in entry.files if file.name not in names]
            rotated = [file for file in gone if is_rotated(file, news)]
            is_counted = series in by_count or any(_BY_COUNT.fullmatch(f.name) for f in entry.files)
            is_outrun = series in rotating and is_counted and not (entry.is_kept or entry.label)
            if gone == entry.files and entry.name in unwanted:
                continue
            if entry is entries[-1] or entry.name in best:
                staying[entry.name] = entry
            elif gone == entry.files and (rotated == gone or is_outrun):
                doomed.append(entry)
            else:
                staying[entry.name] = _without(entry, rotated)
        # On a slow link they stand in for those that are here, and have yet to go up.
        lacking = counts[series] - sum(e.files[0].name in names for e in staying.values())
        kept |= staying | {e.name: e for e in doomed[max(len(doomed) - lacking, 0) :]}
    return replace(record, checkpoints=[kept[e.name] for e in record.checkpoints if e.name in kept])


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
