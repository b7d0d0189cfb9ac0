"""How much longer training takes with a mirror on MinIO than without, given a spare core.

Under `run`, the trainer has one core, and the launcher and the server share another. A Checkpointer
uploads from the trainer's own process, so that may use both. The time is from the first step to
the last; the start and the last upload count only for the whole command.

Start it through `.ci/stages/stores run DIR`.
"""

import os
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import harness
import psutil
from hf_job import Job

sys.path.append(str(Path(__file__).parent.parent))
from tests import servers

SCRIPT = Path(__file__).with_name("mirror_trainer.py")
MODEL = ["--words", 50_000, "--layers", 8]  # with Adam's state, 90 MB


def main() -> None:
    parser = harness.arguments(__doc__, rounds=3)
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--save-steps", type=int, default=50)
    args = parser.parse_args()
    if not servers.is_isolated() or len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores. Start it through .ci/stages/stores run DIR")
    harness.describe_machine()
    harness.clear(top := (args.dir / "mirror").resolve())
    own_core, spare_core = sorted(os.sched_getaffinity(0))[:2]
    home, whole_seconds, uploads = top / "machine", defaultdict(list), defaultdict(list)

    def train(kind: str, name: str, is_mirrored: bool) -> float:
        harness.clear(home)
        os.environ.update((bucket := servers.S3Bucket(endpoint)).variables)
        # Steps follow the last save too, so that each upload has training to disturb.
        steps = (args.saves + 1) * args.save_steps - 1
        arguments = [kind, home / "out", *MODEL, "--steps", steps, "--save-steps", args.save_steps]
        sent_before = psutil.net_io_counters().bytes_sent  # this network has nothing else on it
        if kind == "plain":
            os.sched_setaffinity(0, {spare_core})
            flags = ["--mirror", f"{home / 'out'}={bucket.url}"] * is_mirrored
            job = Job(home, [*arguments, "--core", own_core], flags, SCRIPT)
        else:
            os.sched_setaffinity(0, {own_core, spare_core})
            job = Job(home, [*arguments, *["--mirror", bucket.url] * is_mirrored], None, SCRIPT)
        if job.wait() or bool(bucket.keys()) != is_mirrored:
            sys.exit(f"{name} failed. See {job.log}.")
        whole_seconds[name].append(time.time() - job.began)
        uploads[name].append(psutil.net_io_counters().bytes_sent - sent_before)
        for key in bucket.keys():  # noqa: SIM118
            bucket.delete(key)
        return job.steps[-1].time - job.steps[0].time

    os.sched_setaffinity(0, {spare_core})
    with servers.minio(top / "minio") as endpoint:
        for kind, plain, mirrored in (
            ("plain", "run", "run --mirror"),
            ("checkpointer", "Checkpointer()", "Checkpointer(mirror=)"),
        ):
            peers = {
                name: partial(train, kind, name, name == mirrored) for name in (plain, mirrored)
            }
            times = harness.interleave(peers, args.rounds)
            harness.report("Training", times, base=plain)
            harness.report("The whole command", {n: whole_seconds[n] for n in peers}, base=plain)
            sent = statistics.median(uploads[mirrored])
            print(f"  {sent / 1e6:,.0f} MB were sent in each mirrored run")
    harness.clear(top)


if __name__ == "__main__":
    main()
