"""Run Qwen3.5, a hybrid model whose layers are partly attention and partly recurrent (Gated DeltaNet).

Two things differ from transformers' own forward pass.

- A recurrent layer takes a long sequence one segment at a time, and the backward pass computes each segment
  again. Without the flash-linear-attention kernels, transformers keeps dozens of tensors for each token, and
  its backward pass takes time that is quadratic in the length.
- The sampler decodes requests of different lengths as one batch without padding. They share the matrix
  products, but each has a cache of its own, since a recurrent state cannot be cut back to a shared prefix.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, softplus
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from shellcamp.engine.attention import causal_attention

SEGMENT_TOKENS = 512
"""The most tokens that a recurrent layer takes at a time."""


# The recurrent layers, for the learner and the sampler.


def segment_recurrence(network: Any) -> None:
    """Make the network's recurrent layers take long sequences in segments, unless fast kernels run them."""
    if network.device.type == "cuda" and find_spec("fla"):
        return
    for layer in network.modules():
        if type(layer).__name__ == "Qwen3_5GatedDeltaNet":
            layer.forward = partial(_recurrent_forward, layer)


def _recurrent_forward(layer: Any, hidden_states: Tensor, **options: Any) -> Any:
    """Replace a recurrent layer's `forward`. A short sequence, a cache or a mask goes to the original."""
    is_plain = all(options.get(name) is None for name in ("cache", "cache_params", "attention_mask"))
    if is_plain and hidden_states.shape[1] > SEGMENT_TOKENS:
        return _run_in_segments(layer, hidden_states)[0]
    return type(layer).forward(layer, hidden_states, **options)


def _run_in_segments(layer: Any, hidden: Tensor, memory: Sequence[Tensor] = ()) -> tuple[Tensor, list[Any]]:
    """Run a recurrent layer on `hidden` [sequences, tokens, hidden], and return its output and new memory.

    A memory is the convolution's last inputs and the recurrent state. It is empty at a sequence's start.
    """
    if memory:
        conv_tail, state = memory
    else:
        conv_tail = hidden.new_zeros(len(hidden), layer.conv_kernel_size - 1, layer.conv_dim)
        state = None
    run = partial(checkpoint, _run_segment, use_reentrant=False) if torch.is_grad_enabled() else _run_segment
    outputs = []
    for segment in hidden.split(SEGMENT_TOKENS, 1):
        output, conv_tail, state = run(layer, segment, conv_tail, state)
        outputs.append(output)
    return torch.cat(outputs, 1), [conv_tail, state]


def _run_segment(
    layer: Any,
    hidden: Tensor,  # [sequences, tokens, hidden]
    conv_tail: Tensor,  # [sequences, kernel size - 1, channels]
    state: Tensor | None,  # [sequences, value heads, key depth, value depth]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a recurrent layer's output on one segment, and the `conv_tail` and `state` after it."""
    tokens = hidden.shape[1]
    conv_inputs = torch.cat((conv_tail, layer.in_proj_qkv(hidden)), 1)
    # [sequences, channels, tokens]
    mixed = conv1d(conv_inputs.mT, layer.conv1d.weight, layer.conv1d.bias, groups=conv_inputs.shape[2])
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    query, key, value = ACT2FN[layer.activation](mixed).mT.split(widths, -1)  # [sequences, tokens, width]
    modeling = sys.modules[type(layer).__module__]  # The delta rule itself is transformers' own.
    if tokens == 1 and not torch.is_grad_enabled():
        delta_rule = modeling.torch_recurrent_gated_delta_rule
    else:
        delta_rule = modeling.torch_chunk_gated_delta_rule
    repeats = layer.num_v_heads // layer.num_k_heads
    output, state_after = delta_rule(
        # These three are [sequences, tokens, value heads, depth], and so is the output.
        query.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(repeats, 2),
        key.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(repeats, 2),
        value.unflatten(-1, (-1, layer.head_v_dim)),
        g=-layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias),
        beta=layer.in_proj_b(hidden).sigmoid(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    gate = layer.in_proj_z(hidden).reshape(-1, layer.head_v_dim)  # [sequences * tokens * value heads, depth]
    gated = layer.norm(output.reshape(gate.shape), gate).reshape(*hidden.shape[:2], -1)
    return layer.out_proj(gated), conv_inputs[:, tokens:].clone(), state_after


# The sampler's forward pass.


@dataclass
class HybridCache:
    """What the model remembers of one request."""

    max_length: int
    length: int = 0
    """The number of tokens that have been fed so far."""
    layers: dict[int, Any] = field(default_factory=dict)
    """By index, a recurrent layer's memory, or an attention layer's [max length, 2 * key heads, depth]."""


def hybrid_forward(network: Any, ids: Sequence[Sequence[int]], caches: Sequence[HybridCache]) -> Tensor:
    """Feed one request's whole prompt, or the next token of many requests, and update their caches.

    Return each request's last hidden state, as [requests, hidden].
    """
    body = network.base_model
    count = len(ids[0])
    # The requests lie one after another in a single row: [1, requests * count, hidden].
    hidden = body.embed_tokens(torch.tensor(ids, device=network.device).view(1, -1))
    positions: list[int] = []
    for cache in caches:
        positions += range(cache.length, cache.length + count)
    # The rotary embedding takes positions on an image's three axes, and text has the same one on each.
    rotation = body.rotary_emb(hidden, torch.tensor(positions, device=network.device).expand(3, 1, -1))
    for index, layer in enumerate(body.layers):
        normed = layer.input_layernorm(hidden)
        if hasattr(layer, "linear_attn"):
            hidden += _run_with_caches(layer.linear_attn, index, normed, caches)
        else:
            hidden += layer.self_attn(normed, rotation, None, tree=_PerRequestAttention(caches, index))[0]
        hidden += layer.mlp(layer.post_attention_layernorm(hidden))
    for cache in caches:
        cache.length += count
    last: Tensor = body.norm(hidden[0, count - 1 :: count])
    return last


def _run_with_caches(layer: Any, index: int, hidden: Tensor, caches: Sequence[HybridCache]) -> Tensor:
    """Run a recurrent layer on a batch of the requests' memories, and hand each request its new memory."""
    memories = [cache.layers[index] for cache in caches if cache.length]
    memory = [torch.cat(parts) for parts in zip(*memories, strict=True)]
    output, memory = _run_in_segments(layer, hidden.view(len(caches), -1, hidden.shape[2]), memory)
    for row, cache in enumerate(caches):
        cache.layers[index] = [part[row : row + 1] for part in memory]
    return output.view_as(hidden)


@dataclass(frozen=True)
class _PerRequestAttention:
    """An `AttentionPlan` in which each request attends to its own cache. All bring equally many tokens."""

    caches: Sequence[HybridCache]
    layer: int

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        requests = len(self.caches)
        outputs = []
        for cache, own_query, new_kv in zip(
            self.caches, query.chunk(requests), kv.chunk(requests), strict=True
        ):
            if not cache.length:
                cache.layers[self.layer] = new_kv.new_empty(cache.max_length, *new_kv.shape[1:])
            seen = cache.layers[self.layer][: cache.length + len(new_kv)]
            seen[cache.length :] = new_kv
            key, value = seen.transpose(0, 1)[None].chunk(2, 1)  # [1, key heads, length, depth]
            output = causal_attention(own_query.transpose(0, 1)[None], key, value, scale)
            outputs.append(output[0].transpose(0, 1))  # [tokens, heads, depth]
        return torch.cat(outputs)
