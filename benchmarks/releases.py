"""This checkout against an earlier revision, side by side: one process each, taking turns."""

import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import harness
import torch
from harness import BASE_BYTES, timed

import suresave

ROOT = Path(__file__).parent.parent
SAVES_UNDER_RUN = """
import sys, time, torch
count, values = map(int, sys.argv[1:])
state = {"weight": torch.ones(values)}
torch.save(state, "warm-up.pt")
began = time.perf_counter()
for step in range(count):
    state["weight"] += 1
    torch.save(state, f"step_{step}.pt")
print(time.perf_counter() - began)
"""


@cache
def trained(nbytes: int) -> dict[str, Any]:
    model, optimizer = harness.transformer(nbytes)
    harness.fill_adam_state(optimizer)
    return {"model": model, "optimizer": optimizer}


def flat(nbytes: int) -> dict[str, torch.Tensor]:
    return harness.flat_state(**trained(nbytes))


def save(folder: Path, nbytes: int) -> float:
    state = flat(nbytes)
    return timed(lambda: suresave.save(state, folder / "a.pt"))


def save_async(folder: Path, nbytes: int) -> float:
    state, pending = flat(nbytes), []
    seconds = timed(lambda: pending.append(suresave.save_async(state, folder / "a.pt")))
    pending[0].result()
    return seconds


def cold_load(folder: Path, nbytes: int) -> float:
    save(folder, nbytes)
    with open(folder / "a.pt", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return timed(lambda: suresave.load(folder / "a.pt"))


def small_saves(folder: Path, count: int) -> float:
    state = {"weight": torch.ones(2500)}
    return timed(lambda: [suresave.save(state, folder / "a.pt") for _ in range(count)])


def checkpointer(folder: Path, nbytes: int) -> float:
    with suresave.Checkpointer(folder, trained(nbytes), every=2) as checkpoints:
        checkpoints.step(1)
        checkpoints.wait()
        return timed(lambda: checkpoints.step(2))


def steps(folder: Path, count: int) -> float:
    with suresave.Checkpointer(folder, trained(BASE_BYTES // 10), every=10**9) as checkpoints:
        checkpoints.step(1)
        checkpoints.wait()
        return timed(lambda: [checkpoints.step(step) for step in range(2, count + 2)])


def command(folder: Path, *words: object) -> str:
    words = sys.executable, "-m", "suresave", *words
    variables = {**os.environ, "XDG_STATE_HOME": str(folder.parent / "state")}
    options: dict[str, Any] = {"capture_output": True, "text": True, "check": True}
    return subprocess.run(list(map(str, words)), cwd=folder, env=variables, **options).stdout


def under_run(folder: Path, count: int, values: int, *options: str) -> float:
    (folder / "train.py").write_text(SAVES_UNDER_RUN)
    return float(command(folder, "run", *options, "train.py", count, values))


def start(folder: Path, source: str) -> float:
    (folder / "train.py").write_text(source)
    return timed(lambda: command(folder, "run", "train.py"))


def verify(folder: Path, nbytes: int) -> float:
    save(folder, nbytes)
    return timed(lambda: command(folder, "verify", "a.pt"))


TASKS = {
    "save, the base state": (save, BASE_BYTES),
    "save, a tenth of it": (save, BASE_BYTES // 10),
    "save_async blocks": (save_async, BASE_BYTES),
    "a cold load": (cold_load, BASE_BYTES),
    "verify": (verify, BASE_BYTES),
    "200 saves of 10 kB": (small_saves, 200),
    "a Checkpointer's save blocks": (checkpointer, BASE_BYTES),
    "10,000 steps without a save": (steps, 10_000),
    "run: 2,000 files of 10 kB": (under_run, 2000, 2500),
    "run --keep: 200 of 1.2 MB": (under_run, 200, 300_000, "--keep", "step_*.pt=3"),
    "run: an empty script": (start, ""),
    "run: import torch": (start, "import torch"),
}


def use_source(source: str) -> None:
    """Importing the package itself has loaded nothing that matters."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "suresave"]:
        del sys.modules[name]
    sys.path.insert(0, source)
    os.environ["PYTHONPATH"] = source
    globals()["suresave"] = module = __import__("suresave")
    assert module.__file__.startswith(source)
    logging.disable()


def perform(name: str, folder: Path) -> float:
    harness.clear(folder)
    task, *arguments = TASKS[name]
    return task(folder, *arguments)


def main() -> None:
    parser = harness.arguments(__doc__, rounds=7)
    parser.add_argument("revision", help="as git names it")
    parser.add_argument("--only", default="", help="the tasks whose names hold this")
    args = parser.parse_args()
    harness.describe_machine()
    folder, spawn = args.dir.absolute() / "scratch", multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as earlier:
        archive = Path(earlier, "src.tar")
        subprocess.run(
            ["git", "archive", "-o", archive, args.revision, "src"], cwd=ROOT, check=True
        )
        with tarfile.open(archive) as files:
            files.extractall(earlier, filter="data")
        workers = {
            name: ProcessPoolExecutor(1, spawn, use_source, (str(Path(root, "src")),))
            for name, root in ((args.revision, earlier), ("this checkout", ROOT))
        }
        print(f"{'Seconds':<32}{args.revision:>10}{'now':>10}{'ratio':>8}   of single rounds")
        for task in (name for name in TASKS if args.only in name):
            peers = {
                name: lambda worker=worker, task=task: worker.submit(perform, task, folder).result()
                for name, worker in workers.items()
            }
            harness.interleave(peers, 1)  # to warm up
            before, now = harness.interleave(peers, args.rounds).values()
            old, new = statistics.median(before), statistics.median(now)
            ratios = [one / other for one, other in zip(now, before, strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{task:<32}{old:10.3f}{new:10.3f}{new / old:8.2f}   {spread}", flush=True)
        for worker in workers.values():
            worker.shutdown()
    harness.clear(folder)


if __name__ == "__main__":
    main()
