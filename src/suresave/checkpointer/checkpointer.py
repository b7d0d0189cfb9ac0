"""The Checkpointer: what its calls do, in which order."""

import operator
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal

import torch

from suresave import events, saving
from suresave.checkpointer import resuming, stop_signals
from suresave.checkpointer.directory import Folder
from suresave.checkpointer.entries import LoaderEntry, OptimizerEntry, entries_of
from suresave.checkpointer.own_mirror import OwnMirror
from suresave.checkpointer.saver import Metrics, Request, Saver, read_metrics
from suresave.checkpointer.schedule import Schedule
from suresave.checkpointer.step_boundary import Boundary
from suresave.distributed import coordinator
from suresave.distributed.lockstep import Lockstep
from suresave.errors import CheckpointError, StorageError
from suresave.formats import labels
from suresave.policy.forecast import Forecast, forecast
from suresave.policy.retention import Best, Every, Rule, rules_from
from suresave.policy.skipped_updates import OptimizerSampler
from suresave.saving import PathLike
from suresave.signals import transparent
from suresave.storage import background, targets
from suresave.storage.background import Job
from suresave.tensors import devices

# What ranks agree on after a step. A signal is _STOP plus its number.
_NOTHING, _RETRY, _SAVE, _STOP = range(4)
_PATIENCE_AT_AN_ERROR_SECONDS = 10
_SAVES_BEFORE_A_METRIC_IS_MISSED = 3
_STEPS_TO_AWAIT_OPTIMIZER_STATE = 100


class Checkpointer:
    """Saves a training loop's state as it goes, and resumes it bit for bit.

        with suresave.Checkpointer("runs/a", state, every=500) as checkpoints:
            for step in range(checkpoints.resume() + 1, total + 1):
                loss = train_one_step()
                checkpoints.step(step, metrics={"loss": loss})

    In a distributed job, every rank makes the same calls.

    Args:
        directory: The run's folder. It is created if need be, and takes one live writer.
        state: Names for anything with `state_dict` and `load_state_dict`, or for plain dicts.
        every: The steps, or the time, between saves.
        keep: How many of the last checkpoints to keep, or a list of `Last`, `Best` and `Every`.
        total_steps: How long the run will be, for the forecast of disk space.
        background: Whether training goes on while a checkpoint is written.
        on_failure: "continue" warns of a failed save and soon tries again; "raise" raises it.
        wait_for_space: How many seconds a save that may not fail waits for room.
        rescue_dir: A folder on another disk, which gets a copy if a save fails.
        signals: Whether SIGTERM and SIGUSR1 save and exit, inside the `with` block.
        mirror: A URL or another folder, which gets a copy of the checkpoints in the background.
            If it is ahead, the newest and the best are restored from it first.
    """

    def __init__(
        self,
        directory: PathLike,
        state: Mapping[str, Any],
        *,
        every: int | timedelta,
        keep: int | Rule | Sequence[int | Rule] = 3,
        total_steps: int | None = None,
        background: bool = True,
        on_failure: Literal["continue", "raise"] = "continue",
        wait_for_space: float = 3600,
        rescue_dir: PathLike | None = None,
        signals: bool = True,
        mirror: PathLike | None = None,
    ) -> None:
        if torch.__version__ < "2.6":
            raise RuntimeError(f"Checkpointer needs torch 2.6 or later, not {torch.__version__}.")
        if on_failure not in ("continue", "raise"):
            raise ValueError(f"on_failure must be 'continue' or 'raise', not {on_failure!r}.")
        if total_steps is not None and operator.index(total_steps) < 1:
            raise ValueError(f"total_steps must be 1 or more, not {total_steps}.")
        self._entries = entries_of(state)
        self._rules = rules_from(keep)
        milestones = [rule.steps for rule in self._rules if isinstance(rule, Every)]
        self._schedule = Schedule(every, milestones, time.monotonic())
        self._every_steps = every if isinstance(every, int) else None
        self._total_steps = total_steps
        self._in_background = background
        self._raises = on_failure == "raise"
        # SIGTERM asks for one more save, so it is no reason to give that up.
        policy = saving.make_policy(wait_for_space, rescue_dir)
        self._policy = replace(policy, ends_pause=lambda: False)
        path = os.path.abspath(targets.local_path(directory, "keep checkpoints in"))
        self._folder = Folder(path, self._policy.rescue_dir, self._rules)
        self._mirror = None if mirror is None else OwnMirror(path, mirror)
        self._signals = stop_signals.Signals()
        self._handles_signals = signals
        self._metric_names: set[str] = set()
        self._save_count = 0
        self._job: Job[None] | None = None
        self._job_step = 0
        self._side_job: Job[None] | None = None
        self._rehearsals = 0
        self._awaits_state_until = 0
        self._is_open = False
        self._start_at(0, saved=False)
        self._open()

    @transparent
    def resume(self, *, interrupted: bool = False) -> int:
        """Restore the newest good checkpoint, and return its step: 0 in an empty folder.

        With `interrupted`, one that was saved at an exception or at Ctrl+C counts too.
        """
        self._open()
        self.wait()
        label = resuming.resume(
            self._entries, self._folder, self._lockstep, interrupted=interrupted
        )
        self._must_resume = False
        if label is not None:
            self._start_at(label.step, saved=True)
        return self._step if label is None else label.step

    def step(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Say that `step` is complete, as the last call in it. Saves when that is due."""
        previous, step = self._step, operator.index(step)
        if step < max(previous, 1):
            raise ValueError(
                f"step({step}) cannot follow step {previous}. Steps count what is completed, "
                "from 1 upward: start the loop at resume() + 1."
            )
        if step > previous:
            self._advance(step, metrics)
        else:  # `save` has come first
            self._boundary.mark()
            self._metrics.update(metrics or {})
            if metrics and self._is_saved:
                self._record_metrics(step, metrics)
        if self._lockstep.rank == 0:
            self._updates.after_step(step)
        if self._job is not None and self._job.done():
            self._collect()
        due = self._lockstep.agree(self._proposal())
        if due >= _STOP:
            self._stop(due - _STOP)
        if due == _SAVE or self._schedule.is_due_by_count(previous, step):
            self._save()
        elif due == _RETRY:
            self._save(is_retry=True)
        self._signals.after_step()

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Save now. If `step` is saved already, record its metrics, such as a validation loss."""
        if (step := operator.index(step)) < 0:
            raise ValueError(f"Cannot save step {step}.")
        if stop_signals.is_inside_update(sys._getframe()):  # from a signal handler or a hook
            self._is_wanted = True
            return
        if step > self._step or (
            step == self._step and not self._rehearsals and not self._is_saved
        ):
            self._advance(step, metrics)
        elif step == self._step:
            self._metrics.update(metrics or {})
        # Only once the outcome is in do all ranks know the same.
        if self._job is not None and (self._lockstep.size > 1 or self._job.done()):
            self._collect()
        if step == self._step and not self._is_saved:
            self._save()
        elif metrics:
            self._record_metrics(step, metrics)

    def wait(self) -> None:
        """Block until what was started is on the disk, or has failed as `on_failure` says."""
        self._collect()
        if self._side_job is not None:
            self._side_job.wait()

    def __enter__(self) -> "Checkpointer":
        self._open()
        if self._handles_signals:
            self._signals.install()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        is_normal = error is None or (isinstance(error, SystemExit) and not error.code)
        has_ended_well = is_normal
        try:
            if is_normal:
                self._save_for_certain(error)
                if self._signals.stop_signal:  # it came after the last step
                    self._stop(self._signals.stop_signal)
            elif error is not None and not self._is_stopping:
                self._end_with(error)
        except BaseException:
            has_ended_well = False
            raise
        finally:
            try:
                self._lockstep.leave(linger=is_normal or self._is_stopping)
                if self._mirror is not None:  # a request to stop still waits for it
                    self._mirror.finish(is_normal=has_ended_well)
                    if has_ended_well and self._signals.stop_signal:
                        self._signals.request.exit(self._signals.stop_signal)
            finally:
                self._signals.uninstall()
                self._folder.close()
                self._is_open = False

    def _open(self) -> None:
        if self._is_open:
            return
        background.wait_for_jobs(self._folder.path)
        self._lockstep = Lockstep(coordinator.current())
        if self._lockstep.size > 1:
            from suresave.distributed.guard import ensure_guard

            ensure_guard()

        def open_folder(_: object) -> tuple[str, int]:
            self._folder.open()
            if self._mirror is not None:
                try:
                    self._mirror.start()
                except BaseException:
                    self._folder.close()
                    raise
                self._folder.refresh()
            return os.urandom(4).hex(), len(self._folder.checkpoints)

        token, count = self._lockstep.all_decide("open the Checkpointer", lambda: None, open_folder)
        self._must_resume = count > 0 and not self._step
        self._saver = Saver(self._entries, self._folder, self._lockstep, token)
        self._rehearsals, self._is_stopping, self._is_open = 0, False, True

    def _start_at(self, step: int, *, saved: bool) -> None:
        self._step = step
        self._metrics: dict[str, Any] = {}
        self._is_saved = saved  # or being saved
        self._has_trained = self._is_wanted = False
        self._boundary = Boundary(self._entries)
        self._updates = OptimizerSampler([entry.value for entry in self._entries])
        self._schedule.restart(time.monotonic())

    def _advance(self, step: int, metrics: Mapping[str, Any] | None) -> None:
        self._open()
        if not self._rehearsals or (
            step < self._awaits_state_until and self._has_optimizer_state()
        ):
            self._rehearse(step, metrics or {})
        self._step, self._metrics = step, dict(metrics) if metrics else {}
        self._is_saved, self._has_trained = False, True
        self._boundary.mark()

    def _has_optimizer_state(self) -> bool:
        return all(e.value.state for e in self._entries if isinstance(e, OptimizerEntry))

    @transparent
    def _rehearse(self, step: int, metrics: Mapping[str, Any]) -> None:
        """At the first step, and again if the optimizer had no state then."""
        path = self._folder.path
        if self._must_resume:
            raise StorageError(
                "bad-path",
                f"Cannot save into {path}: it holds checkpoints, and resume() was not called.\n"
                "This run would rotate them away. Start the loop at resume() + 1, or choose "
                "another folder.",
            )
        if problems := read_metrics(metrics)[1]:
            raise TypeError(problems[0])

        def outlook(nbytes: int, room: int | None) -> Forecast:
            return forecast(nbytes, self._rules, self._every_steps, self._total_steps, room)

        is_first = not self._rehearsals
        warm = self._saver.rehearse(step, outlook, drop=not is_first)
        self._rehearsals += 1
        is_early = is_first and not self._has_optimizer_state()
        self._awaits_state_until = step + _STEPS_TO_AWAIT_OPTIMIZER_STATE if is_early else 0
        if self._saver.is_sharded and self._policy.rescue_dir is not None:
            self._say_once(
                "remark", "rescue_dir is not used: one rank's shard is no whole checkpoint."
            )
        if self._in_background:
            self._side_job = Job(path, warm, log_failure=False)
            self._side_job.start()

    def _proposal(self) -> int:
        if self._signals.stop_signal:
            return _STOP + self._signals.stop_signal
        now = time.monotonic()
        if self._is_wanted or self._schedule.is_due_by_time(now):
            return _SAVE
        return _RETRY if self._schedule.is_retry_due(self._step, now) else _NOTHING

    @transparent
    def _save(self, *, is_retry: bool = False, must_succeed: bool = False) -> None:
        self.wait()  # one snapshot at a time
        policy = self._policy
        if not (must_succeed or self._raises):
            policy = replace(policy, wait_seconds=0)
        if is_retry:
            policy = replace(policy, rescue_dir=None)
        step, is_quiet = self._step, is_retry or must_succeed

        def on_failure(error: CheckpointError) -> None:
            if not is_quiet:
                next_up = (
                    "" if self._raises else " Training goes on, and the save is soon tried again."
                )
                newest = self._folder.describe_newest_good(afresh=self._lockstep.rank > 0)
                events.error(
                    "not-saved", f"Step {step:,} was NOT saved.\n{error}\n{newest}{next_up}"
                )

        in_background = self._in_background and not must_succeed
        request = Request(step, self._read(self._metrics), policy, in_background, on_failure)
        self._warn_of_missing_metrics()
        self._job, self._job_step = self._saver.start(request), step
        self._is_saved, self._is_wanted = True, False
        self._schedule.began(time.monotonic())
        if not in_background:
            self._collect(raises=must_succeed)

    def _collect(self, *, raises: bool = False) -> None:
        """Wait for the save in flight, and act on its outcome."""
        if (job := self._job) is None:
            return
        job.wait()
        self._job = None
        try:
            job.result()
        except CheckpointError as error:
            self._is_saved = self._is_saved and self._job_step != self._step
            self._schedule.failed(self._job_step, time.monotonic())
            if self._lockstep.rank == 0:
                events.record("failed", cause=error.cause, step=self._job_step)
            if raises or self._raises:
                raise
        else:
            if self._schedule.succeeded() and self._lockstep.rank == 0:
                events.warning(
                    "recovered", f"Saving works again: step {self._job_step:,} is on the disk."
                )

    def _read(self, metrics: Mapping[str, Any]) -> Metrics:
        values, problems = read_metrics(metrics)
        self._metric_names.update(values)
        for problem in problems:
            self._say_once("metrics", problem)
        return values

    def _record_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = self._read(metrics)

        def record() -> None:
            try:
                self._folder.record_metrics(step, values)
            except (CheckpointError, OSError) as error:
                events.error(
                    "metrics",
                    f"The metrics of step {step:,} were not recorded on the disk.\n{error}",
                )

        if self._lockstep.rank == 0:
            self._side_job = Job(self._folder.path, record)
            self._side_job.start(here=not self._in_background)

    def _warn_of_missing_metrics(self) -> None:
        self._save_count += 1
        if self._save_count == _SAVES_BEFORE_A_METRIC_IS_MISSED:
            saved = (each.label.metrics for each in self._folder.checkpoints if each.label)
            names = self._metric_names.union(*saved)
            for rule in self._rules:
                if isinstance(rule, Best) and rule.metric not in names:
                    self._say_once(
                        "retention",
                        f"Best({rule.metric!r}) keeps nothing yet: no checkpoint has that metric.",
                    )

    def _say_once(self, kind: events.Kind, message: str) -> None:
        if self._lockstep.rank == 0:
            self._saver.warn_once(kind, [message])

    def _save_for_certain(self, ending: BaseException | None = None) -> None:
        """The last step, if the state is still what it was then."""
        self.wait()
        if not self._has_trained or self._is_saved:
            return
        step = self._step
        in_update, moved = self._lockstep.all_decide(
            f"save step {step}",
            lambda: (
                bool(ending and stop_signals.came_from_update(ending)),
                self._boundary.what_moved(),
            ),
            lambda ranks: (any(r[0] for r in ranks), next((r[1] for r in ranks if r[1]), None)),
        )
        if not (in_update or moved):
            with self._boundary.rewound():
                self._save(must_succeed=True)
            return
        self._has_trained = False
        if in_update:
            words = (
                "Nothing is saved at this exit, as it came in the middle of the optimizer's step."
            )
        else:
            metrics, reason = self._read(self._metrics), "an exit in mid-step"
            request = Request(step, metrics, self._policy, False, lambda _: None, reason)
            self._saver.start(request).result()
            name = labels.name_of(step, interrupted=True, sharded=self._saver.is_sharded)
            words = (
                f"{moved!r} has changed since step({step}), so this is not that step's state. "
                f"It is saved as {name}, which resume(interrupted=True) takes. For a regular "
                "checkpoint, make step() the last call before the block ends."
            )
        if self._lockstep.rank == 0:
            events.warning("interrupted", f"{words} {self._folder.describe_newest_good()}")

    def _stop(self, number: int) -> None:
        self._is_stopping = True
        with suppress(CheckpointError):  # reported already, and made good by the next line
            self._collect()
        self._save_for_certain()
        if self._lockstep.rank == 0:
            saved = f"step {self._step:,} is saved, and " if self._is_saved else ""
            saved = saved if self._step else "no step was trained, and "
            words = f"{signal.Signals(number).name}: {saved}the run ends here."
            events.warning("stopped", words, signal=int(number), step=self._step)
        if (mirror := self._mirror) is not None:
            with suppress(CheckpointError):  # torchrun ends rank 0 as soon as another has left
                self._lockstep.all_decide(
                    "finish the upload", lambda: None, lambda _: mirror.finish(is_normal=False)
                )
        self._signals.request.exit(number)

    def _end_with(self, error: BaseException) -> None:
        """Save what is there. Whatever goes wrong with that, `error` is the one to be raised."""
        self._lockstep.give_up(_PATIENCE_AT_AN_ERROR_SECONDS)
        with suppress(Exception):
            self.wait()
        is_own_failure = isinstance(error, CheckpointError) and stop_signals.came_from(
            error, __name__
        )
        # `resume` starts the loader's workers, and wraps its error.
        lost_workers = self._signals.stop_signal and any(
            each and stop_signals.came_from_loader(each) for each in (error, error.__cause__)
        )
        if lost_workers and not self._has_trained:
            self._stop(self._signals.stop_signal)
        if not self._has_trained or is_own_failure:
            return
        has_loader = any(isinstance(entry, LoaderEntry) for entry in self._entries)
        if (
            lost_workers
            and has_loader
            and self._lockstep.size == 1
            and not self._boundary.what_moved()
        ):
            self._stop(self._signals.stop_signal)
        name = type(error).__name__
        if stop_signals.came_from_update(error):
            why_not = "it came in the middle of the optimizer's step"
        elif self._saver.is_sharded and self._lockstep.size > 1:
            why_not = "a sharded checkpoint needs all ranks"
        elif self._is_device_stuck():
            why_not = (
                f"the GPU is still busy after {_PATIENCE_AT_AN_ERROR_SECONDS} seconds, most likely "
                "in a collective that another rank has left"
            )
        else:
            if self._lockstep.is_first("save at an error"):
                self._save_interrupted(name)
            return
        newest = self._folder.describe_newest_good(afresh=True)
        events.warning("interrupted", f"Nothing is saved at this {name}, as {why_not}. {newest}")

    def _is_device_stuck(self) -> bool:
        """NCCL only queues a collective. Reading any tensor would wait behind it."""
        with suppress(RuntimeError):  # a fault of the device, which the save will report
            if self._lockstep.size > 1:
                return not devices.finish_within(_PATIENCE_AT_AN_ERROR_SECONDS)
        return False

    def _save_interrupted(self, reason: str) -> None:
        policy = replace(self._policy, wait_seconds=0)
        try:
            self._folder.refresh()
            request = Request(
                self._step, self._read(self._metrics), policy, False, lambda _: None, reason
            )
            self._saver.start(request, alone=True).result()  # the others may be gone or stuck
        except Exception as failure:
            events.error(
                "interrupted", f"The state at this {reason} could not be saved.\n{failure}"
            )
        else:
            events.warning(
                "interrupted",
                f"The state at this {reason} is saved as {self._folder.checkpoints[-1].path}. "
                "resume(interrupted=True) takes it.",
            )
