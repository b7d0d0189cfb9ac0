"""The save at an exception, on a rank whose device waits in a collective that never ends."""

import os

import pytest
import torch

from suresave import Checkpointer
from suresave.checkpointer import checkpointer
from tests import gpus, rigs
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, steps_in
from tests.distributed.jobs import notices, run_ranks

pytestmark = needs_checkpointer


@rigs.linux_only
def test_it_is_given_up_and_left_to_a_rank_whose_device_is_free(tmp_path, monkeypatch):
    def job(rank):
        gpu, tiny, said = gpus.SimulatedGpu(monkeypatch), Tiny(), notices()
        with pytest.raises(ValueError), Checkpointer(tmp_path, tiny.state, every=9) as checkpoints:
            tiny.train(checkpoints, [1])
            if rank == 0:
                gpu.get_stuck()
            else:
                rigs.wait_until((tmp_path / "gave-up").exists)
            raise ValueError
        (tmp_path / "gave-up").touch()
        return said[-1]

    monkeypatch.setattr(checkpointer, "_PATIENCE_AT_AN_ERROR_SECONDS", 0.2)
    stuck, free = run_ranks(2, job)
    assert "Nothing is saved at this ValueError, as the GPU is still busy" in stuck
    assert "is saved as" in free
    assert steps_in(tmp_path, "interrupted") == [1]


ON_NCCL = """
    import os, threading, torch, torch.distributed as dist, suresave

    def main(rank):
        torch.cuda.set_device(rank)
        store = dist.FileStore("store", 2)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
        model, value = torch.nn.Linear(9, 9).cuda(), torch.ones(9).cuda()
        dist.all_reduce(value)
        try:
            with suresave.Checkpointer("out", {"model": model}, every=9) as checkpoints:
                checkpoints.step(1, {"loss": value[0]})
                while rank and not os.path.exists("gave-up"):
                    threading.Event().wait(0.1)
                if rank == 0:
                    dist.all_reduce(value)
                    raise ValueError
                os._exit(0)
        except ValueError:
            open("gave-up", "w").close()
            os._exit(0)

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.mark.parametrize("kind", [gpus.on("cuda")])
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_nccl_the_error_is_raised_in_time(kind, tmp_path):
    result = rigs.run_python(tmp_path, ON_NCCL, env={**os.environ, "NCCL_SOCKET_IFNAME": "lo"})
    assert "the GPU is still busy" in result.stderr
