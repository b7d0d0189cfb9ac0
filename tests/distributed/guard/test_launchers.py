"""The guard in real scripts, under real launchers."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from suresave.distributed import internals
from tests import rigs
from tests.distributed.guard.jobs import ALLOWANCE, free_port, is_gone

pytestmark = [rigs.posix_only, pytest.mark.slow]

INCIDENT_E = """
    import os, pathlib, signal, time, torch, torch.distributed as dist
    signal.signal(signal.SIGTERM, lambda *_: None)  # as Lightning does, so torchrun cannot end it
    dist.init_process_group("gloo")
    dist.barrier()
    pathlib.Path(f"stuck-{dist.get_rank()}").touch()
    try:
        if dist.get_rank() == 1:
            raise RuntimeError("setStorage: out of bounds for storage of size 0")
        dist.all_reduce(torch.ones(4))
    except RuntimeError:
        print("Summoning checkpoint.")
        dist.barrier()
"""

# Two ranks with the interpreter's real ways of ending, for the price of one import of torch.
FORKED_PAIR = """
    import atexit, os, sys, threading, time, torch, torch.distributed as dist, suresave
    rank = int(os.fork() == 0)
    suresave.install(grace=1)
    dist.init_process_group("gloo", init_method="file://{store}", rank=rank, world_size=2)
    dist.barrier()
"""


def torchrun(*options):
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
        *("--master-addr", "127.0.0.1", "--master-port", str(free_port()), *options),
    ]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments):
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        started.append(
            rigs.start_suresave(*arguments, cwd=tmp_path, env=environment, start_new_session=True)
        )
        return started[-1]

    yield start
    for launcher in started:
        if launcher.poll() is None:
            for process in psutil.Process(launcher.pid).children(recursive=True):
                process.kill()
            launcher.kill()


def wait_until_stuck(folder):
    marks = [folder / f"stuck-{rank}" for rank in range(2)]
    rigs.wait_until(lambda: all(mark.exists() for mark in marks))
    return max(mark.stat().st_mtime for mark in marks)


def ranks_of(launcher):
    processes = psutil.Process(launcher.pid).children(recursive=True)
    return [process.pid for process in processes if "RANK" in process.environ()]


def test_incident_e_ends_under_run_and_torchrun_with_its_first_error(tmp_path, start):
    script = rigs.write_script(tmp_path, INCIDENT_E)
    launcher = start("run", "--grace", "2", "--", *torchrun(), script)
    since = wait_until_stuck(tmp_path)
    ranks = ranks_of(launcher)
    rigs.wait_until(lambda: all(map(is_gone, ranks)), timeout=30)
    assert len(ranks) == 2
    assert 2 < time.time() - since < 2 + ALLOWANCE
    result = rigs.finish(launcher)
    assert result.returncode == 1
    assert result.stderr.count("The first error, on rank 1:") == 1
    assert "rank 0: in a collective: all_reduce" in result.stderr


def test_ctrl_c_at_the_terminal_leaves_no_process_behind(tmp_path, start):
    script = rigs.write_script(tmp_path, INCIDENT_E)
    launcher = start("run", "--grace", "0", "--", *torchrun(), script)
    wait_until_stuck(tmp_path)
    rigs.read_until(launcher.stderr, "this is only a report")  # so this much is how stock hangs
    everyone = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
    ranks, since = ranks_of(launcher), time.time()
    os.killpg(launcher.pid, signal.SIGINT)
    rigs.wait_until(lambda: all(map(is_gone, ranks)), timeout=25)
    assert time.time() - since < ALLOWANCE
    assert rigs.finish(launcher).returncode
    assert all(map(is_gone, everyone))


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="needs a newer torch")
def test_a_restart_is_not_ended_by_what_the_first_attempt_left_in_the_store(tmp_path, start):
    script = rigs.write_script(
        tmp_path,
        """
        import os, time, torch.distributed as dist
        from suresave.distributed.internals import attempt_prefix, default_store
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        # gloo's own stale addresses would trip it up. They alone are cleared.
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        if attempt == "1" and rank == 0:
            for key in store.list_keys():
                if "/cpu/" in key:
                    store.delete_key(key)
            store.set("cleared", "")
        if attempt == "1":
            store.wait(["cleared"])
        dist.init_process_group("gloo")
        open(f"prefix-{attempt}-{rank}", "w").write(attempt_prefix())
        default_store().add("survivor", 1)
        dist.barrier()
        if attempt == "0" and rank == 1:
            raise ValueError("the first attempt fails")
        time.sleep(3)
        dist.barrier()
        assert default_store().add("survivor", 0) == 4
        """,
    )
    result = rigs.finish(
        start("run", "--grace", "1", "--", *torchrun("--max-restarts", "1"), script)
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("rank 1 died of ValueError") == 1
    a, b, c, d = (path.read_text() for path in sorted(tmp_path.glob("prefix-*")))
    assert a == b != c == d


def test_nodes_agree_on_a_new_name_whatever_an_earlier_attempt_left():

    store = dist.HashStore()
    with ThreadPoolExecutor(3) as ranks:
        first = set(ranks.map(lambda rank: internals._agree_on_a_name(store, rank, 3), range(3)))
        time.sleep(0.3)  # its rank 0 is gone by the time of a restart
        early = [ranks.submit(internals._agree_on_a_name, store, rank, 3) for rank in (1, 2)]
        rigs.wait_until(lambda: store.add("suresave/attempt/tickets", 0) == 4)
        second = {internals._agree_on_a_name(store, 0, 3), *(rank.result() for rank in early)}
    assert len(first) == len(second) == 1
    assert first != second


def test_an_uncaught_error_ends_its_rank_despite_a_thread_and_the_peer_too(tmp_path):
    source = FORKED_PAIR.format(store=tmp_path / "store")
    source += """
    if rank == 1:
        threading.Thread(target=time.sleep, args=[600]).start()
        raise ValueError("bad batch")
    time.sleep(600)
    """
    result = rigs.run_python(tmp_path, source, expect=1)  # returns once both have closed stderr
    assert result.stderr.count("Ending the job within 1 second: rank 1 died of ValueError") == 1
    assert "rank 0: at work: <module> (train.py:" in result.stderr


def test_a_script_that_caught_an_exit_ends_in_good_order(tmp_path):
    source = FORKED_PAIR.format(store=tmp_path / "store")
    source += """
    try:
        sys.exit(2)
    except SystemExit:
        pass
    if rank == 0:
        assert os.wait()[1] == 0
        time.sleep(2.5)
    """
    assert "Ending" not in rigs.run_python(tmp_path, source).stderr


def test_a_process_without_a_group_gets_no_thread_to_join_and_no_wrapper_on_its_exits(tmp_path):
    source = """
        import inspect, os, sys, threading
        assert not [name for name in sys.modules if name.startswith("suresave")]
        import torch
        assert threading.active_count() == 1
        assert all(map(inspect.isbuiltin, (os._exit, sys.exit)))
    """
    rigs.run_protected(tmp_path, source)


def test_run_refuses_a_negative_grace_time():
    command = [sys.executable, "-m", "suresave", "run", "--grace", "-1", "-m", "this"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "grace time" in result.stderr) == (2, True)
