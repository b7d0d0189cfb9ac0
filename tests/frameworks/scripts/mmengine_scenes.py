"""An mmengine script."""

import os
import uuid

import scenes
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch.utils.data import DataLoader

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # mmengine's own files need it


class Model(BaseModel):
    def __init__(self, width):
        super().__init__()
        self.layer = scenes.network(width)

    def forward(self, inputs, mode):
        loss = self.layer(inputs).square().mean()
        return {"loss": loss} if mode == "loss" else [float(loss)]


class Rising(BaseMetric):
    default_prefix, score = "val", 0

    def process(self, batch, outputs):
        self.results.append(1)

    def compute_metrics(self, results):
        self.score += 1
        return {"score": self.score}


class AtSave(Hook):
    def __init__(self, is_due, action):
        self.is_due, self.action = is_due, action

    def before_save_checkpoint(self, runner, checkpoint):
        if self.is_due(checkpoint):
            self.action(checkpoint)


def at_epoch(epoch, action):
    return AtSave(lambda checkpoint: checkpoint["meta"]["epoch"] == epoch, action)


def train(folder, *hooks, epochs=4, width=scenes.WIDTH, optimizer="Adam", resume=False, **saving):
    loader = DataLoader([{"inputs": sample} for sample in scenes.samples(width=width)])
    validation = {"val_dataloader": loader, "val_cfg": {}, "val_evaluator": [Rising()]}
    runner = Runner(
        Model(width),
        folder,
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        optim_wrapper={"optimizer": {"type": optimizer, "lr": 0.01}},
        default_hooks={"checkpoint": {"type": "CheckpointHook", "interval": 1, **saving}},
        custom_hooks=list(hooks),
        randomness={"seed": 0},
        resume=resume,
        experiment_name=uuid.uuid4().hex,  # runners of one name and second share their state
        log_level="ERROR",
        **(validation if "save_best" in saving else {}),
    )
    return runner.train()


def whole(folder):
    scenes.report_outcome(train(folder))
    scenes.report(size=os.path.getsize(f"{folder}/epoch_4.pth"))


def interrupted(folder):
    trap = at_epoch(3, lambda checkpoint: checkpoint.update(trap=scenes.Trap(scenes.hold)))
    train(folder, trap, max_keep_ckpts=1)


def resumed(folder):
    scenes.report_outcome(train(folder, resume=True, max_keep_ckpts=1))


def rotated(folder):
    train(folder, max_keep_ckpts=2, save_best="val/score", rule="greater")


def failing_best(folder):
    def fail(checkpoint):
        raise OSError("the new best cannot be saved")

    is_third_best = lambda c: c["meta"]["epoch"] == 3 and "optimizer" not in c  # noqa: E731
    train(folder, AtSave(is_third_best, fail), save_best="val/score", rule="greater")


def full_disk(folder):
    """Someone else takes the room, also that of a deleted checkpoint."""

    def grow_and_fill(checkpoint):
        checkpoint["more"] = torch.zeros(100_000)
        scenes.fill_disk(folder)

    train("logs", at_epoch(3, grow_and_fill), max_keep_ckpts=1, out_dir=folder)


def room_for_one(folder):
    train("tight", max_keep_ckpts=1, out_dir=folder)


def incident_b(folder):
    limit = at_epoch(1, lambda _: scenes.limit_memory(60_000_000))
    train(folder, limit, epochs=1, width=6300, optimizer="SGD")


def remote(folder):
    from mmengine.fileio import FileClient, LocalBackend, register_backend
    from mmengine.runner import save_checkpoint

    class Store(LocalBackend):
        def put(self, data, path):
            scenes.report(path=path, head=data[:2].decode())

    for register in (register_backend, FileClient.register_backend):
        register("store", Store, prefixes="store")
    save_checkpoint({"weights": torch.zeros(3)}, "store://a.pth")


if __name__ == "__main__":
    scenes.play(globals())
