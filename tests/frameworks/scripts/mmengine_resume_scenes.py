"""An mmengine script, under torch's default of weights_only."""

# ruff: noqa: E402
import os
import sys
import uuid
from importlib import import_module
from types import SimpleNamespace

# mmengine would import each of these, for its optimizers.
sys.modules.update(dict.fromkeys(["bitsandbytes", "colossalai", "deepspeed", "transformers"]))

import mm_runs
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.runner import Runner


class Model(BaseModel):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, width)

    def forward(self, inputs, mode):
        return {"loss": self.layer(inputs).square().mean()}


class AtStep(Hook):
    def __init__(self, action):
        self.action = action

    def after_train_iter(self, runner, **batch):
        self.action(runner.iter + 1, runner.model)


def train(folder, at_step, loader, by_epoch=True, accumulation=1, width=4, ema=False, **start):
    loader.collate_fn = lambda samples: {"inputs": torch.stack(samples)}
    steps = mm_runs.EPOCHS * mm_runs.BATCHES
    length = {"max_epochs": mm_runs.EPOCHS} if by_epoch else {"max_iters": steps}
    saving = {"by_epoch": by_epoch, "interval": 1 if by_epoch else 3, "max_keep_ckpts": 2}
    optimizer = {"type": "Adam", "lr": 0.01}
    has_ranks = torch.distributed.is_initialized()
    return Runner(
        MMDistributedDataParallel(module=Model(width)) if has_ranks else Model(width),
        folder,
        train_dataloader=loader,
        train_cfg={"by_epoch": by_epoch, **length},
        optim_wrapper={"optimizer": optimizer, "accumulative_counts": accumulation},
        param_scheduler=[
            {"type": "ExponentialLR", "gamma": 0.9, "by_epoch": False},
            *[{"type": "ExponentialLR", "gamma": 0.5}] * by_epoch,
        ],
        default_hooks={"checkpoint": {"type": "CheckpointHook", **saving}},
        custom_hooks=[AtStep(at_step), *[{"type": "EMAHook", "momentum": 0.1}] * ema],
        randomness={"seed": 0},
        load_from=next((os.path.join(folder, name) for name in start.values()), None),
        resume="resume_from" in start,
        launcher="pytorch" if has_ranks else "none",
        experiment_name=uuid.uuid4().hex,
        log_level="ERROR",
    ).train()


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def holding(value):
    def write(folder):
        folder.mkdir()
        state = torch.load("epochs/epoch_3.pth", weights_only=False)
        torch.save({**state, "more": value}, folder / "epoch_3.pth")

    return write


if __name__ == "__main__":
    from mmengine.logging import HistoryBuffer
    from mmengine.runner import loops, runner
    from mmengine.utils.dl_utils import collect_env

    import_module("torch._dynamo")  # as the first optimizer of each fork would
    loops.time = SimpleNamespace(sleep=int)  # two seconds at the end of the data
    environment = collect_env()  # it starts several programs, for each runner
    runner.collect_env = lambda: environment
    mm_runs.play(
        train,
        {
            **mm_runs.common_runs(),
            "getattr": {"before": holding(Call(getattr, HistoryBuffer, "__init__"))},
            "foreign": {"before": holding(Call(os.mkdir, "ran"))},
        },
    )
