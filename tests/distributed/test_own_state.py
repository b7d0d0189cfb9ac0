"""What differs from rank to rank comes back to each, whatever its size."""

import pytest
import torch
from torch import nn

import suresave
from suresave import CheckpointError
from tests.checkpointer.loops import resume, steps_in
from tests.distributed.jobs import Sharded, notices, run_ranks
from tests.states import assert_same


def state_of(rank):
    torch.manual_seed(0)
    replay = {"same": torch.rand(300_000), "data": torch.zeros(300_000), "at": rank}
    replay["data"][77_777 + rank] = 1  # which no sample finds, and no plain sum
    ragged = {"rows": [torch.ones(100_000)] * (rank + 1)}
    torch.manual_seed(rank)
    large = {"order": torch.randperm(1_500_000)}  # beyond what the store takes in one value
    return {"replay": replay, "ragged": ragged, "large": large, "model": nn.Linear(600, 600)}


def contents(state):
    return {**state, "model": state["model"].state_dict()}


def test_each_rank_gets_its_own_and_what_is_equal_is_saved_once(tmp_path):
    def work(rank):
        said = notices()
        with suresave.Checkpointer(tmp_path, state_of(rank), every=1) as checkpoints:
            checkpoints.step(1)
        resume(tmp_path, state := state_of(7))
        assert_same(contents(state), contents(state_of(rank)))
        return " ".join(said)

    assert "The ranks' 'model' are not the same" in run_ranks(2, work)[0]
    own = torch.load(tmp_path / "step-00000001.pt")["suresave"]["ranks"][1]
    assert [path for path, _ in own["patches"]["replay"]] == [("data",), ("at",)]


def test_another_number_of_ranks_is_told_what_it_loses(tmp_path, caplog):
    def work(rank):
        with suresave.Checkpointer(tmp_path, {"replay": state_of(rank)["replay"]}, every=1) as run:
            run.step(1)

    run_ranks(2, work)
    resume(tmp_path, {"replay": {}})
    assert "The ranks differed in replay" in caplog.text


def test_ddp_sends_nothing_of_its_model(tmp_path):
    def work(rank):
        torch.manual_seed(rank)
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        )
        model(torch.randn(4, 2)).sum().backward()
        with suresave.Checkpointer(tmp_path, {"model": model}, every=1) as checkpoints:
            checkpoints.step(1)

    run_ranks(2, work)
    own = torch.load(tmp_path / "step-00000001.pt")["suresave"]["ranks"][1]
    assert (own["entries"], "patches" in own) == ({}, False)


def test_a_sharded_models_buffers_stay_each_ranks_own(tmp_path):
    def work(rank):
        first = Sharded(rank)
        first.model.table += rank
        first.run(tmp_path, 2)
        return Sharded(rank).run(tmp_path, 2).model.table.tolist()

    assert run_ranks(2, work) == [[0, 1, 2], [1, 2, 3]]


def test_one_ranks_refusal_takes_back_the_resume_on_all(tmp_path):
    class Picky:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            assert torch.distributed.get_rank() == 0

    def work(rank):
        first, second = Sharded(rank), Sharded(rank)
        first.state["picky"] = second.state["picky"] = Picky()
        first.run(tmp_path, 4)
        second.train()
        before = second.whole()
        with pytest.raises(CheckpointError, match="On rank 1"):
            resume(tmp_path, second.state)
        return second.whole() == before

    assert run_ranks(2, work) == [True, True]


def test_ranks_that_break_in_mid_step_save_that_as_interrupted_together(tmp_path):
    def work(rank):
        job = Sharded(rank)
        with suresave.Checkpointer(tmp_path, job.state, every=2) as checkpoints:
            for step in range(1, 9):
                job.train()
                if step == 4:
                    break
                checkpoints.step(step)
        return resume(tmp_path, job.state), resume(tmp_path, job.state, interrupted=True)

    assert run_ranks(2, work) == [(2, 3)] * 2
    assert (steps_in(tmp_path), steps_in(tmp_path, "interrupted")) == ([2], [3])
