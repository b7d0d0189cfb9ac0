"""DeepSpeed on two CPU ranks: `latest` always leads to a whole checkpoint that DeepSpeed loads."""

import json
import re
import zipfile

import pytest

from tests import mounts, rigs, sharded
from tests.sharded import names_in

pytestmark = pytest.mark.trainers

RELEASES = ["previous", "current"]
LOOP = "from deepspeed_loop import *"
TRAINER = "from deepspeed_loop import *\nfrom deepspeed_trainer import *"


def run(folder, source, *arguments, release="current", protected=True, uses=LOOP, **options):
    return sharded.run(release, folder, uses, source, *arguments, protected=protected, **options)


@pytest.mark.parametrize("release", RELEASES)
def test_a_killed_run_resumes_bit_for_bit_without_suresave(release, tmp_path):
    source = """
        def job(stage, name, is_killed=False):
            engine = make_engine(stage)
            folder = f"{name}{stage}"
            engine.load_checkpoint(folder)
            record(f"{folder} starts", engine.global_steps)
            for step in range(engine.global_steps + 2, 7, 2):
                train(engine, step)
                if is_killed and step == 4 and rank() == 1:
                    before_each_change(lambda event, _: event == "os.rename" and kill_all())
                engine.save_checkpoint(folder)
            record(folder, state_of(engine))

        for stage in (2, 3):
            run(job, stage, sys.argv[1])
            if sys.argv[1] == "protected":
                assert on_ranks(job, stage, "killed", True) == [-9, -9]
            else:
                run(job, stage, "killed")
    """
    output, protected = run(tmp_path, source, "protected", release=release)
    _, stock = run(tmp_path, source, "stock", release=release, protected=False)

    for stage in (2, 3):
        assert stock[f"killed{stage} starts"] == [2, 2]
        assert stock[f"killed{stage}"] == stock[f"stock{stage}"] == protected[f"protected{stage}"]
        assert names_in(tmp_path / f"protected{stage}") == names_in(tmp_path / f"stock{stage}")
    rehearsed, first_save, *_ = sharded.notices(output)
    assert first_save.startswith("protected protected2/global_step2 (")
    assert "disk" not in rehearsed  # only the script knows where it saves
    assert sharded.rehearsed_bytes(rehearsed) == sharded.about(tmp_path / "stock2/global_step2")


KILL_AT_EACH_CHANGE = """
    import shutil

    def save(stage, folder, step, kill_at=None):
        engine = make_engine(stage)
        train(engine, step)
        record(f"step {step}", state_of(engine))
        if kill_at and rank() == 0:
            kill_all_at_change(kill_at, inside=folder)
        engine.save_checkpoint(folder, "last")

    stage = int(sys.argv[1])
    run(save, stage, "old", 1)
    for number in itertools.count(1):
        shutil.copytree("old", f"cut{number}")
        if (codes := on_ranks(save, stage, f"cut{number}", 2, number)) != [-9, -9]:
            sys.exit(any(codes))
"""

LOAD_EACH = """
    def load(stage, tag=None):
        for folder in sorted(Path().glob("cut*")):
            engine = make_engine(stage)
            engine.load_checkpoint(folder, tag)
            record(folder.name, state_of(engine))
            if tag:
                engine.save_checkpoint(folder, tag)

    run(load, int(sys.argv[1]), *sys.argv[2:])
"""


def test_a_tag_that_is_saved_again_is_old_or_new_after_a_kill_at_any_point(tmp_path):
    _, saved = run(tmp_path, KILL_AT_EACH_CHANGE, 2)
    went_through_a_spare = [p for p in tmp_path.glob("cut*/latest") if p.read_text() != "last"]
    _, by_latest = run(tmp_path, LOAD_EACH, 2, protected=False)
    _, by_name = run(tmp_path, LOAD_EACH, 2, "last")

    assert went_through_a_spare
    for loaded in (by_latest, by_name):
        assert {json.dumps(states) for states in loaded.values()} == {
            json.dumps(saved[step]) for step in ("step 1", "step 2")
        }
    for folder in tmp_path.glob("cut*"):  # the next save has cleared what the kill left
        assert names_in(folder) == names_in(tmp_path / "old")
        assert (folder / "latest").read_text() == "last"


FAIL_ON_RANK_1 = """
    import resource

    def job(stage, tag):
        engine, folder = make_engine(stage), f"zero{stage}-{tag}"
        train(engine, 1)
        engine.save_checkpoint(folder, tag)
        record(f"{folder} saved", state_of(engine))
        train(engine, 2)
        if rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, resource.RLIM_INFINITY))
        try:
            engine.save_checkpoint(folder, tag)
        except OSError as error:
            record(f"{folder} error", str(error))
        engine = make_engine(stage)
        engine.load_checkpoint(folder)
        record(f"{folder} loaded", state_of(engine))

    for stage, tag in json.loads(sys.argv[1]):
        run(job, stage, tag)
"""


def test_the_rig_shows_latest_moving_past_a_failed_shard_without_suresave(tmp_path):
    options = {"release": "previous", "protected": False, "fails": True}

    run(tmp_path, FAIL_ON_RANK_1, "[[2, null]]", **options)

    shard = tmp_path / "zero2-None/global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    assert (tmp_path / "zero2-None/latest").read_text() == "global_step2"
    assert not zipfile.is_zipfile(shard)


@pytest.mark.parametrize("release", RELEASES)
def test_a_shard_that_fails_is_raised_on_all_ranks_and_leaves_latest(release, tmp_path):
    cases = [[2, None], [3, None], [3, "last"]]

    _, results = run(tmp_path, FAIL_ON_RANK_1, json.dumps(cases), release=release)

    for folder in (f"zero{stage}-{tag}" for stage, tag in cases):
        on_rank_0, on_rank_1 = results[f"{folder} error"]
        assert re.match(rf"Cannot save {folder}/\w+/zero_pp_rank_1_.*too large", on_rank_1)
        assert on_rank_0 == f"On rank 1: {on_rank_1}"
        assert results[f"{folder} loaded"] == results[f"{folder} saved"]
        assert not list((tmp_path / folder).rglob(".suresave-next*"))
    # Of a tag that is saved over, the shard that rank 0 did write is kept.
    assert list((tmp_path / "zero3-last/last/failed-save").glob("zero_pp_rank_0_*"))


def test_a_full_disk_pauses_the_ranks_that_torchrun_started(tmp_path, small_disk):
    disk = small_disk(12)
    filler = rigs.fill(disk, leaving_bytes=5 * rigs.MB)
    source = """
        engine = make_engine(3)
        for step in (1, 2):
            train(engine, step)
            engine.save_checkpoint(sys.argv[1])
        record("saved", state_of(engine))
        engine = make_engine(3)
        engine.load_checkpoint(sys.argv[1])
        record("loaded", state_of(engine))
        torch.distributed.destroy_process_group()
    """

    with sharded.start("current", tmp_path, LOOP, source, disk, protected=True, ranks=2) as job:
        job.wait_for("the disk is full")
        assert (disk / "latest").read_text() == "global_step1"
        filler.unlink()
        assert job.wait() == 0
        assert sharded.rehearsed_bytes(job.output) == sharded.about(disk / "global_step1")

    results = sharded.results(tmp_path)
    assert results["loaded"] == results["saved"]
    assert (disk / "latest").read_text() == "global_step2"


def test_a_tag_is_saved_again_without_links_and_with_room_for_one_copy(tmp_path, small_disk):
    source = """
        def job(folder):
            engine = make_engine()
            for step in (1, 2):
                train(engine, step)
                engine.save_checkpoint(folder, "last")
            record(f"saved {folder}", state_of(engine))
            engine = make_engine()
            engine.load_checkpoint(folder)
            record(f"loaded {folder}", state_of(engine))

        for folder in sys.argv[1:]:
            run(job, folder)
    """
    small = small_disk(5)
    with mounts.exfat(tmp_path, 32) as linkless:
        output, results = run(tmp_path, source, linkless, small, options=["--wait-for-space", "0"])
        assert names_in(linkless) == names_in(small)

    for folder in (linkless, small):
        assert results[f"loaded {folder}"] == results[f"saved {folder}"]
    assert f"{small}/last are replaced one by one, as the disk has no room for a second" in output
    assert "not atomic" in sharded.notices(output)[-1]


def test_a_save_that_returned_survives_a_power_cut(tmp_path):
    source = """
        import shutil

        def job():
            engine = make_engine()
            for step, tag in [(1, "new"), (2, "new")]:
                train(engine, step)
                engine.save_checkpoint("live/run/a", tag)
                if rank() == 0:
                    shutil.copyfile("disk.img", f"cut{step}.img")  # what has reached the device
                    shutil.copytree("live/run/a/new", f"whole{step}")
                torch.distributed.barrier()

        run(job)
    """
    image = rigs.ext4_image(tmp_path / "disk.img", 32)
    with rigs.mounted(tmp_path / "live", "-o", "loop,commit=300", image):
        run(tmp_path, source)

    for step in (1, 2):
        with rigs.mounted(tmp_path / "rebooted", "-o", "loop", tmp_path / f"cut{step}.img") as disk:
            assert (disk / "run/a/latest").read_text() == "new"
            files = list((tmp_path / f"whole{step}").iterdir())
            assert len(files) == 3
            for file in files:
                assert (disk / "run/a/new" / file.name).read_bytes() == file.read_bytes()


def test_keep_deletes_nothing_that_latest_leads_to(tmp_path):
    source = """
        def job():
            engine = make_engine()
            for step in (1, 2, 3):
                train(engine, step)
                if step == 3 and rank() == 0:
                    before_each_change(lambda _, paths: paths[-1].endswith("latest") and kill_all())
                engine.save_checkpoint("run")

        assert on_ranks(job) == [-9, -9]
    """
    run(tmp_path, source, options=["--keep", "run/global_step*/*=1"])

    assert (tmp_path / "run/latest").read_text() == "global_step2"
    counts = [len(list(tmp_path.glob(f"run/global_step{step}/*.pt"))) for step in (1, 2, 3)]
    assert counts == [0, 3, 3]


def test_the_rehearsal_reports_at_the_first_step_and_the_run_goes_on(tmp_path):
    source = """
        def unpicklable(engine):
            engine.lr_scheduler.notify = lambda: None

        def without_state(engine):
            engine.lr_scheduler.state_dict = lambda: 1 / 0

        def job(spoil, model=None):
            engine = make_engine(model=model)
            spoil(engine)
            train(engine, 1)
            torch.distributed.barrier()
            if rank() == 0:
                print("suresave: (step 1 is over)")
            train(engine, 2)

        run(job, unpicklable)
        run(job, without_state)
        run(job, lambda _: None, make_model(frozen=True))
    """
    output, _ = run(tmp_path, source, options=["--unpicklable", "raise"])

    refused, _, not_done, _, frozen, _, summary = sharded.notices(output)
    assert "the save will not work" in refused and "lr_scheduler.notify" in refused
    assert "could not be rehearsed (ZeroDivisionError" in not_done
    assert "1.1 MB of frozen weights" in frozen
    assert summary.startswith("0 saves protected. The run may have ended before its first save")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["results", "temp", "train.py"]


def test_what_deepspeed_does_in_other_ways_works_as_without_suresave(tmp_path):
    source = """
        def round_trip(name, make, folder=None, step=train):
            folder, engine = folder or f"{sys.argv[1]}/{name}", make()
            for number in (1, 2):
                step(engine, number)
                engine.save_checkpoint(folder, "last", client_state={"number": number})
            engine = make()
            assert engine.load_checkpoint(folder)[1]["number"] == 2
            step(engine, 3)
            record(name, state_of(engine))

        def elastic_that_fits():
            round_trip("elastic", lambda: make_engine(elastic=True, optimizer=CountingSGD))
            (shard,) = Path(sys.argv[1], "elastic/last").glob(f"zero_pp_rank_{rank()}_*")
            saved = torch.load(shard, weights_only=False)["optimizer_state_dict"]
            record("is elastic", isinstance(saved["base_optimizer_state"], list))

        def without_latest():
            engine = make_engine()
            train(engine, 1)
            engine.save_checkpoint(f"{sys.argv[1]}/unnamed", save_latest=False)

        run(elastic_that_fits)
        run(without_latest)
        run(round_trip, "no zero", lambda: make_engine(0))
        run(round_trip, "bf16", lambda: make_engine(1, bf16={"enabled": True}))
        run(round_trip, "pipeline", make_pipeline, None, train_pipeline)
        run(round_trip, "experts", make_experts)
        run(round_trip, "url", make_engine, f"url://{sys.argv[1]}")  # a folder, to DeepSpeed
    """
    output, protected = run(tmp_path, source, "protected")
    _, stock = run(tmp_path, source, "stock", protected=False)

    assert protected == stock
    assert protected["is elastic"] == [True, True]
    assert names_in(tmp_path / "protected") == names_in(tmp_path / "stock")
    assert names_in(tmp_path / "url:/protected") == names_in(tmp_path / "url:/stock")
    assert "its target is a URL" in output
    assert "could not be rehearsed" not in output and "plain layout" not in output


SAVE_TWICE = """
    def job():
        if rank() == 0 and sys.argv[1:] == ["install"]:
            import suresave

            suresave.install()
        engine = make_engine()
        for step in (1, 2):
            train(engine, step)
            engine.save_checkpoint("run", "last")
        engine = make_engine()
        engine.load_checkpoint("run")
        record("step", engine.global_steps)

    run(job)
"""


def test_a_job_with_suresave_on_one_rank_only_does_not_hang(tmp_path):
    output, results = run(tmp_path, SAVE_TWICE, "install", protected=False)

    assert results["step"] == [2, 2]
    assert "Only some ranks run with suresave" in output


def test_an_unknown_version_saves_in_its_own_way_with_one_line(tmp_path):
    later_release = (
        "import wrapt\n"
        "def rename(module): module.version = '1.0.0'\n"
        "wrapt.register_post_import_hook(rename, 'deepspeed.git_version_info')\n"
    )
    output, results = run(tmp_path, SAVE_TWICE, uses=later_release + LOOP)

    assert results["step"] == [2, 2]
    (line,) = [notice for notice in sharded.notices(output) if "not known" in notice]
    assert "deepspeed" in line and "1.0.0" in line
    assert "Rehearsed" not in output


@pytest.mark.parametrize(("release", "stage"), [("previous", 2), ("current", 3)])
def test_hf_trainer_resumes_without_suresave_after_a_kill(release, stage, tmp_path):
    source = """
        def job(folder, is_killed=False):
            def kill_in_second_save(event, paths):
                if event == "os.rename" and "global_step4" in paths[-1]:
                    kill_all()

            if is_killed and rank() == 1:
                before_each_change(kill_in_second_save)
            trainer = make_trainer(folder, int(sys.argv[2]), save_total_limit=1)
            record(f"{folder} had", sorted(path.name for path in Path(folder).glob("checkpoint*")))
            torch.distributed.barrier()
            trainer.train(resume_from_checkpoint=folder == "killed" and not is_killed)
            record(folder, state_of(trainer.deepspeed))

        run(job, sys.argv[1])
        if sys.argv[1] == "protected":
            assert on_ranks(job, "killed", True) == [-9, -9]
        else:
            run(job, "killed")
    """
    options = {"release": release, "uses": TRAINER}
    output, protected = run(tmp_path, source, "protected", stage, **options)
    _, stock = run(tmp_path, source, "stock", stage, protected=False, **options)

    assert stock["killed had"] == [["checkpoint-2"]] * 2
    assert stock["killed"] == stock["stock"] == protected["protected"]
    assert names_in(tmp_path / "protected") == names_in(tmp_path / "stock")
    rehearsed = sharded.notices(output)[0]
    assert rehearsed.startswith("Rehearsed the save to protected.")
    assert sharded.rehearsed_bytes(rehearsed) == sharded.about(tmp_path / "stock/checkpoint-6")


def test_the_rehearsal_counts_what_hf_trainer_really_saves(tmp_path):
    source = """
        from peft import LoraConfig, get_peft_model

        def with_lora(model):
            return get_peft_model(model, LoraConfig(r=128, target_modules=["c_attn", "c_fc"]))

        def job(folder, stage, options):
            make_trainer(folder, stage, **options).train()

        run(job, "lora", 3, {"adapt": with_lora})
        run(job, "weights", 2, {"save_only_model": True})
    """
    output, _ = run(tmp_path, source, uses=TRAINER)

    rehearsed = [notice for notice in sharded.notices(output) if "Rehearsed" in notice]
    for notice, folder in zip(rehearsed, ["lora", "weights"], strict=True):
        assert sharded.rehearsed_bytes(notice) == sharded.about(tmp_path / folder / "checkpoint-2")
    assert "grows by" not in output
