"""One save of a Checkpointer: a single file by rank 0, or a folder with a file from each rank."""

import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from suresave import events, phrasing, saving
from suresave.checkpointer import capturing, shard_folders
from suresave.checkpointer.capturing import Capture, Digests, Personal
from suresave.checkpointer.directory import Folder
from suresave.checkpointer.entries import Entry
from suresave.checkpointer.metrics import Metrics
from suresave.checkpointer.shard_folders import UNFINISHED_PREFIX
from suresave.distributed.team import Meeting, Team, outcome_of
from suresave.errors import CheckpointError
from suresave.formats import labels
from suresave.formats.labels import FRAME_FILE, LABEL_FILE, LABEL_RECORD, OWN_KEY, Label
from suresave.storage import activity, fault_messages, faults, targets, writer
from suresave.storage.background import Job
from suresave.storage.os import system
from suresave.storage.pipeline import Contents
from suresave.storage.targets import PathTarget
from suresave.storage.writer import Policy
from suresave.tensors import health, planning
from suresave.tensors.health import Health, Scan
from suresave.tensors.planning import Prepared

# Room in a label for what is known only once the weights have gone by, however JSON escapes it.
_HEALTH_BYTES = health.MOST_NAMED * (12 * health.LONGEST_NAME_CHARS + 8) + 16


@dataclass(frozen=True)
class Request:
    step: int
    metrics: Metrics
    policy: Policy
    in_background: bool
    on_failure: Callable[[CheckpointError], None]
    interrupted: str | None = None


class Saver:
    def __init__(self, entries: Sequence[Entry], folder: Folder, team: Team, token: str) -> None:
        """`token` is the same on all ranks, and new for each Checkpointer."""
        self._entries = entries
        self._folder = folder
        self._team = team
        self._token = token
        self._said: set[str] = set()
        # All of a folder's jobs queue under its path.
        self._queue = PathTarget(folder.path, folder.path)
        self.is_sharded = False

    def rehearse(self, step: int, *, drop: bool) -> tuple[Prepared, str]:
        """Raises what a save or a resume would, and writes nothing. Also digests the shapes."""
        path = self._path(step)
        with _as_checkpoint_errors(path):
            capture = Capture(self._entries, path, drop=drop)
            self.is_sharded = capture.is_sharded
            if self.is_sharded:
                from suresave.distributed.dcp_writer import RankShards

                prepared = RankShards(capture.state, self._team.rank, path).prepared
            else:
                state = {**capture.state, OWN_KEY: capture.own_part()}
                last_record = (LABEL_RECORD, _HEALTH_BYTES)
                prepared = planning.prepare(
                    state, "drop" if drop else "raise", path, last_record=last_record
                )
                if not drop:
                    capture.rehearse_resume(path)
            if self.is_sharded or self._team.rank == 0:
                self._warn_once(prepared.plan.warnings)
                target = PathTarget(path, system.native_path(path))
                writer.rehearse(prepared.plan.nbytes, target, rename=self._team.rank == 0)
            if self.is_sharded and self._team.rank == 0:
                shard_folders.rehearse_rename(self._folder.path, self._token)
            return prepared, capture.shape_digest()

    def start(self, request: Request, *, alone: bool = False) -> Job[None]:
        """Returns once the state may change. The job's outcome is the same on every rank."""
        team = Team() if alone else self._team
        meeting = team.meeting(f"save step {request.step}")
        path = self._path(request.step, request.interrupted is not None, self.is_sharded)

        def capture() -> tuple[Capture, Digests]:
            with _as_checkpoint_errors(path):
                captured = Capture(self._entries, path, drop=True)
                return captured, captured.digests() if team.size > 1 else {}

        def personal() -> Personal | None:
            if isinstance(own, CheckpointError) or team.size == 1:
                return None
            theirs = meeting.hear() if team.rank else own[1]
            with _as_checkpoint_errors(path):
                return None if theirs is None else own[0].personal(own[1], theirs)

        own = outcome_of(capture)
        try:
            meeting.bring("arrival", own if isinstance(own, CheckpointError) else None)
            if team.rank == 0:
                meeting.announce(None if isinstance(own, CheckpointError) else own[1])
            meeting.bring("personal", mine := outcome_of(personal))
            if isinstance(mine, CheckpointError) and mine.cause == "rank-hang":
                raise mine
        except CheckpointError as error:
            return self.queue(request, _raising(error))
        if self.is_sharded:
            return self._start_shards(request, meeting, path, own)
        if team.rank:
            return self.queue(request, lambda: meeting.conclude(lambda: None))
        try:
            ranks = self._gather_personal(meeting)
            assert not isinstance(own, CheckpointError)
            with _as_checkpoint_errors(path):
                return self._start_file(request, meeting, path, own[0], ranks)
        except CheckpointError as error:
            fail = _raising(error)
            return self.queue(request, lambda: meeting.conclude(fail))

    def _gather_personal(self, meeting: Meeting) -> list[Personal]:
        meeting.gather("arrival")  # which raises what has failed on any rank
        ranks: list[Personal] = meeting.gather("personal")
        for name in capturing.differing_weights(self._entries, ranks):
            self._warn_once(
                [
                    f"The ranks' {name!r} are not the same, so each rank's own is saved, by way of "
                    "rank 0's memory. Under DDP they would be."
                ]
            )
        return ranks

    def queue(self, request: Request, work: Callable[[], None]) -> Job[None]:
        job = Job(self._queue.path, lambda: _reporting(request, work), log_failure=False)
        job.start(here=not request.in_background)
        return job

    def _start_file(
        self, request: Request, meeting: Meeting, path: str, capture: Capture, ranks: list[Personal]
    ) -> Job[None]:
        label = self._label(request, len(ranks))
        prepared = planning.prepare(
            {**capture.state, OWN_KEY: capture.own_part(ranks)},
            "drop",
            path,
            already_dropped=capture.dropped,
            last_record=(LABEL_RECORD, len(label.encode()) + _HEALTH_BYTES),
        )
        self._warn_once(prepared.plan.warnings)
        scan = Scan(prepared.payload, capture.watched())
        scan.end_with(lambda health: _with_health(label, [health]).encode())

        def commit(contents: Contents) -> None:
            try:
                with _as_checkpoint_errors(path):
                    self._folder.reclaim()
                    self._folder.make_way(path)
                    outcome = writer.write_file(
                        contents, targets.resolve_path(path), request.policy
                    )
            except CheckpointError:
                self._folder.adopt_rescue_copies()
                raise
            self._warn_once(outcome.warnings)
            self._folder.adopt_rescue_copies()
            saving.record_saved(path, prepared.plan.nbytes, outcome.flaw)
            self._saved(path, _with_health(label, [scan.health]))

        return self._write(
            request, prepared, lambda contents: meeting.conclude(lambda: commit(contents))
        )

    def _start_shards(self, request: Request, meeting: Meeting, path: str, own: Any) -> Job[None]:
        from suresave.distributed import dcp_writer

        rank = self._team.rank
        unique = f"{self._token}-{crc32(meeting.name.encode()):08x}"
        staging = os.path.join(self._folder.path, UNFINISHED_PREFIX + unique)
        file = os.path.join(staging, dcp_writer.file_name(rank))

        def finish(write: Callable[[], tuple[dcp_writer.Written, Health]]) -> None:
            try:
                meeting.bring("report", outcome_of(write))
                meeting.conclude(commit)
            except CheckpointError:
                with suppress(OSError):  # rank 0 may have cleared up before this rank wrote
                    os.unlink(file)
                with suppress(OSError):
                    os.rmdir(staging)
                raise

        def commit() -> None:
            try:
                written, healths = zip(*meeting.gather("report"), strict=True)
                with _as_checkpoint_errors(path), activity.doing("writing"):
                    self._folder.reclaim()
                    label = _with_health(self._label(request, len(written)), healths)
                    metadata = dcp_writer.metadata_of(written)
                    own_part = own[0].own_part(self._gather_personal(meeting))
                    files = {
                        dcp_writer.METADATA_FILE: metadata,
                        FRAME_FILE: _saved_bytes(frame.with_(own_part, crc32(metadata))),
                        LABEL_FILE: label.encode(),
                    }
                    sizes = {dcp_writer.file_name(r): each.nbytes for r, each in enumerate(written)}
                    shard_folders.commit(staging, path, sizes, files, request.policy)
            except CheckpointError:
                shard_folders.abandon(staging)
                raise
            saving.record_saved(path, sum(sizes.values()), "")
            self._saved(path, label)

        try:
            if isinstance(own, CheckpointError):
                raise own
            with _as_checkpoint_errors(path):
                mine = dcp_writer.RankShards(own[0].state, rank, path)
                frame = capturing.Frame(own[0].state if rank == 0 else {}, mine.items)
                scan = Scan(mine.prepared.payload, own[0].watched())

                def write(contents: Contents) -> tuple[dcp_writer.Written, Health]:
                    with _as_checkpoint_errors(path):
                        self._folder.require_mounted()
                        target = PathTarget(os.path.join(path, dcp_writer.file_name(rank)), file)
                        policy = replace(request.policy, rescue_dir=None)
                        with shard_folders.staged(staging, path):
                            writer.write_file(contents, target, policy)
                        return mine.written(), scan.health

                return self._write(request, mine.prepared, lambda c: finish(lambda: write(c)))
        except CheckpointError as error:
            fail = _raising(error)
            return self.queue(request, lambda: finish(fail))

    def _write(
        self, request: Request, prepared: Prepared, finish: Callable[[Contents], None]
    ) -> Job[None]:
        if not request.in_background:
            return self.queue(request, lambda: finish(prepared.payload))
        return saving.write_in_background(
            prepared,
            self._queue,
            lambda snapshot: _reporting(request, lambda: finish(snapshot)),
            in_stream_order=True,
            log_failure=False,
        )

    def _path(self, step: int, interrupted: bool = False, sharded: bool = False) -> str:
        name = labels.name_of(step, interrupted=interrupted, sharded=sharded)
        return os.path.join(self._folder.path, name)

    def _label(self, request: Request, world_size: int) -> Label:
        return Label(
            self._folder.next_sequence(),
            request.step,
            time.time(),
            self._folder.path,
            request.metrics,
            interrupted=request.interrupted,
            world_size=world_size,
        )

    def _saved(self, path: str, label: Label) -> None:
        previous = self._folder.newest_good()
        self._folder.add(path, label)
        if label.non_finite:
            events.warning(
                "non-finite",
                f"Step {label.step:,}: there are NaN or infinite values in "
                f"{phrasing.listing(label.non_finite)}. {path} is saved all the same, and marked "
                "as non-finite, so that a resume passes over it.\n"
                f"{self._folder.describe_newest_good()}",
            )
        elif (
            label.weights_crc is not None
            and not label.interrupted
            and previous is not None
            and previous.label is not None
            and (previous.label.weights_crc, previous.step < label.step)
            == (label.weights_crc, True)
        ):
            events.warning(
                "not-learning",
                f"Step {label.step:,}: the weights are the same as at step {previous.step:,}. "
                "The model is not learning, or the state holds another model than the trained one.",
            )

    def _warn_once(self, messages: Sequence[str]) -> None:
        for message in messages:
            if message not in self._said:
                self._said.add(message)
                events.warning("state", message)


def _with_health(label: Label, ranks: Sequence[Health]) -> Label:
    names = list(dict.fromkeys(name for health in ranks for name in health.non_finite))
    crcs = [health.weights_crc for health in ranks if health.weights_crc is not None]
    weights_crc = crc32(repr(crcs).encode()) if crcs else None
    return replace(label, non_finite=names[: health.MOST_NAMED], weights_crc=weights_crc)


def _saved_bytes(state: object) -> bytes:
    saving.write(
        planning.prepare(state, "drop", FRAME_FILE),
        targets.resolve(buffer := io.BytesIO()),
        Policy(),
    )
    return buffer.getvalue()


def _raising(error: CheckpointError) -> Callable[[], Any]:
    def fail() -> Any:
        raise error

    return fail


def _reporting(request: Request, work: Callable[[], None]) -> None:
    try:
        work()
    except CheckpointError as error:
        request.on_failure(error)
        raise


@contextmanager
def _as_checkpoint_errors(path: str) -> Iterator[None]:
    """Whatever goes wrong has to reach the other ranks, and `on_failure`, with a cause."""
    try:
        with saving.naming_memory_errors(path):
            yield
    except CheckpointError:
        raise
    except OSError as error:
        why = fault_messages.explain(error, path, path, 0)
        message = "\n".join(filter(None, (why.headline, why.facts, why.advice)))
        raise faults.as_checkpoint_error(error, message, path) from error
    except torch.cuda.OutOfMemoryError as error:
        raise CheckpointError("device-memory", f"Cannot save {path}: {error}") from error
