"""What a path means to Lightning, which reads it as fsspec does."""

import os
from importlib import import_module

from suresave.storage import targets
from suresave.storage.targets import PathTarget


def local_path(path: object) -> str | None:
    """None for a remote one."""
    text = str(path)
    if text.startswith(("file:", "local:", "~")):
        return str(import_module("fsspec.core").strip_protocol(text))
    return None if path is None or targets.is_url(text) or "::" in text else text


def folder_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


def target(path: str) -> PathTarget | str:
    """A `last` link of an earlier run leads to another checkpoint, which must not be replaced."""
    if os.path.islink(path):
        led_to = os.path.dirname(targets.real_path(path))
        if led_to == targets.real_path(folder_of(path)):
            return targets.in_place_of_link(path)
    return path
