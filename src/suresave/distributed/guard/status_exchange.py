"""The thread that talks to the other ranks. A store can hang, so the watchdog never touches it.

It shares neither the coordinator's connection nor its thread. A rank's last status must get
through whatever a save is doing, and it goes on in a local folder once the store is gone.
"""

import json
import math
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from suresave import events
from suresave.distributed import internals
from suresave.distributed.guard import exits, verdict
from suresave.distributed.guard.local_ranks import FolderStore, LocalRanks
from suresave.distributed.guard.verdict import Reason, Status, Verdict
from suresave.distributed.job_store import JobStore, poll
from suresave.storage import threads

Notice = dict[str, Any]

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 1.5
_CONNECT_SECONDS = 60.0  # torch looks up the host's name, which can be slow
_COUNTING_SECONDS = 0.1
_FRESH_SECONDS = 1.0
_URGENT = ("death", "interrupt")
_STORE_FAULTS = (RuntimeError, OSError, ValueError)


@dataclass(frozen=True)
class Decision:
    reason: Reason
    ends_in_seconds: float | None
    message: str  # for one rank on each machine to say as it ends


class Mailbox:
    """A numbered series of notices that every rank reads, and lists of statuses for one reader."""

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self.notices_read = 0

    def next_notice(self) -> Notice | None:
        """The next one that this rank has not read. If there is none, that is one operation."""
        key = f"notice/{self.notices_read}"
        if not self.store.has(key):
            return None
        notice: Notice = json.loads(self.store.get(key))
        self.notices_read += 1
        return notice

    def post(self, notice: Notice) -> bool:
        """False if another rank has posted what this one has yet to read."""
        key = f"notice/{self.notices_read}"
        if not self.store.claim(key):
            return False
        self.store.put(key, json.dumps(notice).encode())
        self.notices_read += 1
        return True

    def add_status(self, name: str, status: Status) -> None:
        self.store.append(name, json.dumps(asdict(status)).encode())

    def statuses(self, name: str) -> list[Status]:
        return [Status(**json.loads(entry)) for entry in self.store.entries(name)]


class StatusExchange:
    def __init__(
        self, status: Status, world_size: int, local_ranks: LocalRanks, grace: Callable[[], float]
    ) -> None:
        self.status = status
        self.decision: Decision | None = None
        self.last_exchange = -math.inf  # when a question was last asked or answered
        self.joined, self.announced = threads.Event(), threads.Event()
        self._is_host = self._is_tied_to_the_group = internals.hosts_the_store()
        self._letting_go, self._let_go = False, threads.Event()
        self._world_size = world_size
        self._local_ranks = local_ranks
        self._grace = grace
        self._mailbox: Mailbox | None = None
        self._is_local = False
        self._ask_from: dict[Reason, float] = {}
        self._wake, self._closing = threads.Event(), False
        self._thread = threading.Thread(
            target=self._run, name="suresave-guard-exchange", daemon=True
        )

    @property
    def status(self) -> Status:
        """As the watchdog last set it. If that was long ago, the rank may have moved since."""
        status, since = self._status
        is_fresh = time.monotonic() - since < _FRESH_SECONDS
        return status if is_fresh else replace(status, still_seconds=0)

    @status.setter
    def status(self, status: Status) -> None:
        self._status = (status, time.monotonic())

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def finish_connecting(self) -> None:
        """Until then the thread keeps the server alive, and a next group would find stale keys."""
        if self._is_host:  # the others might wait for a server that has gone
            self.joined.wait(_CONNECT_SECONDS)

    def let_go_of_the_store(self, timeout: float) -> None:
        """Stay in touch with this machine's ranks only, if the store goes with the group."""
        if self._is_tied_to_the_group and not self._is_local:
            self._letting_go = True
            self._wake.set()
            self._let_go.wait(timeout)

    def close(self, timeout: float) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            self._join()
            while not self._closing:
                self._wake.clear()
                if self._letting_go and not self._is_local:
                    self._guarded(self._leave_the_store)
                self._guarded(self._exchange)
                if self.decision is not None or self._mailbox is None:
                    self.announced.set()
                if not self._closing:
                    self._wake.wait(_POLL_SECONDS)
            self._guarded(self._read_notices)
            self._guarded(self._report_leaving)
        finally:
            self._mailbox = None  # a FileStore removes its file only once nothing refers to it
            self.joined.set()
            self.announced.set()

    def _join(self) -> None:
        with suppress(*_STORE_FAULTS):  # the job is over already
            store = internals.own_connection()
            if self._closing:  # so late that the port may be the next group's by now
                return
            prefix = internals.attempt_prefix() + "guard/"
            job = internals.shared_token(store, prefix + "job")
            self._local_ranks.join(job)
            self._is_tied_to_the_group |= store is internals.default_store()
            self._mailbox = Mailbox(JobStore(store, prefix))
        self.joined.set()

    def _guarded(self, action: Callable[[Mailbox], None]) -> None:
        try:
            if self._mailbox is not None:
                action(self._mailbox)
        except _STORE_FAULTS:  # which alone means nothing: the host may have finished
            self._carry_on_locally()
            self._wake.set()

    def _carry_on_locally(self) -> None:
        folder = None if self._is_local else self._local_ranks.folder
        self._mailbox = None if folder is None else _mailbox_in(folder)
        self._is_local = True
        self._ask_from.clear()
        self._let_go.set()

    def _exchange(self, mailbox: Mailbox) -> None:
        self._read_notices(mailbox)
        reason = verdict.concern(self.status, self._grace())
        if reason != "interrupt" and self.decision is not None:
            return
        if reason != "interrupt" and self._local_ranks.killed():
            reason = "death"
        is_due = reason is not None and time.monotonic() >= self._ask_from.get(reason, 0)
        if reason is not None and is_due and mailbox is self._mailbox:
            self._ask(mailbox, reason)

    def _read_notices(self, mailbox: Mailbox) -> None:
        while mailbox is self._mailbox and (notice := mailbox.next_notice()) is not None:
            if notice["kind"] == "question":
                mailbox.add_status(f"answers/{mailbox.notices_read}", self.status)
                self.last_exchange = time.monotonic()
                # The asker follows it up. Others step in only if it does not.
                pause = 0 if notice["reason"] in _URGENT else verdict.patience(self._grace())
                self._ask_from[notice["reason"]] = self.last_exchange + pause + _ANSWER_SECONDS + 1
            elif notice["kind"] == "decision":
                self.decision = Decision(**notice["decision"])
            elif notice["kind"] == "closing":
                mailbox.store.add("departed")
                self._carry_on_locally()

    def _ask(self, mailbox: Mailbox, reason: Reason) -> None:
        began = time.monotonic()
        if not mailbox.post({"kind": "question", "reason": reason}):
            return
        self.last_exchange = began
        statuses = self._collect(mailbox, began + _ANSWER_SECONDS)
        grace, now = self._grace(), time.monotonic()
        found = verdict.judge(statuses, self._world_size, grace, now - began)
        pause = verdict.seconds_until_worth_asking(statuses, grace)
        if reason in _URGENT:
            pause = _POLL_SECONDS
        self.last_exchange, self._ask_from[reason] = now, now + pause
        if found is not None:
            self._act(mailbox, found, statuses)

    def _collect(self, mailbox: Mailbox, deadline: float) -> list[Status]:
        answers = f"answers/{mailbox.notices_read}"
        while True:
            killed = self._local_ranks.killed()
            count = 1 + mailbox.store.count(answers) + mailbox.store.count("gone") + len(killed)
            is_late = time.monotonic() > deadline
            if count >= self._world_size or is_late:
                heard = [*mailbox.statuses(answers), *killed, *mailbox.statuses("gone")]
                by_rank = {status.rank: status for status in (*heard, self.status)}
                if len(by_rank) == self._world_size or is_late:
                    with suppress(RuntimeError):  # not every store can delete
                        mailbox.store.delete_list(answers)
                    return [by_rank[rank] for rank in sorted(by_rank)]
            time.sleep(_COUNTING_SECONDS)
            self._read_notices(mailbox)  # another rank may be asking at the same time

    def _act(self, mailbox: Mailbox, found: Verdict, statuses: list[Status]) -> None:
        text = verdict.report(found, statuses, self._world_size)
        if found.ends_in_seconds is None and found.reason != "death":
            # Once for each constellation: the same wait may come back in every epoch.
            waits = {status.where for status in statuses if status.is_waiting}
            if mailbox.store.claim(f"{found.reason}/{zlib.crc32(repr(sorted(waits)).encode())}"):
                exits.briefly(lambda: events.warning("guard-report", text))
            return
        if self.decision is not None and self.decision.reason == found.reason:
            return
        if not mailbox.store.claim(f"decision/{found.reason}"):
            return
        first = verdict.first_error(statuses)
        # Ranks that exit with a code, or on Ctrl+C, are mostly all doing so on purpose.
        is_plain_exit = first is not None and first.place == "failed" and not first.error
        if not (found.reason == "death" and is_plain_exit and found.ends_in_seconds):
            self._local_ranks.claim("final-message")
            exits.briefly(lambda: events.error("guard-ending", text, reason=found.reason))
            message = verdict.headline(found, statuses)
        else:
            message = text
        decision = Decision(found.reason, found.ends_in_seconds, message)
        try:
            self._post(mailbox, {"kind": "decision", "decision": asdict(decision)})
        finally:
            self.decision = decision

    def _post(self, mailbox: Mailbox, notice: Notice) -> None:
        def is_done() -> bool:
            if mailbox.post(notice) or mailbox is not self._mailbox:
                return True
            self._read_notices(mailbox)
            return False

        poll(is_done, _ANSWER_SECONDS)

    def _report_leaving(self, mailbox: Mailbox) -> None:
        if not self._is_local and self._local_ranks.folder is not None:
            with suppress(OSError):  # for when the store has gone
                _mailbox_in(self._local_ranks.folder).add_status("gone", self.status)
        mailbox.add_status("gone", self.status)
        if self._is_host and not self._is_local:
            self._close_the_store(mailbox)
        elif not self._is_local:
            mailbox.store.add("departed")

    def _leave_the_store(self, mailbox: Mailbox) -> None:
        self._close_the_store(mailbox)
        if mailbox is self._mailbox:
            self._carry_on_locally()

    def _close_the_store(self, mailbox: Mailbox) -> None:
        # The others must have read the last notices, and a lost store makes torch print warnings.
        self._post(mailbox, {"kind": "closing"})

        def all_have_gone() -> bool:
            gone = mailbox.store.count("departed") + len(self._local_ranks.killed())
            return gone >= self._world_size - 1

        if self._is_host:
            poll(all_have_gone, _ANSWER_SECONDS)


def _mailbox_in(folder: str) -> Mailbox:
    return Mailbox(JobStore(FolderStore(folder)))
