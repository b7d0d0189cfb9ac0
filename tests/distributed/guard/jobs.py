"""Real gloo ranks on loopback, forked from the test to spare the import of torch."""

import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import suresave
from suresave import events
from suresave.distributed.guard import guard
from suresave.distributed.guard.main_thread import Sampler
from tests import rigs

GRACE = 1
SHORT_GRACE = 0.4  # where no rank has to end by itself within it
# Several times the grace, with room for the guard to ask, hear and act if it wrongly would.
LONG = 4
ALLOWANCE = 5


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def step():
    dist.all_reduce(torch.ones(8))


def mark(name):
    """Tells the test, or another rank, that this point was reached and when."""
    with open(f"{name}.{os.getpid()}", "w") as file:
        file.write(str(time.time()))
    os.replace(file.name, name)


def wait_for(name):
    rigs.wait_until(lambda: os.path.exists(name))


def counted(name, function):
    """Counts the calls that have returned, in a file for each rank."""

    def counting(*arguments):
        result = function(*arguments)
        with open(f"{name}-{os.getpid()}.count", "ab") as file:
            file.write(b".")
        return result

    return counting


def wait_for_more(number, name, folder=".", pid="*"):
    """Until the guard has had so many more chances to do what it must not."""

    def count():
        return sum(path.stat().st_size for path in Path(folder).glob(f"{name}-{pid}.count"))

    goal = count() + number
    rigs.wait_until(lambda: count() >= goal, 60)


def mark_once_blocked(rank):
    """A mark by the main thread itself would come before it is inside the native call."""

    def watch(sampler):
        while not sampler.sample().is_waiting:
            time.sleep(0.02)
        mark(f"blocked-{rank}")

    threading.Thread(target=watch, args=[Sampler(rank)], daemon=True).start()


def deadlock(rank, failing=1):
    """Incident E: one rank raises, and its handler calls a collective that the others never do."""
    step()
    if rank != failing:
        mark(f"stuck-{rank}")
        step()
        return
    try:
        raise RuntimeError("setStorage: out of bounds for storage of size 0")
    except RuntimeError:
        mark(f"stuck-{rank}")
        dist.barrier()


def hang(rank):
    """Each rank waits for a message that never comes, and no error is involved."""
    mark(f"stuck-{rank}")
    dist.recv(torch.ones(1), (rank + 1) % dist.get_world_size())


def work_for_ever():
    while True:
        time.sleep(0.01)


def save_slowly(name):
    """A real save, to a stream that takes its bytes only once the test lets it."""

    class Slow:
        def write(self, data):
            mark("saving")
            wait_for("go-on")
            with open(name, "ab") as file:
                return file.write(data)

        def flush(self):
            pass

    suresave.save({"weight": torch.arange(1000)}, Slow())


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


class Job:
    def __init__(self, folder, body, size, grace, before, environment):
        self.folder, self.size = folder, size
        (folder / "tmp").mkdir()
        address = f"tcp://127.0.0.1:{free_port()}"

        def run_rank(rank):
            os.chdir(folder)
            os.environ.update(environment)
            tempfile.tempdir = str(folder / "tmp")
            sys.stdout = sys.stderr = open("output", "a", buffering=1)  # noqa: SIM115
            os.dup2(sys.stderr.fileno(), 2)
            events.listeners[:] = [lambda event: events.print_message(event.message)]
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                before(rank)
                guard(grace)
                dist.init_process_group("gloo", init_method=address, rank=rank, world_size=size)
                step()
                body(rank)
            except Exception:  # as torch.multiprocessing.spawn does
                traceback.print_exc()
                sys.exit(1)

        self.ranks = [rigs.forked(run_rank, rank) for rank in range(size)]

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def time_of(self, *names):
        """When the last of these marks was made, once all of them are."""
        rigs.wait_until(lambda: all((self.folder / name).exists() for name in names), 60)
        return max(float((self.folder / name).read_text()) for name in names)

    def stuck_since(self):
        return self.time_of(*(f"stuck-{rank}" for rank in range(self.size)))

    def wait_until_blocked(self, ranks=None):
        self.time_of(*(f"blocked-{rank}" for rank in ranks or range(self.size)))

    def wait_for_more(self, number, name, rank=None):
        wait_for_more(number, name, self.folder, "*" if rank is None else self.ranks[rank].pid)

    def wait_for_output(self, text):
        rigs.wait_until(lambda: (self.folder / "output").exists() and text in self.output, 60)

    def release(self, name):
        (self.folder / name).touch()

    def send(self, number, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            os.kill(self.ranks[rank].pid, number)

    def running(self):
        return [process.is_alive() for process in self.ranks]

    def exit_codes(self):
        with suppress(AssertionError):
            rigs.wait_until(lambda: not any(self.running()), 45)
        assert not any(self.running()), self.output
        return [process.exitcode for process in self.ranks]

    def assert_ends_in_failure(self, since, within):
        assert all(self.exit_codes()), self.output
        seconds = time.time() - since
        print(f"ended after {seconds:.2f} s")
        assert seconds < within, self.output

    def assert_succeeds(self):
        assert self.exit_codes() == [0] * self.size, self.output
        assert "Ending" not in self.output


@contextmanager
def running(folder, body, size=2, grace=GRACE, before=lambda rank: None, environment=()):
    job = Job(folder, body, size, grace, before, dict(environment))
    try:
        yield job
    finally:
        for process in job.ranks:
            process.kill()
            process.join()
