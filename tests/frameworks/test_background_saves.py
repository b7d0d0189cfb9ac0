"""Lightning and the HF Trainer under `--background`, on a disk that works only when waited for."""

import os
import re

import pytest

from tests import scenes
from tests.scenes import names_in

pytestmark = pytest.mark.trainers

FLAGS = ("--background", *scenes.NO_WAIT)


def checkpoints(*steps):
    return [f"checkpoint-{step}" for step in steps]


@pytest.mark.parametrize(
    ("environment", "ranks"), [("current", None), ("previous", None), ("current", 2)]
)
def test_the_trainer_goes_on_and_rotates_and_pushes_after_the_commit(
    environment, ranks, tmp_path, small_disk
):
    disk, other = small_disk(20), small_disk(12)
    moments = [f"at_any_moment:{other}/run"] * (environment == "current" and not ranks)
    played = scenes.play(
        *(environment, "hf", "whole", *moments, "best", "in_the_background"),
        f"full_disk_in_the_background:{disk}/run",
        cwd=tmp_path,
        protected=True,
        ranks=ranks,
        options=FLAGS,
    )
    files = played["whole"]["files"]  # as a callback lists them
    assert "trainer_state.json" in files
    if moments:
        played["at_any_moment"].assert_old_or_new_at_any_moment(*checkpoints(2, 4), files)

    scene = played["in_the_background"]
    assert scene["seen"] == [[], [], checkpoints(2), checkpoints(2, 4)]
    assert scene["pushed"] == [
        [step, f"in_the_background/checkpoint-{step}", True] for step in (2, 4, 6, 8)
    ]
    assert (scene["left"], scene["weights"]) == (checkpoints(4, 8), played["best"]["weights"])
    assert names_in(tmp_path / "in_the_background/checkpoint-8") == files

    failed = played["full_disk_in_the_background"]
    assert re.search(r"run/checkpoint-4/\S+: the disk is full", failed.error)
    assert all(f"RANK {rank} ENDS AT 6" in failed.output for rank in range(ranks or 1))
    assert names_in(disk / "run") == ["checkpoint-2", "failed-save"]


@pytest.mark.parametrize(
    ("environment", "package", "ranks"),
    [
        ("current", "lightning.pytorch", None),
        ("current", "lightning.pytorch", 2),
        ("oldest", "pytorch_lightning", None),
    ],
)
def test_lightning_goes_on_and_rotates_and_links_after_the_commit(
    environment, package, ranks, tmp_path, small_disk
):
    disk = small_disk(9)
    others = [] if ranks else ["whole", f"full_disk:{disk}/run"]
    played = scenes.play(
        *(environment, "lightning", *others, "in_the_background"),
        cwd=tmp_path,
        protected=True,
        ranks=ranks,
        options=FLAGS,
        env={"LIGHTNING": package},
    )
    scene = played["in_the_background"]
    assert scene["seen"][:2] == [[], []]
    assert scene["left"] == ["epoch=3.ckpt", "last.ckpt"]
    assert f"LOADED {8 // (ranks or 1)}" in scene.output
    if environment == "current":  # where `last` is a link, and no second save to wait for
        assert scene["seen"][2:] == [["epoch=0.ckpt", "last.ckpt"], ["epoch=1.ckpt", "last.ckpt"]]
        assert os.readlink(tmp_path / "in_the_background/last.ckpt") == "epoch=3.ckpt"
    if others:
        assert scene["weights"] == played["whole"]["weights"]
        assert "the disk is full" in played["full_disk"].error
        assert names_in(disk / "run") == ["epoch=1.ckpt"]
