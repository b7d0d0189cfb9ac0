"""A FUSE server with the rules that Mountpoint for Amazon S3 documents in its SEMANTICS.md.

    python mountpoint_s3.py BUCKET_FOLDER MOUNT_POINT

As with --allow-overwrite and without --allow-delete. It has no rename, link, chmod or truncate.
"""

import errno
import os
import sys

import mfusepy


class Bucket(mfusepy.Operations):
    use_ns = True

    def __init__(self, folder):
        self._folder = folder
        self._uploads = {}  # by handle: where the next write must begin, or None after fsync

    def getattr(self, path, fh=None):
        status = os.lstat(self._folder + path)
        times = {"st_mtime": status.st_mtime_ns, "st_ctime": status.st_ctime_ns}
        return {"st_mode": status.st_mode, "st_size": status.st_size, "st_nlink": 1, **times}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self._folder + path)]

    def mkdir(self, path, mode):
        os.mkdir(self._folder + path)

    def create(self, path, mode, flags=0):
        return self.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def open(self, path, flags):
        if flags & os.O_ACCMODE == os.O_RDONLY:
            return os.open(self._folder + path, os.O_RDONLY)
        if not flags & os.O_TRUNC:
            self._refuse()
        fh = os.open(self._folder + path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._uploads[fh] = 0
        return fh

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        if self._uploads[fh] != offset:
            raise OSError(errno.EINVAL, "out of order")
        self._uploads[fh] += os.write(fh, data)
        return len(data)

    def fsync(self, path, datasync, fh):
        self._uploads[fh] = None

    def release(self, path, fh):
        os.close(fh)

    def rename(self, old, new):
        raise OSError(errno.ENOSYS, "no rename")

    def _refuse(self, *_):
        raise OSError(errno.EPERM, "not supported")

    unlink = rmdir = truncate = chmod = chown = link = symlink = _refuse


if __name__ == "__main__":
    options = {"atomic_o_trunc": True} if mfusepy.fuse_version_major == 2 else {}
    mfusepy.FUSE(Bucket(sys.argv[1]), sys.argv[2], foreground=True, nothreads=True, **options)
