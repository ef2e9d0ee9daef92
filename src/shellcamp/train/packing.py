"""Pack examples into micro-batches in which a shared prefix is there once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shellcamp.core.records import Example
from shellcamp.engine.attention import Slots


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


def pack(examples: Sequence[Example], tokens: int, *, tree: bool) -> Iterator[Pack]:
    """Packs of up to `tokens`. A longer example, or any without `tree`, gets a pack of its own."""
    current = Pack()
    previous: tuple[int, ...] = ()
    path: Slots = np.empty(0, np.int64)
    # Sorted, each example shares the most with the one before it.
    for inputs, example in sorted(
        filter(lambda pair: pair[0], map(_inputs, examples)), key=lambda pair: pair[0]
    ):
        shared = _common_length(previous, inputs)
        if current.ids and (not tree or len(current.ids) + len(inputs) - shared > tokens):
            yield current
            current, shared = Pack(), 0
        start = len(current.ids)
        current.ids += inputs[shared:]
        path = np.concatenate((path[:shared], np.arange(start, len(current.ids))))
        current.paths += [path[: end + 1] for end in range(shared, len(path))]
        for position in _trained(example):
            current.rows.append(int(path[position - 1]))
            current.targets.append(example.ids[position])
            current.weights.append(example.weights[position])
            current.logprobs.append(example.logprobs[position])
            current.echo.append(example.echo[position] if example.echo else 0.0)
        previous = inputs
    if current.ids:
        yield current


def _trained(example: Example) -> list[int]:
    pairs = zip(example.weights, example.echo or example.weights, strict=True)
    return [position for position, (weight, echo) in enumerate(pairs) if weight or echo]


def _inputs(example: Example) -> tuple[tuple[int, ...], Example]:
    """The model need not see the last trained token, nor anything after it."""
    return example.ids[: max(_trained(example), default=0)], example


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
