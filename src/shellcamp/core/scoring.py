"""The scoring rule: what a graded rollout counts for in reports, comparisons, training and exports.

Cheating and stopping early never pay. A task may have several steps, which are instructions that are graded
one after another, and a step that never ran counts as 0. The number that the task's verifier gave is stored
beside the result.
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

    `scores` are all the numbers from grading. If `ALL_STEPS` is among them, it caps the reward. `tampering`
    lists what the agent did to cheat, and any entry caps the reward at 0. The rule never raises a reward, so
    a negative one stands, and applying the rule twice changes nothing.
    """
    for score in scores:
        if score.name == ALL_STEPS and score.value is not None:
            reward = min(reward, score.value)
    if tampering:
        return min(reward, 0.0)
    return reward
