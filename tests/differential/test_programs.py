"""Each of many ordinary programs does under `suresave run` what it does without."""

import gzip
import io
import json
import os
import stat
import subprocess
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("the programs need Linux", allow_module_level=True)

import safetensors.torch
import torch

from tests import rigs
from tests.differential import programs

LAUNCHERS = {
    "stock": [],
    "run": ["-m", "suresave", "run"],
    "keep": ["-m", "suresave", "run", "--keep", "step_*.pt=1"],
    "background": ["-m", "suresave", "run", "--background", str(rigs.ROOT / "tests/slow_disk.py")],
}


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    homes = {name: tmp_path_factory.mktemp(name) for name in LAUNCHERS}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    jobs = [
        subprocess.Popen([sys.executable, *words, programs.__file__], cwd=homes[name], **options)
        for name, words in LAUNCHERS.items()
    ]
    for result in map(rigs.finish, jobs):
        assert result.returncode == 0, result.stderr
    return homes


def loaded(path):
    """None for a file that stock has left cut short."""
    data = path.read_bytes()
    if path.suffix == ".safetensors":
        return repr(safetensors.torch.load(data))
    try:
        file = io.BytesIO(gzip.decompress(data) if path.suffix == ".gz" else data)
        return repr(torch.load(file, weights_only=False))
    except Exception:
        return None if data else ""


def files_in(folder):
    found = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_symlink() or path.is_dir():
            found[name] = path.is_symlink() and os.readlink(path)
        elif (contents := loaded(path)) is not None:
            attributes = {key: os.getxattr(path, key) for key in os.listxattr(path)}
            # safetensors 0.8 makes its files private by accident.
            mode = path.suffix == ".safetensors" or stat.S_IMODE(path.stat().st_mode)
            found[name] = contents, mode, attributes
    return found


@pytest.mark.slow
def test_they_end_print_and_write_as_under_stock(homes, subtests):
    for name in programs.PROGRAMS:
        code, printed, kinds = json.loads((homes["stock"] / f"{name}.json").read_text())
        for launcher in ("run", "keep", "background"):
            with subtests.test(program=name, launcher=launcher):
                ours = json.loads((homes[launcher] / f"{name}.json").read_text())
                assert ours[:2] == [code, printed]
                assert set(kinds) <= set(ours[2])  # each `except` that works with stock
                assert files_in(homes[launcher] / name) == files_in(homes["stock"] / name)
                assert set(os.listdir(homes[launcher] / name)) <= set(
                    os.listdir(homes["stock"] / name)
                )
    assert not list(homes["run"].glob("*.pt"))  # no rescue file for an error that was handled
