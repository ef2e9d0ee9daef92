"""Compute a model's log-probs of the trained tokens of some examples, without a gradient.

A teacher and the policy with which RL began are scored in this way. The examples are packed as the learner
packs them (`packing.py`), so the prompt that a group of rollouts shares is computed once.
"""

from collections.abc import Sequence
from itertools import chain, islice

import torch

from shellcamp.core.records import Example
from shellcamp.engine.head import Head
from shellcamp.train.objective import packed_hidden_states
from shellcamp.train.packing import MicroBatches, pack
from shellcamp.train.sharding import FsdpRoot

SCORED_TOKENS = 4096
"""The most packed tokens in one pass. No activations are kept, so this need not follow the learner's."""


@torch.no_grad()
def score(root: FsdpRoot, micro_batches: MicroBatches, temperature: float) -> list[float]:
    """Return the log-prob of each trained token in one rank's micro-batches, in their order there."""
    found: list[float] = []
    for examples in micro_batches:
        logprobs = _score_micro_batch(root, examples, temperature)
        if examples:  # An empty one runs only because every rank must take part in every layer.
            found += logprobs
    root.release()
    return found


def _score_micro_batch(root: FsdpRoot, examples: Sequence[Example], temperature: float) -> list[float]:
    batch = pack(examples)
    device = root.network.device
    # `rows` has each token that predicts anything once. `row_of` [predictions] points into it.
    rows, row_of = torch.tensor(batch.rows, device=device).unique(return_inverse=True)
    targets = torch.tensor(batch.targets, device=device)
    hidden = root(lambda: packed_hidden_states(root.network, batch, rows))  # [rows, hidden]
    head = Head(root.network, temperature)
    logprobs = torch.empty(len(targets), device=device)
    for index, chunk in enumerate(hidden.split(head.chunk_rows)):
        inside = row_of // head.chunk_rows == index
        logprobs[inside], _ = head(chunk.float(), row_of[inside] % head.chunk_rows, targets[inside])
    return logprobs.tolist()


def by_example(
    examples: Sequence[Example], per_rank: Sequence[MicroBatches], scores: Sequence[Sequence[float]]
) -> list[list[float]]:
    """Return the log-probs of each example's trained tokens, in the order of `examples`.

    `per_rank` is what `split_batch` made of the examples, and `scores` has what `score` gave on each rank.
    """
    found = {}
    for micro_batches, logprobs in zip(per_rank, scores, strict=True):
        remaining = iter(logprobs)
        for example in chain.from_iterable(micro_batches):
            found[id(example)] = list(islice(remaining, len(example.weights) - example.weights.count(0)))
    return [found.get(id(example), []) for example in examples]
