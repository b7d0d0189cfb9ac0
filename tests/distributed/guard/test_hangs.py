"""Jobs that the guard must end, or report."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from suresave.distributed.guard import ensure_guard, guard, main_thread, watchdog
from suresave.storage import activity
from tests.distributed.guard.jobs import (
    ALLOWANCE,
    GRACE,
    SHORT_GRACE,
    deadlock,
    hang,
    is_gone,
    mark,
    running,
    save_slowly,
    step,
    wait_for,
    wait_for_more,
    work_for_ever,
)
from tests.rigs import posix_only, wait_until

pytestmark = [posix_only, pytest.mark.usefixtures("quick_guard")]


@pytest.mark.parametrize(("size", "failing"), [(2, 0), (4, 2)])
def test_a_collective_in_a_handler_ends_every_rank_with_one_report(tmp_path, size, failing):
    with running(tmp_path, lambda rank: deadlock(rank, failing), size, SHORT_GRACE) as job:
        job.assert_ends_in_failure(job.stuck_since(), SHORT_GRACE + ALLOWANCE)
    assert job.output.count("Ending the job") == job.output.count("Where each rank was") == 1
    assert f"The first error, on rank {failing}:" in job.output
    assert 'raise RuntimeError("setStorage' in job.output
    assert f"rank {failing}: in a collective, inside an exception handler: barrier" in job.output
    others = "ranks 0-1 and 3" if size == 4 else "rank 1"
    assert f"{others}: in a collective: all_reduce" in job.output
    assert not list((tmp_path / "tmp").iterdir())


def test_peers_in_a_backward_pass_or_an_asynchronous_collective_count_as_stuck(tmp_path):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        aside = dist.new_group()
        mark(f"stuck-{rank}")
        if rank == 0:
            loss.backward()
        elif rank == 1:
            work = dist.all_reduce(torch.ones(2), group=aside, async_op=True)
            work.wait()
        else:
            try:
                raise MemoryError("in the forward pass")
            finally:
                dist.barrier()

    with running(tmp_path, body, 3, SHORT_GRACE) as job:
        job.assert_ends_in_failure(job.stuck_since(), SHORT_GRACE + ALLOWANCE)
    assert "rank 0: in a backward pass" in job.output
    assert "rank 1: in a collective: body" in job.output


def test_the_grace_time_counts_from_when_the_last_rank_stood_still(tmp_path):
    def body(rank):
        if rank == 0:
            wait_for_more(1, "verdicts")  # by when rank 1 has stood for the grace time
            hang(rank)
        try:
            raise ValueError("early")
        except ValueError:
            hang(rank)

    with running(tmp_path, body) as job:
        since = job.stuck_since()
        job.assert_ends_in_failure(since, GRACE + ALLOWANCE)
        assert time.time() - since > GRACE


def test_a_rank_that_swallows_the_broken_connection_still_fails(tmp_path):
    def body(rank):
        try:  # noqa: SIM105
            deadlock(rank)
        except RuntimeError:
            pass

    with running(tmp_path, body, grace=SHORT_GRACE) as job:
        job.assert_ends_in_failure(job.stuck_since(), SHORT_GRACE + ALLOWANCE)


@pytest.mark.parametrize("dying", [0, 2])
def test_a_killed_rank_ends_peers_that_would_never_notice(tmp_path, dying):
    def body(rank):
        mark(f"stuck-{rank}")
        work_for_ever()

    with running(tmp_path, body, 3) as job:
        job.stuck_since()
        job.send(signal.SIGKILL, [dying])
        job.assert_ends_in_failure(time.time(), GRACE + ALLOWANCE)
    assert job.output.count(f"Ending the job within 1 second: rank {dying} died") == 1
    assert "at work: work_for_ever" in job.output


@pytest.mark.parametrize("dying", [0, 1])
def test_an_error_ends_the_peers_also_after_the_group_was_destroyed_on_its_way(tmp_path, dying):
    def body(rank):
        if rank != dying:
            work_for_ever()
        try:
            mark("failed")
            raise KeyError("no such sample")
        finally:
            dist.destroy_process_group()

    with running(tmp_path, body, grace=SHORT_GRACE) as job:
        job.assert_ends_in_failure(job.time_of("failed"), SHORT_GRACE + ALLOWANCE)
    assert f"The first error, on rank {dying}:" in job.output
    assert f"rank {1 - dying}: at work" in job.output


def test_the_first_error_is_not_the_broken_connection_that_follows(tmp_path):
    def body(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        step()

    with running(tmp_path, body) as job:
        assert all(job.exit_codes())
    assert "rank 1 died without an error message" in job.output


def test_a_failure_is_noticed_after_the_host_of_the_store_has_finished(tmp_path):
    def body(rank):
        if rank == 1:
            wait_for("host-gone")
            sys.exit(3)
        if rank == 2:
            work_for_ever()

    with running(tmp_path, body, 3) as job:
        job.ranks[0].join(60)
        job.release("host-gone")
        assert job.exit_codes() == [0, 3, 1]
    assert "rank 1 exited with code 3" in job.output
    assert "rank 0: finished" in job.output


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_a_save_in_flight_is_finished_first(tmp_path, under_torchrun):
    def body(rank):
        if rank == 0:
            threading.Thread(target=save_slowly, args=["last.pt"]).start()
        wait_for("saving")
        deadlock(rank)

    environment = {"TORCHELASTIC_RUN_ID": "test"} if under_torchrun else {}
    with running(tmp_path, body, grace=SHORT_GRACE, environment=environment) as job:
        job.wait_for_output("Rank 0 finishes its save first")
        if under_torchrun:
            job.wait_for_more(8, "samples", rank=1)
        else:
            job.ranks[1].join(60)
        # torchrun would answer rank 1's exit by killing rank 0.
        assert job.running() == [True, under_torchrun]
        job.release("go-on")
        job.assert_ends_in_failure(time.time(), ALLOWANCE)
    assert torch.equal(torch.load(tmp_path / "last.pt")["weight"], torch.arange(1000))


@pytest.mark.parametrize("has_its_copy", [True, False])
def test_on_nccl_a_save_is_given_up_only_if_it_waits_for_the_device_itself(
    tmp_path, monkeypatch, has_its_copy
):
    """There a collective is only queued, so a stuck rank stands in its next `loss.item()`."""
    monkeypatch.setattr(main_thread, "_has_gpu", lambda: True)
    monkeypatch.setattr(watchdog, "_STUCK_COPY_SECONDS", 1)

    class Loss:
        item = threading.Lock().acquire

    def wait_for_the_device():
        with activity.doing("waiting for the device"):
            mark("saving")
            wait_for("never")

    def body(rank):
        if rank == 0:
            save = (lambda: save_slowly("last.pt")) if has_its_copy else wait_for_the_device
            threading.Thread(target=save).start()
        wait_for("saving")
        while rank == 0:
            Loss.item()
        os._exit(3)

    with running(tmp_path, body) as job:
        if has_its_copy:
            job.wait_for_output("Rank 0 finishes its save first")
            job.release("go-on")
        assert job.exit_codes() == [1, 3]
    assert (tmp_path / "last.pt").exists() == has_its_copy


def test_ending_a_rank_ends_its_workers_but_not_what_it_has_detached(tmp_path):
    def body(rank):
        for name in ("worker", "detached"):
            if rank == 0 and (pid := os.fork()) == 0:
                if name == "detached":
                    os.setsid()
                wait_for("test-over")
                os._exit(0)
            elif rank == 0:
                (tmp_path / name).write_text(str(pid))
        deadlock(rank)

    with running(tmp_path, body, grace=SHORT_GRACE) as job:
        try:
            assert all(job.exit_codes())
            wait_until(lambda: is_gone(int((tmp_path / "worker").read_text())), timeout=10)
            assert not is_gone(int((tmp_path / "detached").read_text()))
        finally:
            job.release("test-over")


def test_with_no_grace_a_deadlock_is_only_reported(tmp_path):
    def body(rank):
        guard(grace=0)  # replaces the earlier one
        ensure_guard()  # replaces nothing
        deadlock(rank)

    with running(tmp_path, body) as job:
        job.wait_for_output("this is only a report")
        job.wait_for_more(2, "verdicts")
        assert job.running() == [True, True]
    assert "setStorage" in job.output


def test_with_no_grace_a_death_is_only_reported(tmp_path):
    def body(rank):
        if rank == 1:
            raise ValueError("bad batch")
        wait_for("go-on")

    with running(tmp_path, body, grace=0) as job:
        job.ranks[1].join(60)
        job.wait_for_output("this is only a report")
        job.wait_for_more(8, "samples", rank=0)
        job.release("go-on")
        assert job.exit_codes() == [0, 1]
    assert "this is only a report" in job.output


def test_a_standstill_with_no_error_is_reported_once_and_not_ended(tmp_path):
    with running(tmp_path, hang, 3, SHORT_GRACE) as job:
        job.wait_for_output("This is only a report")
        job.wait_for_more(2, "verdicts")
        assert all(job.running())
    assert job.output.count("ranks 0-2: in a collective: recv") == 1
