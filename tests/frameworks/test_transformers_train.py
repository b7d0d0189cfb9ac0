from functools import cache

import pytest

from tests import scenes, trainers

pytestmark = pytest.mark.trainers

SCENES = {
    "current": (
        "stops by_epoch random_data stock_resume long_evaluation clock only_the_best "
        "early_stopping only_the_model subclass no_saves jit adapter experts requests stages "
        "time_limit own_loop two_ranks zero fsdp"
    ),
    "previous": "stops only_the_best",
}
on_both = pytest.mark.parametrize("environment", SCENES)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    @cache
    def play(environment):
        script, home = scenes.SCRIPTS / "hf_lives.py", tmp_path_factory.mktemp("lives")
        options = {"cwd": home, "protected": False, "env": {"GLOO_SOCKET_IFNAME": "lo"}}
        with trainers.Job(environment, script, *SCENES[environment].split(), **options) as job:
            for name in SCENES[environment].split():  # each has the time limit to itself
                job.wait_for(f"=== {name}\n")
            assert job.wait() == 0
            return scenes.read(job.output)

    return lambda name, environment="current": play(environment)[name]


def unbroken(scene):
    """Only lives that ended with 0 came to the code after train(), each with stock's result."""
    assert len(scene["stock"]["end"]) == 1, scene["stock"]["said"]
    assert set(scene["lives"][-1]["codes"]) == {0}, scene["lives"][-1]["said"]
    for life in scene["lives"]:
        assert life["end"] == ([] if any(life["codes"]) else scene["stock"]["end"]), life["said"]
    return scene["lives"]


def course(scene):
    """Each life's exit code, and the steps that it trained."""
    return [(life["codes"][0], life["steps"]) for life in unbroken(scene)]


def refusal(life):
    assert (life["codes"], life["steps"]) == ([1], [])
    return life["said"]


@on_both
def test_a_stop_loses_no_step_and_a_finished_run_trains_none(played, environment):
    scene = played("stops", environment)
    assert course(scene) == [
        (143, [1]),
        (138, [2, 3, 4]),
        (143, [5, 6]),
        (-9, [7, 8, 9]),
        (143, [9, 10]),
        (0, []),
    ]
    assert [step for step, _ in scene["stock"]["end"][0]["evaluations"]] == [0, 4, 8, 10]
    assert "finished at step 10" in scene["lives"][-1]["said"]
    assert "single sample" not in scene["lives"][-1]["said"]


def test_a_signal_in_an_epochs_save_or_evaluation_costs_no_further_step(played):
    expected = [(143, [1, 2, 3, 4]), (143, [5, 6]), (143, [7, 8]), (0, [9, 10])]
    assert course(played("by_epoch")) == expected


def test_a_sampler_and_a_collator_that_draw_get_the_same_numbers(played):
    assert [steps[-1] for _, steps in course(played("random_data"))] == [1, 5, 9, 10]


def test_the_trainer_resumes_from_a_stop_without_suresave(played):
    assert course(played("stock_resume")) == [(0, [7, 8, 9, 10])]


def test_a_long_evaluation_is_cut_short_and_repeated_after_the_resume(played):
    scene = played("long_evaluation")
    first, second = unbroken(scene)
    assert (first["saved"], second["end"][0]["best"]) == ([4], "checkpoint-4")
    assert first["evaluated"].count(4) < second["evaluated"].count(4) == 6


def test_saves_by_the_clock_neither_push_out_the_best_nor_become_it(played):
    first, second = unbroken(played("clock"))
    assert (first["saved"], second["steps"], second["saved"]) == ([4, 6], [7, 8, 9, 10], [4, 10])
    assert second["end"][0]["best"] == "checkpoint-4"


@on_both
def test_a_run_that_saves_only_its_best_keeps_that_and_its_last(played, environment):
    lives = unbroken(played("only_the_best", environment))
    assert [life["saved"] for life in lives] == [[4, 7], [4, 10], [4, 10]]
    assert lives[-1]["steps"] == []


def test_early_stopping_keeps_its_count_and_stays_stopped(played):
    assert course(played("early_stopping")) == [(143, [1, 2, 3, 4, 5]), (0, [6]), (0, [])]


def test_a_run_that_a_time_limit_has_ended_goes_on(played):
    assert played("time_limit")["second"]["steps"] == [7]


def test_with_save_only_model_a_stop_saves_all_and_a_kill_is_not_resumed(played):
    scene = played("only_the_model")
    assert [len(steps) for _, steps in course(scene)] == [4, 6, 0]
    assert "With save_only_model" in scene["lives"][0]["said"]
    assert "without the optimizer's state" in refusal(scene["refused"])


@pytest.mark.parametrize("name", ["subclass", "jit", "adapter", "experts"])
def test_other_trainers_and_models_stop_and_resume_alike(played, name):
    assert course(played(name)) == [(143, [1, 2, 3]), (0, list(range(4, 11)))]


def test_a_trainer_that_saves_nothing_gets_the_signals_stock_effect(played):
    (life,) = played("no_saves")["lives"]
    assert (life["codes"], life["saved"], life["end"]) == ([-15], [], [])


def test_the_scripts_own_checkpoint_wins_and_false_asks_for_nothing(played):
    scene = played("requests")
    assert scene["first"]["steps"] == [1, 2, 3, 4, 5, 6]  # it passed True, in an empty folder
    assert scene["named"]["steps"] == [5]
    assert scene["damaged"]["steps"] == [6]
    assert "Passing over requests/checkpoint-6" in scene["damaged"]["said"]


def test_checkpoints_of_another_model_or_adapter_stop_it(played):
    for life in (played("requests")["other"], played("adapter")["refused"]):
        assert "does not fit the model" in refusal(life)


def test_each_call_of_train_resumes_only_from_its_own_checkpoints(played):
    scene = played("stages")
    assert course(scene) == [(143, [1, 2, 3, 4, 5, 1, 2]), (0, [3, 4]), (0, [])]
    assert "trains into it more than once" in refusal(scene["refused"])


def test_a_subclass_with_a_loop_of_its_own_does_not_start_over(played):
    assert "a training loop of its own" in refusal(played("own_loop")["refused"])


@pytest.mark.parametrize("name", ["two_ranks", "zero", "fsdp"])
def test_two_ranks_stop_at_one_step_when_only_one_is_told(played, name):
    scene = played(name)
    *stopped, last = lives = unbroken(scene)
    assert [step for life in lives for step in life["steps"]] == scene["stock"]["steps"]
    assert last["steps"]
    for life, code in zip(stopped, (143, 138), strict=False):
        assert (life["codes"], life["saved"][-1]) == ([code, code], life["steps"][-1])
