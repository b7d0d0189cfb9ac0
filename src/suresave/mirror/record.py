"""What a mirror holds. Only a checkpoint that its record names is whole.

Names are relative to the mirrored folder, with `/` between their parts, and are the keys too.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar, get_origin

from suresave.errors import BadFileError
from suresave.formats.labels import Label, NewerRelease, decode_label
from suresave.formats.names import read_name

VERSION = 1
OWN_FOLDER = ".suresave"

_LIGHTNINGS_VERSION = re.compile(r"(?<![^/])version_(\d+)(?=/)")
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class File:
    name: str
    nbytes: int = 0
    mtime_ns: int = 0
    sha256: str = ""
    sample: str = ""  # a hash of a few blocks, which tells most files apart without reading them
    aside: str = ""  # the key that it has until it is moved to its name
    is_foreign: bool = False  # it was there already, so it is never deleted
    link: str = ""  # the name that it leads to. A link has no object
    points_to: str = ""  # the checkpoint that it names, as `latest` does


@dataclass(frozen=True)
class Entry:
    """One checkpoint."""

    name: str  # of its folder, or of its main file
    files: list[File]
    is_fixed_group: bool = False  # the files of a folder that have no step in their names
    step: int = 0
    best: list[str] = field(default_factory=list)  # the base names of what it calls the best
    is_kept: bool = False  # it has outlived a later one
    is_counted: bool = False  # its retention keeps the last few and the best, and no others
    is_reused: bool = False  # its name has held an earlier one
    label: str = ""  # a Checkpointer's

    @property
    def series(self) -> str:
        return series_of(self.name, self.is_fixed_group)

    @property
    def mtime_ns(self) -> int:
        return max(file.mtime_ns for file in self.files)

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    @property
    def order(self) -> tuple[int, int, int]:
        """Within its series. Clocks differ between machines, so the time counts last."""
        version = _LIGHTNINGS_VERSION.search(self.name)
        label = self.decoded_label()
        return (
            int(version[1]) if version else 0,
            label.sequence if label else self.step,
            self.mtime_ns,
        )

    def decoded_label(self) -> Label | None:
        return decode_label(self.label.encode()) if self.label else None


@dataclass(frozen=True)
class Record:
    writer: str = ""  # random, and new at each takeover
    host: str = ""
    disk: str = ""  # the same for all launchers that share the local folder
    checkpoints: list[Entry] = field(default_factory=list)
    small_files: list[File] = field(default_factory=list)
    # Keys that its writer may have begun to write, or has yet to delete.
    unsettled: list[str] = field(default_factory=list)

    def files(self) -> Iterator[File]:
        """In the order in which they take their names: pointers last."""
        for entry in self.checkpoints:
            yield from entry.files
        yield from self.small_files

    def encode(self) -> bytes:
        body = asdict(self, dict_factory=lambda pairs: {key: v for key, v in pairs if v})
        return json.dumps({"version": VERSION, "sha256": _digest(body), "record": body}).encode()


def series_of(name: str, is_fixed_group: bool = False) -> str:
    """Equal for checkpoints that follow each other, also across Lightning's folders."""
    *parts, last = _LIGHTNINGS_VERSION.sub("version", name).split("/")
    homes = [part if part.isdigit() else read_name(part).series for part in parts]  # a seed's
    return "/".join([*homes, "" if is_fixed_group else read_name(last).series])


def decode(data: bytes) -> Record:
    """Fields that it does not know are ignored. A new version is one that must not be."""
    try:
        given = json.loads(data)
        if given["sha256"] != _digest(body := given["record"]):
            raise ValueError
        if given["version"] > VERSION:
            words = f"A later release of suresave wrote it (format {given['version']})."
            raise NewerRelease("not-a-checkpoint", f"{words} Upgrade suresave.")
        entries = [
            _build(Entry, each | {"files": [_build(File, file) for file in each["files"]]})
            for each in body.get("checkpoints", ())
        ]
        small_files = [_build(File, file) for file in body.get("small_files", ())]
        record = _build(Record, body | {"checkpoints": entries, "small_files": small_files})
        sorted(entries, key=lambda entry: entry.order)  # which needs a file, and a sound label
        names = [*record.unsettled, *(entry.name for entry in entries)]
        names += [n for f in record.files() for n in (f.name, *filter(None, (f.aside, f.link)))]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadFileError("corrupt-file", "Its record is damaged.") from None
    for name in names:
        if not is_plain(name):
            raise BadFileError("bad-path", f"Its record has a name that leads outside: {name!r}.")
    return record


def is_plain(name: object) -> bool:
    """Whether it stays inside any folder to which it is joined on this system."""
    if not isinstance(name, str) or "\0" in name or (os.name == "nt" and re.search(r"[\\:]", name)):
        return False
    return {"", ".", ".."}.isdisjoint(name.split("/"))


def _build(kind: type[_Item], given: dict[str, Any]) -> _Item:
    known: dict[str, Any] = {each.name: each.type for each in fields(kind)}  # type: ignore[arg-type]
    values = {name: value for name, value in given.items() if name in known}
    if not all(isinstance(v, get_origin(known[n]) or known[n]) for n, v in values.items()):
        raise TypeError
    return kind(**values)


def _digest(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
