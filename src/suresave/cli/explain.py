"""`suresave explain`: the root cause in a crash log."""

import json
import sys
from typing import BinaryIO

import click

from suresave.diagnosis import explanation, reasoning
from suresave.diagnosis.log_reader import NotALogError
from suresave.events import encodable
from suresave.phrasing import printable


@click.command("explain")
@click.argument("log", type=click.File("rb"))
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(log: BinaryIO, as_json: bool) -> None:
    """Find the root cause in a crash log.

    LOG is a file, or - for standard input.
    """
    name = printable(str(getattr(log, "name", "the input")))
    try:
        diagnosis = reasoning.diagnose(log)
    except NotALogError as error:
        raise click.UsageError(f"{name} is not a log: {error}.") from None
    except OSError as error:
        raise click.ClickException(f"Cannot read {name}: {error.strerror or error}.") from None
    if as_json:
        click.echo(json.dumps(explanation.as_data(diagnosis), indent=2))
        return
    click.echo(encodable(explanation.report(diagnosis), sys.stdout))
