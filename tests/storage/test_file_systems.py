"""Saving, and rotating with `--keep`, on mounts that lack much of what a local disk has."""

import faulthandler
import mmap
import os
import shutil
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import suresave
from suresave.policy import rehearsal
from suresave.storage import targets, writer
from tests import idioms, mounts, rigs
from tests.rigs import MB
from tests.states import value_in, weights
from tests.storage.protected import protected

TRAINER = """
    import glob, os, torch

    newest = max(glob.glob("DISK/epoch_*.pt"))
    weight = torch.load(newest, weights_only=True)["weight"]
    for epoch in range(int(weight[0]) + 1, 6):
        weight += 1
        torch.save({"weight": weight}, f"DISK/epoch_{epoch}.pt")
        with open("DISK/last.pt" + str(epoch), "wb") as file:
            torch.save({"weight": weight}, file)
        os.replace(file.name, "DISK/last.pt")
"""


@pytest.fixture(params=mounts.AWKWARD)
def disk(request, tmp_path):
    with request.param(tmp_path) as point:
        yield point


def contents(folder):
    return {name: value_in(folder / name) for name in os.listdir(folder) if name != "other"}


@pytest.mark.filterwarnings("error")
def test_saves_replace_each_other_and_load(disk):
    suresave.save(weights(1, 1), disk / "a.pt")
    suresave.save(weights(34, 2), disk / "a.pt")  # large enough for threads and direct I/O
    assert suresave.load(disk / "a.pt")["weight"].eq(2).all()
    suresave.save_async(weights(9, 3), disk / "a.pt").result()
    assert contents(disk) == {"a.pt": 3}


@pytest.mark.slow
def test_a_trainer_resumes_saves_and_is_rotated_under_run(disk, tmp_path):
    torch.save(weights(1.1, 1), disk / "epoch_1.pt")
    script = TRAINER.replace("DISK", str(disk))
    result = rigs.run_protected(tmp_path, script, "--keep", "epoch_*.pt=2")
    assert "8 saves protected" in result.stderr and "not protected" not in result.stderr
    assert contents(disk) == {"epoch_1.pt": 1, "epoch_4.pt": 4, "epoch_5.pt": 5, "last.pt": 5}


@pytest.mark.slow
@pytest.mark.parametrize("disk", [*mounts.AWKWARD, mounts.mountpoint_s3], indirect=True)
def test_each_way_of_saving_that_works_under_stock_works_under_run(disk):
    def save_twice(name, folder):
        faulthandler.disable()  # stock TorchScript aborts
        folder.mkdir()
        for value in (1, 2):
            idioms.IDIOMS[name](folder, weights(1.1, value))

    for name in idioms.IDIOMS.keys() - {"export", "shutil_copy"}:
        (stock := rigs.forked(save_twice, name, disk / f"stock-{name}")).join()
        if not stock.exitcode and idioms.value_in(disk / f"stock-{name}", name) == 2:
            error, said = protected(partial(save_twice, name, disk / name))
            assert (error, idioms.value_in(disk / name, name)) == (None, 2), name
            # The one byte of a trial rename stays where nothing can be deleted.
            files = [path for path in (disk / name).iterdir() if path.stat().st_size > 1]
            assert len(files) == 1 and "Cannot" not in said, name


@pytest.mark.parametrize("disk", [mounts.exfat, mounts.cloud_drive], indirect=True)
@pytest.mark.parametrize("temporary", ["epoch_{}.pt.part", "unfinished"])
def test_keep_follows_a_trainers_own_renames(temporary, disk):
    def train():
        for epoch in range(1, 6):
            torch.save(weights(0.1, epoch), disk / temporary.format(epoch))
            os.replace(disk / temporary.format(epoch), disk / f"epoch_{epoch}.pt")

    protected(train, keep={"epoch_*.pt": 2})
    assert contents(disk) == {f"epoch_{epoch}.pt": epoch for epoch in (4, 5)}


def test_keep_takes_no_copy_for_a_renamed_file(tmp_path):
    def train():
        for epoch in range(1, 6):
            for name in ("last.pt", f"epoch_{epoch}.pt"):
                torch.save(weights(0.1, epoch), disk / name)
                copy = shutil.copyfile(disk / name, disk / f"copy_of_{name[0]}_{epoch}.pt")
                os.utime(copy, ns=(0, (disk / name).stat().st_mtime_ns))  # as `cp -p` does
            if epoch in (2, 3):  # by the trainer, and the others by --keep
                (disk / f"epoch_{epoch}.pt").unlink()

    with mounts.cloud_drive(tmp_path) as disk:
        protected(train, keep={"*.pt": 1})
        assert [path.name for path in disk.glob("epoch_*")] == ["epoch_5.pt"]
        assert len(list(disk.glob("copy_of_*"))) == 10


def test_a_rehearsal_leaves_nothing_on_a_cloud_drive(tmp_path):
    with mounts.cloud_drive(tmp_path) as disk:
        for _ in range(40):  # rclone brings back about one in four of the empty files
            rehearsal.try_the_disk(targets.resolve_path(disk / "a.pt"), MB, renames_file=False)
        suresave.save(weights(0.1), disk / "a.pt")
        assert os.listdir(disk) == ["a.pt"]


class TestFull:
    @pytest.fixture(params=["exfat", "cloud_drive"])
    def disk(self, request, tmp_path):
        """With 12 MB free, less the 8 MB of `a.pt`."""
        with self.empty_disk(request, tmp_path) as point:
            # A stock save does not ask for the free space, which rclone would then cache.
            torch.save(weights(8, 1), point / "a.pt")
            yield point

    @staticmethod
    @contextmanager
    def empty_disk(request, tmp_path):
        if request.param == "cloud_drive":
            remote = rigs.mounted(tmp_path / "remote", "-t", "tmpfs", "-o", "size=12m", "tmpfs")
            with remote, mounts.cloud_drive(tmp_path) as point:
                yield point
        elif request.param == "exfat":
            with mounts.exfat(tmp_path, 14) as point:
                yield point
        else:
            with mounts.fat32(tmp_path, 66) as point:  # as small as FAT32 gets
                (point / "other").mkdir()
                (point / "other/filler").write_bytes(bytes(shutil.disk_usage(point).free - 12 * MB))
                yield point

    def test_it_is_named_and_the_previous_file_stays(self, disk):
        with pytest.raises(suresave.CheckpointError) as before_writing:
            suresave.save(weights(20, 2), disk / "a.pt")
        in_mid_write, _ = protected(lambda: torch.save(weights(20, 2), disk / "a.pt"))
        for error in (before_writing.value, in_mid_write):
            assert error.cause == "disk-full"
            assert f"It needs 20.0 MB and {disk} has" in str(error)
        assert contents(disk) == {"a.pt": 1}

    def test_run_gets_by_with_room_for_one_copy(self, disk):
        error, said = protected(lambda: torch.save(weights(8, 2), disk / "a.pt"))
        assert (error, "a.pt will be overwritten in place" in said) == (None, True)
        assert contents(disk) == {"a.pt": 2}

    @pytest.mark.parametrize("disk", ["fat32"], indirect=True)
    def test_run_does_not_overwrite_where_that_would_damage_the_file(self, disk):
        error, _ = protected(lambda: torch.save(weights(8, 2), disk / "a.pt"))
        assert (error.cause, contents(disk)) == ("disk-full", {"a.pt": 1})

    @pytest.mark.parametrize("disk", ["cloud_drive"], indirect=True)
    def test_a_drive_that_shows_room_it_lacks_gets_a_hint(self, disk, tmp_path, monkeypatch):
        monkeypatch.setattr(writer, "_RETRY_PAUSES_SECONDS", ())
        assert shutil.disk_usage(disk).free > 3 * MB
        rigs.fill(tmp_path / "remote")
        with pytest.raises(suresave.CheckpointError, match="same error when it is full"):
            suresave.save(weights(3, 2), disk / "a.pt")
        assert value_in(disk / "a.pt") == 1


class TestMappedFiles:
    """A file that the process has mapped is never overwritten. Each disk has room for one copy."""

    @staticmethod
    def save_while_mapping(source, target):
        def save():
            with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
                torch.save(weights(8, 2), target)

        return protected(save)[0]

    def test_a_file_of_the_same_number_on_another_disk_is_another(self, small_disk):
        source, target = (small_disk(12) / "a.pt" for _ in range(2))
        for path in (source, target):
            torch.save(weights(8, 1), path)
        if source.stat().st_ino != target.stat().st_ino:
            pytest.skip("before Linux 5.9, all tmpfs mounts count their files together")
        assert (self.save_while_mapping(source, target), value_in(target)) == (None, 2)

    def test_an_overlay_may_give_one_file_two_devices(self, small_disk, mount):
        lower, upper = small_disk(1), small_disk(12)
        for name in ("files", "work"):
            (upper / name).mkdir()
        layers = f"lowerdir={lower},upperdir={upper}/files,workdir={upper}/work,xino=off"
        path = mount("-t", "overlay", "-o", layers, "overlay") / "a \n.pt"
        torch.save(weights(8, 1), path)
        assert (self.save_while_mapping(path, path).cause, value_in(path)) == ("disk-full", 1)

    def test_the_mapped_name_may_be_gone(self, small_disk):
        path = small_disk(12) / "a.pt"
        torch.save(weights(8, 1), path)
        os.link(path, link := path.with_name("link.pt"))

        def save():
            with open(link, "rb") as file:
                view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            link.unlink()
            with view:
                torch.save(weights(8, 2), path)

        assert (protected(save)[0].cause, value_in(path)) == ("disk-full", 1)


class TestNoInodes:
    def test_a_background_save_names_them(self, small_disk):
        disk = small_disk(10, "nr_inodes=2")
        suresave.save(weights(1, 1), disk / "a.pt")
        with pytest.raises(suresave.CheckpointError, match="no inodes left") as error:
            suresave.save_async(weights(1, 2), disk / "a.pt").result()
        assert (error.value.cause, contents(disk)) == ("disk-full", {"a.pt": 1})

    @pytest.mark.parametrize(("count", "left"), [(2, [5, 6]), (3, [1, 2, 3])])
    def test_keep_needs_one_for_the_successor(self, count, left, small_disk):
        disk = small_disk(10, "nr_inodes=4")

        def train():
            for epoch in range(1, 7):
                torch.save(weights(0.1, epoch), disk / f"epoch_{epoch}.pt")

        error, _ = protected(train, keep={"epoch_*.pt": count})
        assert ("no inodes left" in str(error)) == (count == 3)
        assert contents(disk) == {f"epoch_{epoch}.pt": epoch for epoch in left}

    def test_run_overwrites_as_a_stock_save_would(self, small_disk):
        disk = small_disk(10, "nr_inodes=2")
        suresave.save(weights(1, 1), disk / "a.pt")
        _, said = protected(lambda: torch.save(weights(1, 2), disk / "a.pt"))
        assert "overwritten in place, as the disk has no inodes left" in said
        assert contents(disk) == {"a.pt": 2}
