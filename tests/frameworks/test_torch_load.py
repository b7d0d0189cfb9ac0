"""What `suresave run` says when a trainer dies."""

import os

import pytest
import torch

from tests import rigs
from tests.states import weights


@pytest.mark.slow
def test_a_known_cause_is_explained_after_the_traceback_and_others_are_not(tmp_path):
    source = "import torch; torch.nn.Linear(2, 2).load_state_dict({'module.weight': 1})"
    stderr = rigs.run_protected(tmp_path, source, expect=1).stderr
    assert "key-mismatch" in stderr.partition("Unexpected key(s)")[2]
    stderr = rigs.run_protected(
        tmp_path, "import torch; torch.ones(2) @ torch.ones(3)", expect=1
    ).stderr
    assert stderr.count("suresave:") == 1  # the summary


def test_a_swallowed_load_of_a_damaged_file_points_to_salvage(tmp_path):
    torch.save([weights(1), weights(1)], tmp_path / "cut.pt")
    os.truncate(tmp_path / "cut.pt", 1_500_000)
    torch.save(print, tmp_path / "sound.pt")
    result = rigs.run_protected(
        tmp_path,
        """
        import torch
        for name in ("cut.pt", "sound.pt", "missing.pt"):
            try:
                torch.load(name, weights_only=True)
            except Exception as error:
                print(type(error).__name__)
        """,
    )
    assert result.stdout.split() == ["RuntimeError", "UnpicklingError", "FileNotFoundError"]
    assert result.stderr.count("torch.load failed") == 1
    assert "`suresave salvage cut.pt -o OUT`" in result.stderr


def test_a_trainer_that_the_oom_killer_took_is_told_so(tmp_path):
    with rigs.memory_cgroup(150 * rigs.MB) as members:
        result = rigs.run_protected(
            tmp_path,
            "hoard = [b'x' * 10**7 for _ in range(99)] + [bytearray(b'x') * 10**9]",
            expect=-9,
            preexec_fn=lambda: members.write_text(str(os.getpid())),
        )
    assert "host-memory" in result.stderr
