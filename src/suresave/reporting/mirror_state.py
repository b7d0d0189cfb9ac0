"""What the events of one mirror add up to. It does no I/O."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

Entry = dict[str, Any]

_TROUBLES = {"mirror-outage": "outage", "mirror-taken": "taken", "not-mirrored": "not_mirrored"}


@dataclass(eq=False)
class MirrorState:
    url: str
    folder: str | None
    behind: int | None = None  # how many checkpoints
    unsent_bytes: float | None = None
    since: float | None = None  # when the oldest of them was saved
    grew_at: float = 0
    newest: Entry | None = None  # its "mirrored" event
    upload_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    restored: list[Entry] = field(default_factory=list)
    troubles: dict[str, Entry] = field(default_factory=dict)  # by kind, since the last upload

    def add(self, entry: Entry) -> None:
        kind = entry["kind"]
        if kind == "restored":
            self.restored.append(entry)
        elif kind == "mirrored":
            self.newest, self.troubles = entry, {}
            self.upload_seconds.append(entry.get("seconds", 0))
        elif kind in _TROUBLES:
            self.troubles.setdefault(kind, entry)
        elif kind == "mirror-lag" and entry.get("behind", -1) >= 0:
            if entry["behind"] > (self.behind or 0):
                self.grew_at = entry["time"]
            self.behind, self.unsent_bytes = entry["behind"], entry.get("nbytes")
            self.since = entry.get("since", self.since or entry["time"]) if self.behind else None

    def as_data(self) -> dict[str, Any]:
        checkpoint = "path", "time", "nbytes", "step"
        return {
            "url": self.url,
            "folder": self.folder,
            "behind": self.behind,
            "behind_since": self.since,
            "unsent_bytes": self.unsent_bytes,
            "last_mirrored": _some(self.newest, *checkpoint),
            "restored": [_some(entry, *checkpoint) for entry in self.restored],
        } | {
            name: _some(self.troubles.get(kind), "time", "host" if name == "taken" else "cause")
            for kind, name in _TROUBLES.items()
        }


def _some(entry: Entry | None, *names: str) -> dict[str, Any] | None:
    return entry and {name: entry.get(name) for name in names}
