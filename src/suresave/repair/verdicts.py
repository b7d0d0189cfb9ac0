"""The answer to "is it whole?", for one file."""

import os
from dataclasses import dataclass, replace
from typing import Literal

from suresave import phrasing
from suresave.errors import BadFileError, Cause
from suresave.formats.archive_reader import STORAGE_PREFIX
from suresave.repair.checksums import Stages, no_progress
from suresave.repair.survey import Problem, Survey
from suresave.repair.surveying import check_survey, open_survey, problem_of

Status = Literal["ok", "unverified", "damaged", "unreadable"]

_DAMAGE_CAUSES: tuple[Cause, ...] = (
    "truncated-file", "corrupt-file", "hollow-tensor", "incomplete-directory",
)  # fmt: skip


@dataclass(frozen=True)
class Verdict:
    path: str
    format: str | None
    status: Status
    cause: Cause | None
    problems: list[str]
    can_salvage: bool = False

    @classmethod
    def failing(cls, path: str, format: str | None, problems: list[Problem]) -> "Verdict":
        cause = problems[0].cause
        status: Status = "damaged" if cause in _DAMAGE_CAUSES else "unreadable"
        return cls(path, format, status, cause, [problem.text for problem in problems])

    @property
    def is_sound(self) -> bool:
        return self.cause is None


def verify_file(path: str, stages: Stages = no_progress) -> Verdict:
    try:
        with open_survey(path) as survey:
            try:
                check_survey(survey, stages(os.path.basename(path), survey.reader.nbytes))
            except BadFileError as error:  # it shrank
                survey.refuse(error)
    except OSError as error:
        return Verdict.failing(path, None, [problem_of(error)])
    if problems := problems_of(survey):
        can_salvage = survey.pickle is not None and survey.format != "torchscript"
        return replace(Verdict.failing(path, survey.format, problems), can_salvage=can_salvage)
    if survey.format == "zip" and path.endswith(".safetensors"):
        text = "It is a whole torch archive, but loaders take this name for safetensors. Rename it."
        return Verdict.failing(path, survey.format, [Problem("not-a-checkpoint", text)])
    checked = survey.format in ("zip", "torchscript") and survey.has_all_checksums
    return Verdict(path, survey.format, "ok" if checked else "unverified", None, survey.remarks)


def problems_of(survey: Survey) -> list[Problem]:
    """Those of the whole file, and then one for each damaged tensor."""
    problems = list(survey.problems)
    named: set[str] = set()
    for entry in survey.entries:
        if damage := survey.damage_of(entry.tensor):
            problems.append(Problem(damage.cause, f"{entry.key} {damage.label}."))
            named.update(STORAGE_PREFIX + view.storage.key for view in entry.tensor.views)
    for name, damage in survey.damage.items():
        if name not in named:
            shown = phrasing.printable(name[:200])
            problems.append(Problem(damage.cause, f"The record {shown} {damage.label}."))
    return problems
