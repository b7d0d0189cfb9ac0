"""For the scripts that tests start in a trainer's environment: ranks, results and kills.

The ranks are forked, so that one import of the framework serves many jobs.
"""

import gc
import hashlib
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import torch

_CHANGES = {"os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"}


def on_ranks(job, *arguments, count=2):
    """Run `job` on each rank, and return their exit codes. None is ended when another fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    pids = context.Array("i", count, lock=False)

    def main(rank):
        global _pids
        _pids, pids[rank] = pids, os.getpid()
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        job(*arguments)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

    gc.freeze()  # DeepSpeed collects often, which would go through all that is imported
    ranks = [context.Process(target=main, args=(rank,)) for rank in range(count)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def run(job, *arguments, count=2):
    """As `on_ranks`, but the script fails if a rank does."""
    if any(codes := on_ranks(job, *arguments, count=count)):
        sys.exit(f"The ranks ended with {codes}.")


def rank():
    return int(os.environ.get("RANK", 0))


def record(name, value):
    """Leaves a result for the test, which reads it with `tests.sharded.results`."""
    with open(Path(os.environ["RESULTS"]), "a") as file:
        file.write(json.dumps([name, rank(), value]) + "\n")


def digest(tensors):
    checksum = hashlib.sha256()
    for tensor in tensors:  # a copy, as numpy() forbids freeing the storage
        checksum.update(tensor.detach().clone().reshape(-1).view(torch.uint8).numpy().tobytes())
    return checksum.hexdigest()


def kill_all():
    for pid in sorted(_pids, key=lambda pid: pid == os.getpid()):
        os.kill(pid, signal.SIGKILL)


def before_each_change(action):
    """Calls `action(event, paths)` before this rank makes, writes, renames or deletes a name."""

    def hook(event, arguments):
        if event in _CHANGES or (event == "open" and "w" in str(arguments[1])):
            count = 2 if event in ("os.rename", "os.link") else 1
            action(event, [str(path) for path in arguments[:count]])

    sys.addaudithook(hook)


def kill_all_at_change(number, inside):
    changes, folder = itertools.count(1), os.path.abspath(inside)

    def count(event, paths):
        path = os.path.abspath(paths[-1])
        is_idle = event == "os.mkdir" and os.path.exists(path)
        if path.startswith(folder) and not is_idle and next(changes) == number:
            kill_all()

    before_each_change(count)
