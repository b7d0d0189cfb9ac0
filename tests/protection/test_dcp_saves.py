"""A program's own saves through torch.distributed.checkpoint, alone and on real ranks."""

import errno
import itertools
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import suresave
from suresave import events
from suresave.integrations import installation
from suresave.protection import folder_saves
from suresave.repair.verification import verify_shards
from suresave.storage.os import system
from tests import rigs
from tests.distributed import jobs
from tests.frameworks.scripts import forked_ranks
from tests.rigs import MB

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
has_save = pytest.mark.skipif(not hasattr(dcp, "async_save"), reason="torch 2.0 lacks these calls")
is_recent = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs a later torch's options")
FILES = [".metadata", "__0_0.distcp", "__1_0.distcp"]


@pytest.fixture(autouse=True)
def _ledgers_go_with_the_test(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temp")))


@pytest.fixture(autouse=True)
def _each_rank_saves_its_own_tensors(monkeypatch):
    """torch 2.0 takes plain tensors from the coordinator alone."""
    if not hasattr(dcp, "async_save"):
        stock = dcp.DefaultSavePlanner.set_up_planner
        monkeypatch.setattr(
            dcp.DefaultSavePlanner, "set_up_planner", lambda self, own, _: stock(self, own, True)
        )


class Heard(list):
    def of(self, kind):
        return [event for event in self if event.kind == kind]

    @property
    def words(self):
        return "\n".join(event.message for event in self if event.message)


def protect(**options):
    """For a forked process. Returns its events from now on."""
    suresave.install(**{"wait_for_space": 0, **options})
    events.listeners.append((heard := Heard()).append)
    return heard


def state(value, ranks=(0,), count=MB // 4):
    """1 MB for each rank, and what all have."""
    own = {f"w{rank}": torch.full((count,), float(value)) for rank in ranks}
    return {**own, "shared": torch.full((3,), float(value)), "step": value}


def save(saved, folder, writer=None, **options):
    writer = writer or dcp.FileSystemWriter(folder)
    return dcp.save_state_dict(saved, writer, **{"no_dist": not dist.is_initialized(), **options})


def load(into, folder):
    dcp.load_state_dict(into, dcp.FileSystemReader(folder), no_dist=True)
    return into


def values_in(folder, ranks=(0, 1), count=MB // 4):
    """Empty if DCP cannot load it."""
    try:
        loaded = load(state(-1, ranks, count), folder)
    except (dcp.CheckpointException, Exception):
        return set()
    return {loaded.pop("step"), *torch.cat(list(loaded.values())).unique().tolist()}


def save_on_ranks(value, folder):
    jobs.run_ranks(2, lambda rank: save(state(value, [rank]), folder) and None)


def errors_of(action):
    """By rank, what DCP's exception holds."""
    with pytest.raises(dcp.CheckpointException) as raised:
        action()
    return {rank: error for rank, (error, _) in raised.value.failures.items()}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Trap:
    """Acts in the middle of a save, when it is pickled."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def test_a_save_on_ranks_is_one_save_of_its_whole_size_and_spares_other_files(tmp_path):
    (folder := tmp_path / "last").mkdir()
    (folder / "notes.txt").write_text("mine")

    def work(rank):
        heard = protect()
        for value in (1, 2):
            save(state(value, [rank]), folder)
        return heard, values_in(folder)

    (first, seen), (second, seen_too) = jobs.run_ranks(2, work)
    assert seen == seen_too == values_in(folder) == {2}
    assert os.listdir(tmp_path) == ["last"]
    assert sorted(os.listdir(folder)) == [*FILES, "notes.txt"]
    counted = [(each.details["nbytes"], each.details["flaw"]) for each in first.of("saved")]
    assert (counted, second.of("saved")) == ([(size_of(folder) - 4, "")] * 2, [])
    assert "protected" in first.words and "(2.0 MB in" in first.words
    assert verify_shards(str(folder)).status == "ok"


def killed_in_a_save(folder, protected, before, more=dict, count=2):
    def job():
        dist.init_process_group("gloo")
        if protected:
            protect()
        before()
        save({**state(2, range(dist.get_rank(), 2, count)), **more()}, folder)

    return any(forked_ranks.on_ranks(job, count=count))


@rigs.posix_only
@pytest.mark.parametrize(("protected", "left"), [(False, set()), (True, {1})])
def test_a_kill_in_mid_save_costs_only_stock_its_checkpoint(tmp_path, protected, left):
    save_on_ranks(1, tmp_path / "last")

    def trap():
        return {"trap": Trap(forked_ranks.kill_all)} if dist.get_rank() else {}

    assert killed_in_a_save(tmp_path / "last", protected, lambda: None, trap)
    assert values_in(tmp_path / "last") == left


@rigs.posix_only
@pytest.mark.slow
@pytest.mark.parametrize("case", ["new", "swapped", "by pointer"])
def test_a_kill_at_any_moment_leaves_the_old_folder_or_the_new(tmp_path, case):
    save_on_ranks(1, tmp_path / "old")
    home, outcomes = tmp_path / "run", []
    for number in itertools.count(1):
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        if case != "new":
            shutil.copytree(tmp_path / "old", home / "last")

        def arm(number=number):
            if case == "by pointer":  # as on a network file system
                system.exchange = lambda one, other: False
            if dist.get_rank() == 0:
                forked_ranks.kill_all_at_change(number, home)

        # The long part, the commit over an old folder, is the coordinator's alone.
        if not killed_in_a_save(home / "last", True, arm, count=2 if case == "new" else 1):
            break
        outcomes.append(values_in(home / "last") if (home / "last").exists() else {1})
        if list(home.glob("last/.suresave-next-*")):
            assert verify_shards(str(home / "last")).status == "ok"
            assert not killed_in_a_save(home / "last", True, lambda: None, count=1)
            assert not list(home.glob("last/.suresave-*"))
    assert {1} in outcomes and {2} in outcomes
    assert [each for each in outcomes if each not in ({1}, {2})] == []


@pytest.mark.parametrize("protected", [False, True])
def test_a_full_disk_fails_all_ranks_and_costs_only_stock_its_checkpoint(small_disk, protected):
    folder = small_disk(3.5) / "last"
    save_on_ranks(1, folder)

    def work(rank):
        heard = protect() if protected else Heard()
        larger = state(2, [rank], count=MB * (1 + rank) // 2)
        errors = errors_of(lambda: save(larger, folder))
        return errors[1], len(heard.of("failed"))

    (error, reports), (error_too, reports_too) = jobs.run_ranks(2, work)
    assert values_in(folder) == ({1} if protected else set())
    if protected:
        assert (error.cause, error_too.errno) == ("disk-full", errno.ENOSPC)
        assert f"Cannot save {folder}/__1_0.distcp: the disk is full" in str(error)
        assert reports + reports_too == 1


def test_a_folder_that_is_a_mount_is_protected_too(small_disk):
    save_on_ranks(1, disk := small_disk(6))
    (disk / "notes.txt").touch()

    def work(rank):
        heard = protect(strict=True)
        save(state(2, [rank]), disk)
        return [event.details["flaw"] for event in heard.of("saved")]

    assert jobs.run_ranks(2, work) == [[""], []]
    assert (values_in(disk), sorted(os.listdir(disk))) == ({2}, [*FILES, "notes.txt"])


@pytest.mark.slow
def test_one_process_under_the_command_saves_and_loads_again(tmp_path):
    """What Windows can run of all this."""
    source = """
        import os, warnings, torch, torch.distributed.checkpoint as dcp
        warnings.simplefilter("ignore")
        os.makedirs("out/last")
        open("out/last/notes.txt", "w").close()
        for value in (1.0, 2.0):
            state = {"w": torch.full((300_000,), value), "step": value}
            dcp.save_state_dict(state, dcp.FileSystemWriter("out/last"), no_dist=True)
        loaded = {"w": torch.zeros(300_000), "step": 0}
        dcp.load_state_dict(loaded, dcp.FileSystemReader("out/last"), no_dist=True)
        print(loaded["w"].unique().item(), loaded["step"], *sorted(os.listdir("out/last")))
        if hasattr(dcp, "async_save"):  # the program ends without waiting for it
            dcp.async_save({"w": torch.ones(5_000_000)}, checkpoint_id="out/new")
    """
    result = rigs.run_protected(tmp_path, source, "--strict")
    assert result.stdout.split() == ["2.0", "2.0", *FILES[:2], "notes.txt"]
    assert "protected out" in result.stderr and "passed through" not in result.stderr
    if hasattr(dcp, "async_save"):
        assert load({"w": torch.zeros(5_000_000)}, tmp_path / "out/new")["w"].all()
    assert {*os.listdir(tmp_path / "out")} <= {"last", "new"}


def test_a_full_disk_pauses_the_ranks_until_there_is_room(small_disk):
    disk = small_disk(5)
    filler = rigs.fill(disk, leaving_bytes=MB * 3 // 2)  # for one rank

    def work(rank):
        heard = protect(wait_for_space=100)
        events.listeners.append(lambda event: event.kind == "paused" and filler.unlink(True))
        save(state(1, [rank]), disk / "last")
        return len(heard.of("paused"))

    assert sum(jobs.run_ranks(2, work)) >= 1
    assert (values_in(disk / "last"), os.listdir(disk)) == ({1}, ["last"])


@pytest.mark.parametrize("strict", [False, True])
def test_room_for_one_copy_means_an_overwrite_with_a_warning_unless_strict(small_disk, strict):
    folder = small_disk(2.5) / "last"
    save_on_ranks(1, folder)

    def work(rank):
        heard = protect(strict=strict)
        if strict:
            return errors_of(lambda: save(state(2, [rank]), folder))[0].cause
        save(state(2, [rank]), folder)
        return heard

    first, second = jobs.run_ranks(2, work)
    assert values_in(folder) == {1 if strict else 2}
    if strict:
        assert first == second == "unprotected"
    else:
        assert "no room for a second copy" in first.of("at-risk")[0].message
        assert "not atomic" in first.of("saved")[0].details["flaw"]
        assert len(first.of("at-risk") + second.of("at-risk")) == 1


class Halving(dcp.DefaultSavePlanner):
    calls = 0

    def resolve_data(self, item):
        self.calls += 1
        value = super().resolve_data(item)
        return value / 2 if isinstance(value, torch.Tensor) else value


@rigs.linux_only
@pytest.mark.slow
@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, Halving])
def test_memory_stays_flat_with_views_and_with_a_planner_that_makes_copies(tmp_path, planner):
    def views(whole):
        return {str(number): part for number, part in enumerate(whole.chunk(30))}

    def work():
        protect()
        save(state(1), tmp_path / "warm")
        whole, used = torch.arange(30 * MB, dtype=torch.float32), planner()
        Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        save(views(whole), tmp_path / "last", planner=used)
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        load(views(loaded := torch.empty_like(whole)), tmp_path / "last")
        expected = whole / 2 if planner is Halving else whole
        return peak - before, torch.equal(loaded, expected), getattr(used, "calls", 30)

    added, is_equal, calls = rigs.in_child(work)
    assert (is_equal, calls) == (True, 30)
    assert added < 64 << 20


def test_a_planner_may_hand_out_one_buffer_again_and_again(tmp_path):
    class Reusing(dcp.DefaultSavePlanner):
        buffer = torch.zeros(5)

        def resolve_data(self, item):
            return self.buffer.copy_(super().resolve_data(item))

    saved = {"a": torch.ones(5), "b": torch.arange(5.0)}
    rigs.in_child(lambda: (protect(strict=True), save(saved, tmp_path, planner=Reusing()))[1])
    assert repr(load({"a": torch.zeros(5), "b": torch.zeros(5)}, tmp_path)) == repr(saved)


@pytest.mark.parametrize("options", [{}, {"thread_count": 3}, {"single_file_per_rank": False}])
def test_odd_values_and_a_writers_options_give_stocks_files_and_values(tmp_path, options):
    def odd(scale):
        table = torch.arange(40_000.0).view(200, 200) * scale
        return {
            "column": table[:, 3], "row": table[5], "turned": table.clone().t(),
            "empty": torch.zeros(0, 3), "scalar": torch.tensor(3 * scale), "text": "x" * scale,
            "nested": {"half": table[7].bfloat16(), "list": [scale, table[9] > 0]},
            "complex": torch.complex(table[2], table[3]).conj()[:9],
            "repeated": torch.ones(1).expand(7) if scale else torch.zeros(7),
            "parameter": torch.nn.Parameter(table[1].clone()),
        }  # fmt: skip

    def write(folder):
        save(odd(1), folder, dcp.FileSystemWriter(folder, **options))

    write(stock := tmp_path / "stock")
    rigs.in_child(lambda: (protect(strict=True), write(tmp_path / "ours"))[1])
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(stock))
    assert size_of(tmp_path / "ours") < 1.1 * size_of(stock)
    with torch.no_grad():
        ours, theirs = load(odd(0), tmp_path / "ours"), load(odd(0), stock)
    assert repr(ours) == repr(theirs) != repr(odd(0))
    assert torch.equal(ours["turned"], theirs["turned"])


@is_recent
@pytest.mark.slow
def test_fsdp_with_a_caching_planner_resumes_and_has_stocks_metadata(tmp_path):
    import torch.distributed.fsdp

    def work(rank):
        heard, job = protect(strict=True), jobs.Sharded(rank)
        for step in (1, 2, 3):
            job.train()
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            folder = tmp_path / str(step)
            metadata = dcp.save({"model": job.model}, checkpoint_id=folder, planner=planner)
        fresh = jobs.Sharded(rank)
        dcp.load({"model": fresh.model}, checkpoint_id=folder)
        weights = [each.model[0].weight.full_tensor() for each in (job, fresh)]
        return torch.equal(*weights), len(heard.of("saved")), metadata

    (is_equal, saves, metadata), (is_equal_too, _, _) = jobs.run_ranks(2, work)
    assert (is_equal, is_equal_too, saves) == (True, True, 3)
    assert sorted(os.listdir(tmp_path)) == ["1", "2", "3"]
    assert metadata.storage_meta.checkpoint_id == tmp_path / "3"
    assert metadata.version == save(state(1), tmp_path / "stock").version


@is_recent
@pytest.mark.slow
def test_a_group_without_rank_0_saves_by_itself(tmp_path):
    def work(rank):
        heard, group = protect(strict=True), dist.new_group([1, 2])
        for value in (1, 2) if rank else ():
            dcp.save(state(value, [rank]), checkpoint_id=tmp_path / "last", process_group=group)
        return len(heard.of("saved"))

    assert jobs.run_ranks(3, work) == [0, 2, 0]
    assert values_in(tmp_path / "last", (1, 2)) == {2}


@has_save
def test_other_saves_go_on_beside_an_async_save(tmp_path):
    def work(rank):
        heard, has_begun, may_end = protect(strict=True), threading.Event(), threading.Event()

        class Waiting(dcp.DefaultSavePlanner):
            def resolve_data(self, item):
                has_begun.set()
                may_end.wait()
                return super().resolve_data(item)

        options = {"planner": Waiting(), "process_group": dist.new_group()}
        pending = dcp.async_save(state(1, [rank]), checkpoint_id=tmp_path / "slow", **options)
        has_begun.wait()
        with folder_saves.staged(installation._run, str(tmp_path / "a"), [str(tmp_path)], 2) as new:
            dcp.save(state(2, [rank]), checkpoint_id=f"{new.path}/model")
        was_there = (tmp_path / "slow").exists()
        dist.barrier()
        may_end.set()
        pending.result()
        return was_there, [Path(each.details["path"]).name for each in heard.of("saved")]

    assert jobs.run_ranks(2, work) == [(False, ["a", "slow"]), (False, [])]
    assert (values_in(tmp_path / "slow"), values_in(tmp_path / "a/model")) == ({1}, {2})


@has_save
def test_an_async_save_into_a_trainers_folder_is_in_it_when_that_appears(tmp_path):
    def work():
        heard = protect(strict=True)
        with folder_saves.staged(installation._run, str(tmp_path / "a"), [str(tmp_path)], 1) as new:
            pending = dcp.async_save(state(1), checkpoint_id=f"{new.path}/model")
        return values_in(tmp_path / "a/model", [0]), pending.result().storage_meta, heard

    values, meta, heard = rigs.in_child(work)
    assert (values, os.listdir(tmp_path)) == ({1}, ["a"])
    assert [each.details["nbytes"] for each in heard.of("saved")] == [size_of(tmp_path)]
    assert meta.checkpoint_id == tmp_path / "a/model"


@is_recent
@pytest.mark.slow
def test_async_save_in_a_process_of_its_own(tmp_path):
    rigs.write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType as Type

        if __name__ == "__main__":
            dist.init_process_group("gloo")
            for value in (1.0, 2.0):
                state = {f"w{dist.get_rank()}": torch.full((250_000,), value), "step": int(value)}
                state["shared"] = torch.full((3,), value)
                options = {"checkpoint_id": "last", "async_checkpointer_type": Type.PROCESS}
                dcp.async_save(state, **options).result()
            dist.destroy_process_group()
        """,
    )
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    command = "run", "--strict", "--", *torchrun, "--local-addr=127.0.0.1", "train.py"
    result = rigs.finish(rigs.start_suresave(*command, cwd=tmp_path))
    assert (result.returncode, values_in(tmp_path / "last")) == (0, {2}), result.stderr
    said = [line for line in result.stderr.splitlines() if line.startswith("suresave")]
    assert said[1:] == ["suresave: 2 saves protected (4.0 MB)."]


@pytest.mark.slow
def test_ranks_with_a_folder_each_are_warned_before_an_overwrite(tmp_path):
    def work(rank):
        heard = protect()
        save(state(1, [rank]), tmp_path / f"node{rank}/last")
        at_first = len(heard.of("at-risk"))
        save(state(2, [rank]), tmp_path / f"node{rank}/last")
        return at_first, heard

    (at_first, first), (at_first_too, second) = jobs.run_ranks(2, work)
    assert at_first == at_first_too == 0
    assert "the ranks do not all write to one folder" in second.of("at-risk")[0].message
    assert [bool(each.details["flaw"]) for each in first.of("saved")] == [False, True]
    assert first.of("saved")[1].details["nbytes"] == pytest.approx(size_of(tmp_path), rel=0.001)
    shutil.copytree(tmp_path / "node1/last", tmp_path / "node0/last", dirs_exist_ok=True)
    assert values_in(tmp_path / "node0/last") == {2}


@pytest.mark.slow
@pytest.mark.parametrize("protected_rank", [0, 1])
def test_with_a_rank_that_lacks_suresave_it_saves_as_stock_and_says_so(tmp_path, protected_rank):
    def work(rank):
        heard = protect() if rank == protected_rank else Heard()
        save(state(1, [rank]), tmp_path / "last")
        return heard.words

    assert "only some ranks run with suresave" in jobs.run_ranks(2, work)[protected_rank]
    assert (values_in(tmp_path / "last"), os.listdir(tmp_path)) == ({1}, ["last"])


class OwnWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        assert type(planner) is dcp.DefaultSavePlanner
        return super().write_data(plan, planner)


@pytest.mark.parametrize("strict", [False, True])
def test_another_writer_is_named_first_with_the_whole_size_or_refused_on_all(tmp_path, strict):
    def work(rank):
        heard, files = protect(strict=strict), []
        events.listeners.append(lambda event: files.extend(tmp_path.rglob("*.distcp")))
        many = {f"{rank}.{n}": torch.ones(10_000) for n in range(50)}
        if strict:
            return errors_of(lambda: save(many, None, OwnWriter(tmp_path)))[0].cause, files
        save(many, None, OwnWriter(tmp_path))
        return heard.words, files

    reason = "DCP was given another storage writer, OwnWriter"
    said = [f"A save of 4.0 MB passed through unprotected: {reason}.", ""]
    assert jobs.run_ranks(2, work) == [(w, []) for w in (["unprotected"] * 2 if strict else said)]
    assert sorted(os.listdir(tmp_path)) == ([] if strict else FILES)


@is_recent
@pytest.mark.slow
def test_each_way_that_is_left_to_dcp_has_its_reason(tmp_path):
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.checkpoint._extension import StreamTransformExtension
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    class Unchanged(StreamTransformExtension):
        registry_name = from_descriptor = get_descriptor = lambda self: "unchanged"
        transform_to = transform_from = lambda self, stream: stream

    def work(rank):
        heard = protect()
        halves = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        sharded = {"w": sharded_tensor.ones(halves, MB)}
        dcp.save(sharded, checkpoint_id=tmp_path / "a", use_collectives=False)
        if rank == 0:
            dcp.save(state(1), checkpoint_id="memory://last", no_dist=True)
        for writer in (
            dcp.FileSystemWriter(tmp_path / "b", _extensions=[Unchanged()]),
            dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS),
            dcp.HuggingFaceStorageWriter(str(tmp_path / "c")),
        ):
            dcp.save({f"w{rank}": torch.ones(MB // 4)}, storage_writer=writer)
        protect(strict=True)
        options = {"checkpoint_id": tmp_path / "d", "use_collectives": False}
        assert errors_of(lambda: dcp.save(state(1, [0] * rank), **options))[rank].cause
        return [(e.details["reason"], e.details["nbytes"] // MB) for e in heard.of("unprotected")]

    assert jobs.run_ranks(2, work) == [
        [
            ("with use_collectives=False the ranks cannot agree on one outcome", 4),
            ("its target is a URL", 1),
            ("DCP's writer was given extensions", 2),
            ("DCP's writer was told to write safetensors", 2),
            ("DCP was given another storage writer, HuggingFaceStorageWriter", 2),
        ],
        [],
    ]
    assert not (tmp_path / "d").exists()


def test_a_writer_that_the_program_has_patched_does_its_own_work(tmp_path):
    def work():
        heard, calls, stock = protect(), [], dcp.FileSystemWriter.finish
        dcp.FileSystemWriter.finish = lambda *given, **named: calls.append(stock(*given, **named))
        save(state(1), tmp_path)
        return len(calls), heard.of("unprotected")[0].details["reason"]

    assert rigs.in_child(work) == (1, "the program has replaced a part of DCP's FileSystemWriter")


def test_a_format_of_a_later_torch_is_left_to_it(tmp_path):
    def work():
        dcp.filesystem.CURRENT_DCP_VERSION = "2.0.0"
        heard = protect()
        if hasattr(dcp, "save"):
            dcp.save(state(1), checkpoint_id=tmp_path)
        save(state(2), tmp_path)
        return heard

    heard = rigs.in_child(work)
    assert "1.0 MB passed through unprotected: this version of torch.distributed" in heard.words
    assert len(heard.of("unprotected")) == 1 + hasattr(dcp, "save")
    assert values_in(tmp_path, [0]) == {2}


@has_save
def test_bad_input_is_dcps_exception_and_costs_nothing(tmp_path):
    def work():
        protect()
        save(state(1), folder := tmp_path / "last")
        (tmp_path / "file").write_text("mine")
        (freed := torch.ones(9)).untyped_storage().resize_(0)
        attempts = [
            lambda: save(state(2), None, dcp.FileSystemWriter(folder, overwrite=False)),
            lambda: save({**state(2), "f": lambda: 0}, folder),
            lambda: save({**state(2), "freed": freed}, folder),
            lambda: save(state(2), tmp_path / "file"),
            lambda: save(state(2), tmp_path / "file/last"),
        ]
        return [str(errors_of(attempt)[0]) for attempt in attempts]

    expected = "already exists", "local", "freed", "File exists", "the path is not usable"
    for words, message in zip(expected, rigs.in_child(work), strict=True):
        assert words in message
    assert (values_in(tmp_path / "last", [0]), (tmp_path / "file").read_text()) == ({1}, "mine")
    assert sorted(os.listdir(tmp_path)) == ["file", "last"]
