import argparse
import io
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torch._weights_only_unpickler import _get_allowed_globals

import suresave
from suresave.formats.pickle_reader import Pickle
from suresave.repair.inspection import weights_only_obstacles
from suresave.repair.tensor_roles import role_of
from tests.repair.samples import (
    leaves,
    record_ranges,
    run,
    run_json,
    saved,
    saved_legacy,
    tensor_keys,
    training_state,
    write,
)


def shown(tmp_path, data):
    """The output's lines, with their alignment taken out."""
    output = run("inspect", write(tmp_path / "a.pt", data)).stdout
    return [re.sub(r"(?<=\S) +", " ", line) for line in output.splitlines()]


@pytest.mark.parametrize(("save", "format"), [(saved, "zip"), (saved_legacy, "legacy")])
def test_json_lists_every_tensor_as_torch_sees_it(tmp_path, save, format):
    state = training_state()
    data = save(state)
    tensors = {key: leaves(state)[key] for key in tensor_keys(state)}
    assert run_json("inspect", write(tmp_path / "a.pt", data)) == (
        0,
        {
            "format": format,
            "nbytes": len(data),
            "tensors": [
                {"key": key, "dtype": "float32", "shape": list(t.shape), "nbytes": 4 * t.numel()}
                for key, t in tensors.items()
            ],
            "dropped": [],
            "weights_only_refuses": [],
            "problems": [],
        },
    )


def test_safetensors_are_listed_by_torch_s_dtypes(tmp_path):
    data = safetensors.torch.save({"a.b": torch.ones(2, 3).bfloat16()})
    _, found = run_json("inspect", write(tmp_path / "a", data))
    assert found["tensors"] == [{"key": "a.b", "dtype": "bfloat16", "shape": [2, 3], "nbytes": 12}]


def test_the_tree_folds_like_layers_and_shows_the_values_beside_them(tmp_path):
    layers = torch.nn.Sequential(*(torch.nn.Linear(10, 10) for _ in range(30)))
    model = torch.nn.ModuleDict({"layers": layers, "head": torch.nn.Linear(10, 1, bias=False)})
    assert shown(tmp_path, saved({"epoch": 3, "model": model.state_dict()}))[2:9] == [
        "epoch 3",
        "model 61 tensors 13.2 kB",
        "  layers 60 tensors 13.2 kB",
        "    0..29 2 tensors 440 bytes each of 30",
        "      weight float32 [10, 10] 400 bytes",
        "      bias float32 [10] 40 bytes",
        "  head.weight float32 [1, 10] 40 bytes",
    ]


def test_a_tree_of_many_keys_stays_short(tmp_path):
    state = {f"a{i}": {f"b{j}": torch.ones(1) for j in range(20)} for i in range(50)}
    assert len(shown(tmp_path, saved(state))) < 100


def test_the_bars_tell_weights_from_optimizer_and_ema_and_count_shared_data_once(tmp_path):
    weights = torch.ones(250_000)
    moments = {"exp_avg": weights.clone(), "exp_avg_sq": weights.clone()}
    state = {
        "net": {"a": weights, "tied": weights},
        "ema": {"a": weights.clone()},
        "opt": [moments],
    }
    bars = [
        line.rstrip("█#") for line in shown(tmp_path, saved(state)) if line.endswith(("█", "#"))
    ]
    assert bars == ["optimizer state 2.0 MB 50% ", "weights 1.0 MB 25% ", "EMA weights 1.0 MB 25% "]


@pytest.mark.parametrize(
    ("steps", "role"),
    [
        ((".state_dict", ".encoder.weight"), "weights"),
        ((".model", ".quantizer.ema_count"), "weights"),
        ((".opt_model", ".fc.weight"), "weights"),
        ((".state_dict", ".model_ema.fcweight"), "EMA weights"),
        ((".params_ema", ".conv.weight"), "EMA weights"),
        ((".optimizerG", ".state", "[0]", ".step"), "optimizer state"),
        ((".state", "[0]", ".step"), "optimizer state"),
        ((".callbacks", ".ModelCheckpoint", ".best_model_score"), "other state"),
        ((".rng_state",), "other state"),
    ],
)
def test_a_tensor_s_role_is_read_from_its_key(steps, role):
    assert role_of(steps) == role


def test_a_small_view_of_a_large_storage_is_pointed_out(tmp_path):
    flat = torch.ones(250_000)
    assert any(
        "1.0 MB of that belongs to no tensor" in line for line in shown(tmp_path, saved(flat[:2]))
    )
    assert not any("no tensor" in line for line in shown(tmp_path, saved(flat.chunk(4))))


@pytest.mark.filterwarnings("ignore")
def test_what_was_dropped_is_shown(tmp_path):
    suresave.save({"hparams": {"schedule": lambda: 0}}, tmp_path / "a.pt", unpicklable="drop")
    assert "hparams.schedule (function), saved as None" in run("inspect", tmp_path / "a.pt").stdout
    (dropped,) = run_json("inspect", tmp_path / "a.pt")[1]["dropped"]
    assert (dropped["key"], dropped["saved_as"]) == ("hparams.schedule", "none")


def test_the_classes_that_stop_weights_only_are_those_that_torch_names(tmp_path):
    data = saved(
        {"args": argparse.Namespace(), "best": np.float64(1), "fine": {1}, "w": torch.ones(1)}
    )
    _, found = run_json("inspect", write(tmp_path / "a.pt", data))
    named_by_torch = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    assert sorted(found["weights_only_refuses"]) == sorted(named_by_torch)
    assert "argparse.Namespace" in named_by_torch


def test_nothing_that_torch_allows_is_said_to_stop_it():
    assert (
        weights_only_obstacles(Pickle(None, 0, 2, {}, list(_get_allowed_globals()), frozenset()))
        == []
    )


def test_a_cut_file_shows_what_it_held_and_what_is_gone(tmp_path):
    data = saved({"a": torch.ones(2), "b": torch.ones(2)})
    lines = shown(tmp_path, data[: record_ranges(data)["data/1"][1]])
    assert lines[2:4] == ["a float32 [2] 8 bytes", "b float32 [2] 8 bytes damaged"]
    assert run("inspect", tmp_path / "a.pt").exit_code == 1


def test_text_from_the_file_is_shown_as_text(tmp_path):
    state = {"\x1b[31m[red]\n": torch.ones(1), "note": "\x1b]0;title\x07\x9b"}
    lines = shown(tmp_path, saved(state))
    assert lines[2].startswith(r"\x1b[31m[red]\n float32")
    assert all(line.isprintable() for line in lines)


def test_a_file_that_is_no_checkpoint_fails_with_what_it_is(tmp_path):
    result = run("inspect", "--json", write(tmp_path / "a.pt", b"<html><body>Sign in"))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "HTML page" in result.stderr
