"""What a checkpoint's name says: which series it belongs to, and which step it is of."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from suresave.storage import targets

_FOLDER_OF_A_STEP = re.compile(r"((step|epoch|iter\w*|checkpoint|ckpt)[-_=]?|^)\d+$", re.IGNORECASE)
_NUMBER = re.compile(
    r"""
    (?P<part>\d+-of-\d+ | (?P<digit>(?<=\d\d[-_])\d(?=\.[a-z]|$)))
    | (?P<time>(?<!\d)20\d\d[-_]?[01]\d[-_]?[0-3]\d(?:[-_t]?\d\d(?:[-_:]?\d\d){1,2})?(?!\d))
    | (?P<id>(?<![a-z0-9])(?=[a-f0-9]*\d[a-f]+\d)(?!e\d+(?![a-f0-9]))[a-f0-9]{7,}(?![a-z0-9]))
    | (?P<decimal>\d+\.\d+(?:e-?\d+)? | \d+e-\d+)
    | (?P<whole>\d+)
    """,
    re.IGNORECASE | re.VERBOSE,
)
_WORD_BEFORE = re.compile(r"([a-z]*)([-_=. ]{0,2})$")
_WORD_AFTER = re.compile(r"[a-z]*")

# What the word before a number makes of it.
_STEP = re.compile(
    r".*(epoch|step|iter|iteration|ckpt|checkpoint|chkpt|chkpnt|snapshot|update|episode|round)s?"
)
_SHORT_STEP = re.compile(r"e|ep|s|it|gs")
_PART = re.compile(r"rank|shard|part|chunk|[tpmd]p|worker|gpu|node|layer|expert|stage")
_RUN = re.compile(
    r"fold|seed|trial|exp|run|version|v|task|client|member|split|subject|class"
    r"|lr|wd|bs|batchsize|size|dim|hidden|depth|width|layers|heads|alpha|beta|gamma|lambda|dropout"
)
_DATA = re.compile(
    r"(data|dataset|batch|sample|feature|feat|embedding|emb|latent|cache|token|activation|act"
    r"|logit|pred|prediction|output|image|item|record|buffer)s?"
)
_METRIC = re.compile(r".*(loss|acc|accuracy|score|val|metric|reward|err|error|ppl|psnr|map|iou)")
_PLAIN = re.compile(r"[a-z]?|model|net|weights?|state|params")  # a step may follow without a gap
_RESULT = re.compile(r"(?<![a-z])(best|final|last)(?![a-z])")

_DEEPEST_IN_A_STEP = 2  # checkpoint-5/global_step5/x.pt

_Role = Literal["step", "short step", "number", "metric", "id", "time", "part", "run"]


class Name(NamedTuple):
    series: str  # a glob that all names of the series fit
    family: str  # the same for other runs and models too: it keeps only a part's number
    step: tuple[float, ...]
    labelled: tuple[int, ...] = ()  # which of those a word such as "epoch" calls a step
    is_short: bool = False  # the first is marked only by a letter or two, as in e3_s500
    has_id: bool = False  # it has no step, but differs by a random id
    has_metric: bool = False

    def shares_step_with(self, other: "Name") -> bool:
        """`G_200.pth` and `D_200.pth` do, and so do `epoch3_200.pt` and `optimizer_200.pt`."""
        one, another = set(self.step), set(other.step)
        return bool(one and another) and (one <= another or another <= one)


@functools.lru_cache(maxsize=8192)
def read_name(name: str, spelt: str = "") -> Name:
    """`spelt` is the user's glob. A word that it spells out before a number is taken on trust."""
    tokens = list(_NUMBER.finditer(name))
    roles = _in_context(name, tokens, [_role(token, name.lower(), spelt) for token in tokens])
    series = family = ""
    position, steps = 0, list[tuple[float, _Role]]()
    for token, role in zip(tokens, roles, strict=True):
        text = glob.escape(name[position : token.start()])
        text = text.removesuffix("-") if role == "metric" else text  # which may be its sign
        series += text + (token[0] if role in ("part", "run") else "*")
        family += text + (token[0] if role == "part" else "*")
        if role in ("step", "short step", "number"):
            digits = re.sub(r"\D", "", token[0]).ljust(14, "0") if token["time"] else token[0]
            steps.append((float(digits), role))
        position = token.end()
    rest = glob.escape(name[position:])
    return Name(
        re.sub(r"\*+", "*", series + rest),
        family + rest,
        tuple(value for value, _ in steps),
        tuple(at for at, (_, role) in enumerate(steps) if role == "step"),
        bool(steps) and steps[0][1] == "short step",
        "id" in roles and not steps,
        "metric" in roles,
    )


def is_folder_of_a_step(name: str) -> bool:
    return _FOLDER_OF_A_STEP.search(name) is not None


def series_key(path: str, *, loosely: bool = False) -> tuple[str, ...]:
    """Equal for the paths of one series. Loosely, also a metric or a run's number may differ."""
    folder, name = os.path.split(path)
    home, inner = os.path.split(folder)
    return home, *(n.family if loosely else n.series for n in map(read_name, (inner, name)))


def _role(token: re.Match[str], name: str, spelt: str) -> _Role:
    before = _WORD_BEFORE.search(name[: token.start()])
    after = _WORD_AFTER.match(name, token.end())
    assert before and after
    word, is_glued = before[1], not before[2]
    if token["digit"]:  # a rank's, if a step comes before it
        return "number"
    if token["part"] or _PART.fullmatch(word):
        return "part"
    if _RUN.fullmatch(word):
        return "run"
    if token["id"]:
        return "id"
    if "epochs" in (word, after[0]):  # as often a sweep's setting
        return "number"
    if _STEP.fullmatch(word) or _STEP.fullmatch(after[0]):
        return "step"
    if token["time"]:
        return "time"
    if _METRIC.fullmatch(word):
        return "metric"
    if token["decimal"]:
        return "run" if (word and is_glued) or "e" in token[0].lower() else "metric"
    if after[0] not in ("", "k") and not _SHORT_STEP.fullmatch(after[0]):  # llama-7b
        return "run"
    if _SHORT_STEP.fullmatch(word):
        return "short step"
    is_counter = len(token[0]) > 4 or token[0].startswith("00")
    if _DATA.fullmatch(word) or (is_glued and not (is_counter or _PLAIN.fullmatch(word))):
        return "number" if re.search(rf"{word}[-_=. ]?[*?\[]", spelt.lower()) else "run"  # vgg16
    return "number"


def _in_context(name: str, tokens: list[re.Match[str]], roles: list[_Role]) -> list[_Role]:
    """A number before a labelled step names the model or the run, as does an outer folder's."""
    if "step" not in roles and _RESULT.search(name.lower()):
        return ["part" if role == "part" else "run" for role in roles]
    if len(tokens) > 1 and tokens[-1]["digit"] and roles[-2] in ("step", "short step", "number"):
        roles = [*roles[:-1], "part"]  # ckpt_200_1, but not resnet50_1
    ranked: tuple[tuple[_Role, ...], ...] = (("step",), ("short step", "number"), ("time",))
    found = ([at for at, role in enumerate(roles) if role in kinds] for kinds in ranked)
    marks: list[int] = next(filter(None, found), [])
    innermost = name.rfind("/", 0, tokens[marks[-1]].start()) if marks else name.rfind("/")
    settled: list[_Role] = []
    for at, (token, role) in enumerate(zip(tokens, roles, strict=True)):
        is_before = bool(marks) and at < marks[0]
        if role != "part" and token.start() < innermost and role != "step":
            role = "run"
        elif role == "time":
            role = "number" if at in marks else "id"
        elif is_before and role in ("number", "short step"):
            role = "run"
        elif marks and not is_before and role == "run" and token["decimal"]:
            word = _WORD_BEFORE.search(name[: token.start()].lower())
            role = "run" if word and _RUN.fullmatch(word[1]) else "metric"  # epoch3_dice0.91
        settled.append(role)
    return settled


class Pattern:
    """A `--keep` glob. A relative one fits the end of a path, so `G_*.pth` fits in any folder."""

    def __init__(self, pattern: str, working_folder: str) -> None:
        parts = _split(os.path.expanduser(pattern))
        fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        self._wild = parts[fixed:]
        self._fixed = parts[:fixed]
        self.spelt = "/".join(self._wild)
        literal = os.sep.join([*self._fixed, ""])
        # Saved files are known by their real paths, and the glob may go through a link.
        self._real = _split(targets.real_path(os.path.join(working_folder, literal)))

    def split(self, path: str) -> tuple[str, str] | None:
        """The folder, and the rest from the first wildcard on. None if the path does not fit.

        A glob that names a step's folder, such as `checkpoint-*`, fits all that is in it.
        """
        parts = _split(path)
        for stop in range(len(parts), max(len(parts) - _DEEPEST_IN_A_STEP - 1, 0), -1):
            starts = range(stop - 1, -1, -1) if "**" in self._wild else [stop - len(self._wild)]
            for start in starts:
                if (
                    start >= 0
                    and _fits(parts[start:stop], self._wild)
                    and self._begins_in(parts[:start])
                    and (stop == len(parts) or read_name(parts[stop - 1]).step)
                ):
                    return os.sep.join(parts[:start]), "/".join(parts[start:])
        return None

    def spells_out(self, name: Name) -> bool:
        """Whether it names this very series, as `G_*` does, and does not merely cover it."""
        words = (re.search(r"[^\W\d_]+|\.", text.lower()) for text in (self.spelt, name.series))
        own, theirs = (word[0] if word else "." for word in words)
        return own == theirs != "."

    def reaches(self, folder: str) -> bool:
        """Whether it could fit something in this folder."""
        parts = _split(folder)
        return any(
            self._begins_in(parts[:start])
            and ("**" in self._wild or _fits(parts[start:], self._wild[: len(parts) - start]))
            for start in range(len(parts) + 1)
        )

    def _begins_in(self, folder: list[str]) -> bool:
        return folder[len(folder) - len(self._fixed) :] == self._fixed or folder == self._real


def _split(path: str) -> list[str]:
    path = os.path.normcase(os.path.normpath(targets.without_long_prefix(path)))
    return path.rstrip(os.sep).split(os.sep)


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(_fits(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return (
        bool(parts) and fnmatch.fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])
    )
