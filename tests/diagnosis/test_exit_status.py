import pytest

from suresave.diagnosis import explain_exit


@pytest.mark.parametrize("returncode", [0, 1, 2, 255, -2, 130, 0xC000013A, 0xFFFFFFFF])
def test_an_ordinary_exit_or_ctrl_c_needs_no_explanation(returncode: int) -> None:
    assert explain_exit(returncode, oom_kills=0) is None


@pytest.mark.parametrize("returncode", [-9, 137])
def test_the_count_of_oom_kills_decides_what_a_kill_means(returncode: int) -> None:
    assert "almost certainly ran out of memory" in explain_exit(returncode, oom_kills=1)
    assert "Most often memory ran out" in explain_exit(returncode, oom_kills=None)
    assert "OOM killer did not do it" in explain_exit(returncode, oom_kills=0)


def test_a_launcher_that_outlived_an_oom_kill_mentions_it() -> None:
    assert "struck 2 times" in explain_exit(1, oom_kills=2)
    assert explain_exit(0, oom_kills=2) is None


def test_a_segmentation_fault_is_not_blamed_on_memory() -> None:
    text = explain_exit(-11, oom_kills=1)
    assert "SIGSEGV" in text
    assert "host-memory" not in text


def test_a_windows_status_is_read_signed_or_not() -> None:
    text = explain_exit(0xC0000005, oom_kills=None)
    assert "0xC0000005: an access violation" in text
    assert explain_exit(0xC0000005 - 2**32, oom_kills=None) == text
