import os

import pytest
import torch.distributed as dist

from suresave import CheckpointError, events
from suresave.protection import auto_resume
from suresave.storage import temporary_files
from tests.repair.shards import on_ranks
from tests.repair.test_resume_choice import NAN, put, put_trainers


@pytest.fixture
def heard(monkeypatch):
    found = []
    monkeypatch.setattr(events, "listeners", [found.append])
    monkeypatch.setattr(auto_resume, "passed_over", set())
    return found


def test_an_empty_or_absent_folder_starts_the_run(tmp_path, heard):
    assert auto_resume.choose(None, tmp_path) is auto_resume.choose(None, tmp_path / "new") is None
    assert heard == []


def test_it_says_what_it_passes_over_and_what_it_takes(tmp_path, heard):
    taken, lacking, diverged = (
        str(put(tmp_path, f"step_{step}.pt", value=NAN if step == 3 else 1.0)) for step in (1, 2, 3)
    )
    assert auto_resume.choose(None, tmp_path, lacks={lacking: "It is bare."}.get) == taken
    assert [(event.kind, event.message) for event in heard] == [
        (
            "passed-over",
            f"Passing over {diverged}: It has NaN or infinite values in model.fc.weight.",
        ),
        ("passed-over", f"Passing over {lacking}: It is bare."),
        ("resumed", f"Resuming from {taken} (step 1)."),
    ]
    assert auto_resume.passed_over == {lacking, diverged}


def test_a_save_that_was_killed_as_it_moved_in_is_finished_first(tmp_path, heard):
    put_trainers(tmp_path, 1)
    put_trainers(tmp_path / temporary_files.new_path(str(tmp_path), "ready"), 2)
    assert auto_resume.choose(None, tmp_path) == str(tmp_path / "checkpoint-2")


def test_all_ranks_get_rank_0s_answer_or_its_error(tmp_path):
    good = put(tmp_path, "out/step_1.pt")
    put(tmp_path, "bad/step_1.pt", value=NAN)

    def work(folder):
        def choose(name, shape):
            seen = folder / (name if dist.get_rank() == 0 else "elsewhere")
            return auto_resume.choose(None, seen, shapes=lambda: {"fc.weight": shape})

        assert choose("out", (2, 2)) == os.fspath(good)
        assert choose("new", (2, 2)) is None
        for name, cause in (("bad", "non-finite"), ("out", "key-mismatch")):
            with pytest.raises(CheckpointError) as raised:
                choose(name, (3, 2))
            assert raised.value.cause == cause

    on_ranks(2, tmp_path, work)
