"""Which of a run's events need a person, and how often they are told. It does no I/O."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from suresave import phrasing
from suresave.reporting import event_text
from suresave.reporting.history import Entry, History
from suresave.reporting.mirror_state import MirrorState

Level = Literal["info", "success", "warning", "failure"]  # Apprise's

# After a notice, those like it are held back for a time, which doubles while they keep coming.
_FIRST_QUIET_SECONDS, _LONGEST_QUIET_SECONDS = 600, 6 * 3600
_BETWEEN_PAUSES_SECONDS = 900  # well within the time for which a pause waits
_SOON_SECONDS, _VERY_SOON_SECONDS = 24 * 3600, 3600
_OUTAGE_SECONDS = 300
_MANY_BEHIND, _SAME_SAVE_SECONDS = 3, 60  # a trainer may save its last and its best at once
_LATE_SECONDS, _FIRST_UPLOAD_SECONDS = 600, 3600
_GROWTH = 3  # of a lag, against the usual upload, and from one notice to the next

_HEADLINES = {
    "failed": "a save failed",
    "will-fail": "the save will fail",
    "not-learning": "not learning",
    "restarted": "restarted",
    "guard-ending": "ended by the hang guard",
    "mirror-taken": "the mirror was taken over",
}
_LEVELS: dict[str, Level] = {"finished": "success", "stopped": "info", "failed": "failure"}


class Notice(NamedTuple):
    headline: str
    text: str
    level: Level = "warning"


@dataclass
class _Topic:
    quiet_seconds: float = _FIRST_QUIET_SECONDS
    quiet_until: float = -math.inf
    held: Notice | None = None  # the latest
    held_count: int = 0

    def release(self) -> Notice:
        assert self.held is not None
        notice, more = self.held, self.held_count - 1
        self.held, self.held_count = None, 0
        return notice._replace(text=f"{notice.text} ({more:,} more like it.)") if more else notice


@dataclass
class _MirrorWatch:
    """A spell of trouble is told when it begins, as it grows, and when it is over."""

    told_at: float | None = None
    told_lag_seconds: float = 0
    told_outage: Entry | None = None
    quiet_seconds: float = _FIRST_QUIET_SECONDS
    quiet_until: float = -math.inf

    def look(self, mirror: MirrorState, now: float) -> Notice | None:
        if "mirror-taken" in mirror.troubles:
            return None
        outage = mirror.troubles.get("mirror-outage")
        lag_seconds = 0 if mirror.since is None else now - mirror.since
        is_late = _is_late(mirror, lag_seconds)
        if self.told_at is not None and not outage:
            # Not at once after an upload, as the word of the new lag follows that of the upload.
            has_moved = mirror.newest and self.told_at < mirror.newest["time"] <= now - 1
            if mirror.behind == 0 or (has_moved and mirror.behind == 1 and not is_late):
                self.told_at, self.told_lag_seconds, self.told_outage = None, 0, None
                return Notice("the mirror has caught up", _lag(mirror, now), "info")
            if has_moved and self.told_outage:
                self.told_outage = None
                return Notice("uploads work again", _lag(mirror, now), "info")
        is_out = outage is not None and now - outage["time"] >= _OUTAGE_SECONDS
        has_grown = is_late and lag_seconds >= _GROWTH * self.told_lag_seconds
        if now < self.quiet_until or not (has_grown or (is_out and not self.told_outage)):
            return None
        # A link that is only just too slow falls behind and catches up again and again.
        is_repeat = now - self.quiet_until < _LONGEST_QUIET_SECONDS
        quiet = min(2 * self.quiet_seconds, _LONGEST_QUIET_SECONDS)
        self.quiet_seconds = quiet if is_repeat else _FIRST_QUIET_SECONDS
        self.told_at, self.quiet_until = now, now + self.quiet_seconds
        self.told_lag_seconds, self.told_outage = lag_seconds, outage
        if outage is None:
            return Notice("the mirror is behind", _lag(mirror, now))
        text = f"For {phrasing.duration(max(now - outage['time'], 1))}, "
        text += f"{event_text.describe(outage)}. They are tried again, and training goes on."
        return Notice("uploads fail", f"{text} {_lag(mirror, now)}")


def _is_late(mirror: MirrorState, lag_seconds: float) -> bool:
    if mirror.since is None:
        return False
    if (mirror.behind or 0) >= _MANY_BEHIND and mirror.grew_at - mirror.since >= _SAME_SAVE_SECONDS:
        return True
    if not mirror.upload_seconds:
        return lag_seconds >= _FIRST_UPLOAD_SECONDS
    return lag_seconds >= max(_GROWTH * statistics.median(mirror.upload_seconds), _LATE_SECONDS)


def _lag(mirror: MirrorState, now: float) -> str:
    return f"The mirror {event_text.lag(mirror, now)}."


class Notices:
    def __init__(self) -> None:
        self._history = History()
        self._topics: dict[str, _Topic] = defaultdict(_Topic)  # by headline
        self._mirrors: dict[MirrorState, _MirrorWatch] = defaultdict(_MirrorWatch)
        self._due: list[Notice] = []
        self._is_pause_told = False
        self._next_pause_from = -math.inf
        self._is_nan_told = False
        self._untold_nan: Entry | None = None
        self._urgency_told = 0  # of the disk
        self._urgent_at = -math.inf

    def add(self, entry: Entry) -> None:
        kind, now = entry["kind"], entry["time"]
        self._history.add(entry)
        self._watch_pause(now, entry)
        self._is_nan_told &= kind not in ("restarted", "resumed")
        if kind in _HEADLINES:
            text = _sentence(event_text.describe(entry))
            if kind in ("failed", "restarted"):
                text += f" {self._last_good(now)}"
            self._offer(Notice(_HEADLINES[kind], text), now)
        elif kind == "rehearsed" and not entry.get("fits", True):
            self._offer(Notice("the disk will not do", _sentence(event_text.describe(entry))), now)
        elif (kind == "non-finite" or entry.get("non_finite")) and not self._is_nan_told:
            self._is_nan_told, self._untold_nan = True, entry
        if kind == "forecast" or (kind == "saved" and "free_bytes" in entry):
            self._watch_disk(now)

    def due(self, now: float) -> list[Notice]:
        """Each is returned once."""
        self._watch_pause(now, None)
        self._tell_nan(now)
        for mirror in self._history.mirrors.values():
            if notice := self._mirrors[mirror].look(mirror, now):
                self._due.append(notice)
        for topic in self._topics.values():
            if topic.held is not None and now >= topic.quiet_until:
                topic.quiet_seconds = min(2 * topic.quiet_seconds, _LONGEST_QUIET_SECONDS)
                topic.quiet_until = now + topic.quiet_seconds
                self._due.append(topic.release())
        due, self._due = self._due, []
        return due

    def last(self, now: float, ending: Notice | None) -> list[Notice]:
        """All that is left, with the end last."""
        self._tell_nan(now)
        left = [*self._due, *(each.release() for each in self._topics.values() if each.held)]
        if "ended" in self._history.last:
            outcome = event_text.outcome_of(self._history)
            ending = Notice(outcome, _sentence(event_text.ending(self._history)), _LEVELS[outcome])
        elif ending is not None and (stopped := self._history.last.get("stopped")):
            ending = Notice("stopped", _sentence(event_text.describe(stopped)), "info")
        if unfinished := event_text.unfinished_uploads(self._history):
            words = "" if "ended" in self._history.last else _sentence("; ".join(unfinished))
            headline, text, _ = ending or Notice("ended", "")
            ending = Notice(f"{headline}, and not mirrored", f"{text} {words}".strip(), "failure")
        if ending is not None:
            left.append(ending._replace(text=f"{ending.text} {self._last_good(now)}"))
        return left

    def _offer(self, notice: Notice, now: float) -> None:
        topic = self._topics[notice.headline]
        if now < topic.quiet_until or topic.held is not None:
            topic.held, topic.held_count = notice, topic.held_count + 1
        else:
            self._topics[notice.headline] = _Topic(quiet_until=now + _FIRST_QUIET_SECONDS)
            self._due.append(notice)

    def _watch_pause(self, now: float, entry: Entry | None) -> None:
        """All ranks' pauses are one. A later one is told only if it outlasts the quiet time."""
        pause = self._history.pause(now)
        if pause is None and self._is_pause_told:
            self._is_pause_told = False
            if entry is not None and entry["kind"] == "unpaused":
                self._due.append(Notice("going on", _sentence(event_text.describe(entry)), "info"))
            else:
                self._due.append(Notice("pause over", "The pause has ended without that save."))
        elif pause and not self._is_pause_told and now >= self._next_pause_from:
            self._is_pause_told, self._next_pause_from = True, now + _BETWEEN_PAUSES_SECONDS
            left = pause["time"] + pause.get("seconds", 0) - now
            limit = f" within {phrasing.duration(left)}" if left >= 1 else ""
            advice = f"Make room{limit}, and the run goes on by itself."
            self._due.append(Notice("paused", f"{_sentence(event_text.describe(pause))} {advice}"))

    def _tell_nan(self, now: float) -> None:
        """Not at the first word of it, which may name a temporary file."""
        if (entry := self._untold_nan) is not None:
            self._untold_nan, save = None, self._history.last_non_finite()
            text = event_text.describe((save or entry) | {"kind": "non-finite"}) + "."
            self._offer(Notice("NaN", f"{text} {self._last_good(now)}" if save else text), now)

    def _watch_disk(self, now: float) -> None:
        save, trend = self._history.disk() or ({}, None)
        urgency = 0
        if trend is not None:
            urgency = (trend.seconds < _SOON_SECONDS) + (trend.seconds < _VERY_SOON_SECONDS)
            urgency = urgency if trend.more else 2
        if urgency > self._urgency_told:
            self._urgency_told, self._urgent_at = urgency, now
            text = f"The disk of {save['path']} has {event_text.outlook(save, trend, now)}."
            self._offer(Notice(f"the disk will be full {'very ' * (urgency - 1)}soon", text), now)
        elif self._urgency_told > urgency and now - self._urgent_at > _LONGEST_QUIET_SECONDS:
            self._urgency_told = urgency  # not at once, as free space goes up and down

    def _last_good(self, now: float) -> str:
        if (good := self._history.last_good()) is None:
            return "No good checkpoint is on record."
        if good["kind"] == "resumed":
            return f"It had resumed from {good['path']}."
        age = phrasing.duration(max(now - good["time"], 1))
        size = phrasing.size(good["nbytes"])
        return f"The last good checkpoint is {good['path']} ({size}, {age} old)."


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
