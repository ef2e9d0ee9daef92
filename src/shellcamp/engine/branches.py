"""Attention over a tree of long sequences, in memory that is linear in their length."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from shellcamp.engine.attention import Slots, causal, chains

FEW_QUERIES = 256


@dataclass(frozen=True)
class Branches:
    """The row of tokens as runs without a fork. Each run is the end of one plain sequence."""

    sequences: list[Tensor]
    sizes: list[int]

    @staticmethod
    def plan(paths: Sequence[Slots], device: torch.device) -> "Branches":
        ends, chain_of = chains(paths)
        sizes = torch.tensor(chain_of).bincount().tolist()
        return Branches([torch.from_numpy(end).to(device) for end in ends], sizes)

    def attend(self, query: Tensor, pairs: Tensor, scale: float) -> Tensor:
        """As `Tiles.attend`."""
        outputs = [
            # Many short branches would each keep a copy of their long prefix for the backward pass.
            checkpoint(_attend, own, pairs, slots, scale, use_reentrant=False)
            if len(slots) > 2 * len(own)
            else _attend(own, pairs, slots, scale)
            for own, slots in zip(query.split(self.sizes), self.sequences, strict=True)
        ]
        return torch.cat(outputs)


def _attend(query: Tensor, pairs: Tensor, slots: Tensor, scale: float) -> Tensor:
    key, value = pairs.index_select(0, slots).transpose(0, 1)[None].chunk(2, 1)
    query, shared = query.transpose(0, 1)[None], len(slots) - len(query)
    if query.shape[2] <= min(FEW_QUERIES, shared):
        seen = torch.ones(query.shape[2], len(slots), dtype=torch.bool, device=query.device).tril(shared)
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        output = scaled_dot_product_attention(query, key, value, attn_mask=seen, scale=scale)
    else:  # The fused causal kernels want a query for each key, so the prefix gets blank ones.
        output = causal(pad(query, (0, 0, shared, 0)), key, value, scale)[:, :, shared:]
    return output[0].transpose(0, 1)
