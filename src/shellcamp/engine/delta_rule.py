"""The two operations that mix tokens in a recurrent layer (Gated DeltaNet): a convolution and the delta rule.

Each head has a state of [key depth, value depth]. At each token the state decays, and then a share `beta` of
what it holds for the token's key is replaced by the token's value. The output is what it holds for the query.
`delta_step` is that rule as it is stated. `delta_rule` computes the same for a whole row of tokens, with
fla's kernel on a GPU and otherwise with a fallback.

A row holds sequences end to end, and nothing passes from one to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu
from torch.utils.checkpoint import checkpoint

from shellcamp.engine.kernels import fused, send, uses_kernels

CHUNK_TOKENS = 64
"""The number of tokens that the fallback takes between one state and the next."""
SEGMENT_CHUNKS = 128
"""The most chunks that the fallback holds at a time. Of a longer row, it computes each segment twice."""
_KERNEL_CHUNK_TOKENS = 64
_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True)
class Sequences:
    """Says where a row's sequences lie."""

    offsets: Tensor
    """On the CPU, where each sequence starts, and where the last one ends."""
    index: Tensor
    """As [tokens], the number of each token's sequence."""

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Sequences":
        """Describe a row whose sequences have these lengths."""
        offsets = torch.tensor([0, *accumulate(lengths)])
        return Sequences(offsets, send(torch.repeat_interleave(offsets.diff()), device))

    @cached_property
    def for_kernels(self) -> dict[str, Tensor]:
        """The same as fla's arguments. Left to find its chunks by itself, it would wait for the GPU."""
        from fla.ops.utils.index import prepare_chunk_indices

        device = self.index.device
        return {
            "cu_seqlens": send(self.offsets, device),
            "cu_seqlens_cpu": self.offsets,
            "chunk_indices": send(prepare_chunk_indices(self.offsets, _KERNEL_CHUNK_TOKENS), device),
        }


class Heads(NamedTuple):
    """The numbers and sizes of a recurrent layer's heads. Several value heads may share a key head."""

    key_heads: int
    key_depth: int
    value_heads: int
    value_depth: int


class DeltaInputs(NamedTuple):
    """What the delta rule takes for each token."""

    query: Tensor
    """As [tokens, key heads, key depth], like the key. Both have the length 1."""
    key: Tensor
    value: Tensor
    """As [tokens, value heads, value depth]."""
    log_decay: Tensor
    """As [tokens, value heads], like `beta`."""
    beta: Tensor


def convolve(inputs: Tensor, weight: Tensor, sequences: Sequences) -> Tensor:
    """Convolve each channel of `inputs` [tokens, channels] with its past. `weight` is [channels, width]."""
    if uses_kernels(inputs):
        from fla.modules.causal_conv1d import causal_conv1d

        output: Tensor = causal_conv1d(inputs[None], weight, **sequences.for_kernels)[0]
        return output.squeeze(0)
    # Zeros go before each sequence, as many as the convolution looks back.
    gap = weight.shape[1] - 1
    places = torch.arange(len(inputs), device=inputs.device) + gap * sequences.index
    spaced = inputs.new_zeros(len(inputs) + gap * (len(sequences.offsets) - 1), len(weight))
    spaced.index_copy_(0, places + gap, inputs)
    return conv1d(spaced.T, weight[:, None], groups=len(weight)).T.index_select(0, places)


@fused
def into_heads(convolved: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Apply SiLU to `convolved` [tokens, channels], and split it into the rule's query, key and value."""

    def unit(channels: Tensor) -> Tensor:
        vectors: Tensor = silu(channels).unflatten(1, (-1, heads.key_depth)).float()
        inverse_lengths = (vectors.square().sum(-1, keepdim=True) + _LENGTH_EPSILON).rsqrt()
        return (vectors * inverse_lengths).to(channels.dtype)

    key_width = heads.key_heads * heads.key_depth
    query, key, value = convolved.split((key_width, key_width, heads.value_heads * heads.value_depth), 1)
    return unit(query), unit(key), silu(value).unflatten(1, (-1, heads.value_depth))


def delta_step(inputs: DeltaInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    """Take one token of each of many sequences, and return their outputs and their new states.

    `states` is [sequences, value heads, key depth, value depth].
    """
    query, key, value, log_decay, beta = _widened(inputs)
    states = states * log_decay.exp()[..., None, None]
    change = beta[..., None] * (value - (key[..., None, :] @ states).squeeze(-2))
    states = states.addcmul_(key[..., None], change[..., None, :])
    return (query[..., None, :] @ states).squeeze(-2).to(inputs.value.dtype), states


def delta_rule(inputs: DeltaInputs, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Return the outputs as [tokens, value heads, value depth], and the state after the row's last token."""
    if uses_kernels(inputs.value):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output, states = chunk_gated_delta_rule(
            *(tensor[None] for tensor in inputs),
            output_final_state=True,
            **sequences.for_kernels,
        )
        return output.squeeze(0), states[-1]

    tokens, heads, value_depth = inputs.value.shape
    # The padding continues the last sequence. It has no decay and a beta of 0, so it changes no state.
    padding = -tokens % CHUNK_TOKENS
    index = torch.cat((sequences.index, sequences.index[-1:].expand(padding))).view(-1, 1, CHUNK_TOKENS)
    continues = index == index[:, :, -1:].roll(1, 0)
    columns = [*(_in_chunks(tensor, padding) for tensor in inputs), index, continues]
    state = inputs.value.new_zeros(heads, inputs.key.shape[2], value_depth, dtype=torch.float32)
    outputs = []
    for segment in zip(*(column.split(SEGMENT_CHUNKS) for column in columns), strict=True):
        if len(index) > SEGMENT_CHUNKS and torch.is_grad_enabled():
            output, state = checkpoint(_run_chunks, state, *segment, use_reentrant=False)
        else:
            output, state = _run_chunks(state, *segment)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs).flatten(0, 1)[:tokens], state


def _in_chunks(tensor: Tensor, padding: int) -> Tensor:
    """Turn [tokens, heads, ...] into [chunks, heads, tokens of a chunk, ...]."""
    padded = pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, padding))
    return padded.unflatten(0, (-1, CHUNK_TOKENS)).transpose(1, 2)  # type: ignore[no-any-return]


def _widened(inputs: DeltaInputs) -> DeltaInputs:
    """Return the inputs in fp32, with a scaled query and a key for each value head. The heads are axis 1."""
    query, key, value, log_decay, beta = (
        tensor.to(torch.float32, memory_format=torch.contiguous_format) for tensor in inputs
    )
    query, key = (tensor.repeat_interleave(value.shape[1] // key.shape[1], 1) for tensor in (query, key))
    return DeltaInputs(query * query.shape[-1] ** -0.5, key, value, log_decay, beta)


def _run_chunks(state: Tensor, *columns: Tensor) -> tuple[Tensor, Tensor]:
    """Run the delta rule from `state` on some chunks, and return their outputs and the state after them.

    The columns are the `DeltaInputs` in chunks, each token's sequence, and whether the chunk before ended in
    that sequence. A chunk changes the state by a linear map. All chunks' maps are found at once, so the loop
    over the chunks needs only one operation for each.
    """
    *inputs, index, continues = columns
    query, key, value, log_decay, beta = _widened(DeltaInputs(*inputs))

    # These are the decays from one token of a chunk to a later one, from the chunk's start, and to its end.
    # A decay across the start of a sequence is 0.
    total = log_decay.cumsum(-1)
    is_earlier = (index[..., :, None] == index[..., None, :]).tril()
    between = (total[..., :, None] - total[..., None, :]).masked_fill(~is_earlier, -torch.inf).exp()
    from_start = (total.exp() * continues)[..., None]
    to_end = between[..., -1, :, None]

    # Each token adds `writes - erasures @ state` under its key, where `state` is that at the chunk's start.
    # Both depend on what earlier tokens added, which gives a triangular system of equations.
    weighted_key = beta[..., None] * key
    system = weighted_key @ key.mT * between
    right_sides = torch.cat((beta[..., None] * value, weighted_key * from_start), -1)
    solution = torch.linalg.solve_triangular(system, right_sides, upper=False, unitriangular=True)
    writes, erasures = solution.split((value.shape[-1], key.shape[-1]), -1)

    keys_at_end = (key * to_end).mT
    identity = torch.eye(key.shape[-1], device=key.device)
    transitions = from_start[..., -1:, :] * identity - keys_at_end @ erasures
    states = _Scan.apply(state, transitions, keys_at_end @ writes)  # type: ignore[no-untyped-call]

    at_start = states[:-1]
    output = (query * from_start) @ at_start + (query @ key.mT * between) @ (writes - erasures @ at_start)
    return output.to(inputs[0].dtype), states[-1].clone()


class _Scan(torch.autograd.Function):
    """Returns a state and all that follow it, where each is `transition @ state + addition` of the last.

    Autograd's own backward pass would take several operations for each state, where this takes one.
    """

    @staticmethod
    def forward(ctx: Any, state: Tensor, transitions: Tensor, additions: Tensor) -> Tensor:
        states = torch.cat((state[None], additions))  # [chunks + 1, heads, key depth, value depth]
        for transition, (before, after) in zip(transitions.unbind(), pairwise(states.unbind()), strict=True):
            after.baddbmm_(transition, before)
        ctx.save_for_backward(transitions, states)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        transitions, states = ctx.saved_tensors
        grads = grad.clone()
        steps = list(zip(transitions.mT.unbind(), pairwise(grads.unbind()), strict=True))
        for transposed, (before, after) in reversed(steps):
            before.baddbmm_(transposed, after)
        return grads[0], grads[1:] @ states[:-1].mT, grads[1:]
