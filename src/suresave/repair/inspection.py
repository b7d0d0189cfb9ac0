"""What a file holds and what makes it big, from its metadata alone."""

import json
from dataclasses import dataclass
from itertools import islice

from suresave import phrasing
from suresave.errors import SUMMARIES, BadFileError, CheckpointError
from suresave.formats.manifest import Dropped
from suresave.formats.pickle_nodes import Node
from suresave.formats.pickled_tensors import Entry, children
from suresave.repair import weights_only
from suresave.repair.roles import ROLES, role_of
from suresave.repair.survey import Damage, Problem, Survey
from suresave.repair.surveying import open_survey, problem_of
from suresave.repair.verdicts import problems_of

_STRUCTURE = "other values"
MOST_VALUES = 1000
_REFUSED_FORMATS = {"torchscript": ["TorchScript"], "tar": ["the tar format"]}


@dataclass(frozen=True)
class Inspection:
    format: str
    nbytes: int
    lists_tensors: bool  # False for the formats that are only recognised
    entries: list[Entry]
    damage: list[Damage | None]  # of each entry, as far as the metadata shows
    values: list[tuple[str, Node]]  # all that stands at the top level, by step
    room: dict[str, int]  # bytes by role. Shared data counts once.
    unused_bytes: int  # of storages, outside any tensor
    dropped: list[Dropped]
    weights_only_obstacles: list[str]
    problems: list[Problem]
    remarks: list[str]


def inspect_file(path: str) -> Inspection:
    try:
        with open_survey(path, direct=False) as survey:
            problems = problems_of(survey)
    except OSError as error:
        raise refusal("inspect", path, [problem_of(error)]) from error
    if survey.format is None or (survey.pickle is None and problems):
        raise refusal("inspect", path, problems)
    obstacles = weights_only.obstacles(survey.pickle) if survey.pickle else []
    return Inspection(
        format=survey.format,
        nbytes=survey.reader.nbytes,
        lists_tensors=survey.pickle is not None,
        entries=survey.entries,
        damage=[survey.damage_of(entry.tensor) for entry in survey.entries],
        values=list(islice(children(survey.pickle.root), MOST_VALUES)) if survey.pickle else [],
        room=room_of(survey.entries, survey.pickle.nbytes if survey.pickle else 0),
        unused_bytes=_unused_bytes(survey.entries),
        dropped=dropped_from(survey),
        weights_only_obstacles=_REFUSED_FORMATS.get(survey.format, obstacles),
        problems=problems,
        remarks=survey.remarks,
    )


def refusal(verb: str, path: str, problems: list[Problem]) -> CheckpointError:
    cause = problems[0].cause
    headline = f"Cannot {verb} {phrasing.printable(path)}: {SUMMARIES[cause]}."
    return BadFileError(cause, "\n".join([headline, *(problem.text for problem in problems[:3])]))


def dropped_from(survey: Survey) -> list[Dropped]:
    """What the manifest says was left out. An entry that makes no sense is passed over."""
    try:
        fields = json.loads(survey.manifest or b"{}")
    except (ValueError, RecursionError):
        return []
    listed = fields.get("dropped") if isinstance(fields, dict) else None
    dropped = []
    for value in listed if isinstance(listed, list) else ():
        match value:
            case {"key": str(key), "type": str(kind), "reason": str(why), "saved_as": str()}:
                dropped.append(Dropped(key, kind, why, value["saved_as"]))
    return dropped


def room_of(entries: list[Entry], structure_bytes: int) -> dict[str, int]:
    room: dict[str, int] = dict.fromkeys(ROLES, 0)
    counted = set()
    for entry in entries:
        for view in entry.tensor.views:
            if view.storage.key not in counted:
                counted.add(view.storage.key)
                room[role_of(entry.steps)] += view.storage.nbytes
    room[_STRUCTURE] = structure_bytes
    return {role: nbytes for role, nbytes in room.items() if nbytes}


def _unused_bytes(entries: list[Entry]) -> int:
    """torch saves the whole storage of a view, however small the view."""
    ranges: dict[str, set[tuple[int, int]]] = {}
    sizes = {}
    for entry in entries:
        for view in entry.tensor.views:
            base = view.storage.window_bytes[0]
            sizes[view.storage.key] = view.storage.nbytes
            ranges.setdefault(view.storage.key, set()).add(
                (base + view.start_byte, base + view.stop_byte)
            )
    unused = 0
    for key, nbytes in sizes.items():
        reached = 0
        for start, stop in sorted(ranges[key]):
            unused += max(0, min(start, nbytes) - reached)
            reached = max(reached, stop)
        unused += max(0, nbytes - reached)
    return unused
