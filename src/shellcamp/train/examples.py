"""Rollouts to training examples. Only recorded ids are used, never text."""

import hashlib
import tempfile
from array import array
from collections.abc import Collection, Sequence
from pathlib import Path

from shellcamp.core.records import Example, Rollout, path_to


def to_examples(
    rollout: Rollout, weight: float, echo: float = 0, skip: Collection[int] = ()
) -> list[Example]:
    """One example for each branch. Each sampled token gets `weight` in exactly one of them.

    Likewise, each token that the environment added after a reply gets `echo`. The turns whose indices are in
    `skip` are only context.
    """
    turns = rollout.turns
    parents = {turn.parent for turn in turns}
    trained = set(skip)
    examples = []
    for leaf in (index for index in range(len(turns)) if index not in parents):
        path = path_to(turns, leaf)
        ids: list[int] = []
        weights: list[float] = []
        logprobs: list[float] = []
        observed: list[float] = []
        for index in path:
            turn = turns[index]
            context, written = [0.0] * len(turn.prompt_ids), len(turn.sampled_ids)
            ids += turn.prompt_ids + turn.sampled_ids
            weights += context + [0.0 if index in trained else weight] * written
            logprobs += context + list(turn.logprobs or [0.0] * written)
            seen = 0.0 if index in trained or turn.parent is None else echo
            observed += [seen] * len(context) + [0.0] * written
        trained.update(path)
        if any(weights) or any(observed):
            examples.append(
                Example(tuple(ids), tuple(weights), tuple(logprobs), tuple(observed if echo else ()))
            )
    return examples


def advantages(rewards: Sequence[float], *, normalise: bool) -> list[float]:
    """Each reward less the group's mean; with `normalise`, over the group's standard deviation."""
    mean = sum(rewards) / len(rewards)
    centred = [reward - mean for reward in rewards]
    scale = (sum(value**2 for value in centred) / (len(rewards) - 1)) ** 0.5 + 1e-6 if normalise else 1.0
    return [value / scale for value in centred]


class ExampleFile:
    """Four bytes for each token, in a file without a name, which goes when its process ends."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._ends, self._hash = [0], hashlib.sha256()
        self.tokens = self.trained_tokens = 0

    def add(self, example: Example) -> None:
        """Only whether a token has weight is kept, as the sign of its id."""
        pairs = zip(example.ids, example.weights, strict=True)
        data = array("i", [~token if weight else token for token, weight in pairs]).tobytes()
        self._file.seek(self._ends[-1])
        self._file.write(data)
        self._ends.append(self._ends[-1] + len(data))
        self._hash.update(hashlib.sha256(data).digest())
        self.tokens += len(example.ids)
        self.trained_tokens += len(example.ids) - example.weights.count(0)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Example:
        self._file.seek(self._ends[index])
        signed = array("i", self._file.read(self._ends[index + 1] - self._ends[index]))
        ids = tuple(~token if token < 0 else token for token in signed)
        return Example(ids, tuple(1.0 if token < 0 else 0.0 for token in signed), (0.0,) * len(ids))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def close(self) -> None:
        self._file.close()
