"""The part of pickling that torch leaves to the writer: each storage becomes a numbered record."""

import inspect
import io
import pickle
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from suresave import events, phrasing
from suresave.errors import Cause
from suresave.tensors import private
from suresave.tensors.large_values import LargeValues

# The dtypes whose plain tensors are reduced here. torch's own, general route takes several times
# as long, which shows with many small tensors. A test holds the two pickles equal.
_COMMON_DTYPES: dict[torch.dtype, tuple[type, int]] = {
    dtype: (getattr(torch, class_name), item_bytes)
    for dtype, class_name, item_bytes in [
        (torch.float32, "FloatStorage", 4),
        (torch.bfloat16, "BFloat16Storage", 2),
        (torch.float16, "HalfStorage", 2),
        (torch.float64, "DoubleStorage", 8),
        (torch.int64, "LongStorage", 8),
        (torch.int32, "IntStorage", 4),
        (torch.int16, "ShortStorage", 2),
        (torch.int8, "CharStorage", 1),
        (torch.uint8, "ByteStorage", 1),
        (torch.bool, "BoolStorage", 1),
    ]
    if hasattr(torch, class_name)  # they are deprecated
}
_PLAIN_TYPES = frozenset({int, str, tuple, bool, float, dict, list, type(None), OrderedDict})
_has_warned = False


class BadTensor(Exception):
    """A tensor that would make an unloadable file. Who catches this adds its key path."""

    def __init__(self, cause: Cause, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.cause = cause
        self.problem = problem
        self.advice = advice


class _Reference:
    __slots__ = ("persistent_id",)

    def __init__(self, persistent_id: tuple[object, ...]) -> None:
        self.persistent_id = persistent_id


class Collector:
    """Gives a pickler its `persistent_id` and `reducer_override`, and keeps what they find."""

    def __init__(self, *, shorten: bool = False) -> None:
        self.large_values = LargeValues(shorten=shorten)
        self.storages: list[torch.UntypedStorage] = []
        self.devices: list[torch.device] = []
        self.sizes: list[int] = []  # as the pickle has them, whatever happens to a storage later
        self.viewed_bytes: dict[int, int] = {}  # by storage identity: what its tensors show of it
        self.has_empty_vectors = False
        self._known: dict[int, tuple[str, torch.dtype]] = {}
        self._locations: dict[torch.device, str] = {}
        self._shortcuts = _COMMON_DTYPES if private.reduces_tensors_as_usual() else {}

    def persistent_id(self, value: Any) -> tuple[object, ...] | None:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return None
        if kind is _Reference:
            return value.persistent_id  # type: ignore[no-any-return]
        if issubclass(kind, private.STORAGE_TYPES):
            return self._refer(*private.describe_storage(value))
        if kind is bytes or kind is bytearray:
            return self.large_values.persistent_id(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and (common := self._shortcuts.get(value.dtype)):
            if _is_ordinary(value):
                return self._reduce(value, *common)
        elif not issubclass(type(value), torch.Tensor):
            return self.large_values.reducer_override(value)
        self._check_any(value)
        return NotImplemented

    def forget_after(self, count: int) -> None:
        """Undo the collection of all storages but the first `count`."""
        while len(self.storages) > count:
            del self._known[private.storage_identity(self.storages.pop())]
        del self.devices[count:], self.sizes[count:]

    def _check_any(self, value: Any) -> None:
        # A wrapper subclass, such as a DTensor, has no data of its own: its inner tensors follow.
        if type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            with private.without_torch_function():
                if _is_dense(value) and not value.is_quantized and _has_storage(value):
                    # A parameter's data follows as a tensor of its own, and is counted then.
                    counted = not isinstance(value, torch.nn.Parameter)
                    self._check(value, value.untyped_storage(), value.element_size(), counted)
                elif value.is_quantized and value.numel() and not value.untyped_storage().nbytes():
                    raise hollow(value, value.numel() * value.element_size(), 0)

    def _reduce(self, tensor: torch.Tensor, named_class: type, item_bytes: int) -> Any:
        storage = tensor.untyped_storage()
        self._check(tensor, storage, item_bytes, True)
        reference = self._refer(storage, tensor.dtype, named_class, storage.nbytes() // item_bytes)
        shape = (tensor.storage_offset(), tuple(tensor.size()), tensor.stride())
        return private.rebuild_tensor_function(), (
            _Reference(reference), *shape, tensor.requires_grad, OrderedDict(),
        )  # fmt: skip

    def _check(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, item_bytes: int, counted: bool
    ) -> None:
        count = tensor.numel()
        if not count:
            self.has_empty_vectors |= tensor.dim() == 1
        elif (needed := reach(tensor, count) * item_bytes) > storage.nbytes():
            raise hollow(tensor, needed, storage.nbytes())
        if counted:
            identity = private.storage_identity(storage)
            self.viewed_bytes[identity] = self.viewed_bytes.get(identity, 0) + count * item_bytes

    def _refer(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, named_class: type, count: int
    ) -> tuple[object, ...]:
        device = storage.device
        key = self._key_of(storage, device, dtype, count > 0)
        if (location := self._locations.get(device)) is None:
            location = self._locations[device] = torch.serialization.location_tag(storage)
        return ("storage", named_class, key, location, count)

    def _key_of(
        self,
        storage: torch.UntypedStorage,
        device: torch.device,
        dtype: torch.dtype,
        has_values: bool,
    ) -> str:
        identity = private.storage_identity(storage)
        if (known := self._known.get(identity)) is None:
            if has_values and not storage.data_ptr():
                raise BadTensor(
                    "hollow-tensor",
                    f"is a placeholder on the {device} device, with no memory behind it",
                    "Save the real tensor in its place.",
                )
            known = self._known[identity] = (str(len(self.storages)), dtype)
            self.storages.append(storage)
            self.devices.append(device)
            self.sizes.append(storage.nbytes())
        elif known[1] != dtype and has_values:
            raise BadTensor(
                "shared-tensors",
                f"views as {dtype} the memory that an earlier tensor views as {known[1]}",
                "A torch file gives each storage one dtype. Save a .clone() of one of the two.",
            )
        return known[0]


def reach(tensor: torch.Tensor, count: int) -> int:
    """How many elements the storage must have for this tensor, which has `count` of its own."""
    if not tensor.is_contiguous():
        steps = zip(tensor.size(), tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps)
    return int(tensor.storage_offset()) + count


def hollow(tensor: torch.Tensor, needed_bytes: int, held_bytes: int) -> BadTensor:
    return BadTensor(
        "hollow-tensor",
        f"has the shape {list(tensor.size())} and needs {phrasing.size(needed_bytes)}, but its "
        f"storage holds {phrasing.size(held_bytes)}",
        "Sharded training (FSDP, ZeRO-3, ColossalAI) frees parameters between uses. Gather them "
        "first, or save through the framework's own call.",
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def _has_storage(tensor: torch.Tensor) -> bool:
    return tensor.device.type in ("cpu", "cuda", "mps", "xpu")


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or vars(tensor) or private.has_hooks(tensor))
    )


def collectors(lack: str) -> type[Collector]:
    """What makes a collector for each pass over a state. `lack` says what torch is missing."""
    global _has_warned
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for kind in private.STORAGE_TYPES:
                _TorchCollector().persistent_id(kind(1, device="cpu"))
    except MemoryError:
        raise
    except Exception as error:  # it must not pass for a fault of the state
        raise RuntimeError(
            f"This suresave cannot save with torch {torch.__version__} ({lack}; {error!r}). "
            "Upgrade suresave, or use torch.save."
        ) from error
    if not _has_warned:
        _has_warned = True
        events.warning(
            "unknown-version",
            f"torch {torch.__version__} lacks a private name that suresave uses ({lack}), so "
            "saving falls back to torch.save to pickle the tensors. Files are still reserved and "
            "atomic, but many small tensors take longer. A later suresave may know this torch.",
        )
    return _TorchCollector


class _TorchCollector(Collector):
    """Checks and numbers the storages. All that the pickle says about them comes from torch."""

    def __init__(self, *, shorten: bool = False) -> None:
        super().__init__(shorten=shorten)
        self._describe = _persistent_id_of_torch_save()

    def persistent_id(self, value: Any) -> tuple[object, ...] | None:
        if not issubclass(type(value), private.STORAGE_TYPES):
            return super().persistent_id(value)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a typed storage is deprecated
            storage = value.untyped()
        dtype = getattr(value, "dtype", torch.uint8)
        key = self._key_of(storage, storage.device, dtype, storage.nbytes() > 0)
        kind, named_class, _, *rest = self._describe(value)
        return (kind, named_class, key, *rest)

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), torch.Tensor):
            self._check_any(value)
        return self.large_values.reducer_override(value)


class _Reached(Exception):
    """Carries torch's pickler out of torch.save."""


class _Pickler(pickle.Pickler):
    """torch.save adds its `persistent_id` to this, and calls `dump`."""

    def dump(self, obj: object) -> NoReturn:
        raise _Reached(self)


def _persistent_id_of_torch_save() -> Callable[[object], Any]:
    module = types.ModuleType(__name__)
    vars(module).update(Pickler=_Pickler)
    try:
        # Under `suresave run`, torch.save is our own wrapper.
        inspect.unwrap(torch.save)(None, io.BytesIO(), pickle_module=module)
    except _Reached as reached:
        [pickler] = reached.args
        persistent_id: Callable[[object], Any] = pickler.persistent_id
        if "persistent_id" in vars(type(pickler)):
            # A class lives until the next collection, and would keep every storage until then.
            del type(pickler).persistent_id
        return persistent_id
    raise TypeError("torch.save does not use its pickle_module")
