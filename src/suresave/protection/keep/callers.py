"""What the code that calls a save gives away: whether it looks after its checkpoints itself."""

import functools
import inspect
import os
import re
import sys
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

_NEAREST_FRAMES = 6
# Not the trainer's own code. Each framework that has an adapter is added, as that speaks for it.
known_packages = {"suresave", "click", "hydra", *sys.stdlib_module_names}
_SETTING = re.compile(
    r"\w*total_limit|max_history|max_to_keep|n_saved|save_top_k|max_(keep_|num_)?(ckpt|checkpoint)s"
    r"|(num_|n_)?keep_(last|n|ckpts|checkpoints|interval)\w*|(n|num)_(ckpts|checkpoints)_to_keep"
)
_DELETION = re.compile(r"unlink|rmtree|\w*(clean|prune|rotate|remove|delete)_\w+|_?cleanup")
_COUNTER = re.compile(r"epoch|step|iter", re.IGNORECASE)


class Habits(NamedTuple):
    setting: str  # the name of its own limit on the checkpoints, if it has one
    deletes: bool
    has_best: bool


def habits() -> Habits:
    each = [_names_in(frame.f_code) for frame in _trainers_frames()]
    names = [name for found in each for name in found]
    return Habits(
        next(filter(_SETTING.fullmatch, names), ""),
        any(map(_DELETION.fullmatch, names)) or any({"os", "remove"} <= set(f) for f in each),
        any("best" in name.lower() for name in names),
    )


def best_held(step: Collection[float]) -> dict[str, list[str | int]]:
    """By variable, the paths and steps in those called `best_path`, `x.best_epoch` or so.

    `step` is what the name of the file that is being saved says.
    """
    held = {}
    for frame in _trainers_frames():
        if names := [name for name in _names_in(frame.f_code) if "best" in name.lower()]:
            scopes = _scopes(frame)
            variables = ChainMap(*scopes)
            for name in filter(variables.__contains__, names):
                values = [scope[name] for scope in scopes if name in scope]
                marks = _marks(values, bool(_COUNTER.search(name)))
                # A loop may count its epochs from 0, and name its files from 1.
                now = variables.get(name.replace("best", "").strip("_"))
                shift = int(type(now) is int and now not in step and now + 1 in step)
                found = [mark + shift if isinstance(mark, int) else mark for mark in marks]
                held[f"{frame.f_code.co_name} {name}"] = found
    return held


def _trainers_frames() -> Iterator[FrameType]:
    def outward(frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None:
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in known_packages:
                yield frame
            frame = frame.f_back

    return islice(outward(sys._getframe()), _NEAREST_FRAMES)


@functools.lru_cache(maxsize=64)
def _names_in(code: CodeType) -> tuple[str, ...]:
    constants = (c for each in code.co_consts for c in (each if type(each) is tuple else [each]))
    keys = (each for each in constants if type(each) is str and each.isidentifier())
    return (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars, *keys)


def _scopes(frame: FrameType) -> list[dict[str, Any]]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 a function's frame keeps this copy, and with it each tensor in it.
    is_copy = (
        type(snapshot) is dict
        and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        and sys.gettrace() is None
    )
    if is_copy and not {"locals", "vars"} & set(frame.f_code.co_names):
        snapshot.clear()
    used = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    scopes = [variables, frame.f_globals]
    for value in (*variables.values(), *used):  # as in stopper.best_epoch and state["best_path"]
        with suppress(Exception):  # it has no fields, or is a proxy without its object
            fields = value if type(value) is dict else object.__getattribute__(value, "__dict__")
            scopes += [fields] if type(fields) is dict else []
    return scopes


def _marks(value: object, is_counter: bool, depth: int = 3) -> Iterator[str | int]:
    if isinstance(value, (str, os.PathLike)):
        yield os.fsdecode(value)
    elif type(value) is int and is_counter:
        yield value
    elif type(value) in (list, tuple, dict) and depth:  # the best few, perhaps with their scores
        items: Iterable[object] = value  # type: ignore[assignment]
        for item in islice([*value, *value.values()] if type(value) is dict else items, 100):
            yield from _marks(item, is_counter, depth - 1)
