"""A Python without suresave. `.ci/stages/versions` repeats these with Python 3.9 and torch 1.12."""

import ast
import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from suresave.errors import SUMMARIES
from suresave.protection.startup import basic_protection
from suresave.storage import temporary_files
from tests import rigs
from tests.rigs import finish, linux_only, posix_only

OLD = os.environ.get("SURESAVE_TEST_OLD_PYTHON")
PYTHON = OLD or sys.executable
SCENES = Path(__file__).with_name("basic_scenes.py")


def start(folder, *scene, options=()):
    return rigs.start_suresave("run", *options, "--", PYTHON, SCENES, *scene, cwd=folder)


def play(folder, *scene, options=(), expect=0):
    result = finish(start(folder, *scene, options=options))
    assert result.returncode == expect, result.stderr
    return result


def play_stock(folder, *scene):
    return subprocess.run([PYTHON, SCENES, *scene], cwd=folder, capture_output=True, text=True)


def value_in(path):
    """None if it does not load."""
    try:
        [value] = torch.cat(list(torch.load(path).values())).unique().tolist()
    except (RuntimeError, OSError):
        return None
    return value


def test_it_needs_only_python_3_8_and_words_the_causes_as_the_rest_does():
    source = ast.parse(Path(basic_protection.__file__).read_text(), feature_version=(3, 8))
    imports = [n for n in ast.walk(source) if isinstance(n, (ast.Import, ast.ImportFrom))]
    assert {getattr(n, "module", n.names[0].name) for n in imports} <= sys.stdlib_module_names
    assert all(SUMMARIES[cause] == words for _, cause, words in basic_protection._CAUSES)


def test_a_program_sees_no_difference_and_the_run_says_what_it_got(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    said = play(tmp_path, "ordinary", options=["--keep", "*.pt=1", "--rescue-dir", "r"]).stderr
    [line] = [line for line in said.splitlines() if "basic protection only in" in line]
    assert "For the rest, install suresave" in line and "ignores --keep and --rescue-dir" in line
    assert "A save of 3.0 MB passed through unprotected" in said
    assert "1 large save passed through as before (3.0 MB)" in said
    assert "saves protected (4." in said and "small files in a burst" in said
    assert "1 failed (bad-path)" in said
    assert f"{PYTHON} had basic protection only" in said and "*.pt deleted nothing" in said
    if sys.platform == "linux":
        [journal] = tmp_path.glob("state/suresave/runs/*")
        events = [json.loads(line) for line in journal.read_text().splitlines()]
        first = next(event for event in events if event["kind"] == "saved")
        assert (first["path"], first["flaw"]) == (str(tmp_path / "basic/a.pt"), "")


@posix_only
@pytest.mark.slow
def test_a_kill_in_mid_save_keeps_the_previous_file_and_its_remains_are_swept(tmp_path):
    assert play_stock(tmp_path, "killed").returncode == -signal.SIGXFSZ
    assert value_in(tmp_path / "a.pt") is None

    play(tmp_path, "killed", expect=-signal.SIGXFSZ)
    assert value_in(tmp_path / "a.pt") == 1
    [left] = temporary_files.found_in(tmp_path, "tmp")
    assert temporary_files.is_abandoned(left)
    Path(live := temporary_files.new_path(tmp_path)).touch()
    play(tmp_path, "saves", "2")
    assert temporary_files.found_in(tmp_path, "tmp") == [live]


@pytest.mark.slow
def test_a_full_disk_pauses_until_there_is_room(small_disk):
    disk = small_disk(12)
    filler = rigs.fill(disk, leaving_bytes=5 * rigs.MB)
    run = start(disk, "saves", "2", "8")
    said = rigs.read_until(run.stderr, "goes on by itself")
    assert "a.pt: the disk is full" in said and "It needs 8.0 MB" in said
    assert value_in(disk / "a.pt") == 1
    filler.unlink()
    result = finish(run)
    assert (result.stdout, value_in(disk / "a.pt")) == ("saved\nsaved\n", 2)
    assert "2 saves protected (10.0 MB)" in result.stderr
    assert os.listdir(disk) == ["a.pt"]


@pytest.mark.slow
def test_a_disk_that_stays_full_is_named_and_costs_no_file(small_disk):
    disk = small_disk(5)
    stock = play_stock(disk, "saves", "2", "8")
    assert (value_in(disk / "a.pt"), "disk-full" in stock.stdout) == (None, False)
    (disk / "a.pt").unlink()

    result = play(disk, "saves", "2", "8", "8", options=["--wait-for-space", "0.3"])
    assert result.stdout == "saved\n" + f"disk-full {errno.ENOSPC}\n" * 2
    assert result.stderr.count("goes on by itself") == 1  # one budget for both
    assert "unexpected pos" not in result.stderr and "2 failed (disk-full)" in result.stderr
    assert (os.listdir(disk), value_in(disk / "a.pt")) == (["a.pt"], 1)


@posix_only
@pytest.mark.slow
def test_sigterm_ends_the_pause(small_disk):
    run = start(small_disk(5), "saves", "8")
    rigs.read_until(run.stderr, "goes on by itself")
    run.terminate()
    result = finish(run)
    assert (result.stdout, "told to stop" in result.stderr) == (f"disk-full {errno.ENOSPC}\n", True)


@pytest.mark.slow
def test_with_room_for_one_copy_it_warns_and_overwrites_unless_strict(small_disk):
    disk = small_disk(5)
    strict = play(disk, "saves", "3", "3", options=["--strict"])
    assert (strict.stdout, value_in(disk / "a.pt")) == ("saved\nunprotected None\n", 1)
    (disk / "a.pt").unlink()

    result = play(disk, "saves", "2", "4", "4")  # the second finds out only by writing
    assert (result.stdout, value_in(disk / "a.pt")) == ("saved\n" * 3, 3)
    assert result.stderr.count("a.pt will be overwritten in place") == 1
    assert "2 saves not protected (8.0 MB)" in result.stderr


@pytest.mark.slow
def test_a_read_only_folder_is_overwritten_in_and_a_read_only_file_is_not(small_disk):
    rigs.require_root()
    disk = small_disk(20)
    assert "a.pt will be overwritten in place" in play(disk, "as_nobody").stderr
    assert {path.name: value_in(path) for path in disk.iterdir()} == {"a.pt": 2, "read-only.pt": 1}


@posix_only
@pytest.mark.slow
def test_what_a_signal_handler_raises_reaches_the_trainer(tmp_path):
    play(tmp_path, "interrupted")


@pytest.mark.slow
@pytest.mark.skipif(bool(OLD), reason="needs torch 2")
def test_a_save_in_a_compiled_function_is_protected(tmp_path):
    assert "1 save protected" in play(tmp_path, "compiled").stderr


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_a_file_that_another_program_holds_is_overwritten(tmp_path):
    (tmp_path / "a.pt").write_bytes(b"old")
    with open(tmp_path / "a.pt", "rb"):
        assert "another program has it open" in play(tmp_path, "saves", "2").stderr
    assert (os.listdir(tmp_path), value_in(tmp_path / "a.pt")) == (["a.pt"], 1)


@linux_only
@pytest.mark.skipif(not OLD, reason="needs what .ci/stages/versions builds")
def test_old_torch_without_memory_says_so_and_does_not_abort(tmp_path):
    assert play_stock(tmp_path, "short_of_memory").returncode != 0
    assert value_in(tmp_path / "a.pt") is None
    assert play(tmp_path, "short_of_memory").stdout == "host-memory\n"
    assert value_in(tmp_path / "a.pt") == 1
