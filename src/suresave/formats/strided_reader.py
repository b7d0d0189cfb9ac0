"""A tensor's values in row-major order, gathered from strided blocks as they are asked for.

No tensor is ever whole in memory, and no number is decoded, so every dtype comes out bit for bit.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from suresave.storage.reading import Extent, Reader

Shape = tuple[int, ...]

_WINDOW_BYTES = 2 << 20  # the most that is read at once to be rearranged
_WIDEST_GAP_BYTES = 16 << 10  # a further read costs less than reading over more than this
_SHORTEST_RUN = 32  # of neighbouring words, for which a plain copy beats a strided one
_WORDS: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}
# Rearranging is many short calls, over which threads would only fight for the interpreter.
_ONE_AT_A_TIME = threading.Lock()


class Block(NamedTuple):
    """A box of a tensor, in elements. `extent` starts at the first of them."""

    offsets: Shape
    sizes: Shape
    strides: Shape
    extent: Extent


class _Axis(NamedTuple):
    source_stride: int
    target_stride: int
    size: int


def gathered(shape: Shape, item_bytes: int, blocks: Sequence[Block]) -> Extent:
    """The blocks must cover `shape`, each element once."""
    reader = _Gatherer(shape, item_bytes, blocks)
    return Extent(reader, 0, reader.nbytes)


class _Gatherer(Reader):
    def __init__(self, shape: Shape, item_bytes: int, blocks: Sequence[Block]) -> None:
        self.nbytes = math.prod(shape) * item_bytes
        self._word_bytes = min(item_bytes, max(_WORDS))
        # A last axis counts each element's words, which also gives a scalar an axis.
        words = item_bytes // self._word_bytes
        self._shape = (*shape, words)
        self._strides = [math.prod(self._shape[at + 1 :]) for at in range(len(self._shape))]
        self._blocks = [
            Block((*at, 0), (*sizes, words), (*(words * step for step in strides), 1), extent)
            for at, sizes, strides, extent in blocks
        ]

    def read_into(self, offset: int, view: memoryview) -> None:
        width = self._word_bytes
        start, stop = offset // width, -(-(offset + len(view)) // width)
        if offset % width or len(view) % width:
            whole_words = self.read(start * width, (stop - start) * width)
            view[:] = whole_words[offset % width :][: len(view)]
            return
        words = view.cast(_WORDS[width])
        for corner, sizes in self._boxes(start, stop):
            for block in self._blocks:
                self._copy_overlap(block, corner, sizes, words, start)

    def _boxes(self, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
        """The corners and sizes of the few boxes that make up a range of row-major positions."""
        shape, strides = self._shape, self._strides
        while start < stop:
            corner = tuple(start // step % size for step, size in zip(strides, shape, strict=True))
            axis, step = next(
                (axis, step)
                for axis, step in enumerate(strides)
                if not start % step and start + step <= stop
            )
            count = min((stop - start) // step, shape[axis] - corner[axis])
            yield corner, (*[1] * axis, count, *shape[axis + 1 :])
            start += count * step

    def _copy_overlap(
        self, block: Block, corner: Shape, sizes: Shape, words: memoryview, start: int
    ) -> None:
        source_at, target_at = 0, -start
        axes: list[_Axis] = []
        for at, size, block_at, block_size, source_step, target_step in zip(
            corner, sizes, block.offsets, block.sizes, block.strides, self._strides, strict=True
        ):
            first = max(at, block_at)
            count = min(at + size, block_at + block_size) - first
            if count <= 0:
                return
            source_at += (first - block_at) * source_step
            target_at += first * target_step
            if count > 1:
                if axes and axes[-1][:2] == (count * source_step, count * target_step):
                    count *= axes.pop().size
                axes.append(_Axis(source_step, target_step, count))
        if not axes or (len(axes) == 1 and axes[0][:2] == (1, 1)):
            run = words[target_at : target_at + (axes[0].size if axes else 1)]
            extent = block.extent
            extent.reader.read_into(extent.offset + source_at * words.itemsize, run.cast("B"))
        else:
            with _ONE_AT_A_TIME:
                _copy(block.extent, source_at, words, target_at, sorted(axes, reverse=True))


def _copy(
    extent: Extent, source_at: int, words: memoryview, target_at: int, axes: list[_Axis]
) -> None:
    """Cuts the box along its outermost axis in the source, until a piece is worth one read."""
    width = words.itemsize
    outer, *inner = axes
    inner_span = 1 + sum((axis.size - 1) * axis.source_stride for axis in inner)
    span = inner_span + (outer.size - 1) * outer.source_stride
    has_gaps = (outer.source_stride - inner_span) * width > _WIDEST_GAP_BYTES
    if span * width <= _WINDOW_BYTES and not has_gaps:
        window = memoryview(bytearray(span * width))
        extent.reader.read_into(extent.offset + source_at * width, window)
        _rearrange(window.cast(_WORDS[width]), words, target_at, axes)
        return
    step = 1 if has_gaps else -(-outer.size // 2)
    for first in range(0, outer.size, step):
        size = min(step, outer.size - first)
        _copy(
            extent,
            source_at + first * outer.source_stride,
            words,
            target_at + first * outer.target_stride,
            [outer._replace(size=size), *inner] if size > 1 else inner or [_Axis(1, 1, 1)],
        )


def _rearrange(source: memoryview, target: memoryview, target_at: int, axes: list[_Axis]) -> None:
    line = max(
        axes, key=lambda axis: (axis[:2] == (1, 1) and axis.size >= _SHORTEST_RUN, axis.size)
    )
    source_step, target_step, count = line
    others = [axis for axis in axes if axis is not line]
    sources = itertools.product(*([n * a.source_stride for n in range(a.size)] for a in others))
    targets = itertools.product(*([n * a.target_stride for n in range(a.size)] for a in others))
    for source_parts, target_parts in zip(sources, targets, strict=True):
        at, to = sum(source_parts), sum(target_parts, target_at)
        if source_step:
            values = source[at : at + count * source_step : source_step]
        else:  # an expanded tensor
            values = memoryview(bytes(source[at : at + 1]) * count).cast(_WORDS[source.itemsize])
        target[to : to + count * target_step : target_step] = values
