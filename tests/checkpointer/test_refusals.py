"""A resume is exact or says why not, and one that is refused has changed nothing."""

import argparse
import copy

import pytest
import torch
from torch import nn

import suresave
from suresave import CheckpointError
from tests import rigs
from tests.checkpointer.loops import resume
from tests.states import assert_same


def trained(length=4, kind=torch.optim.Adam, groups=lambda parameters: parameters, **more):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.ones(length))
    optimizer = kind(groups(list(model.parameters())), lr=0.1)
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    return {
        "extra": {"seen": torch.rand(1), "log": [1]},
        "model": model,
        "optimizer": optimizer,
        **more,
    }


def save(folder, state, steps=1):
    with suresave.Checkpointer(folder, state, every=1) as checkpoints:
        for step in range(1, steps + 1):
            checkpoints.step(step)


def values(state):
    parts = {name: state[name].state_dict() for name in ("model", "optimizer")}
    return copy.deepcopy([parts, state["extra"], torch.get_rng_state()])


class Picky:
    def __init__(self, version):
        self.version = version

    def state_dict(self):
        return {"version": self.version}

    def load_state_dict(self, state):
        assert state["version"] == self.version, "another version"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"length": 8}, r"mask \(\[4\] there, \[8\] here\)"),
        ({"kind": torch.optim.SGD}, "is Adam there, and SGD here"),
        ({"kind": torch.optim.AdamW}, "is Adam there, and AdamW here"),
        ({"groups": lambda p: [{"params": p[:1]}, {"params": p[1:]}]}, "add_param_group"),
        ({"groups": lambda p: p[::-1]}, "other shapes there"),
        ({"picky": Picky(2)}, "another version"),
    ],
)
def test_a_refused_resume_has_changed_nothing(tmp_path, changes, words):
    save(tmp_path, trained(picky=Picky(1)))
    state = trained(**changes)
    del state["extra"]["log"]
    before = values(state)
    with pytest.raises(CheckpointError, match=f"(?s){words}.*Nothing was restored") as raised:
        resume(tmp_path, state)
    assert raised.value.cause == "key-mismatch"
    assert_same(values(state), before)


def test_the_kind_of_optimizer_is_told_in_a_file_that_does_not_name_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr("suresave.checkpointer.entries.OptimizerEntry.kind", None)
        save(tmp_path, trained())
    with pytest.raises(CheckpointError, match="one without momentum there, and SGD here"):
        resume(tmp_path, trained(kind=torch.optim.SGD))
    assert resume(tmp_path, trained()) == 1


def test_a_module_that_resizes_its_own_buffer_may(tmp_path):
    class Queue(nn.Module):
        def __init__(self, length):
            super().__init__()
            self.register_buffer("items", torch.arange(length))

        def _load_from_state_dict(self, state, prefix, *rest):
            self.items = state[prefix + "items"]

    save(tmp_path, {"queue": Queue(5)})
    resume(tmp_path, {"queue": (queue := Queue(0))})
    assert len(queue.items) == 5


def test_a_key_that_is_new_in_a_dict_is_kept_with_a_notice(tmp_path, caplog):
    save(tmp_path, {"extra": {"a": 1, "inner": {"b": 2}}})
    resume(tmp_path, {"extra": (extra := {"a": 0, "c": 3, "inner": {"d": 4}})})
    assert extra == {"a": 1, "c": 3, "inner": {"b": 2, "d": 4}}
    assert "The checkpoint lacks extra.c and extra.inner.d" in caplog.text


def tagged(tensor):
    tensor.options = argparse.Namespace(lr=0.1)
    return tensor


def with_odd_metadata():
    (module := nn.Linear(1, 1))._version = argparse.Namespace()
    return module


@pytest.mark.parametrize(
    "entry",
    [
        lambda: {"value": tagged(nn.Parameter(torch.ones(1)))},
        lambda: {"value": [tagged(torch.ones(500_000))]},
        lambda: {"value": {(1, 2): torch.ones(500_000), (3, 4): argparse.Namespace()}},
        lambda: {"value": 1 << 3000},
        with_odd_metadata,
    ],
)
def test_what_a_resume_would_refuse_fails_the_first_step(tmp_path, entry):
    with pytest.raises(CheckpointError, match="extra") as raised:
        save(tmp_path, {"extra": entry()})
    assert raised.value.cause == "weights-only"


def test_an_attribute_that_comes_later_is_left_out_and_the_values_resume(tmp_path):
    extra = {"value": torch.ones(2)}
    with suresave.Checkpointer(tmp_path, {"extra": extra}, every=1) as checkpoints:
        checkpoints.step(1)
        tagged(extra["value"].add_(1))
        checkpoints.step(2)
    extra["value"].zero_()
    assert resume(tmp_path, {"extra": extra}) == 2
    assert extra["value"].tolist() == [2, 2]


def test_a_metric_that_the_disk_refuses_pushes_out_nothing_and_is_recorded_later(small_disk):
    disk, state = small_disk(14), {"model": nn.Linear(1000, 1000)}
    keep = [suresave.Last(1), suresave.Best("v")]
    with suresave.Checkpointer(disk, state, every=1, keep=keep, background=False) as checkpoints:
        checkpoints.step(1, {"v": 5.0})
        checkpoints.step(2)
        filler = rigs.fill(disk, leaving_bytes=rigs.MB)
        checkpoints.save(2, {"v": 1.0})
        assert len(list(disk.glob("*.pt"))) == 2
        filler.unlink()
        state["model"].weight = nn.Parameter(torch.ones(1))
        checkpoints.step(3, {"v": 9.0})
    assert sorted(path.stem[-1] for path in disk.glob("*.pt")) == ["2", "3"]
