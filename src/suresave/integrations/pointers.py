"""Moves a `latest` link in one step, or replaces the copy that stands in for one."""

import os
from contextlib import suppress

from suresave import signals
from suresave.formats.extents import Extent
from suresave.integrations import chores
from suresave.integrations.run import Run
from suresave.repair.copying import plain_file_of
from suresave.storage import delivery, faults, targets, temporaries
from suresave.storage.reading import Reader
from suresave.storage.replacement import replace_patiently
from suresave.storage.system import system


def link(run: Run, source: str, pointer: str) -> None:
    """A relative link, or a copy where there are no links."""
    folder = os.path.dirname(os.path.abspath(pointer))
    is_linked = False

    def try_to_link() -> None:
        nonlocal is_linked
        is_linked = _link(source, pointer, folder)

    chores.patiently(run, pointer, folder, try_to_link)
    if not is_linked:
        run.tell_once(f"no links {folder}", f"{pointer} is a copy, as no link can be made there.")
        copy(run, source, pointer)


@signals.transparent
def copy(run: Run, source: str, pointer: str) -> None:
    with open(source, "rb", buffering=0) as file, chores.reporting(run):
        reader = Reader(file)
        contents = plain_file_of([Extent(reader, 0, reader.nbytes)])
        target = targets.in_place_of_link(pointer)
        outcome = delivery.deliver(contents, target, run.policy(rescues=False))
    for message in outcome.warnings:
        run.warn_once(message.replace(pointer, ""), message)


def _link(source: str, pointer: str, folder: str) -> bool:
    temporary = temporaries.new_path(folder)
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
