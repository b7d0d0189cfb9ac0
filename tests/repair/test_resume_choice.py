import errno
import json
import os
import pickle
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import suresave
from suresave.repair.resume_choice import candidates_among, candidates_in, choose
from suresave.storage import failed_saves, reading, temporary_files
from tests import rigs
from tests.repair.samples import flipped, record_ranges, saved

NAN = float("nan")


def put(folder, name, time=1000, value=1.0, **inside):
    """All have one time unless it is given, as after a copy."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved({"model": {"fc.weight": torch.full((2, 2), value)}, **inside}))
    os.utime(path, (time, time))
    return path


def put_trainers(folder, step, value=1.0):
    path = folder / f"checkpoint-{step}"
    path.mkdir(parents=True)
    (path / "config.json").write_text('{"architectures": ["Net"]}')
    save_file({"fc.weight": torch.full((2, 2), value)}, path / "model.safetensors")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        (path / name).write_bytes(saved({"of": name}))
    (path / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return path


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def listed(folder):
    return [os.path.relpath(c.path, folder).replace(os.sep, "/") for c in candidates_in(folder)]


def outcome(folder):
    choice = choose(candidates_in(folder))
    passed_over = {os.path.basename(each.path): each.cause for each in choice.passed_over}
    return choice.taken and os.path.basename(choice.taken.path), passed_over


ORDERS = {
    "numbers": {"step_9.pt": {"time": 2000}, "step_10.pt": {}},
    "a metric": {"val_loss=0.91-epoch=9.ckpt": {}, "val_loss=0.12-epoch=10.ckpt": {}},
    "only a metric": {"net_0.91.pt": {"time": 2000, "epoch": 1}, "net_0.12.pt": {"epoch": 2}},
    "a stale last": {"last.ckpt": {"global_step": 5, "time": 2000}, "e=1-step=9.ckpt": {}},
    "last-v1": {"last.ckpt": {"global_step": 5, "time": 2000}, "last-v1.ckpt": {"global_step": 9}},
    "a v1 of one step": {"step=5.ckpt": {}, "step=5-v1.ckpt": {}},
    "the later of one step": {"last.ckpt": {"global_step": 5}, "step=5.ckpt": {"time": 1001}},
    "no counters": {"best.pth": {"time": 2000}, "net_2.pth": {}, "last.pth": {}},
    "a best that is the newest": {"epoch_2.pth": {"epoch": 2}, "best.pth": {"epoch": 3}},
    "a best of the same step": {"best.pth": {"epoch": 3, "time": 2000}, "net.pth": {"epoch": 3}},
    "mmengine": {"iter_9.pth": {"meta": {"iter": 9}}, "epoch_1.pth": {"meta": {"iter": 12}}},
    "steps of an epoch": {"b.pt": {"epoch": 1, "step": 90}, "a.pt": {"epoch": 2, "step": 10}},
    "versions": {
        "logs/version_9/checkpoints/epoch=7-step=80.ckpt": {"time": 2000},
        "logs/version_10/checkpoints/epoch=0-step=10.ckpt": {},
    },
    "names that go round": {f"ckpt_{step % 8}.pt": {"step": step} for step in range(10, 18)},
    "a run with a number": {"7/previous.pt": {"step": 1, "time": 1001}, "7/last.pt": {"step": 2}},
    "a series in it": {"out_2/G_9.pth": {}, "out_2/G_10.pth": {}},
    "an optimizer apart": {"optimizer.pt": {"time": 2000}, "model.pt": {}},
}


@pytest.mark.parametrize("files", ORDERS.values(), ids=ORDERS)
def test_the_order_of_the_saves_is_found_where_names_and_clocks_disagree(tmp_path, files):
    for name, options in files.items():
        put(tmp_path, name, **options)
    assert listed(tmp_path) == list(files)


def test_what_is_unfinished_failed_or_no_checkpoint_is_not_listed(tmp_path):
    strays = ["tmp_step_7.pt", "step_7.pt.tmp", "step_7.rescued-20260101-120000-abcdef.pt"]
    for name in ["step_5.pt", *strays, "data/0009.pt", "predictions_9.pt"]:
        put(tmp_path, name)
    (tmp_path / "step_9.log").write_text("loss")
    hidden, failed = (temporary_files.new_path(str(tmp_path), "staged") for _ in range(2))
    put(tmp_path / hidden, "step_8.pt")
    put(tmp_path / failed, "step_6.pt")
    assert failed_saves.keep(failed, "", was_killed=False)
    assert listed(tmp_path) == ["step_5.pt"]
    assert len(candidates_among(map(str, tmp_path.rglob("*step_*.pt")))) == 1


def test_a_temporary_file_counts_only_if_it_is_whole_and_all_there_is(tmp_path):
    path = put(tmp_path, "last.pt.tmp")
    assert outcome(tmp_path) == ("last.pt.tmp", {})
    cut(path)
    assert listed(tmp_path) == []


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_a_link_is_no_second_checkpoint_and_a_dangling_one_is_passed_over(tmp_path):
    put(tmp_path, "epoch_1.pth")
    (tmp_path / "latest.pth").symlink_to("epoch_1.pth")
    assert listed(tmp_path) == ["epoch_1.pth"]
    (tmp_path / "epoch_2.pth").symlink_to("gone.pth")
    assert outcome(tmp_path) == ("epoch_1.pth", {"epoch_2.pth": "not-a-checkpoint"})


def test_each_newer_one_is_passed_over_with_its_reason_and_left_as_it_is(tmp_path):
    for step in range(1, 6):
        put(tmp_path, f"step_{step}.pt", value=NAN if step == 2 else 1.0)
    data = (tmp_path / "step_3.pt").read_bytes()
    start = next(place[0] for name, place in record_ranges(data).items() if "data/0" in name)
    (tmp_path / "step_3.pt").write_bytes(flipped(data, start))
    cut(tmp_path / "step_4.pt")
    (tmp_path / "step_5.pt").write_bytes(b"")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    causes = ["non-finite", "corrupt-file", "truncated-file", "truncated-file"]
    assert outcome(tmp_path) == ("step_1.pt", {f"step_{n}.pt": c for n, c in enumerate(causes, 2)})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_code_in_a_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    put(tmp_path, "last.pt", trap=Trap())
    (tmp_path / "snapshot_1.pkl").write_bytes(pickle.dumps(Trap()))
    assert all(choose([each]).taken for each in candidates_in(tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["last.pt", "snapshot_1.pkl"]


def test_a_trainers_folders_are_judged_whole_and_its_finished_model_is_none(tmp_path):
    put_trainers(tmp_path, 9)
    put_trainers(tmp_path, 10, NAN)
    cut(put_trainers(tmp_path, 11) / "optimizer.pt")
    (put_trainers(tmp_path, 12) / "trainer_state.json").unlink()
    (tmp_path / "checkpoint-13").mkdir()
    save_file({"fc.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    causes = ["non-finite", "truncated-file", "incomplete-directory", "incomplete-directory"]
    expected = {f"checkpoint-{step}": cause for step, cause in enumerate(causes, 10)}
    assert outcome(tmp_path) == ("checkpoint-9", expected)
    assert listed(tmp_path / "checkpoint-9") == ["."]


def test_a_half_written_first_checkpoint_stops_the_run_only_if_it_holds_weights(tmp_path):
    first = put_trainers(tmp_path, 10)
    (first / "trainer_state.json").unlink()
    refusal = choose(candidates_in(tmp_path)).refusal("out")
    assert refusal.cause == "incomplete-directory"
    assert "its only checkpoint is not usable" in str(refusal)
    for path in set(first.iterdir()) - {first / "config.json"}:
        path.unlink()
    choice = choose(candidates_in(tmp_path))
    assert (choice.taken, len(choice.passed_over), choice.refusal("out")) == (None, 1, None)


@pytest.mark.parametrize("spelling", ["{kind}_{step}.pth", "step_{step}/{kind}.pth"])
@pytest.mark.parametrize("spoil", [os.unlink, cut])
def test_a_step_needs_all_of_its_files(tmp_path, spelling, spoil):
    for step in (100, 200, 300):
        for kind in "GD":
            put(tmp_path, spelling.format(kind=kind, step=step))
    spoil(tmp_path / spelling.format(kind="D", step=300))
    named = candidates_among(map(str, tmp_path.glob(spelling.format(kind="G", step="*"))))
    for candidates in (named, candidates_in(tmp_path)):
        choice = choose(candidates)
        assert (choice.taken.step, len(choice.passed_over)) == (200, 1)
        assert "D" in choice.passed_over[0].problems[0]
        assert not choice.taken.path.endswith("D_200.pth")


def test_another_runs_files_and_an_occasional_extra_are_no_part_of_a_step(tmp_path):
    names = ["fold1_step_1", "fold2_step_1", "fold1_step_2", "fold2_step_2", "fold1_step_3"]
    for name in [*names, "ema_step_2"]:
        put(tmp_path, f"{name}.pt")
    assert outcome(tmp_path) == ("fold1_step_3.pt", {})


def test_a_run_of_another_day_in_the_same_folder_spoils_nothing(tmp_path):
    for step in (1, 2):
        put(tmp_path, f"vgg_{step}.pt", value=NAN)
    own = [str(put(tmp_path, f"resnet_{step}.pt", time=90_000)) for step in (1, 2, 3)]
    assert all(choose([each]).taken for each in candidates_among(own))


def test_a_part_that_a_slow_copy_brought_later_is_not_missing(tmp_path):
    for step in (1, 2, 3):
        put(tmp_path, f"G_{step}.pth")
        put(tmp_path, f"D_{step}.pth", time=9000 if step == 3 else 1000)
    assert outcome(tmp_path) == ("G_3.pth", {})


def test_exported_weights_do_not_hide_the_checkpoint_beside_them(tmp_path):
    put(tmp_path, "last.ckpt")
    save_file({"fc.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    assert listed(tmp_path) == ["last.ckpt"]


def test_a_file_of_another_format_is_taken_if_it_has_its_end(tmp_path):
    for step in (1, 2):
        (tmp_path / f"snapshot-{step}.pkl").write_bytes(pickle.dumps(list(range(99))))
    with zipfile.ZipFile(tmp_path / "snapshot-3.zip", "w") as archive:
        archive.writestr("policy.pth", saved(1))
    cut(tmp_path / "snapshot-2.pkl")
    usable = {c.step: bool(choose([c]).taken) for c in candidates_in(tmp_path)}
    assert usable == {1: True, 2: False, 3: True}
    cut(tmp_path / "snapshot-3.zip")
    assert outcome(tmp_path)[0] == "snapshot-1.pkl"


def test_an_io_error_stops_the_choice_as_it_is_no_damage(tmp_path, monkeypatch):
    put(tmp_path, "step_1.pt", time=2000)
    failing = put(tmp_path, "last.pt", step=2).stat()
    read_into = reading.Reader.read_into

    def fail(self, offset, view):
        if os.path.samestat(os.fstat(self.file.fileno()), failing):
            raise OSError(errno.EIO, "Input/output error")
        read_into(self, offset, view)

    monkeypatch.setattr(reading.Reader, "read_into", fail)
    choice = choose(candidates_in(tmp_path))
    assert (choice.taken, choice.refusal("out").cause) == (None, "storage-lost")


@pytest.mark.skipif(os.name == "nt", reason="needs modes")
@pytest.mark.parametrize("closed", ["trainer_state.json", "optimizer.pt", "."])
def test_a_lack_of_permission_stops_the_choice(tmp_path, closed):
    put_trainers(tmp_path, 1)
    (put_trainers(tmp_path, 2) / closed).chmod(0)
    tmp_path.chmod(0o755)

    def as_another_user():
        os.chdir(tmp_path)
        choose(candidates_in("."))  # imports all, from folders that the other user may not read
        if os.geteuid() == 0:
            os.setuid(65534)
        return choose(candidates_in(".")).refusal("out").cause

    assert rigs.in_child(as_another_user) == "permission-denied"


def test_a_checkpointers_files_go_by_their_labels(tmp_path):
    model = torch.nn.Linear(2, 2)
    with suresave.Checkpointer(tmp_path, {"model": model}, every=1) as checkpointer:
        checkpointer.save(1)
    (found,) = candidates_in(tmp_path)
    assert found.label is not None
    assert choose([found]).taken is found
