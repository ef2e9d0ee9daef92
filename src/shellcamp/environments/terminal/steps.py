"""The scores of a task with several steps."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from shellcamp.core.scoring import ALL_STEPS, Score
from shellcamp.core.task import Task


def may_go_on(values: Mapping[str, float], least: Mapping[str, float]) -> bool:
    return all(name in values and values[name] >= bound for name, bound in least.items())


def combine(task: Task, results: Sequence[Mapping[str, float]], logs: Sequence[str]) -> list[Score]:
    """Return Harbor's scores: each key's mean over the steps that were graded, or the last one's values.

    `all_steps` goes with them, from which the scoring rule knows about the steps that never ran.
    """
    if not task.steps[0].name:
        return [Score(name=name, value=value, explanation=logs[0]) for name, value in results[0].items()]
    counted = results[-1:] if task.final_step_decides else results
    names = dict.fromkeys(name for values in counted for name in values)
    means = {name: fmean(values.get(name, 0) for values in counted) for name in names}
    scores = [Score(name=name, value=mean, explanation=logs[-1]) for name, mean in means.items()]
    if "reward" in means:
        share = len(results) / len(task.steps)
        scores.append(
            Score(name=ALL_STEPS, value=means["reward"] * (share == 1 if task.final_step_decides else share))
        )
        for step, values, log in zip(task.steps, results, logs, strict=False):
            scores.append(Score(name=f"{step.name}/reward", value=values.get("reward"), explanation=log))
    return scores
