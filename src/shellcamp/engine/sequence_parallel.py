"""Share one row of tokens among several ranks, so that each keeps only its part of the activations.

Most of a network treats each token alone, and there a rank works on its own run of the row. Attention and the
recurrent layers mix tokens, but treat each head alone. So before them the ranks trade: each gets all tokens
of some heads. Afterwards they trade back. This is the method of DeepSpeed Ulysses.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from shellcamp.engine.attention import AttentionPlan


@dataclass(frozen=True)
class SequenceGroup:
    """The `size` ranks that share a row, of which this one is number `index`. Alone, it trades nothing."""

    size: int = 1
    index: int = 0
    processes: Any = None

    @staticmethod
    def join(size: int, device: torch.device) -> "SequenceGroup":
        """Divide all ranks into groups of neighbours, and return this rank's. Every rank must call this."""
        processes = init_device_mesh(device.type, (dist.get_world_size() // size, size)).get_group(1)
        return SequenceGroup(size, dist.get_rank(processes), processes)

    def own_tokens(self, length: int) -> slice:
        """Return this rank's run of a row, whose length must be a multiple of the group's size."""
        share = length // self.size
        return slice(self.index * share, (self.index + 1) * share)

    def to_heads(self, tensor: Tensor) -> Tensor:
        """Trade [own tokens, all heads, ...] for [all tokens, own heads, ...]."""
        if self.size == 1:
            return tensor
        by_rank = tensor.unflatten(1, (self.size, -1)).transpose(0, 1)
        traded: Tensor = _Trade.apply(by_rank, self.processes)  # type: ignore[no-untyped-call]
        return traded.flatten(0, 1)

    def to_tokens(self, tensor: Tensor) -> Tensor:
        """Trade [all tokens, own heads, ...] for [own tokens, all heads, ...]."""
        if self.size == 1:
            return tensor
        by_rank = tensor.unflatten(0, (self.size, -1))
        traded: Tensor = _Trade.apply(by_rank, self.processes)  # type: ignore[no-untyped-call]
        return traded.transpose(0, 1).flatten(1, 2)


class _Trade(torch.autograd.Function):
    """Sends part r of [ranks, ...] to rank r, and returns the parts that came. Gradients go back likewise."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, processes: Any) -> Tensor:
        ctx.processes = processes
        return _all_to_all(parts, processes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(grad, ctx.processes), None


def _all_to_all(parts: Tensor, processes: Any) -> Tensor:
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=processes)
    return received


@dataclass(frozen=True)
class ParallelAttention:
    """An `AttentionPlan` for a rank's own tokens. `whole` is the plan of the whole row."""

    whole: AttentionPlan
    group: SequenceGroup

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        pairs = kv.unflatten(1, (2, -1)).transpose(1, 2)  # [tokens, key heads, 2, depth]
        # With more ranks than key heads, several ranks need a copy of the same head.
        copies = self.group.size // math.gcd(self.group.size, pairs.shape[1])
        own_kv = self.group.to_heads(pairs.repeat_interleave(copies, 1)).transpose(1, 2).flatten(1, 2)
        return self.group.to_tokens(self.whole.attend(self.group.to_heads(query), own_kv, scale))
