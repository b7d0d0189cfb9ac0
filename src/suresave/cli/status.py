"""`suresave status`: what became of the recent runs, from their journals."""

import os
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from suresave import phrasing
from suresave.cli import terminal
from suresave.cli.terminal import say
from suresave.protection import journal, liveness
from suresave.reporting import event_text, journal_reading
from suresave.reporting.history import Entry, History, is_within
from suresave.reporting.journal_reading import Journal, Unreadable

_RECENT_RUNS = 10
_MOST_PASSED = 100
_COLOURS = {"running": "green", "paused": "yellow", "failed": "red", "lost": "red"}
_LABEL_CHARS = 14
_TIME_CHARS = 12
_OVERWRITTEN_AFTER_SECONDS = 300  # the clock of a file server may differ


@click.command("status")
@click.argument("run", required=False)
@terminal.json_option
def command(run: str | None, as_json: bool) -> None:
    """Show the recent and running runs; with RUN, that run's history.

    RUN is an id, or a part of it that no other has.
    """
    folder = journal.state_folder("runs", creates=False)
    try:
        journals = journal_reading.found_in(folder) if folder else []
    except OSError as error:
        raise click.ClickException(f"Cannot read {folder}: {error.strerror}.") from None
    if run is None:
        reports = sorted(_recent(journals), key=lambda each: each.started_at, reverse=True)
    elif report := _read(_chosen(run, journals), whole=True):
        reports = [report]
    else:
        sys.exit(terminal.FAILED)
    if as_json:
        terminal.say_json([each.as_data(with_events=run is not None) for each in reports])
        return
    for report in reports:
        say(f"{report.journal.id}  {report.state}", colour=_COLOURS.get(report.state))
        for label, text in report.rows():
            _say_row(f"  {label}".ljust(_LABEL_CHARS), text)
        say()
    if run is not None:
        _show_events(reports[0])
    elif not reports:
        _say_row("", f"No run is on record{f' in {folder}' if folder else ''}.")
        say("`suresave run` keeps a journal of each.")
    else:
        if older := len(journals) - len(reports):
            _say_row("", f"{phrasing.count(older, 'more journal')} in {folder}")
        say(f"For a run's history: suresave status {reports[0].journal.id[-6:]}")


def _recent(journals: list[Journal]) -> Iterator["_Report"]:
    yield from filter(None, (_read(each, whole=False) for each in journals[:_RECENT_RUNS]))
    # The heartbeat keeps the other live ones near the front.
    over_count = 0
    for each in journals[_RECENT_RUNS:]:
        if over_count > _MOST_PASSED or time.time() - each.touched_at > liveness.SILENT_SECONDS:
            return
        is_alive = liveness.judge(each.start(), each.touched_at).is_alive
        if is_alive and (report := _read(each, whole=False)) and report.is_live:
            yield report
        else:
            over_count += 1


def _read(source: Journal, *, whole: bool) -> "_Report | None":
    try:
        # In this order, or a run that ends in between would seem lost.
        life = liveness.judge(source.start(), source.touched_at)
        return _Report(source, life, source.history(whole=whole))
    except Unreadable as why:
        say(f"{source.path} {why}.", err=True)
        return None


def _chosen(run: str, journals: list[Journal]) -> Journal:
    part = journal.id_of(run.strip()).lower()
    found = [each for each in journals if part and part in each.id]
    if len(found) == 1:
        return found[0]
    if not found:
        raise click.UsageError(f"No run's id holds {run!r}. `suresave status` lists them.")
    ids = phrasing.listing([each.id for each in found])
    raise click.UsageError(f"{run!r} is a part of {len(found):,} ids: {ids}. Give more of one.")


class _Report:
    def __init__(self, source: Journal, life: liveness.Life, history: History) -> None:
        self.journal, self.history, self._life, self._now = source, history, life, time.time()
        self._start = history.last.get("started", {})
        self.started_at = history.entries[0]["time"]
        self._ended = history.last.get("ended")
        self.is_live = life.is_alive and self._ended is None
        self._pause = history.pause(self._now) if self.is_live else None
        self._seconds = sorted(e["seconds"] for e in history.checkpoints() if "seconds" in e)
        self._disk = history.disk()
        self._checkpoint = self._look_at(history.last_good())

    @property
    def state(self) -> str:
        if self._ended is not None:
            return event_text.outcome_of(self.history)
        return "paused" if self._pause else "running" if self.is_live else "lost"

    def as_data(self, *, with_events: bool) -> dict[str, Any]:
        ended, seconds, disk = self._ended or {}, self._seconds, None
        if self._disk is not None:
            save, trend = self._disk
            full_at = save["time"] + trend.seconds if trend and self.is_live else None
            disk = {"free_bytes": save["free_bytes"], "time": save["time"], "full_at": full_at}
        return {
            "id": self.journal.id,
            "command": self._start.get("command"),
            "folder": self._start.get("folder"),
            "state": self.state,
            "cause": ended.get("cause"),
            "journal": self.journal.path,
            "last_checkpoint": self._checkpoint,
            "host": self._start.get("host"),
            "is_certain": bool(ended) or self._life.is_certain,
            "started": self.started_at,
            "ended": ended.get("time"),
            "status": ended.get("status"),
            "save_seconds": {"median": _median(seconds), "longest": seconds[-1]}
            if seconds
            else None,
            "disk": disk,
            "mirrors": [mirror.as_data() for mirror in self.history.mirrors.values()],
        } | ({"events": self.history.entries} if with_events else {})

    def rows(self) -> Iterator[tuple[str, str]]:
        history, start = self.history, self._start
        if words := start.get("command"):
            yield "command", " ".join(map(phrasing.quoted, words))
        if "folder" in start:
            yield "folder", start["folder"]
        host = f" on {start['host']}" if liveness.is_elsewhere(start) else ""
        yield "started", f"{self._ago(self.started_at)}{host}"
        yield "checkpoint", self._checkpoint_text()
        if bad := history.last_non_finite():
            yield "warning", f"NaN or infinite values in {self.shown(bad['path'])}"
        good_at = (self._checkpoint or {}).get("time") or 0
        for kind in ("failed", "will-fail", "not-learning"):
            if (entry := history.last.get(kind)) and entry["time"] > good_at:
                yield "warning", event_text.describe(entry, self.shown)
        if seconds := self._seconds:
            usual, longest = map(event_text.seconds, (_median(seconds), seconds[-1]))
            many = f"{'the last ' * history.is_partial}{len(seconds):,} took {usual} each"
            yield "saves", f"{many}, at most {longest}" if seconds[1:] else f"1 took {usual}"
        rehearsed = history.last.get("rehearsed")
        if self._disk is not None and not self._pause:
            yield "disk", event_text.outlook(*self._disk, self._now if self.is_live else None)
        if rehearsed and (self._disk is None or not rehearsed.get("fits", True)):
            yield "forecast", event_text.describe(rehearsed)
        if restart := history.last.get("restarted"):
            yield "restarted", f"{self._ago(restart['time'])}: {event_text.describe(restart)}"
        for mirror in history.mirrors.values():
            yield "mirror", event_text.lag(mirror, self._now if self.is_live else None, self.shown)
            if restored := [self.shown(entry.get("path", "")) for entry in mirror.restored]:
                nbytes = sum(entry.get("nbytes", 0) for entry in mirror.restored)
                yield "restored", f"{phrasing.listing(restored)} ({phrasing.size(nbytes)})"
            for kind, entry in mirror.troubles.items():
                if kind != "not-mirrored" or self._ended is None:  # else the ending says it
                    yield "warning", f"{self._ago(entry['time'])}: {event_text.describe(entry)}"
        yield from self._state_rows()

    def _state_rows(self) -> Iterator[tuple[str, str]]:
        seen = self._ago(self.journal.touched_at)
        if self._ended is not None:
            yield "ended", f"{self._ago(self._ended['time'])}, {event_text.ending(self.history)}"
        elif not self._life.is_certain and self._start and "host" not in self._start:
            yield "unsure", f"it does not run here, and its journal names no host. Last seen {seen}"
        elif not self._life.is_certain:
            why = "its launcher cannot be seen from here"
            yield "unsure", f"{why}, so it is judged by its journal, last touched {seen}"
        elif not self.is_live:
            why = "it was killed outright, or the machine went down"
            yield "ended", f"with nothing on record: {why}. Last seen {seen}"
        if self._pause:
            yield "waiting", event_text.describe(self._pause, self.shown).removeprefix("paused: ")

    def shown(self, path: str) -> str:
        folder = self._start.get("folder")
        return (
            path[len(folder) + 1 :]
            if folder and is_within(path, folder) and path != folder
            else path
        )

    def _look_at(self, good: Entry | None) -> dict[str, Any] | None:
        if good is None:
            return None
        path, is_own = os.path.join(self._start.get("folder", ""), good["path"]), "nbytes" in good
        found = {
            "path": path,
            "time": good["time"],
            "nbytes": good.get("nbytes"),
            "step": good.get("step"),
            "is_resumed": good["kind"] == "resumed",
            "on_disk": "gone",
        }
        try:
            written_at = os.stat(path).st_mtime
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return found
        except OSError:
            return found | {"on_disk": "unknown"}
        if written_at > good["time"] + _OVERWRITTEN_AFTER_SECONDS and not os.path.isdir(path):
            return found | {"on_disk": "overwritten"}
        if not is_own:
            from suresave.storage import folders  # slow to import

            with suppress(OSError):
                files = folders.files_in(path) or [path]
                found |= {"time": written_at, "nbytes": sum(map(os.path.getsize, files))}
        return found | {"on_disk": "there"}

    def _checkpoint_text(self) -> str:
        if (found := self._checkpoint) is None:
            if self.history.checkpoints():
                return "no good one is left"
            return "none yet" if self.is_live else "none on record"
        remark = {
            "there": "",
            "gone": "; not seen from here"
            if liveness.is_elsewhere(self._start)
            else "; it is GONE",
            "overwritten": "; overwritten since",
            "unknown": "; its disk cannot be read",
        }[found["on_disk"]]
        size = "" if found["nbytes"] is None else f"{phrasing.size(found['nbytes'])}, "
        origin = ", which it resumed from" if found["is_resumed"] else ""
        return f"{self.shown(found['path'])} ({size}{self._ago(found['time'])}){origin}{remark}"

    def _ago(self, when: float) -> str:
        return f"{phrasing.duration(self._now - when)} ago" if self._now - when >= 1 else "just now"


def _show_events(report: _Report) -> None:
    history, day = report.history, ""
    for entry in history.entries:
        is_end = entry is history.last.get("ended")
        text = event_text.ending(history) if is_end else event_text.describe(entry, report.shown)
        if text:
            moment = time.localtime(entry["time"])
            if day != (day := time.strftime("%Y-%m-%d", moment)):
                say(day)
            _say_row(time.strftime("  %H:%M:%S", moment).ljust(_TIME_CHARS), text)
        if history.is_partial and entry["kind"] == "started":
            say(" " * _TIME_CHARS + "(a journal keeps only the newest events of a long run)")


def _say_row(label: str, text: str) -> None:
    """A path is never broken, and a pipe gets whole lines, for grep."""
    lines, width = [phrasing.printable(text)], shutil.get_terminal_size().columns - len(label)
    if sys.stdout.isatty() and len(lines[0]) > width > 0:
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    for at, line in enumerate(lines):
        say((" " * len(label) if at else label) + line)


def _median(ordered: list[float]) -> float:
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
