"""Small new files in a burst, which take a short way to the disk."""

import os
import signal
import stat
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import suresave
from suresave import events
from suresave.integrations import installation
from suresave.storage.os import system
from tests import rigs
from tests.storage.protected import protected

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs nameless files")

SAMPLE = torch.arange(2500.0)


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def begin_a_burst():
    system.flush_file = lambda fd: None  # for speed alone
    os.mkdir("first")
    for number in range(101):
        torch.save(number, f"first/{number}.pt")


def in_a_burst(function, **options):
    return protected(lambda: begin_a_burst() or function(), **options)


@pytest.mark.parametrize("options", [{}, {"keep": {"step_*.pt": 1}}, {"strict": True}], ids=str)
def test_it_is_counted_and_is_the_file_of_any_save_without_a_temporary_name(options):
    states = {"large.pt": {"x": torch.ones(200_000), "y": 1}, "small.pt": SAMPLE}

    def program():
        system.replace = None
        os.umask(0o027)
        for name, state in states.items():
            torch.save(state, name)
        return installation._run.log.tallied()

    assert in_a_burst(program, **options)[0] == 3
    assert sorted(os.listdir()) == ["first", *states]
    for name, state in states.items():
        suresave.save(state, "ordinary.pt")
        assert Path(name).read_bytes() == Path("ordinary.pt").read_bytes()
        assert zipfile.ZipFile(name).testzip() is None
        assert stat.S_IMODE(os.stat(name).st_mode) == 0o640


def test_links_empty_files_and_open_handles_fare_as_with_stock():
    def program():
        os.symlink("real.pt", "link.pt")
        Path("empty.pt").touch(0o600)
        with open("held.pt", "xb+") as held:
            for name in ("link.pt", "empty.pt", "held.pt"):
                torch.save(SAMPLE, name)
            assert torch.load(held).equal(SAMPLE)
        torch.save(SAMPLE, "own.pt", pickle_protocol=3)
        safetensors.torch.save_file({"x": SAMPLE}, "x.safetensors")
        return installation._run.log.tallied()

    assert in_a_burst(program)[0] == 6
    assert os.readlink("link.pt") == "real.pt"
    assert stat.S_IMODE(os.stat("empty.pt").st_mode) == 0o600
    assert all(torch.load(name).equal(SAMPLE) for name in ("real.pt", "empty.pt"))
    assert safetensors.torch.load_file("x.safetensors")["x"].equal(SAMPLE)


def test_a_state_is_checked_as_in_any_save():
    def program():
        torch.save({"x": SAMPLE, "f": lambda: 0}, "dropped.pt")
        (hollow := SAMPLE.clone()).untyped_storage().resize_(0)
        torch.save(hollow, "hollow.pt")

    error, said = in_a_burst(program)
    assert error.cause == "hollow-tensor"
    assert "f (function) cannot be pickled" in said
    assert sorted(os.listdir()) == ["dropped.pt", "first"]


@pytest.mark.parametrize("room_bytes", [0, 4096])
def test_a_full_disk_is_named_and_leaves_no_cut_file(small_disk, room_bytes):
    rigs.fill(disk := small_disk(1), room_bytes)
    error, _ = in_a_burst(lambda: torch.save(SAMPLE, disk / "sample.pt"))
    assert error.cause == "disk-full"
    assert os.listdir(disk) == ["filler"]


def test_a_full_disk_pauses_it(small_disk):
    filler = rigs.fill(disk := small_disk(1))

    def program():
        suresave.install(wait_for_space=60)
        events.listeners.append(lambda event: event.kind == "paused" and filler.unlink())
        torch.save(SAMPLE, disk / "sample.pt")

    in_a_burst(program)
    assert torch.load(disk / "sample.pt").equal(SAMPLE)


def test_a_mount_that_has_gone_is_told_of(tmp_path):
    def program():
        with rigs.mounted(tmp_path / "drive", "-t", "tmpfs", "tmpfs") as drive:
            torch.save(SAMPLE, drive / "1.pt")
        torch.save(SAMPLE, drive / "2.pt")

    rigs.require_root("mount")
    assert "drive is no longer mounted" in in_a_burst(program)[1]


@pytest.mark.parametrize(
    ("number", "left"), [(signal.SIGTERM, ["first", "sample.pt"]), (signal.SIGKILL, ["first"])]
)
def test_a_request_to_stop_waits_for_it_and_a_kill_leaves_nothing(number, left):
    write = os.write

    def signalled_write(fd, data):
        os.write = write
        os.kill(os.getpid(), number)
        return write(fd, data)

    def program():
        suresave.install()
        begin_a_burst()
        installation._run.log.remove()  # as no exit hook will
        os.write = signalled_write
        torch.save(SAMPLE, "sample.pt")
        rigs.wait_until(lambda: False, 10)

    (child := rigs.forked(program)).join()
    assert (child.exitcode, sorted(os.listdir())) == (-number, left)
