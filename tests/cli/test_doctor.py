"""`suresave doctor` as a user starts it. These run under Wine too."""

import json
import os
import subprocess
import sys

import pytest
import torch

import suresave


def doctor(*arguments, cwd, hide_torch=True, **variables):
    """Without a deadline, so that a busy machine does not change the findings."""
    source = f"""if True:
        import sys
        if {hide_torch}:
            sys.modules["torch"] = None
        from suresave import cli
        from suresave.checkup import whole_checkup as checkup
        checkup._FOLDER_SECONDS = checkup._TORCH_SECONDS = checkup._ALL_SECONDS = 250
        cli.main()
        """
    command = [sys.executable, "-c", source, "doctor", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, env=os.environ | variables)


def test_without_torch_it_tries_the_current_folder_and_prints_plain_text(tmp_path):
    (folder := tmp_path / "模型 1").mkdir()
    result = doctor(cwd=folder, PYTHONIOENCODING="cp1252")
    assert (result.returncode, result.stderr, os.listdir(folder)) == (0, b"", [])
    text = " ".join(result.stdout.decode("ascii").split())
    assert text.startswith(f"suresave {suresave.__version__} in Python 3.")
    for words in (
        r"\u6a21\u578b 1 is on",
        "ok rename",
        "ok lock",
        "has no torch",
        "No check failed",
    ):
        assert words in text
    assert "\x1b" not in text


def test_a_failed_check_is_exit_code_1_also_with_json(tmp_path):
    (tmp_path / "last.pt").touch()
    result = doctor("last.pt", "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    [failed] = [check for check in report["checks"] if check["status"] == "failed"]
    assert (result.returncode, failed["section"], failed["name"]) == (1, "folder", "folder")
    assert {promise["status"] for promise in report["promises"]} == {"not-shown"}


def test_a_url_is_wrong_usage_and_its_password_is_not_shown(tmp_path):
    result = doctor("s3://me:hunter22@bucket/run", cwd=tmp_path)
    assert (result.returncode, b"s3://bucket/run is a URL" in result.stderr) == (2, True)


@pytest.mark.slow
def test_with_torch_it_runs_no_module_of_the_folder_and_leaves_nothing(tmp_path):
    for name in ("out", "temporary", "site"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/deepspeed.py").write_text("open(__file__ + '.ran', 'w')")
    (tmp_path / "site/transformers.py").touch()  # the real one takes long
    places = {"TMPDIR": str(tmp_path / "temporary"), "PYTHONPATH": str(tmp_path / "site")}
    result = doctor("--json", cwd=tmp_path / "out", hide_torch=False, **places)
    report = json.loads(result.stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert (result.returncode, report["torch"]) == (0, torch.__version__), report
    assert statuses["cpu"] == statuses["torch.save"] == "ok"
    assert (os.listdir(tmp_path / "out"), os.listdir(tmp_path / "temporary")) == (
        ["deepspeed.py"],
        [],
    )
