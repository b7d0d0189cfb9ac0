"""What to keep. Each rule is a pure function of the checkpoints' records."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Literal, get_args

from suresave.formats.checkpoint import Checkpoint


def _require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}.")


@dataclass(frozen=True)
class Last:
    """Keep the `n` checkpoints that were saved last."""

    n: int

    def __post_init__(self) -> None:
        _require_count("Last's n", self.n)

    def _select(self, checkpoints: Sequence[Checkpoint]) -> Iterable[Checkpoint]:
        return [each for each, count, _ in _with_successors(checkpoints) if count < self.n]


@dataclass(frozen=True)
class Best:
    """Keep the `n` checkpoints with the best value of a metric. Of equals, the earlier one."""

    metric: str
    n: int = 1
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        _require_count("Best's n", self.n)
        if not isinstance(self.metric, str):
            raise ValueError(f"Best takes the name of a metric first, not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f"Best's mode must be 'min' or 'max', not {self.mode!r}.")

    def _select(self, checkpoints: Sequence[Checkpoint]) -> Iterable[Checkpoint]:
        sign = 1 if self.mode == "min" else -1
        scored = [
            (sign * value, each)
            for each in checkpoints
            if isinstance(value := each.metrics.get(self.metric), (int, float)) and each.is_finite
        ]
        return [each for _, each in sorted(scored, key=lambda pair: pair[0])[: self.n]]


@dataclass(frozen=True)
class Every:
    """Keep, for good, each checkpoint whose step is a multiple of `steps`."""

    steps: int

    def __post_init__(self) -> None:
        _require_count("Every's steps", self.steps)

    def _select(self, checkpoints: Sequence[Checkpoint]) -> Iterable[Checkpoint]:
        return [each for each in checkpoints if each.step % self.steps == 0]


Rule = Last | Best | Every


def rules_from(keep: int | Rule | Sequence[int | Rule]) -> list[Rule]:
    given = list(keep) if isinstance(keep, (list, tuple)) else [keep]
    rules = [Last(rule) if isinstance(rule, int) else rule for rule in given]
    if not rules or not all(isinstance(rule, Rule) for rule in rules):
        raise ValueError(f"keep must be a number, or a list of Last, Best and Every, not {keep!r}.")
    return rules  # type: ignore[return-value]


def as_data(rules: Sequence[Rule]) -> list[list[object]]:
    return [[type(rule).__name__, *astuple(rule)] for rule in rules]


def from_data(data: Sequence[Any]) -> list[Rule]:
    """None at all if one is not understood."""
    kinds = {kind.__name__: kind for kind in get_args(Rule)}
    try:
        return [kinds[name](*arguments) for name, *arguments in data]
    except (KeyError, TypeError, ValueError):
        return []


def selected(checkpoints: Iterable[Checkpoint], rules: Iterable[Rule]) -> set[Checkpoint]:
    regular = sorted((c for c in checkpoints if not c.interrupted), key=lambda each: each.order)
    return {each for rule in rules for each in rule._select(regular)}


def surplus(checkpoints: Iterable[Checkpoint], rules: Sequence[Rule]) -> list[Checkpoint]:
    """What may be deleted, the oldest first. Rules ignore the interrupted ones.

    Whatever the rules, a checkpoint stays if it is its trainer's best, or until a later, whole one
    has all of its parts and is as finite. That is judged by comparison, as a mask never is finite.
    """
    ordered = sorted(checkpoints, key=lambda each: each.order)
    kept = selected(ordered, rules)
    return [
        each
        for each, _, least_non_finite in _with_successors(ordered)
        if not (each in kept or each.is_best or each.non_finite < least_non_finite)
    ][::-1]


def least_needed_first(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """For a trainer whose own limit says how many go: last the newest, and before it the best."""
    newest = max(checkpoints, key=lambda each: each.order, default=None)
    return sorted(checkpoints, key=lambda c: (c is newest, c.is_best, c.is_whole, c.order))


def _with_successors(ordered: Sequence[Checkpoint]) -> Iterator[tuple[Checkpoint, int, float]]:
    """The newest first, each with the count of its successors and their lowest `non_finite`."""
    later: dict[frozenset[Hashable], list[int]] = defaultdict(list)  # running minimums, by parts
    for each in reversed(ordered):
        found = [lowest for parts, lowest in later.items() if each.parts <= parts]
        yield each, sum(map(len, found)), min((lowest[-1] for lowest in found), default=math.inf)
        if each.is_whole:
            later[each.parts].append(min([each.non_finite, *later[each.parts][-1:]]))
