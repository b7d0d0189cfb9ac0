"""Hooks into another library only where it looks as expected.

A `Seam` is a function that has been found, and that a wrapper can take the place of.
"""

import _io
import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any

from packaging.version import InvalidVersion, Version


class UnknownVersion(Exception):
    """The message says what is not as expected."""


@dataclass(frozen=True)
class Seam:
    owner: Any  # a class or a module
    name: str
    stock: Callable[..., Any]
    signature: inspect.Signature

    def wrap(self, wrapper: Callable[["Call"], Any]) -> None:
        """From now on `wrapper` gets each call, and decides whether to proceed with it."""

        @functools.wraps(self.stock)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = self.signature.bind(*args, **kwargs)
            except TypeError:  # the library's own error is the one to show
                return self.stock(*args, **kwargs)
            return wrapper(Call(self.stock, bound))

        if isinstance(self.owner, ModuleType):
            rebind(self.stock, hooked)
        elif isinstance(inspect.getattr_static(self.owner, self.name), staticmethod):
            setattr(self.owner, self.name, staticmethod(hooked))
        else:
            setattr(self.owner, self.name, hooked)


class Call:
    """One call of a hooked function. `call["self"]` is an argument, or its default."""

    def __init__(self, stock: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._stock = stock
        self._bound = bound

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments.get(name, self._bound.signature.parameters[name].default)

    def get(self, name: str) -> Any:
        """None in a version that has no such parameter."""
        return self[name] if name in self._bound.signature.parameters else None

    def proceed(self, **changed: Any) -> Any:
        """Run the library's own function, with these arguments changed."""
        bound = self._bound.signature.bind(*self._bound.args, **self._bound.kwargs)
        bound.arguments.update(changed)
        return self._stock(*bound.args, **bound.kwargs)


def find(owner: Any, name: str, *parameters: str, exact: bool = False) -> Seam:
    """A function or a method that takes these parameters; with `exact`, no others.

    A wrapper that does the function's work in its place needs `exact`.
    """
    stock = inspect.getattr_static(owner, name, None)
    if isinstance(stock, staticmethod):
        stock = stock.__func__
    if not inspect.isfunction(stock):
        raise UnknownVersion(f"it has no function {name}")
    signature = inspect.signature(stock)
    known, present = set(parameters), set(signature.parameters)
    if known - present or (exact and present - known):
        raise UnknownVersion(f"its {name} takes other arguments")
    return Seam(owner, name, stock, signature)


def part_of(package: ModuleType, path: str) -> Any:
    """What a dotted path names below a package that has been imported."""
    module, _, name = f"{package.__name__}.{path}".rpartition(".")
    found = sys.modules.get(f"{module}.{name}") or getattr(sys.modules.get(module), name, None)
    if found is None:
        raise UnknownVersion(f"it has no {path}")
    return found


def version_of(module: ModuleType) -> str:
    """Of the module's package."""
    package = sys.modules.get(module.__name__.partition(".")[0])
    return str(getattr(package, "__version__", ""))  # a lazy package has it in no other way


def release_of(module: ModuleType) -> tuple[int, ...]:
    """Empty if its package gives no version that can be read."""
    try:
        return Version(version_of(module)).release
    except InvalidVersion:
        return ()


def rebind(original: object, replacement: object) -> None:
    """Replace a function in every module that has it, also after `from torch import save`."""
    _rebind({id(original): replacement})


def replace_builtins(hooks: Mapping[Any, Callable[..., Any]]) -> None:
    """Has each function's calls go to its hook. A builtin still behaves as one."""
    replacements = {}
    for stock, hook in hooks.items():
        if inspect.isfunction(stock):
            replacements[id(stock)] = _as_function(stock, hook)
        else:  # the hook is the method itself, which spares each call a frame
            kind = type(type(stock).__name__, (_Builtin,), {"__call__": staticmethod(hook)})
            replacements[id(stock)] = functools.update_wrapper(kind(), stock)
    _rebind(replacements)


def _as_function(stock: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(stock)(lambda *args, **kwargs: hook(*args, **kwargs))


class _Builtin:
    """Unlike a function it does not bind as a class's attribute. It is in `os.supports_fd`."""

    __wrapped__: Any

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self.__wrapped__)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        name = self.__wrapped__.__name__
        module = "io" if self == _io.open else "os" if hasattr(os, name) else "os.path"
        return pkgutil.resolve_name, (f"{module}:{name}",)


def _rebind(replacements: Mapping[int, object]) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # does not wake a lazy module
            values = list(namespace.values())
            # The interpreter itself calls these modules' functions, as for each import.
            if (
                replacements.keys().isdisjoint(map(id, values))
                or module is _io
                or module is sys.modules[os.name]
            ):
                continue
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]
    # Some releases of these keep their own references in classes.
    for name in ("pathlib", "glob"):
        for kind in filter(inspect.isclass, list(vars(import_module(name)).values())):
            for field, value in list(vars(kind).items()):
                if (key := id(getattr(value, "__func__", value))) in replacements:
                    setattr(kind, field, staticmethod(replacements[key]))  # type: ignore[arg-type]


def is_ours(caller: FrameType | None) -> bool:
    """Our own calls get the stock function. A module says if it only passes on a trainer's."""
    names = caller.f_globals if caller else {}
    return str(names.get("__name__")).startswith("suresave.") and "CALLS_FOR_TRAINER" not in names


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of our frames, if the call is in a function that it compiles."""
    disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
    return disable(function) if disable else function


def outside_compilation(function: Callable[..., Any], *args: Any) -> Any:
    """Call it untraced. That costs next to nothing where no compiler is at work."""
    compiler = getattr(sys.modules["torch"], "compiler", None)
    is_traced = getattr(compiler, "is_dynamo_compiling", lambda: False)()
    return (untraced(function) if is_traced else function)(*args)
