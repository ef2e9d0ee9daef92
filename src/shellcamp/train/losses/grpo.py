"""GRPO: PPO's clipped loss, on advantages that are scaled by their group's standard deviation.

Unlike the original, it has no KL penalty to a reference model, and it averages over the batch's tokens and
not within each rollout first. The ratio is taken against the sampler's own log-probs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

NORMALISE_ADVANTAGES = True


def loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, *, clip: float) -> tuple[Tensor, Tensor]:
    """Return each token's loss and whether it is masked. `sampled` has the sampler's log-probs.

    A token is masked if the ratio of its two probabilities has already moved from 1 by more than `clip`, in
    the direction in which its advantage pushes it.
    """
    ratio = (logprobs - sampled).exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip, 1 + clip) * advantages
    return -unclipped.minimum(clipped), clipped < unclipped
