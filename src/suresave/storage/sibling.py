"""An atomic file that a program writes through a descriptor of its own.

The number stays the same, and is pointed at wherever the bytes have to go.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from suresave.storage import atomic_file, faults, memory, room, volumes
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.os import system
from suresave.storage.pipeline import FileSink, contents_of, stream
from suresave.storage.targets import PathTarget


class Refused(Exception):
    """There can be no sibling, where a stock overwrite may work. The message says why."""


class Sibling:
    def __init__(self, target: PathTarget, access: int) -> None:
        self._target, self._access = target, access
        self._has_reserved = self.is_spilled = False
        with ExitStack() as attempt:
            self._file = attempt.enter_context(AtomicFile(target, access=access))
            try:
                atomic_file.require_renames(target.folder)
                self._file.reserve(0)
            except OSError as error:
                if reason := room.Refusal(error, target, 0, self._file.created).why_overwrite():
                    raise Refused(reason) from None
                raise
            self.fd = os.dup(self._file.fd)  # the program's to close
            self._cleanup = attempt.pop_all()

    @property
    def path(self) -> str:
        """At which to read it."""
        return self._file.path_to_read()

    @property
    def place(self) -> str:
        """A path on the disk that holds it."""
        return self._file.target.path

    def claim(self, nbytes: int) -> room.Refusal | None:
        """Reserves so many more bytes. None if they fit."""
        written, self._has_reserved = os.fstat(self.fd).st_size, True
        try:
            if system.preallocate(self.fd, written, nbytes, extend=False):
                return None
        except OSError:
            os.ftruncate(self.fd, written)  # frees what it did claim
        return room.refusal_of(self._target, nbytes)

    def spill(self, most_bytes: int, first_choice: str | None) -> bool:
        """Moves it to another disk or into memory, if there is room there."""
        for folder in filter(None, (first_choice, *_spare_folders())):
            with suppress(OSError), ExitStack() as attempt:
                is_memory = volumes.kind_of(folder) == "tmpfs"
                if os.stat(folder).st_dev == os.fstat(self.fd).st_dev or (
                    is_memory and memory.free_bytes() < 2 * most_bytes
                ):
                    continue
                file = AtomicFile(room.anywhere_in(folder), access=self._access)
                attempt.enter_context(file).reserve(0)
                os.chmod(file.path_to_read(), 0o600)
                volumes.reserve(file.fd, 0, most_bytes, folder, extend=False)
                with contents_of(self.path) as contents:
                    stream(contents, sink := FileSink(file.fd, contents.nbytes, in_order=True))
                    sink.finish()
                self._point_at(file.fd, os.lseek(self.fd, 0, os.SEEK_CUR))
                self._cleanup.close()
                self._file, self._cleanup, self.is_spilled = file, attempt.pop_all(), True
                return True
        return False

    def commit(self, *, flush: bool) -> bool | None:
        """Returns whether it is on the disk, or None if it has to be copied into place."""
        with suppress(OSError):
            if self._has_reserved:
                os.ftruncate(self.fd, os.fstat(self.fd).st_size)  # frees what was not needed
        self.let_go()
        try:
            return None if self.is_spilled else self._file.commit(flush=flush)
        except (faults.TryAgain, faults.RenameRefused, faults.FileHeld):
            return None
        except OSError as error:
            if faults.as_no_room(error) and error.filename is not None:  # for its name
                return None
            raise

    def go_on_in_place(self, position: int) -> None:
        """After the commit, for a program that keeps its descriptor."""
        fd = os.open(self._target.path, self._access | getattr(os, "O_BINARY", 0))
        try:
            self._point_at(fd, position)
        finally:
            os.close(fd)

    def let_go(self) -> None:
        """Windows neither renames nor deletes a file that the program has open."""
        with open(os.devnull, "r+b", buffering=0) as nothing:
            self._point_at(nothing.fileno(), 0)

    def discard(self) -> None:
        self._cleanup.close()

    def _point_at(self, fd: int, position: int) -> None:
        os.dup2(fd, self.fd, inheritable=os.get_inheritable(self.fd))
        if position:
            os.lseek(self.fd, position, os.SEEK_SET)


def _spare_folders() -> Iterator[str]:
    with suppress(OSError):
        yield tempfile.gettempdir()
    yield "/dev/shm"
