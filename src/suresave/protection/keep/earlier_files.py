"""What `--keep` must know of a folder when the same run is started again: the files that it wrote.

The record is in the user's state folder, as a trainer may not expect another name among its
checkpoints. Without it, those files simply stay. So nothing here raises for it.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict

from suresave.protection import journal
from suresave.protection.keep import tracking
from suresave.protection.keep.tracking import SavedFile
from suresave.protection.keep.traits import Traits
from suresave.protection.run_log import Entry
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.pipeline import plain_file_of
from suresave.storage.targets import PathTarget

_VERSION = 1
_OLDEST_SECONDS = 90 * 86400
_FIELDS = ("path", "time", "writer", "attempt")
_FINGERPRINT = ("size", "mtime_ns", "inode")


def recall(home: str) -> list[Entry]:
    """As the run's log has its saves, the oldest first."""
    with suppress(OSError, ValueError, KeyError, TypeError), open(_path(home), "rb") as file:
        record = json.load(file)
        if record["version"] == _VERSION:
            return [
                {key: each[key] for key in (*_FIELDS, *_FINGERPRINT)}
                | {"traits": Traits.of(each["traits"]), "best": frozenset(each["best"])}
                for each in record["files"]
            ]
    return []


def remember(home: str, files: Iterable[SavedFile]) -> None:
    """They must be unchanged since their saves."""
    entries = []
    for file in sorted(files, key=lambda file: file.order):
        with suppress(OSError):
            known = {key: getattr(file, key) for key in _FIELDS} | tracking.fingerprint(file.path)
            entries.append(known | {"traits": asdict(file.traits), "best": list(file.best)})
    payload = plain_file_of([journal.line_of({"version": _VERSION, "files": entries})])
    with suppress(OSError):
        if not os.path.exists(path := _path(home)):
            _prune(os.path.dirname(path))
        with AtomicFile(PathTarget(path, path)) as new:
            new.reserve(payload.nbytes)
            new.write(payload, flush=False)


def _path(home: str) -> str:
    if (folder := journal.state_folder("keep")) is None:
        raise OSError
    return os.path.join(folder, f"{hashlib.sha256(os.fsencode(home)).hexdigest()[:32]}.json")


def _prune(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".json") and time.time() - entry.stat().st_mtime > _OLDEST_SECONDS:
            os.unlink(entry.path)
