"""Real trainers lose their machine, and the same command goes on from a mirror in a folder."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests import trainers

pytestmark = pytest.mark.trainers

SCRIPT = Path(__file__).with_name("mirrored_trainers.py")


def lose_the_machine_and_go_on(kind, tmp_path, *wanted):
    """It is lost in step 8, once the mirror has those checkpoints. Returns the second output."""
    machine = tmp_path / "machine"
    state = machine / "state"
    options = {"cwd": machine, "protected": True, "env": {"XDG_STATE_HOME": str(state)}}
    options["options"] = ["--resume", "--mirror", f"out={tmp_path / 'mirror'}"]

    def has_caught_up():
        [journal] = state.glob("suresave/runs/*.jsonl")
        events = [json.loads(line) for line in journal.read_text().split("\n")[:-1]]
        lags = [each["behind"] for each in events if each["kind"] == "mirror-lag"]
        uploads = {Path(each["path"]).name for each in events if each["kind"] == "mirrored"}
        return lags[-1] == 0 and uploads >= set(wanted)

    machine.mkdir()
    (machine / "hold").touch()
    with trainers.Job("current", SCRIPT, kind, **options) as job:
        [weights] = job.wait_until(lambda: re.findall(r"weights \w{64}", job.output))
        job.wait_until(has_caught_up)
    shutil.rmtree(machine)
    machine.mkdir()
    output = trainers.run("current", SCRIPT, kind, **options)
    assert re.findall(r"step (\d+) done", output)[:2] == ["7", "8"], output
    assert weights in output
    return output


def names(folder, pattern):
    return sorted(path.name for path in folder.glob(pattern))


def test_hugging_face_ends_on_a_best_model_from_the_lost_machine(tmp_path):
    lose_the_machine_and_go_on("hugging_face", tmp_path, "checkpoint-2", "checkpoint-6")
    mirror = tmp_path / "mirror"
    assert names(mirror, "checkpoint-*") == ["checkpoint-2", "checkpoint-8"]
    final, best, last = (
        (mirror / folder / "model.safetensors").read_bytes()
        for folder in ("", "checkpoint-2", "checkpoint-8")
    )
    assert final == best != last


def test_lightning_gets_its_last_and_its_best_back(tmp_path):
    wanted = "epoch=0-step=2.ckpt", "epoch=2-step=6.ckpt", "last.ckpt"
    assert "best 2" in lose_the_machine_and_go_on("lightning", tmp_path, *wanted)
    steps = [torch.load(path)["global_step"] for path in (tmp_path / "mirror").rglob("*.ckpt")]
    assert (min(steps), max(steps)) == (2, 8)


def test_deepspeed_finds_its_checkpoint_through_latest(tmp_path):
    lose_the_machine_and_go_on("deepspeed", tmp_path, "global_step6")
    mirror = tmp_path / "mirror"
    newest = mirror / (mirror / "latest").read_text()
    assert names(newest, "*") == names(tmp_path / "machine/out/global_step8", "*")
    assert (
        torch.load(newest / "mp_rank_00_model_states.pt", weights_only=False)["global_steps"] == 8
    )


def test_mmengine_goes_on_and_its_rotation_reaches_the_mirror(tmp_path):
    lose_the_machine_and_go_on("mmengine", tmp_path, "epoch_2.pth", "epoch_3.pth")
    mirror = tmp_path / "mirror"
    assert names(mirror, "*.pth") == ["epoch_4.pth", "epoch_5.pth"]
    assert (mirror / "last_checkpoint").read_text().endswith("epoch_5.pth")
