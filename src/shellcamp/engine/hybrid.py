"""The forward pass of Qwen3.5, a hybrid model whose layers are partly attention and partly recurrent.

It computes what the transformers model does, from that model's modules, for the learner and the sampler. It
differs in three ways.

- There is no batch axis. All sequences' tokens form one row, and a `Mixer` keeps the sequences apart.
- On a GPU, what lies between two matrix products is compiled into one kernel (`kernels.py`).
- A checkpointed layer does not compute its attention again, which is most of a long episode's work.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus
from torch.utils.checkpoint import checkpoint

from shellcamp.engine.attention import AttentionPlan
from shellcamp.engine.delta_rule import DeltaInputs, Heads, Sequences, convolve, delta_rule, into_heads
from shellcamp.engine.kernels import fused, uses_kernels
from shellcamp.engine.linear import apply_linears
from shellcamp.engine.sequence_parallel import SequenceGroup


class Mixer(Protocol):
    """Does the work in which tokens depend on each other. `module` is transformers' own for that work."""

    def attend(self, module: Any, query: Tensor, kv: Tensor) -> Tensor:
        """Return what `AttentionPlan.attend` does."""

    def recur(self, module: Any, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Convolve `qkv` [tokens, channels], apply the delta rule, and return [tokens, heads, depth]."""


@dataclass(frozen=True)
class RowMixer:
    """The learner's `Mixer`, for whole sequences that lie end to end in a row. Ranks may share that row."""

    attention: AttentionPlan
    sequences: Sequences
    group: SequenceGroup

    def attend(self, module: Any, query: Tensor, kv: Tensor) -> Tensor:
        return self.attention.attend(query, kv, module.scaling)

    def recur(self, module: Any, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        group = self.group
        weight = module.conv1d.weight.squeeze(1)  # [channels, width]
        if group.size > 1:
            qkv = group.to_heads(self._channels_by_rank(module, qkv)).squeeze(1)
            weight = self._channels_by_rank(module, weight.T)[:, group.index].T.contiguous()
        heads = into_heads(convolve(qkv, weight, self.sequences), heads_of(module, group.size))
        inputs = DeltaInputs(*heads, group.to_heads(log_decay), group.to_heads(beta))
        return group.to_tokens(delta_rule(inputs, self.sequences)[0])

    def _channels_by_rank(self, module: Any, tensor: Tensor) -> Tensor:
        """Turn [rows, channels] into [rows, ranks, channels of that rank's queries, keys and values]."""
        parts = tensor.split((module.key_dim, module.key_dim, module.value_dim), 1)
        return torch.cat([part.unflatten(1, (self.group.size, -1)) for part in parts], 2)


def heads_of(module: Any, ranks: int = 1) -> Heads:
    """Return the heads of a recurrent layer that each of so many ranks has."""
    return Heads(
        module.num_k_heads // ranks, module.head_k_dim, module.num_v_heads // ranks, module.head_v_dim
    )


# The network and its layers.


def accept_mixers(network: Any) -> None:
    """Let each layer be called with a `mixer`. The call goes through the module, where FSDP gathers weights.

    A call without one, as from transformers, still gets the layer's own `forward`.
    """
    for layer in network.base_model.layers:
        layer.forward = partial(_forward, layer)


def hybrid_body(network: Any, ids: Tensor, positions: Tensor, mixer: Mixer, rows: Tensor | None) -> Tensor:
    """Return the last hidden states of the tokens in `rows`, or of all tokens, as [tokens, hidden]."""
    body = network.base_model
    hidden = body.embed_tokens(ids)
    # The rotary embedding takes positions on an image's three axes, and text has the same one on each.
    cos, sin = body.rotary_emb(hidden, positions.expand(3, 1, -1))
    cos, sin = cos[0, :, None], sin[0, :, None]  # [tokens, 1, rotated depth]
    for layer in body.layers:
        hidden = layer(hidden, cos, sin, mixer=mixer)
    return _norm(hidden if rows is None else hidden[rows], body.norm.weight, body.norm.eps)


def _forward(layer: Any, *arguments: Any, mixer: Mixer | None = None, **options: Any) -> Any:
    if mixer is None:
        return type(layer).forward(layer, *arguments, **options)
    hidden, cos, sin = arguments
    is_checkpointed = torch.is_grad_enabled() and len(hidden) >= getattr(layer, "checkpoint_from", torch.inf)

    def run(part: Callable[..., Any], *inputs: Any) -> Any:
        return (
            checkpoint(part, layer, *inputs, use_reentrant=False) if is_checkpointed else part(layer, *inputs)
        )

    if hasattr(layer, "linear_attn"):
        return run(_recurrent_layer, hidden, mixer)
    query, kv, gate = run(_before_attention, hidden, cos, sin)
    return run(_after_attention, hidden, mixer.attend(layer.self_attn, query, kv), gate)


def _recurrent_layer(layer: Any, hidden: Tensor, mixer: Mixer) -> Tensor:
    module = layer.linear_attn
    normed = _norm(hidden, layer.input_layernorm.weight, layer.input_layernorm.eps)
    projections = (module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b)
    qkv, gate, step, share = apply_linears(normed, *projections)
    mixed = mixer.recur(module, qkv, *_gates(step, share, module.A_log, module.dt_bias))
    gated = _gated_norm(mixed, gate, module.norm.weight, module.norm.variance_epsilon)
    return _finish_layer(layer, hidden, module.out_proj(gated))


def _before_attention(layer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    module = layer.self_attn
    normed = _norm(hidden, layer.input_layernorm.weight, layer.input_layernorm.eps)
    query_and_gate, key, value = apply_linears(normed, module.q_proj, module.k_proj, module.v_proj)
    norms = (module.q_norm.weight, module.k_norm.weight, module.q_norm.eps)
    return _attention_inputs(query_and_gate, key, value, cos, sin, *norms)


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor, gate: Tensor) -> Tensor:
    return _finish_layer(layer, hidden, layer.self_attn.o_proj(_sigmoid_gated(attended, gate)))


def _finish_layer(layer: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
    """Add what the tokens' mixing gave to `hidden`, and then what the MLP or the mixture of experts gives."""
    norm, mlp = layer.post_attention_layernorm, layer.mlp
    hidden, normed = _sum_and_norm(hidden, mixed, norm.weight, norm.eps)
    if hasattr(mlp, "gate_proj") and uses_kernels(normed):
        output: Tensor = mlp.down_proj(_swiglu(*apply_linears(normed, mlp.gate_proj, mlp.up_proj)))
    else:
        output = mlp(normed[None]).squeeze(0)
    return hidden + output


# What lies between the matrix products.


def _scaled_to_unit(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply Qwen3.5's RMS norm, whose weight says how far each factor is from 1."""
    return rms_norm(hidden.float(), weight.shape, 1 + weight.float(), epsilon).to(hidden.dtype)


_norm = fused(_scaled_to_unit)


@fused
def _sum_and_norm(hidden: Tensor, addition: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total = hidden + addition
    return total, _scaled_to_unit(total, weight, epsilon)


@fused
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


@fused
def _gates(step: Tensor, share: Tensor, log_rate: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the delta rule's `log_decay` and `beta`."""
    return -log_rate.float().exp() * softplus(step.float() + step_bias), share.sigmoid()


@fused
def _gated_norm(mixed: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Norm each head of `mixed` [tokens, heads, depth], and gate it by `gate` [tokens, heads * depth]."""
    normed = rms_norm(mixed.float(), weight.shape, weight.float(), epsilon).flatten(1)
    return (normed * silu(gate.float())).to(mixed.dtype)


@fused
def _attention_inputs(
    query_and_gate: Tensor,  # These three are [tokens, heads * depth], and the first has twice the depth.
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `query` and the `kv` that an `AttentionPlan` takes, and the gate of its output."""
    depth = len(key_weight)
    query, gate = query_and_gate.unflatten(1, (-1, 2 * depth)).chunk(2, -1)
    query = _rotated(_scaled_to_unit(query, query_weight, epsilon), cos, sin)
    key = _rotated(_scaled_to_unit(key.unflatten(1, (-1, depth)), key_weight, epsilon), cos, sin)
    return query, torch.cat((key, value.unflatten(1, (-1, depth))), 1), gate.flatten(1)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding, which turns only the first part of each head."""
    half = cos.shape[-1] // 2
    first, second, rest = heads.split((half, half, heads.shape[-1] - 2 * half), -1)
    cos, sin = cos[..., :half], sin[..., :half]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)


@fused
def _sigmoid_gated(attended: Tensor, gate: Tensor) -> Tensor:
    return attended.flatten(1) * gate.sigmoid()
