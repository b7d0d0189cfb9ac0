"""Starts a script in one of the trainers' environments, stock or under `suresave run`."""

import os
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests import rigs

TIMEOUT_SECONDS = 280


def python_of(environment):
    """`environment` is "current", "previous" or "oldest": see .ci/stages/trainers."""
    home = os.environ.get("SURESAVE_TEST_TRAINERS")
    rigs.require(home, "needs the environments that .ci/stages/trainers builds")
    return Path(home, environment, "bin", "python")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """A running script. As a context manager, it leaves no process behind.

    `options` are those of `suresave run`. With `ranks`, torchrun starts that many, under the
    options in `torchrun`. `host` is one of `tests.hosts`.
    """

    def __init__(
        self,
        environment,
        script,
        *arguments,
        cwd,
        protected,
        ranks=None,
        options=(),
        env=None,
        torchrun=(),
        host=None,
    ):
        python, port = python_of(environment), free_port()
        command = [python, script, *arguments]
        if ranks:
            launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
            launch += [f"--master-port={port}", *torchrun]
            command[1:1] = ["-m", "torch.distributed.run", *launch]
        if protected:
            command = [python, "-m", "suresave", "run", *options, "--", *command]
        if host is not None:
            command, env = [*host.enter, f"--wdns={cwd}", *command], host.variables | (env or {})
        variables = {
            **os.environ,
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "HF_HUB_OFFLINE": "1",
            **(env or {}),
        }
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._seen = set()
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        if error[0] is not None:
            print(self.output)
        self._log.close()

    @property
    def output(self):
        """stdout and stderr so far."""
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def processes(self):
        """Those of the job that are alive, also if their parent has gone."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                top = psutil.Process(self.process.pid)
                self._seen |= {top, *top.children(recursive=True)}
        return [process for process in self._seen if _is_alive(process)]

    def wait_until(self, condition):
        """Fails if the job ends first."""

        def is_over():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, "the job ended first"
            return result

        result = rigs.wait_until(is_over, TIMEOUT_SECONDS)
        self.processes()
        return result

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def wait(self):
        return self.process.wait(TIMEOUT_SECONDS)

    def kill(self):
        """SIGKILL for all of them at once, as when a node is taken away."""
        processes = self.processes()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
        self.process.wait()
        rigs.wait_until(lambda: not self.processes())


def run(environment, script, *arguments, fails=False, **options):
    """Run a job to its end, and return its output."""
    with Job(environment, script, *arguments, **options) as job:
        assert (job.wait() != 0) == fails
        return job.output


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
