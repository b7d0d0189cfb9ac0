"""`--keep` over several launches of one run. Each launch is a process with a log of its own."""

import os
import pathlib

import pytest
import torch

from suresave.integrations import installation
from suresave.protection import auto_resume
from tests import rigs
from tests.protection.keep.test_housekeeping import Training, files, save
from tests.storage.protected import protected

pytestmark = [rigs.posix_only, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def launch(steps, names=("epoch_{}.pt",), *, after=None, best=None, keep=2, resume=True):
    def program():
        training = Training()
        if after is not None:
            training.model.load_state_dict(torch.load(after))
        best_path = best  # noqa: F841
        for step in steps:
            for _ in range(12):  # enough for the weights to count as being trained
                state = training.step()
            for name in names:
                save(state, name.format(step))

    glob = "ckpt-*" if "/" in names[0] else "*.pt"
    outcome, said = protected(program, keep={glob: keep}, resume=resume)
    assert outcome is None
    return said


@pytest.mark.parametrize("name", ["epoch_{}.pt", "G_{}00.pt", "ckpt-{}/model.pt"])
def test_launches_together_leave_what_one_would(name):
    launch([1, 2], [name])
    launch([3], [name], after=name.format(2))
    said = launch([4], [name], after=name.format(3))
    assert (files(), "--keep" in said) == ([name.format(3), name.format(4)], False)


def test_without_the_flags_an_earlier_runs_files_stay():
    launch([1, 2])
    launch([3, 4, 5], after="epoch_2.pt", resume=False)
    assert files() == [f"epoch_{step}.pt" for step in (1, 2, 4, 5)]


def test_file_that_was_changed_or_copied_since_stays():
    launch([1, 2])
    pathlib.Path("epoch_0.pt").write_bytes(pathlib.Path("epoch_1.pt").read_bytes())
    os.utime("epoch_1.pt")
    launch([3, 4], after="epoch_2.pt")
    assert files() == [f"epoch_{step}.pt" for step in (0, 1, 3, 4)]


def test_another_runs_files_in_the_folder_stay():
    launch([1, 2, 3], ["other_epoch_{}.pt"], keep=3)
    launch([4, 5], after="other_epoch_3.pt", keep=1)
    assert files() == ["epoch_5.pt", *(f"other_epoch_{step}.pt" for step in (1, 2, 3))]


def test_earlier_pair_stays_until_both_have_a_successor():
    launch([1], ["G_step{}.pt", "D_step{}.pt"], keep=1)
    launch([2], ["G_step{}.pt"], after="G_step1.pt", keep=1)
    assert files() == ["D_step1.pt", "G_step1.pt", "G_step2.pt"]
    launch([3], ["G_step{}.pt", "D_step{}.pt"], after="G_step1.pt", keep=1)
    assert files() == ["D_step3.pt", "G_step3.pt"]


def test_best_that_the_resumed_trainer_has_forgotten_stays_until_it_names_another():
    launch([1, 2], best="epoch_1.pt", keep=1)
    launch([3, 4], after="epoch_2.pt", keep=1)
    launch([5], after="epoch_4.pt", keep=1)
    assert files() == ["epoch_1.pt", "epoch_5.pt"]
    launch([6, 7], after="epoch_5.pt", best="epoch_6.pt", keep=1)
    assert files() == ["epoch_6.pt", "epoch_7.pt"]


def test_damaged_record_only_leaves_the_earlier_files():
    launch([1, 2])
    [record] = pathlib.Path("../state/suresave/keep").iterdir()
    record.write_bytes(record.read_bytes()[:100])
    launch([3, 4, 5], after="epoch_2.pt")
    assert files() == [f"epoch_{step}.pt" for step in (1, 2, 4, 5)]


def test_checkpoint_that_a_resume_has_passed_over_neither_counts_nor_goes():
    launch([1, 2])
    saved = os.stat("epoch_2.pt")
    with open("epoch_2.pt", "r+b") as file:
        file.seek(saved.st_size // 2)
        file.write(b"rot")
    os.utime("epoch_2.pt", ns=(saved.st_atime_ns, saved.st_mtime_ns))

    def program():
        training = Training()
        training.model.load_state_dict(torch.load(auto_resume.choose(installation._run, ".")))
        save(training.step(), "epoch_3.pt")

    protected(program, keep={"*.pt": 2}, resume=True)
    assert files() == [f"epoch_{step}.pt" for step in (1, 2, 3)]
