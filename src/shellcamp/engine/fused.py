"""The forward pass of the architectures that take prefix trees, for the sampler and for a learner on a CPU.

It computes what the transformers model does, from that model's weights, but with fewer operations. Their
count sets much of a decoding step's time, and in training each is one more pass over memory. So the query,
key and value layers are joined, and so are the MLP's gate and up layers (`joined.py`). The rotary embedding
and the residual sums work in place, and a norm keeps only its result for the backward pass. There is no batch
axis: all sequences' tokens form one row (see `attention.py`).

Only adapters get gradients here. A learner that trains whole weights runs transformers' own forward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu
from torch.utils.checkpoint import checkpoint

from shellcamp.engine.chunked_mlp import forward_in_chunks
from shellcamp.engine.joined import MakeLinear

Attend = Callable[[int, Tensor, Tensor, float], Tensor]
"""Takes a layer's index, and then what `AttentionPlan.attend` takes, with only the new keys and values."""


class FusedBody:
    """A network without its head, in fused form. `make_linear` decides which weights it reads.

    On `checkpoint_from` tokens or more, each layer keeps only its input for the backward pass.
    """

    def __init__(self, network: Any, make_linear: MakeLinear, checkpoint_from: int = 0) -> None:
        self._body = network.base_model
        self._checkpoint_from = checkpoint_from
        self._layers = [_FusedLayer(layer, network.config, make_linear) for layer in self._body.layers]
        self.is_dense = all(layer.is_dense for layer in self._layers)
        """Whether no layer is a mixture of experts."""

    def refresh(self) -> bool:
        """Take up the network's present weights, and tell whether any of them has moved to other memory."""
        moved = [linear.refresh() for layer in self._layers for linear in layer.linears]
        return any(moved)

    def __call__(self, ids: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """Return the last hidden states as [tokens, hidden]. `ids` and `positions` are [tokens].

        With `rows`, return only those tokens' states, which spares the last layer most of its other work.
        """
        hidden = self._body.embed_tokens(ids)
        cos, sin = self._body.rotary_emb(hidden, positions[None])
        cos, sin = cos[0, :, None], sin[0, :, None]  # [tokens, 1, depth]
        # The rotation swaps a head's two halves and negates one. With that sign in `sin`, a roll is enough.
        sin[..., : sin.shape[-1] // 2] *= -1
        for index, layer in enumerate(self._layers):
            arguments = (
                hidden,
                cos,
                sin,
                partial(attend, index),
                rows if layer is self._layers[-1] else None,
            )
            if len(ids) >= self._checkpoint_from and torch.is_grad_enabled():
                hidden = checkpoint(layer, *arguments, use_reentrant=False)
            else:
                hidden = layer(*arguments)
        return _norm(self._body.norm, hidden)


class _FusedLayer:
    """One decoder layer. Only a dense MLP is fused, and a mixture of experts runs as transformers has it."""

    def __init__(self, source: Any, config: Any, make_linear: MakeLinear) -> None:
        self._source = source
        self._heads = config.num_attention_heads
        self._key_heads = config.num_key_value_heads
        self._attention = source.self_attn
        self._qkv = make_linear(self._attention, "q_proj", "k_proj", "v_proj")
        self._out = make_linear(self._attention, "o_proj")
        self._has_qk_norm = hasattr(self._attention, "q_norm")
        self._uses_silu = config.hidden_act == "silu"
        self.linears = [self._qkv, self._out]
        self.is_dense = hasattr(source.mlp, "gate_proj")
        if self.is_dense:
            self._gate_up = make_linear(source.mlp, "gate_proj", "up_proj")
            self._down = make_linear(source.mlp, "down_proj")
            self.linears += [self._gate_up, self._down]

    def __call__(
        self,
        hidden: Tensor,  # [tokens, hidden]
        cos: Tensor,
        sin: Tensor,
        attend: Callable[[Tensor, Tensor, float], Tensor],
        rows: Tensor | None,
    ) -> Tensor:
        heads, key_heads = self._heads, self._key_heads
        by_head = (len(hidden), heads + 2 * key_heads, self._attention.head_dim)
        qkv = self._qkv(_norm(self._source.input_layernorm, hidden))
        if self._has_qk_norm:
            query, key, value = qkv.view(by_head).split((heads, key_heads, key_heads), 1)
            query, key = _norm(self._attention.q_norm, query), _norm(self._attention.k_norm, key)
            qkv = torch.cat((query.flatten(1), key.flatten(1), value.flatten(1)), 1)
        qkv = _Rotation.apply(qkv, cos, sin, heads + key_heads)  # type: ignore[no-untyped-call]
        query, kv = qkv.view(by_head).split((heads, 2 * key_heads), 1)
        attended = attend(query, kv, self._attention.scaling).flatten(1)
        if rows is not None:
            hidden, attended = hidden[rows], attended[rows]
        hidden = self._out(attended).add_(hidden)
        normed = _norm(self._source.post_attention_layernorm, hidden)
        if self.is_dense:
            return forward_in_chunks(self._dense_mlp, normed).add_(hidden)
        output: Tensor = hidden + self._source.mlp(normed[None])[0]
        return output

    def _dense_mlp(self, normed: Tensor) -> Tensor:
        gate_up = self._gate_up(normed)  # [tokens, 2 * intermediate]
        if self._uses_silu:
            return self._down(_SwiGlu.apply(gate_up))  # type: ignore[no-untyped-call]
        gate, up = gate_up.chunk(2, -1)
        return self._down(self._source.mlp.act_fn(gate) * up)


class _SwiGlu(torch.autograd.Function):
    """Computes `silu(gate) * up` from the two side by side, and keeps nothing but them."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, -1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        gate, up = gate_up.chunk(2, -1)
        both_grads = torch.empty_like(gate_up)
        gate_grad, up_grad = both_grads.chunk(2, -1)
        torch.mul(grad, up, out=gate_grad)
        torch.ops.aten.silu_backward(gate_grad, gate, grad_input=gate_grad)
        torch.mul(grad, silu(gate), out=up_grad)
        return both_grads


class _Rotation(torch.autograd.Function):
    """Applies the rotary embedding in place, to the first `heads` heads of [tokens, all heads * depth]."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        ctx.mark_dirty(qkv)
        ctx.rotation = cos, sin, heads
        return _rotate(qkv, cos, sin, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin, heads = ctx.rotation
        # The transpose of a rotation is the rotation by the opposite angle.
        return _rotate(grad.clone(), cos, -sin, heads), None, None, None


def _rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    depth = cos.shape[-1]
    rotated = qkv.view(len(qkv), -1, depth)[:, :heads]  # This is a view, so what follows changes `qkv`.
    swapped = rotated.roll(depth // 2, -1)
    rotated.mul_(cos).addcmul_(swapped, sin)
    return qkv


def _norm(module: Any, hidden: Tensor) -> Tensor:
    """Apply one of transformers' RMS norms, whose weight is frozen."""
    if not hidden.requires_grad:
        return rms_norm(hidden, module.weight.shape, module.weight, module.variance_epsilon)
    normed: Tensor = _RmsNorm.apply(hidden, module.weight, module.variance_epsilon)  # type: ignore[no-untyped-call]
    return normed


class _RmsNorm(torch.autograd.Function):
    """An RMS norm with a frozen weight. Autograd's own would keep two fp32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        exact = hidden.to(torch.float32, copy=True)
        length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
        factor = (length.square() / hidden.shape[-1] + epsilon).rsqrt()  # [..., 1]
        unit = exact.mul_(factor).to(hidden.dtype)  # Its mean square is 1.
        ctx.save_for_backward(unit, weight, factor.to(hidden.dtype))
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        unit, weight, factor = ctx.saved_tensors
        unit_grad = grad * weight
        # The result does not depend on the input's length, so the gradient loses its part along the input.
        along_input = (unit_grad * unit).mean(-1, keepdim=True)
        return unit_grad.addcmul_(unit, along_input, value=-1).mul_(factor), None, None
