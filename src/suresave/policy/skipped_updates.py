"""Notices a run that goes through its steps without learning.

`SkipWatch` judges. It is told of each update where a loss scaler can be hooked. A `Checkpointer`
adds no hooks, as those also fire for a skipped fused step and would make torch.compile compile
again, so `OptimizerSampler` works it out. Both read a device only now and then, as that waits.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from suresave import events
from suresave.tensors import private, sampling

STEPS_BETWEEN_LOOKS = 25
# A loss scale's warm-up skips one step for each halving: at most 32, from the highest start in use.
WINDOW_STEPS = 50
_NEARLY_ALL = 0.9
_PROBED_VALUES = 64


class SkipWatch:
    def __init__(self, topic: str = "stall") -> None:
        """Of those with the same `topic`, such as one on each rank, only the first warns."""
        self._topic = topic
        self._steps = 0
        self._unread: list[Sequence[Any]] = []
        self._window: deque[bool] = deque(maxlen=WINDOW_STEPS)
        self._is_stalled = False

    def after_update(
        self, overflows: Sequence[Any], scale: Callable[[], float | None], step: int | None = None
    ) -> None:
        """It was skipped if any of `overflows` is true. Without `step`, the calls are counted."""
        self._steps += 1
        self._unread.append(overflows)
        if len(self._unread) >= STEPS_BETWEEN_LOOKS:
            unread, self._unread = self._unread, []
            self._window.extend(map(any, unread))
            self.after_window(self._steps if step is None else step, sum(self._window), scale)

    def after_window(
        self, step: int, skipped: int, scale: Callable[[], float | None], *, is_quiet: bool = False
    ) -> None:
        was_stalled, self._is_stalled = self._is_stalled, skipped >= _NEARLY_ALL * WINDOW_STEPS
        if self._is_stalled and not (was_stalled or is_quiet):
            note = "" if (now := scale()) is None else f" The loss scale is down to {now:.3g}."
            events.warning(
                "not-learning",
                f"Step {step:,}: {skipped} of the last {WINDOW_STEPS} updates were skipped, so the "
                f"model is not learning.{note} Gradients that overflow in fp16 cause this: try "
                "bf16, or look for a loss that is NaN.",
                once=self._topic and f"{self._topic} {step}",
                step=step,
                skipped=skipped,
                window=WINDOW_STEPS,
            )


class Look(NamedTuple):
    scale: float | None  # the loss scale
    update_counts: list[float | None]  # for each optimizer, where its state counts them
    weights: list[int]  # digests of a few values, for the optimizers that do not


def skipped_between(before: Look, after: Look, backoff: float) -> int:
    """How many of a window's updates were skipped, as far as can be told."""
    by_scale = 0.0
    if before.scale is not None and after.scale is not None:
        if not after.scale > 1e-30:  # it has halved all the way, and cannot recover
            return WINDOW_STEPS
        by_scale = math.log(after.scale / max(before.scale, 1e-30), backoff)
    counted = [
        new - (old or 0)
        for old, new in zip(before.update_counts, after.update_counts, strict=True)
        if new is not None
    ]
    is_frozen = before.weights == after.weights
    by_count = WINDOW_STEPS - max(counted) if counted else WINDOW_STEPS * is_frozen
    if counted and after.weights and not is_frozen:  # another optimizer is at work
        by_count = 0
    return min(WINDOW_STEPS, round(max(by_scale, by_count)))


class OptimizerSampler:
    def __init__(self, state: Sequence[object]) -> None:
        self._optimizers = [each for each in state if isinstance(each, torch.optim.Optimizer)]
        scalers = (each for each in state if isinstance(each, torch.amp.GradScaler))
        self._scaler = next((scaler for scaler in scalers if scaler.is_enabled()), None)
        self._looks: deque[Look] = deque(maxlen=WINDOW_STEPS // STEPS_BETWEEN_LOOKS + 1)
        self._calls = 0
        self._calls_without_rate = 0
        self._watch = SkipWatch(topic="")

    def after_step(self, step: int) -> None:
        if not self._optimizers and self._scaler is None:
            return
        is_look = self._calls % STEPS_BETWEEN_LOOKS == 0
        self._calls += 1
        self._calls_without_rate = 0 if self._has_rate(is_look) else self._calls_without_rate + 1
        if self._calls_without_rate == WINDOW_STEPS:
            events.warning(
                "not-learning",
                f"Step {step:,}: the learning rate has been 0 for {WINDOW_STEPS} steps, so the "
                "model is not learning. Check the scheduler's number of steps.",
                step=step,
                window=WINDOW_STEPS,
            )
        if is_look:
            self._look(step)

    def _has_rate(self, may_wait: bool) -> bool:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                rate = group.get("lr")
                if isinstance(rate, torch.Tensor) and not (may_wait or rate.is_cpu):
                    if not self._calls_without_rate:  # as it was at the last look
                        return True
                elif rate is None or rate != 0:
                    return True
        return not self._optimizers

    def _look(self, step: int) -> None:
        counts = [_update_count(optimizer) for optimizer in self._optimizers]
        uncounted = [e for e, count in zip(self._optimizers, counts, strict=True) if count is None]
        scale = None if self._scaler is None else private.scaler_scale(self._scaler)
        self._looks.append(
            Look(scale, counts, [p for optimizer in uncounted for p in _probes(optimizer)])
        )
        if len(self._looks) != self._looks.maxlen:
            return
        before, after = self._looks[0], self._looks[-1]
        if not (after.weights or any(count is not None for count in counts)):
            after = after._replace(weights=[0])  # with nothing to compare, nothing is frozen
        backoff = 0.5 if self._scaler is None else self._scaler.get_backoff_factor()
        is_said = self._calls_without_rate >= WINDOW_STEPS  # with its cause
        skipped = skipped_between(before, after, backoff)
        self._watch.after_window(step, skipped, lambda: scale, is_quiet=is_said)


def _spread(items: Sequence[Any]) -> list[Any]:
    return [items[index] for index in {0, len(items) // 2, len(items) - 1}] if items else []


def _update_count(optimizer: torch.optim.Optimizer) -> float | None:
    states = _spread(list(optimizer.state.values()))
    counts = [state["step"] for state in states if isinstance(state, dict) and "step" in state]
    return max((float(private.local_tensor(count)) for count in counts), default=None)


def _probes(optimizer: torch.optim.Optimizer) -> list[int]:
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    readable = (each for each in map(sampling.plain, _spread(trained)) if each is not None)
    return [hash(tuple(sampling.spread(each, _PROBED_VALUES).tolist())) for each in readable]
