"""Large numpy arrays, bytes and bytearrays: the file is stock's, and no memory goes to them."""

import io
import itertools
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import suresave
from suresave import saving
from suresave.storage import targets
from suresave.storage.buffers import BufferPool
from suresave.storage.writer import Policy
from suresave.tensors import large_values, planning, trial_load
from suresave.tensors.large_values import ValueChanged
from tests.repair.samples import run

MIB = 1 << 20


def noise(nbytes):
    return np.frombuffer(np.random.default_rng(0).bytes(nbytes), "u1").copy()


def arrays():
    square = noise(MIB).view("i4").reshape(512, 512)
    padded = np.dtype([("flag", "u1"), ("value", "i8")], align=True)
    return {
        "plain": square,
        "fortran": square.T,
        "strided": square[::-1, ::2],
        "long rows": noise(MIB).reshape(2, -1)[:, ::2],
        "permuted": square.reshape(64, 64, 64).transpose(1, 0, 2),
        "broadcast": np.broadcast_to(square[0], (100, 512)),
        "read-only": np.frombuffer(square.tobytes(), "u2"),
        "big-endian": square.astype(">f8"),
        "dates": square.view("M8[s]"),
        "text": np.array(["é" * 40_000, "b", "c"])[::2],
        "records": square.view(padded),
        "zeros": np.zeros(300_001, bool),
        "objects": np.arange(5000).astype(object),
    }


@pytest.fixture(params=["copied", "in place"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(
        large_values, "_most_copied_bytes", 1 << 40 if "cop" in request.param else 0
    )


@pytest.fixture
def in_place(monkeypatch):
    monkeypatch.setattr(large_values, "_most_copied_bytes", 0)


def saved(state, save=suresave.save, **options):
    save(state, file := io.BytesIO(), **options)
    file.seek(0)
    return file


def pickle_in(file):
    return zipfile.ZipFile(file).read("archive/data.pkl")


def loaded(file):
    return torch.load(file, weights_only=False)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_pickle_of_arrays_is_stocks_byte_for_byte(either_way):
    state = arrays()
    state |= {"again": state["plain"], "tensor": torch.ones(3), "small": b"\xff"}
    file = saved(state)
    assert pickle_in(file) == pickle_in(saved(state, torch.save))
    assert suresave.plan(state).nbytes == len(file.getvalue())


def test_strided_records_with_padding_do_not_pass_for_changed(in_place):
    records = arrays()["records"][::2, ::2]
    assert loaded(saved(records)).tobytes() == records.view("V16").tobytes()


def test_bytes_come_back_with_their_types_and_shared_references(either_way):
    data = noise(300_000).tobytes()
    buffer = bytearray(data[1:])
    many = [str(n) for n in range(300)]  # past the memo's short form
    state = [data, buffer, {data: 1}, many, data, buffer, (data[2:], bytearray(data[1:]))]
    back = loaded(saved(state))
    assert back == state
    assert [*map(type, back[:2]), *map(type, back[6])] == [bytes, bytearray] * 2
    assert back[0] is back[4] is next(iter(back[2]))
    assert back[1] is back[5] is not back[6][1]
    assert loaded(saved(data)) == data


class Labelled(np.ndarray):
    pass


class Blob(bytes):
    pass


def test_subclasses_are_pickled_their_own_way(either_way):
    values = noise(100_000)
    state = [values.view(Labelled), np.ma.masked_less(values, 9), Blob(values.tobytes())]
    back = loaded(saved(state))
    assert list(map(type, back)) == list(map(type, state))
    assert np.array_equal(back[0], values) and back[2] == state[2]
    assert np.array_equal(back[1].mask, values < 9)


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="torch before 2.5")
def test_weights_only_takes_what_it_takes_from_stock(either_way):
    values = noise(100_000)
    state = [values.tobytes(), bytearray(values)]
    assert torch.load(saved(state), weights_only=True) == state
    with pytest.raises(pickle.UnpicklingError, match="_reconstruct"):
        torch.load(saved(values), weights_only=True)
    allowed = [values.__reduce__()[0], np.ndarray, np.dtype, type(values.dtype)]
    with torch.serialization.safe_globals(allowed):
        assert np.array_equal(torch.load(saved(values), weights_only=True), values)


def test_large_values_outlast_the_dropping_of_their_neighbours(either_way):
    data, values = noise(100_000).tobytes(), noise(50_000)
    state = {"lost": (data, values, lambda: 0), "data": data, "values": values, "again": data}
    with pytest.warns(UserWarning, match="lost"):
        back = loaded(saved(state, unpicklable="drop"))
    assert back["lost"] is None and back["data"] == data and back["again"] is back["data"]
    assert np.array_equal(back["values"], values)


def test_a_value_beyond_the_formats_limit_is_named_before_any_write(monkeypatch):
    monkeypatch.setattr(large_values, "_LONGEST_TEXT_BYTES", 99_999)
    suresave.plan({"replay": b"\x7f" * 50_000})
    with pytest.raises(OverflowError, match=r"replay \(bytes\) is refused: .*4GiB"):
        suresave.plan({"replay": b"\x80" * 50_000})


def test_any_range_of_the_pickle_can_be_read_on_its_own(in_place):
    state = [noise(300_000), "between", noise(140_000)]
    whole = pickle_in(saved(state, torch.save))
    spliced = planning.prepare(state, "raise", "").payload.sources[0]
    for start, stop in itertools.pairwise([*range(0, len(whole), 9973), len(whole)]):
        spliced.read_into(start, view := memoryview(bytearray(stop - start)))
        assert view == whole[start:stop]


@pytest.mark.parametrize("kind", [np.asarray, lambda a: a[::2], bytes, bytearray])
def test_a_save_makes_no_copy(tmp_path, kind):
    values = np.zeros(40 * MIB, "u1")
    values[::MIB] = 255
    state = {"replay": kind(values)}
    assert peak_bytes(lambda: suresave.save(state, tmp_path / "a.pt")) < 4 * MIB
    assert bytes(loaded(tmp_path / "a.pt")["replay"]) == bytes(state["replay"])


def test_the_commands_read_the_file(tmp_path, either_way):
    state = {"data": noise(200_000).tobytes(), "values": noise(100_000), "weight": torch.ones(9)}
    suresave.save(state, path := tmp_path / "a.pt")
    assert run("verify", path).exit_code == 0
    assert "values" in run("inspect", path).output
    assert run("export", path, "-o", tmp_path / "exported.pt").exit_code == 0
    path.write_bytes(path.read_bytes()[:-100])
    run("salvage", path, "-o", tmp_path / "salvaged.pt")
    for back in map(loaded, [tmp_path / "exported.pt", tmp_path / "salvaged.pt"]):
        assert back["data"] == state["data"] and np.array_equal(back["values"], state["values"])


def test_a_background_save_holds_the_values_of_its_call(tmp_path, either_way):
    state = [noise(9 * MIB), bytearray(MIB)]
    pending = suresave.save_async(state, tmp_path / "a.pt")
    state[0][:], state[1][:] = 1, b"other"
    pending.result()
    values, buffer = loaded(tmp_path / "a.pt")
    assert np.array_equal(values, noise(9 * MIB)) and buffer == bytes(MIB)


def write(prepared, path):
    saving.run_save(prepared, targets.resolve(path), saving.Options(Policy()))


@pytest.mark.parametrize("change", [np.ndarray.sort, lambda values: values.fill(0)])
def test_a_change_after_the_plan_fails_that_save_and_no_later_one(tmp_path, in_place, change):
    path, values = tmp_path / "a.pt", noise(100_000)
    suresave.save("previous", path)
    prepared = planning.prepare(values, "raise", "")
    change(values)  # sorting keeps the size of the text
    with pytest.raises(ValueChanged, match="changed while it was being saved"):
        write(prepared, path)
    assert loaded(path) == "previous"
    values = noise(100_000)
    prepared = planning.prepare(values, "raise", "")
    change(values)
    write(prepared, path)
    assert np.array_equal(loaded(path), noise(100_000))


class Overwriter:
    """Changes the array after the pickler has passed it, as another thread may."""

    def __init__(self, values):
        self.values = values

    def __reduce__(self):
        self.values += 1
        return int, ()


@pytest.mark.parametrize("save", [suresave.save, lambda *a: suresave.save_async(*a).result()])
def test_a_save_that_meets_a_change_is_made_again_from_copies(tmp_path, in_place, save):
    save([values := noise(100_000), Overwriter(values)], tmp_path / "a.pt")
    assert np.array_equal(loaded(tmp_path / "a.pt")[0], values - 1)


def test_so_is_a_background_save_that_has_no_room_for_a_snapshot(
    tmp_path, in_place, monkeypatch, caplog
):
    monkeypatch.setattr(BufferPool, "take", lambda pool, wanted: [])
    suresave.save_async([values := noise(100_000), Overwriter(values)], tmp_path / "a.pt").result()
    assert np.array_equal(loaded(tmp_path / "a.pt")[0], values - 1)
    assert not caplog.records


def test_a_stream_gets_one_archive_from_copies(in_place):
    stream = io.BytesIO()
    suresave.save([values := noise(100_000), Overwriter(values)], stream)
    assert np.array_equal(loaded(io.BytesIO(stream.getvalue()))[0], noise(100_000))
    assert len(stream.getvalue()) == suresave.plan([noise(100_000), Overwriter(values)]).nbytes


def test_the_first_few_megabytes_may_change_after_the_plan(tmp_path):
    prepared = planning.prepare(values := noise(MIB), "raise", "")
    values.fill(0)
    write(prepared, tmp_path / "a.pt")
    assert np.array_equal(loaded(tmp_path / "a.pt"), noise(MIB))


def test_a_bytearray_may_grow_after_the_plan_but_not_shrink(tmp_path, in_place):
    prepared = planning.prepare(buffer := bytearray(100_000), "raise", "")
    buffer += b"more"
    write(prepared, tmp_path / "a.pt")
    assert loaded(tmp_path / "a.pt") == bytes(100_000)
    del buffer[-5:]
    with pytest.raises(ValueChanged):
        write(prepared, tmp_path / "a.pt")


class Strict:
    def __init__(self, data):
        self.data = data

    def __setstate__(self, state):
        if len(state["data"]) != 100_000:
            raise pickle.UnpicklingError("truncated")
        vars(self).update(state)


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="torch before 2.5")
def test_a_trial_load_gives_all_its_data_to_a_class_that_insists():
    with torch.serialization.safe_globals([Strict]):
        assert trial_load.load(Strict(bytes(100_000))).data == bytes(100_000)
        with pytest.raises(pickle.UnpicklingError):
            trial_load.load(Strict(bytes(99_999)))
