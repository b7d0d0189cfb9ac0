"""Words for the journal's events, from their fields alone. Any field may be missing."""

import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

from suresave import phrasing
from suresave.errors import SUMMARIES
from suresave.policy.forecast import Trend
from suresave.reporting.history import Entry, History
from suresave.reporting.mirror_state import MirrorState

Outcome = Literal["finished", "stopped", "failed"]

_VERDICTS = {
    "will-repeat": "it would only fail again",
    "no-progress": "the same failure came twice, with no new checkpoint",
    "used-up": "--restarts is used up",
}
_PLAIN = {
    "started": "started",
    "interrupted": "interrupted in mid-step",
    "recovered": "saving works again",
    "at-risk": "warned of a save that is not protected",
    "rescued": "a rescue copy was made",
    "not-rescued": "a rescue copy failed",
    "from-zero": "the trainer had begun from zero, and was stopped before it saved",
    "guard-report": "the hang guard found ranks that wait",
    "guard-ending": "the hang guard ended the job, as a rank had failed or hung",
    "not-notified": "a notification could not be sent",
}


def describe(entry: Entry, shown: Callable[[str], str] = str) -> str:
    """Empty for what is not worth a line. `shown` may shorten a path."""
    kind, cause = entry["kind"], _cause(entry)
    path = shown(entry.get("path", "")) or "a checkpoint"
    step = f"step {entry['step']:,}" if "step" in entry else ""
    nbytes, free = _size(entry, "nbytes", "{}"), _size(entry, "free_bytes", "{} free")
    took = f" in {seconds(entry['seconds'])}" if "seconds" in entry else ""
    mirror = entry.get("mirror") or "the mirror"
    match kind:
        case "saved":
            remarks = [
                "with NaN or infinity" if entry.get("non_finite") else "",
                "interrupted in mid-step" if entry.get("interrupted") else "",
                f"not protected: {entry['flaw']}" if entry.get("flaw") else "",
            ]
            return _joined(f"saved {path}{_aside(nbytes + took)}", *remarks)
        case "unprotected":
            return f"a save{_aside(nbytes)} passed through unprotected"
        case "renamed":
            return f"renamed {shown(entry.get('source', '')) or 'a file'} to {path}"
        case "deleted":
            return f"--keep deleted {path}{_aside(nbytes)}"
        case "rotated":
            return f"the trainer deleted {path}"
        case "failed":
            return _because(f"could not save {path if entry.get('path') else step or path}", cause)
        case "paused":
            needs = _size(entry, "nbytes", "{} needed")
            return f"paused: no room for {path}{_aside(needs, free)}"
        case "unpaused":
            return f"there is room again: {path} is written"
        case "rehearsed" if nbytes:
            needed, room = entry.get("needed_bytes", 0), entry.get("free_bytes", 0)
            if not entry.get("fits", True) and needed <= room:
                return f"rehearsed a save of {nbytes}: the disk cannot protect or hold them"
            need = f"checkpoints need {phrasing.size(needed)}, the disk has {phrasing.size(room)}"
            return _because(f"rehearsed a save of {nbytes}", need if needed else "")
        case "will-fail":
            return _because("a rehearsal shows that the save will fail", cause)
        case "forecast":
            growth = _size(entry, "nbytes", " by {}")
            every = f" every {phrasing.duration(entry['seconds'])}" if "seconds" in entry else ""
            return (
                f"{shown(entry.get('path', '')) or 'a folder'} grows{growth}{every}{_aside(free)}"
            )
        case "non-finite":
            return f"NaN or infinite values in {path}{_aside(step)}"
        case "not-learning":
            why, window = "the weights have not changed", entry.get("window")
            if window and "skipped" in entry:
                why = f"{entry['skipped']} of the last {window} updates were skipped"
            elif window:
                why = f"the learning rate has been 0 for {window} steps"
            return f"not learning{_aside(step)}: {why}"
        case "resumed":
            return f"resumed from {path}{_aside(step)}"
        case "passed-over":
            return _because(f"passed over {path}", cause)
        case "damaged":
            return _because(f"loaded {path}, which is not sound", cause)
        case "stopping" | "stopped":
            what = "told to stop" if kind == "stopping" else "the trainer stopped"
            return f"{what}{_aside(_signal(entry.get('signal', 0)), step)}"
        case "crashed":
            return _because("an error ended a process", cause)
        case "restarted":
            return f"restart {entry.get('attempt', 1)}, as the trainer failed: {_failure(entry)}"
        case "not-restarted":
            return _because("not restarted", _VERDICTS.get(entry.get("verdict", ""), ""))
        case "restored":
            return f"restored {path} from {mirror}{_aside(nbytes + took)}"
        case "mirrored":
            return f"mirrored {path} to {mirror}{_aside(nbytes + took)}"
        case "mirror-lag" if entry.get("behind", 0) > 1:  # one is only an upload under way
            return f"{mirror} is {phrasing.count(entry['behind'], 'checkpoint')} behind"
        case "mirror-outage":
            return _because(f"uploads to {mirror} fail", cause)
        case "mirror-taken":
            where = f" on {entry['host']}" if entry.get("host") else ""
            return f"another run{where} has taken over {mirror}, and this one uploads no more"
        case "not-mirrored":
            if entry.get("cause") == "file-locked":  # as after a takeover
                cause = "another run or program was using it"
            return _because(f"the newest checkpoint did not reach {mirror}", cause)
        case "mirror-remark":
            return f"warned about {mirror}: see the run's output"
    return _PLAIN.get(kind, "")


def outcome_of(history: History) -> Outcome:
    """Of a run that has ended."""
    ended = history.last["ended"]
    if ended.get("signal"):
        return "stopped"
    return "failed" if ended.get("status") else "finished"


def ending(history: History) -> str:
    ended, outcome = history.last["ended"], outcome_of(history)
    text = outcome + (f" after {phrasing.duration(ended['seconds'])}" if "seconds" in ended else "")
    if outcome == "stopped":
        text += f" by {_signal(ended['signal'])}"
    elif outcome == "failed":
        refusal = history.last.get("not-restarted")
        if any(entry.get("cause") == ended.get("cause") for entry in _not_mirrored(history)):
            ended = ended | {"cause": ""}  # it is the mirror's, and follows
        why = _PLAIN["from-zero"] if "from-zero" in history.last else _failure(ended)
        text += f": {why}" + (f"; {describe(refusal)}" if refusal else "")
    return "; ".join([text, *unfinished_uploads(history)])


def unfinished_uploads(history: History) -> list[str]:
    return list(map(describe, _not_mirrored(history)))


def lag(mirror: MirrorState, now: float | None, shown: Callable[[str], str] = str) -> str:
    """How far it is behind. Without `now`, for a run that is over."""
    if "mirror-taken" in mirror.troubles:  # what it holds is no longer this run's to say
        return f"{mirror.url} was taken over"
    state = "up to date" if mirror.behind == 0 else "in use"
    if mirror.behind:
        state = f"{phrasing.count(mirror.behind, 'checkpoint')} behind"
        if now is not None and mirror.since is not None and now - mirror.since >= 1:
            state += f", for {phrasing.duration(now - mirror.since)}"
        if mirror.unsent_bytes:
            state += f" ({phrasing.size(mirror.unsent_bytes)} to send)"
    newest = shown((mirror.newest or {}).get("path", ""))
    last = f"; the last upload was {newest}" if newest else ""
    return f"{mirror.url} {'was' if now is None else 'is'} {state}{last}"


def outlook(save: Entry, trend: Trend | None, now: float | None) -> str:
    """What `History.disk` has found. Without `now`, for a run that is over."""
    free = f"{phrasing.size(save['free_bytes'])} free"
    if trend is None:
        return f"{free} at the last checkpoint"
    if not trend.more and now is not None:
        return f"{free}; at this rate the next checkpoint will not fit"
    more = phrasing.count(trend.more, "more checkpoint")
    if now is None:
        return f"{free} at the last checkpoint; at that rate, enough for {more}"
    left = save["time"] + trend.seconds - now
    when = f" in about {phrasing.duration(left)}" if left >= 1 else ""
    return f"{free}; at this rate full{when}, after {more}"


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value < 10 else f"{value:,.0f} s"


def _not_mirrored(history: History) -> Iterator[Entry]:
    return filter(None, (each.troubles.get("not-mirrored") for each in history.mirrors.values()))


def _failure(entry: Entry) -> str:
    status = entry.get("status", 1)
    if status < 0:
        how = f"killed by {_signal(-status)}"
    else:
        how = f"exit code {status}" if status < 1 << 31 else f"exit code 0x{status:08X}"
    return _joined(_cause(entry) or entry.get("error", ""), how)


def _cause(entry: Entry) -> str:
    cause = entry.get("cause", "")
    return f"{SUMMARIES[cause]} [{cause}]" if cause in SUMMARIES else str(cause)


def _signal(number: int) -> str:
    with suppress(ValueError):
        return "SIGKILL" if number == 9 else signal.Signals(number).name  # Windows lacks that name
    return f"signal {number}" if number else ""


def _size(entry: Entry, field: str, form: str) -> str:
    return form.format(phrasing.size(entry[field])) if field in entry else ""


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _aside(*parts: str) -> str:
    return f" ({_joined(*parts).strip()})" if any(parts) else ""


def _because(what: str, why: str) -> str:
    return f"{what}: {why}" if why else what
