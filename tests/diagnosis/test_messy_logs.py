"""However a log was saved, pasted or decorated, its diagnosis is the same."""

import gzip
import html
import io
import json
import re
import textwrap
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path

import charset_normalizer
import pytest
from packaging.version import Version
from rich.console import Console
from rich.traceback import Traceback

from suresave.diagnosis.reasoning import diagnose
from tests.diagnosis import logs
from tests.diagnosis.logs import CHAINED, causes, crash, findings, verdict

SHARED_LOGS = Path(__file__).parents[3] / "shared" / "logs"
CANNOT_PICKLE = "TypeError: cannot pickle '_thread.lock' object"
ECHO = CHAINED + crash(logs.UNEXPECTED_POS, logs.CLOSE)
OWN_LOGS = {
    "memory": (crash("MemoryError", logs.WRITE, windows=True) + ECHO, ["host-memory"]),
    "disk": (logs.steps(3) + crash(logs.WRITE_FAILED, logs.WRITE) + ECHO, ["disk-full"]),
    "pickle": (crash(CANNOT_PICKLE, logs.OPEN, logs.PICKLE), ["unpicklable"]),
    "workers": (crash(CANNOT_PICKLE, logs.SPAWN), []),
}


def each_line(change: Callable[[str], str]) -> Callable[[str], str]:
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines())


def cut_at(width: int) -> Callable[[str], str]:
    return each_line(lambda line: "\n".join(re.findall(f".{{1,{width}}}", line)))


def wrapped_at(width: int) -> Callable[[str], str]:
    options = {"break_long_words": False, "break_on_hyphens": False}
    return each_line(lambda line: textwrap.fill(line, width, **options))


DISTORTIONS: dict[str, Callable[[str], str]] = {
    "none": str,
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "double-spaced": lambda log: log.replace("\n", "\n\n"),
    "one line": lambda log: " ".join(log.split()),
    "no indentation": each_line(str.strip),
    "cut at 80": cut_at(80),
    "cut at 120": cut_at(120),
    "wrapped at 60": wrapped_at(60),
    "wrapped at 100": wrapped_at(100),
    "quoted": each_line("> > {}".format),
    "quoted and wrapped": lambda log: each_line("> {}".format)(wrapped_at(72)(log)),
    "rank": each_line("[default3]:[rank3]: {}".format),
    "srun": each_line(" 12: {}".format),
    "timestamp": each_line("2025-01-02T03:04:05.678Z {}".format),
    "logger": each_line("2025-01-02 03:04:05,678 - worker - ERROR - {}".format),
    "syslog": each_line("Jan  2 03:04:05 host python[812]: {}".format),
    "ray": each_line("\x1b[36m(Worker pid=812, ip=10.0.0.1)\x1b[0m {}".format),
    "colour": lambda log: re.sub(r"\w+Error|\bline \d+", "\x1b[1;35m\\g<0>\x1b[0m", log),
    "colour without its escape": lambda log: re.sub(r"\w+Error", "[31m\\g<0>[0m", log),
    "progress bar": lambda log: " 10%|#   | 1/9\r 20%|##  | 2/9 [00:01<00:04]" + log,
    "docker json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "one json string": lambda log: json.dumps({"output": log}),
    "html": html.escape,
    "curly quotes": lambda log: log.replace('"', "\u201d").replace("'", "\u2019"),
    "no-break spaces": lambda log: log.replace(" ", "\xa0"),
    "markdown": lambda log: re.sub(r"__(\w+)__|<module>", r"\1", log),
}


def expected_causes() -> dict[str, tuple[str, list[str]]]:
    if not SHARED_LOGS.is_dir():
        return {}
    rows = (SHARED_LOGS / "expected.tsv").read_text("utf-8").splitlines()[1:]
    return {
        name: ((SHARED_LOGS / name).read_text("utf-8"), expected.split())
        for name, expected in (row.split("\t") for row in rows)
    }


@pytest.mark.parametrize("distortion", DISTORTIONS)
@pytest.mark.parametrize("source", ["own", "reported"])
def test_a_distorted_log_keeps_its_causes(source: str, distortion: str) -> None:
    cases = OWN_LOGS if source == "own" else expected_causes()
    if not cases:
        pytest.skip(f"no logs in {SHARED_LOGS}")
    found = {name: causes(DISTORTIONS[distortion](log)) for name, (log, _) in cases.items()}
    assert found == {name: expected for name, (_, expected) in cases.items()}


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk", "cp932"]
)
def test_any_encoding_gives_the_same_cause_and_line(encoding: str) -> None:
    log = crash("OSError: [WinError 112] 空き", logs.WRITE, windows=True)
    (finding,) = diagnose(io.BytesIO(log.encode(encoding))).findings
    assert (finding.cause, finding.evidence[0].number) == ("disk-full", log.count("\n"))


def test_utf16_appended_to_plain_text_is_read() -> None:
    data = logs.steps(5000).encode() + crash(logs.NO_SPACE, logs.WRITE).encode("utf-16")
    assert diagnose(io.BytesIO(data)).findings[0].cause == "disk-full"


def test_plain_text_appended_to_utf16_is_read() -> None:
    data = logs.steps(9).encode("utf-16") + (logs.steps(2000) + logs.NO_SPACE + "\n").encode()
    assert diagnose(io.BytesIO(data)).findings[0].cause == "disk-full"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gbk"])
def test_words_outside_ascii_are_read_in_a_log_that_is_cut_off(encoding: str) -> None:
    if encoding == "gbk" and Version(charset_normalizer.__version__) < Version("3.5"):
        pytest.skip("earlier releases need more than a few characters to tell a code page")
    log = crash("OSError: 设备上没有空间", logs.WRITE) + "end"
    assert diagnose(io.BytesIO(log.encode(encoding)[:-1])).findings[0].cause == "disk-full"


@pytest.mark.parametrize("zeros", [1, 2, 64, 4096])
def test_a_hole_of_zeros_is_not_taken_for_utf16(zeros: int) -> None:
    data = bytes(zeros) + f"{logs.NO_SPACE}\nKilled\n".encode()
    assert diagnose(io.BytesIO(data)).findings[0].cause == "disk-full"


def test_a_gzip_file_is_read_as_far_as_it_goes() -> None:
    packed = gzip.compress(logs.steps(9000).encode()) + gzip.compress(logs.NO_SPACE.encode())
    assert diagnose(io.BytesIO(packed[:-6])).findings[0].cause == "disk-full"


def test_interleaved_ranks_keep_their_own_frames() -> None:
    saving = each_line("[rank0]: {}".format)(crash(logs.NO_SPACE, logs.OPEN, logs.WRITE))
    spawning = each_line("[rank1]: {}".format)(crash(CANNOT_PICKLE, logs.FORWARD))
    pairs = zip_longest(saving.splitlines(), spawning.splitlines(), fillvalue="")
    log = "\n".join(line for pair in pairs for line in pair)
    assert (verdict(log), causes(log)) == ("certain disk-full", ["disk-full"])


def test_a_log_that_lost_its_start_is_read() -> None:
    log = crash(CANNOT_PICKLE, logs.PICKLE)
    assert causes(log[log.index("pickler.dump") - 60 :]) == ["unpicklable"]


NOTEBOOK = """\
---------------------------------------------------------------------------
{kind}                                 Traceback (most recent call last)
Cell In[4], line 2
      1 state = build()
----> 2 store(state)

File /opt/env/site-packages/torch/serialization.py:628, in save(obj, f)
    626 try:
    627     # RuntimeError: CUDA out of memory
--> 628     _save(obj, opened_zipfile)
    629 except MemoryError:
    630     raise OSError("No space left on device")

{kind}: {message}
"""


def test_the_source_that_a_notebook_lists_is_no_evidence() -> None:
    log = NOTEBOOK.format(kind="TypeError", message="cannot pickle 'generator' object")
    assert (verdict(log), causes(log)) == ("certain unpicklable", ["unpicklable"])
    assert causes(NOTEBOOK.format(kind="NameError", message="name 'f' is not defined")) == []


@pytest.mark.parametrize("width", [50, 80, 160])
@pytest.mark.parametrize("coloured", [False, True])
def test_a_rich_traceback_is_read(width: int, coloured: bool) -> None:
    def save_checkpoint() -> None:
        raise OSError(116, "Stale file handle")

    console = Console(file=(output := io.StringIO()), width=width, force_terminal=coloured)
    try:
        save_checkpoint()
    except OSError:
        console.print(Traceback(width=width))
    (finding,) = findings(output.getvalue())
    assert (finding.cause, finding.confidence) == ("storage-lost", "certain")


def test_a_metric_named_like_an_exception_is_none() -> None:
    assert diagnose(io.BytesIO(b"MeanSquaredError: 0.25\n")).unexplained is None


def test_the_links_of_an_editor_are_read_through() -> None:
    log = NOTEBOOK.format(kind="TypeError", message="cannot pickle 'generator' object")
    linked = re.sub(r"\b62\d\b|/opt\S+\.py:628", r"[\g<0>](file:///opt/a.py)", log)
    assert (verdict(linked), causes(linked)) == ("certain unpicklable", ["unpicklable"])


def test_a_message_that_another_rank_cut_in_two_is_read() -> None:
    log = 'OSError  File "train.py", line 3, in main\n: [Errno 122] Disk quota exceeded\n'
    assert causes(log) == ["quota-exceeded"]
