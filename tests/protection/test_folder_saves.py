"""A folder that several ranks write, without any framework."""

import ctypes
import multiprocessing
import os
import subprocess
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from suresave import CheckpointError, events
from suresave.distributed import coordinator, joinable_save
from suresave.protection import folder_saves
from suresave.protection.protected_run import Run
from suresave.protection.settings import Settings
from tests import rigs
from tests.distributed.jobs import run_ranks

CLONE_NEWNS = 0x20000


@pytest.fixture
def save(tmp_path_factory):
    ledger = str(tmp_path_factory.mktemp("ledger"))

    def save(target, before_writing=lambda: None, **options):
        run = Run(Settings(ledger=ledger, wait_for_space=0))
        homes = [str(target.parent)]
        with folder_saves.staged(
            run, str(target), homes, dist.get_world_size(), **options
        ) as folder:
            before_writing()
            Path(folder.path).mkdir(parents=True, exist_ok=True)
            Path(folder.path, f"rank{dist.get_rank()}").write_text("shard")
        return sorted(os.listdir(target))

    return save


def test_each_rank_returns_to_a_folder_that_holds_all_shards(tmp_path, save):
    def work(rank):
        def wait_for_the_others():
            rigs.wait_until(lambda: rank < 2 or len(list(tmp_path.glob(".*/a/rank*"))) == 2)
            assert not (tmp_path / "a").exists()

        return save(tmp_path / "a", wait_for_the_others), save(tmp_path / "a")

    everything = ["rank0", "rank1", "rank2"]
    assert run_ranks(3, work) == [(everything, everything)] * 3
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("failing", [0, 1])
def test_one_ranks_failure_is_every_ranks_and_the_next_save_works(tmp_path, save, failing):
    def work(rank):
        def fail():
            if rank == failing:
                rigs.wait_until(lambda: list(tmp_path.glob(".*/a/rank*")))
                raise CheckpointError("storage-lost", "The mount is gone.")

        with pytest.raises(CheckpointError, match="The mount is gone") as raised:
            save(tmp_path / "a", fail)
        dist.barrier()
        return raised.value.cause, save(tmp_path / "b")

    assert run_ranks(2, work) == [("storage-lost", ["rank0", "rank1"])] * 2
    assert sorted(os.listdir(tmp_path)) == ["b", "failed-save"]
    assert (tmp_path / "failed-save" / f"rank{1 - failing}").read_text() == "shard"


def test_a_peers_ordinary_exception_is_no_hang(tmp_path, save):
    def work(rank):
        with pytest.raises(Exception, match="division by zero") as raised:
            save(tmp_path / "a", lambda: 1 / (1 - rank))
        return getattr(raised.value, "cause", type(raised.value))

    assert run_ranks(2, work) == ["unclassified", ZeroDivisionError]


def test_a_disk_without_inodes_fails_all_ranks_before_any_writes(small_disk, save):
    disk = small_disk(4, "nr_inodes=1")

    def work(rank):
        with pytest.raises(CheckpointError, match="no inodes left") as raised:
            save(disk / "a", pytest.fail)
        dist.barrier()
        return raised.value.cause

    assert run_ranks(2, work) == ["disk-full"] * 2


def test_a_rank_on_a_disk_of_its_own_commits_there(tmp_path, save):
    rigs.require_root("mount")

    def work(rank):
        if rank:
            assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path], check=True)
        return save(tmp_path / "a"), os.listdir(tmp_path)

    assert run_ranks(2, work) == [(["rank0"], ["a"]), (["rank1"], ["a"])]


def test_a_rank_that_is_two_saves_behind_adds_its_files_and_is_waited_for_again(
    tmp_path, save, monkeypatch
):
    """Rank 0 cannot know that this one runs with suresave, until it has made its first call."""
    monkeypatch.setattr(joinable_save, "_UNENROLLED_PATIENCE_SECONDS", 0)

    def work(rank):
        if rank:
            dist.barrier()
        early = [save(tmp_path / name) for name in "ab"]
        if not rank:
            dist.barrier()
        dist.barrier()
        return [*early, save(tmp_path / "c")]

    both = ["rank0", "rank1"]
    assert run_ranks(2, work) == [[["rank0"], ["rank0"], both], [both] * 3]


def enrol():
    """As an Accelerator does when it is made."""
    joinable_save.enrol()
    dist.barrier()


@pytest.mark.parametrize("all_write", [True, False])
def test_nothing_is_committed_while_a_rank_is_late(tmp_path, save, monkeypatch, all_write):
    for name in (
        "_UNENROLLED_PATIENCE_SECONDS",
        "_NEW_WRITER_PATIENCE_SECONDS",
        "_REMINDER_SECONDS",
    ):
        monkeypatch.setattr(
            coordinator if "REMINDER" in name else joinable_save,
            name,
            0.2 if "REMINDER" in name else 0,
        )
    is_waiting = multiprocessing.Event()

    def work(rank):
        enrol()
        events.listeners.append(lambda e: "Still waiting" in e.message and is_waiting.set())
        if not all_write:  # a rank that has written once is expected to again
            save(tmp_path / "first", dist.barrier)
        if rank:
            assert is_waiting.wait(100)
            assert not (tmp_path / "a").exists()
        return save(tmp_path / "a", all_write=all_write)

    assert run_ranks(2, work) == [["rank0", "rank1"]] * 2


def test_a_rank_that_never_comes_fails_the_save(tmp_path, save, monkeypatch):
    monkeypatch.setattr(coordinator, "SHARE_OF_GROUP_TIMEOUT", 0.001)

    def work(rank):
        enrol()
        if rank == 0:
            with pytest.raises(CheckpointError, match="rank 1 did not make the call"):
                save(tmp_path / "a", all_write=True)

    run_ranks(2, work)
    assert os.listdir(tmp_path) == ["failed-save"]


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_rank_that_has_ended_is_not_waited_for(tmp_path, save, has_failed):
    def work(rank):
        enrol()
        if rank == 0:
            with (
                pytest.raises(CheckpointError, match="ended with an error")
                if has_failed
                else nullcontext()
            ):
                save(tmp_path / "a", all_write=True)
        else:
            with suppress(ZeroDivisionError):
                try:
                    1 / (not has_failed)
                finally:
                    dist.destroy_process_group()

    run_ranks(2, work)
    assert os.listdir(tmp_path) == ["failed-save" if has_failed else "a"]


def test_rank_0_saves_alone_once_the_others_have_gone_on_and_then_waits_again(tmp_path, save):
    def work(rank):
        enrol()
        alone = [save(tmp_path / name, all_write=True) for name in "ab" if rank == 0]
        dist.barrier()
        if rank:
            rigs.wait_until(lambda: list(tmp_path.glob(".*/c/rank0")))
        return [*alone, save(tmp_path / "c")]

    both = ["rank0", "rank1"]
    assert run_ranks(2, work) == [[["rank0"], ["rank0"], both], [both]]
