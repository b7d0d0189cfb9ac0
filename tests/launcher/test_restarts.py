"""`--restarts`, on trainers that really die."""

import json
import signal
import sys
import textwrap

import psutil
import pytest

from suresave.diagnosis.recurrence import Failure
from suresave.launcher.restarts import Restarts
from tests import rigs
from tests.rigs import finish, posix_only, read_until, start_suresave, write_script

COUNTING = """
import os, signal, subprocess, sys, time
with open("starts" + os.environ.get("RANK", ""), "a+") as file:
    file.write(".")
    start = file.tell()
def die():
    os.kill(os.getpid(), getattr(signal, "SIGKILL", 9))
"""
TRAINING = """
import glob, torch
step, state = 0, {"weight": torch.zeros(300_000)}
if found := sorted(glob.glob("step_*.pt")):
    state, step = torch.load(found[-1]), int(found[-1][5:-3])
def train(steps):
    global step
    for step in range(step + 1, step + steps + 1):
        state["weight"] += 1
        torch.save(state, f"step_{step:02}.pt")
"""


@pytest.fixture(autouse=True)
def _state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def start(folder, source, *options, before=()):
    write_script(folder, COUNTING + textwrap.dedent(source))
    return start_suresave("run", *options, *before, "train.py", cwd=folder)


def run(folder, source, *options, before=()):
    result = finish(start(folder, source, *options, before=before))
    print(result.stderr)
    return result


def starts(folder, rank=""):
    return len((folder / f"starts{rank}").read_text())


def journal(folder, kind):
    [path] = folder.glob("state/suresave/runs/*.jsonl")
    return [e for e in map(json.loads, path.read_text().splitlines()) if e["kind"] == kind]


def torchrun(*options):
    return (
        "--",
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        *options,
    )


def test_killed_trainer_starts_again_once_its_orphans_are_gone(tmp_path):
    source = """
        import psutil
        if start == 1:
            sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
            orphan = subprocess.Popen(sleeper, start_new_session=True)
            open("orphan", "w").write(str(orphan.pid))
            die()
        try:
            assert psutil.Process(int(open("orphan").read())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            pass
    """
    with psutil.Popen([sys.executable, "-c", "input()"], stdin=-1) as bystander:
        result = run(tmp_path, source, "--restarts", "3")
        assert bystander.poll() is None
        bystander.communicate(b"\n")
    assert (result.returncode, starts(tmp_path)) == (0, 2)
    assert "Restart 1 of 3 in 1 second." in result.stderr
    assert "1 restart." in result.stderr


@pytest.mark.parametrize("source", ["1 / 0", "import no_such_module"])
def test_bug_is_not_restarted(source, tmp_path):
    result = run(tmp_path, source, "--restarts", "3")
    assert (result.returncode, starts(tmp_path)) == (1, 1)
    assert "Error at train.py:8. It is not restarted: it would only fail again." in result.stderr


@pytest.mark.slow
@posix_only
def test_same_error_twice_with_no_checkpoint_is_the_end(tmp_path):
    result = run(tmp_path, "raise OSError(5, 'secret')", "--restarts", "9")
    assert (result.returncode, starts(tmp_path)) == (1, 2)
    assert "that came twice, with no new checkpoint" in result.stderr
    [refusal] = journal(tmp_path, "not-restarted")
    assert (refusal["verdict"], refusal["error"]) == ("no-progress", "OSError")
    assert "secret" not in json.dumps(journal(tmp_path, "crashed"))


@pytest.mark.slow
@posix_only
def test_restarts_run_out_and_the_last_death_is_passed_on(tmp_path):
    result = run(tmp_path, "die()", "--restarts", "1")
    assert (result.returncode, starts(tmp_path)) == (-signal.SIGKILL, 2)
    assert "--restarts 1 is used up" in result.stderr


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_request_to_the_trainer_alone_is_not_restarted(name, tmp_path):
    source = f"signal.signal(signal.{name}, signal.SIG_DFL); signal.raise_signal(signal.{name})"
    result = run(tmp_path, source, "--restarts", "3")
    assert (result.returncode, starts(tmp_path)) == (-getattr(signal, name), 1)
    assert journal(tmp_path, "ended")[0]["signal"] == getattr(signal, name)


@posix_only
def test_request_that_the_trainer_turns_into_a_failure_is_not_restarted(tmp_path):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: die())
        print("ready", flush=True)
        time.sleep(600)
    """
    process = start(tmp_path, source, "--restarts", "3")
    read_until(process.stdout, "ready")
    process.terminate()
    assert (finish(process).returncode, starts(tmp_path)) == (-signal.SIGKILL, 1)


@pytest.mark.slow
@posix_only
def test_request_between_two_attempts_ends_the_run(tmp_path):
    process = start(tmp_path, "die()", "--restarts", "9")
    read_until(process.stderr, "Restart 3 of 9 in 4 seconds")
    process.terminate()
    assert (finish(process).returncode, starts(tmp_path)) == (-signal.SIGTERM, 3)


def test_delay_doubles_until_there_is_a_new_checkpoint():
    restarts, kill, delays = Restarts(99), Failure("killed", "passing"), []
    for has_progressed in [True, *[False] * 7, True]:
        assert restarts.objection(kill, has_progressed) is None
        delays.append(restarts.delay_seconds)
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60, 1]


@pytest.mark.slow
def test_same_error_is_restarted_while_it_saves_and_keep_counts_all_attempts(tmp_path):
    source = TRAINING + "train(3)\nif start < 3: raise OSError(5, 'Input/output error')"
    result = run(tmp_path, source, "--restarts", "2", "--keep", "step_*.pt=2")
    assert (result.returncode, starts(tmp_path)) == (0, 3)
    assert sorted(path.name for path in tmp_path.glob("*.pt")) == ["step_08.pt", "step_09.pt"]


@pytest.mark.slow
def test_bug_that_the_program_prints_itself_is_not_restarted(tmp_path):
    source = """
        import torch, traceback
        try:
            torch.nn.Linear(2, 2).load_state_dict({})
        except Exception:
            traceback.print_exc()
            sys.exit(1)
    """
    result = run(tmp_path, source, "--restarts", "3")
    assert (result.returncode, starts(tmp_path)) == (1, 1)
    assert "[key-mismatch]. It is not restarted" in result.stderr


@pytest.mark.slow
@posix_only
def test_lost_rank_and_a_hang_are_restarted_and_a_bug_on_one_rank_is_not(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            if start == 1:
                die()
            try:
                {}["loss"]
            except KeyError:
                if start == 2:
                    dist.barrier()
                raise
        dist.all_reduce(torch.ones(1))
    """
    result = run(tmp_path, source, "--restarts", "5", "--grace", "1", before=torchrun())
    assert (result.returncode, starts(tmp_path, 1)) == (1, 3)
    assert "one of its processes was lost. Restart 1 of 5" in result.stderr
    assert "[rank-hang]. Restart 2 of 5" in result.stderr
    assert "KeyError at train.py:16. It is not restarted" in result.stderr


@pytest.mark.slow
@posix_only
def test_trainer_that_the_kernel_kills_for_memory_twice_is_not_started_a_third_time(tmp_path):
    with rigs.memory_cgroup(200 << 20) as group:
        write_script(tmp_path, COUNTING + "hoard = b'x' * (400 << 20)")
        options = {"cwd": tmp_path, "preexec_fn": lambda: group.write_text("0")}
        result = finish(start_suresave("run", "--restarts", "5", "train.py", **options))
    assert starts(tmp_path) == 2
    assert "[host-memory]. It is not restarted" in result.stderr
