import shutil
import signal

import pytest
import torch

import suresave
from suresave import Best, Every, Last
from suresave.mirror import mirroring
from tests import rigs
from tests.mirror.machines import names_in

LOSSES = {3: 0.1}


def train(folder, mirror, until, **options):
    state = {"extra": {"weight": torch.zeros(3)}}
    keep = [Last(2), Best("loss"), Every(5)]
    with suresave.Checkpointer(folder, state, every=1, keep=keep, mirror=mirror, **options) as run:
        found = names_in(folder)
        for step in range(run.resume() + 1, until + 1):
            state["extra"]["weight"] += step
            run.step(step, metrics={"loss": LOSSES.get(step, 1.0)})
    return steps_of(found), state["extra"]["weight"][0].item()


def steps_of(names):
    return [int(name[5:13]) for name in names]


def test_run_goes_on_elsewhere_and_its_rules_hold_in_the_mirror(tmp_path):
    mirror = tmp_path / "mirror"
    assert train(tmp_path / "a", mirror, 7) == ([], 28)
    assert steps_of(names_in(mirror)) == [3, 5, 6, 7]
    assert train(tmp_path / "b", mirror, 9) == ([3, 7], 45)
    assert steps_of(names_in(mirror)) == [3, 5, 8, 9]
    assert torch.load(mirror / "step-00000009.pt")["extra"]["weight"][0] == 45


def test_mirror_out_of_reach_leaves_the_folder_free(tmp_path):
    with pytest.raises(suresave.CheckpointError, match="Cannot use the mirror"):
        train(tmp_path / "a", tmp_path / "no" / "mirror", 1)
    assert train(tmp_path / "a", None, 1) == ([], 1)


def test_block_fails_if_its_last_checkpoint_is_not_mirrored(tmp_path, small_disk, monkeypatch):
    monkeypatch.setattr(mirroring, "_GIVE_UP_SECONDS", 0.1)
    state = {"extra": {"weight": torch.randn(500_000)}}
    run = suresave.Checkpointer(tmp_path / "a", state, every=1, mirror=small_disk(1) / "m")
    with pytest.raises(suresave.CheckpointError, match="NOT mirrored") as caught, run:
        run.step(1)
    assert (caught.value.cause, names_in(tmp_path / "a")) == ("disk-full", ["step-00000001.pt"])


def test_cell_that_is_run_again_takes_the_mirror_along(tmp_path):
    state = {"extra": {"weight": torch.zeros(3)}}
    suresave.Checkpointer(tmp_path / "a", state, every=1, mirror=tmp_path / "mirror")
    train(tmp_path / "a", tmp_path / "mirror", 1)
    assert names_in(tmp_path / "mirror") == ["step-00000001.pt"]


@pytest.mark.slow
@pytest.mark.parametrize(("disk_mb", "status"), [(20, 0), (1, 1)])
def test_loop_without_a_block_finishes_its_upload_at_exit(tmp_path, small_disk, disk_mb, status):
    mirror = small_disk(disk_mb) / "m"
    source = f"""
        import suresave, suresave.mirror.mirroring, torch
        suresave.mirror.mirroring._GIVE_UP_SECONDS = 0.1
        state = {{"extra": {{"weight": torch.randn(3_000_000)}}}}
        suresave.Checkpointer("a", state, every=1, mirror={str(mirror)!r}).step(1)
        (results := open("results.txt", "w")).write("unflushed")
    """
    result = rigs.run_python(tmp_path, source, expect=status)
    assert ("NOT mirrored" in result.stderr, len(names_in(mirror))) == (bool(status), 1 - status)
    assert (tmp_path / "results.txt").read_text() == "unflushed"


@rigs.posix_only
def test_ranks_that_are_told_to_stop_wait_for_the_upload(tmp_path):
    from tests.distributed.jobs import run_ranks

    def on_each_rank(rank):
        state = {"extra": {"weight": torch.zeros(3)}}
        run = suresave.Checkpointer(tmp_path / "a", state, every=9, mirror=tmp_path / "m")
        with pytest.raises(SystemExit), run:
            signal.raise_signal(signal.SIGTERM)
            run.step(1)
        return names_in(tmp_path / "m")

    assert run_ranks(2, on_each_rank) == [["step-00000001.pt"]] * 2


@rigs.posix_only
def test_ranks_resume_their_shards_from_the_mirror(tmp_path):
    from tests.distributed.jobs import run_ranks

    def on_each_rank(until):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        weight = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
        state = {"extra": {"weight": weight}}
        with suresave.Checkpointer(tmp_path / "a", state, every=1, mirror=tmp_path / "m") as run:
            for step in range((first := run.resume()) + 1, until + 1):
                state["extra"]["weight"] += 1
                run.step(step)
        return first, state["extra"]["weight"].to_local().tolist()

    run_ranks(2, lambda _: on_each_rank(2))
    assert (tmp_path / "m" / "step-00000002" / "__1_0.distcp").exists()
    shutil.rmtree(tmp_path / "a")
    assert run_ranks(2, lambda _: on_each_rank(3)) == [(2, [3, 4]), (2, [5, 6])]
