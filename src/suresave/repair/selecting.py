"""Finds the part of a state that a key path names, spelt as `inspect` shows it."""

from collections.abc import Iterator
from itertools import islice

from suresave import phrasing
from suresave.formats import keypaths, limits, pickle_nodes
from suresave.formats.pickle_nodes import HOLDERS, Dict, Node
from suresave.formats.pickled_tensors import children
from suresave.repair.copying import WrongRequest

_MOST_SUGGESTED = 10
_MOST_CONSIDERED = 100_000


def select(root: Node, key: str) -> Node:
    """A key may also end between the dots of a state dict's names, and so take off a prefix."""
    wanted = key if key.startswith("[") else "." + key
    budget = limits.Budget(limits.PICKLE_OPCODES, "values")
    visited = [(root, wanted)]
    seen: set[tuple[int, int]] = set()
    for node, rest in visited:  # which grows
        for step, child in _steps(node):
            budget.spend(1)
            if step == rest:
                return child
            leads_there = rest.startswith(step) and rest[len(step)] in ".["
            place = id(child), len(rest) - len(step)
            if leads_there and type(child) in HOLDERS and place not in seen:
                seen.add(place)
                visited.append((child, rest[len(step) :]))
    nearest_first = sorted(visited, key=lambda pair: len(pair[1]))
    for node, rest in nearest_first:
        prefix = rest.removeprefix(".") + "."
        pairs = pickle_nodes.by_name(node).items() if pickle_nodes.pairs(node) else ()
        under = [(name[len(prefix) :], value) for name, value in pairs if name.startswith(prefix)]
        if under:
            return Dict([part for pair in under for part in pair])
    shortest = len(nearest_first[0][1])
    holders = [node for node, rest in nearest_first if len(rest) == shortest]
    raise _no_such_key(key, wanted[: len(wanted) - shortest].removeprefix("."), holders)


def _steps(node: Node) -> Iterator[tuple[str, Node]]:
    if type(node) in (list, tuple):
        return ((keypaths.step(index), item) for index, item in enumerate(node))
    return children(node)


def _no_such_key(key: str, reached: str, holders: list[Node]) -> WrongRequest:
    steps = (step for node in holders for step, _ in islice(_steps(node), _MOST_CONSIDERED))
    names = dict.fromkeys(step.removeprefix(".").partition(".")[0] for step in steps if step)
    names.pop("_metadata", None)
    there = phrasing.listing(list(names), _MOST_SUGGESTED) or "no keys"
    where = f"Under {phrasing.printable(reached)}" if reached else "At the top"
    return WrongRequest(f"The checkpoint has no key {key!r}. {where} it has {there}.")
