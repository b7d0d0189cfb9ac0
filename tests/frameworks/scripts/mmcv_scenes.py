"""An mmcv 1.x script."""

import logging
import os
import time

import scenes
import torch
from mmcv.runner import EpochBasedRunner, EvalHook, Hook, IterBasedRunner, epoch_based_runner
from torch.utils.data import DataLoader, Dataset


class _Awake:
    """The runner sleeps for two seconds in each epoch."""

    def __getattr__(self, name):
        return (lambda seconds: None) if name == "sleep" else getattr(time, name)


epoch_based_runner.time = _Awake()


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = scenes.network(width)

    def train_step(self, batch, optimizer):
        return {"loss": self.layer(batch).square().mean()}


class Rising(Dataset):
    score = 0

    def __len__(self):
        return 1

    def evaluate(self, results, logger):
        self.score += 1
        return {"acc": self.score}


class AtEpoch(Hook):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def after_train_epoch(self, runner):
        if runner.epoch + 1 == self.epoch:
            self.action(runner)


def train(folder, *hooks, width=scenes.WIDTH, kind=torch.optim.Adam, resume=False, **options):
    model = Model(width)
    saving = {"interval": 1, **options.pop("saving", {})}
    runner = (IterBasedRunner if "max_iters" in options else EpochBasedRunner)(
        model,
        optimizer=kind(model.parameters(), 0.01),
        work_dir=folder,
        logger=logging.getLogger("train"),
        meta={},
        **(options or {"max_epochs": 4}),
    )
    runner.register_training_hooks(None, {"grad_clip": None}, saving)
    for hook in hooks:
        runner.register_hook(hook, "HIGHEST")
    if resume:
        runner.resume(f"{folder}/latest.pth", map_location="cpu")
    runner.run([DataLoader(scenes.samples(width=width))], [("train", 1)])
    return model


def evaluation():
    return EvalHook(DataLoader(Rising()), save_best="acc", test_fn=lambda *_: [])


def trap(action):
    return lambda runner: runner.meta.update(trap=scenes.Trap(action))


def whole(folder):
    scenes.report_outcome(train(folder))
    scenes.report(size=os.path.getsize(f"{folder}/epoch_4.pth"))


def interrupted(folder):
    train(folder, AtEpoch(3, trap(scenes.hold)), saving={"max_keep_ckpts": 1})


def resumed(folder):
    scenes.report_outcome(train(folder, resume=True))


def rotated(folder):
    train(folder, evaluation(), saving={"max_keep_ckpts": 2})


def by_iteration(folder):
    train(folder, max_iters=3, saving={"by_epoch": False, "max_keep_ckpts": 1})


def failing_best(folder):
    train(folder, AtEpoch(3, trap(lambda: os._exit(0))), evaluation())


def incident_b(folder):
    limit = AtEpoch(1, lambda _: scenes.limit_memory(60_000_000))
    train(folder, limit, width=6300, kind=torch.optim.SGD, max_epochs=1)


if __name__ == "__main__":
    scenes.play(globals())
