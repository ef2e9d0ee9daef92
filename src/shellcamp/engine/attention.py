"""Attention over a prefix tree. The sampler calls it, and transformers does for the learner.

Tokens come as one flat row, in depth-first order. Neighbours then have nearly the same ancestors,
so the row is cut into tiles, and each tile reads the union of its tokens' ancestors under a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "shellcamp_tree"
Slots = NDArray[np.int64]


@dataclass(frozen=True)
class Tiles:
    keys: Tensor  # [tiles * width]: the slots that each tile reads
    bias: Tensor  # [tiles, 1, size * query heads per key head, width]
    size: int

    @staticmethod
    def plan(paths: Sequence[Slots], size: int, network: Any) -> "Tiles":
        """`paths` gives each token's ancestors and itself, as slots."""
        count = -(-len(paths) // size)
        size = -(-len(paths) // count)
        tiles = [paths[start : start + size] for start in range(0, len(paths), size)]
        unions = [np.unique(np.concatenate(tile), return_inverse=True) for tile in tiles]
        width = -(-max(len(slots) for slots, _ in unions) // 16) * 16
        keys = np.empty((len(tiles), width), np.int64)
        bias = np.full((len(tiles), size, width), -np.inf, np.float32)
        for index, (tile, (slots, columns)) in enumerate(zip(tiles, unions, strict=True)):
            # Padding repeats a slot in use, because an unwritten one may hold NaN.
            keys[index], keys[index, : len(slots)] = slots[0], slots
            bias[index, np.repeat(np.arange(len(tile)), [len(path) for path in tile]), columns] = 0
            bias[index, len(tile) :, 0] = 0
        group = network.config.num_attention_heads // network.config.num_key_value_heads
        mask = torch.from_numpy(bias).to(network.device, network.dtype).repeat(1, group, 1)
        return Tiles(torch.from_numpy(keys.ravel()).to(network.device), mask[:, None], size)

    def attend(self, query: Tensor, pairs: Tensor, scale: float) -> Tensor:
        """`query` is [tokens, heads, depth]. `pairs` is [slots, key heads then value heads, depth]."""
        tokens, heads, depth = query.shape
        count, shared = len(self.bias), pairs.shape[1] // 2
        read = pairs.index_select(0, self.keys).view(count, -1, 2 * shared, depth)
        key, value = read.transpose(1, 2).chunk(2, 1)
        if count * self.size > tokens:
            query = pad(query, (0, 0, 0, 0, 0, count * self.size - tokens))
        # Query heads that share a key head become more rows of it, so keys are not repeated.
        query = query.unflatten(0, (count, self.size)).transpose(1, 2).reshape(count, shared, -1, depth)
        output: Tensor = scaled_dot_product_attention(query, key, value, attn_mask=self.bias, scale=scale)
        output = output.unflatten(2, (-1, self.size)).permute(0, 3, 1, 2, 4)
        return output.reshape(-1, heads, depth)[:tokens]


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, depth]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    tiles: Tiles | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if tiles is None:  # One plain sequence, which needs no mask at all.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        return output.transpose(1, 2), None
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return tiles.attend(query, torch.cat((key, value), dim=1), scaling)[None], None


AttentionInterface.register(NAME, _attend)
