"""Times a sharded save on two ranks beside stock DCP, and the agreement of simulated ranks.

It also times a program's own `dcp.save`, with and without the protection of `suresave run`,
and measures the private memory that four replicated ranks take to resume.
"""

import logging
import os
import shutil
import statistics
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import harness
import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import suresave
from suresave.distributed.coordinator import Coordinator
from suresave.distributed.job_store import JobStore
from suresave.distributed.lockstep import Lockstep

RANKS = 2
RESUMING_RANKS = 4


def join(rank: int, port: int, name: str, size: int = RANKS) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // size))
    store = dist.PrefixStore(name, dist.TCPStore("127.0.0.1", port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def sharded_state(nbytes: int) -> dict[str, object]:
    model, _ = harness.transformer(nbytes, "cpu")
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.Adam(model.parameters())
    harness.fill_adam_state(optimizer)
    return {"model": model, "optimizer": optimizer}


def time_dcp(rank: int, port: int, folder: Path, rounds: int) -> None:
    """One job makes both kinds of save: the hook is taken off for the stock ones."""
    join(rank, port, "dcp")
    stock = state_dict_saver._save_state_dict, torch.save
    suresave.install(strict=True)
    ways = {"suresave": (state_dict_saver._save_state_dict, torch.save), "stock DCP": stock}

    def run(name: str, state: dict[str, object], is_new: bool) -> float:
        state_dict_saver._save_state_dict, torch.save = ways[name]
        if rank == 0:
            if is_new:
                shutil.rmtree(folder / name, ignore_errors=True)
            os.sync()
        dist.barrier()
        seconds = torch.tensor(harness.timed(lambda: dcp.save(state, checkpoint_id=folder / name)))
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    for nbytes, count in ((1_500_000_000, rounds), (20_000_000, 5 * rounds)):
        state = sharded_state(nbytes)
        for is_new, title in ((True, "into a new folder"), (False, "over the previous one")):
            peers = {name: partial(run, name, state, is_new) for name in ways}
            harness.interleave(peers, 1)
            times = harness.interleave(peers, count)
            if rank == 0:
                harness.report(f"dcp.save of {nbytes / 1e6:,.0f} MB {title}", times)
    dist.destroy_process_group()


def time_checkpointer(rank: int, port: int, folder: Path, rounds: int) -> None:
    join(rank, port, "checkpointer")
    state = sharded_state(1_500_000_000)
    background = suresave.Checkpointer(folder / "background", state, every=1, keep=1)
    blocking = suresave.Checkpointer(folder / "blocking", state, every=1, keep=1, background=False)
    cached = {"checkpoint_id": folder / "dcp", "async_stager": harness.caching_stager("cpu")}
    steps = iter(range(1, 10**6))

    def ours(checkpoints: suresave.Checkpointer) -> Callable[[], object]:
        checkpoints.step(next(steps))
        return checkpoints.wait

    def run(start: Callable[[], Callable[[], object]]) -> tuple[float, float]:
        dist.barrier()
        if rank == 0:
            for old in (folder / "dcp", *folder.glob("*/step-*")):
                shutil.rmtree(old, ignore_errors=True)
            os.sync()
        dist.barrier()
        began = time.perf_counter()
        wait = start()
        stall = time.perf_counter() - began
        wait()
        both = torch.tensor([stall, time.perf_counter() - began])
        dist.all_reduce(both, dist.ReduceOp.MAX)
        return both[0].item(), both[1].item()

    starts = {
        "suresave": lambda: ours(background),
        "suresave, blocking": lambda: ours(blocking),
        "DCP save": lambda: dcp.save(state, checkpoint_id=folder / "dcp") and (lambda: None),
        "DCP async_save": lambda: dcp.async_save(state, checkpoint_id=folder / "dcp").result,
        "DCP, cached staging": lambda: dcp.async_save(state, **cached).result,
    }
    peers = {name: lambda start=start: run(start) for name, start in starts.items()}
    harness.interleave(peers, 1)  # the first save of each
    times = harness.interleave(peers, rounds)
    if rank == 0:
        for title, index in (("stall", 0), ("until durable", 1)):
            harness.report(title, {n: [pair[index] for pair in each] for n, each in times.items()})
    dist.barrier()
    os._exit(0)


def measure_resume(rank: int, port: int, folder: Path, nbytes: int) -> None:
    """On a CPU the restored state stays in host memory. What a resume takes beyond it is waste."""
    join(rank, port, "resume", RESUMING_RANKS)
    torch.manual_seed(0)
    model, optimizer = harness.transformer(nbytes, "cpu")
    checkpoints = suresave.Checkpointer(folder, {"model": model, "optimizer": optimizer}, every=1)
    process, done = psutil.Process(), threading.Event()

    def private_bytes() -> int:
        return (info := process.memory_info()).rss - info.shared

    def sample() -> int:
        peak = 0
        while not done.wait(0.002):
            peak = max(peak, private_bytes())
        return max(peak, private_bytes())

    dist.barrier()
    before = private_bytes()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(sample)
        seconds = harness.timed(checkpoints.resume)
        done.set()
    kept = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    dist.all_gather_object(wasted := [0] * RESUMING_RANKS, peak.result() - before - kept)
    if rank == 0:
        print(f"\n{RESUMING_RANKS} ranks resume {nbytes / 1e6:,.0f} MB in {seconds:.2f} s")
        print(
            f"  peak private memory beyond the state: {[n // 10**6 for n in wasted]} MB", flush=True
        )
    dist.barrier()
    os._exit(0)


def resume_replicated(port: int, folder: Path, nbytes: int = 450_000_000) -> None:
    model, optimizer = harness.transformer(nbytes, "cpu")
    harness.fill_adam_state(optimizer)
    state = {"model": model, "optimizer": optimizer}
    with suresave.Checkpointer(folder, state, every=1, background=False) as checkpoints:
        checkpoints.step(1)
    del model, optimizer, state, checkpoints
    torch.multiprocessing.spawn(measure_resume, (port, folder, nbytes), RESUMING_RANKS)
    harness.clear(folder)


class Counting:
    def __init__(self, store: dist.Store) -> None:
        self.store, self.calls = store, Counter()

    def __getattr__(self, name: str) -> object:
        def counted(*arguments: object) -> object:
            self.calls[threading.current_thread().name == "suresave-coordinator"] += 1
            return getattr(self.store, name)(*arguments)

        return counted


def simulate(port: int, size: int) -> None:
    """Each rank is a thread. They share a few connections to a real store."""
    connections = [dist.TCPStore("127.0.0.1", port) for _ in range(16)]
    stores = [Counting(dist.PrefixStore("many", connections[n % 16])) for n in range(size)]
    coordinators = [Coordinator(JobStore(store), rank, size) for rank, store in enumerate(stores)]
    ranks = list(map(Lockstep, coordinators))
    own_state = os.urandom(10_000)

    def agree_to_save(lockstep: Lockstep) -> None:
        barrier = lockstep.barrier("save")
        barrier.bring("arrival", None)
        if lockstep.rank:
            barrier.hear()
        else:
            barrier.announce(own_state)  # in place of its digests
        barrier.bring("personal", own_state)
        barrier.conclude(lambda: len(barrier.gather("arrival") + barrier.gather("personal")))

    print(f"\n{size:,} simulated ranks")
    with ThreadPoolExecutor(size) as pool:
        actions = {
            "a step": lambda lockstep: lockstep.agree(0),
            "a save, 10 kB a rank": agree_to_save,
        }
        for name, action in actions.items():
            seconds, operations = [], []
            for _ in range(5):
                before = [store.calls[False] for store in stores]
                seconds.append(harness.timed(lambda: list(pool.map(action, ranks))))  # noqa: B023
                operations += [s.calls[False] - n for s, n in zip(stores, before, strict=True)]
            print(
                f"  {name:<28}{statistics.median(seconds):7.3f} s for all; operations a rank: "
                f"{statistics.median(operations):.0f} as a rule, {max(operations)} at most"
            )
    for coordinator in coordinators:
        coordinator.leave()


def main() -> None:
    parser = harness.arguments(__doc__, rounds=5)
    parser.add_argument("--clients", type=int, default=1024, help="ranks to simulate")
    parser.add_argument("--only", choices=["checkpointer", "dcp", "resume"])
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    harness.describe_machine()
    harness.clear(folder := args.dir / "scratch")
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for name, part in (("checkpointer", time_checkpointer), ("dcp", time_dcp)):
        if args.rounds and args.only in (None, name):
            torch.multiprocessing.spawn(part, (server.port, folder, args.rounds), RANKS)
            harness.clear(folder)
    if args.only in (None, "resume"):
        resume_replicated(server.port, folder)
    if args.only is None:
        simulate(server.port, args.clients)


if __name__ == "__main__":
    main()
