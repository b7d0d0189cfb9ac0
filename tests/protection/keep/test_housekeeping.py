"""`--keep` and its advice, on real saves of a model in training."""

import json
import os
import pathlib
import random
import re
import shutil
import types

import pytest
import torch

from tests import rigs
from tests.storage.protected import protected

pytestmark = rigs.posix_only


class Training:
    def __init__(self, seed=0, width=520):
        torch.manual_seed(seed)
        self.model = torch.nn.Linear(width, width)

    def step(self):
        self.model(torch.randn(4, self.model.in_features)).square().mean().backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 0.1 * parameter.grad
        return self.model.state_dict()


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")


def save(state, path):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    torch.save(state, path)


def files():
    return sorted(path.as_posix() for path in pathlib.Path().rglob("*") if path.is_file())


def epochs():
    training = Training()
    for epoch in range(5):
        save(training.step(), f"out/epoch_{epoch}.pt")


def copies_on_the_host():
    training = Training()
    for epoch in range(5):
        save({key: value.clone() for key, value in training.step().items()}, f"step{epoch}.pt")


def step_folders():
    training = Training()
    for epoch in range(5):
        save(training.step(), f"ckpt-{epoch}/model.pt")
        save({"epoch": epoch}, f"ckpt-{epoch}/scheduler.pt")


def with_a_best_file():
    training = Training()
    for epoch in range(5):
        save(state := training.step(), f"m_{epoch}.pt")
        if is_best := epoch == 0:  # noqa: F841
            save(state, "best.pt")


@pytest.mark.parametrize(
    ("program", "left"),
    [
        (epochs, [f"out/epoch_{n}.pt" for n in (2, 3, 4)]),
        (copies_on_the_host, [f"step{n}.pt" for n in (2, 3, 4)]),
        (
            step_folders,
            [f"ckpt-{n}/{part}.pt" for n in (2, 3, 4) for part in ("model", "scheduler")],
        ),
        (with_a_best_file, ["best.pt", *(f"m_{n}.pt" for n in (2, 3, 4))]),
    ],
)
def test_the_advice_for_a_series_bounds_it(program, left):
    _, said = protected(program)
    keep = json.loads(re.search(r"install\(keep=(.*)\)", said)[1].replace("'", '"'))
    os.mkdir("../again")
    os.chdir("../again")
    _, said = protected(program, keep=keep)
    assert (files(), "--keep" in said) == (left, False)


def a_sweep_from_one_seed():
    for number in range(4):
        training = Training()
        save([training.step() for _ in range(number + 3)][-1], f"model_{number}.pt")


def an_ensemble():
    for number in range(4):
        save(Training(number).step(), f"model_{number}.pt")


def a_data_set():
    for number in range(4):
        save(torch.randn(300_000), f"{number}.pt")


def other_models():
    for number in range(4):
        save(Training(width=520 + number).step(), f"ckpt_{number}.pt")


@pytest.mark.parametrize("program", [a_sweep_from_one_seed, an_ensemble, a_data_set, other_models])
def test_what_is_no_series_gets_no_flag_and_a_glob_deletes_none_of_it(program):
    _, said = protected(program)
    assert "grows by" in said and "keep" not in said
    _, said = protected(program, keep={"*.pt": 1})
    assert len(files()) == 4
    assert "--keep *.pt=1 is not keeping its folder bounded" in said


def no_training():
    training = Training()
    for epoch in range(4):
        save(training.model.state_dict(), f"epoch_{epoch}.pt")


def picks_its_best():
    training, best_path = Training(), None
    for epoch in range(5):
        save(training.step(), path := f"epoch_{epoch}.pt")
        best_path = path if epoch == 1 else best_path
    torch.load(best_path)


def picks_by_number():
    training, best_epoch = Training(), None
    for epoch in range(4):
        save(training.step(), f"epoch_{epoch + 1}.pt")
        best_epoch = epoch if epoch == 0 else best_epoch


def holds_it_in_an_object():
    training, stopper = Training(), types.SimpleNamespace()
    for epoch in range(5):
        save(training.step(), f"epoch_{epoch}.pt")
        stopper.best_epoch = min(epoch, 1)


def holds_it_in_a_dict():
    training, progress = Training(), {}
    for epoch in range(5):
        progress["best_epoch"] = min(epoch, 1)
        save(training.step(), f"epoch_{epoch}.pt")


def links_its_best():
    training = Training()
    for epoch in range(5):
        save(training.step(), f"epoch_{epoch}.pt")
        if epoch == 1:
            os.link("epoch_1.pt", "model_best.pt")


def with_notes():
    training = Training()
    for epoch in range(4):
        save(training.step(), f"ckpt-{epoch}/model.pt")
        pathlib.Path(f"ckpt-{epoch}/results.json").write_text("{}")


@pytest.mark.parametrize(
    "program", [no_training, picks_its_best, holds_it_in_a_dict, links_its_best, with_notes]
)
def test_in_doubt_the_forecast_comes_without_a_flag(program):
    _, said = protected(program)
    assert "grows by" in said and "keep" not in said


def test_a_trainers_own_limit_is_named():
    def program(max_history=10):
        training = Training()
        for epoch in range(3):
            save(training.step(), f"checkpoint-{epoch}.pth.tar")

    _, said = protected(program)
    assert said.endswith("its own limit on how many it keeps: max_history.")


def notes_its_best():
    training = Training()
    for epoch in range(5):
        save(training.step(), f"epoch_{epoch}.pt")
        if epoch == 1:
            pathlib.Path("best.json").write_text(json.dumps({"path": "./epoch_1.pt"}))


@pytest.mark.parametrize(
    "program",
    [
        picks_its_best,
        picks_by_number,
        holds_it_in_an_object,
        holds_it_in_a_dict,
        links_its_best,
        notes_its_best,
    ],
)
def test_the_one_that_the_trainer_holds_as_its_best_stays(program):
    protected(program, keep={"epoch_*.pt": 1})
    assert [name for name in files() if "best" not in name] == ["epoch_1.pt", "epoch_4.pt"]


def test_the_best_outlives_the_function_that_held_it():
    def program():
        picks_its_best()
        for epoch in (5, 6):
            save(torch.load(f"epoch_{epoch - 1}.pt"), f"epoch_{epoch}.pt")

    protected(program, keep={"epoch_*.pt": 1})
    assert files() == ["epoch_1.pt", "epoch_6.pt"]


@pytest.mark.parametrize("name", ["fold{}/epoch_{}.pt", "fold{}_epoch_{}.pt"])
@pytest.mark.parametrize("by_number", [False, True])
def test_each_run_of_a_sweep_keeps_its_own_best(name, by_number):
    def program():
        for fold in range(3):
            training, best_epoch = Training(fold), None
            for epoch in range(5):
                save(training.step(), path := name.format(fold, epoch))
                if epoch == fold:
                    best_epoch = epoch if by_number else path  # noqa: F841

    protected(program, keep={"*epoch_*.pt": 1})
    assert files() == [name.format(fold, epoch) for fold in range(3) for epoch in (fold, 4)]


def test_a_sweep_over_the_number_of_epochs_is_no_series():
    def program():
        for count in (3, 4, 5):
            training = Training()
            save([training.step() for _ in range(count)][-1], f"model_{count}epochs.pt")

    protected(program, keep={"model_*.pt": 1})
    assert len(files()) == 3


def test_a_folder_with_a_foreign_file_or_a_large_unmatched_one_stays_whole():
    _, said = protected(with_notes, keep={"ckpt-*/model.pt": 1})
    assert len(files()) == 8
    assert said.count("as suresave did not write results.json in it") == 1
    for folder in os.listdir():
        shutil.rmtree(folder)
    _, said = protected(step_folders, keep={"ckpt-*/scheduler.pt": 1})
    assert (len(files()), "as no glob matches model.pt in it" in said) == (10, True)


@pytest.mark.parametrize("way", ["path", "safetensors", "buffer", "legacy"])
def test_the_last_finite_one_stays_and_nan_gets_one_warning(way):
    def program():
        import io

        import safetensors.torch

        for epoch in range(6):
            state = {"weight": torch.full((300_000,), 1.0), "mask": torch.full((9,), -torch.inf)}
            state["weight"][-1] = 1 if epoch < 2 else torch.nan
            if way == "safetensors":
                safetensors.torch.save_file(state, f"e{epoch}")
            elif way == "buffer":
                torch.save(state, buffer := io.BytesIO())
                pathlib.Path(f"e{epoch}").write_bytes(buffer.getvalue())
            else:
                torch.save(state, f"e{epoch}", _use_new_zipfile_serialization=way != "legacy")

    _, said = protected(program, keep={"e*": 2})
    assert (files(), said.count("NaN or infinite values in")) == (["e1", "e4", "e5"], 1)


def test_a_renamed_file_counts_at_once_also_amid_a_burst_of_small_files():
    def program():
        for number in range(150):
            save(number, f"cache/{number}.bin")
        for step in range(4):
            save(step, f"tmp{random.random()}")
            pathlib.Path(next(n for n in os.listdir() if n.startswith("tmp"))).rename(f"c{step}.pt")
            assert sorted(os.listdir()) == [f"c{step}.pt", "cache"]

    protected(program, keep={"c*.pt": 1})


def test_a_glob_that_matches_nothing_says_so_while_the_run_lasts():
    _, said = protected(lambda: [save(n, f"e{n}.pth") for n in range(9)], keep={"e*.pt": 2})
    assert said.count("--keep e*.pt has matched no file so far") == 1


@pytest.mark.parametrize("seed", range(8))
def test_the_best_and_the_newest_good_step_outlive_any_history(seed):
    """Pairs of files, some of which fail, go through a temporary name, or are not finite."""

    def program():
        dice, good, best_path = random.Random(seed), None, None
        for step in range(1, 40):
            value, is_whole = dice.choice([1.0, 1.0, torch.nan]), True
            for name in (f"G_{step}.pt", f"D_{step}.pt"):
                if dice.random() < 0.2:
                    is_whole = False
                    with pytest.raises(OSError):
                        torch.save(step, f"missing/{name}")
                else:
                    torch.save(
                        {"weight": torch.full((9,), value)}, first := dice.choice([name, "tmp"])
                    )
                    os.replace(first, name)
                if is_whole and value == 1 and name[0] == "D":
                    good = f"G_{step}.pt"
                    best_path = good if dice.random() < 0.3 else best_path
                for needed in filter(None, (good, best_path)):
                    assert os.path.exists(needed) and os.path.exists(needed.replace("G", "D"))
        assert len(files()) <= 14

    protected(program, keep={"*.pt": 1 + seed % 2})
