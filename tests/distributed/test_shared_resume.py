"""The ranks of a machine resume from one copy of the file, and keep nothing of it mapped."""

import gc
import importlib
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import suresave
from suresave import Checkpointer, loading
from tests import rigs
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, resume
from tests.checkpointer.test_placement import Average
from tests.distributed.jobs import leftovers, run_ranks
from tests.states import data_offset, flip_bit

pytestmark = [needs_checkpointer, rigs.linux_only, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", autouse=True)
def _ranks_inherit_what_is_slow_to_import():
    importlib.import_module("torch._dynamo")


class Last:
    """Is restored when all else has been, and the copies for a rollback are still there."""

    def __init__(self, action):
        self.action = action

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.action()


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def test_only_one_rank_needs_memory_and_only_one_verifies(tmp_path):
    def job(rank):
        tiny, peaks, checks, stock = Tiny(64), [], [], loading.check_records
        frozen = {"table": torch.zeros(16_000_000)}
        tiny.state |= {"frozen": frozen, "last": Last(lambda: peaks.append(private_bytes()))}
        loading.check_records = lambda *arguments: checks.append(stock(*arguments))
        before = private_bytes()
        resume(tmp_path, tiny.state)
        return (peaks[0] - before) / rigs.MB, len(checks), tiny.value, frozen["table"][-1].item()

    tiny = Tiny(64)
    tiny.state |= {"frozen": {"table": torch.ones(16_000_000)}, "last": Last(None)}
    tiny.run(tmp_path, 1, background=False)
    added_mb, checks, *values = zip(*run_ranks(3, job), strict=True)
    assert added_mb[0] < 128 + 30 and max(added_mb[1:]) < 30
    assert (checks, values) == ((1, 0, 0), [(1, 1, 1)] * 2)


class Wrapped(torch.optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.hidden = state


class Extra(torch.nn.Linear):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_whatever_keeps_a_tensor_gets_its_own_copy(tmp_path):
    def state_of(value):
        model = Extra(3, 2)
        model.extra = torch.full((5,), value)
        adam, wrapped = torch.optim.Adam([model.weight]), Wrapped([model.bias], 0.1, 0.9)
        own = {"array": np.full(4, value), "list": [], "grows": torch.zeros(int(value))}
        if value:
            model(torch.ones(3)).sum().backward()
            adam.step(), wrapped.step()
            own["list"].append(torch.ones(3))
        average = Average(torch.full((2,), value))
        return {"model": model, "adam": adam, "wrapped": wrapped, "average": average, "own": own}

    def job(rank):
        with Checkpointer(tmp_path, saved := state_of(2.0), every=1) as checkpoints:
            checkpoints.step(1)
        gc.disable()
        resume(tmp_path, state := state_of(0.0))
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        for name in ("model", "adam", "wrapped", "average"):
            torch.testing.assert_close(
                *(each[name].state_dict().get("state", each[name].state_dict())
                  for each in (state, saved))
            )  # fmt: skip
        return repr(state["own"]) == repr(saved["own"])

    assert run_ranks(2, job) == [True, True]


def test_damage_that_one_rank_finds_is_passed_over_by_all(tmp_path):
    Tiny().run(tmp_path, 2)
    flip_bit(newest := tmp_path / "step-00000002.pt", data_offset(newest, "data/0"))
    assert run_ranks(2, lambda rank: resume(tmp_path, Tiny().state)) == [1, 1]


def test_a_file_that_cannot_be_mapped_is_read(tmp_path):
    def job(rank):
        def refuse(*arguments, **options):
            raise RuntimeError("unable to mmap: No such device (19)")

        torch.UntypedStorage.from_file = refuse
        return resume(tmp_path, (tiny := Tiny()).state), tiny.value

    Tiny().run(tmp_path, 2)
    assert run_ranks(2, job) == [(2, 2)] * 2


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_resume_is_taken_back_on_every_rank(failing, tmp_path):
    def state_of(tiny, bias, action):
        tiny.model.bias = torch.nn.Parameter(torch.full((9,), bias))
        return {**tiny.state, "last": Last(action)}

    def job(rank):
        failures = iter([rank == failing])
        state = state_of(tiny := Tiny(20), float(rank), lambda: 1 / (not next(failures, False)))
        tiny.model.weight.data.fill_(7)
        with pytest.raises(suresave.CheckpointError, match="Nothing was restored"):
            resume(tmp_path, state)
        return tiny.model.weight.unique().tolist(), tiny.model.bias.unique().tolist()

    with Checkpointer(tmp_path, state_of(Tiny(20), 5.0, None), every=1) as checkpoints:
        checkpoints.step(1)
    assert run_ranks(2, job) == [([7], [0]), ([7], [1])]
    assert leftovers(tmp_path) == []


def test_without_room_to_hand_it_over_the_other_ranks_say_what_is_changed(small_disk):
    def job(rank):
        failures = iter([True])
        state = {**Tiny(20).state, "last": Last(lambda: 1 / (not next(failures, False)))}
        with pytest.raises(suresave.CheckpointError) as error:
            resume(folder, state)
        return str(error.value).splitlines()[-1]

    folder, tiny = small_disk(50), Tiny(20)
    tiny.state["last"] = Last(None)
    tiny.run(folder, 1)
    rigs.fill(folder, leaving_bytes=rigs.MB)
    assert run_ranks(2, job) == ["Nothing was restored.", "model may be partly restored."]
    assert [name for name in os.listdir(folder) if name.endswith(".tmp")] == []
