"""Gets a file to its target in spite of faults: retry, overwrite, rescue, wait, or say why not."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from suresave import events
from suresave.errors import CheckpointError, StorageError, strict_refusal
from suresave.storage import (
    activity,
    atomic_file,
    fault_messages,
    faults,
    in_place,
    rescue,
    room,
    targets,
    temporary_files,
    urls,
    volumes,
)
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.fault_messages import Explanation
from suresave.storage.pipeline import Contents
from suresave.storage.retries import Backoff, retry
from suresave.storage.targets import (
    DeviceTarget,
    OpenFileTarget,
    PathTarget,
    StreamTarget,
    Target,
    UrlTarget,
)

_RETRY_PAUSES_SECONDS = (0.1, 0.5, 2.0)
NO_FLUSH = "its file system cannot be told to flush"
ALREADY_OPEN = "the file was already open, and so emptied"
HELD = "the program has it open, and a rename would leave that handle on the old contents"
_UPLOAD_BYTES = 1_000_000  # from which a file is worth asking first whether it can be renamed


@dataclass(frozen=True)
class Policy(room.Patience):
    rescue_dir: str | None = None
    # Succeed wherever a stock overwrite would, even if that cannot be atomic.
    may_overwrite: bool = False
    # Fail at once, where only an overwrite would do.
    is_strict: bool = False
    flush: bool = True
    # Is told the path and the reason before the previous file is touched.
    before_overwrite: Callable[[str, str], None] = lambda shown, reason: None


@dataclass
class Outcome:
    warnings: dict[str, str] = field(default_factory=dict)  # by a topic that names no file
    flaw: str = ""  # why a crash or a power cut could have cost the file. Empty if it could not


def not_atomic(reason: str) -> str:
    return f"it was not atomic, as {reason}"


def write_file(contents: Contents, target: Target, policy: Policy) -> Outcome:
    """Returns only once all of `contents` is at the target."""
    writer = _Writer(contents, target, policy)
    return writer.upload(target) if isinstance(target, UrlTarget) else writer.run()


class _Writer:
    def __init__(self, contents: Contents, target: Target, policy: Policy) -> None:
        self._contents = contents
        self._target = target
        self._policy = policy
        self._folder = os.path.dirname(target.path or "")
        self._outcome = Outcome()
        self._backoff = Backoff(_RETRY_PAUSES_SECONDS)
        self._pause = room.Pause(target.shown, self._folder, policy)
        self._attempt_began = 0.0
        self._fate = ""  # of the previous file, if it is not simply unchanged
        self._has_failed = self._was_cut = False
        self._rescue_path: str | None = None
        self._why: Explanation | None = None  # of the latest failure
        self._rescue_note: str | None = None

    def run(self) -> Outcome:
        retry(self._attempt, self._after_error)
        if self._target.path is not None:
            self._pause.end(self._contents.nbytes)
        if self._rescue_note:
            words = f"{self._target.shown} could not be saved at first. {self._rescue_note}"
            self._outcome.warnings[self._rescue_note] = words
        elif self._rescue_path is not None:  # it was only for the time of an overwrite
            temporary_files.discard(self._rescue_path)
        return self._outcome

    @activity.doing("writing")
    def upload(self, target: UrlTarget) -> Outcome:
        """The store does its own retries, and has no free space to wait for."""
        with urls.naming("save", target.shown):
            try:
                target.store.put(target.key, self._contents)
            except StorageError as error:
                lines = [str(error)]
                if error.cause == "storage-lost":  # it may have taken the commit all the same
                    lines.append("The URL holds what it held before, or the whole new file.")
                if self._policy.rescue_dir is not None and self._contents.hold():
                    lines.append(self._rescue(self._policy.rescue_dir))
                error.args, error._is_rescued = ("\n".join(lines),), self._rescue_path is not None
                raise
        return self._outcome

    def _after_error(self, error: Exception) -> bool:
        if isinstance(error, CheckpointError) or not isinstance(error, OSError):
            return False
        self._has_failed, self._why = True, None
        if not self._prepare_another_attempt(error, time.monotonic() - self._attempt_began):
            raise self._failure(error) from error
        return True

    @activity.doing("writing")
    def _attempt(self) -> None:
        self._attempt_began = time.monotonic()
        contents, target, flush = self._contents, self._target, self._policy.flush
        assert not isinstance(target, UrlTarget)
        if not isinstance(target, PathTarget):
            self._outcome.flaw = (
                not_atomic(ALREADY_OPEN)
                if isinstance(target, OpenFileTarget)
                else "its target is not a regular file"
            )
        if isinstance(target, StreamTarget):
            return in_place.write_stream(contents, target.file)
        if isinstance(target, DeviceTarget):
            return in_place.write_device(contents, target)
        if target.path is not None:
            self._require_same_disk(os.path.dirname(target.path))
        if isinstance(target, OpenFileTarget):
            flushed = in_place.write_open_file(contents, target, flush=flush)
        else:
            with volumes.size_limit_enforced(target.folder, contents.nbytes):
                flushed = self._replace_or_overwrite(target)
        if flush and not flushed:
            self._outcome.flaw = self._outcome.flaw or NO_FLUSH
            self._outcome.warnings[NO_FLUSH] = (
                f"The file system of {target.shown} cannot be told to flush, so a power cut soon "
                "after a save may lose that save."
            )
        return None

    def _require_same_disk(self, folder: str) -> None:
        try:
            volumes.require_mounted(folder)
        except faults.MountLost as lost:
            stock_would_work = not self._has_failed and os.path.isdir(folder)
            if not (self._policy.may_overwrite and stock_would_work):
                raise
            volumes.forget(lost.filename)
            self._outcome.warnings[f"unmounted {lost.filename}"] = (
                f"{lost.filename} is no longer mounted, so {self._target.shown} went to the disk "
                "below it, as a stock save would. Copy it away before you mount that again."
            )

    def _replace_or_overwrite(self, target: PathTarget) -> bool:
        nbytes, may_overwrite = self._contents.nbytes, self._policy.may_overwrite
        if may_overwrite and in_place.is_held(target) and self._contents.hold():
            return self._overwrite(target, HELD, None)
        # A stock save pays no heed to a mount that misreports its free space.
        file = AtomicFile(target, trust_free_space=not may_overwrite)
        try:
            if nbytes >= _UPLOAD_BYTES:
                atomic_file.require_renames(target.folder)
            with file:
                file.reserve(nbytes)
                return file.write(self._contents, flush=self._policy.flush)
        except OSError as error:
            if file.replaced:
                self._fate = "The new file is in place, but may not outlast a power cut."
                raise
            if self._has_made_room(error):
                return self._replace_or_overwrite(target)
            reason = (
                may_overwrite and room.Refusal(error, target, nbytes, file.created).why_overwrite()
            )
            if not reason or not self._contents.hold():
                raise
            return self._overwrite(target, reason, error)

    def _overwrite(self, target: PathTarget, reason: str, error: OSError | None) -> bool:
        """`error` is what ruled out a sibling, and the one to report if this is no better."""

        if self._policy.is_strict:
            raise self._refusal(reason, error) from error

        def before_emptying() -> None:
            if os.path.getsize(target.path) and not self._was_cut:
                self._policy.before_overwrite(target.shown, reason)
                if self._policy.rescue_dir is not None and self._rescue_path is None:
                    self._rescue_before_overwrite(self._policy.rescue_dir)

        under_quota = error is not None and faults.cause_of(error) == "quota-exceeded"
        overwrite = in_place.Overwrite(target, before_emptying, under_quota=under_quota)
        try:
            flushed = overwrite.write(self._contents)
        except OSError:
            if overwrite.began:
                self._was_cut = True
                self._outcome.flaw = not_atomic("a first attempt cut the previous file short")
                self._fate = (
                    f"It was being overwritten in place, as {reason}, and is now cut short."
                )
            elif error is not None:
                raise error from None
            raise
        self._outcome.flaw = not_atomic(reason)
        return flushed

    def _refusal(self, reason: str, error: OSError | None) -> CheckpointError:
        if error is None:
            return strict_refusal(f"{self._target.shown} would be written in place, as {reason}.")
        message = self._message(error, " Without --strict it would be overwritten in place.")
        return faults.as_checkpoint_error(error, message, self._target.path)

    def _rescue_before_overwrite(self, folder: str) -> None:
        """For the time in which the target holds no whole file."""
        note = self._rescue(folder)
        if self._rescue_path is None:
            events.warning(
                "not-rescued", f"{self._target.shown} is overwritten all the same. {note}"
            )

    def _has_made_room(self, error: OSError) -> bool:
        if not (self._target.path and faults.as_no_room(error) and self._contents.hold()):
            return False
        return room.has_made_room(error, self._folder, self._contents.nbytes)

    def _prepare_another_attempt(self, error: OSError, attempt_seconds: float) -> bool:
        if not self._contents.hold():
            return False
        # What a stream has taken cannot be taken back.
        repeatable = isinstance(self._target, (PathTarget, OpenFileTarget))
        if repeatable and self._has_made_room(error):
            return True
        may_pass = faults.may_pass(error) or self._may_have_lost_a_race_for_room(error)
        if repeatable and may_pass and self._backoff.pause():
            return True
        if self._policy.rescue_dir is not None and self._rescue_note is None:
            self._explain(error)  # with the free space as it is now, and not after a long copy
            self._rescue_note = self._rescue(self._policy.rescue_dir)
        if repeatable and faults.as_no_room(error):
            nbytes = self._contents.nbytes
            return self._pause.wait(nbytes, attempt_seconds, partial(self._message, error))
        return False

    def _may_have_lost_a_race_for_room(self, error: OSError) -> bool:
        """Ranks that overwrite their files on a tight disk take each other's room for a moment."""
        path = self._target.path
        if not (self._policy.may_overwrite and path and faults.cause_of(error) == "disk-full"):
            return False
        try:
            return self._was_cut or os.path.getsize(path) >= 0.9 * self._contents.nbytes
        except OSError:
            return False

    def _rescue(self, folder: str) -> str:
        if self._rescue_path is None:
            try:
                path = rescue.new_path(folder, self._target.path or "checkpoint.pt")
                write_file(self._contents, targets.resolve_path(path), Policy())
            except OSError as error:
                return f"The rescue copy failed too: {getattr(error, '_brief', error)}"
            self._rescue_path = path
        return f"A whole copy is at {self._rescue_path}."

    def _failure(self, error: OSError) -> StorageError:
        ending = self._pause.why_over() if faults.as_no_room(error) else ""
        failure = faults.as_checkpoint_error(error, self._message(error, ending), self._target.path)
        failure._is_rescued = self._rescue_path is not None
        return failure

    def _explain(self, error: OSError) -> Explanation:
        if self._why is None:
            target = self._target
            on_disk = None if isinstance(target, DeviceTarget) else target.path
            self._why = fault_messages.explain(error, target.shown, on_disk, self._contents.nbytes)
        return self._why

    def _message(self, error: OSError, ending: str) -> str:
        target, why, fate = self._target, self._explain(error), self._fate
        if isinstance(target, OpenFileTarget):
            fate = "The open file is rewound to where this save began."
            if target.is_sibling:
                fate += " Nothing was overwritten."
        elif isinstance(target, PathTarget) and not fate:
            fate = fault_messages.nothing_overwritten(target.path)
        return why.message(fate, self._rescue_note, ending=ending)
