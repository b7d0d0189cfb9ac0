"""All that suresave has to tell is an event: plain data of a known kind, with words if a person
should read it.

As a library it logs those words to the "suresave" logger, or prints them where logging is not set
up. Under `suresave run` other listeners take over: the terminal and the trainer's log files, the
run's log, from which the summary is made, and the journal.
"""

import locale
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

# Readers ignore kinds and fields that they do not know. A new version is one that they must not.
VERSION = 1

CHECKPOINT_FROM_BYTES = 1_000_000  # smaller files are protected alike, but pass without a word

# Journals hold these names, so a kind never changes its meaning.
Kind = Literal[
    # A run
    "started",
    "restarted",
    "not-restarted",  # though restarts were asked for
    "ended",
    "stopping",  # a request to stop has come, and waits for a save
    "stopped",  # by a signal, after a last save
    "interrupted",  # by an exception or an exit in mid-step
    "crashed",
    "log",  # the trainer has a log file
    "unknown-version",
    "not-notified",  # a service of --notify has failed
    "internal-error",  # of suresave's own, in spite of which the run goes on
    # A save
    "saved",
    "renamed",  # by the trainer, after it was reported
    "failed",
    "not-saved",  # what a failure means for the run
    "recovered",  # saves work again
    "protected",  # the first save that was
    "unprotected",
    "at-risk",  # a crash during this save would cost a checkpoint
    "written",  # files that are no checkpoint by themselves
    "buffered",  # an archive was built in memory
    "staging",  # a folder is being written under a hidden name
    "state",  # a remark on what is being saved
    "file-system",  # it lacks locks, links or a flush
    "rescued",
    "not-rescued",
    "left-over",  # what a failed save had written
    # Room
    "rehearsed",
    "will-fail",
    "forecast",
    "paused",
    "unpaused",
    "deleted",  # by --keep
    "rotated",  # deleted by the trainer, or by a Checkpointer's rules
    "matched",  # a glob of --keep, for the first time
    "retention",  # a rule does not work as its user may think
    # Health
    "non-finite",
    "not-learning",
    "metrics",
    # A resume
    "resumed",
    "passed-over",
    "began",  # the first process of an attempt
    "read",  # a file that may be a checkpoint
    "from-zero",  # the trainer was stopped, as it had read none
    "damaged",
    "remark",
    # The mirror
    "restored",
    "mirrored",
    "mirror-lag",  # how far it is behind has changed
    "mirror-outage",
    "mirror-taken",  # by another writer
    "not-mirrored",  # at the end
    "mirror-progress",
    "mirror-remark",
    # Ranks
    "waiting-for-ranks",
    "guard-report",
    "guard-ending",
    "guard-off",
]

_PREFIX = "suresave: "

_logger = logging.getLogger("suresave")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)  # there are only a few such lines in a run, and they matter


@dataclass(frozen=True)
class Event:
    kind: Kind
    level: int  # logging's
    message: str  # empty if it is only for the record
    details: dict[str, Any]  # values that JSON takes
    time: float

    def as_data(self) -> dict[str, Any]:
        """Without its words, which no code reads."""
        common = {"version": VERSION, "kind": self.kind, "time": self.time, "pid": os.getpid()}
        return common | self.details


Listener = Callable[[Event], None]


def record(kind: Kind, **details: Any) -> None:
    _emit(kind, logging.INFO, "", "", details)


def record_saved(path: str, nbytes: int, flaw: str, **details: Any) -> None:
    # The launcher may be of the first release, which reads `atomic`.
    record("saved", path=path, nbytes=nbytes, flaw=flaw, atomic=not flaw, **details)


def info(kind: Kind, message: str, *, once: str = "", **details: Any) -> None:
    """Of the events that name the same topic in `once`, only the first is sent."""
    _emit(kind, logging.INFO, message, once, details)


def warning(kind: Kind, message: str, *, once: str = "", **details: Any) -> None:
    _emit(kind, logging.WARNING, message, once, details)


def error(kind: Kind, message: str, *, once: str = "", **details: Any) -> None:
    _emit(kind, logging.ERROR, message, once, details)


def is_first(topic: str) -> bool:
    """True once for each topic: in this process, or in all of a run's."""
    if topic in _topics:
        return False
    _topics.add(topic)
    return _is_first_in_run(topic)


def route(to: Iterable[Listener], is_first_in_run: Callable[[str], bool]) -> None:
    """Send all events to these listeners from now on, in place of logging."""
    global _is_first_in_run
    listeners[:], _is_first_in_run = to, is_first_in_run


def marked(message: str) -> str:
    return _PREFIX + message.replace("\n", "\n" + " " * len(_PREFIX))


def encodable(text: str, stream: object) -> str:
    """With escapes for what the stream's encoding lacks: on Windows, that is a code page."""
    encoding = getattr(stream, "encoding", None) or "ascii"
    if encoding == "locale":  # of a log file that is not open yet
        encoding = locale.getpreferredencoding(False)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_message(message: str) -> None:
    with suppress(Exception):  # there may be no stderr, or a closed or full one
        sys.stderr.write(encodable(marked(message), sys.stderr) + "\n")
        sys.stderr.flush()


def _emit(kind: Kind, level: int, message: str, once: str, details: dict[str, Any]) -> None:
    if not once or is_first(once):
        event = Event(kind, level, message, details, time.time())
        for listener in listeners:
            listener(event)


def log(event: Event) -> None:
    if event.message and _logger.hasHandlers():
        _logger.log(event.level, event.message)
    elif event.message and _logger.isEnabledFor(event.level):
        print_message(event.message)


listeners: list[Listener] = [log]
_topics: set[str] = set()
_is_first_in_run: Callable[[str], bool] = lambda topic: True  # noqa: E731
