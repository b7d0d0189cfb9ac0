"""What one check has found, and what all of them mean for each promise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# "limit": saves work, and promise less. "failed": they do not work, or cannot be trusted.
Status = Literal["ok", "limit", "failed", "not-tried", "timed-out"]
Section = Literal["folder", "machine", "hooks"]
Promise = Literal[
    "no-lock-in",
    "old-or-new",
    "old-or-new-folders",
    "fail-before-first-byte",
    "flat-memory",
    "no-silent-loss",
]
Standing = Literal["holds", "in-part", "broken", "not-shown"]

# The checks on which each rests. The other promises do not depend on the machine.
_NEEDS: dict[Promise, tuple[str, ...]] = {
    "no-lock-in": ("cpu",),
    "old-or-new": ("rename", "flush"),
    "old-or-new-folders": ("rename", "flush", "folder swap"),
    "fail-before-first-byte": ("reserve",),
    "flat-memory": ("cpu",),
    "no-silent-loss": ("rename", "flush", "lock"),
}


@dataclass(frozen=True)
class Finding:
    status: Status
    summary: str
    advice: str = ""
    weakens: Sequence[Promise] = ()
    facts: dict[str, Any] = field(default_factory=dict)  # for the top level of the JSON


@dataclass(frozen=True)
class Check:
    section: Section
    name: str
    finding: Finding


@dataclass(frozen=True)
class Verdict:
    promise: Promise
    status: Standing
    checks: list[str]  # those that keep it from holding


def verdicts(checks: Sequence[Check]) -> list[Verdict]:
    return [_verdict(promise, checks) for promise in _NEEDS]


def _verdict(promise: Promise, checks: Sequence[Check]) -> Verdict:
    against = [check for check in checks if promise in check.finding.weakens]
    if failed := [check.name for check in against if check.finding.status == "failed"]:
        return Verdict(promise, "broken", failed)
    tried = (check for check in checks if check.section != "hooks")
    passed = {check.name for check in tried if check.finding.status in ("ok", "limit")}
    needs = list(_NEEDS[promise])
    if "cpu" in needs:  # and so each other device
        needs += [check.name for check in checks if check.section == "machine"]
    if missing := [name for name in dict.fromkeys(needs) if name not in passed]:
        return Verdict(promise, "not-shown", missing)
    return Verdict(promise, "in-part" if against else "holds", [check.name for check in against])
