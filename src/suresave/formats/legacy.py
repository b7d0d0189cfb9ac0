"""The formats that torch.save wrote before 1.6.

The later one is five pickles, then each storage's bytes. The first, from before 2017, is a tar
file, which suresave only recognises.
"""

import struct
import tarfile
from dataclasses import dataclass

from suresave import phrasing
from suresave.errors import BadFileError, TruncatedFileError
from suresave.formats.pickle_reader import Pickle, read_pickle
from suresave.storage.reading import Extent, Reader

_PROTOCOL_VERSION = 1001
_ELEMENT_COUNT = struct.Struct("<q")
_TAR_MEMBERS = ("sys_info", "pickle", "tensors", "storages")
_MOST_TAR_HEADERS = 16  # each of the four members may have further headers before it


@dataclass(frozen=True)
class Layout:
    offsets: dict[str, int]  # of each storage's data, by key, whether or not the file reaches it
    misplaced: set[str]  # the storages that do not lie between the right counts
    nbytes: int


def read_contents(reader: Reader) -> tuple[Pickle, int]:
    """The pickle of the saved object, and the offset after it."""
    contents = _pickle_at(reader, offset := object_offset(reader))
    return contents, offset + contents.nbytes


def object_offset(reader: Reader) -> int:
    """Where the pickle of the saved object starts."""
    pickles = []
    offset = 0
    for _ in ("magic number", "protocol version", "system"):
        pickles.append(_pickle_at(reader, offset))
        offset += pickles[-1].nbytes
    if pickles[1].root != _PROTOCOL_VERSION:
        raise BadFileError("corrupt-file", "The version number at its start is damaged.")
    return offset


def read_layout(reader: Reader, contents: Pickle, offset: int) -> Layout:
    """Where the storages lie. `offset` is that of the list of their keys."""
    listed = _pickle_at(reader, offset)
    keys = listed.root
    if not (
        type(keys) is list
        and len(keys) == len(contents.storages)
        and all(isinstance(key, str) for key in keys)
        and set(keys) == set(contents.storages)
    ):
        raise BadFileError("corrupt-file", "Its list of storages does not match its tensors.")
    offset += listed.nbytes
    offsets: dict[str, int] = {}
    misplaced = set()
    for index, key in enumerate(keys):
        storage = contents.storages[key]
        count = reader.read(offset, _ELEMENT_COUNT.size) if offset < reader.nbytes else b""
        if not _ELEMENT_COUNT.pack(storage.elements).startswith(count):
            # With no checksum, the damage may as well have begun in the storage before.
            misplaced.update(keys[max(index - 1, 0) : index + 1])
        offsets[key] = offset + _ELEMENT_COUNT.size
        offset = offsets[key] + storage.nbytes
    return Layout(offsets, misplaced, offset)


def _pickle_at(reader: Reader, offset: int) -> Pickle:
    return read_pickle(Extent(reader, offset, reader.nbytes - offset))


def check_tar_members(reader: Reader) -> None:
    """Raises if this tar file holds something else, or ends inside a member."""
    offset = 0
    found = False
    # tarfile.open would allocate whatever size an extended header states.
    for _ in range(_MOST_TAR_HEADERS):
        block = reader.read(offset, tarfile.BLOCKSIZE)
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except (tarfile.HeaderError, ValueError):
            break
        found = found or member.name in _TAR_MEMBERS
        offset += tarfile.BLOCKSIZE + max(member.size, 0)
        if offset > reader.nbytes:
            if not found:
                break
            raise TruncatedFileError(
                "truncated-file", f"It ends after {phrasing.size(reader.nbytes)}, inside a member."
            )
        offset += -offset % tarfile.BLOCKSIZE
    if not found:
        raise BadFileError("not-a-checkpoint", "It is a tar file of other things. Unpack it first.")
