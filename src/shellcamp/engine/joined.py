"""Linear layers that take the same input, joined into one, for the fused forward pass of `fused.py`.

The outputs of the joined layers come side by side. There are four kinds:

- `LearnerLinear` is differentiable in its adapters.
- `SharedLinear` samples on a CPU, from the very same frozen weights as the learner. It applies the adapters
  apart from them, so a step of training costs it no merge, and no update is lost to rounding.
- `MergedLinear` samples from a copy, into which the adapters are merged. It serves a GPU, where each further
  operation costs a launch, a small model in fp32, and any weights that are themselves trained.
- `MappedLinear` samples from each layer's own weight, which may still lie in its file. It is ready at once,
  but slower on a batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shellcamp.engine.linear import (
    adapter_of,
    differentiable_linear,
    fp32_product,
    pack_weight,
    product,
    round_to_bfloat16,
    suits_onednn,
)


class FrozenWeight:
    """The only copy of some frozen layers' weights on a CPU, as one matrix in one of two layouts.

    Decoding is fastest on oneDNN's packed layout, but a backward pass needs the plain one. So the matrix
    changes its layout when the other is asked for, which in RL happens twice in a step. While it is plain,
    the layers' own weights are views of it. While it is packed they are empty, until anything calls or saves
    their parent module.
    """

    def __init__(self, parent: nn.Module, names: tuple[str, ...]) -> None:
        self._parameters = [getattr(parent, name).weight for name in names]
        self._sizes = [len(parameter) for parameter in self._parameters]
        self._matrix: Tensor
        pieces = [parameter.detach() for parameter in self._parameters]
        self._take_plain(torch.cat(pieces) if len(pieces) > 1 else pieces[0])
        parent.register_forward_pre_hook(self._before_use)
        parent.register_state_dict_pre_hook(self._before_use)

    @staticmethod
    def of(parent: nn.Module, names: tuple[str, ...]) -> "FrozenWeight":
        """Return the joined weight of these layers of `parent`. Only the first call joins them."""
        joined: dict[tuple[str, ...], FrozenWeight] = vars(parent).setdefault("_frozen_weights", {})
        if names not in joined:
            joined[names] = FrozenWeight(parent, names)
        return joined[names]

    def plain(self) -> Tensor:
        """Return the matrix as an ordinary tensor of [all outputs, inputs]."""
        if self._matrix.is_mkldnn:
            self._take_plain(self._matrix.to_dense())
        return self._matrix

    def for_decoding(self, dtype: torch.dtype) -> Tensor:
        """Return the matrix in the layout that is fastest for products with a few rows of `dtype`."""
        matrix = self._matrix
        if not matrix.is_mkldnn and matrix.dtype == dtype and suits_onednn(matrix):
            self._matrix = pack_weight(matrix)
            for parameter in self._parameters:
                parameter.data = parameter.new_empty(0)
        return self._matrix

    def _take_plain(self, matrix: Tensor) -> None:
        self._matrix = matrix
        for parameter, piece in zip(self._parameters, matrix.split(self._sizes), strict=True):
            parameter.data = piece

    def _before_use(self, *_: object) -> None:
        self.plain()


class JoinedLinear:
    """Applies the linear layers of `parent` that have these `names` as one, in that order."""

    def __init__(self, parent: nn.Module, *names: str) -> None:
        self._parent = parent
        self._names = names

    def __call__(self, inputs: Tensor) -> Tensor:
        """Turn [tokens, inputs] into [tokens, all outputs]."""
        raise NotImplementedError

    def refresh(self) -> bool:
        """Take up the layers' present weights, and tell whether that moved any to a new address.

        A CUDA graph that was recorded with the old address is then out of date.
        """
        return False

    def _layers(self) -> list[Any]:
        # The layers are looked up each time, because adding an adapter replaces them.
        return [getattr(self._parent, name) for name in self._names]

    def _joined_bias(self) -> Tensor | None:
        layers = self._layers()
        return None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def _joined_adapter(self) -> tuple[Tensor, Tensor, float] | None:
        """Return the layers' adapters as one of a higher rank. A learner gives them all the same scale."""
        adapters = [adapter for layer in self._layers() if (adapter := adapter_of(layer))]
        if len(adapters) <= 1:
            return adapters[0] if adapters else None
        downs, ups, scales = zip(*adapters, strict=True)
        return torch.cat(downs), torch.block_diag(*ups), scales[0]


MakeLinear = Callable[..., JoinedLinear]
"""Makes one kind of `JoinedLinear`, from a module and the names of its layers."""


class LearnerLinear(JoinedLinear):
    """A `JoinedLinear` on frozen weights, which always reads the present adapters."""

    def __init__(self, parent: nn.Module, *names: str) -> None:
        super().__init__(parent, *names)
        self._weight = FrozenWeight.of(parent, names)

    def __call__(self, inputs: Tensor) -> Tensor:
        return differentiable_linear(
            inputs, self._weight.plain(), self._joined_bias(), self._joined_adapter()
        )


class SharedLinear(JoinedLinear):
    """A `JoinedLinear` on frozen weights, with a copy of the adapters as of the last `refresh`."""

    def __init__(self, parent: nn.Module, *names: str) -> None:
        super().__init__(parent, *names)
        self._weight = FrozenWeight.of(parent, names)
        self._bias = self._joined_bias()
        self._adapter: tuple[Tensor, Tensor] | None = None
        self.refresh()

    def __call__(self, inputs: Tensor) -> Tensor:
        output = product(inputs, self._weight.for_decoding(inputs.dtype), self._bias)
        if self._adapter:
            if self._adapter[0].dtype != inputs.dtype:
                self._adapter = self._adapter[0].to(inputs.dtype), self._adapter[1].to(inputs.dtype)
            down, up = self._adapter  # These are [inputs, rank] and [rank, all outputs].
            output.addmm_(inputs @ down, up)
        return output

    @torch.no_grad()
    def refresh(self) -> bool:
        assert not self._layers()[0].weight.requires_grad, "a learner must be made before the sampler"
        if adapter := self._joined_adapter():
            down, up, scale = adapter
            self._adapter = down.clone().T, (up * scale).T.contiguous()
        return False


class MergedLinear(JoinedLinear):
    """A `JoinedLinear` on the weights as of the last `refresh`, with the adapters merged into them."""

    def __init__(self, parent: nn.Module, *names: str) -> None:
        super().__init__(parent, *names)
        self._weight: Tensor
        self._bias: Tensor | None
        self._is_copy: bool  # Otherwise the weight is the model's own, and must not be written.
        self._merge(in_place=False)

    def __call__(self, inputs: Tensor) -> Tensor:
        return product(inputs, self._weight, self._bias)

    def in_fp32(self, inputs: Tensor) -> Tensor:
        """Apply the layers, and give the result in fp32 whatever the dtype of their weights."""
        output = fp32_product(inputs, self._weight)
        return output if self._bias is None else output.add_(self._bias)

    def refresh(self) -> bool:
        if not any(adapter_of(layer) or layer.weight.requires_grad for layer in self._layers()):
            return False
        in_place = self._weight.is_cuda and self._is_copy
        self._merge(in_place)
        return not in_place and (self._is_copy or self._bias is not None)

    @torch.no_grad()
    def _merge(self, in_place: bool) -> None:
        layers = self._layers()
        generator = torch.Generator(layers[0].weight.device).manual_seed(0)
        weights = []
        for layer in layers:
            weight = layer.weight.detach()
            if adapter := adapter_of(layer):
                down, up, scale = adapter
                merged = torch.addmm(weight.float(), up.float(), down.float(), alpha=scale)
                weight = round_to_bfloat16(merged, generator) if weight.dtype == torch.bfloat16 else merged
            weights.append(weight)
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]  # [all outputs, inputs]
        bias = self._joined_bias()
        if in_place:
            self._weight.copy_(weight)
            if self._bias is not None and bias is not None:
                self._bias.copy_(bias)
            return
        self._bias = bias
        self._is_copy = weight.data_ptr() != layers[0].weight.data_ptr()
        self._weight = pack_weight(weight) if suits_onednn(weight) else weight


class MappedLinear(JoinedLinear):
    """A `JoinedLinear` that copies nothing, and always reads the present weights and adapters."""

    def __call__(self, inputs: Tensor) -> Tensor:
        layers = self._layers()
        outputs = [differentiable_linear(inputs, one.weight, one.bias, adapter_of(one)) for one in layers]
        return torch.cat(outputs, -1)
