"""The memory and CPU time that large numpy arrays and bytes add to a save, beside torch.save.

Each figure is from a new process. A Checkpointer's includes its rehearsal, and the snapshot from
which it writes in the background. It needs Linux.
"""

import logging
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import harness
import numpy
import torch

import suresave


def floats(nbytes: int) -> numpy.ndarray:
    return numpy.random.default_rng(0).random(nbytes // 4, "float32")


VALUES: dict[str, Callable[[int], object]] = {
    "array": floats,
    "strided": lambda nbytes: floats(2 * nbytes).reshape(-1, 1000)[:, ::2],
    "zeros": lambda nbytes: numpy.full(nbytes, 0, "uint8"),
    "bytes": os.urandom,
    "bytearray": lambda nbytes: bytearray(os.urandom(nbytes)),
    "frames": lambda nbytes: numpy.split(floats(nbytes), nbytes // 100_000),
}


def with_checkpointer(state: dict[str, object], folder: Path) -> None:
    with suresave.Checkpointer(folder, {"extra": state}, every=1) as checkpointer:
        checkpointer.resume()
        checkpointer.save(1)


PEERS: dict[str, Callable[[dict[str, object], Path], object]] = {
    "torch.save": lambda state, folder: torch.save(state, folder / "file"),
    "suresave.save": lambda state, folder: suresave.save(state, folder / "file"),
    "Checkpointer": with_checkpointer,
}


def status_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(peer: str, kind: str, nbytes: int, folder: Path) -> tuple[float, int]:
    """The CPU seconds of all threads, and the peak of added memory."""
    harness.clear(folder)
    PEERS[peer]({"replay": 0}, folder)  # its imports
    harness.clear(folder)
    state = {"replay": VALUES[kind](nbytes)}
    Path("/proc/self/clear_refs").write_text("5")
    before, began = status_bytes("VmRSS"), time.process_time()
    PEERS[peer](state, folder)
    return time.process_time() - began, status_bytes("VmHWM") - before


def main() -> None:
    parser = harness.arguments(__doc__, rounds=3)
    parser.add_argument("--kinds", nargs="+", choices=VALUES, default=list(VALUES))
    parser.add_argument("--megabytes", type=int, default=100)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    harness.describe_machine()
    folder = args.dir / "scratch"
    for kind in args.kinds:
        peaks = dict.fromkeys(PEERS, 0)

        def run(peer: str, kind: str = kind, peaks: dict[str, int] = peaks) -> float:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                seconds, peak = child.submit(
                    measure, peer, kind, args.megabytes * 10**6, folder
                ).result()
            peaks[peer] = max(peaks[peer], peak)
            return seconds

        times = harness.interleave({peer: lambda p=peer: run(p) for peer in PEERS}, args.rounds)
        harness.report(f"{kind}, {args.megabytes} MB: CPU time", times, base="torch.save")
        print("  added memory: " + ", ".join(f"{p} {n >> 20} MiB" for p, n in peaks.items()))
    harness.clear(folder)


if __name__ == "__main__":
    main()
