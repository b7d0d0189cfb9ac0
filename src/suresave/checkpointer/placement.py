"""Where a restored tensor ends up: in the live one's memory, or at least on its device.

A captured CUDA graph goes on using the addresses that it saw, such as a learning rate's.
"""

from collections.abc import Iterable
from typing import Any

import torch

from suresave.tensors import sampling


class Placement:
    """For one resume. Tensors that share memory in a new run may have parted in the saved one."""

    def __init__(self, weights: Iterable[Any]) -> None:
        """`weights` are restored by their modules, and nothing else may overwrite them."""
        found = (plain for each in weights if (plain := sampling.plain(each)) is not None)
        self._taken = {_address(each): each for each in found}  # kept, so no address is reused

    def put(self, live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        """`live` with the values of `saved` if it can take them, or else `saved` on its device."""
        if not fits(live, saved):
            return saved.to(live.device)
        if _address(live) in self._taken:
            saved = saved.to(live.device)
            return live if torch.equal(live, saved) else saved
        self._taken[_address(live)] = live
        with torch.no_grad():
            return live.copy_(saved)

    def put_setting(self, live: Any, saved: Any) -> Any:
        """For a value in an optimizer's group, such as `lr` or `betas`."""
        if type(live) in (tuple, list) and type(saved) is type(live) and len(live) == len(saved):
            return type(saved)(map(self.put_setting, live, saved))
        if not isinstance(live, torch.Tensor):
            return saved
        if isinstance(saved, float) and live.numel() == 1 and live.is_floating_point():
            saved = torch.full(live.shape, saved, dtype=live.dtype, device="cpu")
        return self.put(live, saved) if isinstance(saved, torch.Tensor) else saved


def fits(live: Any, saved: Any) -> bool:
    """Whether one ordinary tensor can be overwritten with another."""
    return (
        all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in (live, saved))
        and all(sampling.plain(each) is not None for each in (live, saved))
        and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        and 0 not in live.stride()
        and not (live.is_inference() or live.grad_fn)
    )


def _address(tensor: torch.Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.data_ptr()
