"""Two ways to get next-token logits for the running requests: over a prefix tree, or flat."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from shellcamp.engine.attention import LARGEST_TILE, Slots, Strips, Tiles
from shellcamp.engine.cuda_graphs import Graphs, bucket
from shellcamp.engine.fused import FusedNetwork
from shellcamp.engine.hybrid import Past, feed
from shellcamp.engine.loading import HYBRID
from shellcamp.engine.prefix_tree import Branch, Node, PrefixTree

S = TypeVar("S")
STEP_TOKENS = 1024  # Long prompts are fed in parts, which bounds memory and the others' wait.
_TILE = 8
_GRAPH_TOKENS, _GRAPH_WIDTH = 256, 256  # The most tokens in a replayed step, and its fewest keys.


class Decoder(Protocol[S]):
    computed: int
    """Tokens that the model has been run on."""

    def open(self, prompt: Sequence[int], longest: int) -> S | None:
        """None if there is no room yet."""

    def step(self, sequences: Sequence[S]) -> tuple[Tensor, list[int | None]]:
        """Rows of logits, and each sequence's row. One that is still being fed has none."""

    def grow(self, sequence: S, token: int, /) -> None: ...

    def close(self, sequence: S, /) -> None: ...

    def refresh(self) -> None:
        """The weights have changed."""


class TreeDecoder(PrefixTree):
    """Each distinct prefix is computed once, whichever turn or rollout it belongs to."""

    def __init__(self, network: Any, capacity: int) -> None:
        super().__init__(capacity)
        self._network, self._fused = network, FusedNetwork(network, capacity)
        # A request that comes late to a computed prefix then needs only the head.
        self._hidden = torch.empty(
            capacity + 1, network.config.hidden_size, dtype=network.dtype, device=network.device
        )
        self.computed = 0

    def refresh(self) -> None:
        self._fused.refresh()
        self.invalidate()

    def step(self, sequences: Sequence[Branch]) -> tuple[Tensor, list[int | None]]:
        work: dict[Node, tuple[int, Branch]] = {}
        for branch in sorted(sequences, key=lambda branch: branch.tokens):  # Depth-first order.
            for position, node in branch.uncomputed():
                if len(work) < STEP_TOKENS:
                    work.setdefault(node, (position, branch))
        if work:
            self._compute(work)
        rows: dict[int, int] = {}
        row_of = [
            rows.setdefault(each.tip.slot, len(rows)) if each.tip.computed else None for each in sequences
        ]
        if not rows:
            return torch.empty(0, 0), row_of
        return self._fused.head(self._hidden[list(rows)]).float(), row_of

    def _compute(self, work: dict[Node, tuple[int, Branch]]) -> None:
        table = [(node.token, node.slot, position) for node, (position, _) in work.items()]
        paths = [branch.slots[: position + 1] for position, branch in work.values()]
        per_branch = len(work) // len({branch for _, branch in work.values()})
        if self._fused.graphs and per_branch <= _TILE and len(work) <= _GRAPH_TOKENS:
            self._replay(self._fused.graphs, table, paths)
        elif not self._hidden.is_cuda:
            self._forward(self._columns(table), Strips.plan(paths, self._network))
        else:
            # Along one long prompt every tile would gather the same keys again.
            size = max(_TILE, min(LARGEST_TILE, max(map(len, paths)) // 16, per_branch))
            self._forward(self._columns(table), Tiles.plan(paths, size, self._network))
        for node in work:
            node.computed = True
        self.computed += len(work)

    def _columns(self, table: list[tuple[int, int, int]]) -> Tensor:
        return torch.tensor(table, device=self._hidden.device).T.contiguous()

    def _forward(self, columns: Tensor, tiles: Tiles | Strips) -> None:
        ids, slots, positions = columns
        self._hidden[slots] = self._fused(ids, positions, slots, tiles)

    def _replay(self, graphs: Graphs, table: list[tuple[int, int, int]], paths: list[Slots]) -> None:
        """Pads the step to one of a few shapes, each of which has a graph."""
        spare = bucket(-(-len(table) // _TILE)) * _TILE - len(table)
        paths = paths + [paths[-1][:1]] * spare
        tiles = Tiles.plan(paths, _TILE, self._network, lambda width: bucket(max(width, _GRAPH_WIDTH)))
        inputs = self._columns(table + [(0, self.capacity, 0)] * spare), tiles.keys, tiles.bias
        graphs.run(lambda columns, keys, bias: self._forward(columns, Tiles(keys, bias, _TILE)), *inputs)


@dataclass
class _Sequence:
    unfed: list[int]
    cache: Any = None


class FlatDecoder:
    """Each request has a cache of its own and, but for Qwen3.5's decoding, a forward pass of its own."""

    def __init__(self, network: Any, capacity: int) -> None:
        self._network, self._room = network, capacity
        self._hybrid = network.config.model_type == HYBRID
        self._reserved: dict[int, int] = {}
        # The name depends on the version of transformers, and on the architecture.
        arguments = inspect.signature(network.forward).parameters
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in arguments), "past_key_values"
        )
        self.computed = 0

    def open(self, prompt: Sequence[int], longest: int) -> _Sequence | None:
        if sum(self._reserved.values()) + longest > self._room:
            return None
        sequence = _Sequence(list(prompt), Past(longest) if self._hybrid else None)
        self._reserved[id(sequence)] = longest
        return sequence

    def step(self, sequences: Sequence[_Sequence]) -> tuple[Tensor, list[int | None]]:
        self.computed += sum(len(sequence.unfed) for sequence in sequences)
        logits = self._together(sequences) if self._hybrid else self._one_by_one(sequences)
        for sequence in sequences:
            sequence.unfed = []
        return logits, list(range(len(sequences)))

    def _together(self, sequences: Sequence[_Sequence]) -> Tensor:
        running = [each for each in sequences if each.cache.length]
        hidden: dict[int, Tensor] = {}
        for batch in filter(None, [running, *([each] for each in sequences if not each.cache.length)]):
            states = feed(self._network, [each.unfed for each in batch], [each.cache for each in batch])
            hidden.update(zip(map(id, batch), states, strict=True))
        logits: Tensor = self._network.lm_head(torch.stack([hidden[id(each)] for each in sequences]))
        return logits

    def _one_by_one(self, sequences: Sequence[_Sequence]) -> Tensor:
        rows = []
        for sequence in sequences:
            ids = torch.tensor([sequence.unfed], device=self._network.device)
            cache = {self._cache_name: sequence.cache}
            output = self._network(input_ids=ids, use_cache=True, logits_to_keep=1, **cache)
            sequence.cache = getattr(output, self._cache_name)
            rows.append(output.logits[0, -1].float())
        return torch.stack(rows)

    def grow(self, sequence: _Sequence, token: int) -> None:
        sequence.unfed.append(token)

    def close(self, sequence: _Sequence) -> None:
        del self._reserved[id(sequence)]

    def refresh(self) -> None:
        """The network is used as it is, and nothing is shared between requests."""
