"""What a resume leaves on a device. A test that takes `gpu` also runs on a real one."""

import pytest
import torch

from suresave import Checkpointer
from suresave.tensors import random_state
from tests import gpus
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import resume

pytestmark = [needs_checkpointer, pytest.mark.filterwarnings("ignore")]


class Average:
    """Keeps what it is given, as a scheduler does."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Job:
    def __init__(self, device, lr=None):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(3, 2, device=device)
        self.lr = lr or torch.tensor(0.5, device=device)
        groups = [{"params": [self.model.weight]}, {"params": [self.model.bias], "lr": 0.25}]
        self.optimizer = torch.optim.Adam(groups, self.lr, capturable=device.type == "cuda")
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.average = Average(torch.zeros(2, device=device))
        self.own = {"range": (torch.zeros((), device=device), torch.ones((), device=device))}
        names = ("model", "optimizer", "scheduler", "average", "own")
        self.state = {name: getattr(self, name) for name in names}
        self.model(torch.ones(3, device=device)).sum().backward()

    def train(self, steps=1):
        for _ in range(steps):
            self.optimizer.step()
            self.scheduler.step()
            self.average.value += self.model.bias.detach()
            self.own["range"][1].mul_(3)
        return self

    def save(self, folder):
        with Checkpointer(folder, self.state, every=1) as checkpoints:
            checkpoints.step(1)
        return self

    def tensors(self):
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        lr = self.optimizer.param_groups[0]["lr"]
        return [lr, *self.scheduler.base_lrs[:1], self.average.value, *self.own["range"], *moments]


def test_each_tensor_comes_back_in_the_memory_that_a_captured_graph_holds(gpu, tmp_path):
    saved, job = Job(gpu.device).train(3).save(tmp_path), Job(gpu.device).train()
    held = [tensor.detach() for tensor in job.tensors()]
    resume(tmp_path, job.state)
    assert job.optimizer.param_groups[0]["lr"] is job.lr
    assert [t.data_ptr() for t in job.tensors()] == [t.data_ptr() for t in held]
    assert all(map(torch.equal, held, saved.tensors()))
    assert torch.equal(job.train().model.weight, saved.train().model.weight)


def test_a_learning_rate_that_was_a_number_goes_into_the_live_tensor(gpu, tmp_path):
    Job(gpu.device, lr=0.5).train(2).save(tmp_path)
    resume(tmp_path, (job := Job(gpu.device)).state)
    assert job.optimizer.param_groups[0]["lr"] is job.lr
    assert job.lr.item() == 0.125


def test_tensors_that_share_memory_only_in_a_new_run_are_kept_apart(gpu, tmp_path):
    saved, job = Job(gpu.device).train(3).save(tmp_path), Job(gpu.device)
    job.average.value = job.model.bias.detach()
    job.optimizer.param_groups[1]["lr"] = job.lr
    resume(tmp_path, job.state)
    assert torch.equal(job.model.bias, saved.model.bias)
    assert torch.equal(job.average.value, saved.average.value)
    assert [float(group["lr"]) for group in job.optimizer.param_groups] == [0.0625, 0.03125]


@pytest.mark.parametrize("kind", [gpus.on("cuda")])
def test_a_graph_that_was_captured_before_the_resume_trains_on_from_it(kind, tmp_path):
    saved, job = Job(torch.device(kind)).train(3).save(tmp_path), Job(torch.device(kind)).train()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        job.optimizer.step()
    resume(tmp_path, job.state)
    graph.replay()
    saved.optimizer.step()
    torch.testing.assert_close(job.model.weight, saved.model.weight)


def test_a_graph_can_be_captured_right_after_the_first_step(gpu, tmp_path):
    job = Job(gpu.device).train()
    with Checkpointer(tmp_path, job.state, every=2) as checkpoints:
        for step in (1, 2):  # which warm the pool, and save
            checkpoints.step(step)
            with gpu.capturing():
                checkpoints.wait()
    assert resume(tmp_path, job.state) == 2


class TestGenerators:
    @pytest.fixture(params=["cuda", "xpu"])
    def machine(self, request, monkeypatch):
        """Four devices. The rank's tensors are on `own`, whichever device is the current one."""
        machine = gpus.SimulatedGpu(monkeypatch)
        machine.count = 4
        if request.param == "xpu":
            for name in gpus.GENERATOR_CALLS:
                monkeypatch.setattr(torch.xpu, name, getattr(torch.cuda, name), raising=False)
            monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        return machine

    @staticmethod
    def seeds(machine):
        return [generator.initial_seed() for generator in machine.generators]

    @staticmethod
    def restart(machine, own, count):
        machine.own, machine.count = own, count
        for generator in machine.generators:
            generator.manual_seed(99)

    @pytest.mark.parametrize(
        ("own", "count", "expected"),
        [(2, 4, [0, 1, 2, 3]), (0, 1, [2, 99, 99, 99]), (3, 4, [99, 0, 1, 2])],
    )
    def test_they_follow_the_rank_to_its_new_device(self, machine, own, count, expected, tmp_path):
        machine.own = 2
        job = Job(machine.device).train().save(tmp_path)
        self.restart(machine, own, count)
        resume(tmp_path, job.state)
        assert self.seeds(machine) == expected

    @pytest.mark.parametrize(("count", "expected"), [(4, [0, 1, 2, 3]), (1, [99, 99, 0, 99])])
    def test_a_state_that_does_not_name_its_device_is_restored(self, machine, count, expected):
        machine.own, machine.count = 0, count
        del (state := random_state.capture())["own_device"]
        self.restart(machine, 2, 4)
        random_state.restore(state)
        assert self.seeds(machine) == expected

    def test_that_of_mps_is_restored(self, monkeypatch, tmp_path):
        generator = torch.Generator().manual_seed(7)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
        monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
        with Checkpointer(tmp_path, state := {"own": {}}, every=1) as checkpoints:
            checkpoints.step(1)
        generator.manual_seed(99)
        resume(tmp_path, state)
        assert generator.initial_seed() == 7

    @pytest.mark.parametrize("kind", [*map(gpus.on, ["cuda", "mps", "xpu"])])
    def test_a_real_one_draws_the_same_after_a_resume(self, kind, tmp_path):
        state = {"own": {"weight": torch.rand(9, device=kind)}}
        with Checkpointer(tmp_path, state, every=1) as checkpoints:
            checkpoints.step(1)
        expected = torch.rand(9, device=kind)
        resume(tmp_path, state)
        assert torch.equal(torch.rand(9, device=kind), expected)

    @pytest.mark.parametrize("kind", [gpus.on("cuda")])
    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_real_one_follows_the_rank(self, kind, tmp_path):
        with torch.cuda.device(1):
            state = {"own": {"weight": torch.rand(9, device=kind)}}
            with Checkpointer(tmp_path, state, every=1) as checkpoints:
                checkpoints.step(1)
            expected = torch.rand(9, device=kind).cpu()
        with torch.cuda.device(0):
            resume(tmp_path, {"own": {"weight": torch.zeros(9, device=kind)}})
            assert torch.equal(torch.rand(9, device=kind).cpu(), expected)
