"""This process's part in a protected run: its settings, and what it reports of each save."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from suresave import notices, phrasing, signals
from suresave.errors import CheckpointError
from suresave.integrations.announcing import Announcer
from suresave.integrations.runs import summary, tracking
from suresave.integrations.runs.deleting import CHECKPOINT_FROM_BYTES
from suresave.integrations.runs.housekeeping import Housekeeper
from suresave.integrations.runs.ledger import Event, Ledger
from suresave.integrations.runs.names import read_name
from suresave.integrations.runs.staged import Staged
from suresave.integrations.runs.traits import Traits
from suresave.integrations.settings import Settings
from suresave.storage import failed_saves, folders, rescue, targets
from suresave.storage.delivery import Policy, not_atomic

# More small files than this in a minute are a data set being written, not checkpoints.
_BURST_FILES = 100
_BURST_SECONDS = 60


class Run:
    def __init__(self, settings: Settings) -> None:
        self.ledger = Ledger(settings.ledger)
        self.announcer = Announcer(self.ledger)
        self._small_file_times: deque[float] = deque(maxlen=_BURST_FILES)
        self._unflushed: deque[str] = deque(maxlen=_BURST_FILES)
        self._buffered_count = 0
        self._bridges: list[str] = []
        self.pending_flaw = ""  # of the next save, for which its predecessor has had to go
        self.buffered_traits: dict[int, Traits] = {}  # of the latest few, by size
        self.staged: Staged | None = None
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.housekeeper = Housekeeper(settings, self.ledger)

    def policy(self, *, rescues: bool = True, flush: bool = True) -> Policy:
        from suresave import saving  # not before the first save: it needs all of torch

        folder = self.settings.rescue_dir if rescues else None
        return replace(
            saving.make_policy(self.settings.wait_for_space, folder),
            may_overwrite=True,
            flush=flush,
            before_overwrite=self.warn_of_overwrite,
            # A handler such as Lightning's only notes it, for the end of a step that never comes.
            ends_pause=lambda: signals.got_sigterm() or self.ledger.was_told_to_stop(),
        )

    def is_part_of_burst(self, nbytes: int, path: str | None) -> bool:
        """Whether this is one of many small, new files, which a flush each would slow manyfold."""
        if nbytes >= CHECKPOINT_FROM_BYTES or path is None or self.housekeeper.is_ruled(path):
            return False
        with suppress(OSError):
            if os.stat(path).st_size:
                return False
        times, now = self._small_file_times, time.monotonic()
        in_burst = len(times) == _BURST_FILES and now - times[0] < _BURST_SECONDS
        times.append(now)
        return in_burst and not (self.staged and self.staged.holds(path))

    def tell_once(self, topic: str, message: str) -> None:
        if self.ledger.is_first(topic):
            notices.info(message)

    def warn_once(self, topic: str, message: str) -> None:
        if self.ledger.is_first(topic):
            notices.warning(message)

    def warn_of_overwrite(self, shown: str, reason: str) -> None:
        self.warn_of_risk(
            reason, f"{shown} will be overwritten in place", "loses the previous file"
        )

    def warn_of_replacing(self, folder: str, reason: str) -> None:
        what = f"The files in {folder} are replaced one by one"
        self.warn_of_risk(reason, what, "leaves old and new ones mixed")

    def warn_of_risk(self, reason: str, what: str, loss: str, *, is_bridged: bool = True) -> None:
        """Before a save that cannot be atomic."""
        if self.staged is not None and self.staged.target:
            self.staged.flaw = self.staged.flaw or not_atomic(reason)
        message = f"{what}, as {reason}. A crash during such a save {loss}."
        if is_bridged and self.settings.rescue_dir is not None:
            message += f" What is at risk is first copied to {self.settings.rescue_dir}."
        self.warn_once(f"flaw {not_atomic(reason)}", message)

    def bridge(self, path: str, names: Iterable[str] | None = None) -> None:
        """Copy a checkpoint that is about to be at risk, until the next is on the disk."""
        if self.settings.rescue_dir is not None:
            try:
                self._bridges.append(rescue.copy(path, self.settings.rescue_dir, names))
            except OSError as error:
                self.warn_once("bridge", f"The rescue copy of {path} failed: {error}.")

    @contextmanager
    def bridging(self) -> Iterator[None]:
        """Surrounds a save. The copies that `bridge` makes in it stay only if it fails."""
        outer, self._bridges = self._bridges, []
        try:
            yield
            for path in self._bridges:
                rescue.remove(path)
        except BaseException:
            for path in self._bridges:
                notices.error(f"A whole copy of the previous checkpoint is at {path}.")
            raise
        finally:
            self._bridges = outer

    def saved_in_burst(self, path: str) -> None:
        self.ledger.tally()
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
        if self.staged is not None:  # the trainer around this save does the same
            yield self.staged
            return
        self.staged = staged = Staged()
        try:
            with self.bridging():
                yield staged
        finally:
            self.staged = None
        with suppress(OSError):
            folder = targets.real_path(staged.target)
            files = _described(
                {p: staged.traits.get(p, Traits()) for p in staged.written()}, folder
            )
            if staged.is_counted and files:
                nbytes, seconds = sum(f["size"] for f in files), time.perf_counter() - staged.began
                self._count(staged.target, folder, nbytes, seconds, staged.flaw, files)
            elif self.settings.keep:
                self._record_files("written", files)

    def renamed(self, source: str, target: str) -> None:
        """The trainer has given a file or a folder another name, which `--keep` may match."""
        if not (self.housekeeper.is_ruled(target) or os.path.isdir(target)):
            return
        for path in list(self._unflushed):
            if path == source or os.path.dirname(path) == source:  # a checkpoint after all
                self._unflushed.remove(path)
                folders.flush_file(path := target + path.removeprefix(source))
                files = _described({path: Traits()}, None)
                self._record_files("written", files)
        self.housekeeper.after_rename()

    def library_saved(self, shown: str, nbytes: int, flaw: str) -> None:
        self._record(os.path.abspath(shown), nbytes, flaw, [])

    def library_failed(self, error: CheckpointError, shown: str, state: object) -> None:
        self.ledger.record("failed", cause=error.cause)
        if state is not None:
            from suresave.integrations import rescuing  # which needs all of torch

            rescuing.offer(error, self.settings, shown, state)

    def failed(self, error: CheckpointError) -> None:
        self.ledger.record("failed", cause=error.cause)
        # Some trainers swallow the error, and go on as if they had a checkpoint.
        notices.error(str(error))

    def passed_through(self, nbytes: int, reason: str) -> None:
        if nbytes >= CHECKPOINT_FROM_BYTES:
            self.ledger.record("unprotected", reason=reason)
            self._warn_unprotected(nbytes, reason)

    def buffered(self, nbytes: int, traits: Traits) -> None:
        """An archive was built in memory. Whether that is protected shows only later."""
        self.buffered_traits = dict([*list(self.buffered_traits.items())[-3:], (nbytes, traits)])
        if nbytes < CHECKPOINT_FROM_BYTES:
            return
        self.ledger.record("buffered", nbytes=nbytes)
        self._buffered_count += 1
        # A few may be the files of one step, all still to be written.
        if self._buffered_count <= _BURST_FILES and summary.unwritten_buffers(self.ledger) > 2:
            self._warn_unprotected(nbytes, summary.IN_MEMORY)

    def _count(
        self, shown: str, path: str, nbytes: int, seconds: float, flaw: str, files: list[Event]
    ) -> None:
        flaw, self.pending_flaw = flaw or self.pending_flaw, ""
        self._record(path, nbytes, flaw, files)
        if nbytes >= CHECKPOINT_FROM_BYTES:
            size = phrasing.size(nbytes)
            if flaw:
                self.warn_once(
                    f"flaw {flaw}", f"The save of {shown} ({size}) is not protected: {flaw}."
                )
            else:
                how = "flushed, and put into place in one step"
                self.tell_once(
                    "first checkpoint", f"protected {shown} ({size} in {seconds:.2f} s): {how}."
                )
        if files:
            self.announcer.note_log_files()
            self.housekeeper.after_save([file["path"] for file in files], nbytes)

    def _record(self, path: str, nbytes: int, flaw: str, files: list[Event]) -> None:
        # The launcher may be of the first release, which reads `atomic`.
        self._record_files("saved", files, path=path, nbytes=nbytes, flaw=flaw, atomic=not flaw)

    def _record_files(self, kind: str, files: list[Event], **details: object) -> None:
        best = self.housekeeper.best_held(files[0]["path"]) if files else []
        self.ledger.record(kind, time=time.time(), files=files, best=best, **details)

    def _warn_unprotected(self, nbytes: int, reason: str) -> None:
        self.warn_once("unprotected", unprotected_warning(nbytes, reason))


def _described(traits: Mapping[str, Traits], folder: str | None) -> list[Event]:
    """For the ledger. In a folder, the name tells apart shards whose numbers look like steps."""
    files = []
    for path, each in traits.items():
        writer = os.environ.get("RANK", "") if folder is None else os.path.basename(path)
        with suppress(OSError):
            known = tracking.fingerprint(path)
            files.append({"path": path, "writer": writer, "traits": asdict(each), **known})
    return files


def unprotected_warning(nbytes: int, reason: str) -> str:
    return f"A save of {phrasing.size(nbytes)} passed through unprotected: {reason}."


def closing_words(ledger: Ledger, housekeeper: Housekeeper) -> str:
    """Ends the run's housekeeping, and says how it all went."""
    lines = list(_unfinished_folders(ledger))
    if summary.unwritten_buffers(ledger) and ledger.is_first("unprotected"):
        nbytes = ledger.of_kind("buffered")[-1]["nbytes"]
        lines.append(unprotected_warning(nbytes, summary.IN_MEMORY))
    try:
        idle_globs = housekeeper.finish()
    except OSError as error:
        idle_globs = []
        lines.append(f"--keep could not finish: {error}.")
    return "\n".join([*lines, summary.summarize(ledger, idle_globs)])


def _unfinished_folders(ledger: Ledger) -> Iterator[str]:
    """Those that some rank was still writing into when the run ended."""
    for event in {event["path"]: event for event in ledger.of_kind("staging")}.values():
        if not folders.tree_bytes(event["path"]):
            continue
        if not event["has_failed"]:
            yield f"A save did not finish. What it had written is in {event['path']}."
        elif kept := failed_saves.keep_staged(event["path"], event["relative"]):
            yield failed_saves.describe(kept)
