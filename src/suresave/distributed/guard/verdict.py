"""Whether to end a job, and the report that says why. Pure functions of the ranks' statuses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from suresave import phrasing

Place = Literal[
    "collective", "backward", "device sync",  # it may be waiting for other ranks
    "working", "saving",
    "finished",  # it left the job in good order
    "failed",  # it ended on an error or with a non-zero code
    "killed",  # it vanished without a word
]  # fmt: skip

Reason = Literal["death", "interrupt", "deadlock", "standstill"]

WAITING: tuple[Place, ...] = ("collective", "backward", "device sync")
INTERRUPT_SECONDS = 2.0  # that a rank gets to come out of native code after Ctrl+C
RECENT_SECONDS = 1.0  # a rank that has stood for less may still be on its way
_REPORT_ONLY_PATIENCE_SECONDS = 5.0
_STANDSTILL_GRACES = 3
_LONG_WAIT_GRACES = 15
_MOST_GROUPS = 16

_PLACES: dict[Place, str] = {
    "collective": "in a collective",
    "backward": "in a backward pass",
    "device sync": "waiting for the device",
    "working": "at work",
    "saving": "saving",
}


@dataclass(frozen=True)
class Status:
    """What a rank says of itself."""

    rank: int
    place: Place
    where: str = ""  # the innermost calls, or how the rank ended
    still_seconds: float = 0  # since it last ran Python or computed
    collectives: str = ""  # a digest of how many it has begun
    save: Literal["writing", "waiting for room"] | None = None
    error: str = ""  # the traceback of the exception that it handles, or that ended it
    error_time: float = 0
    interrupt: Literal["pending", "handled"] | None = None  # Ctrl+C, and whether Python saw it
    handles_interrupts: bool = False  # the program has a SIGINT handler of its own

    @property
    def is_waiting(self) -> bool:
        return self.place in WAITING

    @property
    def is_writing(self) -> bool:
        return self.save == "writing" or (self.place == "saving" and self.save is None)

    @property
    def is_dead(self) -> bool:
        return self.place in ("failed", "killed")

    @property
    def waits_in_handler(self) -> bool:
        # NCCL only queues a collective, so the wait for it shows as a later device sync.
        return bool(self.error) and self.place in ("collective", "device sync")


@dataclass(frozen=True)
class Verdict:
    reason: Reason
    rank: int  # the one that it is about
    ends_in_seconds: float | None  # None only reports


def patience(grace: float) -> float:
    """How long a deadlock must have lasted. A guard that only reports has to wait for one too."""
    return grace or _REPORT_ONLY_PATIENCE_SECONDS


def concern(own: Status, grace: float) -> Reason | None:
    """Why a rank in this state should ask the others for theirs."""
    if own.is_dead:
        return "death"
    if _ignores_interrupt(own):
        return "interrupt"
    if own.waits_in_handler and own.still_seconds >= patience(grace):
        return "deadlock"
    if own.is_waiting and own.still_seconds >= _STANDSTILL_GRACES * patience(grace):
        return "standstill"
    return None


def judge(
    statuses: Sequence[Status], world_size: int, grace: float, spread_seconds: float = 0
) -> Verdict | None:
    """Judges the answers to one question, given within `spread_seconds` of each other.

    A rank that did not answer may be suspended, or busy with the GIL, and is never held to be dead.
    """
    present = [status for status in statuses if status.place != "finished"]
    all_answered = len({status.rank for status in statuses}) == world_size
    return (
        _interrupt(present)
        or _death(present, grace)
        or (_deadlock(present, grace, spread_seconds) if all_answered else None)
        or _standstill(present, grace)
    )


def seconds_until_worth_asking(statuses: Sequence[Status], grace: float) -> float:
    """No deadlock can be found before the rank that moved last has stood for the grace time."""
    stood = [s.still_seconds if s.is_waiting else 0 for s in statuses if s.place != "finished"]
    left = patience(grace) - min(stood, default=0)
    return left if left > 0 else patience(grace)


def first_error(statuses: Sequence[Status]) -> Status | None:
    """The rank whose trouble came first. Later errors are mostly the broken connections to it."""
    if killed := [status for status in statuses if status.place == "killed"]:
        return killed[0]
    troubled = [status for status in statuses if status.is_dead or status.waits_in_handler]
    return min(troubled, key=lambda status: (status.error_time, status.rank), default=None)


def _ignores_interrupt(status: Status) -> bool:
    if status.interrupt is None or status.still_seconds < INTERRUPT_SECONDS:
        return False
    return status.is_waiting or (status.interrupt == "pending" and status.place == "working")


def _interrupt(present: Sequence[Status]) -> Verdict | None:
    alive = [status for status in present if not status.is_dead]
    stood = [status for status in alive if status.still_seconds >= RECENT_SECONDS]
    for status in filter(_ignores_interrupt, alive):
        if status.interrupt == "handled":  # its way of stopping has hung, if nobody can come
            stuck = sum(other.is_waiting for other in stood) == len(alive)
        elif status.handles_interrupts:  # it will stop in its own way once a busy peer comes
            stuck = sum(not other.is_writing for other in stood) == len(alive)
        else:
            stuck = True
        if stuck:
            return Verdict("interrupt", status.rank, 0)
    return None


def _death(present: Sequence[Status], grace: float) -> Verdict | None:
    first = first_error([status for status in present if status.is_dead])
    return None if first is None else Verdict("death", first.rank, grace or None)


def _deadlock(present: Sequence[Status], grace: float, spread_seconds: float) -> Verdict | None:
    first = first_error(present)
    if first is None or not all(s.is_waiting and s.save != "waiting for room" for s in present):
        return None
    shortest = min(status.still_seconds for status in present)
    if shortest < patience(grace) or shortest <= spread_seconds:
        return None
    # Ranks in the very same collective have all come to it, so it may be just a slow one.
    if len(present) > 1 and len({(s.where, s.collectives, bool(s.error)) for s in present}) == 1:
        return None
    return Verdict("deadlock", first.rank, 0 if grace else None)


def _standstill(present: Sequence[Status], grace: float) -> Verdict | None:
    waiting = [status for status in present if status.is_waiting]
    if not waiting or any(status.save == "waiting for room" for status in present):
        return None  # a pause for room announces itself
    longest = max(waiting, key=lambda status: status.still_seconds)
    nobody_moves = all(status.still_seconds >= patience(grace) for status in present)
    graces = _STANDSTILL_GRACES if nobody_moves else _LONG_WAIT_GRACES
    if longest.still_seconds < graces * patience(grace):
        return None
    return Verdict("standstill", longest.rank, None)


def report(verdict: Verdict, statuses: Sequence[Status], world_size: int) -> str:
    """What happened, the first error, and where each rank was."""
    lines = [headline(verdict, statuses)]
    first = first_error(statuses)
    if first is not None and first.error:
        lines += [f"The first error, on rank {first.rank}:", first.error.rstrip()]
    lines += ["Where each rank was:", *_whereabouts(statuses, world_size)]
    if verdict.reason == "deadlock":
        lines.append(
            "A handler that only some ranks reach must not call a collective, and a sharded or "
            "distributed save is one. Let the error end the rank instead."
        )
    return "\n".join(lines)


def headline(verdict: Verdict, statuses: Sequence[Status]) -> str:
    status = next(status for status in statuses if status.rank == verdict.rank)
    rank, stood = f"rank {status.rank}", phrasing.duration(status.still_seconds)
    if verdict.reason == "standstill":
        return f"For {stood}, {rank} has been waiting. This is only a report: the job goes on."
    what = {
        "death": f"{rank} {status.where}",
        "interrupt": f"after Ctrl+C, {rank} is stuck in native code",
        "deadlock": f"{rank} has waited in a collective inside an exception handler for {stood}, "
        "and no other rank can come to it",
    }[verdict.reason]
    if verdict.ends_in_seconds is None:
        return f"The job cannot go on: {what}. With a grace time of 0, this is only a report."
    if verdict.ends_in_seconds:
        return f"Ending the job within {phrasing.duration(verdict.ends_in_seconds)}: {what}."
    return f"Ending the job: {what}."


def _whereabouts(statuses: Sequence[Status], world_size: int) -> list[str]:
    groups: dict[str, list[int]] = {}
    for status in statuses:
        groups.setdefault(_describe(status), []).append(status.rank)
    if silent := set(range(world_size)) - {status.rank for status in statuses}:
        groups["no answer (suspended, holding the GIL, out of reach, or gone)"] = list(silent)
    # In a large job, the odd ones out matter most.
    ordered = sorted(groups.items(), key=lambda group: (len(group[1]), min(group[1])))
    if len(ordered) > _MOST_GROUPS:
        others = [rank for _, ranks in ordered[_MOST_GROUPS - 1 : -1] for rank in ranks]
        ordered[_MOST_GROUPS - 1 : -1] = [("elsewhere", others)]
    return [f"  {_name_ranks(ranks)}: {text}" for text, ranks in ordered]


def _describe(status: Status) -> str:
    if status.place not in _PLACES:
        return status.where or status.place
    text = _PLACES[status.place]
    if status.waits_in_handler:
        text += ", inside an exception handler"
    if status.save is not None:
        text += f", with a save {'being written' if status.save == 'writing' else status.save}"
    return f"{text}: {status.where}" if status.where else text


def _name_ranks(ranks: Sequence[int]) -> str:
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    names = [str(low) if low == high else f"{low}-{high}" for low, high in spans]
    return ("rank " if len(ranks) == 1 else "ranks ") + phrasing.listing(names, most=8)
