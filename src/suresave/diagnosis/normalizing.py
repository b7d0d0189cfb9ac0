"""Undoes what terminals, launchers, notebooks and pasting did to a log's lines."""

import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from suresave.diagnosis.parsed_log import Line

_COLOUR = re.compile(
    r"\x1b\][^\x07\x1b]{0,300}(?:\x07|\x1b\\)|(?:\x1b|\^\[|#033|\\x1b|\\033|[\ufffd\u241b\u2190])"
    r"\[[0-9;?]{0,30}[A-Za-z]|\[\d{1,3}(?:;\d{1,3}){0,9}m(?![s\]])"
)
_TYPOGRAPHY: dict[int, str | None] = {
    **dict.fromkeys((0x2018, 0x2019), "'"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
    **dict.fromkeys((0x2013, 0x2212), "-"),
    **dict.fromkeys((0xA0, 0x202F, 0x3000, 0x09), " "),
    **dict.fromkeys((0xFEFF, 0x200B, 0x200E, 0x200F, 0xAD, 0x08), None),
    0xFF1A: ":",
}
_ESCAPED_LOG = re.compile(r'\\n {0,4}File |File \\"|\\u001b|last\):\\n')
_ESCAPE = re.compile(r"\\(u001b|[nrt\"'\\])")
_UNESCAPED = {"u001b": "\x1b", "n": "\n", "r": "\n", "t": " "}
_JSON_TEXT_KEYS = ("log", "message", "msg", "data", "text", "exc_info", "exception")
_LINK = re.compile(  # VS Code's, around the paths and line numbers of a notebook's traceback
    r"\[([^\[\]]{1,300})\]\((?:https?|file|vscode[\w-]{0,20}):[^)\s]{1,600}\)"
    r"|<a href=[^>]{1,600}>|</a>"
)
_BREAK = re.compile(r"[\r\n\x85\u2028]|<br ?/?>")

_PREFIX = re.compile(
    r"""\s*(?:
        [>|`\u2502\u2503]+                                  # quotes; the sides of rich's box
      | \[(?!Errno|WinError|enforce|['"])[^\[\]]{1,80}\](?:<std\w+>)?:?   # [rank0]: [INFO] [time]
      | \([^()]{0,60}pid=[^()]{1,60}\)                      # Ray
      | (?:\d{2,4}[-/])?\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?(?:\ std\w+\ F)?:?
      | \d\d:\d\d:\d\d[-.,\d]*:?
      | \d{1,4}:(?=\s)                                      # srun --label
      | [a-z][\w.-]{0,30}/\d{1,4}(?=\s)                     # NeMo-Run
      | [\w.-]{1,60}\s+\|(?=\s\[1,)                          # SageMaker, before mpirun's label
      | [\w.-]{1,40}\d\s*(?:\||:(?=\s))                     # pdsh, docker compose
      | (?:-\ )?[\w.]{1,60}\ -(?=\ (?:INFO|WARNING|ERROR)\ -)    # a logger's name
      | (?:-\ )?(?:INFO|WARNING|ERROR|CRITICAL|stderr|stdout)\b(?:\ ?[-:|])?
    )""",
    re.VERBOSE,
)
_RANK = re.compile(r"\[(?:rank|default) ?\d+\]|\[1,(?:mpirank:)?\d+[],]|pid=\d+|^\s*\d{1,4}:(?=\s)")
_BOX = " `\u2502\u2503\u2500\u256d\u256e\u256f\u2570"
_FULL_ROW_OF_A_BOX = re.compile(r"\u2502 (\S{20,300}) \u2502")  # rich cuts a long path so
_OWN_LINE = re.compile(r'> |\[rank\d| *File "|Traceback \(|[A-Z]\w{0,50}Error\b')
_NARROWEST_WRAP = 40
_MOST_FRAGMENTS = 20_000  # of one line: a progress bar's redrawings, mostly
_MOST_PREFIXES = 8


def streams(numbered: Iterable[tuple[int, str]]) -> list[list[Line]]:
    """The log's lines without their prefixes, in one list for each process that labelled them."""
    by_rank: dict[str, list[Line]] = {}
    rank = ""
    fragments = [Line(number, part) for number, text in numbered for part in _fragments(text)]
    for line in _unwrap(fragments):
        prefix, text = _split_prefix(line.text)
        # A line without a label most often continues the line before it.
        rank = "".join(_RANK.findall(prefix)) or rank
        if text:
            by_rank.setdefault(rank, []).append(Line(line.number, text))
    return list(by_rank.values())


def _fragments(text: str) -> list[str]:
    if text.startswith(('{"', ',{"')):
        text = _text_of_json(text.lstrip(",")) or text
    if _ESCAPED_LOG.search(text):
        text = _ESCAPE.sub(lambda match: _UNESCAPED.get(match[1], match[1]), text)
    if "&quot;" in text or "&gt;" in text or "&#" in text:
        text = html.unescape(re.sub(r"&#\d{8,}", "", text))  # int() refuses endless digits
    text = _COLOUR.sub("", _LINK.sub(r"\1", text)).translate(_TYPOGRAPHY)
    return [part for part in _BREAK.split(text) if part][-_MOST_FRAGMENTS:]


def _text_of_json(text: str) -> str:
    """Docker and structured loggers wrap each line in an object."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return ""
    return "\n".join(record[key] for key in _JSON_TEXT_KEYS if isinstance(record.get(key), str))


def _unwrap(lines: list[Line]) -> Iterator[Line]:
    """Joins lines that a terminal cut at its width, even in mid-word."""
    width = _wrap_width(lines)
    parts: list[Line] = []
    for line, after in zip_longest(lines, lines[1:]):
        if after and (path := _FULL_ROW_OF_A_BOX.fullmatch(line.text)):
            parts.append(Line(line.number, path[1]))
            continue
        if parts and line.text.startswith("\u2502 "):
            line = Line(line.number, line.text[2:])
        parts.append(line)
        if len(line.text) != width or not after or _OWN_LINE.match(after.text):
            yield _joined(parts)
            parts = []


def _joined(parts: list[Line]) -> Line:
    if len(parts) == 1:
        return parts[0]
    return Line(parts[0].number, "".join(part.text for part in parts))


def _wrap_width(lines: list[Line]) -> int | None:
    """The length that several different lines have exactly, and hardly any exceeds."""
    texts = {line.text for line in lines if not line.text.endswith(tuple(_BOX[2:]))}
    lengths = Counter(map(len, texts))
    for width, count in lengths.most_common(8):
        longer = sum(number for length, number in lengths.items() if length > width)
        just_short = lengths[width - 1] + lengths[width - 2]  # many of these: wrapped at spaces
        usual = width in (72, 80, 100, 120)
        enough = count >= (1 if usual else 3) + just_short
        if width >= _NARROWEST_WRAP and enough and longer <= count // 10:
            return width
    return None


def _split_prefix(text: str) -> tuple[str, str]:
    end = 0
    for _ in range(_MOST_PREFIXES):
        if not (match := _PREFIX.match(text, end)):
            break
        end = match.end()
    return text[:end], text[end:].strip(_BOX)
