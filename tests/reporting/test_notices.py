import pytest
import torch

from suresave.integrations import installation
from suresave.policy.skipped_updates import SkipWatch
from suresave.reporting.journal_reading import checked
from suresave.reporting.notices import Notices
from tests.journals import GB, event, lag, mirrored, of_mirror, saved
from tests.storage.protected import protected

HOUR = 3600


def told(entries, until=0):
    """As the follower would get them: each as it happens, and with a look every minute."""
    notices, found = Notices(), []
    looks = [{"time": time} for time in range(0, until, 60)]
    for entry in sorted([*entries, *looks], key=lambda entry: entry["time"]):
        if "kind" in entry:
            notices.add(entry)
        found += notices.due(entry["time"])
    return found + notices.last(max(until, entries[-1]["time"]), None)


def headlines(entries, until=0):
    return [notice.headline for notice in told(entries, until)]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (
            event("paused", path="b.pt", nbytes=GB, free_bytes=5000, seconds=HOUR),
            "no room for b.pt (1.0 GB needed, 5.0 kB free). Make room within 60 minutes",
        ),
        (
            event("failed", path="b.pt", cause="storage-lost"),
            "b.pt: the storage failed or went away [storage-lost]. The last good checkpoint is a.",
        ),
        (event("failed", step=1200, cause="disk-full"), "Could not save step 1,200: the disk is"),
        (
            saved("b.pt", non_finite=True),
            "values in b.pt. The last good checkpoint is a.pt (1.0 GB",
        ),
        (event("not-learning", step=75, skipped=48, window=50), "48 of the last 50 updates were"),
        (event("will-fail", cause="unpicklable"), "the save will fail: a value cannot be pickled"),
        (
            event("rehearsed", fits=False, nbytes=GB, needed_bytes=4 * GB, free_bytes=2 * GB),
            "checkpoints need 4.0 GB, the disk has 2.0 GB",
        ),
        (
            event("restarted", attempt=2, status=-9),
            "Restart 2, as the trainer failed: killed by SI",
        ),
        (event("guard-ending"), "The hang guard ended the job"),
        (event("ended", status=0, seconds=3 * HOUR), "Finished after 3 hours. The last good"),
        (event("ended", status=143, signal=15), "Stopped by SIGTERM."),
        (event("ended", status=1, error="KeyError"), "Failed: KeyError, exit code 1."),
    ],
)
def test_what_needs_a_person_is_told_with_its_numbers(entry, words):
    [notice] = told([saved("a.pt"), entry])
    assert words in notice.text


def test_a_healthy_run_says_nothing_before_its_end():
    entries = [event("rehearsed", fits=True, nbytes=GB), event("resumed", path="old.pt")]
    for at in range(1, 50):
        entries.append(saved(f"/step{at}.pt", 600 * at, free_bytes=(9 - min(at, 5)) * GB))
        entries += [event("rotated", 600 * at, path=f"/step{at - 4}.pt")] * (at > 4)
    assert headlines([*entries, event("ended", 9 * HOUR, status=0)]) == ["finished"]


def test_the_pauses_of_many_ranks_and_their_reminders_are_one():
    pauses = [event("paused", time, pid=rank) for time in range(0, HOUR, 600) for rank in range(64)]
    ends = [event("unpaused", HOUR + rank, pid=rank) for rank in range(64)]
    assert headlines([*pauses, *ends[:-1]], HOUR + 64) == ["paused"]
    assert headlines([*pauses, *ends], 2 * HOUR) == ["paused", "going on"]


def test_a_flapping_disk_is_told_now_and_then_and_each_pause_with_its_end():
    flaps = [event(("paused", "unpaused")[at % 2], 5 * at) for at in range(HOUR // 5)]
    assert headlines(flaps, HOUR) == ["paused", "going on"] * 4


def test_a_pause_that_was_held_back_is_told_if_it_lasts():
    entries = [event("paused", 0), event("unpaused", 5), event("paused", 10), event("paused", 610)]
    assert headlines(entries, 1000) == ["paused", "going on", "paused"]


def test_a_pause_that_ends_badly_is_not_called_good_news():
    entries = [event("paused"), event("failed", cause="disk-full"), event("ended", status=1)]
    assert headlines(entries) == ["paused", "pause over", "a save failed", "failed"]


def test_a_loop_of_restarts_is_told_ever_more_rarely_and_its_end_always():
    entries = [event("restarted", 60 * at, attempt=at, status=1) for at in range(1, 24 * 60)]
    entries += [event("not-restarted", 24 * HOUR, verdict="used-up")]
    *restarts, end = told([*entries, event("ended", 24 * HOUR, status=1)], 24 * HOUR)
    assert 5 < len(restarts) < 12 and "Restart 1439" in restarts[-1].text
    assert "more like it" in restarts[1].text and "--restarts is used up" in end.text


def test_nan_is_told_once_until_the_run_starts_over():
    bad = [saved(f"e{at}.pt", at * HOUR, non_finite=True) for at in range(1, 9)]
    assert headlines([*bad, event("resumed", 4.5 * HOUR, path="e0.pt")]) == ["NaN", "NaN"]


def test_a_disk_that_fills_over_weeks_is_told_a_day_and_a_checkpoint_ahead():
    saves = [saved(f"/e{at}.pt", at * HOUR, free_bytes=(500.5 - at) * GB) for at in range(501)]
    soon, very_soon = told([event("forecast"), *saves])
    assert "/e478.pt has 22.5 GB free; at this rate full in about 23 hours, after 22" in soon.text
    assert "the next checkpoint will not fit" in very_soon.text


def link(upload_seconds, *, every, until):
    """The events of a mirror that skips to the newest save. `upload_seconds` is by the time."""
    entries, waiting, ends_at = [lag(0, 0)], [], None
    for now in range(10, until, 10):
        if now % every == 0:
            waiting.append(now)
            entries.append(lag(now, len(waiting), waiting[0]))
        if waiting and ends_at is None:
            began, ends_at = now, now + upload_seconds(now)
        elif ends_at is not None and now >= ends_at:
            waiting, ends_at = [time for time in waiting if time > began], None
            entries += [mirrored(now, began, now - began), lag(now, len(waiting), *waiting[:1])]
    return entries


@pytest.mark.parametrize(("seconds", "every"), [(20, 30), (1500, HOUR), (390, 400)])
def test_a_mirror_that_keeps_up_is_not_worth_a_word(seconds, every):
    assert headlines(link(lambda now: seconds, every=every, until=4 * HOUR), 4 * HOUR) == []


def test_several_checkpoints_of_one_moment_are_no_lag():
    entries = [lag(0, 4), mirrored(100, 1, 100), lag(100, 3, 0), mirrored(200, 2, 100), lag(200, 0)]
    assert headlines(entries, HOUR) == []


def test_a_link_that_turns_slow_is_told_twice_at_most_and_then_its_recovery():
    entries = link(lambda now: 2000 if HOUR < now < 9 * HOUR else 20, every=300, until=12 * HOUR)
    *behind, over = told(entries, 12 * HOUR)
    assert [notice.headline for notice in behind] in (["the mirror is behind"] * n for n in (1, 2))
    assert "s3://b/run is 3 checkpoints behind, for 10 minutes (1.0 GB to send)" in behind[0].text
    assert (over.headline, over.level) == ("the mirror has caught up", "info")


def test_a_lag_that_grows_by_time_alone_is_told_ever_more_rarely():
    texts = [notice.text for notice in told([mirrored(0, 1), lag(60, 1)], 14 * HOUR)]
    ages = [text.partition("behind, for ")[2].partition(" (")[0] for text in texts]
    assert ages == ["10 minutes", "30 minutes", "90 minutes", "4 hours", "14 hours"]


def test_a_first_upload_gets_an_hour():
    assert [len(told([lag(0, 1)], until)) for until in (HOUR - 60, HOUR + 60)] == [0, 1]


def test_a_link_that_flaps_is_told_ever_more_rarely():
    entries = link(lambda now: 400 if now % 600 == 0 else 10, every=100, until=24 * HOUR)
    found = headlines(entries)
    assert 4 <= len(found) <= 20
    assert found[:4] == ["the mirror is behind", "the mirror has caught up"] * 2


def test_an_outage_is_told_if_it_lasts_and_then_its_end():
    start = [mirrored(0, 1), lag(10, 1), of_mirror("mirror-outage", 40, cause="permission-denied")]
    assert headlines([*start, mirrored(200, 2), lag(200, 0)], HOUR) == []
    outage, over = told([*start, mirrored(500, 2), lag(500, 0)], HOUR)
    assert "For 5 minutes, uploads to s3://b/run fail: " in outage.text
    assert "[permission-denied]" in outage.text and "1 checkpoint behind" in outage.text
    assert over.text == "The mirror s3://b/run is up to date; the last upload was /w/out/step2.pt."
    slowly = [*start, mirrored(500, 2), lag(500, 2, 400), mirrored(700, 3), lag(700, 0)]
    assert headlines(slowly, 800) == [
        "uploads fail",
        "uploads work again",
        "the mirror has caught up",
    ]


def test_each_mirror_is_watched_by_itself():
    well = [mirrored(time, time, mirror="/mnt/copy") for time in range(0, 500, 100)]
    [notice] = told([of_mirror("mirror-outage"), *well], 500)
    assert "s3://b/run" in notice.text


def test_after_a_takeover_the_lag_is_told_no_more():
    [notice] = told(
        [lag(0, 1), of_mirror("mirror-taken", 5, host="node7"), lag(99, 9, 0)], 9 * HOUR
    )
    assert "Another run on node7 has taken over s3://b/run" in notice.text


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ([event("ended", status=1)], "failed"),
        ([event("ended", status=143, signal=15)], "stopped"),
        ([], "ended"),
    ],
)
def test_an_end_without_the_newest_upload_is_a_failure(ending, outcome):
    [notice] = told([of_mirror("not-mirrored", cause="storage-lost"), *ending])
    assert (notice.headline, notice.level) == (f"{outcome}, and not mirrored", "failure")
    assert notice.text.count("newest checkpoint did not reach s3://b/run: the storage failed") == 1


def test_the_events_of_a_real_run_have_the_numbers(small_disk):
    disk = small_disk(15)

    def train():
        for step in range(3):
            torch.save({"weight": torch.randn(500_000)}, disk / f"step{step}.pt")
        SkipWatch().after_window(75, 48, lambda: None)
        return installation._run.log.entries()

    full, stalled = told([checked(entry) for entry in protected(train)[0]])
    assert "9.0 MB free; at this rate full" in full.text and "after 4 more" in full.text
    assert stalled.text == "Not learning (step 75): 48 of the last 50 updates were skipped."
