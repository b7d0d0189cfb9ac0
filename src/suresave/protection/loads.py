"""A trainer's `torch.load`: its checksums are checked, and damage is named.

`torch.load` itself is not wrapped, so its arguments, defaults, warnings and errors are torch's own.
The hooks are on the two context managers with which it opens the file and the archive in it. They
are set at the end of `import torch`, so what needs all of torch is imported on use.
"""

import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, ModuleType
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from suresave import events, phrasing, signals
from suresave.errors import (
    SUMMARIES,
    BadFileError,
    Cause,
    CheckpointError,
    TruncatedFileError,
    also,
)
from suresave.protection import fresh_start, hooking, pending
from suresave.protection.hooking import Call, Seam
from suresave.protection.protected_run import Run
from suresave.storage import targets

if TYPE_CHECKING:
    from suresave.tensors.checked_reader import CheckedReader

# More loads than this in a minute, from one place in the program, are a data set being read.
_BURST_LOADS = 100
_BURST_SECONDS = 60
_PLACE_FRAMES = 4  # so that a helper which loads both samples and checkpoints counts as two places
_MOST_PLACES = 1000
_ALWAYS_FROM_BYTES = 64 << 20  # even in a burst: these may be a checkpoint's shards
_MOST_WARNINGS = 100
_DCP = "torch.distributed.checkpoint"
_NOTHING_TO_SALVAGE = "`suresave salvage` finds nothing in it to recover."
_LOADED_ANYWAY = "The run goes on with values that may be wrong. With --strict it would stop here."

_warning_count = 0
_recent: dict[int, tuple[int, float]] = {}  # by place: loads, and the first's time


class _Source(NamedTuple):
    """What a load reads, as messages call it."""

    shown: str
    path: str | None = None  # what to give `verify` or `salvage`
    item: str = ""  # the tensor, where the archive is one of a sharded folder


def patch(torch: ModuleType, run: Run) -> None:
    fresh_start.begin(run)
    serialization = vars(torch.serialization)
    open_file, open_archive = map(serialization.get, ("_open_file_like", "_open_zipfile_reader"))
    if not (callable(open_file) and isinstance(open_archive, type)):
        events.warning(
            "unknown-version",
            f"torch {torch.__version__} loads in an unknown way, so loads are not checked.",
            once="unchecked loads",
        )
        return

    def open_file_like(f: Any, mode: str) -> Any:
        opener = open_file(f, mode)
        # A buffer has no name to tell. It is also how each pickled tensor comes back.
        return opener if type(f) is io.BytesIO or mode != "rb" else _OpenedFile(run, opener, f)

    class OpenedArchive(open_archive):  # type: ignore[misc,valid-type]
        _check: _Check | None = None

        def __new__(cls, file: Any) -> Any:
            frame = sys._getframe(1)
            is_due = (run.settings.strict or _is_due(file, frame)) and _is_trainers_load(frame)
            if not is_due and cls is OpenedArchive:
                return open_archive(file)
            self = super().__new__(cls)
            self._check = _Check(run, file) if is_due else None
            return self

        def __enter__(self) -> Any:
            reader = super().__enter__()
            return self._check.begin(reader) if self._check else reader

        def __exit__(self, *error: Any) -> Any:
            if self._check:
                self._check.end(error[1])
            return super().__exit__(*error)

    serialization.update(_open_file_like=open_file_like, _open_zipfile_reader=OpenedArchive)


def note_opening(path: Any, caller: FrameType | None) -> None:
    """The program has opened a file to read bytes, as pickle, numpy and zipfile do."""
    while (package := _module_of(caller).partition(".")[0]) in sys.stdlib_module_names:
        if caller is None or package == "shutil":  # a copy is no load
            return
        caller = caller.f_back
    is_ours = package == "suresave" or pending.is_own_call()
    if not is_ours and _module_of(caller) != "torch.serialization":  # which tells how it went
        note_read(path, caller)


def note_read(path: Any, caller: FrameType | None, *, has_failed: bool | None = None) -> None:
    """For `fresh_start`, which has no use for the samples of a data set."""
    if (watch := fresh_start.watch) is not None and targets.is_path(path) and not _is_in_worker():
        path = os.fsdecode(path)
        if not _is_in_burst(caller) or fresh_start.is_surely_named(path):
            watch.note_read(path, has_failed=has_failed)


def watch_load(module: ModuleType, run: Run) -> list[tuple[Seam, Callable[[Run, Call], Any]]]:
    """For a module whose `load` reads its file unseen."""
    is_watched = run.settings.goes_on and hasattr(module, "load")
    return [(hooking.find(module, "load", "f"), _load)] if is_watched else []


def _load(run: Run, call: Call) -> Any:
    f = call["f"]
    path = f if targets.is_path(f) else getattr(f, "name", None)
    caller = sys._getframe(2)
    try:
        result = call.proceed()
    except Exception:
        note_read(path, caller, has_failed=True)
        raise
    note_read(path, caller, has_failed=False)
    return result


def _is_in_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _is_trainers_load(frame: FrameType) -> bool:
    """Others open files with the same two, and `suresave.load` does its own checks."""
    is_load = frame.f_code.co_name == "load" and _module_of(frame) == "torch.serialization"
    return is_load and not hooking.is_ours(frame.f_back)


def _module_of(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _is_due(file: Any, load: FrameType) -> bool:
    """False for a sample of a data set, which a check would slow."""
    if _is_in_worker():
        return False  # each epoch has new workers, which would start to count anew
    if not _is_in_burst(load.f_back):
        return True
    if (plain := _plain(file)) is None:
        return _module_of(load.f_back).startswith(_DCP)  # a checkpoint has thousands of items
    return os.fstat(plain.fileno()).st_size >= _ALWAYS_FROM_BYTES


def _is_in_burst(frame: FrameType | None) -> bool:
    place = 0
    for _ in range(_PLACE_FRAMES):
        if frame is not None:
            place, frame = hash((place, id(frame.f_code), frame.f_lasti)), frame.f_back
    now = time.monotonic()
    count, began = _recent.get(place, (0, now))
    if now - began > _BURST_SECONDS:  # a burst goes on for as long as it keeps its pace
        is_kept_up = count > 2 * _BURST_LOADS and now - began < 2 * _BURST_SECONDS
        count, began = _BURST_LOADS if is_kept_up else 0, now
    if not count and len(_recent) >= _MOST_PLACES:
        _recent.clear()
    _recent[place] = count + 1, began
    return count >= _BURST_LOADS


def _plain(file: Any) -> IO[bytes] | None:
    """The open file, if reading `file` is reading its bytes. A gzip file has a descriptor too."""
    if type(file).__module__ == "fsspec.implementations.local":  # as Lightning passes it
        file = getattr(file, "f", None)
    is_buffered = type(file) in (io.BufferedReader, io.BufferedRandom)
    return file if type(file.raw if is_buffered else file) is io.FileIO else None


def _whole_of(file: Any) -> Any:
    """The shard's file, if this is DCP's view of one item in it."""
    return getattr(file, "base_stream", None) if type(file).__module__.startswith(_DCP) else None


class _OpenedFile:
    """Finds out why a load failed: some trainers swallow that, and start from the first epoch."""

    __slots__ = ("_file", "_is_at_start", "_opener", "_run")

    def __init__(self, run: Run, opener: Any, f: Any) -> None:
        self._run = run
        self._opener = opener
        plain = None if type(f) is str else _plain(f)
        self._is_at_start = plain is None or not plain.tell()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opener, name)

    def __enter__(self) -> Any:
        self._file = self._opener.__enter__()
        return self._file

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        try:
            if fresh_start.watch is not None and _is_trainers_load(load := sys._getframe(1)):
                path = getattr(_plain(_whole_of(self._file) or self._file), "name", None)
                note_read(path, load, has_failed=error is not None)
            is_whole_file = error is not None and self._is_at_start and _plain(self._file)
            if (
                is_whole_file
                and isinstance(error, Exception)
                and _is_trainers_load(sys._getframe(1))
            ):
                _explain_failure(self._run, self._file, error)
        finally:
            result = self._opener.__exit__(kind, error, traceback)
        return result


@signals.transparent
def _explain_failure(run: Run, file: IO[bytes], error: Exception) -> None:
    # Many expect a refusal by weights_only, which is not worth reading the whole file for.
    if getattr(error, "_is_reported", False) or "Unsupported global" in str(error):
        return
    if (path := (source := _source_of(file)).path) is None:
        return
    from suresave.repair.verification import verify_file

    try:
        verdict = verify_file(path)
    except Exception:  # torch's error is the one to show
        return
    if not verdict.cause or (verdict.status != "damaged" and verdict.cause != "not-a-checkpoint"):
        return
    problems = phrasing.printable(" ".join(verdict.problems[:2]))
    advice = _salvage_advice(path) if verdict.can_salvage else _NOTHING_TO_SALVAGE
    if run.settings.strict and verdict.status == "damaged":
        raise _refusal(source, verdict.cause, f"{problems}\n{advice}", type(error)) from error
    _warn(source, f"torch.load failed on {source.shown}. {problems}\n{advice}", verdict.cause)


class _Check:
    """The check of one archive."""

    def __init__(self, run: Run, file: Any) -> None:
        self._is_strict = run.settings.strict
        self._file = file
        self._start: int = file.tell()
        self._reader: CheckedReader | None = None

    def begin(self, stock_reader: Any) -> Any:
        from suresave.tensors import checked_reader

        file = _plain(self._file) or self._file
        is_plain = _plain(file) is not None
        # Not a stream that is compressed or remote, nor a buffer, for which threads do nothing.
        seeks = is_plain or _plain(_whole_of(file)) is not None
        try:
            self._reader = checked_reader.CheckedReader(
                stock_reader,
                file,
                self._start,
                is_plain=is_plain,
                seeks=seeks,
                stops=self._is_strict,
            )
        except BadFileError as error:  # though torch has taken it
            source = _source_of(self._file)
            if self._is_strict:
                raise _refusal(source, error.cause, str(error)) from None
            words = f"Cannot check {source.shown}, which may be damaged. {error}"
            _warn(source, words, error.cause)
        except Exception as error:
            if self._is_strict or not checked_reader.is_fault_of_reading(error):
                raise
        return self._reader or stock_reader

    def end(self, error: BaseException | None) -> None:
        if (reader := self._reader) is None:
            return
        reader.close()
        if self._is_strict and error is None:
            reader.check_the_rest()
        if reader.damage and (error is None or isinstance(error, Exception)):
            self._report(reader, has_failed=error is not None)

    def _report(self, reader: "CheckedReader", *, has_failed: bool) -> None:
        from suresave import loading

        source, position = _source_of(self._file), self._file.tell()
        what = loading.describe_damage(reader.archive, list(reader.damage.values()), source.item)
        self._file.seek(position)
        advice = "Use an earlier checkpoint."
        if source.path is not None and not source.item and "data.pkl" not in reader.damage:
            advice = f"{advice} {_salvage_advice(source.path)}"
        if self._is_strict:
            raise _refusal(source, "corrupt-file", f"{what}\n{advice}") from None
        outcome = "torch.load failed on it." if has_failed else _LOADED_ANYWAY
        _warn(source, f"DAMAGED: {source.shown}. {what}\n{outcome}\n{advice}", "corrupt-file")


def _source_of(file: Any) -> _Source:
    item = ""
    if (shard := _whole_of(file)) is not None:
        file, item = shard, _item_being_read()
    name = getattr(_plain(file), "name", None)
    if not isinstance(name, (str, bytes, os.PathLike)):
        return _Source("an archive that torch.load was handed", item=item)
    path = os.fsdecode(name)
    with suppress(OSError, ValueError):  # it may have been replaced, or the program has moved
        if os.path.samestat(os.stat(path), os.fstat(file.fileno())):
            return _Source(phrasing.printable(path), path, item)
    return _Source(phrasing.printable(path), item=item)


def _item_being_read() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _module_of(frame).startswith(_DCP):
        frame = frame.f_back
    index = getattr(frame and frame.f_locals.get("req"), "storage_index", None)
    return phrasing.printable(str(getattr(index, "fqn", "a tensor")))


def _salvage_advice(path: str) -> str:
    path = os.path.join(os.curdir, path) if path.startswith("-") else path  # not an option
    argument = phrasing.quoted(path) if path.isprintable() else "FILE"
    return f"`suresave salvage {argument} -o OUT` recovers what is left of it."


def _warn(source: _Source, message: str, cause: Cause) -> None:
    """Once for each state of a file, however many ranks load it."""
    global _warning_count
    topic = message
    if source.path is not None:
        with suppress(OSError):
            modified = os.stat(source.path).st_mtime_ns
            topic = f"{os.path.realpath(source.path)} {modified} {source.item}"
    if _warning_count >= _MOST_WARNINGS:
        message = "More that torch.load reads is damaged. `suresave verify FOLDER` lists all of it."
        topic = "and more"
    if events.is_first(f"damaged {topic}"):
        _warning_count += 1
        events.warning("damaged", message, cause=cause, path=source.path or "")


def _refusal(
    source: _Source, cause: Cause, detail: str, stock_kind: type[Exception] = Exception
) -> CheckpointError:
    """It is also printed, as the trainer may swallow it."""
    kind = TruncatedFileError if cause == "truncated-file" else BadFileError
    message = f"Cannot load {source.shown}: {SUMMARIES[cause]}.\n{detail}"
    events.error("damaged", message, once=message, cause=cause, path=source.path or "")
    error = also(kind(cause, message), stock_kind)
    error._is_reported = True
    return error
