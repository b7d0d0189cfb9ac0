"""Has a resumed fit go on right after the last batch that its checkpoint has learned from.

Lightning's own restart, by version, repeats that batch or its validation, skips
`on_train_epoch_start`, leaves out a step of ReduceLROnPlateau, or steps the other schedulers twice.
"""

from typing import Any

import torch

from suresave.frameworks.lightning import outputs


class Position:
    def __init__(self, trainer: Any, entry: dict[str, Any]) -> None:
        """Once Lightning has restored its loops. `entry` is ours in the checkpoint."""
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._metrics = {k: torch.tensor(v) for k, v in entry.get("metrics", {}).items()}
        self.has_ended = bool(entry.get("ended"))
        epoch_loop = self._loop.epoch_loop
        epochs, batches = self._loop.epoch_progress, epoch_loop.batch_progress

        has_begun = epochs.current.started > epochs.current.processed
        is_through = batches.is_last_batch and batches.current.processed == batches.current.ready
        self.is_in_epoch = has_begun and not is_through
        # ModelCheckpoint saves before the epoch's validation is counted, and before these step.
        plateaus = [c for c in trainer.lr_scheduler_configs if c.reduce_on_plateau]
        is_due = epochs.current.processed > epochs.current.completed or (has_begun and is_through)
        self.misses_a_metric = bool(plateaus) and is_due
        if self.misses_a_metric and not has_begun and self._has_metrics_for(plateaus):
            self.restore_metrics()
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self.misses_a_metric = False

        _level(epochs, has_begun and is_through)
        _level(batches)
        batches.is_last_batch = False
        is_automatic = trainer.lightning_module.automatic_optimization
        steps = trainer.global_step if is_automatic else batches.total.processed
        if epoch_loop._batches_that_stepped == steps - 1:  # the loggers' count
            epoch_loop._batches_that_stepped = steps
        if not self.is_in_epoch:
            epoch_loop.restarting = False
            self._loop._resuming_from_checkpoint = False  # or it keeps the first epoch's shuffle
        for saver in outputs.savers(trainer):
            saver._last_global_step_saved = trainer.global_step
        self.has_ended |= has_stopped_early(trainer, trainer.current_epoch - (not self.is_in_epoch))

    def _has_metrics_for(self, plateaus: list[Any]) -> bool:
        return all(config.monitor in self._metrics for config in plateaus)

    def restore_metrics(self) -> None:
        self._trainer.callback_metrics.update(self._metrics)

    def after_epoch_start(self) -> None:
        self._loop._restarting = False
        self.restore_metrics()  # which the sanity check has cleared

    def before_batch(self) -> None:
        self._loop.epoch_loop.restarting = False
        if self._loop.epoch_loop._is_training_done:  # 1.9 marks no last batch under a limit
            raise StopIteration


def metrics_of(trainer: Any) -> dict[str, float]:
    """Not through `callback_metrics`, which may compute them with a collective."""
    metrics = trainer._logger_connector._callback_metrics.items()
    return {str(k): float(v) for k, v in metrics if isinstance(v, torch.Tensor) and v.numel() == 1}


def has_stopped_early(trainer: Any, epoch: int) -> bool:
    """Whether an EarlyStopping has called for the end in that epoch."""
    return any(
        stopper.stopped_epoch == epoch and (epoch > 0 or stopper.wait_count >= stopper.patience > 0)
        for stopper in trainer.early_stopping_callbacks
    )


def _level(progress: Any, more: int = 0) -> None:
    for counts in (progress.total, progress.current):
        counts.processed += more
        counts.ready = counts.started = counts.completed = counts.processed
