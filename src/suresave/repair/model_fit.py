"""Whether a checkpoint's weights are those of the running model, by their names and shapes.

A trainer may leave out tied or frozen weights, save an adapter alone, and rename keys. So only
what none of these explains counts.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from suresave import phrasing

Shapes = Mapping[str, Sequence[int]]

# What DDP, torch.compile, FSDP, activation checkpointing and PEFT put into a key.
_WRAPPER = re.compile(
    r"module|_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module|base_layer|default"
    r"|modules_to_save"
)
_RENAMED_SHARE = 0.8  # of the shapes, which a new name leaves as they are


def misfits(saved: Shapes, running: Shapes) -> list[str]:
    """A sentence for each kind of difference. Nothing where the two cannot be compared."""
    there, here = _parameters(saved), _parameters(running)
    if not there or not here:
        return []
    there, here = _aligned(there, here)
    shared = [key for key in here if key in there]
    if _are_unrelated(there, here):
        only_there, only_here = (
            _listed(key for key in one if key not in shared) for one in (there, here)
        )
        return [
            f"Of its {phrasing.count(len(there), 'weight')}, the model has {len(shared):,}: it "
            f"holds {only_there}, and the model {only_here}."
        ]
    found = []
    reshaped = [
        f"{key} ({list(there[key])} there, {list(here[key])} here)"
        for key in shared
        if _differ(there[key], here[key])
    ]
    if reshaped:
        numbers = f"{len(reshaped):,} of {phrasing.count(len(shared), 'weight')}"
        found.append(f"The shapes differ in {numbers}: {_listed(reshaped)}.")
    theirs, ours = _layers(there), _layers(here)
    is_adapter = any("lora_" in key for key in shared)  # which may cover only some layers
    for stack in sorted(theirs.keys() & ours.keys()):
        old, new = theirs[stack], ours[stack]
        if max(old) > max(new) or (max(old) < max(new) and min(old) == min(new) and not is_adapter):
            name = phrasing.printable(stack.rstrip(".")) or "The model"
            layers = phrasing.count(len(old), "layer")
            return [*found, f"{name} has {layers} there, and {len(new):,} here."]
    return found


def _parameters(shapes: Shapes) -> Shapes:
    """A buffer, such as a cache or an observer's range, may change its shape as the run goes."""
    plain = {
        ".".join(part for part in key.split(".") if not _WRAPPER.fullmatch(part)): tuple(shape)
        for key, shape in shapes.items()
    }
    return {k: shape for k, shape in plain.items() if k.rpartition(".")[2] in ("weight", "bias")}


def _aligned(there: Shapes, here: Shapes) -> tuple[Shapes, Shapes]:
    """Without the prefix, such as `state_dict.`, that one of them has before the other's keys."""

    def agreement(pair: tuple[Shapes, Shapes]) -> tuple[int, int]:
        one, other = pair
        return len(one.keys() & other.keys()), len(one.items() & other.items())

    options = [(there, here)]
    options += [(inner, here) for inner in _below_prefixes(there, here)]
    options += [(there, inner) for inner in _below_prefixes(here, there)]
    return max(options, key=agreement)


def _below_prefixes(longer: Shapes, shorter: Shapes) -> list[Shapes]:
    found: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
    for key, shape in longer.items():
        for dot in re.finditer(r"\.", key):
            found[key[: dot.end()]][key[dot.end() :]] = shape
    return [inner for inner in found.values() if any(key in shorter for key in inner)]


def _differ(there: Sequence[int], here: Sequence[int]) -> bool:
    """A rank of a sharded model holds an empty or a flattened piece, and a lazy layer nothing."""
    is_piece = len(there) != len(here) and min(len(there), len(here)) <= 1
    return there != here and not is_piece and bool(math.prod(there) and math.prod(here))


def _layers(shapes: Shapes) -> dict[str, set[int]]:
    """The numbers in each outermost list of layers."""
    found = defaultdict(set)
    for key in shapes:
        if match := re.match(r"((?:[^.]+\.)*?)(\d{1,9})\.", key):
            found[match[1]].add(int(match[2]))
    return found


def _are_unrelated(there: Shapes, here: Shapes) -> bool:
    """Two language models share little more than `lm_head.weight`, if they are not of one kind."""
    theirs, ours = ({_inner_name(key) for key in shapes} for shapes in (there, here))
    shared = len(theirs & ours)
    alike = sum((Counter(there.values()) & Counter(here.values())).values())
    is_renamed = shared > 0 and alike >= _RENAMED_SHARE * len(here)
    return shared * 2 < min(len(theirs), len(ours)) and not is_renamed


def _inner_name(key: str) -> str:
    """What is left of a key when a library has renamed the outer modules."""
    match = re.search(r"\.\d+\.[^.]+\..+", key)
    return match[0] if match else key


def _listed(names: Iterable[str]) -> str:
    return phrasing.listing([phrasing.printable(name) for name in names])
