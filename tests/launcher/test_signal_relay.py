"""A request to stop, through `suresave run` and whatever stands between it and the ranks."""

import os
import signal
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests import rigs

pytestmark = [rigs.linux_only, pytest.mark.slow]

TRAINER = """
    import ctypes, itertools, os, suresave, sys, time, torch, torch.distributed as dist
    from suresave.integrations import installation
    from suresave.protection import stopping

    def ready():
        os.write(1, f"ready {os.getpid()}\\n".encode())

    def train(rank, size):
        if size > 1:
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        with stopping.training(installation._run, can_save=True) as loop:
            for step in itertools.count(1):
                dist.barrier() if size > 1 else time.sleep(0.01)
                if step == 2 and rank == 0:
                    ready()
                if step == 2 and "stuck" in sys.argv:  # where not even a thread can run
                    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
                    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
                if loop.after_step():
                    torch.save(step, path := f"rank{rank}-step{step}.pt")
                    loop.stop(step, path)

    class Slow:
        def __reduce__(self, once=[ready]):
            while once:
                once.pop()()
            while not os.path.exists("go on"):
                time.sleep(0.01)
            return int, ()

    if "spawn" in sys.argv:
        torch.multiprocessing.start_processes(train, (2,), 2, start_method="fork")
    elif "checkpointer" in sys.argv:
        dist.init_process_group("gloo")
        state = {"model": torch.nn.LayerNorm(1)}
        with suresave.Checkpointer("out", state, every=10**9) as checkpoints:
            for step in itertools.count(1):
                dist.barrier(), checkpoints.step(step)
                if step == 2 and dist.get_rank() == 0:
                    ready()
    elif "unknown" in sys.argv:
        torch.save(Slow(), "G_1.pt"), torch.save(1, "D_1.pt"), time.sleep(999)
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
    print("finished")
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]


@contextmanager
def running(folder, *command):
    """Yields the launcher and rank 0, once that trains."""
    rigs.write_script(folder, TRAINER)
    # Without suresave's wait, torchrun would kill its ranks at once.
    environment = {**os.environ, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    launcher = rigs.start_suresave("run", *command, cwd=folder, env=environment)
    family = []
    try:
        rank = psutil.Process(int(rigs.read_until(launcher.stdout, "ready").split()[-1]))
        family = psutil.Process(launcher.pid).children(recursive=True)
        yield launcher, rank
    finally:
        for process in (launcher, *family):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def in_bash(*arguments):
    return ["--", "bash", "-c", '"$@"; echo finished', "bash", sys.executable, *arguments]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("command", "name", "whom", "ranks"),
    [
        (["--", *TORCHRUN, "train.py"], "SIGTERM", "launcher", 2),
        (["--", *TORCHRUN, "train.py"], "SIGUSR1", "launcher", 2),
        (["--", *TORCHRUN, "train.py"], "SIGTERM", "rank", 2),
        (["train.py", "spawn"], "SIGTERM", "launcher", 2),
        (["train.py", "spawn"], "SIGUSR1", "rank", 2),
        (in_bash("train.py"), "SIGUSR1", "launcher", 1),
    ],
    ids=["torchrun", "torchrun-usr1", "torchrun-rank", "spawn", "spawn-rank", "bash"],
)
def test_all_ranks_save_one_step_and_nothing_goes_on(command, name, whom, ranks, tmp_path):
    number = getattr(signal, name)
    with running(tmp_path, *command) as (launcher, rank):
        (launcher if whom == "launcher" else rank).send_signal(number)
        result = rigs.finish(launcher)
    assert (result.returncode, result.stdout) == (128 + number, ""), result.stderr
    steps = [path.stem.partition("-")[2] for path in tmp_path.glob("rank*.pt")]
    assert steps == steps[:1] * ranks != []
    assert result.stderr.count(f"{name}: the run saves at the end of this step") == 1
    assert result.stderr.count("and the run ends here") == 1


def test_sigusr1_reaches_a_checkpointer_while_torchruns_store_is_there(tmp_path):
    with running(tmp_path, "--", *TORCHRUN, "train.py", "checkpointer") as (launcher, _):
        launcher.send_signal(signal.SIGUSR1)
        result = rigs.finish(launcher)
    assert (result.returncode, len(list(tmp_path.glob("out/step-*.pt")))) == (138, 1), result.stderr


def test_another_trainer_behind_a_shell_finishes_its_save_and_is_then_ended(tmp_path):
    with running(tmp_path, *in_bash("train.py", "unknown")) as (launcher, trainer):
        launcher.terminate()
        rigs.read_until(launcher.stderr, "the save in flight is finished first")
        (tmp_path / "go on").touch()
        assert (launcher.wait(240), has_ended(trainer)) == (-signal.SIGTERM, True)
    assert sorted(path.name for path in tmp_path.glob("*.pt")) == ["D_1.pt", "G_1.pt"]


def test_a_second_signal_ends_a_trainer_that_cannot_run_any_python(tmp_path):
    def has_ended_after_another():
        launcher.terminate()
        return launcher.poll() is not None

    with running(tmp_path, "train.py", "stuck") as (launcher, trainer):
        rigs.wait_until(lambda: trainer.status() == psutil.STATUS_SLEEPING)
        rigs.wait_until(has_ended_after_another)
        assert (launcher.returncode, has_ended(trainer)) == (-signal.SIGTERM, True)
