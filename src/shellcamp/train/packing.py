"""Divide a batch into micro-batches, and pack each one as a prefix tree.

The usual micro-batch pads its sequences, or lays them end to end. But the rollouts of a group share their
prompt, and often the start of a reply. Here a shared prefix is in the micro-batch once, and the network
attends along the tree (see `engine/attention.py`). The gradient is the same.

A network with recurrent layers cannot share a prefix, so its sequences do lie end to end.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shellcamp.core.errors import ShellcampError
from shellcamp.core.records import Example
from shellcamp.engine.attention import Slots
from shellcamp.engine.loading import Packing

MicroBatches = list[list[Example]]
"""The micro-batches of one rank."""


@dataclass
class PackedBatch:
    """A prefix tree as one depth-first row of tokens, and the predictions to train on it.

    `ids` and `paths` have an entry for each token. The other lists have one for each prediction.
    """

    ids: list[int] = field(default_factory=list)
    paths: list[Slots] = field(default_factory=list)
    """For each token, the indices in `ids` of its ancestors in the tree and of itself."""
    rows: list[int] = field(default_factory=list)
    """The index of the token that makes the prediction. Several examples may predict from the same token."""
    targets: list[int] = field(default_factory=list)
    """The id that is to be predicted."""
    weights: list[float] = field(default_factory=list)
    """The target's weight in the loss, which in RL is its rollout's advantage."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-prob of the target."""
    echo: list[float] = field(default_factory=list)
    """The target's weight in the cross-entropy on what the environment wrote (`rl.echo`)."""
    filler: int = 0
    """The number of tokens at the row's end that belong to no example."""

    def extend(self, prefix: Slots, ids: Sequence[int]) -> Slots:
        """Add tokens that continue the path `prefix`, and return the path of the last one."""
        path = np.concatenate((prefix, np.arange(len(self.ids), len(self.ids) + len(ids))))
        self.ids += ids
        self.paths += [path[:end] for end in range(len(prefix) + 1, len(path) + 1)]
        return path

    @property
    def branches(self) -> bool:
        """Whether the row is more than one plain sequence."""
        return len(self.paths[-1]) < len(self.ids)


class _SortedExample(NamedTuple):
    example: Example
    length: int
    """The number of its input tokens."""
    shared: int
    """How many of those it shares with the example before it."""


@dataclass
class _MicroBatch:
    examples: list[Example]
    tokens: int
    """The number of tokens once it is packed."""


def split_batch(
    examples: Sequence[Example], tokens: int, packing: Packing, ranks: int = 1
) -> list[MicroBatches]:
    """Divide examples into micro-batches of up to `tokens` packed tokens, and return those of each rank.

    An example that is longer than `tokens` is alone in its micro-batch.

    `ranks` is the number of the learner's processes. They wait for each other at every layer, so all get the
    same number of micro-batches, and those that run at the same time are of like size.
    """
    ordered = _sort_by_prefix(examples)
    if not ordered:
        raise ShellcampError("the batch has no token to train on")
    if packing != "tree":
        ordered = [example._replace(shared=0) for example in ordered]
    batches = _cut(ordered, 0 if packing == "alone" else tokens)
    if packing != "alone" and len(batches) % ranks:
        # Some ranks would idle in the last round, so look for the lowest limit that adds no further round.
        most_batches = math.ceil(len(batches) / ranks) * ranks
        limit = bisect_left(range(tokens), True, key=lambda limit: len(_cut(ordered, limit)) <= most_batches)
        batches = _cut(ordered, limit)
    return _assign_to_ranks(batches, ranks)


def _sort_by_prefix(examples: Sequence[Example]) -> list[_SortedExample]:
    """Sort the examples that train anything by their ids, so each shares the most with the one before."""
    pairs = [(_input_ids(example), example) for example in examples]
    pairs.sort(key=lambda pair: pair[0])
    ordered = []
    previous: tuple[int, ...] = ()
    for inputs, example in pairs:
        if inputs:
            ordered.append(_SortedExample(example, len(inputs), _common_prefix_length(previous, inputs)))
            previous = inputs
    return ordered


def _cut(ordered: Sequence[_SortedExample], limit: int) -> list[_MicroBatch]:
    """Fill one micro-batch after another with up to `limit` packed tokens."""
    batches: list[_MicroBatch] = []
    for example, length, shared in ordered:
        if batches and batches[-1].tokens + length - shared <= limit:
            batches[-1].examples.append(example)
            batches[-1].tokens += length - shared
        else:
            batches.append(_MicroBatch([example], length))
    return batches


def _assign_to_ranks(batches: list[_MicroBatch], ranks: int) -> list[MicroBatches]:
    """Hand out micro-batches in rounds. A round's largest goes to the rank with the fewest tokens."""
    batches = sorted(batches, key=lambda batch: -batch.tokens)
    while len(batches) % ranks:
        batches.append(_MicroBatch([], 0))
    assigned: list[MicroBatches] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(batches), ranks):
        idlest_first = sorted(range(ranks), key=lambda rank: loads[rank])
        for rank, batch in zip(idlest_first, batches[start : start + ranks], strict=True):
            assigned[rank].append(batch.examples)
            loads[rank] += batch.tokens
    return assigned


def pack(examples: Sequence[Example], packing: Packing, multiple: int = 1) -> PackedBatch:
    """Pack one micro-batch from `split_batch`, whose examples are sorted.

    The last sequence is lengthened until the row's length is a `multiple`, so that ranks can share it evenly.
    An empty micro-batch gets such filler too, so that its rank still takes part in every layer.
    """
    packed = PackedBatch()
    previous: tuple[int, ...] = ()
    indices: Slots = np.empty(0, np.int64)  # These say where in the row the example's input tokens lie.
    for example in examples:
        trained = _trained_positions(example)
        inputs = example.ids[: trained[-1]]
        shared = _common_prefix_length(previous, inputs) if packing == "tree" else 0
        indices = packed.extend(indices[:shared], inputs[shared:])
        packed.rows += indices[np.array(trained) - 1].tolist()
        packed.targets += [example.ids[position] for position in trained]
        packed.weights += [example.weights[position] for position in trained]
        packed.logprobs += [example.logprobs[position] for position in trained]
        packed.echo += (
            [example.echo[position] for position in trained] if example.echo else [0.0] * len(trained)
        )
        previous = inputs
    packed.filler = -len(packed.ids) % multiple if examples else multiple
    packed.extend(indices, [0] * packed.filler)
    return packed


def _trained_positions(example: Example) -> list[int]:
    """Return the positions of the tokens that have a weight, in the loss or in the echo."""
    echoes = example.echo or (0.0,) * len(example.weights)
    pairs = zip(example.weights, echoes, strict=True)
    return [position for position, (weight, echo) in enumerate(pairs) if weight or echo]


def _input_ids(example: Example) -> tuple[int, ...]:
    """Return the ids that the model must see, which are those before the last trained token."""
    for position in reversed(range(len(example.ids))):
        if example.weights[position] or (example.echo and example.echo[position]):
            return example.ids[:position]
    return ()


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
