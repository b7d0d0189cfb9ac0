"""Which cause an error of the operating system has, and whether it may pass by itself."""

import errno
import os

from suresave.errors import (
    Cause,
    PathIsFolderError,
    PathNotFoundError,
    PermissionDeniedError,
    PipeClosedError,
    StorageError,
    also,
)

NO_ROOM: frozenset[Cause] = frozenset({"disk-full", "quota-exceeded"})

_BY_ERRNO: dict[int | None, Cause] = {
    errno.ENOSPC: "disk-full",
    errno.EDQUOT: "quota-exceeded",
    errno.EFBIG: "file-too-large",
    errno.EACCES: "permission-denied",
    errno.EPERM: "permission-denied",
    errno.EROFS: "permission-denied",
    errno.ENOENT: "bad-path",
    errno.ENOTDIR: "bad-path",
    errno.EISDIR: "bad-path",
    errno.ENAMETOOLONG: "bad-path",
    errno.ELOOP: "bad-path",
    errno.EILSEQ: "bad-path",
    errno.EEXIST: "bad-path",
    errno.EBUSY: "file-locked",
    errno.ETXTBSY: "file-locked",
    errno.ENOMEM: "host-memory",
}
_STORAGE_LOST = (
    "EIO", "ESTALE", "ENODEV", "ENXIO", "ENOMEDIUM", "EUCLEAN", "EBADMSG", "EREMOTEIO", "EPIPE",
    "ESPIPE",  # from a cloud drive, after a write that it has lost
    "ENOTCONN", "ETIMEDOUT", "ECONNABORTED", "ECONNREFUSED", "ECONNRESET", "ESHUTDOWN", "ENOLINK",
    "ECOMM", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETRESET", "ENETUNREACH",
)  # fmt: skip
_BY_ERRNO |= {getattr(errno, n): "storage-lost" for n in _STORAGE_LOST if hasattr(errno, n)}
_BY_WINERROR: dict[int | None, Cause] = {
    32: "file-locked",  # ERROR_SHARING_VIOLATION
    33: "file-locked",  # ERROR_LOCK_VIOLATION
    1224: "file-locked",  # ERROR_USER_MAPPED_FILE
    39: "disk-full",  # ERROR_HANDLE_DISK_FULL
    112: "disk-full",  # ERROR_DISK_FULL
    223: "file-too-large",  # ERROR_FILE_TOO_LARGE
    1295: "quota-exceeded",  # ERROR_DISK_QUOTA_EXCEEDED
    1816: "quota-exceeded",  # ERROR_NOT_ENOUGH_QUOTA, as network shares report it
    21: "storage-lost",  # ERROR_NOT_READY
    23: "storage-lost",  # ERROR_CRC
    29: "storage-lost",  # ERROR_WRITE_FAULT
    53: "storage-lost",  # ERROR_BAD_NETPATH
    55: "storage-lost",  # ERROR_DEV_NOT_EXIST
    59: "storage-lost",  # ERROR_UNEXP_NET_ERR
    64: "storage-lost",  # ERROR_NETNAME_DELETED
    121: "storage-lost",  # ERROR_SEM_TIMEOUT
    433: "storage-lost",  # ERROR_NO_SUCH_DEVICE
    483: "storage-lost",  # ERROR_DEVICE_HARDWARE_ERROR
    1117: "storage-lost",  # ERROR_IO_DEVICE
    1167: "storage-lost",  # ERROR_DEVICE_NOT_CONNECTED
    123: "bad-path",  # ERROR_INVALID_NAME
    206: "bad-path",  # ERROR_FILENAME_EXCED_RANGE
}
_WINERROR_ACCESS_DENIED = 5
# As tokenizers and safetensors pass it on, without an errno.
_RUSTS_NO_ROOM = {
    "(os error 28)": errno.ENOSPC,
    "(os error 112)": errno.ENOSPC,
    "(os error 122)": errno.EDQUOT,
}
_CLASSES: dict[int | None, type[StorageError]] = {
    errno.EACCES: PermissionDeniedError,
    errno.EPERM: PermissionDeniedError,
    errno.ENOENT: PathNotFoundError,
    errno.EISDIR: PathIsFolderError,
    errno.EPIPE: PipeClosedError,
}
NO_LOCKS = {errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}  # the last is Lustre's


class TryAgain(OSError):
    """The temporary file was lost or unusable. A new one may do better."""


class RenameRefused(OSError):
    pass


class FileHeld(OSError):
    """The rename failed because another program has one of the two files open."""


class MountLost(OSError):
    """The mount point, its `filename`, has lost the volume that earlier saves went to."""


class TooLarge(OSError):
    """Known beforehand, and so with words for the limit that applies."""

    limit: str
    advice: str


def cause_of(error: OSError) -> Cause:
    if isinstance(error, TryAgain):
        return "storage-lost"
    if isinstance(error, RenameRefused):
        return "rename-refused"
    if isinstance(error, FileHeld):
        return "file-locked"
    winerror = getattr(error, "winerror", None)
    if cause := _BY_WINERROR.get(winerror):
        return cause
    # Python gives EINVAL for each Windows code that it does not know.
    if error.errno == errno.EINVAL and error.filename is not None and winerror is None:
        return "bad-path"  # how FAT and SMB refuse a character in a name
    return _BY_ERRNO.get(error.errno, "unclassified")


def as_no_room(error: Exception) -> OSError | None:
    """The system's error, if a library's write failed for want of room."""
    if isinstance(error, OSError):
        return error if cause_of(error) in NO_ROOM else None
    code = next((code for words, code in _RUSTS_NO_ROOM.items() if words in str(error)), None)
    return None if code is None else OSError(code, os.strerror(code))


def may_pass(error: OSError) -> bool:
    """Whether writing the whole file again, a moment later, may work."""
    if isinstance(error, FileHeld):  # the rename has been waited for already
        return False
    return cause_of(error) in ("storage-lost", "file-locked", "unclassified")


def of_rename(error: OSError) -> OSError:
    """The same error, in the class that says what it means for a rename."""
    cause = cause_of(error)
    kind: type[OSError] = OSError
    if (winerror := getattr(error, "winerror", None)) is not None and (
        cause == "file-locked" or winerror == _WINERROR_ACCESS_DENIED
    ):
        kind = FileHeld  # Windows denies access to a target that is open or mapped
    elif error.errno == errno.ENOENT:
        kind = TryAgain  # a cleaner has deleted the temporary file
    elif cause in ("permission-denied", "file-locked") or error.errno in (
        errno.EXDEV, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EEXIST,
    ):  # fmt: skip
        kind = RenameRefused
    return kind(error.errno, error.strerror, error.filename2, winerror)


def as_checkpoint_error(error: OSError, message: str, path: str | None) -> StorageError:
    raised = _CLASSES.get(error.errno, StorageError)(cause_of(error), message)
    raised.errno, raised.strerror, raised.filename = error.errno, error.strerror, path
    return also(raised, type(OSError(error.errno, error.strerror)))
