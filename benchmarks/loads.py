"""`torch.load` under `suresave run`, against stock in the same process.

python benchmarks/loads.py [--rounds N] [--only WORD]
"""

import io
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import harness
import torch
import torch.distributed.checkpoint as dcp

import suresave

# Its name, the load or the file for a new process to load, and what comes before each round.
Case = tuple[str, Callable[[], object] | Path, Callable[[], None] | None]
FIRST_LOAD = """
import sys, time, torch
if sys.argv[2] == "run":
    import suresave
    suresave.install()
began = time.perf_counter()
state = torch.load(sys.argv[1])
print(time.perf_counter() - began)
"""


def tensors(count: int, nbytes: int) -> dict[str, torch.Tensor]:
    return {f"layer{n}.weight": torch.rand(nbytes // 4) for n in range(count)}


def from_open_file(path: Path) -> object:
    with open(path, "rb") as file:
        return torch.load(file)


def checkpoints(folder: Path) -> Iterator[Case]:
    for name, count, nbytes in [
        ("1 GB in 50 tensors", 50, 20_000_000),
        ("200 MB in 2,000 tensors", 2000, 100_000),
        ("80 MB in 20,000 tensors", 20_000, 4000),
        ("100 MB in 40 tensors", 40, 2_500_000),
        ("10 MB in 100 tensors", 100, 100_000),
    ]:
        torch.save(tensors(count, nbytes), path := folder / "checkpoint.pt")
        harness.flush(path)
        yield f"{name}, warm", partial(torch.load, path), None
        if hasattr(os, "posix_fadvise"):
            yield f"{name}, cold", partial(torch.load, path), partial(harness.evict, path)
        if count in (50, 40):
            yield f"{name}, warm, in a new process", path, None
        if count == 50:
            yield f"{name}, an open file", partial(from_open_file, path), None
            data = path.read_bytes()
            yield f"{name}, a BytesIO", lambda data=data: torch.load(io.BytesIO(data)), None
            del data
        if count == 2000:
            yield f"{name}, mmap", partial(torch.load, path, mmap=True), None


class Samples(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> int:
        return torch.load(self.paths[index])["label"]


def epoch(samples: Samples, workers: int) -> int:
    loader = torch.utils.data.DataLoader(samples, batch_size=50, num_workers=workers)
    return sum(map(len, loader))


def data_sets(folder: Path) -> Iterator[Case]:
    for count, nbytes in [(3000, 4000), (300, 2_000_000)]:
        samples = Samples([folder / f"sample{n}.pt" for n in range(count)])
        for label, path in enumerate(samples.paths):
            torch.save({"image": torch.rand(nbytes // 4), "label": label}, path)
        name = f"a data set of {count:,} files of {nbytes // 1000:,} kB"
        yield name, partial(epoch, samples, 0), None
        yield f"{name}, 2 workers", partial(epoch, samples, 2), None


def inside_torch(folder: Path) -> Iterator[Case]:
    pickled = pickle.dumps(tensors(3000, 400))
    yield "unpickling 3,000 tensors", partial(pickle.loads, pickled), None
    for count, nbytes in [(1000, 4000), (20, 20_000_000)]:
        state = tensors(count, nbytes)
        dcp.save(state, checkpoint_id=(shards := folder / f"shards{count}"))
        name = f"dcp.load of {count:,} tensors of {nbytes // 1000:,} kB"
        yield name, partial(dcp.load, state, checkpoint_id=shards), None


def main() -> None:
    parser = harness.arguments(__doc__, rounds=9)
    parser.add_argument("--only", default="", help="the cases with this word in their name")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # DCP's, that there is only one process
    harness.describe_machine()
    stock = dict(vars(torch.serialization))
    environment = dict(os.environ)
    suresave.install()
    hooks = {
        name: new for name, new in vars(torch.serialization).items() if new is not stock.get(name)
    }
    hooks.pop("save", None)
    assert hooks

    def timed(peer: str, load: Callable | Path, before: Callable | None) -> float:
        if isinstance(load, Path):
            command = [sys.executable, "-c", FIRST_LOAD, load, peer]
            return float(subprocess.check_output(command, env=environment, stderr=subprocess.PIPE))
        table = hooks if peer == "run" else stock
        vars(torch.serialization).update({name: table[name] for name in hooks})
        if before is not None:
            before()
        return harness.timed(load)

    print(f"{'':<54}{'stock':>9}{'under run':>11}{'ratio':>7}")
    for cases in (checkpoints, data_sets, inside_torch):
        harness.clear(options.dir)
        for name, load, before in cases(options.dir):
            if options.only in name:
                peers = ("stock", "run")
                times = harness.interleave(
                    {peer: partial(timed, peer, load, before) for peer in peers},
                    options.rounds,
                )
                theirs, ours = (statistics.median(times[peer]) for peer in peers)
                print(f"{name:<54}{theirs:9.4f}{ours:11.4f}{ours / theirs:7.2f}", flush=True)
    shutil.rmtree(options.dir)


if __name__ == "__main__":
    main()
