"""What `suresave enable` costs a Python that never imports torch, and a save with basic protection.

python benchmarks/enabled.py [--dir DIR] [--rounds 7]
"""

import os
import subprocess
import sys
import tempfile
import venv
from functools import partial
from pathlib import Path

import harness
import torch

from suresave.protection.startup import basic_protection

PROGRAMS = {
    "An empty program": "pass",
    "One that imports much": "import asyncio, email.message, http.server, json, unittest",
}


def starts(folder: Path, rounds: int) -> None:
    pythons = {}
    for name in ("plain", "enabled"):
        venv.create(folder / name, symlinks=os.name != "nt")
        pythons[name] = folder / name / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    enable = [sys.executable, "-m", "suresave", "enable", "--python", pythons["enabled"]]
    subprocess.run(enable, check=True, capture_output=True)

    def milliseconds(python: Path, source: str) -> float:
        return 1000 * harness.timed(lambda: subprocess.run([python, "-c", source], check=True))

    for title, source in PROGRAMS.items():
        peers = {name: partial(milliseconds, python, source) for name, python in pythons.items()}
        harness.report(title, harness.interleave(peers, rounds), "ms", base="plain")


def saves(folder: Path, rounds: int) -> None:
    state = harness.transformer(harness.BASE_BYTES)[0].state_dict()
    stock, path = torch.save, folder / "model.pt"
    basic_protection.protect(torch, "this is a benchmark", "leave it out")

    def seconds(*steps: partial) -> float:
        harness.clear(folder)
        return harness.timed(lambda: [step() for step in steps])

    flush = partial(harness.flush, path)
    peers = {
        "basic": partial(seconds, partial(torch.save, state, path)),
        "torch.save and fsync": partial(seconds, partial(stock, state, path), flush),
    }
    nbytes = sum(tensor.nbytes for tensor in state.values())
    harness.report(
        f"A save of {nbytes / 1e6:.0f} MB", harness.interleave(peers, rounds), base="basic"
    )
    harness.clear(folder)


def main() -> None:
    options = harness.arguments(__doc__, rounds=7).parse_args()
    harness.describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        starts(Path(folder), 30 * options.rounds)
    saves(options.dir, options.rounds)


if __name__ == "__main__":
    main()
