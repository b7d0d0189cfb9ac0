"""Finds the Python that the user means, and asks it questions by starting it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from suresave import events, phrasing
from suresave.protection import settings

_ANSWER = "suresave's answer: "  # among whatever else a Python prints as it starts
_TIMEOUT_SECONDS = 300  # to import torch from a network disk
_IN_AN_ENVIRONMENT = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
_HAS_TORCH = """
from importlib.util import find_spec
answer = bool(getattr(find_spec("torch"), "origin", None))
"""


class PythonError(Exception):
    """The message says what is wrong with that Python, and what to do."""


def for_a_trainer(module: str | None) -> str:
    """Where `suresave run` starts a script, or that module."""
    package = (module or "").partition(".")[0]
    is_installed_here = package not in sys.stdlib_module_names and _has(package)
    python = sys.executable if is_installed_here else default()
    if python != sys.executable:
        events.print_message(f"using {python}, as suresave's own Python has no torch.")
    return python


def default() -> str:
    """Our own, unless that has no torch and the one on PATH does, as when pipx has installed us."""
    is_named_by_the_user = os.path.basename(sys.argv[0]) == "__main__.py"  # python -m suresave
    if not (is_named_by_the_user or _has("torch")):
        for python in filter(None, map(shutil.which, ("python", "python3"))):
            with suppress(PythonError):
                if ask(python, _HAS_TORCH):
                    return python
    return sys.executable


def named(path: str) -> str:
    """By its program, its environment's folder or its name on PATH.

    Links are not followed, as a virtual environment's Python is one.
    """
    if os.path.isdir(path):
        inside = (os.path.join(path, each) for each in _IN_AN_ENVIRONMENT)
        if (found := next(filter(os.path.isfile, inside), None)) is None:
            raise PythonError(f"There is no Python in the folder {path}. Name its program.")
    elif (found := path if os.path.exists(path) else shutil.which(path)) is None:
        raise PythonError(f"There is no Python at {path}.")
    return os.path.abspath(found)


def ask(python: str, source: str, *options: str) -> Any:
    """What `source` calls `answer`, once that Python has run it outside of any run."""
    program = (
        "import sys\nsys.path[:] = filter(None, sys.path)\n"  # not the modules of this folder
        f"{source}\nimport json\nprint({_ANSWER!r} + json.dumps(answer))"
    )
    environment = settings.outside_a_run(os.environ)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # other users may be unable to write it
    try:
        result = subprocess.run(
            [python, *options, "-c", program],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise PythonError(f"Cannot start {python}: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        waited = phrasing.duration(_TIMEOUT_SECONDS)
        raise PythonError(f"{python} gave no answer in {waited}.") from None
    with suppress(ValueError, IndexError):
        return json.loads(result.stdout.split(_ANSWER.encode())[1].splitlines()[0])
    said = result.stderr.decode(errors="replace").strip().splitlines()[-1:]
    raise PythonError(" It said: ".join([f"{python} does not answer as a Python does.", *said]))


def _has(module: str) -> bool:
    return module.isidentifier() and getattr(find_spec(module), "origin", None) is not None
