"""Incident E on ColossalAI: a rank meets a freed parameter, and saves in its exception handler.

The script runs stock and under suresave.
"""

from signal import SIGUSR1

import psutil
import pytest
import torch

from tests import sharded
from tests.frameworks.scripts.forked_ranks import digest

pytestmark = pytest.mark.trainers

USES = "from colossalai_loop import *"
SUMMONING = """
    def job(failing_rank):
        loop = Loop()
        loop.train(2)
        loop.save("last")
        record("pid", os.getpid())
        record("weights", loop.state()[0])
        if rank() == failing_rank:
            loop.free_a_weight()
        try:
            loop.train(3)
        except Exception:
            if rank() == failing_rank:
                print("Summoning checkpoint.")
                loop.save("last")
            raise

    run(job, int(sys.argv[1]))
"""


def test_stock_hangs_without_the_error_and_has_destroyed_the_checkpoint(tmp_path):
    # The stacks show the deadlock, which a wait of any length could not.
    stacks = "import faulthandler; faulthandler.register(signal.SIGUSR1)"

    with sharded.start(
        "current", tmp_path, f"{USES}\n{stacks}", SUMMONING, 0, protected=False
    ) as job:
        job.wait_for("Summoning checkpoint.")
        job.wait_until(lambda: len(sharded.results(tmp_path)["pid"]) == 2)
        ranks = map(psutil.Process, sharded.results(tmp_path)["pid"])
        for process, place in zip(ranks, [" in barrier", " in backward"], strict=True):
            job.wait_until(lambda p=process, at=place: at in job.output or p.send_signal(SIGUSR1))

        assert job.process.poll() is None
        assert "setStorage" not in job.output
    with pytest.raises(RuntimeError, match=r"resize storage|out of bounds"):
        torch.load(tmp_path / "last-model")


def test_a_freed_parameter_is_named_and_never_written(tmp_path):
    options = {"protected": True, "fails": True, "options": ["--grace", "2"]}

    output, results = sharded.run("current", tmp_path, USES, SUMMONING, 0, **options)

    assert "out of bounds for storage of size 0" in output
    assert any(
        "Cannot save last-model" in notice and "2.weight has the shape [400, 400]" in notice
        for notice in sharded.notices(output)
    )
    assert digest(torch.load(tmp_path / "last-model").values()) == results["weights"][0]


def test_the_job_ends_with_the_first_error_and_where_each_rank_was(tmp_path):
    options = {"protected": True, "fails": True, "options": ["--grace", "2"]}

    output, _ = sharded.run("current", tmp_path, USES, SUMMONING, 1, **options)

    (report,) = [notice for notice in sharded.notices(output) if "Ending the job" in notice]
    assert "The first error, on rank 1" in report
    assert "out of bounds for storage of size 0" in report
    assert "rank 0: in a backward pass" in report
    assert "rank 1: in a collective, inside an exception handler" in report
    assert "The ranks ended with [1, 1]" in output
