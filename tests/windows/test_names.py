import os

import pytest
import torch
from click.testing import CliRunner

import suresave
from suresave.cli import _program
from tests import rigs
from tests.checkpointer.loops import Tiny, resume, steps_in
from tests.states import value_in, weights
from tests.windows.rigs import MAX_PATH, path_limit

FOREIGN = "Пётр 模型 é🙂"


def command(*arguments):
    result = CliRunner().invoke(_program, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(params=["non-ascii", "long", "long and relative", "long with its names"])
def folder(request, tmp_path, monkeypatch):
    """As a user would spell it. It exists, and Windows' default limit on paths is in force."""
    monkeypatch.chdir(tmp_path)
    deep = "/".join(["d" * 90] * 3)
    path = {
        "non-ascii": str(tmp_path / FOREIGN),
        "long": str(tmp_path / deep),
        "long and relative": f"./other/../{deep}",
        "long with its names": "n" * (MAX_PATH - 14 - len(str(tmp_path))),
    }[request.param]
    os.makedirs(prefixed(path))
    with path_limit():
        yield path


def prefixed(path):
    return "\\\\?\\" + os.path.abspath(path)


def test_the_limit_on_paths_is_in_force(tmp_path):
    with path_limit(), pytest.raises(FileNotFoundError):
        (tmp_path / ("n" * 250)).write_bytes(b"")


def test_save_and_load(folder):
    path = f"{folder}/{FOREIGN}-step-1000.pt"
    suresave.save(weights(1, 1), path)
    suresave.save_async(weights(1, 2), path).result()
    assert os.listdir(prefixed(folder)) == [os.path.basename(path)]
    assert value_in(prefixed(path)) == 2
    for mmap in (False, True):
        assert suresave.load(path, mmap=mmap)["weight"][0] == 2


def test_a_checkpointer_rotates_and_resumes(folder):
    Tiny().run(folder, 4, keep=2)
    assert steps_in(prefixed(folder)) == [3, 4]
    assert (resume(folder, (tiny := Tiny()).state), tiny.value) == (4, 4)


def test_the_commands(folder):
    Tiny().run(folder, 2)
    assert "2 ok" in command("verify", folder)
    assert "2 ok" in command("verify", f"{folder}/step-0000000?.pt")
    assert "step-00000002.pt" in command("inspect", folder)
    exported, salvaged = f"{folder}/exported-{FOREIGN}.pt", f"{folder}/salvaged-{FOREIGN}.pt"
    command("export", folder, "--key", "model", "-o", exported)
    command("salvage", exported, "-o", salvaged)
    assert value_in(prefixed(salvaged)) == 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("12:30.pt", "':'"),
        ("loss<1.pt", "'<'"),
        ("what?/a.pt", "'?'"),
        ("tab\t.pt", "'\\t'"),
        ("n" * 256, "255 characters"),
        ("n" * 256 + "/a.pt", "255 characters"),
        ("NUL", "NUL for a device"),
    ],
    ids=lambda value: ascii(value[-12:]),
)
def test_a_name_that_windows_refuses_is_explained(name, words, tmp_path):
    with pytest.raises(suresave.CheckpointError) as raised:
        suresave.save(1, f"{tmp_path}\\{name}")
    assert (raised.value.cause, words in str(raised.value)) == ("bad-path", True)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["aux.pt", "con.tar.gz", "COM1.pt", "nul .pt"])
def test_a_devices_name_is_explained_or_from_windows_11_on_a_plain_file(name, tmp_path):
    try:
        suresave.save(weights(1, 3), tmp_path / name)
    except suresave.CheckpointError as error:
        assert (error.cause, "for a device" in str(error)) == ("bad-path", True)
    else:
        assert (os.listdir(tmp_path), value_in(tmp_path / name)) == ([name], 3)


@pytest.mark.parametrize("name", ["12:30", "what?", "nul"])
def test_a_checkpointer_refuses_such_a_folder_at_once(name, tmp_path):
    with pytest.raises(suresave.CheckpointError, match="Windows") as raised:
        suresave.Checkpointer(f"{tmp_path}\\{name}", Tiny().state, every=1)
    assert raised.value.cause == "bad-path"


def test_another_spelling_of_a_name_is_the_same_file(tmp_path):
    suresave.save_async(weights(20, 1), tmp_path / "last.pt")
    suresave.save(weights(1, 2), f"{tmp_path}\\LAST.PT.")
    [path] = tmp_path.iterdir()
    assert torch.load(path)["weight"][0] == 2


def test_run_lets_a_colon_through_as_a_stock_save_does_and_says_what_it_means(tmp_path):
    source = """
        import torch
        torch.save({"weight": torch.ones(300_000)}, ".\\\\12:30.pt")
        torch.save(1, ".\\\\12:30:45.pt")
        """
    stderr = rigs.run_protected(tmp_path, source, expect=1).stderr
    assert value_in(f"{tmp_path}\\12:30.pt") == 1
    assert "hidden stream" in stderr
    assert "Windows does not allow ':'" in stderr
