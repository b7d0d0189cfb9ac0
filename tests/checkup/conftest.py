import pytest

from suresave.checkup import whole_checkup


@pytest.fixture(autouse=True)
def _no_hurry(monkeypatch):
    """A busy machine must not change the findings."""
    for name in ("_FOLDER_SECONDS", "_TORCH_SECONDS", "_ALL_SECONDS"):
        monkeypatch.setattr(whole_checkup, name, 250)
