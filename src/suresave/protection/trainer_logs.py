"""Prints events' words to stderr and to the trainer's log files: a web UI may show only those."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from suresave import events
from suresave.events import Event, encodable, marked, print_message
from suresave.protection.run_log import RunLog
from suresave.protection.startup import basic_protection

# Each rank would say the same.
_OF_THE_WHOLE_JOB = frozenset({"protected", "remark", "unknown-version", "forecast"})


class Announcer:
    def __init__(self) -> None:
        # Under `enable` alone, no process knows what the others of its job have said.
        self.is_on_its_own = False
        self._known_logs: set[str] = set()

    def announce(self, event: Event) -> None:
        level, message = event.level, event.message
        if not message or (self.is_on_its_own and _is_left_to_others(event)):
            return
        if self.is_on_its_own and _uses_the_library():
            events.log(event)
            return
        print_message(message)
        # The log may be on the disk that is full, which logging would report with a traceback.
        noisy, logging.raiseExceptions = logging.raiseExceptions, False
        try:
            for handler in self.note_log_files():
                if level >= handler.level:
                    with suppress(Exception):
                        text = encodable(marked(message), handler.stream or handler)
                        handler.handle(
                            logging.LogRecord("suresave", level, __file__, 0, text, None, None)
                        )
        finally:
            logging.raiseExceptions = noisy

    def note_log_files(self) -> list[logging.FileHandler]:
        """One handler for each log file. The files are recorded, for the summary to reach them."""
        handlers = {handler.baseFilename: handler for handler in _file_handlers()}
        for path in handlers.keys() - self._known_logs:
            self._known_logs.add(path)
            events.record("log", path=path, encoding=handlers[path].encoding)
        return list(handlers.values())


def announce_after_the_end(message: str, log: RunLog) -> None:
    print_message(message)
    for path, encoding in {e["path"]: e["encoding"] for e in log.of_kind("log")}.items():
        with suppress(OSError, LookupError):
            if os.path.isfile(path):
                with open(path, "a", encoding=encoding, errors="backslashreplace") as file:
                    file.write(marked(message) + "\n")


def _is_left_to_others(event: Event) -> bool:
    if event.level >= logging.ERROR or event.kind in ("paused", "unpaused"):
        return False
    return basic_protection.is_data_worker() or (
        event.kind in _OF_THE_WHOLE_JOB and not basic_protection.leads_the_job()
    )


def _uses_the_library() -> bool:
    """Such a program expects our words in its logging. A public name is there once it is used."""
    names = {"Checkpointer", "guard", "load", "plan", "save", "save_async"}
    has_plugin = "suresave.integrations.lightning" in sys.modules
    return has_plugin or not names.isdisjoint(vars(sys.modules["suresave"]))


def _file_handlers() -> Iterator[logging.FileHandler]:
    for logger in [logging.root, *list(logging.root.manager.loggerDict.values())]:
        for handler in list(getattr(logger, "handlers", ())):
            # Behind a queue or a buffer there may be a file too.
            behind = getattr(getattr(handler, "listener", None), "handlers", ())
            for each in (handler, getattr(handler, "target", None), *behind):
                if isinstance(each, logging.FileHandler):
                    yield each
