"""The global generators of Python, numpy, torch and CUDA."""

import ctypes
import random
import sys
from typing import Any

import torch

_MT19937_BYTES = 624 * 4 + 4  # its words, and its place in them
_numpy_seen: tuple[bytes, dict[str, Any]] = b"", {}


def peek() -> dict[str, Any]:
    """As each library gives it, which is quick."""
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if (numpy := sys.modules.get("numpy")) is not None:
        state["numpy"] = _numpy_state(numpy)
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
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
    return state


def restore(state: dict[str, Any]) -> None:
    restore_host(state)
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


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
