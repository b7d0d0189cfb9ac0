import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from suresave.cli import _program
from suresave.events import Kind
from suresave.protection import journal, liveness
from tests import rigs
from tests.journals import GB, event, lag, lines, mirrored, of_mirror, saved
from tests.stored.releases import HOME

DAY = 86400


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    folder = tmp_path / "suresave" / "runs"
    folder.mkdir(parents=True)
    monkeypatch.setattr(journal, "state_folder", lambda name, creates=True: str(folder))
    return folder


def started(**fields):
    own = {"pid": os.getpid(), "command": ["python", "train.py"], **liveness.identity()}
    return event("started", **{"time": time.time(), "folder": os.getcwd(), **own, **fields})


def write(runs, entries, number=0, age=0):
    path = runs / f"20260101-120000-{number:06x}.jsonl"
    path.write_bytes(entries if isinstance(entries, bytes) else lines(entries))
    os.utime(path, (then := time.time() - age, then))
    return path


def status(*words, expect=0):
    result = CliRunner().invoke(_program, ["status", *words], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def report(*words):
    return json.loads(status(*words, "--json").splitlines()[-1])


def test_without_runs_it_says_so(runs):
    runs.rmdir()
    assert (report(), "No run is on record" in status(), runs.exists()) == ([], True, False)


@pytest.mark.parametrize(
    ("ending", "state", "words"),
    [
        ({"status": 0}, "finished", "finished after 3 hours"),
        ({"status": 143, "signal": 15}, "stopped", "by SIGTERM"),
        ({"status": -9, "cause": "host-memory"}, "failed", "[host-memory], killed by SIGKILL"),
        ({"status": 0xC0000005}, "failed", "exit code 0xC0000005"),
        ({"status": 1, "cause": "of-a-later-release"}, "failed", "of-a-later-release"),
    ],
)
def test_it_says_how_a_run_ended(ending, state, words, runs):
    path = write(runs, [started(), event("paused"), event("ended", seconds=10_000, **ending)])
    [run] = report()
    assert (run["state"], run["cause"], run["id"]) == (state, ending.get("cause"), path.stem)
    assert (run["journal"], run["last_checkpoint"]) == (str(path), None) and words in status()


@pytest.mark.parametrize(
    ("fields", "age", "state", "is_certain"),
    [
        ({}, DAY, "running", True),
        ({"pid_start": 1.0}, 0, "lost", True),  # its id is another process's now
        ({"pid": 2**30}, 0, "lost", True),
        ({"pid_space": "before a reboot"}, None, "lost", True),
        ({"pid_space": "a container", "pid": 2**30}, 0, "running", False),
        ({"host": "node7", "pid": 2**30}, 100, "running", False),
        ({"host": "node7"}, DAY, "lost", False),
    ],
)
def test_without_an_ending_it_goes_by_the_launcher(fields, age, state, is_certain, runs):
    before_the_boot = time.time() - psutil.boot_time() + 60
    write(runs, [started(**fields)], age=before_the_boot if age is None else age)
    [run] = report()
    assert (run["state"], run["is_certain"]) == (state, is_certain)
    assert ("judged by its journal" not in status()) == is_certain


def test_a_journal_without_a_host_or_without_its_start_is_judged_with_a_doubt(runs):
    write(runs, [event("started", 2, pid=2**30)], 1)
    write(runs, [saved("a.pt", 1)], 2)
    assert [(run["state"], run["is_certain"]) for run in report()] == [
        ("lost", False), ("running", False),
    ]  # fmt: skip
    assert status().count("unsure") == 2


def test_a_quiet_launcher_keeps_its_journal_fresh(runs):
    path = write(runs, [], age=DAY)

    def beat():
        liveness._HEARTBEAT_SECONDS = 0.01
        liveness.start_heartbeat(str(path))
        return rigs.wait_until(lambda: time.time() - path.stat().st_mtime < DAY / 2)

    assert rigs.in_child(beat)


def test_it_looks_whether_the_checkpoint_is_still_there(runs, tmp_path):
    (file := tmp_path / "step1.pt").write_bytes(b"x")
    now = time.time()
    write(runs, [started(folder=str(tmp_path)), saved(file, now - 200)])
    assert "step1.pt (1.0 GB, 3 minutes ago)\n" in status()
    os.utime(file, (now + DAY, now + DAY))
    assert "overwritten since" in status()
    file.unlink()
    found = report()[0]["last_checkpoint"]
    assert [found[name] for name in ("path", "time", "nbytes")] == [str(file), now - 200, GB]
    assert found["on_disk"] == "gone" and "it is GONE" in status()


def test_before_its_first_save_it_has_the_checkpoint_that_it_resumed_from(runs, tmp_path):
    (folder := tmp_path / "checkpoint-5").mkdir()
    (folder / "model").write_bytes(bytes(3000))
    os.utime(folder, (then := time.time() - 3 * DAY, then))
    write(runs, [started(folder=str(tmp_path)), event("resumed", time.time(), path="checkpoint-5")])
    assert "checkpoint-5 (3.0 kB, 3 days ago), which it resumed from" in status()


def test_it_shows_how_far_each_mirror_is_behind_and_what_was_restored(runs):
    now = time.time()
    entries = [
        of_mirror("restored", now - 900, path="/w/out/step1.pt", nbytes=GB, seconds=9, step=1),
        mirrored(now - 800, 2),
        lag(now - 700, 0, mirror="/mnt/copy"),
        of_mirror("mirror-outage", now - 500, cause="storage-lost"),
        event("restarted", now - 400),
        lag(now - 300, 2, now - 600),
    ]
    write(runs, [started(folder="/w"), *entries])
    shown = status("120000")
    for words in (
        "mirror      s3://b/run is 2 checkpoints behind, for 10 minutes (1.0 GB to send); the last "
        "upload was out/step2.pt\n  restored    out/step1.pt (1.0 GB)\n  warning     8 minutes "
        "ago: uploads to s3://b/run fail: the storage failed or went away [storage-lost]\n",
        "mirror      /mnt/copy is up to date\n",
        "restored out/step1.pt from s3://b/run (1.0 GB in 9.00 s)",
        "mirrored out/step2.pt to s3://b/run (1.0 GB in 20 s)",
    ):
        assert words in shown
    bucket, copy = report()[0]["mirrors"]
    assert bucket == {
        "url": "s3://b/run",
        "folder": "/w/out",
        "behind": 2,
        "behind_since": now - 600,
        "unsent_bytes": GB,
        "last_mirrored": {"path": "/w/out/step2.pt", "time": now - 800, "nbytes": GB, "step": 2},
        "restored": [{"path": "/w/out/step1.pt", "time": now - 900, "nbytes": GB, "step": 1}],
        "outage": {"time": now - 500, "cause": "storage-lost"},
        "taken": None,
        "not_mirrored": None,
    }
    assert (copy["behind"], copy["outage"]) == (0, None)
    write(runs, [started(), *entries, mirrored(now, 4), lag(now, 0), event("ended", status=0)])
    assert "s3://b/run was up to date" in status() and "warning" not in status()


def test_the_list_knows_what_became_of_a_mirror_many_saves_ago(runs):
    entries = [of_mirror("restored", path=name) for name in ("best.pt", "last.pt")]
    entries += [mirrored(1, 1), of_mirror("mirror-outage", 2), mirrored(3, 2), lag(3, 0)]
    entries += [of_mirror("mirror-taken", 4, host="node7")]
    ending = [of_mirror("not-mirrored", 8, cause="file-locked")]
    ending += [event("ended", 9, status=1, cause="file-locked")]
    write(runs, [started(), *entries, *[saved("last.pt", 5)] * 300, *ending])
    [mirror] = report()[0]["mirrors"]
    assert [mirror] == report("120000")[0]["mirrors"] and len(mirror["restored"]) == 2
    assert (mirror["taken"], mirror["outage"]) == ({"time": 4, "host": "node7"}, None)
    shown = status()
    assert "another run on node7 has taken over" in shown and "up to date" not in shown
    assert (
        "failed: exit code 1; the newest checkpoint did not reach s3://b/run: another run" in shown
    )


def test_it_lists_the_recent_runs_and_every_live_one_the_newest_first(runs):
    for number in range(1, 30):
        write(runs, [started(time=number, pid=2**30), event("ended", status=0)], number, -number)
    write(runs, [started(time=0)], 0, age=50)
    assert [int(run["id"][-6:], 16) for run in report()] == [*range(29, 19, -1), 0]
    assert "19 more journals" in status()


def test_a_run_is_named_by_any_part_of_its_id_that_no_other_has(runs):
    paths = [write(runs, [started()], number) for number in (0xAB01, 0xAB02)]
    for name in ("AB01", paths[0].stem, paths[0].name, str(paths[0]), "ab01 "):
        assert [run["id"] for run in report(name)] == [paths[0].stem]
    assert "is a part of 2 ids" in status("ab0", expect=2)
    assert "No run's id holds 'zz'" in status("zz", expect=2)


def test_a_rotated_journal_is_read_across_its_files(runs):
    notes = [saved("rng.pt", 5, nbytes=100)] * 500
    path = write(runs, [started(time=1), *notes, event("ended", 9, status=0)])
    Path(journal.older_part(str(path))).write_bytes(lines([started(time=1), saved("old.pt", 2)]))
    [run] = report()
    assert run["last_checkpoint"]["path"].endswith("old.pt")
    assert [each["time"] for each in report("120000")[0]["events"]] == [1, 2, *[5] * 500, 9]


def test_lines_that_are_cut_blank_or_foreign_cost_no_others(runs):
    junk = b" " * 90 + lines([saved("a.pt")]) + b'[1]\n\xff\xfe\n{"kind": 3}\n' + b"[" * 9999
    later = lines([event("of-a-later-release", news=[1]), event("ended", status=0, news=2)])
    text = lines([started()]) + junk + b"\n\0\0" + later + b'{"version": 1, "kind": "sav'
    write(runs, b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    [run] = report()
    assert (run["state"], run["command"]) == ("finished", ["python", "train.py"])
    assert run["last_checkpoint"]["path"].endswith("a.pt")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "holds no event"),
        (b'{"kind": "x", "loss": 1}\nPK\x03\x04', "holds no event"),
        (lines([event("started", version=2)]), "Upgrade suresave"),
    ],
)
def test_a_journal_that_it_cannot_read_is_named_and_hides_no_other(text, words, runs):
    write(runs, text, 0xBAD)
    good = write(runs, [started()])
    (runs / "notes.jsonl").write_text("mine")
    assert [run["id"] for run in report()] == [good.stem]
    assert words in status() and words in status("bad", expect=1)


def test_no_value_of_any_field_ends_in_a_traceback_or_reaches_the_terminal(runs):
    chance, text = random.Random(0), "[red]\x1b[2J\x07{0}%s\0\ud800\n.pt"
    odd = [None, True, -1, 0, 1e-9, 3, 2**62, 10**400, float("nan"), "", text, [text], [1], {}]
    for _ in range(10):
        entries = [
            {name: chance.choice(odd) for name in journal.FIELDS}
            | {name: text for name in ("path", "cause", "mirror") if chance.random() < 0.5}
            | {"version": 1, "kind": kind, "time": chance.choice([0, 1e9, 1e10])}
            for kind in ("started", *chance.choices([*Kind.__args__, *["saved"] * 20], k=200))
        ]
        write(runs, entries)
        shown = status("120000")
        assert shown.replace("\n", "").isprintable() and r"[red]\x1b[2J\x07{0}%s" in shown
        assert "NaN" not in status("120000", "--json")


def test_a_terminal_gets_lines_that_fit_and_paths_that_are_whole(runs, monkeypatch, capsys):
    path = "out/some-model-with-a-long-name/checkpoint-12000"
    failure = event("failed", time.time(), path=path, cause="file-too-large")
    write(runs, [started(folder="/w", host="node7"), failure])
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _program.main(["status", "120000"], standalone_mode=False)
    shown = capsys.readouterr().out
    assert max(map(len, shown.splitlines())) <= 80 and shown.count(path) == 2


@pytest.mark.parametrize("path", sorted(HOME.glob("*/*.jsonl")), ids=lambda path: path.parent.name)
def test_it_reads_the_journal_of_each_release(path, runs):
    (runs / path.name).write_bytes(path.read_bytes())
    [run] = report()
    assert (run["state"], run["last_checkpoint"]["path"][-9:]) == ("finished", "step_4.pt")
    shown = status(path.stem)
    for words in (
        "paused: no room for step_1.pt (2.0 MB needed",
        "there is room again",
        "restart 1, as the trainer failed: killed by SIGKILL",
        "resumed from step_2.pt",
        "--keep deleted step_1.pt",
        "saved step_5.pt (2.0 MB in",
        "with NaN or infinity",
    ):
        assert words in shown


@rigs.linux_only
@pytest.mark.slow
def test_it_follows_a_real_run_through_a_pause_to_a_kill_without_torch(runs, small_disk):
    source = """
        import os, shutil, sys, torch, suresave
        model = torch.nn.Linear(700, 700)
        with suresave.Checkpointer("own", {"model": model}, every=1, keep=1) as checkpoints:
            for step in (1, 2):
                model.weight.data += 1
                checkpoints.step(step)
        for step in (1, 2, 3):
            os.mkdir(f"step-{step}")
            torch.save(model.state_dict(), f"step-{step}/model.pt")
            shutil.rmtree(f"step-{step - 1}", ignore_errors=True)
        os.rename("step-3", "final")
        torch.save({"step": 3}, "notes.pt")
        print("saved", flush=True), sys.stdin.readline()
        model.weight.data[0] = float("nan")
        torch.save(model.state_dict(), "last.pt")
        print("saved", flush=True), sys.stdin.readline()
    """
    disk = small_disk(16)
    script = rigs.write_script(disk, source)
    environment = {**os.environ, "TMPDIR": str(runs.parent)}
    launcher = rigs.start_suresave("run", script, cwd=disk, env=environment, start_new_session=True)
    try:
        rigs.read_until(launcher.stdout, "saved")
        assert report()[0]["state"] == "running"
        filler = rigs.fill(disk)
        print(file=launcher.stdin, flush=True)
        rigs.wait_until(lambda: report()[0]["state"] == "paused")
        assert "no room for last.pt (2.0 MB needed, 0 bytes free)" in status()
        filler.unlink()
        rigs.read_until(launcher.stdout, "saved")
        assert report()[0]["state"] == "running"
    finally:
        os.killpg(launcher.pid, signal.SIGKILL)
        rigs.finish(launcher)
    [run] = report()
    assert (run["state"], run["last_checkpoint"]["path"]) == ("lost", str(disk / "final/model.pt"))

    program = "import sys; sys.modules['torch'] = None; import suresave.cli as c; c.main()"
    shown = subprocess.check_output([sys.executable, "-c", program, "status", run["id"]], text=True)
    deleted = [line.split()[-1] for line in shown.splitlines() if "the trainer deleted" in line]
    assert deleted == ["own/step-00000001.pt", "step-1", "step-2"]
    assert "NaN or infinite values in last.pt" in shown and "6 took" in shown
