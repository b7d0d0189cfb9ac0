import pytest
import torch

from suresave.formats import limits
from suresave.formats.layouts import ACCELERATE, TRAINER, Folder

TRAINERS = ("model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth")


def write(folder, names, **texts):
    folder.mkdir()
    for name in names:
        torch.save(1, folder / name)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return Folder(str(folder), frozenset([*names, *texts]))


@pytest.mark.parametrize(
    ("names", "texts", "is_whole", "problem"),
    [
        (TRAINERS, {"trainer_state.json": "{}"}, True, None),
        (TRAINERS, {}, False, "writes last"),
        (TRAINERS, {"trainer_state.json": '{"a": '}, False, "cut short"),
        (
            TRAINERS,
            {"trainer_state.json": "{}", "checkpoint-is-incomplete.txt": ""},
            False,
            "holds",
        ),
        (TRAINERS[:-1], {"trainer_state.json": "{}"}, True, "lacks rng_state.pth"),
    ],
)
def test_verify_faults_all_that_a_resume_passes_over(names, texts, is_whole, problem, tmp_path):
    folder = write(tmp_path / "checkpoint-5", names, **texts)
    [checkpoint] = TRAINER.checkpoints_in(str(tmp_path))
    assert (checkpoint.step, checkpoint.is_whole) == (5, is_whole)
    assert [problem in found for found in TRAINER(folder)] == [True] * bool(problem)


def test_a_state_that_is_too_large_to_read_is_not_taken_for_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JSON_BYTES", 4)
    folder = write(tmp_path / "checkpoint-5", TRAINERS, **{"trainer_state.json": '{"a": 1}'})
    assert TRAINER.is_whole(folder.path)


def test_accelerates_are_whole_with_all_that_it_writes_last(tmp_path):
    last = ["random_states_0.pkl", "custom_checkpoint_0.pkl"]
    write(tmp_path / "checkpoint_10", ["optimizer.bin", *last])
    write(tmp_path / "checkpoint_2", ["optimizer.bin", last[0]])
    write(tmp_path / "checkpoint_3", ["optimizer.bin", last[0]], **{last[1]: "PK"})
    write(tmp_path / "checkpoint_4", ["optimizer.bin"])
    found = ACCELERATE.checkpoints_in(str(tmp_path), custom_count=1)
    assert [(c.step, c.is_whole) for c in found] == [(2, False), (3, False), (4, False), (10, True)]
