"""The forward and backward pass of one micro-batch, and the metrics of many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shellcamp.engine.attention import Tiles, without_cudnn
from shellcamp.engine.branches import Branches
from shellcamp.engine.head import Head
from shellcamp.engine.loading import hidden_states
from shellcamp.train.losses import Loss
from shellcamp.train.packing import Pack
from shellcamp.train.sharding import Root

TILED_LENGTH = 1024  # Tiles are faster on many short sequences, but their masks grow with the length.
_TILE = 32
_SUMS = ("loss", "masked_share", "logprob_gap", "entropy", "trained_tokens", "echo_loss", "packed_tokens")


def _hidden(network: Any, batch: Pack) -> Tensor:
    ids = torch.tensor(batch.ids, device=network.device)
    if not batch.branches:
        return hidden_states(network, ids)
    positions = torch.tensor([[len(path) - 1 for path in batch.paths]], device=network.device)
    if (longest := max(map(len, batch.paths))) > TILED_LENGTH:
        tree: Tiles | Branches = Branches.plan(batch.paths, network.device)
    else:
        tree = Tiles.plan(batch.paths, max(_TILE, longest // 4), network)
    return hidden_states(network, ids, position_ids=positions, tree=tree)


@dataclass(frozen=True)
class Objective:
    loss: Loss
    tokens: int
    temperature: float

    def backward(self, root: Root, batch: Pack) -> Tensor:
        """Returns a row for each chunk of the head: the `_SUMS`, then the highest gap and the widest."""
        device = root.network.device
        rows, row_of = torch.tensor(batch.rows, device=device).unique(return_inverse=True)
        targets = torch.tensor(batch.targets, device=device)
        table = torch.tensor([batch.weights, batch.logprobs, batch.echo], device=device, dtype=torch.float32)
        hidden = root(lambda: _hidden(root.network, batch)[rows])
        head, grads, reports = Head(root.network, self.temperature), [], []
        # The head goes forward and back a chunk at a time, so the whole logits never exist.
        for index, chunk in enumerate(hidden.detach().split(head.rows)):
            here, chunk = (row_of // head.rows == index).nonzero()[:, 0], chunk.float().requires_grad_()
            logprobs, entropy = head(chunk, row_of[here] % head.rows, targets[here])
            reports.append(self._score(logprobs, entropy, table[:, here]))
            grads.append(chunk.grad.to(hidden.dtype))
        with without_cudnn():  # Layers that are computed again must choose the same kernels.
            head.finish(hidden, torch.cat(grads))
        reports[0][_SUMS.index("packed_tokens")] = len(batch.ids) if table.any() else 0
        return torch.stack(reports)

    def _score(self, logprobs: Tensor, entropy: Tensor, table: Tensor) -> Tensor:
        own = table[0].nonzero()[:, 0]
        weights, sampled, _ = table[:, own]
        values, masked = self.loss(logprobs[own], sampled, weights)
        echo = -(table[2] * logprobs).sum()
        ((values.sum() + echo) / self.tokens).backward()
        gaps = logprobs[own] - sampled
        sums = torch.stack((values, masked, gaps.abs(), entropy[own], torch.ones_like(gaps))).sum(1)
        peaks = torch.nn.functional.pad(torch.stack((gaps, gaps.abs())), (0, 1), value=-torch.inf).amax(1)
        return torch.cat((sums, echo[None], sums.new_zeros(1), peaks)).detach().double()

    def metrics(self, reports: Sequence[Tensor], *, sharded: bool) -> dict[str, float]:
        report = torch.cat(list(reports))
        sums, peaks = report[:, :-2].sum(0), report[:, -2:].amax(0)
        if sharded:
            dist.all_reduce(sums)
            dist.all_reduce(peaks, dist.ReduceOp.MAX)
        total = dict(zip(_SUMS, sums.tolist(), strict=True))
        count = int(total["trained_tokens"])
        return {
            "loss": (total["loss"] + total["echo_loss"]) / self.tokens,
            "echo_loss": total["echo_loss"] / self.tokens,
            **{name: total[name] / max(1, count) for name in ("entropy", "masked_share", "logprob_gap")},
            "logprob_gap_max": float(peaks[1]) if count else 0.0,
            "ratio_max": float(peaks[0].exp()) if count else 1.0,
            "trained_tokens": count,
            "packed_tokens": int(total["packed_tokens"]),
        }
