"""Each run has three epochs of four batches, and keeps two checkpoints."""

import pytest

from tests import scenes

pytestmark = pytest.mark.trainers


def play(environment, framework, home):
    return scenes.play(environment, f"{framework}_resume", cwd=home, protected=False)


@pytest.fixture(scope="module")
def mmengine(tmp_path_factory):
    home = tmp_path_factory.mktemp("mmengine")
    return play("current", "mmengine", home) | {"home": home}


@pytest.fixture(scope="module")
def mmcv(tmp_path_factory):
    return play("oldest", "mmcv", tmp_path_factory.mktemp("mmcv"))


@pytest.fixture(params=["mmengine", "mmcv"])
def runs(request):
    return request.getfixturevalue(request.param)


def files(run):
    return [name for name in run["files"] if name != "latest.pth"]


def test_a_stop_in_mid_epoch_waits_for_the_optimizer_and_passes_for_no_epoch(runs):
    run = runs["stop_first"]
    assert (run["codes"], run["steps"]) == ([143], [1, 2, 3, 4, 5, 6])
    assert (files(run), run["pointer"]) == (["epoch_1.pth", "iter_6.pth"], ["iter_6.pth"])
    assert "weights" not in run.facts


def test_resumes_lose_no_step_and_repeat_none(runs):
    assert runs["stop_at_the_last_batch"]["steps"] == [7, 8]
    assert files(runs["stop_at_the_last_batch"]) == ["epoch_1.pth", "iter_8.pth"]
    assert runs["stop_resumed"]["steps"] == [9, 10, 11, 12]
    for fact in ("weights", "files", "pointer"):
        assert runs["stop_resumed"][fact] == runs["epochs"][fact]


def test_the_same_by_iteration(runs):
    assert files(runs["iter_first"]) == ["iter_3.pth", "iter_5.pth"]
    assert runs["iter_with_a_regular_save"]["steps"] == [6]
    assert files(runs["iter_with_a_regular_save"]) == ["iter_3.pth", "iter_6.pth"]
    assert runs["iter_resumed"]["steps"] == [7, 8, 9, 10, 11, 12]
    for fact in ("weights", "files", "pointer"):
        assert runs["iter_resumed"][fact] == runs["iters"][fact]


@pytest.mark.parametrize("name", ["stop", "iter"])
def test_a_finished_run_is_not_trained_again(runs, name):
    run = runs[f"{name}_finished"]
    assert (run["codes"], run["steps"]) == ([0], [])
    assert run["weights"] == runs[f"{name}_resumed"]["weights"]


def test_another_model_or_none_usable_stops_it(runs):
    assert "does not fit the model" in runs["stop_another_model"].error
    assert "is not usable" in runs["start_none_usable"].error
    assert runs["stop_another_model"]["steps"] == runs["start_none_usable"]["steps"] == []


def test_saves_by_the_clock_do_not_pile_up_nor_change_the_result(runs):
    assert files(runs["clock_killed"]) == ["epoch_1.pth", "iter_6.pth"]
    assert "Passing over" in runs["clock_resumed"].notices
    assert runs["clock_resumed"]["steps"][0] == 5
    assert files(runs["clock_resumed"]) == ["epoch_1.pth", "epoch_2.pth", "iter_10.pth"]
    for fact in ("weights", "files"):
        assert runs["clock_last"][fact] == runs["epochs"][fact]


def test_the_last_finite_one_stays_and_is_taken(runs):
    assert files(runs["nan_first"]) == ["epoch_1.pth", "epoch_2.pth", "iter_6.pth", "iter_9.pth"]
    assert runs["nan_resumed"]["steps"] == [7]


def test_the_scripts_own_resume_wins_and_its_file_stays(runs):
    assert runs["own_asks"]["steps"] == [5]
    assert runs["own_names_ours"]["steps"][0] == 6
    assert "iter_5.pth" in files(runs["own_names_ours"])


def test_pretrained_weights_are_only_the_start(runs):
    assert runs["start_weights"]["steps"][0] == 1
    assert runs["start_resumed"]["steps"] == [5]


def test_two_ranks_stop_at_one_step_though_one_got_the_signal(runs):
    first = runs["pair_first"]
    assert first["codes"] == [143, 143]
    assert first["pointer"] == [f"iter_{first['steps'][-1]}.pth"]
    assert first["steps"] + runs["pair_resumed"]["steps"] == list(range(1, 13))
    assert runs["pair_resumed"]["weights"] == runs["ranks"]["weights"]


def test_an_average_of_the_weights_survives_a_stop(runs):
    assert runs["ema_resumed"]["steps"][0] == 7
    assert runs["ema_resumed"]["weights"] == runs["averaged"]["weights"]


def test_mmengine_gets_its_log_past_weights_only_and_nothing_else(mmengine):
    runs = mmengine
    assert "will refuse" not in runs["stop_first"].notices
    assert "the attribute '__init__'" in runs["getattr"].error
    assert "posix.mkdir" in runs["foreign"].error
    assert not (runs["home"] / "ran").exists()
