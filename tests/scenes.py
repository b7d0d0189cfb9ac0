"""Plays scenes of the scripts in tests/frameworks/scripts, and reads back what each printed."""

import json
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from tests import rigs, trainers

SCRIPTS = rigs.ROOT / "tests" / "frameworks" / "scripts"
NO_WAIT = ("--wait-for-space", "0")


@dataclass
class Scene:
    output: str = ""
    facts: dict = field(default_factory=dict)

    def __getitem__(self, name):
        assert name in self.facts, self.output
        return self.facts[name]

    @property
    def error(self):
        return self.facts.get("error")

    @property
    def notices(self):
        """What suresave said, on one line."""
        found = re.findall(r"suresave: .*(?:\n {10}.*)*", self.output)
        return " ".join(" ".join(found).split())

    def assert_rehearsed(self, nbytes):
        """Before the first save, once, and with about the right size."""
        (number, unit), *more = re.findall(r"A checkpoint takes ([\d.]+) ([kM])B", self.output)
        assert not more
        assert float(number) * {"k": 1e3, "M": 1e6}[unit] == pytest.approx(nbytes, rel=0.06)
        assert "protected" not in self.output.partition("Rehearsed the save")[0]

    def assert_old_or_new_at_any_moment(self, old, new, files):
        for fault in ("kill", "fill_disk"):
            outcomes = self[fault]
            assert len(outcomes) > 20
            assert {name for _, name, _ in outcomes} == {old, new}
            assert all(name == new for succeeded, name, _ in outcomes if succeeded)
            assert [sound for _, _, sound in outcomes if sound != files] == []


def read(output):
    _, *parts = re.split(r"(?m)^=== (\w+)$", output)
    scenes = {}
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        scene = scenes.setdefault(name, Scene())
        scene.output += text
        for line in re.findall(r"(?m)^FACTS (.*)$", text):
            scene.facts.update(json.loads(line))
    return scenes


@contextmanager
def playing(environment, script, *scenes, **options):
    with trainers.Job(environment, SCRIPTS / f"{script}_scenes.py", *scenes, **options) as job:
        yield job


def play(environment, script, *scenes, **options):
    with playing(environment, script, *scenes, **options) as job:
        assert job.wait() == 0
        return read(job.output)


def play_and_kill(environment, script, *scenes, **options):
    """The last scene holds still, and is killed there."""
    with playing(environment, script, *scenes, **options) as job:
        job.wait_for("HOLDING")
        job.kill()
        return read(job.output)


def disk(stack, folder, size_mb):
    """A small disk for a fixture that outlives one test."""
    options = "-t", "tmpfs", "-o", f"size={int(size_mb * rigs.MB)}", "tmpfs"
    return stack.enter_context(rigs.mounted(folder, *options))


def names_in(folder, suffix=""):
    return sorted(name for name in os.listdir(folder) if name.endswith(suffix))
