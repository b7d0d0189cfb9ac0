"""A mirror with its own threads: its start, an outage, other launchers, and its end."""

import os
import threading

import pytest
import torch

from suresave import CheckpointError
from suresave.mirror import mirroring
from suresave.mirror.mirroring import Mirror
from tests import rigs
from tests.mirror.machines import Machine, names_in, pause, started, words_of

pytestmark = pytest.mark.usefixtures("heard")


def save(folder, step, size=100):
    folder.mkdir(exist_ok=True)
    torch.save({"step": step, "w": torch.randn(size)}, folder / ".a.new")
    os.replace(folder / ".a.new", folder / f"ckpt_{step}.pt")


def wait_for(heard, kind, **details):
    rigs.wait_until(
        lambda: any(e.kind == kind and details.items() <= e.details.items() for e in heard)
    )


def finish(mirror, *, is_hurried=False):
    return mirror.finish("finished", pause, is_hurried=is_hurried)


def test_folder_whose_drive_is_not_there_is_no_empty_mirror(tmp_path):
    with pytest.raises(CheckpointError, match="nothing was started") as caught:
        started(tmp_path / "out", tmp_path / "drive" / "run")
    assert (caught.value.cause, (tmp_path / "drive").exists()) == ("bad-path", False)


def test_folder_on_the_same_disk_gets_a_warning(tmp_path, small_disk, heard):
    Machine(tmp_path, small_disk(1) / "run").start()
    assert not words_of(heard, "mirror-remark")
    Machine(tmp_path).start()
    assert "on the same disk" in words_of(heard, "mirror-remark")


def test_store_that_hangs_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(mirroring, "_REACH_SECONDS", 0.05)
    mirror, over = Mirror(str(tmp_path / "out"), tmp_path / "mirror"), threading.Event()
    mirror._store.list = lambda folder: over.wait() and 1 / 0
    with pytest.raises(CheckpointError, match="does not answer"):
        mirror.start(pause)
    over.set()


@pytest.mark.parametrize("inner", ["out", "out/copy", "."])
def test_mirror_and_folder_must_lie_apart(tmp_path, inner):
    with pytest.raises(CheckpointError, match="one lies inside the other"):
        Mirror(str(tmp_path / "out"), tmp_path / inner)


def test_outage_is_said_once_and_made_good(tmp_path, small_disk, heard, monkeypatch):
    monkeypatch.setattr(mirroring, "_GIVE_UP_SECONDS", 120)
    disk, out = small_disk(4), tmp_path / "out"
    mirror = started(out, disk / "run")
    filler = rigs.fill(disk)
    save(out, 1)
    wait_for(heard, "mirror-outage", cause="disk-full")
    save(out, 2)
    wait_for(heard, "mirror-lag", behind=2)
    filler.unlink()
    assert finish(mirror) is None
    assert names_in(disk / "run") == ["ckpt_1.pt", "ckpt_2.pt"]
    assert words_of(heard, "mirror-outage").count("Training goes on") == 1


def test_end_without_the_newest_upload_is_said(tmp_path, small_disk, heard):
    mirror = started(tmp_path / "out", small_disk(1) / "run")
    save(tmp_path / "out", 1, size=500_000)
    assert finish(mirror).cause == "disk-full"
    assert "ckpt_1.pt" in words_of(heard, "not-mirrored")


def test_last_save_that_is_not_whole_fails_a_finished_run(tmp_path, heard):
    mirror = started(tmp_path / "out", tmp_path / "mirror")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "ckpt_1.pt").write_bytes(b"PK\x03\x04")
    assert finish(mirror).cause == "incomplete-directory"


def test_run_that_was_taken_over_says_so_and_fails(tmp_path, heard):
    mirror = started(tmp_path / "out", tmp_path / "mirror")
    Machine(tmp_path).start()
    save(tmp_path / "out", 1)
    wait_for(heard, "mirror-taken")
    assert (finish(mirror).cause, names_in(tmp_path / "mirror")) == ("file-locked", [])


def test_stopped_run_sends_the_newest_and_names_the_rest(tmp_path, heard):
    mirror = Mirror(str(out := tmp_path / "out"), tmp_path / "mirror")
    mirror._keep_looking = lambda sync: None
    mirror.start(pause)
    for step in (1, 2):
        save(out, step)
    assert finish(mirror, is_hurried=True) is None
    assert names_in(tmp_path / "mirror") == ["ckpt_2.pt"]
    assert "ckpt_1.pt" in words_of(heard, "mirror-remark")


@pytest.mark.parametrize("leader_ends_first", [True, False])
def test_launchers_on_one_disk_upload_each_file_once(tmp_path, heard, leader_ends_first):
    out = tmp_path / "out"
    both = [started(out, tmp_path / "mirror") for _ in range(2)]
    for step, mirror in enumerate(both if leader_ends_first else both[::-1], 1):
        save(out, step)
        assert finish(mirror) is None
    assert sorted(e.details["step"] for e in heard if e.kind == "mirrored") == [1, 2]
    assert not words_of(heard, "mirror-taken")


def test_launcher_in_waiting_does_not_take_the_mirror_back(tmp_path, heard):
    both = [started(tmp_path / "out", tmp_path / "mirror") for _ in range(2)]
    new = Machine(tmp_path).start()
    save(tmp_path / "out", 1)
    assert [finish(mirror).cause for mirror in both] == ["file-locked"] * 2
    new.save("ckpt_2.pt", 2)
    assert names_in(new.catch_up().url) == ["ckpt_2.pt"]


@pytest.mark.stores
@pytest.mark.parametrize("server", ["s3", "azure", "plain_s3"])
def test_bucket_holds_ordinary_files_and_gives_them_back(server, request, tmp_path, heard):
    bucket = request.getfixturevalue(server)
    old = Machine(tmp_path, f"{bucket.url}/runs/7").start()
    for step in (1, 2):
        old.save_trainer_folder(step, size=3_000_000 if step == 2 else 10)
        old.save("last=1 é.ckpt", step)
        old.catch_up()
    old.rotate("checkpoint-1")
    old.catch_up()
    keys = [key.removeprefix("runs/7/") for key in bucket.keys() if ".suresave/rec" not in key]  # noqa: SIM118
    assert sorted(keys) == sorted([*old.steps(), "checkpoint-2/trainer_state.json"])
    assert all(bucket.read(f"runs/7/{key}") == (old.folder / key).read_bytes() for key in keys)
    assert Machine(tmp_path, old.url).start().steps() == old.steps()
    old.save("last=1 é.ckpt", 3)
    assert old.is_taken()
    has_warned = "ignores conditional writes" in words_of(heard, "mirror-remark")
    assert has_warned == (server == "plain_s3")


@pytest.mark.stores
def test_bits_that_flip_on_the_way_down_are_read_again(s3, proxy, tmp_path):
    old = Machine(tmp_path, s3.url).start()
    old.save("last.pt", 1)
    old.catch_up()
    seen = set()

    def flip_each_first_read(request):
        is_read = request.method == "GET" and "list-type" not in str(request.query)
        if is_read and request.path not in seen:
            seen.add(request.path)
            return "flip"
        return None

    proxy.fault = flip_each_first_read
    assert Machine(tmp_path, s3.url).start().steps() == {"last.pt": 1}
    assert {os.path.splitext(path)[1] for path in seen} == {".json", ".pt"}
