"""Takes the machine away from a mirrored run again and again, and checks the outcome.

At each loss all processes are killed, and all that they had on the disk is deleted. The mirror is
on MinIO, behind a proxy that answers 503, cuts connections, flips bits and loses replies. After
each loss a stock client must find a whole checkpoint there, no older than the last that was
reported as mirrored, and the next start must go on from it. At the end the weights must be those of
an undisturbed run, and the mirror must hold nothing but what retention keeps.

Start it through `.ci/stages/stores run DIR`. The exit code is 1 if a check fails.
"""

import argparse
import hashlib
import io
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import harness
import safetensors.torch
import torch
from hf_job import Job
from soak import Failed, check, wait_until

sys.path.append(str(Path(__file__).parent.parent))
from tests import servers
from tests.proxy import Proxy, Request

SCRIPT = Path(__file__).with_name("mirror_trainer.py")
PREFIX = "run/"
SAVE_STEPS = 4
STEP_SECONDS = 0.15
ENDLESS = 10**6  # the learning rate does not depend on it, so the last start can set the end
KEPT = {"hf": 2, "plain": 1, "checkpointer": 2}
FAULTS = "503", "cut", "flip", "lose-reply"
LATENCY_SECONDS, BYTES_PER_SECOND = 0.02, 50e6
# A moment that is only random would seldom fall into the short ones. So most losses wait for one
# of the next few requests of a kind, at most this many.
AIMS = {"restore": 2, "takeover": 1, "upload": 12, "commit": 5, "move": 2, "deletion": 4}


class Network:
    """Between one machine and the store."""

    def __init__(self, chance: random.Random, fault_rate: float, aim: str | None) -> None:
        self.chance, self.fault_rate, self.aim = chance, fault_rate, aim
        self.to_go = chance.randint(1, AIMS.get(aim, 1))
        self.is_reached, self.is_lost = threading.Event(), False
        self.kinds: dict[Request, str] = {}
        self.takeover: str | None = None  # the path of this machine's first record

    def __call__(self, request: Request) -> str | None:
        if self.is_lost:
            return "refuse"
        self.kinds[request] = kind = self.kind_of(request)
        self.to_go -= kind == self.aim
        if self.to_go <= 0:
            self.is_reached.set()
        time.sleep(LATENCY_SECONDS)
        if self.is_lost:  # what was on its way may still arrive
            return self.chance.choice([None, "refuse"])
        return self.chance.choice(FAULTS) if self.chance.random() < self.fault_rate else None

    def kind_of(self, request: Request) -> str:
        is_record = "/.suresave/record-" in request.path
        if request.method == "PUT" and is_record:
            self.takeover = self.takeover or request.path
            return "takeover" if request.path == self.takeover else "commit"
        if "x-amz-copy-source" in request.headers:
            return "move"
        if request.method in ("PUT", "POST"):
            return "upload"
        if request.method == "DELETE" and "/.suresave/" not in request.path:
            # Before its first upload, a writer only clears up after the last one.
            return "deletion" if "upload" in list(self.kinds.values()) else "takeover"
        if request.method == "GET" and not (request.query or is_record):
            return "restore"
        return "other request"

    def lose(self) -> list[str]:
        """Returns what was under way."""
        self.is_lost = True
        return sorted({kind for request, kind in list(self.kinds.items()) if not request.done})


class Soak:
    def __init__(
        self, args: argparse.Namespace, home: Path, bucket: servers.S3Bucket, proxy: Proxy
    ) -> None:
        self.kind, self.fault_rate = args.trainer, args.fault_rate
        self.home, self.machine = home, home / "machine"
        self.bucket, self.proxy = bucket, proxy
        self.random = random.Random(args.seed)
        self.moments: Counter[str] = Counter()
        self.newest = 0  # the step of the mirror's newest checkpoint, after the latest loss
        self.start_seconds = 1.0
        self.only_by_record = 0
        self.job: Job | None = None

    def start(self, steps: int, aim: str | None) -> None:
        shutil.rmtree(self.machine, ignore_errors=True)
        self.machine.mkdir()
        out, url = self.machine / "out", f"{self.bucket.url}/{PREFIX.rstrip('/')}"
        arguments = [self.kind, out, "--steps", steps, "--save-steps", SAVE_STEPS]
        arguments += ["--step-seconds", STEP_SECONDS]
        flags = ["--resume", "--mirror", f"{out}={url}"]
        if self.kind == "checkpointer":  # the launcher only keeps the journal
            arguments, flags = [*arguments, "--mirror", url], []
        chance = random.Random(self.random.random())
        self.proxy.fault = self.network = Network(chance, self.fault_rate, aim)
        self.job = Job(self.machine, arguments, flags, SCRIPT, self.home / "output.log")

    def wait_while_running(self, condition, what: str) -> None:
        wait_until(lambda: condition() or not self.job.is_running, what)
        check(self.job.is_running, f"exit code {self.job.process.returncode} during {what}")

    def one_loss(self) -> str:
        # Files under fixed names are replaced by a move, and the others are deleted.
        old = "move" if self.kind == "plain" else "deletion"
        aims = ["restore", "takeover", *["upload", "commit", old, "any"] * 2]
        aim = self.random.choice(aims) if self.newest else None
        self.start(ENDLESS, aim)
        job = self.job
        if aim is None:
            self.wait_while_running(lambda: job.events("mirrored"), "the first upload")
        elif aim == "any":
            moment = job.began + self.random.uniform(0, self.start_seconds + 5)
            self.wait_while_running(lambda: time.time() > moment, "a random time")
        else:
            reached = self.network.is_reached
            self.wait_while_running(lambda: reached.wait(0.2), f"the wait for the next {aim}")
            time.sleep(self.random.uniform(0, LATENCY_SECONDS * 1.5))
        moments = self.network.lose() or ["training" if job.steps else "start"]
        job.kill()
        if job.steps:
            self.start_seconds = job.steps[0].time - job.began
        self.moments.update(moments)
        self.judge()
        return ", ".join(moments)

    def judge(self) -> None:
        wait_until(lambda: all(each.done for each in self.network.kinds), "the last requests")
        before, self.newest = self.newest, self.whole_step()
        numbers = [step.number for step in self.job.steps]
        expected = list(range(before + 1, before + 1 + len(numbers)))
        check(numbers == expected, f"it trained {numbers}, and the mirror had step {before}")
        # Files under fixed names have no step, but each upload is of a later save.
        reported = before
        for event in self.job.events("mirrored"):
            reported = max(reported, event.get("step", reported + SAVE_STEPS))
        check(self.newest >= reported, f"step {reported} was mirrored, and {self.newest} is left")
        for kind in ("mirror-taken", "not-mirrored", "internal-error"):
            check(not self.job.events(kind), f"it reported {kind}")

    def keys(self) -> set[str]:
        return {key.removeprefix(PREFIX) for key in self.bucket.keys()}  # noqa: SIM118

    def record(self) -> dict:
        records = [key for key in self.keys() if key.startswith(".suresave/record-")]
        check(records, "the mirror has no record")
        return json.loads(self.bucket.read(PREFIX + max(records)))["record"]

    def whole_step(self) -> int:
        """Of the newest checkpoint. All that the record names must be whole."""
        keys, steps, is_in_place = self.keys(), [], False
        for entry in self.record().get("checkpoints", ()):
            files, has_own_names = {}, True
            for file in entry["files"]:
                key = file["aside"] if file.get("aside") in keys else file["name"]
                check(key in keys, f"{key} is missing")
                files[file["name"].rpartition("/")[2]] = data = self.bucket.read(PREFIX + key)
                check(hashlib.sha256(data).hexdigest() == file["sha256"], f"{key} is damaged")
                has_own_names &= key == file["name"]
            try:
                steps.append(step_of(self.kind, files))
            except Exception as error:
                raise Failed(f"{entry['name']} is not whole: {error!r}") from error
            is_in_place |= has_own_names
        check(steps, "the mirror holds no checkpoint")
        # Two fixed names cannot be replaced at once.
        check(is_in_place or self.kind == "plain", "no checkpoint is under its own names")
        self.only_by_record += not is_in_place
        return max(steps)

    def finish(self) -> None:
        steps = self.newest + 3 * SAVE_STEPS
        self.start(steps, None)
        wait_until(lambda: not self.job.is_running, "the last start")
        check(self.job.wait() == 0, f"exit code {self.job.process.returncode} at the end")
        self.judge()
        check(self.newest == steps, f"it trained to {steps}, and the mirror has {self.newest}")
        self.check_what_is_left()
        ours, stock = self.job.digest, self.home / "stock"
        arguments = [self.kind, stock, "--steps", steps, "--save-steps", steps]
        self.job = Job(self.home, arguments, None, SCRIPT)
        check(self.job.wait() == 0, "the undisturbed run failed")
        print(f"weights at step {steps:,}: {ours}, undisturbed: {self.job.digest}")
        check(ours and ours == self.job.digest, "the weights differ")

    def check_what_is_left(self) -> None:
        record, bucket = self.record(), self.bucket
        entries = record["checkpoints"]
        print("in the mirror:", ", ".join(entry["name"] for entry in entries))
        check(len(entries) <= KEPT[self.kind], "it holds more than retention keeps")
        files = [*record.get("small_files", ()), *(f for each in entries for f in each["files"])]
        others = sorted(self.keys() - {file["name"] for file in files})
        is_tidy = len(others) <= 2 and all(key.startswith(".suresave/record-") for key in others)
        check(is_tidy, f"it also holds {others}")
        # MinIO lists unfinished uploads only by their exact key.
        begun = {r.path for r in self.proxy.requests if r.method == "POST" and "uploads" in r.query}
        check(begun, "no upload had parts, so none could be left unfinished")
        for key in sorted(path.removeprefix(f"/{bucket.name}/") for path in begun):
            left = bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix=key)
            check(not left.get("Uploads"), f"an unfinished upload of {key} is left")
        print(f"no unfinished upload is left, of {len(begun):,} keys that had parts")

    def report(self) -> None:
        with open(self.home / "requests.log", "w") as log:
            for each in self.proxy.requests:
                print(each.method, each.path, each.query, each.status, each.fault or "", file=log)
        faults = Counter(each.fault for each in self.proxy.requests if each.fault in FAULTS)
        print("under way at the losses:", dict(self.moments.most_common()))
        print(f"faults in {len(self.proxy.requests):,} requests:", dict(faults.most_common()))
        print("losses that left a checkpoint whole only through its record:", self.only_by_record)


def step_of(kind: str, files: dict[str, bytes]) -> int:
    """By stock readers. All of its files must be of one save."""

    def load(name: str) -> dict:
        return torch.load(io.BytesIO(files[name]), weights_only=False)

    if kind == "hf":
        safetensors.torch.load(files["model.safetensors"])
        load("rng_state.pth")
        optimizer, step = load("optimizer.pt"), load("scheduler.pt")["last_epoch"]
        assert json.loads(files["trainer_state.json"])["global_step"] == step
    elif kind == "plain":
        optimizer, step = load("optimizer.pt"), load("model.pt")["step"]
    else:
        [name] = files
        optimizer, step = load(name)["optimizer"], int(name.removesuffix(".pt").split("-")[1])
    assert {int(each["step"]) for each in optimizer["state"].values()} == {step}, "a mix of saves"
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/soak"), help="needs 2 GB")
    parser.add_argument("--trainer", choices=list(KEPT), default="hf")
    parser.add_argument("--losses", type=int, default=100)
    parser.add_argument("--fault-rate", type=float, default=0.05, help="a share of the requests")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not servers.is_isolated():
        parser.error("start it through .ci/stages/stores run DIR")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # else its trainer would live on
    harness.describe_machine()
    home = (args.dir / f"mirror-{args.trainer}-seed-{args.seed}").resolve()
    harness.clear(home)
    began = time.monotonic()
    with servers.minio(home / "minio") as endpoint, Proxy(endpoint) as proxy:
        bucket, proxy.bytes_per_second = servers.S3Bucket(endpoint), BYTES_PER_SECOND
        os.environ.update(bucket.variables, AWS_ENDPOINT_URL=proxy.endpoint)
        soak = Soak(args, home, bucket, proxy)
        try:
            for count in range(1, args.losses + 1):
                moment, seconds = soak.one_loss(), time.monotonic() - began
                print(f"{count:4} {seconds:5.0f} s  step {soak.newest:<6}{moment}", flush=True)
            soak.finish()
        except Failed as failure:
            sys.exit(f"FAILED: {failure}. See output.log and requests.log in {home}.")
        finally:
            if soak.job is not None:
                soak.job.kill()
            soak.report()
    shutil.rmtree(home / "minio")
    print("passed")


if __name__ == "__main__":
    main()
