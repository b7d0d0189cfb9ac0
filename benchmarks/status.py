"""How long `suresave status` takes, from its start to its end, with a full folder of journals."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import harness

from suresave.protection import liveness

FULL = 4700  # saves in each of a journal's two files


def write_journals(home: Path, count: int, saves: int, *, non_finite: bool = False) -> Path:
    (folder := home / "suresave" / "runs").mkdir(parents=True)
    common = {"version": 1, "time": time.time() - 86400, "pid": 2**30}
    start = common | {"kind": "started", "command": ["python"], **liveness.identity()}
    save = common | {"kind": "saved", "nbytes": 10**9, "seconds": 1.2345, "flaw": ""}
    save |= {"has_weights": True, "non_finite": non_finite, "free_bytes": 10**12}
    for run in range(count):
        for part, suffix in enumerate([".older.jsonl", ".jsonl"][saves < FULL :]):
            steps = range(part * saves, (part + 1) * saves)
            lines = [start, *(save | {"path": f"/data/run/epoch_{n}.pt"} for n in steps)]
            text = "".join(f"{json.dumps(line)}\n" for line in lines)
            (folder / f"20260101-120000-{run:06x}{suffix}").write_text(text)
    return home


def seconds(home: Path, *arguments: str) -> float:
    command = [sys.executable, "-m", "suresave", "status", *arguments]
    variables = os.environ | {"XDG_STATE_HOME": str(home)}
    began = time.perf_counter()
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main() -> None:
    parser = harness.arguments(__doc__, rounds=7)
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it needs Linux")
    harness.describe_machine()
    harness.clear(home := (args.dir / "status").resolve())
    full = write_journals(home / "full", 30, FULL)
    cases = {
        "no journal": partial(seconds, home / "none"),
        "30 full journals": partial(seconds, full),
        "1,000 small journals": partial(seconds, write_journals(home / "small", 1000, 5)),
        "full, and all NaN": partial(
            seconds, write_journals(home / "nan", 30, FULL, non_finite=True)
        ),
        "one full run's history": partial(seconds, full, "00000a"),
    }
    harness.report("suresave status", harness.interleave(cases, args.rounds), base="no journal")


if __name__ == "__main__":
    main()
