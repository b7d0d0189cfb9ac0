"""Tells a person what needs one, through Apprise.

It follows the run's log on threads of its own, so it works while the trainer is stuck, and no
service can hold that up. A notification holds no more than the journal would.
"""

import atexit
import inspect
import logging
import os
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from suresave import events, phrasing
from suresave.protection import journal, liveness
from suresave.protection.run_log import RunLog
from suresave.reporting import journal_reading
from suresave.reporting.notices import Notice, Notices

_POLL_SECONDS = 0.5
_FINISH_SECONDS = 5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 15, 900
_MOST_UNSENT = 20

_handles_secrets = ContextVar("handles_secrets", default=False)
_record_factory: object = None
_programs_own: "Notifier | None" = None


class Notifier:
    def __init__(self, urls: Iterable[str]) -> None:
        """Raises ValueError, whose message holds no part of a URL. Sends nothing."""
        urls = list(urls)
        self._services = [
            _Service(url, f"URL {number} of {len(urls)}" if urls[1:] else "the URL")
            for number, url in enumerate(urls, 1)
        ]
        self._finish: SimpleQueue[Notice | None] = SimpleQueue()
        self._follower: Thread | None = None

    def start(self, log: RunLog, name: str) -> None:
        """It tells of the events from now on. `name` says which run this is."""
        if self._services:
            title, seen = f"{name} on {socket.gethostname()}", len(log.entries())
            for service in self._services:
                service.start(phrasing.printable(title))
            self._follower = liveness.start_daemon(
                "suresave-notices", lambda: self._follow(log, seen)
            )

    def finish(self, ending: Notice | None = None) -> None:
        """Sends what is left, in a few seconds at most. `ending` is for a log without "ended"."""
        deadline = time.monotonic() + _FINISH_SECONDS
        if (follower := self._follower) is not None and follower.is_alive():  # not after a fork
            self._follower = None
            self._finish.put(ending)
            follower.join(_FINISH_SECONDS)
            for service in self._services:
                service.wait(deadline)

    def _follow(self, log: RunLog, seen: int) -> None:
        notices, is_last, ending = Notices(), False, None
        while not is_last:
            with suppress(Empty):
                ending, is_last = self._finish.get(timeout=_POLL_SECONDS), True
            new = log.entries()[seen:]
            seen += len(new)
            for entry in new:
                fields = journal_reading.checked(journal.public_fields(entry))
                notices.add({"time": time.time(), **fields})
            due = notices.last(time.time(), ending) if is_last else notices.due(time.time())
            for service in self._services if due or is_last else ():
                service.send(due, is_last=is_last)


def follow_this_program(notifier: Notifier, log: RunLog, *, owns_log: bool) -> None:
    """For `install`, in place of any earlier one. Of those who share a log, only one follows it."""
    global _programs_own
    if _programs_own is not None:
        atexit.unregister(_tell_the_end)
        _programs_own.finish()
    process = getattr(sys.modules.get("multiprocessing"), "current_process", lambda: None)()
    is_worker = getattr(process, "name", "MainProcess") != "MainProcess"
    is_first = not is_worker and os.environ.get("LOCAL_RANK", "0") == "0"
    _programs_own = notifier if is_first or owns_log else None
    if _programs_own is not None:
        script = os.path.basename(sys.argv[0]) if sys.argv and os.path.isfile(sys.argv[0]) else ""
        _programs_own.start(log, f"{script or 'python'} (process {os.getpid()})")
        atexit.register(_tell_the_end, _programs_own, is_first)


def _tell_the_end(notifier: Notifier, is_first: bool) -> None:
    """A program cannot see its own exit code."""
    ending = Notice("ended", "The program has ended.", "info")
    if (error := getattr(sys, "last_value", None)) is not None and not hasattr(sys, "ps1"):
        ending = Notice("failed", f"The program has ended with {type(error).__name__}.", "failure")
    notifier.finish(ending if is_first else None)


def name_of(command: Sequence[str], journal_path: str | None) -> str:
    """Its script or module, and the id that `status` knows it by. `command` holds no secret."""
    named = [word for word in command[1:] if word.endswith((".py", ".sh", ".bat"))]
    named += command[2:3] if list(command[1:2]) == ["-m"] else []
    program = os.path.basename(named[0]) if named else command[0]
    return f"{program} ({journal.id_of(journal_path)})" if journal_path else program


class _Service:
    """One URL, with a thread of its own, so that a dead one does not delay the others."""

    def __init__(self, url: str, which: str) -> None:
        self._which = which
        self._outbox: SimpleQueue[tuple[list[Notice], bool]] = SimpleQueue()
        self._has_complained = False
        self._apprise = _parse(url, which)

    def start(self, title: str) -> None:
        self._thread = liveness.start_daemon("suresave-notify", lambda: self._deliver(title))

    def send(self, notices: list[Notice], *, is_last: bool) -> None:
        self._outbox.put((notices, is_last))

    def wait(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            self._complain()

    def _deliver(self, title: str) -> None:
        unsent: list[Notice] = []
        is_last, retry_seconds = False, _FIRST_RETRY_SECONDS
        while not is_last:
            # All that has piled up goes as one, so the end never queues behind the rest.
            with suppress(Empty):
                notices, is_last = self._outbox.get(timeout=retry_seconds if unsent else None)
                unsent += notices
                while True:
                    notices, is_last = self._outbox.get_nowait()
                    unsent += notices
            if not unsent or self._notify(title, unsent):
                unsent, retry_seconds = [], _FIRST_RETRY_SECONDS
            else:
                self._complain()
                unsent = unsent[-_MOST_UNSENT:]
                retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)

    def _notify(self, title: str, notices: list[Notice]) -> bool:
        # The newest first, as some services cut a long text short.
        lines = [phrasing.printable(each.text) for each in reversed(notices)]
        with _without_a_trace():
            return bool(
                self._apprise.notify(
                    title=f"{title}: {notices[-1].headline}",
                    body="\nBefore that: ".join(lines),
                    notify_type=notices[-1].level,
                    body_format="text",
                )
            )
        return False

    def _complain(self) -> None:
        if not self._has_complained:
            self._has_complained = True
            events.warning(
                "not-notified",
                f"A notification was not sent: the service of {self._which} refused it, or did not "
                "answer. The run is not affected.",
            )


def _parse(url: str, which: str) -> Any:
    try:
        import apprise
    except ImportError:
        install = f"pip install {phrasing.quoted('suresave[notify]')}"
        raise ValueError(f"Notifications need Apprise: {install}") from None
    # Its icons come from a third party. And it must not use its pool of threads, which holds up
    # the exit and takes no work in an exit handler: from Apprise 2 on, a time limit does that too.
    options: dict[str, Any] = {"image_url_mask": "", "image_url_logo": "", "async_mode": False}
    if "service_timeout" in inspect.signature(apprise.AppriseAsset).parameters:
        options["service_timeout"] = 0
    service = apprise.Apprise(asset=apprise.AppriseAsset(**options))
    with _without_a_trace():
        if service.add(url.strip()):
            return service
    raise ValueError(
        f"Apprise does not accept {which} to notify. It is not shown, as it may hold a secret. "
        "`apprise --details` lists the forms, such as ntfy://TOPIC."
    )


@contextmanager
def _without_a_trace() -> Iterator[None]:
    """Drops what the block logs or raises: Apprise and the libraries below it quote URLs.

    In every logger, but only on this thread, as the program may use the same libraries.
    """
    global _record_factory
    earlier = logging.getLogRecordFactory()

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = earlier(*args, **kwargs)
        if _handles_secrets.get():  # below every handler's level
            record.levelno, record.msg, record.args, record.exc_info = -1, "", (), None
        return record

    if earlier is not _record_factory:
        logging.setLogRecordFactory(_record_factory := make_record)
    token = _handles_secrets.set(True)
    try:
        with suppress(Exception):
            yield
    finally:
        _handles_secrets.reset(token)
