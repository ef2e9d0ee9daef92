"""Faster matrix products, and the linear layers that a learner trains through.

They depart from `nn.Linear` and peft in three ways.

- On a CPU, products go through oneDNN. PyTorch sends fp32 products to MKL, which takes about twice as long on
  AMD processors. The precision is the same.
- A frozen weight may be stored in bf16 while the arithmetic is in fp32. It is then widened for each product.
- A frozen weight and its adapter are one autograd function, which adds the adapter in place.

A weight is [outputs, inputs]. An adapter adds `scale * up @ down` to it, where `down` is peft's A of
[rank, inputs], and `up` is its B of [outputs, rank].
"""

from collections.abc import Sequence
from functools import cache, reduce
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_ONEDNN_WEIGHTS = 1 << 16
"""In a layer with fewer weights than this, setting up the call costs more than it saves."""
_TYPICAL_BATCH = 32
"""The number of rows for which oneDNN lays out a packed weight."""
_WIDENED_WEIGHTS = 1 << 21
"""The most weights that are widened at a time. So many stay in the processor's cache until they are used."""
_DROPPED_BITS = 16
"""A number in bf16 is the same number in fp32 without so many of its last bits."""


@cache
def cpu_has_bfloat16() -> bool:
    """Tell whether this processor has instructions that make bf16 products faster than fp32 ones."""
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and bool(torch.cpu._is_avx512_bf16_supported())


def suits_onednn(weight: Tensor) -> bool:
    """Tell whether products with this weight, in its own dtype, are faster through oneDNN."""
    return (
        weight.device.type == "cpu"
        and weight.numel() >= _FEWEST_ONEDNN_WEIGHTS
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and (weight.dtype == torch.float32 or cpu_has_bfloat16())
    )


def pack_weight(weight: Tensor) -> Tensor:
    """Return a copy of a weight that `suits_onednn`, in the layout that oneDNN's kernels read.

    oneDNN otherwise makes that layout anew at each call, which takes a third of a decoding step's time. Only
    `product` and `fp32_product` can use a packed weight, and its `to_dense` gives the plain one back.
    """
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)
    return packed


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias` in the dtype of `inputs`. Autograd may not follow it."""
    if weight.dtype != inputs.dtype:
        pieces = weight.split(max(1, _WIDENED_WEIGHTS // weight.shape[1]))
        output = torch.cat([product(inputs, piece.to(inputs.dtype)) for piece in pieces], -1)
        return output if bias is None else output.add_(bias)
    is_one_row = inputs.shape[:-1] == (1,)
    is_unpacked_on_cpu = weight.is_cpu and not weight.is_mkldnn
    if is_one_row and is_unpacked_on_cpu and weight.dtype == torch.bfloat16:
        # oneDNN would first lay the weight out anew, which takes as long as this whole product.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return nn.functional.linear(inputs, weight, bias)
    if is_unpacked_on_cpu and weight.dtype == torch.bfloat16 and not cpu_has_bfloat16():
        # PyTorch would emulate bf16, far more slowly. A run that began in bf16 elsewhere resumes in bf16.
        return product(inputs.float(), weight, bias).bfloat16()
    if weight.is_mkldnn or suits_onednn(weight):
        # The last three arguments say that no activation is fused into the product.
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return result
    return nn.functional.linear(inputs, weight, bias)


def fp32_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in fp32, without rounding the result to the weight's dtype.

    `inputs` is [rows, inputs], and may be rounded to that dtype. Autograd may not follow the product.
    """
    if weight.dtype == torch.float32:
        return product(inputs.float(), weight)
    if weight.is_cuda:
        # Products of bf16 numbers are exact in fp32, so tensor cores that sum in fp32 lose nothing.
        return torch.mm(inputs.to(weight.dtype), weight.T, out_dtype=torch.float32)
    if not suits_onednn(weight):
        return product(inputs.float(), weight)
    # oneDNN sums in fp32 too, but PyTorch gives only its rounded result. A second product subtracts that
    # result before it rounds, and so yields what the first one lost.
    inputs = inputs.to(weight.dtype)
    rounded = product(inputs, weight)
    lost = torch.ops.mkldnn._linear_pointwise.binary(inputs, rounded, weight, None, "sub")
    return rounded.float().add_(lost)


def add_fp32_product(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """Add what `fp32_product` gives to `total`. A GPU does that in place, with no tensor for the product."""
    if not weight.is_cuda:
        total += fp32_product(inputs, weight)
    elif weight.dtype == torch.float32:
        total.addmm_(inputs, weight.T)
    else:
        torch.addmm(total, inputs.to(weight.dtype), weight.T, out_dtype=torch.float32, out=total)


def adapter_of(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """Return a peft layer's `down`, `up` and `scale`, or None for a layer without an adapter."""
    if not hasattr(layer, "lora_A"):
        return None
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def round_to_bfloat16(merged: Tensor, generator: torch.Generator) -> Tensor:
    """Round fp32 weights up or down at random, with the odds that keep their expected values exact.

    An adapter's update is often smaller than the distance between two numbers in bf16. Rounding a merged
    weight to the nearest one would then give the base model's weight back, and lose the update.
    """
    noise = torch.empty_like(merged, dtype=torch.int32).random_(1 << _DROPPED_BITS, generator=generator)
    bits = noise.add_(merged.view(torch.int32)).bitwise_and_(-1 << _DROPPED_BITS)
    return bits.view(torch.float32).bfloat16()


def widen_linears(network: Any) -> None:
    """Store a compact network's matrices in the dtype of its arithmetic, so that they can be changed."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear) and layer.weight.itemsize < network.dtype.itemsize:
            layer.to(network.dtype)


def speed_up_linears(network: Any) -> None:
    """Replace the forward pass of each linear layer that needs or gains by it. Repeat after adding LoRA."""
    for name, layer in network.named_modules():
        linear = getattr(layer, "base_layer", layer)
        if type(linear) is not nn.Linear or ".lora_" in name:
            continue
        weight = linear.weight
        if adapter_of(layer):
            faster = weight.is_cuda or suits_onednn(weight)
        else:  # PyTorch itself sends products in bfloat16 to oneDNN.
            faster = weight.dtype == torch.float32 and suits_onednn(weight)
        if faster or weight.dtype != network.dtype:
            layer.forward = MethodType(_layer_forward, layer)


def _layer_forward(layer: Any, inputs: Tensor) -> Tensor:
    return differentiable_linear(inputs, layer.weight, layer.bias, adapter_of(layer))


def differentiable_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor, float] | None
) -> Tensor:
    """Apply a linear layer so that autograd follows it. With an adapter, the weight must be frozen."""
    output: Tensor
    if adapter:
        down, up, scale = adapter
        (output,) = _LoraLinears.apply(inputs, scale, weight, down, up)  # type: ignore[no-untyped-call]
    else:
        output = _PlainLinear.apply(inputs, weight)  # type: ignore[no-untyped-call]
    return output if bias is None else output + bias


def apply_linears(inputs: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Apply several layers to the same inputs. Their adapters then read those inputs only once."""
    tensors: list[Tensor] = []
    scales = set()
    for layer in layers:
        if (adapter := adapter_of(layer)) and layer.bias is None:
            tensors += (layer.weight, *adapter[:2])
            scales.add(adapter[2])
    if len(tensors) < 3 * len(layers) or len(scales) > 1:
        return [layer(inputs) for layer in layers]
    outputs: Sequence[Tensor] = _LoraLinears.apply(inputs, *scales, *tensors)  # type: ignore[no-untyped-call]
    return outputs


class _PlainLinear(torch.autograd.Function):
    """Computes `inputs @ weight.T` and both of its gradients through oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        inputs_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = product(grad.contiguous(), weight.T)
        if ctx.needs_input_grad[1]:
            weight_grad = product(grad.flatten(0, -2).T, inputs.flatten(0, -2).T)
        return inputs_grad, weight_grad


class _LoraLinears(torch.autograd.Function):
    """Applies frozen weights and their adapters, with no pass over an output but the products themselves.

    After the scale come three tensors for each layer: its weight, its `down` and its `up`.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float, *tensors: Tensor) -> tuple[Tensor, ...]:
        weights, downs = tensors[0::3], tensors[1::3]
        # peft would copy the inputs to fp32 instead.
        down, ups = torch.cat(downs).to(inputs.dtype), [up.to(inputs.dtype) for up in tensors[2::3]]
        rows = inputs.flatten(0, -2)
        low_rank = (rows @ down.T).mul_(scale)  # [tokens, the sum of the ranks]
        ctx.save_for_backward(inputs, down, low_rank, *weights, *ups)
        ctx.scale, ctx.ranks = scale, [len(each) for each in downs]
        return tuple(
            _sum_of_products(part, up.T, [(rows, weight)], inputs.shape[:-1])
            for part, up, weight in zip(low_rank.split(ctx.ranks, 1), ups, weights, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, down, low_rank, *matrices = ctx.saved_tensors
        grads = [grad.flatten(0, -2).contiguous() for grad in output_grads]  # Each is [tokens, outputs].
        weights, ups = matrices[: len(grads)], matrices[len(grads) :]
        low_rank_grad = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], 1).mul_(ctx.scale)
        inputs_grad = None
        if ctx.needs_input_grad[0]:
            pairs = [(grad, weight.T) for grad, weight in zip(grads, weights, strict=True)]
            inputs_grad = _sum_of_products(low_rank_grad, down, pairs, inputs.shape[:-1])
        down_grads = (low_rank_grad.T @ inputs.flatten(0, -2)).float().split(ctx.ranks)
        tensor_grads: list[Tensor | None] = []
        for grad, part, down_grad in zip(grads, low_rank.split(ctx.ranks, 1), down_grads, strict=True):
            tensor_grads += (None, down_grad, grad.T @ part)
        return inputs_grad, None, *tensor_grads


def _sum_of_products(
    low_rank: Tensor, matrix: Tensor, pairs: list[tuple[Tensor, Tensor]], shape: Sequence[int]
) -> Tensor:
    """Return `low_rank @ matrix` plus each pair's `product`, as a new tensor of [*shape, outputs]."""
    if low_rank.is_cuda:  # There a large product reads what it adds to at almost no cost.
        total = low_rank.new_empty(*shape, matrix.shape[1])
        rows = torch.mm(low_rank, matrix, out=total.view(len(low_rank), -1))
        for inputs, weight in pairs:
            rows.addmm_(inputs, weight.T)
        return total
    total = reduce(Tensor.add_, (product(inputs.view(*shape, -1), weight) for inputs, weight in pairs))
    total.view(len(low_rank), -1).addmm_(low_rank, matrix)
    return total
