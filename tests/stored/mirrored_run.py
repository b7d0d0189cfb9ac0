"""A real mirror, whose last machine was lost between a commit and its moves, and a journal."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tests import rigs
from tests.mirror.machines import Lost, Machine

MIRRORS = Path(__file__).parent / "mirrors"
TRAINER = """
    import os, suresave, sys, torch
    state, keep = {"extra": {"weight": torch.zeros(3)}}, [2, suresave.Best("loss")]
    with suresave.Checkpointer("out/loop", state, every=1, keep=keep) as checkpoints:
        for step in range(checkpoints.resume() + 1, 2 * int(sys.argv[1]) + 1):
            state["extra"]["weight"] += 1
            checkpoints.step(step, metrics={"loss": abs(step - 2)})
    step = int(sys.argv[1])
    for name in (f"gan/G_{step}.pth", f"gan/D_{step}.pth", "pair/model.pt", "pair/optimizer.pt"):
        os.makedirs(os.path.dirname(f"out/{name}"), exist_ok=True)
        torch.save({"step": step}, f"out/{name}")
    with open("out/gan/latest", "w") as file:
        file.write(f"G_{step}.pth")
"""


def write_mirror(target):
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        for number in ("1", "2"):
            (home := top / f"run{number}").mkdir()
            script, variables = rigs.write_script(home, TRAINER), {"XDG_STATE_HOME": str(home)}
            flags = ["run", "--mirror", f"out={top / 'mirror'}", script, number]
            result = rigs.finish(rigs.start_suresave(*flags, cwd=home, env=os.environ | variables))
            assert result.returncode == 0, result.stderr
        with mock.patch("socket.gethostname", return_value="node7"):
            _lose_in_mid_upload(Machine(top).start())
        shutil.copytree(top / "mirror", target / "mirror")
        [journal] = home.glob("suresave/runs/*")
        start, rest = journal.read_text().replace(scratch, "/data").split("\n", 1)
    start = json.dumps(json.loads(start) | {"host": "node7"})
    (target / journal.name).write_text(f"{start}\n{rest}")


def _lose_in_mid_upload(machine):
    def lose(number, name, arguments):
        if name == "move" and arguments[1] == "pair/optimizer.pt":
            raise Lost

    for name in ("pair/model.pt", "pair/optimizer.pt"):
        machine.save(name, 3)
    machine.intercept(lose)
    machine.sync.is_ending = True
    with suppress(Lost):
        machine.catch_up("finished")
