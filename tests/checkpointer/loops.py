"""A real training loop with everything in it that can break an exact resume."""

import os
import random

import numpy as np
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import suresave


class Training:
    def __init__(self, workers=0, rank=0, context=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 1)
        )
        self.network = self.model
        self.average = torch.optim.swa_utils.AveragedModel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        cosine = lambda step: 0.6 + 0.4 * np.cos(step / 9)  # noqa: E731
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, cosine)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12, growth_interval=3)
        torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
        data = torch.utils.data.TensorDataset(torch.randn(28, 8), torch.randn(28, 1))
        self.loader = StatefulDataLoader(
            data, 4, shuffle=True, num_workers=workers, multiprocessing_context=context
        )
        self.progress = {"losses": [], "seen": torch.zeros(())}
        names = ("model", "average", "optimizer", "scheduler", "scaler", "loader", "progress")
        self.state = {name: getattr(self, name) for name in names}

    def batches(self):
        while True:
            yield from self.loader

    def train_on(self, batch):
        inputs, targets = batch
        with torch.autocast("cpu", torch.float16):
            noise = (random.gauss(0, 1) + np.random.randn()) / 10
            loss = (self.network(inputs + noise).float() - targets).square().mean()
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.average.update_parameters(self.model)
        self.progress["losses"].append(loss.item())
        self.progress["seen"] += len(inputs)
        return loss

    def run(self, folder, total, *, before_step_call=lambda step: None, every=3, **options):
        with suresave.Checkpointer(folder, self.state, every=every, **options) as checkpoints:
            steps = range(checkpoints.resume() + 1, total + 1)
            for step, batch in zip(steps, self.batches(), strict=False):
                loss = self.train_on(batch)
                before_step_call(step)
                checkpoints.step(step, metrics={"loss": loss})
        return self.result()

    def run_without_checkpoints(self, total):
        for _, batch in zip(range(total), self.batches(), strict=False):
            self.train_on(batch)
        return self.result()

    def result(self):
        weights = [*self.model.parameters(), *self.average.parameters()]
        return [w.tolist() for w in weights], self.progress["losses"], int(self.progress["seen"])


class Tiny:
    """A model of a chosen size, whose weights all equal the step."""

    def __init__(self, megabytes=0.001):
        self.model = nn.Module()
        self.model.weight = nn.Parameter(torch.zeros(int(megabytes * 250_000)))
        self.state = {"model": self.model}

    @property
    def value(self):
        return self.model.weight[0].item()

    def train(self, checkpoints, steps, metrics=lambda step: None):
        for step in steps:
            self.model.weight.data.fill_(step)
            checkpoints.step(step, metrics(step))

    def run(self, folder, total, metrics=lambda step: None, every=1, **options):
        with suresave.Checkpointer(folder, self.state, every=every, **options) as checkpoints:
            self.train(checkpoints, range(checkpoints.resume() + 1, total + 1), metrics)


def resume(folder, state, *, interrupted=False, **options):
    with suresave.Checkpointer(folder, state, every=1, **options) as checkpoints:
        return checkpoints.resume(interrupted=interrupted)


def steps_in(folder, kind="step"):
    names = (name.partition(".")[0].partition("-") for name in os.listdir(folder))
    return sorted(int(step) for prefix, _, step in names if prefix == kind)
