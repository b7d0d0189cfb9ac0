"""A Checkpointer on awkward mounts, and on a disk that fails in the middle of a run."""

import errno
import multiprocessing
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest

import suresave
from suresave import Best, Checkpointer, Last
from suresave.checkpointer.directory import LOCK_NAME
from suresave.storage import writer
from suresave.storage.os import system
from tests import mounts, rigs
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, Training, resume, steps_in
from tests.distributed.jobs import Sharded, leftovers, notices, run_ranks

pytestmark = [needs_checkpointer, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _retries_without_a_pause(monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_PAUSES_SECONDS", (1e-6,) * 3)


def cause_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except suresave.CheckpointError as error:
        return error.cause
    return None


def is_locked(folder):
    return rigs.in_child(lambda: cause_of(resume, folder, Tiny().state)) == "file-locked"


def resumed_value(folder, megabytes=0.001):
    tiny = Tiny(megabytes)
    assert resume(folder, tiny.state) == tiny.value
    return tiny.value


@pytest.mark.parametrize("rig", mounts.AWKWARD)
class TestAwkwardMounts:
    def test_it_saves_rotates_and_resumes_bit_for_bit(self, rig, tmp_path):
        with rig(tmp_path) as disk:
            for total, background in ((4, True), (9, False), (14, True)):
                result = Training().run(disk / "run", total, keep=2, background=background)
            assert (steps_in(disk / "run"), leftovers(disk / "run")) == ([12, 14], [])
        assert result == Training().run_without_checkpoints(14)

    def test_a_late_metric_is_recorded_and_the_folder_locked(self, rig, tmp_path):
        with rig(tmp_path) as disk:
            keep, tiny = [Last(1), Best("val")], Tiny()
            with Checkpointer(disk, tiny.state, every=1, keep=keep) as checkpoints:
                tiny.train(checkpoints, [1, 2])
                checkpoints.save(2, {"val": 1})
                checkpoints.wait()
                assert is_locked(disk)
            tiny.run(disk, 4, keep=keep)
            assert (steps_in(disk), leftovers(disk)) == ([2, 4], [])

    def test_shards_resume_or_are_refused_at_step_1(self, rig, tmp_path):
        def job(rank):
            if rig is mounts.fat32:  # fusefat loses the files of a folder that is renamed
                return cause_of(Sharded(rank).run, disk, 1, every=9)
            straight = Sharded(rank).run(tmp_path / "straight", 7)
            for total in (3, 7):
                stopped = Sharded(rank).run(disk, total, keep=2)
            return stopped.resumed_at, stopped.whole() == straight.whole()

        with rig(tmp_path) as disk:
            outcome, steps = ("rename-refused", []) if rig is mounts.fat32 else ((3, True), [6, 7])
            assert run_ranks(2, job) == [outcome] * 2
            assert (steps_in(disk), leftovers(disk)) == (steps, [])


class TestNoInodes:
    def test_they_are_named_when_the_folder_cannot_be_made(self, small_disk):
        with pytest.raises(suresave.CheckpointError, match="no inodes left") as error:
            Tiny().run(small_disk(10, "nr_inodes=1") / "run", 1)
        assert error.value.cause == "disk-full"

    def test_rotation_gets_by_with_a_few(self, small_disk):
        # The root, the lock, two that are kept, and two for the new one while it gets its name.
        Tiny().run(disk := small_disk(10, "nr_inodes=6"), 9, keep=2, on_failure="raise")
        assert (steps_in(disk), resumed_value(disk)) == ([8, 9], 9)

    def test_a_run_resumes_without_any(self, small_disk):
        Tiny().run(disk := small_disk(10, "nr_inodes=6"), 2)
        for name in "ab":
            (disk / name).touch()
        assert resumed_value(disk) == 2


@pytest.mark.parametrize("background", [True, False])
class TestInMidRun:
    @staticmethod
    def run(folder, background, caplog, fail, mend):
        """Step 2 fails, and step 3 works. Returns what was said."""
        tiny, options = Tiny(9), {"every": 1, "keep": 1, "background": background}
        with Checkpointer(folder, tiny.state, **options) as checkpoints:
            tiny.train(checkpoints, [1])
            checkpoints.wait()
            with fail():
                tiny.train(checkpoints, [2])
                checkpoints.wait()
            mend()
            shutil.copy(folder / "step-00000001.pt", folder.parent / "previous.pt")
            tiny.train(checkpoints, [3])
            checkpoints.wait()
            assert is_locked(folder)
        assert suresave.load(folder.parent / "previous.pt")["model"]["weight"].eq(1).all()
        assert (steps_in(folder), leftovers(folder), resumed_value(folder, 9)) == ([3], [], 3)
        assert "Step 2 was NOT saved" in caplog.text
        assert "The last good checkpoint is " in caplog.text
        return caplog.text

    @pytest.mark.parametrize("how", ["kill", "unmount"])
    def test_a_dropped_mount(self, how, background, tmp_path, caplog):
        def mend():
            drive.unmount()
            assert not os.listdir(drive.point)
            drive.mount()

        with mounts.rclone(tmp_path) as drive:
            fail = lambda: mounts.before_chunk(1, getattr(drive, how))  # noqa: E731
            said = self.run(drive.point / "run", background, caplog, fail, mend)
        assert re.search(f"{drive.point} .*does not answer", said)

    def test_no_inodes(self, background, small_disk, caplog):
        def fail():
            for number in range(os.statvfs(disk).f_favail):
                (disk / f"other{number}").touch()
            return nullcontext()

        def mend():
            for other in disk.glob("other*"):
                other.unlink()

        disk = small_disk(40, "nr_inodes=9")
        assert "no inodes left" in self.run(disk / "run", background, caplog, fail, mend)

    @rigs.posix_only
    def test_a_quota(self, background, tmp_path, caplog):
        over = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        fail = lambda: mock.patch.object(system, "preallocate", side_effect=over)  # noqa: E731
        assert "quota" in self.run(tmp_path / "run", background, caplog, fail, lambda: None)

    def test_a_folder_that_has_turned_read_only(self, background, tmp_path, caplog):
        # A mount over the folder, as the lock's open file keeps its own from turning read-only.
        folder = tmp_path / "run"
        fail = lambda: rigs.mounted(folder, "--bind", "-o", "ro", folder)  # noqa: E731
        assert "read-only" in self.run(folder, background, caplog, fail, lambda: None)

    @rigs.posix_only  # Windows does not let the lock's file go
    def test_a_cleaner_that_takes_the_whole_folder(self, background, tmp_path, caplog):
        tiny, folder = Tiny(9), tmp_path / "run"
        with Checkpointer(folder, tiny.state, every=1, background=background) as checkpoints:
            tiny.train(checkpoints, [1])
            checkpoints.wait()
            shutil.rmtree(folder)
            tiny.train(checkpoints, [2])
            checkpoints.wait()
            assert is_locked(folder)
        assert (sorted(os.listdir(folder)), "NOT saved" in caplog.text) == (
            [LOCK_NAME, "step-00000002.pt"],
            False,
        )


def test_shards_that_a_dropped_mount_cut_short_are_cleared_by_the_next_save(tmp_path):
    def job(rank):
        said, sharded = notices(), Sharded(rank)
        with Checkpointer(folder, sharded.state, every=1, background=False) as checkpoints:
            for step in (1, 2, 3):
                sharded.train()
                with mounts.before_chunk(0, drop) if (rank, step) == (1, 2) else nullcontext():
                    checkpoints.step(step)
                if step == 2:
                    has_failed[rank] = True
                    rigs.wait_until(lambda: is_back.value)
        return "failed or went away" in "".join(said) or said

    def drop():
        os.kill(drive.pid, signal.SIGKILL)

    def mend():
        rigs.wait_until(lambda: all(has_failed))
        drive.unmount()
        drive.mount()
        is_back.value = True

    has_failed, is_back = multiprocessing.RawArray("b", 2), multiprocessing.RawValue("b", False)
    with mounts.rclone(tmp_path) as drive, ThreadPoolExecutor() as pool:
        folder = drive.point / "run"
        pool.submit(mend)
        assert run_ranks(2, job) == [True, True]
        assert (steps_in(folder), leftovers(folder)) == ([1, 3], [])


@rigs.linux_only
def test_a_cleaner_that_takes_unfinished_shards_is_named(tmp_path):
    def job(rank):
        said, sharded = notices(), Sharded(rank)
        with Checkpointer(tmp_path, sharded.state, every=1, background=False) as checkpoints:
            for step in (1, 2, 3):
                sharded.train()
                with mounts.before_chunk(0, clean) if step == 2 else nullcontext():
                    checkpoints.step(step)
        return "Step 2 was NOT saved" in "".join(said) and "away from .suresave-*" in "".join(said)

    def clean():
        [staging] = tmp_path.glob(".suresave-shards-*")
        shutil.rmtree(staging)

    assert run_ranks(1, job) == [True]
    assert (steps_in(tmp_path), leftovers(tmp_path)) == ([1, 3], [])


def test_a_resume_from_an_unmounted_drive_does_not_start_afresh(tmp_path):
    with mounts.rclone(tmp_path) as drive:
        Tiny().run(drive.point / "run", 2)
        drive.unmount()
        assert cause_of(resume, drive.point / "run", Tiny().state) == "storage-lost"
        assert not os.listdir(drive.point)


@rigs.linux_only
def test_a_read_only_folder_is_refused_at_once(small_disk):
    Tiny().run(disk := small_disk(10), 2)
    mounts.remount(disk, "ro")
    with pytest.raises(OSError, match="mounted read-only") as error:
        Checkpointer(disk, Tiny().state, every=1)
    assert error.value.cause == "permission-denied"


@rigs.posix_only
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    no_locks = OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=no_locks))
    Tiny().run(tmp_path, 2)
    assert ("has no locks" in caplog.text, steps_in(tmp_path)) == (True, [1, 2])


@rigs.posix_only
def test_a_dead_link_with_a_checkpoints_name_is_moved_aside(tmp_path):
    Tiny().run(tmp_path, 1)
    (tmp_path / "step-00000002.pt").symlink_to("gone")
    Tiny().run(tmp_path, 2)
    assert [os.readlink(path) for path in tmp_path.glob("*.moved-*")] == ["gone"]
    assert (resumed_value(tmp_path), (tmp_path / "gone").exists()) == (2, False)
