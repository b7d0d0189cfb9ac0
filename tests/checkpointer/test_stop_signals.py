import itertools
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from suresave import Checkpointer, CheckpointError
from suresave.signals import loader_workers, transparent
from tests import rigs
from tests.checkpointer import needs_checkpointer
from tests.checkpointer.loops import Tiny, Training, resume, steps_in
from tests.rigs import posix_only
from tests.states import assert_same

pytestmark = [needs_checkpointer, pytest.mark.filterwarnings("ignore::UserWarning")]


def crash(folder, tiny, total, error, **options):
    with (
        pytest.raises(type(error)) as raised,
        Checkpointer(folder, tiny.state, every=4, keep=1, **options) as checkpoints,
    ):
        tiny.train(checkpoints, range(checkpoints.resume() + 1, total + 1))
        raise error
    assert raised.value is error


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        KeyboardInterrupt(),
        torch.cuda.OutOfMemoryError(),
        SystemExit(3),
        CheckpointError("bad-path", "of another save"),
    ],
    ids=repr,
)
def test_an_exception_saves_a_file_of_its_own(error, tmp_path, caplog):
    crash(tmp_path, tiny := Tiny(), 6, error)
    assert (steps_in(tmp_path), steps_in(tmp_path, "interrupted")) == ([4], [6])
    assert (resume(tmp_path, tiny.state), tiny.value) == (4, 4)
    assert f"00000006.pt is newer, but was saved when {type(error).__name__}" in caplog.text
    assert (resume(tmp_path, tiny.state, interrupted=True), tiny.value) == (6, 6)


def test_it_is_taken_when_it_is_the_only_one_and_a_crash_loop_does_not_pile_them_up(tmp_path):
    for total in (1, 2, 3):
        crash(tmp_path, Tiny(), total, ValueError())
    assert (steps_in(tmp_path, "interrupted"), resume(tmp_path, Tiny().state)) == ([3], 3)


def test_a_crash_before_the_first_step_saves_nothing(tmp_path):
    crash(tmp_path, Tiny(), 0, ValueError())
    assert not list(tmp_path.glob("*.pt"))


def test_the_original_error_is_raised_even_if_that_save_fails(small_disk, caplog):
    crash(small_disk(5), Tiny(3), 5, ValueError())
    assert "The state at this ValueError could not be saved" in caplog.text


class TwoHalves(torch.optim.Optimizer):
    def __init__(self, parameter, between):
        super().__init__([parameter], {"lr": 1})
        self.weight, self.between = parameter.data, between

    def step(self):
        self.weight[0] += 1
        self.between()
        self.weight[1] += 1


def halves(folder, between):
    """Three updates, with `between(checkpoints)` called in the middle of the second."""
    tiny = Tiny()
    optimizer = TwoHalves(tiny.model.weight, lambda: step == 2 and between(checkpoints))
    with Checkpointer(folder, {**tiny.state, "optimizer": optimizer}, every=99) as checkpoints:
        for step in (1, 2, 3):
            optimizer.step()
            checkpoints.step(step)


def test_an_error_in_a_half_done_update_saves_nothing(tmp_path, caplog):
    with pytest.raises(ZeroDivisionError):
        halves(tmp_path, lambda _: 1 / 0)
    assert not list(tmp_path.glob("*.pt"))
    assert "in the middle of the optimizer's step" in caplog.text


def test_ctrl_c_lets_the_update_finish(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        halves(tmp_path, lambda _: signal.raise_signal(signal.SIGINT))
    [path] = tmp_path.glob("interrupted-*")
    assert torch.load(path)["model"]["weight"][:2].tolist() == [2, 2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_save_that_is_asked_for_in_an_update_waits_for_the_step(tmp_path):
    halves(tmp_path, lambda checkpoints: checkpoints.save(1))
    assert torch.load(tmp_path / "step-00000002.pt")["model"]["weight"][:2].tolist() == [2, 2]
    assert steps_in(tmp_path) == [2, 3]


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_signal_saves_at_the_next_step_and_an_earlier_handler_still_runs(name, tmp_path):
    number, calls = getattr(signal, name), []

    def earlier(*_):
        calls.append(number)
        sys.exit(0)

    before = signal.signal(number, earlier)
    try:
        with pytest.raises(SystemExit) as ended:
            Training().run(
                tmp_path, 9, before_step_call=lambda s: s == 5 and signal.raise_signal(number)
            )
        assert signal.getsignal(number) is earlier
    finally:
        signal.signal(number, before)
    assert (ended.value.code, calls) == (128 + number, [number])
    assert (steps_in(tmp_path), steps_in(tmp_path, "interrupted")) == ([3, 5], [])


@posix_only
def test_signals_can_be_left_alone(tmp_path):
    with Checkpointer(tmp_path, Tiny().state, every=1, signals=False):
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@rigs.linux_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_signal_to_the_whole_group_with_its_workers(context, name, tmp_path):
    number = getattr(signal, name)

    def train():
        os.setsid()
        training = Training(1, context=context)
        train_on = training.train_on

        def signalled(batch):
            if len(training.progress["losses"]) == 4:
                [worker] = training.loader._iterator._workers
                os.killpg(0, number)
                worker.join(20 if context == "spawn" else 0.2)  # a spawned one dies of it
            return train_on(batch)

        training.train_on = signalled
        training.run(tmp_path, 9)

    child = rigs.forked(train)
    child.join()
    assert (child.exitcode, steps_in(tmp_path)) == (128 + number, [3, 5])
    assert Training(1).run(tmp_path, 9) == Training(1).run_without_checkpoints(9)


@rigs.linux_only
def test_workers_that_die_of_the_signal_between_two_steps(tmp_path):
    class Stalls(torch.utils.data.Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            if index == 2:
                rigs.wait_until((tmp_path / "between").exists)
                os.kill(os.getppid(), signal.SIGTERM), os.kill(os.getpid(), signal.SIGKILL)
            return index

    def train():
        loader = type(Training().loader)(Stalls(), num_workers=1)
        with Checkpointer(tmp_path, {"data": loader}, every=99) as checkpoints:
            for step, _ in enumerate(loader, 1):
                checkpoints.step(step)
                if step == 2:
                    (tmp_path / "between").touch()

    child = rigs.forked(train)
    child.join()
    assert (child.exitcode, steps_in(tmp_path)) == (143, [2])


@rigs.linux_only
def test_workers_that_die_of_the_signal_while_a_resume_starts_them(tmp_path):
    def die(worker):
        os.kill(os.getppid(), signal.SIGUSR1), os.kill(os.getpid(), signal.SIGKILL)

    def train():
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.05
        training = Training(1)
        training.loader.worker_init_fn = die
        training.run(tmp_path, 9)

    Training(1).run(tmp_path, 2)
    child = rigs.forked(train)
    child.join()
    assert (child.exitcode, steps_in(tmp_path)) == (138, [2])


def step_with_a_worker(folder, mid_step):
    """One step, in which `mid_step(kill)` is called. `kill` ends the loader's worker."""

    def kill():
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGCHLD)  # the kernel's may go to another thread, and be late

    with Checkpointer(folder, Tiny().state, every=9) as checkpoints:
        batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
        [worker] = batches._workers
        mid_step(kill)
        checkpoints.step(1)


@rigs.linux_only
@pytest.mark.parametrize("around", [lambda f: f, transparent], ids=["training", "saving"])
def test_a_worker_that_dies_at_any_line_of_the_signals_handler(around, tmp_path):
    @around
    def signal_and_kill_at_the_line(kill):
        def trace(frame, event, _):
            if next(events) == line:
                (folder / "killed").touch()
                kill()
            return trace

        events = itertools.count()
        sys.settrace(trace)
        signal.raise_signal(signal.SIGTERM)
        sys.settrace(None)

    for line in itertools.count():
        folder = tmp_path / str(line)
        child = rigs.forked(step_with_a_worker, folder, signal_and_kill_at_the_line)
        child.join()
        assert (line, child.exitcode, steps_in(folder)) == (line, 143, [1])
        if not (folder / "killed").exists():
            break
    assert line > 3


@rigs.linux_only
def test_a_worker_that_gets_the_signal_just_before_its_parent(tmp_path):
    def kill_and_signal(kill):
        loader_workers.time = SimpleNamespace(sleep=lambda _: signal.raise_signal(signal.SIGTERM))
        kill()

    child = rigs.forked(step_with_a_worker, tmp_path, kill_and_signal)
    child.join()
    assert (child.exitcode, steps_in(tmp_path)) == (143, [1])


@rigs.linux_only
def test_a_worker_that_dies_without_a_stop_signal_raises_as_in_stock(tmp_path):
    def train():
        with pytest.raises(RuntimeError) as error:
            step_with_a_worker(tmp_path, lambda kill: kill())
        return str(error.value)

    assert "is killed by signal: Killed" in rigs.in_child(train)


@posix_only
@pytest.mark.slow
def test_the_fine_tuning_example_survives_kill_9(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        rigs.require(False, f"cannot download distilgpt2: {error}")
    example = [sys.executable, rigs.ROOT / "examples/finetune.py", "--steps", "5", "--every", "2"]
    example += ["--batch", "1", "--context", "16", "--keep", "1", "--out"]
    with subprocess.Popen([*example, tmp_path / "straight"]) as straight:
        with subprocess.Popen([*example, tmp_path / "killed"]) as victim:
            saved = tmp_path / "killed/step-00000002.pt"
            rigs.wait_until(lambda: saved.exists() or victim.poll() is not None, timeout=280)
            victim.kill()
        assert 5 not in steps_in(tmp_path / "killed")
        again = subprocess.run([*example, tmp_path / "killed"], capture_output=True, text=True)
    assert (straight.returncode, again.returncode, "Resumed from" in again.stderr) == (0, 0, True)
    paths = [tmp_path / run / "step-00000005.pt" for run in ("killed", "straight")]
    assert_same(*(torch.load(path, mmap=True)["model"] for path in paths))
    for path in paths:
        path.unlink()
