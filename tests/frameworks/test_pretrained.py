"""save_pretrained of transformers, and in the current environment also of diffusers and PEFT."""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import scenes

pytestmark = pytest.mark.trainers

AS_STOCK = "files", "places", "pushed", "deleted_first", "under_trainers", "beside_a_trainer"
SCENES = "killed", "working_directory", "shards_over_one_file", *AS_STOCK
ON_A_SMALL_DISK = "full_disk", "one_copy", "larger_than_the_disk"


@pytest.fixture(scope="module", params=["current", "previous"])
def runs(request, tmp_path_factory):
    environment = request.param
    kinds = ["transformers", *(["diffusers", "pipeline", "peft"] * (environment == "current"))]
    with ExitStack() as stack:

        def play(**options):
            home = tmp_path_factory.mktemp("pretrained")
            small = (f"{n}:{scenes.disk(stack, home / n, 8)}/model" for n in ON_A_SMALL_DISK)
            names = (*small, *SCENES)
            return scenes.play(environment, "pretrained", *names, cwd=home, **options)

        stock = play(protected=False)
        protected = play(protected=True, options=scenes.NO_WAIT)
        yield SimpleNamespace(kinds=kinds, stock=stock, protected=protected)


def test_a_kill_between_two_files_leaves_the_old_model_and_no_mix(runs):
    assert runs.stock["killed"].facts == {kind: [-9, "mix", True] for kind in runs.kinds}
    assert runs.protected["killed"].facts == {kind: [-9, "old", True] for kind in runs.kinds}


def test_a_full_disk_leaves_the_old_model_and_names_the_cause(runs):
    assert all(model != "old" for _, model, _ in runs.stock["full_disk"].facts.values())
    scene = runs.protected["full_disk"]
    assert scene.facts == {kind: [1, "old", True] for kind in runs.kinds}
    errors = re.findall(r"RAISED Cannot save (\S+): the disk is full", scene.output)
    assert len(errors) == len(runs.kinds)
    assert not any(".suresave-" in path for path in errors)


@pytest.mark.parametrize("name", AS_STOCK)
def test_the_result_is_that_of_a_stock_save(runs, name):
    ours, theirs = runs.protected[name], runs.stock[name]
    assert theirs.error is None, theirs.output
    assert ours.facts == theirs.facts
    assert "A crash during" not in ours.notices


def test_the_comparisons_hold_what_they_should(runs):
    _, files, _ = runs.protected["files"]["fewer_shards"]
    assert len([name for name in files if "-of-" in name]) == 2
    assert runs.protected["places"]["link"] == [True, "new"]
    assert "pushed/transformers/config.json" in runs.protected["pushed"]["transformers"][1]
    assert runs.protected["pushed"]["offline"] == "new"
    assert "Configuration saved in places/logged/config.json" in runs.protected["places"]["logged"]


def test_the_working_directory_stays_in_place_and_the_risk_is_said(runs):
    scene = runs.protected["working_directory"]
    assert scene.facts == runs.stock["working_directory"].facts
    assert "are moved in one by one" in scene.notices


def test_an_earlier_single_file_does_not_hide_the_new_shards(runs):
    ours, theirs = runs.protected["shards_over_one_file"], runs.stock["shards_over_one_file"]
    assert (theirs["model"], ours["model"]) == ("mix", "new")
    assert set(ours["names"]) ^ set(theirs["names"]) == {
        "model.safetensors",
        "model.safetensors.superseded",
    }
    assert "It is renamed to model.safetensors.superseded" in ours.notices


def test_with_room_for_one_copy_it_warns_and_works(runs):
    scene = runs.protected["one_copy"]
    assert scene.facts == runs.stock["one_copy"].facts == {"model": "new"}
    assert "as there is no room for a second copy" in scene.notices


def test_the_old_model_does_not_give_way_to_one_that_cannot_fit(runs):
    ours, theirs = runs.protected["larger_than_the_disk"], runs.stock["larger_than_the_disk"]
    assert (theirs["model"], ours["model"]) == ("refused", "old")
    assert "the disk is full" in ours.error


def test_a_kill_at_any_moment_leaves_no_mix(tmp_path, small_disk):
    names = "at_any_moment", f"at_any_moment_in_a_mount:{small_disk(8)}"
    played = scenes.play("current", "pretrained", *names, cwd=tmp_path, protected=True)
    whole = {("old", "old", True), ("new", "new", True)}
    assert set(map(tuple, played["at_any_moment"]["outcomes"])) == whole
    gaps = {("refused", "old", True), ("refused", "new", True)}
    assert set(map(tuple, played["at_any_moment_in_a_mount"]["outcomes"])) == whole | gaps


def test_a_pause_strict_and_the_summary(tmp_path, small_disk):
    tight, paused = small_disk(8), small_disk(8)
    names = f"one_copy:{tight}/model", "working_directory", "twice", f"full_at_the_index:{paused}/m"
    options = {"cwd": tmp_path, "protected": True, "options": ["--strict"]}
    with scenes.playing("current", "pretrained", *names, **options) as job:
        job.wait_for("goes on by itself")
        (paused / "filler").unlink()
        assert job.wait() == 0
        played = scenes.read(job.output)
    for name in ("one_copy", "working_directory"):
        assert "--strict" in played[name].error
        assert played[name]["model"] == "old"
    assert played["full_at_the_index"].facts == {"model": "new"}

    model_bytes = sum(path.stat().st_size for path in (paused / "m").iterdir())
    megabytes = (4 * model_bytes + 2 * played["twice"]["size"]) / 1e6
    assert f"6 saves protected ({megabytes:.1f} MB)" in played["full_at_the_index"].notices


def test_any_of_the_ranks_may_make_the_call(tmp_path):
    options = {"cwd": tmp_path, "protected": True, "ranks": 2, "options": scenes.NO_WAIT}
    with ExitStack() as stack:
        scenes.disk(stack, tmp_path / "small", 8)
        scene = scenes.play("current", "pretrained", "on_ranks", **options)["on_ranks"]
    assert scene.facts.pop("hidden") == []
    assert list(scene.facts.values()) == [["new", True]] * 14
    assert scene.notices.count("A crash during") == 1
    assert "there is no room for a copy for each" in scene.notices
