"""The global generators of Python, numpy, torch and its devices."""

import ctypes
import random
import sys
from typing import Any

import torch

from suresave.tensors import devices

_MT19937_BYTES = 624 * 4 + 4  # its words, and its place in them
_numpy_seen: tuple[bytes, dict[str, Any]] = b"", {}


def peek() -> dict[str, Any]:
    """As each library gives it, which is quick."""
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if (numpy := sys.modules.get("numpy")) is not None:
        state["numpy"] = _numpy_state(numpy)
    for kind, backend in devices.backends().items():
        state[kind] = backend.get_rng_state_all()
    if _has_mps():
        state["mps"] = torch.mps.get_rng_state()
    return state


def capture() -> dict[str, Any]:
    """As a checkpoint holds it."""
    state = peek()
    version, words, spare_gaussian = state["python"]
    state["python"] = version, torch.tensor(words, device="cpu"), spare_gaussian
    if "numpy" in state:  # afresh: the program may have set a spare gaussian
        state["numpy"] = sys.modules["numpy"].random.get_state(legacy=False)
        if state["numpy"]["bit_generator"] == "MT19937":
            inner = state["numpy"]["state"]
            inner["key"] = inner["key"].astype("int64")  # torch 2.0 opens no file with a uint32
    used = {kind: devices.in_use(backend) for kind, backend in devices.backends().items()}
    if own := {kind: indices[0] for kind, indices in used.items() if indices}:
        state["own_device"] = own
    return state


def restore(state: dict[str, Any]) -> None:
    restore_host(state)
    for kind in ("cuda", "xpu"):
        if kind in state and (backend := getattr(torch, kind, None)) and backend.is_available():
            _restore_devices(backend, state[kind], state.get("own_device", {}).get(kind))
    if "mps" in state and _has_mps():
        torch.mps.set_rng_state(state["mps"])


def _restore_devices(backend: Any, saved: list[torch.Tensor], then: int | None) -> None:
    """The device that this rank uses gets the state of the one that it used, whatever its index.

    The others shift with it, for a model that spans several. `then` is that earlier index.
    """
    count, shift = backend.device_count(), 0
    if then is None and len(saved) == 1 < count:  # the first release did not note it
        then = 0
    if then is not None:
        used = devices.in_use(backend) if backend.is_initialized() else []
        shift = (used[0] if used else then if then < count else 0) - then
    for index, state in enumerate(saved, shift):
        if 0 <= index < count:
            backend.set_rng_state(state, index)


def _has_mps() -> bool:
    return torch.backends.mps.is_available() and hasattr(torch, "mps")


def restore_host(state: dict[str, Any]) -> None:
    global _numpy_seen
    version, words, spare_gaussian = state["python"]
    random.setstate((version, tuple(torch.as_tensor(words, device="cpu").tolist()), spare_gaussian))
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.set_state(state["numpy"])
        _numpy_seen = b"", {}


def _numpy_state(numpy: Any) -> dict[str, Any]:
    """numpy takes 80 microseconds to give it, so it is asked only if it has drawn since."""
    global _numpy_seen
    generator, raw = getattr(numpy.random, "get_bit_generator", lambda: None)(), b""  # 1.24
    if generator and type(generator) is numpy.random.MT19937:
        raw = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    # A spare gaussian is used up without a draw.
    if not raw or raw != _numpy_seen[0] or _numpy_seen[1]["has_gauss"]:
        _numpy_seen = raw, numpy.random.get_state(legacy=False)
    return _numpy_seen[1]
