"""The loss of the prime-rl framework: `dppo.py` with a wider bound, and a small pull back to the sampler."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shellcamp.train.losses import dppo

if TYPE_CHECKING:
    from torch import Tensor

COUNT_ZERO_ADVANTAGES = False
"""prime-rl drops the tokens without an advantage, such as a flat group's, before it counts the batch."""
_PULL_WEIGHT = 1e-3


def loss(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, *, divergence: float = 0.2
) -> tuple[Tensor, Tensor]:
    """Add the squared log-ratio to DPPO's loss on every token, whether it is masked or not.

    The arguments and the result are those of `dppo.loss`.
    """
    values, masked = dppo.loss(logprobs, sampled, advantages, divergence=divergence)
    return values + _PULL_WEIGHT * (logprobs - sampled) ** 2, masked
