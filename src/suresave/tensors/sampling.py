"""A few of a tensor's values, to tell cheaply whether it has changed or equals another."""

import torch

from suresave.tensors import private, storages


def plain(tensor: object) -> torch.Tensor | None:
    """This rank's values as an ordinary tensor. None if there are none that are safe to read."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    local = private.local_tensor(tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout is not torch.strided:
        return None
    if local.is_meta or local.is_nested or local.is_quantized or local.device.type == "xla":
        return None
    needed = storages.reach(local, local.numel()) * local.element_size()
    # Reading a freed parameter would be a segmentation fault.
    return local.detach() if local.numel() and needed <= local.untyped_storage().nbytes() else None


def spread(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """A view of about `count` values from all over a `plain` tensor."""
    flat = _flat(tensor)
    return flat[:: max(1, len(flat) // count) | 1][: 2 * count]  # an odd stride changes column


def middle(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """A view of neighbouring values, which a device hands over without allocating anything."""
    flat = _flat(tensor)
    return flat[max(0, len(flat) - count) // 2 :][:count]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """As they lie in memory, also with channels_last."""
    length = storages.reach(tensor, tensor.numel()) - int(tensor.storage_offset())
    return tensor.as_strided((length,), (1,))
