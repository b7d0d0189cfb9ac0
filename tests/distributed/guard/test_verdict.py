from dataclasses import replace

import pytest

from suresave.distributed.guard import guard, verdict
from suresave.distributed.guard.verdict import (
    Status,
    Verdict,
    concern,
    first_error,
    judge,
    seconds_until_worth_asking,
)

GRACE = 20
HANDLER = Status(1, "collective", "barrier", 21, error="RuntimeError: first", error_time=5)
PEER = Status(0, "collective", "all_reduce", 21)
ENDS = Verdict("deadlock", 1, 0)
REPORTS = Verdict("standstill", 0, None)


@pytest.mark.parametrize("place", ["collective", "backward", "device sync", "finished"])
def test_a_wait_in_a_handler_is_a_deadlock_if_no_peer_can_come(place):
    assert judge([replace(PEER, place=place), HANDLER], 2, GRACE) == ENDS


def test_under_nccl_the_handlers_wait_may_be_a_device_sync():
    assert judge([PEER, replace(HANDLER, place="device sync")], 2, GRACE) == ENDS


@pytest.mark.parametrize(
    "doubt",
    [
        {"place": "working"},
        {"place": "saving"},
        {"still_seconds": 19},
        {"save": "waiting for room"},
        {"where": HANDLER.where, "error": HANDLER.error},  # the very same collective
    ],
)
def test_any_doubt_about_one_peer_spares_the_job(doubt):
    assert judge([replace(PEER, **doubt), HANDLER], 2, GRACE) is None


def test_the_same_line_at_different_counts_is_a_deadlock():
    behind = replace(HANDLER, rank=0, collectives="fewer", error_time=6)
    assert judge([behind, HANDLER], 2, GRACE) == ENDS


def test_a_silent_rank_spares_the_job():
    assert judge([PEER, HANDLER], 3, GRACE) is None


def test_answers_that_need_not_overlap_in_time_spare_the_job():
    assert judge([PEER, HANDLER], 2, GRACE, spread_seconds=22) is None


def test_a_backward_pass_inside_a_handler_is_not_the_handlers_collective():
    assert judge([PEER, replace(HANDLER, place="backward")], 2, GRACE) is None


def test_with_no_grace_only_ctrl_c_ends_a_job():
    assert judge([PEER, HANDLER], 2, 0) == Verdict("deadlock", 1, None)
    assert judge([PEER, Status(1, "killed")], 2, 0) == Verdict("death", 1, None)
    assert judge([replace(PEER, interrupt="pending")], 2, 0) == Verdict("interrupt", 0, 0)


def test_a_wait_for_a_busy_rank_is_reported_much_later_than_a_standstill():
    busy, still = Status(1, "working"), Status(1, "working", still_seconds=30)
    assert judge([replace(PEER, still_seconds=61), still], 2, GRACE) == REPORTS
    assert judge([replace(PEER, still_seconds=61), busy], 2, GRACE) is None
    assert judge([replace(PEER, still_seconds=301), busy], 2, GRACE) == REPORTS


def test_ctrl_c_leaves_a_program_with_a_handler_time_while_a_peer_saves():
    pressed = replace(PEER, interrupt="pending", handles_interrupts=True)
    assert judge([pressed, Status(1, "saving", still_seconds=9)], 2, GRACE) is None
    assert judge([pressed, Status(1, "working", still_seconds=9)], 2, GRACE).reason == "interrupt"


def test_a_rank_asks_only_with_cause():
    assert concern(PEER, GRACE) is None
    assert concern(replace(HANDLER, still_seconds=19), GRACE) is None
    assert concern(HANDLER, GRACE) == "deadlock"
    assert concern(Status(0, "working", still_seconds=9999), GRACE) is None


def test_the_next_question_comes_when_the_last_rank_may_have_stood_long_enough():
    assert seconds_until_worth_asking([replace(PEER, still_seconds=15), HANDLER], GRACE) == 5
    assert seconds_until_worth_asking([replace(PEER, place="working"), HANDLER], GRACE) == GRACE


def test_the_first_error_is_the_earliest_or_a_kill():
    later = Status(0, "failed", error="Connection reset", error_time=6)
    assert first_error([later, HANDLER]) is HANDLER
    assert first_error([later, HANDLER, Status(2, "killed")]).rank == 2


def test_the_report_on_1024_ranks_is_short_and_shows_the_odd_ones():
    statuses = [replace(PEER, rank=rank, where=f"line {rank % 100}") for rank in range(1024)]
    statuses[1] = HANDLER
    lines = verdict.report(ENDS, statuses, 1024).splitlines()
    assert len(lines) < 25
    assert "  rank 1: in a collective, inside an exception handler: barrier" in lines


@pytest.mark.parametrize("grace", [-1, float("nan"), float("inf")])
def test_a_senseless_grace_time_is_refused(grace):
    with pytest.raises(ValueError, match="grace time"):
        guard(grace)
