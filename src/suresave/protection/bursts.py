"""The short way for a file in a burst, for which the write path costs more than all the rest.

`Run.is_part_of_burst` says which files those are. They are planned and checked as any other.
"""

from suresave.events import CHECKPOINT_FROM_BYTES
from suresave.storage import atomic_file, background
from suresave.storage.buffers import Buffer
from suresave.storage.pipeline import Contents
from suresave.storage.targets import PathTarget

_idle_buffers: list[Buffer] = []  # mapping one for each file would take as long as filling it


def try_to_write(contents: Contents, target: PathTarget) -> bool:
    """False if nothing was done, and the file is left to the write path."""
    background.wait_for_jobs(target.path)
    try:
        buffer = _idle_buffers.pop()
    except IndexError:
        buffer = Buffer(CHECKPOINT_FROM_BYTES)

    def as_one_chunk() -> memoryview:
        chunk = contents.chunk(0, contents.nbytes, lambda: buffer)
        if framer := contents.new_framer():
            framer.seal(0, chunk, framer.prepare(0, chunk))
        return chunk

    is_written = atomic_file.try_to_create(target, as_one_chunk)
    _idle_buffers.append(buffer)  # not after an error: a device may still be copying into it
    return is_written
