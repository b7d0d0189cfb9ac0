"""ColossalAI's Booster on two CPU ranks, with its TorchDDP plugin and with none."""

import json
import re

import pytest

from tests import sharded

pytestmark = pytest.mark.trainers

LOOP = "from colossalai_loop import *"


def run(folder, source, *arguments, protected=True, uses=LOOP, **options):
    return sharded.run("current", folder, uses, source, *arguments, protected=protected, **options)


def test_a_killed_run_resumes_bit_for_bit_without_suresave(tmp_path):
    source = """
        def job(shard, name, is_killed=False):
            loop, folder = Loop(), Path(f"{name}-{shard}")
            if saved := sorted(folder.glob("*-scheduler")):
                loop.load(str(saved[-1]).removesuffix("-scheduler"))
            torch.distributed.barrier()
            folder.mkdir(exist_ok=True)
            record(f"{folder} starts", loop.scheduler.last_epoch)
            for step in range(loop.scheduler.last_epoch + 2, 7, 2):
                loop.train(step)
                if is_killed and step == 4 and rank() == 0:
                    kill_all_at_change(3, inside=folder)
                loop.save(folder / str(step), shard)
            record(str(folder), loop.state())

        for shard in (False, True):
            run(job, shard, sys.argv[1])
            if sys.argv[1] == "protected":
                assert on_ranks(job, shard, "killed", True) == [-9, -9]
            else:
                run(job, shard, "killed")
    """
    output, protected = run(tmp_path, source, "protected")
    _, stock = run(tmp_path, source, "stock", protected=False)

    for shard in (False, True):
        assert stock[f"killed-{shard} starts"] == [2, 2]
        assert (
            stock[f"killed-{shard}"] == stock[f"stock-{shard}"] == protected[f"protected-{shard}"]
        )
        ours, theirs = tmp_path / f"protected-{shard}", tmp_path / f"stock-{shard}"
        assert sharded.names_in(ours) == sharded.names_in(theirs)
    for name in ("model/pytorch_model", "optimizer/pytorch_optim"):
        index = f"6-{name}.bin.index.json"
        assert (ours / index).read_bytes() == (theirs / index).read_bytes()
    rehearsed, first_save, *_ = sharded.notices(output)
    assert sharded.rehearsed_bytes(rehearsed) == sharded.about(*tmp_path.glob("stock-False/2-*"))
    assert first_save.startswith("protected protected-False/2-model")


def test_shards_that_are_saved_again_are_old_or_new_after_a_kill_at_any_point(tmp_path):
    source = """
        import shutil

        def save(folder, step, shard_mb, kill_at=None):
            loop = Loop(plugin=None)
            loop.train(step)
            record(f"step {step}", loop.state()[1])
            if kill_at:
                kill_all_at_change(kill_at, inside=folder)
            loop.booster.save_optimizer(loop.optimizer, folder, True, size_per_shard=shard_mb)

        def load():
            for folder in sorted(Path().glob("cut*")):
                loop = Loop(plugin=None)
                loop.booster.load_optimizer(loop.optimizer, str(folder))
                record(folder.name, loop.state()[1])

        if sys.argv[1] == "load":
            run(load, count=1)
            sys.exit()
        run(save, "old", 1, SHARD_MB, count=1)
        for number in itertools.count(1):  # each time to fewer shards
            shutil.copytree("old", f"cut{number}")
            if (codes := on_ranks(save, f"cut{number}", 2, 1.5, number, count=1)) != [-9]:
                assert codes == [0]
                break
            shutil.copytree(f"cut{number}", f"again{number}")
        run(lambda: [save(str(f), 2, 1.5) for f in Path().glob("again*")], count=1)
    """
    output, saved = run(tmp_path, source, "kill")
    _, loaded = run(tmp_path, source, "load", protected=False)

    assert {state for (state,) in loaded.values()} == {*saved["step 1"], *saved["step 2"]}
    indexes = [json.loads(path.read_text()) for path in tmp_path.glob("cut*/*.index.json")]
    assert any("/" in index["metadata"]["param_groups"] for index in indexes)  # into the spare
    assert not re.search(r"(old|cut\d+) grows by", output)  # shards are no series of checkpoints
    for folder in tmp_path.glob("again*"):  # the next save has cleared what the kill left
        assert not list(folder.glob(".suresave*"))


def test_a_sharded_save_that_fails_leaves_the_old_one(tmp_path, small_disk):
    source = """
        from colossalai.utils import safetensors

        def attempt(name, save):
            try:
                save()
            except Exception as error:
                record(name, str(error))

        def job(disk):
            loop = Loop(plugin=None)
            save = lambda path: loop.booster.save_model(
                loop.model, path, True, size_per_shard=SHARD_MB, use_safetensors=True
            )
            save(f"{disk}/model")
            loop.train(1)
            save(f"{disk}/model")  # there is room for one copy
            save("model")
            record("saved", loop.state()[0])
            attempt("full", lambda: save(f"{disk}/second"))
            loop.train(2)
            loop.free_a_weight()
            attempt("freed", lambda: save("model"))
            attempt("freed async", lambda: safetensors.save("async", loop.model.state_dict()))
            for path in ("model", f"{disk}/model"):
                loop = Loop(plugin=None)
                loop.booster.load_model(loop.model, path)
                record(path, loop.state()[0])

        run(job, sys.argv[1], count=1)
    """
    disk = small_disk(2.2)

    output, results = run(tmp_path, source, disk, options=["--wait-for-space", "0"])

    assert results["model"] == results[f"{disk}/model"] == results["saved"]
    assert "replaced one by one, as the disk has no room for a second copy" in output
    assert "the disk is full" in results["full"][0]
    assert not list(disk.glob("second/*.json"))
    assert results["freed"][0].startswith("Cannot save model/model-00002.safetensors")
    assert "2.weight" in results["freed"][0] and "2.weight" in results["freed async"][0]
    assert not list(tmp_path.glob("model/.suresave*"))


def test_keep_takes_no_shard_for_an_older_checkpoint(tmp_path):
    source = """
        def job():
            loop = Loop()
            for step in (11, 12):
                loop.train(step)
                loop.booster.save_optimizer(loop.optimizer, f"epoch_{step}", True, size_per_shard=1)
            torch.distributed.barrier()
            record("saved", loop.state()[1])
            loop = Loop()
            loop.booster.load_optimizer(loop.optimizer, "epoch_12")
            record("loaded", loop.state()[1])

        run(job)
    """
    _, results = run(tmp_path, source, options=["--keep", "epoch_*/*-0*.bin=1"])

    assert results["loaded"] == results["saved"]
    assert not list(tmp_path.glob("epoch_11/*-0*.bin"))


def test_updates_that_its_own_loss_scaler_skips_are_called_out(tmp_path):
    source = """
        from colossalai.amp.naive_amp.mixed_precision_optimizer import MixedPrecisionOptimizer

        def job():
            colossalai.launch_from_torch()
            model = torch.nn.Linear(4, 4).half()
            optimizer = MixedPrecisionOptimizer(torch.optim.SGD(model.parameters()), "fp16")
            for _ in range(99):
                optimizer.backward(model(torch.full((1, 4), 6e4).half()).square().sum())
                optimizer.step()
                optimizer.zero_grad()

        run(job)
    """
    output, _ = run(tmp_path, source)

    assert output.count("50 of the last 50 updates were skipped") == 1


def test_an_unknown_version_saves_in_its_own_way_with_one_line(tmp_path):
    later_release = (
        "import wrapt\n"
        "def rename(module): module.__version__ = '1.0.0'\n"
        "wrapt.register_post_import_hook(rename, 'colossalai.version')\n"
    )
    source = """
        def job():
            loop = Loop()
            for step in (1, 2):
                loop.train(step)
                loop.save("last", shard=True)
            record("saved", loop.state())
            loop.load("last")
            record("loaded", loop.state())

        run(job)
    """
    output, results = run(tmp_path, source, uses=later_release + LOOP)

    assert results["loaded"] == results["saved"]
    (line,) = [notice for notice in sharded.notices(output) if "not known" in notice]
    assert "colossalai 1.0.0" in line
    assert "Rehearsed" not in output
