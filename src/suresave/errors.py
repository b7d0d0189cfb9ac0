"""The errors. Each also inherits the builtin that callers of torch catch today."""

import functools
import pickle
from typing import Any, TypeVar

from suresave.causes import Cause


class CheckpointError(RuntimeError):
    """A save or a load that failed. `cause` is a stable id, such as "disk-full"."""

    cause: Cause

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[0])  # OSError would print its errno in place of the message

    def __reduce__(self) -> tuple[Any, ...]:
        state = dict(vars(self))
        if isinstance(self, OSError):
            state.update(errno=self.errno, strerror=self.strerror, filename=self.filename)
        # The other class of a mixed one may not be importable, as safetensors' is not.
        return getattr(self, "_unmixed", type(self)), (self.cause, str(self)), state


class StorageError(CheckpointError, OSError):
    """The operating system refused. `errno` is the one that it gave."""

    _is_rescued = False  # a whole copy is in the rescue folder


class PermissionDeniedError(StorageError, PermissionError):
    pass


class PathNotFoundError(StorageError, FileNotFoundError):
    pass


class PathIsFolderError(StorageError, IsADirectoryError):
    pass


class PipeClosedError(StorageError, BrokenPipeError):
    pass


class HostMemoryError(CheckpointError, MemoryError):
    pass


class UnpicklableError(CheckpointError, pickle.PicklingError, TypeError, AttributeError):
    """pickle raises any of these three, depending on the value."""


class BadFileError(CheckpointError, pickle.UnpicklingError):
    pass


class TruncatedFileError(BadFileError, EOFError):
    pass


Error = TypeVar("Error", bound=CheckpointError)


def also(error: Error, kind: type[BaseException]) -> Error:
    """The same error, which `except kind` catches too: stock would have raised that class."""
    if isinstance(error, kind):
        return error
    bases: tuple[type, type] = type(error), kind
    try:
        mixed: Error = _mixed(bases)(error.cause, str(error))
    except Exception:  # a class that cannot be combined, or that wants arguments of its own
        return error
    mixed.__setstate__(error.__reduce__()[2])
    mixed.__cause__ = error.__cause__
    return mixed


@functools.cache
def _mixed(bases: tuple[type, type]) -> Any:
    own = bases[0]

    def __init__(self: CheckpointError, cause: Cause, message: str) -> None:
        self.args, self.cause = (message,), cause

    names = {"__init__": __init__, "__module__": __name__}
    return type(own.__name__, bases, {**names, "_unmixed": getattr(own, "_unmixed", own)})
