"""What passes through the launcher. These trainers need no torch."""

import os
import select
import signal
import site
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import rigs
from tests.launcher.environments import bare_python, site_of
from tests.rigs import finish, posix_only, start_suresave, write_script

ECHO = "import sys; print(__name__, sys.argv[1:], input()); sys.exit(42)"
COUNT_SIGNALS = """
    import os, signal
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    print("ready", os.getpid(), os.isatty(0), os.isatty(2), flush=True)
    while (number := os.read(reader, 1)[0]) != signal.SIGUSR2:
        print("got", signal.Signals(number).name, flush=True)
    os.set_blocking(reader, False)
    try:
        print("got", os.read(reader, 9))
    except BlockingIOError:
        print("no more")
"""


@pytest.mark.parametrize(
    "form", [["train.py"], ["-m", "train"], ["--", sys.executable, "train.py"]]
)
def test_arguments_input_and_exit_code_pass_through(form, tmp_path):
    write_script(tmp_path, ECHO)
    arguments = ["--keep", "a b", "--help", "--", "-m", "*"]
    process = start_suresave("run", "--wait-for-space", "5", *form, *arguments, cwd=tmp_path)
    result = finish(process, "typed\n")
    assert (result.returncode, result.stdout) == (42, f"__main__ {arguments} typed\n")
    summary, why = result.stderr.splitlines()
    assert summary == "suresave: 0 saves protected."
    assert "No Python was seen to import torch" in why


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name a script"),
        (["missing.py"], "no script missing.py"),
        (["python", "train.py"], "Put -- before it"),
        (["--keep", "*.pt", "-m", "x"], "GLOB=N"),
        (["--keep", "*.pt=0", "-m", "x"], "from 1 up"),
        (["--wait-for-space", "-1", "-m", "x"], "cannot be -1"),
        (["--rescue-dir", "s3://bucket", "-m", "x"], "not a URL"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, words, tmp_path):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    result = finish(
        start_suresave("run", *arguments, cwd=tmp_path, env={**os.environ, "PATH": path})
    )
    assert (result.returncode, words in result.stderr) == (2, True)


def test_a_missing_command_exits_with_127():
    result = finish(start_suresave("run", "--", "no-such-program"))
    assert (result.returncode, "Cannot run no-such-program" in result.stderr) == (127, True)


@posix_only
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_a_death_by_signal_passes_through(name, tmp_path):
    source = f"import os, signal; os.kill(os.getpid(), signal.{name}); signal.pause()"
    result = rigs.run_protected(tmp_path, source, expect=-getattr(signal, name))
    assert "0 saves protected" in result.stderr


@posix_only
@pytest.mark.parametrize("to_group", [False, True])
def test_each_signal_arrives_exactly_once(to_group, tmp_path):
    launcher = start_suresave("run", write_script(tmp_path, COUNT_SIGNALS), start_new_session=True)
    rigs.read_until(launcher.stdout, "ready")
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGINT"):
        (os.killpg if to_group else os.kill)(launcher.pid, getattr(signal, name))
        assert launcher.stdout.readline() == f"got {name}\n"
    launcher.send_signal(signal.SIGUSR2)
    assert launcher.stdout.read() == "no more\n"
    assert finish(launcher).returncode == 0


@rigs.linux_only
@pytest.mark.parametrize("late", ["witness", "launcher"])
def test_also_if_two_become_one_in_a_process_that_is_late(late, tmp_path):
    launcher = start_suresave("run", write_script(tmp_path, COUNT_SIGNALS), start_new_session=True)
    rigs.read_until(launcher.stdout, "ready")

    def send(kill, name):
        kill(launcher.pid, getattr(signal, name))
        assert launcher.stdout.readline() == f"got {name}\n"

    send(os.kill, "SIGUSR1")  # so the relay is at work
    parent = psutil.Process(launcher.pid)
    (witness,) = (child for child in parent.children() if "-I" in child.cmdline())
    stopped, running = (witness, parent) if late == "witness" else (parent, witness)
    stopped.suspend()
    rigs.wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED)
    for _ in range(2):
        send(os.killpg, "SIGINT")
        status = Path(f"/proc/{running.pid}/status")
        rigs.wait_until(lambda status=status: f"ShdPnd:\t{0:016}" in status.read_text())
    stopped.resume()
    send(os.kill, "SIGUSR1")
    send(os.kill, "SIGINT")
    launcher.send_signal(signal.SIGUSR2)
    assert launcher.stdout.read() == "no more\n"
    assert finish(launcher).returncode == 0


@posix_only
def test_the_trainer_has_the_terminal_and_gets_one_ctrl_c(tmp_path):
    import fcntl
    import pty
    import termios

    terminal, inside = pty.openpty()
    launcher = start_suresave(
        "run",
        write_script(tmp_path, COUNT_SIGNALS),
        stdin=inside,
        stdout=inside,
        stderr=inside,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    screen = bytearray()

    def shows(text):
        if select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 999))
        return text in screen

    rigs.wait_until(lambda: shows(b"True True"))
    os.write(terminal, b"\x03")
    rigs.wait_until(lambda: shows(b"got SIGINT"))
    launcher.send_signal(signal.SIGUSR2)
    rigs.wait_until(lambda: shows(b"saves protected"))
    assert (launcher.wait(), screen.count(b"got")) == (0, 1)
    os.close(terminal), os.close(inside)


@posix_only
def test_killing_the_launcher_outright_kills_the_trainer(tmp_path):
    script, environment = (
        write_script(tmp_path, COUNT_SIGNALS),
        {**os.environ, "TMPDIR": str(tmp_path)},
    )
    launcher = start_suresave("run", script, env=environment)
    rigs.read_until(launcher.stdout, "ready")
    launcher.send_signal(signal.SIGUSR1)
    rigs.read_until(launcher.stdout, "got")
    family = psutil.Process(launcher.pid).children()
    launcher.kill()
    finish(launcher)  # returns once nobody holds the pipes

    def is_dead(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert family
    rigs.wait_until(lambda: all(map(is_dead, family)))


@posix_only
def test_ignored_signals_and_open_descriptors_are_inherited(tmp_path):
    with open(tmp_path / "inherited", "w") as file:
        rigs.run_protected(
            tmp_path,
            f"import os, signal; os.write({file.fileno()}, signal.getsignal(1).name.encode())",
            pass_fds=[file.fileno()],
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
        )
    assert (tmp_path / "inherited").read_text() == "SIG_IGN"


def test_a_process_without_torch_gets_no_other_modules_or_paths(tmp_path):
    source = "import sys; print(sorted(set(sys.modules) - {'sitecustomize'}), sys.path)"
    assert rigs.run_protected(tmp_path, source).stdout == rigs.run_python(tmp_path, source).stdout


def test_the_shadowed_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "print('theirs'); MARK = 7", "sitecustomize.py")
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    source = "import sitecustomize; print(sitecustomize.MARK)"
    result = rigs.run_protected(tmp_path, source, env={**os.environ, "PYTHONPATH": paths})
    assert result.stdout == "theirs\ntheirs\n7\n"  # the launcher is a Python process too


@posix_only
def test_a_python_that_cannot_be_protected_runs_as_before(tmp_path):
    # The start-up code looks at nothing but the version, and a second torch is 800 MB.
    write_script(tmp_path, "__version__ = '1.5.1'; save = print", "torch.py")
    python = bare_python(tmp_path / "bare")
    twice = f"{python} -c 'import torch; torch.save(1)'; " * 2
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = finish(start_suresave("run", "--", "sh", "-c", twice, cwd=tmp_path, env=environment))
    assert (result.returncode, result.stdout) == (0, "1\n1\n")
    notice, *summary = result.stderr.splitlines()
    assert "saves are not protected" in notice and "torch 2.0 or later" in notice
    assert summary[0] == "suresave: 0 saves protected."
    assert [line.strip() for line in summary[1:]] == [f"Nothing was protected in {python}."]


@posix_only
def test_a_launcher_without_torch_starts_the_python_on_the_path(tmp_path):
    pipx, active = bare_python(tmp_path / "pipx"), bare_python(tmp_path / "active")
    (site_of(active) / "torch.py").write_text("")
    # It has this suresave and its dependencies, but cannot find their torch.
    hides_torch = "import sys; sys.modules['torch'] = None"
    paths = [str(rigs.ROOT / "src"), *site.getsitepackages(), hides_torch]
    (site_of(pipx) / "borrowed.pth").write_text("\n".join(paths))
    program = write_script(tmp_path, "from suresave.cli import main; main()", "program.py")
    script = write_script(tmp_path, "import sys; print(sys.executable)")

    def started_by(*launcher, path):
        command, environment = [pipx, *launcher, "run", script], {**os.environ, "PATH": str(path)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result.stdout.strip(), "own Python has no torch" in result.stderr

    assert started_by(program, path=active.parent) == (str(active), True)
    assert started_by(program, path=tmp_path) == (str(pipx), False)
    assert started_by("-m", "suresave", path=active.parent) == (str(pipx), False)
