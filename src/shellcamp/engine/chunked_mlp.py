"""Less main memory for a long sequence on a CPU."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LONG = 8192
_PARTS = 1024


def _in_parts(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    if hidden.ndim != 3 or hidden.shape[1] < LONG or not torch.is_grad_enabled():
        return forward(hidden)
    # glibc keeps the holes that earlier layers left between live tensors, and they count as resident.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return torch.cat([checkpoint(forward, part, use_reentrant=False) for part in hidden.split(_PARTS, 1)], 1)


def split_mlps(network: Any) -> None:
    """A dense MLP has a layer's widest tensors. It treats each token alone, so it can go in parts."""
    for name, module in network.named_modules():
        if network.device.type == "cpu" and name.endswith(".mlp") and hasattr(module, "gate_proj"):
            module.forward = partial(_in_parts, module.forward)
