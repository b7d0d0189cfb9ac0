"""A run's options, and how they reach the processes that it starts."""

import json
import math
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Literal

from suresave.distributed.guard import DEFAULT_GRACE_SECONDS, check_grace
from suresave.storage import targets

# Private: the launcher's way to talk to its children, not a way to configure anything.
VARIABLE = "SURESAVE_RUN"
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

DEFAULT_WAIT_SECONDS = 3600

_UNIT_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_UNIT_SECONDS |= {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+) *([a-z]*) *")


@dataclass(frozen=True)
class Settings:
    keep: dict[str, int] = field(default_factory=dict)
    wait_for_space: float = DEFAULT_WAIT_SECONDS
    rescue_dir: str | None = None
    unpicklable: Literal["raise", "drop"] = "drop"
    folder: str = ""  # where the run began: a trainer may change its working directory
    ledger: str | None = None  # the folder of the run's log, by the name that all releases read
    journal: str | None = None
    launched: bool = False  # by `suresave run`, as opposed to `install()`
    grace: float = DEFAULT_GRACE_SECONDS
    strict: bool = False
    resume: bool = False  # a known trainer goes on from its own output folder
    resume_from: str | None = None  # a glob
    resume_with: tuple[str, ...] = ()
    every: float | None = None  # in seconds
    background: bool = False
    attempt: int = 0  # how often the launcher has restarted the trainer
    # For each mirror: the folder, its state folder, the URL without secrets, and the disk's id.
    mirrors: list[list[str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        object.__setattr__(self, "resume_with", tuple(self.resume_with))
        if self.every is not None and not 0 < self.every < math.inf:
            raise ValueError(f"The time between saves must be above 0, not {self.every}.")
        for glob, count in self.keep.items():
            if not (isinstance(glob, str) and glob and isinstance(count, int) and count >= 1):
                raise ValueError(f"keep needs a glob and a count from 1 up, not {glob}={count}.")
        if math.isnan(self.wait_for_space) or self.wait_for_space < 0:
            raise ValueError(f"The time to wait for space cannot be {self.wait_for_space}.")
        if self.unpicklable not in ("raise", "drop"):
            raise ValueError(f"unpicklable must be 'raise' or 'drop', not {self.unpicklable!r}.")
        check_grace(self.grace)
        if self.rescue_dir is not None:
            if targets.is_url(self.rescue_dir):
                raise ValueError("The rescue folder must be a local or mounted path, not a URL.")
            object.__setattr__(self, "rescue_dir", os.path.abspath(self.rescue_dir))

    @property
    def goes_on(self) -> bool:
        """Whether this run takes up where an earlier attempt has left off."""
        return self.resume or self.resume_from is not None

    @property
    def start_id(self) -> str:
        """Tells apart the trainer's starts, by the launcher and by torchrun. The first is "0.0"."""
        return f"{self.attempt}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The variables that put a child process under these settings."""
        return {
            VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": os.pathsep.join([STARTUP_FOLDER, *_other_paths(inherited)]),
        }


def outside_a_run(inherited: Mapping[str, str]) -> dict[str, str]:
    """All variables for a child process that is to be under no settings."""
    kept = {name: value for name, value in inherited.items() if name != VARIABLE}
    return kept | {"PYTHONPATH": os.pathsep.join(_other_paths(inherited))}


def _other_paths(inherited: Mapping[str, str]) -> list[str]:
    others = inherited.get("PYTHONPATH", "")
    return (
        [entry for entry in others.split(os.pathsep) if entry != STARTUP_FOLDER] if others else []
    )


def from_environment() -> Settings | None:
    if VARIABLE not in os.environ:
        return None
    given = json.loads(os.environ[VARIABLE])
    # The launcher may be of another release than this process.
    return Settings(**{f.name: given[f.name] for f in fields(Settings) if f.name in given})


def parse_keep(rule: str) -> tuple[str, int]:
    glob, _, count = rule.rpartition("=")
    if not (glob and count.isdecimal() and int(count) >= 1):
        raise ValueError(
            f"{rule!r} is not of the form GLOB=N with N from 1 up, such as 'G_*.pth=3'."
        )
    return glob, int(count)


def parse_duration(text: str) -> float:
    """In seconds, of `90s`, `10m`, `1.5h` or `1h30m`."""
    spelled = text.strip().lower()
    parts = [
        (n, unit[:-1] if unit[3:].endswith("s") else unit) for n, unit in _AMOUNT.findall(spelled)
    ]
    # A bare number could as well be steps, or minutes as in SLURM.
    if not parts or _AMOUNT.sub("", spelled) or any(u not in _UNIT_SECONDS for _, u in parts):
        raise ValueError(f"{text!r} is not a duration with its unit, such as 90s, 10m or 1h.")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)


def parse_words(text: str) -> tuple[str, ...]:
    """Split at spaces outside quotes, with nothing expanded."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if os.name == "nt":
        words.escape = ""  # a backslash separates folders
    try:
        return tuple(words)
    except ValueError as error:
        raise ValueError(f"Cannot split {text!r} into arguments: {str(error).lower()}.") from None
