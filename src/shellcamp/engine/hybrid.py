"""The sampler's forward pass for Qwen3.5. Requests share the matrix products, and no state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shellcamp.engine.attention import causal
from shellcamp.engine.recurrent import advance


@dataclass
class Past:
    """One request's cache: for each layer, its keys and values, or its recurrent memory."""

    longest: int
    length: int = 0
    layers: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Apart:
    pasts: Sequence[Past]
    layer: int

    def attend(self, query: Tensor, pairs: Tensor, scale: float) -> Tensor:
        """As `Tiles.attend`, with the same number of tokens for each request."""
        outputs, count = [], len(self.pasts)
        for past, own, new in zip(self.pasts, query.chunk(count), pairs.chunk(count), strict=True):
            if not past.length:
                past.layers[self.layer] = new.new_empty(past.longest, *new.shape[1:])
            seen = past.layers[self.layer][: past.length + len(new)]
            seen[past.length :] = new
            key, value = seen.transpose(0, 1)[None].chunk(2, 1)
            outputs.append(causal(own.transpose(0, 1)[None], key, value, scale)[0].transpose(0, 1))
        return torch.cat(outputs)


def _recur(layer: Any, index: int, hidden: Tensor, pasts: Sequence[Past]) -> Tensor:
    memories = [past.layers[index] for past in pasts if past.length]
    memory = [torch.cat(each) for each in zip(*memories, strict=True)]
    output, memory = advance(layer, hidden.view(len(pasts), -1, hidden.shape[2]), memory)
    for row, past in enumerate(pasts):
        past.layers[index] = [each[row : row + 1] for each in memory]
    return output.view_as(hidden)


def feed(network: Any, ids: Sequence[Sequence[int]], pasts: Sequence[Past]) -> Tensor:
    """One request's whole prompt, or the next token of many. Returns each one's last hidden state."""
    body, count = network.base_model, len(ids[0])
    hidden = body.embed_tokens(torch.tensor(ids, device=network.device).view(1, -1))
    positions = torch.tensor([past.length + n for past in pasts for n in range(count)], device=network.device)
    angles = body.rotary_emb(hidden, positions.expand(3, 1, -1))  # Text is the same on an image's three axes.
    for index, layer in enumerate(body.layers):
        normed = layer.input_layernorm(hidden)
        if hasattr(layer, "linear_attn"):
            hidden += _recur(layer.linear_attn, index, normed, pasts)
        else:
            hidden += layer.self_attn(normed, angles, None, tree=_Apart(pasts, index))[0]
        hidden += layer.mlp(layer.post_attention_layernorm(hidden))
    for past in pasts:
        past.length += count
    last: Tensor = body.norm(hidden[0, count - 1 :: count])
    return last
