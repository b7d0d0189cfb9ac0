import json
import logging

import pytest
import torch

import suresave
from suresave import events


@pytest.fixture
def heard(monkeypatch):
    heard = []
    monkeypatch.setattr(events, "listeners", [*events.listeners, heard.append])
    return heard


def test_a_save_and_a_failure_are_versioned_plain_data(heard, tmp_path):
    report = suresave.save(torch.ones(3), tmp_path / "a.pt")
    with pytest.raises(suresave.CheckpointError):
        suresave.save(1, tmp_path / "missing" / "a.pt")
    saved, failed = json.loads(json.dumps([event.as_data() for event in heard]))
    assert (saved["version"], saved["kind"], saved["nbytes"]) == (1, "saved", report.nbytes)
    assert (saved["path"], failed["kind"], failed["cause"]) == (
        str(report.path), "failed", "bad-path",
    )  # fmt: skip


def test_only_words_are_logged_and_a_topic_only_once(caplog):
    events.record("saved", path="a.pt")
    for words in ("first", "second"):
        events.warning("remark", words, once="topic")
    events.error("not-saved", "third")
    assert caplog.record_tuples == [
        ("suresave", logging.WARNING, "first"),
        ("suresave", logging.ERROR, "third"),
    ]


def test_a_checkpointer_tells_its_history_without_words(heard, tmp_path):
    state = {"extra": {"weight": torch.ones(3)}}
    with suresave.Checkpointer(tmp_path, state, every=1) as checkpoints:
        for step in (1, 2):
            state["extra"]["weight"] += 1
            checkpoints.step(step)
    (tmp_path / "step-00000002.pt").write_bytes(b"PK")
    with suresave.Checkpointer(tmp_path, state, every=1) as checkpoints:
        checkpoints.resume()
    history = [(e.kind, e.details.get("step") or e.details.get("cause")) for e in heard]
    assert history == [
        ("rehearsed", None),
        ("saved", 1),
        ("saved", 2),
        ("passed-over", "truncated-file"),
        ("resumed", 1),
    ]
