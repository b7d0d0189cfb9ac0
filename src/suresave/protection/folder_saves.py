"""Has a trainer write a checkpoint folder under a hidden name, and commits it for all ranks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from suresave import events
from suresave.distributed.party import Party, current_party
from suresave.errors import CheckpointError
from suresave.protection import retiring, small_files
from suresave.protection.protected_run import Run
from suresave.storage import failed_saves, faults, folders, targets
from suresave.storage.os import system

Result = TypeVar("Result")

# From a config to a large tokenizer: the files that a trainer writes without torch.
_OWN_FILE_BYTES = (256 << 10, 4 << 20, 48 << 20)
_ADDED_CHARACTERS = 80  # to a path, by the hidden name and by a file's own
_NO_ROOM_WORDS = ("os error 28", "os error 112", "os error 122")  # from Rust, without an errno
_WRITES_AFTER_RETURNING = ("Nebula", "Decoupled", "DataStates")  # DeepSpeed's checkpoint engines

# Those of failed saves, into which another rank may have gone on writing.
_leftovers: list[tuple[str, str]] = []


@dataclass
class Folder:
    path: str  # to write into
    absent_ranks: list[int] = field(default_factory=list)  # known to rank 0, after the commit


def why_not(ranks: int, device: Any, engines: Sequence[Any]) -> str | None:
    """What rules out staging for a whole job. All ranks come to the same answer."""
    if device.type == "xla" or ranks > current_party().size:
        return "its ranks share no torch.distributed store"
    writers = (type(getattr(engine, "checkpoint_engine", None)).__name__ for engine in engines)
    if any(writer.startswith(_WRITES_AFTER_RETURNING) for writer in writers):
        return "DeepSpeed writes it in the background"
    return None


@contextmanager
def staged(
    run: Run,
    target: str,
    homes: Sequence[str],
    ranks: int,
    *,
    replaced: Sequence[str] = (),
    all_write: bool = False,
    why_unstaged: str | None = None,
) -> Iterator[Folder]:
    """Yields the folder to write in place of `target`, which at worst is `target` itself.

    The hidden folder goes into the first of `homes` that will do. `replaced` names what `target`
    holds of an earlier save. After the block, all who take part have their files on the disk.
    """
    party = current_party() if ranks > 1 and not why_unstaged else Party()
    with run.saving_a_folder() as files:
        is_first = party.is_leader and os.environ.get("RANK", "0") == "0"
        files.watch(target, is_counted=is_first if why_unstaged else party.is_leader)
        create = partial(_create, run, target, homes, replaced, why_unstaged)
        staging = party.join(os.path.abspath(target), create)
        if not party.is_member:  # it saves alone, or elsewhere
            yield Folder(target)
            return
        folder, relative = Folder(target), ""
        with ExitStack() as stack:
            if staging is not None:
                home = next(h for h in homes if os.path.dirname(staging) == os.path.abspath(h))
                relative, files.folder, files.home = os.path.relpath(target, home), staging, home
                folder.path = os.path.normpath(os.path.join(staging, relative))
                stack.enter_context(folders.marked_live(staging))
                events.record("staging", path=staging, relative=relative, has_failed=False)
            try:
                yield folder
                folder.absent_ranks = party.finish(all_write=all_write)
                _commit(run, party, staging, relative, target)
            except BaseException as error:
                is_last = party.fail(error)
                stack.close()
                if staging is not None:
                    _keep(run, staging, relative, is_last)
                raise


def with_room(run: Run, path: str, write: Callable[[], Result]) -> Result:
    """Repeats a trainer's own writing of small files to `path`, each time that there is room."""
    shown = run.staged.final_name(path) if run.staged else path
    for nbytes in _OWN_FILE_BYTES:
        try:
            return write()
        except Exception as error:
            if not _is_for_want_of_room(error):
                raise
        _wait_for_room(run, shown, path, nbytes)
    return write()


def _create(
    run: Run, target: str, homes: Sequence[str], replaced: Sequence[str], reason: str | None
) -> str | None:
    while _leftovers:
        _keep(run, *_leftovers.pop(), True)
    replaced_bytes = sum(folders.tree_bytes(os.path.join(target, name)) for name in replaced)
    for home in map(os.path.abspath, () if reason else homes):
        failed_saves.recover(home)
        if replaced_bytes and retiring.why_no_room(target, replaced_bytes):
            reason = "there is no room for a second copy"
            break
        longest = os.path.join(os.path.abspath(target), "x" * _ADDED_CHARACTERS)
        if system.native_path(longest) != longest:
            reason = "its path is near the length that Windows allows"
            break
        try:
            create = partial(folders.create_staging, home, os.path.relpath(target, home))
            return with_room(run, target, create)
        except CheckpointError:
            raise
        except OSError as error:
            reason = f"no folder can be renamed into its place ({error.strerror})"
    run.warn_of_risk(
        str(reason), f"{target} is written file by file", "leaves that folder incomplete"
    )
    if replaced and run.staged is not None and run.staged.is_counted:
        run.bridge(target, replaced)
    return None


def _commit(run: Run, party: Party, staging: str | None, relative: str, target: str) -> None:
    def warn() -> None:
        run.warn_of_risk(
            "the folder that is there cannot be swapped in one step",
            f"The new files of {target} are moved in one by one",
            "leaves old and new ones mixed, until the next save or load under suresave",
            is_bridged=False,
        )

    def move_in(folder: str | None) -> None:
        def chore() -> None:
            assert folder is not None
            folders.flush_tree(folder)
            folders.commit(folder, relative, warn)
            failed_saves.note_commit(os.path.dirname(folder))

        if folder is not None:
            small_files.patiently(run, target, os.path.dirname(folder), chore)

    # A rank on a disk that rank 0 does not see finds its staging folder still there.
    party.commit(lambda: move_in(staging), lambda: move_in(staging and folders.claim(staging)))


def _keep(run: Run, staging: str, relative: str, is_last: bool) -> None:
    """Renaming the folder under a rank that is still writing would cost that rank's file."""
    if not is_last:
        _leftovers.append((staging, relative))
        events.record("staging", path=staging, relative=relative, has_failed=True)
    elif (own := folders.claim(staging)) and (kept := failed_saves.keep_staged(own, relative)):
        events.error("left-over", failed_saves.describe(kept))


def _is_for_want_of_room(error: Exception) -> bool:
    if isinstance(error, CheckpointError):  # which has waited already
        return False
    if isinstance(error, OSError) and faults.cause_of(error) in faults.NO_ROOM:
        return True
    return any(f"({words})" in str(error) for words in _NO_ROOM_WORDS)


def _wait_for_room(run: Run, shown: str, path: str, nbytes: int) -> None:
    folder = targets.real_path(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    with small_files.reporting(run):
        small_files.wait_for_room(run, shown, folder, nbytes)
