"""Learn which tasks lie at the edge of a model's ability, from the groups that RL has rolled out so far.

A group is the rollouts on one task. It is flat if they all fail or all pass. Two logistic regressions predict
those two events from a task's *features*: its family, and each label in its metadata, such as `tier = 2`. So
one group tells something about all tasks that share a feature with its own, which matters where no task is
met twice. Predicting the pass rate would not do: a family whose tasks are half impossible and half trivial
has a pass rate of 0.5, and only flat groups. A task's own groups then correct that prediction, as a moving
average in which each new group gets half the weight.

The regressions are Bayesian and online, as the Glicko ratings of chess players are. Each feature's weight has
a mean and a variance. An uncertain weight moves a long way at its first group, and none becomes so certain
that it could not follow a model that improves.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from shellcamp.core.task import Task

_FIRST_VARIANCE = 4.0
"""The variance of a weight before any group, in squared logits."""
_DRIFT = 0.01
"""The share of its first variance that a weight regains with each of its groups."""

Feature = tuple[str, str]
"""The sort of a feature, such as "family", and its name."""


def features_of(tasks: Sequence[Task]) -> dict[str, list[Feature]]:
    """Return the features of each task, by its name.

    A family or a label that only one task has, or that all have, tells no more than the other features.
    """
    described = {task.name: [("family", task.family), *dict.fromkeys(_labels(task))] for task in tasks}
    counts = Counter(feature for features in described.values() for feature in features)
    return {
        name: [("all", ""), *(shared for shared in features if 1 < counts[shared] < len(tasks))]
        for name, features in described.items()
    }


def _labels(task: Task) -> Iterator[Feature]:
    """Yield each value of a task's metadata that is a word or a number, or an item of a list of those."""
    for key, value in sorted(task.metadata.items()):
        for item in value if isinstance(value, list) else [value]:
            if key != "family" and isinstance(item, str | int | float):
                yield "label", f"{key}={item}"


def chances_of_signal(
    features: Mapping[str, Sequence[Feature]], rates: Iterable[tuple[str, float]]
) -> dict[str, float]:
    """Estimate, for each task by its name, the chance that its next group both passes and fails.

    `rates` has the task's name and the pass rate of each past group, oldest first.
    """
    all_fail, all_pass = _OnlineRegression(), _OnlineRegression()
    own_rates: dict[str, list[float]] = defaultdict(list)
    for name, rate in rates:
        if name in features:
            own_rates[name].append(rate)
            all_fail.learn(features[name], happened=rate == 0)
            if rate > 0:  # This one predicts only the groups in which something passes.
                all_pass.learn(features[name], happened=rate == 1)
    chances = {}
    for name, own in features.items():
        chance = (1 - all_fail.chance(own)) * (1 - all_pass.chance(own))
        for rate in own_rates[name]:
            chance = (chance + (0 < rate < 1)) / 2
        chances[name] = chance
    return chances


class _OnlineRegression:
    """A logistic regression with an independent normal belief about the weight of each feature."""

    def __init__(self) -> None:
        self._means: dict[Feature, float] = {}
        self._variances: dict[Feature, float] = {}

    def chance(self, features: Sequence[Feature]) -> float:
        """Return the chance of the event. The less is known of the features, the nearer it is to a half."""
        logit = sum(self._means.get(feature, 0.0) for feature in features)
        variance = sum(map(self._variance, features))
        return (1 + math.tanh(logit / math.sqrt(1 + math.pi * variance / 8) / 2)) / 2

    def learn(self, features: Sequence[Feature], *, happened: bool) -> None:
        """Take one observation into account, with the update of an extended Kalman filter."""
        chance = self.chance(features)
        slope = chance * (1 - chance)
        damping = 1 + slope * sum(map(self._variance, features))
        for feature in features:
            variance = self._variance(feature)
            gain = variance / damping
            self._means[feature] = self._means.get(feature, 0.0) + gain * (happened - chance)
            remaining = variance * (1 - gain * slope)
            self._variances[feature] = min(_FIRST_VARIANCE, remaining + _DRIFT * _FIRST_VARIANCE)

    def _variance(self, feature: Feature) -> float:
        return self._variances.get(feature, _FIRST_VARIANCE)
