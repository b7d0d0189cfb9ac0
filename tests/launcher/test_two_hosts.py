"""Unedited scripts on two hosts, each with a launcher and its torchrun."""

import re
import signal
from contextlib import ExitStack, contextmanager

import pytest

from tests import hosts, scenes, trainers

pytestmark = pytest.mark.trainers

HF, LIGHTNING = (scenes.SCRIPTS / f"{name}_train.py" for name in ("hf", "lightning"))


@contextmanager
def started(both, folder, out, *options, script=HF, torchrun=(), protected=True):
    with ExitStack() as stack:
        shared = ["--nnodes=2", f"--master-addr={hosts.ADDRESSES[0]}", "--master-port=29500"]
        yield [
            stack.enter_context(
                trainers.Job(
                    *("current", script, out, "--pace", "pace"),
                    cwd=folder,
                    protected=protected,
                    ranks=1,
                    options=options,
                    torchrun=[*shared, f"--node-rank={host.number}", *torchrun],
                    host=host,
                )
            )
            for host in both
        ]


def launcher_of(job):
    return next(each for each in job.processes() if each.ppid() == job.process.pid)


def rank_of(job):
    return next(each for each in job.processes() if each.cmdline()[1:2] == ["-u"])


def test_job_outlives_a_request_to_one_host_and_a_lost_rank(tmp_path):
    pace = tmp_path / "pace"
    with hosts.two_hosts(tmp_path) as both:
        with started(both, tmp_path, "unbroken", protected=False) as jobs:
            assert [job.wait() for job in jobs] == [0, 0]

        pace.write_text("3")
        with started(both, tmp_path, "out", "--resume") as jobs:
            for job in jobs:
                job.wait_for("step 3 ")
            launcher_of(jobs[1]).send_signal(signal.SIGTERM)
            jobs[1].wait_for("SIGTERM")
            pace.write_text("7")
            assert [job.wait() for job in jobs] == [143, 143]
            assert "finished" not in jobs[0].output
        [stopped] = (tmp_path / "out").glob("checkpoint-*")
        assert stopped.name in ("checkpoint-3", "checkpoint-4")  # rank 0 may have been past it
        assert len(list(stopped.glob("rng_state_*.pth"))) == 2

        with started(both, tmp_path, "out", "--resume", torchrun=["--max-restarts=2"]) as jobs:
            for job in jobs:
                job.wait_for("step 7 ")
            rank_of(jobs[1]).kill()
            pace.unlink()
            assert [job.wait() for job in jobs] == [0, 0]
            assert [jobs[0].output.count(f"step {n} ") for n in (3, 5, 6, 12)] == [0, 1, 2, 1]
    weights = [(tmp_path / out / "weights.txt").read_text() for out in ("unbroken", "out")]
    assert weights[0] == weights[1]


def test_lightning_stops_at_a_signal_to_one_rank_and_each_launcher_restarts_its_host(tmp_path):
    pace = tmp_path / "pace"
    with hosts.two_hosts(tmp_path) as both:
        pace.write_text("2")
        with started(both, tmp_path, "out", "--restarts=2", script=LIGHTNING) as jobs:
            for job in jobs:
                job.wait_for("step 2 ")
            rank_of(jobs[0]).send_signal(signal.SIGUSR1)
            jobs[0].wait_for("SIGUSR1")
            pace.write_text("8")
            assert [job.wait() for job in jobs] == [138, 138]
            steps = re.findall(r"step (\d+) rank", jobs[1].output)

        with started(both, tmp_path, "out", "--restarts=2", script=LIGHTNING) as jobs:
            for job in jobs:
                job.wait_for("step 8 ")
            rank_of(jobs[0]).kill()
            pace.unlink()
            assert [job.wait() for job in jobs] == [0, 0]
            steps += re.findall(r"step (\d+) rank", jobs[0].output)
            assert "finished at 12" in jobs[0].output
    assert list(map(int, steps)) == [*range(1, 9), *range(7, 13)]
