"""The output layer, which turns hidden states into log-probs.

The textbook head builds the whole [tokens, vocabulary] matrix of logits in the model's dtype. This one
differs in two ways.

- Logits are always fp32. Rounded to bf16 they would be off by up to 0.06, which would part the sampler's
  log-probs from the learner's.
- The learner never holds all logits. It goes forward and back through one chunk of tokens at a time. A CPU
  also cuts the vocabulary into tiles that stay in its cache. Each tile then has a softmax of its own, and
  log p(token) = log p(token | its tile) + log p(its tile).
"""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from shellcamp.engine.kernels import fused
from shellcamp.engine.linear import add_fp32_product, fp32_product, product, suits_onednn

CHUNK_LOGITS = 1 << 26
"""The most logits that a CPU holds at one time."""
_GPU_MEMORY_UNIT = 8 << 30
"""A GPU holds `CHUNK_LOGITS` for each so many bytes of its memory, and at least that many."""
VOCABULARY_TILE = 4096
"""The number of tokens of the vocabulary in one tile, on a CPU."""
_FEWEST_CHUNK_ROWS = 16
_MOST_CPU_CHUNK_ROWS = 512
_MOST_GPU_CHUNK_ROWS = 2048


def use_fp32_head(network: Any) -> None:
    """Make the network's own output layer give fp32 logits, for sampling."""
    layer = network.get_output_embeddings()
    if layer.weight.dtype != torch.float32:
        layer.forward = MethodType(_fp32_forward, layer)


def _fp32_forward(layer: Any, hidden: Tensor) -> Tensor:
    logits = fp32_product(hidden.flatten(0, -2), layer.weight)
    if layer.bias is not None:
        logits = logits + layer.bias
    return logits.view(*hidden.shape[:-1], -1)  # [..., vocabulary]


def chunk_rows(network: Any) -> int:
    """Return the number of hidden states that a `Head` should be given at a time."""
    weight = network.get_output_embeddings().weight
    rows = CHUNK_LOGITS // len(weight)
    if weight.is_cuda:
        rows *= max(1, torch.cuda.get_device_properties(weight.device).total_memory // _GPU_MEMORY_UNIT)
        rows = min(rows, _MOST_GPU_CHUNK_ROWS)
    else:
        rows = min(rows, _MOST_CPU_CHUNK_ROWS)
    return max(_FEWEST_CHUNK_ROWS, rows)


def _tiles(weight: Tensor) -> tuple[Tensor, ...]:
    """Cut a weight [vocabulary, hidden] into tiles of the vocabulary. On a GPU it stays in one piece."""
    return (weight,) if weight.is_cuda else tuple(weight.split(VOCABULARY_TILE))


class _TileLogits(torch.autograd.Function):
    """Computes one tile's logits. The weight's gradient is added to `weight_grad`, which is always fp32."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, weight_grad: Tensor | None) -> Tensor:
        ctx.operands = hidden.detach(), weight, weight_grad
        return fp32_product(hidden, weight)  # [rows, tile]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        hidden, weight, weight_grad = ctx.operands
        if grad.is_cuda or suits_onednn(weight):
            grad = grad.to(weight.dtype)
        if weight_grad is not None:
            add_fp32_product(weight_grad, grad.T, hidden.T.to(grad.dtype))  # [tile, hidden]
        # A GPU has a single tile. On a CPU each tile's share is rounded, and autograd adds them in fp32.
        hidden_grad = fp32_product(grad, weight.T) if grad.is_cuda else product(grad, weight.T)
        return hidden_grad.float(), None, None


class _TileSoftmax(torch.autograd.Function):
    """Computes, within one tile, the log-probs at (`rows`, `columns`) and each row's log-sum-exp and entropy.

    The entropy has no gradient.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logsumexp, entropy = _summarise(logits.detach())
        ctx.save_for_backward(logits, rows, columns)
        ctx.mark_non_differentiable(entropy)
        return logits[rows, columns] - logsumexp[rows], logsumexp, entropy

    @staticmethod
    def backward(
        ctx: Any, chosen_grad: Tensor, logsumexp_grad: Tensor, _: Tensor
    ) -> tuple[Tensor, None, None]:
        # By the logits, the log-sum-exp has the derivative p, and a chosen log-prob has one-hot - p.
        logits, rows, columns = ctx.saved_tensors
        grad = _scaled_softmax(logits.detach(), logsumexp_grad.index_add(0, rows, -chosen_grad)[:, None])
        grad.view(-1).index_add_(0, rows * grad.shape[1] + columns, chosen_grad)
        return grad, None, None


@fused
def _summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exp and the entropy of each row of `logits` [rows, tile]."""
    logprobs = logits.log_softmax(-1)
    logsumexp = logits[:, 0] - logprobs[:, 0]
    # On some processors `exp` alone takes five times as long as a softmax.
    return logsumexp, -logprobs.mul_(logits.softmax(-1)).sum(-1)


@fused
def _scaled_softmax(logits: Tensor, factors: Tensor) -> Tensor:
    return logits.softmax(-1).mul_(factors)


class Head:
    """The learner's output layer for one micro-batch.

    It works on detached weights and adds up their gradient over the chunks. `backward` hands that on.
    """

    def __init__(self, network: Any, temperature: float) -> None:
        layer = network.get_output_embeddings()
        self._temperature = temperature
        self._soft_cap = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
        self._weight = layer.weight
        self._tiles = _tiles(layer.weight.detach())
        self._tile_size = len(self._tiles[0])
        self._bias = layer.bias
        self._detached_bias = None if layer.bias is None else layer.bias.detach().float().requires_grad_()
        is_trained = layer.weight.requires_grad and torch.is_grad_enabled()
        self._weight_grad = torch.zeros_like(layer.weight, dtype=torch.float32) if is_trained else None

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        """Yield the logits of `hidden` [rows, hidden] after the temperature, as one [rows, tile] per tile."""
        for index, tile in enumerate(self._tiles):
            span = slice(index * self._tile_size, (index + 1) * self._tile_size)
            weight_grad = None if self._weight_grad is None else self._weight_grad[span]
            logits = _TileLogits.apply(hidden, tile, weight_grad)  # type: ignore[no-untyped-call]
            if self._detached_bias is not None:
                logits = logits + self._detached_bias[span]
            if self._soft_cap:
                logits = torch.tanh(logits / self._soft_cap) * self._soft_cap
            yield logits if self._temperature == 1 else logits / self._temperature

    def __call__(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-prob of each token id in `targets`, and the entropy of its distribution.

        `hidden` is [rows, hidden], and the other tensors are [targets]. `rows` says which row of `hidden`
        predicts each target. Where sequences with a common prefix part, several targets have the same row.
        """
        target_tiles = targets // self._tile_size
        columns = targets % self._tile_size
        # Every tile scores every target's column, and the target's own tile is picked at the end.
        per_tile = [
            _TileSoftmax.apply(logits, rows, columns.clamp(max=logits.shape[1] - 1))  # type: ignore[no-untyped-call]
            for logits in self.logits(hidden)
        ]
        # `within_tile` is [targets, tiles], and the other two are [rows, tiles].
        within_tile, logsumexps, entropies = (torch.stack(parts, 1) for parts in zip(*per_tile, strict=True))
        tile_logprobs = logsumexps.log_softmax(1)
        entropy = (tile_logprobs.exp() * (entropies - tile_logprobs)).detach().sum(1)  # [rows]
        logprobs = (within_tile + tile_logprobs[rows]).gather(1, target_tiles[:, None])[:, 0]
        return logprobs, entropy[rows]

    def backward(self, hidden: Tensor, hidden_grad: Tensor) -> None:
        """Send the gradients of `hidden` and of the head's weights back in one pass, as FSDP needs it."""
        outputs = [hidden]
        grads = [hidden_grad.to(hidden.dtype)]
        if self._weight_grad is not None:
            outputs.append(self._weight)
            grads.append(self._weight_grad.to(self._weight.dtype))
            if self._detached_bias is not None:
                outputs.append(self._bias)
                grads.append(self._detached_bias.grad.to(self._bias.dtype))
        self._weight_grad = None
        torch.autograd.backward(outputs, grads)
