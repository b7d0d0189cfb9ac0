"""Real signals to forked trainers under `install()`. The launchers are in `tests/launcher/`."""

import ctypes
import faulthandler
import itertools
import json
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import suresave
from suresave import events
from suresave.integrations import installation
from suresave.protection import save_holds, stopping
from suresave.signals import stop_requests
from tests import rigs
from tests.rigs import linux_only, posix_only

TERM, USR1 = signal.SIGTERM, getattr(signal, "SIGUSR1", None)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(program, *arguments, install=suresave.install, **options):
    def main():
        os.setsid()
        install(**options)
        events.listeners.append(lambda e: e.message and note("said", [e.kind, e.message]))
        program(*arguments)

    return rigs.forked(main)


def status_of(child):
    child.join(120)
    status = child.exitcode
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    return status


def play(program, *arguments, **options):
    return status_of(start(program, *arguments, **options))


def note(topic, value=True):
    with open(f"{topic}.log", "a") as file:
        file.write(json.dumps(value) + "\n")


def noted(topic):
    path = Path(f"{topic}.log")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def said(kind):
    return [message for each, message in noted("said") if each == kind]


class Signals:
    """Sends a signal to its process in the middle of being saved."""

    def __init__(self, number=TERM):
        self.number = number

    def __reduce__(self):
        if self.number:
            os.kill(os.getpid(), self.number)
            rigs.wait_until(stop_requests.is_held if self.number == TERM else lambda: True)
        self.number = 0
        return int, (7,)


def state(number=TERM):
    return {"weight": torch.ones(9), "signal": Signals(number)}


def be_stuck(library=ctypes.CDLL):
    """In native code, which no signal breaks."""
    mutex, libc = ctypes.create_string_buffer(64), library(None)
    libc.pthread_mutex_lock(mutex)
    note("stuck")
    libc.pthread_mutex_lock(mutex)


def wait_until_stuck(child):
    rigs.wait_until(lambda: noted("stuck"))
    rigs.wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)


def train(in_step=lambda step: None, steps=9, can_save=True, batches=None):
    with stopping.training(installation._run, can_save=can_save) as loop:
        for step, _ in enumerate(itertools.islice(batches or itertools.count(), steps), 1):
            in_step(step)
            if due := loop.after_step():
                path = f"rank{os.environ.get('RANK', 0)}-step{step}.pt"
                torch.save(step, path)
                loop.saved()
                if due == "stop":
                    loop.stop(step, path)
    note("finished")


def saved():
    return sorted(path.stem for path in Path().glob("*.pt"))


def raising_at(wanted, number=TERM):
    return lambda step: step == wanted and signal.raise_signal(number)


def to_a_handle():
    with open("model.pt", "wb") as file:
        pickle.dump(state(), file)


def to_a_temporary_file():
    torch.save(state(), "model.pt.tmp")
    os.replace("model.pt.tmp", "model.pt")


def on_a_thread():
    threading.Thread(target=torch.save, args=(state(), "model.pt")).start()
    be_stuck()


@posix_only
@slow
class TestASaveInFlight:
    @pytest.mark.parametrize(
        "save",
        [lambda: torch.save(state(), "model.pt"), to_a_handle, to_a_temporary_file, on_a_thread],
    )
    def test_is_finished_and_then_the_process_dies(self, save):
        assert play(lambda: (save(), note("went on"))) == -TERM
        with open("model.pt", "rb") as file:
            whole = (
                pickle.load(file) if save is to_a_handle else torch.load(file, weights_only=False)
            )
        assert (whole["signal"], noted("went on")) == (7, [])

    def test_so_is_the_rest_of_its_checkpoint_but_not_the_next(self):
        def program():
            save_holds._GAP_SECONDS = 100
            for step in (100, 200, 300):
                torch.save(state(USR1 * (step == 200)), f"G_{step}.pt")
                torch.save(state(0), f"D_{step}.pt")

        assert (play(program), saved()) == (-USR1, ["D_100", "D_200", "G_100", "G_200"])

    @pytest.mark.parametrize("then", [be_stuck, lambda: None], ids=["stuck", "the end"])
    def test_the_signal_is_not_lost_if_no_other_file_follows(self, then):
        def program():
            save_holds._GAP_SECONDS = 0.05 if then is be_stuck else 100
            torch.save(state(), "G_200.pt")
            then()

        assert (play(program), saved()) == (-TERM, ["G_200"])

    @pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
    def test_comes_before_the_scripts_handler(self, name):
        def program(number):
            signal.signal(number, lambda *_: (note("found", saved()), sys.exit(9)))
            torch.save(state(number), "model.pt")

        assert (play(program, getattr(signal, name)), noted("found")) == (9, [["model"]])

    def test_an_open_file_that_nobody_writes_to_is_none(self):
        def program():
            save_holds._IDLE_SECONDS = 0
            with open("model.pt", "wb"):
                signal.raise_signal(TERM)
                be_stuck()

        assert play(program) == -TERM

    @pytest.mark.parametrize("name", ["save", "async_save"])
    def test_of_a_folder(self, name):
        dcp = pytest.importorskip("torch.distributed.checkpoint")
        if not hasattr(dcp, name):
            pytest.skip("needs a later torch")

        class Planner(dcp.DefaultSavePlanner):
            def resolve_data(self, item):
                os.kill(os.getpid(), TERM)
                return super().resolve_data(item)

        def program():
            getattr(dcp, name)({"a": torch.ones(9)}, checkpoint_id="out", planner=Planner())
            be_stuck()

        assert play(program) == -TERM
        dcp.load(loaded := {"a": torch.zeros(9)}, checkpoint_id="out")
        assert loaded["a"].sum() == 9

    def test_a_pause_for_room_goes_on_through_the_scripts_own_sigusr1(self, small_disk):
        filler = rigs.fill(disk := small_disk(9))

        def program():
            signal.signal(USR1, lambda *_: filler.unlink())
            torch.save(torch.ones(1_000_000), disk / "model.pt")

        child = start(program)
        rigs.wait_until(lambda: said("paused"))
        os.kill(child.pid, USR1)
        assert (status_of(child), len(said("unpaused"))) == (0, 1)

    def test_a_pause_for_room_ends(self, small_disk):
        path = small_disk(2) / "model.pt"
        child = start(lambda: torch.save(torch.ones(1_000_000), path))
        rigs.wait_until(lambda: said("paused"))
        os.kill(child.pid, USR1)
        assert status_of(child) == -USR1
        assert "told to stop (SIGUSR1)" in said("failed")[0]


@linux_only
def test_without_one_the_signal_ends_a_process_that_cannot_run_any_python():
    child = start(lambda: (torch.save(1, "G_1.pt"), train(), be_stuck(ctypes.PyDLL)))
    wait_until_stuck(child)
    child.terminate()
    assert status_of(child) == -TERM


@posix_only
@slow
def test_a_native_handler_stays():
    def program():
        with open("stack", "w") as file:
            faulthandler.register(USR1, file)
            train(raising_at(2, USR1))

    assert (play(program), noted("finished")) == (0, [True])
    assert "in train" in Path("stack").read_text()


@posix_only
def test_with_enable_alone_signals_are_as_in_stock():
    status = play(train, raising_at(2), install=installation.activate)
    assert (status, saved()) == (-TERM, [])


@posix_only
class TestInALoop:
    @pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
    def test_the_step_is_finished_and_saved_also_if_the_signal_comes_twice(self, name):
        number = getattr(signal, name)

        def twice(step):
            stop_requests.SAME_REQUEST_SECONDS = 100
            for _ in range(2 * (step == 3)):
                signal.raise_signal(number)

        assert (play(train, twice), saved(), noted("finished")) == (
            128 + number,
            ["rank0-step3"],
            [],
        )
        assert noted("said") == [
            [
                "stopping",
                f"{name}: the run saves at the end of this step, and then ends. "
                "A second signal ends it at once.",
            ],
            ["stopped", f"{name}: step 3 is saved as rank0-step3.pt, and the run ends here."],
        ]

    @pytest.mark.parametrize("set_at", [0, 1])
    def test_the_scripts_handler_is_called_and_its_exit_waits(self, set_at):
        def in_step(step):
            if step == set_at:
                before = signal.signal(TERM, lambda *_: (note("called", saved()), sys.exit(5)))
                assert before is signal.SIG_DFL
            raising_at(2)(step)

        assert play(lambda: (in_step(0), train(in_step))) == 5
        assert (noted("called"), saved()) == ([[]], ["rank0-step2"])

    def test_a_sigusr1_with_a_handler_is_the_scripts_alone(self):
        def in_step(step):
            if signal.getsignal(USR1) is signal.SIG_DFL:  # as Lightning asks
                signal.signal(USR1, lambda *_: note("called"))
            signal.raise_signal(USR1)

        assert (play(train, in_step), len(noted("called")), saved()) == (0, 9, [])

    def test_a_trainer_that_cannot_save_dies_as_in_stock(self):
        assert play(lambda: train(raising_at(2), can_save=False)) == -TERM

    def test_a_request_after_the_last_step_ends_the_script(self):
        def program():
            with stopping.training(installation._run, can_save=True):
                signal.raise_signal(TERM)

        assert (play(program), len(said("stopped"))) == (143, 1)

    def test_so_does_one_before_an_error_that_the_script_catches(self):
        def program():
            with pytest.raises(ZeroDivisionError):
                train(lambda step: (signal.raise_signal(TERM), 1 / 0))

        assert (play(program), said("stopped")) == (-TERM, [])

    @linux_only
    def test_a_second_signal_ends_a_step_that_is_stuck(self):
        def program():
            stop_requests.SAME_REQUEST_SECONDS = 0
            train(lambda step: be_stuck())

        wait_until_stuck(child := start(program))
        child.terminate()
        rigs.wait_until(lambda: said("stopping"))
        assert child.is_alive()
        child.terminate()
        assert (status_of(child), said("stopped")) == (-TERM, [])

    @linux_only
    @slow
    def test_so_does_the_first_after_a_long_time(self):
        def program():
            stopping._STEP_SECONDS = 0
            train(lambda step: be_stuck())

        wait_until_stuck(child := start(program))
        child.terminate()
        assert status_of(child) == -TERM
        assert "no step has ended" in said("not-saved")[0]

    @linux_only
    @slow
    @pytest.mark.parametrize("context", ["fork", "spawn"])
    def test_workers_from_before_it_outlive_a_signal_to_the_group(self, context):
        def is_shielded(worker):
            caught = Path(f"/proc/{worker.pid}/status").read_text().split("SigCgt:")[1].split()[0]
            return int(caught, 16) >> (USR1 - 1) & 1

        def program():
            loader = torch.utils.data.DataLoader(
                range(9), num_workers=1, persistent_workers=True, multiprocessing_context=context
            )
            assert len(list(loader)) == 9
            [worker] = loader._iterator._workers
            assert not is_shielded(worker)

            def in_step(step):
                rigs.wait_until(lambda: is_shielded(worker))
                os.killpg(0, TERM)
                note("batches", len(list(loader)))

            train(in_step)

        assert (play(program), noted("batches"), saved()) == (143, [9], ["rank0-step1"])

    @slow
    def test_a_checkpointer_has_its_own_way_with_a_second_signal_and_a_later_handler(self):
        if not hasattr(torch.amp, "GradScaler"):
            pytest.skip("needs a later torch")

        def program():
            stop_requests.SAME_REQUEST_SECONDS = -1
            with suresave.Checkpointer("out", {"a": torch.nn.Linear(1, 1)}, every=9) as checkpoints:
                signal.signal(USR1, lambda *_: note("called"))
                for step, number in enumerate((USR1, TERM, TERM), 1):
                    signal.raise_signal(number)
                    if step != 2:
                        checkpoints.step(step)

        assert (play(program), noted("called")) == (143, [True])
        assert [path.name for path in Path("out").glob("*.pt")] == ["step-00000003.pt"]


def on_two_ranks(program, **options):
    def rank_main(rank):
        os.environ["RANK"] = str(rank)
        dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
        program(rank)

    def both():
        children = [rigs.forked(rank_main, rank) for rank in range(2)]
        note("statuses", [status_of(child) for child in children])

    assert play(both, **options) == 0
    return noted("statuses")[0]


@linux_only
@slow
class TestRanks:
    @pytest.mark.parametrize("signalled", [0, 1])
    def test_all_save_one_step_when_one_gets_the_signal(self, signalled):
        def program(rank):
            train(lambda step: (dist.barrier(), rank == signalled and raising_at(3)(step)))

        assert on_two_ranks(program) == [143, 143]
        assert saved() in ([f"rank{rank}-step{step}" for rank in (0, 1)] for step in (3, 4))
        assert (len(said("stopping")), len(said("stopped"))) == (1, 1)

    def test_none_ends_before_all_have_saved(self):
        def program(rank):
            with stopping.training(installation._run, can_save=True) as loop:
                note(f"pid{rank}", os.getpid())
                signal.raise_signal(TERM)
                assert loop.after_step() == "stop"
                if rank == 1:
                    store = loop._ranks._lockstep.channel.store
                    rigs.wait_until(lambda: store.within("1/stop/1").count("arrival"))
                    note("rank 0", psutil.Process(noted("pid0")[0]).status())
                loop.stop(1, "its.pt" if rank else None)

        assert on_two_ranks(program) == [143, 143]
        assert noted("rank 0") != [psutil.STATUS_ZOMBIE]
        assert "saved as its.pt" in said("stopped")[0]

    @pytest.mark.parametrize("is_stuck", [False, True])
    def test_a_survivor_claims_no_stop(self, is_stuck):
        def in_step(rank):
            note(f"pid{rank}", os.getpid())
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            peer = psutil.Process(noted("pid1")[0])
            rigs.wait_until(lambda: peer.status() == psutil.STATUS_ZOMBIE)
            signal.raise_signal(TERM)
            if is_stuck:
                be_stuck()

        statuses = on_two_ranks(lambda rank: train(lambda _: in_step(rank), steps=None), grace=0)
        assert (statuses, said("stopping"), said("stopped")) == ([-TERM, -9], [], [])
        assert said("not-saved") == ["SIGTERM: nothing more is saved, as rank 1 ended first."]

    def test_a_rank_that_is_not_in_a_known_loop_is_asked_for_nothing(self):
        def program(rank):
            from suresave.distributed import loop_ranks

            loop_ranks._ARRIVAL_SECONDS = 0.2
            if rank == 0:
                rigs.wait_until(lambda: said("not-saved"))
            else:
                train(raising_at(1), steps=None)

        assert (on_two_ranks(program, grace=0), saved()) == ([0, -TERM], [])
        assert "not all ranks run under suresave" in said("not-saved")[0]

    def test_the_clock_of_rank_0_counts_for_all(self):
        def program(rank):
            def in_step(step):
                if (rank, step) == (0, 3):
                    stopping.current()._saved_at -= 3601
                dist.barrier()

            train(in_step)

        assert on_two_ranks(program, every="1h") == [0, 0]
        assert saved() in ([f"rank{rank}-step{step}" for rank in (0, 1)] for step in (3, 4))


@linux_only
@slow
def test_a_sweep_that_ends_one_trial_goes_on_with_the_others():
    def trial(name, steps):
        os.makedirs(name), os.chdir(name)

        def in_step(step):
            if step == 1:
                note("began")
            time.sleep(0.01)

        torch.multiprocessing.start_processes(
            lambda _: train(in_step, steps), nprocs=1, start_method="fork"
        )

    def program():
        ended, other = (rigs.forked(trial, name, None) for name in ("ended", "other"))
        rigs.wait_until(lambda: noted("ended/began") and noted("other/began"))
        ended.terminate()
        note("statuses", [status_of(ended), status_of(rigs.forked(trial, "later", 30))])
        assert other.is_alive()
        os.kill(other.pid, USR1)
        note("statuses", [status_of(other)])

    assert (play(program), noted("statuses")) == (0, [[-TERM, 0], [-USR1]])
    assert [len(list(Path(name).glob("*.pt"))) for name in ("ended", "other", "later")] == [1, 1, 0]


class TestEvery:
    def test_a_loop_saves_when_the_time_since_its_last_save_is_up(self, monkeypatch):
        from suresave.protection.protected_run import Run
        from suresave.protection.settings import Settings

        def in_step(step):
            stopping.current()._saved_at -= 1300

        monkeypatch.setattr(installation, "_run", Run(Settings(every=3600)))
        train(in_step)
        assert saved() == ["rank0-step3", "rank0-step6", "rank0-step9"]

    @posix_only
    @slow
    @pytest.mark.parametrize(
        ("program", "why"),
        [
            (lambda: train(can_save=False), "the trainer is not set up to save checkpoints"),
            (lambda: None, "no known trainer has begun its loop"),
            (train, None),
        ],
    )
    def test_one_line_says_when_it_cannot(self, program, why):
        def and_two_checkpoints():
            installation._run.best_sources.clear()  # of what other tests have imported
            program()
            for name in ("a.pt", "b.pt"):
                torch.save(torch.ones(300_000), name)

        assert play(and_two_checkpoints, every="1h") == 0
        assert said("remark") == [f"--every cannot save by the clock, as {why}."] * bool(why)
