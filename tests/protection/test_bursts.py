"""Small new files in a burst, which take a short way to the disk."""

import os
import signal
import stat
import sys
from pathlib import Path

import pytest
import torch

import suresave
from suresave import events
from suresave.integrations import installation
from suresave.protection import pending
from suresave.storage.os import system
from tests import rigs
from tests.storage.protected import protected

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs nameless files")

SAMPLE = torch.arange(2500.0)


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(state, path):
    """All through one line, as in a pipeline."""
    torch.save(state, path)


def begin_a_burst(folder):
    system.flush_file = lambda fd: None  # for speed alone
    for number in range(101):
        save(number, name := os.path.join(folder, "first.pt"))
        with pending.own_calls():
            os.remove(name)


def in_a_burst(function, folder="", **options):
    return protected(lambda: begin_a_burst(folder) or function(), **options)


@pytest.mark.parametrize("options", [{}, {"keep": {"step_*.pt": 1}}, {"strict": True}], ids=str)
def test_it_is_counted_and_gets_no_temporary_name(options):
    def program():
        system.replace = None
        os.umask(0o027)
        save({"x": torch.ones(200_000)}, Path("longer.pt"))
        save(SAMPLE, "shorter.pt")
        return installation._run.log.tallied()

    assert in_a_burst(program, **options)[0] == 3
    assert sorted(os.listdir()) == ["longer.pt", "shorter.pt"]
    assert suresave.load("longer.pt")["x"].all() and suresave.load("shorter.pt").equal(SAMPLE)
    assert stat.S_IMODE(os.stat("shorter.pt").st_mode) == 0o640


def test_a_checkpoint_among_them_is_protected_as_any_other():
    def program():
        for step in (1, 2):
            save(torch.ones(300_000), f"large_{step}.pt")
            save(SAMPLE, f"sample_{step}.pt")
            save({"weight": SAMPLE}, f"step_{step}.pt")
        save(1, "sample_3.pt")
        save(2, "sample_3.pt")
        return [os.path.basename(each["path"]) for each in installation._run.log.of_kind("saved")]

    saved, _ = in_a_burst(program, keep={"step_*.pt": 1})
    assert saved[100:] == ["large_1.pt", "step_1.pt", "large_2.pt", "step_2.pt", "sample_3.pt"]
    assert torch.load("large_2.pt").all() and torch.load("sample_3.pt") == 2


@pytest.mark.parametrize("kind", ["link", "empty", "held"])
def test_a_name_that_is_taken_fares_as_with_stock(kind):
    def program():
        if kind == "link":
            os.symlink("real.pt", "a.pt")
        else:
            Path("a.pt").touch(0o600)
        with open("a.pt" if kind == "held" else os.devnull, "rb") as held:
            save(SAMPLE, "a.pt")
            return torch.load(held if kind == "held" else "a.pt").equal(SAMPLE)

    assert in_a_burst(program)[0] is True
    assert os.path.islink("a.pt") or stat.S_IMODE(os.stat("a.pt").st_mode) == 0o600
    assert os.path.islink("a.pt") == (kind == "link")


def test_an_unpicklable_value_is_dropped_and_named():
    _, said = in_a_burst(lambda: save({"x": SAMPLE, "f": lambda: 0}, "dropped.pt"))
    assert "f (function) cannot be pickled" in said
    assert torch.load("dropped.pt")["f"] is None


def test_what_a_signal_handler_raises_reaches_the_program():
    class Slow:
        def __reduce__(self):
            signal.setitimer(signal.ITIMER_REAL, 0.001 * (not times))
            times.append(1)
            rigs.wait_until(lambda: times[1:], 10)
            return int, ()

    def time_is_up(number, frame):
        raise TimeoutError

    def program():
        signal.signal(signal.SIGALRM, time_is_up)
        with pytest.raises(TimeoutError):
            save(Slow(), "a.pt")

    times = []
    in_a_burst(program)
    assert os.listdir() == []


@pytest.mark.parametrize("room_bytes", [0, 4096])
def test_a_full_disk_is_named_and_leaves_no_cut_file(small_disk, room_bytes):
    def program():
        rigs.fill(disk, room_bytes)
        save(SAMPLE, disk / "sample.pt")

    error, _ = in_a_burst(program, disk := small_disk(1))
    assert error.cause == "disk-full"
    assert os.listdir(disk) == ["filler"]


def test_a_full_disk_pauses_it(small_disk):
    def program():
        suresave.install(wait_for_space=60)
        filler = rigs.fill(disk)
        events.listeners.append(lambda event: event.kind == "paused" and filler.unlink())
        save(SAMPLE, disk / "sample.pt")

    in_a_burst(program, disk := small_disk(1))
    assert torch.load(disk / "sample.pt").equal(SAMPLE)


def test_a_mount_that_has_gone_is_told_of(tmp_path):
    def program():
        with rigs.mounted(tmp_path / "drive", "-t", "tmpfs", "tmpfs") as drive:
            begin_a_burst(drive)
            save(SAMPLE, drive / "1.pt")
        save(SAMPLE, drive / "2.pt")

    rigs.require_root("mount")
    assert "drive is no longer mounted" in protected(program)[1]


def test_a_kill_in_mid_write_leaves_nothing():
    def killed_write(fd, data):
        write(fd, data[:100])
        os.kill(os.getpid(), signal.SIGKILL)

    def program():
        suresave.install()
        begin_a_burst("")
        installation._run.log.remove()  # as no exit hook will
        os.write = killed_write
        save(SAMPLE, "sample.pt")

    write = os.write
    (child := rigs.forked(program)).join()
    assert (child.exitcode, os.listdir()) == (-signal.SIGKILL, [])
