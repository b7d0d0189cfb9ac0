import zipfile

import pytest
import torch

from suresave.repair.resume_choice import candidates_among, choose
from tests.repair.samples import repacked, saved, saved_legacy, write
from tests.repair.shards import save_alone

NAN, INF = float("nan"), float("inf")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def problems(path):
    return [each.problems[0] for each in choose(candidates_among([str(path)])).passed_over]


def holding(value, dtype=torch.float32, count=6):
    tensor = torch.ones(count, dtype=dtype)
    tensor[-1] = value
    return tensor


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_infinity_and_the_largest_number_are_told_apart(tmp_path, dtype):
    largest = torch.finfo(dtype).max
    cases = {
        NAN: (1, 1),
        -NAN: (1, 1),
        INF: (1, 0),
        -INF: (1, 0),
        largest: (0, 0),
        -largest: (0, 0),
    }
    for value, expected in cases.items():
        states = ({key: holding(value, dtype)} for key in ("fc.weight", "fc.bias"))
        found = tuple(len(problems(write(tmp_path / "a.pt", saved(state)))) for state in states)
        assert found == expected, value


@pytest.mark.parametrize(
    "encode",
    [saved, saved_legacy, lambda state: repacked(saved(state), compression=zipfile.ZIP_DEFLATED)],
    ids=["zip", "legacy", "deflated"],
)
def test_only_what_is_in_view_counts_up_to_its_last_number(tmp_path, encode):
    storage = holding(NAN, count=300_000)
    state = {"a.weight": storage[1:-1], "b.weight": storage[3:]}
    path = write(tmp_path / "a.pt", encode(state))
    assert problems(path) == ["It has NaN or infinite values in b.weight."]


def test_what_is_infinite_or_nan_by_design_is_healthy(tmp_path):
    observer = torch.ao.quantization.MinMaxObserver().state_dict()
    state = {
        "state_dict": {
            "fc.weight": torch.ones(2, 2),
            "attn.bias": holding(-INF),
            "attn.mask": holding(-INF),
            "criterion.weight": holding(INF),
            "not_yet_set": holding(NAN),
            "packed.weight": holding(NAN, torch.bfloat16),
            "packed.weight.absmax": torch.ones(1),
            **{f"fc.weight_fake_quant.{key}": value.reshape(1) for key, value in observer.items()},
        },
        "callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(INF), "w": holding(NAN)}},
        "optimizer": {"state": {0: {"exp_avg_sq": holding(INF)}}},
        "best_loss": INF,
        "losses": holding(NAN),
    }
    assert problems(write(tmp_path / "a.pt", saved(state))) == []


@pytest.mark.parametrize(
    "state",
    [
        {"model": {"fc.weight": torch.ones(2), "bn.running_var": holding(INF)}},
        {"model": {"fc.weight": torch.ones(2), "cls_token": holding(NAN)}},
        {"model": {"fc.weight": torch.ones(2)}, "optimizer": {"state": {0: {"m": holding(NAN)}}}},
        {"positions": holding(NAN)},
    ],
    ids=["statistics", "parameter", "optimizer", "unusual names"],
)
def test_a_run_that_has_diverged_shows(tmp_path, state):
    assert len(problems(write(tmp_path / "a.pt", saved(state)))) == 1


def test_shards_are_looked_into(tmp_path):
    for name, value in (("good", 1.0), ("bad", NAN)):
        save_alone({"model": {"fc.weight": holding(value), "mask": holding(NAN)}}, tmp_path / name)
    assert problems(tmp_path / "good") == []
    assert problems(tmp_path / "bad") == ["It has NaN or infinite values in model.fc.weight."]
