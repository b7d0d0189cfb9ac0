"""An mmcv 1.x script."""

import logging
import os

import mm_runs
import mmcv_scenes
import torch
from mmcv import runner as library

library.iter_based_runner.time = library.epoch_based_runner.time  # which does not sleep


class Model(mmcv_scenes.Model):
    def __init__(self, width):
        super().__init__(4)
        self.layer = torch.nn.Linear(4, width)

    def forward(self, batch):
        return self.train_step(batch, None)


class Ranks(torch.nn.parallel.DistributedDataParallel):
    def train_step(self, batch, optimizer):
        return self(batch)


class AtStep(library.Hook):
    def __init__(self, action):
        self.action = action

    def after_train_iter(self, runner):
        self.action(runner.iter + 1, runner.model)


def train(folder, at_step, loader, by_epoch=True, accumulation=1, width=4, ema=False, **start):
    model = Model(width)
    steps = mm_runs.EPOCHS * mm_runs.BATCHES
    runner = (library.EpochBasedRunner if by_epoch else library.IterBasedRunner)(
        Ranks(model) if torch.distributed.is_initialized() else model,
        optimizer=torch.optim.Adam(model.parameters(), 0.01),
        work_dir=folder,
        logger=logging.getLogger("train"),
        meta={},
        **({"max_epochs": mm_runs.EPOCHS} if by_epoch else {"max_iters": steps}),
    )
    runner.register_training_hooks(
        {"policy": "exp", "gamma": 0.8, "warmup": "linear", "warmup_iters": 7},
        library.GradientCumulativeOptimizerHook(accumulation),
        {"interval": 1 if by_epoch else 3, "max_keep_ckpts": 2},
    )
    for hook in [library.DistSamplerSeedHook()] * by_epoch + [
        library.EMAHook(0.1, warm_up=1)
    ] * ema:
        runner.register_hook(hook, 49)
    runner.register_hook(AtStep(at_step), 45)
    for how, name in start.items():
        take = runner.resume if how == "resume_from" else runner.load_checkpoint
        take(os.path.join(folder, name), map_location="cpu")
    runner.run([loader], [("train", 1)])
    return model


if __name__ == "__main__":
    from mmcv.parallel import MODULE_WRAPPERS

    MODULE_WRAPPERS.register_module(module=Ranks)
    mm_runs.play(train, mm_runs.common_runs())
