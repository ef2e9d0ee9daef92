"""Attention over a prefix tree, plugged into transformers. The sampler and the learner share it.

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
    def plan(paths: Sequence[Slots], size: int, model: Any) -> "Tiles":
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
        group = model.config.num_attention_heads // model.config.num_key_value_heads
        mask = torch.from_numpy(bias).to(model.device, model.dtype).repeat(1, group, 1)
        return Tiles(torch.from_numpy(keys.ravel()).to(model.device), mask[:, None], size)


@dataclass(frozen=True)
class Memory:
    """Where the sampler keeps keys and values, and where this call's tokens go."""

    pool: Tensor  # [layers, slots, 2 * key heads, head size]
    slots: Tensor


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    tiles: Tiles | None = None,
    memory: Memory | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    heads, tokens, depth = query.shape[1:]
    shared = key.shape[1]
    if tiles is None:  # One plain sequence, which needs no mask at all.
        key, value = (each.repeat_interleave(heads // shared, dim=1) for each in (key, value))
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        return output.transpose(1, 2), None
    pairs = torch.cat((key[0].transpose(0, 1), value[0].transpose(0, 1)), dim=1)
    if memory is not None:
        pairs = memory.pool[module.layer_idx].index_copy_(0, memory.slots, pairs)
    count = len(tiles.bias)
    key, value = (
        pairs.index_select(0, tiles.keys).view(count, -1, 2 * shared, depth).transpose(1, 2).chunk(2, 1)
    )
    if count * tiles.size > tokens:
        query = pad(query, (0, 0, 0, count * tiles.size - tokens))
    # Query heads that share a key head become more rows of it, so keys are not repeated.
    query = query.view(heads, count, tiles.size, depth).transpose(0, 1).reshape(count, shared, -1, depth)
    output = scaled_dot_product_attention(query, key, value, attn_mask=tiles.bias, scale=scaling)
    output = output.unflatten(2, (-1, tiles.size)).permute(0, 3, 1, 2, 4).reshape(1, -1, heads, depth)
    return output[:, :tokens], None


AttentionInterface.register(NAME, _attend)
