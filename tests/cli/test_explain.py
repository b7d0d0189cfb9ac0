import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner, Result

from suresave.cli.explain import command
from tests.diagnosis import logs

LOG = logs.crash(logs.WRITE_FAILED, logs.WRITE) + logs.CHAINED
LOG += logs.crash(logs.UNEXPECTED_POS, logs.CLOSE)


def explain(log: str | bytes, *options: str) -> Result:
    return CliRunner().invoke(command, [*options, "-"], input=log, catch_exceptions=False)


def test_the_report_gives_the_cause_its_lines_the_echoes_and_the_cure(tmp_path: Path) -> None:
    (path := tmp_path / "crash.log").write_text(LOG)
    result = CliRunner().invoke(command, [str(path)])
    assert result.exit_code == 0
    assert result.output.startswith("Cause (likely): the disk is full [disk-full].")
    assert f"line 6: {logs.WRITE_FAILED}" in result.output
    assert f"Only echoes of it:\n    line 15: {logs.UNEXPECTED_POS}" in result.output
    assert "What to do:" in result.output


def test_json_has_exactly_the_published_fields() -> None:
    data = json.loads(explain(LOG, "--json").output)
    assert list(data) == ["cause", "findings"]
    (finding,) = data["findings"]
    assert list(finding) == ["cause", "confidence", "evidence", "advice"]
    assert (data["cause"], finding["confidence"]) == ("disk-full", "likely")
    assert finding["evidence"][0] == {"line": 6, "text": logs.WRITE_FAILED}


@pytest.mark.parametrize("log", ["", logs.steps(3), logs.crash("KeyError: 'x'", logs.FORWARD)])
def test_a_log_without_a_known_cause_gives_none(log: str) -> None:
    result = explain(log, "--json")
    assert (result.exit_code, json.loads(result.output)) == (0, {"cause": None, "findings": []})
    assert explain(log).output.startswith("No cause found")


def test_an_error_of_another_kind_is_pointed_at() -> None:
    assert "line 6: KeyError: 'x'" in explain(logs.crash("KeyError: 'x'", logs.FORWARD)).output


def test_markup_and_escapes_in_a_log_stay_text() -> None:
    output = explain(f"{logs.NO_SPACE}: '[bold]a[/bold]\x1bc\x07\u202e.pt'").output
    assert "[bold]a[/bold]\\x1bc\\x07\\u202e.pt" in output


def test_a_checkpoint_in_place_of_a_log_points_to_verify() -> None:
    result = explain(b"PK\x03\x04" + bytes(100))
    assert result.exit_code == 2
    assert "suresave verify" in result.output


def test_a_missing_file_or_a_folder_is_wrong_usage(tmp_path: Path) -> None:
    assert CliRunner().invoke(command, [str(tmp_path / "absent.log")]).exit_code == 2
    assert CliRunner().invoke(command, [str(tmp_path)]).exit_code == 2


def test_it_works_without_slow_imports_and_on_a_narrow_code_page() -> None:
    program = (
        "import sys; sys.modules.update(torch=None, numpy=None, charset_normalizer=None);"
        "sys.modules['rich.console'] = None;"
        "from suresave.cli import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "explain", "-"],
        input="OSError: [Errno 28] 设备上没有空间".encode(),
        capture_output=True,
        env={**os.environ, "PYTHONIOENCODING": "cp1252"},
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"[Errno 28] \\u8bbe" in done.stdout
