"""Reads runs back from their journals, which may be cut, damaged or of another release."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from suresave import events
from suresave.protection import journal
from suresave.reporting.history import Entry, History

_NAME = re.compile(rf"{journal.ID}\.jsonl")
_OF_A_MIRROR = re.compile(rb'"kind": "([a-z-]+)".*"mirror": "([^"]*)"')
_TAIL_BYTES = 16 << 10  # enough to list a run by, as a rule
_MOST_BYTES = 4 << 20  # more than a journal's file ever holds
_LARGEST_NUMBER = 1 << 63
_LATEST_TIME = 1 << 34  # beyond it, Windows knows no dates


class Unreadable(Exception):
    """With the rest of a sentence that begins with the journal's path."""


@dataclass(frozen=True)
class Journal:
    path: str
    touched_at: float

    @property
    def id(self) -> str:
        return journal.id_of(self.path)

    def start(self) -> Entry:
        """Empty if the disk was full then."""
        with suppress(OSError, Unreadable), open(self.path, "rb") as file:
            first = next(_entries(file.readline(_MOST_BYTES)), None)
            return first if first and first["kind"] == "started" else {}
        return {}

    def history(self, *, whole: bool) -> History:
        """Unless `whole`, only its end and its mirrors' state, if that shows a good checkpoint."""
        older = journal.older_part(self.path)
        try:
            before, text = _split(self.path, _MOST_BYTES if whole else _TAIL_BYTES)
            is_cut, earlier, is_rotated = bool(before), b"", os.path.isfile(older)
            # For a moment in a rotation, the two names are one file.
            with suppress(FileNotFoundError):
                if is_rotated and not os.path.samefile(older, self.path):
                    earlier = _split(older, _MOST_BYTES)[1]
        except OSError as error:
            raise Unreadable(f"cannot be read: {error.strerror}") from None
        history = History(is_partial=is_cut or is_rotated)
        if start := self.start():
            history.add(start)
        if not whole:
            earlier = _of_mirrors(earlier + b"\n" + before)
        for entry in _entries(earlier + b"\n" + text):
            if entry["kind"] != "started":
                history.add(entry)
        if history.is_partial and not whole and history.last_good() is None:
            return self.history(whole=True)
        if not history.entries:
            raise Unreadable("holds no event")
        return history


def found_in(folder: str) -> list[Journal]:
    """The most recently written first."""
    journals = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # a launcher has pruned it
                if _NAME.fullmatch(entry.name) and entry.is_file():
                    # On Windows, the listing's own times may be old.
                    journals.append(Journal(entry.path, os.stat(entry.path).st_mtime))
    return sorted(journals, key=lambda each: (each.touched_at, each.path), reverse=True)


def checked(data: dict[str, Any]) -> Entry:
    """Only the fields of a journal, and only if they are of their types."""
    return {name: value for name, value in data.items() if _is_of(journal.FIELDS.get(name), value)}


def _is_of(kind: type | None, value: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and 0 <= value < _LARGEST_NUMBER
    if type(value) is not kind:
        return False
    if isinstance(value, list):
        return all(type(word) is str for word in value)
    return not isinstance(value, int) or abs(value) < _LARGEST_NUMBER


def _split(path: str, tail_bytes: int) -> tuple[bytes, bytes]:
    """Its earlier lines, and its last ones."""
    with open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _MOST_BYTES, 0))
        text = file.read(_MOST_BYTES)
    at = text.rfind(b"\n", 0, max(len(text) - tail_bytes, 0)) + 1
    return text[:at], text[at:]


def _of_mirrors(text: bytes) -> bytes:
    """The lines that still count, unparsed: an outage or a takeover may lie far back."""
    lines: dict[object, bytes] = {}
    for line in text.split(b"\n") if b'"mirror"' in text else ():
        if found := _OF_A_MIRROR.search(line):
            key = line if found[1] == b"restored" else found.groups()
            lines.pop(key, None)
            lines[key] = line
    return b"\n".join(lines.values())


def _entries(text: bytes) -> Iterator[Entry]:
    for line in text.decode("utf-8-sig", "replace").split("\n"):
        try:
            data = json.loads(line.lstrip("\0"))  # a power cut may leave zeros
        except (ValueError, RecursionError):
            continue
        entry = checked(data) if isinstance(data, dict) else {}
        if "kind" in entry and entry.get("version", 0) > events.VERSION:
            raise Unreadable("is of a later release. Upgrade suresave to read it")
        if (
            "kind" in entry
            and "version" in entry
            and entry.get("time", _LATEST_TIME) < _LATEST_TIME
        ):
            yield entry
