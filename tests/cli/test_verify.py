import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch

from tests.repair.samples import flipped, record_ranges, run, run_json, saved, saved_legacy, write

# Runs the program as if neither torch nor numpy were installed, then prints what else it imported.
WITHOUT_TORCH = """
import atexit, sys
sys.modules["torch"] = sys.modules["numpy"] = None
atexit.register(lambda: print("rich.console" in sys.modules))
from suresave.cli import main
main()
"""


def test_json_has_one_verdict_for_each_path_in_order(tmp_path):
    data = saved({"w": torch.ones(2)})
    paths = [
        write(tmp_path / "ok", data),
        write(tmp_path / "old", saved_legacy(1)),
        write(tmp_path / "bad", flipped(data, record_ranges(data)["data/0"][0])),
        str(tmp_path / "absent"),
    ]
    code, verdicts = run_json("verify", *paths)
    assert code == 1
    assert [verdict.pop("path") for verdict in verdicts] == paths
    assert verdicts[3].pop("problems")
    assert verdicts == [
        {"format": "zip", "status": "ok", "cause": None, "problems": []},
        {"format": "legacy", "status": "unverified", "cause": None, "problems": []},
        {
            "format": "zip",
            "status": "damaged",
            "cause": "corrupt-file",
            "problems": ["w fails its checksum."],
        },
        {"format": None, "status": "unreadable", "cause": "bad-path"},
    ]


def test_an_unverified_file_is_no_failure_and_no_path_is_wrong_usage(tmp_path):
    assert run("verify", write(tmp_path / "old", saved_legacy(1))).exit_code == 0
    assert run("verify").exit_code == 2


def test_many_damaged_tensors_are_all_in_the_json_and_few_on_the_screen(tmp_path):
    data = saved([torch.ones(2) for _ in range(100)])
    path = write(tmp_path / "cut", data[: record_ranges(data)["data/0"][1]])
    shown = run("verify", path).stdout
    assert len(shown.splitlines()) < 25
    assert "suresave salvage" in shown
    assert run_json("verify", path)[1][0]["problems"][-1] == "[99] is missing."


@pytest.mark.parametrize(
    "command", [["verify"], ["inspect"], ["salvage", "-o", "out.pt"]], ids=lambda c: c[0]
)
def test_the_commands_need_neither_torch_nor_richs_console_nor_a_unicode_console(tmp_path, command):
    write(tmp_path / "重み.pt", saved({"重み": torch.ones(2)}))
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *command, "重み.pt"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.split()[-1] == b"False"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_that_shows_the_name_as_text(tmp_path):
    torch.save(torch.zeros(10_000_000), tmp_path / "[bold]a.pt")
    terminal, stderr = os.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "suresave", "verify", "--json", tmp_path / "[bold]a.pt"],
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
        stdout=subprocess.PIPE,
        stderr=stderr,
    ) as process:
        os.close(stderr)
        shown = b""
        with open(terminal, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while block := screen.read(4096):
                shown += block
        assert json.loads(process.stdout.read())[0]["status"] == "ok"
    assert b"[bold]a.pt" in shown
    assert b"40.0 MB" in shown
