"""The small jobs around a trainer's large files: folders, pointer files and links.

Each is whole or not at all, pauses on a full disk and names its cause, as a save does.
"""

import io
import locale
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from suresave import events, signals
from suresave.errors import CheckpointError
from suresave.protection.protected_run import Run
from suresave.storage import fault_messages, faults, folders, room, targets, volumes, writer
from suresave.storage.atomic_file import AtomicFile
from suresave.storage.pipeline import contents_of, plain_file_of
from suresave.storage.retries import Result


@signals.transparent
def write_text(run: Run, path: str, text: str, encoding: str = "") -> None:
    """What `open(path, "w", encoding=encoding)` would write."""
    data = text.replace("\n", os.linesep).encode(encoding or locale.getpreferredencoding(False))
    with reporting(run):
        target = replace(targets.resolve_path(path), shown=run.final_name(path))
        writer.write_file(plain_file_of([data]), target, run.policy(rescues=False))


@contextmanager
def open_text(run: Run, path: str) -> Iterator[io.StringIO]:
    """In place of `with open(path, "w")`. The text is kept, so that a pause can write it again."""
    yield (text := io.StringIO())
    write_text(run, path, text.getvalue())


def make_folder(run: Run, folder: str) -> None:
    with reporting(run), naming_the_cause(folder):
        patiently(run, folder, lambda: folders.create(folder))


def link(run: Run, source: str, pointer: str) -> None:
    """A relative link, or a copy where there are no links."""
    with reporting(run), naming_the_cause(pointer):
        is_linked = patiently(run, pointer, lambda: _link(source, pointer))
    if not is_linked:
        words = f"{pointer} is a copy, as no link can be made there."
        events.info(
            "file-system", words, once=f"no links {os.path.dirname(os.path.abspath(pointer))}"
        )
        copy(run, source, pointer)


@signals.transparent
def copy(run: Run, source: str, pointer: str) -> None:
    with contents_of(source) as contents, reporting(run):
        target = targets.in_place_of_link(pointer)
        warn_of(writer.write_file(contents, target, run.policy(rescues=False)))


def warn_of(outcome: writer.Outcome) -> None:
    for topic, message in outcome.warnings.items():
        events.warning("file-system", message, once=topic)


@signals.transparent
def patiently(run: Run, path: str, write: Callable[[], Result]) -> Result:
    """Repeats a write of something small at `path`, each time that there may be room."""
    with reporting(run):
        return room.patiently(write, run.final_name(path), path, run.policy())


@contextmanager
def reporting(run: Run) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        run.failed(error)
        raise


def naming_the_cause(shown: str) -> AbstractContextManager[None]:
    folder = volumes.nearest_folder(os.path.dirname(os.path.abspath(shown)))
    path = os.path.join(folder, os.path.basename(shown))
    return fault_messages.naming_the_cause(shown, path, room.SMALL_FILES_BYTES)


def _link(source: str, pointer: str) -> bool:
    with AtomicFile(targets.in_place_of_link(pointer)) as file:
        path = file.path_to_write()
        try:
            os.symlink(os.path.relpath(source, os.path.dirname(os.path.abspath(pointer))), path)
        except OSError as error:
            if faults.as_no_room(error):
                raise
            return False
        except (NotImplementedError, ValueError):  # no links at all, or another drive
            return False
        if not os.path.exists(path):  # a stand-in that leads nowhere, as on some SMB mounts
            return False
        file.commit()
    return True
