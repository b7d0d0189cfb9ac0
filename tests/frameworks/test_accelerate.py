from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import scenes
from tests.scenes import names_in

pytestmark = pytest.mark.trainers


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Processes under suresave, which end in a kill, and then one without it."""
    home = tmp_path_factory.mktemp("accelerate")
    with ExitStack() as stack:
        full, stock_full = (scenes.disk(stack, home / name, 6) for name in "ab")
        tight, tight_too = (scenes.disk(stack, home / name, 3) for name in "cd")
        mounted, faulty = (scenes.disk(stack, home / name, 9) for name in "ef")
        (stock_home := home / "stock").mkdir()
        both = "whole", "failing_once", "half_written"
        options = {"cwd": home, "protected": True, "options": scenes.NO_WAIT}
        protected = scenes.play_and_kill(
            *("current", "accelerate", *both, "restarted_numbers", f"full_disk:{full}/run"),
            *(f"room_for_one:{tight}", f"room_for_one_in_one_folder:{tight_too}/run"),
            *("among_other_files", f"among_other_files:{mounted}"),
            *(f"at_any_moment:{faulty}/run", "interrupted"),
            **options,
        )
        scenes.play_and_kill("current", "accelerate", "interrupted_in_one_folder", **options)
        stock = scenes.play_and_kill(
            *("current", "accelerate", *both, f"full_disk:{stock_full}/run"),
            f"resumed:{home}/interrupted",
            *(f"resumed_in_one_folder:{home}/interrupted_in_one_folder", "interrupted"),
            cwd=stock_home,
            protected=False,
        )
        weights = stock["whole"]["weights"]
        yield SimpleNamespace(**locals())


def test_a_rehearsed_run_ends_with_the_same_weights_and_files(runs):
    ours, theirs = runs.protected["whole"], runs.stock["whole"]
    for fact in ("weights", "random", "files", "location"):
        assert ours[fact] == theirs[fact]
    ours.assert_rehearsed(ours["size"])
    assert "At most 3 will exist" in ours.notices
    assert names_in(runs.home / "whole") == ["checkpoints"]
    assert names_in(runs.home / "whole" / "checkpoints") == ["checkpoint_2", "checkpoint_3"]


@pytest.mark.parametrize("name", ["resumed", "resumed_in_one_folder"])
def test_train_kill_and_resume_without_suresave(runs, name):
    assert (runs.stock[name]["resumed_at"], runs.stock[name]["weights"]) == (2, runs.weights)


def test_the_same_kill_leaves_a_stock_run_no_whole_checkpoint(runs):
    checkpoints = runs.stock_home / "interrupted" / "checkpoints"
    assert names_in(checkpoints) == ["checkpoint_2"]
    assert "custom_checkpoint_0.pkl" not in names_in(checkpoints / "checkpoint_2")


def test_a_failed_save_can_be_tried_again(runs):
    assert "already exists" in runs.stock["failing_once"].error
    scene = runs.protected["failing_once"]
    assert (scene["left"], scene["weights"]) == (["checkpoint_0", "checkpoint_1"], runs.weights)


def test_resume_passes_over_a_half_written_folder(runs):
    assert runs.stock["half_written"].error
    scene = runs.protected["half_written"]
    assert "checkpoint_2 is incomplete" in scene.notices
    assert (scene["resumed_at"], scene["weights"]) == (2, runs.weights)


def test_a_full_disk_keeps_the_only_checkpoint(runs):
    assert "checkpoint_1" not in names_in(runs.stock_full / "run" / "checkpoints")
    assert "the disk is full" in runs.protected["full_disk"].error
    assert names_in(runs.full / "run") == ["checkpoints"]
    assert names_in(runs.full / "run" / "checkpoints") == ["checkpoint_1"]


def test_a_disk_with_room_for_one_works_as_it_does_without_suresave(runs):
    numbered, named = runs.protected["room_for_one"], runs.protected["room_for_one_in_one_folder"]
    assert numbered["weights"] == named["weights"] == runs.weights
    assert "is deleted first" in numbered.notices
    assert names_in(runs.tight / "checkpoints") == ["checkpoint_3"]
    assert "file by file, as there is no room for a second copy" in named.notices


def test_a_folder_that_holds_other_files_or_is_a_mount_is_committed_too(runs):
    scene = runs.protected["among_other_files"]
    assert scene.error is None
    assert "file by file" not in scene.notices
    for folder in (runs.home / "among_other_files", runs.mounted):
        assert (folder / "logs" / "train.log").read_text() == "still open"
        assert names_in(folder) == sorted([*runs.stock["whole"]["files"], "logs"])


def test_numbers_that_start_again_are_called_out(runs):
    assert "set project_configuration.iteration to 4" in runs.protected["restarted_numbers"].notices
    checkpoints = runs.home / "restarted_numbers" / "checkpoints"
    assert names_in(checkpoints) == ["checkpoint_0", "checkpoint_3"]


def test_a_kill_or_a_full_disk_at_any_moment_leaves_the_newest_folder_whole(runs):
    scene, files = runs.protected["at_any_moment"], runs.stock["whole"]["files"]
    scene.assert_old_or_new_at_any_moment("checkpoint_0", "checkpoint_1", files)


def test_two_ranks_may_save_together_alone_or_apart(tmp_path):
    names = "whole", "a_folder_for_each_rank", "on_rank_0_alone"
    played = scenes.play("current", "accelerate", *names, cwd=tmp_path, protected=True, ranks=2)
    assert [scene.error for scene in played.values()] == [None] * 3
    last = tmp_path / "whole" / "checkpoints" / "checkpoint_3"
    assert names_in(last, ".pkl")[1:] == ["random_states_0.pkl", "random_states_1.pkl"]
    assert names_in(tmp_path / "a_folder_for_each_rank" / "1") == ["random_states_1.pkl"]
    assert names_in(tmp_path / "on_rank_0_alone") == ["1", "2"]
    assert "model.safetensors" in names_in(tmp_path / "on_rank_0_alone" / "2")


def test_the_advised_keep_leaves_whole_folders(tmp_path):
    options = {"cwd": tmp_path, "protected": True}
    said = scenes.play("current", "accelerate", "named_by_the_script:a", **options)
    assert "pass --keep 'a/step_*=3'" in said["named_by_the_script"].notices
    scenes.play(
        "current", "accelerate", "named_by_the_script:b", options=["--keep=b/step_*=3"], **options
    )
    assert names_in(tmp_path / "b") == ["step_1", "step_2", "step_3"]
    assert names_in(tmp_path / "b/step_1") == names_in(tmp_path / "a/step_1")
