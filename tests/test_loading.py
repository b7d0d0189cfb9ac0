import csv
import ctypes
import gc
import io
import os
import pickle
import random
import subprocess
import sys
import zipfile

import psutil
import pytest
import safetensors.torch
import torch

import suresave
from tests.rigs import MB, SHARED, cap_address_space, in_child, linux_only
from tests.states import assert_same, data_offset, flip_bit, weights

needs_mmap = pytest.mark.skipif(torch.__version__ < "2.1", reason="mmap needs torch 2.1")
WRITERS = pytest.mark.parametrize("save", [suresave.save, torch.save], ids=["suresave", "torch"])


@pytest.fixture(scope="module")
def state():
    layer = {"weight": torch.randn(5_000_001), "bias": torch.randn(9), "gate": torch.randn(300_000)}
    return {"model": layer, "moments": [torch.randn(40_000), torch.zeros(0)], "step": 7}


def failure_of(path, **options):
    with pytest.raises(suresave.CheckpointError) as error:
        suresave.load(path, **options)
    return error.value


class Marker:
    """Shows that a pickle has run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@WRITERS
def test_returns_what_torch_load_would(save, state, tmp_path):
    save(state, tmp_path / "a.pt")
    if hasattr(os, "posix_fadvise"):  # a cold file is read with direct I/O
        with open(tmp_path / "a.pt", "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for _ in ("cold", "warm"):
        loaded = suresave.load(tmp_path / "a.pt")
        assert_same(loaded, torch.load(tmp_path / "a.pt"))
        assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded["model"].values())


def test_reads_open_files_from_their_position(state):
    buffer = io.BytesIO(b"prefix")
    buffer.seek(6)
    suresave.save(state, buffer)
    buffer.seek(6)
    assert_same(suresave.load(buffer), state)


def test_loaded_tensors_are_ordinary_private_memory(state, tmp_path):
    suresave.save(state, tmp_path / "a.pt")
    weight = suresave.load(tmp_path / "a.pt")["model"]["weight"]
    (tmp_path / "a.pt").unlink()
    if os.name == "posix":
        assert in_child(lambda: (torch.equal(weight, state["model"]["weight"]), weight.zero_())[0])
    assert torch.equal(weight.share_memory_(), state["model"]["weight"])


@linux_only
def test_a_tensor_that_is_kept_does_not_keep_the_memory_of_its_neighbours(tmp_path):
    suresave.save([torch.full((1_000_001,), float(n)) for n in range(30)], tmp_path / "a.pt")
    loaded, process = suresave.load(tmp_path / "a.pt"), psutil.Process()
    before, kept = process.memory_info().rss, loaded[::10]
    del loaded
    assert before - process.memory_info().rss > 100 * MB
    assert [tensor.unique().tolist() for tensor in kept] == [[0], [10], [20]]


def test_empty_tensors_on_one_storage_keep_their_dtypes(tmp_path):
    state = [empty := torch.empty(0), empty.view(torch.int32)]
    suresave.save(state, tmp_path / "a.pt")
    assert_same(suresave.load(tmp_path / "a.pt"), state)


def test_map_location(state, tmp_path):
    suresave.save(state, tmp_path / "a.pt")
    assert suresave.load(tmp_path / "a.pt", "meta")["model"]["weight"].is_meta
    assert suresave.load(tmp_path / "a.pt", {"cpu": "meta"})["model"]["weight"].is_meta
    seen = []
    loaded = suresave.load(tmp_path / "a.pt", lambda storage, tag: seen.append(tag) or storage)
    assert_same(loaded, state)
    assert set(seen) == {"cpu"}


@WRITERS
@pytest.mark.parametrize("mmap", [False, pytest.param(True, marks=needs_mmap)])
@pytest.mark.parametrize(
    ("record", "at", "key"),
    [
        ("data/0", 0, "model.weight"),
        ("data/0", 20_000_003, "model.weight"),
        ("data/1", 5, "model.bias"),
        ("data/3", 99, "moments[0]"),
        ("data.pkl", 20, "data.pkl"),
    ],
)
def test_a_flipped_bit_names_the_tensor(save, mmap, record, at, key, state, tmp_path):
    save(state, path := tmp_path / "a.pt")
    flip_bit(path, data_offset(path, record) + at)
    error = failure_of(path, mmap=mmap)
    assert error.cause == "corrupt-file"
    assert key in str(error)


@WRITERS
def test_a_damaged_header_of_a_large_record_names_the_tensor(save, state, tmp_path):
    save(state, path := tmp_path / "a.pt")
    with zipfile.ZipFile(path) as archive:
        [record] = (each for each in archive.infolist() if each.filename.endswith("data/0"))
    flip_bit(path, record.header_offset)
    assert "model.weight (record data/0) has a damaged header" in str(failure_of(path))


@WRITERS
def test_a_storage_holds_its_own_bytes_and_none_of_the_header(save, state, tmp_path):
    save(state, tmp_path / "a.pt")
    for tensor in suresave.load(tmp_path / "a.pt")["model"].values():
        storage = tensor.untyped_storage()
        assert (storage.data_ptr(), storage.nbytes()) == (tensor.data_ptr(), 4 * len(tensor))


def test_collections_are_rare_during_a_load_and_as_before_after_it(tmp_path):
    suresave.save([torch.ones(1) for _ in range(1000)], path := tmp_path / "a.pt")
    usual, counts = gc.get_threshold(), set()

    def count(storage, location):
        counts.add(sum(each["collections"] for each in gc.get_stats()))
        return storage

    suresave.load(path, count)
    assert (len(counts), gc.get_threshold()) == (1, usual)
    flip_bit(path, data_offset(path, "data/500"))
    failure_of(path)
    assert gc.get_threshold() == usual


@pytest.mark.slow
def test_a_local_load_imports_no_store(state, tmp_path):
    suresave.save(state, tmp_path / "a.pt")
    source = "import sys, suresave; suresave.load('a.pt'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path).split()
    assert b"suresave.loading" in modules
    assert not {b"suresave.storage.stores", b"psutil"} & set(modules)


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    state = {"a": torch.arange(9.0), "b": torch.ones(3), "step": 5}
    good = suresave.save(state, tmp_path / "a.pt").path.read_bytes()
    refused = 0
    for offset in range(len(good)):
        bad = bytearray(good)
        bad[offset] ^= 1 << offset % 8
        try:
            assert_same(suresave.load(io.BytesIO(bad)), state)
        except suresave.CheckpointError:
            refused += 1
    assert refused > len(good) / 3  # the rest is padding, and fields that nobody reads


def test_verify_false_skips_the_checksums(state, tmp_path):
    suresave.save(state, path := tmp_path / "a.pt")
    flip_bit(path, data_offset(path, "data/0"))
    assert_same(suresave.load(path, verify=False), torch.load(path))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older torch always writes checksums")
def test_a_file_without_checksums_loads(state, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(suresave.load(tmp_path / "a.pt"), state)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_cut_file_is_called_cut(legacy, tmp_path):
    buffer = io.BytesIO()
    torch.save(
        [torch.randn(3000), torch.ones(9)], buffer, _use_new_zipfile_serialization=not legacy
    )
    data = buffer.getvalue()
    for length in [
        0,
        1,
        3,
        40,
        len(data) - 1,
        *random.Random(0).sample(range(len(data)), 60),
        *range(15, 400, 7),
    ]:
        (tmp_path / "a.pt").write_bytes(data[:length])
        assert failure_of(tmp_path / "a.pt").cause == "truncated-file", length


@pytest.mark.parametrize(
    ("content", "cause", "words"),
    [
        (b"", "truncated-file", "empty"),
        (bytes(70_000), "corrupt-file", "zeros"),
        (
            b"version https://git-lfs.github.com/spec/v1\nsize 9\n",
            "not-a-checkpoint",
            "LFS pointer",
        ),
        (b"\n<!DOCTYPE html><html><title>Sign in</title>", "not-a-checkpoint", "HTML page"),
        (b"Entry not found", "not-a-checkpoint", "Entry not found"),
        (pickle.dumps({"a": 1}), "not-a-checkpoint", "plain pickle"),
    ],
    ids=["empty", "zeros", "lfs", "html", "text", "pickle"],
)
def test_other_files_are_called_what_they_are(content, cause, words, tmp_path):
    (tmp_path / "a.pt").write_bytes(content)
    error = failure_of(tmp_path / "a.pt")
    assert error.cause == cause
    assert words in str(error)


def test_a_missing_file(tmp_path):
    error = failure_of(tmp_path / "missing.pt")
    assert isinstance(error, FileNotFoundError)
    assert error.cause == "bad-path"


def _rezip(source, target, method=zipfile.ZIP_STORED, without=None):
    with (
        zipfile.ZipFile(source) as old,
        zipfile.ZipFile(target, "w", method, compresslevel=1) as new,
    ):
        for name in old.namelist():
            if not (without and name.endswith(without)):
                new.writestr(name, old.read(name))


@pytest.mark.parametrize("mmap", [False, pytest.param(True, marks=needs_mmap)])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_was_zipped_again(method, mmap, tmp_path):
    state = [torch.arange(400_000.0), torch.arange(3)]
    torch.save(state, tmp_path / "a.pt")
    _rezip(tmp_path / "a.pt", tmp_path / "b.pt", method)
    assert_same(suresave.load(tmp_path / "b.pt", mmap=mmap), state)


def test_tensors_are_aligned_even_if_their_records_are_not(state, tmp_path):
    torch.save(state, tmp_path / "a.pt")
    _rezip(tmp_path / "a.pt", path := tmp_path / "b.pt")
    assert data_offset(path, "data/0") % 64
    assert_same(loaded := suresave.load(path), state)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded["model"].values())


@pytest.mark.parametrize("mmap", [False, pytest.param(True, marks=needs_mmap)])
def test_a_missing_record_names_its_tensor(mmap, tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "a.pt")
    _rezip(tmp_path / "a.pt", tmp_path / "b.pt", without="data/1")
    error = failure_of(tmp_path / "b.pt", mmap=mmap)
    assert error.cause == "truncated-file"
    assert "data of b " in str(error)


def test_a_freed_tensor_that_torch_saved_is_named(tmp_path):
    freed = torch.ones(100)
    freed.untyped_storage().resize_(0)
    torch.save({"fine": torch.ones(2), "freed": freed}, tmp_path / "a.pt")
    error = failure_of(tmp_path / "a.pt")
    assert error.cause == "hollow-tensor"
    assert "data of freed " in str(error)


@pytest.mark.parametrize("legacy", [False, True])
def test_runs_no_code_unless_told_to(legacy, tmp_path, monkeypatch):
    marker, path = tmp_path / "ran", tmp_path / "a.pt"
    torch.save(Marker(marker), path, _use_new_zipfile_serialization=not legacy)
    error = failure_of(path)
    assert error.cause == "weights-only"
    assert isinstance(error, pickle.UnpicklingError)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert failure_of(path).cause == "weights-only"
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    assert failure_of(path, weights_only=False).cause == "weights-only"
    assert not marker.exists()
    monkeypatch.delenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD")
    suresave.load(path, weights_only=False)
    assert marker.exists()


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_a_program(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(tmp_path / "a.pt"))
    assert failure_of(tmp_path / "a.pt").cause == "weights-only"
    assert suresave.load(tmp_path / "a.pt", weights_only=False)(torch.ones(2)).shape == (2,)


def test_a_safetensors_file_loads_whatever_its_name(tmp_path):
    safetensors.torch.save_file(weights(0.1), tmp_path / "a.bin")
    assert_same(suresave.load(tmp_path / "a.bin"), weights(0.1))


@linux_only
def test_too_little_memory_is_named_and_little_is_enough(tmp_path):
    suresave.save(weights(120), tmp_path / "large.pt")
    suresave.save(weights(20), tmp_path / "small.pt")
    load = suresave.load

    def starved():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # else the loop would grow the heap by what is to be spare
        cap_address_space(60 * MB)
        while ctypes.CDLL(None).malloc(100 * MB):  # what earlier tests left free in the heap
            pass
        return failure_of(tmp_path / "large.pt").cause, len(load(tmp_path / "small.pt")["weight"])

    assert in_child(starved) == ("host-memory", 5_000_000)


@pytest.mark.skipif(not (SHARED / "corpus").is_dir(), reason="the corpus of public files is absent")
@pytest.mark.filterwarnings("ignore")
def test_agrees_with_torch_on_public_files():
    compared = 0
    with open(SHARED / "corpus/index.tsv") as index:
        for row in csv.DictReader(index, delimiter="\t"):
            path = SHARED / "corpus" / row["path"]
            if path.suffix == ".safetensors":
                assert_same(suresave.load(path), safetensors.torch.load_file(path))
                continue
            try:
                expected = torch.load(path, "cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError):
                failure_of(path, map_location="cpu")
            else:
                assert_same(suresave.load(path, "cpu"), expected)
                compared += 1
    assert compared > 25
