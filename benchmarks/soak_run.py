"""Takes an unedited Hugging Face script under `suresave run --resume --restarts` through random
kills, signals and full disks, and checks the outcome.

After each fault the newest checkpoint must be whole, and training must go on from it. A request to
stop must lose no step. The weights at the end must be those of a stock run that nothing disturbed.
It needs Linux and root, to mount a small disk of its own. The exit code is 1 if a check fails.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import harness
import psutil
import safetensors.torch
import torch
from hf_job import Job
from soak import Failed, check, small_disk, wait_until

SAVE_STEPS = 3
ENDLESS = 10**6  # the learning rate does not depend on it, so the last start can set the end
FLAGS = ["--resume", "--restarts", "1000"]


class Soak:
    def __init__(self, disk: Path, home: Path, seed: int, *, in_background: bool) -> None:
        self.flags = FLAGS + ["--background"] * in_background
        self.lost_to_a_kill = SAVE_STEPS * (1 + in_background)  # one save may still be in flight
        self.out, self.filler, self.home = disk / "out", disk / "filler", home
        self.random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.newest = 0  # the step of the newest checkpoint, after the latest fault
        self.start()

    def start(self, steps: int = ENDLESS) -> None:
        self.job = Job(
            self.home, [self.out, "--steps", steps, "--save-steps", SAVE_STEPS], self.flags
        )
        self.seen = 0  # how many of its steps belong to trainers that have ended

    def wait_while_running(self, condition, what: str) -> None:
        wait_until(lambda: condition() or not self.job.is_running, what)
        check(self.job.is_running, f"exit code {self.job.process.returncode} during {what}")

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name.split("-")[1]) for path in self.out.glob("checkpoint-*"))

    def wait_for_a_moment(self) -> str:
        if self.newest and not self.job.steps and self.random.random() < 0.08:
            time.sleep(self.random.uniform(0, self.start_seconds))
            return "at the start"
        is_new = not self.job.steps
        self.wait_while_running(lambda: self.job.steps[self.seen :], "the start")
        if is_new:
            self.start_seconds = self.job.steps[0].time - self.job.began
        self.wait_while_running(self.saved_steps, "the first save")
        time.sleep(self.random.uniform(0, 0.3))
        if self.random.random() < 0.4:
            before = set(self.out.glob(".suresave-*"))
            self.wait_while_running(lambda: set(self.out.glob(".suresave-*")) - before, "training")
            time.sleep(self.random.uniform(0, 0.02))
        return "in a save" if any(self.out.glob(".suresave-*/checkpoint-*")) else "between saves"

    def one_fault(self) -> str:
        moment = self.wait_for_a_moment()
        faults = [self.kill_all, self.tell_to_stop]
        if moment != "at the start":
            faults += [self.kill_trainer, self.fill_disk]
        fault = self.random.choice(faults)()
        self.counts.update([fault.partition(",")[0], moment])
        return f"{fault}, {moment}"

    def kill_all(self) -> str:
        self.job.kill()
        self.filler.unlink(missing_ok=True)
        self.judge(most_lost=self.lost_to_a_kill)
        self.start()
        return "SIGKILL for all"

    def kill_trainer(self) -> str:
        restarts = len(self.job.events("restarted"))
        psutil.Process(self.job.steps[-1].pid).kill()
        self.filler.unlink(missing_ok=True)
        self.wait_while_running(lambda: self.job.events("restarted")[restarts:], "the restart")
        self.judge(most_lost=self.lost_to_a_kill)
        return "SIGKILL for the trainer"

    def tell_to_stop(self) -> str:
        number = self.random.choice([signal.SIGTERM, signal.SIGUSR1])
        was_training, launcher = bool(self.job.steps), self.job.process.pid
        whom = self.random.choice(["launcher", "group", "trainer"][: 2 + was_training])
        send = os.killpg if whom == "group" else os.kill
        send(self.job.steps[-1].pid if whom == "trainer" else launcher, number)
        wait_until(lambda: not self.job.is_running, f"the end after {number.name}")
        code = self.job.wait()
        # Before training begins there is nothing to save, and the signal has its stock effect.
        check(code in (128 + number, -number)[: 2 - bool(self.job.steps)], f"exit code {code}")
        check(not self.job.events("restarted")[self.restarts :], "a stop led to a restart")
        self.judge(most_lost=0)
        self.start()
        return f"{number.name}, for the {whom}"

    @property
    def restarts(self) -> int:
        return len({step.pid for step in self.job.steps[: self.seen]})

    def fill_disk(self) -> str:
        pauses = len(self.job.events("paused"))
        with open(self.filler, "wb") as file:
            spare = self.random.choice([0, 0, 2_000_000])

            def is_paused() -> bool:  # rotation makes room again, so it takes that too
                try:
                    end, free = os.fstat(file.fileno()).st_size, shutil.disk_usage(self.out).free
                    os.posix_fallocate(file.fileno(), end, max(free - spare, 1))
                except OSError:
                    pass
                return bool(self.job.events("paused")[pauses:])

            self.wait_while_running(is_paused, "the wait for a pause")
        time.sleep(self.random.uniform(0, 0.5))
        if self.random.random() < 0.4:
            return f"full disk, then {self.random.choice([self.kill_all, self.kill_trainer])()}"
        check(self.whole_step() >= self.newest, f"step {self.newest} is lost")
        self.filler.unlink()
        goal = self.job.steps[-1].number + SAVE_STEPS
        self.wait_while_running(lambda: self.job.steps[-1].number > goal, "the end of the pause")
        return "full disk"

    def whole_step(self) -> int:
        """Of the newest checkpoint, which stock readers must be able to read."""
        check(steps := self.saved_steps(), "there is no checkpoint")
        folder = self.out / f"checkpoint-{steps[-1]}"
        try:
            safetensors.torch.load_file(folder / "model.safetensors")
            for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
                torch.load(folder / name, weights_only=False)
            return json.loads((folder / "trainer_state.json").read_text())["global_step"]
        except Exception as error:
            raise Failed(f"{folder} is not whole: {error!r}") from error

    def judge(self, most_lost: int) -> None:
        """A trainer has ended, and the next has not yet begun to train."""
        before, self.newest = self.newest, self.whole_step()
        numbers = [step.number for step in self.job.steps[self.seen :]]
        self.seen += len(numbers)
        check(self.newest >= before, f"step {before} is lost")
        if numbers:
            expected = list(range(before + 1, before + 1 + len(numbers)))
            check(numbers == expected, f"it trained {numbers} after checkpoint-{before}")
            lost = numbers[-1] - self.newest
            check(0 <= lost <= most_lost, f"it trained to {numbers[-1]}, and saved {self.newest}")

    def finish(self) -> None:
        self.job.kill()
        self.judge(most_lost=self.lost_to_a_kill)
        steps = self.newest + 2 * SAVE_STEPS + 1
        self.start(steps)
        check(self.job.wait() == 0, f"exit code {self.job.process.returncode} at the end")
        self.judge(most_lost=0)
        names = sorted(path.name for path in self.out.iterdir())
        print("files:", ", ".join(names))
        check(len(names) == 3, "files are left over beside two checkpoints and the digest")
        stock = self.home / "stock"
        self.job = Job(self.home, [stock, "--steps", steps, "--save-steps", steps], None)
        check(self.job.wait() == 0, "the undisturbed run failed")
        ours, theirs = ((folder / "weights.txt").read_text() for folder in (self.out, stock))
        print(f"weights at step {steps:,}: {ours}, undisturbed: {theirs}")
        check(ours == theirs, "the weights differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/soak"), help="needs 500 MB")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--background", action="store_true", help="add that flag of `run`")
    args = parser.parse_args()
    if sys.platform != "linux" or os.geteuid():
        parser.error("it needs Linux and root")
    harness.describe_machine()
    home, began = (args.dir / f"run-seed-{args.seed}").resolve(), time.monotonic()
    harness.clear(home)
    with tempfile.TemporaryDirectory(dir=home) as scratch, small_disk(Path(scratch)) as disk:
        soak = Soak(disk, home, args.seed, in_background=args.background)
        try:
            for count in range(1, args.faults + 1):
                fault, seconds = soak.one_fault(), time.monotonic() - began
                print(f"{count:4} {seconds:5.0f} s  step {soak.newest:<6}{fault}", flush=True)
            print(dict(soak.counts.most_common()))
            soak.finish()
        except Failed as failure:
            sys.exit(f"FAILED: {failure}. See {home / 'output.log'}.")
        finally:
            soak.job.kill()
    print("passed")


if __name__ == "__main__":
    main()
