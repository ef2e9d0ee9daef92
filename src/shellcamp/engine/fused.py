"""The sampler's forward pass for the architectures that take trees.

It reads the transformers model's weights, with adapters merged and neighbouring layers joined. A
decoding step is so small that the count of operations, not their size, sets much of its time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from shellcamp.engine.attention import Strips, Tiles
from shellcamp.engine.cuda_graphs import Graphs
from shellcamp.engine.linear import MergedLinear


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, module.weight.shape, module.weight, module.variance_epsilon)


class _Layer:
    def __init__(self, source: Any, heads: int) -> None:
        self._source, self._heads = source, heads
        self._attention, mlp = source.self_attn, source.mlp
        self._qkv = MergedLinear(self._attention, "q_proj", "k_proj", "v_proj")
        self._out = MergedLinear(self._attention, "o_proj")
        self._normed = hasattr(self._attention, "q_norm")
        self.dense = hasattr(mlp, "gate_proj")  # A mixture of experts runs as it is.
        self.linears = [self._qkv, self._out]
        if self.dense:
            self._up, self._down = MergedLinear(mlp, "gate_proj", "up_proj"), MergedLinear(mlp, "down_proj")
            self.linears += [self._up, self._down]

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, tiles: Tiles | Strips, pool: Tensor, slots: Tensor
    ) -> None:
        """Updates `hidden` and the layer's pool in place."""
        heads, shared, depth = self._heads, pool.shape[1] // 2, pool.shape[2]
        qkv = self._qkv(_norm(self._source.input_layernorm, hidden)).view(len(hidden), -1, depth)
        rotated = qkv[:, : heads + shared]
        if self._normed:
            rotated[:, :heads] = _norm(self._attention.q_norm, rotated[:, :heads])
            rotated[:, heads:] = _norm(self._attention.k_norm, rotated[:, heads:])
        swapped = rotated.roll(depth // 2, -1)
        rotated.mul_(cos).addcmul_(swapped, sin)
        pool.index_copy_(0, slots, qkv[:, heads:])
        hidden += self._out(tiles.attend(qkv[:, :heads], pool, self._attention.scaling).flatten(1))
        normed = _norm(self._source.post_attention_layernorm, hidden)
        if self.dense:
            gate, up = self._up(normed).chunk(2, -1)
            hidden += self._down(self._source.mlp.act_fn(gate).mul_(up))
        else:
            hidden += self._source.mlp(normed[None])[0]


class FusedNetwork:
    def __init__(self, network: Any, capacity: int) -> None:
        config, self._body = network.config, network.base_model
        self._layers = [_Layer(layer, config.num_attention_heads) for layer in self._body.layers]
        # In bf16 it is the model's own head, which computes in fp32.
        self.head = MergedLinear(network, "lm_head") if network.dtype == torch.float32 else network.lm_head
        shape = (
            len(self._layers),
            capacity + 1,  # The last slot takes what padding writes.
            2 * config.num_key_value_heads,
            self._body.layers[0].self_attn.head_dim,
        )
        self._pool = torch.empty(shape, dtype=network.dtype, device=network.device)
        # Routing to experts may wait for the host, which a graph cannot do.
        graphed = self._pool.is_cuda and all(layer.dense for layer in self._layers)
        self.graphs = Graphs(network.device) if graphed else None

    def refresh(self) -> None:
        moved = [linear.refresh() for layer in self._layers for linear in layer.linears]
        if isinstance(self.head, MergedLinear):
            self.head.refresh()
        if self.graphs and any(moved):
            self.graphs = Graphs(self._pool.device)

    def __call__(self, ids: Tensor, positions: Tensor, slots: Tensor, tiles: Tiles | Strips) -> Tensor:
        """The tokens' last hidden states. Their keys and values go to `slots`."""
        hidden = self._body.embed_tokens(ids)
        cos, sin = (each[0, :, None] for each in self._body.rotary_emb(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # The sign of the half turn, so that a roll does the rest.
        for layer, pool in zip(self._layers, self._pool, strict=True):
            layer(hidden, cos, sin, tiles, pool, slots)
        return _norm(self._body.norm, hidden)
