"""Hugging Face's `checkpoint-N` folders: which one a run resumes from, and which go first."""

import json
import os
import re
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any

from suresave import events
from suresave.protection import hooking
from suresave.protection.hooking import Call
from suresave.protection.protected_run import Run
from suresave.storage import failed_saves

_NAME = re.compile(r"checkpoint-(\d+)")
_STATE = "trainer_state.json"  # the last file that the Trainer writes
_UNFINISHED_MARK = "checkpoint-is-incomplete.txt"  # of its save at SIGTERM

_written: list[str] = []  # by this process, in that order


def patch(module: ModuleType, run: Run) -> None:
    require_known_version(module)
    last = hooking.find(module, "get_last_checkpoint", "folder", exact=True)
    if hasattr(module, "sort_checkpoints"):  # 5.x
        sort = hooking.find(module, "sort_checkpoints", "best_model_checkpoint")
        sort.wrap(lambda call: in_order_of_deletion(call.proceed(), call["best_model_checkpoint"]))
    last.wrap(partial(_last_complete, run))


def require_known_version(module: ModuleType) -> None:
    hooking.require_version(module, (4, 40), below=(6, 0))


def note_written(folder: str) -> None:
    _written.append(os.path.abspath(folder))


def in_order_of_deletion(checkpoints: Iterable[str], best: str | None) -> list[str]:
    """The Trainer goes by clocks or by step numbers, and either can put the newest first."""
    places = {folder: place for place, folder in enumerate(_written)}

    def worth(checkpoint: str) -> tuple[bool, bool, bool, int]:
        place = places.get(os.path.abspath(checkpoint), -1)
        is_best = best is not None and os.path.abspath(best) == os.path.abspath(checkpoint)
        return place == newest >= 0, is_best, place >= 0 or is_complete(checkpoint), place

    checkpoints = list(checkpoints)
    newest = max((places.get(os.path.abspath(each), -1) for each in checkpoints), default=-1)
    return sorted(checkpoints, key=worth) if newest >= 0 else checkpoints


def checkpoints_in(folder: Any) -> list[str]:
    """The highest step comes first."""
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    paths = (os.path.join(folder, m[0]) for m in sorted(matches, key=lambda m: -int(m[1])))
    return list(filter(os.path.isdir, paths))


def is_complete(checkpoint: str) -> bool:
    try:
        with open(os.path.join(checkpoint, _STATE), encoding="utf-8") as file:
            json.load(file)
    except (OSError, ValueError):
        return False
    return not os.path.exists(os.path.join(checkpoint, _UNFINISHED_MARK))


def _last_complete(run: Run, call: Call) -> Any:
    failed_saves.recover(os.fspath(call["folder"]))
    newest = call.proceed()
    if newest is None or is_complete(newest):
        return newest
    if complete := next(filter(is_complete, checkpoints_in(call["folder"])), None):
        events.warning(
            "passed-over",
            f"{newest} is incomplete. The last complete one is {complete}.",
            once=f"incomplete {newest}",
        )
        return complete
    # Scripts that have no Trainer call this too, and their folders never hold its state.
    return None if os.listdir(newest) == [_UNFINISHED_MARK] else newest
