"""A checkpoint that will not do at the resume is told at its save, and nothing else is."""

import argparse
import importlib
import io
import os
import pathlib
import pickle
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import suresave.protection.file_saves  # noqa: F401  # so that no child has to
from tests.storage.protected import protected

refusing = pytest.mark.skipif(torch.__version__ < "2.6", reason="its default refuses nothing")
REFUSED, EMPTY = "torch.load will refuse", "There are no tensors"
ARGS = argparse.Namespace(lr=0.1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checkpoint(**more):
    return {"model": torch.nn.Linear(2, 2).state_dict(), "epoch": 3, **more}


def said_of(state, name="a.pt", **options):
    return protected(lambda: torch.save(state, name, **options))[1]


def is_refused(name):
    try:
        torch.load(name)
    except pickle.UnpicklingError:
        return True
    return False


def to_open_file(state):
    with open("a.pt", "wb") as file:
        torch.save(state, file)


def to_buffer(state):
    (buffer := io.BytesIO()).write(b"prefix")
    torch.save(state, buffer)
    assert buffer.tell() == len(buffer.getvalue())


WAYS = pytest.mark.parametrize(
    "save",
    [
        lambda state: torch.save(state, "a.pt"),
        lambda state: torch.save(state, "a.pt", _use_new_zipfile_serialization=False),
        to_open_file,
        to_buffer,
    ],
    ids=["path", "legacy", "open file", "buffer"],
)


@WAYS
def test_an_empty_model_is_told_once(save):
    said = protected(lambda: [save({"model": {}, "epoch": epoch}) for epoch in (3, 4)])[1]
    assert (said.count(EMPTY), "'model'" in said) == (1, True)


@pytest.mark.slow
def test_other_ways_to_have_no_weights():
    assert EMPTY in said_of({"epoch": 3}, "checkpoint_3.pt")
    assert EMPTY in said_of({}, "adapter_model.bin")
    assert EMPTY in said_of({"model": torch.nn.Linear(2, 2, device="meta").state_dict()})
    assert EMPTY in protected(lambda: safetensors.torch.save_file({}, "model.safetensors"))[1]
    said = said_of({"model": {"weight": torch.empty(0)}})
    assert ("ZeRO-3" in said, EMPTY in said) == (True, False)


@refusing
@WAYS
def test_what_weights_only_refuses_is_named_once_with_its_key(save):
    state = checkpoint(args=ARGS, best={"loss": np.float64(1)})
    said = protected(lambda: [save(state) for _ in range(2)])[1]
    assert said.count(REFUSED) == 1
    assert "argparse.Namespace (at args)" in said
    assert "multiarray.scalar (at best.loss)" in said


@refusing
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_warns_exactly_where_this_torch_refuses():
    values = [
        *(b"bytes", {1}, 1j, torch.device("cpu"), torch.bfloat16, torch.Size([1]), 2**200),
        *(torch.ones(2).to_sparse(), torch.nn.Parameter(torch.ones(1)), "cos\nsystem\nq"),
        *(pathlib.Path("a"), range(2), np.ones(2), frozenset(), print, torch.nn.ReLU()),
    ]
    verdicts = set()
    for value in values:
        verdicts.add(warns := REFUSED in said_of(checkpoint(value=value)))
        assert warns == is_refused("a.pt"), value
    assert verdicts == {True, False}
    for protocol in (1, 3, 4):
        said = said_of(checkpoint(flag=True), pickle_protocol=protocol)
        assert (f"pickle protocol {protocol}" in said) == is_refused("a.pt")


@refusing
def test_a_value_that_comes_only_later_is_told_then():
    def train():
        for step, loss in enumerate([1.0, np.float32(0.5)]):
            torch.save(checkpoint(loss=loss), f"step_{step}.pt")

    assert f"{REFUSED} step_1.pt" in protected(train)[1]


def test_files_that_are_no_checkpoints_pass_without_a_word():
    files = {
        "training_args.bin": ARGS,
        "rng_state.pth": {"numpy": np.random.get_state(), "cpu": torch.get_rng_state()},
        "random_states_0.pkl": {"step": 1, "numpy_random_seed": np.random.get_state()},
        "scheduler.pt": {"last_epoch": 3, "_last_lr": [np.float64(0.1)]},
        "scaler.pt": {"scale": 2.0},
        "optimizer.pt": {"state": {}, "param_groups": [{"lr": 0.1, "params": [0]}]},
        "model_args.pt": {"width": 3},
        "best.pt": 0.93,
        "step_0.pt": {"observation": np.ones(3), "weights": torch.ones(3)},
        "features.pt": {"model": "resnet50", "rows": np.ones(3)},
        "last.pt": checkpoint(),
    }

    def save_all():
        os.mkdir("checkpoint-3")
        for name, state in files.items():
            torch.save(state, f"checkpoint-3/{name}")
        torch.save(torch.nn.Linear(2, 2), io.BytesIO())

    assert protected(save_all) == (None, "")
    assert EMPTY not in said_of({"model": {"weight": np.ones(3)}})


@refusing
@pytest.mark.slow
def test_what_the_program_has_allowed_is_no_obstacle(monkeypatch):
    def after(change):
        return protected(lambda: [change(), torch.save(checkpoint(args=ARGS), "a.pt")])[1]

    allow = torch.serialization.add_safe_globals  # a call by that name would silence this module
    assert after(lambda: allow([argparse.Namespace])) == ""
    assert after(lambda: os.environ.update(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")) == ""
    assert after(lambda: setattr(torch, "load", lambda f: None)) == ""
    assert REFUSED in after(lambda: None)


@pytest.mark.slow
def test_the_default_is_this_torchs_unless_it_is_forced(monkeypatch):
    assert (REFUSED in said_of(checkpoint(args=ARGS))) == is_refused("a.pt")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    assert REFUSED in said_of(checkpoint(args=ARGS))


@refusing
@pytest.mark.parametrize(("option", "warns"), [("weights_only=False", False), ("mmap=True", True)])
@pytest.mark.slow
def test_a_library_whose_resume_takes_anything_is_not_told(option, warns, tmp_path):
    (tmp_path / "library.py").write_text(
        '"""It may take weights_only=False."""\nimport torch\n'
        "def save(state): torch.save(state, 'a.pt')\n"
        f"def resume(): return torch.load('a.pt', {option})\n"
    )

    def save():
        sys.path.append(str(tmp_path))
        importlib.import_module("library").save(checkpoint(args=ARGS))

    assert (REFUSED in protected(save)[1]) == warns


@refusing
@pytest.mark.slow
def test_nothing_in_the_pickle_is_run_and_nothing_is_pickled_twice():
    class Trap:
        count = 0

        def __reduce__(self):
            Trap.count += 1
            return os.makedirs, ("ran",)

    for save in (to_open_file, to_buffer):
        count, said = protected(lambda save=save: (save(checkpoint(trap=Trap())), Trap.count)[1])
        assert (count, "os.makedirs (at trap)" in said, os.path.exists("ran")) == (1, True, False)
