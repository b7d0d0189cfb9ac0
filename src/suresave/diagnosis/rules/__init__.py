"""One file a cause, named after it: `disk_full.py` is the rule for "disk-full".

A rule has two pure functions:

    detect(event: Event, log: Log) -> Clue | None
    advise(log: Log) -> str
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, Protocol, cast

from suresave.diagnosis.parsed_log import Event, Log, search
from suresave.errors import SUMMARIES, Cause

Confidence = Literal["certain", "likely", "possible"]
Role = Literal[
    "failure",
    "fallback",  # a vague failure, which counts only when no other explains it
    "consequence",  # real, but another failure may have led to it
    "background",  # the program went on
]
SAVED_AGAIN_AND_AGAIN = r"(?:last|best|latest|checkpoint(?=\.))[\w.-]{0,40}\s*$"


@dataclass(frozen=True)
class Clue:
    confidence: Confidence
    reason: str
    role: Role = "failure"
    overrides: tuple[Cause, ...] = ()  # vaguer readings of the same event
    quote: str = ""  # a pattern for a later line of the message that is evidence too
    advice: str = ""  # in place of the rule's general advice


class Rule(Protocol):
    def detect(self, event: Event, log: Log) -> Clue | None: ...

    def advise(self, log: Log) -> str: ...


@cache
def all_rules() -> dict[Cause, Rule]:
    modules = {cause: f"{__name__}.{cause.replace('-', '_')}" for cause in SUMMARIES}
    return {
        cause: cast(Rule, import_module(name)) for cause, name in modules.items() if find_spec(name)
    }


def for_frameworks(log: Log, **advice: str) -> str:
    """The advice for the first of these frameworks that the log shows."""
    return next((text for name, text in advice.items() if name in log.frameworks), "")


def sentences(*parts: str | bool) -> str:
    """Joins advice, leaving out the parts whose condition was false."""
    return " ".join(part for part in parts if isinstance(part, str) and part)


def unopened_path(event: Event) -> str:
    """torch's "File ... cannot be opened" drops the errno: only the circumstances hint at why."""
    found = event.saving and event.says(r"File (.{1,600}) cannot be opened")
    return found[1] if found else ""


def on_windows(event: Event, log: Log) -> bool:
    return log.windows or "\\" in unopened_path(event)


def role_of(cause: Cause, event: Event, log: Log) -> Role:
    """Several rules read this error. The one that the circumstances favour leads."""
    in_mid_run = bool(log.progress) and log.progress[0] < event.line
    favoured: Cause = "disk-full" if in_mid_run else "bad-path"
    if on_windows(event, log) and search(SAVED_AGAIN_AND_AGAIN, unopened_path(event)):
        favoured = "file-locked"
    return "failure" if cause == favoured else "fallback"
