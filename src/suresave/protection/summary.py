"""A run's last words: what was protected, and what was not."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from suresave import events, phrasing
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.formats.names import read_name
from suresave.protection.keep.housekeeping import Housekeeper
from suresave.protection.run_log import Entry, RunLog
from suresave.storage import failed_saves, folder_transaction, folders

IN_MEMORY = "it went to a BytesIO, whose way to the disk suresave cannot see"

_ATTEMPTS = frozenset({"saved", "failed", "paused", "unprotected", "buffered", "staging"})
_ATTEMPTS |= {"from-zero", "stopped"}
_OUT_OF_REACH = "in a Python that ignores PYTHONPATH, which `suresave enable --python PATH` reaches"
_NOTHING_SAVED = (
    "The run may have ended before its first save, or saved in a way that suresave does not know, "
    f"or {_OUT_OF_REACH}."
)
_NO_TORCH = f"No Python was seen to import torch. The trainer may run {_OUT_OF_REACH}."


def summarize(log: RunLog, idle_globs: list[str]) -> str:
    by_flaw: dict[str, list[list[Entry]]] = defaultdict(list)
    for files in _checkpoints(log.of_kind("saved")):
        # The trainer's Python may have the first release, which gives no reason.
        flaws = (each.get("flaw", "it was not atomic") for each in files if not each["atomic"])
        by_flaw[next(flaws, "")].append(files)
    parts = [_counted(by_flaw.pop("", []), "protected")]
    if unflushed := log.tallied():
        parts.append(f"{phrasing.count(unflushed, 'small file')} in a burst not flushed one by one")
    if failed := log.of_kind("failed"):
        causes = ", ".join(dict.fromkeys(event["cause"] for event in failed))
        parts.append(f"{len(failed)} failed ({causes})")
    if deleted := log.of_kind("deleted"):
        without_links = {str(event.get("orders") or event): event for event in deleted}
        steps = _checkpoints(list(without_links.values()))
        freed = phrasing.size(sum(event["nbytes"] for event in deleted))
        parts.append(f"--keep deleted {phrasing.count(len(steps), 'checkpoint')} ({freed})")
    if restarts := log.of_kind("restarted"):
        parts.append(phrasing.count(len(restarts), "restart"))
    lines = ["; ".join(parts) + "."]
    lines += [f"{_counted(saves, 'not protected')}: {flaw}." for flaw, saves in by_flaw.items()]
    lines += _passed_through(log)
    basic = log.basic_pythons()
    lines += [f"{python} had basic protection only, for torch.save to a path." for python in basic]
    lines += [f"Nothing was protected in {python}." for python in log.unprotected_pythons()]
    idle = "deleted nothing" if basic else "matched no file that this run saved"
    lines += [f"--keep {glob} {idle}." for glob in idle_globs]
    if _has_nothing_to_show(log):
        lines.append(_NOTHING_SAVED if log.saw_torch() or "torch" in sys.modules else _NO_TORCH)
    return "\n".join(lines)


def _passed_through(log: RunLog) -> Iterator[str]:
    sizes: dict[str, list[int | None]] = defaultdict(list)
    for event in log.of_kind("unprotected"):
        sizes[event["reason"]].append(event.get("nbytes"))  # which earlier releases do not give
    for nbytes in _unwritten_sizes(log).elements():
        sizes[IN_MEMORY].append(nbytes)
    for reason, each in sizes.items():
        total = "" if None in each else f" ({phrasing.size(sum(filter(None, each)))})"
        saves = phrasing.count(len(each), "large save")
        yield f"{saves} passed through as before{total}: {reason}."


def _has_nothing_to_show(log: RunLog) -> bool:
    has_tried = any(event["kind"] in _ATTEMPTS for event in log.entries())
    return not (has_tried or log.tallied() or log.unprotected_pythons())


def unwritten_buffers(log: RunLog) -> int:
    """How many large archives were built in memory and did not come back through write_bytes."""
    return _unwritten_sizes(log).total()


def _unwritten_sizes(log: RunLog) -> Counter[int]:
    built = Counter(event["nbytes"] for event in log.of_kind("buffered"))
    return built - Counter(event["nbytes"] for event in log.of_kind("saved"))


def _checkpoints(events: list[Entry]) -> list[list[Entry]]:
    """The files of one step are one checkpoint, as `G_200.pth` and `D_200.pth` are."""
    found: list[list[Entry]] = []
    latest: dict[str, tuple[object, set[str], list[Entry]]] = {}  # in each folder
    for event in events:
        folder, last = os.path.split(event.get("path", ""))
        name = read_name(last)
        step, families, files = latest.get(folder, (None, set(), []))
        has_step = name.step or read_name(os.path.basename(folder)).labelled
        if not has_step or step != name.step or name.family in families:
            _, families, files = latest[folder] = name.step, set(), []
            found.append(files)
        families.add(name.family)
        files.append(event)
    return found


def _counted(saves: list[list[Entry]], words: str) -> str:
    nbytes = sum(event["nbytes"] for files in saves for event in files)
    size = f" ({phrasing.size(nbytes)})" if nbytes >= CHECKPOINT_FROM_BYTES else ""
    return f"{len(saves)} save{'' if len(saves) == 1 else 's'} {words}{size}"


def unprotected_warning(nbytes: int, reason: str) -> str:
    return f"A save of {phrasing.size(nbytes)} passed through unprotected: {reason}."


def closing_words(log: RunLog, housekeeper: Housekeeper) -> str:
    """Ends the run's housekeeping, and says how it all went."""
    lines = list(_unfinished_folders(log))
    if unwritten_buffers(log) and events.is_first(f"unprotected {IN_MEMORY}"):
        nbytes = log.of_kind("buffered")[-1]["nbytes"]
        lines.append(unprotected_warning(nbytes, IN_MEMORY))
    try:
        idle_globs = housekeeper.finish()
    except OSError as error:
        idle_globs = []
        lines.append(f"--keep could not finish: {error}.")
    return "\n".join([*lines, summarize(log, idle_globs)])


def _unfinished_folders(log: RunLog) -> Iterator[str]:
    """Those that some rank was still writing into when the run ended."""
    for event in {event["path"]: event for event in log.of_kind("staging")}.values():
        with suppress(OSError):  # the trainer may have died while it moved the files in
            folder_transaction.finish_commits(os.path.dirname(event["path"]))
        if not folders.tree_bytes(event["path"]):
            continue
        if not event["has_failed"]:
            yield f"A save did not finish. What it had written is in {event['path']}."
        elif kept := failed_saves.keep(event["path"], event["relative"], was_killed=False):
            yield failed_saves.describe(kept)
