"""Matrix products through oneDNN on the CPU.

PyTorch sends fp32 products to MKL, which takes about twice as long on AMD processors, and which
lays out the weights anew at each call. The precision is the same.
"""

from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST = 1 << 16  # Weights in a layer. Below this, setting up the call costs more than it saves.


def _suits(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and weight.numel() >= _SMALLEST
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        return (
            _product(grad.contiguous(), weight.T) if ctx.needs_input_grad[0] else None,
            _product(grad.flatten(0, -2).T, inputs.flatten(0, -2).T) if ctx.needs_input_grad[1] else None,
        )


class TrainingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _Linear.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


def speed_up_training(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and _suits(module.weight):
            module.__class__ = TrainingLinear


class SamplingLinear(nn.Module):
    """A layer whose weight is laid out once for each policy version."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = _suits(weight)
        self.bias = bias
        self.assign(weight)

    def assign(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32) if self._packed else weight

    def forward(self, inputs: Tensor) -> Tensor:
        if self._packed:
            return _product(inputs, self._weight, self.bias)
        return nn.functional.linear(inputs, self._weight, self.bias)
