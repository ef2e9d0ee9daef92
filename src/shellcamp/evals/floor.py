"""The floor of a set with answers: what an agent would score by always giving the commonest one."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shellcamp.core.concurrency import gather
from shellcamp.core.records import Key
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.evals.results import FLOOR, Floor
from shellcamp.recipe import AgentSettings
from shellcamp.rollout.runner import Runner
from shellcamp.store.documents import write_document
from shellcamp.store.rollouts import RolloutStore


async def record_floor(tasks: Sequence[Task], runner: Runner, folder: Path) -> None:
    """Write the floor of these tasks into their evaluation's folder, if any of them has an answer."""
    known = (kind_of(task).true_answer(task) for task in tasks)
    answers = [answer for answer in known if answer is not None]
    answers += await _solutions_answers(tasks, runner, folder)
    counts = Counter(" ".join(answer.lower().split()) for answer in answers)
    if counts:
        answer, count = counts.most_common(1)[0]
        write_document(folder / FLOOR, Floor(answer=answer, score=count / len(tasks)).model_dump())


async def _solutions_answers(tasks: Sequence[Task], runner: Runner, folder: Path) -> list[str]:
    """A terminal task's answer is known only by running its solution, so the oracle runs on each."""
    answered = [task for task in tasks if task.wants_answer and not task.refusal]
    if not answered:
        return []
    oracle = runner.with_agent(runner.recipe.model_copy(update={"agent": AgentSettings(name="oracle")}))
    store = RolloutStore(folder / "oracle-rollouts")
    rollouts = await gather(oracle.run(task, Key(task=task.name), None, store) for task in answered)
    return [rollout.last_result.output for rollout in rollouts if rollout.passed and rollout.last_result]
