"""How the patches find their library, and what they do with one that they do not know."""

import types

import pytest

from suresave.protection import hooking
from tests import rigs

# Only what the first patch looks at. A release that does not exist yet cannot be installed.
LATER_MMENGINE = """
import io
import torch

def save_checkpoint(checkpoint, filename, {parameters}):
    torch.save(checkpoint, buffer := io.BytesIO())
    with open(filename, "wb") as file:
        file.write(b"its own way")
"""
KNOWN = "file_client_args=None, backend_args=None"


def save_with_mmengine(folder, version, parameters):
    runner = folder / "mmengine" / "runner"
    runner.mkdir(parents=True)
    (runner.parent / "__init__.py").write_text(f"__version__ = {version!r}")
    (runner / "checkpoint.py").write_text(LATER_MMENGINE.format(parameters=parameters))
    source = """
        from mmengine.runner.checkpoint import save_checkpoint
        save_checkpoint({}, "a.pth")
        save_checkpoint({}, "a.pth")
    """
    return rigs.run_protected(folder, source).stderr, (folder / "a.pth").read_bytes()


def test_a_library_whose_own_import_brings_in_torch_is_patched_once_it_is_whole(tmp_path):
    said, saved = save_with_mmengine(tmp_path, "0.10.7", KNOWN)
    assert "not known" not in said
    assert saved.startswith(b"PK")


@pytest.mark.parametrize(
    ("version", "parameters", "why"),
    [
        ("7.0.0", KNOWN, "suresave knows those from 0.7 and before 1.0"),
        ("0.10.7", f"{KNOWN}, encrypt=False", "its save_checkpoint takes other arguments"),
    ],
)
@pytest.mark.slow
def test_an_unknown_version_saves_in_its_own_way_with_one_line(tmp_path, version, parameters, why):
    said, saved = save_with_mmengine(tmp_path, version, parameters)
    lines = [line for line in said.splitlines() if "mmengine" in line]
    assert lines == [
        f"suresave: This version of mmengine {version} is not known ({why}), "
        "so it saves in its own way."
    ]
    assert saved == b"its own way"


def test_a_wrapper_sees_defaults_and_may_change_arguments():
    class Saver:
        def save(self, path, *more, link=True, **options):
            return path, more, link, options

        @staticmethod
        def point(source):
            return source

    hooking.find(Saver, "save", "path").wrap(lambda c: (c["link"], c.proceed(link=False)))
    hooking.find(Saver, "point", "source", exact=True).wrap(lambda c: c.proceed(source="b"))
    assert Saver().save("a", 1, x=2) == (True, ("a", (1,), False, {"x": 2}))
    assert Saver().point("a") == Saver.point("a") == "b"
    with pytest.raises(TypeError, match="path"):
        Saver().save()


def test_a_missing_part_is_named():
    with pytest.raises(hooking.UnknownVersion, match=r"it has no loops\.Loop"):
        hooking.part_of(types.ModuleType("trainer"), "loops.Loop")
