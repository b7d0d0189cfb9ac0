"""The one writer's hold on a mirror.

Each change is a new record under the next number, written only if that number is free. So a
takeover is just another record, after which the old writer can commit nothing. Files are put under
names that no record uses, and only a committed record lets one be replaced or deleted.
"""

import os
import re
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from suresave.errors import BadFileError, CheckpointError, PathNotFoundError, StorageError
from suresave.mirror.record import OWN_FOLDER, File, Record, decode
from suresave.storage.pipeline import plain_file_of
from suresave.storage.stores import KeyTaken, Store, Stored
from suresave.storage.workers import for_each_index

READS = 4  # before a wrong checksum counts as damage, and not as a bit that flipped on the way

_RECORD = re.compile(rf"{re.escape(OWN_FOLDER)}/record-(\d+)\.json")
_ASIDE = f"{OWN_FOLDER}/new/"
_LARGEST_RECORD_BYTES = 1 << 30
_TAKEOVER_TRIES = 20
_THREADS = 8
_Item = TypeVar("_Item")


class Taken(StorageError):
    host = ""


class Superseded(Exception):
    """What an upload began with has changed or gone, or it has been called off."""


def in_parallel(action: Callable[[_Item], object], items: Sequence[_Item]) -> None:
    """For requests that are small, and mostly wait."""

    def one(index: int) -> None:
        action(items[index])

    for_each_index(len(items), one, _THREADS)


class Remote:
    def __init__(self, store: Store, disk: str) -> None:
        self.store = store
        self.record = Record()
        self.refused: dict[str, Exception] = {}  # names that the store cannot have
        self.was_this_disks = False  # before the takeover
        self._own = Record(os.urandom(8).hex(), socket.gethostname(), disk)
        self._number = 0
        self._newest: Stored | None = None  # the record of that number
        self._stored = self.record  # the last that was committed

    def take_over(self, *, only_from_own_disk: bool = False) -> None:
        for _ in range(_TAKEOVER_TRIES):
            # The old writer may be alive, and commit or delete a record meanwhile.
            with suppress(KeyTaken, PathNotFoundError):
                self._number, found = self._read_newest(self._records())
                if only_from_own_disk and found.disk not in ("", self._own.disk):
                    raise self._taken(found)
                if self._write(found):
                    self.was_this_disks = found.disk == self._own.disk
                    return
        raise self._taken(Record())

    def try_access(self) -> None:
        """What a takeover of an empty mirror has not needed."""
        self._read_newest(self._records(self._number))
        self.store.delete(self.new_aside())

    def heeds_conditions(self) -> bool:
        try:
            again = plain_file_of([self._stored.encode(), b"\n"])
            self.store.put(self._key(self._number), again, exclusive=True)
        except KeyTaken:
            return True
        return False

    def take_stock(self) -> tuple[list[str], list[str]]:
        """After a takeover. Returns the checkpoints that have lost files, and the foreign keys."""
        self.settle(sweep=True)
        sizes = {each.key: each.nbytes for each in self.store.list()}
        in_parallel(self.store.delete, [key for key in sizes if key.startswith(_ASIDE)])
        named = {file.name for file in self.record.files()}
        foreign = [key for key in sizes if key not in named and not key.startswith(OWN_FOLDER)]
        lost = {f.name for f in self.record.files() if not f.link and sizes.get(f.name) != f.nbytes}
        for file in (file for file in self.record.files() if file.name in lost):
            if (there := self.store.stat(file.name)) and there.nbytes == file.nbytes:
                lost.remove(file.name)  # the listing was wrong
        return self.forget(lost), foreign

    def forget(self, names: Iterable[str]) -> list[str]:
        """Damaged files, with their checkpoints, whose names it returns. They stay in the store."""
        bad, record = set(names), self.record
        broken = [e for e in record.checkpoints if any(file.name in bad for file in e.files)]
        self.record = replace(
            record,
            checkpoints=[entry for entry in record.checkpoints if entry not in broken],
            small_files=[file for file in record.small_files if file.name not in bad],
        )
        return [entry.name for entry in broken]

    def new_aside(self) -> str:
        return _ASIDE + os.urandom(12).hex()

    def confirm(self) -> None:
        """Raises `Taken` unless this is still the writer."""
        records = self._records(self._number)
        if not records:  # someone has emptied the mirror
            if self._stored.writer:
                self.record = self._stored = Record()
        elif records[max(records)] != self._newest:
            self._number, found = self._read_newest(records)
            if found.writer != self._own.writer:
                raise self._taken(found)
            self._newest = records[max(records)]
            if found != self._stored:  # of a commit that only seemed to fail
                self.record = self._stored = found

    def commit(self, record: Record) -> None:
        """`record` follows from `self.record`."""
        before = self.record
        self.confirm()
        with suppress(KeyTaken):
            if self.record is before and self._write(record):
                return
        self.confirm()
        raise Superseded

    def settle(self, *, sweep: bool = False) -> None:
        """Do what the record allows: give files their names, and delete what it names no more."""
        store, refused = self.store, []
        moving = [file for file in self.record.files() if file.aside]
        if sweep:
            self.sweep({*self.record.unsettled, *(file.name for file in moving)})
        for file in moving:
            try:
                store.move(file.aside, file.name)
            except PathNotFoundError:  # it has been moved
                pass
            except StorageError as error:
                if error.cause != "bad-path":
                    raise
                self.refused[file.name] = error
                refused.append(file)
        self.forget(file.name for file in refused)
        record = self.record
        named = {file.name for file in record.files() if not file.link}
        unused = [*record.unsettled, *(file.aside for file in refused)]
        in_parallel(store.delete, [key for key in unused if key not in named])

        def placed(files: list[File]) -> list[File]:
            return [replace(file, aside="") if file.aside else file for file in files]

        self.record = replace(
            record,
            checkpoints=[replace(entry, files=placed(entry.files)) for entry in record.checkpoints],
            small_files=placed(record.small_files),
            unsettled=[],
        )

    def sweep(self, keys: Iterable[str]) -> None:
        with suppress(PermissionError):  # it is a permission of its own, and only saves room
            in_parallel(self.store.sweep, sorted(keys))

    def tidy(self) -> None:
        """At the end. A later writer would delete an unsettled key, whoever has used it since."""
        if self.record != self._stored:
            self.confirm()
            self.settle(sweep=True)
            self.commit(self.record)

    def _write(self, record: Record) -> bool:
        own = self._own
        record = replace(record, writer=own.writer, host=own.host, disk=own.disk)
        number = self._number + 1
        self.store.put(self._key(number), plain_file_of([record.encode()]), exclusive=True)
        # The number is free too if another writer has long since used and deleted it.
        records = self._records(number)
        if max(records, default=number) > number:
            return False
        self._number, self._newest = number, records.get(number)
        self.record = self._stored = record
        with suppress(CheckpointError):  # the one before stays, in case this one gets damaged
            in_parallel(self.store.delete, [s.key for n, s in records.items() if n < number - 1])
        return True

    def _records(self, expected: int | None = None) -> dict[int, Stored]:
        """A listing has no checksum, so one that brings news must come twice."""
        before = None
        for _ in range(READS):
            listed = ((_RECORD.fullmatch(each.key), each) for each in self.store.list(OWN_FOLDER))
            found = {int(match[1]): each for match, each in listed if match}
            if found == before or max(found, default=0) == expected:
                break
            before = found
        return found

    def _read_newest(self, records: dict[int, Stored]) -> tuple[int, Record]:
        damage = None
        for number in sorted(records, reverse=True):
            data = bytearray(min(records[number].nbytes, _LARGEST_RECORD_BYTES))
            for _ in range(READS):
                try:
                    self.store.read_into(records[number], 0, memoryview(data))
                    found = decode(bytes(data))
                except BadFileError as error:
                    if error.cause != "corrupt-file":
                        raise
                    damage = error
                else:
                    # What an earlier one calls unsettled may be whole files by now.
                    newest = max(records)
                    return newest, found if number == newest else replace(found, unsettled=[])
        if damage is not None:
            raise damage
        return 0, Record()

    def _key(self, number: int) -> str:
        return f"{OWN_FOLDER}/record-{number:010}.json"

    def _taken(self, by: Record) -> Taken:
        where = f" on {by.host!r}" if by.host else ""
        error = Taken("file-locked", f"Another run{where} has taken over {self.store.shown}.")
        error.host = by.host
        return error
