"""Full disks, limits and passing faults."""

import errno
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import suresave
from suresave import saving
from suresave.storage import atomic_file, faults, volumes, writer
from suresave.storage.os import system
from suresave.storage.pipeline import FileSink
from tests import rigs
from tests.rigs import MB, posix_only
from tests.states import value_in, weights


def failure_of(*arguments, **options):
    with pytest.raises(suresave.CheckpointError) as error:
        suresave.save(*arguments, **options)
    return error.value


def failing(function, errors):
    """`function`, but its first calls raise these."""
    errors = list(errors)

    def call(*arguments):
        if errors:
            raise errors.pop(0)
        return function(*arguments)

    return call


def os_error(code, winerror=None):
    error = OSError(code, os.strerror(code))
    if winerror:
        error.winerror = winerror
    return error


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_PAUSES_SECONDS", (0.001,) * 3)
    monkeypatch.setattr(atomic_file, "_LOCKED_PAUSES_SECONDS", (0.001,) * 5)


def test_a_full_disk_is_found_before_the_first_byte(small_disk, monkeypatch):
    disk = small_disk(40)
    for step in (1, 2, 3):
        suresave.save(weights(10, step), disk / f"step-{step}.pt")
    monkeypatch.delattr(FileSink, "write")
    error = failure_of(weights(25), disk / "step-3.pt")

    assert (error.cause, error.errno) == ("disk-full", errno.ENOSPC)
    assert isinstance(error, OSError)
    volume = disk.anchor if os.name == "nt" else disk
    assert f"It needs 25.0 MB and {volume} has 10.0 MB free." in str(error)
    assert f"3 earlier checkpoints in {disk} take 30.0 MB" in str(error)
    assert "the previous file is unchanged.\nFree 15.0 MB." in str(error)
    assert "one copy" not in str(error)
    assert value_in(disk / "step-3.pt") == 3
    assert len(os.listdir(disk)) == 3


def test_room_for_one_copy_but_not_two_is_said_just_so(small_disk):
    disk = small_disk(30)
    suresave.save(weights(20, 1), disk / "last.pt")
    assert "room for one copy but not two" in str(failure_of(weights(20, 2), disk / "last.pt"))
    assert value_in(disk / "last.pt") == 1


def test_a_failed_reservation_on_ext4_gives_its_blocks_back(mount, tmp_path):
    disk = mount("-o", "loop", rigs.ext4_image(tmp_path / "disk.img", 40))
    free = volumes.free_bytes(disk)
    assert failure_of(weights(60), disk / "a.pt").cause == "disk-full"
    with open(disk / "b.pt", "wb") as file:
        assert failure_of(weights(60), file).cause == "disk-full"
    assert volumes.free_bytes(disk) > free - 20_000


@pytest.mark.parametrize("free_space_lies", [False, True])
def test_a_full_disk_without_preallocation(free_space_lies, small_disk, monkeypatch):
    disk = small_disk(30)
    suresave.save(weights(10, 1), disk / "a.pt")
    monkeypatch.setattr(system, "preallocate", lambda *arguments, extend: False)
    if free_space_lies:
        monkeypatch.setattr(volumes, "free_bytes", lambda folder: 10**12)
    else:
        monkeypatch.delattr(FileSink, "write")
    error = failure_of(weights(35, 2), disk / "a.pt")
    assert error.cause == "disk-full"
    assert ("shows 1.0 TB free, and refused it" in str(error)) == free_space_lies
    assert value_in(disk / "a.pt") == 1
    assert os.listdir(disk) == ["a.pt"]


def test_no_inodes_left(small_disk):
    disk = small_disk(10, "nr_inodes=2")
    suresave.save(weights(1, 1), disk / "a.pt")
    assert "no inodes left" in str(failure_of(weights(1, 2), disk / "a.pt"))
    assert value_in(disk / "a.pt") == 1


@pytest.mark.parametrize("preallocates", [True, False])
def test_an_open_file_is_rewound_so_that_a_retry_works(preallocates, small_disk, monkeypatch):
    disk = small_disk(30)
    filler = rigs.fill(disk, leaving_bytes=12 * MB)
    if not preallocates:
        monkeypatch.setattr(volumes, "reserve", lambda *arguments, extend: False)
    with open(disk / "a.pt", "wb") as file:
        assert failure_of(weights(20), file).cause == "disk-full"
        assert file.tell() == (disk / "a.pt").stat().st_size == 0
        filler.unlink()
        suresave.save(weights(20, 2), file)
    assert value_in(disk / "a.pt") == 2


def test_the_rescue_folder_gets_a_copy_that_is_not_passed_off_as_the_save(small_disk, tmp_path):
    disk, rescue = small_disk(5), tmp_path / "rescue"
    errors = [failure_of(weights(9, n), disk / "last.pt", rescue_dir=rescue) for n in (1, 2)]
    copies = [Path(re.search(r"A whole copy is at (.*)\.", str(error))[1]) for error in errors]
    assert [value_in(copy) for copy in copies] == [1, 2]
    assert all(copy.parent == rescue and copy.name.startswith("last.rescued-") for copy in copies)
    assert not os.listdir(disk)


def test_a_rescue_that_fails_does_not_hide_the_first_cause(small_disk, tmp_path):
    error = failure_of(weights(9), tmp_path / "missing/a.pt", rescue_dir=small_disk(5))
    assert error.cause == "bad-path"
    assert "The rescue copy failed too" in str(error)


def test_the_rescue_folder_is_left_alone_when_all_is_well(tmp_path):
    suresave.save(1, tmp_path / "a.pt", rescue_dir=tmp_path / "rescue")
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.filterwarnings("ignore:Saving")
def test_a_pause_says_what_is_needed_and_ends_once_there_is_room(small_disk, tmp_path, caplog):
    disk, rescue = small_disk(30), tmp_path / "rescue"
    filler = rigs.fill(disk, leaving_bytes=4 * MB)
    with ThreadPoolExecutor() as pool:
        options = {"wait_for_space": 200, "rescue_dir": rescue}
        save = pool.submit(suresave.save, weights(10, 7), disk / "a.pt", **options)
        rigs.wait_until(lambda: "goes on by itself" in caplog.text)
        assert "Free 6.0 MB." in caplog.text
        assert [value_in(copy) for copy in rescue.iterdir()] == [7]
        filler.unlink()
        assert "A whole copy is at" in save.result().warnings[0]
    assert value_in(disk / "a.pt") == 7


def test_retries_share_one_budget_for_each_spell(small_disk, caplog):
    disk = small_disk(20)

    def pauses_of_three_tries():
        caplog.clear()
        filler = rigs.fill(disk, leaving_bytes=2 * MB)
        for _ in range(3):
            assert "is used up" in str(failure_of(weights(5), disk / "a.pt", wait_for_space=0.5))
            suresave.save(1, disk / "small.pt")  # which does not end the spell
        filler.unlink()
        return caplog.text.count("goes on by itself")

    assert pauses_of_three_tries() == 1
    suresave.save(weights(5), disk / "a.pt")
    assert pauses_of_three_tries() == 1


@posix_only
def test_a_pause_stays_below_the_process_groups_timeout(tmp_path):
    def wait_in_a_job():
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", timedelta(seconds=40), world_size=1, rank=0
        )
        return saving.make_policy(3600, None).wait_seconds

    assert 0 < rigs.in_child(wait_in_a_job) < 40
    assert saving.make_policy(3600, None).wait_seconds == 3600


@posix_only
def test_a_file_size_limit(tmp_path):
    import resource

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * MB, 5 * MB))
        return failure_of(weights(9), tmp_path / "a.pt").cause

    assert rigs.in_child(limited) == "file-too-large"
    assert not os.listdir(tmp_path)


@posix_only
@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "words"),
    [(0o555, 0o666, "creates a new file in"), (0o777, 0o444, "is read-only")],
)
def test_permissions_are_respected_and_named(folder_mode, file_mode, words):
    with tempfile.TemporaryDirectory() as folder:
        path = suresave.save(weights(1, 1), Path(folder, "a.pt")).path
        path.chmod(file_mode)
        os.chmod(folder, folder_mode)

        def as_an_ordinary_user():
            if os.geteuid() == 0:
                os.setuid(rigs.NOBODY)
            return failure_of(weights(1, 2), path)

        error = rigs.in_child(as_an_ordinary_user)
        assert isinstance(error, PermissionError)
        assert (error.cause, words in str(error)) == ("permission-denied", True)
        assert value_in(path) == 1


def test_a_read_only_mount(small_disk):
    error = failure_of(1, small_disk(1, "ro") / "a.pt")
    assert (error.cause, "mounted read-only" in str(error)) == ("permission-denied", True)


@pytest.mark.usefixtures("quick_retries")
@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize(
    ("owner", "step"),
    [(FileSink, "write"), (system, "flush_file"), (system, "replace"), (system, "flush_folder")],
    ids=["write", "flush", "rename", "flush folder"],
)
def test_a_passing_fault_is_retried(owner, step, code, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, step, failing(getattr(owner, step), [os_error(code)] * 2))
    suresave.save(weights(20, 2), tmp_path / "a.pt")
    assert value_in(tmp_path / "a.pt") == 2
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.usefixtures("quick_retries")
def test_after_a_failed_flush_everything_is_written_again(tmp_path, monkeypatch):
    offsets, write = [], FileSink.write
    monkeypatch.setattr(FileSink, "write", lambda *a: offsets.append(a[1]) or write(*a))
    monkeypatch.setattr(system, "flush_file", failing(system.flush_file, [os_error(errno.EIO)]))
    suresave.save(weights(1), tmp_path / "a.pt")
    assert offsets == [0, 0]


@pytest.mark.usefixtures("quick_retries")
@pytest.mark.parametrize(
    ("owner", "step", "fault", "cause"),
    [
        (FileSink, "write", os_error(errno.EIO), "storage-lost"),
        (FileSink, "write", os_error(errno.EDQUOT), "quota-exceeded"),
        (system, "replace", os_error(errno.EACCES, winerror=32), "file-locked"),
        (system, "replace", os_error(errno.EXDEV), "rename-refused"),
    ],
)
def test_a_lasting_fault_keeps_its_cause(owner, step, fault, cause, tmp_path, monkeypatch):
    suresave.save(weights(1, 1), tmp_path / "a.pt")
    monkeypatch.setattr(owner, step, failing(None, [fault] * 99))
    error = failure_of(weights(20, 2), tmp_path / "a.pt")
    assert (error.cause, error.errno) == (cause, fault.errno)
    assert value_in(tmp_path / "a.pt") == 1
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.usefixtures("quick_retries")
def test_a_sharing_violation_is_waited_out(tmp_path, monkeypatch):
    violations = [os_error(errno.EACCES, winerror=code) for code in (5, 32, 5)]
    monkeypatch.setattr(system, "replace", failing(system.replace, violations))
    suresave.save(weights(1, 2), tmp_path / "a.pt")
    assert value_in(tmp_path / "a.pt") == 2


@posix_only
def test_short_writes_are_completed(tmp_path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:1_000_001], at))
    suresave.save(weights(40, 3), tmp_path / "a.pt")
    assert value_in(tmp_path / "a.pt") == 3


def test_a_file_that_cannot_be_flushed_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "flush_file", failing(None, [os_error(errno.EINVAL)] * 2))
    with pytest.warns(UserWarning, match="cannot be told to flush"):
        suresave.save(1, tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (os_error(errno.ENOSPC, winerror=112), "disk-full"),
        (os_error(errno.EINVAL, winerror=1816), "quota-exceeded"),
        (os_error(errno.ENOTCONN), "storage-lost"),
        (OSError(errno.EINVAL, "Invalid argument", "a:b"), "bad-path"),
    ],
)
def test_causes_of_errors_that_this_system_does_not_make(error, cause):
    assert faults.cause_of(error) == cause
