"""The `suresave` command. Each subcommand is the `command` of the file that bears its name."""

from importlib import import_module

import click

from suresave.version import __version__

_COMMANDS = (
    "run", "status", "doctor", "enable", "disable", "explain", "verify", "inspect", "salvage",
    "export",
)  # fmt: skip


class _LazyGroup(click.Group):
    """Imports only the subcommand that is asked for, to start quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="suresave")
def _program() -> None:
    """PyTorch checkpoint saves that succeed, or fail early with nothing lost."""


def main() -> None:
    # Else click would expand the glob of --keep, and the trainer's arguments, on Windows.
    _program.main(prog_name="suresave", windows_expand_args=False)
