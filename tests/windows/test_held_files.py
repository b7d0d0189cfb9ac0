"""A virus scanner holds a file for a moment, and a viewer for as long as it likes."""

import os
import stat
from contextlib import suppress
from types import SimpleNamespace

import pytest

import suresave
from suresave.storage import atomic_file, retries, writer
from suresave.storage.os import system, windows
from tests import rigs
from tests.checkpointer.loops import Tiny, resume, steps_in
from tests.states import value_in, weights
from tests.windows.rigs import SHARES_DELETE_TOO, SHARES_NOTHING, SHARES_READ_AND_WRITE, held

EVERY_SHARING = pytest.mark.parametrize(
    "sharing", [SHARES_NOTHING, SHARES_READ_AND_WRITE, SHARES_DELETE_TOO]
)


@pytest.fixture
def saved(tmp_path):
    suresave.save(weights(1, 1), path := tmp_path / "last.pt")
    return path


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(atomic_file, "_LOCKED_PAUSES_SECONDS", (0,))
    monkeypatch.setattr(writer, "_RETRY_PAUSES_SECONDS", (0.001,))
    monkeypatch.setattr(windows, "_HELD_SECONDS", 0)


@pytest.fixture
def at_each_pause(monkeypatch):
    """Gives a list of what to call when suresave next pauses for a held file."""
    waiting = []

    def sleep(seconds):
        while waiting:
            waiting.pop()()

    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=sleep))
    yield waiting
    assert not waiting, "the hold was never in the way"


@EVERY_SHARING
def test_a_save_outwaits_a_scanner_of_the_previous_file(sharing, saved, at_each_pause):
    with held(saved, sharing) as let_go:
        at_each_pause.append(let_go)
        suresave.save(weights(1, 2), saved)
    assert (value_in(saved), os.listdir(saved.parent)) == (2, ["last.pt"])


def test_a_save_outwaits_a_scanner_of_the_new_file(saved, at_each_pause, monkeypatch):
    def scanned_first(source, target):
        monkeypatch.delattr(system, "replace")
        with held(source) as let_go:
            at_each_pause.append(let_go)
            atomic_file.replace_patiently(source, target)

    monkeypatch.setitem(vars(system), "replace", scanned_first)
    suresave.save(weights(1, 2), saved)
    assert (value_in(saved), os.listdir(saved.parent)) == (2, ["last.pt"])


@pytest.mark.usefixtures("impatient")
@EVERY_SHARING
def test_a_viewer_that_stays_is_named_and_nothing_is_lost(sharing, saved, tmp_path):
    with held(saved, sharing), pytest.raises(suresave.CheckpointError, match="viewer") as raised:
        suresave.save(weights(1, 2), saved, rescue_dir=tmp_path / "rescue")
    assert (raised.value.cause, value_in(saved)) == ("file-locked", 1)
    assert [value_in(copy) for copy in (tmp_path / "rescue").iterdir()] == [2]
    assert sorted(os.listdir(tmp_path)) == ["last.pt", "rescue"]


def test_a_read_only_file_is_not_taken_for_a_held_one(saved):
    saved.chmod(stat.S_IREAD)
    with suppress(PermissionError), open(saved, "ab"):
        pytest.skip("as root, Wine ignores the read-only attribute")
    with pytest.raises(PermissionError, match="is read-only") as raised:
        suresave.save(weights(1, 2), saved)
    assert (raised.value.cause, value_in(saved)) == ("permission-denied", 1)


def test_a_load_outwaits_a_scanner(saved, at_each_pause):
    with held(saved, SHARES_NOTHING) as let_go:
        at_each_pause.append(let_go)
        assert suresave.load(saved)["weight"][0] == 1


@pytest.mark.usefixtures("impatient")
def test_a_load_names_a_hold_that_stays(saved):
    with held(saved, SHARES_NOTHING), pytest.raises(suresave.CheckpointError) as raised:
        suresave.load(saved)
    assert raised.value.cause == "file-locked"


@pytest.mark.usefixtures("impatient")
def test_the_savers_own_mapping_is_not_blamed_on_another_program(saved):
    state = suresave.load(saved, mmap=True)
    with pytest.raises(suresave.CheckpointError, match="mmap=True") as raised:
        suresave.save(state, saved)
    assert (raised.value.cause, value_in(saved)) == ("file-locked", 1)


def test_a_load_leaves_no_hold_behind(saved):
    state = suresave.load(saved)
    state["weight"] += 1
    suresave.save(state, saved)
    assert value_in(saved) == 2


def test_run_overwrites_a_viewed_file_as_a_stock_save_would_but_not_a_mapped_one(saved, tmp_path):
    suresave.save(weights(1, 1), mapped := tmp_path / "mapped.pt")
    source = """
        import torch
        from suresave.storage import atomic_file
        from suresave.storage import writer
        atomic_file._LOCKED_PAUSES_SECONDS, writer._RETRY_PAUSES_SECONDS = (), ()
        for name in ("last.pt", "mapped.pt"):
            torch.save({"weight": torch.full((9,), 2)}, name)
        """
    with held(saved), held(mapped, mapped=True):
        stderr = rigs.run_protected(tmp_path, source, expect=1).stderr
    assert (value_in(saved), value_in(mapped)) == (2, 1)
    assert "last.pt will be overwritten in place, as another program" in stderr
    assert "the previous file is unchanged" in stderr
    assert "1 failed (file-locked)" in stderr


def test_a_viewed_checkpoint_is_rotated_away_once_it_is_let_go(tmp_path, caplog):
    tiny = Tiny()
    with suresave.Checkpointer(tmp_path, tiny.state, every=1, keep=1, background=False) as each:
        tiny.train(each, [1])
        with held(tmp_path / "step-00000001.pt"):
            tiny.train(each, [2, 3])
        assert (steps_in(tmp_path), "Could not delete" in caplog.text) == ([1, 3], True)
        tiny.train(each, [4])
    assert steps_in(tmp_path) == [4]


@pytest.mark.usefixtures("impatient")
def test_a_resume_does_not_fall_back_past_a_held_checkpoint(tmp_path):
    Tiny().run(tmp_path, 2)
    with (
        held(tmp_path / "step-00000002.pt", SHARES_NOTHING),
        pytest.raises(suresave.CheckpointError) as raised,
    ):
        resume(tmp_path, Tiny().state)
    assert (raised.value.cause, resume(tmp_path, Tiny().state)) == ("file-locked", 2)
