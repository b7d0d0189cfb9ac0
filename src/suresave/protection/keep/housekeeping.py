"""Acts on a run's files after each save: deletes what `--keep` lets go, and warns of growth."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from itertools import chain

from suresave import events, phrasing
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.formats.names import Pattern, read_name
from suresave.protection.keep import (
    callers,
    deleting,
    earlier_files,
    folder_growth,
    step_series,
    tracking,
)
from suresave.protection.keep.step_series import Match, Series
from suresave.protection.keep.tracking import SavedFile, Tracker
from suresave.protection.keep.traits import Traits
from suresave.protection.run_log import Entry, RunLog
from suresave.protection.settings import Settings
from suresave.storage import folders, targets, volumes
from suresave.storage.os import system

# Looking further back at each save would make a pipeline that writes many files quadratic.
_RECENT_SAVES = 100
_FORECAST_UNTIL_SAVES = 2000
# A round of housekeeping costs about so many folder entries. Where that is far more than a quick
# save is worth, one round serves several saves.
_ENTRIES_A_FILE, _ALWAYS_WORTH_ENTRIES, _ENTRIES_A_SAVE, _BYTES_AN_ENTRY = 10, 3000, 200, 8192
_LONGEST_DELAY_SECONDS = 2
_STRAYS_TO_TELL = 3

_caller: ContextVar[tuple[list[str | int], callers.Habits]] = ContextVar("caller")


class Housekeeper:
    def __init__(
        self,
        settings: Settings,
        log: RunLog,
        best_sources: Mapping[str, Callable[[], Iterable[object]]],
    ) -> None:
        self._settings = settings
        self._log = log
        self._rules = {
            glob: step_series.Rule(Pattern(glob, settings.folder), count)
            for glob, count in settings.keep.items()
        }
        self._tracker = Tracker(self.is_ruled)
        self._saves: list[Entry] = []  # one for each file
        self._earlier: dict[int, Entry] = {}  # of earlier launches, with orders below 0
        self._homes: set[str] = set()  # the folders for which those have been recalled
        self._passed_over: dict[str, int] = {}  # by a resume, after so many saves
        self._last_at: dict[str, int] = {}  # each path's latest save
        self._events_seen = self._saves_seen = 0
        self._ruled: set[int] = set()  # the saves whose files a rule has matched
        self._matched_globs: set[str] = set()
        self._best: dict[str, list[str | int]] = {}  # by holder, which not every save passes
        self._own_settings: dict[str, str] = {}  # by folder, the trainer's way to limit it
        self._debt = 0.0  # of the last round, in entries
        self._last_round = time.monotonic()
        self._is_behind = False
        self._best_sources = best_sources

    def is_ruled(self, path: str) -> bool:
        return any(rule.pattern.split(path) for rule in self._rules.values())

    def rules_in(self, folder: str) -> dict[str, int]:
        return {g: rule.count for g, rule in self._rules.items() if rule.pattern.reaches(folder)}

    def expect_rotation(self, folder: str) -> None:
        """The trainer deletes from this folder itself, so its first few saves are no growth."""
        events.is_first(f"growth {folder}")

    def note_own_setting(self, folder: str, setting: str) -> None:
        self._own_settings[folder] = setting

    def best_held(self, saved: str) -> list[str | int]:
        """The real paths and the steps that the trainer calls its best, as it saves this file."""
        if (caller := _caller.get(None)) is not None:
            return caller[0]
        if not self._rules:
            return []
        self._best |= callers.best_held(read_name("/".join(saved.split(os.sep)[-2:])).step)
        for holder, source in list(self._best_sources.items()):
            self._best[holder] = [str(path) for path in source() if path]
        return [m if isinstance(m, int) else _real(m) for held in self._best.values() for m in held]

    def note_caller(self, saved: str) -> None:
        """For a save that is counted later in this context, when the trainer has moved on."""
        _caller.set((self.best_held(saved), callers.habits()))

    def before_save(self, path: str | None, nbytes: int) -> None:
        """Catch up with renames, while the old names are vacant and before the room is needed."""
        if self._rules and path is not None:
            with suppress(OSError), self._log.lock:
                self._catch_up()
                if not os.path.lexists(path) and (order := self._last_at.get(path)) is not None:
                    self._tracker.locate(self._saves, [order])
                if self._is_behind and volumes.shows_less_than(os.path.dirname(path), 2 * nbytes):
                    self._do_round()
                elif self._saves and tracking.has_moved(self._saves[-1]):
                    self._round_if_due(0)

    def after_save(self, paths: Sequence[str], nbytes: int) -> None:
        with self._log.lock:
            self._catch_up()
            forecasting = (
                nbytes >= CHECKPOINT_FROM_BYTES and len(self._saves) <= _FORECAST_UNTIL_SAVES
            )
            in_ruled_folder = any(self._is_beside_ruled(path) for path in paths)
            if forecasting or in_ruled_folder or self._is_idle_glob_due():
                unruled = self._round_if_due(nbytes)
                self._warn_of_idle_globs(unruled)
                if forecasting:
                    self._warn_of_growth(unruled)

    def after_rename(self) -> None:
        with self._log.lock:
            self._catch_up()
            self._round_if_due(self._saves[-1]["size"] if self._saves else 0)

    def finish(self) -> list[str]:
        """Apply the rules to the files' final names. Returns the globs that never matched."""
        if self._rules:
            self._catch_up()
            self._apply_rules(self._tracker.locate(self._saves, range(len(self._saves))))
        return self._idle_globs()

    def _catch_up(self) -> None:
        entries = self._log.entries()
        for event in entries[self._events_seen :]:
            best = frozenset(event.get("best", ()))
            for file in event.get("files", ()):
                known = {"time": event["time"], "traits": Traits.of(file.get("traits", {}))}
                self._last_at[file["path"]] = len(self._saves)
                self._saves.append({"attempt": "", **file, **known, "best": best})
            if event["kind"] == "deleted":
                for order in event.get("orders", ()):
                    self._tracker.note_deletion(order)
            elif event["kind"] == "passed-over" and event.get("path"):
                self._passed_over[_real(event["path"])] = len(self._saves)
            elif event["kind"] == "matched":
                self._matched_globs.add(event["glob"])
        self._events_seen = len(entries)

    def _is_beside_ruled(self, path: str) -> bool:
        """The file that makes a step's folder whole may be one that no glob matches."""
        newest = self._saves[max(self._ruled)]["path"] if self._ruled else ""
        return self.is_ruled(path) or os.path.dirname(path) == os.path.dirname(newest)

    def _idle_globs(self) -> list[str]:
        return [glob for glob in self._rules if glob not in self._matched_globs]

    def _is_idle_glob_due(self) -> bool:
        counts = (self._rules[glob].count for glob in self._idle_globs())
        return len(self._saves) - _STRAYS_TO_TELL in counts

    def _round_if_due(self, nbytes: int) -> list[SavedFile]:
        self._debt -= _ENTRIES_A_SAVE + nbytes / _BYTES_AN_ENTRY
        is_late = time.monotonic() - self._last_round > _LONGEST_DELAY_SECONDS
        self._is_behind = self._debt > 0 and not is_late
        return [] if self._is_behind else self._do_round()

    def _do_round(self) -> list[SavedFile]:
        """Returns the recent files that no rule speaks of."""
        count = len(self._saves)
        recent = range(max(0, min(self._saves_seen, count - _RECENT_SAVES)), count)
        files = self._tracker.locate(self._saves, sorted({*self._ruled, *recent}))
        cost = self._tracker.entries_searched + len(files) * _ENTRIES_A_FILE
        cost += self._apply_rules(files)
        self._debt = cost if cost > _ALWAYS_WORTH_ENTRIES else 0
        self._saves_seen, self._last_round, self._is_behind = count, time.monotonic(), False
        return [file for file in files if file.order not in self._ruled]

    def _apply_rules(self, files: list[SavedFile]) -> int:
        """Returns how many folder entries it has looked at."""
        files = self._with_forgotten_best([*self._earlier_beside(files), *files])
        for path, saves in self._passed_over.items():  # which can stand in for no other
            inside = os.path.join(path, "")
            files = [
                f for f in files if f.order >= saves or not (f.path + os.sep).startswith(inside)
            ]
        all_series = step_series.series_of(files, list(self._rules.values()))
        checkpoints = [each for series in all_series for each in series.checkpoints]
        self._ruled = {f.order for each in checkpoints for f in each.files if f.order >= 0}
        # What no save of this launch follows may be another run's.
        own = [series for series in all_series if series.checkpoints[-1].order >= 0]
        for glob in self._idle_globs():
            if any(series.rule is self._rules[glob] for series in all_series):
                self._matched_globs.add(glob)
                events.record("matched", glob=glob)
        self._warn_of_strays(own)
        entries_searched = self._delete_surplus(all_series, own)
        for home in self._homes:
            there = (file for each in checkpoints if each.home == home for file in each.files)
            earlier_files.remember(home, filter(self._tracker.is_unchanged, set(there)))
        return entries_searched

    def _earlier_beside(self, files: list[SavedFile]) -> list[SavedFile]:
        """What earlier launches of this run wrote where this one saves."""
        if not self._settings.goes_on:
            return []
        splits = (rule.pattern.split(f.path) for rule in self._rules.values() for f in files)
        for home in sorted({split[0] for split in splits if split} - self._homes):
            self._homes.add(home)
            for save in reversed(earlier_files.recall(home)):
                self._earlier[-1 - len(self._earlier)] = save
        own = {file.path for file in files}
        return [f for f in self._tracker.locate(self._earlier, self._earlier) if f.path not in own]

    def _with_forgotten_best(self, files: list[SavedFile]) -> list[SavedFile]:
        """A restarted trainer may not know its best any more. It stays until it names another."""
        saves = chain(reversed(self._saves), self._earlier.values())  # the newest first
        named = next((save for save in saves if save["best"]), None) if self._homes else None
        if named is None or not self._saves or named["attempt"] == self._saves[-1]["attempt"]:
            return files
        return [replace(file, best=file.best or named["best"]) for file in files]

    def _delete_surplus(self, all_series: list[Series], own: list[Series]) -> int:
        if not (old := step_series.surplus(all_series)):
            return 0
        wanted = deleting.Wanted(old)
        followed = {each for series in own for each in series.checkpoints}
        if old := step_series.surplus(all_series, lambda c: c not in followed or wanted(c)):
            # The trainer's own renames of the successors may not be durable yet.
            newest = [series.checkpoints[-1] for series in all_series if series.checkpoints[1:]]
            paths = [path for each in newest for path in (each.path, each.files[0].path)]
            for folder in set(map(os.path.dirname, paths)):
                system.flush_folder(folder)
        for each in old:
            self._delete(each)
        return wanted.entries_searched

    def _delete(self, checkpoint: Match) -> None:
        shown, is_unchanged = self._shown(checkpoint.path), self._tracker.is_unchanged
        try:
            if not checkpoint.is_folder:
                if not is_unchanged(checkpoint.files[0]):
                    return
            elif why := deleting.why_not_whole(checkpoint, self.is_ruled, is_unchanged):
                events.warning(
                    "retention",
                    f"--keep does not delete {shown}, as {why}, and a checkpoint goes whole or not "
                    f"at all. So {self._shown(os.path.dirname(checkpoint.path))} may keep growing.",
                    once=f"whole {checkpoint.home} {why}",
                )
                return
            # Each process numbers the files of earlier launches for itself.
            orders = sorted({file.order for file in checkpoint.files if file.order >= 0})
            nbytes = deleting.delete(checkpoint)
            events.record("deleted", path=checkpoint.path, nbytes=nbytes, orders=orders)
        except FileNotFoundError:  # another rank was quicker
            pass
        except OSError as error:
            events.warning(
                "retention",
                f"--keep could not delete {shown}: {error.strerror}.",
                once="undeletable",
            )

    def _warn_of_strays(self, all_series: list[Series]) -> None:
        """Matching files that follow no other are never deleted."""
        for glob, rule in self._rules.items():
            strays: dict[tuple[str, str], dict[object, Match]] = defaultdict(dict)
            for series in all_series:
                if series.rule is rule and len(series.checkpoints) <= rule.count:
                    for each in series.checkpoints:
                        strays[each.home, each.name.family][each.name.step or each.path] = each
            for (home, _), by_step in strays.items():
                if len(by_step) >= rule.count + _STRAYS_TO_TELL:
                    names = [self._shown(each.path) for each in by_step.values()]
                    events.warning(
                        "retention",
                        f"--keep {glob}={rule.count} is not keeping its folder bounded: "
                        f"{phrasing.listing(names)} do not look like steps of one run, so they "
                        "all stay.",
                        once=f"strays {glob} {home}",
                    )

    def _warn_of_idle_globs(self, unruled: list[SavedFile]) -> None:
        for glob in self._idle_globs():
            if len(unruled) >= self._rules[glob].count + _STRAYS_TO_TELL:
                events.warning(
                    "retention",
                    f"--keep {glob} has matched no file so far. The run has saved "
                    f"{phrasing.listing([self._shown(file.path) for file in unruled])}.",
                    once=f"idle {glob}",
                )

    def _warn_of_growth(self, files: list[SavedFile]) -> None:
        growth = folder_growth.find_growth([f for f in files if f.nbytes >= CHECKPOINT_FROM_BYTES])
        if growth is None or not events.is_first(f"growth {growth.folder}"):
            return
        folder, free = self._shown(growth.folder), volumes.free_bytes(growth.folder)
        lines = [growth.describe(growth.folder if folder == "." else folder, free)]
        idle = (glob for glob in self._idle_globs() if events.is_first(f"idle {glob}"))
        lines += [f"--keep {glob} has matched no file so far." for glob in idle]
        habits = caller[1] if (caller := _caller.get(None)) else callers.habits()
        count = growth.count_to_keep(free)
        if setting := self._own_settings.get(growth.folder) or habits.setting:
            lines.append(f"The trainer has its own limit on how many it keeps: {setting}.")
        elif globs := self._safe_globs(growth, files, habits):
            rules = {folder_growth.full_glob(folder, glob): count for glob in globs}
            if self._settings.launched:
                how = "pass " + " ".join(f"--keep {phrasing.quoted(f'{g}={count}')}" for g in rules)
            else:
                how = f"call suresave.install(keep={rules!r})"
            lines.append(f"To keep only the newest {count}, {how}")
        numbers: Entry = {"nbytes": growth.checkpoint_bytes, "seconds": growth.interval_seconds}
        events.warning("forecast", "\n".join(lines), path=growth.folder, free_bytes=free, **numbers)

    def _safe_globs(
        self, growth: folder_growth.Growth, files: list[SavedFile], habits: callers.Habits
    ) -> list[str]:
        """Advice is followed blindly, so there is none where the trainer may want an old one."""
        with suppress(OSError):
            is_linked = any(os.stat(file.path).st_nlink > 1 for file in growth.files)
            has_best_apart = any("best" in name.lower() for name in folders.names_in(growth.folder))
            if habits.deletes or is_linked or (habits.has_best and not has_best_apart):
                return []
            proven, is_unchanged = (
                folder_growth.proven_series(growth, files),
                self._tracker.is_unchanged,
            )
            oldest = (checkpoints[0] for checkpoints in proven.values())
            if not any(deleting.why_not_whole(each, bool, is_unchanged) for each in oldest):
                return list(proven)
        return []

    def _shown(self, path: str) -> str:
        with suppress(ValueError):  # on another drive
            relative = os.path.relpath(path, targets.real_path(self._settings.folder))
            if not relative.startswith(os.pardir):
                return relative
        return path


def _real(text: str) -> str:
    return "" if "\0" in text else targets.real_path(text)
