"""Libraries that are slow, broken, unknown or ill-behaved, and the real trainers."""

import json
import os
import socket
import subprocess

import psutil
import pytest

from suresave.checkup import whole_checkup
from suresave.storage import memory
from tests import rigs, trainers
from tests.checkup.checkups import examine, put_on_path, tree


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """The home folder, the temporary one and the working directory, which must stay empty."""
    (folder := tmp_path / "elsewhere").mkdir()
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.chdir(folder)
    children = set(psutil.Process().children(recursive=True))
    yield folder
    assert tree(folder) == {}
    assert set(psutil.Process().children(recursive=True)) <= children


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise OSError('no libcudnn at https://me:hunter22@example.invalid/')", "no libcudnn"),
        ("import os; print('bad driver', flush=True); os._exit(7)", "bad driver"),
    ],
)
def test_a_broken_torch_fails_and_the_folder_is_still_tried(
    source, words, elsewhere, tmp_path, monkeypatch
):
    put_on_path(monkeypatch, tmp_path, torch=source)
    result = examine(tmp_path)
    assert (result.failed, result.statuses["lock"]) == (["torch"], "ok")
    assert words in result.words("torch") and "hunter22" not in str(result.found)


@pytest.mark.slow
def test_an_import_that_never_ends_runs_out_of_time_and_is_no_failure(
    elsewhere, tmp_path, monkeypatch
):
    put_on_path(monkeypatch, tmp_path, torch="import time; time.sleep(600)")
    monkeypatch.setattr(whole_checkup, "_TORCH_SECONDS", 3)
    result = examine(tmp_path)
    assert (result.failed, result.having("timed-out")) == ([], {"torch", "trainers"})
    assert result.promises["no-lock-in"] == "not-shown"


def test_torch_is_not_started_where_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 100 * rigs.MB)
    result = examine(tmp_path)
    assert (result.statuses["memory"], result.failed) == ("limit", [])
    assert result.having("not-tried") == {"torch", "trainers"}


@pytest.mark.slow
def test_each_trainer_gets_its_own_finding_and_none_reaches_the_network_or_the_home_folder(
    elsewhere, tmp_path, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        rude = f"""
            import os, socket, tempfile
            os.mkdir(os.path.expanduser("~/.triton")), tempfile.mkstemp(), open("log", "w")
            socket.socket().connect({server.getsockname()!r})
            """
        site = put_on_path(
            monkeypatch,
            tmp_path,
            accelerate="import os; os._exit(9)",
            transformers=rude,
            mmcv="__version__ = '2.1.0'",
        )
        for package, module, version in (("deepspeed", "runtime", "9.0"), ("peft", "", "0.9")):
            (site / package / module).mkdir(parents=True, exist_ok=True)
            (site / package / "__init__.py").write_text(f"__version__ = {version!r}")
        (site / "deepspeed/runtime/engine.py").touch()
        (site / "peft/peft_model.py").write_text("class PeftModel: pass")
        (site / "accelerate-1.2.dist-info").mkdir()
        (site / "accelerate-1.2.dist-info/METADATA").write_text("Name: accelerate\nVersion: 1.2")
        result = examine(tmp_path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    expected = {
        "accelerate": ("not-tried", "(exit code 9). Its version, 1.2, is one that suresave hooks"),
        "transformers": ("not-tried", "makes no network connection"),
        "deepspeed": ("limit", "deepspeed 9.0 is not known"),
        "peft": ("limit", "it has no function"),
        "mmcv": ("ok", "needs no hooks"),
        "torch.save": ("ok", "went through suresave"),
        "cpu": ("ok", "equal torch's own copy"),
    }
    for name, (status, words) in expected.items():
        assert (result.statuses[name], words in result.words(name)) == (status, True), name
    assert (result.failed, result.promises["old-or-new-folders"]) == ([], "in-part")


@pytest.mark.trainers
@pytest.mark.parametrize(
    ("environment", "names"),
    [
        (
            "current",
            "lightning transformers accelerate deepspeed colossalai mmengine diffusers peft",
        ),
        ("oldest", "pytorch_lightning mmcv"),
    ],
)
def test_the_real_trainers_are_hooked(environment, names, elsewhere, tmp_path):
    source = """if True:
        from suresave import cli
        from suresave.checkup import whole_checkup as checkup
        checkup._FOLDER_SECONDS = checkup._TORCH_SECONDS = checkup._ALL_SECONDS = 250
        cli.main()
        """
    command = [trainers.python_of(environment), "-c", source, "doctor", "--json", tmp_path]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    found = {check["name"]: check for check in report["checks"]}
    for name in names.split():
        assert found[name]["summary"].endswith(" is hooked."), found[name]
    assert found["cpu"]["status"] == found["torch.save"]["status"] == "ok"
    assert os.listdir(tmp_path) == ["elsewhere"]
