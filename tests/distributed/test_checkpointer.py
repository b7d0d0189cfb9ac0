"""The same three lines on every rank."""

import importlib
import os
import random
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import suresave
from suresave import Best, Checkpointer, Last
from suresave.formats import labels
from tests import rigs
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, Training, steps_in
from tests.distributed.jobs import Sharded, leftovers, notices, run_ranks
from tests.states import flip_bit

pytestmark = [needs_checkpointer, rigs.linux_only, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", autouse=True)
def _ranks_inherit_what_is_slow_to_import():
    for name in ("torch._dynamo", "torch.distributed.fsdp", "suresave.distributed.dcp_writer"):
        importlib.import_module(name)


def replicated(rank):
    training = Training(rank=rank)
    training.network = training.state["model"] = torch.nn.parallel.DistributedDataParallel(
        training.model
    )
    return training


class TestReplicated:
    def test_one_file_resumes_every_rank_bit_for_bit(self, tmp_path):
        def job(rank):
            expected = replicated(rank).run_without_checkpoints(12)
            for total in (2, 7, 12):
                result = replicated(rank).run(tmp_path, total)
            return result == expected, result[1]

        (same_0, losses_0), (same_1, losses_1) = run_ranks(2, job)
        assert (same_0, same_1, losses_0 != losses_1) == (True, True, True)
        loaded = torch.load(tmp_path / "step-00000012.pt", weights_only=True)
        assert "0.weight" in loaded["model"]
        assert len(loaded["suresave"]["ranks"]) == 2
        assert Training().run(tmp_path, 12)[0][0] == loaded["model"]["0.weight"].tolist()

    def test_ranks_with_different_models_are_refused(self, tmp_path):
        def job(rank):
            with pytest.raises(suresave.CheckpointError) as error:
                Tiny(0.001 * (rank + 1)).run(tmp_path, 1, every=500)
            return error.value.cause

        assert run_ranks(2, job) == ["key-mismatch"] * 2

    def test_the_failing_rank_saves_what_is_there(self, tmp_path):
        def job(rank):
            tiny = Tiny()
            with (
                pytest.raises(ValueError),
                Checkpointer(tmp_path, tiny.state, every=9) as checkpoints,
            ):
                tiny.train(checkpoints, [1, 2])
                if rank == 0:
                    rigs.wait_until(lambda: steps_in(tmp_path, "interrupted"))
                raise ValueError

        run_ranks(2, job)
        assert (steps_in(tmp_path), steps_in(tmp_path, "interrupted")) == ([], [2])


class TestSharded:
    @pytest.mark.parametrize("background", [True, False])
    def test_resumes_bit_for_bit(self, background, tmp_path):
        def job(rank):
            straight = Sharded(rank).run(tmp_path / "straight", 9)
            for total in (3, 4, 9):
                stopped = Sharded(rank).run(tmp_path / "run", total, background=background, keep=2)
            return (stopped.whole(), stopped.own) == (straight.whole(), straight.own)

        assert run_ranks(2, job) == [True, True]
        assert (steps_in(tmp_path / "run"), leftovers(tmp_path / "run")) == ([8, 9], [])

    @pytest.mark.parametrize(
        ("before", "mesh", "after"), [(2, None, 3), (4, None, 1), (4, (2, 2), 2)]
    )
    def test_another_world_size_gets_equal_weights_and_optimizer_state(
        self, before, mesh, after, tmp_path
    ):
        saved = run_ranks(
            before, lambda rank: Sharded(rank, mesh_shape=mesh).run(tmp_path, 5).whole()
        )

        def job(rank):
            resumed = Sharded(rank).run(tmp_path, 5)
            whole = resumed.whole()
            resumed.train()
            return whole

        assert run_ranks(after, job) == [saved[0]] * after
        assert Sharded(0, shard=False).run(tmp_path, 5).whole() == saved[0]

    def test_stock_dcp_loads_it(self, tmp_path):
        def job(rank):
            expected = Sharded(rank).run(tmp_path, 3).whole()
            (fresh := Sharded(rank)).train()  # gives the optimizer a state to load into
            names = ("model", "optimizer", "scheduler")
            state = {name: fresh.state[name] for name in names}
            dcp.load(state, checkpoint_id=tmp_path / "step-00000003")
            return fresh.whole() == expected

        assert run_ranks(2, job) == [True, True]

    @pytest.mark.parametrize(
        "damage",
        [
            lambda folder: flip_bit(folder / "__1_0.distcp", 5000),
            lambda folder: os.truncate(folder / "__1_0.distcp", 999),
            lambda folder: os.unlink(folder / "__0_0.distcp"),
            lambda folder: flip_bit(folder / ".metadata", 300),
        ],
        ids=["flipped bit", "cut", "missing", "metadata"],
    )
    def test_all_ranks_pass_over_a_damaged_shard(self, damage, tmp_path):
        def job(rank):
            expected = Sharded(rank, 999).run(tmp_path, 4).whole()
            if rank == 0:
                damage(tmp_path / "step-00000004")
            dist.barrier()
            said, again = notices(), Sharded(rank, 999).run(tmp_path, 4)
            return again.resumed_at, again.whole() == expected, "Passing over" in " ".join(said)

        assert run_ranks(2, job) == [(2, True, True), (2, True, False)]
        assert (steps_in(tmp_path), leftovers(tmp_path)) == ([2, 4], [])

    def test_one_ranks_nan_and_a_validation_metric_reach_the_label(self, tmp_path):
        def job(rank):
            sharded, keep = Sharded(rank), [Last(1), Best("val")]
            with Checkpointer(tmp_path, sharded.state, every=1, keep=keep) as checkpoints:
                for step in (1, 2, 3, 4):
                    sharded.train()
                    if (step, rank) == (4, 1):
                        sharded.model[0].weight.to_local().data[0, 0] = float("nan")
                    checkpoints.step(step)
                    checkpoints.save(step, {"val": step})
            return Sharded(rank).run(tmp_path, 3).resumed_at

        assert run_ranks(2, job) == [3, 3]
        saved = [each.label for each in labels.list_checkpoints(str(tmp_path))]
        assert [(each.metrics["val"], each.non_finite) for each in saved] == [
            (1, []), (3, []), (4, ["model.0.weight"]),
        ]  # fmt: skip

    def test_one_ranks_full_disk_is_every_ranks_failed_save(self, small_disk):
        disk = small_disk(30)

        def job(rank):
            said, sharded = notices(), Sharded(rank, 50_000)  # 2.1 MB a rank
            with Checkpointer(disk, sharded.state, every=2, keep=1) as checkpoints:
                for step in range(1, 6):
                    sharded.train()
                    if step == 4 and rank == 1:  # last in the queue, for room that holds one shard
                        rigs.wait_until(lambda: list(disk.glob(".*/__0_0.distcp")))
                        filler = rigs.fill(disk)
                    checkpoints.step(step)
                    checkpoints.wait()
                    dist.barrier()
                    if step == 4:
                        after_the_failure = steps_in(disk), leftovers(disk)
                        dist.barrier()
                        rank == 1 and filler.unlink()
            return after_the_failure, [message for message in said if "NOT saved" in message]

        for after_the_failure, [alarm] in run_ranks(2, job):
            assert after_the_failure == ([2], [])
            assert "On rank 1: Cannot save" in alarm
            assert "the disk is full" in alarm
            assert "step-00000002, saved" in alarm
        assert steps_in(disk) == [5]

    @pytest.mark.slow
    def test_a_pause_for_room_ends_before_the_process_groups_timeout(self, small_disk):
        disk = small_disk(30)

        def job(rank):
            fill = lambda step: step == 2 and rank == 0 and rigs.fill(disk)  # noqa: E731
            with pytest.raises(OSError, match=r"wait for room \(18 seconds\) is used up"):
                Sharded(rank).run(disk, 3, 9, fill)
            dist.barrier()

        run_ranks(2, job, timeout=timedelta(seconds=24))

    def test_a_rehearsal_that_fails_on_one_rank_raises_on_all(self, tmp_path):
        def job(rank):
            if rank == 1:
                import resource

                resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
            with pytest.raises(suresave.CheckpointError, match="On rank 1") as error:
                Sharded(rank).run(tmp_path, 1, every=500)
            return error.value.cause

        assert run_ranks(2, job) == ["file-too-large"] * 2


@pytest.mark.parametrize(
    "make", [Sharded, lambda rank: Sharded(rank, shard=False)], ids=["sharded", "replicated"]
)
class TestAgreement:
    def test_a_signal_to_one_rank_saves_and_ends_all(self, make, tmp_path):
        def job(rank):
            def before_step_call(step):
                dist.barrier()
                if (step, rank) == (3, 1):
                    signal.raise_signal(signal.SIGTERM)

            with pytest.raises(SystemExit) as ended:
                make(rank).run(tmp_path, 50, 99, before_step_call)
            return ended.value.code

        assert run_ranks(3, job) == [143] * 3
        assert steps_in(tmp_path) in ([3], [4])

    def test_a_timed_save_is_due_on_all_when_one_clock_says_so(self, make, tmp_path):
        def job(rank):
            said, real, ahead = notices(), time.monotonic, [0]

            def before_step_call(step):
                dist.barrier()
                ahead[0] += 4000 * ((step, rank) in ((3, 1), (7, 0)))

            schedule = sys.modules[Checkpointer.__module__]
            schedule.time = type("Clock", (), {"monotonic": lambda: real() + ahead[0]})
            make(rank).run(tmp_path, 12, timedelta(hours=1), before_step_call, keep=9)
            return [message for message in said if "NOT" in message]

        assert run_ranks(2, job) == [[], []]
        first, second, last = steps_in(tmp_path)
        assert (first in (3, 4), second in (7, 8), last) == (True, True, 12)

    @pytest.mark.parametrize("caller", [0, 2])
    @pytest.mark.slow
    def test_a_save_on_some_ranks_names_the_others(self, make, caller, tmp_path):
        def job(rank):
            said, trainer = notices(), make(rank)
            with Checkpointer(tmp_path, trainer.state, every=3, background=False) as checkpoints:
                for step in (1, 2, 3):
                    trainer.train()
                    checkpoints.step(step)
                    if (step, rank) == (2, caller):
                        checkpoints.save(step)
                    dist.barrier()
            return " ".join(said)

        others = " and ".join(str(rank) for rank in range(3) if rank != caller)
        assert f"ranks {others} did not make the call" in run_ranks(3, job)[caller]
        assert (steps_in(tmp_path), leftovers(tmp_path)) == ([3], [])

    @pytest.mark.slow
    def test_a_rank_that_is_merely_late_is_waited_for(self, make, tmp_path):
        def job(rank):
            evaluate = lambda step: (step, rank) == (2, 1) and time.sleep(7)  # noqa: E731
            make(rank).run(tmp_path, 2, 2, evaluate, on_failure="raise")

        run_ranks(2, job)
        assert steps_in(tmp_path) == [2]


KILLED_JOB = """
    import os, random, sys, threading, torch.distributed as dist
    sys.path.append({root!r})
    from tests.distributed.jobs import Sharded

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # The keys by which gloo finds its peers would otherwise survive the restart too.
    store = dist.PrefixStore(str(attempt), next(dist.rendezvous("env://"))[0])
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)

    def kill_in_a_save(event, arguments):
        # In turn: before a shard is in place, before the commit, and before the old one is gone.
        moment = [(1, "distcp"), (0, "step-0000000"), (0, "shards-step-")][attempt]
        if event == "os.rename" and rank == moment[0] and moment[1] in str(arguments[1]):
            saves.append(1)
            if len(saves) == 2:
                os.kill(os.getpid(), 9)

    saves = []
    if attempt < 3:
        sys.addaudithook(kill_in_a_save)
    killed = Sharded(rank, 999).run("killed", 9, every=1, keep=1, signals=False)
    straight = Sharded(rank, 999).run("straight", 9, every=99)
    is_same = killed.whole() == straight.whole()
    print(f"attempt {{attempt}} same: {{is_same}} {{killed.resumed_at > 1}}")
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_killed_in_a_save_torchrun_restarts_the_job_from_a_whole_checkpoint(tmp_path):
    script = rigs.write_script(tmp_path, KILLED_JOB.format(root=str(rigs.ROOT)))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=3",
    ]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *loopback, script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("attempt 3 same: True True") == 2, result.stdout
    assert (steps_in(tmp_path / "killed"), leftovers(tmp_path / "killed")) == ([9], [])


@pytest.mark.slow
def test_any_rank_killed_at_random_moments_leaves_a_whole_checkpoint(tmp_path):
    rng = random.Random(0)
    expected = run_ranks(
        2, lambda rank: Sharded(rank, 999).run(tmp_path / "straight", 40, 99).whole()
    )

    def job(rank):
        def arm(step):
            if rank == victim and step > trainer.resumed_at + 2:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, delay)
                trainer.resumed_at = 99

        (trainer := Sharded(rank, 999)).run(tmp_path / "run", 40, 1, arm, keep=1)
        return trainer.whole()

    for _ in range(6):
        victim, delay = rng.randrange(2), rng.uniform(0.001, 0.04)
        with pytest.raises(AssertionError):
            run_ranks(2, job)
    victim = None
    assert run_ranks(2, job) == expected
    assert (steps_in(tmp_path / "run"), leftovers(tmp_path / "run")) == ([40], [])
