"""Whether the checkpoints to come will fit the disk, and when it will be full. It does no I/O."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from suresave import phrasing
from suresave.policy.retention import Best, Every, Last, Rule

_UNKNOWN_ROOM = "the disk does not say how much is free."


class Forecast(NamedTuple):
    fits: bool
    text: str
    needed_bytes: int | None = None  # by the checkpoints that will exist at a time
    room_bytes: int | None = None


class Reading(NamedTuple):
    """Taken just after a checkpoint and before its rotation, when the disk is at its fullest."""

    time: float
    free_bytes: float
    saved_bytes: float  # by the run so far


class Trend(NamedTuple):
    more: int  # checkpoints that still fit
    seconds: float  # from the last reading until the first that does not
    is_own: bool  # the run's checkpoints alone explain it, so a rotation may yet end it


def forecast(
    nbytes: int,
    rules: Sequence[Rule],
    every_steps: int | None,
    total_steps: int | None,
    room_bytes: int | None,
) -> Forecast:
    """`room_bytes` is the free space plus what the folder's checkpoints take already.

    Without `rules`, nobody knows how many there will be.
    """
    if not rules:
        text = f"A checkpoint takes {phrasing.size(nbytes)}"
        if room_bytes is None:
            return Forecast(True, f"{text}; {_UNKNOWN_ROOM}")
        room, count = phrasing.size(room_bytes), room_bytes // nbytes
        text += f", and the disk ({room} free) has room for {count:,}."
        return Forecast(count > 0, text, nbytes, room_bytes)
    count = max((rule.n for rule in rules if isinstance(rule, Last)), default=1)
    count += sum(rule.n for rule in rules if isinstance(rule, Best))
    count += 1  # the new one is whole before an old one goes
    strides = [math.lcm(r.steps, every_steps or 1) for r in rules if isinstance(r, Every)]
    if total_steps is not None:
        coarse = {s for s in strides if not any(s % other == 0 and s != other for other in strides)}
        count += sum(total_steps // stride for stride in coarse)
        if every_steps is not None:
            count = min(count, -(-total_steps // every_steps))
    text = f"A checkpoint takes {phrasing.size(nbytes)}. "
    text += "At most" if total_steps is not None or not strides else "At first"
    text += f" {count:,} will exist at a time ({phrasing.size(count * nbytes)})"
    if room_bytes is None:
        return Forecast(True, f"{text}; {_UNKNOWN_ROOM}")
    room = phrasing.size(room_bytes)
    if count * nbytes > room_bytes:
        return Forecast(
            False,
            f"{text}, which does not fit the disk: its {room} hold {room_bytes // nbytes:,}. Keep "
            f"fewer, or free {phrasing.size(count * nbytes - room_bytes)}.",
            count * nbytes,
            room_bytes,
        )
    text += f", which fits the disk ({room})."
    if strides and total_steps is None:
        last_step = (room_bytes // nbytes - count + 1) * min(strides)
        text += f" With Every, it will be full at about step {last_step:,}."
    return Forecast(True, text, count * nbytes, room_bytes)


def trend(readings: Sequence[Reading], *, keeps_all: bool) -> Trend | None:
    """None unless the disk has lost room from each checkpoint to the next, to whomever."""
    if len(readings) < 3:
        return None
    steps = list(pairwise(readings))
    own = (readings[-1].saved_bytes - readings[0].saved_bytes) / len(steps)
    # The least, as a single large download says nothing of the hours to come.
    loss = max(min(old.free_bytes - new.free_bytes for old, new in steps), own * keeps_all)
    if loss < 1:
        return None
    more = int(readings[-1].free_bytes // loss)
    interval = max(readings[-1].time - readings[0].time, 0) / len(steps)
    return Trend(more, (more + 1) * interval, own / 2 < loss < own * 1.5)


def by_the_clock(shown: str, nbytes: int, interval_seconds: float, free_bytes: int | None) -> str:
    """For a folder of which no setting is known, but which has been seen to grow."""
    interval = max(interval_seconds, 1e-3)
    text = (
        f"{shown} grows by {phrasing.size(nbytes)} every {phrasing.duration(interval)} "
        f"({phrasing.size(nbytes * 3600 / interval)} an hour)."
    )
    if free_bytes is None:
        return text
    more = free_bytes // nbytes
    return (
        f"{text} If nothing is deleted, the disk ({phrasing.size(free_bytes)} free) will be full "
        f"in about {phrasing.duration((more + 1) * interval)}, after "
        f"{phrasing.count(more, 'more checkpoint')}."
    )
