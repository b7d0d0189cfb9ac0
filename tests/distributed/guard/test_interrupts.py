"""Ctrl+C, and the program's own ways with signals."""

import asyncio
import os
import select
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from suresave.distributed.guard import watchdog
from tests.distributed.guard import jobs
from tests.distributed.guard.jobs import (
    ALLOWANCE,
    mark,
    mark_once_blocked,
    running,
    save_slowly,
    step,
    wait_for,
    wait_for_more,
    work_for_ever,
)
from tests.rigs import posix_only, wait_until

pytestmark = [posix_only, pytest.mark.usefixtures("quick_guard")]


def hang(rank):
    mark_once_blocked(rank)
    jobs.hang(rank)


def note_interrupts(rank):
    signal.signal(signal.SIGINT, lambda *_: mark(f"noted-{rank}"))


def press(job, ranks=None):
    job.send(signal.SIGINT, ranks)
    return time.time()


def test_ctrl_c_ends_ranks_that_are_stuck_in_native_code(tmp_path):
    with running(tmp_path, hang, 3, grace=60) as job:
        job.wait_until_blocked()
        job.assert_ends_in_failure(press(job), ALLOWANCE)
        assert 130 in job.exit_codes()
    assert job.output.count("Ending the job: after Ctrl+C") == 1


def test_ctrl_c_ends_a_stuck_job_despite_the_programs_handler_and_a_grace_of_0(tmp_path):
    with running(tmp_path, hang, grace=0, before=note_interrupts) as job:
        job.wait_until_blocked()
        job.assert_ends_in_failure(press(job), ALLOWANCE)


def test_ctrl_c_for_one_stuck_rank_ends_the_busy_ones_too(tmp_path):
    with running(tmp_path, lambda rank: hang(rank) if rank else work_for_ever(), grace=60) as job:
        job.wait_until_blocked([1])
        job.assert_ends_in_failure(press(job, [1]), ALLOWANCE)


def test_ctrl_c_works_when_the_store_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_UNANSWERED_SECONDS", 0.5)
    with running(tmp_path, hang, grace=60) as job:
        job.wait_until_blocked()
        job.send(signal.SIGSTOP, [0])
        wait_until(lambda: psutil.Process(job.ranks[0].pid).status() == psutil.STATUS_STOPPED)
        since = press(job, [1])
        job.ranks[1].join(30)
        assert (job.ranks[1].exitcode, time.time() - since < ALLOWANCE) == (130, True)


def test_a_way_of_stopping_that_hangs_is_ended(tmp_path):
    def body(rank):
        try:
            mark(f"ready-{rank}")
            work_for_ever()
        except KeyboardInterrupt:
            hang(rank)

    with running(tmp_path, body, grace=60) as job:
        job.time_of("ready-0", "ready-1")
        job.assert_ends_in_failure(press(job), ALLOWANCE)


def test_a_program_that_stops_in_its_own_way_gets_the_time_for_it(tmp_path):
    def body(rank):
        if rank == 0:
            mark("ready-0")
            wait_for("noted-0")
            wait_for_more(8, "verdicts")  # the rest of its evaluation
        else:
            mark_once_blocked(rank)
        dist.barrier()
        wait_for(f"noted-{rank}")

    with running(tmp_path, body, before=note_interrupts) as job:
        job.time_of("ready-0")
        job.wait_until_blocked([1])
        press(job)
        job.assert_succeeds()


def saving_and_stuck(rank):
    if rank == 0:
        threading.Thread(target=save_slowly, args=["last.pt"]).start()
    wait_for("saving")
    hang(rank)


def test_after_ctrl_c_a_save_in_flight_is_finished(tmp_path):
    with running(tmp_path, saving_and_stuck) as job:
        job.wait_until_blocked()
        press(job)
        job.wait_for_output("finishes its save first")
        job.release("go-on")
        job.assert_ends_in_failure(time.time(), ALLOWANCE)
    assert torch.equal(torch.load(tmp_path / "last.pt")["weight"], torch.arange(1000))


def test_a_second_ctrl_c_does_not_wait_for_the_save(tmp_path):
    with running(tmp_path, saving_and_stuck, environment={"TORCHELASTIC_RUN_ID": "test"}) as job:
        job.wait_until_blocked()
        press(job)
        job.wait_for_output("finishes its save first")
        job.assert_ends_in_failure(press(job), ALLOWANCE)


def test_the_programs_wakeup_fd_keeps_working_whether_set_before_or_after(tmp_path):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def before(rank):
        if rank == 1:
            signal.signal(signal.SIGUSR1, lambda *_: None)
            signal.set_wakeup_fd(writer)

    async def wait_for_a_signal():
        arrived = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, arrived.set)
        os.kill(os.getpid(), signal.SIGUSR2)
        await asyncio.wait_for(arrived.wait(), 30)

    def body(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
            assert select.select([reader], [], [], 30)[0]
            assert os.read(reader, 9) == bytes([signal.SIGUSR1])
            assert signal.set_wakeup_fd(-1) == writer
        asyncio.run(wait_for_a_signal())
        step()
        hang(rank)

    with running(tmp_path, body, grace=60, before=before) as job:
        job.wait_until_blocked()
        job.assert_ends_in_failure(press(job), ALLOWANCE)  # and the guard still hears Ctrl+C
    os.close(reader)
    os.close(writer)


def test_a_workers_interrupt_is_not_the_ranks(tmp_path):
    def body(rank):
        if rank == 0:
            wait_for("go-on")
        elif os.fork() == 0:
            note_interrupts("worker")
            wait_for("blocked-1")
            os.kill(os.getpid(), signal.SIGINT)
            wait_for("noted-worker")
            os._exit(0)
        else:
            mark_once_blocked(rank)
        dist.barrier()

    with running(tmp_path, body) as job:
        job.time_of("noted-worker")
        job.wait_for_more(15, "samples", rank=1)
        job.release("go-on")
        job.assert_succeeds()
