"""`suresave salvage`: a loadable file from what is left of a broken one."""

import sys

import click

from suresave import phrasing
from suresave.cli import rendering
from suresave.cli.paths import PATH
from suresave.cli.rendering import say
from suresave.errors import CheckpointError
from suresave.formats.pickled_tensors import Entry
from suresave.repair.copying import WrongRequest
from suresave.repair.prospects import prospects
from suresave.repair.salvaging import Salvage, salvage


@click.command("salvage")
@click.argument("file", type=PATH)
@click.option("-o", "--output", metavar="OUT", required=True, type=PATH, help="The file to write.")
@click.option(
    "--fill-from",
    metavar="OLDER",
    type=PATH,
    help="Take each lost tensor from the same key of this checkpoint.",
)
@rendering.json_option
def command(file: str, output: str, fill_from: str | None, as_json: bool) -> None:
    """Write a loadable file from what is left of a broken one.

    Every tensor that is whole is copied bit for bit, with all other values. A lost tensor becomes
    None. FILE is never changed. Exits with 3 if a tensor was lost or filled in.
    """
    try:
        with rendering.progress_bar() as bar:
            result = salvage(file, output, fill_from, bar.begin)
    except WrongRequest as error:
        raise click.UsageError(str(error)) from None
    except CheckpointError as error:
        rendering.fail(error)
    if as_json:
        lists = {"recovered": result.recovered, "lost": result.lost, "filled": result.filled}
        rendering.say_json({name: [entry.key for entry in lists[name]] for name in lists})
    else:
        _show(result, output, fill_from)
    for warning in result.warnings:
        say(warning, colour="yellow", err=True)
    if result.lost or result.filled:
        sys.exit(rendering.PARTLY_RECOVERED)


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
        for line in prospects(result.recovered, result.lost, result.filled):
            say(line)
    if result.unchecked:
        which = "The" if len(result.unchecked) == len(result.recovered) else "Some"
        say(f"{which} recovered tensors have all their bytes, but no checksum to prove them right.")
        if len(result.unchecked) < len(result.recovered):
            _list("Without a checksum", result.unchecked)
    _list(f"Filled from {fill_from}", result.filled)
    _list("Lost, and left out" if result.lost_are_left_out else "Lost, and now None", result.lost)


def _list(heading: str, entries: list[Entry]) -> None:
    rendering.say_list(heading, [entry.key for entry in entries])
