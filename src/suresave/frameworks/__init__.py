"""One adapter for each framework, in a file that bears the name of the framework's package.

Nothing lists them. A file here is imported when its package is, and gives an `ADAPTER`.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

from suresave import events
from suresave.formats.layouts import Layout
from suresave.protection import hooking
from suresave.protection.hooking import Call, Seam
from suresave.protection.keep import callers
from suresave.protection.protected_run import Run

Hook = tuple[Seam, Callable[[Run, Call], Any]]
Patch = Callable[[ModuleType, Run], Iterable[Hook]]

# Published under more than one name. The last two are one release, and get one line.
_OTHER_NAMES = {"lightning_fabric": "lightning", "pytorch_lightning": "lightning"}
PARTS_OF = {"lightning_fabric": "pytorch_lightning"}


@dataclass(frozen=True)
class Adapter:
    """All that suresave knows of one framework."""

    # By the module to wait for, what finds the functions to wrap in it. It raises for one that is
    # not as expected, and then none of its hooks applies.
    patches: Mapping[str, Patch]
    # The first release that it knows, and the first that it does not.
    versions: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    # The paths that the running trainer calls its best, which retention spares.
    best: Callable[[], Iterable[object]] | None = None
    # What its checkpoints look like, if they are numbered folders.
    layout: Layout | None = None

    def resume_from(self, folder: str, custom_count: int = 0) -> str | None:
        """Its newest whole checkpoint in `folder`. It says so if that is not the newest."""
        assert self.layout is not None
        found, is_whole = list(self.layout.steps_in(folder)), self.layout.is_whole
        whole = next((path for path in reversed(found) if is_whole(path, custom_count)), None)
        if whole is not None and whole != (newest := found[-1]):
            words = f"{newest} is incomplete. The last complete one is {whole}."
            events.warning("passed-over", words, once=f"incomplete {newest}", path=newest)
        return whole


def install_all(run: Run) -> None:
    names = {each.name: each.name for each in pkgutil.iter_modules(__path__)} | _OTHER_NAMES
    callers.known_packages.update(names)
    installed: set[str] = set()

    def install(name: str, package: ModuleType) -> None:
        if name != "torch" and (awaited := _awaited_by_adapters()):
            _once_imported(awaited, lambda _: install(name, package))
        elif name not in installed:
            installed.add(name)
            _guarded(partial(_install, run, name), package)

    for package, name in names.items():
        _once_imported(package, partial(install, name))


def _install(run: Run, name: str, package: ModuleType) -> None:
    adapter: Adapter = import_module(f"{__name__}.{name}").ADAPTER
    if adapter.best is not None:
        run.best_sources[name] = adapter.best
    for module, patch in adapter.patches.items():
        _once_imported(module, partial(_guarded, partial(_apply, run, adapter, patch)))


def _apply(run: Run, adapter: Adapter, patch: Patch, module: ModuleType) -> None:
    if adapter.versions is not None and (release := hooking.release_of(module)):
        lowest, below = adapter.versions
        if not lowest <= release < below:
            start, end = (".".join(map(str, bound)) for bound in adapter.versions)
            raise hooking.UnknownVersion(f"suresave knows those from {start} and before {end}")
    for seam, wrapper in list(patch(module, run)):
        seam.wrap(partial(wrapper, run))


def _guarded(action: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:  # the user's import must go through
        package = module.__name__.partition(".")[0]
        named = f"{package} {hooking.version_of(module)}".strip()
        why = str(error) if isinstance(error, hooking.UnknownVersion) else repr(error)
        events.warning(
            "unknown-version",
            f"This version of {named} is not known ({why}), so it saves in its own way.",
            once=f"unpatched {PARTS_OF.get(package, package)}",
        )


def _awaited_by_adapters() -> str | None:
    """They need torch, which the program must be left to import, and all of our own modules.

    One of those may be what is importing torch just now.
    """
    ours = (name for name in list(sys.modules) if name.startswith("suresave."))
    return next(filter(_is_being_imported, ours), None) if "torch" in sys.modules else "torch"


def _is_being_imported(name: str) -> bool:
    # Protection starts at the very end of torch's import.
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return name != "torch" and getattr(spec, "_initializing", False)


def _once_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """wrapt would take a half-made module for a whole one, such as the library whose import is
    bringing in torch. The import system's only sign of the end is a flag on the spec.
    """
    if not _is_being_imported(name):
        wrapt.register_post_import_hook(action, name)
        return
    spec: Any = sys.modules[name].__spec__
    plain: Any = type(spec)

    def set_and_notice(self: Any, field: str, value: object) -> None:
        plain.__setattr__(self, field, value)
        if field == "_initializing" and not value:
            plain.__setattr__(self, "__class__", plain)
            wrapt.register_post_import_hook(action, name)  # at once, unless the import failed

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_and_notice})
