"""The .metadata of torch.distributed.checkpoint (DCP): what a folder holds, and in which files.

DCP reads it with plain pickle. Here it is read inertly, and nothing in it is taken on trust.
"""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from suresave import phrasing
from suresave.errors import BadFileError
from suresave.formats import dtypes, limits, pickle_nodes
from suresave.formats.pickle_nodes import Instance, Node, is_count
from suresave.formats.pickle_reader import read_pickle
from suresave.formats.pickled_tensors import dtype_of, shape_of
from suresave.storage.reading import Extent

FILE_NAME = ".metadata"
SHARD_SUFFIX = ".distcp"
# With use_collectives=False, each rank writes the metadata of its own shards.
RANKS_FILE_NAME = re.compile(r"__(\d{1,9})\.metadata")
MODULE = b"torch.distributed.checkpoint"

_LEAVES_THE_FOLDER = re.compile(r"^/|^$|[\\:\0\ud800-\udfff]|(^|/)\.\.(/|$)")

Shape = tuple[int, ...]


class Shard(NamedTuple):
    """A torch archive inside a file. It holds a box of a tensor, or any other value."""

    name: str  # of its item
    dtype: str | None  # None for a value that is no tensor
    offsets: Shape
    sizes: Shape
    file: str
    offset: int
    nbytes: int
    is_transformed: bool  # by an extension, such as compression


@dataclass(eq=False)
class Item:
    name: str
    path: tuple[str | int, ...]  # in the nested state. A number is a place in a list.
    dtype: str | None
    shape: Shape
    shards: list[Shard]


class _Nonsense(Exception):
    pass


def read_items(extent: Extent) -> list[Item]:
    """In the order of the state that was saved."""
    root = read_pickle(extent, most_opcodes=limits.DCP_OPCODES).root
    fields = pickle_nodes.by_name(root)
    described = pickle_nodes.pairs(fields.get("state_dict_metadata"))
    stored = pickle_nodes.pairs(fields.get("storage_data"))
    try:
        if described is None or stored is None:
            raise _Nonsense("does not say what the folder holds")
        # Each table may refer to one long list many times over.
        budget = limits.Budget(limits.DCP_OPCODES, "values")
        places = dict(_place(index, where, budget) for index, where in stored)
        paths = pickle_nodes.by_name(fields.get("planner_data"))
        items = [
            _item(name, node, paths.get(name), places, budget) for name, node in _named(described)
        ]
    except _Nonsense as nonsense:
        raise BadFileError("corrupt-file", f"It {nonsense}.") from None
    order = {name: at for at, name in enumerate(paths)}
    return sorted(items, key=lambda item: order.get(item.name, len(order)))


def merged(ranks: Iterable[Sequence[Item]]) -> list[Item]:
    """The items of several ranks' metadata. Of a shard that many wrote, the first counts."""
    items: dict[str, Item] = {}
    boxes: dict[str, set[tuple[Shape, Shape]]] = {}
    for item in itertools.chain.from_iterable(ranks):
        first = items.setdefault(item.name, Item(item.name, item.path, item.dtype, item.shape, []))
        if (first.dtype, first.shape) != (item.dtype, item.shape):
            raise BadFileError("corrupt-file", f"Its ranks disagree about {_shown(item.name)}.")
        known = boxes.setdefault(item.name, set())
        first.shards += [s for s in item.shards if (s.offsets, s.sizes) not in known]
        known.update((shard.offsets, shard.sizes) for shard in item.shards)
    return list(items.values())


def is_covered(item: Item, budget: limits.Budget) -> bool:
    """Whether each of its elements is in exactly one shard."""
    shards = [shard for shard in item.shards if 0 not in shard.sizes]
    if sum(math.prod(shard.sizes) for shard in shards) != math.prod(item.shape):
        return False
    if len(shards) < 2:
        return True
    # The shards' edges make a grid, in which no cell may be taken twice.
    edges = []
    for axis in range(len(item.shape)):
        cuts = {s.offsets[axis] + side * s.sizes[axis] for s in shards for side in (0, 1)}
        edges.append({cut: number for number, cut in enumerate(sorted(cuts))})
    taken: set[Shape] = set()
    for shard in shards:
        sides = zip(edges, shard.offsets, shard.sizes, strict=True)
        ranges = [range(cuts[at], cuts[at + size]) for cuts, at, size in sides]
        budget.spend(math.prod(map(len, ranges)))
        cells = set(itertools.product(*ranges))
        if not taken.isdisjoint(cells):
            return False
        taken |= cells
    return True


def is_raw(items: Sequence[Item]) -> bool:
    """Whether DCP was told to write safetensors, for which it records only each tensor's size."""
    shards = [shard for item in items for shard in item.shards if shard.dtype]
    return bool(shards) and all(
        shard.nbytes == dtypes.nbytes(shard.dtype or "", math.prod(shard.sizes)) for shard in shards
    )


_Place = tuple[str, int, int, bool]


def _named(described: list[tuple[Node, Node]]) -> Iterable[tuple[str, Node]]:
    if not all(type(name) is str for name, _ in described):
        raise _Nonsense("has an item without a name")
    return dict(described).items()


def _fields(node: Node, budget: limits.Budget) -> dict[str, Node]:
    fields = pickle_nodes.by_name(node)
    budget.spend(1 + len(fields))
    return fields


def _place(
    index: Node, where: Node, budget: limits.Budget
) -> tuple[tuple[str, Shape | None], _Place]:
    key, place = _fields(index, budget), _fields(where, budget)
    name, file = key.get("fqn"), place.get("relative_path")
    offset, nbytes = place.get("offset", -1), place.get("length", -1)
    if not (type(name) is str and type(file) is str and is_count(offset) and is_count(nbytes)):
        raise _Nonsense("does not say where a shard lies")
    if len(file) > limits.FILE_NAME_CHARS or _LEAVES_THE_FOLDER.search(file):
        raise _Nonsense(f"names {_shown(file)}, which is no file inside the folder")
    is_transformed = bool(place.get("transform_descriptors"))
    return (name, shape_of(key.get("offset"))), (file, offset, nbytes, is_transformed)


def _item(
    name: str,
    node: Node,
    path: Node,
    places: dict[tuple[str, Shape | None], _Place],
    budget: limits.Budget,
) -> Item:
    impossible = _Nonsense(f"has an impossible entry for {_shown(name)}")
    path = (name,) if path is None else path
    if type(path) is not tuple or not 0 < len(path) <= limits.NESTING or type(path[0]) is not str:
        raise impossible
    budget.spend(len(path))
    if type(node) is not Instance or not all(type(key) is str or is_count(key) for key in path):
        raise impossible
    if node.maker_name.endswith(".BytesStorageMetadata"):
        place = places.get((name, None))
        return Item(name, path, None, (), [Shard(name, None, (), (), *place)] if place else [])
    fields = _fields(node, budget)
    state = pickle_nodes.state_of(fields.get("properties"))
    dtype = dtype_of(state[0] if type(state) is tuple and state else None)
    shape, chunks = shape_of(fields.get("size")), fields.get("chunks")
    if shape is None or type(chunks) is not list or not dtypes.is_known(dtype):
        raise impossible
    if not is_count(dtypes.nbytes(dtype, math.prod(filter(None, shape)))):
        raise impossible
    shards: dict[Shape, Shard] = {}
    for chunk in chunks:
        box = _fields(chunk, budget)
        offsets, sizes = shape_of(box.get("offsets")), shape_of(box.get("sizes"))
        if offsets is None or sizes is None or not len(offsets) == len(sizes) == len(shape):
            raise impossible
        budget.spend(len(shape))
        sides = zip(offsets, sizes, shape, strict=True)
        if 0 not in sizes and any(at + size > whole for at, size, whole in sides):
            raise impossible
        # DCP finds a shard by its offsets, which an empty one may have in common with another.
        if (place := places.get((name, offsets))) and (offsets not in shards or 0 not in sizes):
            shards[offsets] = Shard(name, dtype, offsets, sizes, *place)
    return Item(name, path, dtype, shape, list(shards.values()))


def _shown(name: str) -> str:
    return phrasing.printable(name[:200])
