"""Lightning's Trainer is stopped, saves by the clock, and resumes."""

import json

import pytest
import torch

from tests import scenes

pytestmark = pytest.mark.trainers

# These meet what 1.9 does differently: its loops, and its signal handlers.
ALSO_ON_OLDEST = "stops", "kills", "kills_after_step_saves", "slurm"
SCENES = (
    *ALSO_ON_OLDEST,
    *("validations_in_mid_epoch", "killed_in_validation", "swapped_weights", "clock", "diverges"),
    *("early_stopping", "older_experiments", "refusals", "own_resume", "own_handler", "folds"),
    *("folds_in_one_folder", "stages", "tuned", "two_savers", "two_ranks"),
)
KILLED = -9


def play(folders, environment, package, names):
    options = {"cwd": folders.mktemp("fit"), "env": {"LIGHTNING": package}}
    return scenes.play(environment, "lightning_fit", *names, protected=False, **options)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return play(tmp_path_factory, "current", "lightning.pytorch", SCENES)


@pytest.fixture(scope="module", params=["lightning", "pytorch_lightning-1.9"])
def by_release(request, tmp_path_factory):
    if request.param == "lightning":
        return request.getfixturevalue("played")
    return play(tmp_path_factory, "oldest", "pytorch_lightning", ALSO_ON_OLDEST)


def own(step):
    return f"last-suresave-step={step}.ckpt"


def each(scene, fact):
    return [attempt[fact] for attempt in scene["attempts"]]


def work(*attempts):
    """Batches, validations and epochs' ends, without what the script did after fit()."""
    lines = (line for attempt in attempts for line in attempt["trace"])
    return [line for line in lines if not line.startswith(("after", "handler", "from"))]


def assert_as_unbroken(scene):
    assert work(*scene["attempts"]) == work(scene["stock"])
    assert_same_end(scene)


def assert_same_end(scene):
    """The weights, which depend on three schedulers; the last metric; the best checkpoint."""
    assert scene["stock"]["trace"][-1].startswith("after")
    assert scene["attempts"][-1]["trace"][-1] == scene["stock"]["trace"][-1]


def test_stops_anywhere_repeat_and_skip_nothing_and_leave_the_best(by_release):
    scene = by_release["stops"]
    assert each(scene, "code") == [143] * 5 + [0, 0]
    assert_as_unbroken(scene)
    assert each(scene, "files") == [
        [f"version_0/{own(1)}"],
        *(["version_0/best.ckpt", f"version_0/{own(step)}"] for step in (3, 5, 6, 9, 9, 9)),
    ]
    assert not any(trace[-1].startswith("after") for trace in each(scene, "trace")[:5])
    assert "The rest of this epoch is taken from the start of a loader" in scene.notices
    assert "ended at step 9, and is not trained again" in scene.notices


def test_a_stop_at_a_validation_in_mid_epoch_does_not_repeat_it(played):
    scene = played["validations_in_mid_epoch"]
    assert each(scene, "code") == [138, 143, 0]
    assert_as_unbroken(scene)


def test_a_kill_costs_only_the_steps_since_lightnings_own_save(by_release):
    scene = by_release["kills"]
    assert [trace[0] for trace in each(scene, "trace")[:3]] == [f"batch {n} 0" for n in range(3)]
    assert work(scene["attempts"][3]) == []
    assert_same_end(scene)
    assert scene["attempts"][-1]["files"] == [*scene["stock"]["files"], own(9)]

    scene = by_release["kills_after_step_saves"]
    assert scene["attempts"][1]["trace"][0] == "batch 1 2"
    assert_same_end(scene)


def test_a_validation_that_outlasts_the_notice_costs_no_step(played):
    killed, resumed = played["killed_in_validation"]["attempts"]
    assert (killed["code"], killed["files"]) == (KILLED, [f"version_0/{own(3)}"])
    assert (resumed["code"], resumed["trace"][0]) == (0, "batch 1 0")
    assert "ReduceLROnPlateau misses" in played["killed_in_validation"].notices


def test_swapped_weights_are_not_saved_and_those_of_the_end_are(played):
    scene = played["swapped_weights"]
    assert scene["attempts"][0]["files"] == ["version_0/epoch=0-step=3.ckpt"]
    assert work(scene["attempts"][-1]) == []
    assert_same_end(scene)


def test_saves_by_the_clock_leave_the_top_k_and_do_not_pile_up(played):
    scene = played["clock"]
    top = ["version_0/epoch=0-step=3.ckpt", "version_0/epoch=1-step=6.ckpt"]
    assert each(scene, "files") == [
        [*top[:count], f"version_0/{own(step)}"] for count, step in ((1, 5), (2, 7), (2, 9))
    ]
    assert [trace[0] for trace in each(scene, "trace")] == ["batch 0 0", "batch 1 4", "batch 2 2"]


def test_the_last_finite_save_by_the_clock_stays_and_is_resumed_from(played):
    diverged, resumed = played["diverges"]["attempts"]
    assert [f for f in diverged["files"] if "last" in f] == [f"version_0/{own(n)}" for n in (1, 4)]
    assert (resumed["code"], resumed["trace"][0]) == (0, "batch 0 2")


def test_a_run_that_stopped_early_is_not_trained_again(played):
    scene = played["early_stopping"]
    assert work(scene["stock"])[-1] == "end 1"
    assert_as_unbroken(scene)
    assert (scene["after_stock"]["code"], work(scene["after_stock"])) == (0, [])


def test_the_newest_attempt_counts_and_not_the_highest_step(played):
    scene = played["older_experiments"]
    assert scene["resumed"]["trace"][0] == "batch 1 0"
    assert scene["longer"]["trace"][0] == "batch 3 0"
    assert scene["longer"]["files"] == [
        *("version_0/epoch=2-step=9.ckpt", "version_1/epoch=3-step=12.ckpt"),
        f"version_1/{own(12)}",
    ]
    assert scene["fixed"]["trace"][0] == "batch 0 0"


def test_it_never_starts_from_zero_over_what_it_cannot_use(played):
    scene = played["refusals"]
    for name in ("weights_only", "other_model", "damaged"):
        assert (scene[name]["code"], scene[name]["trace"]) == (1, [])
    assert "only the weights" in scene.output
    assert "The shapes differ" in scene.output


def test_a_scripts_own_checkpoint_wins_and_last_finds_that_of_the_stop(played):
    scene = played["own_resume"]
    assert work(*scene["attempts"]) == work(played["stops"]["stock"])
    assert each(scene, "files")[1] == ["out/epoch=0-step=3.ckpt", f"out/{own(5)}", "out/last.ckpt"]
    assert scene["named"]["trace"][0] == "batch 1 0"
    assert f"{own(5)} is from a later step" in scene.notices


def test_a_scripts_handler_runs_and_its_should_stop_skips_nothing(played):
    scene = played["own_handler"]
    assert each(scene, "code") == [143, 0]
    assert scene["attempts"][0]["trace"].count("handler") == 1
    assert_as_unbroken(scene)


@pytest.mark.parametrize("name", ["folds", "folds_in_one_folder", "stages", "tuned"])
def test_each_fit_of_a_script_resumes_from_its_own(played, name):
    scene = played[name]
    assert each(scene, "code") == [143, 0]
    batches = [
        [line for line in work(*attempts) if "batch" in line]
        for attempts in (scene["attempts"], [scene["stock"]])
    ]
    assert batches[0] == batches[1]
    results = [
        [line for line in run["trace"] if line.startswith("after")]
        for run in (scene["attempts"][-1], scene["stock"])
    ]
    assert results[0] == results[1]


def test_slurms_requeue_stays_lightnings_and_the_newer_checkpoint_wins(by_release):
    for name, code, path in (("killed", KILLED, "hpc_ckpt_1.ckpt"), ("stopped", 143, own(5))):
        first, second = by_release["slurm"][name]
        assert first["trace"].count("scontrol requeue 77") == 1
        assert (first["code"], "hpc_ckpt_1.ckpt" in first["files"]) == (code, True)
        assert (second["code"], second["trace"][-1]) == (0, f"from {path}")


def test_the_last_file_of_a_step_is_taken_so_that_no_saver_forgets_its_best(played):
    assert played["two_savers"]["best_epoch"] == 0
    assert_same_end(played["two_savers"])


def test_forked_ranks_with_uneven_validation_stop_together_and_keep_their_best(played):
    assert each(played["two_ranks"], "code") == [143, 0]
    assert_as_unbroken(played["two_ranks"])


def test_under_run_two_ranks_stop_at_one_step_if_only_the_second_is_told(tmp_path):
    options = {
        "at": {"batch 0 2": "SIGTERM"},
        "model": {"rank": 1},
        "devices": 2,
        "strategy": "ddp",
    }
    with scenes.playing(
        *("current", "lightning_fit", "script", json.dumps(options)),
        cwd=tmp_path,
        protected=True,
        env={"LIGHTNING": "pytorch_lightning"},
    ) as job:
        assert job.wait() == 143
        assert "Traceback" not in job.output
    [path] = tmp_path.rglob("last-suresave-*.ckpt")
    trace = (tmp_path / "trace").read_text()
    assert trace.count("batch") == 2 * torch.load(path)["global_step"] < 12
    assert "after" not in trace
