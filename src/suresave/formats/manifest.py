"""The record in which an archive says what suresave did to it. docs/design.md has the fields."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from suresave.version import __version__

RECORD_NAME = "suresave/manifest.json"
VERSION = 1

SavedAs = Literal["none", "state_dict", "contents"]


@dataclass(frozen=True)
class Dropped:
    """A value that could not be pickled, and what stands in its place."""

    key: str
    type: str
    reason: str
    saved_as: SavedAs


def encode(dropped: Sequence[Dropped]) -> bytes:
    """It holds no time, so that a plan made earlier has the size of the file."""
    fields = {
        "version": VERSION,
        "writer": f"suresave {__version__}",
        "dropped": [asdict(value) for value in dropped],
    }
    return json.dumps(fields).encode()


def dropped_in(data: bytes | None) -> list[Dropped]:
    """What a manifest says was left out. An entry that makes no sense is passed over."""
    try:
        fields = json.loads(data or b"{}")
    except (ValueError, RecursionError):
        return []
    listed = fields.get("dropped") if isinstance(fields, dict) else None
    dropped = []
    for value in listed if isinstance(listed, list) else ():
        match value:
            case {"key": str(key), "type": str(kind), "reason": str(why), "saved_as": str()}:
                dropped.append(Dropped(key, kind, why, value["saved_as"]))
    return dropped


def is_from_a_later_release(data: bytes) -> bool:
    """Unknown fields leave the version as it is. It rises when a known one changes its meaning."""
    try:
        return bool(json.loads(data)["version"] > VERSION)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False
