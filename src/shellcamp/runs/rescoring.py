"""Compute the training rewards of an evaluation's rollouts, to try a reward before training on it."""

import asyncio
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from shellcamp.core.concurrency import gather
from shellcamp.core.errors import InputError
from shellcamp.core.task import Task
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_evaluation
from shellcamp.rewards.payment import Payment
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import read_manifest
from shellcamp.tasks.discover import load_tasks
from shellcamp.train.rewards import TrainingReward


def training_rewards(tasks: str | Path | Sequence[Task], recipe: Recipe, out: str | Path) -> list[Payment]:
    """Return the training reward, with its parts, of each rollout of the evaluation in the folder `out`.

    `tasks`, `recipe` and `out` are the arguments that `evaluate` took. The attempts at one task count as one
    RL group. Rollouts that ended in errors are left out.
    """
    if read_manifest(Path(out)).kind != "eval":
        raise InputError(f"{out}: is a whole run; give one of its evaluations, such as {out}/eval/base")
    if isinstance(tasks, str | Path):
        tasks = load_tasks(tasks)
    by_name = {task.name: task for task in tasks}
    store = RolloutStore(Path(out, "rollouts"))
    rollouts = sorted(store, key=lambda rollout: (rollout.key.task, rollout.key.attempt))
    for rollout in rollouts:
        if rollout.key.task not in by_name:
            raise InputError(
                f"{out}: ran {rollout.key.task!r}, which is not among the tasks; give those it ran"
            )
        if rollout.calls is None and recipe.reward:
            raise InputError(
                f"{out}: its rollouts do not record their calls; evaluate again, into a new folder"
            )
    # The rubric must have the settings of the agent that ran, which are those for evaluation.
    reward = TrainingReward(for_evaluation(recipe), store.judgements)
    by_task = groupby(rollouts, lambda rollout: rollout.key.task)
    groups = [(by_name[name], list(group)) for name, group in by_task]
    paid = asyncio.run(gather(reward(task, group) for task, group in groups))
    return [payment for group in paid for _, payment in group]
