"""Does to the user's file system what saves do, inside a hidden folder of its own.

Not through `storage/writer.py`: on a full disk that would delete a failed save to make room.
"""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from suresave import events, phrasing
from suresave.checkpointer.directory import FolderLock
from suresave.checkup.findings import Finding, Promise
from suresave.checkup.supervision import PREAMBLE
from suresave.checkup.trial_process import Trial
from suresave.errors import CheckpointError
from suresave.launcher import pythons
from suresave.storage import (
    atomic_file,
    fault_messages,
    faults,
    folder_swap,
    folders,
    memory,
    targets,
    temporary_files,
    volumes,
)
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.folder_transaction import TrainerTransaction
from suresave.storage.pipeline import plain_file_of
from suresave.storage.retries import Backoff, retry
from suresave.storage.stores.redaction import words_of

_SMALL_BYTES = 4096
_RESERVED_BYTES = 64 << 10  # more than any file system keeps inside a file's own record
_BLOCK_BYTES = 1_000_000
_MOST_BYTES = 256_000_000
_MOST_BLIND_BYTES = 40_000_000  # where the free space is not known
_SHARE_OF_ROOM = 50  # a run may be saving there right now
_FULL_BYTES = 1_000_000
_LITTLE_BYTES = 1_000_000_000
_WRITE_SECONDS = 1.5
_ANY_CHECKPOINT_BYTES = 1 << 40
_STAT_BLOCK_BYTES = 512

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_WITHOUT_JOURNAL = ("vfat", "msdos", "msdosfs", "fat", "fat32", "exfat", "fuse.fusefat")
_DURABLE: tuple[Promise, ...] = ("old-or-new", "old-or-new-folders", "no-silent-loss")
_MIRROR = "keep a copy elsewhere with `suresave run --mirror`"
_TAKE_THE_LOCK = """
from suresave.checkpointer.directory import FolderLock
from suresave.errors import CheckpointError
try:
    FolderLock({folder!a}).acquire()
    answer = None
except CheckpointError as error:
    answer = error.cause
"""


def run(trial: Trial, shown: str) -> None:
    events.listeners.clear()  # the findings say it
    with ExitStack() as stack:
        disk = _Disk(shown, trial, stack)
        for name, check in (("folder", disk.find), ("room", disk.room), ("create", disk.create)):
            if not trial.require(name, partial(disk.explaining, check), must_answer=True):
                return
        trial.require("rename", partial(disk.explaining, disk.rename), must_answer=True)
        if not disk.takes_saves:
            return
        checks = {
            "flush": disk.flush,
            "reserve": disk.reserve,
            "file size": disk.file_size,
            "folder swap": disk.swap,
            "lock": disk.lock,
            "write rate": disk.write_rate,
        }
        trial.expect(dict.fromkeys(checks, ""))
        for name, check in checks.items():
            trial.check(name, partial(disk.explaining, check))


def spare_bytes(folder: str) -> int:
    """How much a check may write there, so as not to take what a running job needs."""
    free = volumes.free_bytes(folder)
    rooms = [_MOST_BLIND_BYTES if free is None else free // _SHARE_OF_ROOM]
    if volumes.kind_of(folder) in _IN_MEMORY:
        rooms.append(memory.free_bytes() // _SHARE_OF_ROOM)
    return min(_MOST_BYTES, *rooms)


class _Disk:
    def __init__(self, shown: str, trial: Trial, cleanup: ExitStack) -> None:
        self._shown = self._wanted = shown
        self._trial, self._cleanup = trial, cleanup
        self._folder = self._kind = self._scratch = ""
        self.takes_saves = False

    def explaining(self, check: Callable[[], Finding]) -> Finding:
        """An error of the system gets the words that a save would have for it."""
        try:
            return check()
        except CheckpointError as error:
            return Finding("failed", " ".join(str(error).split("\n")))
        except OSError as error:
            path = os.path.join(self._folder or self._wanted, "checkpoint.pt")
            why = fault_messages.explain(error, self._shown, path, 0, "save to")
            return Finding("failed", f"{why.headline} {why.facts}".strip(), why.advice)

    def find(self) -> Finding:
        path = targets.local_path(self._shown, "save to")
        self._wanted = targets.real_path(path)
        try:
            # Not `isdir`, which takes a lost mount for a missing folder.
            is_folder, note, advice = stat.S_ISDIR(os.stat(path).st_mode), "", ""
        except FileNotFoundError:
            if os.path.islink(path):
                words = f"{self._shown} is a link to {self._wanted}, which does not exist."
                return Finding("failed", words, "Mount or create what it leads to.")
            is_folder, note = (
                True,
                f"{self._wanted} does not exist yet, so the folder above is tried: ",
            )
            advice = "If a drive belongs at that path, mount it and run this again."
        if not is_folder:
            advice = "Name the folder that is to hold the checkpoints."
            return Finding("failed", f"{self._shown} is a file, and not a folder.", advice)
        folder = volumes.nearest_folder(self._wanted)
        os.stat(folder)  # on Windows, the drive itself may be missing
        self._folder, self._kind = folder, volumes.kind_of(folder)
        kind, point = self._kind or "a file system without a name", volumes.mount_point(folder)
        return Finding(
            "ok",
            f"{note}{folder} is on {kind}, mounted at {point}.",
            advice,
            facts={"folder": self._wanted, "file_system": self._kind or None},
        )

    def room(self) -> Finding:
        free = volumes.free_bytes(self._folder)
        if free is None:
            words = "The file system does not say what is free, so no forecast can warn of its end."
            return Finding("limit", words, "Watch the room there yourself.")
        words, facts = f"{phrasing.size(free)} is free.", {"free_bytes": free}
        advice = "Free some space, or save to another disk."
        if free < _FULL_BYTES:
            return Finding(
                "failed", f"The disk is full, with {phrasing.size(free)} free.", advice, facts=facts
            )
        if free < _LITTLE_BYTES:
            advice = "A safe save needs room for the new checkpoint beside the old one. If that is "
            advice += "too little, free some space or save to another disk."
            return Finding("limit", f"Only {words}", advice, facts=facts)
        return Finding("ok", words, facts=facts)

    def create(self) -> Finding:
        self._scratch = temporary_files.new_path(self._folder)
        self._cleanup.enter_context(self._trial.scratch_folder(self._scratch))
        self._cleanup.enter_context(folder_swap.marked_live(self._scratch))
        if self._wanted != self._folder:  # the file system may refuse its name
            ends = map(targets.without_long_prefix, (self._wanted, self._folder))
            missing = os.path.join(self._scratch, os.path.relpath(*ends))
            try:
                folders.create(targets.real_path(missing))
            except OSError as error:
                if faults.cause_of(error) not in ("bad-path", "permission-denied"):
                    raise
                words = f"The file system refuses the name of {self._shown} ({error.strerror})."
                return Finding("failed", words, "Choose a name of letters, digits and dashes.")
        return Finding("ok", "This user may write there.")

    def rename(self) -> Finding:
        try:
            # With one byte first, as a mount that refuses this may refuse to delete it too.
            atomic_file.try_a_rename(self._scratch)
            self._trial.note_progress()
            path, old, new = self._path("file"), os.urandom(_SMALL_BYTES), os.urandom(_SMALL_BYTES)
            _save(path, [old])
            self._trial.note_progress()
            with AtomicFile(targets.in_place_of_link(path)) as unfinished:
                unfinished.reserve(len(new))
                os.write(unfinished.fd, new[: len(new) // 2])
            is_kept = _holds(path, [old])
            self._trial.note_progress()
            _save(path, [new])
            self._trial.note_progress()
        except faults.RenameRefused as error:
            return Finding(
                "failed",
                f"The file system refuses to rename a file ({error.strerror}). `save` and a "
                "Checkpointer fail here, and under `suresave run` files are written in place.",
                f"Save to a local disk, and {_MIRROR}.",
                _DURABLE,
            )
        if not (is_kept and _holds(path, [new])):
            return _wrong_bytes()
        os.unlink(path)  # as rotation will
        self.takes_saves = True
        return Finding(
            "ok", "A new file replaces the old by one rename. Half a save leaves the old."
        )

    def flush(self) -> Finding:
        def limit(words: str, advice: str) -> Finding:
            return Finding("limit", words, f"{advice}, or {_MIRROR}.", _DURABLE)

        is_flushed, kind = _save(self._path("flushed"), [os.urandom(_SMALL_BYTES)]), self._kind
        if kind in _IN_MEMORY:
            words = f"{kind} is memory: no file there outlasts a restart or a power cut."
            return limit(words, "Save to a disk")
        if not is_flushed:
            words = "It cannot be told to flush, so a power cut soon after a save may lose that."
            return limit(words, "Save to a local disk")
        if kind in _WITHOUT_JOURNAL:
            words = (
                "It accepts a flush, but has no journal: a power cut can damage other files too."
            )
            return limit(words, "Save to a disk with a journal, such as ext4, NTFS or APFS")
        if "fuse" in kind:
            return limit(
                "It accepts a flush. But a FUSE driver may hold the file in a cache, or rename by "
                "copying, and no check can see that.",
                "Unless its manual rules that out, save to a local disk",
            )
        if kind == "overlay":
            words = "It accepts a flush, but a container's own files go when it is removed."
            return limit(words, "Save to a mounted volume")
        return Finding(
            "ok", "It accepts a flush. Only a power cut could show that the drive obeys."
        )

    def reserve(self) -> Finding:
        with AtomicFile(targets.in_place_of_link(self._path("reserved"))) as file:
            file.reserve(0)
            is_claimed = volumes.reserve(file.fd, 0, _RESERVED_BYTES, None, extend=True)
            blocks = getattr(os.fstat(file.fd), "st_blocks", None)
        if is_claimed and (blocks is None or blocks * _STAT_BLOCK_BYTES >= _RESERVED_BYTES):
            return Finding("ok", "A file's room is reserved before its first byte.")
        if is_claimed:  # as ZFS does
            words = "It accepts a reservation, but sets no room aside."
        elif volumes.free_bytes(self._scratch) is None:
            words = "Room can be neither reserved nor checked."
        else:
            words = "Room cannot be reserved, so a save checks the free space instead."
        return Finding(
            "limit",
            f"{words} The disk may fill in mid-write, which leaves the previous file whole.",
            "Leave room to spare there.",
            ("fail-before-first-byte",),
        )

    def file_size(self) -> Finding:
        try:
            with volumes.size_limit_enforced(self._scratch, _ANY_CHECKPOINT_BYTES):
                return Finding("ok", "No limit on a file's size is known.")
        except faults.TooLarge as error:
            return Finding(
                "limit", f"Too large a checkpoint is refused: {error.limit}.", error.advice
            )

    def swap(self) -> Finding:
        os.mkdir(home := self._path("run"))  # a swap locks it, and the scratch folder is locked
        target, merged = os.path.join(home, "checkpoint"), list[bool]()
        weakens: tuple[Promise, ...] = ("old-or-new-folders",)
        try:
            folders.require_renames(home)
        except OSError as error:
            if faults.as_no_room(error):
                raise
            return Finding(
                "limit",
                f"Renaming a folder fails: {error.strerror}. A sharded Checkpointer fails "
                "here, and a trainer's folders are written in place.",
                "Save checkpoints that are folders to another disk.",
                weakens,
            )
        for _ in range(2):  # a new one, and then one over it
            files = {name: os.urandom(_SMALL_BYTES) for name in ("a.bin", "b.bin")}
            staged = TrainerTransaction.begin(home, target)
            for name, data in files.items():
                _save(os.path.join(staged.path, name), [data])
            staged.commit(before_merging=partial(merged.append, True))
            if not all(_holds(os.path.join(target, name), [files[name]]) for name in files):
                return _wrong_bytes()
        if not merged:
            return Finding("ok", "A folder of files appears, or replaces another, in one step.")
        return Finding(
            "limit",
            "A new folder appears in one step, but one that exists is replaced file by file. A "
            "kill just then leaves a gap, which the next save or load under suresave closes.",
            "Give each checkpoint that is a folder a new name, as most trainers do.",
            weakens,
        )

    def lock(self) -> Finding:
        lock = FolderLock(self._scratch)
        lock.acquire()
        try:
            source = PREAMBLE + _TAKE_THE_LOCK.format(folder=self._scratch)
            if lock.is_held and pythons.ask(sys.executable, source) == "file-locked":
                return Finding("ok", "A Checkpointer's lock keeps out a second process here.")
            words = "A second process gets the same lock" if lock.is_held else "It has no locks"
        except pythons.PythonError as error:
            return Finding("not-tried", f"No second process could try it: {words_of(error)}.")
        finally:
            lock.release()
        return Finding(
            "limit",
            f"{words}, so two runs in one folder could delete each other's checkpoints.",
            "Give each run its own folder, and start it only once at a time.",
            ("no-silent-loss",),
        )

    def write_rate(self) -> Finding:
        """Ever larger files, for as long as the room and the time allow."""
        most, count = spare_bytes(self._scratch) // _BLOCK_BYTES, 1
        finding = Finding("not-tried", "There is too little room to spare for it.")
        block, path = os.urandom(_BLOCK_BYTES), self._path("large")  # which nothing can compress
        while count <= most:
            began = time.perf_counter()
            try:
                _save(path, [block] * count)
            except OSError as error:
                if error.errno != errno.EFBIG and not faults.as_no_room(error):
                    raise
                words = f"A file of {phrasing.size(count * _BLOCK_BYTES)} was refused"
                advice = "Check your quota and `ulimit -f`, or save to another disk."
                return Finding("limit", f"{words} ({error.strerror}).", advice, facts=finding.facts)
            rate = count * _BLOCK_BYTES / (time.perf_counter() - began)
            if not _holds(path, [block] * count):
                return _wrong_bytes()
            os.unlink(path)
            finding = Finding(
                "ok",
                f"{phrasing.size(rate)}/s for {phrasing.size(count * _BLOCK_BYTES)}, with its "
                f"flush. At that rate, 10 GB take {phrasing.duration(1e10 / rate)}.",
                facts={"write_bytes_per_second": round(rate)},
            )
            larger = min(most, 8 * count, int(rate * _WRITE_SECONDS / _BLOCK_BYTES))
            if larger < 2 * count:
                break
            count = larger
        return finding

    def _path(self, name: str) -> str:
        return targets.real_path(os.path.join(self._scratch, name))


def _save(path: str, pieces: list[bytes]) -> bool:
    """Returns whether it was flushed."""
    contents, once_more = plain_file_of(pieces), Backoff([0])

    def attempt() -> bool:
        with (
            volumes.size_limit_enforced(os.path.dirname(path), contents.nbytes),
            AtomicFile(targets.in_place_of_link(path)) as file,
        ):
            file.reserve(contents.nbytes)
            return file.write(contents)

    # A save learns from its first failure that a mount needs its writes in order, or a name.
    return retry(
        attempt, lambda e: isinstance(e, OSError) and faults.may_pass(e) and once_more.pause()
    )


def _holds(path: str, pieces: list[bytes]) -> bool:
    with open(path, "rb") as file:
        return all(file.read(len(piece)) == piece for piece in pieces) and not file.read(1)


def _wrong_bytes() -> Finding:
    return Finding(
        "failed",
        "A file came back with other bytes than were saved.",
        "Save to another disk, and check the checkpoints on this one with `suresave verify`.",
        _DURABLE,
    )
