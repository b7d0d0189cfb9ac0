"""The package as a user gets it, and its main job from end to end."""

import os
import shutil
import site
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import torch

import suresave
from tests import rigs
from tests.rigs import ROOT
from tests.states import assert_same

TRAIN = [ROOT / "examples/train.py", "--steps", "12", "--save-every", "3"]


def test_the_public_names_resolve_and_importing_needs_no_torch():
    assert all(hasattr(suresave, name) for name in suresave.__all__)
    source = (
        "import sys; sys.modules['torch'] = None; import suresave, suresave.cli.run; suresave.save"
    )
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "suresave.save needs torch 2.0 or later" in result.stderr


def test_no_name_occurs_twice_and_the_tests_mirror_the_packages():
    source = ROOT / "src/suresave"
    names = Counter(path.name for path in source.rglob("*.py") if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []
    packages = {path.parent.name for path in source.glob("*/__init__.py")} - {"integrations"}
    assert packages <= {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}


@pytest.mark.slow
def test_a_killed_training_run_resumes_to_the_weights_of_a_stock_one(tmp_path):
    subprocess.run([sys.executable, *TRAIN, "--out", "stock"], cwd=tmp_path, check=True)
    launcher = rigs.start_suresave(
        "run", *TRAIN, cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)}
    )
    rigs.read_until(launcher.stdout, "step 6")  # printed just before its save
    for process in psutil.Process(launcher.pid).children():
        process.kill()
    rigs.finish(launcher)

    result = rigs.finish(rigs.start_suresave("run", *TRAIN, cwd=tmp_path))
    assert (result.returncode, "resumed from" in result.stdout) == (0, True)
    final = [torch.load(tmp_path / run / "step-000012.pt") for run in ("runs/demo", "stock")]
    assert_same(*final)


@rigs.posix_only
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_outside_the_checkout_it_runs_its_main_job(source, tmp_path):
    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr
        return result

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", copy)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    else:
        rigs.require(shutil.which("git"), "needs git")
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *words, cwd=copy)
        requirement = f"git+{copy.as_uri()}"

    # The new environment borrows torch and the rest from this one, but not its suresave.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    pip = ("env/bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    run(*pip, "--ignore-installed", requirement)
    shutil.rmtree(copy)

    assert (packages / "suresave/py.typed").exists()
    assert str(packages) in run("env/bin/python", "-c", "import suresave; print(suresave)").stdout
    assert "4 saves protected" in run("env/bin/suresave", "run", *TRAIN).stderr
    assert torch.load(tmp_path / "runs/demo/step-000012.pt")["step"] == 12
