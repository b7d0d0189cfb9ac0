"""The agreement itself: with many clients of one real store, and with real ranks."""

import errno
import multiprocessing
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from suresave import CheckpointError, events
from suresave.distributed import coordinator, internals, joinable_save, lockstep
from suresave.distributed.coordinator import Coordinator
from suresave.distributed.job_store import JobStore
from suresave.distributed.joinable_save import JoinableSaves
from suresave.distributed.lockstep import CollectiveLockstep, Lockstep
from suresave.errors import StorageError
from tests import rigs
from tests.checkpointer import needs_checkpointer
from tests.distributed.guard.jobs import free_port
from tests.distributed.jobs import CountingStore, run_ranks

pytestmark = pytest.mark.skipif(
    not hasattr(dist, "HashStore"), reason="torch for Windows has no HashStore"
)


@pytest.fixture
def simulate():
    """Makes a coordinator for each of these clients of a store."""
    made = []

    def simulate(stores):
        made.extend(Coordinator(JobStore(s), rank, len(stores)) for rank, s in enumerate(stores))
        return made

    yield simulate
    for each in made:
        each.leave()


@pytest.fixture
def promptly(monkeypatch):
    monkeypatch.setattr(lockstep, "_ABSENCE_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(coordinator, "_REMINDER_SECONDS", 0.5)


def full_disk():
    error = StorageError("disk-full", "Cannot save a.pt: the disk is full.\nMake room.")
    error.errno = errno.ENOSPC
    return error


def fail_with(error):
    raise error


def raised_by(function, *arguments):
    with pytest.raises(Exception) as raised:
        function(*arguments)
    return raised.value


def assert_is_rank_1s_full_disk(error):
    assert (type(error), error.cause, error.errno) == (StorageError, "disk-full", errno.ENOSPC)
    assert str(error) == f"On rank 1: {full_disk()}"
    assert error._brief == "On rank 1: Cannot save a.pt: the disk is full."


def count_ranks(ranks):
    return ranks.all_decide("count", lambda: 1, sum)


def save(saves, path="a", write=lambda: None):
    """The ranks that took no part, as rank 0 knows them."""
    assert saves.join(path, lambda: "staging") == "staging"
    try:
        write()
        absent = saves.finish(all_write=True)
        saves.commit(lambda: None, lambda: None)
    except Exception as error:
        saves.fail(error)
        raise
    return absent


def test_a_single_process_needs_no_store_and_no_thread():
    threads, error = threading.active_count(), full_disk()
    alone = Lockstep(coordinator.current())
    assert (alone.agree(2), count_ranks(alone), alone.is_first("a")) == (2, 1, True)
    assert raised_by(alone.all_decide, "fail", lambda: fail_with(error), sum) is error
    assert save(joinable_save.enrol()) == []
    assert threading.active_count() <= threads
    alone.leave(linger=True)


@needs_checkpointer
class TestManyClients:
    @pytest.fixture
    def stores(self):
        store = dist.HashStore()
        return [CountingStore(store) for _ in range(16)]

    @pytest.fixture
    def ranks(self, stores, simulate):
        return list(map(Lockstep, simulate(stores)))

    def test_a_step_costs_each_rank_one_operation(self, stores, ranks):
        for _ in range(50):
            assert {each.agree(0) for each in ranks} == {0}
        assert {store.calls.total() for store in stores} == {50}

    @pytest.mark.parametrize("seed", range(20))
    def test_all_hear_of_a_proposal_in_the_same_round_however_far_apart_they_are(self, seed, ranks):
        rng, heard, rounds = random.Random(seed), {}, Counter()
        while len(heard) < len(ranks):
            each = rng.choice([each for each in ranks if each.rank not in heard])
            decided = each.agree(2 if each.rank == 5 and rounds[5] >= 3 else 0)
            rounds[each.rank] += 1
            if decided:
                heard[each.rank] = rounds[each.rank]
        assert len(set(heard.values())) == 1

    def test_barriers_leave_no_pile_of_keys(self, stores, ranks):
        def work(each):
            return [each.all_decide("count", lambda: each.rank, sum) for _ in range(10)]

        with ThreadPoolExecutor(len(ranks)) as pool:
            assert list(pool.map(work, ranks)) == [[120] * 10] * 16
        assert stores[0].num_keys() <= 6


def test_ranks_join_a_save_with_the_operations_of_torch_2_0(simulate):
    store = CountingStore(dist.HashStore(), hidden=("append", "check", "compare_set"))
    ranks = list(map(JoinableSaves, simulate([store] * 3)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(save, ranks)) == [[]] * 3


@rigs.linux_only
@needs_checkpointer
class TestLockstep:
    def test_values_of_any_size_go_both_ways(self):
        def job(rank):
            own = random.Random(rank).randbytes(9 << 20)
            both = Lockstep(coordinator.current()).all_decide("swap", lambda: own, list)
            return both == [random.Random(each).randbytes(9 << 20) for each in (0, 1)]

        assert run_ranks(2, job) == [True, True]

    def test_one_ranks_failure_keeps_its_class_and_errno_on_all(self):
        def job(rank):
            ranks = Lockstep(coordinator.current())
            error = raised_by(
                ranks.all_decide, "save", lambda: rank and fail_with(full_disk()), sum
            )
            assert_is_rank_1s_full_disk(error)
            return count_ranks(ranks)

        assert run_ranks(2, job) == [2, 2]

    @pytest.mark.parametrize("how", ["collective", "round", "leave"])
    def test_a_rank_that_has_gone_on_is_named(self, how, promptly):
        def job(rank):
            ranks = Lockstep(coordinator.current())
            said = str(raised_by(count_ranks, ranks)) if rank == 0 else ""
            go_on = {"collective": dist.barrier, "round": lambda: ranks.agree(0)}
            go_on.get(how, lambda: ranks.leave(linger=False))()
            return said

        words = "Cannot count: rank 1 did not make the call, and the job went on without it."
        assert run_ranks(2, job)[0].startswith(words)

    def test_a_late_rank_is_waited_for_whatever_other_groups_do(self, promptly):
        is_waiting = multiprocessing.Event()

        def job(rank):
            ranks, aside = Lockstep(coordinator.current()), dist.new_group()
            events.listeners.append(
                lambda e: "for rank 1 to count" in e.message and is_waiting.set()
            )
            if rank == 1:
                dist.barrier(aside, async_op=True)
                assert is_waiting.wait(100)
            return count_ranks(ranks)

        assert run_ranks(2, job) == [2, 2]

    def test_it_outlives_the_process_group_and_keeps_the_store_running(self):
        address = f"tcp://127.0.0.1:{free_port()}"

        def job(rank):
            dist.destroy_process_group()  # the test itself holds the first one's store
            dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
            ranks = Lockstep(coordinator.current())
            dist.barrier()
            dist.destroy_process_group()
            count = count_ranks(ranks)
            ranks.leave(linger=True)
            return count

        assert run_ranks(2, job) == [2, 2]

    def test_a_lost_store_is_named(self, simulate):
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ranks = Lockstep(simulate([dist.TCPStore("127.0.0.1", server.port)] * 2)[1])
        del server
        error = raised_by(count_ranks, ranks)
        assert (error.cause, ranks.is_first("a")) == ("rank-hang", False)
        assert str(error).startswith("Cannot count: the job's store is gone")

    def test_all_users_share_one_thread_which_ends_with_the_group(self):
        def threads():
            return [each.name for each in threading.enumerate() if "suresave" in each.name]

        def job(rank):
            first, second = Lockstep(coordinator.current()), Lockstep(coordinator.current())
            assert (first.agree(1), second.agree(0), save(joinable_save.enrol())) == (1, 0, [])
            during = threads()
            dist.destroy_process_group()
            return during.count("suresave-coordinator"), threads().count("suresave-coordinator")

        assert run_ranks(2, job) == [(1, 0)] * 2


@rigs.linux_only
class TestJoinableSaves:
    def test_rank_0_learns_who_took_no_part(self):
        def job(rank):
            saves = joinable_save.enrol()
            dist.barrier()
            absent = save(saves) if rank != 1 else None
            dist.barrier()
            return absent, save(saves, "b")

        assert run_ranks(3, job) == [([1], []), (None, []), ([], [])]

    def test_one_ranks_failure_keeps_its_class_and_errno_on_the_others(self):
        def job(rank):
            error = raised_by(
                save, joinable_save.enrol(), "a", lambda: rank and fail_with(full_disk())
            )
            if rank == 0:
                assert_is_rank_1s_full_disk(error)
            return str(error)

        assert run_ranks(2, job)[1] == str(full_disk())

    def test_the_others_stop_asking_before_the_stores_host_goes(self):
        def job(rank):
            saves = joinable_save.enrol()
            dist.barrier()
            if rank == 0:
                dist.destroy_process_group()
                return saves._channel.contributors("left")
            return rigs.wait_until(lambda: not saves._channel.is_open)

        assert run_ranks(2, job) == [{0, 1}, True]


@rigs.linux_only
class TestCollectiveLockstep:
    @staticmethod
    def begin():
        ranks = CollectiveLockstep(torch.device("cpu"))
        dist.barrier()
        ranks.count_protected()
        return ranks

    @staticmethod
    def together(ranks, action=lambda: None):
        with ranks.together():
            action()

    @pytest.mark.parametrize("has_store", [True, False])
    def test_numbers_and_a_deferred_failure_reach_all_ranks(self, has_store, monkeypatch):
        monkeypatch.setattr(internals, "has_real_store", lambda: has_store)

        def job(rank):
            ranks, own = self.begin(), full_disk()
            numbers = ranks.highest(rank, -rank), ranks.total(rank + 1)
            with ranks.deferring():
                rank and fail_with(own)
            error = raised_by(self.together, ranks)
            if rank == 0:
                assert_is_rank_1s_full_disk(error)
            return numbers, error is own, str(own) == str(full_disk())

        assert run_ranks(2, job) == [(([1, 0], [3]), bool(rank), True) for rank in (0, 1)]

    def test_an_error_that_cannot_be_pickled_is_told_in_words(self):
        def job(rank):
            own = ValueError("no", threading.Lock())
            error = raised_by(self.together, self.begin(), lambda: rank and fail_with(own))
            return type(error), str(error)[:42]

        on_rank_0, on_rank_1 = run_ranks(2, job)
        assert on_rank_0 == (CheckpointError, "The save failed on rank 1: ValueError('no'")
        assert on_rank_1[0] is ValueError

    def test_no_collective_is_begun_unless_all_ranks_run_with_suresave(self):
        def job(rank):
            if rank == 0:
                return dist.barrier()
            ranks, begun = self.begin(), internals.collectives_begun()
            self.together(ranks)
            assert type(raised_by(self.together, ranks, lambda: 1 / 0)) is ZeroDivisionError
            return ranks.are_all_protected, internals.collectives_begun() == begun

        assert run_ranks(2, job) == [None, (False, True)]
