"""The calls on processes that wait for saves in the background. `pending` has those on files."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from suresave.protection import background_saves, claims, hooking, pending

_STARTS_A_PROGRAM = ("system", "posix_spawn", "posix_spawnp", "spawnv", "spawnve", "startfile")
_CHANGES_NEW_FILES = ("chdir", "chroot", "umask", "setuid", "seteuid", "setgid", "setegid")
_ENDS_A_PROCESS = ("abort", "kill", "killpg")


def hook() -> None:
    def named(*names: str) -> list[Any]:
        return [getattr(os, name) for name in names if hasattr(os, name)]

    groups = (
        getattr(sys.modules.get("torch.distributed"), f"{verb}_process_group", None)
        for verb in ("init", "destroy")
    )
    hooks: dict[Any, Any] = dict.fromkeys(named(*_STARTS_A_PROGRAM), _after_all)
    hooks |= dict.fromkeys(filter(None, groups), _after_all)
    hooks |= dict.fromkeys(named(*_CHANGES_NEW_FILES), _after_own)
    hooks |= dict.fromkeys([*named(*_ENDS_A_PROCESS), signal.raise_signal], _signal)
    hooks |= dict.fromkeys((os.execv, os.execve), _exec)
    hooks[os.readlink] = _readlink
    hooking.replace_builtins({stock: partial(each, stock) for stock, each in hooks.items()})
    with suppress(hooking.UnknownVersion):
        hooking.find(subprocess.Popen, "__init__").wrap(lambda call: _after_all(call.proceed))
        hooking.find(BaseProcess, "start", "self").wrap(_start)


def _after_all(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    pending.before("any", "")
    return stock(*args, **kwargs)


def _after_own(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if background_saves.is_on() and not pending.is_own_call():
        claims.wait_for_own(lambda each: each.record.kind != "reader")
    return stock(*args, **kwargs)


def _exec(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    background_saves.finish()
    return _after_all(stock, *args, **kwargs)


def _readlink(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    pending.before("look", *args[:1])
    return stock(*args, **kwargs)


def _signal(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A program that ends itself counts on what it has saved. A second signal of ours does not."""
    is_for_another = stock.__name__ == "kill" and args and 0 < args[0] != os.getpid()
    if is_for_another or args[1:] == (0,) or hooking.is_ours(sys._getframe().f_back):
        return stock(*args, **kwargs)
    return _after_own(stock, *args, **kwargs)


def _start(call: hooking.Call) -> Any:
    """A DataLoader starts its workers just after an epoch's save. They heed claims themselves."""
    worker = getattr(getattr(call["self"], "_target", None), "__name__", "")
    return call.proceed() if worker == "_worker_loop" else _after_all(call.proceed)
