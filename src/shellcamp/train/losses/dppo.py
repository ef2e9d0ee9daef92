"""DPPO, the loss of TMax: a policy gradient that masks the tokens which have already moved far enough."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def loss(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, *, divergence: float = 0.1
) -> tuple[Tensor, Tensor]:
    """Mask a token whose probability has already moved by more than `divergence` the way it is pushed."""
    moved = logprobs.detach().clamp(-30, 0).exp() - sampled.clamp(-30, 0).exp()
    masked = moved * advantages.sign() > divergence
    ratio = (logprobs - sampled).masked_fill(masked, 0).exp()
    return (-ratio * advantages).masked_fill(masked, 0), masked
