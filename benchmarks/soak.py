"""Trains with a Checkpointer through random kills, signals and full disks, and checks the outcome.

In the first half, the trainer is ended again and again. In the second, one process lives through
as many saves and only the disk fails, so that a leak has time to show. It needs Linux and root,
to mount a small disk of its own. The exit code is 1 if a check fails.
"""

import argparse
import faulthandler
import hashlib
import logging
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import harness
import psutil
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import suresave
from suresave.checkpointer.directory import LOCK_NAME
from suresave.formats import checkpoint, labels

EVERY = 2
VALIDATE_EVERY = 10
KEEP_LAST = 2
DISK_MB = 400
HANG_SECONDS = 120
MOST_GROWTH_MB = 5
EXIT_DISK_FULL = 28
ENDINGS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

FORK = multiprocessing.get_context("fork")  # a new process would spend seconds importing torch


class Training:
    """A checkpoint takes 38 MB, which is enough for threads and direct I/O."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(64, 1700),
            nn.BatchNorm1d(1700),
            nn.Dropout(0.2),
            nn.Linear(1700, 1800),
            nn.Tanh(),
            nn.Linear(1800, 1),
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(self.optimizer, 70)
        data = torch.utils.data.TensorDataset(torch.randn(200, 64), torch.randn(200, 1))
        self.loader = StatefulDataLoader(data, 4, shuffle=True, num_workers=1)
        self.state = dict(vars(self))

    def losses(self) -> Iterator[torch.Tensor]:
        """Trains one step for each."""
        while True:
            for inputs, targets in self.loader:
                loss = (self.model(inputs) - targets).square().mean()
                self.optimizer.zero_grad(set_to_none=False)
                loss.backward()
                self.optimizer.step()
                self.scheduler.step()
                yield loss.detach()


def digest(weights: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in weights.values())).hexdigest()[:16]


class Trainer:
    """One life of the training process, and what it shows its supervisor."""

    def __init__(self, folder: Path, rescue: Path, log: Path, **options: object) -> None:
        self.resumed_at, self.step = FORK.RawValue("q", -1), FORK.RawValue("q", -1)
        self.is_to_finish = FORK.RawValue("b", False)
        self.process = FORK.Process(target=self._live, args=(folder, rescue, log, options))
        self.process.start()
        os.setpgid(self.process.pid, self.process.pid)

    def _live(self, folder: Path, rescue: Path, log: Path, options: dict) -> None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.stderr.fileno())
        faulthandler.register(signal.SIGUSR2)
        logging.basicConfig(level=logging.INFO)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        keep = [suresave.Last(KEEP_LAST), suresave.Best("validation")]
        try:
            training = Training()
            with suresave.Checkpointer(
                folder, training.state, every=EVERY, keep=keep, rescue_dir=rescue, **options
            ) as checkpoints:
                self.resumed_at.value = checkpoints.resume()
                for step, loss in enumerate(training.losses(), self.resumed_at.value + 1):
                    self.step.value = step
                    checkpoints.step(step, {"loss": loss})
                    if step % VALIDATE_EVERY == 0:
                        checkpoints.save(step, {"validation": loss})
                    if self.is_to_finish.value:
                        break
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except suresave.CheckpointError as error:
            if error.cause != "disk-full":
                raise
            sys.exit(EXIT_DISK_FULL)

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


class Failed(Exception):
    pass


def check(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        check(time.monotonic() < deadline, f"{what} took more than {HANG_SECONDS} s")
        time.sleep(0.01)


class Soak:
    def __init__(self, disk: Path, rescue: Path, log: Path, seed: int) -> None:
        self.folder, self.rescue, self.log = disk / "run", rescue, log
        self.filler = disk / "filler"
        self.random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.trainers: list[Trainer] = []
        self.folder.mkdir()
        self.rescue.mkdir()

    def checkpoints(self) -> list[checkpoint.Checkpoint]:
        return labels.oldest_first(
            labels.list_checkpoints(str(self.folder))
            + labels.list_checkpoints(str(self.rescue), rescued=True)
        )

    def save_count(self) -> int:
        return max((each.label.sequence for each in self.checkpoints() if each.label), default=0)

    def newest_step(self) -> int:
        return max((each.step for each in self.checkpoints() if not each.interrupted), default=0)

    def start(self, **options: object) -> Trainer:
        # The last one's loader may still be there, as it would be after a real kill.
        while len(self.trainers) > 1:
            self.trainers.pop(0).end()
        self.trainers.append(Trainer(self.folder, self.rescue, self.log, **options))
        return self.trainers[-1]

    def fill_disk(self) -> None:
        self.counts["full disks"] += 1
        with open(self.filler, "wb") as file, suppress(OSError):
            spare = self.random.choice([0, 0, 20_000_000])
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.filler).free - spare)

    def free_disk(self) -> None:
        self.filler.unlink(missing_ok=True)

    def let_run(self, trainer: Trainer, steps: int) -> None:
        """For so many steps and a part of the next, or until it waits for room."""
        goal = trainer.step.value + steps
        patience = time.monotonic() + self.random.uniform(0.5, 3)
        wait_until(
            lambda: (
                trainer.step.value >= goal
                or not trainer.process.is_alive()
                or (self.filler.exists() and time.monotonic() > patience)
            ),
            "training",
        )
        time.sleep(self.random.uniform(0, 0.1))

    def one_life(self) -> None:
        newest, was_full = self.newest_step(), self.filler.exists()
        trainer = self.start(
            background=self.random.random() < 0.75,
            on_failure=self.random.choice(["continue", "raise"]),
        )
        process = trainer.process
        if newest and self.random.random() < 0.1:  # at the start, or during the resume
            time.sleep(self.random.uniform(0.05, 0.5))
        else:
            # With nothing else there, a resume takes an interrupted file, which need not be exact.
            wait_until(
                lambda: (trainer.step.value > 0 and self.newest_step()) or not process.is_alive(),
                "the start",
            )
            self.let_run(trainer, self.random.randrange(20))
            if not was_full and self.random.random() < 0.3:
                was_full = True
                self.fill_disk()
                self.let_run(trainer, self.random.randrange(8))
                if self.random.random() < 0.5:
                    self.free_disk()
                    self.let_run(trainer, self.random.randrange(4))

        ending = self.random.choice(ENDINGS)
        send, said_before = self.random.choice([os.kill, os.killpg]), self.log.stat().st_size
        if process.is_alive():
            self.counts[ending.name] += 1
            send(process.pid, ending)
        if self.filler.exists() and (ending != signal.SIGKILL or self.random.random() < 0.5):
            time.sleep(self.random.uniform(0, 1))
            self.free_disk()
        if ending == signal.SIGINT:
            process.join(3)
            # Python drops a KeyboardInterrupt that comes in a `__del__` or a fork's hook.
            if process.is_alive() and b"Exception ignored" in self.log.read_bytes()[said_before:]:
                self.counts["SIGKILL after a SIGINT that Python dropped"] += 1
                os.killpg(process.pid, ending := signal.SIGKILL)
        wait_until(lambda: not process.is_alive(), f"the end after {ending.name}")
        self.judge(trainer, ending, newest, was_full)

    def judge(self, trainer: Trainer, ending: signal.Signals, newest: int, was_full: bool) -> None:
        code, resumed_at, step = (
            trainer.process.exitcode,
            trainer.resumed_at.value,
            trainer.step.value,
        )
        if code == EXIT_DISK_FULL and was_full:
            self.counts["starts refused for a full disk"] += 1
            self.free_disk()
        else:
            check(code in (-ending, 128 + ending), f"exit code {code} after {ending.name}")
        check(resumed_at in (-1, newest), f"it resumed at step {resumed_at}, not {newest}")
        check(self.newest_step() >= newest, f"step {newest} is lost")
        if ending in (signal.SIGTERM, signal.SIGUSR1) and step > 0 and code != EXIT_DISK_FULL:
            check(self.newest_step() == step, f"{ending.name} did not save step {step}")
        for each in self.checkpoints():
            check(each.label, f"{each.path} is damaged: {each.problem}")

    def long_life(self, until_saves: int) -> list[tuple[float, int, int]]:
        """Returns samples of the trainer's memory in MB, its descriptors and its threads."""
        self.free_disk()
        trainer, samples = self.start(), []
        process = psutil.Process(trainer.process.pid)
        wait_until(lambda: trainer.step.value > trainer.resumed_at.value + 2 * EVERY, "the start")
        while self.save_count() < until_saves:
            self.let_run(trainer, 1)
            check(trainer.process.is_alive(), f"exit code {trainer.process.exitcode}, unprovoked")
            samples.append(
                (process.memory_info().rss / 1e6, process.num_fds(), process.num_threads())
            )
            if self.filler.exists() and self.random.random() < 0.3:
                self.free_disk()
            elif not self.filler.exists() and self.random.random() < 0.03:
                self.fill_disk()
        self.free_disk()
        self.let_run(trainer, 2 * EVERY * KEEP_LAST)
        trainer.is_to_finish.value = True
        wait_until(lambda: not trainer.process.is_alive(), "the last save")
        check(trainer.process.exitcode == 0, f"exit code {trainer.process.exitcode} at the end")
        return samples

    def check_files(self) -> None:
        kept = self.checkpoints()
        for each in kept:
            suresave.load(each.path)  # which verifies it
        regular = [each for each in kept if not each.interrupted]
        wanted = regular[-KEEP_LAST:] + [each for each in kept if each.interrupted][-1:]
        # A rescue copy pushes out nothing in the run's own folder, which so has its own best.
        for place in (regular, [each for each in regular if Path(each.path).parent == self.folder]):
            scored = [each for each in place if "validation" in each.label.metrics]
            wanted += sorted(scored, key=lambda each: each.label.metrics["validation"])[:1]
        at_home = [each for each in kept if Path(each.path).parent == self.folder]
        wanted += [each for each in at_home if each.interrupted][-1:]
        found = {*self.folder.iterdir(), *self.rescue.iterdir()} - {self.folder / LOCK_NAME}
        print("files:", ", ".join(sorted(path.name for path in found)))
        leftovers = found - {Path(each.path) for each in wanted}
        check(not leftovers, f"leftover files: {sorted(map(str, leftovers))}")

    def check_weights(self) -> None:
        last = self.checkpoints()[-1]
        disturbed = digest(torch.load(last.path, weights_only=True)["model"])
        training = Training()
        losses = training.losses()
        for _ in range(last.step):
            loss = next(losses)
        check(loss.isfinite(), "the training diverged, so equal weights would prove nothing")
        undisturbed = digest(training.model.state_dict())
        print(f"weights at step {last.step:,}: {disturbed}, undisturbed: {undisturbed}")
        check(disturbed == undisturbed, "the weights differ")


def check_flat(samples: list[tuple[float, int, int]]) -> None:
    """Compares the second fifth with the last. In the first, buffers are still being made."""
    fifth = len(samples) // 5
    # A save in flight holds a descriptor and a few threads.
    for index, (name, slack) in enumerate(
        (("memory in MB", MOST_GROWTH_MB), ("descriptors", 1), ("threads", 4))
    ):
        early, late = (
            statistics.median(sample[index] for sample in part)
            for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        print(f"{name}: {early:.1f} early, {late:.1f} late")
        check(late <= early + slack, f"{name} grew")


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    image, point = folder / "ext4.img", folder / "disk"
    point.mkdir()
    with open(image, "wb") as file:
        file.truncate(DISK_MB * 1_000_000)
    subprocess.run(["mkfs.ext4", "-q", "-m0", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, point], check=True)
    try:
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/soak"), help="needs 1 GB")
    parser.add_argument("--saves", type=int, default=1000, help="in each half; 50 or more")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    args = parser.parse_args()
    if sys.platform != "linux" or os.geteuid():
        parser.error("it needs Linux and root")
    if args.saves < 50:
        parser.error("--saves must be 50 or more")
    harness.describe_machine()
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's
    torch.set_num_threads(1)  # a forked child cannot use its parent's threads
    Training()  # so that no child has to import what an optimizer does
    args.dir.mkdir(parents=True, exist_ok=True)
    log = args.dir / f"seed-{args.seed}.log"
    log.write_bytes(b"")
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch, small_disk(Path(scratch)) as disk:
        soak = Soak(disk.resolve(), Path(scratch, "rescue").resolve(), log, args.seed)
        try:
            while soak.save_count() < args.saves:
                soak.one_life()
            first_half = soak.save_count()
            print(f"{first_half:,} saves through {dict(soak.counts.most_common())}", flush=True)
            soak.counts.clear()
            samples = soak.long_life(first_half + args.saves)
            print(f"{soak.save_count() - first_half:,} in one process through {dict(soak.counts)}")
            check("Passing over" not in log.read_text(), "a resume met a damaged checkpoint")
            soak.check_files()
            soak.check_weights()
            check_flat(samples)
        except Failed as failure:
            if (process := soak.trainers[-1].process).is_alive():
                os.kill(process.pid, signal.SIGUSR2)  # its threads' stacks go to the log
                process.join(1)
            sys.exit(f"FAILED after {soak.save_count():,} saves: {failure}. See {log}.")
        finally:
            for trainer in soak.trainers:
                trainer.end()
    print("passed")


if __name__ == "__main__":
    main()
