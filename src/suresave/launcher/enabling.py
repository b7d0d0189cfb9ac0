"""Protects every run of a Python, through a `.pth` file in its site-packages.

That file imports a copy of `protection/startup/` beside it. It names no path, so it is ASCII, which
every Python reads alike, and depends on nothing that removing or moving suresave takes away.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass

from suresave.launcher import pythons
from suresave.launcher.pythons import PythonError
from suresave.protection.settings import STARTUP_FOLDER
from suresave.storage import atomic_file, targets, temporary_files
from suresave.storage.pipeline import plain_file_of

PACKAGE = "_suresave_enabled"  # startup/sitecustomize.py knows this name
_PTH = "suresave-enabled.pth"
_COPIES = {"basic_protection.py": "basic_protection.py", "sitecustomize.py": "__init__.py"}
_PTH_TEXT = f"""\
# From `suresave enable`. To undo it, run `suresave disable`, or delete this file and {PACKAGE}.
import sys; exec("try: import {PACKAGE}\\nexcept ImportError: pass")
"""

# In the syntax of any Python, so that an old one can say that it is.
_DESCRIBE = f"""
import os, site, sysconfig
read = getattr(site, "getsitepackages", list)()
own = sysconfig.get_paths()["purelib"]
folders = sorted(read or [own], key=lambda folder: (not os.path.isdir(folder), folder != own))
caches = []
if getattr(sys, "pycache_prefix", None):
    from importlib.util import cache_from_source
    sources = [os.path.join(folder, "{PACKAGE}", "any.py") for folder in folders]
    caches = [os.path.dirname(cache_from_source(source)) for source in sources]
home = os.path.dirname(sys.executable)
answer = dict(
    version=sys.version_info[:2],
    folders=folders,
    caches=caches,
    reads_pth=not sys.flags.no_site,
    path_files=[os.path.join(home, name) for name in os.listdir(home) if name.endswith("._pth")],
    enabled_by=getattr(sys.modules.get("{PACKAGE}"), "__file__", None),
)
"""
_IMPORT_TORCH = f"""
try:
    import torch
    outcome = sys.modules["{PACKAGE}"].outcome
    answer = outcome or ["none", "an import hook hides its torch", "call suresave.install()"]
except Exception as error:
    is_missing = isinstance(error, ImportError) and error.name == "torch"
    answer = ["unknown", "it has no torch" if is_missing else "its torch fails (%r)" % error, ""]
"""


@dataclass(frozen=True)
class Site:
    version: list[int]
    folders: list[str]  # in which it reads .pth files, the best for ours first
    caches: list[str]  # of our bytecode, under PYTHONPYCACHEPREFIX
    reads_pth: bool
    path_files: list[str]  # an embedded Python's ._pth
    enabled_by: str | None


@dataclass(frozen=True)
class Enabled:
    pth: str
    level: str  # "full", "basic" or "none", or "unknown" without a torch to try
    problem: str
    cure: str


def enable(python: str) -> Enabled:
    site = _site_of(python)
    if site.version < [3, 8]:
        version = ".".join(map(str, site.version))
        raise PythonError(f"{python} is Python {version}, and suresave needs 3.8 or later.")
    if not site.reads_pth:
        where = site.path_files[0] if len(site.path_files) == 1 else "its ._pth file"
        raise PythonError(
            f"{python} reads no .pth files, as is usual for an embedded Python.\n"
            f"Add the line `import site` to {where}, and run this again."
        )
    folder = next(filter(_has_traces, site.folders), site.folders[0])
    was_enabled = _has_traces(folder)
    try:
        _write(folder)
        if _site_of(python, "-I").enabled_by is None:
            raise PythonError(f"{python} does not run the .pth files in {folder}.")
    except BaseException as error:
        if not was_enabled:
            with suppress(OSError):
                _remove(folder, site)
        if isinstance(error, OSError):
            raise _cannot_write(folder, error) from None
        raise
    try:
        level, problem, cure = pythons.ask(python, _IMPORT_TORCH)
    except PythonError:
        level, problem, cure = "unknown", "importing torch ends it", ""
    return Enabled(os.path.join(folder, _PTH), level, problem, cure)


def disable(python: str) -> bool:
    """Returns whether there was something to remove."""
    site = _site_of(python)
    enabled = list(filter(_has_traces, site.folders))
    for folder in enabled:
        try:
            _remove(folder, site)
        except OSError as error:
            raise _cannot_write(folder, error) from None
    if left := _site_of(python).enabled_by:
        raise PythonError(
            f"{python} is still enabled, through {os.path.dirname(left)}.\n"
            "Run `suresave disable --python PATH` for the Python to which that belongs."
        )
    return bool(enabled)


def _site_of(python: str, *options: str) -> Site:
    return Site(**pythons.ask(python, _DESCRIBE, *options))


def _has_traces(folder: str) -> bool:
    return any(os.path.lexists(os.path.join(folder, name)) for name in (_PTH, PACKAGE))


def _write(folder: str) -> None:
    """Each file appears whole, and the `.pth` last, as other processes may be starting."""
    os.makedirs(package := os.path.join(folder, PACKAGE), exist_ok=True)
    for source, name in _COPIES.items():
        atomic_file.copy(os.path.join(STARTUP_FOLDER, source), os.path.join(package, name))
    contents = plain_file_of([_PTH_TEXT.encode("ascii")])
    with atomic_file.AtomicFile(targets.in_place_of_link(os.path.join(folder, _PTH))) as file:
        file.reserve(contents.nbytes)
        file.write(contents)


def _remove(folder: str, site: Site) -> None:
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, _PTH))
    with suppress(FileNotFoundError):
        shutil.rmtree(os.path.join(folder, PACKAGE))
    for cache in site.caches:
        temporary_files.discard(cache)


def _cannot_write(folder: str, error: OSError) -> PythonError:
    cure = "\nRun this as a user who may write there." if isinstance(error, PermissionError) else ""
    return PythonError(f"Cannot write to {folder}: {error.strerror or error}.{cure}")
