"""Runs the trials side by side, and has their findings and a clean machine within the time."""

import platform
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from suresave import phrasing
from suresave.checkup import torch_check
from suresave.checkup.findings import Check, Finding, Section
from suresave.checkup.supervision import Order, Supervisor
from suresave.launcher import enabling
from suresave.storage import memory
from suresave.storage.workers import for_each_index
from suresave.version import __version__

# From the start. A slow mount needs more of the time for cleaning up.
_FOLDER_SECONDS, _TORCH_SECONDS, _ALL_SECONDS = 13, 16, 18
# With less, a process that imports torch could bring the OOM killer down on a running job.
_FOR_DEVICES_BYTES, _FOR_HOOKS_BYTES = 1_000_000_000, 2_000_000_000
_FOR_A_SAVE_BYTES = 128 << 20
_TRAINERS = "trainers"
_FACTS = (
    "torch", "folder", "file_system", "free_bytes", "write_bytes_per_second", "free_memory_bytes",
    "enabled",
)  # fmt: skip


@dataclass(frozen=True)
class Report:
    facts: dict[str, Any]
    checks: list[Check]

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if check.finding.status == "failed"]


def examine(folder: str, is_stopped: Callable[[], bool], spent_seconds: float = 0) -> Report:
    began, free = time.monotonic() - spent_seconds, memory.free_bytes()
    checks = [Check("machine", "memory", _memory(free))]
    hung = "If another program is writing much there, run this again later. Else check the mount."
    orders: dict[Section, Order] = {"folder": _order("folder_checks", folder, "folder", hung)}
    if why_not := _why_no_torch(free, _FOR_DEVICES_BYTES):
        checks.append(Check("machine", "torch", why_not))
    else:
        slow = "Run this again. If a GPU still gives no answer, check it with its maker's tool."
        orders["machine"] = _order("device_checks", None, "torch", slow)
    if why_not := _why_no_torch(free, _FOR_HOOKS_BYTES):
        checks.append(Check("hooks", _TRAINERS, Finding("not-tried", why_not.summary)))
    else:
        slow = "Imports are often quicker the second time. `suresave run` names any it cannot hook."
        orders["hooks"] = Order(
            f"{__package__}.hook_checks:run", _TRAINERS, _TRAINERS, slow, if_crashed="not-tried"
        )
    supervisors = [(section, Supervisor(order, is_stopped)) for section, order in orders.items()]

    def supervise(index: int) -> None:
        section, supervisor = supervisors[index]
        try:
            supervisor.run(began + (_FOLDER_SECONDS if section == "folder" else _TORCH_SECONDS))
        finally:
            supervisor.tidy(min(began + _ALL_SECONDS, time.monotonic() + 5))

    for_each_index(len(supervisors), supervise, len(supervisors))
    for section, supervisor in supervisors:
        checks += [Check(section, name, finding) for name, finding in supervisor.findings.items()]
        checks += [Check(section, "clean-up", _left_over(path)) for path in supervisor.scratch]
    checks.append(Check("hooks", "enable", _enabled()))
    return Report(_facts(checks), [check for check in checks if not _repeats(check, checks)])


def _order(module: str, argument: str | None, first_check: str, if_slow: str) -> Order:
    return Order(f"{__package__}.{module}:run", argument, first_check, if_slow)


def _repeats(check: Check, checks: list[Check]) -> bool:
    """The trial of the hooks imports torch too, which is worth a line only if it went otherwise."""
    others = (
        other.finding for other in checks if (other.section, other.name) == ("machine", "torch")
    )
    return check.name == _TRAINERS and (
        check.finding.status == "ok"
        or (check.finding.status == "failed" and check.finding in others)
    )


def _why_no_torch(free_bytes: int, needed_bytes: int) -> Finding | None:
    if not torch_check.is_installed("torch"):
        advice = "Install suresave in the Python that trains, and run `python -m suresave doctor`."
        return Finding("not-tried", "This Python has no torch.", advice)
    if free_bytes < needed_bytes:
        words = f"It is tried only with {phrasing.size(needed_bytes)} of free memory."
        return Finding("not-tried", words)
    return None


def _memory(free_bytes: int) -> Finding:
    words, facts = f"{phrasing.size(free_bytes)} is free", {"free_memory_bytes": free_bytes}
    if free_bytes < _FOR_A_SAVE_BYTES:
        words = f"Only {words}. Saves are slower, and a large pickle may not fit."
        return Finding("limit", words, "Free some memory, or ask for more.", facts=facts)
    return Finding("ok", f"{words}. A background save that needs more blocks longer.", facts=facts)


def _enabled() -> Finding:
    if is_on := enabling.PACKAGE in sys.modules:
        words = "On: every run of this Python is protected, however it is started."
    else:
        words = "Off: the hooks apply under `suresave run`, or after `suresave.install()`."
    return Finding("ok", words, facts={"enabled": is_on})


def _left_over(path: str) -> Finding:
    return Finding(
        "failed",
        f"{path} may be left, as it could not be removed.",
        "It holds only these checks' own files. Delete it once the file system lets you.",
    )


def _facts(checks: list[Check]) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "suresave": __version__,
        "python": platform.python_version(),
        "executable": sys.executable,
        "system": platform.platform(),
    }
    facts |= dict.fromkeys(_FACTS)
    for check in checks:
        facts |= check.finding.facts
    return facts
