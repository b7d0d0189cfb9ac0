"""What a program has done to a file and suresave has put off, and what the program sees meanwhile.

While anything is put off, the functions of `os` that take a path show what stock would show. One
that cannot be served so has the change made first. Other processes see the disk as it is, so
nothing is put off for long.
"""

import errno
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from suresave.distributed.guard import exits
from suresave.protection import hooking
from suresave.storage import activity, targets, temporary_files, threads

if TYPE_CHECKING:
    from suresave.protection.claims import Use

_TICK_SECONDS = 0.5
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READERS = (
    "stat",
    "lstat",
    "access",
    "chmod",
    "chown",
    "utime",
    "getxattr",
    "listxattr",
    "setxattr",
)
_TESTS = ("exists", "lexists", "isfile")  # on Windows these do not call `os.stat`
_HAND_OVER = (
    ("os", "system"),
    ("torch.distributed", "barrier"),
    ("torch.distributed", "init_process_group"),
)
_READ_NATIVELY = (
    ("torch.jit", "load"),
    ("torch.export", "load"),
    ("safetensors.torch", "load_file"),
)


class Change:
    """Each kind says what these occasions mean to it."""

    path = ""  # the real one, at which the program expects the change. Empty if it cannot tell
    is_timed = True

    def __init__(self) -> None:
        self.since = time.monotonic()
        self.thread = threading.get_ident()

    def is_current(self) -> bool:
        """False once someone else has made the change pointless."""
        return True

    def stand_in(self) -> str | None:
        """The file that the program is to find at the path, if any."""
        return None

    def settle(self) -> None:
        """Make the change now."""

    def share(self) -> None:
        """Another process, or code that is not Python, is about to look."""

    def tick(self) -> None:
        """On another thread, twice a second."""

    def give_way(self) -> None:
        """The program begins another save to the path."""

    def forsake(self) -> None:
        """The program deletes the path."""

    def end(self, *, has_failed: bool) -> None:
        """The process ends."""
        self.settle()


changes: list[Change] = []
# Under `--background`: waits for the saves that a use of a path must come after.
gate: Callable[["Use", str], None] | None = None
_saves: set[object] = set()
_last_save = 0.0
_local = threading.local()
_timer: threading.Thread | None = None
_timer_lock = threading.RLock()
_is_hooked = False


def add(change: Change) -> None:
    global _timer
    changes.append(change)
    exits.listen(_end)
    if change.path:
        hook()
    with _timer_lock:
        if _timer is None:
            _timer = threading.Thread(target=_keep_time, name="suresave-pending", daemon=True)
            if not threads.try_to_start(_timer):
                _timer = None


def drop(change: Change) -> bool:
    """False if another thread was quicker."""
    with suppress(ValueError):
        changes.remove(change)
        return True
    return False


def can_put_off() -> bool:
    """False where no exit handler would run for it."""
    return threading.main_thread().is_alive() and not multiprocessing.current_process().daemon


def is_own_call() -> bool:
    return "is_own" in vars(_local)


@contextmanager
def own_calls() -> Iterator[None]:
    """In the block this thread sees the disk as it is, and no hook applies."""
    was_own, _local.is_own = is_own_call(), True
    try:
        yield
    finally:
        if not was_own:
            del _local.is_own


@contextmanager
def saving() -> Iterator[None]:
    """Surrounds a save, during which no deletion falls due."""
    _saves.add(token := object())
    try:
        with own_calls():
            yield
    finally:
        note_writing()
        _saves.discard(token)


def note_writing() -> None:
    global _last_save
    _last_save = time.monotonic()


def quiet_seconds(change: Change) -> float:
    """For how long it has waited with no save going on."""
    if _saves or activity.current() == "writing":
        return 0
    return time.monotonic() - max(change.since, _last_save)


def before(use: "Use", *paths: Any) -> None:
    """The program is about to use these."""
    if gate is not None and not is_own_call():
        with own_calls():
            for path in paths:
                if isinstance(path, (str, bytes, os.PathLike)):
                    gate(use, os.fsdecode(path))


def at(path: Any, *, follow: bool = True) -> Change | None:
    """What is put off at a path that the program gave. Quick if nothing is."""
    if not changes or is_own_call() or not isinstance(path, (str, bytes, os.PathLike)):
        return None
    with own_calls(), suppress(OSError, ValueError):
        name = os.path.normcase(os.path.basename(path := os.fsdecode(path)))
        names = (os.path.normcase(os.path.basename(each.path)) for each in changes)
        if name in names or (follow and os.path.islink(path)):
            real = targets.real_path(path) if follow else targets.in_place_of_link(path).path
            same = (c for c in changes[::-1] if os.path.normcase(c.path) == os.path.normcase(real))
            return next((change for change in same if change.is_current()), None)
    return None


def settle(*paths: Any) -> None:
    """Before the program changes these, or a folder with all that is in it."""
    for path in paths:
        for change in [at(path), *_inside(path)]:
            if change is not None:
                with own_calls():
                    change.settle()


def share(path: Any = None) -> None:
    """Of all, only what this thread has put off: a monitor's child is no reader of checkpoints."""
    if changes and not is_own_call():
        mine = [change for change in changes if change.thread == threading.get_ident()]
        for change in filter(None, mine if path is None else [at(path)]):
            with own_calls():
                change.share()


def open_as_shown(path: Any, flags: int) -> int:
    """An `opener` that goes through the hook on `os.open`, as `open` itself does not."""
    return os.open(path, flags, 0o666)


def _inside(folder: Any) -> list[Change]:
    if not changes or is_own_call() or not isinstance(folder, (str, bytes, os.PathLike)):
        return []
    with own_calls(), suppress(OSError, ValueError):
        start = os.path.normcase(os.path.join(targets.real_path(os.fsdecode(folder)), ""))
        inside = (c for c in changes[:] if os.path.normcase(c.path).startswith(start))
        return [change for change in inside if change.is_current()]
    return []


def _keep_time() -> None:
    global _timer
    with own_calls():
        while _timer is threading.current_thread():
            time.sleep(_TICK_SECONDS)
            for change in changes[:]:
                with suppress(Exception):  # the program's own next call meets it too
                    change.tick()
            with _timer_lock:
                if not any(change.is_timed for change in changes[:]):
                    _timer = None


def _end(failure: exits.Exit | None) -> None:
    with own_calls():
        for change in changes[::-1]:  # a save comes before the deletion that waits for it
            with suppress(Exception):  # which has been reported
                change.end(has_failed=failure is not None)


def _forget_in_child() -> None:
    global _timer, _timer_lock
    changes.clear()
    _saves.clear()
    _timer, _timer_lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=share, after_in_child=_forget_in_child)


def hook() -> None:
    """Not before the first change, as most programs never make one."""
    global _is_hooked
    if _is_hooked:
        return
    _is_hooked = True
    hooks: dict[Any, Any] = {getattr(os, name): _read for name in _READERS if hasattr(os, name)}
    hooks |= {getattr(os.path, name): _test for name in _TESTS if os.name == "nt"}
    hooks |= dict.fromkeys((os.mkdir, os.rmdir, os.truncate), _change)
    hooks |= {os.open: _open, os.symlink: _symlink, os.listdir: _listdir, os.scandir: _scandir}
    hooks |= dict.fromkeys((os.execv, os.execve), _exec)
    for each, names in ((_let_others_look, _HAND_OVER), (read_natively, _READ_NATIVELY)):
        found = (getattr(sys.modules.get(module), name, None) for module, name in names)
        hooks |= dict.fromkeys(filter(None, found), each)
    hooking.replace_builtins({stock: partial(each, stock) for stock, each in hooks.items()})
    storage = sys.modules["torch"].UntypedStorage  # how `torch.load` maps a file
    storage.from_file = staticmethod(partial(read_natively, storage.from_file))
    for owner, name in ((subprocess.Popen, "__init__"), (BaseProcess, "start")):
        with suppress(hooking.UnknownVersion):
            hooking.find(owner, name).wrap(lambda call: _let_others_look(call.proceed))


def _first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The path of a call, unless that is relative to a descriptor."""
    named = (kwargs[name] for name in ("path", "filename", "f") if name in kwargs)
    return None if kwargs.get("dir_fd") is not None else args[0] if args else next(named, None)


def _found_by(args: tuple[Any, ...], kwargs: dict[str, Any], follow: bool = True) -> Change | None:
    return at(args[0], follow=follow) if args and kwargs.get("dir_fd") is None else None


def _read(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if gate is not None:
        before("look", _first(args, kwargs))
    return _as_shown(stock, *args, **kwargs) if changes else stock(*args, **kwargs)


def _as_shown(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_lstat = stock.__name__ == "lstat"
    change = _found_by(args, kwargs, kwargs.get("follow_symlinks", not is_lstat))
    if change is None:
        return stock(*args, **kwargs)
    if (stand_in := change.stand_in()) is None and stock.__name__ == "access":
        return False
    if stand_in is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(args[0]))
    kwargs.pop("follow_symlinks", None)  # a nameless file is reached through a link
    with own_calls():
        return (os.stat if is_lstat else stock)(stand_in, *args[1:], **kwargs)


def _test(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before("look", _first(args, kwargs))
    change = _found_by(args, kwargs)
    return stock(*args, **kwargs) if change is None else change.stand_in() is not None


def _open(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    flags = args[1] if len(args) > 1 else kwargs.get("flags")
    if isinstance(flags, int):
        # A log that is appended to says nothing of a checkpoint.
        is_writing = flags & _WRITING and not flags & os.O_APPEND
        before("write" if is_writing else "read", _first(args, kwargs))
    if not isinstance(flags, int) or not flags & _WRITING:
        return _as_shown(stock, *args, **kwargs)
    if change := _found_by(args, kwargs):
        settle(change.path)
    return stock(*args, **kwargs)


def _change(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before("look" if stock.__name__ == "mkdir" else "remove", _first(args, kwargs))
    if stock.__name__ != "mkdir":
        settle(*args[:1])
    elif change := _found_by(args, kwargs):  # of a folder that is there, it changes nothing
        settle(change.path)
    return stock(*args, **kwargs)


def _symlink(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if gate is not None and len(args) > 1 and all(map(targets.is_path, args[:2])):
        source, link = map(os.fsdecode, args[:2])
        before("read", os.path.join(os.path.dirname(link), source))
        before("write", link)
    if change := _found_by(args[1:], kwargs, follow=False):
        settle(change.path)
    return stock(*args, **kwargs)


def _let_others_look(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    share()
    return stock(*args, **kwargs)


def read_natively(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before("read", _first(args, kwargs))
    for path in args[:1]:
        share(path)
    return stock(*args, **kwargs)


def _exec(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _end(None)
    return stock(*args, **kwargs)


def _hidden_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], bool] | None:
    """Which names a listing of the folder must leave out. None if nothing is put off in it."""
    before("list", folder := (args[0] if args else kwargs.get("path")) or os.curdir)
    if not (inside := _inside(folder)):
        return None
    with own_calls():
        real, gone = os.path.normcase(targets.real_path(os.fsdecode(folder))), set()
        for change in inside:
            home, name = os.path.split(os.path.normcase(change.path))
            if home == real and change.stand_in() is None:
                gone.add(name)
            elif home == real:
                gone.discard(name)
                if change.thread == threading.get_ident() and not os.path.lexists(change.path):
                    change.settle()  # a new name cannot be shown, and it has no file to lose

    def is_hidden(entry: Any) -> bool:
        name = os.path.normcase(os.fsdecode(entry))
        return name in gone or temporary_files.is_of_kind(name, "tmp")

    return is_hidden


def _listdir(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_hidden = _hidden_in(args, kwargs)
    names = stock(*args, **kwargs)
    return names if is_hidden is None else [name for name in names if not is_hidden(name)]


def _scandir(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (is_hidden := _hidden_in(args, kwargs)) is None:
        return stock(*args, **kwargs)
    with stock(*args, **kwargs) as entries:
        return _Entries([entry for entry in entries if not is_hidden(entry.name)])


class _Entries:
    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close
