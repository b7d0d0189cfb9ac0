"""What `suresave run` costs a program's own calls on files, against the same calls under stock."""

import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time

import harness
import torch

CALLS, FILES, LARGE_BYTES = 20_000, 2000, 300_000_000


def each_call(action, count):
    began = time.perf_counter()
    for number in range(count):
        action(number)
    return (time.perf_counter() - began) / count


def write(name, mode, data):
    with open(name, mode) as file:
        file.write(data)


def read(name):
    with open(name, "rb") as file:
        file.read()


def durably(name, dump, state):
    """Stock gets the flush too, or it would only be timed to the page cache."""
    with open(name, "wb") as file:
        dump(state, file)
        file.flush()
        os.fsync(file.fileno())


def measure():
    state = {n: torch.ones(LARGE_BYTES // 400) for n in range(100)}
    durably("first.pt", torch.save, torch.ones(1))  # sets the hooks that only a handle needs
    write("small", "w", "x")
    return {
        "open, read and close": each_call(lambda _: read("small"), CALLS),
        "append to a log": each_call(lambda _: write("train.log", "a", "x"), CALLS),
        "os.stat": each_call(lambda _: os.stat("small"), CALLS),
        "write a data set's file": each_call(lambda n: write(f"{n}.npy", "wb", b"x"), FILES),
        "rename it": each_call(lambda n: os.rename(f"{n}.npy", f"{n}.dat"), FILES),
        "delete it": each_call(lambda n: os.remove(f"{n}.dat"), FILES),
        "torch.save into open": each_call(lambda _: durably("a.pt", torch.save, state), 6),
        "pickle into open": each_call(lambda _: durably("model.pkl", pickle.dump, state), 6),
    }


def main():
    options = harness.arguments(__doc__, rounds=7).parse_args()
    harness.describe_machine()
    launchers = {"stock": [], "run": ["-m", "suresave", "run"]}
    launchers["background"] = [*launchers["run"], "--background"]
    results = {name: [] for name in launchers}
    for _ in range(options.rounds):
        for name, words in launchers.items():
            (folder := options.dir / name).mkdir(parents=True)
            command = [sys.executable, *words, os.path.abspath(__file__), "--measure"]
            done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
            results[name].append(json.loads(done.stdout))
            shutil.rmtree(folder)
    for case in results["stock"][0]:
        times = {name: statistics.median(r[case] for r in results[name]) for name in launchers}
        cells = (f"{n} {t * 1e6:.1f} us ({t / times['stock']:.2f})" for n, t in times.items())
        print(f"{case:26}", *(f"{cell:32}" for cell in cells))


if __name__ == "__main__":
    print(json.dumps(measure())) if sys.argv[1:] == ["--measure"] else main()
