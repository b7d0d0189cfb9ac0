"""The awkward file systems that users save to. Each rig is a context manager, and unmounts.

with mounts.fat32(tmp_path) as disk:
    suresave.save(state, disk / "a.pt")
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

from suresave.storage.buffers import CHUNK_BYTES
from suresave.storage.pipeline import FileSink
from tests import rigs


class Fuse:
    """A mount whose server is a child of the test, so that it can be dropped and brought back."""

    def __init__(self, point, *command):
        rigs.require_root(command[0], "umount")
        rigs.require(os.path.exists("/dev/fuse"), "needs FUSE")
        self.point = point
        self._command = [str(part) for part in command]
        self._log = point.with_suffix(".log")
        self._server = None

    def __enter__(self):
        self.mount()
        return self

    def __exit__(self, *error):
        self.unmount()

    @property
    def pid(self):
        return self._server.pid

    def mount(self):
        self.point.mkdir(exist_ok=True)
        with open(self._log, "wb") as log:
            server = self._server = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log
            )
        try:
            rigs.wait_until(lambda: os.path.ismount(self.point) or server.poll() is not None)
            rigs.require(server.poll() is None, f"cannot mount here: {self._log.read_text()}")
        except BaseException:
            self.unmount()
            raise

    def kill(self):
        """The mount stays in place, and answers every call with ENOTCONN."""
        self._server.kill()
        self._server.wait()

    def unmount(self):
        """Leaves the empty mount point, which belongs to the disk below."""
        server, self._server = self._server, None
        if server is not None:
            subprocess.run(["umount", "--lazy", self.point], capture_output=True)
            server.kill()
            server.wait()


def _image(path, size_mb, *mkfs):
    rigs.require_root(mkfs[0])
    with open(path, "wb") as image:
        image.truncate(size_mb << 20)
    subprocess.run([*mkfs, path], check=True, capture_output=True)
    return path


def ramfs(folder):
    """No preallocation, no direct I/O, and no word on its free space."""
    return rigs.mounted(folder / "ramfs", "-t", "ramfs", "ramfs")


@contextmanager
def fat32(folder, size_mb=300):
    """No links, modes or preallocation. The image is sparse, so a large one costs little."""
    # fusefat tells its free space only with clusters of 1 KiB or more, of which FAT32 needs 65,525.
    layout = ("-F32", "-s", "2" if size_mb < 300 else "8")
    image = _image(folder / "fat32.img", size_mb, "mkfs.vfat", *layout)
    point = folder / "fat32"
    with Fuse(point, "fusefat", "-f", "-o", "rw+", image, point):
        yield point


@contextmanager
def exfat(folder, size_mb=300):
    """No links or preallocation."""
    rigs.require_root("losetup", "mount.exfat-fuse")
    image = _image(folder / "exfat.img", size_mb, "mkfs.exfat")
    attach = subprocess.run(["losetup", "--find", "--show", image], capture_output=True, text=True)
    rigs.require(attach.returncode == 0, f"needs a loop device: {attach.stderr}")
    device, point = attach.stdout.strip(), folder / "exfat"
    try:
        # Only its debug mode stays in the foreground.
        with Fuse(point, "mount.exfat-fuse", "-d", device, point):
            yield point
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def rclone(folder):
    """A `Fuse` that serves `folder / "remote"` as a cloud drive: in order only, with no links."""
    remote, point = folder / "remote", folder / "drive"
    remote.mkdir(exist_ok=True)
    options = ("--vfs-cache-mode", "off", "--config", "", "--cache-dir", folder / "cache")
    return Fuse(point, "rclone", "mount", *options, remote, point)


@contextmanager
def cloud_drive(folder):
    with rclone(folder) as drive:
        yield drive.point


@contextmanager
def mountpoint_s3(folder):
    bucket, point = folder / "bucket", folder / "s3"
    bucket.mkdir()
    with Fuse(point, sys.executable, rigs.ROOT / "tests/storage/mountpoint_s3.py", bucket, point):
        yield point


AWKWARD = (ramfs, fat32, exfat, cloud_drive)


def remount(point, options):
    subprocess.run(["mount", "-o", f"remount,{options}", point], check=True)


@contextmanager
def before_chunk(number, action):
    """Calls `action` once, in the middle of the next file that has so many chunks."""
    write, pending = FileSink.write, [action]

    def interrupted_write(sink, offset, data):
        if offset == number * CHUNK_BYTES and pending:
            pending.pop()()
        write(sink, offset, data)

    with mock.patch.object(FileSink, "write", interrupted_write):
        yield
    assert not pending, "no file was written that far"
