"""Rollouts to training examples. Only recorded ids are used, never text."""

from collections.abc import Collection, Sequence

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
