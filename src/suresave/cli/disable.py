"""suresave disable"""

import click

from suresave.cli import terminal
from suresave.cli.enable import chosen_python, python_option
from suresave.launcher import enabling


@click.command()
@python_option
def command(python: str | None) -> None:
    """Undo `enable`, and remove all that it wrote."""
    with chosen_python(python) as python:
        was_enabled = enabling.disable(python)
    terminal.say(f"Disabled in {python}." if was_enabled else f"It was not enabled in {python}.")
