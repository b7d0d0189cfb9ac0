import json
import time

from suresave.events import Event
from suresave.protection import journal, summary
from suresave.protection.run_log import RunLog


def event(kind, **details):
    return Event(kind, 20, "", details, time.time())


def lines_after(*events):
    log = RunLog(None)
    for each in events:
        log.record(each)
    return summary.summarize(log, []).splitlines()[1:]


def test_each_reason_is_repeated_with_its_count_and_its_total():
    assert lines_after(
        event("unprotected", reason="one", nbytes=600_000_000),
        event("unprotected", reason="two", nbytes=5_000_000),
        event("unprotected", reason="one", nbytes=600_000_000),
        event("unprotected", reason="two"),  # from an earlier release, so no total is known
        event("buffered", nbytes=3_000_000),
    ) == [
        "2 large saves passed through as before (1.2 GB): one.",
        "2 large saves passed through as before: two.",
        f"1 large save passed through as before (3.0 MB): {summary.IN_MEMORY}.",
    ]


def test_a_run_that_has_tried_to_save_gets_no_guess_at_why_it_has_not():
    assert lines_after(event("failed", cause="disk-full")) == []
    [guess] = lines_after(event("started"))
    assert "suresave enable" in guess


def test_the_journal_keeps_both_names_of_a_rename_but_no_url(tmp_path):
    path = tmp_path / "journal.jsonl"
    for source in ("a.tmp", "s3://key:secret@bucket/a"):
        journal.record(str(path), event("renamed", path="a.pt", source=source))
    lines = map(json.loads, path.read_text().splitlines())
    assert [(line["path"], line["source"]) for line in lines] == [
        ("a.pt", "a.tmp"),
        ("a.pt", "..."),
    ]
