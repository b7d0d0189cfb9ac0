"""Small files that name a checkpoint: by its name, by its path, or as Megatron's by its step."""

import os
import posixpath
import re
from collections.abc import Iterable

from suresave.formats.names import read_name
from suresave.mirror.scanning import POINTER_BYTES


def target(name: str, data: bytes, checkpoints: Iterable[str]) -> str:
    """Empty if this is no pointer."""
    text = data.strip().decode(errors="replace") if len(data) <= POINTER_BYTES else ""
    last, home = re.split(r"[/\\]", text.rstrip("/"))[-1], posixpath.dirname(name)
    named = [
        each for each in checkpoints if last and last in (posixpath.basename(each), _step(each))
    ]
    return min(named, key=lambda each: posixpath.dirname(each) != home, default="")


def turned(data: bytes, old: str, new: str) -> bytes:
    """The same pointer, to another checkpoint of the series."""
    before, after = (os.fsencode(posixpath.basename(name)) for name in (old, new))
    if before not in data:
        before, after = _step(old).encode(), _step(new).encode()
    return after.join(data.rsplit(before, 1))


def _step(name: str) -> str:
    steps = read_name(posixpath.basename(name)).step
    return str(int(steps[-1])) if steps else ""
