"""What waits until a checkpoint is on the disk: the deletion of older ones, or a link to it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from suresave.storage import folders, targets

Action = Callable[[], object]


class _Waiting(NamedTuple):
    action: Action
    deletes: bool
    path: str = ""  # what it deletes, where that is known


class AfterCommit:
    """Surrounds a transaction. What is put off in the block runs at its end, unless it raises."""

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []

    def __enter__(self) -> "AfterCommit":
        self._token = current.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        current.reset(self._token)
        if kind is None:
            self.run()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """For a transaction that outlasts the block. Its owner calls `run`."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def add(self, action: Action, *, deletes: bool = False) -> None:
        self._waiting.append(_Waiting(action, deletes))

    def add_deletion(self, path: str | os.PathLike[str], deletion: Action) -> None:
        own = _own_path(os.fspath(path))
        before = _fingerprint(own)

        def unless_reused() -> None:  # a trainer may write there in a way that we never see
            with suppress(FileNotFoundError):
                if _fingerprint(own) == before:
                    deletion()

        self._waiting.append(_Waiting(unless_reused, True, own))

    def doomed(self) -> list[str]:
        return list(dict.fromkeys(each.path for each in self._waiting if each.path))

    def spare(self, new: str) -> None:
        """Delete nothing that is, or holds, this file of the new checkpoint."""
        path = Path(_own_path(new))
        reused = set(map(str, (path, *path.parents)))
        self._waiting = [each for each in self._waiting if each.path not in reused]

    def spare_all(self) -> None:
        self._waiting = [each for each in self._waiting if not each.deletes]

    def run(self) -> None:
        while self._waiting:
            self._waiting.pop(0).action()


current: ContextVar[AfterCommit | None] = ContextVar("after_commit", default=None)


def put_off(action: Action, *, deletes: bool = False) -> None:
    """Outside a transaction it runs at once."""
    if (pending := current.get()) is None:
        action()
    else:
        pending.add(action, deletes=deletes)


def put_off_deletion(path: str | os.PathLike[str], deletion: Action) -> None:
    if (pending := current.get()) is None:
        deletion()
    else:
        pending.add_deletion(path, deletion)


def _own_path(path: str) -> str:
    """One spelling for each name. A link stands for itself, as it does when it is deleted."""
    return targets.in_place_of_link(path).path


def _fingerprint(path: str) -> list[tuple[str, int, int]]:
    statuses = {file: os.lstat(file) for file in folders.files_in(path) or [path]}
    return sorted((file, status.st_size, status.st_mtime_ns) for file, status in statuses.items())
