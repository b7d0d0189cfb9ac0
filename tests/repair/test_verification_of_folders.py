import json
import os

import pytest
import safetensors.torch
import torch

from tests.repair.samples import run_json, saved, saved_legacy

TORCH = saved({"w": torch.ones(1)})
FLAT = safetensors.torch.save({"w": torch.ones(1)})
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
INDEX = "model.safetensors.index.json"
# In the order in which they are written.
TRAINER = {
    "config.json": json.dumps({"architectures": ["GPT2LMHeadModel"]}).encode(),
    SHARDS[0]: FLAT,
    SHARDS[1]: FLAT,
    INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    "training_args.bin": TORCH,
    "optimizer.pt": TORCH,
    "scheduler.pt": TORCH,
    "rng_state.pth": TORCH,
    "trainer_state.json": b'{"global_step": 5}',
}


def make(folder, files, without=()):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        if name not in without:
            (folder / name).write_bytes(data)
    return folder


def failures(folder):
    code, verdicts = run_json("verify", folder)
    failed = [verdict for verdict in verdicts if verdict["cause"]]
    assert code == bool(failed)
    return failed


def test_a_whole_trainer_checkpoint_has_a_verdict_for_each_file(tmp_path):
    code, verdicts = run_json("verify", make(tmp_path / "checkpoint-5", TRAINER))
    assert code == 0
    assert {os.path.basename(verdict["path"]) for verdict in verdicts} == {
        name for name in TRAINER if not name.endswith(".json")
    }


@pytest.mark.parametrize(
    "name",
    [SHARDS[1], INDEX, "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"],
)
def test_a_missing_shard_or_state_file_is_named(tmp_path, name):
    folder = make(tmp_path / "checkpoint-5", TRAINER, without=[name])
    (failure,) = failures(tmp_path)
    assert failure["path"] == str(folder)
    assert (failure["status"], failure["cause"]) == ("damaged", "incomplete-directory")
    assert name in failure["problems"][0]


@pytest.mark.parametrize("written", range(len(TRAINER)))
def test_a_trainer_checkpoint_that_was_cut_off_at_any_file_is_incomplete(tmp_path, written):
    make(tmp_path / "checkpoint-5", TRAINER)
    folder = make(tmp_path / "checkpoint-10", TRAINER, without=list(TRAINER)[written:])
    assert [failure["path"] for failure in failures(tmp_path)] == [str(folder)]


@pytest.mark.parametrize("name", ["config.json", INDEX, "trainer_state.json"])
def test_a_cut_json_file_makes_the_folder_incomplete(tmp_path, name):
    (failure,) = failures(make(tmp_path / "checkpoint-5", TRAINER | {name: TRAINER[name][:-3]}))
    assert name in failure["problems"][0]


def test_layouts_that_have_fewer_files_by_right_are_whole(tmp_path):
    resume_files = ["optimizer.pt", "scheduler.pt", "rng_state.pth"]
    make(tmp_path / "only-model" / "checkpoint-5", TRAINER, without=resume_files)
    make(tmp_path / "pretrained" / "checkpoint-5", TRAINER, without=list(TRAINER)[4:])
    deepspeed = make(
        tmp_path / "deepspeed" / "checkpoint-5",
        TRAINER | {"latest": b"global_step5"},
        resume_files[:2],
    )
    make(deepspeed / "global_step5", {"mp_rank_00_model_states.pt": TORCH})
    accelerate = {"model.safetensors": FLAT, "optimizer.bin": TORCH, "random_states_0.pkl": TORCH}
    make(tmp_path / "accelerate" / "checkpoint-5", accelerate)
    assert failures(tmp_path) == []


@pytest.mark.parametrize(
    "files", [{"latest": b"global_step9"}, {"model.safetensors": FLAT, "optimizer.bin": TORCH}]
)
def test_unfinished_folders_of_deepspeed_and_accelerate_are_incomplete(tmp_path, files):
    assert [failure["cause"] for failure in failures(make(tmp_path, files))] == [
        "incomplete-directory"
    ]


def test_checkpoints_are_found_by_name_or_by_content_and_in_natural_order(tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    make(
        tmp_path,
        {"10.pt": TORCH, "9.pt": TORCH, "old": saved_legacy(1), "pytorch_model.bin": pointer},
    )
    make(
        tmp_path,
        {"train.bin": bytes(range(200)), "log.txt": b"loss", ".suresave-1.tmp": TORCH[:99]},
    )
    _, verdicts = run_json("verify", tmp_path)
    assert [(os.path.basename(verdict["path"]), verdict["status"]) for verdict in verdicts] == [
        ("9.pt", "ok"),
        ("10.pt", "ok"),
        ("old", "unverified"),
        ("pytorch_model.bin", "unreadable"),
    ]


def test_a_folder_without_checkpoints_is_no_success(tmp_path):
    assert [failure["cause"] for failure in failures(tmp_path)] == ["not-a-checkpoint"]
