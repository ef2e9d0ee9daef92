"""The output layer, in fp32 whatever the model's dtype, and a part of the logits at a time."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from shellcamp.engine.linear import product

CHUNK_LOGITS = 1 << 26  # Logits held at one time. A GPU holds twice as many.
TILE_WORDS = 4096  # A CPU takes the vocabulary in tiles that stay in its cache.
_CPU_ROWS = 512


def _tiles(weight: Tensor) -> tuple[Tensor, ...]:
    return (weight,) if weight.is_cuda else tuple(weight.split(TILE_WORDS))


def _wide(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` in fp32."""
    if weight.is_cuda and weight.dtype != torch.float32:
        # Products of bf16 numbers are exact in fp32, so tensor cores that sum in fp32 lose nothing.
        return torch.mm(inputs.to(weight.dtype), weight.T, out_dtype=torch.float32)
    return product(inputs.float(), weight.float())


def _forward(layer: Any, hidden: Tensor) -> Tensor:
    logits = torch.cat([_wide(hidden.flatten(0, -2), tile) for tile in _tiles(layer.weight)], 1)
    return (logits if layer.bias is None else logits + layer.bias).view(*hidden.shape[:-1], -1)


def widen_head(network: Any) -> None:
    """For sampling. Logits rounded to bf16 would be off by up to 0.06."""
    layer = network.get_output_embeddings()
    if layer.weight.dtype != torch.float32:
        layer.forward = MethodType(_forward, layer)


class _Logits(torch.autograd.Function):
    """Adds the weight's gradient to `total`, which is fp32 even where the weight is not."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        ctx.operands = hidden.detach(), weight, total
        return _wide(hidden, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        hidden, weight, total = ctx.operands
        grad = grad.to(weight.dtype) if grad.is_cuda else grad
        if total is not None:
            total += _wide(grad.T, hidden.T.to(grad.dtype))
        return _wide(grad, weight.T), None, None


class _Softmax(torch.autograd.Function):
    """Within a tile: the chosen log-probs, and each row's log-sum-exp and entropy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logprobs = logits.log_softmax(-1)
        chosen, mass, probabilities = logprobs[rows, columns], logits[:, 0] - logprobs[:, 0], logprobs.exp()
        entropy = -logprobs.mul_(probabilities).sum(-1)
        ctx.save_for_backward(probabilities, rows, columns)
        ctx.mark_non_differentiable(entropy)
        return chosen, mass, entropy

    @staticmethod
    def backward(ctx: Any, chosen: Tensor, mass: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probabilities, rows, columns = ctx.saved_tensors
        probabilities.mul_(mass.index_add(0, rows, -chosen)[:, None])
        return probabilities.index_put_((rows, columns), chosen, accumulate=True), None, None


class Head:
    """The learner's head for one micro-batch. It gathers its own gradient, which `finish` hands on."""

    def __init__(self, network: Any, temperature: float) -> None:
        layer, self._temperature = network.get_output_embeddings(), temperature
        self._cap = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
        self._weight, self._bias, self._tiles = layer.weight, layer.bias, _tiles(layer.weight.detach())
        self._own_bias = None if layer.bias is None else layer.bias.detach().float().requires_grad_()
        learns = layer.weight.requires_grad and torch.is_grad_enabled()
        self._total = torch.zeros_like(layer.weight, dtype=torch.float32) if learns else None
        rows = max(16, CHUNK_LOGITS // len(layer.weight))
        self.rows = 2 * rows if layer.weight.is_cuda else min(rows, _CPU_ROWS)
        """How many to take at a time."""

    def logits(self, hidden: Tensor) -> Iterator[Tensor]:
        function: Any = _Logits
        for index, tile in enumerate(self._tiles):
            words = slice(index * len(self._tiles[0]), (index + 1) * len(self._tiles[0]))
            logits = function.apply(hidden, tile, None if self._total is None else self._total[words])
            logits = logits if self._own_bias is None else logits + self._own_bias[words]
            logits = torch.tanh(logits / self._cap) * self._cap if self._cap else logits
            yield logits if self._temperature == 1 else logits / self._temperature

    def __call__(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's log-prob after its row of `hidden`, and that row's entropy."""
        function: Any = _Softmax
        tile_of, columns = targets // len(self._tiles[0]), targets % len(self._tiles[0])
        parts = [
            function.apply(logits, rows, columns.clamp(max=logits.shape[1] - 1))
            for logits in self.logits(hidden)
        ]
        within, masses, entropies = (torch.stack(each, 1) for each in zip(*parts, strict=True))
        shares = masses.log_softmax(1)
        entropy = (shares.exp() * (entropies - shares)).detach().sum(1)
        return (within + shares[rows]).gather(1, tile_of[:, None])[:, 0], entropy[rows]

    def finish(self, hidden: Tensor, grad: Tensor) -> None:
        """One backward pass through the whole model, as FSDP needs it."""
        outputs, grads = [hidden], [grad.to(hidden.dtype)]
        if self._total is not None:
            outputs.append(self._weight)
            grads.append(self._total.to(self._weight.dtype))
            if self._own_bias is not None:
                outputs.append(self._bias)
                grads.append(self._own_bias.grad.to(self._bias.dtype))
        self._total = None
        torch.autograd.backward(outputs, grads)
