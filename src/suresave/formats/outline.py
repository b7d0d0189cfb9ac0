"""Which tensors a checkpoint's pickle describes, and where, found without running any of it."""

import pickle
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from suresave.errors import BadFileError
from suresave.formats import keypaths, limits
from suresave.formats.pickle_nodes import HOLDERS, Dict, Instance, Node, Set, parts
from suresave.formats.pickle_reader import read_pickle
from suresave.formats.pickled_tensors import Tensor, describe
from suresave.storage.reading import Extent

# The dicts in which an nn.Module keeps its parts. Without them, a path reads as in its state dict.
_MODULE_DICTS = ("_modules", "_parameters", "_buffers")
_ORDERED_DICT = "collections.OrderedDict"
# A dict that stands under two keys is listed under both, until that has taken this many values.
_MOST_REPEATED_VALUES = 200_000

_Child = tuple[str, Node]  # the step that leads to it, or "" where it adds nothing to the path


class Entry(NamedTuple):
    """A tensor at one place. A tensor that stands at several places has an entry for each."""

    steps: tuple[str, ...]  # each as `keypaths.step` spells it
    node: Node
    tensor: Tensor
    # It is handed to a class of the user's, which may not accept None in its place.
    is_argument: bool

    @property
    def key(self) -> str:
        return "".join(self.steps).removeprefix(".") or keypaths.TOP_LEVEL


def tensor_keys(pickled: bytes) -> dict[str, list[str]]:
    """For each storage's key, the key paths of the tensors on it. Empty for a bad pickle."""
    try:
        return keys_by_storage(outline(read_pickle(Extent.of(pickled)).root))
    except BadFileError:
        return {}


def keys_by_storage(entries: Iterable[Entry]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for entry in entries:
        for storage_key in {view.storage.key for view in entry.tensor.views}:
            found.setdefault(storage_key, []).append(entry.key)
    return found


class _Level(NamedTuple):
    node: Node
    children: Iterator[_Child]
    steps: tuple[str, ...]
    path_chars: int
    is_argument: bool


def outline(root: Node) -> list[Entry]:
    """Every tensor under `root`, in the order of the pickle."""
    entries = []
    values = limits.Budget(limits.PICKLE_OPCODES, "values")
    path_chars = limits.Budget(limits.METADATA_BYTES, "characters in its keys")
    seen: set[int] = set()
    entered: set[int] = set()
    repeats_left = _MOST_REPEATED_VALUES
    levels = [_Level(None, iter([("", root)]), (), 0, False)]
    while levels:
        level = levels[-1]
        for step, node in level.children:
            values.spend(1)
            if type(node) not in HOLDERS:
                continue
            steps = (*level.steps, step) if step else level.steps
            chars = level.path_chars + len(step)
            if tensor := describe(node, values):
                path_chars.spend(chars)
                values.spend(len(tensor.shape))
                entries.append(Entry(steps, node, tensor, level.is_argument))
                if len(entries) > limits.RECORDS:
                    raise limits.exceeded(limits.RECORDS, "tensors")
                if tensor.attributes is None:
                    continue
            if id(node) in seen:
                if id(node) in entered or repeats_left <= 0 or not _is_container(node):
                    continue
                repeats_left -= 1 + len(parts(node))
            if len(levels) > limits.NESTING:
                raise limits.exceeded(limits.NESTING, "levels of nesting")
            seen.add(id(node))
            entered.add(id(node))
            inside = _of_state(tensor.attributes) if tensor else children(node)
            is_argument = _takes_arguments(node) if type(node) is not tuple else level.is_argument
            levels.append(_Level(node, inside, steps, chars, is_argument and not tensor))
            break
        else:
            entered.discard(id(levels.pop().node))
    return entries


def children(node: Node) -> Iterator[_Child]:
    """What a user would say that `node` holds."""
    if type(node) is Dict:
        return _of_pairs(node.items)
    if type(node) is Instance:
        return _of_instance(node)
    return _numbered(parts(node))


def _is_container(node: Node) -> bool:
    return type(node) in (Dict, Set, list, tuple) or (
        type(node) is Instance and node.maker_name == _ORDERED_DICT
    )


def _takes_arguments(node: Node) -> bool:
    if type(node) is not Instance or node.maker_name.startswith(("collections.", "builtins.")):
        return False
    states = (operands[0] for opcode, operands in node.changes or () if opcode == pickle.BUILD)
    called = node.opcode == pickle.REDUCE and any(type(part) in HOLDERS for part in node.arguments)
    return called or any(not _attribute_dicts(state) for state in states)


def _numbered(items: Iterable[Node], first: int = 0) -> Iterator[_Child]:
    # Spelling the index of each number in a long list would be most of the work.
    return (
        (f"[{index}]" if type(item) in HOLDERS else "", item)
        for index, item in enumerate(items, first)
    )


def _of_pairs(items: list[Node], first: int = 0) -> Iterator[_Child]:
    for index, (key, value) in enumerate(zip(items[::2], items[1::2], strict=True), first):
        if _is_spellable(key) or (
            type(key) is tuple and len(key) <= 16 and all(map(_is_spellable, key))
        ):
            yield keypaths.step(key), value
        else:  # such as the parameters by which an optimizer keeps its state
            yield f"[<key {index}>]", key
            yield f"[<value {index}>]", value


def _is_spellable(key: Node) -> bool:
    if isinstance(key, (str, bytes)):
        return type(key) is str or len(key) <= 1000
    return key is None or type(key) in (bool, float) or (type(key) is int and abs(key) < 1 << 256)


def _of_instance(node: Instance) -> Iterator[_Child]:
    arguments = node.arguments
    if node.maker_name == _ORDERED_DICT and len(arguments) == 1 and type(arguments[0]) is list:
        for index, pair in enumerate(arguments[0]):  # as Python 2 passed the items
            is_pair = type(pair) in (list, tuple) and len(pair) == 2
            yield from _of_pairs(list(pair), index) if is_pair else [("", pair)]
    elif len(arguments) == 1 and node.opcode == pickle.REDUCE:
        yield "", arguments[0]
    else:
        yield from _numbered(arguments)
    yield "", node.keywords
    if type(node.maker) is Instance:
        yield "", node.maker
    count = 0
    for opcode, operands in node.changes or ():
        if opcode == pickle.BUILD:
            yield from _of_state(operands[0])
        elif opcode == pickle.POP:
            for state in operands[0].arguments[1:]:
                yield from _of_state(state)
        elif opcode == pickle.SETITEMS:
            yield from _of_pairs(operands, count)
            count += len(operands) // 2
        else:
            yield from _numbered(operands, count)
            count += len(operands)


def _attribute_dicts(state: Node) -> list[Dict]:
    """An object's usual state is its __dict__, or a pair of that and its slots."""
    halves = state if type(state) is tuple and len(state) == 2 else (state,)
    if all(half is None or type(half) is Dict for half in halves):
        return [half for half in halves if half is not None]
    return []


def _of_state(state: Node) -> Iterator[_Child]:
    attribute_dicts = _attribute_dicts(state)
    if not attribute_dicts:
        yield "", state
    for attributes in attribute_dicts:
        for step, value in _of_pairs(attributes.items):
            yield "" if step[1:] in _MODULE_DICTS else step, value
