"""The sampler's forward pass for the architectures that take prefix trees.

It computes what the transformers model does, from that model's weights, but with fewer operations. A decoding
step is so small that their count, and not their size, sets much of its time. So adapters are merged, the
query, key and value layers are joined, and so are the MLP's gate and up layers. The rotary embedding and the
residual sums work in place. There is no batch axis: all requests' tokens form one row (see `attention.py`).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shellcamp.engine.attention import AttentionPlan
from shellcamp.engine.cuda_graphs import CudaGraphs
from shellcamp.engine.linear import MergedLinear


class FusedNetwork:
    """A network's layers in fused form, with a pool of `capacity` slots for keys and values."""

    def __init__(self, network: Any, capacity: int) -> None:
        config = network.config
        self._body = network.base_model
        self._layers = [_FusedLayer(layer, config.num_attention_heads) for layer in self._body.layers]
        self.head = MergedLinear(network, "lm_head") if network.dtype == torch.float32 else network.lm_head
        """The output layer. In bf16 it is the network's own, which `use_fp32_head` has made exact."""
        shape = (
            len(self._layers),
            capacity + 1,  # The last slot takes what padding writes.
            2 * config.num_key_value_heads,
            self._body.layers[0].self_attn.head_dim,
        )
        self._pool = torch.empty(shape, dtype=network.dtype, device=network.device)
        # Routing tokens to experts may need a result on the CPU, which a CUDA graph cannot wait for.
        can_record = self._pool.is_cuda and all(layer.is_dense for layer in self._layers)
        self.graphs = CudaGraphs(network.device) if can_record else None

    def refresh(self) -> None:
        """Take up the network's present weights. If any now lies at a new address, drop the CUDA graphs."""
        moved = [layer.refresh() for layer in self._layers]
        if isinstance(self.head, MergedLinear):
            self.head.refresh()
        if self.graphs and any(moved):
            self.graphs = CudaGraphs(self._pool.device)

    def __call__(self, ids: Tensor, positions: Tensor, slots: Tensor, plan: AttentionPlan) -> Tensor:
        """Return the last hidden states as [tokens, hidden], and write the keys and values to `slots`.

        `ids`, `positions` and `slots` are [tokens]. A slot is a token's place in the pool, and `plan` says
        which slots each token attends to.
        """
        hidden = self._body.embed_tokens(ids)
        cos, sin = self._body.rotary_emb(hidden, positions[None])
        cos, sin = cos[0, :, None], sin[0, :, None]  # [tokens, 1, depth]
        # The rotation swaps a head's two halves and negates one. With that sign in `sin`, a roll is enough.
        sin[..., : sin.shape[-1] // 2] *= -1
        for layer, pool in zip(self._layers, self._pool, strict=True):
            layer(hidden, cos, sin, plan, pool, slots)
        return _norm(self._body.norm, hidden)


class _FusedLayer:
    """One decoder layer. Only a dense MLP is fused, and a mixture of experts runs as transformers has it."""

    def __init__(self, source: Any, heads: int) -> None:
        self._source = source
        self._heads = heads
        self._attention = source.self_attn
        self._qkv = MergedLinear(self._attention, "q_proj", "k_proj", "v_proj")
        self._out = MergedLinear(self._attention, "o_proj")
        self._has_qk_norm = hasattr(self._attention, "q_norm")
        self._linears = [self._qkv, self._out]
        self.is_dense = hasattr(source.mlp, "gate_proj")
        if self.is_dense:
            self._gate_up = MergedLinear(source.mlp, "gate_proj", "up_proj")
            self._down = MergedLinear(source.mlp, "down_proj")
            self._linears += [self._gate_up, self._down]

    def refresh(self) -> bool:
        """Take up the layer's present weights, and tell whether any of them has moved to other memory."""
        moved = [linear.refresh() for linear in self._linears]
        return any(moved)

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, plan: AttentionPlan, pool: Tensor, slots: Tensor
    ) -> None:
        """Update `hidden` [tokens, hidden] and the layer's `pool` [slots, 2 * key heads, depth] in place."""
        heads = self._heads
        key_heads = pool.shape[1] // 2
        depth = pool.shape[2]
        # [tokens, heads + 2 * key heads, depth]
        qkv = self._qkv(_norm(self._source.input_layernorm, hidden)).view(len(hidden), -1, depth)
        qk = qkv[:, : heads + key_heads]  # This is a view, so what follows changes `qkv`.
        if self._has_qk_norm:
            qk[:, :heads] = _norm(self._attention.q_norm, qk[:, :heads])
            qk[:, heads:] = _norm(self._attention.k_norm, qk[:, heads:])
        swapped = qk.roll(depth // 2, -1)
        qk.mul_(cos).addcmul_(swapped, sin)
        pool.index_copy_(0, slots, qkv[:, heads:])
        hidden += self._out(plan.attend(qkv[:, :heads], pool, self._attention.scaling).flatten(1))
        normed = _norm(self._source.post_attention_layernorm, hidden)
        if self.is_dense:
            gate, up = self._gate_up(normed).chunk(2, -1)  # [tokens, intermediate]
            hidden += self._down(self._source.mlp.act_fn(gate).mul_(up))
        else:
            hidden += self._source.mlp(normed[None])[0]


def _norm(module: Any, hidden: Tensor) -> Tensor:
    """Apply one of transformers' RMS norms as a single operation."""
    return rms_norm(hidden, module.weight.shape, module.weight, module.variance_epsilon)
