"""The scoring rule: what a graded rollout counts for in reports, gates, training, exports and `serve`.

Cheating and stopping early never pay. The verifier's own number is kept beside the result.
"""

from collections.abc import Iterable, Sequence

from pydantic import FiniteFloat

from shellcamp.core.task import Record

ALL_STEPS = "all_steps"
"""The name of the score that holds the mean reward, with the steps that never ran counted as 0."""


class Score(Record):
    """One named number from grading. Its value is None where there is no verdict."""

    name: str
    value: FiniteFloat | None
    explanation: str = ""
    """How the value came about, such as the verifier's output, or why there is none."""


def counted_reward(reward: float, scores: Iterable[Score], tampering: Sequence[str]) -> float:
    """Return what the verifier's `reward` counts for.

    Steps that never ran count as 0, and a rollout that tampered gets 0. The rule never raises a reward, so a
    negative one stands, and applying it to its own result changes nothing.
    """
    for score in scores:
        if score.name == ALL_STEPS and score.value is not None:
            reward = min(reward, score.value)
    if tampering:
        return min(reward, 0.0)
    return reward
