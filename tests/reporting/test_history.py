import pytest

from suresave.reporting.history import History
from tests.journals import GB, event, saved

NAN = {"non_finite": True}


def history_of(*entries):
    history = History()
    for entry in entries:
        history.add(entry)
    return history


def renamed(source, path):
    return event("renamed", source=source, path=path)


@pytest.mark.parametrize(
    ("entries", "good"),
    [
        ([saved("/a1.pt"), saved("/epoch2.pt", **NAN)], "/a1.pt"),
        ([saved("/last.pt"), saved("/last.pt", **NAN)], None),
        ([saved("/last.pt", **NAN), saved("/last.pt")], "/last.pt"),
        ([saved("/D_1.pt"), saved("/G_2.pt", **NAN), saved("/D_2.pt")], "/D_1.pt"),
        ([saved("/step1/a.pt"), saved("/step2/a.pt"), saved("/step2/b.pt", **NAN)], "/step1/a.pt"),
        ([saved("/s1.pt", step=1), saved("/s2.pt", step=2, interrupted=True)], "/s1.pt"),
        ([saved("/a.pt"), saved("/rng_5.pt", nbytes=900), saved("/b.pt", nbytes=GB / 99)], "/a.pt"),
        ([saved("/args.bin", nbytes=900)], None),
        ([saved("/model.pt", nbytes=900), saved("/args.bin", nbytes=800)], "/model.pt"),
        ([saved("/a.pt", has_weights=True), saved("/adam.pt", has_weights=False)], "/a.pt"),
        ([saved("/base.pt"), saved("/lora.pt", nbytes=GB / 99, has_weights=True)], "/lora.pt"),
        ([saved("/a.pt"), renamed("/a.pt", "/b.pt")], "/b.pt"),
        ([saved("/a/m.pt"), renamed("/a", "/b")], "/b/m.pt"),
        ([saved("/ab/m.pt"), renamed("/a", "/b")], "/ab/m.pt"),
        ([saved("/a.pt"), saved("/b.pt"), renamed("/a.pt", "/old.pt")], "/b.pt"),
        ([saved("/a.pt"), saved("/b.pt", **NAN), renamed("/b.pt", "/a.pt")], None),
        ([saved("/a.pt"), saved("/b/m.pt"), event("rotated", path="/b")], "/a.pt"),
        ([saved("/a.pt"), saved("/b.pt"), event("passed-over", path="/b.pt")], "/a.pt"),
        ([event("resumed", path="/old.pt"), saved("/args.bin", nbytes=900)], "/old.pt"),
        ([event("resumed", path="/old.pt"), saved("/model.pt", nbytes=900)], "/model.pt"),
        ([event("resumed", path="/last.pt"), saved("/last.pt", **NAN)], None),
    ],
)
def test_the_last_good_checkpoint(entries, good):
    assert (history_of(*entries).last_good() or {}).get("path") == good


def test_a_run_is_paused_while_any_of_its_ranks_waits():
    history = history_of(event("paused", pid=1), event("paused", pid=2), event("unpaused", pid=1))
    assert history.pause(now=60)["pid"] == 2
    assert history.pause(now=3600) is None  # its reminders have stopped, so it was killed
    history.add(event("restarted"))
    assert history.pause(now=60) is None


@pytest.mark.parametrize(
    ("free_gb", "before", "expected"),
    [
        ([12, 11, 10], [event("forecast")], (10, 11 * 600)),
        ([12, 11, 10], [], None),  # a rotation may be about to begin
        ([2.5, 1.5, 0.5], [], (0, 600)),
        ([0.5, 0.5, 0.5], [], None),  # a rotation that just fits
        ([30, 25, 20], [], (4, 5 * 600)),  # others fill the disk
        ([90, 90, 20], [], None),  # one download
        ([10, 12, 10], [event("forecast")], (10, 11 * 600)),
        ([10, 10, 10], [event("forecast"), event("rotated")], None),
    ],
)
def test_where_the_disk_is_heading(free_gb, before, expected):
    saves = [
        saved(f"/{name}_{at}.pt", 600 * at, GB / 2, free_bytes=(free + (name == "G") / 2) * GB)
        for at, free in enumerate(free_gb)
        for name in "GD"
    ]
    _, trend = history_of(*before, *saves).disk()
    assert (trend and trend[:2]) == expected
