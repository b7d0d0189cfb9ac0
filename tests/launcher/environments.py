"""Throwaway Pythons."""

import os
import site
import venv


def bare_python(folder):
    venv.create(folder, symlinks=os.name == "posix")
    return folder / ("bin/python" if os.name == "posix" else "Scripts/python.exe")


def site_of(python):
    return next(python.parent.parent.glob("[lL]ib/**/site-packages"))


def python_with_torch(folder):
    """It has this environment's packages, but not what their .pth files add: no suresave."""
    python = bare_python(folder)
    (site_of(python) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return python


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
