"""Has a trainer write a checkpoint folder under a hidden name, and commits it for all ranks."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from suresave import events
from suresave.distributed import joinable_save
from suresave.distributed.joinable_save import JoinableSaves
from suresave.errors import CheckpointError
from suresave.protection import background_saves, pending, small_files
from suresave.protection.protected_run import Run
from suresave.storage import faults, folder_transaction, folders, room
from suresave.storage.folder_transaction import TrainerTransaction
from suresave.storage.os import system

_ADDED_CHARACTERS = 80  # to a path, by the hidden name and by a file's own
_WRITES_AFTER_RETURNING = ("Nebula", "Decoupled", "DataStates")  # DeepSpeed's checkpoint engines

# Those of failed saves, into which another rank may have gone on writing.
_leftovers: list[TrainerTransaction] = []


@dataclass
class Folder:
    path: str  # to write into
    absent_ranks: list[int] = field(default_factory=list)  # known to rank 0, after the commit
    stale: list[str] = field(default_factory=list)  # names in the target that go with the commit
    by_pointer: Callable[[str], None] | None = None  # see `TrainerTransaction.commit`
    saves: JoinableSaves = field(default_factory=JoinableSaves)


def why_not(ranks: int, device: Any, engines: Sequence[Any]) -> str | None:
    """What rules out staging for a whole job. All ranks come to the same answer."""
    if device.type == "xla" or ranks > joinable_save.enrol().size:
        return "its ranks share no torch.distributed store"
    writers = (type(getattr(engine, "checkpoint_engine", None)).__name__ for engine in engines)
    if any(writer.startswith(_WRITES_AFTER_RETURNING) for writer in writers):
        return "DeepSpeed writes it in the background"
    return None


def homes_of(folder: str) -> tuple[str, list[str]]:
    """The folder that a new one must take the place of, and where that may be staged."""
    tidy = os.path.normpath(folder)
    is_plain = os.path.basename(tidy) not in (os.curdir, os.pardir) and not os.path.islink(tidy)
    target = tidy if is_plain and os.pardir not in Path(folder).parts else os.path.realpath(folder)
    return target, [os.path.dirname(target) or os.curdir, target]


def with_its_own_folder(run: Run) -> Run:
    """The same run, for a folder that may be unfinished at the same time as another."""
    twin = copy.copy(run)
    twin.staged, twin.pending_flaw = None, ""
    return twin


def finish_commits(folder: str) -> None:
    """Before a load from `folder`, which may also be a part of the checkpoint that was saved."""
    if os.path.isdir(folder):
        real = Path(os.path.realpath(folder))
        for home in (real.parent.parent, real.parent, real):
            with suppress(OSError):  # the load itself will say what it lacks
                folder_transaction.finish_commits(str(home))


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
    saves = joinable_save.enrol() if ranks > 1 and not why_unstaged else JoinableSaves()
    with run.saving_a_folder() as files:
        is_first = saves.is_leader and os.environ.get("RANK", "0") == "0"
        files.watch(target, is_counted=is_first if why_unstaged else saves.is_leader)
        create = partial(_create, run, target, homes, replaced, why_unstaged)
        staging = saves.join(os.path.abspath(target), create)
        if not saves.is_member:  # it saves alone, or elsewhere
            yield Folder(target)
            return
        folder, transaction = Folder(target, saves=saves), None
        with ExitStack() as stack:
            if staging is not None:
                transaction = TrainerTransaction(staging, os.path.abspath(target))
                home = next(h for h in homes if transaction.home == os.path.abspath(h))
                files.folder, files.home, folder.path = staging, home, transaction.path
                stack.enter_context(transaction.marked_live())
                _record(transaction, has_failed=False)
            try:
                yield folder
                folder.absent_ranks = saves.finish(all_write=all_write)
                # A rank on a disk that rank 0 does not see finds its hidden folder still there.
                saves.commit(
                    lambda: _commit(run, transaction, target, folder),
                    lambda: _commit(run, transaction and transaction.claim(), target, folder),
                )
            except BaseException as error:
                is_last = saves.fail(error)
                stack.close()
                # A rename under a rank that is still writing would cost that rank's file.
                if transaction is not None and is_last:
                    transaction.abort()
                elif transaction is not None:
                    _leftovers.append(transaction)
                    _record(transaction, has_failed=True)
                raise


@contextmanager
def finishing_in_background(
    run: Run,
    staging: AbstractContextManager[Folder],
    after_commit: Callable[[Folder], None],
    rotated: Sequence[str],
) -> Iterator[Folder]:
    """Surrounds `staged` with `all_write`. Under `--background` the block's saves return early.

    The commit then waits in their queue, and so does `after_commit`, which may delete `rotated`.
    """
    is_outermost = run.staged is None and not pending.is_own_call()
    with ExitStack() as stack:
        folder, files, claim = stack.enter_context(staging), run.staged, None
        assert files is not None
        if is_outermost and files.folder and background_saves.is_possible():
            files.may_queue = True
            try:
                yield folder
                # A late rank may look at the folder on its way here, and wait for the claim.
                folder.saves.wait_for_the_late(all_write=True)
            except BaseException:
                background_saves.wait()
                raise
            finally:
                files.may_queue = False
            paths = [files.target, *rotated]
            claim = background_saves.claim("checkpoint", paths, is_shared=folder.saves.is_leader)
        else:
            yield folder
        if claim is not None:
            background_saves.after(claim, stack.pop_all(), partial(after_commit, folder))
            return
        background_saves.finish()
    after_commit(folder)


def _create(
    run: Run, target: str, homes: Sequence[str], replaced: Sequence[str], reason: str | None
) -> str | None:
    while _leftovers:
        _leftovers.pop().abort()
    replaced_bytes = sum(folders.tree_bytes(os.path.join(target, name)) for name in replaced)
    for home in map(os.path.abspath, () if reason else homes):
        folder_transaction.recover(home)
        refusal = replaced_bytes and room.refusal_of(room.anywhere_in(target), replaced_bytes)
        if refusal and refusal.cause in faults.NO_ROOM:
            reason = "there is no room for a second copy"
            break
        longest = os.path.join(os.path.abspath(target), "x" * _ADDED_CHARACTERS)
        if system.native_path(longest) != longest:
            reason = "its path is near the length that Windows allows"
            break
        try:
            begin = partial(TrainerTransaction.begin, home, target)
            return small_files.patiently(run, target, begin).hidden
        except CheckpointError:
            raise
        except OSError as error:
            reason = f"no folder can be renamed into its place ({error.strerror})"
    loss = "leaves old and new files mixed" if replaced else "leaves that folder incomplete"
    run.warn_of_risk(str(reason), f"{target} is written file by file", loss)
    if replaced and run.staged is not None and run.staged.is_counted:
        run.make_rescue_copy(target, replaced)
    return None


def _commit(run: Run, transaction: TrainerTransaction | None, target: str, folder: Folder) -> None:
    def warn() -> None:
        run.warn_of_risk(
            "the folder that is there cannot be swapped in one step",
            f"The new files of {target} are moved in one by one",
            "leaves the folder incomplete, until the next save or load under suresave",
            has_rescue_copy=False,
        )

    if transaction is not None:
        with small_files.reporting(run), small_files.naming_the_cause(target):
            commit = partial(transaction.commit, warn, folder.stale, folder.by_pointer)
            small_files.patiently(run, target, commit)


def _record(transaction: TrainerTransaction, *, has_failed: bool) -> None:
    """For the launcher, which outlives all ranks."""
    relative = os.path.relpath(transaction.path, transaction.hidden)
    events.record("staging", path=transaction.hidden, relative=relative, has_failed=has_failed)
