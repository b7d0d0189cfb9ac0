import argparse
import multiprocessing
import os
import random
import shutil
import time
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import suresave
from suresave.formats import labels
from tests import rigs
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, Training, resume, steps_in
from tests.states import assert_same, data_offset, flip_bit

pytestmark = [needs_checkpointer, pytest.mark.filterwarnings("ignore::UserWarning")]


def failure_to_resume(folder, state):
    with pytest.raises(suresave.CheckpointError) as error:
        resume(folder, state)
    return error.value


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=rigs.posix_only)])
def test_stopping_at_any_step_changes_nothing(workers, tmp_path):
    expected = Training(workers).run_without_checkpoints(17)
    assert Training(workers).run(tmp_path / "straight", 17) == expected
    for total in range(1, 18):  # 7 and 14 end an epoch
        result = Training(workers).run(tmp_path / "stopped", total)
    assert result == expected


@rigs.posix_only
@pytest.mark.parametrize("background", [True, False])
@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(background, tmp_path):
    expected, rng = Training(1).run_without_checkpoints(60), random.Random(0)
    reached = multiprocessing.RawValue("i", 0)

    def train():
        os.setsid()
        report = lambda step: setattr(reached, "value", step)  # noqa: E731
        Training(1).run(tmp_path, 60, before_step_call=report, background=background)
        time.sleep(999)

    for kill_after in range(4, 56, 5):
        reached.value = 0
        child = rigs.forked(train)
        rigs.wait_until(lambda: reached.value >= kill_after or 60 in steps_in(tmp_path))  # noqa: B023
        time.sleep(rng.uniform(0, 0.01))  # the random moment
        os.killpg(child.pid, 9)
        child.join()
    assert Training(1).run(tmp_path, 60) == expected
    assert sorted(os.listdir(tmp_path))[1:] == [f"step-{n:08}.pt" for n in (54, 57, 60)]


def test_a_loop_that_saves_by_epoch(tmp_path):
    def run(folder, epochs):
        training = Training()
        with suresave.Checkpointer(folder, training.state, every=1) as checkpoints:
            for epoch in range(checkpoints.resume() + 1, epochs + 1):
                for batch in training.loader:
                    training.train_on(batch)
                checkpoints.step(epoch)
        return training.result()

    run(tmp_path / "stopped", 2)
    assert run(tmp_path / "stopped", 4) == run(tmp_path / "straight", 4)


def test_plain_torch_opens_a_checkpoint_and_finds_the_users_names(tmp_path):
    training = Training()
    training.run(tmp_path, 5)
    loaded = torch.load(tmp_path / "step-00000005.pt", weights_only=True)
    assert list(loaded) == [*training.state, "suresave"]
    assert_same(loaded["model"], training.model.state_dict())
    assert zipfile.ZipFile(tmp_path / "step-00000005.pt").testzip() is None


def test_a_plain_dict_is_restored_in_place_with_its_numpy_values(tmp_path):
    saved = {
        "history": [np.float32(0.1), (np.int16(3), "x")],
        "nested": {
            "counts": Counter(a=2),
            "array": np.arange(6, dtype=">u2").reshape(2, 3)[:, ::-1],
        },
        "tensor": torch.ones(2),
        "zero-dimensional": np.array(2.5),
    }
    with suresave.Checkpointer(tmp_path, {"extra": saved}, every=1) as checkpoints:
        checkpoints.step(1)
    history, tensor = [], torch.zeros(2)
    live = {"history": history, "tensor": tensor}
    assert resume(tmp_path, {"extra": live}) == 1
    assert_same(live, saved)
    assert live["history"] is history
    assert live["tensor"] is tensor


def test_wrappers_are_unwrapped_in_both_directions(tmp_path):
    def model():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def wrapped(inner):
        inner[0] = torch.compile(inner[0], backend="eager")
        return torch.compile(nn.DataParallel(inner), backend="eager")

    first, plain, second = model(), model(), model()
    expected = first.state_dict()
    with suresave.Checkpointer(tmp_path, {"model": wrapped(first)}, every=1) as checkpoints:
        checkpoints.step(1)
    assert_same(torch.load(tmp_path / "step-00000001.pt")["model"], expected)
    layer = second[0]
    resume(tmp_path, {"model": plain}), resume(tmp_path, {"model": wrapped(second)})
    assert_same([plain[0].weight.data, layer.weight.data], [expected["0.weight"]] * 2)


def test_an_fp32_state_of_bf16_weights_and_a_generator_keep_their_bits(tmp_path):
    def state():
        parameter = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        return parameter, {"optimizer": torch.optim.SGD([parameter]), "noise": torch.Generator()}

    parameter, first = state()
    first["optimizer"].state[parameter]["master"] = master = torch.randn(3)
    first["noise"].manual_seed(5)
    with suresave.Checkpointer(tmp_path, first, every=1) as checkpoints:
        checkpoints.step(1)
    parameter, second = state()
    resume(tmp_path, second)
    assert_same(second["optimizer"].state[parameter]["master"], master)
    assert second["noise"].initial_seed() == 5


def _flip(path):
    flip_bit(path, data_offset(path, "data/0"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (_flip, "model.weight"),
        (lambda path: os.truncate(path, 900), "cut short"),
        (lambda path: torch.save(1, path), "No Checkpointer wrote it"),
    ],
    ids=["flipped bit", "cut", "foreign"],
)
def test_damage_is_passed_over_with_the_reason(damage, words, tmp_path, caplog):
    Tiny().run(tmp_path, 3)
    damage(tmp_path / "step-00000003.pt")
    tiny = Tiny()
    assert (resume(tmp_path, tiny.state), tiny.value) == (2, 2)
    assert "Passing over" in caplog.text
    assert words in caplog.text
    tiny.run(tmp_path, 4)
    assert (steps_in(tmp_path)[0], resume(tmp_path, tiny.state)) == (2, 4)
    assert bool(list(tmp_path.glob("*.moved-*"))) == ("Checkpointer" in words)


def test_with_nothing_usable_it_raises_and_restores_nothing(tmp_path):
    Training().run(tmp_path, 3)
    path = tmp_path / "step-00000003.pt"
    last = max(n for n in zipfile.ZipFile(path).namelist() if n.startswith("archive/data/9"))
    flip_bit(path, data_offset(path, last.removeprefix("archive/")))
    training = Training()
    error = failure_to_resume(tmp_path, training.state)
    assert (error.cause, "none is usable" in str(error)) == ("corrupt-file", True)
    assert training.result() == Training().result()


def test_a_later_releases_checkpoint_is_not_passed_over(tmp_path, monkeypatch):
    Tiny().run(tmp_path, 1)
    with monkeypatch.context() as later:
        later.setattr(labels, "VERSION", 2)
        Tiny().run(tmp_path, 2)
    assert "Upgrade suresave" in str(failure_to_resume(tmp_path, Tiny().state))


def test_a_state_that_does_not_fit_names_the_keys_and_changes_nothing(tmp_path):
    old = nn.ModuleDict({"same": nn.Linear(2, 2), "gone": nn.Linear(2, 2), "wide": nn.Linear(2, 2)})
    new = nn.ModuleDict(
        {"same": nn.Linear(2, 2), "added": nn.Linear(2, 2), "wide": nn.Linear(2, 3)}
    )
    state = {"model": old, "optimizer": torch.optim.SGD(old.parameters())}
    with suresave.Checkpointer(tmp_path, state, every=1) as checkpoints:
        checkpoints.step(1)
    before = new["same"].weight.clone()
    state = {"model": new, "optimizer": torch.optim.SGD(new["same"].parameters()), "ema": {}}
    error = failure_to_resume(tmp_path, state)
    assert error.cause == "key-mismatch"
    for words in (
        "added.weight",
        "gone.bias",
        "wide.weight ([2, 2] there, [3, 2] here)",
        "'ema'",
        "[6]",
    ):
        assert words in str(error)
    assert torch.equal(new["same"].weight, before)


def test_a_forgotten_resume_cannot_rotate_a_run_away(tmp_path):
    (tiny := Tiny()).run(tmp_path, 9)
    for call in ("step", "save"):
        with (
            pytest.raises(suresave.CheckpointError, match=r"resume\(\) was not called"),
            suresave.Checkpointer(tmp_path, tiny.state, every=1) as checkpoints,
        ):
            getattr(checkpoints, call)(1)
    with suresave.Checkpointer(tmp_path, tiny.state, every=1) as checkpoints:
        checkpoints.resume()
        with pytest.raises(ValueError, match=r"resume\(\) \+ 1"):
            checkpoints.step(1)
    assert steps_in(tmp_path) == [7, 8, 9]


def test_a_value_that_goes_bad_after_the_rehearsal_is_dropped_and_keeps_its_live_one(
    tmp_path, caplog
):
    extra = {"kept": 1}
    with suresave.Checkpointer(tmp_path, {"extra": extra}, every=2) as checkpoints:
        checkpoints.step(1)
        extra.update(kept=2, closure=lambda: 0, arguments=argparse.Namespace())
        checkpoints.step(2)
    assert "extra.closure" in caplog.text
    assert "extra.arguments" in caplog.text
    live = {"closure": print}
    resume(tmp_path, {"extra": live})
    assert live == {"kept": 2, "closure": print, "arguments": None}


def test_a_folder_that_was_moved_resumes(tmp_path):
    Tiny().run(tmp_path / "here", 2)
    shutil.move(tmp_path / "here", tmp_path / "there")
    Tiny().run(tmp_path / "there", 5)
    assert steps_in(tmp_path / "there") == [3, 4, 5]
