"""What suresave tells the user while a program runs.

As a library it logs to the "suresave" logger, or prints to stderr where logging is not set up.
Under `suresave run` the integration takes over, to reach the trainer's log files as well.
"""

import locale
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from suresave.errors import CheckpointError

_PREFIX = "suresave: "

_logger = logging.getLogger("suresave")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)  # there are only a few such lines in a run, and they matter


def marked(message: str) -> str:
    return _PREFIX + message.replace("\n", "\n" + " " * len(_PREFIX))


def encodable(text: str, stream: object) -> str:
    """With escapes for what the stream's encoding lacks: on Windows, that is a code page."""
    encoding = getattr(stream, "encoding", None) or "ascii"
    if encoding == "locale":  # of a log file that is not open yet
        encoding = locale.getpreferredencoding(False)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_notice(message: str) -> None:
    with suppress(Exception):  # there may be no stderr, or a closed or full one
        sys.stderr.write(encodable(marked(message), sys.stderr) + "\n")
        sys.stderr.flush()


def _log(level: int, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, message)
    elif _logger.isEnabledFor(level):
        print_notice(message)


_deliver: Callable[[int, str], None] = _log


def deliver_through(deliver: Callable[[int, str], None]) -> None:
    global _deliver
    _deliver = deliver


def info(message: str) -> None:
    _deliver(logging.INFO, message)


def warning(message: str) -> None:
    _deliver(logging.WARNING, message)


def error(message: str) -> None:
    _deliver(logging.ERROR, message)


class Tally(Protocol):
    """Counts the library's own saves, for the summary of a run."""

    def library_saved(self, shown: str, nbytes: int, flaw: str) -> None: ...

    def library_failed(self, error: "CheckpointError", shown: str, state: object) -> None: ...


tally: Tally | None = None


def saved(shown: str, nbytes: int, flaw: str) -> None:
    if tally is not None:
        tally.library_saved(shown, nbytes, flaw)


def failed(error: "CheckpointError", shown: str = "", state: object = None) -> None:
    """With a state, it is rescued if this error ends the program."""
    if tally is not None:
        tally.library_failed(error, shown, state)
