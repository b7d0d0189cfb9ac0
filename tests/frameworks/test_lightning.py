import os
import zipfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from tests import mounts, scenes
from tests.scenes import names_in

pytestmark = pytest.mark.trainers

RELEASES = {
    "lightning": ("current", "lightning.pytorch"),
    "pytorch_lightning": ("current", "pytorch_lightning"),
    "pytorch_lightning-1.9": ("oldest", "pytorch_lightning"),
}
KEPT = {"rate": 0.01, "width": 400, "schedule": None}


@pytest.fixture(scope="module", params=RELEASES)
def runs(request, tmp_path_factory):
    """One process under suresave, which ends in a kill, and then one without it."""
    environment, package = RELEASES[request.param]
    home, is_old = tmp_path_factory.mktemp("lightning"), environment == "oldest"
    with ExitStack() as stack:
        full, tiny, other = (
            scenes.disk(stack, home / name, size)
            for name, size in zip("abc", (9, 1, 9), strict=True)
        )
        no_links = stack.enter_context(mounts.exfat(home))
        links = [] if is_old else ["linked", "link_then_file", f"linked:{no_links}/run"]
        temp = f"small_temp_folder:{scenes.disk(stack, home / 'temp', 1)}"
        (home / "stock").mkdir()
        protected = scenes.play_and_kill(
            *(environment, "lightning", "whole", "closure", "fabric", "unwritable", "file_url"),
            *(
                *links,
                temp,
                "remote",
                f"full_disk:{full}/run",
                f"too_large:{tiny}/run",
                "interrupted",
            ),
            cwd=home,
            protected=True,
            options=scenes.NO_WAIT,
            env={"LIGHTNING": package},
        )
        after_kill = names_in(home / "interrupted")
        stock = scenes.play(
            *(environment, "lightning", "whole", f"resumed:{home}/interrupted", "closure"),
            *(temp, "unwritable", "plugin", f"plugin_on_full_disk:{other}/run"),
            cwd=home / "stock",
            protected=False,
            env={"LIGHTNING": package},
        )
        yield SimpleNamespace(**locals())


def test_a_rehearsed_run_ends_with_the_same_weights_and_random_state(runs):
    ours, theirs = runs.protected["whole"], runs.stock["whole"]
    for fact in ("weights", "random", "hook_calls"):
        assert ours[fact] == theirs[fact]
    ours.assert_rehearsed(ours["size"])
    assert "At most 4 will exist" in ours.notices
    assert "leaves out what on_save_checkpoint changes" in ours.notices
    assert names_in(runs.home / "whole") == names_in(runs.home / "stock" / "whole")


def test_no_save_goes_through_a_buffer(runs):
    assert "protected " in runs.protected["whole"].notices
    assert "unprotected" not in runs.protected["whole"].notices
    with zipfile.ZipFile(runs.home / "whole" / "epoch=0.ckpt") as archive:
        assert any("suresave" in name for name in archive.namelist())


def test_no_save_goes_through_the_temp_folder(runs):
    if not runs.is_old:
        assert "No space left" in runs.stock["small_temp_folder"].error
    assert runs.protected["small_temp_folder"].error is None
    assert names_in(runs.home / "small_temp_folder") == ["epoch=0.ckpt"]


def test_train_kill_and_resume_without_suresave(runs):
    assert runs.after_kill == ["epoch=1.ckpt", "last.ckpt"]
    assert runs.stock["resumed"]["weights"] == runs.stock["whole"]["weights"]


def test_only_the_unpicklable_hyperparameter_is_dropped(runs):
    stock, ours = runs.stock["closure"], runs.protected["closure"]
    assert stock["hyperparameters"] is None if runs.is_old else "local object" in stock.error
    assert ours["hyperparameters"] == KEPT
    assert ours.notices.count("hyper_parameters.schedule") == 1


def test_a_refused_save_is_not_swallowed(runs):
    if not runs.is_old:
        assert runs.stock["unwritable"]["saved"] == []
    assert runs.protected["unwritable"].error.startswith("PermissionDeniedError: Cannot save")


def test_a_full_disk_keeps_the_previous_checkpoint(runs):
    assert "the disk is full" in runs.protected["full_disk"].error
    assert names_in(runs.full / "run") == ["epoch=1.ckpt"]
    assert torch.load(runs.full / "run" / "epoch=1.ckpt")["epoch"] == 1


def test_a_save_that_cannot_fit_is_known_at_step_1_and_the_run_goes_on(runs):
    scene = runs.protected["too_large"]
    assert "shows that the save will not work" in scene.notices
    assert "the disk is full" in scene.notices
    assert scene["files"] == []


def test_a_remote_url_stays_lightnings_own_and_a_file_url_does_not(runs):
    assert runs.protected["remote"]["saved"] == ["/remote/epoch=0.ckpt"]
    assert runs.protected["file_url"]["hyperparameters"] == KEPT


def test_fabric_is_rehearsed_and_protected(runs):
    scene = runs.protected["fabric"]
    assert scene["keys"] == ["bias", "weight"]
    assert "closure" in scene.notices
    assert "1.9 MB" in scene.notices.partition("that Fabric has set up")[0]


def test_the_last_link_moves_and_is_a_copy_where_there_are_no_links(runs):
    if runs.is_old:
        pytest.skip("1.9 makes no links")
    assert os.readlink(runs.home / "linked" / "last.ckpt") == "epoch=1.ckpt"
    folder = runs.no_links / "run"
    assert names_in(folder) == ["epoch=1.ckpt", "last.ckpt"]
    assert (folder / "last.ckpt").read_bytes() == (folder / "epoch=1.ckpt").read_bytes()
    # A save under the link's name leaves the checkpoint behind it alone.
    folder = runs.home / "link_then_file"
    assert "optimizer_states" in torch.load(folder / "epoch=0.ckpt")
    assert "optimizer_states" not in torch.load(folder / "last.ckpt")


def test_the_plugin_saves_rotates_and_resumes(runs):
    scene = runs.stock["plugin"]
    assert (scene["hyperparameters"], scene["files"]) == (KEPT, ["epoch=1.ckpt"])
    assert "hyper_parameters.schedule" in scene.output
    assert scene["weights"] == runs.stock["whole"]["weights"]


def test_the_plugin_names_a_full_disk(runs):
    assert "the disk is full" in runs.stock["plugin_on_full_disk"].error
    assert names_in(runs.other / "run") == ["epoch=1.ckpt"]


def test_two_ranks_with_a_sharded_optimizer_rehearse_and_link(tmp_path):
    env = {"LIGHTNING": "lightning.pytorch"}
    played = scenes.play("current", "lightning", "two_ranks", cwd=tmp_path, protected=True, env=env)
    assert played["two_ranks"].error is None
    assert played["two_ranks"].output.count("Rehearsed the save") == 1
    assert os.readlink(tmp_path / "two_ranks" / "last.ckpt") == "epoch=1.ckpt"


def test_keep_spares_the_best_and_sigterm_ends_a_pause(tmp_path, small_disk):
    names = "monitored", f"full_disk:{small_disk(9)}/run"
    options = {"options": ["--keep=monitored/*.ckpt=1"], "env": {"LIGHTNING": "lightning.pytorch"}}
    with scenes.playing(
        "current", "lightning", *names, cwd=tmp_path, protected=True, **options
    ) as job:
        job.wait_for("goes on by itself")
        job.process.terminate()
        job.wait()
        assert "told to stop (SIGTERM), so it does not wait for room" in job.output
    assert names_in(tmp_path / "monitored") == ["epoch=1.ckpt", "epoch=3.ckpt"]
