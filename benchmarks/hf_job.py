"""An unedited script for Hugging Face's Trainer, stock or under `suresave run`, and its steps."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SCRIPT = Path(__file__).resolve().parents[1] / "tests/frameworks/scripts/hf_train.py"


class Step(NamedTuple):
    number: int
    pid: int
    time: float


class Job:
    """`flags` are those of `suresave run`, or None for stock. Its journal and log go to `home`."""

    def __init__(
        self,
        home: Path,
        arguments: list[object],
        flags: list[str] | None,
        script: Path = SCRIPT,
        log: Path | None = None,
    ) -> None:
        launcher = [] if flags is None else ["-m", "suresave", "run", *flags]
        self.home, self.steps, self.began = home, [], time.time()
        self.log, self.digest = log or home / "output.log", ""
        own = {"XDG_STATE_HOME": str(home), "TMPDIR": str(home), "HF_HUB_OFFLINE": "1"}
        self.process = subprocess.Popen(
            [sys.executable, *launcher, script, *map(str, arguments)],
            env=os.environ | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        with self.process.stdout as output, open(self.log, "ab", 0) as log:
            for line in output:
                log.write(line)
                if found := re.search(rb"step (\d+) rank 0 pid (\d+)", line):
                    self.steps.append(Step(int(found[1]), int(found[2]), time.time()))
                elif found := re.match(rb"weights (\w+)", line):
                    self.digest = found[1].decode()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def wait(self) -> int:
        self._reader.join()
        return self.process.wait()

    def kill(self) -> None:
        """All of its processes at once, as when the machine is taken away."""
        with suppress(psutil.NoSuchProcess):
            if self.is_running:
                top = psutil.Process(self.process.pid)
                top.suspend()  # so that it starts no other
                for process in (top, *top.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        self.wait()

    def events(self, kind: str) -> list[dict]:
        """From the launcher's journal."""
        journals = sorted(self.home.glob("suresave/runs/*.jsonl"))
        lines = (line for path in journals[-2:] for line in path.read_text().splitlines(True))
        entries = (json.loads(line) for line in lines if line.endswith("}\n"))
        return [each for each in entries if each["kind"] == kind and each["time"] > self.began]
