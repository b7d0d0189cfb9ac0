"""Which installed frameworks are hooked. Protection is switched on, and then each is imported."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata

from packaging.version import InvalidVersion, Version

from suresave import events, frameworks
from suresave.checkup import torch_check
from suresave.checkup.findings import Finding
from suresave.checkup.trial_process import Trial, described
from suresave.events import Event
from suresave.integrations.installation import activate
from suresave.protection import hooking

CALLS_FOR_TRAINER = True  # so that its torch.save is hooked, as a trainer's is

# Some imports would start CUDA on a running job's GPU, or ask a hub for kernels.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class _Package:
    name: str
    modules: list[str]  # that its adapter patches
    known: tuple[tuple[int, ...], tuple[int, ...]] | None

    def by_its_version(self) -> str:
        """What can be said without importing it."""
        if self.known is None:
            return ""
        try:
            release = Version(version := _installed_version(self.name)).release
        except InvalidVersion:
            return ""
        is_known = self.known[0] <= release < self.known[1]
        return f"Its version, {version}, is {'' if is_known else 'not '}one that suresave hooks."


class _Listener:
    """Hears what a user would be told under `run`."""

    def __init__(self) -> None:
        self.has_seen_a_save = False
        self._refusals: dict[str, str] = {}
        self._topic = ""
        events.route([self._hear], self._note_topic)

    def refusal_of(self, package: str) -> str | None:
        return self._refusals.get(f"unpatched {frameworks.PARTS_OF.get(package, package)}")

    def _note_topic(self, topic: str) -> bool:
        self._topic = topic
        return True

    def _hear(self, event: Event) -> None:
        self.has_seen_a_save |= event.kind == "saved"
        if event.kind == "unknown-version":
            self._refusals[self._topic] = event.message


def run(trial: Trial, first_check: str) -> None:
    os.environ.update(_ENVIRONMENT)
    activate()  # before torch is imported, as under `run`
    torch_check.with_torch(trial, first_check, partial(_try_all, trial, _Listener()))


def _try_all(trial: Trial, listener: _Listener, folder: str) -> None:
    trial.expect({"torch.save": ""})
    packages = list(_installed())
    trial.expect({package.name: package.by_its_version() for package in packages})
    trial.check("torch.save", partial(_save, listener, folder))
    for package in packages:
        trial.check(package.name, partial(_import, listener, package))


def _installed() -> Iterator[_Package]:
    """Plain writers first, and then the trainers of which suresave knows most, as time is short."""
    found = []
    for file in pkgutil.iter_modules(frameworks.__path__):
        adapter = import_module(f"{frameworks.__name__}.{file.name}").ADAPTER
        for name in dict.fromkeys(module.partition(".")[0] for module in adapter.patches):
            if name != "suresave" and torch_check.is_installed(name):
                modules = [each for each in adapter.patches if each.partition(".")[0] == name]
                found.append((adapter, _Package(name, modules, adapter.versions)))
    found.sort(key=lambda pair: (bool(pair[0].versions), not (pair[0].layout or pair[0].best)))
    return (package for _, package in found)


def _installed_version(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package) or ""
    for each in metadata.distributions():  # under another name, such as mmcv-full
        if package in (each.read_text("top_level.txt") or "").split():
            return each.version or ""
    return ""


def _save(listener: _Listener, folder: str) -> Finding:
    import torch

    torch.save({"weight": torch.ones(9)}, os.path.join(folder, "state.pt"))
    if listener.has_seen_a_save:
        return Finding("ok", "A plain torch.save went through suresave.")
    return Finding(
        "failed",
        "A plain torch.save did not go through suresave, so `suresave run` protects no such save.",
        "Call suresave.save in its place, and report this output as a bug.",
        ("old-or-new", "fail-before-first-byte"),
    )


def _import(listener: _Listener, package: _Package) -> Finding:
    errors, version = dict[str, BaseException](), None
    for name in package.modules:
        try:
            import_module(name)
            version = hooking.version_of(import_module(package.name))
        except (Exception, SystemExit) as error:
            # A module that this release lacks has nothing to protect.
            if not (
                isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            ):
                errors[name] = error
    if refusal := listener.refusal_of(package.name):
        return Finding(
            "limit",
            refusal,
            "Try a newer suresave. Until then, its folders and rotation are not protected.",
            ("old-or-new-folders", "no-silent-loss"),
        )
    if errors:
        name, first = next(iter(errors.items()))
        words = f"{name} cannot be imported here, with GPUs hidden ({described(first)})."
        if version is None:
            return Finding("not-tried", f"{words} {package.by_its_version()}".strip())
        return Finding("ok", f"{version} is hooked, as far as it can be imported. {words}".strip())
    if version is None:
        return Finding("ok", f"This release has no {package.modules[0]}, and so needs no hooks.")
    return Finding("ok", f"{version or 'It'} is hooked.")
