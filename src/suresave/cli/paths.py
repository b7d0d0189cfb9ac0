"""Paths on the command line."""

import os
from typing import Any

import click

from suresave.storage.os import system
from suresave.storage.targets import is_url


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        path = os.fsdecode(super().convert(value, param, ctx))
        return path if is_url(path) else system.native_path(path)


# Each command says for itself why a path cannot be read.
PATH = _Path(readable=False)
