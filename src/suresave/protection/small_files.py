"""The small jobs around a trainer's large files: folders and pointer files.

Each pauses on a full disk and names its cause, as a save does.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from suresave import events, saving, signals
from suresave.errors import CheckpointError
from suresave.protection.protected_run import Run
from suresave.storage import fault_messages, faults, targets, temporary_files, writer
from suresave.storage.atomic_file import replace_patiently
from suresave.storage.os import system
from suresave.storage.pipeline import plain_file_of
from suresave.storage.reading import Extent, Reader
from suresave.tensors.flat_files import prepare_bytes

_ROOM_FOR_A_CHORE_BYTES = 256 << 10


@signals.transparent
def write_text(run: Run, path: str, text: str, encoding: str) -> None:
    """What `open(path, "w")` would write, but whole or not at all, and on the disk."""
    data = text.replace("\n", os.linesep).encode(encoding)
    with reporting(run):
        target = targets.resolve_path(path)
        shown = run.staged.final_name(path) if run.staged else path
        policy = run.policy(rescues=False)
        saving.write(prepare_bytes(memoryview(data)), replace(target, shown=shown), policy)


def make_folder(run: Run, folder: str, *, is_reported: bool = True) -> None:
    """With its parents. A power cut does not take away the new ones."""
    new, path = [], os.path.abspath(folder)
    while not os.path.exists(path) and path != os.path.dirname(path):
        new.append(path)
        path = os.path.dirname(path)

    def make() -> None:
        os.makedirs(folder, exist_ok=True)
        for made in new:
            system.flush_folder(os.path.dirname(made))

    patiently(run, folder, path, make, is_reported=is_reported)


@signals.transparent
def patiently(
    run: Run, shown: str, folder: str, chore: Callable[[], object], *, is_reported: bool = True
) -> None:
    """Does something that takes little room in `folder`, and waits if there is none."""
    with reporting(run) if is_reported else nullcontext(), naming_the_cause(shown, folder):
        try:
            chore()
        except OSError as error:
            if faults.cause_of(error) not in faults.NO_ROOM:
                raise
            wait_for_room(run, shown, folder, _ROOM_FOR_A_CHORE_BYTES)
            chore()


@contextmanager
def reporting(run: Run) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        run.failed(error)
        raise


@contextmanager
def naming_the_cause(shown: str, folder: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        path = os.path.join(os.path.abspath(folder), os.path.basename(shown))
        why = fault_messages.explain(error, shown, path, _ROOM_FOR_A_CHORE_BYTES)
        message = "\n".join(filter(None, (why.headline, why.facts, why.advice)))
        raise faults.as_checkpoint_error(error, message, shown) from error


@signals.transparent
def wait_for_room(run: Run, shown: str, folder: str, nbytes: int) -> None:
    """The write path knows how to pause, so it gets a file to write."""
    probe = targets.PathTarget(shown, temporary_files.new_path(targets.real_path(folder)))
    filling = prepare_bytes(memoryview(bytes(nbytes)))
    saving.write(
        filling, probe, replace(run.policy(rescues=False, flush=False), may_overwrite=False)
    )
    with suppress(FileNotFoundError):
        os.unlink(probe.path)


def link(run: Run, source: str, pointer: str) -> None:
    """A relative link, or a copy where there are no links."""
    folder = os.path.dirname(os.path.abspath(pointer))
    is_linked = False

    def try_to_link() -> None:
        nonlocal is_linked
        is_linked = _link(source, pointer, folder)

    patiently(run, pointer, folder, try_to_link)
    if not is_linked:
        events.info(
            "file-system",
            f"{pointer} is a copy, as no link can be made there.",
            once=f"no links {folder}",
        )
        copy(run, source, pointer)


@signals.transparent
def copy(run: Run, source: str, pointer: str) -> None:
    with open(source, "rb", buffering=0) as file, reporting(run):
        reader = Reader(file)
        contents = plain_file_of([Extent(reader, 0, reader.nbytes)])
        target = targets.in_place_of_link(pointer)
        outcome = writer.write_file(contents, target, run.policy(rescues=False))
    for message in outcome.warnings:
        events.warning("file-system", message, once=message.replace(pointer, ""))


def _link(source: str, pointer: str, folder: str) -> bool:
    temporary = temporary_files.new_path(folder)
    try:
        os.symlink(os.path.relpath(source, folder), temporary)
    except OSError as error:
        if faults.cause_of(error) in faults.NO_ROOM:
            raise
        return False
    except (NotImplementedError, ValueError):  # no links at all, or another drive
        return False
    try:
        if not os.path.exists(temporary):  # a stand-in that leads nowhere, as on some SMB mounts
            return False
        replace_patiently(temporary, pointer)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    system.flush_folder(folder)
    return True
