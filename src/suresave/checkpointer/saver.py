"""One save of a Checkpointer: a single file by rank 0, or a folder with a file from each rank."""

import io
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from suresave import events, phrasing, saving
from suresave.checkpointer import capturing
from suresave.checkpointer.capturing import Capture, Digests, Personal
from suresave.checkpointer.directory import SHARD_FILES, Folder
from suresave.checkpointer.entries import Entry
from suresave.distributed.lockstep import Barrier, Lockstep, outcome_of
from suresave.errors import CheckpointError, StorageError
from suresave.formats import labels
from suresave.formats.labels import FRAME_FILE, LABEL_FILE, LABEL_RECORD, OWN_KEY, Label
from suresave.policy import rehearsal, retention
from suresave.policy.forecast import Forecast
from suresave.storage import (
    activity,
    fault_messages,
    targets,
    temporary_files,
    volumes,
)
from suresave.storage.background import Job, Snapshot
from suresave.storage.buffers import BufferPool
from suresave.storage.folder_transaction import RenameTransaction
from suresave.storage.os import system
from suresave.storage.targets import PathTarget
from suresave.storage.writer import Policy
from suresave.tensors import health, large_values, planning
from suresave.tensors.health import Health, Scan
from suresave.tensors.planning import Prepared

# Room in a label for what is known only once the weights have gone by, however JSON escapes it.
_HEALTH_BYTES = health.MOST_NAMED * (12 * health.LONGEST_NAME_CHARS + 8) + 16
Metrics = dict[str, float | str | None]


@dataclass(frozen=True)
class Request:
    step: int
    metrics: Metrics
    policy: Policy
    in_background: bool
    on_failure: Callable[[CheckpointError], None]
    interrupted: str | None = None
    began: float = field(default_factory=time.perf_counter)


class Saver:
    def __init__(
        self, entries: Sequence[Entry], folder: Folder, lockstep: Lockstep, token: str
    ) -> None:
        """`token` is the same on all ranks, and new for each Checkpointer."""
        self._entries = entries
        self._folder = folder
        self._lockstep = lockstep
        self._token = token
        # All of a folder's jobs queue under its path.
        self.is_sharded = False

    def rehearse(
        self, step: int, forecast: Callable[[int, int | None], Forecast], *, drop: bool
    ) -> Callable[[], None]:
        """Raises on all ranks what a save or a resume would. Returns what warms the buffers.

        `forecast` takes a checkpoint's size and the room for checkpoints.
        """
        path, is_first = self._path(step), self._lockstep.rank == 0
        needs: list[tuple[BufferPool, int]] = []

        def plan_and_reserve() -> tuple[int, str]:
            with _as_checkpoint_errors(path):
                capture = Capture(self._entries, path, drop=drop)
                self.is_sharded = capture.is_sharded
                prepared = self._plan_a_rehearsal(capture, path, drop)
                nbytes = prepared.plan.nbytes
                if self.is_sharded or is_first:
                    self.warn_once("state", prepared.plan.warnings)
                    rehearsal.try_the_disk(
                        PathTarget(path, system.native_path(path)),
                        nbytes,
                        renames_file=is_first,
                        renames_folder=is_first and self.is_sharded,
                    )
                    needs.append((prepared.payload.pool, nbytes))
                return nbytes, capture.shape_digest()

        def tell(ranks: list[tuple[int, str]]) -> None:
            sizes, shape_digests = zip(*ranks, strict=True)
            capturing.require_alike(shape_digests)
            nbytes = sum(sizes) if self.is_sharded else sizes[0]
            outlook = forecast(nbytes, self._folder.room_bytes())
            rehearsal.report(outlook, f"{self._folder.path}: {outlook.text}", nbytes)

        def warm() -> None:
            for pool, nbytes in needs:
                pool.warm(nbytes + nbytes // 100)  # the plain values may grow a little

        self._lockstep.all_decide("rehearse a save", plan_and_reserve, tell)
        return warm

    def _plan_a_rehearsal(self, capture: Capture, path: str, drop: bool) -> Prepared:
        if self.is_sharded:
            from suresave.checkpointer.rank_shards import RankShards

            return RankShards(capture.state, self._lockstep.rank, path).prepared
        state = {**capture.state, OWN_KEY: capture.own_part()}
        prepared = planning.prepare(
            state, "drop" if drop else "raise", path, last_record=(LABEL_RECORD, _HEALTH_BYTES)
        )
        if not drop:
            capture.rehearse_resume(path)
        return prepared

    def start(self, request: Request, *, alone: bool = False) -> Job[None]:
        """Returns once the state may change. The job's outcome is the same on every rank."""
        lockstep = Lockstep() if alone else self._lockstep
        barrier = lockstep.barrier(f"save step {request.step}")
        path = self._path(request.step, request.interrupted is not None, self.is_sharded)

        def capture() -> tuple[Capture, Digests]:
            with _as_checkpoint_errors(path):
                captured = Capture(self._entries, path, drop=True)
                return captured, captured.digests() if lockstep.size > 1 else {}

        def personal() -> Personal | None:
            if isinstance(own, CheckpointError) or lockstep.size == 1:
                return None
            theirs = barrier.hear() if lockstep.rank else own[1]
            with _as_checkpoint_errors(path):
                return None if theirs is None else own[0].personal(own[1], theirs)

        own = outcome_of(capture)
        try:
            barrier.bring("arrival", own if isinstance(own, CheckpointError) else None)
            if lockstep.rank == 0:
                barrier.announce(None if isinstance(own, CheckpointError) else own[1])
            barrier.bring("personal", mine := outcome_of(personal))
            if isinstance(mine, CheckpointError) and mine.cause == "rank-hang":
                raise mine
        except CheckpointError as error:
            return self.queue(request, _raising(error))
        if self.is_sharded:
            return self._start_shards(request, barrier, path, own)
        if lockstep.rank:
            return self.queue(request, lambda: barrier.conclude(lambda: None))
        try:
            ranks = self._gather_personal(barrier)
            assert not isinstance(own, CheckpointError)
            with _as_checkpoint_errors(path):
                return self._start_file(request, barrier, path, own[0], ranks)
        except CheckpointError as error:
            fail = _raising(error)
            return self.queue(request, lambda: barrier.conclude(fail))

    def _gather_personal(self, barrier: Barrier) -> list[Personal]:
        barrier.gather("arrival")  # which raises what has failed on any rank
        ranks: list[Personal] = barrier.gather("personal")
        for name in capturing.differing_weights(self._entries, ranks):
            self.warn_once(
                "state",
                [
                    f"The ranks' {name!r} are not the same, so each rank's own is saved, by way of "
                    "rank 0's memory. Under DDP they would be."
                ],
            )
        return ranks

    def queue(self, request: Request, work: Callable[[], None]) -> Job[None]:
        job = Job(self._folder.path, lambda: _reporting(request, work), log_failure=False)
        job.start(here=not request.in_background)
        return job

    def _start_file(
        self, request: Request, barrier: Barrier, path: str, capture: Capture, ranks: list[Personal]
    ) -> Job[None]:
        label = self._label(request, len(ranks))
        with large_values.copying():  # the ranks have agreed on this one attempt
            prepared = planning.prepare(
                {**capture.state, OWN_KEY: capture.own_part(ranks)},
                "drop",
                path,
                already_dropped=capture.dropped,
                last_record=(LABEL_RECORD, len(label.encode()) + _HEALTH_BYTES),
            )
        self.warn_once("state", prepared.plan.warnings)
        scan = Scan(prepared.payload, capture.watched())
        scan.end_with(lambda health: _with_health(label, [health]).encode())

        def commit(snapshot: Snapshot | None) -> None:
            try:
                with _as_checkpoint_errors(path):
                    self._folder.reclaim()
                    self._folder.make_way(path)
                    target, options = targets.resolve_path(path), _options(request.policy)
                    outcome = saving.run_save(prepared, target, options, snapshot=snapshot).outcome
            finally:
                self._folder.adopt_rescue_copies()
            self.warn_once("file-system", outcome.warnings.values())
            final = _with_health(label, [scan.health])
            self._saved(request, path, final, prepared.plan.nbytes, outcome.flaw)

        return self._write(request, prepared, lambda taken: barrier.conclude(lambda: commit(taken)))

    def _start_shards(self, request: Request, barrier: Barrier, path: str, own: Any) -> Job[None]:
        from suresave.checkpointer import rank_shards
        from suresave.distributed import dcp_writer

        rank, policy = self._lockstep.rank, replace(request.policy, rescue_dir=None)
        tag = f"{self._token}-{crc32(barrier.name.encode()):08x}"
        hidden = temporary_files.agreed_path(self._folder.path, "shards", tag)
        transaction, name = RenameTransaction(hidden, path), dcp_writer.file_name(rank)
        shards = dcp_writer.ShardWriter(hidden, policy, shown=path)

        def write(snapshot: Snapshot | None) -> tuple[rank_shards.Written, Health]:
            with _as_checkpoint_errors(path), _naming_a_cleaner(transaction):
                self._folder.require_mounted()
                with suppress(FileExistsError):  # exist_ok raises it if the mount drops just then
                    os.makedirs(hidden)
                shards.write_file(name, mine.prepared, snapshot)
                return mine.written(), scan.health

        def finish(write: Callable[[], tuple[rank_shards.Written, Health]]) -> None:
            try:
                barrier.bring("report", outcome_of(write))
                barrier.conclude(commit)
            except CheckpointError:
                # Rank 0 may have cleared up before.
                temporary_files.discard(os.path.join(hidden, name))
                with suppress(OSError):
                    os.rmdir(hidden)
                raise

        def commit() -> None:
            try:
                written, healths = zip(*barrier.gather("report"), strict=True)
                with _as_checkpoint_errors(path), activity.doing("writing"):
                    self._folder.reclaim()
                    label = _with_health(self._label(request, len(written)), healths)
                    metadata, results = rank_shards.joined(written)
                    own_part = own[0].own_part(self._gather_personal(barrier))
                    sizes = {dcp_writer.file_name(r): each.nbytes for r, each in enumerate(written)}
                    _require_all_shards(transaction, sizes)
                    shards.finish(metadata, results)
                    files = {
                        FRAME_FILE: _saved_bytes(frame.with_(own_part, shards.metadata_crc)),
                        LABEL_FILE: label.encode(),
                    }
                    for file, data in files.items():
                        shards.write_file(file, planning.prepare_bytes(memoryview(data)))
                    self._folder.publish(transaction)
            except CheckpointError:
                # Shards can be read only through their metadata. With that they are a checkpoint.
                if os.path.exists(os.path.join(hidden, shards.metadata_name)):
                    transaction.abort()
                else:
                    transaction.discard(SHARD_FILES)
                raise
            self._saved(request, path, label, sum(sizes.values()), "")

        try:
            if isinstance(own, CheckpointError):
                raise own
            with _as_checkpoint_errors(path):
                mine = rank_shards.RankShards(own[0].state, rank, path)
                frame = capturing.Frame(own[0].state if rank == 0 else {}, mine.items)
                scan = Scan(mine.prepared.payload, own[0].watched())
                return self._write(request, mine.prepared, lambda s: finish(lambda: write(s)))
        except CheckpointError as error:
            fail = _raising(error)
            return self.queue(request, lambda: finish(fail))

    def _write(
        self, request: Request, prepared: Prepared, finish: Callable[[Snapshot | None], None]
    ) -> Job[None]:
        if not request.in_background:
            return self.queue(request, lambda: finish(None))
        return saving.in_background(
            prepared,
            lambda snapshot: _reporting(request, lambda: finish(snapshot)),
            shown=self._folder.path,
            turn=self._folder.path,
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
            keep=retention.as_data(self._folder.rules),
        )

    def _saved(self, request: Request, path: str, label: Label, nbytes: int, flaw: str) -> None:
        events.record_saved(
            os.path.abspath(path),
            nbytes,
            flaw,
            step=label.step,
            seconds=time.perf_counter() - request.began,
            free_bytes=volumes.free_bytes(self._folder.path),
            non_finite=bool(label.non_finite),
            interrupted=bool(label.interrupted),
        )
        previous = self._folder.newest_good()
        self._folder.add(path, label)
        if label.non_finite:
            events.warning(
                "non-finite",
                f"Step {label.step:,}: there are NaN or infinite values in "
                f"{phrasing.listing(label.non_finite)}. {path} is saved all the same, and marked "
                "as non-finite, so that a resume passes over it.\n"
                f"{self._folder.describe_newest_good()}",
                path=path,
                step=label.step,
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

    def warn_once(self, kind: events.Kind, messages: Iterable[str]) -> None:
        for message in messages:
            events.warning(kind, message, once=f"{self._token} {message}")


def _options(policy: Policy) -> saving.Options:
    return saving.Options(policy, "drop", is_counted=False)


def _require_all_shards(transaction: RenameTransaction, sizes: dict[str, int]) -> None:
    for rank, (name, nbytes) in enumerate(sizes.items()):
        shard = os.path.join(transaction.path, name)
        if not os.path.isfile(shard) or os.path.getsize(shard) != nbytes:
            raise StorageError(
                "incomplete-directory",
                f"Cannot save {transaction.target}: rank 0 does not see the shard that rank {rank} "
                "wrote.\nThe folder must be on a file system that all ranks share, and out of a "
                "cleaner's reach.",
            )


@contextmanager
def _naming_a_cleaner(transaction: RenameTransaction) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        if error.cause != "bad-path" or os.path.isdir(transaction.path):
            raise
        raise StorageError(
            "storage-lost",
            f"Cannot save {transaction.target}: its unfinished folder {transaction.path} has "
            f"vanished.\nKeep a cleaner or a sync client away from {temporary_files.PREFIX}* "
            "folders there.",
        ) from error


def _with_health(label: Label, ranks: Sequence[Health]) -> Label:
    names = list(dict.fromkeys(name for health in ranks for name in health.non_finite))
    crcs = [health.weights_crc for health in ranks if health.weights_crc is not None]
    weights_crc = crc32(repr(crcs).encode()) if crcs else None
    return replace(label, non_finite=names[: health.MOST_NAMED], weights_crc=weights_crc)


def _saved_bytes(state: object) -> bytes:
    saving.run_save(state, targets.resolve(buffer := io.BytesIO()), _options(Policy()))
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
        with fault_messages.naming_the_cause(path, path), saving.naming_memory_errors(path):
            yield
    except torch.cuda.OutOfMemoryError as error:
        raise CheckpointError("device-memory", f"Cannot save {path}: {error}") from error


def read_metrics(metrics: Mapping[str, Any]) -> tuple[Metrics, list[str]]:
    """The values, with None for NaN and infinity, and what is wrong with those left out.

    Reading a tensor waits for its device.
    """
    values: Metrics = {}
    problems = []
    for name, value in metrics.items():
        if value is None or isinstance(value, str):
            values[str(name)] = value
            continue
        try:
            number = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            problems.append(f"The metric {name!r} is not a single number: {error}")
        else:
            values[str(name)] = number if math.isfinite(number) else None
    return values, problems
