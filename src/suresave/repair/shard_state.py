"""Puts the state of a sharded folder together again, as the nodes of one pickle."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from suresave import phrasing
from suresave.errors import BadFileError
from suresave.formats import dtypes, keypaths, limits, pickle_nodes
from suresave.formats.dcp_metadata import Item, Shard
from suresave.formats.labels import FRAME_FILE, OWN_KEY
from suresave.formats.pickle_nodes import Dict, Global, Instance, Node, Slot, Storage, is_count
from suresave.formats.pickled_tensors import dense_tensor, new_storage
from suresave.repair.damage import Damage, Problem, Scan, problem_of
from suresave.repair.shard_scan import ShardedFolder, examine, own_part

_ONLY_OF_A_FRAME = ("tensors", "metadata_crc")
_LOST_VALUE = Global("unreadable", "value")
_UNCOVERED = "is not made up exactly by the shards that the metadata lists."


@dataclass
class Tree:
    """Each item that is a tensor stands in it whole, on a storage of its own."""

    root: Node = None
    items: dict[int, Item] = field(default_factory=dict)  # by the id of the node that stands for it
    keys: dict[str, str] = field(default_factory=dict)  # each item's key path, by its name
    lost: dict[str, list[tuple[Shard, Damage]]] = field(default_factory=dict)  # other values
    scans: list[Scan] = field(default_factory=list)  # of the pickles that are part of it
    # The scan that has each of those pickles' storages, and its key there, by its key here.
    origins: dict[str, tuple[Scan, str]] = field(default_factory=dict)

    def adopt(self, scan: Scan) -> Node:
        """The root of another pickle, with its storages under keys that no other one has."""
        assert scan.pickle is not None
        for node in pickle_nodes.reachable(scan.pickle.root):
            if type(node) is Storage:
                key = f"{len(self.scans)}/{node.key}"
                self.origins[key], node.key = (scan, node.key), key
        self.scans.append(scan)
        return scan.pickle.root

    def storage_key(self, item: Item) -> str:
        return f"item/{item.name}"

    def stand_in(self, item: Item) -> Node:
        if item.dtype is None:
            node = Instance(_LOST_VALUE, ())
        else:
            nbytes = dtypes.nbytes(item.dtype, math.prod(item.shape))
            storage = new_storage(self.storage_key(item), item.dtype, nbytes)
            node = dense_tensor(storage, item.dtype, item.shape)
        self.items[id(node)] = item
        return node

    def problems_of(
        self, folder: ShardedFolder, item: Item, damaged: Iterable[tuple[Shard, Damage]]
    ) -> list[Problem]:
        """One sentence for each way in which an item is damaged, with the files concerned."""
        key = self.keys[item.name]
        files: dict[Damage, dict[str, None]] = {}
        for shard, damage in damaged:
            files.setdefault(damage, {})[phrasing.printable(shard.file)] = None
        problems = [
            Problem(cause, f"{key} has a shard in {phrasing.listing(list(names))} that {label}.")
            for (cause, label), names in files.items()
        ]
        if item.name in folder.uncovered:
            problems.append(Problem("incomplete-directory", f"{key} {_UNCOVERED}"))
        return problems

    def all_problems(
        self, folder: ShardedFolder, damaged: dict[str, list[tuple[Shard, Damage]]]
    ) -> list[Problem]:
        return folder.problems + [
            problem
            for item in folder.items
            for problem in self.problems_of(folder, item, damaged.get(item.name, ()))
        ]


def _assemble(folder: ShardedFolder) -> Tree:
    """It reads no tensor, but from stock DCP's folder the other values, which lie in shards."""
    tree = Tree(keys={item.name: keypaths.spell(item.path) for item in folder.items})
    if folder.frame is not None:
        _fill_frame(tree, folder.frame, folder.items)
        return tree
    values: dict[str, Node] = {}
    shards = (shard for item in folder.items if item.dtype is None for shard in item.shards)
    for shard, found in examine(folder, shards):
        if isinstance(found, Scan):
            values[shard.name] = tree.adopt(found)
        else:
            tree.lost[shard.name] = [(shard, found)]
    nest = _Nest(len(folder.items))
    for item in folder.items:
        nest.put(item, values[item.name] if item.name in values else tree.stand_in(item))
    for mapping in nest.mappings:
        _number_optimizer_state(mapping)
    tree.root = nest.root
    return tree


def _fill_frame(tree: Tree, frame: Scan, items: Sequence[Item]) -> None:
    misfit = BadFileError("corrupt-file", f"Its {FRAME_FILE} does not fit its metadata.")
    tensors = {item.name: item for item in items if item.dtype is not None}
    listed = own_part(frame).get("tensors")
    if type(listed) is not list:
        raise misfit
    tree.root = tree.adopt(frame)
    indexes: dict[int, dict[Hashable, Slot]] = {}

    def slot_in(node: Node, key: Node) -> Slot:
        if type(node) is list and is_count(key) and key < len(node):
            return node, key
        if id(node) not in indexes:
            slots = pickle_nodes.slots(node) or ()
            indexes[id(node)] = {pickle_nodes.identity(name): slot for name, slot in slots}
        if (slot := indexes[id(node)].get(pickle_nodes.identity(key))) is None:
            raise misfit
        return slot

    budget = limits.Budget(limits.PICKLE_OPCODES, "values")
    for listing in list(listed):
        match listing:
            case (tuple(path), str(name), *_) if name in tensors:
                budget.spend(len(path))
                holder, at = [tree.root], 0
                for key in path:
                    holder, at = slot_in(holder[at], key)
                if holder[at] is not None:
                    raise misfit
                holder[at] = tree.stand_in(tensors.pop(name))
                if all(type(key) is str or is_count(key) for key in path):
                    tree.keys[name] = keypaths.spell(path)  # DCP has made strings of the numbers
            case _:
                raise misfit
    own = pickle_nodes.by_name(tree.root)[OWN_KEY]
    if type(own) is Dict:
        kept = [pair for pair in pickle_nodes.pairs(own) or () if pair[0] not in _ONLY_OF_A_FRAME]
        own.items = [node for pair in kept for node in pair]


class _Nest:
    """The dicts and lists that DCP has flattened."""

    def __init__(self, count: int) -> None:
        self.root = Dict([])
        self.mappings = [self.root]
        self._branches: dict[tuple[int, str | int], Node] = {}
        self._leaves: set[tuple[int, str | int]] = set()
        self._list_places = limits.Budget(count + limits.RECORDS, "places in its lists")

    def put(self, item: Item, value: Node) -> None:
        holder: Node = self.root
        for key, following in zip(item.path, (*item.path[1:], None), strict=True):
            place = id(holder), key
            is_taken = place in self._leaves or (following is None and place in self._branches)
            if is_taken or (type(holder) is Dict) != (type(key) is str):
                shown = phrasing.printable(item.name[:200])
                raise BadFileError("corrupt-file", f"Its metadata has no free place for {shown}.")
            if following is None:
                self._leaves.add(place)
                self._insert(holder, key, value)
                return
            if place not in self._branches:
                branch: Node = Dict([]) if type(following) is str else []
                self.mappings += [branch] if type(branch) is Dict else []
                self._branches[place] = branch
                self._insert(holder, key, branch)
            holder = self._branches[place]

    def _insert(self, holder: Node, key: str | int, value: Node) -> None:
        if isinstance(key, str):
            holder.items += [key, value]
            return
        self._list_places.spend(lacking := max(0, key + 1 - len(holder)))
        holder += [None] * lacking
        holder[key] = value


def _number_optimizer_state(mapping: Dict) -> None:
    """DCP makes strings of all keys, and an optimizer silently ignores a state under "0"."""
    fields = pickle_nodes.by_name(mapping)
    state, groups = fields.get("state"), fields.get("param_groups")
    if type(state) is not Dict or type(groups) is not list:
        return
    listed = (pickle_nodes.by_name(group).get("params") for group in groups)
    numbers = {
        str(n): n for params in listed if type(params) is list for n in params if is_count(n)
    }
    if all(type(key) is str and key in numbers for key in state.items[::2]):
        state.items[::2] = [numbers[key] for key in state.items[::2]]


def tree_of(folder: ShardedFolder) -> Tree | None:
    """None where the folder does not tell what it should hold. Its problems then say why."""
    try:
        return _assemble(folder) if folder.is_described else None
    except BadFileError as error:
        folder.problems.append(problem_of(error))
        return None
