"""Numbers and lists as messages show them."""

import os
import re
import shlex
from collections.abc import Sequence

_TIME_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def size(nbytes: float) -> str:
    from rich.filesize import decimal  # on use, as every trainer and command imports this file

    rounded = round(float(f"{nbytes:.3g}"))
    whole = max(round(nbytes), rounded, key=lambda n: len(str(n)))  # 1.0 MB, and not 1,000 kB
    return decimal(whole, precision=1 if len(str(whole)) % 3 else 0)  # 12.3 MB, but 123 MB


def duration(seconds: float) -> str:
    for unit, scale in _TIME_UNITS:
        if seconds >= 2 * scale:
            return count(round(seconds / scale), unit)
    return count(round(seconds), "second") if seconds >= 1 else f"{seconds:.2g} seconds"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    if len(names) > 1:
        return f"{', '.join(names[:-1])} and {names[-1]}"
    return "".join(names)


def quoted(argument: str) -> str:
    """As one word of a command that the user may paste into this system's shell."""
    if os.name != "nt":
        return shlex.quote(argument)
    return argument if re.fullmatch(r"[\w.:/-]+", argument) else f'"{argument}"'


def printable(text: str) -> str:
    """Text from a file, with control characters spelt out so that a terminal obeys none."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
