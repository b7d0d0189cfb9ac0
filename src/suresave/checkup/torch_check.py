"""Imports torch, which the checks of devices and of hooks begin with."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module, util

from suresave.checkup.findings import Finding
from suresave.checkup.trial_process import Trial, described
from suresave.protection import hooking
from suresave.storage.stores.redaction import words_of


def is_installed(package: str) -> bool:
    """A mere folder of that name does not count."""
    return getattr(util.find_spec(package), "origin", None) is not None


def with_torch(trial: Trial, name: str, then: Callable[[str], None]) -> None:
    """Calls `then` with a scratch folder, if the check `name` finds a torch that suresave takes."""
    with ExitStack() as stack:
        folder = ""

        def check() -> Finding:
            nonlocal folder
            try:
                folder = stack.enter_context(trial.own_home())
            except OSError as error:
                words = f"The temporary folder cannot be written ({words_of(error)})."
                return Finding("not-tried", words, "Set TMPDIR to a folder that can.")
            return _import_torch()

        if trial.require(name, check):
            then(folder)


def _import_torch() -> Finding:
    try:
        torch = import_module("torch")
    except Exception as error:
        advice = f"Repair the torch of {sys.executable}, until `import torch` works there."
        return Finding("failed", f"It cannot be imported: {described(error)}.", advice)
    version, release = hooking.version_of(torch), hooking.release_of(torch)
    facts = {"torch": version}
    if release and release < (2, 0):
        words = f"{version} gets basic protection only: torch.save to a path, under `suresave run`."
        return Finding("not-tried", words, "The rest needs torch 2.0 or later.", facts=facts)
    builds = [(kind, getattr(torch.version, kind, None)) for kind in ("cuda", "hip", "xpu")]
    built = "".join(f", built for {kind} {number}" for kind, number in builds if number)
    return Finding("ok", f"{version}{built}.", facts=facts)
