"""What a caller's path or file really is."""

import errno
import io
import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

from suresave.errors import StorageError
from suresave.storage.os import system

if TYPE_CHECKING:
    from suresave.storage.stores.store import Store

_URL = re.compile(r"[a-z][a-z0-9+.-]+(://|::.*://)", re.IGNORECASE)
_DESCRIPTOR_PATH = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/(task/\d+/)?fd/\d+")
# Wrappers that hand every write straight to the file in the named attribute.
_TRANSPARENT_WRAPPERS = {
    ("tempfile", "_TemporaryFileWrapper"): "file",
    ("fsspec.implementations.local", "LocalFileOpener"): "f",
}


@dataclass(frozen=True)
class PathTarget:
    shown: str  # as the caller spelt it
    path: str  # absolute, with links followed, so that a link's target is replaced and not the link
    # The library whose save this is renames its own file into place. It thereby keeps the old one
    # on a full disk, and heeds neither its mode nor the handles on it.
    stock_renames: bool = False
    inherits: bool = True  # the previous file's mode and attributes

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)


@dataclass(frozen=True)
class DeviceTarget:
    """A FIFO, a device or an inherited descriptor: written to, never replaced."""

    shown: str
    path: str


@dataclass(frozen=True)
class OpenFileTarget:
    """A regular file that the caller has open."""

    shown: str
    path: str | None
    file: IO[bytes]
    is_sibling: bool = False  # which replaces the previous file only when it is closed


@dataclass(frozen=True)
class StreamTarget:
    """Anything else with a `write` method."""

    shown: str
    file: IO[bytes]
    path: None = None


@dataclass(frozen=True)
class UrlTarget:
    shown: str  # without any secret
    path: str  # by which background saves take turns
    store: "Store"
    key: str


Target = PathTarget | DeviceTarget | OpenFileTarget | StreamTarget | UrlTarget


def is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike))


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def names_a_stream(path: str) -> bool:
    """Whether NTFS would take it, as it takes 12:30.pt, for a hidden stream of another file."""
    if os.name != "nt":
        return False
    folder, name = os.path.split(path)
    return ":" in name and not system.name_problem(os.path.join(folder, name.replace(":", "-", 1)))


def local_path(path: Any, verb: str) -> str:
    """The path as system calls take it. Raises for a URL, and for what can be no path at all."""
    shown = _as_spelt(path, verb)
    if (problem := system.name_problem(shown)) and not os.path.isfile(shown):
        raise _bad_path(f"Cannot {verb} {shown}: the path is not usable.\n{problem}")
    return system.native_path(shown)


def refuse_url(path: str, verb: str) -> None:
    if is_url(path):
        from suresave.storage.stores import without_secrets  # which builds on this file

        raise _bad_path(
            f"Cannot {verb} {without_secrets(path)}: URLs are not supported here.\nUse a local or "
            "mounted path. A mirror (--mirror, or a Checkpointer's mirror=) keeps a run's "
            "checkpoints in a bucket. Copy any other file with the store's own tool."
        )


def _as_spelt(path: Any, verb: str) -> str:
    refuse_url(shown := os.fsdecode(path), verb)
    if not shown or "\0" in shown:
        raise _bad_path(f"Cannot {verb} {shown!r}: the path is empty or holds a NUL character.")
    return shown


def resolve(f: Any) -> Target:
    return resolve_path(f) if is_path(f) else _resolve_file(f)


def resolve_path(path: Any) -> PathTarget | DeviceTarget:
    shown = _as_spelt(path, "save")
    if shown.lower() == os.devnull or shown.startswith("\\\\.\\pipe\\"):
        return DeviceTarget(shown, shown)
    if problem := system.name_problem(shown):
        raise _bad_path(f"Cannot save {shown}: the path is not usable.\n{problem}")
    if not os.path.basename(shown):
        raise _bad_path(f"Cannot save {shown}: the path names a folder. Add a file name.")
    try:
        absolute = os.path.abspath(shown)
        if _DESCRIPTOR_PATH.fullmatch(absolute) or _is_device(shown):
            return DeviceTarget(shown, absolute)
        return PathTarget(shown, real_path(shown))
    except OSError as error:
        raise _bad_path(f"Cannot save {shown}: the working directory is gone.") from error


def in_place_of_link(path: str) -> PathTarget:
    """A target that replaces a link, and not the checkpoint to which that still leads."""
    folder, name = os.path.split(os.path.abspath(path))
    return PathTarget(path, os.path.join(real_path(folder), name))


def real_path(path: str) -> str:
    with suppress(OSError):  # some Windows drives, such as RAM disks, cannot say where a path leads
        path = os.path.realpath(path)
        if os.name == "posix":
            return path
    return system.native_path(os.path.abspath(path))  # which on Windows drops a trailing dot


def without_long_prefix(path: str) -> str:
    """Windows puts it only before long paths, so it would tell two spellings of one apart."""
    return path.removeprefix("\\\\?\\")


def lies_in(path: str, folder: str) -> bool:
    """Or is that folder. It goes by the spelling alone."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _is_device(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def unwrapped(file: Any) -> Any:
    attribute = _TRANSPARENT_WRAPPERS.get((type(file).__module__, type(file).__name__))
    return getattr(file, attribute, file) if attribute else file


def _resolve_file(file: Any) -> OpenFileTarget | StreamTarget:
    if not callable(getattr(file, "write", None)):
        raise TypeError(f"Expected a path or an open binary file, not {type(file).__name__}.")
    if isinstance(file, io.TextIOBase):
        raise TypeError("The file is open in text mode. Open it with 'wb'.")
    inner = unwrapped(file)
    name = getattr(inner, "name", None)
    shown = os.fsdecode(name) if is_path(name) else f"to the open {type(file).__name__}"  # type: ignore[arg-type]
    # Exact types only: a GzipFile, or a subclass that counts or encrypts, has a fileno() too.
    raw = inner.raw if type(inner) in (io.BufferedWriter, io.BufferedRandom) else inner
    if type(raw) is not io.FileIO:
        return StreamTarget(shown, file)
    if raw.closed or not raw.writable():
        raise _bad_path(f"Cannot save {shown}: the file is not open for writing.")
    status = os.fstat(raw.fileno())
    if not stat.S_ISREG(status.st_mode):
        return StreamTarget(shown, file)
    return OpenFileTarget(shown, _path_of(shown, status), inner)


def _path_of(name: str, status: os.stat_result) -> str | None:
    try:
        return real_path(name) if os.path.samestat(os.stat(name), status) else None
    except OSError:
        return None


def _bad_path(message: str) -> StorageError:
    error = StorageError("bad-path", message)
    error.errno = errno.EINVAL
    return error
