"""What the sampler remembers of each request to Qwen3.5, and the forward pass that extends it.

Requests of different lengths decode as one batch without padding. They share the matrix products, but each
has a cache of its own, since a recurrent state cannot be cut back to a shared prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shellcamp.engine.attention import causal_attention
from shellcamp.engine.delta_rule import DeltaInputs, Sequences, convolve, delta_rule, delta_step, into_heads
from shellcamp.engine.hybrid import heads_of, hybrid_body


@dataclass
class HybridCache:
    """What the model remembers of one request. The keys of each table are the indices of layers."""

    max_length: int
    length: int = 0
    """The number of tokens that have been fed so far."""
    kv: dict[int, Tensor] = field(default_factory=dict)
    """An attention layer's keys and values, as [max length, 2 * key heads, depth]."""
    windows: dict[int, Tensor] = field(default_factory=dict)
    """The last inputs of a recurrent layer's convolution, as [width, channels]."""
    states: dict[int, Tensor] = field(default_factory=dict)
    """A recurrent layer's state, as [value heads, key depth, value depth]."""


def hybrid_forward(network: Any, ids: Sequence[Sequence[int]], caches: Sequence[HybridCache]) -> Tensor:
    """Feed one request's whole prompt, or the next token of many requests, and update their caches.

    Return each request's last hidden state, as [requests, hidden].
    """
    count = len(ids[0])
    positions: list[int] = []
    for cache in caches:
        positions += range(cache.length, cache.length + count)
    device = network.device
    last_rows = torch.arange(count - 1, len(positions), count, device=device)
    row = torch.tensor(ids, device=device).flatten()
    hidden = hybrid_body(network, row, torch.tensor(positions, device=device), _CacheMixer(caches), last_rows)
    for cache in caches:
        cache.length += count
    return hidden


@dataclass(frozen=True)
class _CacheMixer:
    """A `Mixer` in which each request reads and extends its own cache. All bring equally many tokens."""

    caches: Sequence[HybridCache]

    def attend(self, module: Any, query: Tensor, kv: Tensor) -> Tensor:
        requests = len(self.caches)
        outputs = []
        for cache, own_query, new_kv in zip(
            self.caches, query.chunk(requests), kv.chunk(requests), strict=True
        ):
            if not cache.length:
                cache.kv[module.layer_idx] = new_kv.new_empty(cache.max_length, *new_kv.shape[1:])
            seen = cache.kv[module.layer_idx][: cache.length + len(new_kv)]
            seen[cache.length :] = new_kv
            key, value = seen.transpose(0, 1)[None].chunk(2, 1)  # [1, key heads, length, depth]
            output = causal_attention(own_query.transpose(0, 1)[None], key, value, module.scaling)
            outputs.append(output[0].transpose(0, 1))  # [tokens, heads, depth]
        return torch.cat(outputs)

    def recur(self, module: Any, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        layer = module.layer_idx
        weight = module.conv1d.weight.squeeze(1)  # [channels, width]
        if self.caches[0].length:
            earlier = torch.stack([cache.windows[layer][1:] for cache in self.caches])
            windows = torch.cat((earlier, qkv[:, None]), 1)  # [requests, width, channels]
            heads = into_heads((windows.float() * weight.T).sum(1).to(qkv.dtype), heads_of(module))
            states = torch.stack([cache.states[layer] for cache in self.caches])
            output, states = delta_step(DeltaInputs(*heads, log_decay, beta), states)
        else:
            prompt = Sequences.of([len(qkv)], qkv.device)
            heads = into_heads(convolve(qkv, weight, prompt), heads_of(module))
            output, state = delta_rule(DeltaInputs(*heads, log_decay, beta), prompt)
            last_inputs = qkv[-weight.shape[1] :]
            windows = pad(last_inputs, (0, 0, weight.shape[1] - len(last_inputs), 0))[None]
            states = state[None]
        for cache, window, state in zip(self.caches, windows, states, strict=True):
            cache.windows[layer], cache.states[layer] = window, state
        return output
