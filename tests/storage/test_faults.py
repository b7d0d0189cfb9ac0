"""A mount that drops, a quota, a read-only disk and a cleaner, each in the middle of a run."""

import errno
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

import suresave
from suresave.storage import fault_messages, retries, temporary_files
from suresave.storage.os import system
from tests import mounts, rigs
from tests.rigs import MB, posix_only
from tests.states import value_in, weights
from tests.storage.protected import protected

pytestmark = pytest.mark.filterwarnings("ignore:Saving")


def blocking(state, path):
    return suresave.save(state, path)


def background(state, path):
    return suresave.save_async(state, path).result()


def under_run(state, path):
    error, _ = protected(lambda: torch.save(state, path))
    if error is not None:
        raise error


def failure_of(save, *arguments, **options):
    with pytest.raises(suresave.CheckpointError) as error:
        save(*arguments, **options)
    return error.value


@pytest.fixture(autouse=True)
def between_attempts(monkeypatch):
    """What happens in place of each pause before a retry."""
    actions = []

    def pause(seconds):
        if actions:
            actions.pop(0)()

    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pause))
    return actions


class TestDroppedMount:
    @pytest.fixture
    def drive(self, tmp_path):
        with mounts.rclone(tmp_path) as drive:
            suresave.save(weights(1, 1), drive.point / "a.pt")
            yield drive

    @pytest.mark.parametrize("save", [blocking, background])
    def test_the_retry_works_once_it_is_back(self, save, drive, between_attempts, tmp_path):
        between_attempts += [drive.unmount, drive.mount]
        with mounts.before_chunk(1, drive.kill):
            save(weights(10, 2), drive.point / "a.pt")
        assert os.listdir(tmp_path / "remote") == ["a.pt"]
        assert value_in(tmp_path / "remote/a.pt") == 2

    @pytest.mark.parametrize("how", ["kill", "unmount"])
    def test_if_it_stays_away_the_mount_point_gets_nothing(self, how, drive, tmp_path):
        path, rescue = drive.point / "a.pt", tmp_path / "rescue"
        with mounts.before_chunk(1, getattr(drive, how)):
            error = failure_of(suresave.save, weights(10, 2), path, rescue_dir=rescue)
        assert error.cause == "storage-lost"
        assert re.search(f"{drive.point} .*does not answer", str(error))
        assert [value_in(copy) for copy in rescue.iterdir()] == [2]
        drive.unmount()
        assert failure_of(blocking, 3, path).cause == "storage-lost"
        assert failure_of(blocking, 3, drive.point / "run/a.pt").cause == "storage-lost"
        assert not os.listdir(drive.point)

        drive.mount()
        assert value_in(path) == 1
        suresave.save(weights(1, 4), path)
        assert os.listdir(drive.point) == ["a.pt"]  # the half-written file is gone

    def test_run_does_not_retry_onto_the_disk_below(self, drive):
        def save():
            with mounts.before_chunk(1, drop):
                torch.save(weights(10, 2), drive.point / "a.pt")

        def drop():
            subprocess.run(["umount", "--lazy", drive.point], check=True)

        error, _ = protected(save)
        assert (error.cause, os.listdir(drive.point)) == ("storage-lost", [])

    def test_run_warns_where_a_stock_save_would_go_to_the_disk_below(self, drive):
        drive.unmount()
        _, said = protected(lambda: torch.save(weights(1, 2), drive.point / "a.pt"))
        assert f"{drive.point} is no longer mounted" in said
        assert value_in(drive.point / "a.pt") == 2

    def test_no_rescue_folder_is_made_in_the_mount_point(self, drive, tmp_path):
        drive.unmount()
        rescue = drive.point / "rescue"
        error = failure_of(suresave.save, 1, tmp_path / "missing/a.pt", rescue_dir=rescue)
        assert "The rescue copy failed too" in str(error)
        assert not os.listdir(drive.point)


@posix_only
class TestQuota:
    @pytest.fixture(params=["preallocation", "write", "flush"])
    def quota(self, request, tmp_path, monkeypatch):
        """On the bytes in `tmp_path`. File systems report it at one of three moments."""
        quota = SimpleNamespace(nbytes=10**12)

        def charge(fd, stop):
            growth = stop - os.fstat(fd).st_size
            if sum(path.stat().st_size for path in tmp_path.iterdir()) + growth > quota.nbytes:
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

        def preallocate(fd, offset, nbytes, *, extend):
            if request.param == "preallocation" and offset + nbytes > os.fstat(fd).st_size:
                charge(fd, offset + nbytes)
            return request.param == "preallocation"

        def write(fd, data):
            if any(os.path.samestat(os.fstat(fd), path.stat()) for path in tmp_path.iterdir()):
                charge(fd, os.lseek(fd, 0, os.SEEK_CUR) + len(data))
            return stock_write(fd, data)

        stock_write = os.write
        monkeypatch.setattr(system, "open_nameless", lambda folder, mode: None)
        monkeypatch.setattr(system, "preallocate", preallocate)
        if request.param == "write":
            monkeypatch.setattr(os, "write", write)
        elif request.param == "flush":
            monkeypatch.setattr(system, "flush_file", lambda fd: charge(fd, os.fstat(fd).st_size))
        suresave.save(weights(2, 1), tmp_path / "a.pt")
        return quota

    @pytest.mark.parametrize(
        ("save", "limit_mb", "size_mb"),
        [(blocking, 3, 2), (background, 3, 2), (under_run, 3, 4), (under_run, 1, 2)],
        ids=["blocking", "background", "run, grown", "run, already over"],
    )
    def test_it_is_named_and_the_previous_file_stays(
        self, save, limit_mb, size_mb, quota, tmp_path
    ):
        quota.nbytes = limit_mb * MB
        error = failure_of(save, weights(size_mb, 2), tmp_path / "a.pt")
        assert (error.cause, error.errno) == ("quota-exceeded", errno.EDQUOT)
        assert (os.listdir(tmp_path), value_in(tmp_path / "a.pt")) == (["a.pt"], 1)

    def test_run_overwrites_where_one_copy_fits(self, quota, tmp_path):
        quota.nbytes = 3 * MB
        under_run(weights(2.5, 2), tmp_path / "a.pt")
        assert (os.listdir(tmp_path), value_in(tmp_path / "a.pt")) == (["a.pt"], 2)

    def test_a_pause_ends_when_it_is_raised(self, quota, tmp_path, caplog):
        quota.nbytes = 3 * MB
        pending = suresave.save_async(weights(2, 2), tmp_path / "a.pt", wait_for_space=200)
        rigs.wait_until(lambda: "goes on by itself" in caplog.text)
        quota.nbytes = 5 * MB
        pending.result()
        assert value_in(tmp_path / "a.pt") == 2


@rigs.linux_only
@pytest.mark.parametrize("save", [blocking, background, under_run])
def test_a_disk_that_has_turned_read_only(save, small_disk):
    disk = small_disk(10)
    suresave.save(weights(1, 1), disk / "a.pt")
    mounts.remount(disk, "ro")
    error = failure_of(save, weights(1, 2), disk / "a.pt")
    assert (error.cause, "mounted read-only" in str(error)) == ("permission-denied", True)
    assert value_in(disk / "a.pt") == 1


class TestCleaner:
    @staticmethod
    def clean(folder):
        [temporary] = folder.glob(f"{temporary_files.PREFIX}*")
        temporary.unlink()

    @pytest.mark.parametrize("rig", [mounts.exfat, mounts.cloud_drive])
    @pytest.mark.parametrize("save", [blocking, background])
    def test_in_mid_write_it_costs_one_retry(self, save, rig, tmp_path):
        with rig(tmp_path) as disk:
            suresave.save(weights(1, 1), disk / "a.pt")
            with mounts.before_chunk(1, lambda: self.clean(disk)):
                save(weights(10, 2), disk / "a.pt")
            assert value_in(disk / "a.pt") == 2
            rigs.wait_until(lambda: os.listdir(disk) == ["a.pt"])  # FUSE deletes after the close

    @pytest.mark.parametrize("save", [blocking, background, under_run])
    def test_one_that_strikes_every_time_is_named(self, save, tmp_path, monkeypatch):
        suresave.save(weights(1, 1), tmp_path / "a.pt")
        replace = system.replace
        monkeypatch.setattr(system, "replace", lambda *a: self.clean(tmp_path) or replace(*a))
        error = failure_of(save, weights(1, 2), tmp_path / "a.pt")
        assert (error.cause, "a cleaner or a sync client" in str(error)) == ("storage-lost", True)
        assert (os.listdir(tmp_path), value_in(tmp_path / "a.pt")) == (["a.pt"], 1)


class TestWordsForAFullDisk:
    def test_one_that_is_a_few_blocks_short_is_not_taken_for_a_quota(self, small_disk):
        disk, full = small_disk(5), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        said = fault_messages.explain(
            full, "a.pt", str(disk / "a.pt"), shutil.disk_usage(disk).free
        )
        assert ("own records" in said.facts, said.advice) == (True, "Free 1.0 MB.")

    def test_they_tell_the_room_at_the_failure_and_not_after_the_rescue(self, small_disk, tmp_path):
        filler = rigs.fill(disk := small_disk(20), leaving_bytes=2 * MB)
        with mounts.before_chunk(0, filler.unlink):
            error = failure_of(suresave.save, weights(5), disk / "a.pt", rescue_dir=tmp_path)
        assert " has 2.0 MB free" in str(error)
