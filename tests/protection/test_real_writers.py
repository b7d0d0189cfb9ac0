"""Libraries that need no adapter, as the way in which they write is protected."""

import signal
from contextlib import ExitStack

import pytest

from tests import scenes

pytestmark = [
    pytest.mark.trainers,
    pytest.mark.parametrize(
        "library", ["ignite", "stable_baselines3", "keras", "fvcore", "joblib"]
    ),
]


@pytest.fixture(scope="module")
def plays(tmp_path_factory):
    def play(protected):
        disk = scenes.disk(stack, (home := tmp_path_factory.mktemp("writers")) / "disk", 60)
        options = ("--strict", *scenes.NO_WAIT)
        environment = {"KERAS_HOME": str(home)}
        return scenes.play(
            "current",
            "writer",
            disk,
            cwd=home,
            protected=protected,
            options=options,
            env=environment,
        )

    with ExitStack() as stack:
        yield play(False), play(True)


def test_a_save_is_protected_and_loads(plays, library):
    stock, ours = (play[f"{library}_nothing"] for play in plays)
    assert (stock["found"], ours["found"], ours.error) == ("new", "new", None)
    assert "unprotected" not in ours.notices and "not protected" not in ours.notices


def test_a_kill_leaves_the_old_checkpoint(plays, library):
    outcomes = [
        (play[f"{library}_kill"]["status"], play[f"{library}_kill"]["found"]) for play in plays
    ]
    assert outcomes == [(-signal.SIGXFSZ, "nothing"), (-signal.SIGXFSZ, "old")]


def test_a_full_disk_leaves_the_old_checkpoint_and_is_named(plays, library):
    stock, ours = (play[f"{library}_fill"] for play in plays)
    assert (stock["found"], ours["found"]) == ("nothing", "old")
    assert "the disk is full" in ours.error
