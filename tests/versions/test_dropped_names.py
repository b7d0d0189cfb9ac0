"""A later torch, without one of the private names that suresave uses."""

import ast
import gc
import io
import os
import weakref
import zipfile

import pytest
import torch

import suresave
from suresave.repair.verification import verify_shards
from tests import rigs
from tests.checkpointer import needs_checkpointer
from tests.distributed import jobs
from tests.distributed.guard import jobs as guarded
from tests.states import assert_same, data_offset, flip_bit, value_in, weights
from tests.versions import later_torch

pytestmark = [rigs.posix_only, needs_checkpointer, pytest.mark.slow]

FALLBACK = "saving falls back to torch.save"
FOR_PICKLING = {
    "DisableTorchFunction", "_backward_hooks", "_cdata", "_internal", "_pickle_storage_type",
    "_rebuild_tensor_v2", "_size", "_untyped_storage", "_utils",
}  # fmt: skip
FOR_RANKS = {
    "_get_backend", "_local_tensor", "_timeout", "pg_map",
    *later_torch.private_names_in("src/suresave/distributed/internals.py"),
}  # fmt: skip
# Whatever is added to either file is tested too.
FOR_ONE_PROCESS = {
    "DisableTorchFunction", "_metadata", "_typed_storage", "detect_fake_mode",
    *later_torch.private_names_in("src/suresave/tensors/private.py"),
} - FOR_RANKS  # fmt: skip


def without(name, function):
    """What `function` returns under the later torch, and the notices on the way."""

    def child():
        later_torch.rename(name)
        notices = jobs.notices()
        return function(), [notice for notice in notices if "private name" in notice]

    return rigs.in_child(child)


def varied_state():
    base = torch.arange(12.0).reshape(3, 4)
    return {
        "views": [base, base[1], base.t()],
        "parameter": torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
        "empty": torch.zeros(0, 3),
        "step": 7,
    }


def records_of(file):
    with zipfile.ZipFile(file) as archive:
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        return {short: archive.read(name) for short, name in names.items() if short[:4] == "data"}


@pytest.fixture(scope="module")
def undisturbed():
    """The end of a run under today's torch. It also imports all that the later one must rename."""
    from tests.checkpointer.loops import Training

    torch.compile(torch.nn.Identity(), backend="eager")
    return Training().run_without_checkpoints(5)


@pytest.mark.parametrize("name", sorted(FOR_ONE_PROCESS))
def test_saving_loading_and_resuming_work_without(name, undisturbed, tmp_path):
    from tests.checkpointer.loops import Training

    def use_everything():
        state, path = varied_state(), tmp_path / "a.pt"
        assert suresave.plan(state).nbytes == suresave.save(state, path).nbytes
        assert suresave.plan(state).nbytes == path.stat().st_size
        torch.save(state, stock := io.BytesIO())
        assert records_of(path) == records_of(stock)

        pending = suresave.save_async(state, path)
        state["views"][0].zero_()
        pending.result()
        assert_same(suresave.load(path), varied_state())
        flip_bit(path, data_offset(path, "data/0"))
        with pytest.raises(suresave.CheckpointError, match="fails its checksum"):
            suresave.load(path)

        Training().run(tmp_path / "run", 3, every=1)
        return Training().run(tmp_path / "run", 5)

    result, warnings = without(name, use_everything)
    assert result == undisturbed
    assert len(warnings) == (name in FOR_PICKLING)
    assert all(FALLBACK in warning and name in warning for warning in warnings)


@pytest.mark.parametrize("name", sorted(FOR_RANKS | {"_pickle_storage_type"}))
def test_sharded_saves_resume_without(name, tmp_path):
    import torch.distributed.checkpoint as dcp
    import torch.distributed.fsdp

    def rank_main(rank):
        jobs.Sharded(rank).run(tmp_path / "run", 2)
        resumed = jobs.Sharded(rank).run(tmp_path / "run", 4)
        straight = jobs.Sharded(rank)
        for _ in range(4):
            straight.train()
        assert (resumed.resumed_at, resumed.whole()) == (2, straight.whole())

        stock = {"model": jobs.Sharded(rank).model.state_dict()}
        dcp.load(stock, checkpoint_id=tmp_path / "run/step-00000004")
        loaded = stock["model"]["0.weight"].full_tensor()
        assert torch.equal(loaded, straight.model[0].weight.full_tensor())

    without(name, lambda: jobs.run_ranks(2, rank_main))
    assert verify_shards(str(tmp_path / "run/step-00000004")).status == "ok"


@pytest.mark.parametrize("name", ["_update_default_pg", "_world"])
def test_the_guard_ends_a_deadlock_without(name, tmp_path):
    with guarded.running(
        tmp_path, guarded.deadlock, before=lambda _: later_torch.rename(name)
    ) as job:
        assert all(job.exit_codes())
    assert job.output.count("Ending the job") == 1


class TestTheFallbackKeepsThePromises:
    def falling_back(self, function):
        result, [warning] = without("_pickle_storage_type", function)
        assert FALLBACK in warning
        return result

    def test_a_full_disk_keeps_the_previous_file(self, small_disk):
        path = small_disk(3) / "a.pt"

        def save_twice():
            suresave.save(weights(2, 1), path)
            with pytest.raises(suresave.CheckpointError) as error:
                suresave.save(weights(2, 2), path)
            return error.value.cause

        assert self.falling_back(save_twice) == "disk-full"
        assert (os.listdir(path.parent), value_in(path)) == (["a.pt"], 1)

    @rigs.linux_only
    def test_it_needs_no_copy_of_the_tensors(self, tmp_path):
        def save():
            state = weights(120)
            rigs.cap_address_space(60 * rigs.MB)
            suresave.save(state, tmp_path / "a.pt")

        self.falling_back(save)
        assert value_in(tmp_path / "a.pt") == 1

    def test_it_keeps_no_storage_alive(self, tmp_path):
        def save():
            gc.disable()
            state = weights(0.1)
            storage = weakref.ref(state["weight"].untyped_storage())
            suresave.save(state, tmp_path / "a.pt")
            del state
            return storage() is None

        assert self.falling_back(save)

    def test_bad_values_are_named_or_dropped(self, tmp_path):
        def save():
            hollow = torch.ones(4)
            hollow.untyped_storage().resize_(0)
            with pytest.raises(suresave.CheckpointError, match=r"model\.w has the shape \[4\]"):
                suresave.save({"model": {"w": hollow}}, tmp_path / "a.pt")
            state = {"hook": (torch.ones(2), lambda: 0), **weights(0.1)}
            with pytest.warns(UserWarning, match="cannot be pickled"):
                return suresave.save(state, tmp_path / "a.pt", unpicklable="drop").dropped

        assert self.falling_back(save) == ["hook[1]"]
        assert value_in(tmp_path / "a.pt") == 1

    def test_a_checkpointer_still_passes_over_nan(self, tmp_path):
        from tests.checkpointer.loops import Tiny, resume

        def train():
            tiny = Tiny()
            with suresave.Checkpointer(tmp_path, tiny.state, every=1, keep=1) as checkpoints:
                tiny.train(checkpoints, [1])
                tiny.model.weight.data.fill_(torch.nan)
                checkpoints.step(2)
            return resume(tmp_path, tiny.state)

        assert self.falling_back(train) == 1

    def test_under_run_it_warns_once_and_protects_each_save(self, tmp_path):
        source = f"""
            import os, sys, torch
            sys.path.append({str(rigs.ROOT)!r})
            from tests.versions import later_torch
            later_torch.rename("_pickle_storage_type")
            for value in (1.0, 2.0):
                torch.save({{"weight": torch.full((500_000,), value)}}, "last.pt")
                os.link("last.pt", f"{{value}}.pt")
        """
        stderr = rigs.run_protected(tmp_path, source).stderr
        assert (stderr.count(FALLBACK), "2 saves protected" in stderr) == (1, True), stderr
        assert [value_in(tmp_path / f"{value}.pt") for value in (1.0, 2.0)] == [1, 2]


def test_a_torch_save_that_is_past_knowing_is_not_blamed_on_the_state(tmp_path):
    def save():
        torch.save = lambda obj, f: None
        with pytest.raises(RuntimeError, match=r"Upgrade suresave, or use torch\.save") as error:
            suresave.save(weights(0.1), tmp_path / "a.pt", unpicklable="drop")
        return isinstance(error.value, suresave.CheckpointError)

    assert without("_size", save) == (False, [])
    assert not os.listdir(tmp_path)


def test_load_survives_other_arguments_of_torchs_unpickling(tmp_path, monkeypatch):
    stock, path = torch.serialization._load, tmp_path / "a.pt"

    def later_load(reader, *arguments, **options):
        if not isinstance(reader, torch._C.PyTorchFileReader):
            raise TypeError("incompatible function arguments")
        return stock(reader, *arguments, **options)

    suresave.save(varied_state(), path)
    monkeypatch.setattr(torch.serialization, "_load", later_load)
    assert_same(suresave.load(path), varied_state())


def test_no_other_file_of_the_core_reaches_for_a_private_name():
    source = rigs.ROOT / "src/suresave"
    found = []
    for path in source.rglob("*.py"):
        is_exempt = path.name in ("private.py", "internals.py") or path.parent.name == "frameworks"
        if not is_exempt:
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom)):
                    words = ast.unparse(node).replace(".", " ").split()
                    if {"torch", "distributed"} & set(words) and any(map(_is_private, words)):
                        found.append(f"{path.name}: {ast.unparse(node)}")
    assert not found


def _is_private(word):
    return word.startswith("_") and not word.startswith("__")
