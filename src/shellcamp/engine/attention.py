"""Attention over a prefix tree. The sampler calls it, and transformers does for the learner.

Tokens come as one flat row, in depth-first order. Neighbours then have nearly the same ancestors,
so the row is cut into tiles, and each tile reads the union of its tokens' ancestors under a mask.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "shellcamp_tree"
Slots = NDArray[np.int64]
LARGEST_TILE, _SMALL, _RUN = 256, 4, 8


def without_cudnn() -> AbstractContextManager[Any]:
    """cuDNN's attention builds a plan for each new shape, and here nearly every shape is new."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def chains(paths: Sequence[Slots]) -> tuple[list[Slots], list[int]]:
    """The longest of each run of paths that extend one another, and the run that each path is in."""
    ends: list[Slots] = []
    chain_of = []
    for path in paths:
        if ends and len(path) >= len(ends[-1]) and path[len(ends[-1]) - 1] == ends[-1][-1]:
            ends.pop()
        chain_of.append(len(ends))
        ends.append(path)
    return ends, chain_of


def _distinct(slots: Slots) -> Slots:
    """Like np.unique, without its sort."""
    present = np.zeros(slots.max() + 1, bool)
    present[slots] = True
    return np.flatnonzero(present)


@dataclass(frozen=True)
class Tiles:
    keys: Tensor  # [tiles * width]: the slots that each tile reads
    bias: Tensor  # [tiles, 1, size * query heads per key head, width]
    size: int

    @staticmethod
    def plan(paths: Sequence[Slots], size: int, network: Any, widen: Callable[[int], int] = int) -> "Tiles":
        """`paths` gives each token's ancestors and itself, as slots. `widen` may round the width up."""
        count = -(-len(paths) // size)
        size = -(-len(paths) // count)
        paths = [*paths, *[paths[-1]] * (count * size - len(paths))]
        # The host looks at one path of each chain. Looking at all would be quadratic in a prompt's length.
        tiles = [chains(paths[start : start + size]) for start in range(0, len(paths), size)]
        unions = [_distinct(np.concatenate(ends)) for ends, _ in tiles]
        width = widen(-(-max(map(len, unions)) // 16) * 16)
        keys = np.empty((count, width), np.int64)
        # For each chain, how deep each of its tile's keys lies in it.
        depths = np.full((sum(len(ends) for ends, _ in tiles), width), np.iinfo(np.int32).max, np.int32)
        rows: list[int] = []
        for index, ((ends, chain_of), slots) in enumerate(zip(tiles, unions, strict=True)):
            # Padding repeats a slot in use, because an unwritten one may hold NaN.
            keys[index], keys[index, : len(slots)] = slots[0], slots
            column_of = np.empty(slots[-1] + 1, np.int64)
            column_of[slots] = np.arange(len(slots))
            first = rows[-1] + 1 if rows else 0
            for row, end in enumerate(ends, first):
                depths[row, column_of[end]] = np.arange(len(end))
            rows += [first + each for each in chain_of]
        device = network.device
        chain, lengths = torch.from_numpy(np.array([rows, list(map(len, paths))], np.int32)).to(device)
        unseen = torch.from_numpy(depths).to(device).index_select(0, chain) >= lengths[:, None]
        bias = torch.zeros_like(unseen, dtype=network.dtype).masked_fill_(unseen, -torch.inf)
        group = network.config.num_attention_heads // network.config.num_key_value_heads
        mask = bias.view(count, 1, size, width).repeat(1, 1, group, 1)
        return Tiles(torch.from_numpy(keys.ravel()).to(device), mask, size)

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


@dataclass(frozen=True)
class Singles:
    """Tokens that each attend alone. It suits a model in which every query head has its own key head.

    A tile would copy such a model's many values, and then multiply each token with its neighbours' keys too.
    Here the values are summed where they lie, as the rows of an embedding bag.
    """

    paths: list[Tensor]
    value_rows: list[Tensor]  # [heads, length] for each token: rows of the pool, seen as [rows, depth]

    @staticmethod
    def plan(paths: Sequence[Slots], heads: int) -> "Singles":
        """`paths` gives each token's ancestors and itself, as slots."""
        slots = [torch.from_numpy(path) for path in paths]
        value_heads = torch.arange(heads, 2 * heads)[:, None]
        return Singles(slots, [path * 2 * heads + value_heads for path in slots])

    def attend(self, query: Tensor, pairs: Tensor, scale: float) -> Tensor:
        """The shapes are those of `Tiles.attend`."""
        _, heads, depth = query.shape
        keys, rows = pairs[:, :heads], pairs.view(-1, depth)
        outputs = []
        for scaled, path, value_rows in zip(query.float() * scale, self.paths, self.value_rows, strict=True):
            scores = keys.index_select(0, path).float().mul_(scaled).sum(-1).T  # [heads, length]
            weights = scores.softmax(-1).to(pairs.dtype)
            outputs.append(embedding_bag(value_rows, rows, mode="sum", per_sample_weights=weights))
        return torch.stack(outputs)


@dataclass(frozen=True)
class Strips:
    """Tiles that follow the sequences. A CPU pays for every masked key, and little for one more call."""

    parts: list[tuple[slice, Tiles | Singles]]

    @staticmethod
    def plan(paths: Sequence[Slots], network: Any) -> "Strips":
        """A long run of one sequence's tokens is tiled alone. The tokens between runs share small tiles."""
        _, chain_of = chains(paths)
        lengths, start = Counter(chain_of), 0
        parts: list[tuple[slice, Tiles | Singles]] = []
        heads = network.config.num_attention_heads
        for run, tokens in groupby(chain_of, lambda chain: chain if lengths[chain] >= _RUN else None):
            span = slice(start, start := start + len(list(tokens)))
            if run is not None:
                parts.append((span, Tiles.plan(paths[span], LARGEST_TILE, network)))
            elif heads == network.config.num_key_value_heads:
                parts.append((span, Singles.plan(paths[span], heads)))
            else:
                parts.append((span, Tiles.plan(paths[span], _SMALL, network)))
        return Strips(parts)

    def attend(self, query: Tensor, pairs: Tensor, scale: float) -> Tensor:
        return torch.cat([tiles.attend(query[span], pairs, scale) for span, tiles in self.parts])


def causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """One plain sequence, or its last token alone, which needs no mask at all."""
    if query.shape[2] == 1:
        return scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=True)
    # With shared key heads, fp32 on a GPU would fall back to the kernel that builds the square.
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, depth]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    tree: Any = None,  # Tiles or Branches
    **_: Any,
) -> tuple[Tensor, None]:
    if tree is None:
        if query.shape[2] not in (1, key.shape[2]):
            raise NotImplementedError("a cache is extended one token at a time")
        return causal(query, key, value, scaling).transpose(1, 2), None
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return tree.attend(query, torch.cat((key, value), dim=1), scaling)[None], None


AttentionInterface.register(NAME, _attend)
