import pytest

from suresave.distributed.guard import main_thread, status_exchange, verdict, watchdog
from tests.distributed.guard.jobs import counted


@pytest.fixture
def quick_guard(monkeypatch):
    """Shortens what the guard waits out, and counts its "samples" and "verdicts".

    The limits on how long another rank may take stay, so that a loaded machine only delays a test.
    """
    monkeypatch.setattr(watchdog, "_SAMPLE_SECONDS", 0.1)
    monkeypatch.setattr(main_thread, "_CLASSIFY_FROM_SECONDS", 0.15)
    monkeypatch.setattr(status_exchange, "_POLL_SECONDS", 0.1)
    monkeypatch.setattr(status_exchange, "_COUNTING_SECONDS", 0.03)
    monkeypatch.setattr(verdict, "INTERRUPT_SECONDS", 0.6)
    monkeypatch.setattr(verdict, "_REPORT_ONLY_PATIENCE_SECONDS", 0.4)
    monkeypatch.setattr(verdict, "judge", counted("verdicts", verdict.judge))
    monkeypatch.setattr(watchdog.Watchdog, "_check", counted("samples", watchdog.Watchdog._check))
