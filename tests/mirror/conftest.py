import pytest

from suresave import events
from suresave.mirror import mirroring, syncing, watching


@pytest.fixture
def heard(monkeypatch):
    heard = []
    monkeypatch.setattr(events, "listeners", [heard.append])
    return heard


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(syncing, "_SMALL_CHANGE_SECONDS", 0)
    monkeypatch.setattr(watching, "_GAP_SECONDS", -1)
    monkeypatch.setattr(watching, "_REST_SECONDS", 0)
    monkeypatch.setattr(syncing, "_REST_SECONDS", 0)
    monkeypatch.setattr(syncing, "_BUSY_REST_SECONDS", 0)
    monkeypatch.setattr(mirroring, "_GIVE_UP_SECONDS", 0.2)
    monkeypatch.setattr(mirroring, "_POLL_SECONDS", 0.01)
