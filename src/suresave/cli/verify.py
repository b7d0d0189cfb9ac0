"""`suresave verify`: is this file, or each checkpoint in this folder, whole?"""

import glob
import os
import sys
from collections import Counter
from collections.abc import Iterator

import click

from suresave.cli import terminal
from suresave.cli.paths import PATH
from suresave.cli.terminal import say
from suresave.errors import SUMMARIES
from suresave.repair.verification import Verdict, verify_path

_COLOURS = {"ok": "green", "unverified": "yellow", "damaged": "red", "unreadable": "red"}
_STATUS_CHARS = max(map(len, _COLOURS)) + 2
_JSON_FIELDS = ("path", "format", "status", "cause", "problems")


@click.command("verify")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@terminal.json_option
def command(paths: tuple[str, ...], as_json: bool) -> None:
    """Check that a file, or each checkpoint in a folder, is whole. PATH may be a URL.

    Exits with 1 if anything is damaged or unreadable. A sound file that has no checksums is
    "unverified", and no failure.
    """
    verdicts = []
    with terminal.progress_bar() as bar:
        for path in _expanded(paths):
            for verdict in verify_path(path, bar.begin):
                bar.clear()
                verdicts.append(verdict)
                if not as_json:
                    _show(verdict)
    if as_json:
        terminal.say_json(
            [{name: getattr(verdict, name) for name in _JSON_FIELDS} for verdict in verdicts]
        )
    elif len(verdicts) > 1:
        counts = Counter(verdict.status for verdict in verdicts)
        say(", ".join(f"{number:,} {status}" for status, number in counts.items()))
    if not all(verdict.is_sound for verdict in verdicts):
        sys.exit(terminal.FAILED)


def _expanded(paths: tuple[str, ...]) -> Iterator[str]:
    """Windows's shells leave wildcards to the program."""
    for path in paths:
        matches = glob.glob(path) if os.name == "nt" and not os.path.exists(path) else []
        yield from sorted(matches) or [path]


def _show(verdict: Verdict) -> None:
    if verdict.cause:
        note = f": {SUMMARIES[verdict.cause]} ({verdict.cause})"
    elif verdict.status == "unverified":
        note = f" ({verdict.format}, without checksums)"
    else:
        note = ""
    status = verdict.status.ljust(_STATUS_CHARS)
    say(f"{status}{verdict.path}{note}", colour=_COLOURS[verdict.status])
    lines = terminal.first_few(verdict.problems)
    if verdict.can_salvage:
        lines.append("`suresave salvage` writes what is whole in it to a new file.")
    for line in lines:
        say(" " * _STATUS_CHARS + line)
