"""What is known about one file: what it should hold, where that lies, and what is wrong."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from suresave.errors import BadFileError, Cause
from suresave.formats.archive_reader import STORAGE_PREFIX, Span
from suresave.formats.pickle_reader import Pickle
from suresave.formats.pickled_tensors import Entry, Tensor, outline
from suresave.storage.reading import Reader

FileFormat = Literal["zip", "torchscript", "legacy", "safetensors", "tar"]


class Problem(NamedTuple):
    cause: Cause
    text: str  # whole sentences


class Damage(NamedTuple):
    """Why a record cannot be trusted."""

    cause: Cause
    label: str  # completes a sentence that starts with a tensor's key


MISSING = Damage("truncated-file", "is missing")
CUT_SHORT = Damage("truncated-file", "is cut short")
BAD_CHECKSUM = Damage("corrupt-file", "fails its checksum")
BAD_FRAME = Damage("corrupt-file", "lies in a damaged part of the file")
WRONG_SIZE = Damage("corrupt-file", "has data of the wrong size")
UNREADABLE = Damage("storage-lost", "cannot be read: the disk gives an I/O error")
FREED = Damage("hollow-tensor", "has no data: its storage had been freed when it was saved")
NEVER_FILLED = Damage("hollow-tensor", "is a hole that skip_data left and nothing filled")


@dataclass
class Survey:
    """Every format is told in an archive's terms: the storage with key K is the record data/K."""

    reader: Reader
    modified_ns: int = 0  # when the survey began
    format: FileFormat | None = None
    pickle: Pickle | None = None  # None where the file does not tell what it should hold
    entries: list[Entry] = field(default_factory=list)
    spans: dict[str, Span] = field(default_factory=dict)
    damage: dict[str, Damage] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)  # of the file as a whole
    remarks: list[str] = field(default_factory=list)  # about a file that may well be sound
    trailing_bytes: int = 0  # after an archive's end, where a second save may be
    byteorder: bytes = b"little"
    manifest: bytes | None = None
    label: bytes | None = None  # of a Checkpointer's file
    metadata: dict[str, str] | None = None  # of a safetensors file

    def describe(self, pickle: Pickle) -> None:
        self.entries = outline(pickle.root)
        self.pickle = pickle

    def refuse(self, error: BadFileError) -> None:
        self.problems.append(Problem(error.cause, str(error)))

    def expected_sizes(self) -> dict[str, int]:
        """Of each storage's record, by name."""
        storages = self.pickle.storages if self.pickle else {}
        return {STORAGE_PREFIX + key: storage.nbytes for key, storage in storages.items()}

    def damage_of(self, tensor: Tensor) -> Damage | None:
        for view in tensor.views:
            if not view.fits:
                return FREED
            if damage := self.damage.get(STORAGE_PREFIX + view.storage.key):
                return damage
        return None

    @property
    def has_all_checksums(self) -> bool:
        records = (span.record for span in self.spans.values())
        return all(record.crc is not None or not record.nbytes for record in records)

    def is_checked(self, tensor: Tensor) -> bool:
        """Whether a checksum covers all of its data."""
        spans = (self.spans.get(STORAGE_PREFIX + view.storage.key) for view in tensor.views)
        return all(span.record.crc is not None for span in spans if span and span.record.nbytes)
