"""DPPO: a policy gradient that masks the tokens whose probability has already moved far enough.

PPO bounds the ratio of a token's two probabilities, which holds a rare token back far more than a likely one.
DPPO bounds their difference instead.

This is the loss of TMax, a published project that trained terminal agents with RL (see docs/results.md).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_LOWEST_LOGPROB = -30


def loss(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, *, divergence: float = 0.1
) -> tuple[Tensor, Tensor]:
    """Return each token's loss and whether it is masked. `sampled` has the sampler's log-probs.

    A token is masked if its probability has already moved by more than `divergence` from the sampler's, in
    the direction in which its advantage pushes it.
    """
    moved = logprobs.detach().clamp(_LOWEST_LOGPROB, 0).exp() - sampled.clamp(_LOWEST_LOGPROB, 0).exp()
    masked = moved * advantages.sign() > divergence
    # A masked token's ratio is set to 1 before `exp`, since an overflow there would make the gradient NaN.
    ratio = (logprobs - sampled).masked_fill(masked, 0).exp()
    return (-ratio * advantages).masked_fill(masked, 0), masked
