"""Pickles a state: at full speed if all is well, and again with care if not."""

import io
import pickle
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from suresave.formats.manifest import Dropped
from suresave.tensors import private, storages
from suresave.tensors.large_values import SplicedPickle
from suresave.tensors.storages import Collector
from suresave.tensors.tracing import PROTOCOL, Unsaveable, trace


class Alteration(NamedTuple):
    """A dropped value that is not incidental: the saved object or a module is changed by it."""

    dropped: Dropped
    stock_error: Exception  # what torch.save raises


@dataclass
class Pickled:
    outline: bytes  # the same pickle, with its large values empty
    data: memoryview | SplicedPickle
    collector: Collector
    dropped: list[Dropped] = field(default_factory=list)
    alteration: Alteration | None = None


def pickle_state(state: object, *, drop: bool, shorten: bool = False) -> Pickled:
    """Raises `tracing.Unsaveable`, with the key path, for what cannot be saved.

    `shorten` is for a trial: it cuts each large numpy array, bytes or bytearray to one item.
    """
    lack = private.lacking_for_pickling()
    kind = Collector if lack is None else storages.collectors(lack)
    new_collector = partial(kind, shorten=shorten)
    try:
        return _pickle_quickly(state, new_collector())
    except MemoryError:
        raise
    except Exception as error:
        stock_error = error  # what follows is outside the handler, so that its error stands alone
    try:
        output, collector = io.BytesIO(), new_collector()
        drops = trace(state, output, collector, drop=drop)
        if not (drops or isinstance(stock_error, RecursionError)):
            raise stock_error  # no value is to blame, so this is no fault of the state
        stock_error.__traceback__ = None  # which leads to the frames that will hold it
        altering = (Alteration(each.dropped, stock_error) for each in drops if each.alters)
        dropped = [each.dropped for each in drops]
        return Pickled(*_contents(output, collector), collector, dropped, next(altering, None))
    except Unsaveable as problem:
        if problem.cause == "unpicklable":
            problem.stock_kind = type(stock_error)
        raise
    finally:
        del stock_error  # a cycle through this frame would keep the state alive


class _Pickler(pickle.Pickler):
    """Has a __dict__, through which the C pickler finds its two hooks."""


def _pickle_quickly(state: object, collector: Collector) -> Pickled:
    output = io.BytesIO()
    pickler = _Pickler(output, protocol=PROTOCOL)
    pickler.persistent_id = collector.persistent_id  # type: ignore[method-assign]
    pickler.reducer_override = collector.reducer_override  # type: ignore[method-assign]
    pickler.dump(state)
    return Pickled(*_contents(output, collector), collector)


def _contents(output: io.BytesIO, collector: Collector) -> tuple[bytes, memoryview | SplicedPickle]:
    """It makes no copy. With `getbuffer`, newer Pythons complain or crash when they collect it."""
    return collector.large_values.splice(output.getvalue())
