"""The forward and backward pass of one micro-batch, and the metrics of a whole batch.

There is no single `loss.backward()`. The network's body runs once, and only the hidden states that predict a
trained token are kept. The head and the loss then go forward and back on one detached chunk of those at a
time, so the whole logits never exist. Last, the chunks' gradients go back through the body together.

The loss is a sum over tokens, divided by one count for the whole batch and not by each sequence's length. So
the gradient does not depend on how the batch is divided among micro-batches and ranks.

The echo is an optional cross-entropy on the tokens that the environment wrote, weighted by `rl.echo`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from shellcamp.engine.attention import without_cudnn
from shellcamp.engine.head import Head
from shellcamp.engine.kernels import send
from shellcamp.train.losses import Loss
from shellcamp.train.packing import PackedBatch
from shellcamp.train.predictions import run_body
from shellcamp.train.sharding import FsdpRoot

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
        columns = np.array([batch.weights, batch.logprobs, batch.echo], np.float32)
        labels = send(columns, root.network.device)  # [3, predictions]
        hidden, chunks = run_body(root, batch)
        head = Head(root.network, self.temperature)
        grads = []
        statistics = []
        for chunk in chunks:
            states = hidden[chunk.states].detach().float().requires_grad_()
            logprobs, entropy = head(states, chunk.rows, chunk.targets)
            own_labels = labels.index_select(1, chunk.predictions)
            statistics.append(self._backward_chunk(logprobs, entropy, own_labels, slice(chunk.trained)))
            assert states.grad is not None
            grads.append(states.grad.to(hidden.dtype))
        with without_cudnn():  # Layers that are computed again must choose the same kernels.
            head.backward(hidden, torch.cat(grads))
        if root.sequence_group.index == 0:
            statistics[0][_SUMS.index("packed_tokens")].fill_(len(batch.ids) - batch.filler)
        return torch.stack(statistics)

    def _backward_chunk(self, logprobs: Tensor, entropy: Tensor, labels: Tensor, trained: slice) -> Tensor:
        """Send a chunk's loss back to its hidden states, and return the chunk's row of statistics.

        `logprobs` and `entropy` are [predictions], and `labels` is [3, predictions]. The predictions outside
        of `trained` count only for the echo.
        """
        weights, sampled, echo_weights = labels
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
