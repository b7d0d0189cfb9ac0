import json
import os
import sys

import pytest

from suresave import CheckpointError
from suresave.launcher.resume_flags import arguments
from suresave.protection.settings import Settings
from suresave.storage import temporary_files
from tests import rigs
from tests.repair.test_resume_choice import cut, put, put_trainers


def found(folder, pattern, words=("{}",), program=""):
    return arguments(Settings(folder=str(folder), resume_from=pattern, resume_with=words), program)


@pytest.mark.parametrize(
    "pattern",
    [
        "runs/[a] b/ckpt_*.pt",
        "runs/[a] b/ckpt_[0-9]*.pt",
        "runs/[a] b/ckpt_10.pt",
        "runs/[a] b/ckpt_*",
        "runs/[a] b/*",
        "runs/[a] b/",
        "./*/[a] b/ckpt_*.pt",
        "**/*.pt",
        "runs/**",
        "~/runs/*/*.pt",
    ],
)
def test_a_glob_works_as_users_type_it(tmp_path, monkeypatch, pattern):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    put(tmp_path, "runs/[a] b/ckpt_9.pt", time=2000)
    newest = put(tmp_path, "runs/[a] b/ckpt_10.pt")
    newest.with_name("ckpt_11.json").write_text("{}")
    assert found(tmp_path, pattern) == [str(newest)]


@pytest.mark.parametrize("pattern", ["out/checkpoint-*", "out/checkpoint-*/", "out/*", "out"])
def test_a_glob_may_name_folders_of_which_one_is_still_moving_in(tmp_path, pattern):
    out = put_trainers(tmp_path / "out", 9).parent
    put_trainers(out / temporary_files.new_path(str(out), "ready"), 10)
    cut(put_trainers(out, 11) / "model.safetensors")
    assert found(tmp_path, pattern) == [str(out / "checkpoint-10")]


@pytest.mark.parametrize("pattern", ["out/*.pt", "out/*", "out", "new/last.pt", "new/**/*.pt"])
def test_nothing_is_appended_if_no_checkpoint_matches(tmp_path, pattern):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "train.log").write_text("started")
    assert found(tmp_path, pattern, ("--resume", "{}")) == []


def test_a_folder_stands_for_what_is_in_it_unless_it_is_named_as_a_checkpoint(tmp_path):
    inside, whole = put(tmp_path, "out_2/model.pt"), put(tmp_path, "last/model.pt").parent
    assert (found(tmp_path, "out_2"), found(tmp_path, "last")) == ([str(inside)], [str(whole)])


def test_a_url_is_refused_as_it_would_never_match(tmp_path):
    with pytest.raises(CheckpointError, match="not a URL"):
        found(tmp_path, "s3://bucket/*.pt")


@pytest.mark.skipif(os.name != "nt", reason="only there does a command go through a shell")
def test_a_batch_file_gets_no_name_that_cmd_would_act_on(tmp_path):
    path = put(tmp_path, "a&calc_1.pt")
    assert found(tmp_path, "*.pt", program="python.exe") == [str(path)]
    with pytest.raises(CheckpointError, match="would act on the &"):
        found(tmp_path, "*.pt", program="train.BAT")


@pytest.mark.slow
def test_a_name_reaches_the_trainer_as_one_argument_and_damage_stops_the_start(tmp_path):
    path = put(tmp_path, "-it's {} {0} $(mkdir x) `a`; step_1.pt")
    script = "import json, sys; print(json.dumps(sys.argv[1:]))"
    flags = ["--resume-from", "*.pt", "--resume-with", "--from {} --also={} {other}"]
    result = rigs.run_protected(tmp_path, script, *flags)
    assert json.loads(result.stdout) == ["--from", str(path), f"--also={path}", "{other}"]
    cut(path)
    result = rigs.run_protected(tmp_path, script, *flags, expect=1)
    assert (result.stdout, "its only checkpoint is not usable" in result.stderr) == ("", True)


@pytest.mark.slow
def test_the_launcher_chooses_without_torch_or_numpy(tmp_path):
    put(tmp_path, "step_1.pt")
    script = """
        import sys
        from suresave.launcher.resume_flags import Settings, arguments
        assert arguments(Settings(resume_from="*.pt", resume_with=("{}",)))
        assert not {"torch", "numpy"} & set(sys.modules)
    """
    rigs.run_python(tmp_path, script)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs torchrun")
@pytest.mark.parametrize("first", [0, 1], ids=["from nothing", "from a checkpoint"])
def test_torchruns_own_restarts_get_the_newest_too(tmp_path, first):
    out = tmp_path / "$$ out"
    out.mkdir()
    put(tmp_path, "spare.pt")
    if first:
        put(out, "step_1.pt")
    script = """
        import json, os, shutil, sys
        print(json.dumps(sys.argv[1:]))
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        shutil.copy("spare.pt", f"$$ out/step_{restarts + 2}.pt")
        sys.exit(restarts < 2)
    """
    flags = ["--resume-from", "$$ out/step_*.pt", "--resume-with", "--resume {}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, rigs.write_script(tmp_path, script), "--own"]
    result = rigs.finish(rigs.start_suresave("run", *flags, "--", *command, cwd=tmp_path))
    assert result.returncode == 0, result.stderr
    expected = [
        ["--own", "--resume", str(out / f"step_{step}.pt")] if step else ["--own"]
        for step in (first, 2, 3)
    ]
    assert list(map(json.loads, result.stdout.splitlines())) == expected
