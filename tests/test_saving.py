"""What `save` takes, and that plain torch reads it back."""

import collections
import gzip
import io
import json
import os
import pickle
import random
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import warnings
import zipfile

import numpy as np
import pytest
import torch

import suresave
from tests.rigs import MB, linux_only, posix_only, require
from tests.states import assert_same, data_offset, value_in, weights


class Tagged(torch.Tensor):
    pass


def _with_attribute(tensor):
    tensor.note = {"kept": 1}
    return tensor


def _all_dtypes():
    state = {}
    for dtype in sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str):
        try:
            tensor = torch.randint(0, 2, (64,), dtype=torch.uint8).view(dtype)
            if not str(dtype).startswith("torch.q"):
                torch.save(tensor, io.BytesIO())
                state[str(dtype)] = tensor
        except (RuntimeError, KeyError):  # such as int4, which torch.save refuses too
            continue
    assert len(state) >= 12
    return state


def _views():
    base = torch.arange(120.0).reshape(4, 5, 6)
    complex_values = torch.randn(4, dtype=torch.complex64)
    return [
        base, base[1], base.permute(2, 0, 1), base[:, ::2, 1::3], base[0, 0, 0], base[4:],
        torch.ones(1).expand(7, 9), complex_values.conj(),
        torch.randn(3, dtype=torch.cfloat).conj().imag,
    ]  # fmt: skip


def _quantized():
    values = torch.randn(4, 4)
    scales, zeros = torch.rand(4) + 0.1, torch.zeros(4, dtype=torch.long)
    return [
        torch.quantize_per_tensor(values, 0.1, 3, torch.quint8),
        torch.quantize_per_tensor(values, 0.1, 0, torch.qint32),
        torch.quantize_per_tensor(values, 0.1, 0, torch.quint4x2).dequantize(),
        torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8),
    ]


def _trained():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


KINDS = {
    "dtypes": _all_dtypes,
    "views": _views,
    "sparse": lambda: [torch.eye(4).to_sparse(), torch.eye(4).to_sparse_csr()],
    "quantized": _quantized,
    "meta": lambda: torch.empty(3, 4, device="meta"),
    "empty": lambda: [torch.zeros(0, 3), torch.zeros(0, dtype=torch.int8), {}, None],
    "gradients": lambda: [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))],
    "subclass": lambda: torch.arange(4.0).as_subclass(Tagged),
    "attributes": lambda: _with_attribute(torch.ones(2)),
    "module": lambda: torch.nn.TransformerEncoderLayer(8, 2, 16),
    "trained": _trained,
    "numpy": lambda: [np.arange(6.0).reshape(2, 3), np.float32(2), np.random.get_state()],
    "values": lambda: [b"\xff\0", "é", 2**80, {1, 2}, collections.Counter("aab"), torch.float16],
    "no tensors": lambda: 3,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_takes_what_torch_save_takes_and_writes_the_same_records(kind, tmp_path):
    state = KINDS[kind]()
    report = suresave.save(state, tmp_path / "ours.pt")
    torch.save(state, tmp_path / "theirs.pt")

    assert report.nbytes == suresave.plan(state).nbytes == (tmp_path / "ours.pt").stat().st_size
    assert_same(torch.load(tmp_path / "ours.pt", weights_only=False), state)
    assert_same(suresave.load(tmp_path / "ours.pt", weights_only=False), state)
    with zipfile.ZipFile(report.path) as ours, zipfile.ZipFile(tmp_path / "theirs.pt") as theirs:
        for name in theirs.namelist():
            if name.startswith("theirs/data"):
                assert ours.read(name.replace("theirs", "archive")) == theirs.read(name), name


@pytest.mark.skipif(torch.__version__ < "2.4", reason="older torch cannot save these")
@pytest.mark.filterwarnings("ignore")
def test_takes_nested_tensors_wrapper_subclasses_and_bare_storages(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    parts = [torch.randn(2, 3), torch.randn(4, 3)]
    state = {
        "strided": torch.nested.nested_tensor(parts),
        "jagged": torch.nested.nested_tensor(parts, layout=torch.jagged),
        "wrapper": TwoTensor(torch.ones(3), torch.zeros(3)),
        "storage": torch.arange(4, dtype=torch.uint8).untyped_storage(),
    }
    suresave.save(state, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=False)
    assert_same([loaded["strided"], loaded["jagged"]], [state["strided"], state["jagged"]])
    assert_same([loaded["wrapper"].a, loaded["wrapper"].b], [torch.ones(3), torch.zeros(3)])
    assert loaded["storage"].tolist() == [0, 1, 2, 3]


def _random_state(rng, tensors, depth=0):
    choice = rng.random()
    if depth < 4 and choice < 0.4 + 0.6 * (depth == 0):
        items = [_random_state(rng, tensors, depth + 1) for _ in range(rng.randrange(6))]
        keyed = [(rng.choice([index, f"kéy.{index}"]), item) for index, item in enumerate(items)]
        return rng.choice([items, tuple(items), dict(keyed), collections.OrderedDict(keyed)])
    if choice < 0.55:
        return rng.choice([None, True, rng.random(), rng.getrandbits(60), "x" * rng.randrange(99)])
    if tensors and choice < 0.65:
        shared = rng.choice(tensors)
        return shared[rng.randrange(len(shared) // 2 + 1) :: rng.choice([1, 2])]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64])
    # Mostly small, and some around the sizes at which alignment and chunking change.
    nbytes = rng.choice([0, 8, 56, 64, 4096, 70_000] * 4 + [(1 << 20) - 8, 1 << 20, (8 << 20) + 8])
    raw = torch.frombuffer(bytearray(rng.randbytes(nbytes + 8)), dtype=torch.uint8)
    tensors.append(raw.view(dtype)[: -8 // torch.empty(0, dtype=dtype).element_size()].clone())
    return tensors[-1]


@pytest.mark.parametrize("seed", range(60))
def test_random_states_round_trip_and_have_the_planned_size(seed, tmp_path):
    state, path = _random_state(random.Random(seed), []), tmp_path / "random.pt"
    planned = suresave.plan(state)
    (suresave.save if seed % 2 else lambda *a: suresave.save_async(*a).result())(state, path)

    assert planned.nbytes == path.stat().st_size
    assert zipfile.ZipFile(path).testzip() is None
    assert_same(torch.load(path, weights_only=True), state)
    assert_same(suresave.load(path), state)
    if torch.__version__ >= "2.1":
        assert_same(torch.load(str(path), weights_only=True, mmap=True), state)


def test_tied_weights_stay_tied(tmp_path):
    weight = torch.ones(4)
    suresave.save({"a": weight, "b": weight[2:]}, tmp_path / "a.pt")
    for loaded in (torch.load(tmp_path / "a.pt"), suresave.load(tmp_path / "a.pt")):
        loaded["a"][3] = 7
        assert loaded["b"][1] == 7


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older torch has no such settings")
def test_torchs_computed_offsets_and_alignment_setting_are_honoured(tmp_path):
    from torch.utils.serialization import config

    state, path = [torch.randn(n) for n in (3, 500_000, 5)], tmp_path / "a.pt"
    with config.patch({"save.storage_alignment": 4096, "load.calculate_storage_offsets": True}):
        suresave.save(state, path)
        assert_same(torch.load(path, mmap=True), state)
    offsets = [t.untyped_storage()._checkpoint_offset for t in torch.load(path, "meta")]
    assert offsets == [data_offset(path, f"data/{key}") for key in range(3)]
    assert all(offset % 4096 == 0 for offset in offsets)


@linux_only
@pytest.mark.slow
def test_records_and_files_over_4_gib(tmp_path):
    require(shutil.disk_usage(tmp_path).free > 6000 * MB, "needs 6 GB of disk")
    huge = torch.empty((1 << 32) + 4096, dtype=torch.uint8)  # untouched pages cost no memory
    huge[:3], huge[-3:] = 1, 2
    path = tmp_path / "huge.pt"
    try:
        report = suresave.save({"huge": huge, "after": torch.arange(5)}, path)
        assert report.nbytes == path.stat().st_size > 1 << 32
        assert zipfile.ZipFile(path).read("archive/data/1") == torch.arange(5).numpy().tobytes()
        mapped = {"mmap": True} if torch.__version__ >= "2.1" else {}
        for load in (lambda: torch.load(str(path), **mapped), lambda: suresave.load(path)):
            loaded = load()
            assert (loaded["huge"][0], loaded["huge"][-1], len(loaded["huge"])) == (1, 2, len(huge))
            assert loaded["after"].tolist() == [0, 1, 2, 3, 4]
    finally:
        path.unlink(missing_ok=True)


@pytest.mark.slow
def test_more_records_than_a_plain_zip_can_count(tmp_path):
    state = [torch.tensor(n) for n in range(66_000)]
    suresave.save(state, tmp_path / "many.pt")
    assert len(zipfile.ZipFile(tmp_path / "many.pt").namelist()) == 66_004
    assert torch.equal(
        torch.stack(torch.load(tmp_path / "many.pt", weights_only=False)), torch.arange(66_000)
    )


def test_a_save_changes_neither_the_state_nor_the_random_state(tmp_path):
    state = _trained()
    before = pickle.loads(pickle.dumps(state))
    generators = torch.get_rng_state(), random.getstate()
    suresave.save(state, tmp_path / "a.pt")
    assert_same(state, before)
    assert_same((torch.get_rng_state(), random.getstate()), generators)


def test_the_report_and_the_manifest(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = suresave.save(weights(1), str(tmp_path / "a.pt"))
    assert (report.path, report.dropped, report.warnings) == (tmp_path / "a.pt", [], [])
    assert report.seconds > 0
    manifest = json.loads(zipfile.ZipFile(report.path).read("archive/suresave/manifest.json"))
    assert (manifest["version"], manifest["dropped"]) == (1, [])


def test_a_warning_that_is_an_error_does_not_cost_the_save(tmp_path):
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        suresave.save({**weights(1), "f": lambda: 0}, tmp_path / "a.pt", unpicklable="drop")
    assert value_in(tmp_path / "a.pt") == 1


def test_a_safetensors_name_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="takes a file with this name for safetensors"):
        suresave.save(weights(0.1), tmp_path / "a.safetensors")


@pytest.mark.parametrize("options", [{"unpicklable": "skip"}, {"wait_for_space": -1}])
def test_bad_options_are_refused(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        suresave.save(1, tmp_path / "a.pt", **options)
    assert not os.listdir(tmp_path)


class TestTargets:
    @pytest.mark.parametrize("name", [".hidden", "模型 é.pt", "x" * 200 + ".pt", "a[1].pt.tmp"])
    def test_odd_names(self, name, tmp_path):
        suresave.save(weights(0.1), tmp_path / name)
        assert os.listdir(tmp_path) == [name]
        assert suresave.load(tmp_path / name)["weight"][0] == 1

    @posix_only
    @pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
    def test_replacing_a_file_keeps_its_mode(self, mode, tmp_path):
        path = tmp_path / "a.pt"
        path.touch()
        path.chmod(mode)
        suresave.save(weights(0.1), path)
        assert stat.S_IMODE(path.stat().st_mode) == mode

    @posix_only
    def test_a_new_file_follows_the_umask(self, tmp_path):
        torch.save(1, tmp_path / "theirs.pt")
        suresave.save(1, tmp_path / "ours.pt")
        assert (tmp_path / "ours.pt").stat().st_mode == (tmp_path / "theirs.pt").stat().st_mode

    @posix_only
    def test_a_symlinks_target_is_replaced_and_not_the_link(self, tmp_path):
        (tmp_path / "real").mkdir()
        link = tmp_path / "last.pt"
        link.symlink_to("real/a.pt")
        for value in (1, 2):  # dangling at first
            suresave.save(weights(0.1, value), link)
            assert link.is_symlink()
            assert value_in(tmp_path / "real/a.pt") == value

    def test_the_null_device_is_written_to(self):
        assert suresave.save(weights(9), os.devnull).nbytes > 9 * MB
        assert not os.path.isfile(os.devnull)

    @posix_only
    def test_a_fifo_gets_the_same_bytes_as_a_file(self, tmp_path):
        fifo, received = tmp_path / "fifo", []
        os.mkfifo(fifo)
        reader = threading.Thread(target=lambda: received.append(fifo.read_bytes()))
        reader.start()
        suresave.save(weights(20), fifo)
        reader.join()
        assert fifo.is_fifo()
        assert received == [suresave.save(weights(20), tmp_path / "a.pt").path.read_bytes()]

    @pytest.mark.parametrize("buffering", [0, -1])
    def test_a_pipe(self, buffering, tmp_path):
        copy = "import pathlib, sys; pathlib.Path('a.pt').write_bytes(sys.stdin.buffer.read())"
        command = [sys.executable, "-c", copy]
        with subprocess.Popen(command, buffering, stdin=subprocess.PIPE, cwd=tmp_path) as reader:
            assert suresave.save(weights(20), reader.stdin).path is None
        assert value_in(tmp_path / "a.pt") == 1

    def test_a_closed_pipe_is_named(self):
        reader, writer = os.pipe()
        os.close(reader)
        with (
            open(writer, "wb", buffering=0) as pipe,
            pytest.raises(BrokenPipeError, match="reader"),
        ):
            suresave.save(weights(1), pipe)

    @linux_only
    def test_an_inherited_descriptor_is_written_through(self, tmp_path):
        with open(tmp_path / "a.pt", "wb") as file:
            suresave.save(weights(1), f"/dev/fd/{file.fileno()}")
            assert os.fstat(file.fileno()).st_nlink == 1
        assert value_in(tmp_path / "a.pt") == 1

    @pytest.mark.parametrize("mode", ["wb", "w+b", "ab"])
    def test_an_open_file_goes_on_from_its_position(self, mode, tmp_path):
        with open(tmp_path / "a.bin", mode) as file:
            file.write(b"before")
            report = suresave.save(weights(9), file)
            assert file.tell() == 6 + report.nbytes
            file.write(b"after")
        data = (tmp_path / "a.bin").read_bytes()
        assert (data[:6], data[-5:]) == (b"before", b"after")
        assert_same(torch.load(io.BytesIO(data[6:-5])), weights(9))

    def test_a_temporary_file_can_be_read_back(self):
        with tempfile.NamedTemporaryFile() as file:
            suresave.save(weights(1), file)
            file.seek(0)
            assert_same(suresave.load(file), weights(1))

    def test_a_wrapper_with_a_descriptor_is_not_bypassed(self, tmp_path):
        with gzip.open(tmp_path / "a.gz", "wb", compresslevel=1) as file:
            suresave.save(weights(9), file)
        unpacked = gzip.decompress((tmp_path / "a.gz").read_bytes())
        assert_same(torch.load(io.BytesIO(unpacked)), weights(9))

    def test_an_object_may_keep_what_it_is_handed(self):
        class Keeper(list):
            write = list.append

        state = [torch.randn(5_000_000)]
        suresave.save(state, keeper := Keeper())
        assert_same(torch.load(io.BytesIO(b"".join(keeper))), state)

    def test_a_missing_folder_is_named(self, tmp_path):
        with pytest.raises(FileNotFoundError, match=r"folder .*missing does not exist") as error:
            suresave.save(1, tmp_path / "missing/a.pt")
        assert error.value.cause == "bad-path"
        assert isinstance(error.value, RuntimeError)  # which is what torch.save raises

    @pytest.mark.parametrize("name", ["", "new/", "a\0b", "x" * 300])
    def test_what_cannot_be_a_file_is_a_bad_path(self, name, tmp_path):
        for path in (f"{tmp_path}/{name}", tmp_path):
            with pytest.raises(suresave.CheckpointError) as error:
                suresave.save(1, path)
            assert error.value.cause == "bad-path"
        assert not os.listdir(tmp_path)

    def test_what_is_no_binary_file_is_a_type_error(self):
        for target in (3, io.StringIO()):
            with pytest.raises(TypeError, match=r"binary|text mode"):
                suresave.save(1, target)


def test_errors_cross_process_boundaries(tmp_path):
    with pytest.raises(suresave.CheckpointError) as error:
        suresave.save(1, tmp_path / "missing/a.pt")
    copy = pickle.loads(pickle.dumps(error.value))
    assert (type(copy), copy.cause, copy.errno) == (type(error.value), "bad-path", 2)
    assert str(copy) == str(error.value)
