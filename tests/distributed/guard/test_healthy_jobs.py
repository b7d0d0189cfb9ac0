"""Jobs that look like hangs in some way, and must run to their end."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import suresave
from suresave.distributed import guard, internals
from suresave.storage import activity
from tests import rigs
from tests.distributed.guard.jobs import (
    GRACE,
    LONG,
    free_port,
    mark,
    running,
    step,
    wait_for,
)

pytestmark = [rigs.posix_only, pytest.mark.slow]


def barrier_in_a_handler():
    try:
        raise OSError("no cache yet")
    except OSError:
        mark("waiting")
        dist.barrier()


def assert_survives(folder, slow_work):
    """One rank waits inside a handler all along, so only the other's state prevents a kill."""

    def body(rank):
        if rank == 1:
            barrier_in_a_handler()
        else:
            slow_work()
            dist.barrier()
        step()

    with running(folder, body) as job:
        job.assert_succeeds()


def evaluate_asleep():
    time.sleep(LONG)


def wait_in_the_store():
    with suppress(RuntimeError):
        internals.default_store().wait(["never set"], timedelta(seconds=LONG))


def compute_a_long_backward_pass():
    """All in one native call, and one that looks like a wait for other ranks."""
    weight = torch.ones(600, 600, requires_grad=True)
    began = time.process_time()
    losses = []
    while time.process_time() - began < LONG / 2:  # the way back takes twice as long
        losses.append((weight @ weight)[0, 0].clone())
    torch.stack(losses).sum().backward()


def save_with_torch_to_a_slow_disk():
    class Slow:
        naps = iter([LONG])

        def write(self, data):
            time.sleep(next(self.naps, 0))
            return len(data)

        def flush(self):
            pass

    torch.save(torch.ones(4), Slow())


@pytest.mark.parametrize(
    "slow_work",
    [
        evaluate_asleep,
        wait_in_the_store,
        compute_a_long_backward_pass,
        save_with_torch_to_a_slow_disk,
    ],
)
def test_a_barrier_in_a_handler_may_wait_for_a_peers_slow_work(tmp_path, slow_work):
    assert_survives(tmp_path, slow_work)


def test_peers_that_keep_completing_collectives_are_not_stuck(tmp_path):
    def body(rank):
        pair = dist.new_group([0, 2])
        if rank == 1:
            return barrier_in_a_handler()
        for _ in range(LONG * 4):
            if rank == 0:
                time.sleep(0.25)
            dist.all_reduce(torch.ones(1), group=pair)  # rank 2 is in here at every glance
        return dist.barrier()

    with running(tmp_path, body, 3) as job:
        job.assert_succeeds()


def test_a_pause_for_disk_space_is_no_hang(tmp_path, small_disk):
    disk = small_disk(4)
    filler = rigs.fill(disk)

    def save_and_meet():
        suresave.save(torch.ones(1000), disk / "last.pt", wait_for_space=60)
        dist.send(torch.ones(1), 1)

    def body(rank):
        aside = dist.new_group()
        if rank == 0:
            threading.Thread(target=save_and_meet).start()
            rigs.wait_until(lambda: activity.current() == "waiting for room")
            dist.barrier(aside)
            return
        try:
            raise OSError("not saved yet")
        except OSError:
            dist.recv(torch.ones(1), 0)
        dist.barrier(aside)

    with running(tmp_path, body) as job:
        job.wait_for_output("the disk is full")
        time.sleep(LONG)
        filler.unlink()
        job.assert_succeeds()


def test_errors_and_exits_that_are_caught_end_nothing(tmp_path):
    def body(rank):
        if rank == 1:
            with suppress(SystemExit):
                sys.exit(2)
            try:
                raise RuntimeError("out of memory")
            except RuntimeError:
                sys.excepthook(*sys.exc_info())
            if (child := os.fork()) == 0:
                os._exit(1)
            os.waitpid(child, 0)
        step()
        if rank == 0:
            time.sleep(LONG)

    with running(tmp_path, body) as job:
        job.assert_succeeds()
    assert "suresave:" not in job.output


def test_a_whole_run_inside_an_except_block_is_no_error(tmp_path):
    def body(rank):
        aside = dist.new_group()
        try:
            raise FileNotFoundError("no checkpoint to resume from")
        except FileNotFoundError:
            for _ in range(40):
                time.sleep(0.1)
                step()
            # Both ranks now wait, in different collectives, for something slow to set them free.
            if rank == 0:
                threading.Timer(LONG, dist.send, [torch.ones(1), 1]).start()
            else:
                dist.recv(torch.ones(1), 0)
            dist.barrier(aside)

    with running(tmp_path, body) as job:
        job.assert_succeeds()


@pytest.mark.parametrize("how", ["return", "destroy", "os._exit"])
def test_ranks_may_finish_at_different_times_with_the_host_first(tmp_path, how):
    def body(rank):
        time.sleep([0, 1, LONG][rank])
        if how == "destroy":
            dist.destroy_process_group()
        elif how == "os._exit":
            os._exit(0)

    with running(tmp_path, body, 3) as job:
        job.assert_succeeds()
    assert [line for line in job.output.splitlines() if not line.startswith("[Gloo]")] == []
    assert not list((tmp_path / "tmp").iterdir())


def test_a_rank_that_has_left_the_group_is_not_ended_with_it(tmp_path):
    def body(rank):
        if rank == 0:
            wait_for("left")
            raise ValueError("late")
        dist.destroy_process_group()
        mark("left")
        time.sleep(LONG)

    with running(tmp_path, body) as job:
        assert job.exit_codes() == [1, 0]


@pytest.mark.parametrize("suspended", [[0, 1], [0]])
def test_a_job_may_be_suspended_and_continued(tmp_path, suspended):
    def body(rank):
        if rank == 1:
            return barrier_in_a_handler()
        wait_for("waiting")
        mark("about-to-wait")
        wait_for("continued")
        return dist.barrier()

    with running(tmp_path, body) as job:
        job.time_of("about-to-wait")
        job.send(signal.SIGSTOP, suspended)
        time.sleep(LONG)
        job.send(signal.SIGCONT, suspended)
        job.release("continued")
        job.assert_succeeds()


def test_time_spent_suspended_does_not_count_as_standing_still(tmp_path):
    def body(rank):
        aside = dist.new_group()
        if rank == 0:
            threading.Thread(target=lambda: (wait_for("go-on"), dist.barrier())).start()
            mark("about-to-wait")
        else:
            barrier_in_a_handler()
        dist.barrier(aside)

    with running(tmp_path, body, grace=6 * GRACE) as job:
        job.time_of("about-to-wait", "waiting")
        time.sleep(GRACE)
        job.send(signal.SIGSTOP)
        time.sleep(6 * GRACE)
        job.send(signal.SIGCONT)
        time.sleep(1.5 * GRACE)
        job.release("go-on")
        job.assert_succeeds()


def destroy_in_turn(rank, name):
    """Ranks that drop a FileStore at the same moment can leave its file, also in stock torch."""
    if rank == 0:
        wait_for(f"{name}-1")
    dist.destroy_process_group()
    mark(f"{name}-{rank}")
    wait_for(f"{name}-0")


def guard_threads():
    return [t for t in threading.enumerate() if t.name.endswith(("-guard", "-guard-exchange"))]


def test_groups_may_follow_each_other_on_one_port_or_file(tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"

    def body(rank):
        for number, method in enumerate([address, address, *[f"file://{tmp_path}/store"] * 2]):
            guard._watchdog._exchange.joined.wait()
            destroy_in_turn(rank, f"destroyed-{number}")
            dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2)
            step()
        destroy_in_turn(rank, "destroyed")
        assert not guard_threads()

    with running(tmp_path, body) as job:
        job.assert_succeeds()
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_a_group_may_end_while_its_guard_is_still_connecting(tmp_path, slow_rank):
    port = free_port()
    connect = internals.own_connection

    def connect_slowly():
        """As behind a name server that has dropped a query."""
        store = internals.default_store()
        internals.own_connection = connect
        if slow_rank == 0:
            time.sleep(LONG)
        else:
            wait_for("second-group")
        return store.clone()

    def join(rank):
        address = f"tcp://127.0.0.1:{port}"
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
        step()

    def body(rank):
        guard._watchdog._exchange.joined.wait()
        destroy_in_turn(rank, "ready")
        if rank == slow_rank:
            internals.own_connection = connect_slowly
        join(rank)
        destroy_in_turn(rank, "destroyed")
        if rank == 0:
            assert port not in [each.laddr.port for each in psutil.Process().net_connections()]
        join(rank)
        mark("second-group")
        rigs.wait_until(lambda: len(guard_threads()) == 2)
        step()
        assert guard._watchdog._exchange.joined.wait(60)
        assert not guard._watchdog._exchange._mailbox.statuses("gone")
        step()

    with running(tmp_path, body) as job:
        job.assert_succeeds()


def test_watching_keeps_no_tensor_alive(tmp_path):
    def watched_call():
        tensor = torch.ones(4)
        try:
            raise ValueError(tensor)
        except ValueError:
            time.sleep(dist.get_rank())
            dist.all_reduce(tensor.clone())
        return weakref.ref(tensor)

    def body(rank):
        gc.set_threshold(1 << 30)  # a cycle would go unnoticed otherwise
        reference = watched_call()
        rigs.wait_until(lambda: reference() is None, timeout=10)

    with running(tmp_path, body, grace=20) as job:
        job.assert_succeeds()
