import contextlib
import io
import json
import random
import tracemalloc
from collections.abc import Iterator

import pytest

from suresave.diagnosis import explanation, log_reader, parsing, reasoning
from tests.diagnosis import logs
from tests.diagnosis.logs import CHAINED, causes, crash, findings, steps

FULL_DISK = crash(logs.NO_SPACE, logs.OPEN, logs.WRITE)
FILLER = "." * 999 + "\n"
PADDING = FILLER * 200  # longer than the tail


@pytest.fixture
def short_tail(monkeypatch: pytest.MonkeyPatch) -> None:
    """Parsing the tail is most of the work on a long log."""
    monkeypatch.setattr(log_reader, "TAIL_BLOCKS", 2)


@pytest.mark.usefixtures("short_tail")
def test_a_failure_in_the_middle_of_a_long_log_keeps_its_line_number() -> None:
    evidence = findings(PADDING + FULL_DISK + PADDING)[0].evidence[0]
    assert evidence == (200 + FULL_DISK.count("\n"), logs.NO_SPACE)


@pytest.mark.parametrize("overhang", [1, 100, 300])
@pytest.mark.usefixtures("short_tail")
def test_a_traceback_across_two_blocks_is_whole(overhang: int) -> None:
    start = "." * (5 * log_reader.PIECE_BYTES - overhang) + "\n"
    assert findings(start + FULL_DISK + PADDING)[0].confidence == "certain"


@pytest.mark.usefixtures("short_tail")
def test_lines_that_only_mention_errors_do_not_crowd_a_failure_out() -> None:
    noise = "".join(f"class_error: {step} timeout=5\n{FILLER}" for step in range(500))
    assert causes(noise + FULL_DISK + noise) == ["disk-full"]


@pytest.mark.usefixtures("short_tail")
def test_the_newest_count_of_skipped_steps_is_kept() -> None:
    log = f"step=10, skipped=9\n{PADDING}step=900, skipped=899\n{PADDING}"
    assert "899 of 900" in findings(log)[0].reason


@pytest.mark.parametrize("line_break", [b"\n", b" "])
def test_skimming_holds_a_few_megabytes_of_any_log(line_break: bytes) -> None:
    def pieces() -> Iterator[bytes]:
        dice = random.Random(0)
        for _ in range(2000):  # 65 MB, and each line a new error
            yield (b"Error: " + dice.randbytes(4000).hex().encode() + line_break) * 4

    tracemalloc.start()
    try:
        kept = sum(len(text) for _, text in log_reader.lines_worth_parsing(pieces()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < kept < 4_000_000
    assert peak < 20_000_000


def test_of_countless_exceptions_the_first_and_the_last_are_kept() -> None:
    log = FULL_DISK + "ValueError: no\n" * 2 * parsing.MOST_EXCEPTIONS + logs.CUDA_OOM
    assert causes(log) == ["disk-full", "device-memory"]


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "A",
        "9",
        " ",
        "[",
        "a.",
        'File "',
        "x.py ",
        "Error",
        "loss",
        "\x1b[",
        "&#9",
        '{"a":',
        "\\",
    ],
)
def test_endless_repetition_is_read_to_the_end(unit: str) -> None:
    endless = unit * (60_000 // len(unit))
    log = f"{endless}\n{crash('OSError: ' + endless, f'/a.py f {endless}')}{FULL_DISK}"
    assert causes(log) == ["disk-full"]


SEEDS = (
    FULL_DISK + CHAINED + crash(logs.UNEXPECTED_POS, logs.CLOSE, windows=True),
    steps(3, "nan") + "step=90, skipped=89\n" + logs.NCCL_TIMEOUT + "Killed\n",
    crash("UnpicklingError: Weights only load failed. Unsupported operand 118", logs.LOAD),
    "│ /a/b.py:3 in save │\n│ \u2771 3 │ torch.save(x) │\nMemoryError\nCell In[1], line 2\n",
    json.dumps({"log": crash(logs.CUDA_OOM, logs.FORWARD)}),
)
SPLINTERS = (
    b"\0",
    b"\r",
    b"\n",
    b"\x1b[2J",
    b"\xff\xfe",
    b"9" * 5000,
    b'"',
    b"\\",
    b"\xe2\x80\xae",
)


def mutant(dice: random.Random) -> bytes:
    data = bytearray(
        "".join(dice.choices(SEEDS, k=2)).encode(dice.choice(["utf-8"] * 5 + ["utf-16"]))
    )
    for _ in range(dice.randint(1, 8)):
        start = dice.randrange(len(data) + 1)
        source = dice.randrange(len(data) + 1)
        insert = dice.choice([*SPLINTERS, dice.randbytes(3), data[source : source + 80], b""])
        data[start : start + dice.choice([0, 1, 40])] = insert
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_log_gives_a_printable_report(seed: int) -> None:
    dice = random.Random(seed)
    for _ in range(150):
        data = mutant(dice)
        with contextlib.suppress(log_reader.NotALogError):
            diagnosis = reasoning.diagnose(io.BytesIO(data))
            assert explanation.report(diagnosis).replace("\n", "").isprintable(), data
            assert all(
                finding["evidence"] for finding in explanation.as_data(diagnosis)["findings"]
            )


@pytest.mark.usefixtures("short_tail")
@pytest.mark.slow
def test_generated_text_does_not_crowd_a_failure_out() -> None:
    def samples(seed: int) -> str:
        words = (random.Random(seed + line).choices("abcdef", k=20) for line in range(400))
        return "".join(f"{''.join(word)} killed errno {FILLER}" for word in words)

    assert causes(samples(0) + FULL_DISK + samples(10_000)) == ["disk-full"]
