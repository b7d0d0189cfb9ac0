"""Every use of torch.distributed's private names, and what torchrun leaves undocumented.

torch is imported on use: under `suresave run` this file is loaded in the middle of that import.
Each function does without a name that a later torch has dropped.
"""

import atexit
import copyreg
import functools
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from suresave.storage import threads

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_HANDSHAKE_POLL_SECONDS = 0.1

_prefixes: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_naming = threading.Lock()


def _c10d() -> Any:
    return import_module("torch.distributed.distributed_c10d")


def default_store() -> "Store":
    """The default process group's store. One thread's wait in it holds up all other threads."""
    c10d = _c10d()
    store: Store = (getattr(c10d, "_get_default_store", None) or c10d.group.WORLD.get_group_store)()
    return store


def has_real_store() -> bool:
    """False under MPI, and in the groups that torch fakes for tracing and for tests."""
    return str(_c10d().get_backend()) not in ("mpi", "fake", "threaded")


def own_connection() -> "Store":
    """The default store, over a connection that no other thread's wait holds up.

    It does not keep a store's server alive. Use it only with keys that are new to the store.
    """
    c10d, store = _c10d(), default_store()
    if (server := _tcp_store()) is None:
        return store  # a second FileStore would upset the count of users that removes its file
    if hasattr(store, "clone"):
        return store.clone()  # type: ignore[no-any-return]
    # A new client lacks the prefixes that keep apart the jobs on one server.
    client = sys.modules["torch.distributed"].TCPStore(server.host, server.port)
    prefixed: Store = c10d.PrefixStore(shared_token(store, "suresave/connection"), client)
    return prefixed


def hosts_the_store() -> bool:
    """Whether the store goes away with this rank's process group."""
    return _c10d().get_rank() == 0 and _tcp_store() is not None and not _agent_hosts_the_store()


def shared_token(store: "Store", key: str) -> str:
    """A random word, the same for all who ask with this key."""
    if store.add(f"{key}/askers", 1) == 1:  # compare_set can crash torch 2.0
        store.set(key, os.urandom(8).hex())
    return store.get(key).decode()


def attempt_prefix() -> str:
    """A key prefix, ending in "/", that is equal on all ranks and new after each restart.

    It is new for each default process group too. Under torchrun on several nodes, the first call
    waits until rank 0 has made its own.
    """
    group = _c10d().group.WORLD
    with _naming:
        if group not in _prefixes:
            _prefixes[group] = f"suresave/{_name_attempt(group.rank(), group.size())}/"
        return _prefixes[group]


def _name_attempt(rank: int, world_size: int) -> str:
    restarts = "0"
    if _agent_hosts_the_store():
        if os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
            # Each node's agent counts only the restarts that it caused itself.
            return _agree_on_a_name(own_connection(), rank, world_size)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    attempt = f"{restarts}-of-{world_size}"
    return f"{attempt}.{default_store().add(f'suresave/groups/{attempt}/{rank}', 1)}"


def _agree_on_a_name(store: Any, rank: int, world_size: int) -> str:
    """Rank 0 names the attempt. An offer that has seen a rank's ticket cannot be a stale one."""
    tickets, offer = "suresave/attempt/tickets", "suresave/attempt/offer"
    deadline = time.monotonic() + store.timeout.total_seconds()
    exiting = threads.Event()

    def keep_offering(name: str) -> None:
        with suppress(RuntimeError):
            while store.add(f"suresave/{name}/named", 0) < world_size - 1:
                store.set(offer, f"{store.add(tickets, 0)} {name}")
                if exiting.wait(_HANDSHAKE_POLL_SECONDS) or time.monotonic() > deadline:
                    return

    if rank == 0:
        name = os.urandom(8).hex()
        offering = threading.Thread(target=keep_offering, args=(name,), daemon=True)
        offering.start()
        # A thread that comes back from torch in a finalizing interpreter aborts the process.
        atexit.register(offering.join, 1)
        atexit.register(exiting.set)  # the last one registered runs first
        return name
    ticket = store.add(tickets, 1)
    while time.monotonic() < deadline:
        seen, name = store.get(offer).decode().split()
        if int(seen) >= ticket:
            store.add(f"suresave/{name}/named", 1)
            return str(name)
        time.sleep(_HANDSHAKE_POLL_SECONDS)
    raise TimeoutError("Rank 0 has not come to use suresave, which every rank must.")


def on_default_group_change(changed: Callable[[bool], None]) -> None:
    """Calls `changed(True)` once a default group is made, and `changed(False)` as it goes."""
    c10d = _c10d()
    if not hasattr(c10d, "_update_default_pg"):
        return _wrap_the_public_calls(changed)
    stock = c10d._update_default_pg

    @functools.wraps(stock)
    def update_default_pg(pg: Any) -> None:
        if c10d.is_initialized():
            changed(False)
        stock(pg)
        if pg is not None:
            changed(True)

    c10d._update_default_pg = update_default_pg
    return None


def _wrap_the_public_calls(changed: Callable[[bool], None]) -> None:
    """Second choice, as it misses a call through a name that was imported earlier."""
    c10d = _c10d()
    stock_init, stock_destroy = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(stock_init)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = stock_init(*args, **kwargs)
        changed(True)
        return result

    @functools.wraps(stock_destroy)
    def destroy_process_group(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if c10d.is_initialized() and (group is None or group is c10d.group.WORLD):
            changed(False)
        return stock_destroy(group, *args, **kwargs)

    for module in (c10d, sys.modules["torch.distributed"]):
        for wrapper in (init_process_group, destroy_process_group):
            setattr(module, wrapper.__name__, wrapper)


def collectives_begun(*, all_groups: bool = True) -> dict[str, int]:
    """By name, a count for each of this rank's groups: equal on ranks in the same collective."""
    counts, world = {}, getattr(_c10d(), "_world", None)
    for group, name in list(getattr(world, "pg_names", {}).items()):
        with suppress(RuntimeError, AttributeError):  # a back end that keeps no count
            if all_groups or group is _c10d().group.WORLD:
                counts[str(name)] = int(group._get_sequence_number_for_group())
    return counts


def shard_location(file_name: str, offset: int, nbytes: int) -> object:
    """Where an item lies, as DCP's own reader expects it in the metadata."""
    filesystem = import_module("torch.distributed.checkpoint.filesystem")
    fields = {"relative_path": file_name, "offset": offset, "length": nbytes}
    if hasattr(filesystem, "_StorageInfo"):
        return filesystem._StorageInfo(**fields)
    return types.SimpleNamespace(**fields, transform_descriptors=None)


def dcp_save_function(saver: types.ModuleType) -> str:
    """The name of the one that each of DCP's ways to save ends in. At first that was public."""
    return "_save_state_dict" if hasattr(saver, "_save_state_dict") else "save_state_dict"


def dcp_extensions(writer: object) -> object:
    """What a `FileSystemWriter` passes its bytes through, such as a compressor."""
    return getattr(getattr(writer, "transforms", None), "extensions", ())


def metadata_stand_in(module: str, name: str) -> Any:
    """What takes the place of a private name in DCP's metadata, whichever torch wrote that."""
    torch = sys.modules["torch"]
    to_layout: Any = copyreg.dispatch_table[torch.layout](torch.strided)[0]
    return {
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): types.SimpleNamespace,
        ("types", "SimpleNamespace"): types.SimpleNamespace,
        ("torch.serialization", "_get_layout"): to_layout,
        (to_layout.__module__, to_layout.__name__): to_layout,
    }.get((module, name))


def _agent_hosts_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _tcp_store() -> Any:
    store: Any = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store if isinstance(store, sys.modules["torch.distributed"].TCPStore) else None


def _forget_the_lock() -> None:
    global _naming
    _naming = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_lock)
