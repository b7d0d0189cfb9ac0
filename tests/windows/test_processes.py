"""Consoles, Ctrl+C, `terminate()` and spawned workers, each under the real `suresave run`."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

import suresave
from tests import rigs
from tests.checkpointer.loops import Tiny, Training, resume, steps_in
from tests.states import value_in, weights

CONTROL_C_EXIT = 0xC000013A
# A console of its own, so that a Ctrl+C there reaches no other test.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW}
PRESS_CTRL_C = """
import ctypes, sys
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1]))
kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    command = [sys.executable, "-IS", "-c", PRESS_CTRL_C, str(process.pid)]
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)


def start(folder, source, *options):
    script = rigs.write_script(folder, source)
    return rigs.start_suresave("run", *options, script, cwd=folder, **OWN_CONSOLE)


def test_ctrl_c_saves_a_loop_with_a_spawned_worker(tmp_path):
    launcher = start(
        tmp_path,
        """
        import time, torch, suresave

        if __name__ == "__main__":
            model = torch.nn.Linear(1, 1)
            loader = torch.utils.data.DataLoader(range(1, 99), batch_size=None, num_workers=1)
            with suresave.Checkpointer("run", {"model": model}, every=2, keep=1) as checkpoints:
                for step in loader:
                    model.weight.data.fill_(step)
                    checkpoints.step(step)
                    while step == 5:
                        print("training", flush=True)
                        time.sleep(1)
        """,
    )
    rigs.read_until(launcher.stdout, "training")
    press_ctrl_c(launcher)
    result = rigs.finish(launcher)  # returns once no worker holds the pipes
    assert result.returncode == CONTROL_C_EXIT, result.stderr
    assert "The state at this KeyboardInterrupt is saved" in result.stderr
    assert steps_in(tmp_path / "run") == [4]
    assert torch.load(tmp_path / "run/interrupted-00000005.pt")["model"]["weight"] == 5


def test_ctrl_c_ends_a_wait_for_room_with_the_previous_file_whole(small_disk, tmp_path):
    suresave.save(weights(2, 1), path := small_disk(5) / "last.pt")
    launcher = start(tmp_path, f"import torch; torch.save(torch.ones(2_000_000), {str(path)!r})")
    rigs.read_until(launcher.stderr, "goes on by itself")
    press_ctrl_c(launcher)
    result = rigs.finish(launcher)
    assert (result.returncode, "0 saves protected" in result.stderr) == (CONTROL_C_EXIT, True)
    assert (value_in(path), os.listdir(path.parent)) == (1, ["last.pt"])


def test_a_trainer_that_handles_ctrl_c_gets_it_once_and_keeps_its_exit_code(tmp_path):
    launcher = start(
        tmp_path,
        """
        import signal, sys, time
        presses = []
        signal.signal(signal.SIGINT, lambda *_: presses.append(1))
        print("ready", flush=True)
        while not presses:
            time.sleep(0.01)
        print("got", flush=True)
        input()
        sys.exit(40 + len(presses))
        """,
    )
    rigs.read_until(launcher.stdout, "ready")
    press_ctrl_c(launcher)
    rigs.read_until(launcher.stdout, "got")
    assert rigs.finish(launcher, "\n").returncode == 41


def test_terminating_the_launcher_ends_the_trainer_but_not_what_that_started(tmp_path):
    launcher = start(
        tmp_path,
        """
        import os, subprocess, sys, time
        viewer = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(240)"])
        print(os.getpid(), viewer.pid, flush=True)
        time.sleep(240)
        """,
    )
    trainer, viewer = (psutil.Process(int(pid)) for pid in launcher.stdout.readline().split())
    try:
        launcher.terminate()
        trainer.wait(60)
        assert viewer.is_running()
    finally:
        viewer.kill()
    rigs.finish(launcher)


def test_a_run_that_is_terminated_in_mid_save_resumes_and_leaves_nothing(tmp_path):
    launcher = start(
        tmp_path,
        """
        import os, time, torch, suresave
        from suresave.storage.pipeline import FileSink

        def stall(sink):
            print("written", os.getpid(), flush=True)
            time.sleep(240)

        model = torch.nn.ParameterDict({"weight": torch.zeros(250)})
        with suresave.Checkpointer("run", {"model": model}, every=1) as checkpoints:
            for step in (1, 2, 3):
                model["weight"].data.fill_(step)
                checkpoints.wait()
                if step == 3:
                    FileSink.finish = stall
                checkpoints.step(step)
        """,
    )
    trainer = psutil.Process(int(rigs.read_until(launcher.stdout, "written").split()[-1]))
    folder, tiny = tmp_path / "run", Tiny()
    with pytest.raises(suresave.CheckpointError, match="another live process"):
        resume(folder, tiny.state)
    suresave.save(1, folder / "other.pt")
    assert len(list(folder.glob("*.tmp"))) == 1  # a live writer's is not swept

    launcher.terminate()
    rigs.finish(launcher), trainer.wait(60)
    assert (resume(folder, tiny.state), tiny.value) == (2, 2)
    tiny.run(folder, 4)
    assert (steps_in(folder), list(folder.glob("*.tmp"))) == ([2, 3, 4], [])


def test_a_batch_file_runs_and_a_crash_is_explained(tmp_path):
    rigs.write_script(tmp_path, "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000017)")
    (tmp_path / "go.bat").write_text(f'@"{sys.executable}" train.py\n@exit /b %errorlevel%\n')
    result = rigs.finish(rigs.start_suresave("run", "--", "go.bat", cwd=tmp_path))
    assert (result.returncode, "host-memory" in result.stderr) == (0xC0000017, True)


def test_spawned_workers_save_side_by_side_and_all_are_counted(tmp_path):
    source = """
        import multiprocessing, torch

        def work(name, barrier):
            barrier.wait()
            for step in range(20):
                torch.save({"weight": torch.full((250_000,), step)}, f"{name}.pt")

        if __name__ == "__main__":
            barrier = multiprocessing.Barrier(2)
            multiprocessing.Process(target=work, args=("worker", barrier)).start()
            work("main", barrier)
        """
    assert "40 saves protected" in rigs.run_protected(tmp_path, source).stderr
    assert [value_in(path) for path in tmp_path.glob("*.pt")] == [19, 19]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_loader_with_a_spawned_worker_resumes_to_the_same_weights(tmp_path):
    Training(workers=1).run(tmp_path, 3)
    assert Training(workers=1).run(tmp_path, 6) == Training(workers=1).run_without_checkpoints(6)


def test_a_legacy_code_page_costs_no_save_and_no_message(tmp_path):
    source = """
        import logging, torch
        logging.root.addHandler(logging.FileHandler("train.log", encoding="cp437"))
        torch.save({"weight": torch.ones(300_000)}, "é模型.pt")
        """
    legacy = {"env": {**os.environ, "PYTHONIOENCODING": "cp437"}, "encoding": "cp437"}
    escaped = "é\\u6a21\\u578b.pt"
    assert f"protected {escaped}" in rigs.run_protected(tmp_path, source, **legacy).stderr
    assert f"protected {escaped}" in (tmp_path / "train.log").read_text("cp437")
    assert value_in(tmp_path / "é模型.pt") == 1
    for command in ("verify", "inspect"):
        result = rigs.finish(rigs.start_suresave(command, "é模型.pt", cwd=tmp_path, **legacy))
        assert (result.returncode, escaped in result.stdout) == (0, True)


@pytest.mark.parametrize("command", ["--help", "verify 模型.pt", "inspect 模型.pt"])
def test_the_commands_write_to_a_real_console_with_a_legacy_code_page(command, tmp_path):
    suresave.save({"模型": weights(40)}, tmp_path / "模型.pt")  # large enough for a progress bar
    source = f"""
        import ctypes, subprocess, sys
        assert ctypes.windll.kernel32.SetConsoleOutputCP(437)
        with open("CONOUT$", "r+b", buffering=0) as console:
            command = [sys.executable, "-m", "suresave", *{command.split()!r}]
            sys.exit(subprocess.call(command, stdout=console, stderr=console))
        """
    rigs.run_python(
        tmp_path, source, env={**os.environ, "PYTHONLEGACYWINDOWSSTDIO": "1"}, **OWN_CONSOLE
    )


def test_a_background_save_is_waited_for_and_a_late_failure_gives_an_error_code(tmp_path):
    source = f"""
        import os, subprocess, sys, torch
        sys.path.insert(0, {str(rigs.ROOT)!r})
        from tests import slow_disk
        look = slow_disk.begin("meeting/point/here")
        os.mkdir("out")
        for step in (1, 2):
            torch.save(torch.full((500_000,), step), f"out/step_{{step}}.pt")
        os.remove("out/step_1.pt")
        print(look("out"), int(torch.load("out/step_2.pt")[0]), os.listdir("out"))
        torch.save(torch.ones(500_000), "out/last.pt")
        slow_disk.held.wait()
        with slow_disk.unseen():
            os.makedirs("out/last.pt/in the way")
    """
    result = rigs.run_protected(tmp_path, source, "--background", expect=1)
    assert result.stdout.strip() == "['step_1.pt'] 2 ['step_2.pt']"
    assert [torch.load(path).sum() for path in tmp_path.glob("last.rescued-*")] == [500_000]
