import sys

import pytest
import torch
from torch import nn

from suresave import Best, Checkpointer, CheckpointError, Last
from suresave.formats import labels
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, resume, steps_in

pytestmark = [needs_checkpointer, pytest.mark.filterwarnings("ignore::UserWarning")]
NAN, INF = float("nan"), float("inf")


def alarms(caplog):
    return [record.message for record in caplog.records if record.levelname != "INFO"]


def non_finite_in(folder, state):
    with Checkpointer(folder, state, every=1) as checkpoints:
        checkpoints.step(1)
    return labels.list_checkpoints(str(folder))[0].label.non_finite


def test_non_finite_weights_are_saved_and_marked_and_the_last_finite_one_stays(tmp_path, caplog):
    tiny, keep = Tiny(), [Last(2), Best("loss")]
    with Checkpointer(tmp_path, tiny.state, every=1, keep=keep) as checkpoints:
        tiny.train(checkpoints, [1, 2, 3], lambda step: {"loss": 9 - step})
        tiny.model.weight.data[7] = NAN
        for step in range(4, 9):
            checkpoints.step(step, {"loss": 0})
    assert steps_in(tmp_path) == [3, 7, 8]
    assert "NaN or infinite values in model.weight" in alarms(caplog)[0]
    assert torch.load(tmp_path / "step-00000008.pt")["model"]["weight"][7].isnan()

    assert (resume(tmp_path, tiny.state), tiny.model.weight[7]) == (3, 3)
    Tiny().run(tmp_path, 5, keep=2)  # lower steps, and yet the newer ones
    assert steps_in(tmp_path) == [4, 5]


def test_with_only_non_finite_checkpoints_a_resume_raises(tmp_path):
    (tiny := Tiny()).model.weight.data[0] = INF
    non_finite_in(tmp_path, tiny.state)
    with pytest.raises(CheckpointError) as error:
        resume(tmp_path, tiny.state)
    assert error.value.cause == "non-finite"


@pytest.mark.parametrize("has_numpy", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("bad", [NAN, -NAN, INF, -INF, None])
def test_one_bad_value_is_found_in_any_dtype_and_chunk(
    bad, dtype, has_numpy, tmp_path, monkeypatch
):
    if not has_numpy:
        monkeypatch.setitem(sys.modules, "numpy", None)
    largest = torch.finfo(dtype).max
    values = torch.tensor([largest, -largest], dtype=dtype).repeat(4_500_000 // dtype.itemsize)
    values[-1] = bad or 0
    model = nn.ParameterDict({"first": torch.ones(3), "large": values})
    assert non_finite_in(tmp_path, {"model": model}) == (["model.large"] if bad else [])


def test_masks_sentinels_and_padding_raise_no_alarm(tmp_path, caplog):
    flat = torch.tensor([NAN, 1, 2, NAN])
    model = nn.ParameterDict({"view": flat[1:3], "mask": nn.Parameter(torch.tensor(-INF), False)})
    model.register_buffer("future", torch.tensor([0, -INF]))
    model.register_buffer("unset", torch.tensor(NAN))
    assert non_finite_in(tmp_path, {"model": model, "best": {"loss": torch.tensor(INF)}}) == []
    assert alarms(caplog) == []


def test_statistics_moments_and_weights_outside_a_module_count_too(tmp_path):
    norm = nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam(norm.parameters())
    norm.running_var[0], optimizer.state[norm.bias]["exp_avg"] = INF, torch.tensor([NAN, 0])
    assert non_finite_in(tmp_path / "a", {"norm": norm, "optimizer": optimizer}) == [
        "norm.running_var",
        "optimizer.state[1].exp_avg",
    ]
    assert non_finite_in(tmp_path / "b", {"weights": {"w": torch.tensor([NAN])}}) == ["weights.w"]


def test_unchanged_weights_get_a_warning_also_after_a_restart(tmp_path, caplog):
    (tiny := Tiny(9)).run(tmp_path, 2)
    assert alarms(caplog) == []
    with Checkpointer(tmp_path, tiny.state, every=1) as checkpoints:
        checkpoints.step(checkpoints.resume() + 1)
        tiny.model.weight.data[-1] += 1
        checkpoints.step(4)
    [alarm] = alarms(caplog)
    assert alarm.startswith("Step 3: the weights are the same as at step 2.")


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "fused adam": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.01),
}


def train(folder, optimizer, total, overflows, *, with_scaler=True, init_scale=2.0**16, rate=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=init_scale)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate or (lambda step: 1))
    state = {"model": model, "optimizer": optimizer, **({"scaler": scaler} if with_scaler else {})}
    with Checkpointer(folder, state, every=1000) as checkpoints:
        for step in range(1, total + 1):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            scaler.scale(loss * (INF if overflows(step) else 1)).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
            checkpoints.step(step)


@pytest.mark.parametrize("with_scaler", [True, False])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("start", [0, 130])
def test_skipped_updates_are_called_out_within_100_steps(
    start, optimizer, with_scaler, tmp_path, caplog
):
    train(tmp_path, optimizer, start + 99, lambda step: step > start, with_scaler=with_scaler)
    [alarm] = alarms(caplog)
    assert "updates were skipped" in alarm


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_nearly_all_is_enough(optimizer, tmp_path, caplog):
    train(tmp_path, optimizer, 99, lambda step: step % 20)
    assert "updates were skipped" in alarms(caplog)[0]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_warm_up_and_frozen_layers_raise_no_alarm(optimizer, tmp_path, caplog):
    overflows = lambda step: step <= 30 or step % 40 == 0  # noqa: E731
    train(tmp_path, optimizer, 160, overflows, init_scale=2.0**32, rate=lambda step: step / 100)
    assert alarms(caplog) == []


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_learning_rate_that_stays_at_zero(optimizer, tmp_path, caplog):
    train(tmp_path, optimizer, 120, lambda step: False, rate=lambda step: step < 20)
    [alarm] = alarms(caplog)
    assert "the learning rate has been 0" in alarm
