"""What the commands share to show their results, their progress and their failures."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from suresave import events, phrasing
from suresave.errors import CheckpointError

FAILED = 1
PARTLY_RECOVERED = 3

_PROGRESS_FROM_BYTES = 32 << 20
_WIDEST_COLUMN_CHARS = 72
_MOST_LISTED = 15

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def say(text: str = "", *, colour: str | None = None, err: bool = False) -> None:
    """Print one line, with nothing in it that a terminal would obey or cannot encode."""
    shown = events.encodable(phrasing.printable(text), sys.stderr if err else sys.stdout)
    click.echo(click.style(shown, fg=colour) if colour else shown, err=err)


def say_list(heading: str, lines: Sequence[str]) -> None:
    if lines:
        say()
        say(f"{heading} ({len(lines):,}):")
    for line in first_few(lines):
        say(f"  {line}")


def say_json(value: Any) -> None:
    click.echo(json.dumps(value))


@contextmanager
def exiting_on_failure() -> Iterator[None]:
    from suresave.repair.damage import WrongRequest  # too slow to import for `status`

    try:
        yield
    except WrongRequest as error:
        raise click.UsageError(str(error)) from None
    except CheckpointError as error:
        for line in str(error).split("\n"):
            say(line, err=True)
        sys.exit(FAILED)


def columns(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> list[str]:
    """The rows as lines, aligned. One very long cell does not push all the others aside."""
    cells = [[phrasing.printable(cell) for cell in row] for row in rows]
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN_CHARS), default=0)
        for column in zip(*cells, strict=True)
    ]
    return [
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width or cell
        ).rstrip()
        for row in cells
    ]


def first_few(lines: Sequence[str]) -> list[str]:
    if len(lines) <= _MOST_LISTED + 1:
        return list(lines)
    return [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED:,} more, which --json lists"]


def bar(share: float, width: int) -> str:
    try:
        "█".encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        return "#" * round(share * width)
    return "█" * round(share * width)


class ProgressBar:
    """One bar at a time on a terminal's stderr, and nothing anywhere else."""

    def __init__(self) -> None:
        self._display: Any = None

    def begin(self, label: str, nbytes: int) -> Callable[[int], None]:
        """Returns what to call, from any thread, with each further number of bytes."""
        self.clear()
        if nbytes < _PROGRESS_FROM_BYTES or not sys.stderr.isatty():
            return lambda done: None
        from rich import console, progress

        display = self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        task = display.add_task(phrasing.printable(label), total=nbytes)
        display.start()
        return lambda done: display.advance(task, done)

    def clear(self) -> None:
        if self._display is not None:
            self._display.stop()
            self._display = None


@contextmanager
def progress_bar() -> Iterator[ProgressBar]:
    shown = ProgressBar()
    try:
        yield shown
    finally:
        shown.clear()
