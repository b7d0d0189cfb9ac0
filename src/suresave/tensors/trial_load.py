"""Finds out whether `weights_only=True` would load a value, without copying its tensors."""

import io
import pickle
import sys
import warnings
from contextlib import suppress
from typing import Any

import torch

from suresave.formats.archive_reader import PICKLE_NAME, STORAGE_PREFIX
from suresave.tensors import private
from suresave.tensors.pickling import Pickled, pickle_state

_MOST_COPIED_BYTES = 1 << 20


def load(value: object) -> Any:
    """What a load would return, or raise.

    The values of a device's large tensors are made up, and large arrays and bytes may be cut short.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _unpickle(value)
        except private.ReaderRefused:
            torch.save(value, buffer := io.BytesIO())
            buffer.seek(0)
            return torch.load(buffer, map_location="cpu", weights_only=True)


def _unpickle(value: object) -> Any:
    pickled = pickle_state(value, drop=False, shorten=True)
    if pickled.collector.large_values.nbytes:
        with suppress(Exception):  # a class may insist on all of its data
            return private.unpickle_records(_Records(pickled), "cpu", True)
        pickled = pickle_state(value, drop=False)
    return private.unpickle_records(_Records(pickled), "cpu", True)


def accepts(module: str, name: str) -> bool:
    """Whether it takes this class or function now. Nothing is imported or called."""
    try:
        private.unpickle_weights_only(f"c{module}\n{name}\n.".encode())
    except (pickle.UnpicklingError, RuntimeError):  # the second before torch 2.5
        return False
    return True


class _Records:
    """Stands in for torch's zip reader. Unlike a load's, it has no file: the storages are live."""

    def __init__(self, pickled: Pickled) -> None:
        self._storages = pickled.collector.storages
        self._small = {PICKLE_NAME: bytes(pickled.data), "byteorder": sys.byteorder.encode()}

    def has_record(self, name: str) -> bool:
        return name in self._small

    def get_record(self, name: str) -> bytes:
        return self._small[name]

    def get_storage_from_record(self, name: str, nbytes: int, _: object) -> private.LoadedRecord:
        storage = self._storages[int(name.removeprefix(STORAGE_PREFIX))]
        if nbytes and (storage.device.type == "cpu" or nbytes <= _MOST_COPIED_BYTES):
            return private.LoadedRecord(storage.cpu())
        return private.LoadedRecord(torch.UntypedStorage(nbytes, device="cpu"))  # never touched

    def serialization_id(self) -> str:
        return ""
