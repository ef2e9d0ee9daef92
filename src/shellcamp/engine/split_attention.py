"""The sampler's attention on a CPU, which pays for every masked key and little for one more call.

The row of tokens is cut into spans. A prompt gets tiles of its own. Tokens that are being decoded share small
tiles if their paths overlap, and otherwise attend alone. `attention.py` explains the terms.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from shellcamp.engine.attention import (
    LARGEST_TILE,
    WIDTH_MULTIPLE,
    AttentionPlan,
    Slots,
    TiledAttention,
    split_into_chains,
)

_SMALL_TILE = 8
_LONG_CHAIN = 8
"""The least number of tokens for which a chain gets tiles of its own on a CPU."""
_KEYS_IN_A_BATCH = 1024
"""Tokens that attend alone gather about so many keys at a time, which stay in the processor's cache."""


@dataclass(frozen=True)
class _TokenBatch:
    """Some tokens of a `PerTokenAttention`, whose paths are padded to one width."""

    tokens: Tensor
    key_rows: Tensor
    """As [tokens * width], where the keys lie in the pool when that is [rows, heads * depth]."""
    value_rows: Tensor
    """As [tokens * heads, width], where the values lie in the pool when that is [rows, depth]."""
    bias: Tensor
    """As [tokens, 1, width], minus infinity at the padding and otherwise zero."""

    @staticmethod
    def plan(tokens: list[int], paths: Sequence[Slots], heads: int, dtype: torch.dtype) -> "_TokenBatch":
        lengths = torch.tensor([len(paths[token]) for token in tokens])
        width = math.ceil(int(lengths.max()) / WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        slots = torch.from_numpy(np.stack([np.resize(paths[token], width) for token in tokens]))
        value_rows = 2 * heads * slots[:, None] + torch.arange(heads, 2 * heads)[:, None]
        is_padding = torch.arange(width) >= lengths[:, None, None]
        bias = torch.zeros_like(is_padding, dtype=dtype).masked_fill_(is_padding, -torch.inf)
        return _TokenBatch(torch.tensor(tokens), 2 * slots.flatten(), value_rows.flatten(0, 1), bias)


@dataclass(frozen=True)
class PerTokenAttention:
    """An `AttentionPlan` in which each token attends alone, for a model with a key head for each query head.

    It serves tokens that share little of their paths. A tile would copy such a model's many values, and then
    multiply each token with its neighbours' keys too. Here the values are summed where they lie, as the rows
    of an embedding bag.
    """

    batches: list[_TokenBatch]

    @staticmethod
    def plan(paths: Sequence[Slots], heads: int, dtype: torch.dtype) -> "PerTokenAttention":
        """Batch the tokens whose paths have like lengths, so that little is padding."""
        longest_first = sorted(range(len(paths)), key=lambda token: -len(paths[token]))
        batches = []
        while longest_first:
            size = max(1, _KEYS_IN_A_BATCH // len(paths[longest_first[0]]))
            batches.append(_TokenBatch.plan(longest_first[:size], paths, heads, dtype))
            del longest_first[:size]
        return PerTokenAttention(batches)

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        _, heads, depth = query.shape
        output = query.new_empty(query.shape)
        for batch in self.batches:
            count = len(batch.tokens)
            keys = kv.view(-1, heads * depth).index_select(0, batch.key_rows).view(count, -1, depth)
            # One product of every key head with every query head is faster than many small products.
            all_pairs = torch.bmm(keys, query[batch.tokens].mT).view(count, -1, heads, heads)
            scores = all_pairs.diagonal(0, 2, 3).mT  # [tokens, heads, width]
            weights = torch.add(batch.bias, scores, alpha=scale).softmax(-1).flatten(0, 1)
            summed = embedding_bag(
                batch.value_rows, kv.view(-1, depth), mode="sum", per_sample_weights=weights
            )
            output[batch.tokens] = summed.view(count, heads, depth)
        return output


@dataclass(frozen=True)
class SplitAttention:
    """An `AttentionPlan` that follows the sequences, with a plan of its own for each span of the row."""

    spans: list[tuple[slice, AttentionPlan]]

    @staticmethod
    def plan(paths: Sequence[Slots], network: Any) -> "SplitAttention":
        """Tile each long chain alone. The tokens between long chains share small tiles, or attend alone."""
        _, chain_of = split_into_chains(paths)
        chain_lengths = Counter(chain_of)
        long_chain_of = [chain if chain_lengths[chain] >= _LONG_CHAIN else None for chain in chain_of]
        heads = network.config.num_attention_heads
        spans: list[tuple[slice, AttentionPlan]] = []
        start = 0
        for long_chain, tokens in groupby(long_chain_of):
            span = slice(start, start + len(list(tokens)))
            if long_chain is not None:
                spans.append((span, TiledAttention.plan(paths[span], LARGEST_TILE, network)))
            else:
                tiles = TiledAttention.plan(paths[span], _SMALL_TILE, network)
                shares_little = 2 * len(tiles.keys) > sum(map(len, paths[span]))
                if shares_little and heads == network.config.num_key_value_heads:
                    spans.append((span, PerTokenAttention.plan(paths[span], heads, network.dtype)))
                else:
                    spans.append((span, tiles))
            start = span.stop
        return SplitAttention(spans)

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        outputs = [plan.attend(query[span], kv, scale) for span, plan in self.spans]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
