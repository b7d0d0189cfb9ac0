"""The one record of a checkpoint, be it a file, the files of one step, or a folder."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from suresave.errors import BadFileError

if TYPE_CHECKING:
    from suresave.formats.labels import Label


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: str
    step: int = 0
    order: float = 0  # of the saves. Names and clocks can both go backwards
    # What it consists of. Only one that has all of them can take its place.
    parts: frozenset[Hashable] = frozenset()
    non_finite: int = 0  # how many of its tensors hold NaN or infinity
    metrics: Mapping[str, float | str | None] = field(default_factory=dict)
    is_whole: bool = True  # its save came to its end
    is_best: bool = False  # by its trainer's word
    interrupted: bool = False  # saved in mid-step
    beside: tuple[str, ...] = ()  # the other files of its step, as D_200.pth is to G_200.pth
    # A Checkpointer's has one of these two.
    label: "Label | None" = None
    problem: BadFileError | OSError | None = None

    @classmethod
    def labelled(cls, path: str, label: "Label") -> "Checkpoint":
        interrupted = label.interrupted is not None
        return cls(
            path,
            label.step,
            label.sequence,
            frozenset({"in mid-step" if interrupted else "after a step"}),
            min(len(label.non_finite), 1),  # it names only the first few
            label.metrics,
            interrupted=interrupted,
            label=label,
        )

    @property
    def is_finite(self) -> bool:
        return self.is_whole and not self.non_finite

    @property
    def is_sharded(self) -> bool:
        """Of a Checkpointer's."""
        return not self.path.endswith(".pt")
