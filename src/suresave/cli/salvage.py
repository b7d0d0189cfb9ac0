"""`suresave salvage`: a loadable file from what is left of a broken one."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import click

from suresave import phrasing
from suresave.cli import terminal
from suresave.cli.paths import PATH
from suresave.cli.terminal import say
from suresave.formats.pickled_tensors import Entry
from suresave.repair.salvaging import Salvage, salvage
from suresave.repair.tensor_roles import ROLES, Role, role_of


@click.command("salvage")
@click.argument("file", type=PATH)
@click.option("-o", "--output", metavar="OUT", required=True, type=PATH, help="The file to write.")
@click.option(
    "--fill-from",
    metavar="OLDER",
    type=PATH,
    help="Take each lost tensor from the same key of this checkpoint.",
)
@terminal.json_option
def command(file: str, output: str, fill_from: str | None, as_json: bool) -> None:
    """Write a loadable file from what is left of a broken one.

    Every tensor that is whole is copied bit for bit, with all other values. A lost tensor becomes
    None. FILE is never changed. Exits with 3 if a tensor was lost or filled in.
    """
    with terminal.exiting_on_failure(), terminal.progress_bar() as bar:
        result = salvage(file, output, fill_from, bar.begin)
    if as_json:
        lists = {"recovered": result.recovered, "lost": result.lost, "filled": result.filled}
        terminal.say_json({name: [entry.key for entry in lists[name]] for name in lists})
    else:
        _show(result, output, fill_from)
    for warning in result.warnings:
        say(warning, colour="yellow", err=True)
    if result.lost or result.filled:
        sys.exit(terminal.PARTLY_RECOVERED)


def _show(result: Salvage, output: str, fill_from: str | None) -> None:
    total = len(result.recovered) + len(result.lost) + len(result.filled)
    say(
        f"Wrote {output} ({phrasing.size(result.nbytes)}) with {len(result.recovered):,} of "
        f"{phrasing.count(total, 'tensor')} recovered."
    )
    if result.trailing_bytes:
        rest = phrasing.size(result.trailing_bytes)
        say(f"That is the first save in the file. The {rest} after it are only in the original.")
    if result.lost or result.filled or not result.trailing_bytes:
        for line in _what_it_is_good_for(result.recovered, result.lost, result.filled):
            say(line)
    if result.unchecked:
        which = "The" if len(result.unchecked) == len(result.recovered) else "Some"
        say(f"{which} recovered tensors have all their bytes, but no checksum to prove them right.")
        if len(result.unchecked) < len(result.recovered):
            _list("Without a checksum", result.unchecked)
    _list(f"Filled from {fill_from}", result.filled)
    _list("Lost, and left out" if result.lost_are_left_out else "Lost, and now None", result.lost)


def _list(heading: str, entries: list[Entry]) -> None:
    terminal.say_list(heading, [entry.key for entry in entries])


class _Tally(NamedTuple):
    recovered: int
    lost: int
    filled: int

    @property
    def is_whole(self) -> bool:
        return bool(self.recovered) and not (self.lost or self.filled)


def _what_it_is_good_for(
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
