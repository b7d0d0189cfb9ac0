"""Digests of an entry's parts, by which ranks find out where their states differ."""

import ctypes
import io
import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from suresave.tensors import sampling, walking
from suresave.tensors.walking import Path, is_dtensor

_SAMPLED_VALUES = 256
_ROW_WORDS = 1021  # a prime, so that rows of the data do not line up with it


def leaves(value: Any) -> dict[Path, Any]:
    """Its tensors, and whatever holds none."""
    found: dict[Path, Any] = {}
    walking.rebuilt(value, found.__setitem__, _is_one_part)
    return found


def _is_one_part(container: Any) -> bool:
    if isinstance(container, Mapping):
        if not (isinstance(container, dict) and all(type(key) in (str, int) for key in container)):
            return True
        container = container.values()
    return not any(isinstance(item, (torch.Tensor, dict, list, tuple)) for item in container)


def digests(parts: dict[Path, Any], *, of_all_values: bool) -> dict[Path, int]:
    """Else a tensor's digest is of a sample. A device is waited for once."""
    found = {}
    on_devices: dict[torch.device, dict[Path, torch.Tensor]] = defaultdict(dict)
    for path, value in parts.items():
        if (values := None if is_dtensor(value) else sampling.plain(value)) is not None:
            on_devices[values.device][path] = _condensed(values, of_all_values)
        if values is not None or is_dtensor(value):
            found[path] = crc32(repr((value.shape, value.dtype)).encode())
        else:
            found[path] = crc32(_serialised(value))
    for condensed in on_devices.values():
        joined, at = torch.cat(list(condensed.values())).cpu(), 0
        data = ctypes.string_at(joined.data_ptr(), len(joined))
        for path, part in condensed.items():
            found[path] = crc32(data[at : (at := at + len(part))], found[path])
    return found


def _serialised(value: Any) -> bytes:
    if not any(walking.tensors_in(value)):
        return pickle.dumps(value)
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _condensed(tensor: torch.Tensor, of_all_values: bool) -> torch.Tensor:
    """Bytes that equal tensors have in common."""
    if not of_all_values:
        return _bytes(sampling.spread(tensor, _SAMPLED_VALUES))
    data = _bytes(tensor)
    if data.storage_offset() % 4:
        data = data.clone()
    whole = len(data) - len(data) % (4 * _ROW_WORDS)
    if not whole:
        return data
    rows = data[:whole].view(torch.int32).view(-1, _ROW_WORDS)
    # Both ways, or a value could move without changing a sum.
    sums = [_bytes(rows.sum(dim, dtype=torch.int32)) for dim in (0, 1)]
    return torch.cat([*sums, data[whole:]])


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return (
        flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    ).view(torch.uint8)
