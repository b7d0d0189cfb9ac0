"""Whether this process is in the middle of a save, for whoever is about to end it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal

from suresave.signals import stop_requests

State = Literal["writing", "waiting for room", "waiting for the device"]

_states: dict[object, State] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_states.clear)


@contextmanager
def doing(state: State) -> Iterator[None]:
    token = object()
    _states[token] = state
    try:
        with stop_requests.Hold() if state == "writing" else nullcontext():
            yield
    finally:
        _states.pop(token, None)


def current() -> Literal["writing", "waiting for room"] | None:
    """None if no save is going on. A pause for room counts only if nothing is being written."""
    states = set(_states.copy().values())
    if states - {"waiting for room"}:
        return "writing"
    return "waiting for room" if states else None


def device_waits() -> set[object]:
    """A token for each copy from a device that a save is waiting for."""
    return {token for token, state in _states.copy().items() if state == "waiting for the device"}
