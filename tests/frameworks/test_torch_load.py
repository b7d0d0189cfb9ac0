"""A trainer's `torch.load` under `suresave run`, and what that says when a trainer dies."""

import contextlib
import gzip
import io
import os
import pickle
import shlex
import signal
import subprocess
import sys
import warnings
import zipfile

import pytest
import torch

import suresave
import suresave.loading  # so that no child has to
from suresave.tensors import checked_reader
from tests import rigs
from tests.states import assert_same, data_offset, flip_bit, weights
from tests.storage.protected import protected

needs_mmap = pytest.mark.skipif(torch.__version__ < "2.1", reason="mmap needs torch 2.1")
needs_2_6 = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Its two large tensors are read by threads, and the others by torch."""
    monkeypatch.setattr(checked_reader, "_FETCHED_FROM_BYTES", 2 * rigs.MB)
    empty = torch.empty(0)
    model = {"bias": torch.randn(9), "weight": torch.randn(300_000), "gate": torch.randn(300_001)}
    torch.save({"model": model, "empty": [empty, empty.view(torch.int32)]}, tmp_path / "a.pt")
    return tmp_path / "a.pt"


def damage(path, record="data/1"):
    flip_bit(path, data_offset(path, record) + 5)


def from_file(path, opener=open, prefix=0, **options):
    with opener(path, "rb") as file:
        file.seek(prefix)
        return torch.load(file, **options), file.tell()


def outcome(load):
    """What a program can see of a load."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            result = repr(described(load()))
        except Exception as error:
            result = type(error), str(error)
    return result, [(str(each.message), each.filename, each.lineno) for each in seen]


def described(value):
    if isinstance(value, torch.Tensor):
        has_data = type(value) is torch.Tensor and not value.is_meta
        digest = has_data and hash(value.numpy().tobytes())
        return type(value), value.dtype, value.device, value.shape, digest
    if isinstance(value, (dict, list, tuple)):
        return [described(each) for each in (value.items() if isinstance(value, dict) else value)]
    return value if isinstance(value, (int, str)) else type(value)


def both_ways(loads, **options):
    """Asserts that each gives what it does under stock. Returns what was said."""

    def outcomes():
        return {name: outcome(load) for name, load in loads.items()}

    ours, said = protected(outcomes, **options)
    assert ours == rigs.in_child(outcomes)
    return said


def ways_to_pass(path):
    fsspec = pytest.importorskip("fsspec")
    data = path.read_bytes()
    (behind := path.with_name("behind.pt")).write_bytes(b"prefix" + data)
    (packed := path.with_name("a.pt.gz")).write_bytes(gzip.compress(data, 0))
    return {
        "path": lambda: torch.load(path),
        "open file": lambda: from_file(path),
        "unbuffered": lambda: from_file(path, lambda *args: open(*args, buffering=0)),
        "fsspec": lambda: from_file(path, fsspec.filesystem("file").open),
        "behind a prefix": lambda: from_file(behind, prefix=6),
        "buffer": lambda: from_file(path, lambda *_: io.BytesIO(data)),
        "gzip": lambda: from_file(packed, gzip.open),
    }


@pytest.mark.parametrize("strict", [False, True])
def test_a_sound_file_loads_as_under_stock_however_it_is_passed(path, strict):
    assert both_ways(ways_to_pass(path), strict=strict) == ""


@pytest.mark.parametrize(("record", "key"), [("data/0", "model.bias"), ("data/1", "model.weight")])
@pytest.mark.slow
def test_damage_is_named_and_the_load_gives_what_stock_gives(path, record, key):
    damage(path, record)
    loads = ways_to_pass(path)
    if torch.__version__ < "2.1":  # which cannot load that
        del loads["behind a prefix"]
    for load in loads.values():
        ours, said = protected(lambda load=load: outcome(load))
        assert ours == outcome(load)
        assert said.count("DAMAGED") == 1
        assert f"data of {key} " in said


@pytest.mark.slow
def test_every_argument_and_switch_is_torchs_own(path, monkeypatch):
    def under(variable, **options):
        with monkeypatch.context() as patches:
            patches.setenv(variable, "1")
            return torch.load(path, **options)

    def within(context):
        with context():
            return torch.load(path)

    def faked():
        from torch._subclasses.fake_tensor import FakeTensorMode

        return within(FakeTensorMode)

    def mapped_by_default():
        from torch.utils.serialization import config

        return within(lambda: config.patch({"load.mmap": True}))

    legacy, script, foreign = (path.with_name(f"{name}.pt") for name in "bcd")
    torch.save(torch.ones(2), legacy, _use_new_zipfile_serialization=False)
    torch.save([torch.ones(2), range(3)], foreign)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(script))
    loads = {
        "by keyword": lambda: torch.load(f=str(path), map_location=torch.device("cpu")),
        "meta": lambda: torch.load(path, "meta"),
        "table": lambda: torch.load(path, {"cpu": "meta"}),
        "function": lambda: torch.load(path, lambda storage, tag: storage),
        "no device": lambda: torch.load(path, "nowhere"),
        "module": lambda: torch.load(path, pickle_module=pickle, encoding="latin-1"),
        "conflict": lambda: torch.load(path, pickle_module=pickle, weights_only=True),
        "bad option": lambda: torch.load(path, weights_only=False, colour=1),
        "mmap": lambda: torch.load(path, mmap=True),
        "mmap of a file": lambda: from_file(path, mmap=True),
        "mmap by default": mapped_by_default,
        "fake": faked,
        "skip_data": lambda: list(within(torch.serialization.skip_data)),
        "default device": lambda: within(lambda: torch.device("meta")),
        "forced": lambda: under("TORCH_FORCE_WEIGHTS_ONLY_LOAD", weights_only=False),
        "lifted": lambda: under("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"),
        "debug": lambda: under("TORCH_SERIALIZATION_DEBUG"),
        "refused": lambda: torch.load(foreign, weights_only=True),
        "listed": lambda: torch.serialization.get_unsafe_globals_in_checkpoint(foreign),
        "legacy": lambda: from_file(legacy),
        "script": lambda: torch.load(script, weights_only=False),
        "refused script": lambda: torch.load(script, weights_only=True),
        "missing": lambda: torch.load(path.with_name("missing.pt")),
        "no file": lambda: torch.load(3.5),
        "grown": lambda: torch.load(path)["model"]["weight"].resize_(10**6),
        "shared": lambda: torch.load(path)["model"]["weight"].share_memory_(),
    }
    for strict in (False, True):
        assert both_ways(loads, strict=strict) == ""


class Counted:
    """Notes each time that its pickle runs."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_pickle_of_a_damaged_file_runs_once(path, tmp_path):
    torch.save([Counted(tmp_path / "ran"), *weights(3).values()], path)
    damage(path, "data/0")
    count, said = protected(lambda: len(torch.load(path, weights_only=False)))
    assert (count, (tmp_path / "ran").is_dir(), "data of [1] " in said) == (2, True, True)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    ("record", "words"),
    [("data/0", "model.bias"), ("data/2", "model.gate"), ("data.pkl", "record data.pkl")],
)
def test_strict_makes_damage_an_error_that_is_also_printed(path, record, words, weights_only):
    damage(path, record)
    error, said = protected(lambda: torch.load(path, weights_only=weights_only), strict=True)
    assert (error.cause, words in str(error), said) == ("corrupt-file", True, str(error))


def test_under_strict_a_cut_file_is_called_cut_and_caught_as_before(path):
    os.truncate(path, 5000)
    stock_class = outcome(lambda: torch.load(path))[0][0]

    def load():
        with pytest.raises(stock_class) as caught:
            torch.load(path)
        return caught.value.cause

    assert protected(load, strict=True)[0] == "truncated-file"


@needs_mmap
def test_mmap_reads_no_tensor_unless_strict(path):
    damage(path)
    assert protected(lambda: len(torch.load(path, mmap=True))) == (2, "")
    error, _ = protected(lambda: torch.load(path, mmap=True), strict=True)
    assert "data of model.weight " in str(error)


@needs_2_6
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_files_without_checksums_raise_no_alarm(path, strict):
    def save_and_load():
        torch.serialization.set_crc32_options(False)
        torch.save(weights(3), buffer := io.BytesIO())
        torch.serialization.set_crc32_options(True)
        with torch.serialization.skip_data():
            torch.save(weights(3), holes := io.BytesIO())
        return [len(torch.load(io.BytesIO(each.getvalue()))) for each in (buffer, holes)]

    assert protected(save_and_load, strict=strict) == ([1, 1], "")


@pytest.mark.slow
def test_a_file_that_was_zipped_again_is_checked(path):
    with (
        zipfile.ZipFile(path) as old,
        zipfile.ZipFile(again := path.with_name("b.pt"), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name), compresslevel=0)
    assert both_ways({"sound": lambda: from_file(again)}, strict=True) == ""
    flip_bit(again, data_offset(again, "data/1") + 99)
    assert "data of model.weight " in protected(lambda: len(torch.load(again)))[1]


@pytest.mark.slow
def test_no_flipped_bit_changes_what_is_loaded_without_a_word(tmp_path):
    state = {"a": torch.arange(9.0), "step": 5}
    good = suresave.save(state, tmp_path / "a.pt").path.read_bytes()

    def sweep():
        caught = 0
        for offset in range(len(good)):
            (bad := bytearray(good))[offset] ^= 1 << offset % 8
            try:
                loaded = torch.load(io.BytesIO(bad), weights_only=True)
            except Exception as error:
                caught += isinstance(error, suresave.CheckpointError)
            else:
                assert_same(loaded, state)
        return caught

    assert protected(sweep, strict=True)[0] > 200


@pytest.mark.slow
def test_a_data_set_is_left_alone_and_a_small_checkpoint_after_it_is_not(tmp_path):
    for name in ("sample.pt", "small.pt"):
        torch.save({"x": torch.ones(9)}, tmp_path / name)
        damage(tmp_path / name, "data/0")
    torch.save({"x": torch.ones(9)}, tmp_path / "sound.pt")

    def read(name):
        return len(torch.load(tmp_path / name))

    def train():
        for name in ["sound.pt"] * 100 + ["sample.pt"]:
            read(name)
        list(torch.utils.data.DataLoader(["sample.pt"], None, num_workers=1, collate_fn=watched))
        read("small.pt")

    def watched(name):
        suresave.events.listeners.append(lambda event: os._exit(1))
        return read(name)

    said = protected(train)[1]
    assert ("sample.pt" in said, "small.pt" in said) == (False, True)
    assert "sample.pt" in str(protected(train, strict=True)[0])


def test_the_library_does_its_own_checks_under_run(path):
    damage(path, "data/0")
    assert protected(lambda: len(suresave.load(path, "meta", verify=False)), strict=True) == (2, "")


@needs_2_6
@pytest.mark.slow
def test_an_item_of_dcp_is_checked_and_named(path, tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"layer": {"weight": torch.full((600_000,), 2.0)}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=tmp_path / "out")
        assert protected(lambda: dcp.load(state, checkpoint_id=tmp_path / "out")) == (None, "")
        flip_bit(tmp_path / "out/__0_0.distcp", 1_000_000)
        said = protected(lambda: dcp.load(state, checkpoint_id=tmp_path / "out"))[1]
    assert "__0_0.distcp. The data of layer.weight " in said


@needs_2_6
@pytest.mark.slow
def test_a_load_inside_a_compiled_function_is_checked(path):
    def step(x):
        return x + torch.load(path)["model"]["weight"][:2]

    def compiled():
        from torch._dynamo.utils import counters

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = torch.compile(step, backend="eager")(torch.ones(2))
        return result.tolist(), counters["stats"]["unique_graphs"]

    damage(path, "data/2")
    ours, said = protected(compiled)
    assert (ours, "model.gate" in said) == (rigs.in_child(compiled), True)


@pytest.mark.slow
def test_what_a_signal_handler_raises_reaches_the_program(path):
    def interrupt(storage, tag):
        if storage.nbytes() > rigs.MB:
            signal.raise_signal(signal.SIGUSR1)

    def time_out(*_):
        raise TimeoutError

    def load():
        signal.signal(signal.SIGUSR1, time_out)
        with pytest.raises(TimeoutError):
            torch.load(path, interrupt)
        return len(torch.load(path))

    assert protected(load) == (2, "")


@pytest.mark.slow
def test_a_torch_that_opens_files_otherwise_loads_unchecked_and_says_so(path):
    def later():
        from tests.versions import later_torch

        later_torch.rename("_open_zipfile_reader")
        with contextlib.redirect_stderr(stderr := io.StringIO()):
            suresave.install()
        suresave.integrations.installation._run.log.remove()
        return len(torch.load(path)), "loads are not checked" in stderr.getvalue()

    assert rigs.in_child(later) == (2, True)


@pytest.mark.slow
def test_under_run_damage_is_told_once_with_a_command_that_can_be_pasted(tmp_path):
    (tmp_path / "my run").mkdir()
    torch.save({"first": weights(20), "second": weights(20)}, path := tmp_path / "my run/it's.pt")
    damage(path)
    source = """
        import io, os, torch
        path = os.path.join("my run", "it's.pt")
        with open(path, "rb") as file:
            for source in (path, file):
                print([part["weight"].unique().tolist() for part in torch.load(source).values()])
            print(file.tell())
    """
    result = rigs.run_protected(tmp_path, source)
    assert result.stdout == rigs.run_python(tmp_path, source).stdout
    assert result.stderr.count("data of second.weight ") == 1
    words = shlex.split(result.stderr.split("`suresave ")[1].partition("`")[0])
    subprocess.run([sys.executable, "-m", "suresave", *words], cwd=tmp_path, capture_output=True)
    assert_same(torch.load(tmp_path / "OUT")["first"], weights(20))
    assert (
        "the file is damaged" in rigs.run_protected(tmp_path, source, "--strict", expect=1).stderr
    )


@pytest.mark.slow
def test_a_known_cause_is_explained_after_the_traceback_and_others_are_not(tmp_path):
    source = "import torch; torch.nn.Linear(2, 2).load_state_dict({'module.weight': 1})"
    stderr = rigs.run_protected(tmp_path, source, expect=1).stderr
    assert "key-mismatch" in stderr.partition("Unexpected key(s)")[2]
    stderr = rigs.run_protected(
        tmp_path, "import torch; torch.ones(2) @ torch.ones(3)", expect=1
    ).stderr
    assert stderr.count("suresave:") == 1  # the summary


def test_a_swallowed_load_of_a_damaged_file_points_to_salvage(tmp_path):
    torch.save([weights(1), weights(1)], tmp_path / "cut.pt")
    os.truncate(tmp_path / "cut.pt", 1_500_000)
    torch.save(print, tmp_path / "sound.pt")
    result = rigs.run_protected(
        tmp_path,
        """
        import torch
        for name in ("cut.pt", "sound.pt", "missing.pt"):
            try:
                torch.load(name, weights_only=True)
            except Exception as error:
                print(type(error).__name__)
        """,
    )
    assert result.stdout.split() == ["RuntimeError", "UnpicklingError", "FileNotFoundError"]
    assert result.stderr.count("torch.load failed") == 1
    assert "`suresave salvage cut.pt -o OUT`" in result.stderr


def test_a_trainer_that_the_oom_killer_took_is_told_so(tmp_path):
    with rigs.memory_cgroup(150 * rigs.MB) as members:
        result = rigs.run_protected(
            tmp_path,
            "hoard = [b'x' * 10**7 for _ in range(99)] + [bytearray(b'x') * 10**9]",
            expect=-9,
            preexec_fn=lambda: members.write_text(str(os.getpid())),
        )
    assert "host-memory" in result.stderr
