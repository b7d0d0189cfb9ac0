"""The things in a `state`: how each kind is captured, checked against a file, and restored."""

import sys
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, Sampler

from suresave import phrasing
from suresave.checkpointer.placement import Placement, fits
from suresave.formats import keypaths
from suresave.formats.labels import OWN_KEY
from suresave.tensors import devices, private, walking
from suresave.tensors.health import Watched
from suresave.tensors.walking import Path, is_dtensor, look_up

# They tell the kinds of optimizer apart where a checkpoint does not name its own.
_TELLING_SETTINGS = frozenset({"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd"})
_WEIGHTS_ALONE = (
    "To go on with a new optimizer, resume once without it in the state, and train on in another "
    "folder."
)


class Entry:
    """Anything with `state_dict` and `load_state_dict`."""

    is_replicated = False  # equal on all ranks for certain, unless it is sharded
    is_data = False  # a place in the data, which differs from rank to rank

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        self.is_data = isinstance(value, (DataLoader, Dataset, Sampler))

    def capture(self) -> Any:
        return self.value.state_dict()

    def watched(self, captured: Any) -> Iterator[Watched]:
        return iter(())

    def synced_keys(self) -> Collection[str]:
        """Those whose values may differ among ranks, until the next step copies rank 0's."""
        return ()

    def misfits(self, saved: Any, kind: str | None) -> list[str]:
        """Why it cannot take this state. `kind` is that of the optimizer which saved it."""
        return []

    def remarks(self, saved: Any) -> list[str]:
        """Where it will not be just as it was saved. Ask before `restore`."""
        return []

    def weights(self) -> Iterable[torch.Tensor]:
        """The parameters and buffers that it has or trains."""
        return ()

    def only_copied(self, saved: Any) -> Iterable[Any]:
        """The tensors that `restore` keeps nowhere, or only where `capture` shows the very same."""
        return ()

    def undo(self, earlier: Any, placement: Placement) -> None:
        self.restore(earlier, placement)

    def restore(self, saved: Any, placement: Placement) -> None:
        earlier: dict[Path, Any] = {}
        walking.rebuilt(live := self.capture(), earlier.__setitem__)  # a tensor may be there twice
        earlier |= {tuple(keys): tensor for keys, tensor in walking.tensors_in(live)}
        self.value.load_state_dict(saved)
        # It gets host tensors. If it keeps those in place of its own, they go where its own were.
        for keys, tensor in walking.tensors_in(self.capture()):
            own = earlier.get(tuple(keys))
            if not (isinstance(own, torch.Tensor) and isinstance(tensor, torch.Tensor)):
                continue
            is_new = walking.data_identity(tensor) != walking.data_identity(own)
            if is_new and devices.is_cuda(own.device) and fits(own, tensor):
                tensor.data = placement.put(own, tensor).data
            elif tensor.device != own.device:
                tensor.data = tensor.data.to(own.device)

    def shard_target(self, path: Path, shape: torch.Size, dtype: torch.dtype, live: Any) -> Any:
        """The tensor into which a sharded one is read. None to get it whole, on the host."""
        target = look_up(live, path)
        return target if is_dtensor(target) else None


class ModuleEntry(Entry):
    is_replicated = True

    def __init__(self, name: str, value: torch.nn.Module) -> None:
        super().__init__(name, private.unwrapped(value))
        self._has_synced_buffers = any(
            isinstance(module, DistributedDataParallel) and module.broadcast_buffers
            for module in islice(value.modules(), 2)  # it may be compiled
        )
        first_fsdp = getattr(
            sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ()
        )
        if any(isinstance(module, first_fsdp) for module in value.modules()):
            raise TypeError(
                f"state[{name!r}] uses FullyShardedDataParallel, whose optimizer state only FSDP's "
                "own calls can gather. Checkpointer works with fully_shard (FSDP2)."
            )

    def capture(self) -> Any:
        return _renamed(self.value.state_dict(), private.plain_key)

    def watched(self, captured: Any) -> Iterator[Watched]:
        parameters = self._parameters()
        for key, tensor in captured.items():
            # Other buffers may be masks of -inf, or hold NaN for "not yet set".
            if key in parameters:
                yield Watched((self.name, key), tensor, not parameters[key].requires_grad, True)
            elif key.endswith(("running_mean", "running_var")):
                yield Watched((self.name, key), tensor, False, False)

    def weights(self) -> Iterable[torch.Tensor]:
        return (*self.value.parameters(), *self.value.buffers())

    def only_copied(self, saved: Any) -> Iterable[Any]:
        if type(self.value).load_state_dict is not torch.nn.Module.load_state_dict:
            return ()  # it may assign them
        return [saved.get(key) for key in self._parameters() | self._fixed_buffers()]

    def synced_keys(self) -> Collection[str]:
        buffers = self.value.named_buffers() if self._has_synced_buffers else ()
        return {private.plain_key(key) for key, _ in buffers}

    def remarks(self, saved: Any) -> list[str]:
        recast = [
            f"{key} ({saved[key].dtype} there, {tensor.dtype} here)"
            for key, tensor in self._parameters().items()
            if isinstance(saved.get(key), torch.Tensor) and saved[key].dtype != tensor.dtype
        ]
        return [f"{self.name}: the dtypes differ for {phrasing.listing(recast)}."] if recast else []

    def misfits(self, saved: Any, kind: str | None) -> list[str]:
        if not isinstance(saved, Mapping):
            return [f"{self.name} is no model's state in the checkpoint"]
        live = self.capture()
        reshaped = [
            f"{key} ({list(saved[key].shape)} there, {list(tensor.shape)} here)"
            for key, tensor in (self._parameters() | self._fixed_buffers()).items()
            if isinstance(saved.get(key), torch.Tensor)
            and not torch.nn.parameter.is_lazy(tensor)
            and saved[key].shape != tensor.shape
        ]
        found = {
            "the checkpoint lacks": [key for key in live if key not in saved],
            "the model lacks": [str(key) for key in saved if key not in live],
            "the shapes differ for": reshaped,
        }
        return [
            f"{self.name}: {what} {phrasing.listing(keys, 8)}"
            for what, keys in found.items()
            if keys
        ]

    def restore(self, saved: Any, placement: Placement) -> None:
        live = self.value.state_dict()
        names = {private.plain_key(key): key for key in live}
        renamed = _renamed(saved, names.__getitem__)
        if renamed is not saved:
            renamed._metadata = getattr(live, "_metadata", None)
        self.value.load_state_dict(renamed)

    def _fixed_buffers(self) -> dict[str, torch.Tensor]:
        """A module that loads in its own way may resize its buffers, as an observer does."""
        return {
            private.plain_key(key): buffer
            for prefix, module in self.value.named_modules(remove_duplicate=False)
            if not private.loads_in_its_own_way(module)
            for key, buffer in module.named_buffers(prefix, recurse=False)
        }

    def _parameters(self) -> dict[str, torch.Tensor]:
        named = self.value.named_parameters(remove_duplicate=False)
        return {private.plain_key(key): parameter for key, parameter in named}


class OptimizerEntry(Entry):
    is_replicated = True

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def watched(self, captured: Any) -> Iterator[Watched]:
        for index, state in look_up(captured, ("state",), {}).items():
            for key, tensor in state.items() if isinstance(state, dict) else ():
                if isinstance(tensor, torch.Tensor):
                    yield Watched((self.name, "state", index, key), tensor, True, False)

    def weights(self) -> Iterable[torch.Tensor]:
        return self.parameters

    def only_copied(self, saved: Any) -> Iterable[Any]:
        # Another kind may keep them out of sight, unless it has to move them to a device.
        if not self._loads_as_usual and any(parameter.is_cpu for parameter in self.parameters):
            return ()
        states = (look_up(saved, ("state", index)) for index in range(len(self.parameters)))
        return [value for state in states if isinstance(state, dict) for value in state.values()]

    @property
    def _loads_as_usual(self) -> bool:
        return type(self.value).load_state_dict is torch.optim.Optimizer.load_state_dict

    @property
    def kind(self) -> str | None:
        """The class of torch's own that it is, or derives from."""
        own = (
            c.__name__ for c in type(self.value).__mro__ if c.__module__.startswith("torch.optim")
        )
        return next((name for name in own if name != "Optimizer"), None)

    def misfits(self, saved: Any, kind: str | None) -> list[str]:
        groups = look_up(saved, ("param_groups",))
        if groups is None:  # a wrapper with a layout of its own
            return []
        # A scheduler may add to the groups what the optimizer itself has no default for.
        lacking = sorted(_TELLING_SETTINGS.intersection(self.value.defaults).difference(groups[0]))
        if (kind and self.kind and kind != self.kind) or (lacking and not (kind and self.kind)):
            was = kind or f"one without {phrasing.listing(lacking)}"
            return [
                f"{self.name}: the optimizer is {was} there, and {type(self.value).__name__} here. "
                f"Use the same kind. {_WEIGHTS_ALONE}"
            ]
        there = [len(group["params"]) for group in groups]
        here = [len(group["params"]) for group in self.value.param_groups]
        if there != here:
            problem = f"its groups have {there} parameters there, and {here} here"
        elif reshaped := self._reshaped(saved):
            problem = f"its parameters {phrasing.listing(reshaped)} have other shapes there"
        else:
            return []
        return [
            f"{self.name}: {problem}. Build it with the groups that it had, in their order, and "
            "call add_param_group for any new ones after resume(). "
            f"{_WEIGHTS_ALONE}"
        ]

    def _reshaped(self, saved: Any) -> list[str]:
        if not type(self.value).__module__.startswith("torch.optim"):
            return []  # others keep their moments flat, or quantised
        return [
            str(index)
            for index, parameter in enumerate(self.parameters)
            for key in ("exp_avg", "momentum_buffer")
            if isinstance(moment := look_up(saved, ("state", index, key)), torch.Tensor)
            and not torch.nn.parameter.is_lazy(parameter)
            and moment.shape != parameter.shape
        ]

    def restore(self, saved: Any, placement: Placement) -> None:
        groups = [dict(group) for group in self.value.param_groups]
        if self._loads_as_usual:
            self._reuse_live_state(saved, placement)
        self.value.state.clear()  # else the device would hold the old and the new at once
        self.value.load_state_dict(saved)
        # torch takes the saved settings as they are, so a tensor among them is now on the host.
        for before, group in zip(groups, self.value.param_groups, strict=False):
            for key in [key for key in group if key != "params"]:
                if key in before:
                    group[key] = placement.put_setting(before[key], group[key])
                elif all(isinstance(each, torch.Tensor) for each in (group[key], before.get("lr"))):
                    group[key] = group[key].to(before["lr"].device)  # a later scheduler's
        # torch casts the state to each parameter's dtype, which rounds an fp32 state to bf16.
        for index, parameter in enumerate(self.parameters):
            restored = self.value.state.get(parameter, {})
            for key, tensor in look_up(saved, ("state", index), {}).items():
                now = restored.get(key)
                both = isinstance(tensor, torch.Tensor) and isinstance(now, torch.Tensor)
                if both and now.dtype != tensor.dtype and key != "step":
                    restored[key] = tensor.to(now.device)

    def _reuse_live_state(self, saved: Any, placement: Placement) -> None:
        for index, parameter in enumerate(self.parameters):
            live, state = self.value.state.get(parameter, {}), look_up(saved, ("state", index), {})
            for key, tensor in state.items():
                if fits(live.get(key), tensor):
                    state[key] = placement.put(live[key], tensor)

    def shard_target(self, path: Path, shape: torch.Size, dtype: torch.dtype, live: Any) -> Any:
        # A fresh optimizer has no state to read into. Each part is laid out like its parameter.
        target = super().shard_target(path, shape, dtype, live)
        parameter: Any = look_up(self.parameters, path[1:2]) if path[0] == "state" else None
        if target is not None or not is_dtensor(parameter):
            return target
        if parameter.shape == shape:
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        from torch.distributed.tensor import Replicate, empty

        # Such as Adafactor's row and column sums.
        placements = [
            each if each.is_shard() and shape[each.dim :][:1] == parameter.shape[each.dim :][:1]
            else Replicate()
            for each in parameter.placements
        ]  # fmt: skip
        return empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)


class LoaderEntry(Entry):
    """torchdata's StatefulDataLoader, which draws from the global generator when it starts."""

    def capture(self) -> Any:
        if private.loader_position(self.value) is None and hasattr(self.value, "next_iter_state"):
            return self.value.next_iter_state or {}  # asking would start it, and its workers
        return self.value.state_dict()

    def restore(self, saved: Any, placement: Placement) -> None:
        self.value.load_state_dict(saved)
        if saved:
            self.value.state_dict()  # starts it now, before the random state is restored


class DictEntry(Entry):
    def capture(self) -> Any:
        return dict(self.value)

    def misfits(self, saved: Any, kind: str | None) -> list[str]:
        return [] if isinstance(saved, dict) else [f"{self.name} is no dict in the checkpoint"]

    def remarks(self, saved: Any) -> list[str]:
        new = [keypaths.spell([self.name, *keys]) for keys in _new_keys(self.value, saved)]
        words = f"The checkpoint lacks {phrasing.listing(new, 8)}, which keeps its present value."
        return [words] if new else []

    def only_copied(self, saved: Any) -> Iterable[Any]:
        found, live = walking.tensors_in(saved), self.capture()
        return [tensor for keys, tensor in found if fits(look_up(live, tuple(keys)), tensor)]

    def restore(self, saved: Any, placement: Placement) -> None:
        _restored_in_place(self.value, saved, keeps_new_keys=True)

    def undo(self, earlier: Any, placement: Placement) -> None:
        _restored_in_place(self.value, earlier, keeps_new_keys=False)


class GeneratorEntry(Entry):
    def capture(self) -> Any:
        return self.value.get_state()

    def restore(self, saved: Any, placement: Placement) -> None:
        self.value.set_state(saved)


def placement_for(entries: Sequence[Entry]) -> Placement:
    return Placement(tensor for entry in entries for tensor in entry.weights())


def entries_of(state: Mapping[str, Any]) -> list[Entry]:
    if not isinstance(state, Mapping) or not state:
        raise TypeError(
            "state must be a dict of names, such as {'model': model, 'optimizer': ...}."
        )
    return [_entry(name, value) for name, value in state.items()]


def _entry(name: str, value: Any) -> Entry:
    if not isinstance(name, str) or name == OWN_KEY:
        raise ValueError(
            f"The names in state must be strings other than {OWN_KEY!r}, not {name!r}."
        )
    if isinstance(value, torch.nn.Module):
        return ModuleEntry(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerEntry(name, value)
    if isinstance(value, torch.Generator):
        return GeneratorEntry(name, value)
    if all(
        callable(getattr(type(value), m, None)) for m in ("state_dict", "load_state_dict")
    ) or all(
        callable(getattr(value, "__dict__", {}).get(m)) for m in ("state_dict", "load_state_dict")
    ):
        return LoaderEntry(name, value) if isinstance(value, DataLoader) else Entry(name, value)
    if isinstance(value, MutableMapping):
        return DictEntry(name, value)
    if isinstance(value, DataLoader):
        raise TypeError(
            f"state[{name!r}] is a plain DataLoader, which cannot tell where it is in the data. "
            "torchdata.stateful_dataloader.StatefulDataLoader takes the same arguments, and can."
        )
    raise TypeError(
        f"state[{keypaths.spell([name])!r}] is a {type(value).__name__}, which a resume could not "
        "restore. Give it state_dict() and load_state_dict(), or put it in a dict."
    )


def _renamed(state: Any, rename: Any) -> Any:
    if all(rename(key) == key for key in state):
        return state
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    renamed._metadata = OrderedDict(
        (private.plain_key(k + ".")[:-1], v) for k, v in versions.items()
    )
    return renamed


def _new_keys(live: Any, saved: Any) -> Iterator[list[object]]:
    if isinstance(live, MutableMapping) and isinstance(saved, dict):
        for key, value in live.items():
            inner = _new_keys(value, saved[key]) if key in saved else [[]]
            yield from ([key, *keys] for keys in inner)
    elif isinstance(live, list) and isinstance(saved, list):
        for index, pair in enumerate(zip(live, saved, strict=False)):
            yield from ([index, *keys] for keys in _new_keys(*pair))


def _restored_in_place(live: Any, saved: Any, *, keeps_new_keys: bool) -> Any:
    """`live` with the contents of `saved` where it can take them, since others may refer to it."""
    restored = partial(_restored_in_place, keeps_new_keys=keeps_new_keys)
    if live is saved:
        return live
    if isinstance(live, MutableMapping) and isinstance(saved, dict):
        items = {key: restored(live.get(key), value) for key, value in saved.items()}
        if keeps_new_keys:
            items |= {key: value for key, value in live.items() if key not in items}
        live.clear()
        for key, value in items.items():
            live[key] = value
        return live
    if isinstance(live, list) and isinstance(saved, list):
        live[:] = [restored(look_up(live, (i,)), item) for i, item in enumerate(saved)]
        return live
    if isinstance(live, tuple) and type(saved) is tuple:
        return tuple(restored(look_up(live, (i,)), item) for i, item in enumerate(saved))
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype) or 0 in live.stride():
            return saved.to(live.device)
        with torch.no_grad():
            return live.copy_(saved)
    return saved
