"""This process's part in a protected run: its settings, and what it reports of each save."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from suresave import events, phrasing
from suresave.errors import CheckpointError, strict_refusal
from suresave.events import CHECKPOINT_FROM_BYTES, Event
from suresave.formats.names import read_name, series_key
from suresave.protection import journal, save_holds, summary
from suresave.protection.keep import tracking
from suresave.protection.keep.housekeeping import Housekeeper
from suresave.protection.keep.traits import Traits
from suresave.protection.run_log import Entry, RunLog
from suresave.protection.settings import Settings
from suresave.protection.trainer_logs import Announcer
from suresave.storage import folders, rescue, room, targets, temporary_files, volumes
from suresave.storage.after_commit import AfterCommit
from suresave.storage.folder_transaction import PointerTransaction
from suresave.storage.targets import PathTarget
from suresave.storage.writer import Policy, not_atomic

# More small files than this in a minute are a data set being written, not checkpoints.
_BURST_FILES = 100
_BURST_SECONDS = 60
_JUST_BEFORE_SECONDS = 10


@dataclass
class Staged:
    """The files of a checkpoint that is a folder, while that is not finished."""

    target: str = ""  # the checkpoint's folder, as the trainer spells it
    is_counted: bool = False  # by this rank, for all
    folder: str = ""  # the hidden one, if there is one
    home: str = ""  # the folder that it mirrors, as the trainer spells it
    flaw: str = ""
    traits: dict[str, Traits] = field(default_factory=dict)  # of this rank's files, by real path
    elsewhere_bytes: int = 0  # what ranks wrote to folders that this one does not see
    may_queue: bool = False  # its files, under `--background`, as its commit will
    began: float = field(default_factory=time.perf_counter)
    _before: dict[str, dict[str, int]] = field(default_factory=dict)

    def watch(self, target: str, *, is_counted: bool) -> None:
        """Call it before any rank writes. A save inside another's is a part of that."""
        from suresave.protection import fresh_start  # of no use to the launcher

        if not self.target:
            fresh_start.before_save(target, is_folder=True)
            self.target, self.is_counted = target, is_counted
            self._before = _listing(targets.real_path(target)) if is_counted else {}

    def holds(self, path: str | None) -> bool:
        if path is None or not self.target:
            return False
        inside = path.startswith(os.path.join(targets.real_path(self.target), ""))
        return inside or (bool(self.folder) and os.path.basename(self.folder) in path)

    def final_name(self, path: str) -> str:
        """Where something in a hidden folder will be. Any other path is returned as it is."""
        if not self.folder or os.path.basename(self.folder) not in path:
            return PointerTransaction.final_name(path)
        rest = path.partition(os.path.basename(self.folder))[2].lstrip("/" + os.sep)
        return os.path.join(self.home, rest) if rest else self.home

    def written(self) -> list[str]:
        """The checkpoint's files, also those that the trainer and the other ranks wrote."""
        found = set(self.traits)
        for path, now in (
            _listing(targets.real_path(self.target)).items() if self.is_counted else ()
        ):
            if path not in self._before and os.path.isdir(path):
                found.update(folders.files_in(path))
            elif now != self._before.get(path) and os.path.isfile(path):
                found.add(path)
        return sorted(found)


class Run:
    def __init__(self, settings: Settings) -> None:
        self.log = RunLog(settings.ledger)
        self.announcer = Announcer()
        self._small_file_times: deque[float] = deque(maxlen=_BURST_FILES)
        self._unflushed: deque[str] = deque(maxlen=_BURST_FILES)
        self.burst_count = self._buffered_count = 0
        self._rescue_copies: list[str] = []
        self.pending_flaw = ""  # of the next save, for which its predecessor has had to go
        self.deleted_last: dict[tuple[str, ...], float] = {}  # by series: when its folder went
        self.buffered_traits: dict[int, Traits] = {}  # of the latest few, by size
        self.staged: Staged | None = None
        # By framework, what it calls its best checkpoints.
        self.best_sources: dict[str, Callable[[], Iterable[object]]] = {}
        self._began = time.monotonic()
        self.configure(settings)

    def listen(self) -> None:
        """From now on, all events of this process are this run's."""
        listeners = [self.log.record, self.announcer.announce, self._note_failure]
        if self.settings.journal is not None:
            listeners.append(partial(journal.record, self.settings.journal))
        events.route(listeners, self.log.is_first)
        self.report_to_mirrors()

    def report_to_mirrors(self) -> None:
        if self.settings.mirrors:
            from suresave.mirror import reports

            def is_ruled(path: str) -> bool:
                return self.housekeeper.is_ruled(path)  # `install` may bring another

            mirrored = [reports.Reports(m[0], m[1], is_ruled) for m in self.settings.mirrors]
            events.listeners.extend(each.tell for each in mirrored)
            events.listeners.append(partial(reports.warn_if_outside, mirrored))
            save_holds.watchers.extend(each.tell_saving for each in mirrored)

    def restored(self, paths: list[str], top: str, best: list[str]) -> None:
        """The files of a checkpoint from a mirror are this run's own, for `--keep`."""
        if self.settings.keep and self.settings.goes_on:
            files = _described(dict.fromkeys(paths, Traits()), top if os.path.isdir(top) else None)
            events.record("written", files=files, best=best)

    def _note_failure(self, event: Event) -> None:
        if event.kind == "failed" and "torch" in sys.modules:
            from suresave.protection import state_rescue  # which needs all of torch

            state_rescue.arm(lambda: self.settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.housekeeper = Housekeeper(settings, self.log, self.best_sources)

    def policy(self, *, rescues: bool = True, flush: bool = True) -> Policy:
        from suresave import saving  # not before the first save: it needs all of torch
        from suresave.protection.background_saves import is_giving_up

        folder = self.settings.rescue_dir if rescues else None
        return replace(
            saving.make_policy(self.settings.wait_for_space, folder),
            may_overwrite=True,
            is_strict=self.settings.strict,
            flush=flush,
            before_overwrite=self.warn_of_overwrite,
            # A handler such as Lightning's only notes it, for the end of a step that never comes.
            ends_pause=lambda: (
                room.was_told_to_stop() or self.log.was_told_to_stop() or is_giving_up()
            ),
            is_exiting=is_giving_up,
        )

    def is_part_of_burst(self, nbytes: int, path: str | None) -> bool:
        """Whether this is one of many small, new files, which a flush each would slow manyfold."""
        if nbytes >= CHECKPOINT_FROM_BYTES or path is None or self.housekeeper.is_ruled(path):
            return False
        with suppress(OSError):
            if os.stat(path).st_size:
                return False
        return self.keeps_a_bursts_pace() and not (self.staged and self.staged.holds(path))

    def keeps_a_bursts_pace(self) -> bool:
        """Call it for each small, new file."""
        times, now = self._small_file_times, time.monotonic()
        in_burst = len(times) == _BURST_FILES and now - times[0] < _BURST_SECONDS
        times.append(now)
        return in_burst

    def warn_of_overwrite(self, shown: str, reason: str) -> None:
        self.warn_of_risk(
            reason, f"{shown} will be overwritten in place", "loses the previous file"
        )

    def warn_of_replacing(self, folder: str, reason: str) -> None:
        what = f"The files in {folder} are replaced one by one"
        self.warn_of_risk(reason, what, "leaves old and new ones mixed")

    def warn_of_risk(
        self, reason: str, what: str, loss: str, *, has_rescue_copy: bool = True
    ) -> None:
        """Before a save that cannot be atomic. Raises under `--strict`."""
        self.refuse_if_strict(f"{what}, as {reason}.")
        if self.staged is not None and self.staged.target:
            self.staged.flaw = self.staged.flaw or not_atomic(reason)
        message = f"{what}, as {reason}. A crash during such a save {loss}."
        if has_rescue_copy and self.settings.rescue_dir is not None:
            message += f" What is at risk is first copied to {self.settings.rescue_dir}."
        events.warning("at-risk", message, once=f"flaw {not_atomic(reason)}")

    def warn_that_every_is_idle(self, why: str = "no known trainer has begun its loop") -> None:
        """Once in a run, and not at all after a known trainer's loop has taken that topic."""
        if self.settings.every:
            words = f"--every cannot save by the clock, as {why}."
            events.warning("remark", words, once="every")

    def refuse_if_strict(self, risk: str) -> None:
        """`risk` is a sentence on what would happen without `--strict`."""
        if self.settings.strict:
            self.failed(error := strict_refusal(risk))
            raise error

    def before_overwrite(self, target: PathTarget, reason: str) -> str | None:
        """Before other code writes to the path itself. Returns the rescue copy, if it made one."""
        from suresave.formats import recognition  # of no use to the launcher

        if os.path.isfile(target.path) and os.path.getsize(target.path):
            self.warn_of_overwrite(target.shown, reason)
            return self.make_rescue_copy(target.path)
        if not recognition.is_temporary(target.path):
            self.refuse_if_strict(f"{target.shown} would be written in place, as {reason}.")
        return None

    def make_room(self, pending: AfterCommit, target: PathTarget, nbytes: int) -> None:
        self.delete_first_if_need_be(pending.doomed(), pending.run, target, nbytes)

    def delete_first_if_need_be(
        self, doomed: list[str], delete: Callable[[], None], target: PathTarget, nbytes: int
    ) -> None:
        """Lets the trainer delete first, as it meant to, where the new one fits no other way."""
        freed = sum(folders.tree_bytes(p) for p in doomed if _share_a_disk(p, target.folder))
        refusal = room.refusal_of(room.anywhere_in(target.folder), nbytes) if freed else None
        if refusal is not None and refusal.ends_by_freeing(freed):
            old, reason = os.path.basename(doomed[0]), "there is no room for both"
            self.warn_of_risk(
                reason, f"{old} is deleted first, before {target.shown}", "loses both"
            )
            self.pending_flaw = not_atomic(reason)
            for path in filter(os.path.exists, doomed):
                self.make_rescue_copy(path)
            delete()

    def final_name(self, path: str) -> str:
        """Where something in a hidden folder will be. Any other path is returned as it is."""
        return self.staged.final_name(path) if self.staged else path

    def make_rescue_copy(self, path: str, names: Iterable[str] | None = None) -> str | None:
        """Copy a checkpoint that is about to be at risk, until the next is on the disk."""
        if self.settings.rescue_dir is not None:
            try:
                self._rescue_copies.append(rescue.copy(path, self.settings.rescue_dir, names))
                return self._rescue_copies[-1]
            except (OSError, CheckpointError) as error:
                events.warning(
                    "not-rescued", f"The rescue copy of {path} failed: {error}.", once="rescue copy"
                )
        return None

    @contextmanager
    def removing_rescue_copies(self) -> Iterator[None]:
        """Surrounds a save. The rescue copies that are made in it stay only if it fails."""
        outer, self._rescue_copies = self._rescue_copies, []
        try:
            yield
            for path in self._rescue_copies:
                temporary_files.discard(path)
        except BaseException:
            for path in self._rescue_copies:
                events.error("rescued", f"A whole copy of the previous checkpoint is at {path}.")
            raise
        finally:
            self._rescue_copies = outer

    @contextmanager
    def keeping_track(self, shown: str) -> Iterator[None]:
        """Surrounds the bookkeeping after a save, on which that save does not depend."""
        try:
            yield
        except Exception as error:
            words = f"Could not keep track of {shown}: {error!r}."
            events.warning("internal-error", words, once="bookkeeping")

    def saved_in_burst(self, path: str) -> None:
        self.burst_count += 1
        self.log.tally()
        self._unflushed.append(path)

    def saved(
        self, shown: str, path: str | None, nbytes: int, seconds: float, flaw: str, traits: Traits
    ) -> None:
        if self.staged is not None and self.staged.holds(path):
            self.staged.traits[targets.real_path(shown)] = traits
            self.staged.flaw = self.staged.flaw or flaw
        else:
            in_a_step = read_name(os.path.basename(os.path.dirname(path or ""))).step
            is_tracked = nbytes >= CHECKPOINT_FROM_BYTES or self.settings.keep or in_a_step
            files = _described({path: traits} if path and is_tracked else {}, None)
            self._count(shown, path or shown, nbytes, seconds, flaw, files)

    @contextmanager
    def saving_a_folder(self) -> Iterator[Staged]:
        """Keeps its files out of the books until a resume would find them, as the block ends.

        Else `--keep` would take them for successors, and delete what that resume still needs.
        """
        from suresave.protection import background_saves  # of no use to the launcher

        background_saves.finish()
        if self.staged is not None:  # the trainer around this save does the same
            yield self.staged
            return
        hold, has_failed = save_holds.SaveHold(None), True
        try:
            with self._counting_a_folder() as staged:
                yield staged
            hold.path, has_failed = staged.target, False
        finally:
            hold.release(has_failed=has_failed)

    @contextmanager
    def _counting_a_folder(self) -> Iterator[Staged]:
        self.staged = staged = Staged()
        try:
            with self.removing_rescue_copies():
                yield staged
        finally:
            self.staged = None
        with suppress(OSError):
            folder = targets.real_path(staged.target)
            files = _described(
                {p: staged.traits.get(p, Traits()) for p in staged.written()}, folder
            )
            if staged.is_counted and files:
                nbytes = sum(f["size"] for f in files) + staged.elsewhere_bytes
                seconds = time.perf_counter() - staged.began
                self._count(staged.target, folder, nbytes, seconds, staged.flaw, files)
            elif self.settings.keep:
                events.record("written", **self._details_of(files))

    def renamed(self, source: str, target: str) -> None:
        """The trainer has given a file or a folder another name, which `--keep` may match."""
        if not (self.housekeeper.is_ruled(target) or os.path.isdir(target)):
            return
        for path in list(self._unflushed):
            if path == source or os.path.dirname(path) == source:  # a checkpoint after all
                self._unflushed.remove(path)
                folders.flush_file(path := target + path.removeprefix(source))
                files = _described({path: Traits()}, None)
                events.record("written", **self._details_of(files))
        self.housekeeper.after_rename()

    def failed(self, error: CheckpointError) -> None:
        """Says it once, as some trainers swallow it and go on as if they had a checkpoint."""
        if not error._is_reported:
            error._is_reported = True
            path = self.final_name(getattr(error, "filename", None) or "")
            events.error("failed", str(error), cause=error.cause, path=path)

    def passed_through(self, nbytes: int, reason: str) -> None:
        """Before a save that is left to its library. Raises under `--strict`."""
        if nbytes >= CHECKPOINT_FROM_BYTES:
            self.refuse_if_strict(summary.unprotected_warning(nbytes, reason))
            events.record("unprotected", reason=reason, nbytes=nbytes)
            self._warn_unprotected(nbytes, reason)

    def buffered(self, nbytes: int, traits: Traits) -> None:
        """An archive was built in memory. Whether that is protected shows only later."""
        self.buffered_traits = dict([*list(self.buffered_traits.items())[-3:], (nbytes, traits)])
        if nbytes < CHECKPOINT_FROM_BYTES:
            return
        events.record("buffered", nbytes=nbytes)
        self._buffered_count += 1
        # A few may be the files of one step, all still to be written.
        if self._buffered_count <= _BURST_FILES and summary.unwritten_buffers(self.log) > 2:
            self._warn_unprotected(nbytes, summary.IN_MEMORY)

    def _count(
        self, shown: str, path: str, nbytes: int, seconds: float, flaw: str, files: list[Entry]
    ) -> None:
        flaw, self.pending_flaw = flaw or self.pending_flaw, ""
        deleted = self.deleted_last.pop(series_key(path), None) if self.deleted_last else None
        if deleted is not None and time.monotonic() - seconds - deleted < _JUST_BEFORE_SECONDS:
            flaw = flaw or not_atomic("the program deleted the previous one's folder first")
        details = self._details_of(files) | _for_the_journal(files)
        if nbytes >= CHECKPOINT_FROM_BYTES and os.path.isabs(path):
            details["free_bytes"] = volumes.free_bytes(os.path.dirname(path))
        events.record_saved(path, nbytes, flaw, seconds=seconds, **details)
        if nbytes >= CHECKPOINT_FROM_BYTES:
            size = phrasing.size(nbytes)
            # A trainer that has been imported may yet begin its loop.
            if not self.best_sources or time.monotonic() - self._began > (self.settings.every or 0):
                self.warn_that_every_is_idle()
            if flaw:
                events.warning(
                    "at-risk",
                    f"The save of {shown} ({size}) is not protected: {flaw}.",
                    once=f"flaw {flaw}",
                )
            else:
                how = "flushed, and put into place in one step"
                events.info(
                    "protected",
                    f"protected {shown} ({size} in {seconds:.2f} s): {how}.",
                    once="first checkpoint",
                )
        if files:
            self.announcer.note_log_files()
            self.housekeeper.after_save([file["path"] for file in files], nbytes)

    def _details_of(self, files: list[Entry]) -> dict[str, object]:
        best = self.housekeeper.best_held(files[0]["path"]) if files else []
        attempt = f"{self.settings.ledger} {self.settings.start_id}"
        return {"files": [file | {"attempt": attempt} for file in files], "best": best}

    def _warn_unprotected(self, nbytes: int, reason: str) -> None:
        events.warning(
            "at-risk", summary.unprotected_warning(nbytes, reason), once=f"unprotected {reason}"
        )


def _described(traits: Mapping[str, Traits], folder: str | None) -> list[Entry]:
    """For the log. In a folder, the name tells apart shards whose numbers look like steps."""
    files = []
    for path, each in traits.items():
        writer = os.environ.get("RANK", "") if folder is None else os.path.basename(path)
        with suppress(OSError):
            fields = asdict(each)
            # Apart, as a launcher of an earlier release refuses traits that it does not know.
            known = {"has_diverged": fields.pop("has_diverged"), **tracking.fingerprint(path)}
            files.append({"path": path, "writer": writer, "traits": fields, **known})
    return files


def _for_the_journal(files: list[Entry]) -> dict[str, object]:
    """What tells a good checkpoint from a bad one and from a side file, as far as it is known."""
    found: dict[str, object] = {}
    if examined := [file for file in files if file["traits"]["layout"]]:
        found["non_finite"] = any(file["has_diverged"] for file in examined)
        if (has_weights := any(f["traits"]["model"] for f in examined)) or examined == files:
            found["has_weights"] = has_weights
    return found


def _listing(folder: str) -> dict[str, dict[str, int]]:
    """Not of the folders in it, which may hold a data set."""
    listing = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not (entry.name.startswith(temporary_files.PREFIX) or entry.is_symlink()):
                with suppress(OSError):
                    listing[entry.path] = tracking.fingerprint(entry.path)
    return listing


def _share_a_disk(one: str, other: str) -> bool:
    try:
        return os.lstat(one).st_dev == os.stat(other).st_dev
    except OSError:
        return False
