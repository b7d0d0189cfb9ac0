"""Old or new, never neither: kills, interrupts and power cuts."""

import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import threading
import time

import psutil
import pytest
import torch

import suresave
from suresave.storage import atomic_file, targets, temporary_files
from suresave.storage.os import system
from suresave.storage.pipeline import FileSink
from tests import rigs
from tests.rigs import linux_only, posix_only
from tests.states import value_in, weights


@pytest.fixture(params=["nameless", "named"])
def either_temporary(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(system, "open_nameless", lambda folder, mode: None)


@pytest.mark.usefixtures("either_temporary")
@pytest.mark.parametrize("background", [False, True])
def test_a_kill_at_any_moment_leaves_the_old_file_or_the_new(background, tmp_path):
    path, state, rng = tmp_path / "last.pt", weights(18), random.Random(0)
    seconds = suresave.save(state, path).seconds
    reported = multiprocessing.RawValue("i", 1)

    def save_forever():
        while True:
            state["weight"].fill_(reported.value + 1)
            suresave.save_async(state, path).result() if background else suresave.save(state, path)
            reported.value += 1

    for _ in range(15):
        before = reported.value
        child = rigs.forked(save_forever)
        rigs.wait_until(lambda before=before: reported.value > before)
        time.sleep(rng.uniform(0, 2 * seconds))  # the random moment
        child.kill()
        child.join()
        assert value_in(path) in (reported.value, reported.value + 1)
    suresave.save(state, path)
    assert os.listdir(tmp_path) == ["last.pt"]


def _open_file_count():
    # On Windows an open file stays in its folder, and psutil lists them by killing slow threads.
    return 0 if os.name == "nt" else len(psutil.Process().open_files())


@pytest.mark.usefixtures("either_temporary")
def test_ctrl_c_keeps_the_previous_file_and_leaves_nothing(tmp_path, monkeypatch):
    suresave.save(weights(1, 1), tmp_path / "a.pt")
    write = FileSink.write

    def interrupted_write(sink, offset, data):
        if not offset:
            signal.raise_signal(signal.SIGINT)
        write(sink, offset, data)

    monkeypatch.setattr(FileSink, "write", interrupted_write)
    files_before = _open_file_count()
    with pytest.raises(KeyboardInterrupt):
        suresave.save(weights(100, 2), tmp_path / "a.pt")
    assert value_in(tmp_path / "a.pt") == 1
    assert os.listdir(tmp_path) == ["a.pt"]
    assert _open_file_count() <= files_before


@posix_only
def test_a_signal_handler_may_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    write = FileSink.write

    def signalled_write(sink, offset, data):
        monkeypatch.setattr(FileSink, "write", write)
        signal.raise_signal(signal.SIGUSR1)
        write(sink, offset, data)

    reports = []
    save = lambda *_: reports.append(suresave.save(weights(30), tmp_path / "a.pt"))  # noqa: E731
    previous = signal.signal(signal.SIGUSR1, save)
    monkeypatch.setattr(FileSink, "write", signalled_write)
    try:
        save()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(reports) >= 2
    assert value_in(tmp_path / "a.pt") == 1


def _value_after_power_cut(tmp_path, save):
    image = rigs.ext4_image(tmp_path / "disk.img", 128)
    with rigs.mounted(tmp_path / "live", "-o", "loop,commit=300", image) as disk:
        torch.save(weights(1, 1), disk / "last.pt")
        subprocess.run(["sync", "--file-system", disk], check=True)
        save(weights(40, 2), disk / "last.pt")
        shutil.copyfile(image, tmp_path / "cut.img")  # only what has reached the device
    with rigs.mounted(tmp_path / "rebooted", "-o", "loop", tmp_path / "cut.img") as disk:
        return value_in(disk / "last.pt")


def _save_to_open_file(state, path):
    with open(path, "wb") as file:
        suresave.save(state, file)


@pytest.mark.parametrize(
    "save",
    [suresave.save, lambda *a: suresave.save_async(*a).result(), _save_to_open_file],
    ids=["blocking", "background", "open file"],
)
def test_a_reported_save_survives_a_power_cut(save, tmp_path):
    assert _value_after_power_cut(tmp_path, save) == 2


def test_the_power_cut_rig_catches_a_missing_flush(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "flush_folder", lambda folder: None)
    assert _value_after_power_cut(tmp_path, suresave.save) == 1


def test_concurrent_writers_of_one_path_leave_one_whole_file(tmp_path):
    def save_often(value):
        for _ in range(5):
            reports.append(suresave.save(weights(9, value), tmp_path / "a.pt"))

    reports = []
    threads = [threading.Thread(target=save_often, args=(value,)) for value in (1, 2, 3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(reports) == 15
    assert value_in(tmp_path / "a.pt") in (1, 2, 3)
    assert os.listdir(tmp_path) == ["a.pt"]


@linux_only
def test_a_file_system_without_preallocation_or_direct_io(mount):
    disk = mount("-t", "ramfs", "ramfs")
    suresave.save(weights(40, 5), disk / "a.pt")
    assert value_in(disk / "a.pt") == suresave.load(disk / "a.pt")["weight"][-1] == 5


class TestSweep:
    def test_a_live_writers_file_stays_and_a_dead_ones_goes(self, tmp_path, monkeypatch):
        monkeypatch.setattr(system, "open_nameless", lambda folder, mode: None)

        def stall():
            atomic_file.AtomicFile(targets.resolve(tmp_path / "a.pt")).reserve(1000)
            signal.pause()

        writer = rigs.forked(stall)
        [temporary] = rigs.wait_until(lambda: os.listdir(tmp_path))
        suresave.save(1, tmp_path / "b.pt")
        assert (tmp_path / temporary).exists()
        writer.kill()
        writer.join()
        suresave.save(1, tmp_path / "b.pt")
        assert os.listdir(tmp_path) == ["b.pt"]

    @posix_only
    def test_a_writer_in_another_container_is_known_by_its_lock(self, tmp_path):
        unseen = tmp_path / f".suresave-{temporary_files._host_tag()}-{os.getpid()}-1-00000000.tmp"
        with open(unseen, "wb") as file:
            system.mark_live(file.fileno())
            temporary_files.sweep(str(tmp_path))
            assert unseen.exists()
        temporary_files.sweep(str(tmp_path))
        assert not unseen.exists()

    def test_another_machines_file_stays_for_a_day(self, tmp_path, monkeypatch):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(socket, "gethostname", lambda: "another")
            elsewhere.setattr(temporary_files, "_host_tag", temporary_files._host_tag.__wrapped__)
            foreign = tmp_path / os.path.basename(temporary_files.new_path(str(tmp_path)))
        foreign.touch()
        temporary_files.sweep(str(tmp_path))
        assert foreign.exists()
        os.utime(foreign, (0, time.time() - 25 * 3600))
        temporary_files.sweep(str(tmp_path))
        assert not foreign.exists()

    def test_no_other_file_is_touched(self, tmp_path):
        names = {".suresave-notes.tmp", "a.pt.tmp", ".a.pt.swp"}
        for name in names:
            (tmp_path / name).touch()
            os.utime(tmp_path / name, (0, 0))
        temporary_files.sweep(str(tmp_path))
        assert set(os.listdir(tmp_path)) == names


class TestWrittenByOtherCode:
    @pytest.fixture
    def target(self, tmp_path):
        torch.save(weights(1, 1), tmp_path / "a.pt")
        return targets.resolve_path(tmp_path / "a.pt")

    @pytest.mark.parametrize("under_its_name", [False, True])
    def test_it_appears_only_at_the_commit(self, target, under_its_name):
        with atomic_file.AtomicFile(target) as file:
            path = file.path_to_write(under_its_name=under_its_name)
            with open(path, "wb") as handle:
                torch.save(weights(1, 2), handle)
            assert (value_in(target.path), path.endswith("a.pt")) == (1, under_its_name)
            assert file.commit()
        assert (value_in(target.path), os.listdir(target.folder)) == (2, ["a.pt"])

    @pytest.mark.parametrize("under_its_name", [False, True])
    def test_an_error_leaves_the_old_file_and_nothing_else(self, target, under_its_name):
        with (
            pytest.raises(AttributeError),
            atomic_file.AtomicFile(target) as file,
            open(file.path_to_write(under_its_name=under_its_name), "wb") as handle,
        ):
            handle.write(b"the start")
            handle.no_such_method()
        assert (value_in(target.path), os.listdir(target.folder)) == (1, ["a.pt"])

    def test_a_commit_survives_a_power_cut(self, tmp_path):
        def save(state, path):
            with atomic_file.AtomicFile(targets.resolve_path(path)) as file:
                torch.save(state, file.path_to_write(under_its_name=True))
                file.commit()

        assert _value_after_power_cut(tmp_path, save) == 2
