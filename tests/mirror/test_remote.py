"""Whatever happens between any two requests, the mirror holds a whole checkpoint."""

import itertools
import json
import shutil
import threading
from contextlib import suppress

import pytest

from suresave import CheckpointError
from suresave.mirror import record
from tests.mirror.machines import Lost, Machine, names_in, words_of

pytestmark = pytest.mark.usefixtures("heard")


def by_step(machine, step):
    for part in ("model", "optimizer"):
        machine.save(f"global_step{step}/{part}.pt", step)
    machine.write("latest", f"global_step{step}")
    for old in machine.folder.glob("global_step*"):
        if old.name != f"global_step{step}":
            machine.rotate(old.name)


def in_place(machine, step):
    for part in ("model", "optimizer"):
        machine.save(f"{part}.pt", step)
    machine.write("progress.txt", f"step {step}")


def restored_step(top, strays=()):
    machine = Machine(top).start()
    steps = machine.steps()
    [step] = set(steps.values())
    note = machine.folder / ("latest" if "latest" in machine.names() else "progress.txt")
    assert (len(steps), note.read_text()[-1]) == (2, str(step))
    # Also for whoever copies it with other tools, and with nothing left over.
    held = {p.relative_to(machine.url).as_posix() for p in machine.url.rglob("*") if p.is_file()}
    assert {name for name in held if "record-" not in name} - set(strays) == {*steps, note.name}
    for name in (*steps, note.name):
        assert (machine.url / name).read_bytes() == (machine.folder / name).read_bytes()
    return step


def with_one_mirrored_and_one_saved(top, save):
    top.mkdir()
    machine = Machine(top).start()
    save(machine, 1)
    machine.catch_up()
    save(machine, 2)
    return machine


@pytest.mark.slow
@pytest.mark.parametrize("save", [by_step, in_place])
def test_machine_lost_at_each_request_leaves_a_whole_checkpoint(save, tmp_path):
    found = []
    for last in itertools.count():
        machine = with_one_mirrored_and_one_saved(tmp_path / str(last), save)

        def lose(number, *_, last=last):
            if number >= last:
                raise Lost

        machine.intercept(lose)
        try:
            machine.catch_up()
            break
        except Lost:
            if (pointer := machine.url / "latest").exists():
                assert names_in(machine.url / pointer.read_text()) == ["model.pt", "optimizer.pt"]
            found.append(restored_step(tmp_path / str(last)))
    assert (found == sorted(found), set(found)) == (True, {1, 2})


@pytest.mark.slow
@pytest.mark.parametrize("save", [by_step, in_place])
def test_old_machine_that_wakes_at_each_request_harms_nothing(save, tmp_path):
    for when in itertools.count():
        top, asleep, successors = tmp_path / str(when), threading.Lock(), []
        old = with_one_mirrored_and_one_saved(top, save)

        def take_over(number, *_, when=when, top=top, asleep=asleep, successors=successors):
            with asleep:
                if number >= when and not successors:
                    successors.append(new := Machine(top).start())
                    for step in range(max(new.steps().values()) + 1, 6):
                        save(new, step)
                        new.catch_up()

        old.intercept(take_over)
        with suppress(CheckpointError):
            old.catch_up()
        if not successors:
            break
        save(old, 9)
        assert old.is_taken()
        # A small file that was on its way may still arrive, under a name that nothing uses.
        assert restored_step(top, ["global_step2/model.pt", "global_step2/optimizer.pt"]) == 5
    assert when > 10


def test_old_writer_stops_once_another_has_taken_over(tmp_path):
    old = with_one_mirrored_and_one_saved(tmp_path / "a", in_place)
    new = Machine(tmp_path / "a").start()
    assert old.is_taken()
    in_place(new, 3)
    new.catch_up()
    assert old.is_taken()
    assert restored_step(tmp_path / "a") == 3


def test_commit_that_only_seems_to_fail_is_made_good(tmp_path):
    machine = with_one_mirrored_and_one_saved(tmp_path / "a", in_place)
    put, calls = machine.store.put, itertools.count()

    def put_without_a_reply(key, *arguments, **options):
        put(key, *arguments, **options)
        if "record-" in key and next(calls) < 3:
            raise CheckpointError("storage-lost", "No reply.")

    machine.store.put = put_without_a_reply
    for _ in range(4):
        with suppress(CheckpointError):
            machine.catch_up()
    assert restored_step(tmp_path / "a") == 2


def test_mirror_that_is_emptied_is_filled_again(tmp_path):
    machine = with_one_mirrored_and_one_saved(tmp_path / "a", in_place)
    shutil.rmtree(machine.url)
    machine.catch_up()
    assert restored_step(tmp_path / "a") == 2


def newest_record(machine):
    return max((machine.url / ".suresave").glob("record-*"))


def test_damaged_record_gives_way_to_the_one_before(tmp_path):
    machine = Machine(tmp_path).start()
    for step in (1, 2):
        machine.save(f"step_{step}.pt", step)
        machine.catch_up()
    path = newest_record(machine)
    path.write_bytes(path.read_bytes().replace(b"step_2", b"step_3"))
    assert Machine(tmp_path).start().steps() == {"step_1.pt": 1}
    assert names_in(machine.url) == ["step_1.pt", "step_2.pt"]


def rewritten(machine, change):
    given = json.loads((path := newest_record(machine)).read_text())
    change(given)
    path.write_text(json.dumps(given | {"sha256": record._digest(given["record"])}))


def test_record_of_a_later_release_is_refused_and_kept(tmp_path):
    machine = with_one_mirrored_and_one_saved(tmp_path / "a", in_place)
    rewritten(machine, lambda given: given.update(version=2))
    before = newest_record(machine)
    with pytest.raises(CheckpointError, match="Upgrade suresave"):
        Machine(tmp_path / "a").start()
    assert newest_record(machine) == before


def test_unknown_fields_of_a_record_are_ignored(tmp_path):
    machine = with_one_mirrored_and_one_saved(tmp_path / "a", in_place)
    rewritten(machine, lambda given: given["record"]["checkpoints"][0].update(colour="red"))
    assert restored_step(tmp_path / "a") == 1


@pytest.mark.parametrize("name", ["../evil.pt", "/tmp/evil.pt", "a/../../evil.pt", ""])
@pytest.mark.parametrize("field", ["name", "link", "aside"])
def test_name_that_leads_outside_is_refused(name, field, tmp_path):
    machine = with_one_mirrored_and_one_saved(tmp_path / "a", in_place)
    change = {field: name or "a//b"}
    rewritten(machine, lambda given: given["record"]["small_files"][0].update(change))
    with pytest.raises(CheckpointError, match="leads outside") as caught:
        (other := Machine(tmp_path / "a")).start()
    assert (caught.value.cause, other.names()) == ("bad-path", [])


def test_files_that_no_mirror_wrote_are_never_lost(tmp_path, heard):
    machine = Machine(tmp_path)
    for step in (1, 2):
        machine.save(f"step_{step}.pt", step)
    machine.url.mkdir()
    shutil.copy(machine.folder / "step_1.pt", machine.url)
    (machine.url / "step_2.pt").write_text("another run's")
    (machine.url / "notes.txt").write_text("mine")
    machine.start().catch_up()
    assert "neither restored nor deleted" in words_of(heard, "mirror-remark")
    machine.save("step_3.pt", 3)
    for step in (1, 2):
        machine.rotate(f"step_{step}.pt")
    machine.catch_up()
    notes, first, moved, third = names_in(machine.url)
    assert (notes, first, third) == ("notes.txt", "step_1.pt", "step_3.pt")
    assert (machine.url / moved).read_text() == "another run's"
    assert moved in words_of(heard, "mirror-remark")
