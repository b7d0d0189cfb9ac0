"""Runs a check-up in the test's process, which spares each test one start of Python."""

import textwrap
from unittest import mock

from suresave.checkup import findings, torch_check, whole_checkup


class Result:
    def __init__(self, report):
        self.facts, self.failed = report.facts, report.failed
        self.found = {check.name: check.finding for check in reversed(report.checks)}
        self.statuses = {name: finding.status for name, finding in self.found.items()}
        self.promises = {each.promise: each.status for each in findings.verdicts(report.checks)}

    def having(self, status):
        return {name for name, each in self.statuses.items() if each == status}

    def words(self, name):
        return f"{self.found[name].summary} {self.found[name].advice}"


def examine(folder, is_stopped=lambda: False):
    return Result(whole_checkup.examine(str(folder), is_stopped))


def examine_folder(folder, is_stopped=lambda: False):
    with mock.patch.object(torch_check, "is_installed", return_value=False):
        return examine(folder, is_stopped)


def put_on_path(monkeypatch, folder, **modules):
    """For the children, ahead of what is installed."""
    (site := folder / "site").mkdir()
    for name, source in modules.items():
        (site / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(site))
    return site


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
