"""Room on a volume: whether a second copy fits, and the pause when nothing does."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from suresave import events, phrasing, signals
from suresave.errors import Cause, CheckpointError
from suresave.signals import stop_requests
from suresave.storage import (
    activity,
    atomic_file,
    failed_saves,
    fault_messages,
    faults,
    targets,
    temporary_files,
    volumes,
)
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.os import system
from suresave.storage.retries import Backoff, Result, retry
from suresave.storage.targets import PathTarget

# What rules out a second copy of a folder's files, and not an overwrite.
WHY_IN_PLACE: dict[Cause, str] = {
    "disk-full": "the disk has no room for a second copy",
    "quota-exceeded": "the quota has no room for a second copy",
    "permission-denied": "that folder is read-only",
}
# From a pointer to a large tokenizer: what a trainer writes without saying how much.
SMALL_FILES_BYTES = 256 << 10
_UNKNOWN_SIZES_BYTES = (SMALL_FILES_BYTES, 4 << 20, 48 << 20)
# A quota does not say what is left, and a checkpoint's logs and counters grow a little each time.
_SAME_SIZE = 0.99
_POLL_SECONDS = 0.25
# Free space is only a hint: quotas and some mounts do not show in it. So try now and then anyway.
_BLIND_ATTEMPT_SECONDS = 10
_REMINDER_SECONDS = 600


@dataclass(frozen=True)
class Refusal:
    """The system has refused a file of `nbytes` beside `target`."""

    error: OSError
    target: PathTarget
    nbytes: int
    was_created: bool  # the file itself, so it is not the folder that refuses

    @property
    def cause(self) -> Cause:
        return faults.cause_of(self.error)

    def ends_by_freeing(self, freed_bytes: int) -> bool:
        if self.cause == "disk-full":
            return (volumes.free_bytes(self.target.folder) or 0) + freed_bytes >= self.nbytes
        return self.cause == "quota-exceeded" and freed_bytes >= self.nbytes * _SAME_SIZE

    def why_overwrite(self) -> str | None:
        """Why no sibling can work where a stock overwrite may. None if that is not so."""
        cause, target = self.cause, self.target
        try:
            previous = os.stat(target.path)
        except OSError:
            return "the file system refuses renames" if cause == "rename-refused" else None
        if target.stock_renames:  # so it would fail too, and keep the previous file
            return None
        if not os.access(
            target.path, os.W_OK, effective_ids=os.access in os.supports_effective_ids
        ):
            return None
        if system.is_mapped(previous):  # the tensors being saved may lie in that very file
            return None
        if volumes.kind_of(target.folder) == "fuse.fusefat":  # truncating damages its tables
            return None
        if cause == "permission-denied" and self.was_created:
            return None
        if volumes.lacks_inodes(self.error, target.folder):
            return "the disk has no inodes left"
        if cause == "disk-full":
            fits = volumes.holds_one_copy_only(target.path, self.nbytes)
            return "the disk has room for one copy but not two" if fits else None
        return {
            "quota-exceeded": WHY_IN_PLACE["quota-exceeded"],
            "permission-denied": "its folder is read-only",
            "rename-refused": "the file system refuses to rename over it",
            "file-locked": "another program has it open",
        }.get(cause)


def anywhere_in(folder: str) -> PathTarget:
    return PathTarget(folder, temporary_files.new_path(targets.real_path(folder)))


@contextmanager
def trial(
    target: PathTarget, nbytes: int, *, renamed: bool = False, makes_room: bool = True
) -> Iterator[Refusal | None]:
    """Reserves the room for a second copy during the block. A quota shows in no other way.

    `renamed` asks too whether it could be renamed. `makes_room` lets failed saves give way.
    """
    file, refusal = AtomicFile(target), None

    def reserve() -> None:
        nonlocal file
        held.close()
        file = held.enter_context(AtomicFile(target))
        volumes.require_mounted(targets.real_path(target.folder))
        if renamed:
            atomic_file.require_renames(target.folder)
        with volumes.size_limit_enforced(target.folder, nbytes):
            file.reserve(nbytes)

    with ExitStack() as held:
        try:
            retry(reserve, lambda error: makes_room and has_made_room(error, target.folder, nbytes))
        except OSError as error:
            held.close()
            refusal = Refusal(error.with_traceback(None), target, nbytes, file.created)
        yield refusal


def refusal_of(target: PathTarget, nbytes: int, *, renamed: bool = False) -> Refusal | None:
    """None if a second copy fits."""
    with trial(target, nbytes, renamed=renamed) as refusal:
        return refusal


def has_made_room(error: Exception, folder: str, nbytes: int) -> bool:
    return faults.as_no_room(error) is not None and failed_saves.give_way(folder, nbytes)


def was_told_to_stop() -> bool:
    return signals.got_sigterm() or bool(stop_requests.requested())


@dataclass(frozen=True)
class Patience:
    wait_seconds: float = 0  # from when a volume fills. Retries and other saves do not reset it
    ends_pause: Callable[[], bool] = was_told_to_stop
    is_exiting: Callable[[], bool] = lambda: False  # if that is why the pause ends


@dataclass
class _Spell:
    """A stretch of time in which a volume is full."""

    needed_bytes: int
    waited_seconds: float = 0


_spells: dict[str, _Spell] = {}  # by mount point


class Pause:
    """One save's waiting for room in `folder`."""

    def __init__(self, shown: str, folder: str, patience: Patience) -> None:
        self._shown = shown
        self._folder = folder
        self._patience = patience
        self._next_reminder = -math.inf

    def wait(self, nbytes: int, attempt_seconds: float, message: Callable[[str], str]) -> bool:
        """Sleep until another attempt is worth it. False if the time is up.

        `message` words the failure, with the ending that it is given.
        """
        if not self._patience.wait_seconds or self._patience.ends_pause():
            return False
        spell = _spells.setdefault(volumes.mount_point(self._folder), _Spell(nbytes))
        spell.waited_seconds = before = spell.waited_seconds + attempt_seconds
        if (left := self._patience.wait_seconds - before) <= 0:
            return False
        if (began := time.monotonic()) >= self._next_reminder:
            self._next_reminder = began + _REMINDER_SECONDS
            limit = "" if math.isinf(left) else f" (waiting up to {phrasing.duration(left)})"
            words, free = message(f" The run then goes on by itself{limit}."), self._free_bytes()
            seconds = left if limit else None
            events.warning(
                "paused", words, path=self._shown, nbytes=nbytes, free_bytes=free, seconds=seconds
            )
        try:
            # An attempt that fails only in mid-write is costly, and fills the disk for all others.
            with activity.doing("waiting for room"):
                self._sleep(nbytes, 2 * attempt_seconds, left)
        finally:  # another thread may have waited through the same time
            spell.waited_seconds = max(spell.waited_seconds, before + time.monotonic() - began)
        return True

    def end(self, nbytes: int) -> None:
        """The save has worked. That ends the spell, unless only a small file has slipped in."""
        if _spells and (spell := _spells.get(volume := volumes.mount_point(self._folder))):
            needed = spell.needed_bytes
            if nbytes >= needed * 0.9 or self._free_bytes() >= needed:
                _spells.pop(volume, None)
        if self._next_reminder > -math.inf:
            words = f"There is room again: saved {self._shown}."
            events.warning("unpaused", words, path=self._shown)

    def why_over(self) -> str:
        """A sentence for the error, once `wait` has given up."""
        if not (seconds := self._patience.wait_seconds):
            return ""
        if self._patience.is_exiting():
            return " The program is ending, so it does not wait for room."
        if self._patience.ends_pause():
            name = signal.Signals(stop_requests.requested() or signal.SIGTERM).name
            return f" The run was told to stop ({name}), so it does not wait for room."
        return f" The time to wait for room ({phrasing.duration(seconds)}) is used up."

    def _sleep(self, nbytes: int, at_least: float, at_most: float) -> None:
        began, free_before = time.monotonic(), self._free_bytes()
        at_most = min(at_most, max(at_least, _BLIND_ATTEMPT_SECONDS))
        while (waited := time.monotonic() - began) < at_most and not self._patience.ends_pause():
            stop_requests.let_the_programs_own_through()
            time.sleep(min(_POLL_SECONDS, at_most - waited))
            free = self._free_bytes()
            if waited >= at_least and (free >= nbytes or free > free_before):
                return

    def _free_bytes(self) -> int:
        return volumes.free_bytes(self._folder) or 0


def patiently(
    action: Callable[[], Result],
    shown: str,
    path: str,
    patience: Patience,
    needs: Callable[[], int] | None = None,
    fate: str = "",
) -> Result:
    """Repeat `action`, which writes at `path`, each time that there may be room for it.

    `needs` gives the bytes, if they are more than a few. `fate` is a sentence for the messages.
    """
    folder = volumes.nearest_folder(targets.real_path(path))
    pause, at_once, began, nbytes = Pause(shown, folder, patience), Backoff([0]), 0.0, 0

    def attempt() -> Result:
        nonlocal began
        began = time.monotonic()
        return action()

    def after_error(error: Exception) -> bool:
        nonlocal nbytes
        # Our own error comes from a save inside, which has waited already.
        if isinstance(error, CheckpointError) or not (full := faults.as_no_room(error)):
            return False
        too_large = (n for n in _UNKNOWN_SIZES_BYTES if volumes.shows_less_than(folder, n))
        nbytes = needs() if needs else next(too_large, SMALL_FILES_BYTES)
        seconds = time.monotonic() - began
        if has_made_room(full, folder, nbytes) or at_once.pause():
            return True
        why = fault_messages.explain(full, shown, temporary_files.new_path(folder), nbytes)
        if pause.wait(nbytes, seconds, lambda ending: why.message(fate, ending=ending)):
            return True
        raise faults.as_checkpoint_error(
            full, why.message(fate, ending=pause.why_over()), shown
        ) from error

    result = retry(attempt, after_error)
    if nbytes:
        pause.end(nbytes)
    return result
