"""One call of `Trainer.fit`: it resumes, saves by the clock, and saves when told to stop."""

import itertools
import os
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from suresave import events
from suresave.errors import CheckpointError
from suresave.formats.checkpoint import Checkpoint
from suresave.frameworks.lightning import outputs, position
from suresave.frameworks.lightning.outputs import Output
from suresave.frameworks.lightning.position import Position
from suresave.protection import auto_resume, background_saves, stopping
from suresave.protection.protected_run import Run
from suresave.repair import resume_choice
from suresave.storage import targets

# Of Lightning's own callbacks and base classes, none of whose hooks touches the weights.
_HARMLESS = ("callbacks.callback", "core.hooks", ".progress", "timer", "monitor", "checkpoint")
# A fixed number, as ranks must ask equally often, and may differ in their number of batches.
_ASKS_A_VALIDATION = 50


class Fit:
    """Each method is called on every rank."""

    def __init__(self, run: Run, trainer: Any, asked_for: object, has_new_version: bool) -> None:
        self.run, self.trainer = run, trainer
        self.output: Output | None = None  # None if it saves no checkpoints
        self.loop: stopping.Loop | None = None
        self.block = ExitStack()
        self.chosen: str | None = None  # by --resume
        self._asked_for = asked_for  # the script's `ckpt_path`
        self._has_new_version = has_new_version
        self._entry: dict[str, Any] | None = None  # ours in the checkpoint that it resumes from
        self._position: Position | None = None  # until the first batch
        self._own: list[str] = []  # which the next of ours makes superfluous; on rank 0
        self._newest: str | None = None  # of ours, from this fit
        self._due: str | None = None
        self._is_between_steps = self._has_trained = self._has_ended = False
        self._is_requested = False  # the save in flight, by a stop, the clock or the fit's end
        self._validated: int | None = None  # batches, while a stop may save among them

    def checkpoint_to_load(self, lightnings: Any) -> Any:
        """`lightnings` is the one that Lightning would load, or None."""
        trainer = self.trainer
        if trainer.fast_dev_run or _is_tuning(trainer):
            return lightnings
        if not outputs.active_savers(trainer):
            if self.run.settings.resume and not lightnings:
                words = "--resume has no effect on a Trainer in which no ModelCheckpoint saves."
                events.warning("remark", words, once="no saver")
            return lightnings
        self.output = Output(trainer, has_new_version=self._has_new_version)
        is_slurms = not self._asked_for and _is_slurms(lightnings)
        if self.run.settings.resume and (is_slurms or not lightnings):
            self.chosen = self._choose(self.output, [lightnings] if is_slurms else [])
        path = self.chosen or lightnings
        if path and trainer.is_global_zero:
            # The same command must find the file that it names.
            named = targets.real_path(str(self._asked_for))
            self._own = [each for each in self.output.own_files() if each != named]
        return path

    def _choose(self, output: Output, slurms: list[str]) -> str | None:
        if outputs.local_path(output.folder) is None:
            words = f"--resume looks only in local folders, and not in {output.folder}."
            if output.saver.file_exists(output.folder, self.trainer):
                advice = "Pass ckpt_path to fit(), or leave the flag out to start anew."
                raise CheckpointError("bad-path", f"{words} {advice}")
            events.warning("remark", words, once="remote resume")
            return None
        is_first, share = self.trainer.is_global_zero, self.trainer.strategy.broadcast
        found = share(output.find() if is_first else None)
        if found.of_later_fit:
            raise CheckpointError(
                "not-a-checkpoint",
                f"Cannot resume: {found.of_later_fit} is from a later fit() of this script, and "
                "this one has no checkpoint left. Pass ckpt_path to it, or use another folder.",
            )
        if found.of_other_run:
            words = f"{found.of_other_run} is another run's: ModelCheckpoint's filename differs."
            events.info("remark", words, once="another filename", path=found.of_other_run)
        chosen = auto_resume.choose(
            self.run,
            os.path.dirname(found.paths[0]) if found.paths else output.folder,
            candidates=lambda: _in_order([*found.paths, *filter(output.is_of_this_fit, slurms)]),
            shapes=self._shapes,
            lacks=resume_choice.lacks_for_lightning,
        )
        if chosen:
            # Only rank 0's logger knows the version, and ranks must agree on their best.
            output.move_to(share(output.folders_in(found.version)))
        return chosen

    def _shapes(self) -> dict[str, tuple[int, ...]] | None:
        """None if this rank holds only pieces, or the script may adapt a checkpoint."""
        model = self.trainer.lightning_module
        is_whole = type(self.trainer.strategy).__name__.startswith(("SingleDevice", "DDPS"))
        is_strict = getattr(model, "strict_loading", None) is not False
        if is_whole and is_strict and not self._has_hook("on_load_checkpoint"):
            with suppress(RuntimeError):  # a lazy module has no shapes yet
                weights = model.named_parameters(remove_duplicate=False)
                return {name: tuple(weight.shape) for name, weight in weights}
        return None

    def _has_hook(self, *names: str) -> bool:
        parts = self.trainer.lightning_module, *self.trainer.callbacks
        hooks = (getattr(part, name) for part in parts for name in names if hasattr(part, name))
        return not all(
            home.startswith(("lightning.", "pytorch_lightning."))
            and any(word in home for word in _HARMLESS)
            for home in (str(getattr(hook, "__module__", "")) for hook in hooks)
        )

    def loaded(self, path: Any, checkpoint: dict[str, Any]) -> None:
        if not path or self.output is None:
            return
        entry = checkpoint.get(outputs.KEY, {})
        # SLURM's checkpoint is from any moment, and stays Lightning's affair.
        if (self.chosen and not _is_slurms(path)) or entry.get("requested"):
            self._entry = entry
        step = checkpoint.get("global_step", 0)
        newer = [each for each in self._own if (outputs.step_of_own(each) or 0) > step]
        if newer and not self.chosen:
            words = f"fit() goes on from {path}, though {newer[-1]} is from a later step."
            events.warning("remark", words, path=newer[-1])

    def begin(self) -> None:
        """Lightning has restored its state, and set its signal handlers."""
        trainer = self.trainer
        if self._entry is not None:
            self._position = Position(trainer, self._entry)
            trainer.should_stop |= self._position.has_ended and bool(self.chosen)
            self._say_what_differs(self._position)
        if not (trainer.fast_dev_run or _is_tuning(trainer)):
            training = stopping.training(self.run, can_save=self.output is not None)
            self.loop = self.block.enter_context(training)

    def _say_what_differs(self, at: Position) -> None:
        trainer = self.trainer
        limits = (
            (trainer.global_step, trainer.max_steps),
            (trainer.current_epoch, trainer.max_epochs),
        )
        if trainer.should_stop or any(
            limit not in (None, -1) and n >= limit for n, limit in limits
        ):
            words = f"This fit() ended at step {trainer.global_step}, and is not trained again."
        else:
            words = "Lightning restores no random state, so shuffling and dropout may differ."
            if at.is_in_epoch:
                words += (
                    " The rest of this epoch is taken from the start of a loader that has no "
                    "state_dict(), and the epoch's averages cover only that rest."
                )
            if at.misses_a_metric:
                words += " ReduceLROnPlateau misses the last epoch's metric."
        if trainer.is_global_zero:
            events.info("remark", words)

    def entry(self) -> dict[str, Any] | None:
        """For a checkpoint that is being put together. None if it needs none."""
        output = self.output
        if output is None or not (self._is_requested or self.run.settings.resume or output.number):
            return None
        known = {"fit": output.number, "filename": output.filename, "ended": self._has_ended}
        metrics = position.metrics_of(self.trainer)
        return known | {"metrics": metrics, "requested": self._is_requested}

    def restart_clock(self) -> None:
        if self.loop is not None:
            self.loop.saved()
        if self._due == "save":
            self._due = None

    # Our saves come before an epoch or a batch, and so after all that belongs to the last one.

    def before_epoch(self) -> None:
        self._ask()
        self._act()

    def after_epoch_start(self) -> None:
        self._is_between_steps = False
        if self._position is not None:
            self._position.after_epoch_start()

    def before_batch(self) -> None:
        if (at := self._position) is not None:
            self._position = None
            at.before_batch()
        if self._is_between_steps:
            self._ask()
            self._act()

    def after_batch(self, *, has_stepped: bool) -> None:
        self._is_between_steps, self._has_trained = has_stepped, True
        self.keep_epoch_open()

    def keep_epoch_open(self) -> None:
        """A script's handler that sets `should_stop` would have the rest count as done."""
        trainer = self.trainer
        if trainer.should_stop and self.loop is not None and self.loop.is_told_to_stop:
            trainer.should_stop = position.has_stopped_early(trainer, trainer.current_epoch)

    def before_validation(self) -> None:
        """It may outlast the notice, so a stop saves at once. The validation is finished all the
        same, as the hooks at the epoch's end need what its batches have left in memory.
        """
        self._validated = None
        if self._is_between_steps and self.trainer.validating:
            if self._ask() == "stop":
                self._save()
            else:
                self._validated = 0

    def after_validation_batch(self) -> None:
        if self._validated is None:
            return
        counts = self.trainer.num_val_batches
        total = sum(counts) if isinstance(counts, list) else counts
        asked = _ASKS_A_VALIDATION * self._validated // total
        self._validated += 1
        asks = int(_ASKS_A_VALIDATION * self._validated // total - asked)
        if any(self._ask() == "stop" for _ in range(asks)):
            self._validated = None
            if self.trainer.strategy.reduce_boolean_decision(self._validates_what_it_trains()):
                self._save()

    def _validates_what_it_trains(self) -> bool:
        """And not an average of the weights, or an adapter that is merged into them."""
        modules = self.trainer.lightning_module.modules()
        moments = "model_eval", "start", "epoch_start", "batch_start"
        is_plain = all(type(module).train is torch.nn.Module.train for module in modules)
        return is_plain and not self._has_hook(*(f"on_validation_{each}" for each in moments))

    def finish(self) -> None:
        """The last checkpoint may be older than the end, or than `on_train_end`'s weights."""
        trainer = self.trainer
        if self._position is not None:
            self._position.restore_metrics()
        is_stop = self._ask() == "stop"
        is_told = self.loop is not None and self.loop.is_told_to_stop
        # With more epochs, steps or time, the same command trains on.
        timers = [each.time_remaining() for each in trainer.callbacks if _is_timer(each)]
        is_late = any(left is not None and left <= 0 for left in timers)
        self._has_ended = bool(trainer.should_stop) and not (is_told or is_late)
        if not is_stop:
            self._due = "save" if self.run.settings.resume or self._newest else None
        self._act()
        background_saves.finish()
        self.loop = None

    def _ask(self) -> str | None:
        if self.loop is not None and self.output is not None and self._due != "stop":
            self._due = self.loop.after_step() or self._due
        return self._due

    def _act(self) -> None:
        if self._due and self._has_trained and self.output is not None:
            self._save()
        if self._due == "stop" and self.loop is not None:
            self._is_requested = True
            for saver in outputs.savers(self.trainer):
                _spare_the_best(saver, self.trainer)
            self.loop.stop(self.trainer.global_step, self._newest)

    def _save(self) -> None:
        trainer, output = self.trainer, self.output
        assert output is not None
        path = trainer.strategy.broadcast(self._free_name(output))
        self._is_requested, new = True, _identity(path)
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._is_requested = False
        _wait_for_plugin(trainer.strategy.checkpoint_io)
        self._newest = path
        self.restart_clock()
        if trainer.is_global_zero:
            rotate = partial(self._remove_older, new, trainer.global_step)
            background_saves.put_off(rotate, new, *self._own)

    def _free_name(self, output: Output) -> str:
        stem = os.path.join(output.folder, outputs.OWN_NAME.format(self.trainer.global_step))
        suffixes = (f"-v{number}" if number else "" for number in itertools.count())
        names = (f"{stem}{suffix}{output.saver.FILE_EXTENSION}" for suffix in suffixes)
        return next(
            n for n in names if _identity(n) in self._own or not os.path.lexists(_identity(n))
        )

    def _remove_older(self, new: str, step: int) -> None:
        others = [path for path in self._own if path != new]
        older = [path for path in others if (outputs.step_of_own(path) or 0) <= step]
        if older and not self._is_finite(new):
            older = [path for path in older if not self._is_finite(path)]
        self._own = [*(path for path in others if path not in older), new]
        for path in older:
            try:
                self.trainer.strategy.remove_checkpoint(path)
            except OSError as error:
                events.warning("retention", f"Could not delete {path}: {error}.", path=path)

    def _is_finite(self, path: str) -> bool:
        """It is read only if its save has not shown that it is."""
        if outputs.local_path(path) is None:
            return True
        saves = self.run.log.of_kind("saved")[-1:]
        files = [file for save in saves for file in save.get("files", ()) if file["path"] == path]
        if files and not files[0]["traits"]["non_finite"]:
            return True
        return resume_choice.choose(resume_choice.candidates_among([path])).taken is not None


def _spare_the_best(saver: Any, trainer: Any) -> None:
    """At our exit, `save_on_exception` would write over a best checkpoint with a fixed name.

    It still updates `last`, from which such a script may resume by itself.
    """
    if getattr(saver, "save_on_exception", False) and saver.save_last != "link":
        if saver._last_global_step_saved != trainer.global_step:
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
        saver._last_global_step_saved = trainer.global_step


def _identity(path: str) -> str:
    local = outputs.local_path(path)
    return path if local is None else targets.real_path(local)


def _is_slurms(path: object) -> bool:
    return os.path.basename(str(path)).startswith("hpc_ckpt_")


def _is_tuning(trainer: Any) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def _is_timer(callback: object) -> bool:
    return any(kind.__name__ == "Timer" for kind in type(callback).__mro__)


def _in_order(paths: list[str]) -> list[Checkpoint]:
    """Of one step's files only the last knows what each ModelCheckpoint has made of that step."""

    def lateness(each: Checkpoint) -> tuple[bool, int, float]:
        top = resume_choice.lightning_contents(each.path)
        epoch = top.get("epoch")
        time = os.path.getmtime(each.path)
        return "lr_schedulers" in top, epoch if isinstance(epoch, int) else 0, time

    by_step = itertools.groupby(resume_choice.candidates_among(paths), lambda each: each.step)
    steps = (list(files) for _, files in by_step)
    return [
        each for files in steps for each in (sorted(files, key=lateness) if files[1:] else files)
    ]


def _wait_for_plugin(plugin: Any) -> None:
    """AsyncCheckpointIO has one thread, and keeps its error for later."""
    if (executor := getattr(plugin, "_executor", None)) is not None:
        executor.submit(int).result()
        if error := getattr(plugin, "_error", None):
            raise error
