"""How long a save stalls an unedited script: stock, under `run`, and under `run --background`.

The scripts are in stalled_trainers.py, and know no suresave. Each run is a new process that saves a
few times, with steps in between that outlast the write. Lightning is left out where it is missing.
"""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import harness

SCRIPT = Path(__file__).with_name("stalled_trainers.py")
LAUNCHERS = {
    "stock": [],
    "run": ["-m", "suresave", "run"],
    "run --background": ["-m", "suresave", "run", "--background"],
}
NEEDS = {
    "loop": "torch",
    "safetensors": "safetensors",
    "hf": "accelerate",
    "lightning": "lightning",
}


def later_stall(home: Path, words: list[str], more: dict[str, list[float]], name: str) -> float:
    harness.clear(home)
    command = [sys.executable, *LAUNCHERS[name], SCRIPT, *words]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = json.loads((home / "stalls.json").read_text())
    more[f"{name}, first save"].append(found["stalls"][0])
    more["a plain copy"].append(found["copy"])
    return statistics.median(found["stalls"][1:])


def main() -> None:
    parser = harness.arguments(__doc__, rounds=3)
    parser.add_argument("--trainers", nargs="+", choices=NEEDS, default=list(NEEDS))
    parser.add_argument("--peers", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    parser.add_argument("--gb", type=float, default=0.8)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--pause", type=float, default=3, help="seconds between two saves")
    args = parser.parse_args()
    harness.describe_machine()
    for trainer in filter(lambda name: find_spec(NEEDS[name]), args.trainers):
        words = [trainer, str(int(args.gb * 1e9)), str(args.saves), str(args.pause)]
        more: dict[str, list[float]] = defaultdict(list)
        measure = partial(later_stall, args.dir.resolve(), words, more)
        times = harness.interleave(
            {name: partial(measure, name) for name in args.peers}, args.rounds
        )
        title = f"{trainer}, {args.gb} GB: the stall from the second save on"
        harness.report(title, times | more, base="a plain copy")
    harness.clear(args.dir)


if __name__ == "__main__":
    main()
