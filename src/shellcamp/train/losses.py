"""Losses per token. Each takes the learner's log-probs, the sampler's, and the weights."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Returns each token's loss, and whether its gradient was masked."""


def cross_entropy(logprobs: Tensor, sampled: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return -weights * logprobs, torch.zeros_like(weights, dtype=torch.bool)


def dppo(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, *, divergence: float
) -> tuple[Tensor, Tensor]:
    """Drop a token whose probability has already moved by more than `divergence` the way it is pushed."""
    moved = logprobs.detach().clamp(-30, 0).exp() - sampled.clamp(-30, 0).exp()
    masked = moved * advantages.sign() > divergence
    ratio = (logprobs - sampled).masked_fill(masked, 0).exp()
    return (-ratio * advantages).masked_fill(masked, 0), masked


def grpo(logprobs: Tensor, sampled: Tensor, advantages: Tensor, *, clip: float) -> tuple[Tensor, Tensor]:
    ratio = (logprobs - sampled).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def prime(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, *, divergence: float
) -> tuple[Tensor, Tensor]:
    """prime-rl's: the same mask, and a small pull back to the sampler on every token, masked or not."""
    values, masked = dppo(logprobs, sampled, advantages, divergence=divergence)
    return values + 1e-3 * (logprobs - sampled) ** 2, masked


def nothing(logprobs: Tensor, sampled: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return cross_entropy(logprobs, sampled, torch.zeros_like(weights))
