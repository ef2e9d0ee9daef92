"""Make training examples from rollouts, weight them, and keep many of them on disk.

An example is made of the ids that were recorded while sampling. Text is never encoded again, since that could
give other tokens than the model drew.
"""

import hashlib
import tempfile
from array import array
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

from shellcamp.core.records import Example, Rollout, Turn, path_to

_EPSILON = 1e-6
"""This keeps the division by a group's standard deviation finite when that is 0."""

PerToken = list[list[float]]
"""A number for each sampled token of a rollout, as one list for each turn."""


def to_examples(
    rollout: Rollout, weight: float | PerToken, echo: float = 0, skip: Collection[int] = ()
) -> list[Example]:
    """Return an example for each branch of a rollout, which is a chain of turns from a root to a leaf.

    A rollout has one branch, unless its agent rewrote its history. Each sampled token gets `weight`, or
    its own entry of that, in exactly one example. Likewise, each token that the environment added after a
    reply gets the weight `echo`, in a cross-entropy loss of its own. The turns whose indices are in `skip`
    are not trained on. A branch with nothing to train on is left out.
    """
    turns = rollout.turns
    per_token = weight if isinstance(weight, list) else [[weight] * len(turn.sampled_ids) for turn in turns]
    context_only = set(skip)
    examples = []
    for path in _branches(turns):
        ids: list[int] = []
        weights: list[float] = []
        logprobs: list[float] = []
        echoes: list[float] = []
        for index in path:
            turn = turns[index]
            is_trained = index not in context_only
            # A root turn's prompt is the instruction, and an aside's is the agent's request for a summary.
            # Neither is an answer of the environment.
            prompt_echo = echo if is_trained and turn.parent is not None and not turn.aside else 0.0
            prompt_length, reply_length = len(turn.prompt_ids), len(turn.sampled_ids)
            ids += turn.prompt_ids + turn.sampled_ids
            weights += [0.0] * prompt_length + (per_token[index] if is_trained else [0.0] * reply_length)
            logprobs += [0.0] * prompt_length + list(turn.logprobs or [0.0] * reply_length)
            echoes += [prompt_echo] * prompt_length + [0.0] * reply_length
        context_only.update(path)  # A later branch must not train the turns that it shares with this one.
        if any(weights) or any(echoes):
            examples.append(
                Example(tuple(ids), tuple(weights), tuple(logprobs), tuple(echoes if echo else ()))
            )
    return examples


def by_turn(rollout: Rollout, values: Iterable[float]) -> PerToken:
    """Sort a value for each trained token of `to_examples(rollout, 1)`, in their order there, into turns."""
    remaining = iter(values)
    found: PerToken = [[] for _ in rollout.turns]
    for index in dict.fromkeys(chain.from_iterable(_branches(rollout.turns))):
        found[index] = list(islice(remaining, len(rollout.turns[index].sampled_ids)))
    return found


def _branches(turns: Sequence[Turn]) -> list[list[int]]:
    """Return the indices of the turns from the root to each leaf."""
    parents = {turn.parent for turn in turns}
    return [path_to(turns, index) for index in range(len(turns)) if index not in parents]


def advantages(rewards: Sequence[float], *, normalise: bool) -> list[float]:
    """Return each reward less the group's mean, and with `normalise` divided by the standard deviation."""
    mean = sum(rewards) / len(rewards)
    centred = [reward - mean for reward in rewards]
    if not normalise:
        return centred
    deviation = (sum(value**2 for value in centred) / (len(rewards) - 1)) ** 0.5
    return [value / (deviation + _EPSILON) for value in centred]


class ExamplesOnDisk:
    """A supervised stage's examples on disk, since thousands of long ones would take many GB as objects.

    Each token takes four bytes. The file has no name, so it goes when its process ends.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._offsets = [0]  # Example N lies between the offsets N and N + 1.
        self._hash = hashlib.sha256()
        self.tokens = 0
        self.trained_tokens = 0

    def add(self, example: Example) -> None:
        """Append an example. Its weights become 0 or 1, since a trained token is simply stored as `~id`."""
        pairs = zip(example.ids, example.weights, strict=True)
        data = array("i", [~token if weight else token for token, weight in pairs]).tobytes()
        self._file.seek(self._offsets[-1])
        self._file.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        self._hash.update(hashlib.sha256(data).digest())
        self.tokens += len(example.ids)
        self.trained_tokens += example.trained_tokens

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        self._file.seek(self._offsets[index])
        stored = array("i", self._file.read(self._offsets[index + 1] - self._offsets[index]))
        ids = tuple(~token if token < 0 else token for token in stored)
        weights = tuple(1.0 if token < 0 else 0.0 for token in stored)
        return Example(ids, weights, (0.0,) * len(ids))

    @property
    def digest(self) -> str:
        """A digest of the examples and their order, by which a resumed stage recognises its data."""
        return self._hash.hexdigest()

    def close(self) -> None:
        """Close the file, which deletes it."""
        self._file.close()
