"""The inert unpickler and its writer, held against the standard library's pickle."""

import argparse
import collections
import dataclasses
import decimal
import enum
import functools
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

from suresave.errors import BadFileError
from suresave.formats import limits
from suresave.formats.pickle_reader import read_pickle
from suresave.formats.pickle_writer import PickleWriter
from suresave.formats.pickled_tensors import outline
from suresave.storage.reading import Extent

Point = collections.namedtuple("Point", "x y")
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Keyworded:
    def __new__(cls, *, value):
        self = super().__new__(cls)
        self.value = value
        return self

    def __getnewargs_ex__(self):
        return (), {"value": self.value}


def set_value(target, state):
    target.value = state


class WithSetter:
    def __reduce__(self):
        return WithSetter, (), "set", None, None, set_value


def read(data):
    return read_pickle(Extent.of(data))


def rewritten(data):
    contents = read(data)
    assert contents.nbytes == len(data)
    pieces = PickleWriter({}, lambda storage: None).write(contents.root, contents.protocol)
    return b"".join(
        p if isinstance(p, bytes) else p.reader.read(p.offset, p.nbytes) for p in pieces
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_values_are_written_back_as_they_were(protocol):
    values = [
        None, True, False, 0, 255, 256, -1, 2**31, -(2**31), 2**64, -(2**2100), 0.1, float("inf"),
        "", "é\n\\\ud800", "x" * 70_000, b"\xff\0", b"y" * 70_000, bytearray(b"z"), 1j, (), (1,),
        (1, 2, 3, 4), list(range(2500)), {n: str(n) for n in range(1500)}, {(1, "a"): {2}},
        frozenset({1}), collections.OrderedDict(a=1), collections.defaultdict(list, a=[1]),
        collections.deque([1, 2]), argparse.Namespace(lr=0.1), Point(1, [2]), Colour.RED,
        decimal.Decimal("1.5"), range(3), np.float32(2), len, Colour,
    ]  # fmt: skip
    loaded = pickle.loads(rewritten(pickle.dumps(values, protocol)))
    assert loaded == values
    assert list(map(type, loaded)) == list(map(type, values))


@pytest.mark.parametrize("protocol", PROTOCOLS[2:])
def test_objects_are_built_as_they_were(protocol):
    values = [Slotted(1), Keyworded(value=2), WithSetter(), functools.partial(max, 3), np.eye(200)]
    *objects, function, array = pickle.loads(rewritten(pickle.dumps(values, protocol)))
    assert [found.value for found in objects] == [1, 2, "set"]
    assert function(0) == 3
    assert np.array_equal(array, values[-1])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_sharing_and_cycles_are_kept(protocol):
    shared, ring, node = [], ([],), argparse.Namespace()
    ring[0].append(ring)
    node.me = node
    one, other, ring, node = pickle.loads(
        rewritten(pickle.dumps([shared, shared, ring, node], protocol))
    )
    assert (one is other, ring[0][0] is ring, node.me is node) == (True, True, True)


def test_python_2_strings_keep_their_bytes():
    data = b"\x80\x02](U\x02\xff\x00S'a\\n'\ne."
    assert pickle.loads(rewritten(data), encoding="bytes") == [b"\xff\0", b"a\n"]


def test_nothing_is_imported_or_called(tmp_path):
    made = tmp_path / "made"
    data = b"(ccolorsys_\nx\ncos\nmkdir\n(V%s\ntRt." % made.as_posix().encode()
    contents = read(data)
    assert outline(contents.root) == []
    assert contents.globals == ["colorsys_.x", "os.mkdir"]
    assert not made.exists()
    assert "colorsys_" not in sys.modules


@pytest.mark.parametrize(
    "data",
    [
        pickle.BINBYTES8 + (1 << 60).to_bytes(8, "little") + b"x.",
        pickle.BINUNICODE + b"\xff\xff\xff\xffx.",
        pickle.BYTEARRAY8 + (1 << 34).to_bytes(8, "little") + b"x.",
        pickle.LONG4 + b"\xff\xff\xff\x7fx.",
        pickle.FRAME + (1 << 40).to_bytes(8, "little"),
        b"N" + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f",
        b"I" + b"9" * 100_000 + b"\n.",
    ],
    ids=lambda data: data[:2].hex(),
)
def test_no_length_is_trusted_for_an_allocation(data):
    tracemalloc.start()
    try:
        with pytest.raises(BadFileError):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_long_value_stays_in_the_file():
    extent = Extent.of(pickle.dumps({"array": np.zeros(2_000_000)}, 4))
    tracemalloc.start()
    try:
        assert read_pickle(extent).nbytes == extent.nbytes
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_key_that_would_take_for_ever_to_hash_is_harmless():
    doubling = (pickle.DUP + pickle.TUPLE2) * 200
    contents = read(b"})" + doubling + b"Ns.")
    assert outline(contents.root) == []


@pytest.mark.parametrize("data", [b")" + pickle.TUPLE1 * 200_000 + b".", b"(" * 200_000], ids=len)
def test_nesting_past_the_limit_is_refused(data):
    with pytest.raises(BadFileError, match="more than 1,000 levels of nesting"):
        outline(read(data).root)


def test_nesting_up_to_the_limit_is_written_back():
    data = b")" + pickle.TUPLE1 * (limits.NESTING - 1) + b"."
    assert outline(read(data).root) == []
    value, depth = pickle.loads(rewritten(data)), 1
    while value:
        value, depth = value[0], depth + 1
    assert depth == limits.NESTING


@pytest.mark.parametrize("limit", ["PICKLE_OPCODES", "METADATA_BYTES"])
def test_a_pickle_past_the_limits_is_refused(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2048)
    with pytest.raises(BadFileError, match="more than 2,048") as caught:
        read(pickle.dumps([None] * 5000, 2))
    assert caught.value.cause == "file-too-large"
