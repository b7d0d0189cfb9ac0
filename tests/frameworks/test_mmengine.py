import os
import zipfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import scenes
from tests.scenes import names_in

pytestmark = pytest.mark.trainers


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One process under suresave, which ends in a kill, and then one without it."""
    home = tmp_path_factory.mktemp("mmengine")
    with ExitStack() as stack:
        tight, stock_tight = (scenes.disk(stack, home / name, 3) for name in "ab")
        (stock_home := home / "stock").mkdir()
        both = "whole", "rotated", "failing_best", "remote"
        protected = scenes.play_and_kill(
            *("current", "mmengine", *both, f"room_for_one:{tight}", "interrupted"),
            cwd=home,
            protected=True,
            options=scenes.NO_WAIT,
        )
        after_kill = names_in(home / "interrupted", ".pth")
        pointer = (home / "interrupted" / "last_checkpoint").read_text()
        stock = scenes.play_and_kill(
            *("current", "mmengine", *both, f"room_for_one:{stock_tight}"),
            *(f"resumed:{home}/interrupted", "interrupted"),
            cwd=stock_home,
            protected=False,
        )
        yield SimpleNamespace(**locals())


def test_a_rehearsed_run_ends_with_the_same_weights_and_random_state(runs):
    ours, theirs = runs.protected["whole"], runs.stock["whole"]
    assert (ours["weights"], ours["random"]) == (theirs["weights"], theirs["random"])
    ours.assert_rehearsed(ours["size"])
    assert "At most 4 will exist" in ours.notices
    assert "unprotected" not in ours.notices


def test_train_kill_and_resume_without_suresave(runs):
    assert names_in(runs.stock_home / "interrupted", ".pth") == []
    assert runs.after_kill == [os.path.basename(runs.pointer)] == ["epoch_2.pth"]
    assert runs.stock["resumed"]["weights"] == runs.stock["whole"]["weights"]


def test_rotation_leaves_what_stock_leaves(runs):
    left = names_in(runs.home / "rotated", ".pth")
    assert left == names_in(runs.stock_home / "rotated", ".pth")
    assert left == ["best_val_score_epoch_4.pth", "epoch_3.pth", "epoch_4.pth"]
    pointer = runs.home / "rotated" / "last_checkpoint"
    assert pointer.read_text() == str(runs.home / "rotated" / "epoch_4.pth")
    assert "grows by" not in runs.protected["rotated"].notices


def test_the_best_checkpoint_stays_when_its_successor_fails(runs):
    def best_in(home):
        return [name for name in names_in(home / "failing_best") if name.startswith("best")]

    assert "cannot be saved" in runs.protected["failing_best"].error
    assert best_in(runs.stock_home) == []
    assert best_in(runs.home) == ["best_val_score_epoch_2.pth"]


def test_a_disk_with_room_for_one_works_as_it_does_without_suresave(runs):
    assert runs.stock["room_for_one"].error is runs.protected["room_for_one"].error is None
    assert runs.protected["room_for_one"].notices.count("is deleted first") == 1
    assert names_in(runs.tight / "tight") == ["epoch_4.pth"]
    assert zipfile.ZipFile(runs.tight / "tight" / "epoch_4.pth").testzip() is None


def test_a_remote_back_end_gets_its_bytes(runs):
    assert runs.protected["remote"].facts == {"path": "store://a.pth", "head": "PK"}
