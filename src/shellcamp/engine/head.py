"""From last hidden states to the log-probs of chosen tokens."""

from typing import Any

import torch
from torch import Tensor


class _Pick(torch.autograd.Function):
    """The gradient needs the probabilities anyway, so the entropy comes almost free."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = logits.log_softmax(-1)
        picked, probabilities = logprobs[rows, targets], logprobs.exp()
        entropy = -logprobs.mul_(probabilities).sum(-1)[rows]
        ctx.save_for_backward(probabilities, rows, targets)
        ctx.mark_non_differentiable(entropy)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probabilities, rows, targets = ctx.saved_tensors
        probabilities.mul_(grad.new_zeros(len(probabilities)).index_add_(0, rows, -grad)[:, None])
        return probabilities.index_put_((rows, targets), grad, accumulate=True), None, None


def pick(logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's log-prob in its row, and that row's entropy."""
    function: Any = _Pick
    logprobs, entropy = function.apply(logits, rows, targets)
    return logprobs, entropy
