"""Scans a sharded folder, a Checkpointer's or stock DCP's: its metadata, files and shards."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from zlib_ng.zlib_ng import crc32

from suresave import phrasing
from suresave.errors import BadFileError
from suresave.formats import dcp_metadata, labels, limits, pickle_nodes, zipspec
from suresave.formats.archive_reader import Span
from suresave.formats.dcp_metadata import Item, Shard
from suresave.formats.labels import FRAME_FILE, LABEL_FILE, OWN_KEY
from suresave.formats.pickle_nodes import Node
from suresave.repair.checksums import Progress
from suresave.repair.damage import (
    BAD_FRAME,
    CUT_SHORT,
    MISSING,
    Damage,
    Problem,
    Scan,
    problem_of,
    problems_of,
)
from suresave.repair.file_scan import (
    check_data,
    check_spans,
    open_scan,
    scan_file,
    without_cycle_collection,
)
from suresave.storage import browsing, temporary_files
from suresave.storage.reading import Extent, ReopeningReader

SHARDED_FORMAT = "sharded"
NO_FILE = Damage("incomplete-directory", "is missing")
OPAQUE = Damage("not-a-checkpoint", "is compressed or in another form that suresave does not read")

_OUR_NAME = re.compile(r"step-\d{8,}")
_RANKS_SHARDS = re.compile(r"(__\d+)_\d+\.distcp")
_OTHER_TENSOR = Damage("corrupt-file", "is not what the metadata says")
_HEAD_BYTES = 256
_MOST_NAMES = 20


@dataclass
class ShardedFolder:
    path: str
    items: list[Item] = field(default_factory=list)
    files: dict[str, ReopeningReader] = field(
        default_factory=dict
    )  # of shards, where they can be read
    unreadable: dict[str, Damage] = field(default_factory=dict)  # the other such files
    uncovered: set[str] = field(default_factory=set)  # items for which shards are not even listed
    frame: Scan | None = None  # of a Checkpointer's folder
    label: bytes | None = None
    is_raw: bool = False
    problems: list[Problem] = field(default_factory=list)  # of the folder as a whole
    is_described: bool = False  # it is known what the folder should hold

    def damage_by_size(self, shard: Shard) -> Damage | None:
        if shard.file in self.unreadable:
            return self.unreadable[shard.file]
        if shard.offset + shard.nbytes > (nbytes := self.files[shard.file].nbytes):
            return CUT_SHORT if shard.offset < nbytes else MISSING
        return None


def is_part(name: str) -> bool:
    """Whether a file of this name belongs to a sharded folder."""
    return name.endswith(dcp_metadata.SHARD_SUFFIX) or name in (FRAME_FILE, LABEL_FILE)


def is_sharded(path: str) -> bool:
    try:
        names = browsing.listdir(path)
        if any(name.endswith(dcp_metadata.SHARD_SUFFIX) for name in names):
            return True
        is_named_so = _OUR_NAME.fullmatch(os.path.basename(os.path.abspath(path)))
        if is_named_so and {FRAME_FILE, LABEL_FILE, dcp_metadata.FILE_NAME}.issuperset(names):
            return True  # all of its shards are gone
        return any(
            dcp_metadata.MODULE in browsing.read(os.path.join(path, name), _HEAD_BYTES)
            for name in _metadata_files(names)
        )
    except (OSError, BadFileError):
        return False


def unfinished(path: str) -> Problem | None:
    if not os.path.basename(os.path.abspath(path)).startswith(temporary_files.PREFIX):
        return None
    return Problem("not-a-checkpoint", "It is what a save or a deletion has not finished.")


@contextmanager
def open_folder(path: str) -> Iterator[ShardedFolder]:
    """Reads no shard. What is wrong, the system's refusals included, is in `problems`."""
    folder = ShardedFolder(path)
    with ExitStack() as stack, without_cycle_collection():
        try:
            _describe(folder, stack)
        except (BadFileError, OSError) as error:
            folder.problems.append(problem_of(error))
        yield folder


def _describe(folder: ShardedFolder, stack: ExitStack) -> None:
    if problem := unfinished(folder.path):
        raise BadFileError(*problem)
    names = browsing.listdir(folder.path)
    is_ours = FRAME_FILE in names or LABEL_FILE in names
    metadata_files = _metadata_files(names)
    lacking = [] if metadata_files else [dcp_metadata.FILE_NAME]
    if metadata_files and dcp_metadata.FILE_NAME not in names:  # each rank has written its own
        ranks = {match[1] for match in map(_RANKS_SHARDS.fullmatch, names) if match}
        lacking = sorted({rank + dcp_metadata.FILE_NAME for rank in ranks} - set(metadata_files))
    lacking += [FRAME_FILE] if is_ours and FRAME_FILE not in names else []
    if lacking:
        why = "." if is_ours else ", which DCP writes last: the save or the copy did not finish."
        raise BadFileError("incomplete-directory", f"It lacks {phrasing.listing(lacking)}{why}")
    if is_ours:
        _read_label(folder)
        folder.frame = _read_frame(folder.path, stack)
    folder.items = dcp_metadata.merged(_read_metadata(folder, name) for name in metadata_files)
    folder.is_raw = dcp_metadata.is_raw(folder.items)
    _find_files(folder)
    budget = limits.Budget(limits.DCP_OPCODES, "cells in the grids of its shards")
    folder.uncovered = {i.name for i in folder.items if not dcp_metadata.is_covered(i, budget)}
    folder.is_described = True


def _metadata_files(names: Collection[str]) -> list[str]:
    if dcp_metadata.FILE_NAME in names:
        return [dcp_metadata.FILE_NAME]
    matches = filter(None, map(dcp_metadata.RANKS_FILE_NAME.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (BadFileError, OSError) as error:
        problem = problem_of(error)
        raise BadFileError(problem.cause, f"{name}: {problem.text}") from None


def _read_label(folder: ShardedFolder) -> None:
    try:
        if not browsing.isfile(path := os.path.join(folder.path, LABEL_FILE)):
            raise BadFileError("incomplete-directory", f"It lacks {LABEL_FILE}.")
        folder.label = labels.decode_label(browsing.read(path, limits.JSON_BYTES)).encode()
    except labels.NewerRelease:
        raise
    except BadFileError as error:  # no resume takes it, but its contents are known all the same
        folder.problems.append(problem_of(error))


def _read_frame(path: str, stack: ExitStack) -> Scan:
    with _naming(FRAME_FILE):
        frame = stack.enter_context(open_scan(os.path.join(path, FRAME_FILE), direct=False))
        check_data(frame)
        if problems := problems_of(frame):
            raise BadFileError(*problems[0])
        if frame.format != "zip" or not _is_stored(frame) or not own_part(frame):
            raise BadFileError("not-a-checkpoint", "No Checkpointer wrote it.")
    return frame


def own_part(frame: Scan) -> dict[str, Node]:
    assert frame.pickle is not None
    return pickle_nodes.by_name(pickle_nodes.by_name(frame.pickle.root).get(OWN_KEY))


def _read_metadata(folder: ShardedFolder, name: str) -> list[Item]:
    with _naming(name):
        file = browsing.reader(os.path.join(folder.path, name))
        if file.nbytes > limits.METADATA_BYTES:
            raise limits.exceeded(limits.METADATA_BYTES, "bytes")
        data = file.read(0, file.nbytes)
        if folder.frame and crc32(data) != own_part(folder.frame).get("metadata_crc"):
            raise BadFileError("corrupt-file", "It fails its checksum.")
        return dcp_metadata.read_items(Extent.of(data))


def _find_files(folder: ShardedFolder) -> None:
    shards = sorted((shard for item in folder.items for shard in item.shards), key=_place)
    lacking = []
    for name, group in itertools.groupby(shards, lambda shard: shard.file):
        inside, shown = list(group), phrasing.printable(name)
        if not folder.is_raw and any(
            before.offset + before.nbytes > shard.offset
            for before, shard in itertools.pairwise(inside)
        ):
            raise BadFileError("corrupt-file", f"Its metadata has shards overlap in {shown}.")
        try:
            file = folder.files[name] = browsing.reader(os.path.join(folder.path, name))
        except (FileNotFoundError, NotADirectoryError):
            folder.unreadable[name] = NO_FILE
            lacking.append(shown)
        except OSError as error:
            _give_up_on(folder, name, error)
        else:
            if (short_bytes := inside[-1].offset + inside[-1].nbytes - file.nbytes) > 0:
                text = f"{shown} ends {phrasing.size(short_bytes)} too soon."
                folder.problems.append(Problem("truncated-file", text))
    if lacking:
        text = f"It lacks {phrasing.listing(lacking, _MOST_NAMES)}, which its metadata lists."
        folder.problems.insert(0, Problem("incomplete-directory", text))


def _give_up_on(folder: ShardedFolder, name: str, error: OSError) -> None:
    cause, text = problem_of(error)
    folder.unreadable[name] = Damage(cause, "cannot be read")
    folder.problems.append(Problem(cause, f"{phrasing.printable(name)}: {text}"))


def _place(shard: Shard) -> tuple[str, int]:
    return shard.file, shard.offset


def examine(
    folder: ShardedFolder,
    shards: Iterable[Shard],
    progress: Progress | None = None,
    *,
    direct: bool = False,
) -> Iterator[tuple[Shard, Scan | Damage]]:
    """Checks every checksum in the shards, a file at a time. A scan is of a whole shard."""
    for name, group in itertools.groupby(sorted(shards, key=_place), lambda shard: shard.file):
        found = {shard: _obstacle(folder, shard) for shard in group}
        readable = [shard for shard, damage in found.items() if damage is None]
        yield from ((shard, damage) for shard, damage in found.items() if damage)
        try:
            results = (
                _examine_file(folder.files[name], readable, progress, direct) if readable else []
            )
        except BadFileError:  # it shrank
            results = [CUT_SHORT] * len(readable)
        except OSError as error:
            _give_up_on(folder, name, error)
            results = [folder.unreadable[name]] * len(readable)
        yield from zip(readable, results, strict=True)


def _obstacle(folder: ShardedFolder, shard: Shard) -> Damage | None:
    is_opaque = shard.is_transformed or (folder.is_raw and shard.dtype)
    return folder.damage_by_size(shard) or (OPAQUE if is_opaque else None)


def _examine_file(
    file: ReopeningReader, shards: list[Shard], progress: Progress | None, direct: bool
) -> list[Scan | Damage]:
    with file.held(direct=direct) as reader:
        scans = [scan_file(Extent(file, s.offset, s.nbytes).as_reader()) for s in shards]
        # All of a file's records are checked in one sweep, however small each shard is.
        spans = [
            Span(span.record._replace(name=f"{number}/{name}"), shard.offset + span.offset)
            for number, (shard, scan) in enumerate(zip(shards, scans, strict=True))
            if not scan.problems and _is_stored(scan)
            for name, span in scan.spans.items()
        ]
        for place, damage in check_spans(reader, spans, progress).items():
            number, _, name = place.partition("/")
            scans[int(number)].damage[name] = damage
    return [_damage_of(*pair) or pair[1] for pair in zip(shards, scans, strict=True)]


def _is_stored(scan: Scan) -> bool:
    return all(span.record.method == zipspec.STORED for span in scan.spans.values())


def _damage_of(shard: Shard, scan: Scan) -> Damage | None:
    if scan.problems or scan.format != "zip" or scan.pickle is None:
        return BAD_FRAME
    of_tensors = (scan.damage_of(entry.tensor) for entry in scan.entries)
    if damage := next(filter(None, itertools.chain(of_tensors, scan.damage.values())), None):
        return damage
    if shard.dtype is not None:
        if not scan.entries or scan.entries[0].node is not scan.pickle.root:
            return _OTHER_TENSOR
        tensor = scan.entries[0].tensor
        is_dense = len(tensor.views) == 1 and tensor.views[0].strides is not None
        # DCP flattens an empty shard, and only a dense tensor's pickle is sure to give its shape.
        is_alike = (tensor.dtype, tensor.shape) == (shard.dtype, shard.sizes)
        if is_dense and not is_alike and not (0 in shard.sizes and 0 in tensor.shape):
            return _OTHER_TENSOR
    return None if _is_stored(scan) else OPAQUE
