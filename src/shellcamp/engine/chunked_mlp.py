"""Save main memory when a CPU trains on a long sequence, by running each MLP a chunk of tokens at a time.

A dense MLP has a layer's widest tensors, and the usual forward pass keeps them all for the backward pass.
An MLP treats each token alone, so here it takes the sequence in chunks, and the backward pass computes each
chunk again.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LONG_SEQUENCE = 8192
"""The least number of tokens at which a sequence is cut into chunks."""
_CHUNK_TOKENS = 1024


def chunk_mlps(network: Any) -> None:
    """Make the dense MLPs of a network on the CPU take long sequences in chunks."""
    for name, module in network.named_modules():
        if network.device.type == "cpu" and name.endswith(".mlp") and hasattr(module, "gate_proj"):
            module.forward = partial(_forward_in_chunks, module.forward)


def _forward_in_chunks(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    if hidden.ndim != 3 or hidden.shape[1] < LONG_SEQUENCE or not torch.is_grad_enabled():
        return forward(hidden)
    # glibc keeps the holes that earlier layers left between live tensors, and they count as resident.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    chunks = hidden.split(_CHUNK_TOKENS, 1)  # Each is [sequences, chunk tokens, hidden].
    return torch.cat([checkpoint(forward, chunk, use_reentrant=False) for chunk in chunks], 1)
