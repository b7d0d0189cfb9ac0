"""Basic protection, for a Python that cannot have all of suresave: `torch.save` to a path is
atomic and flushed, pauses on a full disk, and fails with the real cause.

It runs where nothing else of suresave does. So it is one file, in the syntax of Python 3.8, that
uses only the standard library. Its names and records are those of `storage/temporary_files.py`,
`protection/run_log.py` and `protection/journal.py`.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import hashlib
import json
import os
import re
import shutil
import signal
import socket
import stat
import sys
import threading
import time
import traceback
import zlib
from collections import deque
from contextlib import suppress
from typing import IO, Any, Callable

if sys.platform == "win32":
    import _winapi
    import msvcrt
else:
    import fcntl

_CHECKPOINT_FROM_BYTES = 1_000_000
_BURST_FILES, _BURST_SECONDS = 100, 60
_JOURNAL_BYTES = 2 << 20
_HELD_SECONDS = 7  # a virus scanner or an indexer lets go of a file by then
_RETRY_SECONDS = 30  # a quota does not show in the free space
_SWEEP_SECONDS = 60
_FOREIGN_AGE_SECONDS = 24 * 3600
_TEMPORARY = re.compile(r"\.suresave-([0-9a-f]{8})-(\d{1,9})-(\d{1,12})-[0-9a-f]{8}\.tmp")
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/(task/\d+/)?fd/\d+")

_ONE_COPY = "there is room for one copy but not two"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_DENIED = (errno.EACCES, errno.EPERM, errno.EROFS)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL)
# What may stop a sibling or a rename on a healthy disk, and yet not an overwrite.
_REFUSED = (*_DENIED, *_UNSUPPORTED, *_BAD_PATH, errno.EBUSY, errno.EXDEV, errno.EEXIST)
_CAUSES = (
    ((errno.ENOSPC,), "disk-full", "the disk is full"),
    ((errno.EDQUOT,), "quota-exceeded", "the disk quota is used up"),
    ((errno.EFBIG,), "file-too-large", "the file is larger than the file system or a limit allows"),
    ((errno.ENOMEM,), "host-memory", "the machine is out of memory"),
    (_DENIED, "permission-denied", "permission is denied"),
    (_BAD_PATH, "bad-path", "the path is not usable"),
)

_settings: dict[str, Any] = {}
_said: set[str] = set()
_swept: dict[str, float] = {}  # when, by folder
_small_file_times: deque[float] = deque(maxlen=_BURST_FILES)
_spells: dict[str, tuple[int, float]] = {}  # of a full disk: the bytes needed, the seconds waited
_is_relaying = _got_sigterm = False


def protect(torch: Any, problem: str, cure: str) -> None:
    """`problem` says why this Python gets no more than this, and `cure` how it can."""
    stock = torch.save
    if hasattr(stock, "_suresave_basic"):
        return
    is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False)

    def introduce() -> None:
        unheeded = [name for name in ("keep", "rescue_dir") if _setting(name)]
        options = " and ".join("--" + name.replace("_", "-") for name in unheeded)
        _say(
            f"basic protection only in {sys.executable}, as {problem}: torch.save to a path is "
            f"atomic and flushed, and other ways of saving are not protected. For the rest, {cure}."
            + (f" Until then it ignores {options}." if options else "")
            + (" --strict sees only torch.save there." if _setting("strict") else ""),
            once=f"basic-{_crc(sys.executable)}",
        )

    def dispatch(caller: str, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        def serialize(to: Any) -> None:
            stock(obj, to, *args, **kwargs)

        if not isinstance(f, (str, os.PathLike)):
            nbytes = _pass_through(serialize, f, caller)
        elif _is_for_a_file(os.fsdecode(f)):
            nbytes = _relaying_signals(_Save(os.fsdecode(f), serialize).run)
        else:
            return serialize(f)
        if nbytes >= _CHECKPOINT_FROM_BYTES and leads_the_job():
            introduce()
        return None

    @functools.wraps(stock)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        frame = None if is_compiling() else sys._getframe().f_back
        caller = str(frame.f_globals.get("__name__")) if frame else ""
        if caller == "torch.storage":  # how a tensor is pickled
            return stock(obj, f, *args, **kwargs)
        untraced = getattr(sys.modules.get("torch._dynamo"), "disable", lambda function: function)
        return untraced(dispatch)(caller, obj, f, *args, **kwargs)

    vars(save)["_suresave_basic"] = True
    with suppress(AttributeError, KeyError):  # TorchScript knows torch.save by identity
        builtins = sys.modules["torch.jit._builtins"]
        if operator := builtins._find_builtin(stock):
            builtins._register_builtin(save, operator)
    for module in list(sys.modules.values()):  # also after `from torch import save`
        if issubclass(type(module), type(sys)):
            names = object.__getattribute__(module, "__dict__")
            names.update({name: save for name, value in list(names.items()) if value is stock})
    # Without a run, this may be any program that imports torch. It hears of us if it saves.
    if _setting("ledger"):
        introduce()


def _is_for_a_file(path: str) -> bool:
    """A device, a pipe, a folder or a URL gets what stock does with it."""
    if not os.path.basename(path) or "\0" in path or "://" in path or path.startswith("\\\\.\\"):
        return False
    try:
        return stat.S_ISREG(os.stat(path).st_mode) and not _DESCRIPTOR.fullmatch(
            os.path.abspath(path)
        )
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _pass_through(serialize: Callable[[Any], None], file: Any, caller: str) -> int:
    def position() -> int:
        with suppress(Exception):
            return int(file.tell())
        return 0

    start = position()
    serialize(file)
    nbytes = position() - start
    if nbytes >= _CHECKPOINT_FROM_BYTES:
        what, reason = f"A save of {_size(nbytes)}", "basic protection does not cover "
        if caller.startswith("torch.distributed."):  # which comes here for each tensor
            what, reason = "A save", reason + "torch.distributed, whose large tensors are counted"
        else:
            reason += "an open file or a buffer"
        words = f"{what} passed through unprotected: {reason}."
        # Afterwards, as the file has been emptied already, and is better off with the new state.
        _refuse_if_strict(words, "")
        _record("unprotected", reason=reason, nbytes=nbytes)
        if not is_data_worker():
            _say(words, once=f"said-{_crc(reason)}")
    return nbytes


class _Sink:
    """What torch writes to. It keeps an error for later, and goes on to count the bytes.

    An exception from here would come out of torch as "unexpected pos", or abort the process.
    """

    interruption: BaseException | None = None  # what a signal's handler has raised in here

    def __init__(self, file: IO[bytes] | None) -> None:
        self.file = file
        self.nbytes = self.taken_bytes = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        nbytes = memoryview(data).nbytes
        self.nbytes += nbytes
        if (file := self.file) is not None:
            try:
                file.write(data)
            except OSError as error:
                self.file, self.error = None, error
        return nbytes

    def seek(self, nbytes: int, whence: int) -> None:
        """Over a tensor's bytes, under `skip_data`."""
        self.nbytes += nbytes
        if (file := self.file) is not None:
            try:
                file.seek(nbytes, whence)
            except OSError as error:
                self.file, self.error = None, error

    def flush(self) -> None:
        pass


class _Save:
    def __init__(self, shown: str, serialize: Callable[[Any], None]) -> None:
        self.shown, self.serialize = shown, serialize
        self.path = shown
        with suppress(OSError):  # some Windows drives cannot say where a path leads
            real = os.path.realpath(shown)
            # The user may be barred from a folder above the working one.
            if os.path.islink(shown) or os.path.isdir(os.path.dirname(real)):
                self.path = real
        self.folder = os.path.dirname(self.path) or os.curdir
        self.sink = _Sink(None)  # of the latest attempt
        self.previous: os.stat_result | None = None
        self.previous_bytes = 0
        self.outcome = "Nothing was overwritten."
        self.flaw = ""
        self.in_burst = self.has_paused = False

    def run(self) -> int:
        """Returns the file's size, once it is at its path."""
        began = time.monotonic()
        while True:
            try:
                self._attempt()
                break
            except OSError as error:
                if error.errno not in _NO_ROOM or not self._pause(error):
                    cause, words = self._explain(error)
                    raise _failure(cause, words, self.shown, error) from None
        nbytes, seconds = self.sink.nbytes, time.monotonic() - began
        if nbytes >= 0.9 * _spells.get(self.folder, (0, 0))[0]:
            _spells.pop(self.folder, None)
        if self.has_paused:
            _say(f"There is room again: saved {self.shown}.")
            _record("unpaused", path=self.shown)
        if self.in_burst:
            _append(_in_ledger("tally"), b".")
        else:
            details = {"nbytes": nbytes, "seconds": seconds, "atomic": not self.flaw}
            _record("saved", path=self.path, flaw=self.flaw, **details)
        return nbytes

    def _attempt(self) -> None:
        with suppress(FileNotFoundError):
            self.previous, self.previous_bytes = None, 0
            self.previous = os.stat(self.path)
            self.previous_bytes = self.previous.st_size
        # A rename would get past a read-only mode, with which its owner protects the file.
        if self.previous and not os.access(self.path, os.W_OK):
            os.close(os.open(self.path, os.O_WRONLY))
        _sweep(self.folder)
        reason = ""
        if self.previous and _is_held(self.previous):
            reason = "the program has it open, and a rename would leave that on the old contents"
        elif self._free_bytes() < self.previous_bytes:  # do not fill the disk to find that out
            self._write(None)
            if self._free_bytes() < self.sink.nbytes <= self._free_bytes() + self.previous_bytes:
                reason = _ONE_COPY
        if reason := reason or self._write_beside():
            self._overwrite(reason)

    def _write_beside(self) -> str:
        """Returns why only an overwrite can work, if so."""
        name = f".suresave-{_host_tag()}-{os.getpid()}-0-{os.urandom(4).hex()}.tmp"
        temporary = os.path.join(self.folder, name)
        mode = stat.S_IMODE(self.previous.st_mode) | 0o600 if self.previous else 0o666
        refusal = "no file can be made beside it"
        try:
            with open(temporary, "xb", opener=lambda p, flags: os.open(p, flags, mode)) as file:
                refusal = ""
                self._inherit(file.fileno())
                self._write(file)
            refusal = "another program has it open, or the file system refuses to rename over it"
            _replace(temporary, self.path)
        except BaseException as error:
            with suppress(OSError):
                if self.sink.error is error:  # else the disk said so late, and took who knows what
                    self.sink.taken_bytes = os.path.getsize(temporary)
            with suppress(OSError):
                os.unlink(temporary)
            if not isinstance(error, OSError):
                raise
            if error.errno in _NO_ROOM and self.previous and self._fits_in_place(error.errno):
                return _ONE_COPY
            is_hopeless = not self.previous and not os.access(self.folder, os.W_OK)
            if refusal and error.errno in _REFUSED and not is_hopeless:
                return refusal
            raise
        self.outcome = "The new file is in place, but may not be on the disk."
        self._flush_folder()
        return ""

    def _overwrite(self, reason: str) -> None:
        if not self._fits_in_place(errno.ENOSPC) and self.previous_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        words = f"{self.shown} will be overwritten in place, as {reason}."
        _refuse_if_strict(f"Nothing was overwritten. Without it: {words}", self.shown)
        if self.previous_bytes:
            words += " A crash during such a save loses the previous file."
            _say(words, once=f"said-{_crc(reason)}")
        with open(self.path, "wb") as file:
            self.outcome = "The previous file is lost." if self.previous_bytes else self.outcome
            self._write(file)
        self._flush_folder()
        self.flaw = f"it was not atomic, as {reason}"

    def _fits_in_place(self, number: int) -> bool:
        if not self.sink.nbytes:
            self._write(None)  # which also shows that the state can be pickled
        if number == errno.ENOSPC:
            return self.sink.nbytes <= self._free_bytes() + self.previous_bytes
        # A quota does not say what is left, and a checkpoint's counters grow a little each time.
        return 0.99 * self.sink.nbytes <= self.sink.taken_bytes + self.previous_bytes

    def _write(self, file: IO[bytes] | None) -> None:
        """Without a file it only measures."""
        sink = self.sink = _Sink(file)
        error: BaseException | None = None
        try:
            self.serialize(sink)
        except Exception as raised:
            error = _lack_of_memory(raised) or _Stop(raised)
        except BaseException as raised:
            error = raised
        if error := sink.interruption or error or sink.error:
            with suppress(OSError, AttributeError):  # whose own error would take this one's place
                file.close()  # type: ignore[union-attr]
            try:
                raise error
            finally:
                del error  # a cycle through this frame would keep the state alive
        if file is not None:
            file.flush()
            self.in_burst = not self.previous and _is_part_of_burst(sink.nbytes)
            is_flushed = self.in_burst or _flush(file.fileno())
            self.flaw = "" if is_flushed else "its file system cannot be told to flush"

    def _inherit(self, fd: int) -> None:
        """Marks the new file as live, and gives it what an overwrite would have kept."""
        if sys.platform != "win32":
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.previous:
                with suppress(OSError):  # only root may give a file away
                    os.fchown(fd, -1, self.previous.st_gid)
                    os.fchown(fd, self.previous.st_uid, -1)
                with suppress(OSError):
                    os.fchmod(fd, stat.S_IMODE(self.previous.st_mode))
        if sys.platform == "linux" and self.previous:
            with suppress(OSError):
                for name in os.listxattr(self.path):
                    with suppress(OSError):
                        os.setxattr(fd, name, os.getxattr(self.path, name))

    def _flush_folder(self) -> None:
        if sys.platform != "win32" and not self.in_burst:
            with suppress(PermissionError):  # a folder that may be written, but not read
                fd = os.open(self.folder, os.O_RDONLY)
                try:
                    _flush(fd)
                finally:
                    os.close(fd)

    def _free_bytes(self) -> float:
        with suppress(OSError):
            usage = shutil.disk_usage(self.folder)
            if usage.total:
                return usage.free
        return float("inf")

    def _pause(self, error: OSError) -> bool:
        """Sleep until another attempt is worth it. False if there is to be none."""
        self._fits_in_place(errno.ENOSPC)  # for the size
        _swept.pop(self.folder, None)
        nbytes, began, free = self.sink.nbytes, time.monotonic(), self._free_bytes()
        waited = _spells.get(self.folder, (0, 0))[1]
        left = _setting("wait_for_space", 3600) - waited
        if left <= 0 or _was_told_to_stop():
            return False
        if not self.has_paused:
            self.has_paused = True
            ending = f"The run then goes on by itself (waiting up to {left:,.0f} s)."
            _say(f"{self._explain(error)[1]} {ending}")
            _record("paused", path=self.shown, nbytes=nbytes)
        while time.monotonic() - began < min(left, _RETRY_SECONDS) and not _was_told_to_stop():
            time.sleep(0.25)
            if free < self._free_bytes() >= nbytes - self.previous_bytes:
                break
        _spells[self.folder] = nbytes, waited + time.monotonic() - began
        return not _was_told_to_stop()

    def _explain(self, error: OSError) -> tuple[str, str]:
        known = ((cause, words) for numbers, cause, words in _CAUSES if error.errno in numbers)
        cause, words = next(known, ("storage-lost", "the storage failed or went away"))
        lines = [f"Cannot save {self.shown}: {words} ({error.strerror}).", self.outcome]
        if error.errno in _NO_ROOM:
            nbytes, free = self.sink.nbytes, self._free_bytes()
            if error.errno == errno.ENOSPC and free < nbytes:
                lines.append(f"It needs {_size(nbytes)} and {self.folder} has {_size(free)} free.")
                lines.append(f"Free {_size(nbytes - free)}.")
            else:
                lines.append(f"Make room for a file of {_size(nbytes)} in {self.folder}.")
            if _was_told_to_stop():
                lines.append("The run was told to stop (SIGTERM), so it does not wait for room.")
        elif error.errno == errno.ENOMEM:
            lines.append("This torch needs as much free memory as the largest tensor takes.")
        elif error.errno == errno.ENOENT and not os.path.isdir(self.folder):
            lines.append(f"The folder {self.folder} does not exist.")
        return cause, "\n".join(lines)


class _Stop(BaseException):
    """Carries the program's own exception past all that here takes an OSError for the disk's."""


def _relaying_signals(action: Callable[[], int]) -> int:
    """Notes a SIGTERM, and keeps what the program's handlers raise out of torch's C++."""
    global _is_relaying
    relays: dict[signal.Signals, Any] = {}
    try:
        if _is_relaying or threading.current_thread() is not threading.main_thread():
            return action()
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                relays[number] = functools.partial(_relay, handler)
                signal.signal(number, relays[number])
        try:
            _is_relaying = True
            return action()
        finally:
            _is_relaying = False
    except _Stop as stop:
        errors = list(stop.args)
    finally:
        for number, relay in relays.items():
            if signal.getsignal(number) is relay:  # else a handler has installed another
                signal.signal(number, relays[number].args[0])
    raise errors.pop()


def _relay(handler: Callable[..., Any], number: int, frame: Any) -> None:
    global _got_sigterm
    _got_sigterm |= number == signal.SIGTERM
    try:
        handler(number, frame)
    except BaseException as error:
        if not _is_relaying:
            raise
        sink = frame.f_locals.get("self") if frame and frame.f_globals is globals() else None
        if not isinstance(sink, _Sink):
            raise _Stop(error) from None
        sink.file, sink.interruption = None, _Stop(error)


def _lack_of_memory(error: Exception) -> OSError | None:
    """Old torch copies each storage to write it, and says "unexpected pos" if it cannot."""
    first = error.__context__
    is_short = isinstance(first, MemoryError) or "Could not allocate" in str(first)
    if not (is_short and "unexpected pos" in str(error)):
        return None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (writer := getattr(frame.f_locals.get("self"), "file_like", None)) is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer))  # freeing it would abort
    return OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def _failure(cause: str, words: str, shown: str, error: Exception) -> Exception:
    """Says it, as some trainers swallow it. Which class stock raises depends on torch's version."""
    _say(words)
    _record("failed", cause=cause, path=shown)
    kind = type(error)
    members = {
        "cause": cause,
        "__str__": lambda self: words,
        "__reduce__": lambda self: (kind, (*error.args[:-1], words)),
        "__module__": "suresave",
    }
    bases = (kind,) if kind is RuntimeError else (kind, RuntimeError)
    failure: Exception = type("CheckpointError", bases, members)(*error.args)
    return failure


def _refuse_if_strict(risk: str, shown: str) -> None:
    if _setting("strict"):
        words = (
            f"Cannot save: --strict allows only protected saves.\n{risk}\n"
            "Remove that cause, or run without --strict."
        )
        raise _failure("unprotected", words, shown, RuntimeError(words))


def _flush(fd: int) -> bool:
    if sys.platform == "win32":  # whose fsync reports every failure as EBADF
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        if kernel32.FlushFileBuffers(ctypes.c_void_p(msvcrt.get_osfhandle(fd))):
            return True
        if (code := ctypes.get_last_error()) in (1, 50, 120):  # three ways to say "not supported"
            return False
        failure = ctypes.WinError(code)
        raise failure if failure.errno in _NO_ROOM else OSError(errno.EIO, failure.strerror)
    if sys.platform == "darwin":  # whose fsync leaves it in the drive's cache
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return True
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno in (*_UNSUPPORTED, errno.EBADF):
            return False
        raise
    return True


def _replace(temporary: str, path: str) -> None:
    if sys.platform == "win32":
        deadline = time.monotonic() + _HELD_SECONDS
        kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
        while not kernel32.MoveFileExW(temporary, path, 1 | 8):  # replace, and write through
            error = ctypes.WinError(ctypes.get_last_error())
            if error.errno != errno.EACCES or time.monotonic() > deadline:
                raise error
            time.sleep(0.1)
    else:
        os.replace(temporary, path)


def _is_held(status: os.stat_result) -> bool:
    """Whether the program expects the new contents behind a handle that it has on the file."""
    folders = ["/dev/fd"] if status.st_size else ["/dev/fd", f"/proc/{os.getppid()}/fd"]
    for folder in filter(os.path.isdir, folders if os.name == "posix" else ()):
        with suppress(OSError):
            for name in os.listdir(folder):
                with suppress(OSError):
                    held = os.stat(int(name) if folder == "/dev/fd" else f"{folder}/{name}")
                    if os.path.samestat(held, status):
                        return True
    return False


def _is_part_of_burst(nbytes: int) -> bool:
    """Of many small, new files: a data set, which a flush for each would slow manyfold."""
    if nbytes >= _CHECKPOINT_FROM_BYTES:
        return False
    times, now = _small_file_times, time.monotonic()
    in_burst = len(times) == _BURST_FILES and now - times[0] < _BURST_SECONDS
    times.append(now)
    return in_burst


def _sweep(folder: str) -> None:
    """Delete the temporary files of dead writers."""
    if time.monotonic() < _swept.get(folder, -_SWEEP_SECONDS) + _SWEEP_SECONDS:
        return
    _swept[folder] = time.monotonic()
    with suppress(OSError):
        for match in filter(None, map(_TEMPORARY.fullmatch, os.listdir(folder))):
            with suppress(OSError):
                if _is_abandoned(path := os.path.join(folder, match[0]), *match.groups()):
                    os.unlink(path)


def _is_abandoned(path: str, host: str, pid: str, started: str) -> bool:
    status = os.lstat(path)
    age = time.time() - status.st_mtime
    is_ours = host == _host_tag()
    if not stat.S_ISREG(status.st_mode) or (not is_ours and age < _FOREIGN_AGE_SECONDS):
        return False
    is_gone = not (is_ours and _is_running(int(pid)))
    if sys.platform == "win32":
        return is_gone
    else:  # noqa: RET505  (for mypy)
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return is_gone and not isinstance(error, BlockingIOError)
        # A restarted container gives out the same ids again. This file's writers hold the lock.
        return is_gone or (started == "0" and age > _SWEEP_SECONDS)


def _is_running(pid: int) -> bool:
    try:
        if sys.platform == "win32":
            process = _winapi.OpenProcess(0x1000, False, pid)  # only to ask about it
            try:
                return _winapi.GetExitCodeProcess(process) == _winapi.STILL_ACTIVE
            finally:
                _winapi.CloseHandle(process)
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _host_tag() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


def leads_the_job() -> bool:
    """Without a run's folder, its processes cannot know what the others have said."""
    ranks: Any = sys.modules.get("torch.distributed")
    if getattr(ranks, "is_initialized", lambda: False)():
        return bool(ranks.get_rank() == 0) and not is_data_worker()
    # By its name, as a spawned process imports torch before it knows its parent.
    process = getattr(sys.modules.get("multiprocessing"), "current_process", lambda: None)()
    is_child = getattr(process, "name", "MainProcess") != "MainProcess"
    return not is_child and os.environ.get("RANK", "0") == "0"


def is_data_worker() -> bool:
    info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)
    return info() is not None


def _setting(name: str, default: Any = None) -> Any:
    with suppress(KeyError, ValueError):  # `install()` may replace them, or the program drop them
        _settings.update(json.loads(os.environ["SURESAVE_RUN"]))
    return _settings.get(name, default)


def _in_ledger(name: str) -> str:
    return os.path.join(folder, name) if (folder := _setting("ledger")) else ""


def _was_told_to_stop() -> bool:
    with suppress(OSError):
        return _got_sigterm or os.path.getsize(_in_ledger("stop")) > 0
    return False


def _say(words: str, once: str = "") -> None:
    """`once` names a file in the run's folder, which the first process to say this makes."""
    if once:
        if once in _said:
            return
        _said.add(once)
        try:
            with open(_in_ledger(once), "xb") as marker:
                marker.write(os.fsencode(sys.executable))
        except OSError as error:
            if isinstance(error, FileExistsError):
                return
    with suppress(Exception):  # there may be no stderr, or a closed or full one
        sys.stderr.write("suresave: " + words.replace("\n", "\n" + " " * 10) + "\n")
        sys.stderr.flush()


def _record(kind: str, **details: Any) -> None:
    def line() -> bytes:
        common = {"version": 1, "kind": kind, "time": time.time(), "pid": os.getpid()}
        return (json.dumps({**common, **details}) + "\n").encode()

    _append(_in_ledger("events"), line())
    details = {name: value for name, value in details.items() if name not in ("atomic", "reason")}
    with suppress(OSError):
        if os.path.getsize(journal := _setting("journal") or "") < _JOURNAL_BYTES:
            _append(journal, line())


def _append(path: str, data: bytes) -> None:
    with suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        try:
            if sys.platform == "win32":  # which appends by seeking and then writing
                os.lseek(fd, 1 << 30, os.SEEK_SET)  # a lock on the contents would stop readers
                msvcrt.locking(fd, msvcrt.LK_LOCK, 1)
            os.write(fd, data)
        finally:
            os.close(fd)


def _crc(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _size(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"
