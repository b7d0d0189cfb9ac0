"""A flush that fails keeps Windows' own code. The C runtime would make EBADF of each."""

import ctypes

import pytest

import suresave
from suresave.storage import writer
from suresave.storage.os import windows
from tests.states import value_in, weights


@pytest.fixture
def failing_with(monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_PAUSES_SECONDS", ())

    def fail(code):
        def flush(handle):
            ctypes.set_last_error(code)
            return 0

        monkeypatch.setattr(windows._kernel32, "FlushFileBuffers", flush)

    return fail


@pytest.mark.parametrize(
    ("code", "cause"),
    [(112, "disk-full"), (1816, "quota-exceeded"), (64, "storage-lost"), (1117, "storage-lost")],
)
def test_it_names_its_cause_and_keeps_the_previous_file(tmp_path, failing_with, code, cause):
    suresave.save(weights(1, 1), tmp_path / "a.pt")
    failing_with(code)
    with pytest.raises(suresave.CheckpointError) as raised:
        suresave.save(weights(1, 2), tmp_path / "a.pt")
    assert (raised.value.cause, value_in(tmp_path / "a.pt")) == (cause, 1)


def test_a_drive_that_has_no_flush_gets_a_warning(tmp_path, failing_with):
    failing_with(1)
    with pytest.warns(UserWarning, match="cannot be told to flush"):
        suresave.save(weights(1, 2), tmp_path / "a.pt")
