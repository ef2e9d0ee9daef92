"""The forward and backward pass of one micro-batch, and the metrics of a whole batch.

There is no single `loss.backward()`. The network's body runs once, and only the hidden states that predict a
trained token are kept. The head and the loss then go forward and back on one detached chunk of those at a
time, so the whole logits never exist. Last, the chunks' gradients go back through the body together.

The loss is a sum over tokens, divided by one count for the whole batch and not by each sequence's length. So
the gradient does not depend on how the batch is divided among micro-batches and ranks.

The echo is an optional cross-entropy on the tokens that the environment wrote, weighted by `rl.echo`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from shellcamp.engine.attention import AttentionPlan, BranchAttention, TiledAttention, without_cudnn
from shellcamp.engine.head import Head
from shellcamp.engine.loading import hidden_states
from shellcamp.train.losses import Loss
from shellcamp.train.packing import PackedBatch
from shellcamp.train.sharding import FsdpRoot

TILED_LENGTH = 1024
"""A micro-batch uses `TiledAttention` unless one of its sequences has more tokens than this.

Tiles are fast, but their masks grow with the length.
"""
_SMALLEST_TILE = 32

# A chunk's statistics stay on the device, as one row: the sums below, and then the maxima below.
_SUMS = ("loss", "masked_share", "logprob_gap", "entropy", "trained_tokens", "echo_loss", "packed_tokens")
_MAXIMA = ("log_ratio", "logprob_gap")


@dataclass(frozen=True)
class Objective:
    """What one optimizer step minimises: each token's `loss`, summed and divided by `tokens`."""

    loss: Loss
    tokens: int
    temperature: float
    """The sampler's temperature, at which the learner's log-probs must be taken too."""

    def backward(self, root: FsdpRoot, batch: PackedBatch) -> Tensor:
        """Add a micro-batch's gradient to the network's, and return a row of statistics for each chunk."""
        device = root.network.device
        # `rows` has each token that predicts anything once. `row_of` [predictions] points into it.
        rows, row_of = torch.tensor(batch.rows, device=device).unique(return_inverse=True)
        targets = torch.tensor(batch.targets, device=device)
        # [3, predictions]
        labels = torch.tensor([batch.weights, batch.logprobs, batch.echo], device=device, dtype=torch.float32)
        hidden = root(lambda: packed_hidden_states(root.network, batch, rows))  # [rows, hidden]
        head = Head(root.network, self.temperature)
        grads = []
        statistics = []
        for index, chunk in enumerate(hidden.detach().split(head.chunk_rows)):
            predictions = (row_of // head.chunk_rows == index).nonzero()[:, 0]
            chunk = chunk.float().requires_grad_()
            logprobs, entropy = head(chunk, row_of[predictions] % head.chunk_rows, targets[predictions])
            statistics.append(self._backward_chunk(logprobs, entropy, labels[:, predictions]))
            grads.append(chunk.grad.to(hidden.dtype))
        with without_cudnn():  # Layers that are computed again must choose the same kernels.
            head.backward(hidden, torch.cat(grads))
        if labels.any():  # The filler token of an empty micro-batch does not count.
            statistics[0][_SUMS.index("packed_tokens")] = len(batch.ids)
        return torch.stack(statistics)

    def _backward_chunk(self, logprobs: Tensor, entropy: Tensor, labels: Tensor) -> Tensor:
        """Send a chunk's loss back to its hidden states, and return the chunk's row of statistics.

        `logprobs` and `entropy` are [predictions], and `labels` is [3, predictions].
        """
        weights, sampled, echo_weights = labels
        trained = weights.nonzero()[:, 0]  # The other predictions count only for the echo.
        losses, masked = self.loss(logprobs[trained], sampled[trained], weights[trained])
        echo_loss = -(echo_weights * logprobs).sum()
        ((losses.sum() + echo_loss) / self.tokens).backward()

        log_ratios = logprobs[trained] - sampled[trained]
        gaps = log_ratios.abs()
        sums = torch.stack((losses, masked, gaps, entropy[trained], torch.ones_like(gaps))).sum(1)
        packed_tokens = sums.new_zeros(1)  # The caller fills this in.
        # The padding gives a maximum even to a chunk without a trained token.
        maxima = pad(torch.stack((log_ratios, gaps)), (0, 1), value=-torch.inf).amax(1)
        return torch.cat((sums, echo_loss[None], packed_tokens, maxima)).detach().double()

    def metrics(self, statistics: Sequence[Tensor], *, sharded: bool) -> dict[str, float]:
        """Turn what `backward` returned into the step's metrics. If `sharded`, every rank must call this."""
        table = torch.cat(list(statistics))  # [chunks, sums + maxima]
        sums = table[:, : len(_SUMS)].sum(0)
        maxima = table[:, len(_SUMS) :].amax(0)
        if sharded:
            dist.all_reduce(sums)
            dist.all_reduce(maxima, dist.ReduceOp.MAX)
        total = dict(zip(_SUMS, sums.tolist(), strict=True))
        highest = dict(zip(_MAXIMA, maxima, strict=True))
        count = int(total["trained_tokens"])
        return {
            "loss": (total["loss"] + total["echo_loss"]) / self.tokens,
            "echo_loss": total["echo_loss"] / self.tokens,
            **{name: total[name] / max(1, count) for name in ("entropy", "masked_share", "logprob_gap")},
            "logprob_gap_max": float(highest["logprob_gap"]) if count else 0.0,
            "ratio_max": float(highest["log_ratio"].exp()) if count else 1.0,
            "trained_tokens": count,
            "packed_tokens": int(total["packed_tokens"]),
        }


def packed_hidden_states(network: Any, batch: PackedBatch, rows: Tensor) -> Tensor:
    """Run the network's body with the attention that suits the batch's tree, and return [rows, hidden]."""
    ids = torch.tensor(batch.ids, device=network.device)
    if not batch.branches:
        return hidden_states(network, ids, rows=rows)
    positions = torch.tensor([[len(path) - 1 for path in batch.paths]], device=network.device)  # [1, tokens]
    longest = max(map(len, batch.paths))
    plan: AttentionPlan
    if longest > TILED_LENGTH:
        plan = BranchAttention.plan(batch.paths, network.device)
    else:
        # Small tiles copy the same keys many times, and large ones multiply with many keys that are masked.
        # This size balances the two. Keys that several query heads share are cheaper to copy.
        group = network.config.num_attention_heads // network.config.num_key_value_heads
        balanced = round(8 * math.sqrt(longest / group))
        plan = TiledAttention.plan(batch.paths, max(_SMALLEST_TILE, balanced, longest // 4), network)
    return hidden_states(network, ids, position_ids=positions, tree=plan, rows=rows)
