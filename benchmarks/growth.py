"""How costs grow: with a run's checkpoints, a state's depth, small files and a crowded folder."""

import logging
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import harness
import torch
from harness import timed

import suresave

SMALL_FILES = """
state = torch.zeros(2500)
def work():
    for number in range(20_000):
        torch.save(state, f"sample_{number}.pt")
"""
ROTATION = """
state = {{"weight": torch.zeros(300_000)}}
def work():
    for step in range(200):
        torch.save(state, f"step_{{step}}.pt")
        if {by_itself} and step >= 2:
            os.remove(f"step_{{step - 2}}.pt")
"""
JOB = """
import os, time, torch
{source}
torch.save(0, "warm.pt")
began = time.{clock}()
work()
print(time.{clock}() - began)
"""
CROWD = 20_000


def job_seconds(
    folder: Path, clock: str, source: str, options: list[str] | None, entries: int = 0
) -> float:
    """`options` are those of `suresave run`, or None for stock."""
    harness.clear(folder)
    for number in range(entries):
        (folder / f"{number}.png").touch()
    launcher = [] if options is None else ["-m", "suresave", "run", *options, "--", sys.executable]
    command = [sys.executable, *launcher, "-c", JOB.format(source=source, clock=clock)]
    return float(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)


def save_milliseconds(folder: Path, count: int) -> float:
    """One more save of a Checkpointer that keeps all."""
    state = {"model": torch.nn.Linear(2, 2)}
    options = {"every": 1, "keep": [suresave.Every(1)], "background": False}
    with suresave.Checkpointer(folder / str(count), state, **options) as checkpoints:
        first = checkpoints.resume() + 1
        for step in range(first, max(count, first + 1)):
            checkpoints.step(step)
        return timed(lambda: [checkpoints.step(step + n) for n in range(1, 11)]) * 100


def drop_milliseconds(depth: int) -> float:
    state = (torch.ones(1), lambda: 0)
    for _ in range(depth):
        state = ([state], lambda: 0, torch.ones(1))
    return timed(lambda: suresave.plan(state, unpicklable="drop")) * 1000


def main() -> None:
    options = harness.arguments(__doc__, rounds=3).parse_args()
    folder, keep = options.dir.absolute(), ["--keep", "step_*.pt=2"]
    harness.describe_machine()
    harness.clear(folder)
    logging.disable()
    warnings.simplefilter("ignore")
    job = partial(job_seconds, folder, "process_time")
    small_files = partial(job_seconds, folder, "perf_counter", SMALL_FILES)
    by_itself, by_keep = (ROTATION.format(by_itself=each) for each in (True, False))
    tables = {
        ("A Checkpointer's save, by the checkpoints in its folder", "ms"): {
            f"{count:,}": partial(save_milliseconds, folder, count) for count in (500, 2000)
        },
        ("Dropping from nested tuples, by their depth", "ms"): {
            f"{depth} levels": partial(drop_milliseconds, depth) for depth in (8, 12, 48)
        },
        ("20,000 files of 10 kB", "s"): {
            "stock": partial(small_files, None),
            "run": partial(small_files, []),
            "run --keep": partial(small_files, keep),
        },
        (f"200 saves of 1.2 MB, rotated among {CROWD:,} other files", "CPU s"): {
            "stock": partial(job, by_itself, None, CROWD),
            "run": partial(job, by_itself, [], CROWD),
            "run --keep": partial(job, by_keep, keep, CROWD),
            "run --keep, empty folder": partial(job, by_keep, keep),
        },
    }
    for (title, unit), peers in tables.items():
        harness.report(title, harness.interleave(peers, options.rounds), unit, next(iter(peers)))
    harness.clear(folder)
    os.rmdir(folder)


if __name__ == "__main__":
    main()
