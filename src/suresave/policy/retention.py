"""What to keep. Each rule is a pure function of the checkpoints' labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from suresave.formats.labels import Label


def _require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}.")


@dataclass(frozen=True)
class Last:
    """Keep the `n` checkpoints that were saved last."""

    n: int

    def __post_init__(self) -> None:
        _require_count("Last's n", self.n)

    def _select(self, labels: Sequence[Label]) -> Iterable[Label]:
        return labels[-self.n :]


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

    def _select(self, labels: Sequence[Label]) -> Iterable[Label]:
        sign = 1 if self.mode == "min" else -1
        scored = [
            (sign * value, label)
            for label in labels
            if isinstance(value := label.metrics.get(self.metric), (int, float))
            and not label.non_finite
        ]
        return [label for _, label in sorted(scored, key=lambda pair: pair[0])[: self.n]]


@dataclass(frozen=True)
class Every:
    """Keep, for good, each checkpoint whose step is a multiple of `steps`."""

    steps: int

    def __post_init__(self) -> None:
        _require_count("Every's steps", self.steps)

    def _select(self, labels: Sequence[Label]) -> Iterable[Label]:
        return [label for label in labels if label.step % self.steps == 0]


Rule = Last | Best | Every


def rules_from(keep: int | Rule | Sequence[int | Rule]) -> list[Rule]:
    given = list(keep) if isinstance(keep, (list, tuple)) else [keep]
    rules = [Last(rule) if isinstance(rule, int) else rule for rule in given]
    if not rules or not all(isinstance(rule, Rule) for rule in rules):
        raise ValueError(f"keep must be a number, or a list of Last, Best and Every, not {keep!r}.")
    return rules  # type: ignore[return-value]


def surplus(labels: Sequence[Label], rules: Sequence[Rule]) -> list[Label]:
    """What nothing keeps. The newest checkpoint and the newest finite one always stay."""
    ordered = sorted(labels, key=lambda label: label.sequence)
    regular = [label for label in ordered if label.interrupted is None]
    interrupted = [label for label in ordered if label.interrupted is not None]
    kept = [label for rule in rules for label in rule._select(regular)]
    # Interrupted ones count for no rule. Only a later one of their kind takes their place.
    for kind in (regular, interrupted):
        kept += kind[-1:] + [label for label in kind if not label.non_finite][-1:]
    kept_ids = set(map(id, kept))
    return [label for label in ordered if id(label) not in kept_ids]
