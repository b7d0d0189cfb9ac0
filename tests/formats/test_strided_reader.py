import itertools
import random

import numpy as np
import pytest

from suresave.formats import strided_reader
from suresave.formats.strided_reader import Block, gathered
from suresave.storage.reading import Extent


def block_of(whole, box, rng):
    """The values in `box`, with their axes in any order and with gaps between them."""
    values = whole[box]
    order = rng.sample(range(whole.ndim), whole.ndim)
    steps = [rng.choice([1, 1, 3]) for _ in order]
    stored = np.zeros([values.shape[a] * n for a, n in zip(order, steps, strict=True)], whole.dtype)
    view = stored[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = values
    strides = tuple(stride // whole.itemsize for stride in view.strides)
    return Block(tuple(s.start for s in box), values.shape, strides, Extent.of(stored.tobytes()))


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "V16"])
@pytest.mark.parametrize("limit_bytes", [24, 1 << 20])
def test_any_range_of_any_grid_of_strided_blocks_is_as_numpy_has_it(
    monkeypatch, dtype, limit_bytes
):
    monkeypatch.setattr(strided_reader, "_WINDOW_BYTES", 4 * limit_bytes)
    monkeypatch.setattr(strided_reader, "_WIDEST_GAP_BYTES", limit_bytes)
    rng = random.Random(dtype)
    for _ in range(25):
        shape = (*(rng.randint(1, 5) for _ in range(rng.randrange(3))), rng.choice([1, 6, 70]))
        data = rng.randbytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        whole = np.frombuffer(data, dtype).reshape(shape)
        cuts = [sorted({0, size, rng.randint(0, size), rng.randint(0, size)}) for size in shape]
        sides = [[slice(*pair) for pair in itertools.pairwise(axis)] for axis in cuts]
        blocks = [block_of(whole, box, rng) for box in itertools.product(*sides)]
        reader = gathered(shape, whole.itemsize, blocks).reader
        start, nbytes = rng.randrange(len(data)), rng.randrange(len(data))
        assert reader.read(0, len(data)) == data
        assert reader.read(start, nbytes) == data[start : start + nbytes]


def test_an_expanded_tensor_of_terabytes_is_read_a_piece_at_a_time():
    shape = (3, 1 << 40)
    reader = gathered(shape, 1, [Block((0, 0), shape, (1, 0), Extent.of(b"abc"))]).reader
    assert reader.read((1 << 40) - 2, 5) == b"aabbb"
