"""Saves ZeRO's plain layout where the elastic one cannot hold the optimizer's state.

DeepSpeed tells the two apart when it loads, so the checkpoint resumes under the unchanged config.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from suresave import events
from suresave.protection.protected_run import Run


@contextmanager
def layout_that_resumes(run: Run, zero: Any) -> Iterator[None]:
    """`zero` is the engine's optimizer, whose `state_dict()` is taken inside."""
    is_elastic = getattr(zero, "elastic_checkpoint", False) is True
    if not (is_elastic and (misfit := _misfit(zero.optimizer))):
        yield
        return
    events.warning(
        "state",
        f"DeepSpeed's elastic_checkpoint layout cannot hold the state of "
        f"{type(zero.optimizer).__name__} ({misfit}), so the plain layout is saved.\n"
        "It resumes exactly under this config, with or without suresave, but only on the same "
        "number of ranks. For another number, load the weights alone (load_module_only=True), or "
        "convert it with DeepSpeed's ds_to_universal.py.",
        once="elastic layout",
    )
    zero.elastic_checkpoint = False
    try:
        yield
    finally:
        zero.elastic_checkpoint = True


def _misfit(optimizer: Any) -> str | None:
    """The layout cuts and joins each tensor as it does the weights, and has one step for all."""
    for group in optimizer.param_groups:
        for weights in group["params"]:
            for key, value in optimizer.state.get(weights, {}).items():
                if isinstance(value, torch.Tensor) and value.shape != weights.shape:
                    return f"its {key!r} is a tensor of the shape {list(value.shape)}"
    if "step" not in optimizer.param_groups[0]:
        return "its parameter groups have no 'step', without which DeepSpeed cannot load it"
    return None
