"""Times `suresave.load` beside `torch.load` and safetensors, each load in a new process.

The clock starts once torch is imported, so it counts whatever else a peer has to import. It stops
when each page of each tensor has been read, as safetensors only maps its file.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import safetensors.torch
import torch
from harness import DEVICE

import suresave

State = dict[str, torch.Tensor]
NBYTES = 1_000_000_000
PROGRAM = """
import ctypes, sys, time, torch
path, device, pause = sys.argv[1:]
synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
torch.ones(1, device=device)
synchronize()
time.sleep(float(pause))
began = time.perf_counter()
{load}
synchronize()
memory = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
for tensor in state.values():
    if tensor.is_cpu:
        start = tensor.data_ptr()
        bytes(memory[start : start + tensor.nbytes : 4096])
print(time.perf_counter() - began, sum(tensor.nbytes for tensor in state.values()), flush=True)
import os; os._exit(0)
"""
# Each peer's load, and whose file it reads.
PEERS = {
    "suresave": ("import suresave; state = suresave.load(path)", "suresave"),
    "suresave, of torch's file": ("import suresave; state = suresave.load(path)", "torch"),
    "torch.load": ("state = torch.load(path, weights_only=True)", "torch"),
    "safetensors": (
        "import safetensors.torch; state = safetensors.torch.load_file(path, device)",
        "safetensors",
    ),
}
WRITERS = {
    "suresave": suresave.save,
    "torch": torch.save,
    "safetensors": safetensors.torch.save_file,
}


def trained(nbytes: int) -> State:
    model, optimizer = harness.transformer(nbytes)
    harness.fill_adam_state(optimizer)
    return harness.flat_state(model, optimizer)


# Each state, and its rounds unless --rounds is given.
SHAPES: dict[str, tuple[Callable[[], State], int]] = {
    "base": (lambda: trained(NBYTES), 5),
    "small": (lambda: trained(150_000_000), 5),
    "huge-tensor": (lambda: {"one": torch.rand(NBYTES // 4, device=DEVICE)}, 3),
    "tiny-tensors": (lambda: {f"t{n}": torch.rand(16, device=DEVICE) for n in range(100_000)}, 1),
}


def cache(path: Path) -> None:
    buffer = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def load_once(peer: str, folder: Path, prepare: Callable, pause: float, nbytes: int) -> float:
    load, writer = PEERS[peer]
    prepare(path := folder / writer)
    command = [sys.executable, "-c", PROGRAM.format(load=load), path, DEVICE, str(pause)]
    seconds, loaded_bytes = subprocess.check_output(command).split()
    assert int(loaded_bytes) == nbytes
    return float(seconds)


def main() -> None:
    caches = {"cached": cache} | ({"cold": harness.evict} if hasattr(os, "posix_fadvise") else {})
    parser = harness.arguments(__doc__, rounds=0)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--caches", nargs="+", choices=caches, default=list(caches))
    parser.add_argument("--torch-file", action="store_true", help="also load what torch.save wrote")
    parser.add_argument(
        "--pause",
        type=float,
        default=0,
        help="seconds before each load, in which a virtual machine's host takes free memory back",
    )
    args = parser.parse_args()
    harness.describe_machine()
    folder = args.dir / "scratch"
    names = [name for name in PEERS if args.torch_file or "torch's" not in name]
    for shape in args.shapes:
        make, rounds = SHAPES[shape]
        state = make()
        nbytes = sum(tensor.nbytes for tensor in state.values())
        print(f"\n== {shape}: {nbytes / 1e9:.3f} GB in {len(state):,} tensors")
        harness.clear(folder)
        for writer, write in WRITERS.items():
            write(state, folder / writer)
            harness.flush(folder / writer)
        del state
        for title in args.caches:
            options = folder, caches[title], args.pause, nbytes
            peers = {name: partial(load_once, name, *options) for name in names}
            times = harness.interleave(peers, args.rounds or rounds)
            harness.report(f"{title} (only suresave verifies)", times)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
