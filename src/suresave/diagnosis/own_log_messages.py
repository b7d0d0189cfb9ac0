"""Recognises suresave's own messages in the text of a log, of this release or an earlier one.

This is the only code that reads those sentences. Where the error itself is at hand, its `cause`
tells the same.
"""

import re

from suresave.diagnosis.parsed_log import Event, Log, search
from suresave.diagnosis.rules import Clue, Confidence
from suresave.errors import SUMMARIES, Cause

Meaning = tuple[Cause, Clue]

ERROR = (
    r"\b(?:Cannot|Could not) (?:save|load|resume|restore|read|write|keep checkpoints|rehearse"
    r"|open the Checkpointer|export|inspect|salvage)\b.{0,400}?: "
)
REPORTED = Clue("certain", "suresave reported it.")
_SAME_CALLS = (
    "Read the missing rank's own output for an earlier error. Make the same calls to the "
    "Checkpointer on every rank, never under `if rank == 0`."
)

# What helps with a disk does not with a URL.
_AT_A_URL: dict[Cause, str] = {
    "permission-denied": "Check the credentials, and what they may do in that bucket.",
    "bad-path": "Check the URL's bucket and name, the endpoint, and that its package is installed.",
    "storage-lost": "Check the network and the store's address. With `suresave run --mirror`, "
    "training saves to the disk and goes on through an outage.",
    "file-locked": "Something keeps replacing the object. Read it when that has stopped.",
    "disk-full": "Delete objects from the store, or get more room there.",
    "quota-exceeded": "Delete objects from the store, or get a larger quota there.",
}

# The errors that are not worded from the catalogue.
_ERRORS: dict[str, Meaning] = {
    "another live process is using it": (
        "file-locked",
        Clue(
            "certain",
            "Another live process has a Checkpointer in this folder.",
            advice="End the other run, or give each run a folder of its own. Ranks of one job "
            "must call `init_process_group` before they make their Checkpointer.",
        ),
    ),
    r"it holds checkpoints, and resume\(\) was not called": (
        "bad-path",
        Clue(
            "certain",
            "The folder holds an earlier run's checkpoints, which this one would rotate away.",
            advice="Start the loop at `resume() + 1`, or choose another folder.",
        ),
    ),
    "URLs are not supported|the path is empty|the path names a folder|the working directory is gone"
    "|the file is not open for writing": ("bad-path", REPORTED),
    r"rank 0 does not see the shard that rank": (
        "incomplete-directory",
        Clue(
            "certain",
            "The ranks wrote their shards to folders that only have the same name.",
            advice="Save to a file system that all machines share.",
        ),
    ),
    r"ranks? \d.{0,100} did not (?:make the call|finish), and ": (
        "rank-hang",
        Clue("certain", "Not every rank took part.", "consequence", advice=_SAME_CALLS),
    ),
    "the job's store is gone": (
        "rank-hang",
        Clue(
            "likely",
            "The process that hosts the job's store, mostly rank 0, ended while others needed it.",
            "consequence",
            advice=_SAME_CALLS,
        ),
    ),
    "had NaN or infinite values when it was saved": ("non-finite", REPORTED),
    r"\.distcp\b.{0,200} is cut off\.": ("truncated-file", REPORTED),
    r"It has no \S{1,200}\.(?:\s|$)": ("incomplete-directory", REPORTED),
}
# These have no "Cannot ..." in front.
_ALONE: dict[str, Meaning] = {
    r"Rank \d+'s model has other tensors than rank 0's": (
        "key-mismatch",
        Clue(
            "certain",
            "The ranks hold different models, so one rank's copy is no whole checkpoint.",
            advice="Build the same model on every rank, or shard it with `fully_shard`.",
        ),
    ),
    r"is a DTensor in a tuple\. Use a list": (
        "unpicklable",
        Clue("certain", "A tuple holds a sharded tensor.", advice="Use a list in its place."),
    ),
    "The checkpoint no longer matches its checksums": ("corrupt-file", REPORTED),
}
_WARNINGS: dict[str, Meaning] = {
    r"Step [\d,]+: there are NaN or infinite values in": (
        "non-finite",
        Clue(
            "certain",
            "Checkpointer found such values in the state that it saved.",
            "background",
            advice="`resume()` passes over that checkpoint, and takes the last finite one. Go on "
            "from there with a lower learning rate, with gradient clipping, or in bf16.",
        ),
    ),
    r"Step [\d,]+: \d+ of the last \d+ updates were skipped": (
        "steps-skipped",
        Clue("certain", "Checkpointer counted the skipped updates.", "background"),
    ),
    r"will exist at a time .{0,30}which does not fit the disk": (
        "disk-full",
        Clue(
            "possible",
            "Checkpointer foresaw that what `keep` retains would not fit the disk.",
            "background",
            advice="Keep fewer checkpoints, or free as much as the warning says.",
        ),
    ),
}

_RECOVERED = r"Saving works again: step|There is room again: saved"
_ENDED = r"(?:Ending the job(?: within [^:]{1,40})?|The job cannot go on): (?:after Ctrl\+C, )?rank"
_STANDSTILL = (
    r"rank \d+ has been waiting\. This is only a report"
    r"|Still waiting for ranks? \d.{0,100} to (?:save step|resume|rehearse|open the Checkpointer)"
)
_OTHER_SIGNAL = r"SIG(?:SEGV|ABRT|BUS|TERM|ILL|FPE)\b.{0,20}received|exitcode\W{1,4}-(?:6|7|11)\b"
_NOT_FOR_MEMORY = "The kernel's OOM killer did not do it"


def read(event: Event, log: Log) -> list[Meaning] | None:
    """What the event means, which may be nothing. None if it is not one of suresave's messages."""
    if event.says(_NOT_FOR_MEMORY):
        return []
    if not event.kind and event.says(f"{_ENDED}|{_STANDSTILL}"):
        return _guard(event, log)
    if meaning := _error(event):
        return [_weighed(meaning, event, log)]
    for pattern, meaning in _WARNINGS.items():
        if not event.kind and event.says(pattern):
            return [meaning]
    return None


def advice_at_a_url(cause: Cause, message: str) -> str:
    """Empty if the error is about a path."""
    return _AT_A_URL.get(cause, "") if re.match(r"Cannot \w+ \S+://", message) else ""


def _error(event: Event) -> Meaning | None:
    for pattern, meaning in _ALONE.items():
        if event.kind and event.says(pattern):
            return meaning
    opening = event.says(rf"{ERROR}|Passing over \S.{{0,400}}?: ")
    if not opening:
        return None
    rest = event.text[opening.start() :]
    # The earliest: a failed resume lists a reason for each checkpoint, the newest first.
    wordings = {
        f": {summary}": (
            cause,
            Clue("certain", REPORTED.reason, advice=advice_at_a_url(cause, rest)),
        )
        for cause, summary in SUMMARIES.items()
    }
    found = [
        (match.start(), meaning)
        for pattern, meaning in {**wordings, **_ERRORS}.items()
        if (match := search(pattern, rest))
    ]
    if found:
        return min(found, key=lambda entry: entry[0])[1]
    if search(r"the entry '.{1,200}' does not give its state", rest):
        in_an_optimizer = search(r"the entry '\w{0,20}opt", rest)
        return "optimizer-state" if in_an_optimizer else "unpicklable", Clue(
            "likely",
            "An entry's own `state_dict()` raised an error.",
            advice="Mend that method, or take the entry out of the Checkpointer's state.",
        )
    if search(r"Passing over \S{0,400}step-\d{8}|but none is usable", rest):
        return "corrupt-file", Clue("likely", "A resume found the checkpoint damaged.")
    return None


def _weighed(meaning: Meaning, event: Event, log: Log) -> Meaning:
    """An error that was only logged need not be what ended the run."""
    cause, clue = meaning
    if event.kind:
        return meaning
    if event.says("Passing over "):
        reason = "A resume passed over this checkpoint, and looked for an older one."
    elif any(other.line > event.line and other.says(_RECOVERED) for other in log.events):
        reason = "A save failed, and a later one worked."
    elif any(
        0 <= event.line - other.line <= 1 and other.says(r"The state at this \w+ could not be")
        for other in log.events
    ):
        reason = "The run was ending on another error, and the save of its last state failed."
    else:
        return meaning
    return cause, Clue(clue.confidence, reason, "background", advice=clue.advice)


def _guard(event: Event, log: Log) -> list[Meaning]:
    if event.says(_STANDSTILL):
        if log.went_on(event.line):
            return []
        return [_hang("likely", "suresave reported a long wait, and training did not go on.")]
    if event.says("has waited in a collective inside an exception handler"):
        return [
            _hang(
                "certain",
                "After its error a rank called a collective that the others could not come to.",
                "Mend the first error in the guard's report. Do not call a collective, or a "
                "distributed save, in a handler that only some ranks reach.",
            )
        ]
    if event.says("is stuck in native code"):
        return [_hang("possible", "A rank did not answer Ctrl+C, as in a wait for other ranks.")]
    left_waiting = _hang(
        "likely" if event.says("died of") else "possible",
        "A rank ended, and the hang guard found that the others could not go on without it.",
        "Mend what ended that rank. The guard's report shows where each rank was.",
    )
    is_explained = log.stopped_from_outside or any(
        other.says(f"{_OTHER_SIGNAL}|{_NOT_FOR_MEMORY}") for other in log.events
    )
    if is_explained or not event.says("died without an error message"):
        return [left_waiting]
    reason = "A rank died without a word. The OOM killer does that, and so does a native crash."
    return [("host-memory", Clue("possible", reason, "fallback")), left_waiting]


def _hang(confidence: Confidence, reason: str, advice: str = "") -> Meaning:
    return "rank-hang", Clue(confidence, reason, "consequence", advice=advice)
