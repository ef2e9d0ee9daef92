"""What a rollout was paid in training and for what, and the metrics of many such."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from shellcamp.core.records import Key
from shellcamp.core.task import Record
from shellcamp.rewards.judge import BehaviourJudgement
from shellcamp.rewards.rubric import PartScore


class Payment(Record):
    key: Key
    earned: float
    """The task's reward: `Rollout.reward`, or what `rl.reward` makes of the rollout."""
    parts: dict[str, PartScore] = {}
    forfeited: bool = False
    judgement: BehaviourJudgement | None = None
    bonus: float = 0
    """From the judge."""
    length_penalty: float = 0
    total: float


def bonuses(judgements: Sequence[BehaviourJudgement], solved: Sequence[bool], alpha: float) -> list[float]:
    """A solved rollout that the judge failed on gets its solved peers' mean, for it is not to blame."""
    means = [each.mean if won else None for each, won in zip(judgements, solved, strict=True)]
    usual = fmean([mean for mean in means if mean is not None] or [0])
    return [alpha * won * (usual if mean is None else mean) for mean, won in zip(means, solved, strict=True)]


def payment_metrics(payments: Sequence[Payment]) -> dict[str, float]:
    """Means are before weights, and over the rollouts to which a part or a behaviour applies."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    judgements = [payment.judgement for payment in payments if payment.judgement]
    for payment in payments:
        for name, part in payment.parts.items():
            if part.value is not None:
                values[f"part/{name}"].append(part.value)
    for judgement in judgements:
        if judgement.mean is not None:
            values["judge/mean"].append(judgement.mean)
        for name, score in judgement.scores.items():
            values[f"behaviour/{name}"].append(score)
    metrics = {name: fmean(each) for name, each in values.items()}
    if judgements:
        metrics |= {
            "judge/bonus": fmean(payment.bonus for payment in payments),
            "judge/failures": sum(each.error is not None for each in judgements),
            "judge/tokens": sum(each.tokens for each in judgements),
        }
    return metrics
