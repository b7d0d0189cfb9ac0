"""The thread that talks to the other ranks. A store can hang, so the watcher never touches it."""

import math
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from suresave import events
from suresave.distributed import internals
from suresave.distributed.guard import ending, report, verdict
from suresave.distributed.guard.board import Board, Notice
from suresave.distributed.guard.folder_store import FolderStore
from suresave.distributed.guard.roster import Roster
from suresave.distributed.guard.status import Status
from suresave.distributed.guard.verdict import Reason, Verdict

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 1.5
_COUNTING_SECONDS = 0.1
_FRESH_SECONDS = 1.0
_URGENT = ("death", "interrupt")
_STORE_FAULTS = (RuntimeError, OSError, ValueError)


@dataclass(frozen=True)
class Decision:
    reason: Reason
    ends_in_seconds: float | None
    last_words: str  # for one rank on each machine to say as it ends


class Liaison:
    def __init__(
        self, status: Status, world_size: int, roster: Roster, grace: Callable[[], float]
    ) -> None:
        self.status = status
        self.decision: Decision | None = None
        self.last_exchange = -math.inf  # when a question was last asked or answered
        self.joined, self.announced = threading.Event(), threading.Event()
        self._is_host = self._is_tied_to_the_group = internals.hosts_the_store()
        self._letting_go, self._let_go = False, threading.Event()
        self._world_size = world_size
        self._roster = roster
        self._grace = grace
        self._board: Board | None = None
        self._is_local = False
        self._ask_from: dict[Reason, float] = {}
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="suresave-liaison", daemon=True)

    @property
    def status(self) -> Status:
        """As the watcher last set it. If that was long ago, the rank may have moved since."""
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
                if self.decision is not None or self._board is None:
                    self.announced.set()
                if not self._closing:
                    self._wake.wait(_POLL_SECONDS)
            self._guarded(self._read_notices)
            self._guarded(self._say_goodbye)
        finally:
            self._board = None  # a FileStore removes its file only once nothing refers to it
            self.joined.set()
            self.announced.set()

    def _join(self) -> None:
        with suppress(*_STORE_FAULTS):  # the job is over already
            store, prefix = internals.own_connection(), internals.attempt_prefix() + "guard/"
            job = internals.shared_token(store, prefix + "job")
            self._roster.join(job)
            self._is_tied_to_the_group |= store is internals.default_store()
            self._board = Board(store, prefix)
        self.joined.set()

    def _guarded(self, action: Callable[[Board], None]) -> None:
        try:
            if self._board is not None:
                action(self._board)
        except _STORE_FAULTS:  # which alone means nothing: the host may have finished
            self._carry_on_locally()
            self._wake.set()

    def _carry_on_locally(self) -> None:
        folder = None if self._is_local else self._roster.folder
        self._board = None if folder is None else Board(FolderStore(folder), "")
        self._is_local = True
        self._ask_from.clear()
        self._let_go.set()

    def _exchange(self, board: Board) -> None:
        self._read_notices(board)
        reason = verdict.concern(self.status, self._grace())
        if reason != "interrupt" and self.decision is not None:
            return
        if reason != "interrupt" and self._roster.killed():
            reason = "death"
        is_due = reason is not None and time.monotonic() >= self._ask_from.get(reason, 0)
        if reason is not None and is_due and board is self._board:
            self._ask(board, reason)

    def _read_notices(self, board: Board) -> None:
        while board is self._board and (notice := board.notice()) is not None:
            if notice["kind"] == "question":
                board.enter(f"answers/{board.notices_read}", self.status)
                self.last_exchange = time.monotonic()
                # The asker follows it up. Others step in only if it does not.
                pause = 0 if notice["reason"] in _URGENT else verdict.patience(self._grace())
                self._ask_from[notice["reason"]] = self.last_exchange + pause + _ANSWER_SECONDS + 1
            elif notice["kind"] == "decision":
                self.decision = Decision(**notice["decision"])
            elif notice["kind"] == "closing":
                board.raise_count("departed")
                self._carry_on_locally()

    def _ask(self, board: Board, reason: Reason) -> None:
        began = time.monotonic()
        if not board.post({"kind": "question", "reason": reason}):
            return
        self.last_exchange = began
        statuses = self._collect(board, f"answers/{board.notices_read}", began + _ANSWER_SECONDS)
        grace, now = self._grace(), time.monotonic()
        found = verdict.judge(statuses, self._world_size, grace, now - began)
        pause = verdict.seconds_until_worth_asking(statuses, grace)
        if reason in _URGENT:
            pause = _POLL_SECONDS
        self.last_exchange, self._ask_from[reason] = now, now + pause
        if found is not None:
            self._act(board, found, statuses)

    def _collect(self, board: Board, answers: str, deadline: float) -> list[Status]:
        while True:
            killed = self._roster.killed()
            count = 1 + board.count(answers) + board.count("gone") + len(killed)
            is_late = time.monotonic() > deadline
            if count >= self._world_size or is_late:
                heard = [*board.entries(answers), *killed, *board.entries("gone"), self.status]
                by_rank = {status.rank: status for status in heard}
                if len(by_rank) == self._world_size or is_late:
                    with suppress(RuntimeError):  # not every store can delete
                        board.discard(answers)
                    return [by_rank[rank] for rank in sorted(by_rank)]
            time.sleep(_COUNTING_SECONDS)
            self._read_notices(board)  # another rank may be asking at the same time

    def _act(self, board: Board, found: Verdict, statuses: list[Status]) -> None:
        text = report.render(found, statuses, self._world_size)
        if found.ends_in_seconds is None and found.reason != "death":
            # Once for each constellation: the same wait may come back in every epoch.
            waits = {status.where for status in statuses if status.is_waiting}
            if board.claim(f"{found.reason}/{zlib.crc32(repr(sorted(waits)).encode())}"):
                ending.briefly(lambda: events.warning("guard-report", text))
            return
        if self.decision is not None and self.decision.reason == found.reason:
            return
        if not board.claim(f"decision/{found.reason}"):
            return
        first = verdict.first_error(statuses)
        # Ranks that exit with a code, or on Ctrl+C, are mostly all doing so on purpose.
        is_plain_exit = first is not None and first.place == "failed" and not first.error
        if not (found.reason == "death" and is_plain_exit and found.ends_in_seconds):
            self._roster.claim("last-words")
            ending.briefly(lambda: events.error("guard-ending", text))
            last_words = report.headline(found, statuses)
        else:
            last_words = text
        decision = Decision(found.reason, found.ends_in_seconds, last_words)
        try:
            self._post(board, {"kind": "decision", "decision": asdict(decision)})
        finally:
            self.decision = decision

    def _post(self, board: Board, notice: Notice) -> None:
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not board.post(notice) and board is self._board and time.monotonic() < deadline:
            time.sleep(_COUNTING_SECONDS / 10)
            self._read_notices(board)

    def _say_goodbye(self, board: Board) -> None:
        if not self._is_local and self._roster.folder is not None:
            with suppress(OSError):  # for when the store has gone
                Board(FolderStore(self._roster.folder), "").enter("gone", self.status)
        board.enter("gone", self.status)
        if self._is_host and not self._is_local:
            self._close_the_store(board)
        elif not self._is_local:
            board.raise_count("departed")

    def _leave_the_store(self, board: Board) -> None:
        self._close_the_store(board)
        if board is self._board:
            self._carry_on_locally()

    def _close_the_store(self, board: Board) -> None:
        # The others must have read the last notices, and a lost store makes torch print warnings.
        self._post(board, {"kind": "closing"})
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self._is_host and time.monotonic() < deadline:
            if board.count("departed") + len(self._roster.killed()) >= self._world_size - 1:
                return
            time.sleep(_COUNTING_SECONDS / 5)
