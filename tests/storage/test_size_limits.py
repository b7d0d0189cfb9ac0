"""A file that no amount of free space would let through is refused before its first byte."""

import errno
import os
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import suresave
from suresave.policy import rehearsal
from suresave.storage import targets, volumes
from suresave.storage.os import system
from suresave.storage.pipeline import FileSink
from tests import mounts, rigs
from tests.rigs import MB, posix_only
from tests.states import value_in, weights
from tests.storage.protected import protected

FOUR_GIB = 1 << 32


def huge(nbytes=FOUR_GIB):
    return {"weight": torch.empty(nbytes, dtype=torch.uint8)}  # untouched, it takes no memory


def rehearsal_error(nbytes, folder):
    try:
        return rehearsal.try_the_disk(
            targets.resolve_path(folder / "a.pt"), nbytes, renames_file=False
        )
    except suresave.CheckpointError as error:
        return error


class TestFat32:
    @pytest.fixture
    def disk(self, tmp_path):
        """With room for the file. Nothing may be written to it."""
        with mounts.fat32(tmp_path, 5000) as point:
            suresave.save(weights(0.1, 1), point / "a.pt")
            used = (tmp_path / "fat32.img").stat().st_blocks * 512
            yield point
            assert (os.listdir(point), value_in(point / "a.pt")) == (["a.pt"], 1)
        assert (tmp_path / "fat32.img").stat().st_blocks * 512 < used + 100_000

    def test_a_save_says_so(self, disk):
        with pytest.raises(suresave.CheckpointError) as error:
            suresave.save(huge(), disk / "a.pt")
        assert (error.value.cause, error.value.errno) == ("file-too-large", errno.EFBIG)
        assert f"{disk} is FAT32, where a file ends at 4 GiB" in str(error.value)

    def test_an_open_file_counts_what_it_holds_already(self, disk):
        with open(disk / "a.pt", "ab") as file, pytest.raises(OSError, match="is FAT32"):
            suresave.save(huge(FOUR_GIB - 50_000), file)

    def test_a_rehearsal_knows_the_limit_to_the_byte(self, disk):
        assert rehearsal_error(FOUR_GIB - 1, disk) is None
        assert rehearsal_error(FOUR_GIB, disk).cause == "file-too-large"

    @pytest.mark.slow
    def test_run_neither_overwrites_nor_waits(self, disk, tmp_path):
        script = f"import torch; torch.save(torch.empty({FOUR_GIB // 4}), '{disk}/a.pt')"
        result = rigs.run_protected(tmp_path, script, expect=1)
        assert "1 failed (file-too-large)" in result.stderr


def test_exfat_has_no_such_limit(tmp_path):
    with mounts.exfat(tmp_path, 5000) as disk:
        assert rehearsal_error(FOUR_GIB, disk) is None


@pytest.mark.parametrize("kind", ["vfat", "msdos"])
def test_the_kernels_fat_drivers_are_known_by_name(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "_NAME_IS_PROOF", True)
    monkeypatch.setattr(volumes, "kind_of", lambda folder: kind)
    assert rehearsal_error(FOUR_GIB, tmp_path).cause == "file-too-large"


@pytest.mark.parametrize(
    ("kind", "refuses", "cause"),
    [("FAT32", True, "file-too-large"), ("NTFS", True, "disk-full"), ("FAT32", False, None)],
    ids=["FAT32", "a full disk", "Google Drive"],
)
def test_on_windows_the_reservation_decides(kind, refuses, cause, tmp_path, monkeypatch):
    def preallocate(*arguments, extend):
        if refuses:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return True

    drive = SimpleNamespace(mountpoint=volumes.mount_point(str(tmp_path)), fstype=kind)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [drive])
    monkeypatch.setattr(volumes, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(volumes, "_NAME_IS_PROOF", False)
    monkeypatch.setattr(system, "preallocate", preallocate)
    assert getattr(rehearsal_error(FOUR_GIB, tmp_path), "cause", None) == cause


@pytest.mark.skipif(sys.platform == "linux", reason="the mounts above show it")
def test_the_kind_of_a_volume_is_found(tmp_path):
    assert volumes.kind_of(targets.real_path(str(tmp_path)))


@posix_only
@pytest.mark.parametrize("way", ["save", "save_async", "open file", "rehearsal", "run"])
def test_the_limit_of_a_process_is_named_without_preallocation_too(way, tmp_path, monkeypatch):
    import resource

    path, state = tmp_path / "a.pt", weights(6, 2)
    suresave.save(weights(1, 1), path)
    monkeypatch.setattr(system, "preallocate", lambda *arguments, extend: False)
    monkeypatch.delattr(FileSink, "write")

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * MB, 5 * MB))
        with open(path, "ab") as file:
            {
                "save": lambda: suresave.save(state, path),
                "save_async": lambda: suresave.save_async(state, path).result(),
                "open file": lambda: suresave.save(weights(4.5), file),
                "rehearsal": lambda: rehearsal.try_the_disk(
                    targets.resolve_path(path), 6 * MB, renames_file=False
                ),
                "run": lambda: torch.save(state, path),
            }[way]()

    error, _ = protected(limited)
    assert error.cause == "file-too-large"
    assert "`ulimit -f` allows this process 5.0 MB" in str(error)
    assert (os.listdir(tmp_path), value_in(path)) == (["a.pt"], 1)
