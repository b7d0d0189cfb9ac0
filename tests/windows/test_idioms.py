"""Each way of saving, with Windows' rule that an open file is neither renamed nor deleted."""

import os
import subprocess
import sys

import pytest

from tests import rigs
from tests.differential import file_programs
from tests.idioms import IDIOMS, value_in
from tests.states import weights

NAMES = [name for name in IDIOMS if name != "export"]  # which takes a minute to import here
START = f"""
    import os, pathlib, sys, threading, torch
    sys.path.insert(0, {str(rigs.ROOT)!r})
    from tests.idioms import IDIOMS

    def save(name, folder, megabytes):
        state = {{"weight": torch.full((megabytes * 250_000,), 2.0)}}
        if name == "shutil_copy":
            torch.save(state, source := f"source-{{megabytes}}")
            state = {{"file": source}}
        IDIOMS[name](pathlib.Path(folder, name), state)
"""


@pytest.fixture
def disk(small_disk, tmp_path):
    folder = small_disk(len(NAMES) + 8)
    for name in NAMES:
        (folder / name).mkdir()
        state = weights(1)
        if name == "shutil_copy":
            IDIOMS["torch_into_open"](tmp_path, state)
            state = {"file": tmp_path / "last.pt"}
        IDIOMS[name](folder / name, state)
    return folder


def values_in(disk):
    return {name: value_in(disk / name, name) for name in NAMES}


def test_a_full_disk_keeps_each_old_checkpoint_and_a_later_save_replaces_it(disk, tmp_path):
    source = f"""{START}
    for name in {NAMES!r}:
        try:
            save(name, {str(disk)!r}, 12)
        except Exception as error:
            print(name, error.cause, flush=True)
    print("look", flush=True)
    input()
    for name in {NAMES!r}:
        save(name, {str(disk)!r}, 1)
    """
    script = rigs.write_script(tmp_path, source)
    with open(tmp_path / "said", "w") as said:
        job = rigs.start_suresave("run", "--wait-for-space=0", script, cwd=tmp_path, stderr=said)
        assert rigs.read_until(job.stdout, "look").split()[1::2] == ["disk-full"] * len(NAMES)
        assert values_in(disk) == dict.fromkeys(NAMES, 1)
        assert rigs.finish(job, "\n").returncode == 0
    assert values_in(disk) == dict.fromkeys(NAMES, 2)
    assert [len(os.listdir(disk / name)) for name in NAMES] == [1] * len(NAMES)
    assert "not protected" not in (tmp_path / "said").read_text()


def test_a_kill_while_each_waits_for_room_leaves_the_old_checkpoints(disk, tmp_path):
    source = f"""{START}
    from suresave import events

    paused = threading.Semaphore(0)
    events.listeners.append(lambda event: event.kind == "paused" and paused.release())
    for name in {NAMES!r}:
        threading.Thread(target=save, args=(name, {str(disk)!r}, 12)).start()
        paused.acquire()
    os.kill(os.getpid(), 9)
    """
    rigs.run_protected(tmp_path, source, expect=9)
    assert values_in(disk) == dict.fromkeys(NAMES, 1)


def test_programs_that_handle_their_own_files_print_what_they_do_under_stock(tmp_path):
    jobs = []
    for words in ([], ["-m", "suresave", "run"]):
        (home := tmp_path / str(len(words))).mkdir()
        command = [sys.executable, *words, file_programs.__file__]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        jobs.append(subprocess.Popen(command, cwd=home, text=True, **pipes))
    stock, ours = map(rigs.finish, jobs)
    assert (stock.returncode, ours.returncode) == (0, 0), stock.stderr + ours.stderr
    assert ours.stdout.splitlines() == stock.stdout.splitlines()
    found = [sorted(p.relative_to(h) for p in h.rglob("*")) for h in tmp_path.iterdir()]
    assert found[0] == found[1]
