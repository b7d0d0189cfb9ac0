import errno
import json
import os
import re
import shutil

import pytest
import torch
from torch.distributed.checkpoint.filesystem import SerializationFormat

import suresave
from tests import rigs
from tests.repair import shard_fuzzing, shards
from tests.repair.samples import flipped, leaves, run, run_json, saved, tensor_keys, without
from tests.repair.shards import Trainer, change_metadata, flip_in_shard, save_alone, whole_state

OURS, STOCK = "run/step-00000003", "stock-trainer"
FUZZ_ROUNDS = 12


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return shards.made(tmp_path_factory)


@pytest.fixture
def copy(made, tmp_path):
    return lambda name: shutil.copytree(made / name, tmp_path / name)


def verdict(path):
    code, (found,) = run_json("verify", path)
    assert code == (found["cause"] is not None)
    return found["status"], found["cause"], found["problems"]


@pytest.mark.parametrize("name", [OURS, STOCK, "stock", "by-rank", "spread/step-00000001"])
def test_a_whole_folder_gets_one_verdict(made, name):
    fields = {"format": "sharded", "status": "ok", "cause": None, "problems": []}
    assert run_json("verify", made / name) == (0, [{"path": str(made / name), **fields}])


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (OURS, ["__2_0.distcp"]),
        (OURS, [".metadata"]),
        (OURS, ["suresave.pt"]),
        (OURS, ["suresave.json"]),
        (STOCK, ["__0_0.distcp"]),
        (STOCK, [".metadata"]),
        (STOCK, [f"__{rank}_0.distcp" for rank in range(4)]),
        ("by-rank", ["__3.metadata"]),
    ],
)
def test_a_missing_file_makes_a_folder_incomplete(copy, name, files):
    folder = copy(name)
    for file in files:
        (folder / file).unlink()
    status, cause, problems = verdict(folder)
    assert (status, cause) == ("damaged", "incomplete-directory")
    assert problems[0].startswith(f"It lacks {files[0]}")
    assert run("inspect", folder).exit_code == 1


@pytest.mark.parametrize("name", [OURS, STOCK])
def test_a_damaged_shard_names_its_tensor_and_its_file(copy, name):
    file = flip_in_shard(folder := copy(name), "model.1.weight")
    problem = f"model.1.weight has a shard in {file} that fails its checksum."
    assert verdict(folder) == ("damaged", "corrupt-file", [problem])


def test_a_cut_file_shows_in_the_metadata_alone(copy):
    shards.cut((folder := copy(OURS)) / "__1_0.distcp", 200)
    status, cause, problems = verdict(folder)
    assert (status, cause) == ("damaged", "truncated-file")
    assert problems[1:] == [
        "optimizer.state[5].exp_avg_sq has a shard in __1_0.distcp that is cut short."
    ]
    assert run_json("inspect", folder)[1]["problems"] == problems


def test_our_metadata_has_a_checksum(copy):
    path = copy(OURS) / ".metadata"
    path.write_bytes(flipped(data := path.read_bytes(), data.index(b"model.1.bias")))
    assert verdict(path.parent) == (
        "damaged",
        "corrupt-file",
        [".metadata: It fails its checksum."],
    )


def _chunks(metadata):
    return metadata.state_dict_metadata["rows"].chunks


def _place(metadata, name="rows"):
    return next(place for index, place in metadata.storage_data.items() if index.fqn == name)


def _overlap(metadata):
    first, second, *_ = _chunks(metadata)
    first.sizes, second.sizes = torch.Size([3, 5]), torch.Size([1, 5])


def _other_dtype(metadata):
    metadata.state_dict_metadata["rows"].properties.dtype = torch.int32


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda m: _chunks(m).pop(), "rows is not made up exactly"),
        (_overlap, "rows is not made up exactly"),
        (_other_dtype, "is not what the metadata says"),
        (lambda m: vars(_chunks(m)[0]).update(sizes=torch.Size([8, 5])), "impossible entry"),
        (lambda m: vars(_place(m)).update(relative_path="../secret"), "no file inside the folder"),
        (lambda m: vars(_place(m)).update(offset=1), "has shards overlap"),
        (lambda m: m.planner_data.update(rows=("epoch", "x")), "no free place"),
        (lambda m: m.planner_data.update(rows=("list", 1 << 40)), "places in its lists"),
    ],
)
def test_metadata_that_does_not_fit_the_shards_is_refused(copy, tmp_path, change, problem):
    change_metadata(folder := copy("stock"), change)
    assert problem in " ".join(verdict(folder)[2])
    assert run("export", folder, "-o", tmp_path / "out.pt").exit_code == 1


def test_nothing_in_the_metadata_or_in_an_item_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    folder = save_alone({"w": torch.ones(2), "trap": Trap()}, tmp_path / "in")
    change_metadata(folder, lambda metadata: setattr(metadata, "storage_meta", Trap()))
    assert verdict(folder)[0] == "ok"
    assert run_json("inspect", folder)[1]["weights_only_refuses"] == [f"{os.name}.mkdir"]
    assert run("export", folder, "-o", tmp_path / "out.pt").exit_code == 0
    assert not (tmp_path / "sprung").exists()


@rigs.posix_only
@pytest.mark.parametrize("file", [".metadata", "__0_0.distcp", "suresave.pt", "suresave.json"])
def test_a_pipe_in_place_of_a_file_is_not_waited_for(copy, file):
    (path := copy(OURS) / file).unlink()
    os.mkfifo(path)
    assert file in verdict(path.parent)[2][0]


def test_shards_without_checksums_or_in_another_form_are_unverified(tmp_path):
    state = {"w": torch.ones(2, 2), "b": torch.ones(2), "epoch": 1}
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        assert verdict(save_alone(state, tmp_path / "bare")) == ("unverified", None, [])
    raw = save_alone(state, tmp_path / "raw", serialization_format=SerializationFormat.SAFETENSORS)
    packed = save_alone(state, tmp_path / "packed")
    change_metadata(packed, lambda m: vars(_place(m, "w")).update(transform_descriptors=["zstd"]))
    for folder in (raw, packed):
        assert verdict(folder)[:2] == ("unverified", None)
        assert "another form" in run("export", folder, "-o", tmp_path / "out.pt").stderr


def test_one_file_of_a_folder_is_not_called_damaged(made):
    status, _, problems = verdict(made / OURS / "__0_0.distcp")
    assert status == "unreadable"
    assert "Name the folder" in problems[0]


@pytest.mark.parametrize(("name", "top"), [("stock", ""), ("spread/step-00000001", "all.")])
def test_inspect_lists_each_tensor_whole(made, name, top):
    code, found = run_json("inspect", made / name)
    nbytes = sum(path.stat().st_size for path in (made / name).iterdir())
    assert (code, found["format"], found["nbytes"]) == (0, "sharded", nbytes)
    tensors = {key: leaves(whole_state())[key] for key in tensor_keys(whole_state())}
    assert [t for t in found["tensors"] if not t["key"].startswith("suresave.")] == [
        {"key": top + key, "dtype": str(t.dtype)[6:], "shape": list(t.shape), "nbytes": t.nbytes}
        for key, t in tensors.items()
    ]


def test_inspect_shows_a_folder_s_values_and_what_takes_its_room(made):
    assert re.search(r"^epoch +7$", run("inspect", made / "stock").stdout, re.MULTILINE)
    assert re.search(r"^optimizer state +1.1 kB", run("inspect", made / OURS).stdout, re.MULTILINE)


def test_a_run_is_verified_by_checkpoint_without_its_unfinished_work(copy):
    folder = copy("run")
    unfinished = shutil.copytree(folder / "step-00000001", folder / ".suresave-shards-1")
    (folder / "step-00000002" / "extra.pt").write_bytes(saved(1)[:-9])
    (folder / "step-00000004").mkdir()
    found = {os.path.relpath(v["path"], folder): v["cause"] for v in run_json("verify", folder)[1]}
    assert found == {
        "step-00000001": None,
        "step-00000002": None,
        os.path.join("step-00000002", "extra.pt"): "truncated-file",
        "step-00000003": None,
        "step-00000004": "incomplete-directory",
    }
    assert len(run_json("inspect", folder)[1]["checkpoints"]) == 4
    assert verdict(unfinished)[:2] == ("unreadable", "not-a-checkpoint")
    assert run("inspect", unfinished).exit_code == 1


def _flip(path, offset):
    path.write_bytes(flipped(path.read_bytes(), offset))


def _relabel(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_inspect_foretells_the_resume(folder, step):
    """`step` is None where the resume fails."""
    named = run_json("inspect", folder)[1]["resume"]
    assert (named and int(re.search(r"step-(\d+)", named)[1])) == step
    try:
        with suresave.Checkpointer(folder, Trainer().state, every=1) as checkpoints:
            resumed = checkpoints.resume()
    except suresave.CheckpointError:
        resumed = None
    assert resumed == step


SHARDED_FATES = {
    "whole": (lambda last: None, 3),
    "tensor": (lambda last: flip_in_shard(last, "model.0.weight"), 2),
    "value": (lambda last: flip_in_shard(last, "notes.3", "data.pkl"), 2),
    "cut": (lambda last: shards.cut(last / "__3_0.distcp", 100), 2),
    "no-shard": (lambda last: (last / "__1_0.distcp").unlink(), 2),
    "no-metadata": (lambda last: (last / ".metadata").unlink(), 2),
    "no-frame": (lambda last: (last / "suresave.pt").unlink(), 2),
    "no-label": (lambda last: (last / "suresave.json").unlink(), 2),
    "metadata": (lambda last: _flip(last / ".metadata", 500), 2),
    "frame": (lambda last: _flip(last / "suresave.pt", 200), 2),
    "stray": (lambda last: (last / "stray.pt").write_bytes(b""), 3),
    "non-finite": (lambda last: _relabel(last / "suresave.json", non_finite=["w"]), 2),
    "newer": (lambda last: _relabel(last / "suresave.json", version=99), None),
}


@pytest.mark.parametrize("fate", SHARDED_FATES)
def test_inspect_names_the_sharded_checkpoint_that_a_resume_takes(copy, fate):
    change, step = SHARDED_FATES[fate]
    change((folder := copy("run")) / "step-00000003")
    assert_inspect_foretells_the_resume(folder, step)


@pytest.fixture(scope="module")
def run_of_files(tmp_path_factory):
    """Three steps, then one whose weights are NaN, then the save that an error sets off."""
    folder, trainer = tmp_path_factory.mktemp("files"), Trainer()
    checkpoints = suresave.Checkpointer(folder, trainer.state, every=1, keep=9, signals=False)
    with pytest.raises(KeyError), checkpoints:
        for step in range(checkpoints.resume() + 1, 5):
            trainer.step()
            trainer.model[1].bias.data.fill_(step if step < 4 else torch.nan)
            checkpoints.step(step, metrics={"loss": 1 / step})
        trainer.model[1].bias.data.fill_(5)
        raise KeyError
    return folder


def test_a_checkpointer_s_files_are_verified_and_listed_with_their_labels(run_of_files):
    code, verdicts = run_json("verify", run_of_files)
    assert (code, {found["status"] for found in verdicts}) == (0, {"ok"})
    code, found = run_json("inspect", run_of_files)
    listed = [(c["step"], c["metrics"], c["health"]) for c in found["checkpoints"][2:4]]
    assert (code, listed) == (
        0,
        [(3, {"loss": 1 / 3}, "finite"), (4, {"loss": 0.25}, "non-finite")],
    )


FILE_FATES = {
    "whole": (lambda path: None, 3),
    "cut": (lambda path: shards.cut(path, 30), 2),
    "tensor": (lambda path: path.write_bytes(without(path.read_bytes(), 0)), 2),
    "foreign": (lambda path: path.write_bytes(saved(1)), 2),
    "dangling": (lambda path: (path.unlink(), path.symlink_to("nowhere")), 2),
}


@pytest.mark.parametrize("fate", FILE_FATES)
def test_inspect_names_the_file_that_a_resume_takes(run_of_files, tmp_path, fate):
    change, step = FILE_FATES[fate]
    if fate == "dangling" and os.name == "nt":
        pytest.skip("needs links")
    change((folder := shutil.copytree(run_of_files, tmp_path / "run")) / "step-00000003.pt")
    assert_inspect_foretells_the_resume(folder, step)


def test_inspect_and_a_resume_both_stop_at_a_checkpoint_that_the_system_refuses(
    run_of_files, monkeypatch
):
    def refusing(path, *arguments, real_open=open, **options):
        if str(path).endswith("step-00000003.pt"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr("builtins.open", refusing)
    assert_inspect_foretells_the_resume(run_of_files, None)


@pytest.mark.parametrize("kind", shard_fuzzing.MUTATORS)
def test_no_mutated_folder_makes_a_command_crash(made, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    codes = {shard_fuzzing.try_commands(made, kind, seed, tmp_path) for seed in range(FUZZ_ROUNDS)}
    assert 1 in codes
