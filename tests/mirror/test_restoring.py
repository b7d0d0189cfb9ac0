import os

import pytest
import torch

from suresave import CheckpointError
from suresave.mirror import restoring
from tests import rigs
from tests.mirror.machines import Lost, Machine, words_of

pytestmark = pytest.mark.usefixtures("heard")


def mirrored(top, *saves):
    machine = Machine(top).start()
    for name, step in saves:
        machine.save(name, step)
    return machine.catch_up("finished")


NUMBERED = [(f"ckpt_{step}.pt", step) for step in (1, 2, 10)]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_newest_and_best_come_back_with_their_times(tmp_path, heard):
    old = mirrored(tmp_path, ("best.pt", 1), *NUMBERED)
    new = Machine(tmp_path).start()
    assert new.steps() == {"best.pt": 1, "ckpt_10.pt": 10}
    assert len({(each.folder / "best.pt").stat().st_mtime_ns for each in (old, new)}) == 1
    assert [e.details["step"] for e in heard if e.kind == "restored"] == [1, 10]


def test_lightnings_best_is_found_inside_its_newest(tmp_path):
    machine, names = Machine(tmp_path).start(), [f"epoch={n}-step={n}.ckpt" for n in (1, 2, 3)]
    for version, (step, name) in zip((0, 0, 1), enumerate(names, 1), strict=True):
        savers = {"ModelCheckpoint": {"best_model_path": f"C:\\runs\\{names[0]}"}}
        machine.save(f"version_{version}/checkpoints/{name}", step, callbacks=savers)
    machine.catch_up()
    assert sorted(Machine(tmp_path).start().steps().values()) == [1, 3]


def test_names_that_go_round(tmp_path):
    mirrored(tmp_path, ("ckpt_1.pt", 4), ("ckpt_2.pt", 5), ("ckpt_0.pt", 6))
    assert Machine(tmp_path).start().steps() == {"ckpt_0.pt": 6}


def test_numbers_that_are_those_of_ranks(tmp_path):
    mirrored(tmp_path, ("state_0.pt", 5), ("state_1.pt", 5))
    assert Machine(tmp_path).start().names() == ["state_0.pt", "state_1.pt"]


@pytest.mark.parametrize("text", ["iter_000{}", "/old/out/iter_000{}\n", "{}"])
def test_pointer_turns_to_the_checkpoint_that_was_taken(tmp_path, text):
    machine = Machine(tmp_path).start()
    for step in (1, 2):
        machine.save(f"iter_000{step}/model.pt", step)
        machine.write("latest", text.format(step))
        machine.catch_up()
    flip_a_bit(machine.url / "iter_0002" / "model.pt")
    assert (Machine(tmp_path).start().folder / "latest").read_text() == text.format(1)


def test_pointer_that_was_copied_here_later_does_not_stay_behind(tmp_path):
    machine, new = mirrored(tmp_path, *NUMBERED), Machine(tmp_path)
    machine.write("latest", "ckpt_10.pt")
    machine.catch_up("finished")
    new.save("ckpt_1.pt", 1)
    new.write("latest", "ckpt_1.pt")
    assert (new.start().folder / "latest").read_text() == "ckpt_10.pt"
    assert [path.read_text() for path in new.folder.glob("latest.moved-*")] == ["ckpt_1.pt"]


@pytest.mark.parametrize("harm", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 10)])
def test_damaged_checkpoint_is_passed_over_and_later_replaced(tmp_path, heard, harm):
    harm(mirrored(tmp_path, *NUMBERED).url / "ckpt_10.pt")
    new = Machine(tmp_path).start()
    assert (new.steps(), os.listdir(new.folder)) == ({"ckpt_2.pt": 2}, ["ckpt_2.pt"])
    assert "Passing over ckpt_10.pt" in words_of(heard, "mirror-remark")
    new.save("ckpt_10.pt", 10)
    assert torch.load(new.catch_up().url / "ckpt_10.pt")["w"].eq(10).all()


@pytest.mark.parametrize("harm", [flip_a_bit, os.unlink])
def test_mirror_without_a_whole_checkpoint_is_no_empty_run(tmp_path, harm):
    harm(mirrored(tmp_path, ("last.pt", 1)).url / "last.pt")
    for _ in range(2):
        with pytest.raises(CheckpointError, match="would begin from zero"):
            Machine(tmp_path).start()


def test_newest_that_is_not_finite_comes_with_the_one_before(tmp_path):
    machine = mirrored(tmp_path, *NUMBERED)
    machine.save("ckpt_11.pt", 11, model={"weight": torch.tensor([float("nan")])})
    machine.catch_up()
    assert Machine(tmp_path).start().names() == ["ckpt_10.pt", "ckpt_11.pt"]


@pytest.mark.parametrize("name", ["last.pt", "ckpt_{}.pt"])
def test_nothing_is_restored_where_the_folder_is_ahead(tmp_path, name):
    new = Machine(tmp_path)
    new.save(name.format(7), 7)  # by a clock that is behind
    mirrored(tmp_path, (name.format(5), 5))
    assert new.start().steps() == {name.format(7): 7}
    assert Machine(tmp_path, new.catch_up().url).start().steps()[name.format(7)] == 7


@pytest.mark.parametrize("is_written_later", [False, True])
@pytest.mark.parametrize("step", [0, 1])
def test_file_of_an_earlier_step_makes_way_and_is_kept(tmp_path, heard, step, is_written_later):
    mirrored(tmp_path, ("last.pt", 5))
    new = Machine(tmp_path)
    new.save("last.pt", step)
    if not is_written_later:
        os.utime(new.folder / "last.pt", (10**9, 10**9))
    _, moved = new.start().names()
    assert (new.steps(), torch.load(new.folder / moved)["step"]) == ({"last.pt": 5}, step)
    assert moved in words_of(heard, "mirror-remark")


def test_older_small_file_is_kept_too_but_no_pointer(tmp_path):
    new = Machine(tmp_path)
    new.save("ckpt_1.pt", 1)
    new.write("latest", "ckpt_1.pt")
    new.write("results.csv", "only here")
    old = mirrored(tmp_path, *NUMBERED)
    old.write("latest", "ckpt_10.pt")
    old.write("results.csv", "mirrored")
    old.catch_up("finished")
    assert (new.start().folder / "results.csv").read_text() == "mirrored"
    assert (new.folder / "latest").read_text() == "ckpt_10.pt"
    assert [path.read_text() for path in new.folder.glob("*.moved-*")] == ["only here"]


@pytest.mark.parametrize("name", ["last.pt", "ckpt_5.pt", "step_5/model.pt"])
def test_what_has_made_way_is_no_part_of_a_checkpoint(tmp_path, name):
    new = Machine(tmp_path)
    new.save(name, 1)
    mirrored(tmp_path, (name, 5))
    new.start().save(later := name.replace("5", "6"), 6)
    assert torch.load(new.catch_up().url / later)["step"] == 6
    assert [len(list(top.rglob("*.moved-*"))) for top in (new.folder, new.url)] == [1, 0]


def test_newer_file_without_a_counter_stays_and_so_does_the_mirrors(tmp_path):
    old = Machine(tmp_path).start()
    old.write("model.pt", lambda file: torch.save(torch.zeros(9), file))
    old.catch_up()
    new = Machine(tmp_path)
    new.write("model.pt", lambda file: torch.save(torch.ones(9), file))
    assert torch.load(new.start().folder / "model.pt").eq(1).all()
    held = sorted(new.catch_up().url.glob("model.pt*"))
    assert [torch.load(path)[0].item() for path in held] == [1, 0]


def test_what_the_user_has_deleted_here_does_not_come_back(tmp_path):
    machine = mirrored(tmp_path, ("best.pt", 1), *NUMBERED)
    (machine.folder / "best.pt").unlink()
    assert "best.pt" not in Machine(None, machine.url, machine.folder).start().names()


def test_restore_that_is_cut_short_is_finished_by_the_next(tmp_path, monkeypatch):
    new = Machine(tmp_path)
    for name in ("model.pt", "optimizer.pt"):
        new.save(name, 1)
    mirrored(tmp_path, ("model.pt", 5), ("optimizer.pt", 5))
    move_in = restoring.Restorer._move_in

    def move_one(self, moves):
        move_in(self, dict(list(moves.items())[:1]))
        raise Lost

    with monkeypatch.context() as patches, pytest.raises(Lost):
        patches.setattr(restoring.Restorer, "_move_in", move_one)
        new.start()
    assert set(new.steps().values()) == {1, 5}
    assert set(Machine(None, new.url, new.folder).start().steps().values()) == {5}


@rigs.posix_only
def test_link_in_the_folder_leads_no_file_outside(tmp_path):
    mirrored(tmp_path, ("sub/last.pt", 1))
    new = Machine(tmp_path)
    new.folder.mkdir(parents=True)
    (outside := tmp_path / "outside").mkdir()
    (new.folder / "sub").symlink_to(outside)
    with pytest.raises(CheckpointError, match="would lead outside"):
        new.start()
    assert not os.listdir(outside)


def test_full_disk_is_named_and_leaves_nothing(tmp_path, small_disk):
    machine = Machine(tmp_path).start()
    machine.save("last.pt", 1, size=1_000_000)
    machine.catch_up()
    with pytest.raises(CheckpointError, match="Cannot restore") as caught:
        (new := Machine(tmp_path, folder=small_disk(2) / "out")).start()
    assert (caught.value.cause, os.listdir(new.folder)) == ("disk-full", [])
