"""`suresave enable` and `disable`, in throwaway environments."""

import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from suresave.cli import _program
from tests import rigs
from tests.launcher.environments import bare_python, python_with_torch, site_of, tree
from tests.rigs import ROOT, posix_only, write_script

# The start-up code needs no more of torch than this, and the real one takes seconds to import.
TINY_TORCH = """
    __version__ = "1.12.1"
    def save(obj, f):
        (f if hasattr(f, "write") else open(f, "wb")).write(obj)
"""
SAVES = "import os, torch; torch.save(bytes(2_000_000), 'a.pt'); print(os.stat('a.pt').st_ino)"


def suresave(*words, expect=0):
    result = CliRunner().invoke(_program, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def run(*command, cwd, **variables):
    environment = {**os.environ, **variables}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr
    return result


def test_it_reaches_any_start_and_disable_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    python = bare_python(home := tmp_path / "web ui \u00e9\u4e16")
    write_script(site_of(python), TINY_TORCH, "torch.py")
    run(python, "-c", "import torch", cwd=tmp_path, PYTHONDONTWRITEBYTECODE="")
    before = tree(home)

    assert "basic protection only, as its torch is 1.12.1" in suresave("enable", "--python", python)
    enabled = tree(home)
    suresave("enable", "--python", home)
    assert tree(home) == enabled
    isolated = run(python, "-I", "-c", f"{SAVES}; {SAVES}", cwd=tmp_path)
    assert len(set(isolated.stdout.split())) == 2  # replaced, and not overwritten
    assert isolated.stderr.count("\n") == isolated.stderr.count("basic protection only") == 1
    assert run(python, "-c", "import torch", cwd=tmp_path).stderr == ""

    assert "Disabled in" in suresave("disable", "--python", python)
    assert "was not enabled" in suresave("disable", "--python", python)
    assert tree(home) == before
    assert run(python, "-c", SAVES, cwd=tmp_path).stderr == ""


@posix_only
def test_under_run_there_is_one_line_and_a_script_may_replace_pythonpath(tmp_path):
    python = bare_python(tmp_path / "env")
    write_script(site_of(python), TINY_TORCH, "torch.py")
    suresave("enable", "--python", python)
    script = 'PYTHONPATH=. "$0" -c "$1"; "$0" -c "$1"'
    words = ["run", "--keep", "a=1", "--", "sh", "-c", script, python, SAVES]
    said = rigs.finish(rigs.start_suresave(*words, cwd=tmp_path)).stderr
    assert said.count("basic protection only in") == said.count("ignores --keep.") == 1
    assert "2 saves protected (4.0 MB)" in said


@posix_only
def test_a_python_without_torch_gets_one_module_and_no_error_if_that_is_deleted(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "cache"))
    python, source = bare_python(tmp_path / "env"), "import sys; print(*sys.modules)"
    before = set(run(python, "-c", source, cwd=tmp_path).stdout.split())
    assert "it has no torch" in suresave("enable", "--python", python)
    after = set(run(python, "-c", source, cwd=tmp_path).stdout.split())
    assert after - before == {"_suresave_enabled"}
    shutil.rmtree(site_of(python) / "_suresave_enabled")
    assert run(python, "-c", source, cwd=tmp_path).stderr == ""
    assert list(tmp_path.glob("cache/**/_suresave*"))
    suresave("disable", "--python", python)
    assert not list(tmp_path.rglob("*suresave[-_]enabled*"))


@posix_only
def test_a_wrong_path_is_named(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "There is no Python at" in suresave("enable", "--python", tmp_path / "none", expect=2)
    assert "no Python in the folder" in suresave("disable", "--python", tmp_path, expect=2)
    assert "Cannot start" in suresave("enable", "--python", tmp_path / "notes.txt", expect=1)
    assert "does not answer as a Python" in suresave("enable", "--python", "true", expect=1)


def test_an_old_python_is_refused(tmp_path):
    python = bare_python(tmp_path / "env")
    (site_of(python) / "old.pth").write_text("import sys; sys.version_info = (3, 7, 9)")
    assert "is Python 3.7, and suresave needs 3.8" in suresave(
        "enable", "--python", python, expect=1
    )
    assert os.listdir(site_of(python)) == ["old.pth"]


def test_an_unwritable_site_packages_is_named_and_left_as_it_was(small_disk):
    rigs.require_root()
    python = bare_python((disk := small_disk(1)) / "env")
    rigs.fill(disk, leaving_bytes=28_000)  # room for the first file only
    assert "No space left" in suresave("enable", "--python", python, expect=1)
    assert os.listdir(site_of(python)) == []
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    said = suresave("enable", "--python", python, expect=1)
    assert f"Cannot write to {site_of(python)}: Read-only file system" in said


@posix_only
@pytest.mark.skipif(sys.version_info < (3, 11), reason="only Windows had ._pth files then")
def test_an_embedded_python_that_reads_no_pth_files_is_told_how_to(tmp_path):
    python = bare_python(tmp_path / "env")
    library = os.path.dirname(os.__file__)
    (paths := python.with_name("python._pth")).write_text(f"{library}\n{library}/lib-dynload\n")
    said = suresave("enable", "--python", python, expect=1)
    assert f"Add the line `import site` to {paths}" in said
    paths.write_text(paths.read_text() + "import site\n")
    assert f"through {tmp_path}" in suresave("enable", "--python", python)


LARGE_SAVE = "torch.save(torch.ones(300_000), 'a.pt')"
JOB = """
    import os, torch
    from torch.utils.data import DataLoader

    def cache(batch):
        torch.save(torch.ones(300_000), f"cache-{os.getpid()}.pt", pickle_protocol=3)

    if __name__ == "__main__":
        torch.save(torch.ones(300_000), f"rank{os.environ['RANK']}.pt")
        for _ in range(2):
            list(DataLoader(range(2), num_workers=2, collate_fn=cache))
"""
INSTALLS = """
    import subprocess, sys, torch, suresave
    suresave.install(keep={"step_*.pt": 1})
    for step in range(3):
        torch.save({"w": torch.ones(300_000) + step / 100}, f"step_{step}.pt")
    subprocess.run([sys.executable, "-c", "import torch; torch.save(1, 'child.pt')"])
"""
LIBRARY = """
    import logging, sys, tempfile, suresave, torch
    logging.basicConfig(stream=sys.stdout, format="%(name)s logs %(message)s")
    model, folder = torch.nn.Linear(2, 2), tempfile.mkdtemp(dir=".")
    model.weight.data[0] = float("nan")
    with suresave.Checkpointer(folder, {"model": model}, every=1) as checkpoints:
        checkpoints.resume()
        checkpoints.save(1)
"""


@posix_only
@pytest.mark.slow
def test_with_suresave_it_gives_all_and_without_it_the_basics(tmp_path):
    python = python_with_torch(tmp_path / "env")
    (installed := site_of(python) / "installed.pth").write_text(str(ROOT / "src"))
    (temp := tmp_path / "temp").mkdir()

    def script(source, **variables):
        path = write_script(tmp_path, source)
        return run(python, "-I", path, cwd=tmp_path, TMPDIR=str(temp), **variables)

    assert "as under `suresave run`" in suresave("enable", "--python", python)
    enabled = script(LIBRARY)
    assert ("suresave logs Step 1: there are NaN" in enabled.stdout, enabled.stderr) == (True, "")

    [line] = (script(JOB, RANK="0").stderr + script(JOB, RANK="1").stderr).splitlines()
    assert "protected rank0.pt" in line

    said = script(INSTALLS).stderr
    assert said.count("protected step_") == 1 and "4 saves protected" in said
    assert [path.name for path in tmp_path.glob("step_*")] == ["step_2.pt"]

    lacking = "import sys; sys.modules['zlib_ng'] = None; import torch; " + LARGE_SAVE
    assert "as it lacks zlib_ng" in script(lacking).stderr

    installed.unlink()
    [line] = script(JOB, RANK="0").stderr.splitlines()
    assert "basic protection only" in line and "it lacks suresave" in line
    assert not list(temp.glob("suresave*"))
