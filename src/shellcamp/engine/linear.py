"""Matrix products with their adapters, and through oneDNN on the CPU.

PyTorch sends fp32 products to MKL, which takes about twice as long on AMD processors, and which
lays out the weights anew at each call. The precision is the same.
"""

from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST = 1 << 16  # Weights in a layer. Below this, setting up the call costs more than it saves.


def _suits(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.numel() >= _SMALLEST
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (weight.dtype == torch.float32 or _has_bfloat16())
    )


@cache
def _has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if inputs.is_cuda:
        return nn.functional.linear(inputs, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, by the faster way."""
    return (_product if _suits(weight) else nn.functional.linear)(inputs, weight)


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


class _Lora(torch.autograd.Function):
    """A frozen weight and its adapter, with no pass over the output but the products themselves."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        down, up = down.to(inputs.dtype), up.to(inputs.dtype)  # peft would copy the inputs to fp32 instead.
        low = (inputs.flatten(0, -2) @ down.T).mul_(scale)
        ctx.save_for_backward(inputs, weight, down, up, low)
        ctx.scale = scale
        output = _product(inputs, weight)
        output.view(len(low), -1).addmm_(low, up.T)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor, None]:
        inputs, weight, down, up, low = ctx.saved_tensors
        grad = grad.flatten(0, -2).contiguous()
        back = (grad @ up).mul_(ctx.scale)
        to_inputs = (
            _product(grad, weight.T).addmm_(back, down).view_as(inputs) if ctx.needs_input_grad[0] else None
        )
        return to_inputs, None, back.T @ inputs.flatten(0, -2), grad.T @ low, None


def _adapter(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """A peft layer's two factors and their scale."""
    if not hasattr(layer, "lora_A"):
        return None
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    adapter = _adapter(layer)
    function: Any = _Lora if adapter else _Linear
    output: Tensor = function.apply(inputs, layer.weight, *adapter or ())
    return output if layer.bias is None else output + layer.bias


def speed_up_training(network: nn.Module) -> None:
    """Call it after any adapter is in place."""
    for name, layer in network.named_modules():
        linear = getattr(layer, "base_layer", layer)
        if type(linear) is not nn.Linear or ".lora_" in name:
            continue
        weight = linear.weight
        if _adapter(layer):
            faster = weight.is_cuda or _suits(weight)
        else:  # PyTorch itself sends products in bfloat16 to oneDNN.
            faster = weight.dtype == torch.float32 and _suits(weight)
        if faster:
            layer.forward = MethodType(_forward, layer)


class MergedLinear:
    """For sampling: a module's layers side by side, with their adapters merged, laid out once."""

    def __init__(self, parent: nn.Module, *names: str) -> None:
        self._parent, self._names = parent, names
        self._weight: Tensor
        self._bias: Tensor | None
        self._copied: bool  # Otherwise the weight is the model's own, and must not be written.
        self._merge(in_place=False)

    def _layers(self) -> list[Any]:
        # Looked up each time, because adding an adapter replaces them.
        return [getattr(self._parent, name) for name in self._names]

    def refresh(self) -> bool:
        """Whether the weights have moved to other memory, where a CUDA graph would not look for them."""
        if not any(_adapter(layer) or layer.weight.requires_grad for layer in self._layers()):
            return False
        in_place = self._weight.is_cuda and self._copied
        self._merge(in_place)
        return not in_place and (self._copied or self._bias is not None)

    @torch.no_grad()
    def _merge(self, in_place: bool) -> None:
        layers, weights = self._layers(), []
        for layer in layers:
            weight = layer.weight.detach()
            if adapter := _adapter(layer):
                down, up, scale = adapter
                weight = torch.addmm(weight.to(up.dtype), up, down, alpha=scale).to(weight.dtype)
            weights.append(weight)
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        if in_place:
            self._weight.copy_(weight)
            if self._bias is not None and bias is not None:
                self._bias.copy_(bias)
            return
        self._bias, self._copied = bias, weight.data_ptr() != layers[0].weight.data_ptr()
        self._packed = _suits(weight)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32) if self._packed else weight

    def __call__(self, inputs: Tensor) -> Tensor:
        return (_product if self._packed else nn.functional.linear)(inputs, self._weight, self._bias)
