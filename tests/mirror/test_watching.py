"""Only whole checkpoints go up, with the small files that a resume needs."""

import os

import pytest

from suresave.mirror import watching
from tests import rigs
from tests.mirror.machines import Machine, names_in

pytestmark = pytest.mark.usefixtures("heard")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path).start()


def elsewhere(machine):
    return Machine(machine.folder.parents[1]).start()


def test_output_folder_is_not_made_for_the_trainer(machine):
    assert not machine.folder.exists()


@pytest.mark.parametrize("names", [("G_{}.pth", "D_{}.pth"), ("D_{}.pth", "G_{}.pth")])
def test_step_waits_for_the_file_that_earlier_steps_had(machine, names):
    for name in names:
        machine.save(name.format(1), 1)
    machine.catch_up()
    machine.save(names[0].format(2), 2)
    assert names_in(machine.catch_up().url) == ["D_1.pth", "G_1.pth"]
    machine.save(names[1].format(2), 2)
    assert len(names_in(machine.catch_up().url)) == 4


def test_first_step_waits_while_a_save_is_under_way(machine):
    machine.save("G_1.pth", 1)
    machine.mirror.reports.tell_saving(str(machine.folder / "D_1.pth"))
    assert not names_in(machine.catch_up().url)
    assert not names_in(machine.catch_up("cut").url)


def test_first_file_is_whole_once_the_next_step_is_begun(machine):
    machine.save("ckpt_1.pt", 1)
    machine.mirror.reports.tell_saving(str(machine.folder / "ckpt_2.pt"))
    assert names_in(machine.catch_up("cut").url) == ["ckpt_1.pt"]


@pytest.mark.parametrize("how", ["killed", "failed", "another launch"])
def test_half_overwritten_pair_never_replaces_a_whole_one(machine, how, monkeypatch):
    for name in ("model.pt", "optimizer.pt"):
        machine.save(name, 1)
    machine.catch_up()
    machine.save("model.pt", 2)
    if how == "failed":
        machine.tell("failed")
    elif how == "another launch":
        machine = Machine(None, machine.url, machine.folder).start()
    machine.catch_up("cut" if how == "killed" else "running")
    monkeypatch.setattr(watching, "_DELETION_SECONDS", -1)
    machine.catch_up().catch_up("finished")
    assert machine.sync.incomplete() == ([] if how == "another launch" else ["model.pt"])
    assert set(elsewhere(machine).steps().values()) == {1}


def test_pair_of_two_saves_is_told_by_its_order(machine):
    for step in (1, 2):
        for name in ("model.pt", "optimizer.pt"):
            machine.save(name, step)
        if step == 1:
            machine.catch_up()
    machine.save("model.pt", 3)
    machine.catch_up("cut")
    assert set(elsewhere(machine).steps().values()) == {1}


def test_file_that_is_written_once_holds_up_nothing(machine):
    machine.save("pretrained_model.pt", 0)
    for step in (1, 2, 3):
        machine.save("model.pt", step)
        machine.catch_up()
    assert elsewhere(machine).steps() == {"pretrained_model.pt": 0, "model.pt": 3}


@pytest.mark.parametrize("name", ["iter_{}/mp_rank_0{}/model.pt", "step_{}/model_{}.pt"])
def test_folder_waits_for_each_ranks_file(machine, name):
    for step, rank in ((1, 0), (1, 1), (2, 0)):
        machine.save(name.format(step, rank), step)
        machine.catch_up() if rank or step == 2 else None
    assert list(elsewhere(machine).steps().values()) == [1, 1]


@pytest.mark.parametrize("names", [("policy_{}.pt", "critic_{}.pt"), ("model.pt", "optim.pt")])
def test_slow_first_save_teaches_no_wrong_habit(machine, names):
    for step, name in ((1, names[0]), (1, names[1]), (2, names[0])):
        machine.save(name.format(step), step)
        machine.catch_up()
    assert list(elsewhere(machine).steps().values()) == [1, 1]


def test_file_that_only_some_steps_have_holds_up_one(machine):
    for step in (1, 2, 3, 4):
        for name in ("model", "ema")[: 1 + step % 2]:
            machine.save(f"{name}_{step}.pt", step)
        machine.catch_up()
    assert len(names_in(machine.url)) == 6


def test_folders_of_ranks_go_up_as_one(machine):
    for step in (1, 2):
        for rank in (0, 1):
            machine.save(f"rank{rank}/ckpt_{step}.pt", step)
        machine.upload_one()
    assert list(elsewhere(machine).steps().values()) == [2, 2]


def test_old_cut_file_and_empty_marker_hold_up_nothing(tmp_path):
    machine = Machine(tmp_path)
    machine.write("interrupted.pt", "PK\x03\x04")
    machine.start().save("ckpt.pt", 1)
    machine.save("step_1/model.pt", 1)
    machine.write("step_1/checkpoint_complete", "")
    assert sorted(elsewhere(machine.catch_up()).steps()) == ["ckpt.pt", "step_1/model.pt"]


def test_log_beside_a_librarys_files_is_no_part_of_its_saves(machine, heard):
    for name in ("pytorch_model.bin", "optimizer.bin", "random_states_0.pkl"):
        machine.save(name, 1)
    for line in range(3):
        machine.write("log.txt", "x" * (line + 1))
        machine.catch_up()
    machine.save("pytorch_model.bin", 2)
    assert set(elsewhere(machine.catch_up()).steps().values()) == {1}
    assert sum(event.kind == "mirrored" for event in heard) == 1


def test_folders_of_seeds_are_runs_of_their_own(machine):
    for seed in (0, 1):
        for step in (1, 2 + seed):
            machine.save(f"{seed}/ckpt_{step}.pt", step)
    assert elsewhere(machine.catch_up()).steps() == {"0/ckpt_2.pt": 2, "1/ckpt_3.pt": 3}


def test_small_file_that_the_store_refuses_holds_up_nothing(machine, heard):
    (machine.url / "eval").mkdir()
    (machine.url / "eval" / "mine").touch()
    machine.write("eval", "text")
    machine.save("ckpt_1.pt", 1)
    assert elsewhere(machine.catch_up()).names() == ["ckpt_1.pt"]
    assert any("eval is not mirrored" in event.message for event in heard)


def test_cut_file_and_unfinished_folder_stay_here(machine):
    machine.save_trainer_folder(1)
    machine.save_trainer_folder(2)
    (machine.folder / "checkpoint-2" / "trainer_state.json").unlink()
    machine.save("last.ckpt", 2)
    os.truncate(machine.folder / "last.ckpt", 500)
    assert names_in(machine.catch_up("finished").url) == ["checkpoint-1"]


def test_small_files_go_along_and_byproducts_do_not(machine):
    machine.save("run/weights/epoch_1.pt", 1)
    wanted = ["args.yaml", "run/config.json", "run/weights/epoch_1.json"]
    others = [
        "train.log",
        "train.py",
        ".env",
        "run/sample.png",
        "service-account.json",
        "docs/a.txt",
    ]
    for name in [*wanted, *others, "run/weights/epoch_2.pt.tmp"]:
        machine.write(name, "text")
    machine.save("data/0001.pt", 0)
    machine.catch_up()
    held = [p.relative_to(machine.url).as_posix() for p in machine.url.glob("[!.]*/**/*.*")]
    assert sorted(held) == [*wanted[1:], "run/weights/epoch_1.pt"]
    assert names_in(machine.url) == ["args.yaml", "run"]


def test_file_with_weights_counts_whatever_its_name(machine):
    machine.save("embeddings.pt", 1, size=2_000_000)
    assert list(machine.catch_up().sync.watcher.listing.left_out) == ["embeddings.pt"]
    machine.tell("saved", path=str(machine.folder / "embeddings.pt"), nbytes=1, has_weights=True)
    assert elsewhere(machine.catch_up()).steps() == {"embeddings.pt": 1}


def test_finished_model_goes_up_with_its_tokenizer(machine):
    machine.save_trainer_folder(1)
    machine.write("config.json", "{}")
    machine.save("pytorch_model.bin", 1)
    machine.write("tokenizer.json", "x" * 5_000_000)
    machine.catch_up("finished")
    assert elsewhere(machine).names() == machine.names()


def test_pointer_never_overtakes_its_checkpoint(machine):
    machine.save("epoch_1.pth", 1)
    machine.write("last_checkpoint", str(machine.folder / "epoch_1.pth"))

    def save_meanwhile(number, name, arguments):
        if name == "put" and arguments[0] == "epoch_1.pth":
            machine.save("epoch_2.pth", 2)
            machine.write("last_checkpoint", str(machine.folder / "epoch_2.pth"))
            machine.sync.look()

    machine.intercept(save_meanwhile)
    machine.upload_one()
    assert (machine.url / "last_checkpoint").read_text().endswith("epoch_1.pth")
    assert (machine.catch_up().url / "last_checkpoint").read_text().endswith("epoch_2.pth")


@rigs.posix_only
def test_links_come_back_with_what_they_lead_to(machine):
    for step in (1, 2, 3):
        machine.save(f"epoch_{step}.pth", step)
    (machine.folder / "best.pth").symlink_to(machine.folder / "epoch_1.pth")
    (machine.folder / "latest.pth").symlink_to("epoch_3.pth")
    other = elsewhere(machine.catch_up())
    assert other.steps() == {"best.pth": 1, "epoch_1.pth": 1, "latest.pth": 3, "epoch_3.pth": 3}
    assert os.readlink(other.folder / "best.pth") == "epoch_1.pth"


@pytest.mark.parametrize("name", ["epoch=3-val loss=0.1#[a]%20+.ckpt", "模型 é/ckpt_3.pt"])
def test_names_as_users_choose_them(machine, name):
    machine.save(name, 3)
    assert elsewhere(machine.catch_up()).steps() == {name: 3}
