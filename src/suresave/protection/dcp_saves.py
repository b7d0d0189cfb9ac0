"""A program's saves and loads through `torch.distributed.checkpoint`: which can be protected.

This file is imported with torch. What needs all of torch is imported on use.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from suresave.distributed import internals
from suresave.errors import CheckpointError
from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.protection import hooking, save_holds
from suresave.protection.hooking import Call, Seam
from suresave.protection.protected_run import Run
from suresave.protection.save_holds import SaveHold
from suresave.storage import targets, temporary_files

_PACKAGE = "torch.distributed.checkpoint"
_ARGUMENTS = (
    "state_dict", "storage_writer", "process_group", "coordinator_rank", "no_dist", "planner",
)  # fmt: skip
# Of its FileSystemWriter. Any other may change the format.
_OPTIONS = {
    "path", "single_file_per_rank", "sync_files", "thread_count", "per_thread_copy_ahead",
    "cache_staged_state_dict", "overwrite", "_extensions", "serialization_format",
}  # fmt: skip
_REPLACED_METHODS = ("prepare_local_plan", "write_data", "finish")
_FORMAT_VERSION = "1.0.0"
_NO_COLLECTIVES = "with use_collectives=False the ranks cannot agree on one outcome"


def patch(package: ModuleType, run: Run) -> list[tuple[Seam, Callable[[Run, Call], Any]]]:
    saver = hooking.part_of(package, "state_dict_saver")
    hooks: list[tuple[Seam, Callable[[Run, Call], Any]]] = [
        (hooking.find(package.FileSystemReader, "read_metadata", "self"), _read_metadata)
    ]
    if hasattr(saver, "async_save"):
        hooks.append((hooking.find(saver, "async_save", "state_dict"), _async_save))
    try:
        return [*hooks, (_find_save(package, saver), _save)]
    except hooking.UnknownVersion as why:
        reason = f"this version of {_PACKAGE} is not known ({why})"
    for name in {"save", "save_state_dict"} & vars(saver).keys():
        hooks.append((hooking.find(saver, name, "state_dict"), partial(_pass_through, reason)))
    return hooks


def is_nested(run: Run, folder: object) -> bool:
    """Whether it is a part of a trainer's checkpoint, which is old or new as a whole."""
    if not isinstance(folder, (str, os.PathLike)) or targets.is_url(os.fspath(folder)):
        return False
    path, outer = targets.real_path(os.fspath(folder)), run.staged
    # By its name, as the writer may be another process than the trainer.
    if any(temporary_files.is_of_kind(part, "staged") for part in path.split(os.sep)):
        return True
    return outer is not None and not outer.folder and outer.holds(os.path.join(path, ""))


def _find_save(package: ModuleType, saver: ModuleType) -> Seam:
    name = internals.dcp_save_function(saver)
    seam = hooking.find(saver, name, *_ARGUMENTS)
    if name == "save_state_dict" and hasattr(saver, "save"):  # which would not come this way
        raise hooking.UnknownVersion("its save works in another way")
    if seam.signature.parameters.keys() - {*_ARGUMENTS, "use_collectives"}:
        raise hooking.UnknownVersion(f"its {name} takes other arguments")
    if inspect.signature(package.FileSystemWriter).parameters.keys() - _OPTIONS:
        raise hooking.UnknownVersion("its FileSystemWriter takes other arguments")
    filesystem = hooking.part_of(package, "filesystem")
    if (version := getattr(filesystem, "CURRENT_DCP_VERSION", _FORMAT_VERSION)) != _FORMAT_VERSION:
        raise hooking.UnknownVersion(f"its format is {version}")
    return seam


def _save(run: Run, call: Call) -> Any:
    with save_holds.holding(_name_of(call)):
        return _save_if_known(run, call)


def _save_if_known(run: Run, call: Call) -> Any:
    from suresave.protection import dcp_folder

    theirs, (rank, size) = call["storage_writer"], _place_in_group(call)
    if call.get("use_collectives") is False and size > 1:
        return _pass_through(_NO_COLLECTIVES, run, call)
    planner, reason = call["planner"], _why_not(theirs)
    if planner is None:
        planner = sys.modules[_PACKAGE].DefaultSavePlanner()
    with ExitStack() as staging:
        if reason is None:
            writer: Any = dcp_folder.FolderWriter(run, theirs, rank, staging)
        elif is_nested(run, getattr(theirs, "path", None)):
            return call.proceed()
        else:
            writer = dcp_folder.ForeignWriter(run, theirs, reason)
        try:
            return call.proceed(storage_writer=writer, planner=dcp_folder.Relay(planner, writer))
        except sys.modules[_PACKAGE].CheckpointException as failure:
            errors = (error for error, _ in failure.failures.values())
            ours = next((each for each in errors if isinstance(each, CheckpointError)), None)
            if ours is not None and (size == 1 or rank == call["coordinator_rank"]):
                run.failed(ours)
            raise


def _async_save(run: Run, call: Call) -> Any:
    with suppress(ImportError):  # of a DCP that is not known, whose saves do not need it
        import_module("suresave.protection.dcp_folder")  # not on its thread, while a loader forks
    with save_holds.holding(_name_of(call)):
        response = call.proceed()
        written, hold = getattr(response, "upload_completion", response), SaveHold(_name_of(call))
        written.add_done_callback(lambda _: hold.release())
    if is_nested(run, _folder_of(call)):  # the trainer is about to rename its folder
        written.result()
    return response


def _read_metadata(run: Run, call: Call) -> Any:
    from suresave.protection import folder_saves

    folder = getattr(call["self"], "path", None)
    if isinstance(folder, os.PathLike):
        folder_saves.finish_commits(os.fspath(folder))
    return call.proceed()


def _why_not(writer: Any) -> str | None:
    kind, filesystem = type(writer), sys.modules[f"{_PACKAGE}.filesystem"]
    own_system = getattr(filesystem, "FileSystem", type(None))
    if targets.is_url(str(getattr(writer, "path", ""))):
        return "its target is a URL"
    if kind is not filesystem.FileSystemWriter:
        return f"DCP was given another storage writer, {kind.__name__}"
    if type(getattr(writer, "fs", None)) is not own_system or any(
        getattr(getattr(writer, name), "__globals__", None) is not vars(filesystem)
        for name in _REPLACED_METHODS
    ):
        return "the program has replaced a part of DCP's FileSystemWriter"
    if internals.dcp_extensions(writer):
        return "DCP's writer was given extensions"
    if getattr(getattr(writer, "serialization_format", None), "name", "TORCH_SAVE") != "TORCH_SAVE":
        return f"DCP's writer was told to write {writer.serialization_format.value}"
    return None


def _pass_through(reason: str, run: Run, call: Call) -> Any:
    if is_nested(run, _folder_of(call)):
        return call.proceed()
    nbytes, (rank, size) = _whole_bytes(call["state_dict"]), _place_in_group(call)
    try:
        if size > 1 and nbytes < CHECKPOINT_FROM_BYTES:  # another rank may have more, and fail
            run.refuse_if_strict(f"The save would pass through unprotected: {reason}.")
        elif rank == 0 or run.settings.strict:
            run.passed_through(nbytes, reason)
    except CheckpointError as error:
        failures = {rank: (error, traceback.extract_tb(error.__traceback__))}
        raise sys.modules[_PACKAGE].CheckpointException("plan", failures) from None
    with save_holds.holding(_name_of(call)):
        return call.proceed()


def _whole_bytes(state: object) -> int:
    """Without the ranks' plans: a sharded tensor has the whole one's shape."""
    from suresave.distributed.dcp_items import values_bytes
    from suresave.tensors import walking

    return sum(
        values_bytes(each.size(), each.dtype)
        for _, each in walking.tensors_in(state)
        if isinstance(each, sys.modules["torch"].Tensor)
    )


def _folder_of(call: Call) -> object:
    return call.get("checkpoint_id") or getattr(call.get("storage_writer"), "path", None)


def _name_of(call: Call) -> str | None:
    folder = _folder_of(call)
    return os.fspath(folder) if isinstance(folder, (str, os.PathLike)) else None


def _place_in_group(call: Call) -> tuple[int, int]:
    """This rank's number among those that save together, and how many they are."""
    distributed, group = sys.modules["torch.distributed"], call.get("process_group")
    if call.get("no_dist") or not (distributed.is_available() and distributed.is_initialized()):
        return 0, 1
    return distributed.get_rank(group), distributed.get_world_size(group)
