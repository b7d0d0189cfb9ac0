"""Turns a step's metrics into what a label holds. Reading a tensor waits for its device."""

import math
from collections.abc import Mapping
from typing import Any

Metrics = dict[str, float | str | None]


def read(metrics: Mapping[str, Any]) -> tuple[Metrics, list[str]]:
    """The values, with None for NaN and infinity, and what is wrong with those left out."""
    values: Metrics = {}
    problems = []
    for name, value in metrics.items():
        if value is None or isinstance(value, str):
            values[str(name)] = value
            continue
        try:
            number = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            problems.append(f"The metric {name!r} is not a single number: {error}")
        else:
            values[str(name)] = number if math.isfinite(number) else None
    return values, problems
