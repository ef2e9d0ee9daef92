"""Qwen3.5's recurrent layers on a long sequence, a segment at a time.

Without the flash-linear-attention kernels, transformers keeps dozens of tensors for each token,
and its backward pass takes time that is quadratic in the length.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, softplus
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

SEGMENT = 512


def _segment(layer: Any, hidden: Tensor, tail: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    seen = torch.cat((tail, layer.in_proj_qkv(hidden)), 1)
    mixed = conv1d(seen.mT, layer.conv1d.weight, layer.conv1d.bias, groups=seen.shape[2])
    query, key, value = ACT2FN[layer.activation](mixed).mT.split(
        [layer.key_dim, layer.key_dim, layer.value_dim], -1
    )
    repeats, source = layer.num_v_heads // layer.num_k_heads, sys.modules[type(layer).__module__]
    one = hidden.shape[1] == 1 and not torch.is_grad_enabled()
    output, after = (source.torch_recurrent_gated_delta_rule if one else source.torch_chunk_gated_delta_rule)(
        *(each.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(repeats, 2) for each in (query, key)),
        value.unflatten(-1, (-1, layer.head_v_dim)),
        g=-layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias),
        beta=layer.in_proj_b(hidden).sigmoid(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    gate = layer.in_proj_z(hidden).reshape(-1, layer.head_v_dim)
    gated = layer.norm(output.reshape(gate.shape), gate).reshape(*hidden.shape[:2], -1)
    return layer.out_proj(gated), seen[:, hidden.shape[1] :].clone(), after


def advance(layer: Any, hidden: Tensor, memory: Sequence[Tensor] = ()) -> tuple[Tensor, list[Any]]:
    """`hidden` is [sequences, tokens, width]. `memory` is the convolution's last inputs and the state."""
    blank = hidden.new_zeros(len(hidden), layer.conv_kernel_size - 1, layer.conv_dim)
    carried: list[Any] = [*memory] if memory else [blank, None]
    outputs = []
    run = partial(checkpoint, _segment, use_reentrant=False) if torch.is_grad_enabled() else _segment
    for part in hidden.split(SEGMENT, 1):
        output, *carried = run(layer, part, *carried)
        outputs.append(output)
    return torch.cat(outputs, 1), carried


def _forward(layer: Any, hidden_states: Tensor, **options: Any) -> Any:
    plain = all(options.get(name) is None for name in ("cache", "cache_params", "attention_mask"))
    if plain and hidden_states.shape[1] > SEGMENT:
        return advance(layer, hidden_states)[0]
    return type(layer).forward(layer, hidden_states, **options)


def segment_recurrence(network: Any) -> None:
    if network.device.type == "cuda" and find_spec("fla"):
        return
    for layer in network.modules():
        if type(layer).__name__ == "Qwen3_5GatedDeltaNet":
            layer.forward = partial(_forward, layer)
