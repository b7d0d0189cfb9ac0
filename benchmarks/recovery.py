"""The training time that one preemption and one kill cost an unedited Hugging Face script.

Stock is started again at once, with the Trainer's own resume_from_checkpoint. So is suresave after
a preemption, as a scheduler would; after a kill of the trainer, its launcher does that. The fault
comes halfway between two saves, which is where it comes on average. Lost time is how much later
than without the fault a step is reached that was never trained before.
"""

import os
import shutil
import signal
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import harness
from hf_job import Job
from soak import check, wait_until

FLAGS = ["--restarts", "1"]


def lost_seconds(
    home: Path, save_steps: int, pause: float, facts: dict, number: int, flags: list[str] | None
) -> float:
    harness.clear(home)
    arguments = [home / "out", "--steps", 10**6, "--save-steps", save_steps]
    arguments += ["--resume"] if flags is None else []
    shutil.copytree(home.with_name("first") / "out", home / "out")
    arguments += ["--step-seconds", pause]
    jobs = [job := Job(home, arguments, flags)]
    try:
        wait_until(lambda: len(job.steps) >= save_steps // 2, "training")
        times, hit = [step.time for step in job.steps], job.steps[-1]
        faulted_at = time.time()
        os.kill(hit.pid if number == signal.SIGKILL else job.process.pid, number)
        if flags is None or number != signal.SIGKILL:
            job.wait()
            jobs.append(Job(home, arguments, flags))

        def later() -> list:
            return [step for step in jobs[-1].steps if step.pid != hit.pid]

        goal = hit.number + 3  # a stop may have finished one more
        wait_until(lambda: later()[-1:] and later()[-1].number >= goal, "the resume")
        reached = next(step for step in later() if step.number == goal)
        step_seconds = statistics.median(b - a for a, b in pairwise(times))
        last = max(step.number for step in job.steps if step.pid == hit.pid)
        facts[number, flags is None].append(last + 1 - later()[0].number)
        if restarts := job.events("restarted"):
            trainer = next(iter(later())).pid
            facts["launcher"].append(started_at(trainer) - faulted_at)
            facts["back-off"].append(restarts[0]["seconds"])
        return reached.time - hit.time - 3 * step_seconds
    finally:
        for each in jobs:
            each.kill()


def started_at(pid: int) -> float:
    """psutil's create_time rests on a time of boot in whole seconds."""
    ticks = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def main() -> None:
    parser = harness.arguments(__doc__, rounds=2)
    parser.add_argument("--save-steps", type=int, default=60, help="6 or more")
    parser.add_argument("--step-seconds", type=float, default=0.2, help="a pause in each step")
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it needs Linux")
    if args.save_steps < 6:
        parser.error("--save-steps must be 6 or more")
    harness.describe_machine()
    print(f"A save every {args.save_steps} steps, and a pause of {args.step_seconds} s in each")
    facts: dict = defaultdict(list)
    home = (args.dir / "recovery" / "run").resolve()
    harness.clear(first := home.with_name("first"))  # for the checkpoint that all begin from
    job = Job(
        first, [first / "out", "--steps", args.save_steps, "--save-steps", args.save_steps], None
    )
    check(job.wait() == 0, "the first run failed")
    measure = partial(lost_seconds, home, args.save_steps, args.step_seconds, facts)
    for title, number in (("one preemption", signal.SIGTERM), ("one kill", signal.SIGKILL)):
        peers = {
            "stock": partial(measure, number, None),
            "suresave": partial(measure, number, FLAGS),
        }
        harness.report(
            f"Time lost to {title} ({number.name})", harness.interleave(peers, args.rounds)
        )
        print(
            f"  steps trained twice: stock {facts[number, True]}, suresave {facts[number, False]}"
        )
    share, back_off = (statistics.median(facts[name]) for name in ("launcher", "back-off"))
    print(f"\nFrom the kill until the launcher has started a new trainer: {share:.2f} s")
    print(f"  of which its back-off is {back_off:.2f} s")


if __name__ == "__main__":
    main()
