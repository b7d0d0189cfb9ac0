import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import mounts, scenes
from tests.scenes import names_in

pytestmark = pytest.mark.trainers


@pytest.fixture(scope="module", params=["current", "previous"])
def runs(request, tmp_path_factory):
    """A stock process and a protected one both end in a kill, and each is resumed by the other."""
    environment, home = request.param, tmp_path_factory.mktemp("hf")
    with ExitStack() as stack:
        full, paused = (scenes.disk(stack, home / name, 12) for name in "ab")
        fat = stack.enter_context(mounts.fat32(home))
        (stock_home := home / "stock").mkdir()
        both = "whole", "best", "reused_folder", "tied_by_hand", "contradictory_generation"
        stock = scenes.play_and_kill(
            environment, "hf", *both, "interrupted", cwd=stock_home, protected=False
        )
        stock_after_kill = names_in(stock_home / "interrupted")
        shutil.copytree(stock_home / "interrupted", home / "resumed")
        peft = ["adapter"] if environment == "current" else []
        with scenes.playing(
            *(environment, "hf", *both, *peft, "saved_twice", "resumed", f"saved_twice:{fat}/run"),
            *(f"full_disk_at_the_json:{paused}/run", f"full_disk:{full}/run", "interrupted"),
            cwd=home,
            protected=True,
            options=["--wait-for-space", "3"],
        ) as job:
            job.wait_for("goes on by itself")
            during_pause = names_in(paused / "run")
            (paused / "filler").unlink()
            job.wait_for("HOLDING")
            job.kill()
            protected = scenes.read(job.output)
        after_kill = names_in(home / "interrupted")
        without = scenes.play(environment, "hf", "resumed:interrupted", cwd=home, protected=False)
        yield SimpleNamespace(**locals())


def test_a_rehearsed_run_ends_with_the_same_weights_and_files(runs):
    ours, theirs = runs.protected["whole"], runs.stock["whole"]
    for fact in ("weights", "random", "files"):
        assert ours[fact] == theirs[fact]
    assert names_in(runs.home / "whole") == names_in(runs.stock_home / "whole")
    ours.assert_rehearsed(ours["size"])
    assert "At most 4 will exist" in ours.notices
    assert "protected whole/checkpoint-2 (" in ours.notices


def test_train_kill_and_resume_without_suresave(runs):
    assert runs.stock_after_kill == ["checkpoint-4", "checkpoint-6"]
    assert [name for name in runs.after_kill if not name.startswith(".")] == ["checkpoint-4"]
    assert runs.without["resumed"]["weights"] == runs.stock["whole"]["weights"]


def test_resume_passes_over_a_folder_that_a_stock_run_left_half_written(runs):
    scene = runs.protected["resumed"]
    assert scene["resumed_from"] == "checkpoint-4"
    assert "checkpoint-6 is incomplete" in scene.notices
    assert scene["weights"] == runs.stock["whole"]["weights"]
    assert names_in(runs.home / "resumed") == ["checkpoint-8"]


def test_a_full_disk_leaves_the_last_complete_checkpoint_and_the_new_weights(runs):
    error = runs.protected["full_disk"].error
    assert f"Cannot save {runs.full}/run/checkpoint-6/optimizer.pt: the disk is full" in error
    assert ".suresave-" not in error
    assert names_in(runs.full / "run") == ["checkpoint-4", "failed-save"]
    assert "model.safetensors" in names_in(runs.full / "run/failed-save")


def test_a_disk_that_fills_before_the_trainers_own_json_pauses_the_run(runs):
    assert [name for name in runs.during_pause if not name.startswith(".")] == ["checkpoint-4"]
    scene = runs.protected["full_disk_at_the_json"]
    assert "checkpoint-6/trainer_state.json: the disk is full" in scene.notices
    assert scene["weights"] == runs.stock["whole"]["weights"]
    assert names_in(runs.paused / "run") == ["checkpoint-8"]


def test_the_best_checkpoint_is_kept_loaded_and_known_by_its_real_name(runs):
    ours, theirs = runs.protected["best"], runs.stock["best"]
    assert ours.facts == theirs.facts
    assert ours["stored"] == dict.fromkeys(["checkpoint-4", "checkpoint-8"], "best/checkpoint-4")


def test_rotation_never_takes_the_one_just_written(runs):
    assert runs.stock["reused_folder"]["left"] == ["checkpoint-8"]
    assert runs.protected["reused_folder"]["left"] == ["checkpoint-2"]


def test_a_second_save_of_a_step_keeps_other_files_also_where_folders_cannot_move(runs):
    scene = runs.protected["saved_twice"]
    assert (scene["metric"], scene["left"]) == (7, ["checkpoint-2"])
    assert scene.notices.count("is written file by file") == 1
    expected = sorted([*runs.stock["whole"]["files"], "notes.txt"])
    for folder in (runs.home / "saved_twice", runs.fat / "run"):
        assert names_in(folder / "checkpoint-2") == expected
        assert '"best_metric": 7' in (folder / "checkpoint-2" / "trainer_state.json").read_text()


@pytest.mark.parametrize(
    ("name", "words"),
    [("tied_by_hand", "share memory"), ("contradictory_generation", "temperature")],
)
def test_a_save_that_the_trainer_will_refuse_is_known_at_step_1(runs, name, words):
    assert words in runs.stock[name].error
    rehearsed, _, _ = runs.protected[name].output.partition("Traceback")
    assert "shows that the save will not work" in rehearsed
    assert words in rehearsed
    assert names_in(runs.home / name) in ([], ["failed-save"])


def test_an_adapter_is_rehearsed_at_its_own_size(runs):
    if not runs.peft:
        pytest.skip("that environment has no peft")
    runs.protected["adapter"].assert_rehearsed(runs.protected["adapter"]["size"])


def test_a_kill_or_a_full_disk_at_any_moment_leaves_the_newest_folder_whole(tmp_path, small_disk):
    options = {"cwd": tmp_path, "protected": True, "options": scenes.NO_WAIT}
    played = scenes.play("current", "hf", "whole", f"at_any_moment:{small_disk(12)}/run", **options)
    files = played["whole"]["files"]
    played["at_any_moment"].assert_old_or_new_at_any_moment("checkpoint-2", "checkpoint-4", files)


def test_keep_takes_whole_folders_and_spares_the_best(tmp_path):
    globs = [f"--keep=checkpoint-*/{name}=1" for name in ("model.safetensors", "optimizer.pt")]
    names = "best_without_a_limit", "metric_that_is_not_json"
    played = scenes.play("current", "hf", *names, cwd=tmp_path, protected=True, options=globs)
    assert played["best_without_a_limit"].error is None
    assert names_in(tmp_path / "best_without_a_limit") == ["checkpoint-4", "checkpoint-8"]
    assert "4 saves protected" in played[names[1]].notices

    rehearsed, _, failed = played[names[1]].output.partition("failed-save")
    assert "trainer_state.json cannot hold log_history.score (numpy.float32)" in rehearsed
    assert "not JSON serializable" in failed
    kept = set(names_in(tmp_path / names[1] / "failed-save"))
    assert kept > {"model.safetensors", "optimizer.pt"}


def test_two_ranks_commit_only_when_both_are_done(tmp_path):
    options = {"cwd": tmp_path, "protected": True, "ranks": 2}
    names = "whole", "late_rank_1", "failing_on_rank_1", "interrupted_on_rank_1"
    with scenes.playing("current", "hf", *names, **options) as job:
        job.wait_for("HOLDING")
        folder = tmp_path / "interrupted_on_rank_1"
        job.wait_until(lambda: list(folder.glob(".suresave-*/checkpoint-6/trainer_state.json")))
        job.kill()
        first = scenes.read(job.output)
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(first["whole"]["files"])
    assert "MEANWHILE ['checkpoint-2']" in first["late_rank_1"].output
    assert names_in(tmp_path / "late_rank_1") == ["checkpoint-4", "checkpoint-5"]
    assert "rng_state_1.pth" in names_in(tmp_path / "late_rank_1/checkpoint-4")
    assert "checkpoint-5 lacks the files of rank 1" in first["late_rank_1"].notices
    assert "failed on rank 1: OSError('rank 1 cannot write')" in first["failing_on_rank_1"].error
    assert names_in(tmp_path / "failing_on_rank_1") == ["checkpoint-4", "failed-save"]
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-4"]

    resumed = scenes.play("current", "hf", f"resumed:{folder}", **options)["resumed"]
    assert resumed["weights"] == first["whole"]["weights"]
    assert names_in(folder) == ["checkpoint-8"]
