"""The record of a rollout's training reward with its terms, and the metrics of many such records.

The terms come from the task, from the rubric's weighted parts, and from the judge, which is a model that
scores the agent's behaviour.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from shellcamp.core.records import Key
from shellcamp.core.task import Record
from shellcamp.rewards.judge import BehaviourJudgement
from shellcamp.rewards.rubric import PartScore


class Payment(Record):
    """A rollout's training reward, with the terms that add up to it."""

    key: Key
    earned: float
    """The task's reward: `Rollout.reward`, or what `rl.reward` makes of the rollout."""
    parts: dict[str, PartScore] = {}
    """The parts of the rubric by name, if the recipe has one."""
    forfeited: bool = False
    """Whether `rl.tampered` or `rl.unsubmitted` took the reward away. Penalties stand even then."""
    judgement: BehaviourJudgement | None = None
    bonus: float = 0
    """What the judge's marks added."""
    length_penalty: float = 0
    total: float
    """The reward from which the advantage is computed."""


def bonuses(judgements: Sequence[BehaviourJudgement], solved: Sequence[bool], alpha: float) -> list[float]:
    """Return the judge's bonus for each rollout of a group, which is `alpha` times its mean score.

    Only a rollout whose entry in `solved` is true gets a bonus. A rollout is not to blame if the judge failed
    on it, so it gets the mean of the other solved ones.
    """
    outcomes = list(zip(judgements, solved, strict=True))
    means = [judgement.mean for judgement, is_solved in outcomes if is_solved and judgement.mean is not None]
    usual = fmean(means) if means else 0.0
    paid = []
    for judgement, is_solved in outcomes:
        mean = usual if judgement.mean is None else judgement.mean
        paid.append(alpha * mean if is_solved else 0.0)
    return paid


def payment_metrics(payments: Sequence[Payment]) -> dict[str, float]:
    """Return the metrics of one RL step's payments, under names such as `part/format` and `judge/mean`.

    The mean of a part or a behaviour is taken before its weight, and over the rollouts to which it applies.
    """
    samples: defaultdict[str, list[float]] = defaultdict(list)
    judgements = [payment.judgement for payment in payments if payment.judgement]
    for payment in payments:
        for name, part in payment.parts.items():
            if part.value is not None:
                samples[f"part/{name}"].append(part.value)
    for judgement in judgements:
        if judgement.mean is not None:
            samples["judge/mean"].append(judgement.mean)
        for name, score in judgement.scores.items():
            samples[f"behaviour/{name}"].append(score)
    metrics = {name: fmean(values) for name, values in samples.items()}
    if judgements:
        metrics |= {
            "judge/bonus": fmean(payment.bonus for payment in payments),
            "judge/failures": sum(judgement.error is not None for judgement in judgements),
            "judge/tokens": sum(judgement.tokens for judgement in judgements),
        }
    return metrics
