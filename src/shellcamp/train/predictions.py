"""Run a packed micro-batch through the network's body, and cut its predictions into chunks for the head.

Training and scoring both begin with this. All indices are worked out on the CPU before the body runs, so a
GPU never has to report one back.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from shellcamp.engine.attention import AttentionPlan, BranchAttention, TiledAttention
from shellcamp.engine.forward import RowPlan, hidden_states
from shellcamp.engine.head import chunk_rows
from shellcamp.engine.kernels import send
from shellcamp.engine.sequence_parallel import ParallelAttention, SequenceGroup
from shellcamp.train.packing import PackedBatch
from shellcamp.train.sharding import FsdpRoot

TILED_LENGTH = 1024
"""A micro-batch uses `TiledAttention` unless one of its sequences has more tokens than this.

Tiles are fast, but their masks grow with the length.
"""
_SMALLEST_TILE = 32


@dataclass(frozen=True)
class Chunk:
    """The predictions that some hidden states make. Those with a weight in the loss come first."""

    states: slice
    """Which of the hidden states these are."""
    predictions: Tensor
    """As [predictions], the place of each in the lists of the `PackedBatch`."""
    rows: Tensor
    """As [predictions], which of the chunk's hidden states makes each."""
    targets: Tensor
    trained: int
    """How many have a weight in the loss. The others count only for the echo."""


def run_body(root: FsdpRoot, batch: PackedBatch) -> tuple[Tensor, list[Chunk]]:
    """Return the hidden states that predict anything, as [states, hidden], and their chunks.

    Under sequence parallelism, these are the states and the predictions of this rank's own tokens.
    """
    network, group = root.network, root.sequence_group
    device = network.device
    own = group.own_tokens(len(batch.ids))
    tokens = np.array(batch.rows, np.int64)
    predictions = np.flatnonzero((own.start <= tokens) & (tokens < own.stop))
    predicting, state_of = np.unique(tokens[predictions] - own.start, return_inverse=True)
    if not len(predicting):  # The backward pass needs a state to start from, since all ranks take part.
        predicting = np.zeros(1, np.int64)
    targets = np.array(batch.targets, np.int64)[predictions]
    is_trained = np.array(batch.weights, np.float32)[predictions] != 0

    size = chunk_rows(network)
    chunks = []
    for start in range(0, len(predicting), size):
        inside = (start <= state_of) & (state_of < start + size)
        trained = np.flatnonzero(inside & is_trained)
        chosen = np.concatenate((trained, np.flatnonzero(inside & ~is_trained)))
        columns = np.stack((predictions[chosen], state_of[chosen] - start, targets[chosen]))
        places, rows, chunk_targets = send(columns, device)
        chunks.append(Chunk(slice(start, start + size), places, rows, chunk_targets, len(trained)))

    ids = send(np.array(batch.ids[own]), device)
    predicting_rows = send(predicting, device)
    plan = _plan_row(network, batch, group) if batch.branches or group.size > 1 else None
    return root(lambda: hidden_states(network, ids, plan, predicting_rows)), chunks


def _plan_row(network: Any, batch: PackedBatch, group: SequenceGroup) -> RowPlan:
    """Choose the attention that suits the batch's trees."""
    positions = np.array([len(path) - 1 for path in batch.paths])
    longest = int(positions.max()) + 1
    attention: AttentionPlan
    if group.size > 1:
        attention = ParallelAttention(BranchAttention.plan(batch.paths, network.device), group)
    elif longest > TILED_LENGTH:
        attention = BranchAttention.plan(batch.paths, network.device)
    else:
        # Small tiles copy the same keys many times, and large ones multiply with many keys that are masked.
        # This size balances the two. Keys that several query heads share are cheaper to copy.
        sharing_heads = network.config.num_attention_heads // network.config.num_key_value_heads
        balanced = round(8 * math.sqrt(longest / sharing_heads))
        attention = TiledAttention.plan(batch.paths, max(_SMALLEST_TILE, balanced, longest // 4), network)
    lengths = np.diff(np.flatnonzero(positions == 0), append=len(positions)).tolist()
    own_positions = send(positions[group.own_tokens(len(positions))], network.device)
    return RowPlan(own_positions, attention, lengths, group)
