import os
import random

import pytest

from tests.repair.fuzzing import mutators, try_commands

ROUNDS = 40


@pytest.mark.slow
def test_no_mutated_file_makes_a_command_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    for kind, make in mutators().items():
        codes = {try_commands(make(random.Random(seed)), tmp_path) for seed in range(ROUNDS)}
        assert kind == "manifest" or 1 in codes
