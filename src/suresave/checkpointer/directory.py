"""The one writer's view of a run's folder: its lock, its checkpoints, their labels and rotation."""

import os
import re
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import filelock

from suresave import events, phrasing
from suresave.errors import CheckpointError, StorageError
from suresave.formats import labels
from suresave.formats.archive_reader import Archive
from suresave.formats.checkpoint import Checkpoint
from suresave.formats.labels import LABEL_FILE, LABEL_RECORD, Label
from suresave.policy import retention
from suresave.policy.retention import Rule
from suresave.repair.copying import archive_of
from suresave.storage import fault_messages, faults, folder_transaction, folders, targets, volumes
from suresave.storage.pipeline import CopiedPayload, Piece, plain_file_of
from suresave.storage.reading import Extent, ReopeningReader
from suresave.storage.writer import Policy, write_file

LOCK_NAME = ".suresave.lock"

SHARD_FILES = re.compile(rf"__\d+_0\.distcp|\.metadata|{labels.LABEL_FILE}|{labels.FRAME_FILE}")
# filelock makes and deletes such a file, which rclone then brings back.
_PROBE = re.compile(r"\.filelock-probe-[0-9a-f]+")


class Folder:
    def __init__(self, path: str, rescue_dir: str | None, rules: Sequence[Rule]) -> None:
        self.path = path
        self._rescue_dir = rescue_dir
        self.rules = rules
        self._lock = FolderLock(path)
        self._checkpoints: list[Checkpoint] = []
        self._unrecorded: dict[str, Label] = {}  # by path, the labels that the disk has refused
        self.passed_over: set[str] = set()  # found damaged: neither counted nor deleted

    def open(self) -> None:
        """Become the folder's one writer, and read what it holds."""
        with self._naming_faults():
            self._create()
            self._lock.acquire()
            folder_transaction.recover(self.path, shard_files=SHARD_FILES)
        self.refresh()

    def reclaim(self) -> None:
        """Before a save, make good what a cleaner or a remount took: the folder, and its lock."""
        try:
            self._create()
            self._lock.renew()
        except CheckpointError:
            raise
        except OSError:  # the save meets the same fault, and has its retries and its rescue copy
            pass

    def close(self) -> None:
        self._lock.release()

    def require_mounted(self) -> None:
        volumes.require_mounted(targets.real_path(self.path))

    def _create(self) -> None:
        self.require_mounted()
        if not os.path.isdir(self.path):
            folders.create(self.path)
            self.require_mounted()  # only now is there a folder to note the mount of

    def _naming_faults(self) -> AbstractContextManager[None]:
        lock = os.path.join(self.path, LOCK_NAME)
        return fault_messages.naming_the_cause(self.path, lock, verb="keep checkpoints in")

    def refresh(self) -> None:
        with self._naming_faults():
            self.require_mounted()
            self._checkpoints = labels.list_checkpoints(self.path)
        self._find_rescue_copies()

    def adopt_rescue_copies(self) -> None:
        if self._find_rescue_copies():
            self.apply_rules()

    def _find_rescue_copies(self) -> bool:
        if self._rescue_dir is None:
            return False
        try:
            copies = labels.list_checkpoints(self._rescue_dir, rescued=True)
        except OSError:
            return False
        known = {each.path for each in self._checkpoints}
        new = [c for c in copies if c.label and c.label.folder == self.path and c.path not in known]
        self._checkpoints = labels.oldest_first([*self._checkpoints, *new])
        return bool(new)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The oldest first, with the copies in the rescue folder."""
        return [each for each in self._checkpoints if not _is_deleted(each.path)]

    def next_sequence(self) -> int:
        return 1 + max((each.label.sequence for each in self._checkpoints if each.label), default=0)

    def newest_good(self) -> Checkpoint | None:
        good = (c for c in reversed(self._checkpoints) if c.is_finite and not c.interrupted)
        usable = (c for c in good if c.path not in self.passed_over and not _is_deleted(c.path))
        return next(usable, None)

    def describe_newest_good(self, *, afresh: bool = False) -> str:
        if afresh:  # on a rank that is not the writer
            with suppress(OSError):
                self.refresh()
        newest = self.newest_good()
        if newest is None or newest.label is None:
            return "There is no good checkpoint yet."
        age = phrasing.duration(max(0, time.time() - newest.label.time))
        return f"The last good checkpoint is {newest.path}, saved {age} ago."

    def room_bytes(self) -> int | None:
        """The free space, and what the checkpoints in this folder take."""
        own = (c.path for c in self.checkpoints if os.path.dirname(c.path) == self.path)
        free = volumes.free_bytes(self.path)
        return None if free is None else free + sum(map(folders.tree_bytes, own))

    def publish(self, transaction: folder_transaction.RenameTransaction) -> None:
        """Only while no rank is writing."""
        if os.path.isdir(transaction.target):  # one that a resume has passed over
            folder_transaction.delete(transaction.target, SHARD_FILES)
        transaction.commit()
        # Such as the folder of a save whose mount was away when it was to go.
        folder_transaction.recover(self.path, shard_files=SHARD_FILES)

    def make_way(self, path: str) -> None:
        """Move aside a sound file or a dead link of that name, which no Checkpointer wrote."""
        for each in self._checkpoints:
            is_foreign = getattr(each.problem, "cause", None) == "not-a-checkpoint"
            if each.path == path and is_foreign and os.path.lexists(path):
                aside = folders.moved_name(path)
                os.rename(path, aside)
                events.warning(
                    "remark", f"{path} was not written by a Checkpointer. It is now {aside}."
                )

    def add(self, path: str, label: Label) -> None:
        """Note a checkpoint that is durable, and delete what it makes surplus."""
        self.passed_over.discard(path)
        self._unrecorded.pop(path, None)
        others = [each for each in self._checkpoints if each.path != path]
        self._checkpoints = [*others, Checkpoint.labelled(path, label)]
        self.apply_rules()
        for each in self.checkpoints if self._unrecorded else ():
            if each.path in self._unrecorded:
                with suppress(CheckpointError, OSError):  # which was said at the first attempt
                    self._relabel(each)

    def record_metrics(self, step: int, metrics: Mapping[str, float | str | None]) -> None:
        saved = [c for c in self.checkpoints if c.step == step and c.label and not c.interrupted]
        if not saved or (label := saved[-1].label) is None:
            events.warning(
                "metrics", f"Step {step:,} has no checkpoint, so its metrics are not recorded."
            )
            return
        wanted = self._unrecorded.get(saved[-1].path, label)
        if (updated := replace(wanted, metrics={**wanted.metrics, **metrics})) != label:
            self._unrecorded[saved[-1].path] = updated
            self._relabel(saved[-1])

    def _relabel(self, checkpoint: Checkpoint) -> None:
        _relabel_on_disk(checkpoint, label := self._unrecorded[checkpoint.path])
        del self._unrecorded[checkpoint.path]
        self._checkpoints = [
            replace(each, label=label, metrics=label.metrics) if each is checkpoint else each
            for each in self._checkpoints
        ]
        self.apply_rules()

    def apply_rules(self) -> None:
        known = [c for c in self._checkpoints if c.label and c.path not in self.passed_over]
        if self._surplus(known):  # and only then is it worth a look at each of them
            for each in self._surplus([c for c in known if not _is_deleted(c.path)]):
                self._delete(each)

    def _surplus(self, known: list[Checkpoint]) -> list[Checkpoint]:
        # A rescue copy pushes out earlier copies, but nothing in the run's own folder.
        copies = {c.path for c in known if os.path.dirname(c.path) != self.path}
        at_home = self._unwanted([c for c in known if c.path not in copies])
        return (
            [*at_home, *(c for c in self._unwanted(known) if c.path in copies)]
            if copies
            else at_home
        )

    def _unwanted(self, known: list[Checkpoint]) -> list[Checkpoint]:
        """A metric that is not on the disk keeps its own checkpoint, and pushes out no other."""
        unwanted = {each.path for each in known}
        for newer in ({}, self._unrecorded) if self._unrecorded else ({},):
            records = (
                Checkpoint.labelled(c.path, newer.get(c.path, c.label)) for c in known if c.label
            )
            unwanted &= {each.path for each in retention.surplus(records, self.rules)}
        return [each for each in known if each.path in unwanted]

    def _delete(self, checkpoint: Checkpoint) -> None:
        try:
            # Someone may have put another file in its place.
            on_disk = labels.read_label(checkpoint.path)
            if checkpoint.label is None or on_disk.time != checkpoint.label.time:
                return
            if checkpoint.is_sharded:
                folder_transaction.delete(checkpoint.path, SHARD_FILES)
            else:
                os.unlink(checkpoint.path)
            events.record("rotated", path=os.path.abspath(checkpoint.path))
        except OSError as error:  # it stays on the list, for the next time
            events.warning("retention", f"Could not delete {checkpoint.path}: {error.strerror}.")
            return
        except CheckpointError:
            pass
        self._checkpoints = [each for each in self._checkpoints if each is not checkpoint]
        self._unrecorded.pop(checkpoint.path, None)


def _is_deleted(path: str) -> bool:
    """False for one that is only out of reach: a resume must not fall back past it unawares."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return volumes.lost_mount(targets.real_path(os.path.dirname(path))) is None
    except OSError:
        pass
    return False


class FolderLock:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._release: weakref.finalize[[filelock.BaseFileLock], FolderLock] | None = None
        self._device: int | None = None

    @property
    def is_held(self) -> bool:
        return self._release is not None and self._release.alive

    def acquire(self) -> None:
        if self.is_held:
            return
        path = os.path.join(targets.real_path(self._folder), LOCK_NAME)
        # One lock for the whole process, so that a notebook's cell can be run again.
        # A soft lock would outlive its process, and refuse every restart on another node.
        self._lock = filelock.FileLock(
            path, thread_local=False, is_singleton=True, fallback_to_soft=False
        )
        if self._take():
            self._release = weakref.finalize(self, _let_go, self._lock)
            self._release.atexit = False  # a background save may still be running then

    def renew(self) -> None:
        """Take it again if it locks nothing any more: after a remount, or a cleaner's visit."""
        if not self.is_held:
            return
        with suppress(FileNotFoundError):
            os.stat(self._lock.lock_file)
            if os.stat(self._folder).st_dev == self._device:
                return
        self._device = None
        _let_go(self._lock, force=True)
        self._take()

    def release(self) -> None:
        if self._release is None or not self.is_held:
            return
        with suppress(OSError):
            for name in filter(_PROBE.fullmatch, os.listdir(self._folder)):
                os.unlink(os.path.join(self._folder, name))
        self._release()

    def _take(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise StorageError(
                "file-locked",
                f"Cannot keep checkpoints in {self._folder}: another live process is using it.\n"
                "Each would delete the other's checkpoints. End it, or choose another folder.",
            ) from None
        except OSError as error:
            if error.errno not in faults.NO_LOCKS:
                raise
            events.warning(
                "file-system",
                f"The file system of {self._folder} has no locks ({error.strerror}), so nothing "
                "keeps a second run out of this folder.",
            )
            return False
        self._device = os.stat(self._folder).st_dev
        return True


def _let_go(lock: filelock.BaseFileLock, *, force: bool = False) -> None:
    with suppress(OSError):  # the mount has gone, and the lock with it
        lock.release(force=force)


def _relabel_on_disk(checkpoint: Checkpoint, label: Label) -> None:
    """No file is ever changed in place, so a single file is copied."""
    if checkpoint.is_sharded:
        path, contents = os.path.join(checkpoint.path, LABEL_FILE), plain_file_of([label.encode()])
    else:
        path, contents = checkpoint.path, _with_label(checkpoint.path, label)
    write_file(contents, targets.resolve_path(path), Policy())


def _with_label(path: str, label: Label) -> CopiedPayload:
    # The checksums tell a change. Its time does not: a cloud drive may set that after the upload.
    file = ReopeningReader(path, must_not_change=False)
    with file.held():
        archive = Archive(file)
        kept = [record for record in archive.records.values() if record.name != LABEL_RECORD]
        records: dict[str, list[Piece]] = {
            record.name: [Extent(file, archive.data_offset(record), record.nbytes)]
            for record in kept
        }
    records[LABEL_RECORD] = [label.encode()]
    return archive_of(records, known_crcs=[record.crc for record in kept])
