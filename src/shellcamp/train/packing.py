"""Pack examples into micro-batches in which a shared prefix is there once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from shellcamp.core.errors import ShellcampError
from shellcamp.core.records import Example
from shellcamp.engine.attention import Slots

Share = list[list[Example]]
"""The micro-batches of one rank."""


@dataclass
class Pack:
    """A prefix tree as one depth-first row of tokens, and the predictions to train on it."""

    ids: list[int] = field(default_factory=list)
    paths: list[Slots] = field(default_factory=list)
    """For each token, the indices of its ancestors and itself."""
    rows: list[int] = field(default_factory=list)
    """For each prediction, the index of the token that makes it."""
    targets: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    echo: list[float] = field(default_factory=list)

    @property
    def branches(self) -> bool:
        return len(self.paths[-1]) < len(self.ids)


def deal(examples: Sequence[Example], tokens: int, *, tree: bool, ranks: int = 1) -> list[Share]:
    """Each rank's micro-batches of up to `tokens`. A longer example, or any without `tree`, is alone in one.

    Ranks meet at every layer, so all get the same number, and those of a turn are of like size.
    """
    # Sorted, each example shares the most with the one before it.
    pairs = sorted(filter(lambda pair: pair[0], map(_inputs, examples)), key=lambda pair: pair[0])
    if not pairs:
        raise ShellcampError("the batch has no token to train on")
    ordered = [
        (len(inputs), _common_length(pairs[index - 1][0], inputs) if index else 0, example)
        for index, (inputs, example) in enumerate(pairs)
    ]
    batches = _cut(ordered, tokens if tree else 0)
    if tree and len(batches) % ranks:  # Smaller ones, so that the last turn has work for every rank.
        wanted = -(-len(batches) // ranks) * ranks
        least = bisect_left(range(tokens), True, key=lambda limit: len(_cut(ordered, limit)) <= wanted)
        batches = _cut(ordered, least)
    batches.sort(key=lambda batch: -batch[0])
    batches += [(0, [])] * (-len(batches) % ranks)
    shares: list[Share] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(batches), ranks):
        idlest = sorted(range(ranks), key=loads.__getitem__)
        for rank, (size, batch) in zip(idlest, batches[start : start + ranks], strict=True):
            shares[rank].append(batch)
            loads[rank] += size
    return shares


def _cut(ordered: Sequence[tuple[int, int, Example]], tokens: int) -> list[tuple[int, list[Example]]]:
    """Takes each example with its length and what it shares with the one before. Gives sized batches."""
    sizes: list[int] = []
    batches: list[list[Example]] = []
    for length, shared, example in ordered:
        if batches and sizes[-1] + length - shared <= tokens:
            sizes[-1] += length - shared
            batches[-1].append(example)
        else:
            sizes.append(length)
            batches.append([example])
    return list(zip(sizes, batches, strict=True))


def pack(examples: Sequence[Example]) -> Pack:
    """Of one micro-batch from `deal`. An empty one gets a token of no weight, so that its rank takes part."""
    if not examples:
        return Pack([0], [np.zeros(1, np.int64)], [0], [0], [0.0], [0.0], [0.0])
    packed = Pack()
    previous: tuple[int, ...] = ()
    path: Slots = np.empty(0, np.int64)
    for inputs, example in map(_inputs, examples):
        shared, start = _common_length(previous, inputs), len(packed.ids)
        packed.ids += inputs[shared:]
        path = np.concatenate((path[:shared], np.arange(start, len(packed.ids))))
        packed.paths += [path[: end + 1] for end in range(shared, len(path))]
        for position in _trained(example):
            packed.rows.append(int(path[position - 1]))
            packed.targets.append(example.ids[position])
            packed.weights.append(example.weights[position])
            packed.logprobs.append(example.logprobs[position])
            packed.echo.append(example.echo[position] if example.echo else 0.0)
        previous = inputs
    return packed


def _trained(example: Example) -> list[int]:
    pairs = zip(example.weights, example.echo or example.weights, strict=True)
    return [position for position, (weight, echo) in enumerate(pairs) if weight or echo]


def _inputs(example: Example) -> tuple[tuple[int, ...], Example]:
    """The model need not see the last trained token, nor anything after it."""
    return example.ids[: max(_trained(example), default=0)], example


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
