"""A saved state in a few numbers: enough to tell one run's steps from other files."""

import array
import base64
import functools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

_SAME_MODEL_FROM = 0.5  # the correlation of the weights. Chance gives that once in 7,000 samples


@dataclass(frozen=True)
class Traits:
    layout: str = ""  # a digest of its tensors' keys and shapes
    model: str = ""  # the same of its weights and biases. Empty if it has none
    live: str = ""  # equal if the very same tensors were saved again
    is_live: bool = False  # they have been changed in place, and so are no copies
    has_optimizer: bool = False
    samples: tuple[str, ...] = ()  # of some tensors, by `pack`
    non_finite: int = 0  # how many tensors hold NaN or infinity. Some always do, such as masks
    has_diverged: bool = False  # some of them should not

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Traits":
        """From JSON."""
        return cls(**{**fields, "samples": tuple(fields.get("samples", ()))})

    def has_same_tensors(self, other: "Traits") -> bool:
        return bool(self.live) and self.live == other.live


def pack(values: list[float]) -> str:
    return base64.b64encode(array.array("f", values).tobytes()).decode()


@functools.lru_cache(maxsize=4096)
def kinship(old: Traits, new: Traits) -> Literal["trained", "unrelated", "unknown"]:
    """Training moves weights a little. Other data, or another model's, has nothing in common."""
    changed, same = [], False
    for before, after in zip(old.samples, new.samples, strict=False):
        try:
            correlation = statistics.correlation(_unpack(before), _unpack(after))
        except (ValueError, OverflowError):  # constant, infinite, or of two sizes
            continue
        if before == after:
            same = True
        elif correlation == correlation:  # not NaN
            changed.append(correlation)
    if any(correlation > _SAME_MODEL_FROM for correlation in changed):
        return "trained"
    return "unrelated" if changed and not same else "unknown"


def _unpack(text: str) -> list[float]:
    return array.array("f", base64.b64decode(text)).tolist()
