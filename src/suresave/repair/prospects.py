"""Says plainly what a salvaged file is good for."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from suresave import phrasing
from suresave.formats.pickled_tensors import Entry
from suresave.repair.roles import ROLES, Role, role_of


class _Tally(NamedTuple):
    recovered: int
    lost: int
    filled: int

    @property
    def is_whole(self) -> bool:
        return bool(self.recovered) and not (self.lost or self.filled)


def prospects(
    recovered: Sequence[Entry], lost: Sequence[Entry], filled: Sequence[Entry]
) -> list[str]:
    if not lost and not filled:
        return ["Nothing is lost: it can be used in place of the original."]
    counts = [Counter(role_of(entry.steps) for entry in some) for some in (recovered, lost, filled)]
    tallies = {role: _Tally(*(count[role] for count in counts)) for role in ROLES}
    summary = "; ".join(_clause(role, tally) for role, tally in tallies.items() if any(tally))
    return [f"{summary[0].upper()}{summary[1:]}.", *_uses(tallies)]


def _clause(role: Role, tally: _Tally) -> str:
    verb = "are" if role.endswith("weights") else "is"
    if tally.is_whole:
        return f"all {role} recovered"
    if tally.lost == sum(tally):
        return f"the {role} {verb} lost"
    if tally.filled == sum(tally):
        return f"the {role} {verb} the older file's"
    fates = {"lost": tally.lost, "from the older file": tally.filled}
    parts = " and ".join(f"{number:,} {fate}" for fate, number in fates.items() if number)
    state = "incomplete" if tally.lost else "mixed"
    return f"the {role} {verb} {state} ({parts}, of {phrasing.count(sum(tally), 'tensor')})"


def _uses(tallies: dict[Role, _Tally]) -> list[str]:
    weights, optimizer = tallies["weights"], tallies["optimizer state"]
    if weights.lost:
        uses = ["The model cannot be loaded from it as it is."]
        if tallies["EMA weights"].is_whole:
            uses.append("The EMA weights are whole, and may serve in its place.")
        if not any(tally.filled for tally in tallies.values()):
            uses.append("--fill-from takes the lost tensors from an older checkpoint.")
        return [" ".join(uses)]
    if weights.filled and weights.recovered:
        return ["Its weights mix two moments of training: evaluate the model before you trust it."]
    if weights.filled:
        return ["It has no newer weights than the older file, so prefer that one."]
    if not weights.recovered:
        return []
    if optimizer.lost:
        return ["It is good for inference, and for training on with a fresh optimizer."]
    if any(tally.lost for tally in tallies.values()):
        return ["It is good for inference, and for training on once what is lost is set up anew."]
    return ["It is good for inference, and to resume from, though not exactly as the run would go."]
