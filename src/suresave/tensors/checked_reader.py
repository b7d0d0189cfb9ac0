"""Wraps the zip reader of a stock `torch.load`, and checks each record that passes through.

The `Fetcher` reads the large storages, and torch's own reader the rest. That also has the last word
on whatever the `Fetcher` cannot deliver whole, so a damaged file gives what it gives without us.
"""

import io
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import torch
from zlib_ng.zlib_ng import crc32

from suresave.errors import CheckpointError
from suresave.formats import zipspec
from suresave.formats.archive_reader import Archive, DamagedRecord, Record, check_crc
from suresave.repair.checksums import faults_in
from suresave.storage.os import system
from suresave.storage.reading import PositionalReader, Reader
from suresave.tensors.prefetch import Fetcher, bytes_of, is_large

_FETCHED_FROM_BYTES = 32 << 20  # of large storages in all: for less, threads do not pay


class Stopped(Exception):
    """Ends the unpickling at the first damage. torch rewords the classes of our own errors."""


class _SharedReader(Reader):
    """Takes turns with torch's reader at the file's position."""

    def __init__(self, file: IO[bytes], turn: threading.Lock) -> None:
        super().__init__(file)
        self._lock = turn


class CheckedReader:
    """`damage` is what it has found. Call `close` when torch is done with it.

    It never reads past the page cache: other ranks, or the next epoch, will want the same file.
    """

    def __init__(
        self, stock: Any, file: IO[bytes], start: int, *, is_plain: bool, seeks: bool, stops: bool
    ) -> None:
        """`is_plain`: its descriptor has the same bytes. `seeks`: reads out of order are cheap."""
        self._turn = threading.Lock()
        position = file.tell()
        try:
            file.seek(start)
            is_positional = is_plain and not start and system.has_positional_io
            reader = PositionalReader(file) if is_positional else _SharedReader(file, self._turn)
            self.archive = Archive(reader)
        finally:
            file.seek(position)
        self.damage: dict[str, DamagedRecord] = {}
        self._stock = stock
        self._stops = stops
        self._unread = dict(self.archive.records)
        self._may_fetch = seeks and _is_worth_fetching(self.archive)
        self._fetcher: Fetcher | None = None
        self._fetching: ExitStack | None = None
        self._last_read: Record | None = None

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._stock, name)
        return partial(self._in_turn, method) if self._fetcher else method

    def get_record(self, name: str) -> bytes:
        data: bytes = self._in_turn(self._stock.get_record, name)
        self._check(name, data)
        return data

    def get_storage_from_record(self, name: str, nbytes: int, *rest: Any) -> Any:
        record = self.archive.records.get(name)
        if record is not None and nbytes:
            self._last_read = record
            if record.nbytes != nbytes:  # which torch 2.0 does not notice
                self._note(DamagedRecord.of_size(record, nbytes))
            elif self._may_fetch and (fetched := self._fetch(record)) is not None:
                return fetched
        with self._turn:
            result = self._stock.get_storage_from_record(name, nbytes, *rest)
        if record is not None and nbytes == record.nbytes > 0 and record.crc is not None:
            self._check(name, bytes_of(result.untyped_storage()))
        return result

    def check_the_rest(self) -> None:
        """Reads what torch has not: the tensors that it maps, or a TorchScript program."""
        reader, spans = self.archive.reader, []
        position = reader.file.tell()
        for record in self._unread.values():
            try:
                spans.append(self.archive.span(record))
            except DamagedRecord as damage:
                self.damage[record.name] = damage
        for name, fault in faults_in(reader, spans).items():
            if isinstance(fault, OSError):
                fault = DamagedRecord(name, f"cannot be read ({fault.strerror})")
            self.damage[name] = fault
        reader.file.seek(position)

    def close(self) -> None:
        """Stops the fetching, and leaves the file where torch's reader would have."""
        fetching, self._fetching, self._fetcher, self._may_fetch = self._fetching, None, None, False
        if fetching is None:
            return
        try:
            fetching.close()
            if (record := self._last_read) is not None:
                reader = self.archive.reader
                reader.file.seek(reader.start + self.archive.data_offset(record) + record.nbytes)
        except Exception as error:  # torch's reader will meet it, if it matters
            if not is_fault_of_reading(error):
                raise

    def _fetch(self, record: Record) -> torch.Tensor | None:
        if not is_large(record):
            return None
        try:
            if self._fetcher is None:
                self._fetching = ExitStack()
                fetcher = Fetcher(self.archive, verify=True, beside_torch=True)
                self._fetcher = self._fetching.enter_context(fetcher)
            storage = self._fetcher.take(record)
        except Exception as error:
            if not is_fault_of_reading(error):
                raise
            self.close()
            return None
        self._unread.pop(record.name, None)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    def _in_turn(self, method: Callable[..., Any], *args: Any) -> Any:
        with self._turn:
            return method(*args)

    def _check(self, name: str, data: bytes | memoryview) -> None:
        if (record := self._unread.pop(name, None)) is not None:
            try:
                check_crc(record, crc32(data))
            except DamagedRecord as damage:
                self._note(damage.with_traceback(None))

    def _note(self, damage: DamagedRecord) -> None:
        self.damage[damage.name] = damage
        if self._stops:
            raise Stopped


def is_fault_of_reading(error: Exception) -> bool:
    """False for what a signal handler raises, such as a TimeoutError without an errno."""
    if isinstance(error, OSError) and error.errno is not None:
        return True
    return isinstance(error, (DamagedRecord, CheckpointError, MemoryError, io.UnsupportedOperation))


def _is_worth_fetching(archive: Archive) -> bool:
    if archive.nbytes < _FETCHED_FROM_BYTES:
        return False
    large = list(filter(is_large, archive.records.values()))
    is_stored = all(record.method == zipspec.STORED for record in large)
    return is_stored and sum(record.nbytes for record in large) >= _FETCHED_FROM_BYTES
