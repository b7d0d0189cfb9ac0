"""Times save and load with a URL on MinIO, beside s3torchconnector, s3fs and raw requests.

The peers pin botocore, so they go into an environment of their own, over the active one:

    python -m venv --without-pip PEERS
    where='import sysconfig; print(sysconfig.get_path("purelib"))'
    below=$(python -c "$where")
    echo "import site; site.addsitedir('$below')" > "$(PEERS/bin/python -c "$where")/below.pth"
    PEERS/bin/python -m pip install s3fs s3torchconnector
    .ci/stages/stores build STORES
    .ci/stages/stores run STORES PEERS/bin/python benchmarks/urls.py

Each measurement is a new process, forked from one that has torch and the state but no client. A
tiny object goes first, so a client's start counts in its memory and not in its time. s3fs is
measured only once, as it takes about as long as all the others. Linux only.
"""

import io
import mmap
import multiprocessing
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import harness
import torch

sys.path.append(str(Path(__file__).parent.parent))
from tests import rigs, servers
from tests.proxy import Proxy

State = dict[str, torch.Tensor]
Calls = tuple[Callable[[State, str], object], Callable[[str], object]]  # save and load, by key
BUCKET = "benchmark"
RAW_CONNECTIONS, RAW_PART_BYTES = 32, 16 << 20


def with_suresave() -> Calls:
    import suresave

    url = f"s3://{BUCKET}/"
    return lambda state, key: suresave.save(state, url + key), lambda key: suresave.load(url + key)


def through(writer: Callable, reader: Callable) -> Calls:
    def save(state: State, key: str) -> None:
        with writer(f"s3://{BUCKET}/{key}") as file:
            torch.save(state, file)

    def load(key: str) -> State:
        with reader(f"s3://{BUCKET}/{key}") as file:
            return torch.load(file, weights_only=True)

    return save, load


def with_s3torchconnector() -> Calls:
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    config = S3ClientConfig(force_path_style=True)
    checkpoint = S3Checkpoint("us-east-1", os.environ["AWS_ENDPOINT_URL"], config)
    return through(checkpoint.writer, checkpoint.reader)


def with_s3fs() -> Calls:
    import s3fs

    files = s3fs.S3FileSystem()
    return through(partial(files.open, mode="wb"), files.open)


class Part(io.RawIOBase):
    """A request's body that is never copied."""

    def __init__(self, view: memoryview) -> None:
        self.view = view

    def read(self, nbytes: int = -1) -> memoryview:
        piece, self.view = self.view[: 1 << 20], self.view[1 << 20 :]
        return piece


def raw_client():
    import botocore.config
    import botocore.session

    config = botocore.config.Config(
        max_pool_connections=RAW_CONNECTIONS,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"total_max_attempts": 1},
        s3={"payload_signing_enabled": False},
    )
    client = botocore.session.Session().create_client("s3", config=config)
    client.meta.events.register(
        "before-sign.s3.UploadPart", lambda request, **_: request.headers.__delitem__("Expect")
    )
    return client


def with_raw_requests() -> Calls:
    """The most that botocore does: as many bytes, with no format, no checksum and no copy."""
    client, pool = raw_client(), ThreadPoolExecutor(RAW_CONNECTIONS)
    noise = memoryview(os.urandom(RAW_PART_BYTES))

    def save(state: State, key: str) -> None:
        nbytes, upload = size_of(state), {"Bucket": BUCKET, "Key": key}
        upload["UploadId"] = client.create_multipart_upload(**upload)["UploadId"]

        def send(start: int) -> dict[str, object]:
            view, number = noise[: nbytes - start], start // RAW_PART_BYTES + 1
            body = {"Body": Part(view), "ContentLength": len(view)}
            reply = client.upload_part(**upload, **body, PartNumber=number)
            return {"ETag": reply["ETag"], "PartNumber": number}

        parts = list(pool.map(send, range(0, nbytes, RAW_PART_BYTES)))
        client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})

    def load(key: str) -> mmap.mmap:
        nbytes = client.head_object(Bucket=BUCKET, Key=key)["ContentLength"]
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)

        def fetch(start: int) -> None:
            view = memoryview(memory)[start : start + RAW_PART_BYTES]
            wanted = f"bytes={start}-{start + len(view) - 1}"
            reply = client.get_object(Bucket=BUCKET, Key=key, Range=wanted)["Body"]._raw_stream
            assert reply._fp.readinto(view) == len(view)  # urllib3's own readinto copies
            reply.release_conn()

        list(pool.map(fetch, range(0, nbytes, RAW_PART_BYTES)))
        return memory

    return save, load


CONTENDERS = {
    "suresave": with_suresave,
    "s3torchconnector": with_s3torchconnector,
    "s3fs": with_s3fs,
    "raw": with_raw_requests,
}


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def mebibytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name: str, state: State, verb: str) -> tuple[float, float, float]:
    """The seconds, the client's CPU seconds, and the MiB at the peak beyond the state's own."""
    tiny = {"tiny": torch.ones(1)}
    torch.save(tiny, buffer := io.BytesIO())  # a fork has to map torch's code again
    torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    save, load = CONTENDERS[name]()
    save(tiny, "tiny")
    load("tiny")
    began, cpu_began = time.perf_counter(), time.process_time()
    result = save(state, name) if verb == "save" else load(name)
    seconds, added = time.perf_counter() - began, mebibytes("VmHWM") - before
    cpu = time.process_time() - cpu_began
    if verb == "load" and name != "raw":
        assert all(torch.equal(result[key], tensor) for key, tensor in state.items())
    return seconds, cpu, added - (size_of(state) / 2**20 if verb == "load" else 0)


def in_child(name: str, state: State, verb: str) -> tuple[float, float, float]:
    os.sync()  # so that none pays for another's writes
    return rigs.in_child(partial(measure, name, state, verb))


def compare(title: str, state: State, names: list[str], rounds: int) -> None:
    for verb in ("save", "load"):
        runs = {name: partial(in_child, name, state, verb) for name in names}
        found = {"s3fs": [runs.pop("s3fs")()]} if "s3fs" in runs else {}
        found |= harness.interleave(runs, rounds)
        times, cpu, added = ({n: [row[i] for row in found[n]] for n in names} for i in range(3))
        harness.report(f"{verb} of {size_of(state) / 1e9:.2g} GB, {title}", times, base=names[0])
        print("  client's CPU s: " + ", ".join(f"{n} {median(cpu[n]):.2f}" for n in names))
        print("  most added MiB: " + ", ".join(f"{n} {max(added[n]):.0f}" for n in names))


@contextmanager
def far_away(endpoint: str, latency_seconds: float, bytes_per_second: float) -> Iterator[str]:
    """A proxy, in a process of its own."""
    proxy = Proxy(endpoint)
    proxy.latency_seconds, proxy.bytes_per_second = latency_seconds, bytes_per_second
    process = multiprocessing.get_context("fork").Process(target=proxy.serve_forever)
    process.start()
    try:
        yield proxy.endpoint
    finally:
        process.kill()
        proxy.server_close()


def trained(nbytes: float) -> State:
    model, optimizer = harness.transformer(int(nbytes), "cpu")
    harness.fill_adam_state(optimizer)
    return harness.flat_state(model, optimizer)


def main() -> None:
    parser = harness.arguments(__doc__.partition("\n")[0], rounds=3)
    parser.add_argument("--gigabytes", type=float, default=1.5)
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--connection-mb-per-second", type=float, default=85)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    torch.set_num_threads(1)  # its thread pool does not outlast a fork
    harness.describe_machine()
    harness.clear(folder := options.dir.absolute() / "minio")
    os.environ |= {"AWS_ACCESS_KEY_ID": servers.KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET}
    os.environ["AWS_DEFAULT_REGION"] = "us-east-1"
    latency, rate = options.latency_ms, options.connection_mb_per_second
    try:
        with servers.minio(folder) as near, far_away(near, latency / 1e3, rate * 1e6) as far:
            os.environ["AWS_ENDPOINT_URL"] = near
            rigs.in_child(lambda: raw_client().create_bucket(Bucket=BUCKET))
            compare("directly", trained(options.gigabytes * 1e9 / 4), options.only, 1)
            state = trained(options.gigabytes * 1e9)
            compare("directly", state, options.only, options.rounds)
            os.environ["AWS_ENDPOINT_URL"] = far
            title = f"with {latency:g} ms and {rate:g} MB/s a connection"
            compare(title, state, options.only, options.rounds)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
