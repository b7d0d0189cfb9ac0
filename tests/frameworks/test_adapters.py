"""A new framework takes one file."""

import os
import shutil

import pytest

from tests import rigs
from tests.states import value_in

ADAPTER = """
from suresave.frameworks import Adapter
from suresave.protection import file_saves, hooking
from suresave.storage.after_commit import AfterCommit, put_off_deletion

def save_then_delete(run, call):
    with AfterCommit():
        return call.proceed()

def delete_later(run, call):
    put_off_deletion(call["path"], call.proceed)

def patch(module, run):
    return [
        (hooking.find(module, "rotate_and_save"), save_then_delete),
        (hooking.find(module, "delete", "path"), delete_later),
    ]

ADAPTER = Adapter({"newtrainer": patch}, versions=((1, 0), (2, 0)))
"""
FRAMEWORK = """
import os

__version__ = "1.4.0rc1+local"

def delete(path):
    os.unlink(path)

def rotate_and_save(state, old, new):
    import torch
    delete(old)
    torch.save(state, new)
"""


# In the second, suresave's own import brings in torch, and the adapter needs suresave whole.
@pytest.mark.parametrize("imports", ["torch, newtrainer", "newtrainer, suresave.saving, torch"])
def test_a_file_that_nothing_lists_protects_its_framework(imports, tmp_path):
    package = shutil.copytree(rigs.ROOT / "src/suresave", tmp_path / "suresave")
    (package / "frameworks/newtrainer.py").write_text(ADAPTER)
    (tmp_path / "newtrainer.py").write_text(FRAMEWORK)
    source = f"""
        import contextlib, {imports}
        torch.save({{"weight": torch.ones(9)}}, "1.pt")
        newtrainer.rotate_and_save({{"weight": torch.full((9,), 2)}}, "1.pt", "2.pt")
        with contextlib.suppress(OSError):
            newtrainer.rotate_and_save(3, "2.pt", "missing/3.pt")
        """
    said = rigs.run_protected(tmp_path, source).stderr
    assert "not known" not in said
    assert (os.path.exists(tmp_path / "1.pt"), value_in(tmp_path / "2.pt")) == (False, 2)


def test_an_adapter_does_not_import_torch_before_the_program_does(tmp_path):
    (tmp_path / "mmcv.py").write_text("")
    source = """
        import sys, suresave
        suresave.install()
        import mmcv
        assert "torch" not in sys.modules
        import torch
        assert "suresave.frameworks.mmcv" in sys.modules
        """
    summary, why = rigs.run_python(tmp_path, source).stderr.splitlines()
    assert summary == "suresave: 0 saves protected."
    assert "may have ended before its first save" in why
