"""The mirror follows local retention, and a slow link sends what matters."""

import os
import shutil
from pathlib import Path

import pytest

from suresave.mirror import sources
from suresave.mirror.remote import Superseded
from tests import rigs
from tests.mirror.machines import Machine, names_in

pytestmark = pytest.mark.usefixtures("heard")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path).start()


def steps_in(machine):
    return sorted(int("".join(filter(str.isdigit, name))) for name in names_in(machine.url))


def save(machine, *steps, rotating=(), **options):
    for step in steps:
        machine.save(f"ckpt_{step}.pt", step, **options)
    for step in rotating:
        machine.rotate(f"ckpt_{step}.pt")
    return machine


def puts_of(machine):
    keys = []
    machine.intercept(lambda _, name, given: name == "put" and keys.append(given[1].nbytes))
    return keys


def test_rotated_checkpoint_goes_only_once_its_successor_is_there(machine):
    save(machine, 1).catch_up()
    assert steps_in(save(machine, rotating=[1]).catch_up()) == [1]
    assert steps_in(save(machine, 2).catch_up()) == [2]


@pytest.mark.parametrize("what", ["the folder", "one file"])
def test_what_the_user_deletes_stays(machine, what):
    save(machine, 1, 2).catch_up()
    shutil.rmtree(machine.folder) if what == "the folder" else (
        machine.folder / "ckpt_1.pt"
    ).unlink()
    machine.catch_up()
    save(machine, 3, 4).catch_up()
    assert steps_in(save(machine, 5, rotating=[3]).catch_up("finished")) == [1, 2, 4, 5]


def test_rotation_during_an_outage_is_followed_by_the_next_launch(machine):
    save(save(machine, 1).catch_up(), 2, rotating=[1])
    assert steps_in(Machine(None, machine.url, machine.folder).start().catch_up()) == [2]


def test_old_ones_stand_in_until_the_mirror_has_as_many_as_the_folder(machine):
    save(machine, 1, 2).catch_up()
    save(machine, 3, 4, rotating=[1, 2]).upload_one()
    assert steps_in(machine) == [2, 4]
    assert steps_in(machine.catch_up()) == [3, 4]


def test_slow_link_takes_turns_between_the_newest_and_those_kept_for_good(machine, heard):
    for newest in (5, 10, 15, 20):
        for step in range(newest - 4, newest + 1):
            save(machine, step, rotating=[step - 2] if step > 2 and step != 5 else [])
            machine.sync.look()
        machine.upload_one()
    mirrored = [event.details["step"] for event in heard if event.kind == "mirrored"]
    assert mirrored == [5, 3, 15, 20]
    assert max(event.details["behind"] for event in heard if event.kind == "mirror-lag") == 10
    assert heard[-1].details["behind"] == 0


def test_trainers_limit_also_holds_for_those_of_a_lost_machine(machine, tmp_path):
    for step in (1, 2, 3):
        machine.save_trainer_folder(step, best=1)
    machine.catch_up()
    new = Machine(tmp_path).start()
    assert new.names() == ["checkpoint-1", "checkpoint-3"]
    new.save_trainer_folder(4, best=1)
    assert steps_in(new.catch_up()) == [1, 2, 3, 4]
    new.save_trainer_folder(5, best=1)
    new.rotate("checkpoint-3")
    assert steps_in(new.catch_up()) == [1, 4, 5]


@pytest.mark.parametrize("rule", ["unknown", "--keep", "--keep only later", "last_checkpoint"])
def test_only_a_known_rule_deletes_what_this_machine_never_had(machine, tmp_path, rule):
    machine.mirror.reports._is_ruled = lambda path: rule == "--keep"
    for step in (1, 2):
        save(machine, step).tell("saved", path=str(machine.folder / f"ckpt_{step}.pt"), nbytes=1)
    machine.catch_up()
    new = save(Machine(tmp_path).start(), 3)
    if rule == "last_checkpoint":
        new.write(rule, "ckpt_3.pt")
    new.rotate("ckpt_2.pt", "deleted" if "--keep" in rule else "rotated")
    left = [name for name in names_in(new.catch_up().url) if name != rule]
    assert left == ["ckpt_1.pt", "ckpt_3.pt"][rule in ("--keep", "last_checkpoint") :]


def test_folder_that_is_deleted_under_a_known_rule_deletes_nothing(machine, tmp_path):
    for step in (1, 2, 3):
        machine.save_trainer_folder(step)
    machine.catch_up().rotate("checkpoint-1")
    shutil.rmtree(machine.catch_up().folder)
    assert steps_in(machine.catch_up("finished")) == [2, 3]


def test_unchanged_files_are_not_sent_again(machine):
    for name in ("last/model.pt", "last/optimizer.pt"):
        machine.save(name, 1, size=100_000)
    machine.catch_up()
    sizes = puts_of(machine)
    machine.save("last/model.pt", 1, size=100_000)
    machine.save("last/optimizer.pt", 2, size=200_000)
    shutil.copy(machine.folder / "last/model.pt", machine.folder / "best.pt")
    machine.catch_up("finished")
    assert [size // 400_000 for size in sizes if size > 100_000] == [2]
    assert (machine.url / "best.pt").read_bytes() == (machine.folder / "best.pt").read_bytes()
    again = Machine(None, machine.url, machine.folder)
    sizes = puts_of(again)
    again.start().catch_up()
    assert max(sizes) < 100_000


def during_the_put_of(machine, key, action):
    machine.intercept(lambda _, name, given: (name, given[0]) == ("put", key) and action())


@pytest.mark.parametrize("by_links", [True, *[False] * (os.name == "posix")])
def test_upload_finishes_although_its_file_is_rotated(machine, by_links, monkeypatch):
    monkeypatch.setattr(sources, "_holds_by_links", lambda folder: by_links)
    during_the_put_of(machine, "ckpt_1.pt", lambda: save(machine, 2, rotating=[1]).sync.look())
    save(machine, 1).upload_one()
    assert steps_in(machine) == [1]
    assert not list(Path(machine.mirror.reports.state).glob("*.tmp"))


@rigs.posix_only
def test_upload_lets_go_of_a_deleted_file_on_a_tight_disk(tmp_path, small_disk):
    machine = Machine(tmp_path, folder=(disk := small_disk(10)) / "out").start()
    free = []

    def rotate():
        save(machine, 2, rotating=[1], size=1_000_000).sync.look()
        free.append(shutil.disk_usage(disk).free)

    during_the_put_of(machine, "ckpt_1.pt", rotate)
    with pytest.raises(Superseded):
        save(machine, 1, size=1_000_000).upload_one()
    assert free[0] > 5_000_000
    assert steps_in(machine.catch_up()) == [2]


def test_file_that_is_overwritten_in_place_is_not_committed(machine):
    def overwrite():
        with open(machine.folder / "ckpt_1.pt", "r+b") as file:
            file.write(b"PK")

    during_the_put_of(machine, "ckpt_1.pt", overwrite)
    with pytest.raises(Superseded):
        save(machine, 1).upload_one()
    assert steps_in(machine) == []
