"""What a run's events add up to, for `status` and for notifications. It does no I/O."""

import os
import re
from itertools import islice

from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.formats.names import read_name, series_key
from suresave.policy import forecast
from suresave.reporting.mirror_state import Entry as Entry
from suresave.reporting.mirror_state import MirrorState

_CHECKPOINT_WORD = re.compile("model|ckpt|checkpoint|weight|last|latest|best|final", re.IGNORECASE)
_SIDE_FILE_SHARE = 0.1  # of the largest
_NEARBY_SAVES = 64  # among which are the other files of a step, and what a trainer renames
_READINGS = 3
# A pause is recorded anew every ten minutes. After that its process is gone.
_STALE_PAUSE_SECONDS = 900
_ENDS_OWN_PAUSE = ("unpaused", "failed", "not-saved", "crashed", "stopped")
_ENDS_ALL_PAUSES = ("restarted", "not-restarted", "resumed", "ended")


class History:
    def __init__(self, *, is_partial: bool = False) -> None:
        """`is_partial` says that earlier events are missing."""
        self.is_partial = is_partial
        self.entries: list[Entry] = []
        self.last: dict[str, Entry] = {}  # of each kind, in the latest attempt
        self.mirrors: dict[tuple[str, str | None], MirrorState] = {}  # by URL and folder
        self._saves: list[Entry] = []
        self._on_disk: dict[str, Entry] = {}  # by path, the newest last
        self._pauses: dict[int | None, Entry] = {}  # by process
        self._largest_bytes = 0
        self._knows_weights = False
        self._keeps_all = False

    def add(self, entry: Entry) -> None:
        kind, path = entry["kind"], entry.get("path")
        self.entries.append(entry)
        if kind == "restarted":
            self.last = {"started": self.last["started"]} if "started" in self.last else {}
        self.last[kind] = entry
        if kind == "paused":
            self._pauses[entry.get("pid")] = entry
        elif kind in _ENDS_OWN_PAUSE:
            self._pauses.pop(entry.get("pid"), None)
        elif kind in _ENDS_ALL_PAUSES:
            self._pauses.clear()
        if kind in ("forecast", "deleted", "rotated"):
            self._keeps_all = kind == "forecast"
        if "mirror" in entry:
            key = entry["mirror"], entry.get("folder")
            self.mirrors.setdefault(key, MirrorState(*key)).add(entry)
        if path:
            self._track(kind, path, entry)

    def _track(self, kind: str, path: str, entry: Entry) -> None:
        if kind == "saved":
            self._on_disk.pop(path, None)
            self._on_disk[path] = save = {"nbytes": 0, **entry}
            self._saves.append(save)
            self._largest_bytes = max(self._largest_bytes, save["nbytes"])
            self._knows_weights |= entry.get("has_weights", False)
        elif kind == "resumed":
            self._on_disk[path] = self._on_disk.pop(path, entry) | {"is_resumed": True}
        elif kind in ("deleted", "rotated", "passed-over"):
            if self._on_disk.pop(path, None) is None:  # a folder, whose files were saved one by one
                for each in list(islice(reversed(self._on_disk), _NEARBY_SAVES)):
                    if is_within(each, path):
                        del self._on_disk[each]
        elif kind == "renamed" and (source := entry.get("source")):
            self._on_disk.pop(path, None)
            recent = list(islice(reversed(self._on_disk), _NEARBY_SAVES))
            for old, save in [(old, self._on_disk.pop(old)) for old in reversed(recent)]:
                if is_within(old, source):
                    old = save["path"] = path + old[len(source) :]
                self._on_disk[old] = save

    def pause(self, now: float) -> Entry | None:
        """The latest word of a save that still waits for room."""
        recent = (e for e in self._pauses.values() if now - e["time"] < _STALE_PAUSE_SECONDS)
        return max(recent, key=lambda entry: entry["time"], default=None)

    def checkpoints(self) -> list[Entry]:
        """The saves, but for those of side files."""
        return list(filter(self._is_checkpoint, self._saves))

    def last_good(self) -> Entry | None:
        """Its "saved" event, or the "resumed" event of one from before this run."""
        newest_first = list(reversed(self._on_disk.values()))
        for at, save in enumerate(newest_first):
            if save.get("non_finite") or save.get("interrupted"):
                continue
            if save.get("is_resumed"):
                return save
            if self._is_checkpoint(save):
                nearby = newest_first[max(at - _NEARBY_SAVES, 0) : at + _NEARBY_SAVES]
                bad = {_step_of(each["path"]) for each in nearby if each.get("non_finite")}
                if not bad or _step_of(save["path"]) not in bad:
                    return save
        return None

    def last_non_finite(self) -> Entry | None:
        """Unless the run has saved a good one since."""
        good = self.last_good()
        for save in reversed(self._on_disk.values()):
            if save is good or save.get("non_finite"):
                return None if save is good else save
        return None

    def disk(self) -> tuple[Entry, forecast.Trend | None] | None:
        """The latest checkpoint that knows the free space, and where that is heading."""
        readings: list[forecast.Reading] = []
        latest, saved_bytes = None, 0
        for save in islice(reversed(self._saves), _READINGS * _NEARBY_SAVES):
            if "free_bytes" in save and self._is_checkpoint(save):
                latest = latest or save
                if series_key(save["path"]) == series_key(latest["path"]):
                    readings.append(forecast.Reading(save["time"], save["free_bytes"], saved_bytes))
            if len(readings) == _READINGS:
                break
            saved_bytes -= save["nbytes"]
        if latest is None:
            return None
        trend = forecast.trend(readings[::-1], keeps_all=self._keeps_all)
        # The first checkpoints of a rotation look like growth, and "forecast" tells them apart.
        if trend and trend.is_own and trend.more and not (self._keeps_all or self.is_partial):
            trend = None
        return latest, trend

    def _is_checkpoint(self, save: Entry) -> bool:
        path, is_large = save["path"], save["nbytes"] >= CHECKPOINT_FROM_BYTES
        if "step" in save or (is_large and save.get("has_weights")):
            return True
        if self._knows_weights and save.get("has_weights") is False:
            return False
        if save["nbytes"] < self._largest_bytes * _SIDE_FILE_SHARE:
            return False
        return bool(
            is_large or _CHECKPOINT_WORD.search(os.path.basename(path)) or _step_of(path) != path
        )


def is_within(path: str, top: str) -> bool:
    return path == top or path.startswith((f"{top}/", f"{top}\\"))


def _step_of(path: str) -> object:
    """Equal for the files of one checkpoint, such as `G_200.pth` and `D_200.pth`."""
    folder, name = os.path.split(path)
    if step := read_name(name).step:
        return folder, step
    return folder if read_name(os.path.basename(folder)).labelled else path
