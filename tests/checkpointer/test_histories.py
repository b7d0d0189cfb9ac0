"""Random histories of saves, metrics, failures and restarts, against a model of what must exist."""

import errno
import math
import os
import random

import pytest
import torch

import suresave
from suresave.formats import labels
from suresave.storage.pipeline import FileSink
from tests.checkpointer.loops import Tiny

RULES = [1, 2], [1, 2], ["min", "max"]


class History:
    """Knows only what the disk has accepted."""

    def __init__(self, folder, seed, monkeypatch):
        self.folder, self.dice = folder, random.Random(seed)
        last, self.count, self.mode = map(self.dice.choice, RULES)
        self.keep = [suresave.Last(last), suresave.Best("v", self.count, self.mode)]
        self.good, self.scores, self.is_full = [], {}, False
        finish = FileSink.finish

        def finish_unless_full(sink):
            if self.is_full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            finish(sink)

        monkeypatch.setattr(FileSink, "finish", finish_unless_full)

    def live_once(self):
        tiny, self.is_full = Tiny(), False
        options = {"every": 1, "keep": self.keep, "background": self.dice.random() < 0.5}
        with suresave.Checkpointer(self.folder, tiny.state, **options) as checkpoints:
            step = checkpoints.resume()
            assert step == tiny.value == max(self.good, default=0)
            for _ in range(self.dice.randint(1, 12)):
                step = self.act(checkpoints, tiny, step)
                checkpoints.wait()
                self.check()
            tiny.model.weight.data.fill_(-1)  # half of a step
            self.is_full = self.dice.random() < 0.5
            raise self.dice.choice([KeyboardInterrupt(), ValueError()])

    def act(self, checkpoints, tiny, step):
        score = self.dice.choice([None, math.nan, self.dice.random(), self.dice.random()])
        self.is_full = bool(self.good) and self.dice.random() < 0.25
        if self.dice.random() < 0.3 and step in self.good and step not in self.scores:
            checkpoints.save(step, {"v": score})  # a validation that has come late
        else:
            is_finite = not self.good or self.dice.random() < 0.8
            tiny.model.weight.data.fill_(step + 1 if is_finite else math.nan)
            checkpoints.step(step := step + 1, {"v": score})
            self.good += [step] * (is_finite and not self.is_full)
        if step in self.good and not self.is_full and score is not None and score == score:
            self.scores[step] = score
        return step

    def check(self):
        found = {c.step: c for c in labels.list_checkpoints(str(self.folder)) if not c.interrupted}
        # A metric that was refused at first may have been recorded since.
        for step, each in found.items():
            if step in self.good and each.label.metrics.get("v") is not None:
                self.scores.setdefault(step, each.label.metrics["v"])
        ranked = sorted(self.scores, key=self.scores.get, reverse=self.mode == "max")
        for step in (max(self.good), *ranked[: self.count]):
            assert torch.load(found[step].path)["model"]["weight"].eq(step).all()
            assert found[step].label.metrics.get("v") == self.scores.get(step)
        assert len(found) <= 7


@pytest.mark.parametrize("seed", range(12))
def test_the_best_and_the_newest_good_checkpoints_always_exist(tmp_path, monkeypatch, seed):
    history = History(tmp_path, seed, monkeypatch)
    for _ in range(6):
        with pytest.raises((KeyboardInterrupt, ValueError)):
            history.live_once()
        history.check()
