"""suresave enable"""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from suresave.cli import terminal
from suresave.launcher import enabling, pythons

python_option = click.option(
    "--python",
    metavar="PATH",
    help="The Python, or its environment's folder. By default, the one that `run` would start.",
)


@contextmanager
def chosen_python(path: str | None) -> Iterator[str]:
    try:
        python = pythons.default() if path is None else pythons.named(path)
    except pythons.PythonError as error:
        raise click.UsageError(str(error)) from None
    try:
        yield python
    except pythons.PythonError as error:
        for line in str(error).split("\n"):
            terminal.say(line, err=True)
        raise SystemExit(terminal.FAILED) from None


@click.command()
@python_option
def command(python: str | None) -> None:
    """Protect every run of a Python, however it is started."""
    with chosen_python(python) as python:
        enabled = enabling.enable(python)
    terminal.say(f"Enabled in {python}, through {enabled.pth}.")
    why, cure = enabled.problem, enabled.cure
    words = {
        "full": "Its saves are protected from its next start on, as under `suresave run`.",
        "basic": f"From its next start on it has basic protection only, as {why}: torch.save to a "
        f"path is protected, and other ways of saving are not. For the rest, {cure}.",
        "none": f"But its saves are not protected, as {why}. To protect them, {cure}.",
        "unknown": f"There is nothing to protect yet, as {why}. If your trainer runs in another "
        "Python, name that with --python.",
    }
    terminal.say(words[enabled.level])
    if enabled.level == "none":
        raise SystemExit(terminal.FAILED)
