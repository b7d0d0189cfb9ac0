"""Every use of torch's private names. They are the same from torch 2.0 on, unless noted.

A later torch may drop any of them. Pickling asks `lacking_for_pickling` first, loading catches
`ReaderRefused`, and each other function does without. tests/versions/ takes each name away in turn.
"""

import copyreg
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

# torch has announced the end of its typed storages.
STORAGE_TYPES: tuple[type, ...] = (
    torch.UntypedStorage,
    getattr(torch, "TypedStorage", torch.UntypedStorage),
)


def lacking_for_pickling() -> str | None:
    """Why `rebuild_tensor_function`, `describe_storage` and `has_hooks` cannot be used, if so."""
    try:
        empty = torch.UntypedStorage(0, device="cpu")
        describe_storage(torch.TypedStorage(wrap_storage=empty, dtype=torch.uint8, _internal=True))
        rebuild_tensor_function()
        _ = empty._cdata, torch.Tensor._backward_hooks, torch._C.DisableTorchFunction
    except (AttributeError, TypeError) as error:
        return str(error)
    return None


def rebuild_tensor_function() -> Callable[..., Any]:
    return torch._utils._rebuild_tensor_v2


def reduces_tensors_as_usual() -> bool:
    """False if the program has its own way to pickle a plain tensor."""
    methods = (
        getattr(torch.Tensor, name, None) for name in ("__reduce_ex__", "_reduce_ex_internal")
    )
    home = vars(sys.modules["torch._tensor"])
    return torch.Tensor not in copyreg.dispatch_table and all(
        getattr(method, "__globals__", None) is home for method in methods
    )


def change_count(tensor: torch.Tensor) -> int:
    """Rises with most changes in place, but not with those through `.data` or a fused optimizer."""
    try:
        return int(tensor._version)
    except (AttributeError, RuntimeError):  # an inference tensor keeps no count
        return 0


def storage_identity(storage: torch.UntypedStorage) -> int:
    """Equal for all Python objects that stand for one storage, also when it holds no bytes."""
    return getattr(storage, "_cdata", None) or id(storage)  # from 2.1 on there is only one


def describe_storage(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype, type, int]:
    """The bytes behind a storage of either kind, and the dtype, class and count in its pickle."""
    if isinstance(storage, torch.TypedStorage):
        named_class = getattr(torch, storage._pickle_storage_type())
        return storage._untyped_storage, storage.dtype, named_class, storage._size()
    return storage, torch.uint8, torch.UntypedStorage, storage.nbytes()


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def without_torch_function() -> AbstractContextManager[Any]:
    """Makes a subclass answer as the plain tensor that it is underneath."""
    context: AbstractContextManager[Any] = getattr(torch._C, "DisableTorchFunction", nullcontext)()
    return context


def is_skipping_data() -> bool:
    """Whether `torch.serialization.skip_data` (2.5) is in force."""
    state = getattr(torch.serialization, "_serialization_tls", None)
    return bool(getattr(state, "skip_data", False))


def is_faking_tensors() -> bool:
    detect = getattr(sys.modules.get("torch._guards"), "detect_fake_mode", None)  # 2.1
    return detect is not None and detect(None) is not None


def storage_alignment() -> int:
    """What `torch.utils.serialization.config.save.storage_alignment` (2.7) asks for."""
    configured = getattr(torch.serialization, "_get_storage_alignment", None)
    return int(configured()) if configured else 64


# How much of the timeout a rank may spend waiting: the others' collectives must time out later.
SHARE_OF_GROUP_TIMEOUT = 0.75


def process_group_timeout_seconds() -> float | None:
    """How long the other ranks wait in a collective. None outside a distributed job."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    timeouts = []
    world = getattr(distributed.distributed_c10d, "_world", None)
    for group in list(getattr(world, "pg_map", None) or [distributed.group.WORLD]):
        assert group is not None
        for device in ("cpu", "cuda"):
            try:
                timeouts.append(group._get_backend(torch.device(device)).options._timeout)
            except (RuntimeError, AttributeError):  # no back end for that device, or no options
                continue
    return float(min(timeouts).total_seconds()) if timeouts else 600.0  # the lowest default


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP, DataParallel and `torch.compile`."""
    while True:
        if isinstance(module, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
            module = module.module
        elif (inner := dict(module.named_children()).get("_orig_mod")) is not None:
            module = inner
        else:
            return module


def loads_in_its_own_way(module: torch.nn.Module) -> bool:
    home = getattr(getattr(module, "_load_from_state_dict", None), "__module__", "")
    hooks = getattr(module, "_load_state_dict_pre_hooks", None)
    return bool(hooks) or not home.startswith("torch.nn.modules.")


def plain_key(key: str) -> str:
    """A state dict's key as it would be if no layer were compiled or wrapped for recomputation."""
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def scaler_scale(scaler: Any) -> float | None:
    """None until the scaler is first used. Reading it waits for the device."""
    if not hasattr(scaler, "_scale"):
        return float(scaler.get_scale())
    return None if scaler._scale is None else float(scaler._scale)


def scaler_overflows(scaler: Any) -> list[torch.Tensor]:
    """Between `step` and `update`: flags, of which one is set if an update was skipped."""
    states = getattr(scaler, "_per_optimizer_states", {}).values()
    return [flag for state in states for flag in state.get("found_inf_per_device", {}).values()]


def loader_position(loader: Any) -> object | None:
    """Changes with each batch that a StatefulDataLoader hands out. None before it has begun."""
    try:
        return (
            None
            if loader._iterator is None
            else (id(loader._iterator), loader._iterator._num_yielded)
        )
    except AttributeError:
        return object()  # equal to no other, as the loader may have moved


def local_tensor(tensor: Any) -> torch.Tensor:
    """A DTensor's shard on this rank, or any other tensor itself."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    if hasattr(type(local), "to_local"):
        with torch.no_grad():
            local = tensor.to_local()
    return local


class ReaderRefused(Exception):
    """This torch's unpickling does not take the stand-in for its zip reader."""


class LoadedRecord:
    """What torch's reader returns for a storage's record, as far as `torch.load` looks at it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._untyped_storage = storage

    def _typed_storage(self) -> "LoadedRecord":
        return self


def unpickle_weights_only(pickled: bytes) -> Any:
    """A pickle that refers to no storage. Without that unpickler, nothing is refused."""
    unpickler = getattr(torch.serialization, "_weights_only_unpickler", None)
    return unpickler and unpickler.load(io.BytesIO(pickled))


def unpickle_records(records: object, map_location: Any, weights_only: bool) -> Any:
    """Run torch's own unpickling over a stand-in for its zip reader."""
    serialization: Any = torch.serialization
    try:
        module = serialization._weights_only_unpickler if weights_only else pickle
        options: dict[str, Any] = {"encoding": "utf-8"}
        if "weights_only" in (serialization._load.__kwdefaults__ or ()):  # 2.14
            options["weights_only"] = weights_only  # which has sparse indices checked
        return serialization._load(records, map_location, module, **options)
    except AttributeError as error:
        if any(error.obj is ours for ours in (serialization, records)) or isinstance(
            error.obj, LoadedRecord
        ):
            raise ReaderRefused from error
        raise
    except TypeError as error:  # other arguments, or a fault that torch.load will meet again
        raise ReaderRefused from error
    except RuntimeError as error:
        if type(error) is RuntimeError and str(error).startswith(("Unsupported ", "Can only ")):
            raise pickle.UnpicklingError(str(error)) from None  # a refusal, before torch 2.5
        raise
