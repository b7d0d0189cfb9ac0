"""The paths that saves in the background have yet to change, and the wait for them.

A process knows its own claims. It finds those of its machine in the folder of the run's log, and
those of the ranks on other machines in the job's store.
"""

import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from traceback import walk_stack
from typing import Any, Literal

from suresave import events, phrasing
from suresave.distributed.job_store import JobStore
from suresave.formats import recognition
from suresave.formats.names import is_folder_of_a_step
from suresave.protection import liveness
from suresave.storage import targets
from suresave.storage.retries import Backoff, retry
from suresave.storage.threads import Condition

# What a program is about to do with a path. With "any", whatever reads next is out of our sight.
Use = Literal["look", "read", "list", "save", "write", "remove", "any"]

# Beside a "file", whatever is written may point to it or say that it is done. For a known trainer's
# "checkpoint" the adapter puts such things off. Each is then an "action", as a deletion is. A
# "reader", such as an upload, holds nobody up: it may have threads or programs read for it.
Kind = Literal["file", "checkpoint", "action", "reader"]

_POLL_SECONDS = 0.05
_WORTH_A_WORD_SECONDS = 1


@dataclass(frozen=True)
class Record:
    kind: Kind
    paths: list[str]  # real ones. The first is what is saved, and the others go with its commit
    owner: dict[str, Any]
    failure: list[str] = field(default_factory=list)  # the cause and the message

    def holds_up(self, use: Use, spellings: list[str]) -> bool:
        if self.kind == "reader":
            return False
        paths = [os.path.normcase(path) for path in self.paths]
        if self.kind == "action":  # a link to what is yet to be deleted may work for a moment more
            spellings = spellings[:1]
        pairs = list(itertools.product(spellings, paths))
        if use == "any" or any(targets.lies_in(used, path) for used, path in pairs):
            return True
        if use == "list":
            return any(used == os.path.dirname(path) for used, path in pairs)
        if use not in ("write", "remove"):
            return False
        if any(targets.lies_in(path, used) for used, path in pairs):
            return True
        # The order of changes is kept, so that a kill leaves what it would have left earlier.
        near = [folder := os.path.dirname(paths[0]), os.path.dirname(folder)]
        is_near = any(os.path.dirname(used) in near for used in spellings)
        return (
            any(map(recognition.is_named_as_checkpoint, spellings))
            or (is_near and (use == "remove" or self.kind == "file"))
        ) and not _is_logging()


class Claim:
    """From its making until `release`. Raises OSError if other processes cannot be told."""

    def __init__(self, kind: Kind, paths: list[str], *, is_shared: bool = True) -> None:
        self.record = Record(kind, paths, _owner())
        self._file = self._ranks = self._key = None
        try:
            if is_shared:
                self._file = Path(_folder, f"{os.getpid()}-{os.urandom(4).hex()}")
                if (ranks := _ranks()) is not None:
                    self._ranks, self._key = ranks.store, str(ranks.store.add("claims"))
                self._post(json.dumps(asdict(self.record)))
        except BaseException:
            self.release()
            raise

    def begin(self) -> None:
        """Now this process waits too. Before, a signal handler would wait for its own thread."""
        _state.own.append(self)

    def fail(self, cause: str, message: str) -> None:
        """Nobody waits for it any more, but whoever uses the path is to learn why."""
        self.record = replace(self.record, failure=[cause, message])
        _state.changed.notify_all()
        try:
            self._post(json.dumps(asdict(self.record)))
        except (OSError, RuntimeError):
            self._withdraw()

    def release(self) -> None:
        self._withdraw()
        with suppress(ValueError):
            _state.own.remove(self)
        _state.changed.notify_all()

    def _post(self, text: str) -> None:
        if self._file is not None:
            (new := self._file.with_suffix(".new")).write_text(text)
            new.replace(self._file)
        if self._ranks is not None and self._key is not None:
            self._ranks.put(self._key, text.encode())

    def _withdraw(self) -> None:
        for path in (self._file.with_suffix(".new"), self._file) if self._file else ():
            _unlink(path)
        if self._ranks is not None and self._key is not None:
            with suppress(RuntimeError):  # the store is gone, and with it the readers
                self._ranks.put(self._key, b"")


class _Ranks:
    """The claims in the store of one process group. They are numbered, and empty once over."""

    def __init__(self, coordinator: Any) -> None:
        self.coordinator = coordinator
        self.store: JobStore = coordinator.store.within("background")
        self._seen = 0
        self._open: set[str] = set()

    def records(self) -> Iterator[Record]:
        seen, self._seen = self._seen, self.store.count("claims")
        self._open.update(map(str, range(seen + 1, self._seen + 1)))
        for key in filter(self.store.has, list(self._open)):
            if text := self.store.get(key):
                yield Record(**json.loads(text))
            else:
                self._open.discard(key)


class _State:
    """That of one process."""

    def __init__(self) -> None:
        self.own: list[Claim] = []
        self.changed = Condition()
        self.owner: dict[str, Any] = {}
        self.ranks: _Ranks | None = None
        self.heeds_others = True
        self.is_forked = False


_state = _State()
_folder = ""


def begin(log_folder: str) -> None:
    global _folder
    os.makedirs(folder := os.path.join(log_folder, "claims"), exist_ok=True)
    _folder = folder


def own() -> list[Claim]:
    """Those that are neither over nor have failed."""
    return [claim for claim in _state.own[:] if not claim.record.failure]


def release_failed() -> None:
    for claim in _state.own[:]:
        if claim.record.failure:
            claim.release()


def wait_for_own(is_awaited: Callable[[Claim], object]) -> None:
    _state.changed.wait_for(lambda: not any(map(is_awaited, own())))


def can_reach_all(path: str) -> bool:
    """Whether every rank that uses the path would learn of a claim on it."""
    if _world_size() == 1:
        return int(os.environ.get("WORLD_SIZE") or 1) == 1  # else they agree in some other way
    return _ranks() is not None and _is_asked_about(path)


def wait(use: Use, path: str = "") -> Record | None:
    """Until no claim holds up this use. Returns one that has failed, if it would have."""
    began, first, spellings = time.monotonic(), None, list[str]()
    while True:
        mine = own()
        records = [*(claim.record for claim in _state.own[:]), *_of_others(use, path)]
        if records and path:
            spellings = spellings or _spellings(path)
        found = [each for each in records if each.holds_up(use, spellings)]
        if all(each.failure for each in found):
            break
        first = first or found[0]
        _state.changed.wait_for(lambda: own() != mine, _POLL_SECONDS)  # noqa: B023
    seconds = time.monotonic() - began
    if first and path and use != "save" and seconds > _WORTH_A_WORD_SECONDS:
        words = (
            f"The program has waited {phrasing.duration(seconds)} for the background save of "
            f"{first.paths[0]}, to go on with {path}."
        )
        events.info("remark", words, once="waited for the background")
    return next(iter(found), None)


@contextmanager
def ignoring_others() -> Iterator[None]:
    """For a save that ranks make together: their claims on it end only with this rank's part."""
    before, _state.heeds_others = _state.heeds_others, False
    try:
        yield
    finally:
        _state.heeds_others = before


def _of_others(use: Use, path: str) -> Iterator[Record]:
    if not _state.heeds_others:
        return
    with suppress(OSError):
        for name in os.listdir(_folder):
            if not (name.startswith(f"{os.getpid()}-") or name.endswith(".new")):
                with suppress(OSError):  # it is over
                    record = Record(**json.loads(Path(_folder, name).read_text()))
                    if liveness.judge(record.owner, 0).is_alive:
                        yield record
                    else:
                        _unlink(Path(_folder, name))
    # A question to the store takes a round trip, and the guard's threads must never need it.
    if (
        _world_size() > 1
        and use != "save"
        and threading.current_thread() is threading.main_thread()
    ):
        with suppress(RuntimeError):
            if (use in ("list", "any") or _is_asked_about(path)) and (ranks := _ranks()):
                yield from (each for each in ranks.records() if each.owner != _owner())


def _is_asked_about(path: str) -> bool:
    names = os.path.abspath(path).split(os.sep)[-2:]
    return recognition.is_named_as_checkpoint(path) or any(map(is_folder_of_a_step, names))


def _spellings(path: str) -> list[str]:
    """The path as a link, and what that leads to."""
    with suppress(OSError, ValueError):
        both = targets.in_place_of_link(path).path, targets.real_path(path)
        return [*map(os.path.normcase, both)]
    return []


def _is_logging() -> bool:
    """A handler that opens or rotates its file holds a lock which the save's messages need."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return "logging" in modules


def _unlink(path: Path) -> None:
    """Windows refuses while another process is reading it."""
    backoff = Backoff([_POLL_SECONDS] * 100)
    with suppress(PermissionError):
        retry(
            lambda: path.unlink(missing_ok=True),
            lambda error: isinstance(error, PermissionError) and backoff.pause(),
        )


def _owner() -> dict[str, Any]:
    _state.owner = _state.owner or {"pid": os.getpid(), **liveness.identity()}
    return _state.owner


def _world_size() -> int:
    ranks: Any = sys.modules.get("torch.distributed")
    has_group = not _state.is_forked and hasattr(ranks, "is_initialized") and ranks.is_initialized()
    return int(ranks.get_world_size()) if has_group else 1


def _ranks() -> _Ranks | None:
    if _world_size() == 1:
        return None
    from suresave.distributed import coordinator, internals  # which need all of torch

    if not internals.has_real_store():
        return None
    if _state.ranks is None or _state.ranks.coordinator is not coordinator.current():
        _state.ranks = _Ranks(coordinator.current())
    return _state.ranks


def _begin_anew_in_child() -> None:
    """A child of a rank is none itself, and must not speak over its parent's connection."""
    global _state
    is_forked, _state = _state.is_forked or _world_size() > 1, _State()
    _state.is_forked = is_forked


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_anew_in_child)
