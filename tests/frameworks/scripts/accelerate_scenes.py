"""A training loop on Accelerate."""

import os

import moments
import scenes
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration


class Progress:
    step, at_save = 0, None

    def state_dict(self):
        if self.at_save:
            self.at_save(self.step)
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Loop:
    """With `limit`, Accelerate names the checkpoints."""

    def __init__(self, folder, limit=None):
        self.folder = None if limit else folder
        project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=limit)
        self.accelerator = Accelerator(cpu=True, project_config=project if limit else None)
        network, self.progress = scenes.network(), Progress()
        self.network = network
        self.model, self.optimizer = self.accelerator.prepare(
            network, torch.optim.Adam(network.parameters(), 0.01)
        )
        self.accelerator.register_for_checkpointing(self.progress)

    def at_save(self, step, action):
        """Acts when all but the last file of that step is written."""
        self.progress.at_save = lambda now: now == step and action()
        return self

    def resume(self):
        self.accelerator.load_state(self.folder)
        self.accelerator.project_configuration.iteration = self.progress.step
        scenes.report(resumed_at=self.progress.step)
        return self

    def step(self):
        self.optimizer.zero_grad()
        self.accelerator.backward(self.model(scenes.samples()[0]).square().mean())
        self.optimizer.step()
        self.progress.step += 1

    def train(self, steps=4):
        while self.progress.step < steps:
            self.step()
            location = self.accelerator.save_state(self.folder)
        scenes.report_outcome(self.network)
        scenes.report(location=repr(location))
        return location


def whole(folder):
    location = Loop(folder, limit=2).train()
    scenes.report(
        size=sum(entry.stat().st_size for entry in os.scandir(location)),
        files=sorted(os.listdir(location)),
    )


def named_by_the_script(folder):
    loop = Loop(folder)
    for step in range(4):
        loop.step()
        loop.accelerator.save_state(f"{folder}/step_{step}")


def interrupted(folder):
    Loop(folder, limit=1).at_save(3, scenes.hold).train()


def resumed(folder):
    Loop(folder, limit=1).resume().train()


def interrupted_in_one_folder(folder):
    Loop(folder).at_save(3, scenes.hold).train()


def resumed_in_one_folder(folder):
    Loop(folder).resume().train()


def among_other_files(folder):
    os.makedirs(f"{folder}/logs", exist_ok=True)
    with open(f"{folder}/logs/train.log", "w") as log:
        Loop(folder).train(2)
        log.write("still open")
    Loop(folder).resume().train()


def failing_once(folder):
    def fail():
        loop.progress.at_save = None
        raise OSError("the disk is away")

    loop = Loop(folder, limit=3).at_save(3, fail)
    try:
        loop.train()
    except OSError:
        scenes.report(left=sorted(os.listdir(f"{folder}/checkpoints")))
        loop.accelerator.save_state()
    loop.train()


def half_written(folder):
    Loop(folder, limit=3).train(3)
    os.truncate(f"{folder}/checkpoints/checkpoint_2/custom_checkpoint_0.pkl", 100)
    Loop(folder, limit=3).resume().train()


def full_disk(folder):
    loop = Loop(folder, limit=1)
    loop.train(2)
    scenes.fill_disk(folder)
    loop.progress.state_dict = lambda: {"step": torch.zeros(100_000)}
    loop.train()


def at_any_moment(folder):
    loop = Loop(folder, limit=1)
    loop.train(1)
    moments.report_outcomes(folder, f"{folder}/checkpoints", loop.accelerator.save_state)


def room_for_one(folder):
    Loop(folder, limit=1).train()


def room_for_one_in_one_folder(folder):
    Loop(folder).train()


def restarted_numbers(folder):
    Loop(folder, limit=2).train()
    Loop(folder, limit=2).train(1)


def on_rank_0_alone(folder):
    loop = Loop(folder)
    for _ in range(2):
        loop.step()
        if loop.accelerator.is_main_process:
            loop.accelerator.save_state(f"{folder}/{loop.progress.step}")
    loop.accelerator.wait_for_everyone()


def a_folder_for_each_rank(folder):
    loop = Loop(folder)
    loop.step()
    loop.accelerator.save_state(f"{folder}/{loop.accelerator.process_index}")
    loop.accelerator.wait_for_everyone()


if __name__ == "__main__":
    scenes.play(globals())
