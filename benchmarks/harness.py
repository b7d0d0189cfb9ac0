"""What the benchmarks share: the states, and a way to time peers fairly on a noisy disk."""

import argparse
import gc
import os
import platform
import random
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BASE_BYTES = 4_000_000_000 if DEVICE == "cuda" else 1_500_000_000


def arguments(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--dir", type=Path, default=Path("runs/benchmark"), help="on the disk to test"
    )
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def describe_machine() -> None:
    gpu = f", {torch.cuda.get_device_name()}" if DEVICE == "cuda" else ""
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{platform.system()}, {os.cpu_count()} cores, {memory:.0f} GiB{gpu}"
    print(f"{machine}, torch {torch.__version__}")


def transformer(nbytes: int, device: str = DEVICE) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """A GPT-shaped model whose weights and Adam state take about `nbytes`."""
    width = 64 * max(1, round((nbytes / 1.5e9) ** (1 / 3) * 12))
    layer_count = max(1, round(nbytes / 12 * 0.7 / (12 * width**2)))
    words = max(1, (nbytes // 12 - layer_count * 12 * width**2) // width)
    with torch.device(device):
        layers = [torch.nn.TransformerEncoderLayer(width, 1, 4 * width) for _ in range(layer_count)]
        model = torch.nn.Sequential(torch.nn.Embedding(words, width), *layers)
    return model, torch.optim.Adam(model.parameters())


def fill_adam_state(optimizer: torch.optim.Optimizer) -> None:
    for parameter in optimizer.param_groups[0]["params"]:
        values = parameter.detach()
        optimizer.state[parameter].update(
            step=torch.tensor(1.0), exp_avg=values * 0.1, exp_avg_sq=values * values
        )


def flat_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """One level of names, which is all that safetensors takes."""
    state = dict(model.state_dict())
    for index, parts in optimizer.state_dict()["state"].items():
        state.update({f"adam.{index}.{name}": tensor for name, tensor in parts.items()})
    return state


def plain_copier(tensors: list[torch.Tensor]) -> Callable[[], None]:
    """Copies the tensors into host memory that is warm, and pinned if they are on a GPU."""
    copies = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in tensors]

    def copy() -> None:
        for target, tensor in zip(copies, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        synchronize()

    copy()
    return copy


def caching_stager(device: str = DEVICE) -> DefaultStager:
    """DCP's async_save at its best: staging memory that is reused, and pinned for a GPU."""
    on_gpu = device == "cuda"
    options = StagingOptions(
        use_pinned_memory=on_gpu,
        use_shared_memory=on_gpu,
        use_async_staging=False,
        use_non_blocking_copy=on_gpu,
    )
    return DefaultStager(options)


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def timed(action: Callable[[], object]) -> float:
    synchronize()
    began = time.perf_counter()
    result = action()
    synchronize()
    seconds = time.perf_counter() - began
    del result  # freeing it is no part of the time
    return seconds


def clear(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    if hasattr(os, "sync"):
        os.sync()  # so that no peer pays for another's deletions


def flush(path: Path) -> None:
    """The file and its folder: what makes a peer's save as durable as suresave's."""
    for each in (path, path.parent) if os.name == "posix" else (path,):
        fd = os.open(each, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        os.fsync(fd)
        os.close(fd)


def evict(path: Path) -> None:
    """Drop the file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def interleave(peers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round runs every peer once, in a new order. A peer returns its own time."""
    rng, times = random.Random(0), {name: [] for name in peers}
    for _ in range(rounds):
        for name in rng.sample(list(peers), len(peers)):
            gc.collect()
            times[name].append(peers[name]())
    return times


def report(
    title: str, times: dict[str, list[float]], unit: str = "s", base: str = "suresave"
) -> None:
    print(f"\n{title}")
    reference = statistics.median(times[base])
    for name, values in times.items():
        middle = statistics.median(values)
        print(
            f"  {name:<28}{middle:9.3f} {unit}  ({min(values):.3f} to {max(values):.3f})"
            f"  {middle / reference:6.2f}x {base}",
            flush=True,
        )
