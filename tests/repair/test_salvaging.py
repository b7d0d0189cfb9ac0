import argparse
import collections
import contextlib
import os
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from suresave.errors import CheckpointError
from suresave.repair.salvaging import WrongRequest, salvage
from suresave.repair.verification import verify_file
from tests.repair.samples import (
    assert_salvaged,
    by_suresave,
    flipped,
    keys,
    leaves,
    record_ranges,
    repacked,
    salvaged,
    same,
    saved,
    saved_legacy,
    tensor_keys,
    training_state,
    without,
    write,
)

Pair = collections.namedtuple("Pair", "first second")


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return Holder, (self.tensor,)


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """The sweeps write thousands of files, whose durability is not what is tested."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def small_state():
    model = collections.OrderedDict(w=torch.randn(2, 3), none=torch.empty(0), b=torch.arange(3))
    return {"model": model, "moments": [torch.randn(5).half()], "epoch": 3}


@pytest.mark.parametrize("save", [saved, by_suresave, lambda state: repacked(saved(state))])
@pytest.mark.slow
def test_every_cut_recovers_exactly_the_tensors_that_lie_before_it(tmp_path, save):
    state = small_state()
    data = save(state)
    ranges = record_ranges(data)
    ends = {key: ranges[f"data/{n}"].stop for n, key in enumerate(tensor_keys(state))}
    del ends["model.none"]  # an empty tensor cannot be lost
    for cut in range(len(data)):
        if cut < ranges["data.pkl"].stop:
            with pytest.raises(CheckpointError) as caught:
                salvaged(tmp_path, data[:cut])
            assert caught.value.cause == "truncated-file", cut
        elif cut < max(ends.values()) + 100 or cut % 7 == 0:
            result, loaded = salvaged(tmp_path, data[:cut])
            assert keys(result.lost) == [key for key, end in ends.items() if end > cut], cut
            assert_salvaged(state, loaded, keys(result.lost))


def test_every_cut_of_a_legacy_file_recovers_the_tensors_whose_bytes_are_there(tmp_path):
    state = {"a": torch.randn(3), "b": [torch.randn(2, 2).double()], "epoch": 3}
    data = saved_legacy(state)
    raw = {key: leaves(state)[key].numpy().tobytes() for key in tensor_keys(state)}
    outcomes = set()
    for cut in range(len(data) + 1):
        try:
            result, loaded = salvaged(tmp_path, data[:cut])
        except CheckpointError as error:
            assert error.cause == "truncated-file" or cut < 15, cut
            assert not outcomes, cut
            continue
        assert keys(result.lost) == [key for key in raw if raw[key] not in data[:cut]]
        assert_salvaged(state, loaded, keys(result.lost))
        outcomes.add(len(result.lost))
    assert outcomes == {0, 1, 2}


def test_every_cut_of_a_safetensors_file_keeps_the_whole_tensors_and_the_metadata(tmp_path):
    state = {"a": torch.randn(3), "b": torch.randn(2, 2).double(), "c": torch.randn(4).half()}
    data = safetensors.torch.save(state, metadata={"format": "pt"})
    output = str(tmp_path / "out.safetensors")
    for cut in range(len(data) - 52, len(data) + 1):
        result = salvage(write(tmp_path / "in", data[:cut]), output)
        whole = {key for key, tensor in state.items() if tensor.numpy().tobytes() in data[:cut]}
        assert set(keys(result.recovered)) == whole
        assert set(keys(result.lost)) == state.keys() - whole
        with safetensors.safe_open(output, "pt") as file:
            assert file.metadata() == {"format": "pt"}
            assert set(file.keys()) == whole
            assert all(same(file.get_tensor(key), state[key]) for key in whole)


def test_safetensors_salvaged_to_a_torch_file_has_none_for_what_is_lost(tmp_path):
    state = {
        "a": torch.randn(3, 2),
        "b": torch.randn(4).to(torch.float8_e4m3fn),
        "c": torch.ones(4) > 0,
    }
    _, loaded = salvaged(tmp_path, safetensors.torch.save(state)[:-1])
    assert_salvaged(state, loaded, ["c"])


@pytest.mark.slow
def test_a_flipped_bit_anywhere_costs_only_the_tensor_that_it_is_in(tmp_path):
    state = small_state()
    data = saved(state)
    ranges = record_ranges(data)
    for offset in range(len(data)):
        damaged = flipped(data, offset, offset % 8)
        if offset in ranges["data.pkl"]:
            with pytest.raises(
                CheckpointError, match="pickle that describes its contents is damaged"
            ):
                salvaged(tmp_path, damaged)
            continue
        result, loaded = salvaged(tmp_path, damaged)
        hit = [key for n, key in enumerate(tensor_keys(state)) if offset in ranges[f"data/{n}"]]
        assert keys(result.lost) == hit, offset
        assert_salvaged(state, loaded, hit)


def test_a_hole_and_a_lost_directory_cost_only_the_tensors_under_the_hole(tmp_path):
    state = {name: torch.randn(100) for name in "abcdef"}
    data = saved(state)
    ranges = record_ranges(data)
    start, stop = ranges["data/1"][50], ranges["data/3"][50]
    damaged = data[:start] + bytes(stop - start) + data[stop : ranges["data/5"].stop + 16]
    result, loaded = salvaged(tmp_path, damaged)
    assert keys(result.lost) == ["b", "c", "d"]
    assert_salvaged(state, loaded, "bcd")


@pytest.mark.parametrize("record", ["data.pkl", "byteorder"])
def test_a_damaged_descriptor_before_the_tensors_of_a_cut_file_costs_none(tmp_path, record):
    state = small_state()
    data = saved(state)
    _, loaded = salvaged(tmp_path, flipped(data, record_ranges(data)[record].stop)[:-99])
    assert_salvaged(state, loaded, [])


def test_the_zeros_of_a_preallocated_file_are_not_taken_for_data(tmp_path):
    state = {name: torch.randn(100) for name in "abc"}
    data = saved(state)
    cut = record_ranges(data)["data/1"][200]
    result, loaded = salvaged(tmp_path, data[:cut].ljust(len(data), b"\0"))
    assert keys(result.lost) == ["b", "c"]
    assert_salvaged(state, loaded, "bc")


def test_zeros_in_a_legacy_file_cost_the_tensor_in_which_they_begin(tmp_path):
    state = {name: torch.randn(100) for name in "abc"}
    data = saved_legacy(state)
    result, loaded = salvaged(tmp_path, data[:-600].ljust(len(data), b"\0"))
    assert len(result.lost) == 2
    assert_salvaged(state, loaded, keys(result.lost))


@pytest.mark.parametrize("hole_bytes", [0, 40, 400])
def test_a_checkpoint_inside_a_tensor_is_not_taken_for_the_file_s_own_records(tmp_path, hole_bytes):
    inner = saved([torch.randn(8) for _ in range(3)])
    blob = torch.frombuffer(bytearray(inner), dtype=torch.uint8)
    state = {"a": torch.randn(8), "blob": blob, "c": torch.randn(8)}
    data = saved(state)
    blob_range = record_ranges(data)["data/1"]
    start, stop = data.rindex(b"PK\3\4", 0, blob_range.start), blob_range.start + hole_bytes
    result, loaded = salvaged(
        tmp_path, data[:start] + bytes(stop - start) + data[stop : blob_range.stop]
    )
    assert keys(result.lost) == ["blob", "c"]
    assert_salvaged(state, loaded, ["blob", "c"])


def test_a_tensor_cut_off_from_its_checksum_is_kept_and_said_to_be_unchecked(tmp_path):
    data = saved({"a": torch.randn(8), "b": torch.zeros(8)})
    result, _ = salvaged(tmp_path, data[: record_ranges(data)["data/1"].stop])
    assert (keys(result.recovered), keys(result.unchecked)) == (["a", "b"], ["b"])


def test_the_result_is_a_sound_archive_that_names_what_it_lacks(tmp_path):
    state = training_state()
    data = saved(state)
    result, _ = salvaged(tmp_path, data[: record_ranges(data)["data/9"][0]])
    assert (tmp_path / "in").read_bytes() == data[: record_ranges(data)["data/9"][0]]
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None
        assert result.lost[0].key in archive.read("archive/suresave/manifest.json").decode()
    assert_salvaged(state, torch.load(tmp_path / "out.pt", mmap=True), keys(result.lost))
    assert verify_file(str(tmp_path / "out.pt")).status == "ok"


def test_every_dtype_is_recovered(tmp_path):
    names = (
        "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 complex64 complex128 uint16 "
        "uint32 uint64 float8_e4m3fn float8_e5m2"
    )
    noise = torch.randint(256, (48,), dtype=torch.uint8)
    state = {name: noise.clone().view(getattr(torch, name)) for name in names.split()}
    state |= {"bool": noise > 99, "last": torch.ones(9)}
    data = saved(state)
    _, loaded = salvaged(tmp_path, data[: record_ranges(data)["data/17"][1]])
    assert_salvaged(state, loaded, ["last"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["quint8", "qint8", "qint32", "quint4x2", "quint2x4"])
def test_quantized_tensors_are_recovered(tmp_path, dtype):
    tensor = torch.quantize_per_tensor(torch.rand(4, 8), 0.1, 0, getattr(torch, dtype))
    _, loaded = salvaged(tmp_path, without(saved([tensor, torch.ones(2)]), 1))
    assert torch.equal(loaded[0].dequantize(), tensor.dequantize())


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_made_of_several_is_lost_with_any_one_of_them(tmp_path):
    dense = torch.eye(3)
    scales = torch.quantize_per_channel(dense, torch.ones(3), torch.zeros(3).long(), 0, torch.qint8)
    state = {"coo": dense.to_sparse(), "csr": dense.to_sparse_csr(), "scaled": scales}
    result, loaded = salvaged(tmp_path, without(saved(state), 0, 6))
    assert keys(result.lost) == ["coo", "scaled"]
    assert loaded["coo"] is loaded["scaled"] is None
    assert torch.equal(loaded["csr"].to_dense(), dense)


def test_views_still_share_their_storage_and_are_lost_together(tmp_path):
    kept, gone = torch.randn(4, 4), torch.randn(4)
    state = {"gone": gone, "tied": gone, "part": gone[1:], "kept": kept, "column": kept.T[1]}
    result, loaded = salvaged(tmp_path, without(saved(state), 0))
    assert keys(result.lost) == ["gone", "tied", "part"]
    assert_salvaged(state, loaded, keys(result.lost))
    loaded["kept"][0, 1] = 42
    assert loaded["column"][0] == 42


def test_a_dict_under_two_keys_has_its_losses_listed_under_both(tmp_path):
    weights = {"w": torch.ones(2)}
    result, loaded = salvaged(tmp_path, without(saved({"model": weights, "best": weights}), 0))
    assert keys(result.lost) == ["model.w", "best.w"]
    assert loaded["model"] is loaded["best"]


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_values_other_than_tensors_survive(tmp_path, protocol):
    array = np.arange(50_000.0)
    state = {"lost": torch.ones(2), "args": argparse.Namespace(lr=0.1), "array": array}
    _, loaded = salvaged(
        tmp_path, without(saved(state, pickle_protocol=protocol), 0), weights_only=False
    )
    assert loaded["lost"] is None
    assert loaded["args"] == state["args"]
    assert np.array_equal(loaded["array"], array)


def test_a_whole_module_loads_with_none_for_its_lost_parameter(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    result, loaded = salvaged(tmp_path, without(saved(model), 1), weights_only=False)
    assert keys(result.lost) == ["0.bias"]
    assert loaded[0].bias is None
    assert isinstance(loaded[0].weight, torch.nn.Parameter)
    assert same(loaded[0].weight, model[0].weight)


@pytest.mark.filterwarnings("ignore")
def test_a_whole_module_in_the_legacy_format_is_recovered(tmp_path):
    model = torch.nn.Linear(2, 3)
    _, loaded = salvaged(tmp_path, saved_legacy(model), weights_only=False)
    assert same(loaded(torch.ones(2)), model(torch.ones(2)))


def test_lost_tensors_that_are_keys_do_not_merge_their_entries(tmp_path):
    state = {torch.ones(2): {"m": torch.ones(3)}, torch.ones(4): {"m": torch.ones(5)}}
    _, loaded = salvaged(tmp_path, without(saved(state), 0, 2))
    assert [len(value["m"]) for value in loaded.values()] == [3, 5]


def test_a_parameter_outlives_a_tensor_that_was_set_on_it(tmp_path):
    parameter = torch.nn.Parameter(torch.randn(3))
    parameter.main_grad = torch.randn(3)
    result, loaded = salvaged(tmp_path, without(saved({"w": parameter}), 1))
    assert (keys(result.recovered), keys(result.lost)) == (["w"], ["w.main_grad"])
    assert same(loaded["w"], parameter)


def test_a_generator_that_lost_its_state_becomes_none(tmp_path):
    state = {"rng": torch.Generator(), "pair": Pair(torch.ones(1), torch.ones(2))}
    result, loaded = salvaged(tmp_path, without(saved(state), 0, 1), weights_only=False)
    assert keys(result.lost) == ["rng", "pair[0]"]
    assert loaded["rng"] is loaded["pair"].first is None
    assert result.warnings == []


def test_a_loss_among_a_class_s_arguments_is_warned_of(tmp_path):
    result, _ = salvaged(
        tmp_path, without(saved({"h": Holder(torch.ones(1))}), 0), weights_only=False
    )
    assert result.warnings == [
        "The class that holds h may refuse None in its place, and the load would then fail."
    ]


def test_a_file_with_a_freed_tensor_becomes_loadable(tmp_path):
    state = {"freed": torch.ones(4), "kept": torch.randn(4)}
    state["freed"].untyped_storage().resize_(0)
    result, loaded = salvaged(tmp_path, saved(state))
    assert keys(result.lost) == ["freed"]
    assert loaded["freed"] is None
    assert same(loaded["kept"], state["kept"])


def test_the_holes_of_skip_data_are_lost_and_not_zeros(tmp_path):
    with torch.serialization.skip_data():
        torch.save({"w": torch.ones(4)}, tmp_path / "holes.pt")
    _, loaded = salvaged(tmp_path, (tmp_path / "holes.pt").read_bytes())
    assert loaded == {"w": None}


def test_a_cut_and_compressed_archive_becomes_one_that_mmap_reads_right(tmp_path):
    state = {name: torch.randn(1000) for name in "abc"}
    data = repacked(saved(state), compression=zipfile.ZIP_DEFLATED)
    salvaged(tmp_path, data[: record_ranges(data)["data/2"][9]])
    assert_salvaged(state, torch.load(tmp_path / "out.pt", mmap=True), "c")
    assert sorted(os.listdir(tmp_path)) == ["in", "out.pt"]


def test_a_big_endian_file_stays_big_endian(tmp_path):
    tensor = torch.arange(4.0)
    swapped = {"byteorder": b"big", "data/0": tensor.numpy().byteswap().tobytes()}
    _, loaded = salvaged(tmp_path, repacked(saved(tensor), swapped.get))
    assert same(loaded, tensor)


def test_no_input_is_overwritten_under_any_of_its_names(tmp_path):
    data = saved(small_state())[:-50]
    path, older = write(tmp_path / "in", data), write(tmp_path / "older", data)
    names = [path, older, os.path.join(tmp_path, ".", "in")]
    for link, name in ((os.link, "hard"), (os.symlink, "soft")):
        with contextlib.suppress(OSError):
            link(path, tmp_path / name)
        names += [str(tmp_path / name)] if (tmp_path / name).exists() else []
    for name in names:
        with pytest.raises(WrongRequest):
            salvage(path, name, older)
    assert (tmp_path / "in").read_bytes() == (tmp_path / "older").read_bytes() == data


def test_an_input_that_changes_after_it_was_checked_gives_no_output(tmp_path):
    data = saved(small_state())
    path = write(tmp_path / "in", data)
    os.utime(path, (0, 0))

    def stages(label, nbytes):
        if label == "Writing":
            with open(path, "r+b") as file:
                file.write(without(data, 0))
        return lambda done: None

    with pytest.raises(CheckpointError, match="changed while"):
        salvage(path, str(tmp_path / "out.pt"), None, stages)
    assert os.listdir(tmp_path) == ["in"]
