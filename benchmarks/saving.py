"""Times save and save_async beside torch, safetensors, DCP and the raw disk."""

import io
import mmap
import os
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import psutil
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from harness import BASE_BYTES, DEVICE, clear, flush, interleave, report, timed

import suresave

State = dict[str, torch.Tensor]
BLOCK = 8 << 20
PARTS = ["memory", "save", "async"]


def trained(nbytes: int) -> State:
    model, optimizer = harness.transformer(nbytes)
    harness.fill_adam_state(optimizer)
    return harness.flat_state(model, optimizer)


SHAPES: dict[str, Callable[[], State]] = {
    "base": lambda: trained(BASE_BYTES),
    "small": lambda: trained(BASE_BYTES // 10),
    "large": lambda: trained(BASE_BYTES * 10),
    "huge-tensor": lambda: {"one": torch.rand(BASE_BYTES // 4, device=DEVICE)},
    "tiny-tensors": lambda: {f"t{n}": torch.rand(16, device=DEVICE) for n in range(100_000)},
}


def raw_write(path: Path, nbytes: int, noise: mmap.mmap) -> None:
    """The most that the disk takes: preallocated, direct, four at a time, from one buffer."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_DIRECT", 0))
    nbytes += -nbytes % 4096
    os.posix_fallocate(fd, 0, nbytes)
    with ThreadPoolExecutor(4) as pool:
        view = memoryview(noise)
        list(pool.map(lambda at: os.pwrite(fd, view[: nbytes - at], at), range(0, nbytes, BLOCK)))
    os.close(fd)


def writers(state: State) -> dict[str, Callable[[Path], object]]:
    def with_dcp(threads: int) -> Callable[[Path], object]:
        return lambda path: dcp.save(
            state, storage_writer=dcp.FileSystemWriter(path, thread_count=threads)
        )

    peers = {
        "suresave": lambda path: suresave.save(state, path),
        "torch.save": lambda path: torch.save(state, path),
        "safetensors": lambda path: safetensors.torch.save_file(state, path),
    }
    # With 100,000 items DCP takes minutes.
    if len(state) > 10_000:
        return peers
    return {**peers, "DCP": with_dcp(1), "DCP, 4 threads": with_dcp(4)}


def durable_saves(state: State, nbytes: int, folder: Path, rounds: int) -> None:
    peers = writers(state)
    if hasattr(os, "posix_fallocate"):
        noise = mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        noise.madvise(mmap.MADV_HUGEPAGE)
        noise.write(os.urandom(BLOCK))
        peers["raw disk"] = lambda path: raw_write(path, nbytes, noise)

    def run(write: Callable[[Path], object]) -> float:
        clear(folder)
        return timed(lambda: (write(folder / "file"), flush(folder / "file")))

    report("durable save", interleave({n: lambda w=w: run(w) for n, w in peers.items()}, rounds))


def blocking_times(state: State, folder: Path, rounds: int) -> None:
    def run(start: Callable[[], object]) -> float:
        clear(folder)
        pending = []
        seconds = timed(lambda: pending.append(start()))
        pending[0].result()
        return seconds

    copy = harness.plain_copier(list(state.values()))
    peers = {
        "suresave": lambda: run(lambda: suresave.save_async(state, folder / "file")),
        "plain copy": lambda: timed(copy),
    }
    if len(state) < 10_000:
        peers["DCP async_save"] = lambda: run(
            lambda: dcp.async_save(state, checkpoint_id=folder / "dcp")
        )
    print(f"\nthe first save_async blocks for {peers['suresave']():.3f} s")
    report("save_async blocks, from its second call", interleave(peers, rounds), base="plain copy")


def added_memory(state: State, folder: Path) -> None:
    def status(field: str) -> int:
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    peers = {
        "suresave": lambda: suresave.save(state, folder / "file"),
        "torch.save": lambda: torch.save(state, folder / "file"),
    }
    if sum(tensor.nbytes for tensor in state.values()) <= BASE_BYTES * 2:
        peers["torch.save to a BytesIO"] = lambda: torch.save(state, io.BytesIO())
    print("\nhost memory added by a blocking save")
    for name, save in peers.items():
        clear(folder)
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        save()
        print(f"  {name:<28}{status('VmHWM') - before:9} MiB")


def main() -> None:
    parser = harness.arguments(__doc__, rounds=7)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.describe_machine()
    folder = args.dir / "scratch"
    for shape in args.shapes:
        state = SHAPES[shape]()
        nbytes = suresave.plan(state).nbytes
        print(f"\n== {shape}: {nbytes / 1e9:.3f} GB in {len(state):,} tensors")
        if "memory" in args.parts and os.path.exists("/proc/self/clear_refs"):
            added_memory(state, folder)
        if "save" in args.parts:
            durable_saves(state, nbytes, folder, args.rounds)
        if "async" in args.parts and nbytes * 4 < psutil.virtual_memory().available:
            blocking_times(state, folder, args.rounds)
        del state  # before the next one is made
    clear(folder)


if __name__ == "__main__":
    main()
