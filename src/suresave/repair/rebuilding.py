"""Lays out the salvaged file: the original's structure, with what is whole and what fills in."""

from dataclasses import dataclass

from suresave.formats import manifest, safetensors_header
from suresave.formats.archive_reader import PICKLE_NAME, STORAGE_PREFIX
from suresave.formats.labels import LABEL_RECORD
from suresave.formats.pickle_nodes import Node, Storage
from suresave.formats.pickle_writer import PickleWriter
from suresave.formats.pickled_tensors import Entry
from suresave.repair import copying
from suresave.repair.copying import Inflater
from suresave.repair.inspection import dropped_from
from suresave.repair.survey import Survey
from suresave.storage import pipeline
from suresave.storage.pipeline import CopiedPayload, Piece
from suresave.storage.reading import Extent


@dataclass(frozen=True)
class Choices:
    """What becomes of the damaged tensors, by the ids of their nodes."""

    survey: Survey
    older: Survey | None
    filled: dict[int, Entry]  # from `older`
    lost: set[int]


class _Data:
    """Finds each storage's bytes in the file that it came from."""

    def __init__(self, choices: Choices, inflater: Inflater) -> None:
        self._choices = choices
        self._inflater = inflater
        self._extents: dict[tuple[int, str], Extent | None] = {}
        self._of_older = {
            id(view.storage)
            for entry in (choices.older.entries if choices.older else ())
            for view in entry.tensor.views
        }

    def of(self, storage: Storage) -> Extent | None:
        """None where they are not whole."""
        older = self._choices.older
        survey = older if older and id(storage) in self._of_older else self._choices.survey
        name = STORAGE_PREFIX + storage.key
        if (id(survey), name) not in self._extents:
            extent = None
            if not storage.nbytes:
                extent = Extent.of(b"")
            elif name in survey.spans and name not in survey.damage:
                extent = self._inflater.extent(survey.reader, survey.spans[name])
            self._extents[id(survey), name] = extent
        whole = self._extents[id(survey), name]
        return whole and whole.part(*storage.window_bytes)


def as_archive(choices: Choices, inflater: Inflater) -> tuple[CopiedPayload, set[int]]:
    """The file, and the ids of the original's tensors that are in it."""
    survey = choices.survey
    assert survey.pickle is not None
    data = _Data(choices, inflater)
    keys: dict[Extent, str] = {}

    def persistent_id(storage: Storage) -> Node:
        if (extent := data.of(storage)) is None:
            return None
        key = keys.setdefault(extent, str(len(keys)))
        elements = storage.window[1] if storage.window else storage.elements
        return "storage", storage.kind, key, storage.location, elements

    replacements: dict[int, Node] = dict.fromkeys(choices.lost)
    replacements |= {lost: entry.node for lost, entry in choices.filled.items()}
    writer = PickleWriter(replacements, persistent_id)
    pickled = writer.write(survey.pickle.root, survey.pickle.protocol)
    kept = {id(entry.node) for entry in survey.entries if writer.wrote(entry.node)}
    dropped = dropped_from(survey) + [
        manifest.Dropped(entry.key, "torch.Tensor", "lost from the salvaged file", "none")
        for entry in survey.entries
        if id(entry.node) not in kept and id(entry.node) not in choices.filled
    ]
    records: dict[str, list[Piece]] = {
        PICKLE_NAME: pickled,
        "byteorder": [survey.byteorder],
        "version": [copying.ARCHIVE_VERSION],
        manifest.RECORD_NAME: [manifest.encode(dropped)],
    }
    if survey.label and not choices.lost:  # no resume may take a file that has None for tensors
        records[LABEL_RECORD] = [survey.label]
    records |= {STORAGE_PREFIX + key: [extent] for extent, key in keys.items()}
    return copying.archive_of(records), kept


def as_safetensors(choices: Choices, inflater: Inflater) -> tuple[CopiedPayload, set[int]]:
    """The same for an original in that format, which has no None: a lost tensor is left out."""
    survey = choices.survey
    assert survey.pickle is not None
    data = _Data(choices, inflater)
    names: list[str] = survey.pickle.root.items[::2]
    entries, extents, kept = [], {}, set()
    for name, entry in zip(names, survey.entries, strict=True):
        if id(entry.node) in choices.lost:
            continue
        source = choices.filled.get(id(entry.node), entry)
        if source is entry:
            kept.add(id(entry.node))
        view = source.tensor.views[0]
        extent = data.of(view.storage)
        assert extent is not None
        extents[name] = extent.part(view.start_byte, view.stop_byte - view.start_byte)
        entries.append(safetensors_header.Entry(name, view.dtype, view.shape, extents[name].nbytes))
    header, ordered = safetensors_header.lay_out(entries, survey.metadata)
    return pipeline.plain_file_of([header, *(extents[entry.name] for entry in ordered)]), kept
