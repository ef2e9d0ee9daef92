"""Compute a model's log-probs of the trained tokens of some examples, without a gradient.

A teacher and the policy with which RL began are scored in this way. The examples are packed as the learner
packs them (`packing.py`), so the prompt that a group of rollouts shares is computed once.
"""

from collections.abc import Sequence
from itertools import chain, islice

import torch
import torch.distributed as dist

from shellcamp.core.records import Example
from shellcamp.engine.head import Head
from shellcamp.train.packing import MicroBatches, PackedBatch
from shellcamp.train.predictions import run_body
from shellcamp.train.sharding import FsdpRoot

SCORED_TOKENS = 4096
"""The most packed tokens in one pass. No activations are kept, so this need not follow the learner's."""


@torch.no_grad()
def score(root: FsdpRoot, micro_batches: MicroBatches, temperature: float) -> list[float]:
    """Return the log-prob of each trained token in one rank's micro-batches, in their order there."""
    found: list[float] = []
    for examples in micro_batches:
        found += _score_micro_batch(root, root.pack(examples), temperature)
    root.release()
    return found


def _score_micro_batch(root: FsdpRoot, batch: PackedBatch, temperature: float) -> list[float]:
    hidden, chunks = run_body(root, batch)
    head = Head(root.network, temperature)
    logprobs = torch.zeros(len(batch.targets), device=hidden.device)
    for chunk in chunks:
        logprobs[chunk.predictions], _ = head(hidden[chunk.states].float(), chunk.rows, chunk.targets)
    if root.sequence_group.size > 1 and batch.targets:  # Each rank has scored its own tokens.
        dist.all_reduce(logprobs, group=root.sequence_group.processes)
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
            found[id(example)] = list(islice(remaining, example.trained_tokens))
    return [found.get(id(example), []) for example in examples]
