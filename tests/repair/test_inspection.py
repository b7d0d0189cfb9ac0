import io
import json
import re
import time
import zipfile

import pytest
import torch

from suresave.formats.labels import LABEL_RECORD, Label, name_of, read_label
from tests.repair.samples import flipped, record_ranges, repacked, run, run_json, saved
from tests.repair.test_resume_choice import put_trainers


def put(folder, sequence, step, *, damage=lambda data: data, label=None, **fields):
    """Writes a checkpoint with a Checkpointer's name and label, and returns its path."""
    label = label or Label(sequence, step, time.time() - 7200, str(folder), **fields).encode()
    buffer = io.BytesIO(repacked(saved({"model": {"w": torch.randn(9)}})))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr(f"archive/{LABEL_RECORD}", label)
    path = folder / name_of(step, interrupted="interrupted" in fields)
    path.write_bytes(damage(buffer.getvalue()))
    return path


def flip_a_weight(data):
    return flipped(data, record_ranges(data)["data/0"][0])


def test_checkpoints_are_listed_in_the_order_of_their_saves(tmp_path):
    first = put(tmp_path, 1, 900, metrics={"loss": 0.5})
    second = put(tmp_path, 2, 100, metrics={"loss": None})
    code, found = run_json("inspect", tmp_path)
    assert (code, found["format"], found["resume"]) == (0, "run", str(second))
    assert found["nbytes"] == first.stat().st_size + second.stat().st_size
    assert found["checkpoints"][0] == {
        "path": str(first),
        "step": 900,
        "time": read_label(str(first)).time,
        "nbytes": first.stat().st_size,
        "metrics": {"loss": 0.5},
        "health": "finite",
        "interrupted": False,
        "problems": [],
    }


def test_a_resume_passes_over_the_interrupted_the_cut_the_non_finite_and_the_corrupt(tmp_path):
    good = put(tmp_path, 1, 100, metrics={"loss": 0.25})
    put(tmp_path, 2, 200, damage=flip_a_weight)
    put(tmp_path, 3, 300, non_finite=["model.w"])
    put(tmp_path, 4, 400, damage=lambda data: data[:-50])
    put(tmp_path, 5, 450, interrupted="KeyboardInterrupt")
    code, found = run_json("inspect", tmp_path)
    assert (code, found["resume"]) == (1, str(good))
    healths = [checkpoint["health"] for checkpoint in found["checkpoints"]]
    assert healths == ["finite", "damaged", "non-finite", "damaged", "finite"]
    shown = run("inspect", tmp_path).stdout
    assert re.search(r"step-00000100.pt +100 +2 hours +[\d.]+ kB +0.25 +finite +<- resume", shown)
    assert "step-00000200.pt: model.w fails its checksum." in shown
    assert "finite, interrupted" in shown


def test_a_resume_does_not_fall_back_past_a_later_release_s_checkpoint(tmp_path):
    put(tmp_path, 1, 100)
    put(tmp_path, 2, 200, label=b'{"version": 99}')
    result = run("inspect", tmp_path)
    assert result.exit_code == 1
    assert "Upgrade suresave" in result.stdout
    assert "A resume would fail" in result.stdout


@pytest.mark.parametrize("odd", [float("nan"), float("-inf"), 10**400], ids=["nan", "inf", "huge"])
def test_odd_values_in_a_label_are_shown_harmlessly(tmp_path, odd):
    metrics = {"\x1b[2J": "\x1b[2J", "odd": odd, "nested": [[1]]}
    label = {"version": 1, "sequence": 1, "step": 1, "time": odd, "folder": "", "metrics": metrics}
    put(tmp_path, 1, 1, label=json.dumps(label).encode())
    (found,) = run_json("inspect", tmp_path)[1]["checkpoints"]
    assert (found["time"], found["metrics"]["odd"], found["metrics"]["nested"]) == (None,) * 3
    assert all(line.isprintable() for line in run("inspect", tmp_path).stdout.split("\n"))


def test_a_folder_without_a_run_is_refused_with_the_files_to_inspect(tmp_path):
    (tmp_path / "features.pt").write_bytes(saved(1))
    result = run("inspect", tmp_path)
    assert result.exit_code == 1
    assert "Name a checkpoint in it: features.pt." in result.stderr


def test_any_trainers_folder_is_listed_like_a_checkpointers(tmp_path):
    for step, value in ((8, float("nan")), (9, 1.0), (10, 1.0), (11, 1.0)):
        put_trainers(tmp_path, step, value)
    (tmp_path / "checkpoint-11" / "trainer_state.json").unlink()
    code, found = run_json("inspect", tmp_path)
    assert (code, found["format"], found["resume"]) == (1, "run", str(tmp_path / "checkpoint-10"))
    healths = {each["step"]: each["health"] for each in found["checkpoints"]}
    assert healths == {8: "non-finite", 9: "finite", 10: "finite", 11: "damaged"}
    shown = run("inspect", tmp_path).stdout
    assert "checkpoint-11: It lacks trainer_state.json" in shown
    assert "A resume would take checkpoint-10," in shown


def test_lightning_would_not_resume_from_weights_alone_which_are_no_damage(tmp_path):
    bare = {"pytorch-lightning_version": "2.6.6"}
    (tmp_path / "step=1.ckpt").write_bytes(saved(bare | {"lr_schedulers": []}))
    (tmp_path / "step=2.ckpt").write_bytes(saved(bare))
    result = run("inspect", tmp_path)
    assert result.exit_code == 0
    assert "step=2.ckpt: It holds only the weights" in result.stdout
    assert "A resume would take step=1.ckpt" in result.stdout


def test_old_checkpoints_that_were_not_read_are_not_called_finite(tmp_path):
    for step in range(23):
        (tmp_path / f"step_{step}.pt").write_bytes(saved(1))
    healths = [each["health"] for each in run_json("inspect", tmp_path)[1]["checkpoints"]]
    assert healths == ["unchecked"] * 2 + ["finite"] * 21


@pytest.mark.parametrize(
    ("damage", "resumable"), [(lambda d: d[:-50], True), (flip_a_weight, False)]
)
def test_a_salvaged_checkpoint_can_be_resumed_from_only_if_it_lost_nothing(
    tmp_path, damage, resumable
):
    broken = put(tmp_path, 1, 100, damage=damage)
    (tmp_path / "again").mkdir()
    run("salvage", broken, "-o", tmp_path / "again" / broken.name)
    assert bool(run_json("inspect", tmp_path / "again")[1]["resume"]) == resumable
