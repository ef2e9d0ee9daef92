"""Attention over a prefix tree. The sampler calls it directly, and transformers calls it for the learner.

Textbook attention takes a padded batch of sequences, each under a causal mask. Here the tokens of many
sequences form a tree, in which a shared prefix is there once. They come as one flat row in depth-first order,
and each token attends to its *path*: its ancestors and itself. A path is an array of *slots*, which are
indices into a pool of keys and values.

A plan is made once for each forward pass and then serves every layer. All plans compute the same thing:

- `TiledAttention` cuts the row into tiles. Neighbours have nearly the same ancestors, so each tile reads the
  union of its tokens' paths under a mask.
- `SplitAttention`, in `split_attention.py`, is the sampler's plan on a CPU.
- `BranchAttention` runs causal attention along each branch. The learner uses it for long sequences.
- `CausalAttention` serves a row that is one plain sequence.

PyTorch's fused kernel does the arithmetic, except in bf16 on a CPU. There two plain products through oneDNN
are about four times as fast.

In shapes, `heads` are the query heads, a `group` of which shares one key head, and `depth` is a head's size.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from shellcamp.engine.kernels import send
from shellcamp.engine.linear import cpu_has_bfloat16

Slots = NDArray[np.int64]
"""Indices into a pool of keys and values."""

TREE_ATTENTION = "shellcamp_tree"
"""The name under which transformers finds this module's attention."""
LARGEST_TILE = 256
"""The most tokens in a tile of the sampler."""
FEW_QUERIES = 256
"""The most tokens of a branch that attends under an explicit mask, and not with the causal kernel."""
_QUERY_CHUNK = 128
"""The number of queries that attend together along one sequence, where the fused kernel is not used."""
_MOST_KEPT_KEYS = 1024
"""With more keys than this, such a chunk's attention weights are computed again in the backward pass."""
WIDTH_MULTIPLE = 16
FEWEST_CUDNN_TOKENS = 4096
"""From this length on, a plain sequence gains more from cuDNN's kernel than the plan for its shape costs."""
_CUDNN_MULTIPLE = 1024
_HOPPER = (9, 0)
"""The compute capability of an H100."""
_OTHER_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionPlan(Protocol):
    """A way to compute attention for one row of tokens, whose paths it was made from."""

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        """Return the attention's output, which like `query` is [tokens, heads, depth].

        `kv` is [slots, 2 * key heads, depth], with the key heads first and then the value heads.
        """


def without_cudnn() -> AbstractContextManager[Any]:
    """Turn cuDNN's attention off. It builds a plan for each new shape, and here nearly every shape is new."""
    return sdpa_kernel(_OTHER_BACKENDS)


def _avoids_fused_kernel(query: Tensor) -> bool:
    return query.dtype == torch.bfloat16 and query.is_cpu and cpu_has_bfloat16()


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Attend under a `bias` of [batch, 1, rows, keys]. The other tensors are [batch, heads, rows, depth]."""
    if not _avoids_fused_kernel(query):
        return scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale)
    batch, heads, rows, _ = query.shape
    scores = bias.new_empty(batch * heads, rows, key.shape[2])
    scores.view(batch, heads, rows, -1).copy_(bias)
    scores.baddbmm_(query.flatten(0, 1), key.flatten(0, 1).mT, alpha=scale)
    return torch.bmm(scores.softmax(-1), value.flatten(0, 1)).view(query.shape)


def _attend_in_chunks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend causally from the last tokens of a sequence, a chunk at a time. See `causal_attention`."""

    def attend(chunk: Tensor, end: int) -> Tensor:
        _, heads, tokens, depth = chunk.shape
        bias = chunk.new_full((tokens, end), -torch.inf).triu_(end - tokens + 1)
        bias = bias.repeat(1, 1, heads // key.shape[1], 1)
        grouped = chunk.reshape(1, key.shape[1], -1, depth)  # [1, key heads, group * tokens, depth]
        return _masked_attention(grouped, key[:, :, :end], value[:, :, :end], bias, scale).view(chunk.shape)

    outputs = []
    end = key.shape[2] - query.shape[2]
    for chunk in query.split(_QUERY_CHUNK, 2):
        end += chunk.shape[2]
        if end > _MOST_KEPT_KEYS and torch.is_grad_enabled():
            outputs.append(checkpoint(attend, chunk, end, use_reentrant=False))
        else:
            outputs.append(attend(chunk, end))
    return torch.cat(outputs, 2)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend along one plain sequence, or from its last token alone. Neither case needs a mask.

    `query` and the result are [1, heads, tokens, depth]. `key` and `value` are [1, key heads, length, depth].
    """
    if _avoids_fused_kernel(query):
        return _attend_in_chunks(query, key, value, scale)
    if query.shape[2] == 1:
        return scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=True)
    if _suits_cudnn(query):
        return _attend_with_cudnn(query, key, value, scale)
    # With shared key heads, fp32 on a GPU would fall back to the kernel that builds a square of scores.
    key, value = _repeat_key_heads(key, value, query.shape[1])
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)


def _suits_cudnn(query: Tensor) -> bool:
    """Tell whether the sequence is long, and on a GPU for which PyTorch's flash kernel was not written."""
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and query.shape[2] >= FEWEST_CUDNN_TOKENS
        and torch.cuda.get_device_capability(query.device) >= _HOPPER
    )


def _attend_with_cudnn(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Pad the sequence's end so that cuDNN meets few lengths. No real token attends to that padding."""
    tokens = query.shape[2]
    if padding := -tokens % _CUDNN_MULTIPLE:
        query, key, value = (pad(tensor, (0, 0, 0, padding)) for tensor in (query, key, value))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_OTHER_BACKENDS], set_priority=True):
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output[:, :, :tokens] if padding else output


def _repeat_key_heads(key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    group = heads // key.shape[1]
    return key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)


def split_into_chains(paths: Sequence[Slots]) -> tuple[list[Slots], list[int]]:
    """Split the row into chains, which are runs of tokens in which each path extends the one before.

    Return each chain's last and longest path, and the index of each token's chain.
    """
    longest_paths: list[Slots] = []
    chain_of = []
    for path in paths:
        if longest_paths:
            previous = longest_paths[-1]
            # A slot stands for its whole prefix, so it is enough to compare one.
            if len(path) >= len(previous) and path[len(previous) - 1] == previous[-1]:
                longest_paths.pop()
        chain_of.append(len(longest_paths))
        longest_paths.append(path)
    return longest_paths, chain_of


def _distinct(slots: Slots) -> Slots:
    """Return what `np.unique` would, without the cost of its sort."""
    present = np.zeros(slots.max() + 1, bool)
    present[slots] = True
    return np.flatnonzero(present)


@dataclass(frozen=True)
class TiledAttention:
    """An `AttentionPlan` in which each tile of `size` neighbouring tokens reads `width` keys under a mask."""

    keys: Tensor
    """The slots that each tile reads, as [tiles * width]."""
    bias: Tensor
    """The mask, as [tiles, 1, group * size, width]. It is 0 for a key on a token's path, and else -inf."""
    size: int

    @staticmethod
    def plan(
        paths: Sequence[Slots], size: int, network: Any, round_width: Callable[[int], int] | None = None
    ) -> "TiledAttention":
        """Plan equal tiles of at most `size` tokens, for the row whose tokens have these `paths`.

        `network` gives the device, the dtype and the numbers of heads. `round_width` may round the number of
        keys in a tile up, so that a CUDA graph meets few shapes.
        """
        count = math.ceil(len(paths) / size)
        size = math.ceil(len(paths) / count)
        paths = list(paths) + [paths[-1]] * (count * size - len(paths))  # This fills the last tile.
        # Only each chain's longest path is read. Reading all would be quadratic in a prompt's length.
        tiles = [split_into_chains(paths[start : start + size]) for start in range(0, len(paths), size)]
        unions = [_distinct(np.concatenate(longest_paths)) for longest_paths, _ in tiles]
        width = math.ceil(max(map(len, unions)) / WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        if round_width:
            width = round_width(width)

        keys = np.empty((count, width), np.int64)
        # For each chain, this gives the position in its path of each key of its tile. A key that is not on
        # the path keeps a position beyond any length.
        chain_count = sum(len(longest_paths) for longest_paths, _ in tiles)
        key_positions = np.full((chain_count, width), np.iinfo(np.int32).max, np.int32)
        chain_of_token: list[int] = []
        first_chain = 0
        for tile, ((longest_paths, chain_of), slots) in enumerate(zip(tiles, unions, strict=True)):
            keys[tile] = slots[0]  # Padding repeats a slot in use, because an unwritten one may hold NaN.
            keys[tile, : len(slots)] = slots
            column_of = np.empty(slots[-1] + 1, np.int64)
            column_of[slots] = np.arange(len(slots))
            for chain, path in enumerate(longest_paths, first_chain):
                key_positions[chain, column_of[path]] = np.arange(len(path))
            chain_of_token += [first_chain + chain for chain in chain_of]
            first_chain += len(longest_paths)

        # A token sees the keys of its chain that lie within the length of its own path.
        device = network.device
        per_token = np.array([chain_of_token, list(map(len, paths))], np.int32)
        chains, lengths = torch.from_numpy(per_token).to(device)  # Each is [tiles * size].
        unseen = torch.from_numpy(key_positions).to(device).index_select(0, chains) >= lengths[:, None]
        bias = torch.zeros_like(unseen, dtype=network.dtype).masked_fill_(unseen, -torch.inf)
        group = network.config.num_attention_heads // network.config.num_key_value_heads
        bias = bias.view(count, 1, size, width).repeat(1, 1, group, 1)
        return TiledAttention(torch.from_numpy(keys.ravel()).to(device), bias, size)

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        tokens, heads, depth = query.shape
        count = len(self.bias)
        key_heads = kv.shape[1] // 2
        gathered = kv.index_select(0, self.keys).view(count, -1, 2 * key_heads, depth)
        key, value = gathered.transpose(1, 2).chunk(2, 1)  # [tiles, key heads, width, depth]
        if count * self.size > tokens:
            query = pad(query, (0, 0, 0, 0, 0, count * self.size - tokens))
        # Query heads that share a key head become more rows of it, so keys are not repeated. The query is
        # then [tiles, key heads, group * size, depth].
        query = query.unflatten(0, (count, self.size)).transpose(1, 2).reshape(count, key_heads, -1, depth)
        output = _masked_attention(query, key, value, self.bias, scale)
        # [tiles, size, key heads, group, depth]
        by_token: Tensor = output.unflatten(2, (-1, self.size)).permute(0, 3, 1, 2, 4)
        return by_token.reshape(-1, heads, depth)[:tokens]


class CausalAttention:
    """An `AttentionPlan` for a row that is one plain sequence, in which each token's slot is its position."""

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        key, value = kv.transpose(0, 1)[None].chunk(2, 1)  # [1, key heads, tokens, depth]
        return causal_attention(query.transpose(0, 1)[None], key, value, scale)[0].transpose(0, 1)


@dataclass(frozen=True)
class BranchAttention:
    """An `AttentionPlan` for a tree of long sequences, whose memory is linear in their length.

    A branch is a run of tokens that continue one another, so it is the end of one plain sequence.
    """

    sequences: list[Tensor]
    """For each branch, the slots of its whole sequence, from the root on."""
    sizes: list[int]
    """For each branch, the number of its own tokens."""

    @staticmethod
    def plan(paths: Sequence[Slots], device: torch.device) -> "BranchAttention":
        """Cut the row into its branches."""
        longest_paths, chain_of = split_into_chains(paths)
        sizes = torch.tensor(chain_of).bincount().tolist()
        return BranchAttention([send(path, device) for path in longest_paths], sizes)

    def attend(self, query: Tensor, kv: Tensor, scale: float) -> Tensor:
        outputs = []
        for own_query, slots in zip(query.split(self.sizes), self.sequences, strict=True):
            if len(slots) > 2 * len(own_query):
                # Many short branches would each keep a copy of their long prefix for the backward pass.
                outputs.append(checkpoint(_attend_branch, own_query, kv, slots, scale, use_reentrant=False))
            else:
                outputs.append(_attend_branch(own_query, kv, slots, scale))
        return torch.cat(outputs)


def _attend_branch(query: Tensor, kv: Tensor, slots: Tensor, scale: float) -> Tensor:
    """Attend from `query` [tokens, heads, depth], which are the last tokens of the sequence in `slots`."""
    tokens = len(query)
    prefix = len(slots) - tokens
    key, value = kv.index_select(0, slots).transpose(0, 1)[None].chunk(2, 1)  # [1, key heads, length, depth]
    query = query.transpose(0, 1)[None]  # [1, heads, tokens, depth]
    if _avoids_fused_kernel(query):
        output = _attend_in_chunks(query, key, value, scale)
    elif tokens <= min(FEW_QUERIES, prefix):
        seen = torch.ones(tokens, len(slots), dtype=torch.bool, device=query.device).tril(prefix)
        key, value = _repeat_key_heads(key, value, query.shape[1])
        output = scaled_dot_product_attention(query, key, value, attn_mask=seen, scale=scale)
    else:  # The fused causal kernels want a query for each key, so the prefix gets blank queries.
        output = causal_attention(pad(query, (0, 0, prefix, 0)), key, value, scale)[:, :, prefix:]
    return output[0].transpose(0, 1)


def _attend_for_transformers(
    module: Any,
    query: Tensor,  # [1, heads, tokens, depth]
    key: Tensor,  # [1, key heads, length, depth]
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    tree: AttentionPlan | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend by the plan that the model was called with as `tree`, or else along one plain sequence.

    Return the output as [1, tokens, heads, depth], and no attention weights.
    """
    if tree is None:
        if query.shape[2] not in (1, key.shape[2]):
            raise NotImplementedError("a cache is extended one token at a time")
        return causal_attention(query, key, value, scaling).transpose(1, 2), None
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return tree.attend(query, torch.cat((key, value), dim=1), scaling)[None], None


AttentionInterface.register(TREE_ATTENTION, _attend_for_transformers)
