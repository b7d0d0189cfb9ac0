"""Lays out a nested state as a safetensors file, which holds only dense tensors by name."""

import re
from collections.abc import Callable, Iterator

from suresave import phrasing
from suresave.formats import (
    dtypes,
    keypaths,
    limits,
    pickle_nodes,
    safetensors_header,
    strided_reader,
)
from suresave.formats.pickle_nodes import HOLDERS, Node, Storage, is_count
from suresave.formats.pickled_tensors import Entry, outline
from suresave.formats.strided_reader import Block
from suresave.repair.copying import WrongRequest
from suresave.storage import pipeline
from suresave.storage.pipeline import CopiedPayload
from suresave.storage.reading import Extent

_INDEX = re.compile(r"\[(\d+)\]$")
_RESERVED_NAME = "__metadata__"
_ADVICE = "Export to a .pt file, or choose a part with --key."


def flattened(root: Node, name_of_root: str) -> tuple[dict[str, Entry], list[str]]:
    """The tensors by their dotted names, and the key paths of all other values."""
    tensors: dict[str, Entry] = {}
    others = []
    budget = limits.Budget(limits.METADATA_BYTES, "characters in its keys")
    for keys, node in _leaves(root):
        names = [key if isinstance(key, str) else _spelt(key) for key in keys]
        entries = outline(node) if type(node) in HOLDERS else []
        budget.spend(sum(map(len, names)) * (1 + len(entries)))
        if not entries:
            others.append(keypaths.spell(key if _is_plain(key) else "?" for key in keys))
        for entry in entries:
            inside = [_INDEX.sub(r"\1", step).removeprefix(".") for step in entry.steps]
            name = ".".join(names + inside) or name_of_root
            if name in tensors or name == _RESERVED_NAME or re.search("[\ud800-\udfff]", name):
                raise WrongRequest(
                    f"The name {phrasing.printable(name[:200])} is taken, or is none that "
                    f"safetensors allows. {_ADVICE}"
                )
            tensors[name] = entry
        if len(tensors) > limits.RECORDS:
            raise limits.exceeded(limits.RECORDS, "tensors")
    return tensors, others


def _is_plain(key: Node) -> bool:
    return key is None or is_count(key) or isinstance(key, (str, bool, float))


def _spelt(key: Node) -> str:
    return str(key) if _is_plain(key) or (type(key) is int and is_count(-key)) else "?"


def _leaves(root: Node) -> Iterator[tuple[tuple[Node, ...], Node]]:
    """Each value that is neither a dict nor a list of anything but scalars, with its keys."""
    budget = limits.Budget(limits.PICKLE_OPCODES, "values")
    waiting: list[tuple[tuple[Node, ...], Node]] = [((), root)]
    while waiting:
        keys, node = waiting.pop()
        inside = pickle_nodes.pairs(node)
        if type(node) in (list, tuple):
            budget.spend(len(node))
            inside = list(enumerate(node)) if HOLDERS.intersection(map(type, node)) else None
        if not inside:
            if type(node) in HOLDERS and type(node) not in (list, tuple):
                budget.spend(sum(1 for _ in pickle_nodes.reachable(node)))
            yield keys, node
            continue
        if len(keys) > limits.NESTING:
            raise limits.exceeded(limits.NESTING, "levels of nesting")
        budget.spend(len(inside) * (1 + len(keys)))
        waiting += [((*keys, key), value) for key, value in reversed(inside)]


def as_safetensors(
    tensors: dict[str, Entry], extent_of: Callable[[Storage], Extent], metadata: dict[str, str]
) -> CopiedPayload:
    """Each name gets data of its own, as the format has no way to share any."""
    if not tensors:
        raise WrongRequest("There is no tensor in it, and safetensors holds nothing else.")
    extents = {name: _values(name, entry, extent_of) for name, entry in tensors.items()}
    entries = [
        safetensors_header.Entry(name, entry.tensor.dtype, entry.tensor.shape, extents[name].nbytes)
        for name, entry in tensors.items()
    ]
    header, ordered = safetensors_header.lay_out(entries, metadata)
    if len(header) > limits.JSON_BYTES:
        raise WrongRequest(f"It has more tensors than safetensors can list. {_ADVICE}")
    return pipeline.plain_file_of([header, *(extents[entry.name] for entry in ordered)])


def _values(name: str, entry: Entry, extent_of: Callable[[Storage], Extent]) -> Extent:
    tensor, shown = entry.tensor, phrasing.printable(name[:200])
    if len(tensor.views) != 1 or (strides := tensor.views[0].strides) is None:
        raise WrongRequest(
            f"safetensors cannot hold {shown}, which is no plain dense tensor: it may be sparse, "
            f"quantized, conjugated, a meta tensor or one rank's DTensor. {_ADVICE}"
        )
    if not (safetensors_header.is_torch_dtype(tensor.dtype) or tensor.dtype in dtypes.PACKED_BITS):
        raise WrongRequest(f"safetensors cannot hold {shown}, which is {tensor.dtype}. {_ADVICE}")
    view = tensor.views[0]
    extent = extent_of(view.storage).part(view.start_byte, view.stop_byte - view.start_byte)
    if view.is_plain:
        return extent
    block = Block((0,) * len(view.shape), view.shape, strides, extent)
    return strided_reader.gathered(view.shape, dtypes.nbytes(view.dtype, 1), [block])
