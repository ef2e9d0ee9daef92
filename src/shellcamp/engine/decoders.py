"""Compute the next token's logits for the sampler's running requests.

`TreeDecoder` has no separate phases for prompts and for decoding. Each step computes the nodes of the prefix
tree that still lack their keys and values, whether they come from a prompt or were just sampled.
`FlatDecoder` serves the architectures for which a tree would not be exact.

In the prefix tree (`prefix_tree.py`), each node is one token, and a branch is one request. A slot is a node's
place in the cache. A step is one forward pass, and a tile is a run of tokens that attend together
(`attention.py`).
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from shellcamp.engine.attention import LARGEST_TILE, AttentionPlan, Slots, TiledAttention
from shellcamp.engine.cuda_graphs import CudaGraphs, round_to_bucket
from shellcamp.engine.fused import FusedBody
from shellcamp.engine.hybrid_cache import HybridCache, hybrid_forward
from shellcamp.engine.joined import MakeLinear, MappedLinear, MergedLinear, SharedLinear
from shellcamp.engine.loading import is_hybrid, is_large
from shellcamp.engine.prefix_tree import Branch, PrefixTree, TokenNode
from shellcamp.engine.split_attention import SplitAttention

S = TypeVar("S")

STEP_TOKENS = 1024
"""The most tokens in a step of the tree decoder. This bounds memory, and how long a prompt delays others."""
_DECODING_TILE = 8
"""The number of tokens in a tile on a GPU, while each request adds only a few."""
_MOST_GRAPH_TOKENS = 256
"""The most tokens in a step that is replayed as a CUDA graph."""
_FEWEST_GRAPH_KEYS = 256
"""The least number of keys to which the tiles of a replayed step are padded."""

_TokenInput = tuple[int, int, int]
"""The id, the slot and the position of a token that is to be computed."""


class Decoder(Protocol[S]):
    """Runs the model on a changing set of sequences. `S` is the decoder's own handle for one of them."""

    computed: int
    """The number of tokens that the model has been run on."""

    def open(self, prompt: Sequence[int], max_length: int) -> S | None:
        """Start a sequence that may grow to `max_length` tokens, or return None if there is no room yet."""

    def step(self, sequences: Sequence[S]) -> tuple[Tensor, list[int | None]]:
        """Return logits as [rows, vocabulary], and each sequence's row.

        Equal sequences may share a row. A sequence whose prompt is still being fed has None.
        """

    def grow(self, sequence: S, token: int, /) -> None:
        """Append a sampled token, which the next step feeds to the model."""

    def close(self, sequence: S, /) -> None:
        """End a sequence, and release its room."""

    def refresh(self) -> None:
        """Take up the network's changed weights. No later sequence uses what the old weights cached."""


class TreeDecoder(PrefixTree):
    """A `Decoder` that computes each distinct prefix once, whichever turn or rollout it belongs to."""

    def __init__(self, network: Any, capacity: int, idle_capacity: int, *, is_mapped: bool = False) -> None:
        super().__init__(capacity, idle_capacity)
        self._network = network
        self._body = FusedBody(network, MappedLinear if is_mapped else _fastest_linear(network))
        self._head = MergedLinear(network, "lm_head")
        layers = network.base_model.layers
        # [layers, slots, 2 * key heads, depth]. The last slot takes what padding writes.
        shape = (
            len(layers),
            capacity + 1,
            2 * network.config.num_key_value_heads,
            layers[0].self_attn.head_dim,
        )
        self._pool = torch.empty(shape, dtype=network.dtype, device=network.device)
        # Routing tokens to experts may need a result on the CPU, which a CUDA graph cannot wait for.
        self._graphs = CudaGraphs(network.device) if self._pool.is_cuda and self._body.is_dense else None
        # Each slot keeps its last hidden state, so a request that comes late to it needs only the head.
        self._hidden = torch.empty(
            capacity + 1, network.config.hidden_size, dtype=network.dtype, device=network.device
        )
        self.computed = 0

    def refresh(self) -> None:
        self._head.refresh()
        if self._body.refresh() and self._graphs:
            self._graphs = CudaGraphs(self._pool.device)
        self.invalidate()

    def step(self, sequences: Sequence[Branch]) -> tuple[Tensor, list[int | None]]:
        work: dict[TokenNode, tuple[int, Branch]] = {}
        for branch in sorted(sequences, key=lambda branch: branch.tokens):  # This order is depth-first.
            for position, node in branch.uncomputed():
                if len(work) < STEP_TOKENS:
                    work.setdefault(node, (position, branch))
        if work:
            self._compute(work)
        row_of_slot: dict[int, int] = {}
        rows: list[int | None] = []
        for branch in sequences:
            if branch.tip.computed:
                rows.append(row_of_slot.setdefault(branch.tip.slot, len(row_of_slot)))
            else:
                rows.append(None)
        if not row_of_slot:
            return torch.empty(0, 0), rows
        return self._head.in_fp32(self._hidden[list(row_of_slot)]), rows

    def _compute(self, work: dict[TokenNode, tuple[int, Branch]]) -> None:
        """Run the model on these nodes, each of which comes with its position and a branch that it is on."""
        inputs = [(node.token, node.slot, position) for node, (position, _) in work.items()]
        paths = [branch.slots[: position + 1] for position, branch in work.values()]
        per_branch = len(work) // len({branch for _, branch in work.values()})
        if self._graphs and per_branch <= _DECODING_TILE and len(work) <= _MOST_GRAPH_TOKENS:
            self._replay(self._graphs, inputs, paths)
        elif not self._hidden.is_cuda:
            self._forward(self._to_columns(inputs), SplitAttention.plan(paths, self._network))
        else:
            # Along one long prompt every tile would gather the same keys again, so tiles grow with it.
            longest = max(map(len, paths))
            size = max(_DECODING_TILE, min(LARGEST_TILE, longest // 16, per_branch))
            self._forward(self._to_columns(inputs), TiledAttention.plan(paths, size, self._network))
        for node in work:
            node.computed = True
        self.computed += len(work)

    def _to_columns(self, inputs: list[_TokenInput]) -> Tensor:
        """Return the ids, the slots and the positions as one tensor of [3, tokens]."""
        return torch.tensor(inputs, device=self._hidden.device).T.contiguous()

    def _forward(self, columns: Tensor, plan: AttentionPlan) -> None:
        ids, slots, positions = columns

        def attend(layer: int, query: Tensor, new_kv: Tensor, scale: float) -> Tensor:
            return plan.attend(query, self._pool[layer].index_copy_(0, slots, new_kv), scale)

        self._hidden[slots] = self._body(ids, positions, attend)

    def _replay(self, graphs: CudaGraphs, inputs: list[_TokenInput], paths: list[Slots]) -> None:
        """Pad the step to one of a few shapes, and run the CUDA graph of that shape."""
        tiles = round_to_bucket(math.ceil(len(inputs) / _DECODING_TILE))
        padding = tiles * _DECODING_TILE - len(inputs)
        # A padding token writes to the pool's spare slot, and attends to a single real token.
        inputs = inputs + [(0, self.capacity, 0)] * padding
        paths = paths + [paths[-1][:1]] * padding

        def round_width(width: int) -> int:
            return round_to_bucket(max(width, _FEWEST_GRAPH_KEYS))

        def forward(columns: Tensor, keys: Tensor, bias: Tensor) -> None:
            self._forward(columns, TiledAttention(keys, bias, _DECODING_TILE))

        plan = TiledAttention.plan(paths, _DECODING_TILE, self._network, round_width)
        graphs.run(forward, self._to_columns(inputs), plan.keys, plan.bias)


def _fastest_linear(network: Any) -> MakeLinear:
    """Choose between sampling from the learner's frozen weights, and from a copy with the adapter in it.

    A small model in fp32 gets the copy, which is exact and spares each step the adapter's products.
    """
    is_frozen = not network.get_input_embeddings().weight.requires_grad
    is_cheap_to_merge = network.dtype == torch.float32 and not is_large(network.config)
    shares_weights = is_frozen and network.device.type == "cpu" and not is_cheap_to_merge
    return SharedLinear if shares_weights else MergedLinear


@dataclass(eq=False)
class _FlatSequence:
    """One request of the flat decoder."""

    unfed: list[int]
    """The tokens that the model has not seen yet."""
    cache: Any = None
    """A `HybridCache` for Qwen3.5, and otherwise whatever transformers returned as the cache."""


class FlatDecoder:
    """A `Decoder` in which each request has a cache of its own.

    Each also has a forward pass of its own, except that Qwen3.5's requests decode as one batch.
    """

    def __init__(self, network: Any, capacity: int) -> None:
        self._network = network
        self._capacity = capacity
        self._is_hybrid = is_hybrid(network)
        self._reserved: dict[_FlatSequence, int] = {}
        self._cache_name = _name_of_cache(network)
        # A model's own code may lack this option, and then computes the logits of every position.
        takes_option = "logits_to_keep" in inspect.signature(network.forward).parameters
        self._last_only = {"logits_to_keep": 1} if takes_option else {}
        self.computed = 0

    def open(self, prompt: Sequence[int], max_length: int) -> _FlatSequence | None:
        if sum(self._reserved.values()) + max_length > self._capacity:
            return None
        sequence = _FlatSequence(list(prompt), HybridCache(max_length) if self._is_hybrid else None)
        self._reserved[sequence] = max_length
        return sequence

    def step(self, sequences: Sequence[_FlatSequence]) -> tuple[Tensor, list[int | None]]:
        self.computed += sum(len(sequence.unfed) for sequence in sequences)
        logits = self._hybrid_logits(sequences) if self._is_hybrid else self._logits_one_by_one(sequences)
        for sequence in sequences:
            sequence.unfed = []
        return logits, list(range(len(sequences)))

    def _hybrid_logits(self, sequences: Sequence[_FlatSequence]) -> Tensor:
        """Feed the sequences that are decoding as one batch, and each new prompt alone."""
        decoding = [sequence for sequence in sequences if sequence.cache.length]
        batches = [decoding] if decoding else []
        batches += [[sequence] for sequence in sequences if not sequence.cache.length]
        hidden: dict[_FlatSequence, Tensor] = {}
        for batch in batches:
            ids = [sequence.unfed for sequence in batch]
            states = hybrid_forward(self._network, ids, [sequence.cache for sequence in batch])
            hidden.update(zip(batch, states, strict=True))
        logits: Tensor = self._network.lm_head(torch.stack([hidden[sequence] for sequence in sequences]))
        return logits

    def _logits_one_by_one(self, sequences: Sequence[_FlatSequence]) -> Tensor:
        rows = []
        for sequence in sequences:
            ids = torch.tensor([sequence.unfed], device=self._network.device)
            cache = {self._cache_name: sequence.cache}
            output = self._network(input_ids=ids, use_cache=True, **self._last_only, **cache)
            sequence.cache = getattr(output, self._cache_name)
            rows.append(output.logits[0, -1].float())
        return torch.stack(rows)

    def grow(self, sequence: _FlatSequence, token: int) -> None:
        sequence.unfed.append(token)

    def close(self, sequence: _FlatSequence) -> None:
        del self._reserved[sequence]

    def refresh(self) -> None:
        """Do nothing, since the network is used as it is and requests share no cache."""


def _name_of_cache(network: Any) -> str:
    """Return what the network calls its cache, which depends on its architecture and on transformers."""
    parameters = inspect.signature(network.forward).parameters
    for name in ("cache", "cache_params"):
        if name in parameters:
            return name
    return "past_key_values"
