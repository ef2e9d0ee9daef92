"""Save main memory when a CPU trains on a long sequence, by running each MLP a chunk of tokens at a time.

A dense MLP has a layer's widest tensors, and the usual forward pass keeps them all for the backward pass.
An MLP treats each token alone, so here it takes the sequence in chunks, and the backward pass computes each
chunk again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shellcamp.engine.memory import return_freed_memory

LONG_SEQUENCE = 8192
"""The least number of tokens at which a sequence is cut into chunks."""
_CHUNK_TOKENS = 1024


def chunk_mlps(network: Any) -> None:
    """Make the dense MLPs of a network on the CPU take long sequences in chunks."""
    for name, module in network.named_modules():
        if network.device.type == "cpu" and name.endswith(".mlp") and hasattr(module, "gate_proj"):
            module.forward = partial(forward_in_chunks, module.forward)


def forward_in_chunks(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Apply an MLP's `forward` to `hidden` [..., tokens, hidden], in chunks if that is long and trained."""
    if hidden.shape[-2] < LONG_SEQUENCE or not torch.is_grad_enabled():
        return forward(hidden)
    return_freed_memory()
    chunks = hidden.split(_CHUNK_TOKENS, -2)
    return torch.cat([checkpoint(forward, chunk, use_reentrant=False) for chunk in chunks], -2)
