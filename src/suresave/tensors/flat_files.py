"""Plans files that are no pickle of ours: safetensors, and bytes that are already made."""

import sys
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch

from suresave.formats import keypaths, safetensors_header
from suresave.tensors import private, storages
from suresave.tensors.payload import Source, TensorPayload
from suresave.tensors.planning import Plan, Prepared, unsaveable_error
from suresave.tensors.tracing import Unsaveable


def prepare_bytes(data: memoryview) -> Prepared:
    return _prepared([data], [len(data)])


def prepare_safetensors(tensors: Any, metadata: Any, shown: str) -> Prepared | None:
    """None for input that the library refuses or treats specially: it is the better judge."""
    if not (
        sys.byteorder == "little"
        and isinstance(tensors, dict)
        and all(_is_plain(name, tensor) for name, tensor in tensors.items())
        and (metadata is None or _is_text_table(metadata))
    ):
        return None
    for name, tensor in tensors.items():
        needed = storages.reach(tensor, tensor.numel()) * tensor.element_size()
        if tensor.numel() and needed > (held := tensor.untyped_storage().nbytes()):
            bad = storages.hollow(tensor, needed, held)
            problem = Unsaveable(bad.cause, keypaths.spell([name]), bad.problem, bad.advice)
            raise unsaveable_error(problem, shown)
    if _any_overlap(tensors):
        return None
    entries = [
        safetensors_header.Entry(
            name, _dtype_name(t), tuple(t.size()), t.numel() * t.element_size()
        )
        for name, t in tensors.items()
    ]
    header, ordered = safetensors_header.lay_out(entries, metadata)
    sources: list[Source] = [memoryview(header)]
    for tensor in (tensors[entry.name] for entry in ordered):
        start = tensor.storage_offset() * tensor.element_size()
        sources.append((tensor.untyped_storage(), tensor.device, start))
    return _prepared(sources, [len(header), *(entry.nbytes for entry in ordered)])


def _prepared(sources: list[Source], sizes: list[int]) -> Prepared:
    *offsets, nbytes = accumulate(sizes, initial=0)
    return Prepared(Plan(nbytes, [], []), TensorPayload(nbytes, sources, offsets, sizes))


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_plain(name: object, tensor: Any) -> bool:
    return (
        isinstance(name, str)
        and name != "__metadata__"
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and _dtype_name(tensor) in safetensors_header.DTYPES
    )


def _is_text_table(metadata: object) -> bool:
    return isinstance(metadata, dict) and all(
        isinstance(key, str) and isinstance(value, str) for key, value in metadata.items()
    )


def _any_overlap(tensors: Mapping[str, torch.Tensor]) -> bool:
    spans = sorted(
        (private.storage_identity(t.untyped_storage()), t.data_ptr(), t.numel() * t.element_size())
        for t in tensors.values()
        if t.numel()
    )
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in pairwise(spans))
