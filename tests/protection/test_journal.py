import json
import os
import signal
import stat
import time
from pathlib import Path

import pytest

from suresave.events import Event
from suresave.protection import journal
from tests import rigs
from tests.rigs import MB

pytestmark = rigs.linux_only  # where XDG_STATE_HOME moves the state folder

SAVE = "import torch; torch.save({'weight': torch.ones(500_000)}, 'a.pt')\n"


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def entries(*files):
    return [json.loads(line) for file in files for line in Path(file).read_text().splitlines()]


def the_journal(state):
    [file] = state.glob("suresave/runs/*")
    return file


def event(kind, **details):
    return Event(kind, 0, "", details, time.time())


def test_it_outlasts_a_kill_of_all_processes_and_holds_no_secret(state, tmp_path):
    source = SAVE + (
        "import os, signal, suresave, sys\n"
        "class Leaky:\n"
        "    def __reduce__(self): raise ValueError(os.environ['TOKEN'])\n"
        "for save in (suresave.save, torch.save):\n"
        "    try: save(Leaky(), 'b.pt')\n"
        "    except Exception: pass\n"
        "os.killpg(0, signal.SIGKILL)"
    )
    rigs.write_script(tmp_path, source)
    arguments = [
        "train.py",
        "--key",
        "hunter2",
        "--url=s3://me:hunter2@b",
        "-phunter2",
        "a=hunter2",
    ]
    environment = {**os.environ, "TOKEN": "hunter2", "TMPDIR": str(tmp_path)}
    result = rigs.finish(
        rigs.start_suresave(
            "run", *arguments, cwd=tmp_path, env=environment, start_new_session=True
        )
    )
    assert (result.returncode, "hunter2" in result.stderr) == (-signal.SIGKILL, True)

    started, saved, *rest = entries(file := the_journal(state))
    assert started["command"][1:] == ["train.py", "--key", "...", "--url=...", "...", "..."]
    assert (started["kind"], started["version"], started["folder"]) == ("started", 1, str(tmp_path))
    assert (saved["kind"], saved["path"]) == ("saved", str(tmp_path / "a.pt"))
    assert saved["nbytes"] == (tmp_path / "a.pt").stat().st_size
    assert [e["cause"] for e in rest if e["kind"] == "failed"] == ["unpicklable"] * 2
    assert "hunter2" not in file.read_text()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]


def test_it_records_a_pause_on_its_own_full_disk(small_disk, monkeypatch):
    disk = small_disk(4)
    monkeypatch.setenv("XDG_STATE_HOME", str(disk))
    source = "import contextlib\nwith contextlib.suppress(OSError), open('filler', 'wb') as file:\n"
    script = rigs.write_script(disk, source + "    while True: file.write(bytes(4096))\n" + SAVE)
    launcher = rigs.start_suresave("run", script, cwd=disk)
    rigs.read_until(launcher.stderr, "goes on by itself")
    (disk / "filler").unlink()
    assert rigs.finish(launcher).returncode == 0
    found = entries(the_journal(disk))
    assert [e["kind"] for e in found][:4] == ["started", "paused", "unpaused", "saved"]
    assert (found[1]["free_bytes"], found[-1]["kind"], found[-1]["status"]) == (0, "ended", 0)


@pytest.mark.parametrize("fault", ["a file in its place", "read-only", "full", "deleted"])
def test_one_that_cannot_be_written_changes_nothing(
    fault, state, small_disk, tmp_path, monkeypatch
):
    if fault == "a file in its place":
        state.write_text("mine")
    elif fault != "deleted":
        disk = small_disk(1, "ro" if fault == "read-only" else "")
        monkeypatch.setenv("XDG_STATE_HOME", str(disk))
        if fault == "full":
            rigs.fill(disk)
    source = "import shutil, sys; shutil.rmtree('state', ignore_errors=True); sys.exit(7)"
    result = rigs.run_protected(tmp_path, source, expect=7)
    assert result.stderr.startswith("suresave: 0 saves protected.\n")
    assert result.stderr.count("\n") == 2  # and why that may be


def test_half_a_line_costs_no_other_line(small_disk, monkeypatch):
    disk, write = small_disk(1), os.write
    path, first = disk / "log", {"kind": "x" * 4000}
    journal.append(str(path), b"", create=True)
    os.truncate(path, 0)  # which gives up the room that was reserved
    path.write_bytes(journal.line_of(first))
    filler = rigs.fill(disk)

    def write_and_be_overtaken(fd, data):
        monkeypatch.undo()
        counts.append(write(fd, data))
        filler.unlink()
        with open(path, "ab") as other:
            other.write(journal.line_of({"kind": "next"}))
        return counts[0]

    counts = []
    monkeypatch.setattr(os, "write", write_and_be_overtaken)
    assert journal.append(str(path), journal.line_of({"kind": "y" * 200})) is None
    assert 0 < counts[0] < 200
    assert entries(path) == [first, {"kind": "next"}]


def test_a_long_run_keeps_its_start_and_its_newest_events_within_bounds(state, monkeypatch):
    monkeypatch.setattr(journal, "_FILE_BYTES", 20_000)
    journal.record(path := journal.create(), event("started", command=["python"]))

    def write(rank):
        for step in range(1000):
            journal.record(path, event("saved", step=step, path=f"rank{rank}"))

    for child in [rigs.forked(write, rank) for rank in range(3)]:
        child.join()
    journal.record(path, event("ended"))
    files = list(state.glob("suresave/runs/*"))
    assert len(files) == 2 and sum(file.stat().st_size for file in files) < 150_000  # of 350 kB
    assert entries(path)[0]["kind"] == "started" and "ended" in [e["kind"] for e in entries(*files)]
    assert 999 in [e.get("step") for e in entries(*files)]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_old_and_surplus_journals_go_and_other_files_stay(state, monkeypatch):
    def journal_of(days_ago):
        journal.record(path := journal.create(), event("started"))
        os.truncate(path, MB)
        os.utime(path, (then := time.time() - days_ago * 86400, then))
        return Path(path)

    kept, ancient = [journal_of(days) for days in (1, 2, 3)], journal_of(91)
    (notes := ancient.with_name("notes.jsonl")).write_text("mine")
    os.utime(notes, (0, 0))
    journal.create()
    assert set(notes.parent.iterdir()) == {notes, *kept}
    monkeypatch.setattr(journal, "_FOLDER_BYTES", 2.5 * MB)
    journal.create()
    assert set(notes.parent.iterdir()) == {notes, *kept[:2]}


def test_a_url_is_left_out(state):
    journal.record(path := journal.create(), event("failed", path="s3://me:hunter2@bucket/a.pt"))
    assert entries(path)[0]["path"] == "..."
