"""Faster linear layers, with their LoRA adapters. They depart from `nn.Linear` and peft in three ways.

- On a CPU, products go through oneDNN. PyTorch sends fp32 products to MKL, which takes about twice as long on
  AMD processors, and which lays out the weights anew at each call. The precision is the same.
- In training, a frozen weight and its adapter are one autograd function, which adds the adapter in place.
- In sampling, adapters are merged into the weights, and layers with the same input are joined into one.

A weight is [outputs, inputs]. An adapter adds `scale * up @ down` to it, where `down` is peft's A of
[rank, inputs], and `up` is its B of [outputs, rank].
"""

from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_ONEDNN_WEIGHTS = 1 << 16
"""In a layer with fewer weights than this, setting up the call costs more than it saves."""
_TYPICAL_BATCH = 32
"""The number of rows for which oneDNN lays out the sampler's weights."""


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, through oneDNN where that is faster."""
    if _suits_onednn(weight):
        return _fast_linear(inputs, weight)
    return nn.functional.linear(inputs, weight)


def _suits_onednn(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and weight.numel() >= _FEWEST_ONEDNN_WEIGHTS
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (weight.dtype == torch.float32 or _cpu_has_bfloat16())
    )


@cache
def _cpu_has_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def _fast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer. On a CPU this calls oneDNN, which autograd does not follow."""
    if inputs.is_cuda:
        return nn.functional.linear(inputs, weight, bias)
    # The last three arguments say that no activation is fused into the product.
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


def _adapter(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """Return a peft layer's `down`, `up` and `scale`, or None for a layer without an adapter."""
    if not hasattr(layer, "lora_A"):
        return None
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


# Training.


def speed_up_training(network: nn.Module) -> None:
    """Replace the forward pass of each linear layer that gains by it. Any adapter must be in place first."""
    for name, layer in network.named_modules():
        linear = getattr(layer, "base_layer", layer)
        if type(linear) is not nn.Linear or ".lora_" in name:
            continue
        weight = linear.weight
        if _adapter(layer):
            faster = weight.is_cuda or _suits_onednn(weight)
        else:  # PyTorch itself sends products in bfloat16 to oneDNN.
            faster = weight.dtype == torch.float32 and _suits_onednn(weight)
        if faster:
            layer.forward = MethodType(_training_forward, layer)


def _training_forward(layer: Any, inputs: Tensor) -> Tensor:
    output: Tensor
    if adapter := _adapter(layer):
        output = _LoraLinear.apply(inputs, layer.weight, *adapter)  # type: ignore[no-untyped-call]
    else:
        output = _PlainLinear.apply(inputs, layer.weight)  # type: ignore[no-untyped-call]
    return output if layer.bias is None else output + layer.bias


class _PlainLinear(torch.autograd.Function):
    """Computes `inputs @ weight.T` and both of its gradients through oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _fast_linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        inputs_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = _fast_linear(grad.contiguous(), weight.T)
        if ctx.needs_input_grad[1]:
            weight_grad = _fast_linear(grad.flatten(0, -2).T, inputs.flatten(0, -2).T)
        return inputs_grad, weight_grad


class _LoraLinear(torch.autograd.Function):
    """Applies a frozen weight and its adapter, with no pass over the output but the products themselves."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        down, up = down.to(inputs.dtype), up.to(inputs.dtype)  # peft would copy the inputs to fp32 instead.
        low_rank = (inputs.flatten(0, -2) @ down.T).mul_(scale)  # [tokens, rank]
        ctx.save_for_backward(inputs, weight, down, up, low_rank)
        ctx.scale = scale
        output = _fast_linear(inputs, weight)
        output.view(len(low_rank), -1).addmm_(low_rank, up.T)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor, None]:
        inputs, weight, down, up, low_rank = ctx.saved_tensors
        grad = grad.flatten(0, -2).contiguous()  # [tokens, outputs]
        low_rank_grad = (grad @ up).mul_(ctx.scale)  # [tokens, rank]
        inputs_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = _fast_linear(grad, weight.T).addmm_(low_rank_grad, down).view_as(inputs)
        down_grad = low_rank_grad.T @ inputs.flatten(0, -2)
        up_grad = grad.T @ low_rank
        return inputs_grad, None, down_grad, up_grad, None


# Sampling.


class MergedLinear:
    """Applies some of a module's linear layers as one, with their adapters merged, for sampling.

    The layers take the same input, and their outputs come side by side in the order of `names`.
    """

    def __init__(self, parent: nn.Module, *names: str) -> None:
        self._parent = parent
        self._names = names
        self._weight: Tensor
        self._bias: Tensor | None
        self._is_copy: bool  # Otherwise the weight is the model's own, and must not be written.
        self._uses_onednn: bool
        self._merge(in_place=False)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._uses_onednn:
            return _fast_linear(inputs, self._weight, self._bias)
        return nn.functional.linear(inputs, self._weight, self._bias)

    def refresh(self) -> bool:
        """Take up the layers' present weights, and tell whether the merged ones now lie at a new address.

        A CUDA graph that was recorded with the old address is then out of date.
        """
        if not any(_adapter(layer) or layer.weight.requires_grad for layer in self._layers()):
            return False
        in_place = self._weight.is_cuda and self._is_copy
        self._merge(in_place)
        return not in_place and (self._is_copy or self._bias is not None)

    def _layers(self) -> list[Any]:
        # The layers are looked up each time, because adding an adapter replaces them.
        return [getattr(self._parent, name) for name in self._names]

    @torch.no_grad()
    def _merge(self, in_place: bool) -> None:
        layers = self._layers()
        weights = []
        for layer in layers:
            weight = layer.weight.detach()
            if adapter := _adapter(layer):
                down, up, scale = adapter
                weight = torch.addmm(weight.to(up.dtype), up, down, alpha=scale).to(weight.dtype)
            weights.append(weight)
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]  # [all outputs, inputs]
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        if in_place:
            self._weight.copy_(weight)
            if self._bias is not None and bias is not None:
                self._bias.copy_(bias)
            return
        self._bias = bias
        self._is_copy = weight.data_ptr() != layers[0].weight.data_ptr()
        self._uses_onednn = _suits_onednn(weight)
        if self._uses_onednn:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)
        self._weight = weight
