import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import mounts, scenes
from tests.scenes import names_in

pytestmark = pytest.mark.trainers


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One process under suresave, which ends in a kill, and then one without it."""
    home = tmp_path_factory.mktemp("mmcv")
    with ExitStack() as stack:
        no_links = stack.enter_context(mounts.exfat(home))
        (stock_home := home / "stock").mkdir()
        protected = scenes.play_and_kill(
            *("oldest", "mmcv", "whole", "rotated", f"by_iteration:{no_links}/ours", "interrupted"),
            cwd=home,
            protected=True,
        )
        after_kill = names_in(home / "interrupted")
        scenes.play("oldest", "mmcv", "failing_best", cwd=home, protected=True)
        stock = scenes.play(
            *("oldest", "mmcv", "whole", "rotated", f"by_iteration:{no_links}/stock"),
            *(f"resumed:{home}/interrupted", "failing_best"),
            cwd=stock_home,
            protected=False,
        )
        yield SimpleNamespace(**locals())


def test_a_rehearsed_run_ends_with_the_same_weights_and_random_state(runs):
    ours, theirs = runs.protected["whole"], runs.stock["whole"]
    assert (ours["weights"], ours["random"]) == (theirs["weights"], theirs["random"])
    ours.assert_rehearsed(ours["size"])
    assert "unprotected" not in ours.notices


def test_train_kill_and_resume_without_suresave(runs):
    assert runs.after_kill == ["epoch_2.pth", "latest.pth"]
    assert runs.stock["resumed"]["weights"] == runs.stock["whole"]["weights"]


def test_rotation_leaves_what_stock_leaves(runs):
    left = names_in(runs.home / "rotated")
    assert left == names_in(runs.stock_home / "rotated")
    assert left == ["best_acc_epoch_4.pth", "epoch_3.pth", "epoch_4.pth", "latest.pth"]
    assert os.readlink(runs.home / "rotated" / "latest.pth") == "epoch_4.pth"


def test_the_best_checkpoint_outlives_a_death_in_the_save_of_its_successor(runs):
    def best_in(home):
        return [name for name in names_in(home / "failing_best") if name.startswith("best")]

    assert best_in(runs.stock_home) == []
    assert best_in(runs.home) == ["best_acc_epoch_2.pth"]


def test_latest_is_a_copy_where_there_are_no_links(runs):
    assert "latest.pth" in runs.stock["by_iteration"].error
    assert "is a copy, as no link can be made there" in runs.protected["by_iteration"].notices
    folder = runs.no_links / "ours"
    assert names_in(folder) == ["iter_3.pth", "latest.pth"]
    assert (folder / "latest.pth").read_bytes() == (folder / "iter_3.pth").read_bytes()
