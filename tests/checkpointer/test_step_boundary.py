"""A block that ends without an error, but not at the end of a step."""

import os
import sys
from contextlib import suppress

import pytest
import torch

import suresave
from tests.checkpointer.loops import Training, resume, steps_in


def train(folder, after_step_4, training=None):
    training = training or Training()
    with suresave.Checkpointer(folder, training.state, every=3, keep=1) as checkpoints:
        batches = training.batches()
        for step in range(1, 5):
            training.train_on(next(batches))
            checkpoints.step(step)
        after_step_4(training, batches)


def validate(training, _):
    """With an average swapped in, and random numbers drawn."""
    weights = {key: value.clone() for key, value in training.model.state_dict().items()}
    training.model.load_state_dict(training.average.module.state_dict())
    training.model.eval()(torch.randn(4, 8))
    training.model.load_state_dict(weights)


def update_by_data(training, _):
    training.model[-1].bias.data = training.model[-1].bias.data + 1


def update_one_expert(training, _):
    with torch.no_grad():
        training.model[1].weight += 1


MID_STEP = {
    "a whole update": lambda training, batches: training.train_on(
        [torch.ones(4, 8), torch.ones(4, 1)]
    ),
    "a batch": lambda training, batches: next(batches),
    "a forward pass": lambda training, _: training.model(torch.ones(4, 8)),
    "a counter": lambda training, _: training.progress["seen"].add_(4),
    "a list": lambda training, _: training.progress["losses"].append(1.0),
    "through .data": update_by_data,
    "one expert": update_one_expert,
}


@pytest.mark.parametrize("begin_the_next", MID_STEP.values(), ids=MID_STEP)
def test_a_begun_step_is_saved_as_interrupted_and_the_resume_is_exact(
    tmp_path, caplog, begin_the_next
):
    train(tmp_path, begin_the_next)
    assert (steps_in(tmp_path), steps_in(tmp_path, "interrupted")) == ([3], [4])
    assert "has changed since step(4)" in caplog.text
    assert Training().run(tmp_path, 7) == Training().run_without_checkpoints(7)


@pytest.mark.parametrize("ending", [validate, lambda *_: sys.exit(0)], ids=["validation", "exit"])
def test_what_leaves_the_state_alone_gets_a_regular_and_exact_checkpoint(tmp_path, ending):
    with suppress(SystemExit):
        train(tmp_path, ending)
    assert (steps_in(tmp_path), steps_in(tmp_path, "interrupted")) == ([4], [])
    assert Training().run(tmp_path, 7) == Training().run_without_checkpoints(7)


def test_an_exit_inside_the_update_saves_nothing(tmp_path, caplog):
    def exit_in_the_update(training, batches):
        training.optimizer.register_step_post_hook(lambda *_: sys.exit(0))
        training.train_on(next(batches))

    with pytest.raises(SystemExit):
        train(tmp_path, exit_in_the_update)
    assert "middle of the optimizer's step" in caplog.text
    assert [name for name in os.listdir(tmp_path) if name.endswith(".pt")] == ["step-00000003.pt"]


def test_an_update_of_plain_tensors_in_a_dict_is_seen(tmp_path):
    extra = {"layers": [{"w": torch.zeros(3)}]}
    with suresave.Checkpointer(tmp_path, {"extra": extra}, every=9) as checkpoints:
        for step in range(1, 5):
            extra["layers"][0]["w"] += 1
            if step < 4:
                checkpoints.step(step)
    assert (steps_in(tmp_path), steps_in(tmp_path, "interrupted")) == ([], [3])


def test_a_fused_update_is_seen_too(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with suresave.Checkpointer(tmp_path, {"m": model, "o": optimizer}, every=9) as checkpoints:
        checkpoints.step(1)
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    assert steps_in(tmp_path) == []
    assert resume(tmp_path, {"m": model}, interrupted=True) == 1


def test_what_is_noted_after_the_last_step_of_an_epoch_is_no_begun_step(tmp_path):
    progress = {"epoch": 0, "batch": 0}
    with suresave.Checkpointer(tmp_path, {"progress": progress}, every=4) as checkpoints:
        for step in range(1, 7):
            progress["batch"] += 1
            checkpoints.step(step)
            if progress["batch"] == 3:
                progress.update(epoch=progress["epoch"] + 1, batch=0, done=step == 6)
    progress.clear()
    assert resume(tmp_path, {"progress": progress}) == 6
    assert progress == {"epoch": 2, "batch": 0, "done": True}
