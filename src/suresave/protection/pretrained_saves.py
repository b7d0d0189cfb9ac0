"""`save_pretrained` of transformers, diffusers and PEFT, which writes over the old model's files.

It gets a hidden folder to write into instead, and the result is committed. The ranks make no
agreement, as they make none in the libraries: scripts call it on any of them, in any order.
"""

import copy
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch

from suresave import events
from suresave.distributed import coordinator
from suresave.distributed.job_store import poll
from suresave.errors import CheckpointError
from suresave.formats import weight_files
from suresave.policy import rehearsal
from suresave.protection import file_saves, folder_saves, small_files
from suresave.protection.hooking import Call
from suresave.protection.keep.traits import Traits
from suresave.protection.protected_run import Run, Staged
from suresave.storage import (
    atomic_file,
    faults,
    folder_transaction,
    folders,
    room,
    targets,
    temporary_files,
    volumes,
)
from suresave.storage.after_commit import AfterCommit, put_off
from suresave.storage.folder_transaction import NOTES, TrainerTransaction
from suresave.storage.os import system
from suresave.storage.targets import PathTarget
from suresave.tensors import walking

_LIBRARIES = ("transformers", "diffusers", "peft")
_UPLOADS = ("_upload_modified_files", "_upload_folder")
_BARRIER = "barrier_after_gathered_checkpoint_save"  # after which other ranks load the folder
_PEER_SECONDS = 2  # for another rank to begin its save into the same folder
_SURELY_WRITTEN = 0.98  # of a model's parameters
_SET_ASIDE = ".superseded"
_LOADED_FOLDER = "pretrained_model_name_or_path"


@dataclass(frozen=True)
class Contents:
    """What an adapter knows of one call."""

    models: Sequence[torch.nn.Module]
    subfolders: Sequence[str] = ()
    is_adapter: bool = False  # so only a small part of the models is written
    writes: bool = True  # on this rank
    updated: Sequence[str] = ()  # files that the library reads before it writes them


@dataclass
class _Save:
    hidden: str
    before_file: Callable[[PathTarget, int], None] = lambda target, nbytes: None
    is_written: bool = False  # and only the Hub's part is left
    has_warned: bool = False


_current: ContextVar[_Save | None] = ContextVar("pretrained_save", default=None)


def save(run: Run, call: Call, contents: Contents) -> Any:
    given = call["save_directory"]
    folder = os.fspath(given) if targets.is_path(given) else None
    if not (contents.writes and isinstance(folder, str) and _can_be_a_folder(folder)):
        return call.proceed()  # the library has its own words for that
    run = file_saves.own_run.get(run)
    outer, real = run.staged, targets.real_path(folder)
    is_in_place = outer is not None and not outer.folder and outer.holds(os.path.join(real, ""))
    if is_in_place or os.sep + temporary_files.PREFIX in real:  # a part of a larger save
        return _write(run, call, contents, folder)
    target, homes = folder_saves.homes_of(folder)
    with AfterCommit(), _apart(run) as run, run.saving_a_folder() as files:
        if _leaves_it_to_a_peer(call, target, homes):
            return _write_and_drop(run, call, contents, files, target)
        with _putting_off(call, folder):
            result, hub_error = _write_and_commit(run, call, contents, files, target, homes)
    if hub_error is not None:
        raise hub_error
    return result


def before_the_hub(run: Run, call: Call) -> Any:
    """Wraps the first request after the weights. If that fails, a stock save is on the disk."""
    if now := _current.get():
        now.is_written = True
    return call.proceed()


def finish_commits_before(owner: type, name: str) -> None:
    """Hooks the class method that a load calls first with its folder."""
    stock = vars(owner)[name].__func__

    @wraps(stock)
    def hooked(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if targets.is_path(folder := args[0] if args else kwargs.get(_LOADED_FOLDER, "")):
            folder_saves.finish_commits(os.fsdecode(folder))
        return stock(cls, *args, **kwargs)

    setattr(owner, name, classmethod(hooked))


@contextmanager
def replaced(owner: Any, name: str, method: object) -> Iterator[None]:
    """On the instance, which also puts aside a subclass's own method."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = method
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(earlier)


def _write_and_commit(
    run: Run, call: Call, contents: Contents, files: Staged, target: str, homes: list[str]
) -> tuple[Any, Exception | None]:
    folder, result, hub_error = os.fspath(call["save_directory"]), None, None
    old = _old_weights(target, contents)
    old_bytes = sum(folders.tree_bytes(os.path.join(target, name)) for name in old)
    new_bytes = _weight_bytes(call, contents)
    is_tight = bool(old) and not _fits(target, new_bytes or old_bytes)
    if elsewhere := _part_elsewhere(target, contents):
        why: str | None = f"{elsewhere} leads to another place"
    else:
        why = _why_in_place(call, target, homes, new_bytes or old_bytes, is_tight)
    at_risk = _top_names(target, contents, old) if why else []
    with folder_saves.staged(run, target, homes, 1, replaced=at_risk, why_unstaged=why) as new:
        if not files.folder:
            return _write(run, call, contents, folder), None
        now = _Save(os.path.basename(files.folder))
        free_bytes = volumes.free_bytes(new.path) or 0
        if is_tight and new_bytes * _SURELY_WRITTEN <= free_bytes + old_bytes:
            now.before_file = partial(_make_room, run, now, contents, new.path, target)
        try:
            with _writing(now, new.path, folder):
                result = _write(run, call, contents, new.path, seeded_from=target)
        except BaseException as error:
            if now.is_written and isinstance(error, Exception) and not _is_of_the_disk(error):
                hub_error = error
            else:
                if all(path.endswith(NOTES) for path in folders.files_in(new.path)):
                    temporary_files.discard(new.path)  # not worth a failed-save
                raise
        written = [os.path.relpath(path, new.path) for path in folders.files_in(new.path)]
        with small_files.reporting(run), small_files.naming_the_cause(target):
            for name in written:
                if not name.endswith(".safetensors"):  # which is renamed into place
                    atomic_file.writable_status(os.path.join(target, name))
        if call.get("is_main_process") is not False:
            new.stale = _superseded(target, written) + _set_aside(new.path, target, written)
    _warn_of_earlier_files(target, written, new.stale)
    # What else changed in the folder meanwhile, such as a log, is no part of this save.
    files.target = ""
    files.watch(target, is_counted=True)
    for name in written:
        files.traits.setdefault(targets.real_path(os.path.join(target, name)), Traits())
    return result, hub_error


def _write(run: Run, call: Call, contents: Contents, path: str, seeded_from: str = "") -> Any:
    """The library writes its JSON itself, so a pause on a full disk repeats the whole call."""
    given = call["save_directory"]
    changed: dict[str, Any] = {}
    if path != os.fspath(given):
        changed["save_directory"] = path
        if call.get("push_to_hub"):  # by default the repository is named after the folder
            name = os.fspath(given).split(os.sep)[-1]
            changed["kwargs"] = {"repo_id": name, **_more_arguments(call)}

    def attempt() -> Any:
        for name in contents.updated if seeded_from else ():
            with suppress(FileNotFoundError):
                shutil.copyfile(os.path.join(seeded_from, name), os.path.join(path, name))
        if (state := call.get("state_dict")) is not None:  # transformers empties it as it writes
            changed["state_dict"] = copy.copy(state)
        return call.proceed(**changed)

    if not _may_be_collective(call, contents):
        return small_files.patiently(run, path, attempt)
    try:
        return attempt()
    except OSError as error:
        if not faults.as_no_room(error):
            raise
        with small_files.reporting(run), small_files.naming_the_cause(run.final_name(path)):
            raise


def _write_and_drop(run: Run, call: Call, contents: Contents, files: Staged, target: str) -> Any:
    """The call must be made, for its collectives. Its files would only repeat the peer's."""
    home = target if os.path.isdir(target) else os.path.dirname(os.path.abspath(target))
    files.watch(target, is_counted=False)
    files.folder, files.home = temporary_files.new_path(home), target

    def drop_earlier(file: PathTarget, nbytes: int) -> None:
        for path in folders.files_in(files.folder):
            os.unlink(path)

    try:
        with _writing(_Save(os.path.basename(files.folder), drop_earlier), files.folder, target):
            return _write(run, call, contents, files.folder)
    finally:
        temporary_files.discard(files.folder)
        files.traits.clear()


def _leaves_it_to_a_peer(call: Call, target: str, homes: list[str]) -> bool:
    """diffusers and transformers 4 write the weights on every rank, over each other's."""
    is_plain = not (call.get("variant") or call.get("push_to_hub"))
    return call.get("is_main_process") is False and is_plain and _has_a_peer(target, homes)


def _has_a_peer(target: str, homes: list[str]) -> bool:
    def is_being_saved() -> bool:
        found = (each for home in homes for each in temporary_files.found_in(home, "staged"))
        return any(
            os.path.isdir(TrainerTransaction(os.path.abspath(hidden), os.path.abspath(target)).path)
            and not temporary_files.is_abandoned(hidden)
            for hidden in found
        )

    return coordinator.world_size() > 1 and poll(is_being_saved, _PEER_SECONDS)


def _why_in_place(
    call: Call, target: str, homes: list[str], nbytes: int, is_tight: bool
) -> str | None:
    if is_tight and _has_own_writer(call):
        return "there is no room for a second copy"
    ranks = coordinator.world_size()
    is_crowded = (
        ranks > 1 and os.environ.get("RANK", "0") != "0" and not _fits(target, nbytes * ranks)
    )
    if is_crowded and _has_a_peer(target, homes):
        return "several ranks save there, and there is no room for a copy for each"
    return None


def _has_own_writer(call: Call) -> bool:
    """Whether the weights may get to the disk without `before_file`."""
    is_custom = call.get("save_function") not in (None, torch.save)
    return bool(call.get("use_flashpack") or (is_custom and not call.get("safe_serialization")))


def _may_be_collective(call: Call, contents: Contents) -> bool:
    """One rank cannot repeat such a call."""
    if coordinator.world_size() == 1:
        return "torch_xla" in sys.modules  # whose processes need no group
    return _has_own_writer(call) or any(
        getattr(model, "_tp_size", None) or rehearsal.is_sharded(model) for model in contents.models
    )


def _make_room(
    run: Run, now: _Save, contents: Contents, new: str, target: str, file: PathTarget, nbytes: int
) -> None:
    """Deletes the old files that a stock save would be rid of by now, if only that lets it go on.

    That leaves a gap in the old model, and no mix.
    """
    written = [os.path.relpath(path, new) for path in folders.files_in(new)]
    own = os.path.relpath(file.path, targets.real_path(new))
    names = {
        *written,
        *_superseded(target, [*written, own]),
        *([] if file.stock_renames else [own]),
    }
    old = _old_weights(target, contents)
    paths = (os.path.join(target, name) for name in old if name in names)
    doomed = [path for path in paths if not system.is_mapped(os.stat(path))]  # else it frees none
    refusal = room.refusal_of(room.anywhere_in(file.folder), nbytes) if doomed else None
    if refusal is None or not refusal.ends_by_freeing(sum(map(folders.tree_bytes, doomed))):
        return
    if not now.has_warned:
        what = f"The old weights in {target} are deleted as the new ones are written"
        run.warn_of_risk("there is no room for a second copy", what, "loses both")
        now.has_warned = True
        run.make_rescue_copy(target, _top_names(target, contents, old))
    for path in doomed:
        os.unlink(path)


def _set_aside(new: str, target: str, written: list[str]) -> list[str]:
    """Single files that would be loaded in place of the new shards. They stay, by another name."""
    renamed = []
    for part, names in _by_folder(written).items():
        for name in weight_files.left_whole(names, folders.names_in(os.path.join(target, part))):
            # One that keeps its name is thus out of the way while the index moves in.
            suffix = _SET_ASIDE if weight_files.prefers_whole(name) else ""
            with suppress(OSError):  # without links it stays, and gets a warning
                os.link(os.path.join(target, part, name), os.path.join(new, part, name + suffix))
                renamed += [os.path.join(part, name)] if suffix else []
    return renamed


def _warn_of_earlier_files(target: str, written: list[str], stale: list[str]) -> None:
    for part, names in _by_folder(written).items():
        gone = [name for folder, name in map(os.path.split, stale) if folder == part]
        present = folders.names_in(os.path.join(target, part))
        for name in weight_files.left_whole(names, gone):
            old = os.path.join(target, part, name)
            words = f"{old} was of an earlier save, and from_pretrained would have taken it in "
            words += f"place of the new shards. It is renamed to {name}{_SET_ASIDE}."
            events.warning("remark", words, once=f"superseded {old}", path=old)
        for name in weight_files.shadowing(names, present):
            old = os.path.join(target, part, name)
            words = f"from_pretrained prefers {old}, which this save did not write, to the new "
            words += "weights. If it is of an earlier model, move it away."
            events.warning("remark", words, once=f"shadowing {old}", path=old)


def _superseded(target: str, written: list[str]) -> list[str]:
    return [
        os.path.join(part, name)
        for part, names in _by_folder(written).items()
        for name in weight_files.superseded(names, folders.names_in(os.path.join(target, part)))
        if os.path.isfile(os.path.join(target, part, name))
    ]


def _by_folder(relative_paths: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for part, name in map(os.path.split, relative_paths):
        found.setdefault(part, []).append(name)
    return found


def _old_weights(target: str, contents: Contents) -> list[str]:
    return [
        os.path.join(part, name)
        for part in ("", *contents.subfolders)
        for name in folders.names_in(os.path.join(target, part))
        if weight_files.holds_weights(name) and os.path.isfile(os.path.join(target, part, name))
    ]


def _top_names(target: str, contents: Contents, old_weights: list[str]) -> list[str]:
    """What a copy of the old model needs."""
    parts = {*contents.subfolders, *old_weights}
    return [
        n for n in folders.names_in(target) if old_weights and (n in parts or n.endswith(NOTES))
    ]


def _weight_bytes(call: Call, contents: Contents) -> int:
    """At least so many will be written. 0 if that is not known."""
    if contents.is_adapter:
        return 0
    if isinstance(state := call.get("state_dict"), Mapping):
        tensors = filter(torch.is_tensor, state.values())
        untied = {(walking.data_identity(each), each.storage_offset()): each for each in tensors}
        return walking.tensor_bytes(list(untied.values()))
    return walking.tensor_bytes([list(model.parameters()) for model in contents.models])


def _fits(target: str, nbytes: int) -> bool:
    place = room.anywhere_in(volumes.nearest_folder(os.path.abspath(target)))
    refusal = room.refusal_of(place, nbytes + nbytes // 50 + room.SMALL_FILES_BYTES)
    return refusal is None or refusal.cause not in faults.NO_ROOM


def _can_be_a_folder(folder: str) -> bool:
    if not folder or "\0" in folder or targets.is_url(folder):
        return False
    path = os.path.abspath(folder)
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return os.path.isdir(path) and (os.path.isdir(folder) or os.access(path, os.W_OK))


def _part_elsewhere(target: str, contents: Contents) -> str | None:
    """One that a stock save writes through, and that a rename would replace or cannot reach."""
    for name in _old_weights(target, contents):
        if name.endswith(".bin") and os.path.islink(path := os.path.join(target, name)):
            return path
    for path in filter(os.path.isdir, (os.path.join(target, name) for name in contents.subfolders)):
        try:
            folder_transaction.require_one_mount(target, path)
        except OSError:
            return path
    return None


def _is_of_the_disk(error: Exception) -> bool:
    return isinstance(error, CheckpointError) or faults.as_no_room(error) is not None


def _more_arguments(call: Call) -> dict[str, Any]:
    more = call.get("kwargs")
    return more if isinstance(more, dict) else {}


@contextmanager
def _apart(run: Run) -> Iterator[Run]:
    """A hook or a thread may save a model while a trainer is saving another folder."""
    token = file_saves.own_run.set(twin := folder_saves.with_its_own_folder(run))
    try:
        yield twin
    finally:
        file_saves.own_run.reset(token)


@contextmanager
def _putting_off(call: Call, folder: str) -> Iterator[None]:
    """What the call does with the finished folder waits for the commit."""
    saver, names = call["self"], [_BARRIER] * (coordinator.world_size() > 1)
    before: dict[str, float] = {}

    def later(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], str):  # the folder to upload
            args = (folder, *(before if type(each) is dict else each for each in args[1:]))
        put_off(partial(method, *args, **kwargs))

    if call.get("push_to_hub"):
        names += _UPLOADS
        for name in folders.names_in(folder):
            with suppress(OSError):  # transformers uploads what is newer than this
                before[name] = os.path.getmtime(os.path.join(folder, name))
    with ExitStack() as stack:
        for name in filter(partial(hasattr, type(saver)), names):
            stack.enter_context(replaced(saver, name, partial(later, getattr(saver, name))))
        yield


@contextmanager
def _writing(now: _Save, hidden: str, folder: str) -> Iterator[None]:
    """The libraries log where they write, which must not be a name that is gone afterwards."""

    def name_the_folder(record: logging.LogRecord) -> bool:
        if isinstance(record.msg, str):
            record.msg = record.msg.replace(hidden, folder.rstrip(os.sep))
        return True

    def before_file(file: PathTarget, nbytes: int) -> None:
        if now.hidden in file.path:
            now.before_file(file, nbytes)

    known = list(logging.root.manager.loggerDict.items())
    loggers = [e for n, e in known if n.startswith(_LIBRARIES) and isinstance(e, logging.Logger)]
    token, other_token = _current.set(now), file_saves.before_file.set(before_file)
    for logger in loggers:
        logger.addFilter(name_the_folder)
    try:
        yield
    finally:
        _current.reset(token)
        file_saves.before_file.reset(other_token)
        for logger in loggers:
            logger.removeFilter(name_the_folder)
