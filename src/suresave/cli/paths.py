"""Paths on the command line."""

import os
from typing import Any

import click

from suresave.storage.os import system


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return system.native_path(os.fsdecode(super().convert(value, param, ctx)))


# Each command says for itself why a path cannot be read.
PATH = _Path(readable=False)
