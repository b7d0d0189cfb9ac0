"""Incidents A and B where they happened: Lightning 1.9 and mmcv 1.7 on Windows torch 2.0."""

import os
import subprocess
import sys
import zipfile

import pytest
import torch

from tests import scenes

TRAINERS = os.environ.get("SURESAVE_TEST_WINE_TRAINERS")

pytestmark = pytest.mark.skipif(not TRAINERS, reason="needs what .ci/stages/windows builds")


def play(script, scene, folder, *, protected):
    launcher = ["-m", "suresave", "run"] if protected else []
    result = subprocess.run(
        [sys.executable, *launcher, scenes.SCRIPTS / f"{script}_scenes.py", scene],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": TRAINERS, "LIGHTNING": "pytorch_lightning"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=280,
    )
    assert result.returncode == 0, result.stdout
    return scenes.read(result.stdout)[scene]


def test_a_stock_lightning_drops_every_hyperparameter_and_runs_out_of_memory(tmp_path):
    scene = play("lightning", "incident_a", tmp_path, protected=False)
    chain = "Can't pickle local object", "MemoryError", "unexpected pos"
    places = [scene.output.rindex(words) for words in chain]
    assert places == sorted(places)
    assert not list(tmp_path.glob("*/*.ckpt"))


def test_a_protected_lightning_streams_and_drops_only_the_closure(tmp_path):
    scene = play("lightning", "incident_a", tmp_path, protected=True)
    assert scene.error is None, scene.output
    assert "hyper_parameters.schedule" in scene.notices
    saved = torch.load(tmp_path / "incident_a/epoch=0.ckpt")
    assert saved["hyper_parameters"] == {"rate": 0.01, "width": 6300, "schedule": None}
    assert saved["state_dict"]["layer.weight"].count_nonzero() > 39_000_000


def test_a_stock_mmcv_runs_out_of_memory(tmp_path):
    scene = play("mmcv", "incident_b", tmp_path, protected=False)
    assert ("MemoryError" in scene.output, "unexpected pos" in scene.error) == (True, True)
    assert not list(tmp_path.glob("*/*.pth"))


def test_a_protected_mmcv_streams(tmp_path):
    scene = play("mmcv", "incident_b", tmp_path, protected=True)
    assert scene.error is None, scene.output
    for name in ("epoch_1.pth", "latest.pth"):
        assert (tmp_path / "incident_b" / name).stat().st_size > 158_000_000
        with zipfile.ZipFile(tmp_path / "incident_b" / name) as archive:
            assert archive.testzip() is None


def test_a_killed_lightning_run_is_restarted_from_what_the_clock_has_saved(tmp_path):
    command = [sys.executable, "-m", "suresave", "run", "--restarts", "1", "--every", "0.001s"]
    command += [scenes.SCRIPTS / "lightning_train.py", "out", "--die-at", "4"]
    variables = {**os.environ, "PYTHONPATH": TRAINERS}
    options = {"capture_output": True, "text": True, "errors": "replace", "timeout": 280}
    result = subprocess.run(command, cwd=tmp_path, env=variables, **options)
    assert result.returncode == 0, result.stderr
    steps = [int(line.split()[1]) for line in result.stdout.splitlines() if " rank " in line]
    assert steps == [1, 2, 3, 4, *range(4, 13)]
